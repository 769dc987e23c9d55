"""Collective operations across the processes of `accelerate launch` or `torchrun`. They also work in one process."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import distributed
from tqdm.auto import tqdm
lazy from accelerate import PartialState

from tl_probing.artifacts.messages import deserialize_message, serialize_message

_is_alone = ContextVar("alone", default=False)
_ERROR_TYPES = {error.__name__: error for error in (FileExistsError, OSError, ValueError, TypeError, Exception)}
# A dead process closes its connections, which the others detect at once, so this only limits slow processes.
_COLLECTIVE_TIMEOUT = timedelta(days=1)


@contextmanager
def alone() -> Iterator[None]:
    """Disable work sharing between processes inside the block.

    Use it for calls that the other processes do not make, or make with different arguments.

    Yields:
        None.
    """
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def get_world_size() -> int:
    return _get_rank_and_world_size()[1]


def is_main_process() -> bool:
    return _get_rank_and_world_size()[0] == 0


def process_device() -> str:
    """Return the GPU of this process's local rank.

    Returns:
        "cuda" with the local rank as its index in a distributed run, "cuda" in a single process, or "cpu" if there
        is no GPU.
    """
    if not torch.cuda.is_available():
        return "cpu"
    # Launchers use a rank of -1 for a run that is not distributed.
    local_rank = int(os.environ.get("LOCAL_RANK") or -1)
    return "cuda" if local_rank < 0 else f"cuda:{local_rank % torch.cuda.device_count()}"


def create_progress_bar(title: str, total: int, unit: str, shown: bool) -> tqdm:
    """Create a progress bar that only the main process displays."""
    return tqdm(total=total, desc=title, unit=unit, disable=not (shown and is_main_process()))


def run_on_all_ranks[T](function: Callable[[], T]) -> list[T]:
    """Call `function` in every process and return all results in rank order. An error in one is raised in all."""
    if get_world_size() == 1:
        return [function()]
    try:
        with alone():
            message = serialize_message((function(), None))
    except Exception as error:
        type_name = next(name for name, error_type in _ERROR_TYPES.items() if isinstance(error, error_type))
        _all_gather_bytes(serialize_message((None, (type_name, str(error)))))
        raise
    replies = list(map(deserialize_message, _all_gather_bytes(message)))
    for rank, (_, failure) in enumerate(replies):
        if failure:
            type_name, text = failure
            raise _ERROR_TYPES[type_name](f"Process {rank} failed: {text}")
    return [value for value, _ in replies]


def run_on_main_rank[T](function: Callable[[], T]) -> T:
    """Call `function` in the main process, and broadcast its result."""
    local_function: Callable[[], Any] = function if is_main_process() else wait_for_all_ranks
    return run_on_all_ranks(local_function)[0]


def wait_for_all_ranks() -> None:
    """Block until every process has reached this barrier."""
    run_on_all_ranks(lambda: None)


def map_across_ranks[Unit, T](units: Sequence[Unit], function: Callable[[Unit], T]) -> Iterator[tuple[Unit, T]]:
    """Yield `(unit, function(unit))` in every process. Each round assigns one unit to each process."""
    rank, world_size = _get_rank_and_world_size()
    for start in range(0, len(units), world_size):
        round_units = units[start : start + world_size]
        local_function: Callable[[], Any] = (
            partial(function, round_units[rank]) if rank < len(round_units) else wait_for_all_ranks
        )
        yield from zip(round_units, run_on_all_ranks(local_function), strict=False)


def split_batches_across_ranks(batches: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Split the batches if there are fewer of them than processes."""
    split_count = -(-get_world_size() // len(batches))
    return [*np.array_split(batch, min(split_count, len(batch))) for batch in batches]


def _get_rank_and_world_size() -> tuple[int, int]:
    if _is_alone.get() or not distributed.is_available():
        return 0, 1
    if distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank = int(os.environ.get("RANK") or -1)
    world_size = int(os.environ.get("WORLD_SIZE") or -1)
    return (rank, world_size) if rank >= 0 and world_size > 0 else (0, 1)


@cache
def _get_process_group() -> Any:
    """Return a dedicated CPU process group, which uses no GPU memory and is separate from the user's collectives."""
    if not distributed.is_initialized():
        atexit.register(PartialState(cpu=not torch.cuda.is_available()).destroy_process_group)
    return distributed.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)


def _all_gather_bytes(message: bytes) -> list[bytes]:
    """Return every process's message. torch's `all_gather_object` would pickle them."""
    group = _get_process_group()
    rank, world_size = _get_rank_and_world_size()
    sizes = [torch.tensor(0) for _ in range(world_size)]
    try:
        distributed.all_gather(sizes, torch.tensor(len(message)), group)
        buffers = [bytearray(message if sender == rank else int(size)) for sender, size in enumerate(sizes)]
        for sender, buffer in enumerate(buffers):
            distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), sender, group)
    except RuntimeError as error:
        raise ConnectionError(
            "Another process stopped, or never made this call. Run again; a store keeps the finished shards."
        ) from error
    return list(map(bytes, buffers))
