"""A table of variants by examples, computed in blocks that can be distributed, checkpointed and split to fit memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from tl_probing.artifacts.digest import compute_digest
from tl_probing.artifacts.distributed import get_world_size, is_main_process, map_across_ranks, run_on_main_rank
from tl_probing.artifacts.store import Store
from tl_probing.lens.passes.out_of_memory import AdaptiveBatchSizer
from tl_probing.lens.runner.batch_run import BatchRun
from tl_probing.lens.runner.interventions import Variant
from tl_probing.lens.runner.readout import Batch

type VariantIndices = Int[np.ndarray, " variant"]
# The keys are "examples", "variants" and "values", which has a row for each reference and then for each variant.
type BlockResult = dict[str, Tensor]

_SELF_TEST_VARIANT_COUNT = 8
# An interrupted run loses its current block. Smaller blocks would leave forward passes half empty.
_MIN_BLOCK_COUNT = 8
_MAX_VARIANTS_PER_BLOCK = 256


class StartedBatch(NamedTuple):
    """A batch after its unedited pass. `references` are rows to return before the variants', the baseline first."""

    run: BatchRun
    get_variant: Callable[[int], Variant]
    references: Sequence[Float[np.ndarray, " column"]]


class Sweep:
    """Scores `variant_count` variants on every example.

    `get_columns` returns the indices of a batch's value columns. `needs_whole_batch` forbids splitting a batch.
    """

    def __init__(
        self,
        start_batch: Callable[[Batch], StartedBatch],
        variant_count: int,
        lengths: Int[np.ndarray, " example"],
        get_columns: Callable[[Batch], Int[np.ndarray, " column"]],
        needs_whole_batch: bool,
        progress_bar: tqdm,
    ) -> None:
        self._start_batch = start_batch
        self._lengths = lengths
        self._needs_whole_batch = needs_whole_batch
        self._progress_bar = progress_bar
        self._example_sizer = AdaptiveBatchSizer()
        self._variant_sizer = AdaptiveBatchSizer()
        self._last_started: dict[bytes, StartedBatch] = {}
        self._get_columns = get_columns
        self._column_count = len(get_columns(np.arange(len(lengths))))
        self._values = np.zeros((variant_count, self._column_count))
        self._is_computed = np.zeros((variant_count, len(lengths)), dtype=bool)
        self._is_started = np.zeros(len(lengths), dtype=bool)
        self._references: dict[int, np.ndarray] = {}

    def run_self_test(self, batch: Batch) -> list[Tensor]:
        """Score evenly spaced variants on `batch`. Stores record the result, so the choice must not change."""
        variant_count = len(self._values)
        variants = np.linspace(0, variant_count - 1, min(variant_count, _SELF_TEST_VARIANT_COUNT)).astype(np.int64)
        return [self._compute_values(batch, variants)]

    def matches_store(self, store: Store, tolerance: float) -> bool:
        """Recompute every stored variant on one example of each batch, and every stored example under one variant."""
        results_by_batch = defaultdict(list)
        for result in store.read_tensors():
            results_by_batch[tuple(result["examples"].tolist())].append(result)
        for examples, results in results_by_batch.items():
            variants = torch.cat([result["variants"] for result in results]).numpy()
            reference_count = len(results[0]["values"]) - len(results[0]["variants"])
            references = results[0]["values"][:reference_count]
            stored = torch.vstack([references, *(result["values"][reference_count:] for result in results)])
            if (variants >= len(self._values)).any():
                return False
            if not self._reproduces_values(np.array(examples), variants, stored, tolerance):
                return False
        return True

    def fill(self, batches: Sequence[Batch], store: Store | None) -> Float[np.ndarray, "row column"]:
        """Compute whatever `store` lacks. Return the references, followed by each variant's values."""
        if store:
            self._record_results(run_on_main_rank(store.read_tensors))
        blocks = list(self._plan_blocks(run_on_main_rank(lambda: list(batches)), has_store=store is not None))

        def compute_missing(block: tuple[Batch, VariantIndices]) -> list[BlockResult]:
            batch, variants = block
            missing = variants[~self._is_computed[np.ix_(variants, batch)].all(axis=1)]
            has_references = all(column in self._references for column in self._get_columns(batch).tolist())
            return [] if has_references and not len(missing) else self._compute_block(batch, missing)

        for _, results in map_across_ranks(blocks, compute_missing):
            if store and is_main_process():
                for result in results:
                    store.add_shard(compute_digest([result["examples"], result["variants"]])[:16], result)
            self._record_results(results)
        references = np.stack([self._references[column] for column in range(self._values.shape[1])], axis=1)
        return np.vstack([references, self._values])[:, : self._column_count]

    def _reproduces_values(
        self, batch: Batch, variants: VariantIndices, stored: Float[Tensor, "row batch"], tolerance: float
    ) -> bool:
        magnitudes = stored.nan_to_num(0, 0, 0).abs()
        # Rounding error grows with the baseline, even where an edit brings the value near zero.
        scales = magnitudes.maximum(magnitudes[0]).amax(1, keepdim=True).clamp(min=0.01 * magnitudes.max())

        def is_close(actual: Tensor, rows: list[int] | slice, columns: slice) -> bool:
            expected = stored[rows, columns]
            if actual.shape != expected.shape:
                return False
            return bool((actual - expected).abs().le(tolerance * scales[rows]).all())

        if self._needs_whole_batch or not len(variants):
            return is_close(self._compute_values(batch, variants), slice(None), slice(None))
        reference_count = len(stored) - len(variants)
        effects = (stored[reference_count:] - stored[0]).abs()
        # Choose the example and the variant that are most often affected, which best reveal a difference.
        column = int(effects.sqrt().sum(0).argmax())
        row = int(effects.sqrt().sum(1).argmax())
        columns = slice(column, column + 1)
        rows = [*range(reference_count), reference_count + row]
        return is_close(self._compute_values(batch[columns], variants), slice(None), columns) and is_close(
            self._compute_values(batch, variants[[row]]), rows, slice(None)
        )

    def _plan_blocks(self, batches: Sequence[Batch], has_store: bool) -> Iterator[tuple[Batch, VariantIndices]]:
        """In each round every process takes one batch. A last, incomplete round is divided by variant."""
        world_size = get_world_size()
        variant_count = len(self._values)
        chunk_count = 1
        if has_store:
            chunk_count = max(_MIN_BLOCK_COUNT // len(batches), math.ceil(variant_count / _MAX_VARIANTS_PER_BLOCK))
        chunks = np.array_split(np.arange(variant_count), max(1, min(chunk_count, variant_count)))
        for start in range(0, len(batches), world_size):
            round_batches = batches[start : start + world_size]
            if len(round_batches) == world_size or not variant_count:
                yield from ((batch, chunk) for chunk in chunks for batch in round_batches)
            else:
                for batch in round_batches:
                    yield from ((batch, chunk[rank::world_size]) for chunk in chunks for rank in range(world_size))

    def _compute_values(self, batch: Batch, variants: VariantIndices) -> Float[Tensor, "row batch"]:
        return torch.hstack([result["values"] for result in self._compute_block(batch, variants)])

    def _compute_block(self, batch: Batch, variants: VariantIndices) -> list[BlockResult]:
        """Return one result for each sub-batch that fits in memory."""
        if self._needs_whole_batch:
            return [self._compute_result(variants, batch)]
        max_length = int(self._lengths[batch].max())
        sub_batches = self._example_sizer.run_in_batches(batch, partial(self._compute_result, variants), max_length)
        return [result for _, result in sub_batches]

    def _compute_result(self, variants: VariantIndices, batch: Batch) -> BlockResult:
        if batch.tobytes() not in self._last_started:
            self._last_started.clear()
            self._last_started[batch.tobytes()] = self._start_batch(batch)
        run, get_variant, references = self._last_started[batch.tobytes()]

        def score_variants(indices: VariantIndices) -> np.ndarray:
            return run.score(list(map(get_variant, indices)), self._progress_bar.update)

        scores = [values for _, values in self._variant_sizer.run_in_batches(variants, score_variants, len(batch))]
        arrays = {"examples": batch, "variants": variants, "values": np.vstack([*references, *scores])}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _record_results(self, results: Sequence[BlockResult]) -> None:
        for result in results:
            batch, variants, values = (result[name].numpy() for name in ("examples", "variants", "values"))
            columns = self._get_columns(batch)
            if values.shape[1] != len(columns):
                # The metric returned one number for all examples.
                self._column_count = 1
                values = values.repeat(len(batch), axis=1)
            references, values = np.split(values, [len(values) - len(variants)])
            pairs = zip(columns.tolist(), references.T.copy(), strict=True)
            baseline = np.array([self._references.setdefault(column, reference)[0] for column, reference in pairs])
            # Floating-point error depends on batch composition, so subtract the baseline of the same block.
            shifted = np.where(values == references[0], baseline, values + (baseline - references[0]))
            self._values[np.ix_(variants, columns)] = shifted
            self._is_computed[np.ix_(variants, batch)] = True
            self._is_started[batch] = True
        if not self._progress_bar.disable:
            # Without variants, the bar counts the unedited examples.
            is_done = self._is_computed if len(self._values) else self._is_started
            self._progress_bar.update(int(is_done.sum()) - self._progress_bar.n)
