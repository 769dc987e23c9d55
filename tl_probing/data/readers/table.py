"""`read_table`: a table of texts or chats, in any supported format."""

from collections.abc import Collection
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from tl_probing.data.columns import resolve_roles
from tl_probing.data.examples import Examples
from tl_probing.data.readers.arrow import is_dataset, read_dataset, read_parquet
from tl_probing.data.readers.cells import parse_groups, parse_labels, parse_texts
from tl_probing.data.readers.column_types import MISSING, format_cells, infer_column, narrow_dtype
from tl_probing.data.readers.delimited import read_delimited
from tl_probing.data.readers.json_file import read_json
from tl_probing.data.readers.suffixes import TREEBANK_SUFFIXES, WORKBOOK_SUFFIXES
from tl_probing.data.readers.workbook import read_workbook

_UNSUPPORTED_SUFFIXES = (
    *(".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".feather", ".pkl", ".pickle"),
    *(".gz", ".bz2", ".xz", ".zip", ".zst"),
)


def read_table(
    path: str | PathLike[str] | Any,
    text: str = "text",
    label: str | None = "label",
    group: str | None = None,
    *,
    missing: Collection[str] = MISSING,
    sheet: str | None = None,
) -> Examples:
    """Read one example from each row of a table.

    Args:
        path: A CSV, TSV, JSON Lines, JSON, Parquet or .xlsx file, a Hugging Face dataset, or its saved directory.
        text: The column of strings or chats. A string is never changed, so it may read "NA". A chat is a list of
            messages, or that list as JSON.
        label: The column of labels, or None for unlabeled rows.
        group: The column of groups, which a split never divides. Defaults to the column "group" if there is one.
            Values that differ only in case, spacing, Unicode form or a final period are one group.
        missing: The markers of a missing label, which is an error. With `()`, only a blank label is missing.
        sheet: The name of a workbook's sheet, if several have these columns.

    Returns:
        Examples with text rows and the table's other columns, as `Examples.from_frame` returns them.

    Raises:
        ValueError: If the table is malformed, ambiguous or too large. The message names the line or row.
    """
    if isinstance(missing, str):
        raise TypeError(f"missing must be a collection of strings, such as [{missing!r}], got {missing!r}.")
    if is_dataset(path):
        source_name = "The dataset"
        file_name = getattr(getattr(path, "info", None), "dataset_name", None) or "dataset"
    elif isinstance(path, str | PathLike):
        source_name = str(path)
        file_name = Path(path).name
        path = Path(path).expanduser()
    else:
        hint = " Use Examples.from_frame." if isinstance(path, pd.DataFrame) else ""
        raise TypeError(f"path must be a file path or a Hugging Face dataset, got {type(path).__name__}.{hint}")
    required_columns = [name for name in dict.fromkeys((text, label, group)) if name is not None]
    try:
        table, has_types = _read_cells(path, required_columns, sheet)
        if table.empty:
            raise ValueError("the table has no rows.")
        roles = resolve_roles(table.columns, text, label, group)
        table = _parse_columns(_drop_blank_rows(table, roles["text"]), roles, has_types, missing, source_name)
        examples = Examples.from_frame(table, text, label, group)
    except ValueError as error:
        raise ValueError(f"{source_name}: {error}") from None
    return replace(examples, source={"file": file_name, **examples.source})


def _read_cells(source: Any, required_columns: list[str], sheet: str | None) -> tuple[pd.DataFrame, bool]:
    """Return the unparsed table, and whether its format records the types of its columns."""
    suffix = source.suffix.lower() if isinstance(source, Path) else ""
    if sheet is not None and suffix not in WORKBOOK_SUFFIXES:
        raise ValueError(f"it is not a workbook, so it has no sheet {sheet!r}.")
    if not isinstance(source, Path) or source.is_dir():
        return read_dataset(source, required_columns), True
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise ValueError(f"{suffix} files are not supported. Save the table as CSV, JSON Lines, Parquet or .xlsx.")
    if suffix in TREEBANK_SUFFIXES:
        raise ValueError("the file is a treebank, not a table. Use read_conllu.")
    if suffix in WORKBOOK_SUFFIXES:
        return read_workbook(source, required_columns, sheet), False
    if suffix in (".parquet", ".pq"):
        return read_parquet(source, required_columns), True
    if suffix in (".jsonl", ".ndjson", ".json"):
        return read_json(source, required_columns), True
    return read_delimited(source, required_columns), False


def _drop_blank_rows(table: pd.DataFrame, text_column: str) -> pd.DataFrame:
    candidates = table[table[text_column].isna() | (table[text_column] == "")]
    if candidates.empty or len(candidates) == len(table):
        return table
    return table.drop(candidates.index[(candidates.apply(format_cells) == "").all(axis=1)])


def _parse_columns(
    table: pd.DataFrame, roles: dict[str, str], has_types: bool, missing: Collection[str], source_name: str
) -> pd.DataFrame:
    columns = {}
    for name, column in table.items():
        if name == roles["text"]:
            columns[name] = parse_texts(column)
        elif name == roles.get("label"):
            columns[name] = parse_labels(column, missing, source_name)
        elif name == roles.get("group"):
            columns[name] = parse_groups(column)
        else:
            columns[name] = narrow_dtype(column) if has_types else infer_column(column)
    return pd.DataFrame(columns)
