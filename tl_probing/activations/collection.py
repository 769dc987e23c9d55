"""Distributing an extraction across processes, and collecting its rows in memory or in a store."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from tqdm.auto import tqdm

from tl_probing.activations.row_extractor import Batch, Matrices, RowExtractor
from tl_probing.activations.sharded_matrices import ROW_INDICES_KEY
from tl_probing.artifacts.distributed import get_world_size, map_across_ranks, run_on_all_ranks, run_on_main_rank
from tl_probing.artifacts.store import Store

# A process holds at most two shards in memory, and loses at most those when it is killed.
_ROWS_PER_SHARD = 2048
_MAX_BATCHES_PER_SHARD = 8
_MIN_ROUND_COUNT = 4


def extract_to_memory(
    extractor: RowExtractor, batches: Sequence[Batch], device: str | torch.device, bar: tqdm
) -> Matrices:
    if get_world_size() == 1:
        return extractor.read(batches, device, bar.update)
    matrices: Matrices = {}
    for chunk, chunk_matrices in map_across_ranks(
        run_on_main_rank(lambda: list(_group_into_chunks(extractor, batches))), extractor.read
    ):
        examples = np.concatenate(chunk)
        rows = torch.from_numpy(extractor.get_rows_for_examples(examples))
        for site, values in chunk_matrices.items():
            if site not in matrices:
                matrices[site] = values.new_empty(len(extractor.plan.rows), values.shape[1], device=device)
            matrices[site][rows] = values.to(device)
        bar.update(int(extractor.tokens.lengths[examples].sum()))
    # A process that was given no batch does not know the head counts.
    extractor.n_heads = run_on_main_rank(lambda: extractor.n_heads)
    return matrices


def extract_to_store(extractor: RowExtractor, batches: Sequence[Batch], store: Store, bar: tqdm) -> None:
    """Write shards for the rows that `store` lacks. A background thread writes each while the next is computed."""
    pending_writes: list[Future[None]] = []

    def wait_for_write() -> None:
        if pending_writes:
            pending_writes.pop().result()

    def write_shard(chunk: Sequence[Batch]) -> None:
        rows = extractor.get_rows_for_examples(np.concatenate(chunk))
        tensors = extractor.read(chunk) | {ROW_INDICES_KEY: torch.from_numpy(rows)}
        wait_for_write()
        pending_writes.append(writer.submit(store.add_shard, f"{rows[0]:09}", tensors))

    def count_tokens(chunk: Sequence[Batch]) -> int:
        return sum(int(extractor.tokens.lengths[batch].sum()) for batch in chunk)

    chunks = run_on_main_rank(partial(_find_missing_chunks, extractor, batches, store))
    bar.update(count_tokens(batches) - sum(map(count_tokens, chunks)))
    with ThreadPoolExecutor(1) as writer:
        for chunk, _ in map_across_ranks(chunks, write_shard):
            bar.update(count_tokens(chunk))
        run_on_all_ranks(wait_for_write)


def _find_missing_chunks(extractor: RowExtractor, batches: Sequence[Batch], store: Store) -> list[list[Batch]]:
    """Keep the batches of an uninterrupted run, so that the rows are bit-identical."""
    example_of_row = extractor.plan.rows["example"].to_numpy()
    is_stored = np.zeros(len(extractor.tokens), dtype=bool)
    for shard in store.open_shards():
        is_stored[example_of_row[shard.read(ROW_INDICES_KEY).numpy()]] = True
    missing = (batch[~is_stored[batch]] for batch in batches)
    return list(
        _group_into_chunks(
            extractor, [batch for batch in missing if len(batch) and len(extractor.get_rows_for_examples(batch))]
        )
    )


def _group_into_chunks(extractor: RowExtractor, batches: Sequence[Batch]) -> Iterator[list[Batch]]:
    """Group consecutive batches into chunks. A process handles one chunk per round."""
    max_batch_count = np.clip(len(batches) // (_MIN_ROUND_COUNT * get_world_size()), 1, _MAX_BATCHES_PER_SHARD)
    chunk: list[Batch] = []
    row_count = 0
    for batch in batches:
        chunk.append(batch)
        row_count += len(extractor.get_rows_for_examples(batch))
        if len(chunk) == max_batch_count or row_count >= _ROWS_PER_SHARD:
            yield chunk
            chunk, row_count = [], 0
    if chunk:
        yield chunk
