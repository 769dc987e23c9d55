"""Which input rows each output row of a PyTorch operation depends on.

An operation that is not listed here loses the groups, so an omission causes an error, never wrong groups.
Every function runs with `__torch_function__` disabled.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tl_probing.data.row_groups import Groups, RowGroups, concatenate_groups, discard_groups, merge_groups


def _parse_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


_COPIES = _parse_names(
    "to type type_as float double half bfloat16 bool int short char byte cpu cuda pin_memory clone contiguous detach "
    "data requires_grad share_memory"
)
_RESHAPES = _parse_names("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze")
_MOVES = _parse_names(
    "getitem T mT t transpose swapaxes permute movedim moveaxis select narrow split tensor_split chunk unbind expand "
    "expand_as broadcast_to flip flipud fliplr roll index_select gather take_along_dim repeat repeat_interleave tile"
)
# The axis of each function that has no `dim` parameter.
_JOINS = {"cat": None, "concat": None, "concatenate": None, "stack": None, "vstack": 0, "hstack": 1, "column_stack": 1}
# Operators and functions that ATen does not tag as pointwise.
_ELEMENTWISE = _parse_names(
    "radd rsub rmul rdiv truediv rtruediv floordiv rpow invert and or xor iand ior multiply divide subtract "
    "true_divide negative absolute masked_fill where zero fill dropout batch_norm layer_norm rms_norm normalize "
    "softmax log_softmax"
)
_PRODUCTS = _parse_names("matmul linalg_matmul mm mv linear")
# The index of `dim` among the positional arguments.
_REDUCTIONS = dict.fromkeys(_parse_names("sum mean nanmean std var amax amin max min median logsumexp any all"), 1)
_REDUCTIONS |= dict.fromkeys(_parse_names("norm linalg_norm linalg_vector_norm"), 2)


@dataclass(frozen=True)
class Operation:
    """One call of a PyTorch function. `name` has no leading or trailing underscores."""

    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def operands(self) -> list[Tensor]:
        """The tensors whose values reach the result, which excludes indices and `other` in `x.to(other)`."""
        if self.name.startswith("new") or self.name.endswith("_like"):
            return []
        tensors = list_tensors([*self.args, *(value for key, value in self.kwargs.items() if key != "out")])
        return tensors[:1] if self.name in _COPIES or self.name in _RESHAPES or self.name in _MOVES else tensors

    @property
    def changes_values(self) -> bool:
        return not any(self.name in names for names in (_COPIES, _RESHAPES, _MOVES, _JOINS))

    def infer_groups(self, outputs: list[Tensor], get_groups: Callable[[Tensor], Groups]) -> list[Groups]:
        """Return the groups of each output."""
        operands = [get_groups(operand) for operand in self.operands]
        if self.name in _MOVES and self.args and isinstance(operands[0], RowGroups):
            return [_take_groups(operands[0], indices) for indices in self._move_row_indices()]
        if self._concatenates_rows(outputs[0]):
            return [concatenate_groups(operands)]
        results: list[Groups] = []
        for output in outputs:
            aligned = [
                get_groups(operand)
                for operand in self._list_row_wise_operands(output)
                if operand.shape[:1] == output.shape[:1]
            ]
            results.append(merge_groups(aligned) or discard_groups(operands))
        return results

    def _move_row_indices(self) -> list[Tensor]:
        """Apply the operation to a tensor in which every entry is the index of its row."""
        source, *rest = self.args
        indices = torch.arange(len(source), dtype=torch.int32, device=source.device)
        indices = indices.view(-1, *[1] * (source.ndim - 1))
        # A plain row selection needs one column only.
        if not (self.name == "getitem" and _selects_rows(rest[0])):
            indices = indices.expand(source.shape)
        kwargs = {key: value for key, value in self.kwargs.items() if key != "out"}
        return list_tensors(self.function(indices, *rest, **kwargs))

    def _concatenates_rows(self, output: Tensor) -> bool:
        is_join = self.name in _JOINS and all(operand.ndim == output.ndim for operand in self.operands)
        return is_join and self._get_join_axis(output) == 0

    def _get_join_axis(self, output: Tensor) -> int:
        axis = _JOINS[self.name]
        return ((self._get_dim(1) or 0) if axis is None else axis) % output.ndim

    def _get_dim(self, index: int) -> Any:
        return self.args[index] if len(self.args) > index else self.kwargs.get("dim", self.kwargs.get("axis"))

    def _list_row_wise_operands(self, output: Tensor) -> list[Tensor]:
        """Return the operands whose first axis becomes the first axis of `output`, unless it is broadcast."""
        name = self.name
        operands = self.operands
        if name in _COPIES or name in _RESHAPES:
            return operands
        if name in _JOINS:
            return operands if self._get_join_axis(output) else []
        if name in _REDUCTIONS and not isinstance(dim := self._get_dim(_REDUCTIONS[name]), Tensor):
            axes = dim if isinstance(dim, tuple | list) else [dim]
            keeps_rows = axes and all(type(axis) is int and axis % max(1, operands[0].ndim) for axis in axes)
            return operands[:1] if keeps_rows else []
        if name in _PRODUCTS:
            return operands[:1] if operands[0].ndim >= max(2, output.ndim) else []
        if name == "addmm":
            return [operand for operand in operands[:2] if operand.ndim == 2]
        if name == "einsum" and isinstance(self.args[0], str) and "->" in self.args[0]:
            inputs, result = self.args[0].replace(" ", "").split("->")
            terms = zip(inputs.split(","), operands, strict=True)
            return [operand for term, operand in terms if _shares_first_axis(term, operand, result, output)]
        if name in _ELEMENTWISE or _is_pointwise(name):
            return [operand for operand in operands if operand.ndim == output.ndim]
        return []


def list_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in nested lists and tuples, in order."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in list_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


@cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [] if packet is None else packet.overloads()
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


def _selects_rows(index: Any) -> bool:
    if isinstance(index, list):
        return all(isinstance(item, int) for item in index)
    return isinstance(index, slice) or getattr(index, "ndim", None) == 1


def _shares_first_axis(term: str, operand: Tensor, result: str, output: Tensor) -> bool:
    if term.startswith("...") and result.startswith("..."):
        return operand.ndim - len(term) == output.ndim - len(result) > -len("...")
    return term[:1] == result[:1]


def _take_groups(groups: RowGroups, indices: Tensor) -> Groups:
    """Return the groups of a result in which `indices` gives the source row of every entry."""
    if not indices.ndim or 0 in indices.shape[1:]:
        return None
    # An axis of stride 0 repeats one value, so its first entry is enough.
    indices = indices[(slice(None), *(slice(None if stride else 1) for stride in indices.stride()[1:]))]
    by_row = indices[:, None].flatten(1)
    is_one_row = indices.ndim == 1 and indices.stride(0) == 0 and len(indices) > 1
    if is_one_row or (by_row.shape[1] > 1 and not torch.equal(by_row.amin(1), by_row.amax(1))):
        return discard_groups([groups])
    return groups.take(by_row[:, 0].cpu().numpy())
