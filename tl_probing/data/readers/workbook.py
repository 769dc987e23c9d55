"""Excel workbooks."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

import pandas as pd
lazy from openpyxl import load_workbook
lazy from openpyxl.utils.escape import unescape

from tl_probing.data.columns import find_column
from tl_probing.data.limits import require_readable_size
from tl_probing.data.readers.header import HEADER_SEARCH_ROWS, drop_repeated_headers, parse_header, rank_header
from tl_probing.data.readers.records import build_table

# The number formats that show a value as it was typed.
_LITERAL_FORMATS = ("General", "@", "0")


def read_workbook(path: Path, required_columns: list[str], sheet: str | None) -> pd.DataFrame:
    """Read the sheet that has the required columns, indexed by row number. The first of them holds the texts."""
    try:
        with ZipFile(path) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
        require_readable_size("the uncompressed workbook", byte_count=byte_count)
        with warnings.catch_warnings():
            # openpyxl warns about each style and extension that it would drop if it saved the file.
            warnings.filterwarnings("ignore", module="openpyxl")
            with closing(load_workbook(path, read_only=True, data_only=True)) as workbook:
                records = _read_records(*_find_header(workbook, required_columns, sheet), required_columns)
    except BadZipFile, KeyError, ParseError:
        raise ValueError("the file is truncated, has a password or is not an .xlsx workbook.") from None
    table = build_table(records, required_columns, "row")
    return table if table.empty else drop_repeated_headers(table, required_columns)


def _find_header(workbook: Any, required_columns: list[str], title: str | None) -> tuple[Any, int]:
    """Return the sheet and row number that name the most required columns."""
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if title is not None and title not in sheets:
        raise ValueError(f"there is no sheet {title!r}. The sheets are: {', '.join(sheets)}.")
    ranks = {}
    for name in sheets if title is None else [title]:
        # Some programs record wrong dimensions, which would hide rows.
        sheets[name].reset_dimensions()
        for row_number, cells in islice(_iterate_rows(sheets[name], 1), HEADER_SEARCH_ROWS):
            ranks[name, row_number] = rank_header((str(_get_value(cell)) for cell in cells.values()), required_columns)
    if not ranks:
        raise ValueError("the workbook is empty.")
    complete = [name for (name, _), (match_count, _) in ranks.items() if match_count == len(required_columns)]
    if len(titles := list(dict.fromkeys(complete))) > 1:
        raise ValueError(f"the sheets {titles} all have these columns. Name one with sheet=, or save it alone.")
    name, row_number = max(ranks, key=ranks.__getitem__)
    return sheets[name], row_number


def _read_records(sheet: Any, header_row: int, required_columns: list[str]) -> dict[int, dict[str, Any]]:
    rows = _iterate_rows(sheet, header_row)
    header = {index: str(_get_value(cell)) for index, cell in next(rows)[1].items()}
    names = parse_header(header, required_columns, f"row {header_row}")
    text_column = find_column(required_columns[0], names.values())
    records = {}
    for row_number, cells in rows:
        named_cells = {names[index]: cell for index, cell in cells.items() if index in names}
        if text_column in named_cells:
            _reject_converted_text(named_cells[text_column], row_number)
        if named_cells:
            records[row_number] = {name: _get_value(cell) for name, cell in named_cells.items()}
    if records:
        # A column without values still exists, and the first record sets the column order.
        first_row = next(iter(records))
        records[first_row] = dict.fromkeys(names.values()) | records[first_row]
    return records


def _iterate_rows(sheet: Any, first_row: int) -> Iterator[tuple[int, dict[int, Any]]]:
    """Yield the number of each non-blank row, and its non-blank cells by column index."""
    for row_number, row in enumerate(sheet.iter_rows(min_row=first_row), start=first_row):
        cells = {index: cell for index, cell in enumerate(row) if cell.value is not None and str(cell.value).strip()}
        if cells:
            yield row_number, cells


def _get_value(cell: Any) -> Any:
    value = cell.value
    return unescape(value) if isinstance(value, str) and "_x" in value else value


def _reject_converted_text(cell: Any, row_number: int) -> None:
    """Reject a date, an error or a formatted number, because the workbook does not store what was typed."""
    if cell.data_type in ("d", "e") or (cell.data_type == "n" and cell.number_format not in _LITERAL_FORMATS):
        value = cell.value.date() if isinstance(cell.value, datetime) and cell.value.time() == time() else cell.value
        raise ValueError(
            f"Excel has converted the text on row {row_number} into {str(value)!r} (format {cell.number_format!r}). "
            "Format the cell as text and type it again."
        )
