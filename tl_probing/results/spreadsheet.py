"""Writing tables that are safe to open in a spreadsheet."""

from pathlib import Path
from typing import Any

import pandas as pd


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` to `path`. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = table.rename(columns=_escape_formula)
    for index, (_, column) in enumerate(table.items()):
        if not pd.api.types.is_numeric_dtype(column):
            safe.isetitem(index, pd.Series([*map(_escape_formula, column.astype(object))], table.index, dtype=object))
    # With any other line ending, a carriage return inside a text goes unquoted and starts a new row.
    # Without a byte-order mark, Excel decodes the file in the system code page.
    safe.to_csv(path, index=False, lineterminator="\r\n", encoding="utf-8-sig")


def _escape_formula(value: Any) -> Any:
    is_formula = isinstance(value, str) and (value[:1] in ("\t", "\r") or value.lstrip()[:1] in ("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
