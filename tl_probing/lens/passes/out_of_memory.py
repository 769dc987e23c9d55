"""Reducing the batch size when the device runs out of memory."""

import gc
import sys
from collections.abc import Callable, Iterator

import numpy as np
import torch
from jaxtyping import Int
lazy from accelerate.utils.memory import should_reduce_batch_size

type Indices = Int[np.ndarray, " item"]


class AdaptiveBatchSizer:
    """Limits the batch size after an out-of-memory error, and applies that limit to later calls too."""

    def __init__(self) -> None:
        self._size_limit = sys.maxsize

    def run_in_batches[T](
        self, indices: Indices, function: Callable[[Indices], T], item_size: int = 1
    ) -> Iterator[tuple[Indices, T]]:
        """Call `function` on consecutive batches of `indices`, halving the batch size after an out-of-memory error.

        `item_size` is one index's contribution to the size limit, such as its token count.
        """
        while len(indices):
            batch = indices[: max(1, self._size_limit // item_size)]
            try:
                result = function(batch)
            except RuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    # The caller may retry with smaller items, of which many fit.
                    self._size_limit = sys.maxsize
                    raise
                self._size_limit = len(batch) // 2 * item_size
            else:
                yield batch, result
                indices = indices[len(batch) :]
                continue
            _release_memory()


def call_if_memory_suffices[T](function: Callable[[], T]) -> T | None:
    """Return the result of `function`, or None after an out-of-memory error."""
    try:
        return function()
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
    _release_memory()
    return None


def _release_memory() -> None:
    """Free a failed call's tensors. Its exception references them until the `except` block ends."""
    gc.collect()
    torch.cuda.empty_cache()


def _is_out_of_memory(error: RuntimeError) -> bool:
    # Only CUDA has an exception class for it. accelerate recognizes the messages of other devices.
    return isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)
