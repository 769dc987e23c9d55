"""A tensor subclass that carries provenance and row groups from extraction to the objects fitted on it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tl_probing.artifacts.provenance import Provenance
from tl_probing.data.activation_array import ActivationArray, attach_groups
from tl_probing.data.arguments import as_row_indices
from tl_probing.data.row_groups import Groups, Lost, RowGroups, discard_groups, merge_groups
from tl_probing.data.row_tracking import Operation, list_tensors

# The tensor attributes that are views of the data. Others, such as `grad`, are returned as they are.
_VIEW_ATTRIBUTES = ("T", "mT", "data")


class ActivationTensor(Tensor):
    """Activations, or a tensor computed from them, with their provenance and the groups of their rows.

    PyTorch operations pass both on. An operation that mixes rows marks the groups as lost, and provenance keeps
    only the entries on which all operands agree. Scalars, indices and forward-pass activations stay plain tensors.
    """

    provenance: Provenance
    groups: Groups

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            if name == "__get__":
                name = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
                if name not in _VIEW_ATTRIBUTES:
                    return result
            if not isinstance(result, Tensor | tuple | list) or name.startswith("_foreach"):
                return result
            return _track_result(Operation(name.strip("_"), function, args, kwargs or {}), result)

    def __getitem__(self, index: Any) -> Tensor:
        return super().__getitem__(self._convert_index(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        index = self._convert_index(index)
        super().__setitem__(index, value)
        if isinstance(value, ActivationTensor) and not _is_vector(value):
            expected = _get_groups(self[index])
            if not isinstance(expected, RowGroups) or merge_groups([expected, value.groups]) is not expected:
                self.groups = discard_groups([self.groups, value.groups])
            self.provenance = _intersect_provenance([self.provenance, value.provenance])

    def numpy(self, *, force: bool = False) -> np.ndarray:
        # A plain array loses nothing if each row is its own group.
        return attach_groups(unwrap_tensor(self).numpy(force=force), discard_groups([self.groups]) and self.groups)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unwrap_tensor(self).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(unwrap_tensor(self))

    def _convert_index(self, index: Any) -> Any:
        """Read a Series, or a 0/1 column with a value for each row, as `Activations.select` does."""
        if isinstance(index, tuple):
            return (self._convert_index(index[0]), *index[1:]) if index else index
        is_flat = getattr(index, "ndim", None) == 1 or (isinstance(index, list) and all(map(np.isscalar, index)))
        if isinstance(index, pd.Series) or (is_flat and isinstance(self.groups, RowGroups) and len(index) == len(self)):
            return as_row_indices("index", index, len(self))
        # pandas gives read-only arrays, and torch warns of those.
        return index.copy() if isinstance(index, np.ndarray) else index


def attach_provenance(rows: Tensor, provenance: Provenance, groups: Groups | np.ndarray = None) -> ActivationTensor:
    """Attach provenance and groups to a tensor, without copying it."""
    result = rows.as_subclass(ActivationTensor)
    result.provenance = provenance
    result.groups = RowGroups.from_identifiers(groups) if isinstance(groups, np.ndarray) else groups
    return result


def unwrap_tensor(x: Tensor) -> Tensor:
    """Return the plain tensor that shares the memory and the autograd graph of `x`."""
    return x.as_subclass(Tensor) if isinstance(x, ActivationTensor) else x


def get_provenance(x: Any) -> Provenance:
    """Return a copy of the provenance of `x`, which is empty unless `x` is an `ActivationTensor`."""
    return copy.deepcopy(x.provenance) if isinstance(x, ActivationTensor) else {}


def get_groups(x: Any) -> np.ndarray | None:
    """Return each row's group, or None if `x` has no groups.

    Raises:
        ValueError: If `x` was computed from grouped rows by an operation that lost their groups.
    """
    groups = _get_groups(x)
    if groups is Lost.GROUPS:
        raise ValueError(
            "These rows were computed from grouped activations by an operation that mixes or moves rows, so their "
            "groups are unknown, and a split by row would leak. Pass groups=, such as acts.independent_groups(), "
            "or np.arange(len(x)) if the rows are independent."
        )
    return None if groups is None else groups.codes


def _get_groups(x: Any) -> Groups:
    return x.groups if isinstance(x, ActivationTensor | ActivationArray) else None


def _track_result(operation: Operation, result: Any) -> Any:
    outputs = list_tensors(result)
    operands = operation.operands
    sources = [operand for operand in operands if isinstance(operand, ActivationTensor)]
    if not sources or not outputs or (not isinstance(result, Tensor) and len(outputs) != len(result)):
        return result
    provenance = _infer_provenance(operation, sources)
    arguments = list_tensors([*operation.args, *operation.kwargs.values()])
    wrapped = []
    for output, groups in zip(outputs, operation.infer_groups(outputs, _get_groups), strict=True):
        if isinstance(output, ActivationTensor):
            # An in-place operation, or a conversion that returned its input.
            output.provenance = provenance
            output.groups = groups
        elif not any(output is argument for argument in arguments) and _should_track(output, operands, sources):
            output = attach_provenance(output, provenance, groups)
        wrapped.append(output)
    return wrapped[0] if isinstance(result, Tensor) else type(result)(wrapped)


def _should_track(output: Tensor, operands: list[Tensor], sources: list[ActivationTensor]) -> bool:
    if not output.ndim or output.dtype == torch.int64 or output.layout != torch.strided:
        return False
    plain = [operand for operand in operands if not isinstance(operand, ActivationTensor)]
    # A `[batch, pos, ...]` result of a model's activations or weights belongs to its forward pass.
    if output.ndim > 2 and any(operand.ndim > 2 or isinstance(operand, torch.nn.Parameter) for operand in plain):
        return False
    # The provenance of a mean or a direction does not describe the plain rows that it is applied to.
    return not all(map(_is_vector, sources)) or (output.ndim <= 2 and all(operand.ndim < 2 for operand in plain))


def _is_vector(x: ActivationTensor) -> bool:
    """Whether `x` is one vector, such as a mean, and not a value for each of several rows."""
    return x.numel() == x.shape[-1:].numel() and not (isinstance(x.groups, RowGroups) and len(x) > 1)


def _infer_provenance(operation: Operation, sources: list[ActivationTensor]) -> Provenance:
    first = next((operand for operand in operation.operands if operand.is_floating_point()), sources[0])
    if not isinstance(first, ActivationTensor) and first.ndim > 1:
        return {}
    provenance = _intersect_provenance([source.provenance for source in sources])
    is_transformed = operation.changes_values or any("transformed" in source.provenance for source in sources)
    return provenance | {"transformed": True} if is_transformed else provenance


def _intersect_provenance(records: list[Provenance]) -> Provenance:
    """Return the entries on which all records agree: a difference of two sites has a model but no site."""
    first, *others = records
    return {key: value for key, value in first.items() if all(other.get(key) == value for other in others)}
