"""Conversion of labels to arrays, class indices and regression targets."""

import reprlib
from collections.abc import Callable, Mapping, Set
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from tl_probing.data.limits import MAX_CLASSES, require_within

_MAX_BIN_COUNT = 16
_MIN_ROWS_PER_BIN = 20


def as_array(values: Any) -> np.ndarray:
    """Convert a tensor, Series or list to an array. Unlike `np.asarray`, do not coerce `[1, "a"]` to strings."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy().view(np.ndarray)
    array = np.asarray(values)
    if array.dtype.kind == "U" and isinstance(values, list | tuple):
        objects = np.asarray(values, dtype=object)
        # Subclasses of str stay objects too: NumPy would truncate an enum's name to the length of its value.
        return array if set(map(type, objects.flat)) <= {str, np.str_} else objects
    first_type = type(next(array.flat, None))
    if array.dtype == object and first_type in (int, bool, float) and set(map(type, array.flat)) == {first_type}:
        # Infer a numeric dtype for an object column that holds one numeric type.
        return np.array(array.tolist())
    return array


def map_distinct(function: Callable[[Any], str], values: pd.Series) -> np.ndarray:
    """Map `function` over `values`, with one call for each distinct value. The values 1 and 1.0 are distinct."""
    return np.array(list(map(lru_cache(maxsize=None, typed=True)(function), values.tolist())), dtype=object)


def as_labels(labels: Any, row_count: int, name: str = "label") -> np.ndarray:
    """Convert a sequence, Series, tensor or single column to one value for each row, matched by position."""
    if isinstance(labels, Set | Mapping | str):
        raise TypeError(f"Expected an ordered sequence with one {name} for each row, got {reprlib.repr(labels)}.")
    values = as_array(labels)
    if values.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"Expected one {name} for each of {row_count} rows, but their shape is {values.shape}.")
    return values.reshape(row_count)


def require_no_missing(values: Any, name: str, unit: str = "row") -> None:
    """Raise `ValueError` if a value is None or NaN. `name` and `unit` are used in the message."""
    missing = np.flatnonzero(pd.isna(values))
    if len(missing):
        raise ValueError(
            f"The {name} is missing (None or NaN) in {len(missing)} {unit}(s), first in {unit} {missing[0]}."
        )


def encode_classes(labels: Any, row_count: int) -> tuple[np.ndarray, Int[np.ndarray, " row"]]:
    """Return the sorted classes and each row's class index."""
    values = as_labels(labels, row_count)
    if not row_count:
        raise ValueError("There are no labels.")
    require_no_missing(values, "label")
    codes, classes = pd.factorize(values)
    try:
        order = np.argsort(classes)
    except TypeError:
        type_names = sorted({type(value).__name__ for value in classes})
        if len(type_names) > 1:
            raise ValueError(f"The labels mix types ({', '.join(type_names)}). Convert them to one.") from None
        # Types such as enums define no ordering.
        order = np.argsort([str(value) for value in classes])
    codes = order.argsort()[codes]
    classes = classes[order]
    if pd.api.types.infer_dtype(classes) in ("floating", "mixed-integer-float"):
        float_classes = classes.astype(float)
        if not np.isfinite(float_classes).all():
            raise ValueError("The labels contain infinity.")
        if (float_classes != float_classes.round()).any():
            raise ValueError(
                "Unknown label type: continuous. These labels are fractional numbers, not classes. "
                "Bin them, or pass continuous=True where that is offered."
            )
    require_within(len(classes), MAX_CLASSES, "This set of labels", "classes", "Are they ids, or free text?")
    if len(classes) < 2:
        raise ValueError(f"The labels contain only one class ({classes.tolist()[0]!r}); at least 2 are required.")
    return classes.astype(values.dtype), codes.astype(np.int64)


def as_continuous_labels(labels: Any, row_count: int) -> Float[np.ndarray, " row"]:
    """Convert labels to finite, non-constant regression targets."""
    raw_values = as_labels(labels, row_count, "number")
    values = np.asarray(pd.to_numeric(raw_values, errors="coerce"), dtype=float)
    if len(invalid_rows := np.flatnonzero(~np.isfinite(values))):
        raise ValueError(
            f"A ridge probe needs a finite number as each label, not text, NaN or infinity, "
            f"but row {invalid_rows[0]} has {raw_values[invalid_rows[0]]!r}."
        )
    if not np.ptp(values):
        raise ValueError(f"All {row_count} sample(s) have the label {values[0]:g}, so there is nothing to predict.")
    return values


def bin_values(labels: Any, row_count: int) -> tuple[np.ndarray, Int[np.ndarray, " row"]]:
    """Divide numeric labels into quantile bins. Return each bin's minimum, and each row's bin index."""
    values = as_continuous_labels(labels, row_count)
    minimums = np.unique(values)
    bin_count = int(np.clip(row_count // _MIN_ROWS_PER_BIN, 2, _MAX_BIN_COUNT))
    if len(minimums) > bin_count:
        quantiles = np.unique(np.quantile(values, np.arange(bin_count) / bin_count, method="inverted_cdf"))
        minimums = quantiles if len(quantiles) > 1 else minimums[:2]
    return minimums, minimums.searchsorted(values, side="right") - 1
