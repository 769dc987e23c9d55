"""Means, scales and covariances that stay accurate with large offsets and outlier dimensions."""

from collections.abc import Iterable
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.numerics.matmul import linear, prefers_onednn

CHUNK_ROWS = 2048
_GRAM_BLOCKS = 4
# A temporary of this size stays in the CPU's cache.
_CPU_CHUNK_ELEMENTS = 1 << 19


def get_widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def count_chunk_rows(x: Float[Tensor, "row d"]) -> int:
    """Return the number of rows of `x` to process at once in an elementwise operation."""
    return min(CHUNK_ROWS, max(16, _CPU_CHUNK_ELEMENTS // x.shape[1:].numel())) if x.is_cpu else CHUNK_ROWS


def compute_mean_and_scale(x: Float[Tensor, "row d"]) -> tuple[Float[Tensor, " d"], Float[Tensor, " d"]]:
    """Compute each column's mean and standard deviation. A constant column gets a scale of 1."""
    accumulator_dtype = get_widest_float(x.device)
    chunks = x.split(count_chunk_rows(x))
    # Subtracting the first row makes a constant column exactly zero, and removes any large offset.
    origin = x[0]
    # One buffer serves every chunk: a new one would cost more in page faults than in arithmetic.
    buffer = x.new_empty(chunks[0].shape)
    sums = [torch.sub(rows, origin, out=buffer[: len(rows)]).sum(0) for rows in chunks]
    mean = origin + (torch.stack(sums).sum(0, dtype=accumulator_dtype) / len(x)).to(x.dtype)
    sums = [torch.sub(rows, mean, out=buffer[: len(rows)]).square_().sum(0) for rows in chunks]
    squares = torch.stack(sums).sum(0, dtype=accumulator_dtype)
    scale = (squares / len(x)).sqrt().to(x.dtype)
    return mean, torch.where(scale > 4 * torch.finfo(x.dtype).eps * mean.abs(), scale, 1.0)


def compute_gram(chunks: Iterable[Float[Tensor, "row d"]]) -> Float[Tensor, "d d"]:
    """Compute `x.T @ x` from one or more chunks of the rows of `x`."""
    iterator = iter(chunks)
    first = next(iterator)
    total = first.new_zeros(first.shape[1], first.shape[1])
    for chunk in chain([first], iterator):
        add_upper_gram(total, chunk)
    return total.triu_().add_(total.triu(1).T)


def add_upper_gram(total: Float[Tensor, "d d"], x: Float[Tensor, "row d"]) -> None:
    """Add the upper triangle of `x.T @ x` to `total`; entries below the diagonal are undefined."""
    block = max(128, -(-x.shape[1] // _GRAM_BLOCKS))
    # oneDNN would copy each block of columns, where other kernels read them in place.
    columns = x.T.contiguous() if x.is_cpu and prefers_onednn(block) else x.T
    for start in range(0, len(columns), block):
        total[start : start + block, start:] += linear(columns[start : start + block], columns[start:])
