"""Arranging the tokens of one decoding pass in rows, each of which shares one copy of the keys that it reads."""

import numpy as np
import torch
from jaxtyping import Bool, Int

from tl_probing.lens.passes.packed_attention import PackedLayout

# The node of empty slots and of masked keys.
SCRATCH_NODE = 0

_MAX_ROW_WIDTHS = 2 ** np.arange(9)
# The cost of a key, in the unit of `estimate_padded_cost`: to copy it into a row, and for one query to attend to it.
_KEY_COPY_COST = 80
_KEY_ATTENTION_COST = 3


def build_layout(
    history: Int[np.ndarray, "token pos"],
    example: Int[np.ndarray, " token"],
    position: Int[np.ndarray, " token"],
    d_model: int,
    row_width: int | None = None,
) -> tuple[PackedLayout, Int[np.ndarray, "row slot"]]:
    """Divide tokens into rows, in their order. Adjacent tokens should have many earlier tokens in common.

    Args:
        history: For each token, the nodes of its sequence. The entry at `position` is the token's own node.
        example: Each token's example.
        position: Its position in that example.
        d_model: The width of the model, for the cost estimate.
        row_width: The number of slots in a row. By default, the number with the lowest estimated cost.

    Returns:
        The layout, whose `prefix` holds nodes, and the node of each slot.
    """
    is_attended = np.arange(history.shape[1]) <= position[:, None]
    is_new_key = is_attended.copy()
    is_new_key[1:] &= ~(is_attended[:-1] & (history[1:] == history[:-1]))
    width = row_width or _select_row_width(is_new_key, position, d_model)
    is_new_key[::width] = is_attended[::width]

    def fill_rows(values: np.ndarray, fill_value: int) -> np.ndarray:
        return np.append(values, np.full(-len(values) % width, fill_value)).reshape(-1, width)

    token_indices = np.arange(len(position))
    own_nodes = history[token_indices, position]
    tokens, key_positions = is_new_key.nonzero()
    node_count = history.max() + 1
    keys, first_indices = np.unique(tokens // width * node_count + history[tokens, key_positions], return_index=True)
    is_prefix = ~np.isin(keys, token_indices // width * node_count + own_nodes, assume_unique=True)
    rows, nodes = np.divmod(keys[is_prefix], node_count)
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    slot_nodes, slot_positions = fill_rows(own_nodes, SCRATCH_NODE), fill_rows(position, 0)
    prefix = np.full((len(slot_nodes), columns.max(initial=-1) + 1), SCRATCH_NODE)
    prefix_positions = np.zeros_like(prefix)
    prefix[rows, columns] = nodes
    prefix_positions[rows, columns] = key_positions[first_indices[is_prefix]]

    key_nodes, key_positions = np.hstack([prefix, slot_nodes]), np.hstack([prefix_positions, slot_positions])
    # An empty slot attends to the start of the last sequence, so that its softmax is finite.
    slot_tokens = fill_rows(token_indices, len(position) - 1)
    is_visible = history[slot_tokens[..., None], key_positions[:, None]] == key_nodes[:, None]
    is_visible &= key_positions[:, None] <= slot_positions[..., None]
    layout = PackedLayout(
        example=fill_rows(example, -1),
        position=torch.from_numpy(slot_positions),
        prefix=torch.from_numpy(prefix),
        key_positions=torch.from_numpy(key_positions),
        is_visible=torch.from_numpy(is_visible),
    )
    return layout, slot_nodes


def _select_row_width(
    is_new_key: Bool[np.ndarray, "token pos"], position: Int[np.ndarray, " token"], d_model: int
) -> int:
    """Wide rows copy common keys less often, but every query in a row is multiplied with all of the row's keys."""
    new_key_counts = is_new_key.sum(axis=1)

    def estimate_cost(width: int) -> int:
        starts = np.arange(0, len(position), width)
        key_count = (np.add.reduceat(new_key_counts, starts) - new_key_counts[starts] + position[starts] + 1).max()
        return len(starts) * (12 * d_model * width + key_count * (_KEY_COPY_COST + _KEY_ATTENTION_COST * width))

    # For each row count, the narrowest rows leave the fewest slots empty.
    row_counts = np.ceil(len(position) / _MAX_ROW_WIDTHS)
    return min(np.unique(np.ceil(len(position) / row_counts)).astype(int).tolist(), key=estimate_cost)
