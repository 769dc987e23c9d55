"""One conversion for each kind of scalar or per-row argument. Errors name the parameter and its value."""

import math
import reprlib
from collections.abc import Collection, Set
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from tl_probing.data.labels import as_array

# The range that NumPy, PyTorch and scikit-learn all accept.
_MAX_SEED = 2**32 - 1
_MIN_MEMORY_BYTES = 1 << 10


def as_integer(name: str, value: object, minimum: int = 0, maximum: int | None = None) -> int:
    """Convert a Python, NumPy or PyTorch integer to `int`, and check that it is within the inclusive bounds."""
    value = _unwrap_scalar(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {reprlib.repr(value)}.")
    _require_in_range(name, int(value), minimum, maximum)
    return int(value)


def as_number(name: str, value: object, minimum: float | None = None, maximum: float | None = None) -> float:
    """Convert a Python, NumPy or PyTorch number to a finite `float` within the inclusive bounds."""
    value = _unwrap_scalar(value)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {reprlib.repr(value)}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}.")
    _require_in_range(name, float(value), minimum, maximum)
    return float(value)


def as_positive_number(name: str, value: object) -> float:
    """Convert a Python, NumPy or PyTorch number to a finite `float` greater than 0."""
    number = as_number(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be positive, got {value}.")
    return number


def as_seed(seed: object) -> int:
    """Convert one random seed to `int`."""
    return as_integer("seed", seed, 0, _MAX_SEED)


def is_seed_list(seed: object) -> bool:
    """Return whether the `seed` argument is a sequence of seeds, instead of one."""
    return isinstance(seed, list | tuple | range) or getattr(seed, "ndim", 0) > 0


def as_seeds(seed: Any) -> list[int]:
    """Convert one random seed or a sequence of seeds to a list of distinct seeds."""
    seeds = list(dict.fromkeys(map(as_seed, seed if is_seed_list(seed) else [seed])))
    if not seeds:
        raise ValueError(f"seed must contain at least one seed, got {seed!r}.")
    return seeds


def as_memory_limit(memory: object) -> int | None:
    """Convert the `memory` argument to a byte count. None selects the default."""
    if memory is None:
        return None
    if isinstance(memory, str):
        raise TypeError(f"memory must be a number of bytes, such as 4 * 2**30, got {memory!r}.")
    byte_count = int(as_number("memory", memory))
    if byte_count < _MIN_MEMORY_BYTES:
        raise ValueError(f"memory is in bytes and must be at least {_MIN_MEMORY_BYTES}, got {memory!r}.")
    return byte_count


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise `ValueError` unless `value` is one of `choices`."""
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {reprlib.repr(value)}.")


def require_ordered(name: str, values: object) -> None:
    """Raise `TypeError` if `values` is a set, whose order differs between processes."""
    if isinstance(values, Set):
        raise TypeError(f"{name} must be an ordered sequence, got the set {reprlib.repr(values)}.")


def as_row_values(name: str, values: Any, row_count: int) -> np.ndarray:
    """Convert an argument that has one value for each row of a table with the index 0 to `row_count - 1`."""
    require_ordered(name, values)
    array = as_array(values)
    if array.shape != (row_count,):
        raise ValueError(f"{name} must have one value for each of {row_count} rows, got shape {array.shape}.")
    if isinstance(values, pd.Series) and _is_reordered_range(values.index):
        # It may be a sorted column of the table itself, or a column of the shuffled frame that the table came from.
        raise ValueError(
            f"{name} is a Series whose index is a reordering of the rows ({reprlib.repr(values.index.tolist())}). "
            "Pass its .sort_index() to match by index, or its .to_numpy() to match by position."
        )
    return array


def as_row_indices(name: str, rows: Any, row_count: int) -> Int[np.ndarray, " selected"]:
    """Convert a slice, a boolean or 0/1 mask, or a sequence of row indices to non-negative row indices."""
    if isinstance(rows, slice):
        return np.arange(row_count)[rows].copy()
    require_ordered(name, rows)
    array = as_array(rows)
    if array.ndim == 1 and not len(array):
        return np.zeros(0, dtype=np.int64)
    if array.ndim == 1 and _is_mask(array, row_count):
        return np.flatnonzero(as_row_values(name, rows, row_count))
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise TypeError(
            f"{name} must be a slice, a mask without missing values or a list of indices, got {reprlib.repr(rows)}."
        )
    if len(invalid := array[(array < -row_count) | (array >= row_count)]):
        raise ValueError(f"{name} contains the index {invalid[0]}, but there are {row_count} rows.")
    return array.astype(np.int64) % row_count


def _is_mask(array: np.ndarray, row_count: int) -> bool:
    if array.dtype.kind == "b":
        return True
    is_binary = array.dtype.kind in "iuf" and len(array) == row_count and bool(np.isin(array, (0, 1)).all())
    # With one or two rows, [0], [0, 1] and [1, 0] are also every row's index.
    return is_binary and not (array.dtype.kind != "f" and np.array_equal(np.sort(array), np.arange(row_count)))


def _is_reordered_range(index: pd.Index) -> bool:
    is_integer = pd.api.types.is_integer_dtype(index)
    return is_integer and not index.is_monotonic_increasing and index.sort_values().equals(pd.RangeIndex(len(index)))


def _unwrap_scalar(value: Any) -> object:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _require_in_range(name: str, value: float, minimum: float | None, maximum: float | None) -> None:
    if minimum is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    if maximum is not None and value > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}.")
