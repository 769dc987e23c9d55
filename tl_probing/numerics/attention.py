"""Running explicit attention, softmax(q @ k * scale + mask) @ v, without storing a score for every head and token pair.

The model's code still determines every operation. The product of queries and keys is evaluated lazily, and the later
operations that treat each query separately are recorded. At the product with the values, PyTorch's fused kernel runs
them if they are standard attention. Otherwise, as with soft caps and sinks, they run as written on a chunk of queries
at a time. Any other use of the scores, such as a hook's, computes them all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from tl_probing.numerics.matmul import FastMatmulMode

# With fewer scores per head, recording the operations costs more than fusion saves.
_MIN_SCORE_COUNT = 48 * 48
# On an accelerator, fusion also pays for a large batch of short prompts, whose heads need not be copied.
_MIN_ACCELERATOR_BATCH_SCORES = 1 << 20
_CPU_CHUNK_SCORES = 1 << 22
_ACCELERATOR_CHUNK_SCORES = 1 << 26
# Recognizing a causal mask synchronizes with the host, which pays only for long prompts.
_MIN_QUERIES_FOR_SYNCHRONIZATION = 1024
# GPU kernels scale their logits, so a dtype's minimum would overflow, and a fully masked row could become NaN.
_MIN_MASK_VALUE = -1e30
# cuDNN's backend builds a kernel for each new shape, and nearly every batch has one.
_CUDA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

_METADATA_FUNCTIONS = {
    Tensor.size,
    Tensor.dim,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}
_ELEMENTWISE_FUNCTIONS = {
    *(getattr(Tensor, name) for name in ("add", "sub", "mul", "div", "masked_fill", "where", "to")),
    *(torch.tanh, torch.where, torch.isnan, torch.isneginf, torch.zeros_like),
}
_AXIS_FUNCTIONS = {F.softmax, Tensor.max, Tensor.all, torch.cat}
_PRODUCT_FUNCTIONS = {torch.matmul, Tensor.matmul}
_INTERCEPTED_FUNCTIONS = {*_PRODUCT_FUNCTIONS, F.linear, torch.addmm}


@dataclass(frozen=True, eq=False)
class _StandardAttention:
    """The first steps of the computation that `scaled_dot_product_attention` performs."""

    queries: Float[Tensor, "batch head query d_head"]
    keys: Float[Tensor, "batch head d_head key"]
    prepare_mask: Callable[[Tensor], Tensor | None]
    dtype: torch.dtype
    scale: float = 1.0
    mask: Tensor | None = None
    has_softmax: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.queries.shape[:3], self.keys.shape[3])

    def append_operation(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> _StandardAttention | None:
        """Return these steps followed by `func`, or None if `func` is not the next step of standard attention."""
        is_unmasked = self.mask is None and not self.has_softmax
        if func is Tensor.mul and is_unmasked and not kwargs and isinstance(args[0], float) and args[0] > 0:
            return replace(self, scale=self.scale * args[0])
        if func is Tensor.add and is_unmasked and not kwargs and type(args[0]) is Tensor:
            return replace(self, mask=args[0]) if self._accepts_mask(args[0]) else None
        # The kernel works in float32 or better, which covers a half-precision model's upcast for the softmax.
        dtypes = (self.queries.dtype, torch.promote_types(self.queries.dtype, torch.float32))
        if func is F.softmax and not self.has_softmax and (dtype := kwargs.get("dtype") or self.dtype) in dtypes:
            return replace(self, dtype=dtype, has_softmax=True)
        if func is Tensor.to and not kwargs and len(args) == 1 and any(args[0] is dtype for dtype in dtypes):
            return self if args[0] is self.dtype else replace(self, dtype=args[0])
        return None

    def accepts_values(self, values: Float[Tensor, "batch head key d_head"]) -> bool:
        return (
            self.has_softmax
            and values.dtype == self.dtype == self.queries.dtype
            and values.shape[:2] == self.queries.shape[:2]
            # With values of another width, as in DeepSeek, only CUDA has a kernel that stores no scores.
            and (values.is_cuda or values.shape[3] == self.queries.shape[3])
        )

    def _accepts_mask(self, mask: Tensor) -> bool:
        batch_size, head_count, *token_counts = self.shape
        return (
            mask.dtype == self.queries.dtype
            and list(mask.shape[2:]) == token_counts
            and mask.shape[0] in (1, batch_size)
            and mask.shape[1] in (1, head_count)
        )

    def compute_output(
        self, values: Float[Tensor, "batch head key d_head"]
    ) -> Float[Tensor, "batch head query d_head"]:
        mask = None if self.mask is None else self.prepare_mask(self.mask)
        is_causal = mask is None and self.mask is not None
        with sdpa_kernel(_CUDA_BACKENDS) if values.is_cuda else nullcontext():
            return F.scaled_dot_product_attention(
                self.queries, self.keys.mT, values, mask, is_causal=is_causal, scale=self.scale
            )


class _RowOperation:
    """A recorded call whose result for a query depends only on that query's rows of its operands.

    Attributes:
        standard: The steps so far, if they are those of standard attention.
        versions: The version counter of each tensor that the result depends on.
    """

    def __init__(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], query_count: int) -> None:
        self.func = func
        self.arguments = _map_operands(_get_operation, args, kwargs)
        self.query_count = query_count
        self.standard: _StandardAttention | None = None
        operands = _list_operands(*self.arguments)
        self.inputs = [operand for operand in operands if isinstance(operand, _RowOperation)]
        self.versions: list[Any] = [*source.versions for source in self.inputs] + _read_versions(operands)

    @cached_property
    def empty(self) -> Any:
        """The result for no queries, which has the dtype and the other sizes."""
        return self.compute_rows(slice(0), {source: source.empty for source in self.inputs})

    @cached_property
    def result(self) -> Float[Tensor, "batch head query key"]:
        result = self.empty.new_empty(*self.empty.shape[:2], self.query_count, self.empty.shape[3])
        for rows, chunk in self._iterate_chunks():
            result[:, :, rows] = chunk
        return result

    @property
    def is_pending(self) -> bool:
        """Whether `result` is not computed yet. Once it is, it may have been changed in place."""
        return "result" not in vars(self)

    def compute_rows(self, rows: slice, computed: dict[_RowOperation, Any]) -> Any:
        def select_rows(operand: Any) -> Any:
            if isinstance(operand, _RowOperation):
                return operand.compute_rows(rows, computed)
            has_rows = isinstance(operand, Tensor) and operand.shape[-2:-1] == (self.query_count,)
            return operand[..., rows, :] if has_rows else operand

        if self not in computed:
            args, kwargs = _map_operands(select_rows, *self.arguments)
            computed[self] = self.func(*args, **kwargs)
        return computed[self]

    def multiply_values(self, values: Float[Tensor, "batch head key d_head"]) -> Tensor:
        if self.standard is not None and self.standard.accepts_values(values):
            self._require_unchanged_operands()
            return self.standard.compute_output(values)
        return torch.cat([chunk @ values for _, chunk in self._iterate_chunks()], dim=2)

    def _iterate_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        self._require_unchanged_operands()
        batch_size, head_count, _, key_count = self.empty.shape
        chunk_size = max(1, _get_chunk_score_count(self.empty) // (batch_size * head_count * key_count))
        for start in range(0, self.query_count, chunk_size):
            rows = slice(start, start + chunk_size)
            yield rows, self.compute_rows(rows, {})

    def _require_unchanged_operands(self) -> None:
        if any(operand._version != version for operand, version in self.versions):
            raise RuntimeError(
                "A tensor was modified in place after attention scores were derived from it and before they were "
                "computed. In a hook that keeps attention scores or patterns, keep their clone()."
            )


class _LazyAttentionScores(Tensor):
    """Attention scores that are not computed yet. The tensor's storage is a single value, which is never read."""

    operation: _RowOperation

    @classmethod
    def from_operation(cls, operation: _RowOperation) -> _LazyAttentionScores:
        if (standard := operation.standard) is not None:
            like, dtype, shape = standard.queries, standard.dtype, standard.shape
        else:
            like = operation.empty
            dtype, shape = like.dtype, (*like.shape[:2], operation.query_count, like.shape[3])
        scores = (
            like.new_full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype).expand(shape).as_subclass(cls)
        )
        scores.operation = operation
        return scores

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA_FUNCTIONS:
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        inputs = [operand.operation for operand in _list_operands(args, kwargs) if isinstance(operand, cls)]
        if inputs and all(source.is_pending and source.query_count == inputs[0].query_count for source in inputs):
            if func in _PRODUCT_FUNCTIONS and not kwargs and type(args[1]) is Tensor and args[1].ndim == 4:
                return inputs[0].multiply_values(args[1])
            if func is F.dropout and kwargs.get("training") is False:
                return args[0]
            if _is_row_operation(func, args, kwargs) and not torch.is_grad_enabled():
                return cls._record(func, args, kwargs, inputs[0].query_count)
        return cls._call_eagerly(func, args, kwargs)

    @classmethod
    def _record(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any], query_count: int) -> Any:
        operation = _RowOperation(func, args, kwargs, query_count)
        source = operation.inputs[0]
        if source.standard is not None and isinstance(args[0], cls):
            operation.standard = source.standard.append_operation(func, args[1:], kwargs)
        if operation.standard is not None:
            return args[0] if operation.standard is source.standard else cls.from_operation(operation)
        if func is Tensor.max:
            fields = (_RowOperation(itemgetter(index), [operation], {}, query_count) for index in range(2))
            results: Any = tuple(map(cls.from_operation, fields))
            return torch.return_types.max(results)
        if operation.empty.ndim != 4 or operation.empty.shape[2] or operation.empty.device != source.empty.device:
            return cls._call_eagerly(func, args, kwargs)
        return args[0] if operation.empty is source.empty else cls.from_operation(operation)

    @classmethod
    def _call_eagerly(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(cls, lambda scores: scores.operation.result, (tuple(args), kwargs))
        return func(*args, **kwargs)


class FusedAttention(FastMatmulMode):
    """`FastMatmulMode`, with attention fused too.

    Args:
        uses_operator: Whether the model writes `queries @ keys`, as a `HookedTransformer` does, and not
            `torch.matmul`. Its attention is never standard, so it is recorded only if it exceeds one chunk.
    """

    def __init__(self, *, uses_operator: bool = False) -> None:
        super().__init__()
        self._uses_operator = uses_operator
        # Layers share their masks.
        self._prepared_masks = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        # This method runs for every tensor operation and attribute, and on a GPU the host often limits the speed.
        if func not in _INTERCEPTED_FUNCTIONS:
            return func(*args, **kwargs) if kwargs else func(*args)
        is_product = func is (Tensor.matmul if self._uses_operator else torch.matmul)
        if is_product and not kwargs and not torch.is_grad_enabled() and self._should_record(*args):
            queries, keys = args
            operation = _RowOperation(partial(torch.matmul, other=keys), [queries], {}, queries.shape[2])
            operation.versions += _read_versions([keys])
            operation.standard = _StandardAttention(queries, keys, self._prepare_mask, queries.dtype)
            return _LazyAttentionScores.from_operation(operation)
        return super().__torch_function__(func, types, args, kwargs)

    def _should_record(self, left: Tensor, right: Tensor) -> bool:
        return (
            type(left) is type(right) is Tensor
            and left.ndim == right.ndim == 4
            and left.shape[:2] == right.shape[:2]
            and right.stride(2) == 1
            and left.is_floating_point()
            and not (torch.amp.is_autocast_available(left.device.type) and torch.is_autocast_enabled(left.device.type))
            and self._has_enough_scores(left, right.shape[3])
        )

    def _has_enough_scores(self, queries: Tensor, key_count: int) -> bool:
        score_count = queries.shape[:3].numel() * key_count
        if self._uses_operator and score_count <= _get_chunk_score_count(queries):
            return False
        return queries.shape[2] * key_count >= _MIN_SCORE_COUNT or (
            not queries.is_cpu and score_count >= _MIN_ACCELERATOR_BATCH_SCORES
        )

    def _prepare_mask(self, mask: Tensor) -> Tensor | None:
        """Return the mask to give the kernel, or None if its faster causal form gives the same values."""
        version = None if mask.is_inference() else mask._version
        if self._prepared_masks.get(mask, (-1,))[0] != version:
            is_causal = _is_causal(mask)
            minimum = max(_MIN_MASK_VALUE, torch.finfo(mask.dtype).min)
            clamped = None if is_causal or mask.is_cpu else mask.clamp(min=minimum)
            self._prepared_masks[mask] = (version, is_causal, clamped)
        _, is_causal, clamped = self._prepared_masks[mask]
        if is_causal:
            return None
        return mask if clamped is None else clamped


def _map_operands(
    function: Callable[[Any], Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Apply `function` to each argument, or to its items. `tree_map` would cost more than the attention it records."""

    def map_argument(argument: Any) -> Any:
        return type(argument)(map(function, argument)) if type(argument) in (list, tuple) else function(argument)

    return list(map(map_argument, args)), {name: map_argument(argument) for name, argument in kwargs.items()}


def _list_operands(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    operands: list[Any] = []
    _map_operands(operands.append, args, kwargs)
    return operands


def _get_operation(operand: Any) -> Any:
    return operand.operation if isinstance(operand, _LazyAttentionScores) else operand


def _read_versions(operands: Sequence[Any]) -> list[tuple[Tensor, int]]:
    return [(item, item._version) for item in operands if isinstance(item, Tensor) and not item.is_inference()]


def _is_causal(mask: Tensor) -> bool:
    """Padding on the right is allowed, because a causal mask already hides it from every token of the prompt."""
    query_count, key_count = mask.shape[-2:]
    if query_count != key_count or not (mask.is_cpu or query_count >= _MIN_QUERIES_FOR_SYNCHRONIZATION):
        return False
    minimum = torch.finfo(mask.dtype).min
    is_padding = (mask.diagonal(dim1=-2, dim2=-1) != 0).cumsum(-1) > 0
    return torch.equal(
        mask, mask.new_full(mask.shape[-2:], minimum).triu_(1).masked_fill(is_padding[..., None, :], minimum)
    )


def _is_row_operation(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if "out" in kwargs or (func is torch.where and len(args) != 3):
        return False
    if func in _AXIS_FUNCTIONS:
        return kwargs.get("dim") == -1 and (func in (F.softmax, torch.cat) or kwargs.get("keepdim") is True)
    if func is Tensor.__getitem__:
        return type(args[1]) is tuple and [*map(type, args[1])] == [type(...), slice]
    return func in _ELEMENTWISE_FUNCTIONS


def _get_chunk_score_count(like: Tensor) -> int:
    return _CPU_CHUNK_SCORES if like.is_cpu else _ACCELERATOR_CHUNK_SCORES
