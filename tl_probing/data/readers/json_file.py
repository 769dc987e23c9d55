"""JSON and JSON Lines."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from tl_probing.data import limits
from tl_probing.data.chats import is_message_list
from tl_probing.data.columns import match_columns
from tl_probing.data.readers.records import build_table
from tl_probing.data.readers.text_file import open_text


def read_json(path: Path, required_columns: list[str]) -> pd.DataFrame:
    """Read a table of JSON values, indexed by line number for JSON Lines and by row index for one document."""
    stream = open_text(path)
    if _is_json_lines(stream, path.suffix.lower()):
        index_name = "line"
        records = {
            line_number: _parse(line, line_number) for line_number, line in enumerate(stream, start=1) if line.strip()
        }
    else:
        index_name = "row"
        records = dict(enumerate(_find_records(_parse_document(stream.read()), required_columns[0])))
    for index, record in records.items():
        if not isinstance(record, dict):
            raise ValueError(f"{index_name} {index} is not a JSON object.")
    return build_table(records, required_columns, index_name)


def _is_json_lines(stream: TextIO, suffix: str) -> bool:
    non_blank = filter(str.strip, stream)
    first_line = next(non_blank, "").strip()
    has_second_line = next(non_blank, None) is not None
    stream.seek(0)
    starts_with_record = first_line.startswith("{") and first_line.endswith("}")
    return starts_with_record and (has_second_line or suffix != ".json")


def _parse_document(content: str) -> Any:
    limits.require_readable_size("the file", cell_count=content.count(","))
    if content.count("{") > limits.MAX_ROWS:
        # Count the rows in a pass that stores an integer in place of each object.
        counts = _parse(content, object_pairs_hook=_get_longest_list_length)
        limits.require_readable_size("the file", row_count=len(counts) if isinstance(counts, list) else counts)
    return _parse(content)


def _get_longest_list_length(pairs: list[tuple[str, Any]]) -> int:
    return max((len(value) for _, value in pairs if isinstance(value, list)), default=0)


def _parse(content: str, first_line: int = 1, object_pairs_hook: Callable[..., Any] | None = None) -> Any:
    try:
        return json.loads(content.rstrip(), object_pairs_hook=object_pairs_hook)
    except (json.JSONDecodeError, RecursionError) as error:
        line_number = first_line + getattr(error, "lineno", 1) - 1
        raise ValueError(
            f"line {line_number} is not JSON ({getattr(error, 'msg', 'Nested too deeply')}). The file must hold one "
            "object on each line, or one list of objects."
        ) from None


def _find_records(document: Any, text_column: str) -> list[Any]:
    """Return the records of a list, of an object that wraps one list, or of a single record."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if matches := match_columns(text_column, document):
        texts = document[matches[0]]
        if isinstance(texts, list | dict) and not is_message_list(texts):
            raise ValueError(
                f"the file holds one object of columns ({', '.join(document)}), not a list of rows. "
                'Save it with DataFrame.to_json(path, orient="records").'
            )
        return [document]
    keys = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    keys = [key for key in keys if match_columns(text_column, document[key][0])] or keys
    if len(keys) > 1:
        raise ValueError(f"the file holds several lists of rows ({', '.join(keys)}). Save each in a separate file.")
    return document[keys[0]] if keys else [document]
