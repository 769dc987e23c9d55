"""Fitting a probe and its control task, and scoring both on test rows."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any, Literal, NamedTuple, NotRequired, Self, TypedDict

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from tl_probing.activations.settings import ExtractionSettings
from tl_probing.data.labels import encode_classes
from tl_probing.experiments.controls import shuffle_labels
from tl_probing.experiments.probing.comparisons import build_gap_columns, build_majority_columns, find_majority_rows
from tl_probing.experiments.splitting import RowSubset
from tl_probing.probes import scores
from tl_probing.probes.control_task import compute_control_ceiling, draw_labels_by_word
from tl_probing.probes.joint_prediction import predict_jointly
from tl_probing.probes.probe import Probe, Task
from tl_probing.results.intervals import build_interval_columns, compute_accuracy_interval

ACCURACY_COLUMNS = ("accuracy", "ci_low", "ci_high")
CONTROL_COLUMNS = ("control_accuracy", "control_low", "control_high")


class ControlProvenance(TypedDict):
    """The type of `provenance["control"]`. `ceiling` is the accuracy of perfect memorization."""

    kind: Literal["word types", "shuffled labels", "labels shuffled within tokens", "given labels"]
    ceiling: NotRequired[float]
    column: NotRequired[Hashable]


class ProbePair(NamedTuple):
    """A probe fitted to the true labels, and one with the same settings fitted to the control labels."""

    task: Probe
    control: Probe

    @property
    def converged(self) -> bool:
        return self.task.converged_ and self.control.converged_


class RowScores(NamedTuple):
    """Each test row's prediction, and per-row values whose means are the scores."""

    predicted: np.ndarray
    is_correct: np.ndarray
    is_majority: np.ndarray
    control_accuracy: np.ndarray
    balanced_accuracy: np.ndarray
    auroc: np.ndarray
    information: np.ndarray

    @classmethod
    def stack(cls, cells: Sequence[RowScores]) -> RowScores:
        """Stack `[row]` arrays into `[cell, row]` arrays."""
        return cls(*map(stack_values, zip(*cells, strict=True)))


class ProbingTask:
    """The training rows of a classification task, with their dev folds and control labels.

    Attributes:
        control_column: The column of the user's control labels, or None if they are drawn.
    """

    def __init__(self, rows: RowSubset, cv: int | None, seed: int, control_column: Hashable = None) -> None:
        self.seed = seed
        self._control_indices: dict[int, tuple[RowSubset, np.ndarray]] = {}
        self._set_labels(rows, control_column)
        self.dev_folds = rows.build_dev_folds(cv, seed)

    def with_label(self, column: Hashable, control_column: Hashable = None) -> Self:
        """Return the task of another label, on the same rows and folds."""
        task = copy.copy(self)
        task._set_labels(replace(self.rows, label=column), control_column)
        return task

    def fit(self, probe: Probe, site: str, rows: RowSubset | None = None) -> ProbePair:
        """Fit two copies of `probe` at `site`. `rows` is another representation of the training rows."""
        return fit_tasks([self], probe, (self.rows if rows is None else rows)[site])[0]

    def score(self, probes: ProbePair, site: str, test: RowSubset) -> RowScores:
        return score_tasks([self], [probes], test[site], test)[0]

    def score_predictions(
        self,
        test: RowSubset,
        log_probabilities: Float[np.ndarray, "row classes"],
        predicted: np.ndarray,
        control_predicted: np.ndarray | None = None,
    ) -> RowScores:
        """Score a classifier's outputs. Without `control_predicted`, the control accuracy is NaN."""
        test = replace(test, label=self.rows.label)
        labels = test.labels
        is_correct = predicted == labels
        has_control = control_predicted is not None
        return RowScores(
            predicted=predicted,
            is_correct=is_correct,
            is_majority=find_majority_rows(labels),
            control_accuracy=self._score_control(control_predicted, test)
            if has_control
            else np.full(len(test), np.nan),
            balanced_accuracy=scores.compute_balanced_accuracy(is_correct, pd.factorize(labels)[0]),
            auroc=scores.compute_auroc(log_probabilities, pd.Index(self.classes).get_indexer(labels)),
            information=scores.compute_information_bound(log_probabilities, self.classes, labels, len(self.rows)),
        )

    def _set_labels(self, rows: RowSubset, control_column: Hashable) -> None:
        self.rows = rows
        self.control_column = control_column
        self.classes, self.codes = rows.encode_labels()
        control_labels = self._draw_control_labels(rows) if control_column is None else rows.get_column(control_column)
        control_codes = pd.Index(self.classes).get_indexer(control_labels)
        self._problems = [Task(self.classes, [self.codes, control_codes])]
        if (control_codes < 0).any():
            # A probe with other classes is a separate problem, and selects its settings on the same dev rows.
            control_classes, control_codes = encode_classes(control_labels, len(rows))
            self._problems = [Task(self.classes, [self.codes]), Task(control_classes, [control_codes])]

    def _draw_control_labels(self, rows: RowSubset) -> np.ndarray:
        """Return what `draw_control_labels` does, but hash or shuffle the words of `rows` once for all labels."""
        if not has_word_types(rows):
            return draw_control_labels(rows, self.rows.labels, self.seed)
        # The entry holds `rows`, so that its key cannot be reused.
        if (key := id(rows.index)) not in self._control_indices:
            self._control_indices[key] = rows, _draw_control_indices(rows, len(self.rows), self.seed)
        indices = self._control_indices[key][1]
        if has_symbolic_tokens(rows):
            return rows.labels[indices]
        return self.classes[np.bincount(self.codes).cumsum().searchsorted(indices, side="right")]

    def _score_control(self, predicted: Any, test: RowSubset) -> np.ndarray:
        if self.control_column is not None:
            return (predicted == test.get_column(self.control_column)).astype(float)
        if has_word_types(test):
            return (predicted == self._draw_control_labels(test)).astype(float)
        # Average over all permutations of the test labels: on a small test set, a single one has high variance.
        codes, classes = pd.factorize(stack_values([test.labels, predicted]).ravel())
        label_codes, predicted_codes = np.split(codes, 2)
        label_rates = np.bincount(label_codes, minlength=len(classes))[predicted_codes] / len(test)
        predicted_rates = np.bincount(predicted_codes, minlength=len(classes))[label_codes] / len(test)
        # The second term has mean zero, and gives intervals the sampling variance of the label frequencies.
        return label_rates + (predicted_rates - predicted_rates.mean())


def fit_tasks(tasks: Sequence[ProbingTask], probe: Probe, x: Any) -> list[ProbePair]:
    """Fit a pair of copies of `probe` for each task. The tasks share their rows, whose activations are `x`."""
    problems = [*task._problems for task in tasks]
    fitted = [*copies for copies in probe._fit_task_copies(x, problems, tasks[0].dev_folds)]
    pairs = list(map(ProbePair, fitted[::2], fitted[1::2], strict=True))
    for task, pair in zip(tasks, pairs, strict=True):
        pair.task.provenance_ = task.rows.add_label_provenance(pair.task.provenance_)
    return pairs


def score_tasks(tasks: Sequence[ProbingTask], pairs: Sequence[ProbePair], x: Any, test: RowSubset) -> list[RowScores]:
    """Score each task's probes on the same test rows, whose activations are `x`."""
    outputs = predict_jointly([*pair for pair in pairs], x)
    return [
        task.score_predictions(test, log_probabilities, predicted, control_predicted)
        for task, ((log_probabilities, predicted), (_, control_predicted)) in zip(
            tasks, batched(outputs, 2, strict=True), strict=True
        )
    ]


def build_score_table(stacked: RowScores, test: RowSubset, comparison_count: int) -> pd.DataFrame:
    """Return one row for each cell of `stacked`. The `is_` columns are adjusted for `comparison_count` cells."""
    groups = test.groups
    accuracies = {ACCURACY_COLUMNS: stacked.is_correct, CONTROL_COLUMNS: stacked.control_accuracy}
    balanced_scores = {"balanced_accuracy": stacked.balanced_accuracy, "auroc": stacked.auroc}
    adjusted = ("is_selective", comparison_count)
    _, auroc_high = compute_accuracy_interval(stacked.auroc, groups, comparison_count=comparison_count)
    return pd.DataFrame(
        {
            **build_interval_columns(accuracies, groups, is_proportion=True),
            **build_gap_columns("selectivity", stacked.is_correct, stacked.control_accuracy, groups, adjusted),
            **build_majority_columns(stacked.is_correct, stacked.is_majority, groups, comparison_count),
            **build_interval_columns(balanced_scores, groups, is_proportion=True),
            "is_reversed": auroc_high < 0.5,
            **build_interval_columns({"information": stacked.information}, groups),
        }
    )


def stack_values(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Stack arrays of equal length. Labels of different types stay as they are, instead of becoming strings."""
    return np.array(arrays, dtype=object if len({array.dtype.kind for array in arrays}) > 1 else None)


def draw_control_labels(rows: RowSubset, train_labels: np.ndarray, seed: int) -> np.ndarray:
    """Draw a training label for each word type, or shuffle labels: among whole texts, or among equal symbols."""
    if has_word_types(rows):
        pool = rows.labels if has_symbolic_tokens(rows) else np.sort(train_labels)
        return pool[_draw_control_indices(rows, len(train_labels), seed)]
    # The control is scored against independent labels, so the shuffle need not keep the groups.
    (shuffled,) = shuffle_labels(train_labels, (), np.random.default_rng([seed, len(rows)]))
    return np.resize(shuffled, len(rows))


def _draw_control_indices(rows: RowSubset, train_count: int, seed: int) -> Int[np.ndarray, " row"]:
    """Return each row's index into the sorted training labels or, with symbolic tokens, into the labels of `rows`."""
    words = rows.get_column("text")
    if not has_symbolic_tokens(rows):
        return draw_labels_by_word(words, np.arange(train_count), seed)
    tokens = pd.factorize(words)[0]
    indices = np.empty_like(tokens)
    indices[tokens.argsort(kind="stable")] = np.lexsort((np.random.default_rng(seed).random(len(rows)), tokens))
    return indices


def describe_control(fit: RowSubset, test: RowSubset, control_column: Hashable = None) -> ControlProvenance:
    return describe_controls(fit, test, {fit.label: control_column})[0]


def describe_controls(
    fit: RowSubset, test: RowSubset, control_columns: Mapping[Hashable, Hashable]
) -> list[ControlProvenance]:
    """Describe the control task of each label, given its control column or None."""
    words = fit.get_column("text"), test.get_column("text")
    word_indices = pd.factorize(np.concatenate(words))[0]
    train_words, test_words = np.unique(word_indices[: len(fit)]), word_indices[len(fit) :]

    def describe(label: Hashable) -> ControlProvenance:
        if control_columns[label] is not None:
            return {"kind": "given labels", "column": control_columns[label]}
        if not has_word_types(fit):
            return {"kind": "shuffled labels"}
        if has_symbolic_tokens(fit):
            return {"kind": "labels shuffled within tokens"}
        if fit.continuous:
            return {"kind": "word types"}
        ceiling = compute_control_ceiling(train_words, test_words, replace(fit, label=label).labels)
        return {"kind": "word types", "ceiling": ceiling}

    return list(map(describe, control_columns))


def has_word_types(rows: RowSubset) -> bool:
    return ExtractionSettings.from_provenance(rows.acts.provenance).unit != "text"


def has_symbolic_tokens(rows: RowSubset) -> bool:
    """Return whether `rows` are the tokens of a model without a tokenizer, such as the moves of a game.

    Any probe memorizes a label for each of so few types, so the control task of words would score near 100%.
    """
    return has_word_types(rows) and rows.acts.provenance["model"].get("tokenizer", "") is None
