"""Conversion of array-like activations to validated tensors."""

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor


def promote_to_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def as_tensor(x: ArrayLike) -> Tensor:
    """Convert `x` to a plain float32 or float64 tensor, sharing memory where possible."""
    if not isinstance(x, Tensor):
        array = np.asarray(x)
        if array.dtype.kind not in "biuf":
            raise TypeError(
                f"Expected a tensor or an array of real numbers, such as acts[site], got {type(x).__name__} "
                f"with values of dtype {array.dtype}."
            )
        x = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    # A subclass would add its overhead to every later operation, and could reach a model's forward pass.
    return promote_to_float32(x if type(x) in (Tensor, torch.nn.Parameter) else x.as_subclass(Tensor))


def as_rows(x: ArrayLike) -> Float[Tensor, "row d"]:
    """Convert `x` to a finite, detached float32 or float64 matrix on the same device."""
    rows = as_tensor(x).detach()
    if rows.ndim != 2 or 0 in rows.shape:
        raise ValueError(f"Activations must be a non-empty [row, d] matrix, but their shape is {tuple(rows.shape)}.")
    require_finite(rows, "The activations")
    return rows


def allocate_like(like: Tensor, *shape: int) -> Tensor:
    """Allocate an uninitialized tensor with the device and the dtype, float32 or float64, of `like`."""
    if not like.is_cpu:
        return like.new_empty(shape)
    # NumPy requests huge pages. With PyTorch's allocator, page faults take longer than filling a large matrix.
    return torch.from_numpy(np.empty(shape, f"f{like.itemsize}"))


def require_finite(rows: Float[Tensor, "row ..."], name: str) -> None:
    # A sum is one pass with no copy, and propagates any NaN or infinity.
    if rows.sum(dtype=torch.promote_types(rows.dtype, torch.float32)).isfinite():
        return
    invalid_rows = (~rows.isfinite()).reshape(len(rows), -1).any(dim=1).nonzero()
    if len(invalid_rows):
        raise ValueError(
            f"{name} contain NaN or infinity in {len(invalid_rows)} row(s), first in row {int(invalid_rows[0])}."
        )
