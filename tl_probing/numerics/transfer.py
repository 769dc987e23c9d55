"""Copies between the host and a device, with few synchronizations."""

from collections import defaultdict, deque
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

# CUDA copies up to 64 KiB from pageable memory asynchronously.
_MAX_STAGED_BYTES = 1 << 15
# PyTorch never returns pinned memory to the system.
_MAX_PENDING_BYTES = 1 << 28


def copy_to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return CPU copies of `tensors`, with one transfer for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype].append(index)
    copies = list(tensors)
    for indices in groups.values():
        joined = torch.cat([tensors[index].flatten() for index in indices]).cpu()
        for index, part in zip(indices, joined.split([tensors[index].numel() for index in indices]), strict=True):
            copies[index] = part.view(tensors[index].shape)
    return copies


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`, without waiting for the kernels queued there."""
    if device.type == "cuda" and tensor.is_cpu and tensor.nbytes > _MAX_STAGED_BYTES:
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=device.type != "cpu")


class RowWriter:
    """Writes rows into matrices. Rows from a GPU reach a host matrix while later kernels run, or in `flush`."""

    def __init__(self) -> None:
        self._pending: deque[tuple[torch.cuda.Event, Tensor, Tensor, Tensor]] = deque()
        self._pending_bytes = 0

    def write(self, matrix: Float[Tensor, "row d"], index: Int[Tensor, " new"], rows: Float[Tensor, "new d"]) -> None:
        """Set `matrix[index]` to `rows`."""
        if not (rows.is_cuda and matrix.is_cpu) or rows.nbytes > _MAX_PENDING_BYTES:
            matrix.index_copy_(0, copy_to_device(index, matrix.device), rows.to(matrix.device))
            return
        pinned_rows = rows.to("cpu", non_blocking=True)
        self._pending.append((torch.cuda.current_stream(rows.device).record_event(), matrix, index, pinned_rows))
        self._pending_bytes += rows.nbytes
        # One write for each new one, so that the host never stops queueing kernels for long.
        if self._pending[0][0].query():
            self._complete_oldest()
        while self._pending_bytes > _MAX_PENDING_BYTES:
            self._complete_oldest()

    def flush(self) -> None:
        while self._pending:
            self._complete_oldest()

    def _complete_oldest(self) -> None:
        event, matrix, index, rows = self._pending.popleft()
        event.synchronize()
        matrix.index_copy_(0, index, rows)
        self._pending_bytes -= rows.nbytes
