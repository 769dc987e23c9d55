"""Measuring a metric on held-out texts under an eraser and under each of its controls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_probing.data.labels import as_array
from tl_probing.erasers.control_edits import MatchedNoise, RestoreLabel, make_random_projection
from tl_probing.erasers.eraser import Eraser
from tl_probing.experiments.controls import shuffle_labels
from tl_probing.experiments.erasure.data import DatasetSubset, LabeledDataset
from tl_probing.experiments.erasure.methods import ErasureMethod, get_label_groupings
from tl_probing.experiments.interventions.effects import require_finite_values
from tl_probing.experiments.splitting import RowSubset
from tl_probing.hooks.adapter import EditHook
from tl_probing.hooks.edit import Edit
from tl_probing.lens.models.interface import is_causal
from tl_probing.lens.positions.selection import Selection
from tl_probing.lens.runner.interventions import Intervention
from tl_probing.lens.runner.readout import Readout
from tl_probing.lens.runner.runner import Runner
from tl_probing.lens.tokenization.masking import copy_examples, mask_tokens
from tl_probing.lens.tokenization.tokens import Tokens
from tl_probing.metrics.base import Metric, MetricTerm
from tl_probing.metrics.masked import MaskedMetric
from tl_probing.metrics.terms import prepare_terms

CONTROLS = ("random", "noise", "shuffled")
CONDITIONS = ("erased", "restored", "permuted", *CONTROLS)
# The "permuted" condition averages this many permutations of the labels.
PERMUTATION_COUNT = 3
_FIRST_PERMUTED_EDIT = CONDITIONS.index("permuted")
_FIRST_CONTROL_EDIT = _FIRST_PERMUTED_EDIT + PERMUTATION_COUNT

# With fewer texts, an interval is too wide to detect a clear effect.
_MIN_TEXT_COUNT = 20


@dataclass(frozen=True, eq=False)
class ControlledEraser:
    """One method's eraser at one site, with the draws of each control."""

    site: str
    method_name: str
    eraser: Eraser
    projections: list[Eraser]
    noise_seeds: list[int]
    shuffled: list[Eraser]
    classes: np.ndarray
    class_means: Float[Tensor, "classes d"]

    @classmethod
    def fit(cls, site: str, method: ErasureMethod, subset: RowSubset, n_controls: int, seed: int) -> ControlledEraser:
        """Fit the eraser and `n_controls` draws of each control on `subset`."""
        rows = subset[site]
        classes, codes = subset.encode_labels()
        eraser = method.fit(rows, subset.labels, seed)
        rng = np.random.default_rng(seed)
        projection_seeds, noise_seeds = rng.integers(1 << 62, size=(2, n_controls)).tolist()
        projections = [make_random_projection(eraser, draw_seed) for draw_seed in projection_seeds]
        shuffled = [method.fit_shuffled(eraser, rows, subset, seed, rng) for _ in range(n_controls)]
        means = torch.stack([rows[codes == code].to(eraser.mean).mean(0) for code in range(len(classes))])
        return cls(site, method.name, eraser, projections, noise_seeds, shuffled, classes, means)

    @property
    def controls(self) -> list[Edit]:
        """The draws, in the order of `CONTROLS`. Noise is built on access, as it cannot be sent between processes."""
        return [*self.projections, *(MatchedNoise(self.eraser, seed) for seed in self.noise_seeds), *self.shuffled]

    def build_edits(self, labelings: Sequence[np.ndarray]) -> list[Edit]:
        """Return the edits in the order of `CONDITIONS`, given the tokens' true labels and then each permutation."""
        codes = map(pd.Index(self.classes).get_indexer, labelings)
        return [self.eraser, *(RestoreLabel(self.eraser, self.class_means, row) for row in codes), *self.controls]


class MetricValues(NamedTuple):
    """A metric's values for some units, which are texts or single predictions.

    Attributes:
        units: A row for each unit, with its label and group.
        intact: The values without an edit.
        edited: The values under each eraser's `build_edits`.
    """

    units: pd.DataFrame
    intact: Float[np.ndarray, " unit"]
    edited: Float[np.ndarray, "eraser edit unit"]

    def select_units(self, indices: Int[np.ndarray, " selected"]) -> MetricValues:
        """Return the values of the units at `indices`."""
        return MetricValues(self.units.iloc[indices], self.intact[indices], self.edited[..., indices])

    def compute_draw_changes(self) -> Float[np.ndarray, "eraser control draw unit"]:
        """Return the change from `intact` under each draw of each control."""
        eraser_count, _, unit_count = self.edited.shape
        draws = self.edited[:, _FIRST_CONTROL_EDIT:]
        return draws.reshape(eraser_count, len(CONTROLS), -1, unit_count) - self.intact

    def compute_changes(self) -> Float[np.ndarray, "eraser condition unit"]:
        """Return the change from `intact` under each of `CONDITIONS`. A control's is the mean over its draws."""
        changes = self.edited[:, :_FIRST_CONTROL_EDIT] - self.intact
        permuted = changes[:, _FIRST_PERMUTED_EDIT:].mean(axis=1, keepdims=True)
        return np.hstack([changes[:, :_FIRST_PERMUTED_EDIT], permuted, self.compute_draw_changes().mean(axis=2)])


def prepare_erasure_terms(metric: Metric, dataset: LabeledDataset) -> list[MetricTerm]:
    """Return the terms whose sum is `metric`, and raise `ValueError` if no erasure could change them."""
    if isinstance(metric, MaskedMetric) and dataset.plan.unit != "text":
        # The term is over the unmasked texts. `BehaviorSample` copies and masks only those that it samples.
        targets = metric._select_targets(dataset.model, dataset.tokens)
        targets = targets.select_rows(_is_selected(targets, dataset.plan.tokens))
        if not len(targets.example):
            raise ValueError(f"{metric!r} scores none of the tokens that rows are read from.")
        return [MetricTerm(dataset.tokens, metric._build_readout(dataset.tokens, targets))]
    # A text of one token has no loss, and is excluded from the sample.
    terms = prepare_terms(metric, dataset.model, dataset.tokens, allow_empty=True)
    tokens, readout = terms[0]
    if isinstance(readout, Readout):
        edited = dataset.plan.tokens.select_rows(_is_in_prompt(dataset.plan.tokens, tokens))
        first_affected = _find_first_edits(edited, tokens.lengths) * is_causal(dataset.model)
        if not (readout.selection.position >= first_affected[readout.selection.example]).any():
            raise ValueError(
                f"The {metric.name} reads no prediction made at or after an erased token, so it cannot change. "
                'Use a metric of the last position, such as tlp.KL(), or erase earlier tokens with pos="all".'
            )
    return terms


class BehaviorSample:
    """A sample of held-out texts, the tokens to edit in them, and the metric terms to evaluate."""

    def __init__(self, held_out: DatasetSubset, terms: list[MetricTerm], max_tokens: int | None, seed: int) -> None:
        dataset, subset = held_out
        sample = _sample_texts(held_out, terms[0], max_tokens, seed)
        text_count = len(dataset.tokens)
        self._terms = [
            MetricTerm(
                tokens.take(sample),
                readout.restrict_to_batch(sample, text_count) if isinstance(readout, Readout) else readout,
            )
            for tokens, readout in terms
        ]
        self._has_token_labels = dataset.plan.unit == "word" or "label" in dataset.examples.token_labels
        self._mask_token_id = dataset.mask_token_id

        selection, token_indices = dataset.plan.tokens.restrict_to_batch(sample, text_count)
        labels = as_array(dataset.plan.rows["label"])[dataset.plan.row[token_indices]]
        edited = pd.DataFrame({"text": selection.example, "position": selection.position, "label": labels})
        edited = edited[_is_in_prompt(selection, self._terms[0].tokens)]
        if self._mask_token_id is not None:
            edited = edited[_is_selected(_to_selection(edited), self._get_first_readout().selection)]
        # A token that overlaps two words is edited once, as part of the second.
        self._edited = edited.drop_duplicates(["text", "position"], keep="last").sort_values(["text", "position"])
        labels = self._edited["label"].to_numpy()
        groupings = get_label_groupings(labels, self._edited["text"].to_numpy())
        self._labelings = [labels, *shuffle_labels(labels, groupings, np.random.default_rng(seed), PERMUTATION_COUNT)]
        texts = subset.rows.assign(group=subset.groups).drop_duplicates("example").set_index("example").loc[sample]
        self._texts = pd.DataFrame({"example": sample, "text": [dataset.examples.texts[index] for index in sample]})
        self._texts["label"] = None if self._has_token_labels else texts["label"].to_numpy()
        self._texts["group"] = texts["group"].to_numpy()

    def measure(self, runner: Runner, fits: Sequence[ControlledEraser]) -> tuple[MetricValues, MetricValues]:
        """Return the metric by text, and by labeled unit: the prediction made at each word, or else the text."""
        selection = _to_selection(self._edited)
        hooks = [
            EditHook(edit, fit.site, "all", during="prompt")
            for fit in fits
            for edit in fit.build_edits(self._labelings)
        ]

        def build_variants(tokens: Tokens, selection: Selection = selection) -> list[list[Intervention]]:
            return [[hook.to_intervention(tokens, selection)] for hook in hooks]

        def build_values(units: pd.DataFrame, values: Float[np.ndarray, "1+variant unit"]) -> MetricValues:
            require_finite_values(values, lambda index: f"under {hooks[index - 1]!r}" if index else "with no edit")
            return MetricValues(units, values[0], values[1:].reshape(len(fits), -1, len(units)))

        tokens, readout = self._terms[0]
        is_by_position = self._has_token_labels or self._mask_token_id is not None
        if not (is_by_position and isinstance(readout, Readout) and len(self._terms) == 1):
            by_term = [runner.run(term.tokens, build_variants(term.tokens), term.readout) for term in self._terms]
            by_text = np.sum([np.vstack(scores) for scores in by_term], axis=0)
            if by_text.shape[1] != len(self._texts):
                raise ValueError(
                    "For intervals, the metric must return a number for each text, not one for the whole batch."
                )
            return (build_values(self._texts, by_text),) * 2

        text, position = readout.selection
        if self._mask_token_id is not None:
            # Each copy has one token that is masked, edited and scored.
            copies, selection = copy_examples(tokens, selection)
            tokens, readout = mask_tokens(copies, selection, self._mask_token_id), replace(readout, selection=selection)
        by_position = np.vstack(runner.run(tokens, build_variants(tokens, selection), readout, per_position=True))
        by_text = np.stack([np.bincount(text, scores, len(self._texts)) for scores in by_position])
        predictions = pd.DataFrame({"text": text, "position": position, "group": self._texts["group"].to_numpy()[text]})
        predictions = predictions.merge(self._edited.astype({"label": object}), how="left")
        return build_values(self._texts, by_text), build_values(predictions, by_position / np.abs(readout.weights))

    def _get_first_readout(self) -> Readout:
        readout = self._terms[0].readout
        assert isinstance(readout, Readout)
        return readout


def _sample_texts(
    held_out: DatasetSubset, term: MetricTerm, max_tokens: int | None, seed: int
) -> Int[np.ndarray, " text"]:
    """Draw texts until a variant recomputes `max_tokens` tokens: in a causal model, those from the first edit on."""
    dataset = held_out.dataset
    texts = held_out.subset.rows["example"].unique()
    if isinstance(term.readout, Readout):
        texts = np.intersect1d(texts, term.readout.selection.example)
    if not len(texts):
        raise ValueError("No held-out text has a prediction for the metric to read.")
    texts = np.random.default_rng(seed).permutation(texts)
    lengths = term.tokens.lengths
    token_counts = lengths - _find_first_edits(dataset.plan.tokens, lengths) * is_causal(dataset.model)
    if dataset.mask_token_id is not None:
        token_counts *= np.bincount(dataset.plan.tokens.example, minlength=len(lengths))
    token_counts = token_counts[texts]
    text_count = len(texts) if max_tokens is None else token_counts.cumsum().searchsorted(max_tokens) + 1
    return np.sort(texts[: max(text_count, _MIN_TEXT_COUNT)])


def _to_selection(tokens: pd.DataFrame) -> Selection:
    return Selection(tokens["text"].to_numpy(), tokens["position"].to_numpy())


def _is_selected(candidates: Selection, selection: Selection) -> Bool[np.ndarray, " candidate"]:
    return pd.MultiIndex.from_arrays(candidates).isin(pd.MultiIndex.from_arrays(selection))


def _is_in_prompt(selection: Selection, tokens: Tokens) -> Bool[np.ndarray, " token"]:
    """Return False for a chat's closing tokens, which a metric that continues the final message does not run."""
    return selection.position < tokens.prompts.lengths[selection.example]


def _find_first_edits(edited: Selection, lengths: Int[np.ndarray, " text"]) -> Int[np.ndarray, " text"]:
    """Return each text's first edited position, or its length if it has none."""
    first = lengths.copy()
    np.minimum.at(first, edited.example, edited.position)
    return first
