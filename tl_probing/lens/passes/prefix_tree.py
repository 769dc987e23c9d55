"""The distinct tokens of a batch as a prefix tree, and batches in which prompts share their prefixes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Int

from tl_probing.lens.passes.packed_attention import PackedLayout
from tl_probing.lens.tokenization.common_prefix import count_common_prefix

# One list per example. Two tokens have equal activations if their keys and all earlier keys are equal.
type TokenKeys = Sequence[list[int]]

# Wide rows share one copy of their prefix's keys among more tokens, but attention within a row is quadratic.
_ROW_WIDTH_RANGE = (32, 256)
# The cost of gathering and masking a key, relative to attending to it under a causal mask.
_PACKED_KEY_COST = 3
_MIN_SAVED_FRACTION = 0.05


class PrefixTree:
    """The distinct tokens (nodes) of a batch in depth-first order, divided into rows of equal width.

    In that order, a node's ancestors are in its own row or are ancestors of that row's first node.

    Attributes:
        node_index: The node of each token. Padding has the node of the example's last token.
        node_count: The number of distinct tokens.
        shape: The row count and the row width.
    """

    def __init__(self, keys: TokenKeys) -> None:
        width = max(map(len, keys))
        self.node_index: Int[np.ndarray, "example pos"] = np.zeros((len(keys), width), dtype=np.int64)
        self.node_count = 0
        self._spans: list[tuple[int, int, int]] = []
        order = sorted(range(len(keys)), key=keys.__getitem__)
        for previous, example in zip([None, *order], order, strict=False):
            length = len(keys[example])
            start = 0 if previous is None else count_common_prefix(keys[previous], keys[example])
            nodes = self.node_index[example]
            nodes[:start] = self.node_index[previous or 0, :start]
            nodes[start:length] = np.arange(self.node_count, self.node_count + length - start)
            nodes[length:] = nodes[length - 1]
            self.node_count += length - start
            self._spans.append((example, start, length))
        # Each row holds a copy of its prefix's keys, so a row of a quarter of the length bounds their memory.
        row_count = math.ceil(self.node_count / max(np.clip(width // 2, *_ROW_WIDTH_RANGE), width // 4))
        self.shape = (row_count, math.ceil(self.node_count / row_count))

    def estimate_cost(self, d_model: int) -> float:
        """Return the cost of a packed pass, in the unit of `estimate_padded_cost`."""
        key_count = self.node_index.shape[1] + self.shape[1]
        return math.prod(self.shape) * (12 * d_model + _PACKED_KEY_COST * key_count) / (1 - _MIN_SAVED_FRACTION)

    def is_faster(self, d_model: int) -> bool:
        """Return whether a packed pass costs less than a pass over the padded batch."""
        return self.estimate_cost(d_model) < estimate_padded_cost(
            len(self.node_index), self.node_index.shape[1], d_model
        )

    def build_layout(self) -> PackedLayout:
        """Return the rows. The prefix of a row is the ancestors of its first node, which are in earlier rows."""
        empty_slots = np.zeros(math.prod(self.shape) - self.node_count, dtype=np.int64)
        examples = [np.full(stop - start, example) for example, start, stop in self._spans]
        positions = [np.arange(start, stop) for _, start, stop in self._spans]
        example = np.concatenate([*examples, empty_slots - 1]).reshape(self.shape)
        position = np.concatenate([*positions, empty_slots]).reshape(self.shape)
        prefix_positions = np.arange(position[:, 0].max())
        prefix = self.node_index[example[:, :1], prefix_positions]
        own_nodes = np.arange(example.size).reshape(self.shape)
        key_nodes = np.hstack([np.where(prefix_positions < position[:, :1], prefix, -1), own_nodes])
        key_positions = np.hstack([np.broadcast_to(prefix_positions, prefix.shape), position])
        rows = zip(example, key_positions, key_nodes, strict=True)
        is_visible = np.stack([self.node_index[examples][:, keys] == nodes for examples, keys, nodes in rows])
        is_visible &= key_positions[:, None] <= position[..., None]
        # An empty slot attends to itself, so that its softmax is finite.
        is_visible |= key_nodes[:, None] == own_nodes[..., None]
        return PackedLayout(
            example,
            torch.from_numpy(position),
            torch.from_numpy(prefix),
            torch.from_numpy(key_positions),
            torch.from_numpy(is_visible),
        )


def estimate_padded_cost(example_count: int, length: int, d_model: int) -> float:
    """Return a block's multiplications for a padded batch, divided by `d_model`."""
    return example_count * length * (12 * d_model + length)


def group_by_prefix(
    key_sets: Sequence[TokenKeys], examples: Int[np.ndarray, " example"], max_nodes: int, max_padded_tokens: int
) -> Iterator[Int[np.ndarray, " batch"]]:
    """Yield batches of lexicographically adjacent `examples` that are within both limits in each of `key_sets`."""
    batch: list[int] = []
    node_counts = np.zeros(len(key_sets), dtype=np.int64)
    width = 0
    for example in sorted(examples.tolist(), key=key_sets[0].__getitem__):
        lengths = np.array([len(keys[example]) for keys in key_sets])
        node_counts += lengths - [
            count_common_prefix(keys[batch[-1]], keys[example]) if batch else 0 for keys in key_sets
        ]
        width = max(width, int(lengths.max()))
        if batch and (node_counts.max() > max_nodes or (len(batch) + 1) * width > max_padded_tokens):
            yield np.sort(batch)
            batch, node_counts, width = [], lengths, int(lengths.max())
        batch.append(example)
    yield np.sort(batch)
