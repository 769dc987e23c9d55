"""Giving a column the type that all of its values share, without merging distinct values."""

import json
import re
from typing import Any

import numpy as np
import pandas as pd

from tl_probing.data.columns import normalize_text

EXCEL_ERRORS = ("#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!", "#ERROR!")
MISSING = ("NA", "N/A", "N.A.", "<NA>", "NaN", "NaT", "null", "\\N", *EXCEL_ERRORS)
FOLDED_MISSING = frozenset({"", *map(normalize_text, MISSING)})

BOOLEANS = {"true": True, "false": False}
# A leading zero marks an identifier, such as 007.
INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]*)(\.0+)?")
DECIMAL = re.compile(r"[+-]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?", re.I)

_INFINITIES = ("inf", "-inf", "Inf", "-Inf")
_INT64_LIMIT = 2**63
_MAX_INTEGER_CHARACTERS = 40


def format_cells(column: pd.Series) -> pd.Series:
    """Convert each value to a string, and each missing value to the empty string."""
    values = column.astype(object).where(column.notna(), "")
    return values if pd.api.types.infer_dtype(values) == "string" else values.map(str).astype(object)


def strip_zero_fraction(spelling: str) -> str:
    """Spell 2.0 as 2, since pandas and Excel write an integer in either way."""
    return spelling.partition(".")[0] if "." in spelling and INTEGER.fullmatch(spelling) else spelling


def parse_values(spellings: list[str]) -> list[Any] | None:
    """Parse all `spellings` as booleans, integers or floats. Return None if they must remain strings."""
    if all(spelling.lower() in BOOLEANS for spelling in spellings):
        return [BOOLEANS[spelling.lower()] for spelling in spellings]
    if all(map(INTEGER.fullmatch, spellings)):
        if max(map(len, spellings)) > _MAX_INTEGER_CHARACTERS:
            return None
        integers = [int(spelling.partition(".")[0]) for spelling in spellings]
        return integers if max(map(abs, integers)) < _INT64_LIMIT else None
    if all(DECIMAL.fullmatch(spelling) or spelling in _INFINITIES for spelling in spellings):
        numbers = list(map(float, spellings))
        distinct_count = len(set(numbers))
        # Versions 1.1 and 1.10 are distinct, although their floats are equal.
        if distinct_count == len(numbers) or distinct_count == len(set(map(strip_zero_fraction, spellings))):
            return numbers
    return None


def infer_column(column: pd.Series) -> pd.Series:
    """Convert a column of a format without column types. A marker such as NA is missing only among typed values."""
    if pd.api.types.infer_dtype(column) in ("datetime", "date", "time", "timedelta"):
        return column.infer_objects()
    cells = format_cells(column)
    first_spelling = next((cell.strip() for cell in cells if cell.strip().lower() not in FOLDED_MISSING), "")
    # The first value rules out most columns of strings, without a pass over the others.
    if parse_values([first_spelling]) is not None:
        codes, uniques = pd.factorize(cells.to_numpy())
        spellings = list(map(str.strip, uniques))
        present = [spelling for spelling in dict.fromkeys(spellings) if spelling.lower() not in FOLDED_MISSING]
        if (parsed := parse_values(present)) is not None:
            values = list(map(dict(zip(present, parsed, strict=True)).get, spellings))
            return narrow_dtype(pd.Series(values, dtype=object)).take(codes).set_axis(column.index)
    return pd.Series([cell if cell.strip() else None for cell in cells.tolist()], column.index)


def narrow_dtype(column: pd.Series) -> pd.Series:
    """Give a column of objects the dtype that its values share. Lists and dicts become JSON strings."""
    if column.dtype != object:
        return column
    kind = pd.api.types.infer_dtype(column)
    if kind in ("mixed", "mixed-integer"):
        cells = [json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else cell for cell in column]
        return pd.Series(cells, column.index, dtype=object).infer_objects()
    if kind == "integer" and column.hasnans:
        # float64, which pandas uses for integers with missing values, would merge long identifiers.
        return column.astype("Int64") if np.abs(column.dropna()).max() < _INT64_LIMIT else column
    return column.astype(float) if kind in ("floating", "mixed-integer-float") else column.infer_objects()
