"""Identifying the wording (the template) of each contrast pair, without its label."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pandas as pd

from tl_probing.data.columns import find_column, match_columns, normalize_text
from tl_probing.data.labels import require_no_missing
from tl_probing.data.splits import merge_linked_groups
from tl_probing.experiments.probing.ccs.pairs import ContrastPairs
from tl_probing.lens.tokenization.common_prefix import count_common_prefix

_WORDING_COLUMNS = ("wording", "template")
# A template's words, and a template itself, occur in at least this many pairs and this fraction of them.
_MIN_PAIR_COUNT = 8
_MIN_PAIR_FRACTION = 0.05
_CONTEXT_WORDS = 4
_PLACEHOLDER = "_"

type Words = tuple[str, ...]
# The words before the span in which the two sides differ, that span on each side, and the words after it.
type Pattern = tuple[Words, Words, Words, Words]


def find_wordings(pairs: ContrastPairs, wording: str | None) -> np.ndarray:
    """Return the name of each pair's wording. `wording` is the argument of `ccs_sweep`."""
    rows = pairs.yes.rows
    if wording is None:
        return np.full(len(pairs), "all", dtype=object)
    if wording != "auto":
        column = find_column(wording, rows.columns)
        require_no_missing(rows[column], wording, "pair")
        return rows[column].astype(str).to_numpy(dtype=object)
    for column in (match for name in _WORDING_COLUMNS for match in match_columns(name, rows.columns)):
        if rows[column].notna().all():
            return rows[column].astype(str).to_numpy(dtype=object)
    return infer_wordings(*pairs.get_texts())


def infer_wordings(statements: Sequence[str], negations: Sequence[str]) -> np.ndarray:
    """Cluster pairs by how the negation differs from the statement, and by the frequent words around that span.

    Patterns that differ in one context word are one wording: that word may be content, which can determine the label.
    """
    sides = [[re.findall(r"\w+|\S", normalize_text(text)) for text in texts] for texts in (statements, negations)]
    word_pairs = list(zip(*sides, strict=True))
    min_count = max(_MIN_PAIR_COUNT, _MIN_PAIR_FRACTION * len(word_pairs))
    word_counts = Counter(word for yes, no in word_pairs for word in {*yes, *no})
    frequent = {word for word, count in word_counts.items() if count >= min_count}
    patterns = [_build_pattern(yes, no, frequent) for yes, no in word_pairs]

    links = [(index, key) for index, pattern in enumerate(patterns) for key in _list_neighbor_keys(pattern)]
    pair_indices, keys = map(np.array, zip(*links, strict=True))
    clusters = np.empty(len(patterns), dtype=np.int64)
    clusters[pair_indices] = merge_linked_groups(pair_indices, keys)
    descriptions = pd.Series(map(_format_pattern, patterns))
    wordings = np.full(len(patterns), "other", dtype=object)
    for cluster in np.flatnonzero(np.bincount(clusters) >= min_count):
        wordings[clusters == cluster] = descriptions[clusters == cluster].mode().iloc[0]
    return wordings


def _build_pattern(yes: list[str], no: list[str], frequent: set[str]) -> Pattern:
    def mask_rare_words(words: list[str]) -> Words:
        runs = groupby(words, frequent.__contains__)
        return tuple(word for is_frequent, run in runs for word in (run if is_frequent else [_PLACEHOLDER]))

    start = count_common_prefix(yes, no)
    suffix_length = count_common_prefix(yes[start:][::-1], no[start:][::-1])
    return (
        mask_rare_words(yes[:start])[-_CONTEXT_WORDS:],
        mask_rare_words(yes[start : len(yes) - suffix_length]),
        mask_rare_words(no[start : len(no) - suffix_length]),
        mask_rare_words(yes[len(yes) - suffix_length :])[:_CONTEXT_WORDS],
    )


def _list_neighbor_keys(pattern: Pattern) -> list[str]:
    """Return keys that two patterns share if they differ in at most one context word."""
    before, yes, no, after = pattern
    context = before + after
    return [
        repr((len(before), yes, no, context[:index], context[index + 1 :])) for index in range(max(len(context), 1))
    ]


def _format_pattern(pattern: Pattern) -> str:
    before, yes, no, after = (" ".join(words) for words in pattern)
    return f"{before} [{yes}|{no}] {after}".strip()
