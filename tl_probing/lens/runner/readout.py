"""Readouts: which logits the runner computes, and how it reduces them to values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.lens.positions.selection import Selection

type Rows = Int[np.ndarray, " row"]
type Batch = Int[np.ndarray, " batch"]


@dataclass(frozen=True, eq=False)
class Readout:
    """A weighted sum of scores over selected positions of each example.

    Attributes:
        selection: The positions, one per row.
        weights: The weight of each row.
        score: Takes the float32 logits of some rows, their indices in `selection`, and the unedited logits of the same
            rows (None unless `needs_unedited_logits`). Returns one score per row.
        vocabulary: The token ids whose logits `score` receives, in order. None means all tokens.
        needs_unedited_logits: Whether `score` needs the unedited logits.
        parameters: Data that determines `score`, for a store's signature.
        target_ids: If given, `score` must be the cross-entropy of these tokens, which a CPU computes in tiles.
    """

    selection: Selection
    weights: Float[np.ndarray, " row"]
    score: Callable[[Float[Tensor, "row vocab"], Rows, Any], Float[Tensor, " row"]]
    vocabulary: Int[Tensor, " vocab"] | None = None
    needs_unedited_logits: bool = False
    parameters: Any = None
    target_ids: Rows | None = None

    def restrict_to_batch(self, batch: Batch, example_count: int) -> Readout:
        """Return the readout of the examples in `batch`, indexed within it."""
        where, global_rows = self.selection.restrict_to_batch(batch, example_count)

        def score(logits: Tensor, rows: Rows, unedited_logits: Tensor | None) -> Tensor:
            return self.score(logits, global_rows[rows], unedited_logits)

        target_ids = None if self.target_ids is None else self.target_ids[global_rows]
        return replace(self, selection=where, weights=self.weights[global_rows], score=score, target_ids=target_ids)


@dataclass(frozen=True, eq=False)
class FullLogitsReadout:
    """A function of the logits of all prompts and positions, with the prompts right-aligned."""

    score: Callable[[Float[Tensor, "batch pos vocab"]], Any]


type Readouts = Readout | FullLogitsReadout | Sequence[Readout]


def list_readouts(readouts: Readouts) -> Sequence[Readout]:
    """Return `readouts` as a sequence.

    Raises:
        TypeError: For a `FullLogitsReadout`, which has no rows and may return one value for all examples.
    """
    items = readouts if isinstance(readouts, Sequence) else [readouts]
    if any(isinstance(item, FullLogitsReadout) for item in items):
        raise TypeError("A metric function cannot share a pass or be scored per position. Subclass tlp.Metric.")
    return items  # type: ignore[return-value]


def get_batch_columns(
    readouts: Readouts, example_count: int, per_position: bool, batch: Batch
) -> Int[np.ndarray, " column"]:
    """Return the indices of a batch's value columns among the columns of all examples.

    Each readout has one column per example or, with `per_position`, one per row. Readouts are concatenated.
    """
    if isinstance(readouts, FullLogitsReadout) and not per_position:
        return batch
    columns = []
    offset = 0
    for readout in list_readouts(readouts):
        columns.append(
            offset + (readout.selection.restrict_to_batch(batch, example_count)[1] if per_position else batch)
        )
        offset += len(readout.weights) if per_position else example_count
    return np.concatenate(columns)
