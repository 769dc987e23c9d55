"""Delimited text: CSV, TSV and edge lists.

Records come from the strict `csv` reader. The C parser of `pandas.read_csv` gives no line numbers, and silently
removes the quotation marks from a text such as `"Hi," he said`.
"""

import csv
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from tl_probing.data.columns import find_column
from tl_probing.data.limits import MAX_TEXT_CHARACTERS, require_readable_size
from tl_probing.data.readers.header import (
    HEADER_SEARCH_ROWS,
    count_matches,
    drop_repeated_headers,
    parse_header,
    rank_header,
)
from tl_probing.data.readers.text_file import open_text

# The cells of each non-blank record, by the number of its first line.
type Records = dict[int, list[str]]

SEPARATORS = (",", "\t", ";", "|")

# Below the default of `csv.field_size_limit`.
_MAX_SAMPLE_CHARACTERS = 100_000


def read_delimited(path: Path, required_columns: list[str]) -> pd.DataFrame:
    """Read a table of strings, indexed by line number. The first of `required_columns` holds the texts."""
    stream = open_text(path)
    separators = ("\t", *SEPARATORS) if path.suffix.lower() in (".tsv", ".tab") else SEPARATORS
    separator, sample = detect_separator(stream, separators, lambda cells: count_matches(cells, required_columns))
    header_line = max(sample, key=lambda line_number: rank_header(sample[line_number], required_columns))
    header = sample[header_line]
    names = parse_header(dict(enumerate(header)), required_columns, f"line {header_line}")

    stream.seek(0)
    content = stream.read()
    require_readable_size("the file", cell_count=content.count(separator))
    stream.seek(0)
    if separator == "\t" and '"' in content:
        records = _parse_tsv(stream, header_line + 1, has_doubled_mark='""' in content)
    else:
        records = parse_records(stream, separator, header_line + 1)
    _trim_records(records, max(names) + 1, separator)
    table = pd.DataFrame(list(records.values()), index=list(records), columns=range(max(names) + 1), dtype=object)
    table = table[list(names)].rename(columns=names).rename_axis("line")

    text_column = find_column(required_columns[0], table.columns)
    text_header = next(header[index] for index, name in names.items() if name == text_column)
    _reject_padded_texts(table[text_column], text_header, content)
    return drop_repeated_headers(table, required_columns)


def detect_separator(
    lines: Iterable[str], separators: Sequence[str], score_header: Callable[[list[str]], int]
) -> tuple[str, Records]:
    """Return the separator that yields the best header or else splits most lines, and the first lines split by it."""
    non_blank = ((line_number, line) for line_number, line in enumerate(lines, start=1) if line.strip())
    first_lines = dict(islice(non_blank, HEADER_SEARCH_ROWS))
    samples = {
        separator: {line_number: _split_line(line, separator) for line_number, line in first_lines.items()}
        for separator in separators
    }

    def rank_separator(separator: str) -> tuple[int, int]:
        sample = samples[separator]
        ranks = ((score_header(cells), -line_number) for line_number, cells in sample.items())
        score, negative_line = max(ranks, default=(0, 0))
        splits_most_lines = 2 * sum(len(cells) > 1 for cells in sample.values()) > len(sample)
        return score, negative_line if score else splits_most_lines

    best = max(samples, key=rank_separator)
    return best, samples[best]


def parse_records(lines: Iterable[str], separator: str, first_line: int = 1, **dialect: Any) -> Records:
    """Parse `lines` from the number `first_line` on. `dialect` holds formatting parameters of `csv.reader`."""
    remaining_lines = islice(lines, first_line - 1, None)
    reader = csv.reader(remaining_lines, delimiter=separator, strict=True, skipinitialspace=separator == " ", **dialect)
    records = {}
    line_number = first_line
    previous_limit = csv.field_size_limit(MAX_TEXT_CHARACTERS)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                records[line_number] = cells
            line_number = first_line + reader.line_num
    except csv.Error as error:
        too_long = f"a cell exceeds the limit of {MAX_TEXT_CHARACTERS:,} characters"
        cause = too_long if "field limit" in str(error) else error
        raise ValueError(f"line {line_number} cannot be parsed ({cause}). Check its quotation marks.") from None
    finally:
        csv.field_size_limit(previous_limit)
    return records


def _split_line(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:_MAX_SAMPLE_CHARACTERS]], delimiter=separator, skipinitialspace=separator == " "))


def _parse_tsv(stream: TextIO, first_line: int, has_doubled_mark: bool) -> Records:
    """Parse a TSV file that contains quotation marks. Many have no quoting, and then the marks are text."""

    def parse(quoting: int) -> Records:
        stream.seek(0)
        return parse_records(stream, "\t", first_line, quoting=quoting)

    try:
        unquoted = parse(csv.QUOTE_MINIMAL)
    except ValueError:
        return parse(csv.QUOTE_NONE)
    has_line_break = any("\n" in cell or "\r" in cell for cells in unquoted.values() for cell in cells)
    if has_doubled_mark and not has_line_break:
        return unquoted
    literal = parse(csv.QUOTE_NONE)
    widths = set(map(len, literal.values()))
    if len(widths) > 1 or widths != set(map(len, unquoted.values())):
        return unquoted
    if not has_line_break:
        # A writer that quotes would have enclosed every cell that contains a mark.
        has_bare_mark = any('"' in cell and cell[0] != '"' for cells in literal.values() for cell in cells)
        return literal if has_bare_mark else unquoted
    if widths != {1} and (merged_lines := literal.keys() - unquoted.keys()):
        raise ValueError(
            f"line {min(merged_lines)} could be a row, or part of a quoted text that opens above it. "
            "Save the table as CSV or JSON Lines, where quotation marks are not ambiguous."
        )
    return unquoted


def _trim_records(records: Records, width: int, separator: str) -> None:
    """Remove the blank cells beyond the header's `width` in place, and reject any other difference in length."""
    for line_number, cells in records.items():
        if len(cells) == width:
            continue
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise ValueError(
                f"line {line_number} has {len(cells)} cell(s), but the header has {width}. A text that contains "
                f"{separator!r} or a line break must be in double quotes, with no space before the opening quote."
            )
        del cells[width:]


def _reject_padded_texts(texts: pd.Series, header_cell: str, content: str) -> None:
    """Reject unquoted texts that are padded like their header, since a space may be layout or part of a token."""
    for is_padded in (str.startswith, str.endswith):
        if not is_padded(header_cell, " "):
            continue
        padded = texts[[is_padded(text, " ") for text in texts]]
        if 2 * len(padded) > len(texts) and '"{}"'.format(padded.iloc[0].replace('"', '""')) not in content:
            raise ValueError(
                f"the header {header_cell!r} and its texts are padded with spaces (line {padded.index[0]}: "
                f"{padded.iloc[0][:80]!r}), and a space changes the tokens. Remove the spaces around the separators "
                "or, if the spaces belong to the texts, only those in the header."
            )
