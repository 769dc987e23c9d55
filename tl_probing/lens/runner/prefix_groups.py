"""Groups of examples whose segments share packed rows, and so one copy of the keys of their common prefix."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

# Every token of a row attends to all its keys, so a group may have this many times the keys of one example.
_MAX_KEY_RATIO = 1.5
# Groups are used only if they reduce the number of copied keys to this fraction.
_MAX_COPIED_FRACTION = 0.75


class PrefixGroups(NamedTuple):
    """The recorded keys that the rows of each group need.

    Attributes:
        group: The group of each example.
        tokens: The index of each key among the recorded tokens.
        positions: The position of each key.
        is_own: Which keys of its group belong to each example.
    """

    group: Int[np.ndarray, " example"]
    tokens: Int[np.ndarray, "group key"]
    positions: Int[np.ndarray, "group key"]
    is_own: Bool[np.ndarray, "example key"]


def group_examples(
    token_index: Int[np.ndarray, "example pos"],
    prefix_lengths: Int[np.ndarray, " example"],
    slot_counts: Int[np.ndarray, " example"],
    row_width: int,
) -> PrefixGroups:
    """Group examples that have most recorded tokens in common, and whose `slot_counts` together fit in one row."""
    length = int(prefix_lengths.max())
    prefixes = token_index[:, :length]
    members = _list_members(token_index, prefix_lengths, slot_counts, row_width)
    if len(members) < np.count_nonzero(slot_counts):
        groups = _build_groups(prefixes, prefix_lengths, members)
        row_count = sum(-(-slot_counts[examples].sum() // row_width) for examples in members)
        if row_count * groups.tokens.shape[1] < _MAX_COPIED_FRACTION * (-(-slot_counts // row_width)).sum() * length:
            return groups
    positions = np.broadcast_to(np.arange(length), prefixes.shape)
    return PrefixGroups(np.arange(len(prefixes)), prefixes, positions, np.ones(prefixes.shape, dtype=bool))


def _list_members(
    token_index: np.ndarray, prefix_lengths: np.ndarray, slot_counts: np.ndarray, row_width: int
) -> list[list[int]]:
    members: list[list[int]] = []
    key_count = slot_count = 0
    examples = np.flatnonzero(slot_counts)
    # Recorded tokens are in depth-first order, so this puts examples with a common prefix next to each other.
    for example in examples[token_index[examples, -1].argsort(kind="stable")].tolist():
        length = prefix_lengths[example]
        previous = members[-1][-1] if members else example
        first, second = token_index[[example, previous], : min(length, prefix_lengths[previous])]
        common_count = np.count_nonzero(first == second) if members else 0
        key_count += length - common_count
        slot_count += slot_counts[example]
        if common_count and key_count <= _MAX_KEY_RATIO * length and slot_count <= row_width:
            members[-1].append(example)
        else:
            members.append([example])
            key_count, slot_count = length, slot_counts[example]
    return members


def _build_groups(prefixes: np.ndarray, prefix_lengths: np.ndarray, members: list[list[int]]) -> PrefixGroups:
    is_required = np.arange(prefixes.shape[1]) < prefix_lengths[:, None]
    keys = [np.unique(prefixes[examples][is_required[examples]], return_index=True) for examples in members]
    group = np.zeros(len(prefixes), dtype=np.int64)
    tokens = np.full((len(members), max(len(unique) for unique, _ in keys)), -1)
    positions = np.zeros_like(tokens)
    for index, (examples, (unique, first_indices)) in enumerate(zip(members, keys, strict=True)):
        group[examples] = index
        tokens[index, : len(unique)] = unique
        positions[index, : len(unique)] = is_required[examples].nonzero()[1][first_indices]
    is_own = np.take_along_axis(prefixes, positions[group], axis=1) == tokens[group]
    return PrefixGroups(group, tokens.clip(min=0), positions, is_own)
