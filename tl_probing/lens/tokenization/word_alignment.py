"""Aligning words with tokens."""

import numpy as np
import pandas as pd
from jaxtyping import Int

from tl_probing.lens.positions.selection import Selection
from tl_probing.lens.tokenization.tokens import Tokens


def find_word_tokens(tokens: Tokens, words: pd.DataFrame) -> tuple[Selection, Int[np.ndarray, " token"]]:
    """Return every token that overlaps a word's characters, and that word's row in `words`."""
    assert tokens.tokenized_texts is not None
    starts, ends, examples = (words[column].to_numpy() for column in ("start", "end", "example"))
    positions, rows = [], []
    for example, word_rows in words.groupby("example").indices.items():
        word, position = _find_overlaps(tokens.tokenized_texts[example].spans, starts[word_rows], ends[word_rows])
        positions.append(position)
        rows.append(word_rows[word])
    row = np.concatenate(rows)
    order = row.argsort(kind="stable")
    return Selection(examples[row[order]], np.concatenate(positions)[order]), row[order]


def _find_overlaps(
    spans: Int[np.ndarray, "token 2"], starts: Int[np.ndarray, " word"], ends: Int[np.ndarray, " word"]
) -> tuple[Int[np.ndarray, " pair"], Int[np.ndarray, " pair"]]:
    """Return the word and token indices of each overlapping pair, without comparing every word with every token."""
    nonempty = np.flatnonzero(spans[:, 1] > spans[:, 0])
    token_starts, token_ends = spans[nonempty].T
    # The running extremes are sorted even if the spans are not, so they bound each word's candidates.
    first = np.maximum.accumulate(token_ends).searchsorted(starts, side="right")
    counts = (np.minimum.accumulate(token_starts[::-1])[::-1].searchsorted(ends) - first).clip(min=0)
    word = np.arange(len(starts)).repeat(counts)
    token = np.arange(len(word)) + (first + counts - counts.cumsum())[word]
    overlaps = np.minimum(ends[word], token_ends[token]) > np.maximum(starts[word], token_starts[token])
    return word[overlaps], nonempty[token[overlaps]]
