"""Matrix products on the fastest kernel that PyTorch ships for the device.

PyTorch sends float32 CPU products to MKL. Its other library, oneDNN, is twice as fast on AMD processors that have
AVX-512. On other AMD processors it gains only where reading the weights dominates, and on Intel's it is up to twice as
slow. Both work in full float32. `torch.backends.mkldnn.enabled = False` keeps MKL everywhere.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_PROCESSOR = torch.cpu.get_capabilities()
# Below this many weights, building a oneDNN kernel costs more than it saves.
_MIN_WEIGHT_ELEMENTS = 1 << 16
_MIN_ROWS_FOR_WEIGHT_COPY = 128
_MAX_ROWS_WITHOUT_AVX512 = 40
# MKL repacks a weight that exceeds the caches slowly, as an unembedding or a large model's layer does.
_MIN_LARGE_WEIGHT_ELEMENTS = 1 << 23
_MAX_ROWS_FOR_LARGE_WEIGHT = 400
# A smaller matrix stays in the cache, where the default kernel's matrix-vector product has the least overhead.
_MIN_ELEMENTS_TO_PARALLELIZE = 1 << 20
_ROW_BLOCK_COUNT = 16


def prefers_onednn(n_rows: int, weight_size: int = 0) -> bool:
    """Return whether oneDNN is available and faster than MKL for `n_rows` rows on this processor."""
    max_rows = _MAX_ROWS_FOR_LARGE_WEIGHT if weight_size >= _MIN_LARGE_WEIGHT_ELEMENTS else _MAX_ROWS_WITHOUT_AVX512
    is_faster = "AMD" in _PROCESSOR.get("cpu_name", "") and (n_rows <= max_rows or _PROCESSOR.get("avx512_f", False))
    return HAS_ONEDNN and is_faster and bool(torch.backends.mkldnn.enabled)


def linear(
    x: Float[Tensor, "... inner"],
    weight: Float[Tensor, "out inner"],
    bias: Float[Tensor, " out"] | None = None,
) -> Float[Tensor, "... out"]:
    """Compute `x @ weight.T + bias`. `weight` may be a transposed view at no cost."""
    if _should_use_onednn(x, weight, bias):
        if not _is_dense(weight):
            weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def compute_weighted_row_sums(
    coefficients: Float[Tensor, "sum row"], matrix: Float[Tensor, "row d"]
) -> Float[Tensor, "sum d"]:
    """Compute `coefficients @ matrix`, with a thread for each block of rows when there are few sums."""
    sum_count = coefficients.shape[0]
    if not matrix.is_cpu or sum_count * matrix.numel() < _MIN_ELEMENTS_TO_PARALLELIZE:
        return coefficients @ matrix
    has_faster_kernel = sum_count > (4 if prefers_onednn(_MAX_ROWS_WITHOUT_AVX512 + 1) else _MAX_ROWS_WITHOUT_AVX512)
    # The blocks' partial sums must be much smaller than the matrix.
    if has_faster_kernel or len(matrix) < 4 * _ROW_BLOCK_COUNT * sum_count:
        return linear(coefficients, matrix.T)
    # For this shape MKL uses one thread, and oneDNN copies the matrix.
    end = len(matrix) - len(matrix) % _ROW_BLOCK_COUNT
    shape = (_ROW_BLOCK_COUNT, end // _ROW_BLOCK_COUNT)
    partial_sums = coefficients[:, :end].unflatten(1, shape).transpose(0, 1).bmm(matrix[:end].unflatten(0, shape))
    return partial_sums.sum(0).addmm_(coefficients[:, end:], matrix[end:])


def compute_row_products(
    vectors: Float[Tensor, "vector d"], matrix: Float[Tensor, "row d"]
) -> Float[Tensor, "vector row"]:
    """Compute `vectors @ matrix.T`. Unlike `linear`, it assumes that a small `matrix` is in the cache."""
    is_cached = vectors.shape[0] <= 2 and matrix.numel() < _MIN_ELEMENTS_TO_PARALLELIZE
    return F.linear(vectors, matrix) if is_cached else linear(vectors, matrix)


class FastMatmulMode(TorchFunctionMode):
    """While active in this thread, a model's linear layers go through `linear`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not kwargs:
            if func is F.linear:
                return linear(*args)
            if func is torch.addmm and args[0].shape == args[2].shape[1:]:
                return linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))


def _should_use_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not x.is_cpu:
        return False
    operands = (x, weight) if bias is None else (x, weight, bias)
    n_rows = x.shape[:-1].numel()
    return (
        prefers_onednn(n_rows, weight.numel() if weight.is_contiguous() else 0)
        and weight.numel() >= _MIN_WEIGHT_ELEMENTS
        and weight.ndim == 2
        and x.ndim >= 2
        and x.numel() > 0
        and all(t.is_cpu and t.dtype == torch.float32 for t in operands)
        and not (torch.is_grad_enabled() and any(t.requires_grad for t in operands))
        and not torch.is_autocast_enabled("cpu")
        and (_is_dense(weight) or n_rows >= _MIN_ROWS_FOR_WEIGHT_COPY)
        and (bias is None or (bias.ndim == 1 and bias.is_contiguous()))
    )


def _is_dense(weight: Tensor) -> bool:
    """Other strides, such as a slice of a fused weight, would get oneDNN's slow reference kernel."""
    return weight.is_contiguous() or weight.T.is_contiguous()
