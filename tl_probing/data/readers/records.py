"""Building a table from records whose keys may differ."""

import json
from collections import Counter
from collections.abc import Mapping
from itertools import chain
from typing import Any

import pandas as pd

from tl_probing.data.columns import normalize_text

_OVERFLOW_COLUMN = "other_fields"
_MIN_CELL_BUDGET = 1_000_000
_MAX_CELLS_PER_VALUE = 10


def build_table(records: Mapping[int, dict[str, Any]], required_columns: list[str], index_name: str) -> pd.DataFrame:
    """Build a table of objects, indexed by the keys of `records`, with None where a record lacks a key.

    A column for each rare key would make memory quadratic in the input size. So the keys that exceed a budget of
    cells are stored together, as JSON, in one column.
    """
    key_counts = Counter(chain.from_iterable(records.values()))
    cell_budget = max(_MIN_CELL_BUDGET, _MAX_CELLS_PER_VALUE * key_counts.total())
    required = {"group", *map(normalize_text, required_columns)}
    ranked_keys = [key for key, _ in key_counts.most_common() if normalize_text(key) not in required]
    rare_keys = set(ranked_keys[cell_budget // max(len(records), 1) :])
    columns = {key: [record.get(key) for record in records.values()] for key in key_counts if key not in rare_keys}
    if rare_keys:
        overflow = ({key: value for key, value in record.items() if key in rare_keys} for record in records.values())
        name = _OVERFLOW_COLUMN
        while name in columns:
            name += "_"
        columns[name] = [json.dumps(fields, ensure_ascii=False, default=str) if fields else None for fields in overflow]
    index = pd.Index(list(records), name=index_name)
    return pd.DataFrame({key: pd.Series(values, index, dtype=object) for key, values in columns.items()}, index)
