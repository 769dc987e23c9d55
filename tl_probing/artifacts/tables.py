"""Separating the parts of a table that Parquet would reject or alter."""

from typing import Any

import numpy as np
import pandas as pd

# Parquet turns lists into arrays, pads dicts, and converts integers to floats in a column with None.
_PARQUET_OBJECT_TYPES = ("string", "bytes", "date", "datetime", "time", "decimal", "empty")


def split_table(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return a table that Parquet preserves, and the remaining arguments of `join_table`."""
    names = table.columns.tolist()
    has_valid_names = table.columns.is_unique and all(isinstance(name, str) for name in names)
    stored = table.set_axis(names if has_valid_names else [str(index) for index in range(len(names))], axis=1)
    objects = {}
    categories = {}
    for index, (name, column) in enumerate(list(stored.items())):
        if isinstance(column.dtype, pd.CategoricalDtype):
            categories[index] = (column.cat.categories.to_frame(index=False), bool(column.cat.ordered))
            stored[name] = column.cat.codes.to_numpy()
        elif column.dtype == object and pd.api.types.infer_dtype(column) not in _PARQUET_OBJECT_TYPES:
            objects[index] = column.tolist()
            stored[name] = None
    return stored, {"names": names, "objects": objects, "categories": categories}


def join_table(
    stored: pd.DataFrame,
    names: list[Any],
    objects: dict[int, list[Any]],
    categories: dict[int, tuple[pd.DataFrame, bool]],
) -> pd.DataFrame:
    """Rebuild a table from the result of `split_table`."""
    for index, values in objects.items():
        stored[stored.columns[index]] = np.fromiter(values, dtype=object, count=len(values))
    for index, (levels, ordered) in categories.items():
        codes = stored.iloc[:, index].to_numpy()
        stored[stored.columns[index]] = pd.Categorical.from_codes(codes, levels.iloc[:, 0].array, ordered)
    return stored.set_axis(pd.Index(names), axis=1)
