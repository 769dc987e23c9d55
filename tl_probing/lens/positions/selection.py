"""Resolving `pos` to tokens. Positions index an example's unpadded tokens, so padding never shifts them."""

import operator
import reprlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int

from tl_probing.lens.positions.selectors import Selector
from tl_probing.lens.positions.tokenized_text import TokenizedText, add_pending_reply

type Position = int | slice | Literal["all"] | Selector | Sequence[Any] | np.ndarray


class Selection(NamedTuple):
    """Selected tokens, ordered by example."""

    example: Int[np.ndarray, " row"]
    position: Int[np.ndarray, " row"]

    def select_rows(self, rows: Any) -> Selection:
        return Selection(self.example[rows], self.position[rows])

    def get_columns(self, attention_mask: Bool[np.ndarray, "example column"]) -> Int[np.ndarray, " row"]:
        """Return the column of each token in a padded batch with this attention mask."""
        return np.argsort(~attention_mask, axis=1, kind="stable")[self.example, self.position]

    def restrict_to_batch(self, batch: Int[np.ndarray, " batch"], example_count: int) -> tuple[Selection, np.ndarray]:
        """Return the tokens of the examples in `batch`, indexed by batch row, and their rows in this selection."""
        batch_index = np.full(example_count, -1)
        batch_index[batch] = np.arange(len(batch))
        rows = np.flatnonzero(batch_index[self.example] >= 0)
        return Selection(batch_index[self.example[rows]], self.position[rows]), rows


class TokenLayout(Protocol):
    """The information about examples that resolving `pos` requires."""

    @property
    def lengths(self) -> Int[np.ndarray, " example"]: ...

    @property
    def has_bos(self) -> Bool[np.ndarray, " example"]: ...

    @property
    def tokenized_texts(self) -> list[TokenizedText] | None: ...

    @property
    def layout(self) -> Bool[np.ndarray, "example column"]:
        """The attention mask of the caller's padded batch."""


def as_position(pos: Any) -> Any:
    """Convert the tensors, arrays and NumPy integers in `pos` to Python lists and integers."""
    if hasattr(pos, "tolist"):
        pos = pos.tolist()
    return list(map(as_position, pos)) if isinstance(pos, list | tuple) else pos


def select_tokens(pos: Any, examples: TokenLayout, *, generating: bool = False) -> Selection:
    """Return the tokens that `pos` names.

    0 is an example's first token, which is BOS if it has one, and -1 its last. "all" is every token but BOS.
    A slice is Python's, except that it includes BOS only if it starts at the index 0. A list has one entry per
    example: an index, a slice, a selector, a list of them, or a mask. With `generating`, selectors count the reply
    that is about to be generated as a chat's last assistant message.
    """
    pos = as_position(pos)
    lengths = examples.lengths.tolist()
    per_example = _is_sequence(pos)
    if per_example and len(pos) != len(lengths):
        raise ValueError(
            f"A list as pos has one entry per example, but there are {len(pos)} entries for "
            f"{len(lengths)} example(s). For the same positions in every example, use a slice or [[...]] * n."
        )
    tokenized_texts = examples.tokenized_texts
    if generating and tokenized_texts and uses_selector(pos):
        tokenized_texts = [add_pending_reply(text) for text in tokenized_texts]
    selected: list[Sequence[int]] = []
    for example, (length, has_bos) in enumerate(zip(lengths, examples.has_bos.tolist(), strict=True)):
        entry = pos[example] if per_example else pos
        if per_example and _is_mask(entry):
            selected.append(_select_by_mask(np.array(entry, dtype=bool), examples, example))
        else:
            selected.append(_select_in_example(entry, length, has_bos, example, tokenized_texts))
    example_indices = np.repeat(np.arange(len(lengths)), [len(positions) for positions in selected])
    return Selection(example_indices, np.fromiter((*positions for positions in selected), dtype=np.int64))


def require_every_example(selection: Selection, example_count: int, pos: Any) -> None:
    missing_examples = np.setdiff1d(np.arange(example_count), selection.example)
    if len(missing_examples):
        raise ValueError(f"pos={describe_position(pos)} selects no token of example {missing_examples[0]}.")


def describe_position(pos: Any) -> str:
    per_example = isinstance(pos, list | tuple | range) or getattr(pos, "ndim", 0) > 0
    return "per example" if per_example else repr(pos)


def uses_selector(pos: Any) -> bool:
    return isinstance(pos, Selector) or (isinstance(pos, list | tuple) and any(map(uses_selector, pos)))


def _is_sequence(pos: Any) -> bool:
    return isinstance(pos, Sequence) and not isinstance(pos, str)


def _is_mask(entry: Any) -> bool:
    if not isinstance(entry, list) or not entry:
        return False
    # More than two indices from {0, 1} would repeat one of them.
    is_binary = all(isinstance(value, int | float) and value in (0, 1) for value in entry)
    return is_binary and (len(entry) > 2 or not any(type(value) is int for value in entry))


def _select_by_mask(mask: Bool[np.ndarray, " column"], examples: TokenLayout, example: int) -> list[int]:
    length = int(examples.lengths[example])
    if len(mask) != length:
        attention_mask = examples.layout[example]
        if len(mask) != len(attention_mask):
            raise ValueError(
                f"pos is a mask with {len(mask)} entries for example {example}, which has {length} token(s) "
                f"in a batch of width {len(attention_mask)}."
            )
        if (mask & ~attention_mask).any():
            raise ValueError(f"pos is a mask that selects padding in example {example}.")
        mask = mask[attention_mask]
    return np.flatnonzero(mask).tolist()


def _select_in_example(
    pos: Any, length: int, has_bos: bool, example: int, tokenized_texts: Sequence[TokenizedText] | None
) -> Sequence[int]:
    if isinstance(pos, Selector):
        if tokenized_texts is None:
            raise ValueError(f"pos={pos!r} needs the whole prompt's tokens, and this pass was not given them.")
        try:
            return pos.positions(tokenized_texts[example])
        except ValueError as error:
            raise ValueError(f"pos={pos!r} does not apply to example {example}: {error}") from None
    if isinstance(pos, str) and pos == "all":
        return range(has_bos, length)
    if isinstance(pos, slice):
        positions = sorted(range(length)[pos])
        skips_bos = has_bos and positions[:1] == [0] and (pos.start is None or pos.start < 0)
        return positions[skips_bos:]
    if _is_sequence(pos):
        return sorted({*_select_in_example(entry, length, has_bos, example, tokenized_texts) for entry in pos})
    if isinstance(pos, bool) or not hasattr(pos, "__index__"):
        raise TypeError(f'pos must be an index, a slice, "all", a selector or a list of them, got {reprlib.repr(pos)}.')
    if not -length <= operator.index(pos) < length:
        raise ValueError(f"pos={pos} is outside example {example}, which has {length} token(s).")
    return [operator.index(pos) % length]
