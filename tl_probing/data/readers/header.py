"""Locating and validating the header of a delimited file or a worksheet, which may be below a title."""

from collections.abc import Iterable, Mapping

import pandas as pd

from tl_probing.data.columns import find_column, match_columns, normalize_text

HEADER_SEARCH_ROWS = 50


def count_matches(cells: Iterable[str], required_columns: list[str]) -> int:
    """Count the required columns that `cells` names."""
    names = set(map(normalize_text, cells))
    return sum(normalize_text(name) in names for name in required_columns)


def rank_header(cells: Iterable[str], required_columns: list[str]) -> tuple[int, bool]:
    """Return a sort key for a candidate header: its matches, then whether it is wider than a title."""
    names = [cell for cell in cells if cell.strip()]
    match_count = count_matches(names, required_columns)
    return match_count, not match_count and len(names) > 1


def parse_header(cells: Mapping[int, str], required_columns: list[str], location: str) -> dict[int, str]:
    """Map the index of each named column to a unique name. `location` is the header's line or row, for errors."""
    names = {index: cell.strip() for index, cell in cells.items() if cell.strip()}
    for name in required_columns:
        try:
            find_column(name, names.values())
        except ValueError as error:
            hint = f" If {location} is data, add a header above it that names the columns {required_columns}."
            raise ValueError(f"{error}{'' if count_matches(names.values(), required_columns) else hint}") from None
    if match_columns("group", names.values()):
        find_column("group", names.values())
    # Repeated names are numbered as `pandas.read_csv` numbers them.
    series = pd.Series(names)
    repeat_counts = series.groupby(series).cumcount()
    return {index: f"{name}.{repeat_counts[index]}" if repeat_counts[index] else name for index, name in names.items()}


def drop_repeated_headers(table: pd.DataFrame, required_columns: list[str]) -> pd.DataFrame:
    """Drop exact copies of the header, which concatenated files contain."""
    if len(table.columns) < 2:
        return table
    text_column, *other_columns = (find_column(name, table.columns) for name in required_columns)
    candidates = table[table[text_column] == text_column]
    repeats = candidates.index[(candidates == candidates.columns).all(axis=1)]
    if repeats.empty:
        return table
    table = table.drop(repeats)
    if clashes := [name for name in other_columns if (table[name] == name).any()]:
        raise ValueError(
            f"{table.index.name} {repeats[0]} could be data or a repeated header, because {clashes[0]!r} is also a "
            "value of its column. Remove the repeated header, or rename the column."
        )
    return table
