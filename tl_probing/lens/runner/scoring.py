"""A readout's values on one batch, recomputed only at the positions that a variant modified."""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.lens.positions.selection import Selection
from tl_probing.lens.runner.readout import Batch, FullLogitsReadout, Readout, Rows
from tl_probing.lens.runner.unembedding import Unembedder
from tl_probing.lens.tokenization.tokens import Tokens

MAX_LOGITS_PER_CALL = 1 << 23

type FinalStates = Float[Tensor, "row _"]
type Values = Float[np.ndarray, "variant column"]


class ReadoutScorer:
    """Scores a `Readout` on one batch.

    Attributes:
        selection: The positions that it reads, with examples indexed within the batch.
        final_states: The unedited final states at those positions.
        baseline: The unedited values: one per example or, with `per_position`, one per position.
    """

    def __init__(
        self,
        readout: Readout,
        unembedder: Unembedder,
        get_final_states: Callable[[Selection], FinalStates],
        batch: Batch,
        example_count: int,
        per_position: bool,
    ) -> None:
        self._readout = readout
        self._unembedder = unembedder
        self.selection, self._global_rows = readout.selection.restrict_to_batch(batch, example_count)
        self.final_states = get_final_states(self.selection)
        rows = np.arange(len(self._global_rows))
        self._columns = rows if per_position else self.selection.example
        self._unedited_scores = self._score_rows(self.final_states, rows)
        self.baseline = np.zeros(len(rows) if per_position else len(batch))
        np.add.at(self.baseline, self._columns, self._unedited_scores)

    def score_variants(self, variant_count: int, variants: Rows, rows: Rows, final_states: FinalStates) -> Values:
        """Return each variant's values, given the final state of each modified (variant, row of `selection`)."""
        values = np.tile(self.baseline, (variant_count, 1))
        differences = self._score_rows(final_states, rows) - self._unedited_scores[rows]
        np.add.at(values, (variants, self._columns[rows]), differences)
        return values

    def score_source(self, source: Scorer) -> Float[np.ndarray, " column"]:
        """Return the unedited values of other prompts. A relative readout compares their logits with this batch's."""
        if not self._readout.needs_unedited_logits:
            return source.baseline
        assert isinstance(source, ReadoutScorer)
        if not np.array_equal(source.selection.example, self.selection.example):
            raise ValueError("This metric compares the two prompts' logits, so it must read as many positions in each.")
        rows = np.arange(len(self.final_states))
        return self.score_variants(1, np.zeros_like(rows), rows, source.final_states)[0]

    def _score_rows(self, final_states: FinalStates, rows: Rows) -> Float[np.ndarray, " row"]:
        readout = self._readout
        if readout.target_ids is not None and final_states.is_cpu and not self._unembedder.uses_model_logits:
            losses = self._unembedder.compute_cross_entropy(final_states, readout.target_ids[self._global_rows[rows]])
            return losses * readout.weights[self._global_rows[rows]]
        scores = np.empty(len(rows))
        logit_count = self._unembedder.model.cfg.d_vocab if readout.vocabulary is None else len(readout.vocabulary)
        chunk_size = max(1, MAX_LOGITS_PER_CALL // logit_count)
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            unedited_logits = None
            if readout.needs_unedited_logits:
                unique_rows, inverse = np.unique(rows[chunk], return_inverse=True)
                unique_states = self.final_states[unique_rows]
                unedited_logits = self._unembedder.compute_logits(unique_states, readout.vocabulary)[inverse]
            logits = self._unembedder.compute_logits(final_states[chunk], readout.vocabulary)
            scores[chunk] = readout.score(logits, self._global_rows[rows[chunk]], unedited_logits).cpu().numpy()
        return scores * readout.weights[self._global_rows[rows]]


class FullLogitsScorer:
    """Scores a `FullLogitsReadout`, with the interface of `ReadoutScorer`. A scalar result is a single column."""

    def __init__(
        self,
        readout: FullLogitsReadout,
        unembedder: Unembedder,
        get_final_states: Callable[[Selection], FinalStates],
        tokens: Tokens,
    ) -> None:
        self._readout = readout
        self._unembedder = unembedder
        self.selection = tokens.select(slice(0, None))
        self._aligned_positions = (
            self.selection.position + (tokens.lengths.max() - tokens.lengths)[self.selection.example]
        )
        logits = unembedder.compute_logits(get_final_states(self.selection))
        self._unedited_logits = logits.new_zeros(len(tokens), int(tokens.lengths.max()), logits.shape[-1])
        self._unedited_logits[self.selection.example, self._aligned_positions] = logits
        self.baseline = self._score_logits(self._unedited_logits.clone())

    def score_variants(self, variant_count: int, variants: Rows, rows: Rows, final_states: FinalStates) -> Values:
        values = np.tile(self.baseline, (variant_count, 1))
        for variant in np.unique(variants):
            selected = np.flatnonzero(variants == variant)
            index = (self.selection.example[rows[selected]], self._aligned_positions[rows[selected]])
            logits = self._unedited_logits.clone()
            logits[index] = self._unembedder.compute_logits(final_states[selected])
            values[variant] = self._score_logits(logits)
        return values

    def score_source(self, source: Scorer) -> Float[np.ndarray, " column"]:
        return source.baseline

    def _score_logits(self, logits: Float[Tensor, "batch pos vocab"]) -> Float[np.ndarray, " column"]:
        values = torch.as_tensor(self._readout.score(logits)).detach().cpu().double()
        if values.numel() != 1 and values.shape != logits.shape[:1]:
            raise ValueError(
                f"A metric must return one number for each of the {len(logits)} prompts, or one for all, "
                f"got shape {tuple(values.shape)}."
            )
        return values.reshape(-1).numpy()


type Scorer = ReadoutScorer | FullLogitsScorer
