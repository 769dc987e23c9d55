"""Token ids with per-token labels, and the conversion of padded or ragged arguments to them."""

import reprlib
from collections.abc import Hashable, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, Shaped

from tl_probing.data.labels import as_array

type Mask = Bool[np.ndarray, "example column"]

# The `ignore_index` of PyTorch's losses, with which Hugging Face data sets mark unlabeled tokens.
_IGNORE_INDEX = -100


@dataclass(frozen=True, eq=False)
class LabeledTokens:
    """Token ids and their labels, all in the layout of the caller's padded batch.

    Attributes:
        attention_mask: False at padding, or None if the caller did not say which entries are padding.
        labels: The per-token values of each label column.
    """

    ids: Int[np.ndarray, "example column"]
    attention_mask: Mask | None
    labels: dict[Hashable, Shaped[np.ndarray, "example column"]] = field(default_factory=dict)

    @classmethod
    def from_ids(cls, tokens: Any, attention_mask: Any = None) -> LabeledTokens:
        """Convert a `[batch, pos]` tensor or array, or lists of ids of any lengths."""
        if attention_mask is None:
            attention_mask = getattr(tokens, "attention_mask", None)
        values, lengths = _flatten_rows(tokens, "tokens")
        if values.dtype.kind not in "iu" or values.min() < 0:
            raise ValueError(f"tokens must hold non-negative integers, got {reprlib.repr(tokens)}.")
        layout = np.arange(lengths.max()) < lengths[:, None]
        mask = None if layout.all() else layout
        if attention_mask is not None:
            entries = align_with_tokens("attention_mask", attention_mask, layout)
            if not np.isin(entries, (0, 1)).all():
                raise ValueError(f"attention_mask must contain only 0 and 1, got {reprlib.repr(attention_mask)}.")
            mask = layout & (entries != 0)
        return cls(_scatter(values.astype(np.int64), layout), mask)

    @property
    def layout(self) -> Mask:
        """The attention mask, which is True everywhere if there is none."""
        return np.ones(self.ids.shape, dtype=bool) if self.attention_mask is None else self.attention_mask

    def add_labels(self, labels: Mapping[Hashable, Any]) -> LabeledTokens:
        """Return a copy with these per-token labels, by column name."""
        columns = {
            name: _mark_ignored(align_with_tokens(_format_argument(name), values, self.layout), self.layout)
            for name, values in labels.items()
        }
        return replace(self, labels=self.labels | columns)

    def take(self, examples: Int[np.ndarray, " selected"]) -> LabeledTokens:
        mask = None if self.attention_mask is None else self.attention_mask[examples]
        return LabeledTokens(self.ids[examples], mask, {name: values[examples] for name, values in self.labels.items()})


def is_per_token(values: Any) -> bool:
    """Return whether `values` holds a sequence for each example, instead of one value."""
    if getattr(values, "ndim", 0) > 1:
        return True
    if not _is_sequence(values) or not len(values):
        return False
    return _is_sequence(next(iter(values)))


def align_with_tokens(name: str, values: Any, attention_mask: Mask) -> Shaped[np.ndarray, "example column"]:
    """Convert per-token values to the layout of `attention_mask`.

    Each example has either a value for every column of the padded batch, or a value for each of its tokens.
    """
    flat_values, lengths = _flatten_rows(values, name)
    example_count, width = attention_mask.shape
    if len(lengths) != example_count:
        raise ValueError(f"There are {example_count} token sequences, but {name} has {len(lengths)} rows.")
    if (lengths == width).all():
        return flat_values.reshape(attention_mask.shape)
    token_counts = attention_mask.sum(axis=1)
    for example in np.flatnonzero(lengths != token_counts):
        raise ValueError(
            f"Example {example} has {token_counts[example]} tokens, but {name} has {lengths[example]} values for it. "
            "Every token needs one, including BOS; use None for an unlabeled token."
        )
    return _scatter(flat_values, attention_mask)


def get_token_values(values: np.ndarray, attention_mask: Mask, rows: pd.DataFrame) -> Shaped[np.ndarray, " row"]:
    """Return the entries of `[example, column]` values at the example and the position of each of `rows`."""
    token_counts = attention_mask.sum(axis=1)
    starts = token_counts.cumsum() - token_counts
    return values[attention_mask][starts[rows["example"].to_numpy()] + rows["position"].to_numpy()]


def _is_sequence(values: Any) -> bool:
    is_collection = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
    return is_collection and not isinstance(values, str | bytes | Mapping | Set)


def _flatten_rows(values: Any, name: str) -> tuple[np.ndarray, Int[np.ndarray, " example"]]:
    """Return the concatenated rows of a matrix or of a ragged list, and the length of each row."""
    if not is_per_token(values):
        raise ValueError(f"{name} must be [batch, pos], or a list of sequences, got {reprlib.repr(values)}.")
    rows: np.ndarray | list[np.ndarray]
    if getattr(values, "ndim", 0) > 1:
        rows = as_array(values)
    else:
        # Converting a list would give its entries a common type, as in [1, None] or [1, "a"].
        rows = [np.asarray(row, dtype=object) if isinstance(row, list | tuple) else as_array(row) for row in values]
    if invalid := [row.shape for row in rows if row.ndim != 1]:
        raise ValueError(
            f"{name} must have one value for each token, but an example has shape {invalid[0]}. "
            "For several labels, pass a dict with a [batch, pos] array for each."
        )
    if not sum(map(len, rows)):
        raise ValueError(f"{name} is empty.")
    flat_values = np.concatenate(rows)
    if flat_values.dtype == object:
        # Scalars of NumPy and PyTorch become Python's, from which a column's dtype is inferred.
        items = (item.item() if getattr(item, "ndim", None) == 0 else item for item in flat_values)
        flat_values = as_array(np.fromiter(items, dtype=object))
    return flat_values, np.array([len(row) for row in rows])


def _scatter(flat_values: np.ndarray, attention_mask: Mask) -> np.ndarray:
    padded = np.zeros(attention_mask.shape, dtype=flat_values.dtype)
    padded[attention_mask] = flat_values
    return padded


def _mark_ignored(values: np.ndarray, attention_mask: Mask) -> np.ndarray:
    """Replace -100 by None, unless other values below -1 show that it is a quantity."""
    if values.dtype.kind != "i" or np.unique(values[attention_mask & (values < -1)]).tolist() != [_IGNORE_INDEX]:
        return values
    return np.where(values == _IGNORE_INDEX, None, values)  # type: ignore[call-overload]


def _format_argument(column: Hashable) -> str:
    return "labels" if column == "label" else f"labels[{column!r}]"
