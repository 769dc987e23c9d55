"""Parsing the text, label and group columns. Each is indexed by the line or row number that errors cite."""

import re
import reprlib
import unicodedata
import warnings
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from tl_probing.data.chats import is_message_list
from tl_probing.data.columns import normalize_name, normalize_text
from tl_probing.data.readers.column_types import (
    BOOLEANS,
    DECIMAL,
    MISSING,
    format_cells,
    parse_values,
    strip_zero_fraction,
)
from tl_probing.data.texts import parse_text_column

_PLACEHOLDER_SYMBOLS = re.compile(r"[-\u2013\u2014?._]+")
_PLACEHOLDER_WORDS = ("none", "nil", "missing", "undefined", "inf", "-inf")


def parse_texts(column: pd.Series) -> pd.Series:
    """Return the strings unchanged, and the chats as `Chat`."""
    cells = column.astype(object)
    if pd.api.types.infer_dtype(cells, skipna=False) != "string" or cells.hasnans:
        is_chat = cells.map(is_message_list).astype(bool)
        cells = cells.where(is_chat, _format_scalars(cells[~is_chat]))
    values = cells.tolist()
    _require_present(cells[[isinstance(cell, str) and not cell.strip() for cell in values]])
    texts = parse_text_column(values, lambda index: f"the text on {cells.index.name} {cells.index[index]}")
    return pd.Series(texts, cells.index, dtype=object)


def parse_groups(column: pd.Series) -> pd.Series:
    """Return the groups. Spellings that differ only in case, spacing or form become the first of them."""
    cells = _normalize_cells(column)
    _require_present(cells[cells == ""])
    first_spellings: dict[str, str] = {}
    spellings = cells.unique()
    groups = [
        first_spellings.setdefault(normalize_name(strip_zero_fraction(spelling)), spelling) for spelling in spellings
    ]
    return cells.map(dict(zip(spellings, parse_values(groups) or groups, strict=True)))


def parse_labels(column: pd.Series, missing: Collection[str], source_name: str) -> pd.Series:
    """Return the labels in the type that all of them share. `missing` lists the markers of a missing label."""
    labels = _normalize_cells(column)
    spellings = labels.drop_duplicates()
    keys = spellings.map(normalize_text)
    is_boolean = keys.isin(BOOLEANS)
    is_number = spellings.map(DECIMAL.fullmatch).notna()
    is_missing = keys.isin(["", *map(normalize_text, missing)])
    if missing is MISSING:
        is_missing |= _find_placeholders(keys, is_boolean | is_number)
    _require_present(labels[labels.isin(spellings[is_missing])], " If that is a class, pass missing=().")
    # An infinity is a number in other columns, but not in labels.
    if (is_boolean | is_number).all() and (values := parse_values(spellings.tolist())) is not None:
        return labels.map(dict(zip(spellings, values, strict=True)))
    if is_number.all():
        return labels
    _require_unambiguous(spellings, keys, is_boolean, is_number)
    for kind, is_typed in (("numbers", is_number), ("true or false", is_boolean)):
        if labels.isin(spellings[is_typed]).mean() > 0.5:
            outliers = spellings[~is_typed]
            warnings.warn(
                f"{source_name}: most labels are {kind}, but {_format_location(outliers)} reads "
                f"{outliers.iloc[0]!r}. All labels remain strings, and each spelling is a class.",
                skip_file_prefixes=(str(Path(__file__).parent),),
                stacklevel=2,
            )
    return labels


def _find_placeholders(keys: pd.Series, is_typed: pd.Series) -> pd.Series:
    """Mark a dash among words, or "None" among numbers. Beside "+" or "Some", these are classes."""
    is_symbol = keys.map(_PLACEHOLDER_SYMBOLS.fullmatch).notna()
    is_word = keys.isin(_PLACEHOLDER_WORDS)
    others_are_words = all(any(map(str.isalnum, key)) for key in keys[~is_symbol])
    return (is_symbol & others_are_words) | (is_word & is_typed[~is_word & ~is_symbol].all())


def _require_unambiguous(spellings: pd.Series, keys: pd.Series, is_boolean: pd.Series, is_number: pd.Series) -> None:
    if all(DECIMAL.fullmatch(spelling.replace(",", ".")) for spelling in spellings):
        invalid = spellings[~is_number]
        cause = "is ambiguous. Write a number with a decimal point and no commas, and a class without a comma."
    elif (is_boolean | is_number).all():
        invalid = spellings[is_boolean != is_boolean.iloc[0]]
        cause = "mixes numbers with true and false. Use one notation."
    elif len(invalid := spellings[keys.duplicated()]):
        first_spelling = spellings[keys == normalize_text(invalid.iloc[0])].iloc[0]
        cause = f"differs from {first_spelling!r} only in case or form. Use one spelling for one class, or rename one."
    else:
        return
    raise ValueError(f"the label {invalid.iloc[0]!r} on {_format_location(invalid)} {cause}")


def _require_present(missing_cells: pd.Series, hint: str = "") -> None:
    if len(missing_cells):
        unit = missing_cells.index.name
        value = missing_cells.iloc[0]
        raise ValueError(
            f"{missing_cells.name!r} is missing on {len(missing_cells)} {unit}(s), first on "
            f"{_format_location(missing_cells)} (it reads {value!r}). Fill in or remove those {unit}s."
            f"{hint if value else ''}"
        )


def _format_scalars(column: pd.Series) -> pd.Series:
    if column.dtype == object and pd.api.types.infer_dtype(column) in ("mixed", "mixed-integer", "bytes"):
        for index, cell in column.items():
            if isinstance(cell, list | dict | bytes):
                raise ValueError(
                    f"{column.name!r} on {column.index.name} {index} is a {type(cell).__name__}, not a single value: "
                    f"{reprlib.repr(cell)}."
                )
    return format_cells(column)


def _normalize_cells(column: pd.Series) -> pd.Series:
    codes, uniques = pd.factorize(_format_scalars(column).to_numpy())
    spellings = pd.Series([unicodedata.normalize("NFC", cell.strip()) for cell in uniques], dtype=object)
    return spellings.take(codes).set_axis(column.index).rename(column.name)


def _format_location(cells: pd.Series) -> str:
    return f"{cells.index.name} {cells.index[0]}"
