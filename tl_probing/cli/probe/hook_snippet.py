"""The Python expression that attaches a saved eraser to the tokens that it was fitted on."""

import re
from pathlib import Path
from typing import Any

from tl_probing.lens.positions.selectors import Selector, deserialize_position

_WORD_TOKENS = {"last": "the last token", "first": "the first token", "mean": "the mean of the tokens"}


def format_hook_snippet(eraser_path: Path, site: str, extraction: dict[str, Any]) -> str:
    """Return the expression, for the `extraction` entry of the activations' provenance."""
    load_call = f"tlp.load({str(eraser_path)!r})"
    pool = extraction["pool"]
    if pool == "max":
        return f"{load_call}  # for pooled rows only: no edit of tokens erases a label from their maximum"
    if extraction["unit"] == "word":
        return f"{load_call}.at({site!r}, pos='all')  # fitted on {_WORD_TOKENS[pool]} of each word"
    if extraction["rule"] is None:
        return f"{load_call}.at({site!r}, pos=...)  # pos differs between the file's strings and its chats"
    position = deserialize_position(extraction["rule"])
    if pool in ("first", "last") and isinstance(position, Selector):
        position = position if position.is_one_token else position[0 if pool == "first" else -1]
    elif pool in ("first", "last") and position == "all":
        position = int(extraction["bos"]) if pool == "first" else -1
    expression = re.sub(r"\b(?=[A-Z]\w*\()", "tlp.", repr(position)).replace("slice(None, None, None)", "slice(None)")
    return f"{load_call}.at({site!r}, pos={expression})"
