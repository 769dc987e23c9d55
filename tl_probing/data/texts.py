"""Validation of texts, and conversion of message lists to `Chat`."""

import ast
import json
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd

from tl_probing.data.arguments import require_ordered
from tl_probing.data.chats import Chat, is_message_list
from tl_probing.data.limits import MAX_TEXT_CHARACTERS, require_within

# From a text's index to the words that identify it in an error message.
type DescribeIndex = Callable[[int], str]

_SERIALIZED_CHAT = re.compile(r"""\s*\[\s*\{(?=.*?["'](role|content|from)["']\s*:)""", re.S)


def require_texts(texts: Any, describe_index: DescribeIndex = "Example {}".format) -> list[Any]:
    """Convert one string or chat, or a sequence of them, to a non-empty list of `str` and `Chat`."""
    require_ordered("texts", texts)
    if isinstance(texts, pd.DataFrame):
        raise TypeError("texts must be a sequence, got a DataFrame. Pass one column, or use Examples.from_frame.")
    texts = [texts] if isinstance(texts, str | Chat | Mapping) or is_message_list(texts) else list(texts)
    if not texts:
        raise ValueError("There are no texts.")
    return [
        text if type(text) is str and 0 < len(text) <= MAX_TEXT_CHARACTERS else as_text(text, describe_index(index))
        for index, text in enumerate(texts)
    ]


def as_text(value: Any, subject: str) -> str | Chat:
    """Convert one string or message list, called `subject` in error messages."""
    if is_message_list(value):
        try:
            value = Chat(value)
        except ValueError as error:
            raise ValueError(f"{subject}: {error}") from None
    if not isinstance(value, str | Chat) or not value:
        raise ValueError(f"{subject} must be a non-empty string or a list of messages, got {reprlib.repr(value)}.")
    require_within(len(str(value)), MAX_TEXT_CHARACTERS, subject, "characters", "Shorten it, or split it.")
    return value


def parse_text_column(cells: list[Any], describe_index: DescribeIndex = "Example {}".format) -> list[Any]:
    """Convert a table's text column as `require_texts` does, and parse it if it holds serialized chats."""
    serialized_count = sum(isinstance(cell, str) and bool(_SERIALIZED_CHAT.match(cell)) for cell in cells)
    # A minority of such cells are texts that quote a chat.
    if 2 * serialized_count >= len(cells):
        cells = [_parse_chat(cell, describe_index(index)) for index, cell in enumerate(cells)]
    return require_texts(cells, describe_index)


def find_word_marks(texts: Iterable[str]) -> str:
    r"""Return joiners, and the accents and vowel signs of `texts`. `\w` excludes them, so it splits Hindi words."""
    return "".join(char for char in set().union(*texts) if unicodedata.category(char).startswith("M")) + "\u200c\u200d"


def _parse_chat(cell: Any, subject: str) -> Any:
    if not isinstance(cell, str):
        return cell
    # `DataFrame.to_csv` writes a list as a Python literal.
    for parse in (json.loads, ast.literal_eval):
        try:
            messages = parse(cell.strip())
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            continue
        if is_message_list(messages):
            return messages
    raise ValueError(
        f"The text column holds chats, but {subject[0].lower()}{subject[1:]} is not a JSON list of messages: "
        f"{reprlib.repr(cell)}. Write each chat with json.dumps."
    )
