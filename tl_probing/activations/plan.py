"""Planning which tokens are pooled into each row, before the model runs."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Int

from tl_probing.data.arguments import require_choice
from tl_probing.data.examples import Examples, Unit
from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import Position, Selection, TokenLayout, require_every_example
from tl_probing.lens.positions.selectors import Selector, Turn
from tl_probing.lens.positions.tokenized_text import TokenizedText
from tl_probing.lens.tokenization.tokens import Tokens, get_token_strings
from tl_probing.lens.tokenization.word_alignment import find_word_tokens

Pool = Literal["last", "first", "mean", "max"]

_ALL_CONTENT = Turn(slice(None))
_LAST_CONTENT_TOKEN = Turn(-1)[-1]


@dataclass(frozen=True)
class ExtractionPlan:
    """`tokens` lists the tokens to read, in row order, and `row` the row that each is pooled into."""

    rows: pd.DataFrame
    tokens: Selection
    row: Int[np.ndarray, " token"]
    unit: Unit
    pos: Any
    pool: Pool | None


def plan_rows(model: Model, examples: Examples, tokens: Tokens, pos: Any, pool: Pool | None) -> ExtractionPlan:
    require_choice("pool", pool, (None, *get_args(Pool)))
    rows = examples.rows
    unit = examples.unit
    if unit == "word":
        if pos is not None:
            raise ValueError("These examples have a row per word, so pos does not apply. Use pool instead.")
        pool = pool or "last"
        selection, row = find_word_tokens(tokens, rows)
        aligned_rows, row = np.unique(row, return_inverse=True)
        _require_truncated_words(model, tokens, rows.drop(rows.index[aligned_rows]))
        rows = rows.iloc[aligned_rows]
    else:
        pos = get_default_position(tokens, pool) if pos is None else pos
        selection = tokens.select(pos)
        require_every_example(selection, len(tokens), pos)
        row = selection.example
        if pool is None and (_may_select_several(pos) or len(row) > len(tokens)):
            # Indexing the column of whole texts would copy each text once for each of its tokens.
            rows = rows.assign(text=None).iloc[row]
            rows = rows.assign(text=get_token_strings(model, tokens.get_ids(selection).tolist()))
            unit = "token"
            row = np.arange(len(row))

    is_first = np.diff(row, prepend=-1) != 0
    # The token whose position the table reports: the last of its row, unless the first is read.
    is_reported = is_first if pool == "first" else np.roll(is_first, -1)
    rows = rows.reset_index(drop=True)
    rows.insert(1, "position", selection.position[is_reported])
    if unit == "text" and pool in ("mean", "max") and not isinstance(pos, slice | str):
        # No rule would find these tokens again in the bare text.
        pooled_positions = np.split(selection.position, np.flatnonzero(is_first)[1:])
        rows["pooled_positions"] = [" ".join(map(str, positions)) for positions in pooled_positions]
    if pool in ("first", "last"):
        selection = selection.select_rows(is_reported)
        row = row[is_reported]
    return ExtractionPlan(rows, selection, row, unit, pos, pool)


def get_default_position(tokens: TokenLayout | None, pool: Pool | None) -> Position:
    """Return the last token, or all tokens if they are pooled. In chats, template tokens are excluded.

    A chat that does not end with the assistant is read at its final token, which predicts the reply.
    """
    if tokens is None or not tokens.tokenized_texts:
        return "all" if pool else -1
    positions = [_get_default_for_example(tokenized_text, pool) for tokenized_text in tokens.tokenized_texts]
    return positions[0] if len(set(positions)) == 1 else positions


def _get_default_for_example(tokenized_text: TokenizedText, pool: Pool | None) -> Position:
    if pool:
        return _ALL_CONTENT if tokenized_text.messages else "all"
    ends_with_reply = tokenized_text.messages and tokenized_text.messages[-1].role == "assistant"
    # A reply has no token if it is empty or was truncated.
    return _LAST_CONTENT_TOKEN if ends_with_reply and _LAST_CONTENT_TOKEN.positions(tokenized_text) else -1


def _may_select_several(pos: Any) -> bool:
    return isinstance(pos, slice | str) or (isinstance(pos, Selector) and not pos.is_one_token)


def _require_truncated_words(model: Model, tokens: Tokens, unaligned_words: pd.DataFrame) -> None:
    assert tokens.tokenized_texts is not None
    for word in unaligned_words.itertuples():
        last_character = tokens.tokenized_texts[word.example].spans.max()
        if tokens.lengths[word.example] < model.cfg.n_ctx or word.start < last_character:
            raise ValueError(f"The tokenizer gives no token for the word {word.text!r} in example {word.example}.")
