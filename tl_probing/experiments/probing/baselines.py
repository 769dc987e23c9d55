"""The baselines of a probe sweep, and its paired comparison with each."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Bool

from tl_probing.activations.activations import Activations
from tl_probing.activations.reextraction import reextract, require_repeatable
from tl_probing.experiments.probing.comparisons import build_gap_columns, find_majority_rows, is_class_weighted
from tl_probing.experiments.probing.site_probes import SiteProbes
from tl_probing.experiments.probing.task import ACCURACY_COLUMNS, ProbingTask, RowScores, has_word_types
from tl_probing.experiments.probing.text_baselines import TEXT_BASELINES, build_text_features, predict_from_text
from tl_probing.experiments.splitting import RowSubset, TrainTestSplit
from tl_probing.lens.models.baseline_weights import use_random_weights, use_shuffled_layers
from tl_probing.lens.models.interface import Model
from tl_probing.results.intervals import build_interval_columns, get_estimate_columns

type Baselines = str | Sequence[str] | Mapping[str, Activations]

_WEIGHT_CONTEXTS = {"random weights": use_random_weights, "shuffled layers": use_shuffled_layers}
_REEXTRACTED_BASELINES = ("embeddings", *_WEIGHT_CONTEXTS)
# These predict from label counts, without a probe.
COUNT_BASELINES = ("majority", "token identity")
BASELINE_NAMES = (*COUNT_BASELINES, *TEXT_BASELINES, *_REEXTRACTED_BASELINES)


def validate_baselines(baselines: Baselines, split: TrainTestSplit, model: Model | None) -> list[str]:
    """Return the baselines' names, or raise an error if one cannot be computed."""
    if isinstance(baselines, Mapping):
        for name, acts in baselines.items():
            _validate_custom_baseline(name, acts, split)
        return list(baselines)
    names = list(dict.fromkeys([baselines] if isinstance(baselines, str) else baselines))
    if unknown := [name for name in names if name not in BASELINE_NAMES]:
        raise ValueError(f"There is no baseline {unknown[0]!r}. Choose among {', '.join(map(repr, BASELINE_NAMES))}.")
    if "token identity" in names and not has_word_types(split.fit):
        raise ValueError("These rows are whole texts, so they have no token identity. Use 'embeddings'.")
    if reextracted := [name for name in names if name in _REEXTRACTED_BASELINES]:
        if model is None:
            raise ValueError(f"The baseline {reextracted[0]!r} extracts activations again, so it needs model=.")
        for acts in _list_activations(split):
            require_repeatable(model, acts)
    return names


def build_baseline_split(
    name: str, baselines: Baselines, split: TrainTestSplit, model: Model | None, progress: bool
) -> TrainTestSplit:
    """Return the rows of `split` with the activations of the baseline `name`."""
    if isinstance(baselines, Mapping):
        # The user's representation covers no named set.
        sources, split = {split.fit.acts: baselines[name]}, replace(split, held_out={})
    else:
        sites = ["hook_embed"] if name == "embeddings" else split.sites
        with _WEIGHT_CONTEXTS[name](model, split.seed) if name in _WEIGHT_CONTEXTS else nullcontext():
            sources = {acts: reextract(model, acts, sites, progress) for acts in _list_activations(split)}
    fit, test, *named_sets = (replace(rows, source=sources[rows.acts]) for rows in (split.fit, *split.test_sets))
    source_sites = sources[fit.acts].sites
    return replace(
        split,
        fit=fit,
        test=test,
        sites=source_sites if len(source_sites) == 1 else split.sites,
        held_out=dict(zip(split.held_out, named_sets, strict=True)),
    )


def compare_with_count_baseline(
    probed: SiteProbes, name: str, tasks: Sequence[ProbingTask], split: TrainTestSplit
) -> list[pd.DataFrame]:
    """Return, for each test set, the baseline's accuracy and each cell's paired `gap` over it."""
    tables = []
    for scores, test in zip(probed.scores, split.test_sets, strict=True):
        by_task = [_score_count_baseline(name, task, replace(test, label=task.rows.label)) for task in tasks]
        is_correct = np.repeat(by_task, len(split.sites), axis=0)
        accuracy = build_interval_columns({ACCURACY_COLUMNS: is_correct}, test.groups, is_proportion=True)
        tables.append(probed.cells.assign(**accuracy, **_build_baseline_gap_columns(scores, is_correct, test)))
    return tables


def compare_with_text_baseline(
    probed: SiteProbes, name: str, tasks: Sequence[ProbingTask], split: TrainTestSplit
) -> list[pd.DataFrame]:
    """Return, for each test set, the baseline's scores and each cell's paired gains over them."""
    features = build_text_features(name, split.fit, split.test_sets)
    predictions = [predict_from_text(task, features, is_class_weighted(probed.probes[0])) for task in tasks]
    tables = []
    for scores, test, *by_task in zip(probed.scores, split.test_sets, *predictions, strict=True):
        baseline = RowScores.stack(
            [
                task.score_predictions(test, log_probabilities, task.classes[log_probabilities.argmax(1)])
                for task, log_probabilities in zip(tasks, by_task, strict=True)
            ]
        )
        proportions = {ACCURACY_COLUMNS: baseline.is_correct, "balanced_accuracy": baseline.balanced_accuracy}
        columns = build_interval_columns(proportions | {"auroc": baseline.auroc}, test.groups, is_proportion=True)
        tables.append(probed.cells.join(_compare_scores(scores, baseline, pd.DataFrame(columns), test)))
    return tables


def compare_with_probe_baseline(probed: SiteProbes, baseline: SiteProbes, split: TrainTestSplit) -> list[pd.DataFrame]:
    """Return, for each test set of the baseline's `split`, its scores and each cell's paired gains over them."""
    tables = []
    for index, test in enumerate(split.test_sets):
        table = baseline.tables[index].drop(columns=["label", "site", "majority"]).assign(converged=baseline.converged)
        tables.append(probed.cells.join(_compare_scores(probed.scores[index], baseline.scores[index], table, test)))
    return tables


def select_held_out_columns(name: str, comparison: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that a baseline's comparison on a named set adds to `held_out`."""
    columns = ["accuracy", *get_estimate_columns("gap"), "is_above_baseline"]
    return comparison[columns].add_prefix(get_column_prefix(name))


def get_column_prefix(name: str) -> str:
    return f"{name}_".replace(" ", "_")


def _compare_scores(scores: RowScores, baseline: RowScores, table: pd.DataFrame, test: RowSubset) -> pd.DataFrame:
    """Add `gap`, `information_gain` and `auroc_gain` to the baseline's `table`, with a row for each cell of `scores`.

    A baseline with a single cell for each label is compared with every site.
    """
    indices = np.arange(len(table)).repeat(len(scores.is_correct) // len(table))
    table = table.iloc[indices].reset_index(drop=True)
    accuracy = {column: table.pop(column) for column in ACCURACY_COLUMNS}
    gains = {
        "information_gain": scores.information - baseline.information[indices],
        "auroc_gain": scores.auroc - baseline.auroc[indices],
    }
    gaps = _build_baseline_gap_columns(scores, baseline.is_correct[indices], test)
    return pd.DataFrame(accuracy | gaps | build_interval_columns(gains, test.groups)).join(table)


def _build_baseline_gap_columns(
    scores: RowScores, baseline_is_correct: np.ndarray, test: RowSubset
) -> dict[str, np.ndarray]:
    adjusted = ("is_above_baseline", len(scores.is_correct))
    return build_gap_columns("gap", scores.is_correct, baseline_is_correct, test.groups, adjusted)


def _score_count_baseline(name: str, task: ProbingTask, test: RowSubset) -> Bool[np.ndarray, " row"]:
    """Score the most frequent test label, or with "token identity" each word's most frequent training label."""
    if name == "majority":
        return find_majority_rows(test.labels)
    counts = pd.DataFrame({"word": task.rows.get_column("text"), "code": task.codes}).value_counts().reset_index()
    # The overall counts break ties, and predict the label of an unseen word.
    class_counts = np.bincount(task.codes)
    counts["class_count"] = class_counts[counts["code"]]
    ranked = counts.sort_values(["count", "class_count", "code"], ascending=[False, False, True])
    codes = ranked.drop_duplicates("word").set_index("word")["code"]
    return task.classes[codes.reindex(test.get_column("text"), fill_value=class_counts.argmax())] == test.labels


def _list_activations(split: TrainTestSplit) -> list[Activations]:
    return list(dict.fromkeys(rows.acts for rows in (split.fit, *split.test_sets)))


def _validate_custom_baseline(name: str, acts: Activations, split: TrainTestSplit) -> None:
    if name in (*COUNT_BASELINES, *TEXT_BASELINES):
        raise ValueError(f"baselines has the key {name!r}, which is the name of a built-in baseline.")
    if split.has_separate_test_data:
        raise ValueError("A dict of baselines has no activations for separate test rows. Omit test=.")
    if not isinstance(acts, Activations):
        raise TypeError(f"baselines[{name!r}] must be Activations, got {type(acts).__name__}.")
    if not acts.rows[["example", "text"]].equals(split.fit.acts.rows[["example", "text"]]):
        raise ValueError(f"The baseline {name!r} must have the same rows as the activations, in their order.")
    if len(acts.sites) > 1 and not set(split.sites) <= set(acts.sites):
        raise ValueError(f"The baseline {name!r} must have one site, or every site of the sweep.")
