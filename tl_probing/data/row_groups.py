"""The groups of a tensor's rows, and how they combine when tensors do."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np
import pandas as pd
from jaxtyping import Int

from tl_probing.data.splits import encode_groups, merge_linked_groups


@dataclass(frozen=True, eq=False)
class RowGroups:
    """One group for each index of a tensor's first axis.

    Attributes:
        codes: Each row's group. Codes of different tensors are not comparable.
        keys: Hashes that are comparable between tensors. Rows that share any key belong to one group.
    """

    codes: np.ndarray
    keys: Int[np.ndarray, "row key"]

    @classmethod
    def from_identifiers(cls, identifiers: np.ndarray) -> RowGroups:
        return cls(identifiers, hash_values(identifiers)[:, None])

    @classmethod
    def from_keys(cls, keys: Int[np.ndarray, "row key"]) -> RowGroups:
        row_count, key_count = keys.shape
        codes = merge_linked_groups(keys.ravel(), np.arange(row_count).repeat(key_count))[::key_count]
        return cls(encode_groups(codes), keys)

    def take(self, indices: Int[np.ndarray, " selected"] | slice) -> RowGroups:
        return RowGroups(self.codes[indices], self.keys[indices])


class Lost(Enum):
    """Marks a tensor that was computed from grouped rows by an operation that mixes or moves them."""

    GROUPS = "lost"


# None means that the rows are not grouped.
type Groups = RowGroups | Lost | None


def hash_values(values: Iterable[object]) -> Int[np.ndarray, " value"]:
    """Compute keys for `RowGroups`. They are never saved, so the hash may differ between processes."""
    return np.fromiter(map(hash, map(str, values)), dtype=np.int64)


def discard_groups(operands: Sequence[Groups]) -> Lost | None:
    """Return the groups after an untracked operation. Nothing is lost if every group had one row."""
    for groups in operands:
        if groups is Lost.GROUPS or (groups is not None and not pd.Index(groups.codes).is_unique):
            return Lost.GROUPS
    return None


def merge_groups(operands: Sequence[Groups]) -> Groups:
    """Return the groups of a result whose row i depends on row i of each operand."""
    if Lost.GROUPS in operands:
        return Lost.GROUPS
    known = [groups for groups in operands if isinstance(groups, RowGroups)]
    if all(np.array_equal(groups.keys, known[0].keys) for groups in known[1:]):
        return known[0] if known else None
    return RowGroups.from_keys(np.unique(np.hstack([groups.keys for groups in known]), axis=1))


def concatenate_groups(operands: Sequence[Groups]) -> Groups:
    """Return the groups of the operands' concatenated rows."""
    known = [groups for groups in operands if isinstance(groups, RowGroups)]
    if len(known) < len(operands):
        return discard_groups(operands)
    key_count = max(groups.keys.shape[1] for groups in known)
    padded = [np.pad(groups.keys, ((0, 0), (0, key_count - groups.keys.shape[1])), "edge") for groups in known]
    return RowGroups.from_keys(np.vstack(padded))
