"""The NumPy array that `ActivationTensor.numpy` returns, so that a conversion does not drop the rows' groups."""

from typing import Any

import numpy as np

from tl_probing.data.row_groups import Groups, RowGroups, discard_groups, merge_groups


class ActivationArray(np.ndarray):
    """Rows with their groups. Row indexing, copies and row-wise arithmetic keep them; other operations lose them."""

    groups: Groups = None

    def __array_finalize__(self, source: Any) -> None:
        self.groups = discard_groups([_get_array_groups(source)])

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(function, types, args, kwargs)
        return attach_groups(result, discard_groups([self.groups])) if type(result) is np.ndarray else result

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Receive the result of a ufunc. `context` is None for a reduction or an accumulation."""
        if return_scalar:
            return array[()]
        ufunc, operands = context[:2] if context else (None, ())
        row_wise = operands[:1] if ufunc is np.matmul else operands
        aligned = [item for item in row_wise if np.ndim(item) == array.ndim and np.shape(item)[:1] == array.shape[:1]]
        return attach_groups(
            array, merge_groups(list(map(_get_array_groups, aligned))) or discard_groups([self.groups])
        )

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        if not isinstance(result, np.ndarray):
            return result
        groups: Groups = discard_groups([self.groups])
        rows = index[0] if isinstance(index, tuple) and index else index
        if isinstance(self.groups, RowGroups) and result.ndim == self.ndim and rows is not None:
            indices = np.arange(len(self))[rows]
            groups = self.groups.take(indices) if indices.shape == result.shape[:1] else groups
        return attach_groups(result, groups)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return attach_groups(np.asarray(self).astype(*args, **kwargs), self.groups)

    def copy(self, *args: Any, **kwargs: Any) -> Any:
        return attach_groups(np.asarray(self).copy(*args, **kwargs), self.groups)


def attach_groups(array: np.ndarray, groups: Groups) -> np.ndarray:
    """Return a view of `array` with `groups`. It is a plain array if it is no matrix, or has no groups."""
    if array.ndim < 2 or groups is None:
        return np.asarray(array)
    result = np.asarray(array).view(ActivationArray)
    result.groups = groups
    return result


def _get_array_groups(value: Any) -> Groups:
    return value.groups if isinstance(value, ActivationArray) else None
