"""One batch of prompts, and any number of variants scored against its unedited pass."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.hook_points.sites import is_packable
from tl_probing.lens.passes.forward import run_forward
from tl_probing.lens.positions.selection import Selection
from tl_probing.lens.runner.interventions import (
    InterventionWriter,
    LocatedIntervention,
    Variant,
    copy_index,
    locate_in_padded_batch,
)
from tl_probing.lens.runner.packing import Packing, RecomputeRange, run_packed
from tl_probing.lens.runner.readout import Batch, FullLogitsReadout, Readouts, list_readouts
from tl_probing.lens.runner.scoring import FullLogitsScorer, ReadoutScorer, Scorer, Values
from tl_probing.lens.runner.unedited_pass import UneditedPass
from tl_probing.lens.tokenization.tokens import Tokens

_FIRST_BLOCK_INPUTS = ("blocks.0.hook_resid_pre", "blocks.0.hook_in")


class BatchRun:
    """Scores variants of one batch against its unedited pass, in which it starts at `first_example`.

    Attributes:
        tokens: The batch's tokens.
        baseline: The unedited values, in the order of `get_batch_columns`.
    """

    def __init__(
        self,
        unedited: UneditedPass,
        tokens: Tokens,
        batch: Batch,
        readouts: Readouts,
        *,
        per_position: bool,
        max_packed_tokens: int,
        hooked_layers: Collection[int | None],
        first_example: int = 0,
    ) -> None:
        self.tokens = tokens.take(batch)
        self._unembedder = unembedder = unedited.unembedder
        # A replay's examples are those of the whole pass.
        self._replay = None if first_example else unedited.replay
        self._activations = unedited.activations
        self._max_packed_tokens = max_packed_tokens
        self._hooked_layers = hooked_layers
        self._shape = (len(self.tokens), int(self.tokens.lengths.max()))
        self._token_index = unedited.token_index[first_example:][: self._shape[0], : self._shape[1]]
        get_final_states = partial(self._gather_tokens, unedited.final_states)
        self._scorers: list[Scorer]
        if isinstance(readouts, FullLogitsReadout) and not per_position:
            self._scorers = [FullLogitsScorer(readouts, unembedder, get_final_states, self.tokens)]
        else:
            self._scorers = [
                ReadoutScorer(readout, unembedder, get_final_states, batch, len(tokens), per_position)
                for readout in list_readouts(readouts)
            ]
        self.baseline = np.concatenate([scorer.baseline for scorer in self._scorers])
        self._is_read = np.zeros(self._shape, dtype=bool)
        for scorer in self._scorers:
            self._is_read[scorer.selection.example, scorer.selection.position] = True

    @cached_property
    def cached_activations(self) -> dict[str, Float[Tensor, "batch pos ..."]]:
        """The unedited activations at `cached_sites`, as a padded batch."""
        return {
            site: values[copy_index(self._token_index.copy(), values)] for site, values in self._activations.items()
        }

    def get_cached_rows(self, site: str, selection: Selection) -> Float[Tensor, "row ..."]:
        """Return the unedited activations of some tokens at one of `cached_sites`."""
        return self._gather_tokens(self._activations[site], selection)

    def score(self, variants: Sequence[Variant], update_progress: Callable[[int], object]) -> Values:
        """Return each variant's values. They equal the baseline exactly where a variant modifies nothing."""
        example_count = len(self.tokens)
        values = np.tile(self.baseline, (len(variants), 1))
        stop = (self._is_read * np.arange(1, self._shape[1] + 1)).max(axis=1)
        ranges: dict[int, RecomputeRange] = {}
        reported_count = 0

        def write_changes(index: int, new_values: Float[np.ndarray, " column"]) -> None:
            # A pass returns the baseline for the examples that it did not run.
            np.copyto(values[index], new_values, where=new_values != self.baseline)

        for index, variant in enumerate(variants):
            if not any(len(intervention.selection.example) for intervention in variant):
                continue
            if self._replay is None or not all(is_packable(intervention.site) for intervention in variant):
                values[index] = self._score_full_pass(variant, np.arange(example_count))
                update_progress(example_count)
                reported_count += example_count
            else:
                ranges[index] = RecomputeRange.from_variant(variant, stop, self._replay)
        ranges |= self._drop_unchanged_examples(variants, ranges)
        for chunk in self._split_into_passes(ranges):
            indices, parts = zip(*chunk, strict=True)
            scores = self._score_packed([variants[index] for index in indices], parts)
            for index, part, new_values in zip(indices, parts, scores, strict=True):
                if np.isfinite(new_values).all():
                    write_changes(index, new_values)
                    continue
                # A NaN propagates through masked attention to the other variants in its row, so rerun each alone.
                for is_included in self._split_examples((part.lengths > 0) * self._shape[1]):
                    write_changes(index, self._score_full_pass(variants[index], np.flatnonzero(is_included)))
            segment_count = sum(int(np.count_nonzero(part.lengths)) for part in parts)
            update_progress(segment_count)
            reported_count += segment_count
        update_progress(len(variants) * example_count - reported_count)
        return values

    def score_source(self, source: BatchRun) -> Float[np.ndarray, " column"]:
        """Return the unedited values of `source`. A relative readout compares its logits with this run's."""
        pairs = zip(self._scorers, source._scorers, strict=True)
        return np.concatenate([scorer.score_source(source_scorer) for scorer, source_scorer in pairs])

    def _gather_tokens(self, activation: Float[Tensor, "token ..."], selection: Selection) -> Tensor:
        return activation.index_select(0, copy_index(self._token_index[*selection], activation))

    def _drop_unchanged_examples(
        self, variants: Sequence[Variant], ranges: dict[int, RecomputeRange]
    ) -> dict[int, RecomputeRange]:
        """Return narrower ranges for single edits of the first block's input that write the values already there.

        A patch does so wherever the two prompts have the same token, and these are the most expensive variants.
        """
        indices = [
            index
            for index in ranges
            if len(variants[index]) == 1
            and variants[index][0].site in _FIRST_BLOCK_INPUTS
            and 0 not in self._hooked_layers
        ]
        writer = InterventionWriter(self._unembedder.model, self._unembedder.points)
        for variant_index, index in enumerate(indices):
            assert self._replay is not None
            (intervention,) = variants[index]
            rows = np.arange(len(intervention.selection.example))
            located = LocatedIntervention(intervention, 0, rows, (np.zeros_like(rows), rows), variant_index)
            writer.apply([located], self._replay.get_residuals(0, *intervention.selection)[None])
        return {
            index: ranges[index].restrict_to_examples(is_modified)
            for index, is_modified in zip(indices, writer.get_modified(len(indices), len(self.tokens)), strict=True)
        }

    def _split_into_passes(self, ranges: dict[int, RecomputeRange]) -> Iterator[list[tuple[int, RecomputeRange]]]:
        """Yield each packed pass's variant indices and their ranges, sorted by first layer as `Packing` requires."""
        chunk: list[tuple[int, RecomputeRange]] = []
        chunk_token_count = 0
        for index in sorted(ranges, key=lambda index: (ranges[index].layer, -ranges[index].lengths.max())):
            for part in map(ranges[index].restrict_to_examples, self._split_examples(ranges[index].lengths)):
                token_count = int(part.lengths.sum())
                if chunk and chunk_token_count + token_count > self._max_packed_tokens:
                    yield chunk
                    chunk = []
                    chunk_token_count = 0
                chunk.append((index, part))
                chunk_token_count += token_count
        if chunk:
            yield chunk

    def _split_examples(self, token_counts: Int[np.ndarray, " example"]) -> list[Bool[np.ndarray, " example"]]:
        """Divide the examples that have tokens into sets that fit in a pass, to within one example."""
        has_tokens = token_counts > 0
        if token_counts.sum() <= self._max_packed_tokens or isinstance(self._scorers[0], FullLogitsScorer):
            return [has_tokens] if has_tokens.any() else []
        parts = (token_counts.cumsum() - 1) // self._max_packed_tokens
        return [has_tokens & (parts == part) for part in np.unique(parts[has_tokens])]

    def _score_packed(self, variants: Sequence[Variant], ranges: Sequence[RecomputeRange]) -> Values:
        assert self._replay is not None
        packing = Packing(ranges, self._replay)
        writer = InterventionWriter(self._unembedder.model, self._unembedder.points)
        hidden = run_packed(self._replay, writer, variants, packing, self._is_read, self._hooked_layers)
        is_modified = writer.get_modified(len(variants), len(self.tokens))
        values = []
        for scorer in self._scorers:
            example, position = scorer.selection
            variant_indices, rows = (
                is_modified[:, example] & (position >= packing.first_changed[:, example])
            ).nonzero()
            residuals = hidden[packing.locate_tokens(variant_indices, example[rows], position[rows])]
            final_states = self._unembedder.run_head(residuals[None])[0]
            values.append(scorer.score_variants(len(variants), variant_indices, rows, final_states))
        return np.hstack(values)

    def _score_full_pass(self, variant: Variant, examples: Batch) -> Float[np.ndarray, " column"]:
        model = self._unembedder.model
        tokens = self.tokens.take(examples)
        writer = InterventionWriter(model, self._unembedder.points)
        located = locate_in_padded_batch(variant, examples, len(self.tokens))
        with HookScope() as scope:
            writer.attach_hooks(scope, located, (len(tokens), int(tokens.lengths.max())))
            final_states = self._unembedder.compute_final_states(partial(run_forward, model, tokens))
        writer.require_fired()
        is_modified = writer.get_modified(1, len(self.tokens))[0]
        values = []
        for scorer in self._scorers:
            rows = np.flatnonzero(is_modified[scorer.selection.example])
            example, position = scorer.selection.select_rows(rows)
            selected = final_states[np.searchsorted(examples, example), position]
            values.append(scorer.score_variants(1, np.zeros_like(rows), rows, selected)[0])
        return np.concatenate(values)
