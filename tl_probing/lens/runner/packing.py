"""The tokens that each variant must recompute, their packing into rows, and the pass over those rows."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.hook_points.sites import get_layer
from tl_probing.lens.models.interface import use_fast_kernels
from tl_probing.lens.passes.packed_attention import PackedLayout
from tl_probing.lens.runner.interventions import InterventionWriter, LocatedIntervention, Variant, copy_index
from tl_probing.lens.runner.prefix_groups import PrefixGroups, group_examples
from tl_probing.lens.runner.readout import Rows
from tl_probing.lens.runner.replay import Replay, ReplayMode

_BLOCK_BOUNDARY_PATTERN = re.compile(r"blocks\.(\d+)\.hook_(resid_pre|in|resid_post|out)")
# Wide rows share one copy of the prompt's keys among more tokens, but attention within a row is quadratic.
_MIN_ROW_WIDTH = 32
_MAX_ROW_WIDTH = 384
_MAX_CANDIDATE_ROWS = 4
# Above this fraction of the slots, gathering the required ones costs more than it saves.
_MAX_REQUIRED_FRACTION = 0.92
# The steps of a layer, in order.
PREVIOUS_OUTPUT, _BLOCK_INPUT, _INSIDE_BLOCK = range(3)


@cache
def get_stage(site: str) -> tuple[int, int]:
    """Return the first layer that an intervention at `site` can affect, and its step in that layer."""
    match = _BLOCK_BOUNDARY_PATTERN.fullmatch(site)
    if match is None:
        return get_layer(site) or 0, _INSIDE_BLOCK
    layer = int(match[1])
    return (layer + 1, PREVIOUS_OUTPUT) if match[2] in ("resid_post", "out") else (layer, _BLOCK_INPUT)


@dataclass(frozen=True, eq=False)
class RecomputeRange:
    """A variant's segments: from `layer` on, each example's tokens from `start` to `stop` must be recomputed.

    Tokens before `first_changed` keep their recorded values. A segment has such tokens only if it is a whole prompt.
    """

    layer: int
    start: Int[np.ndarray, " example"]
    stop: Int[np.ndarray, " example"]
    first_changed: Int[np.ndarray, " example"]

    @classmethod
    def from_variant(cls, variant: Variant, stop: Int[np.ndarray, " example"], replay: Replay) -> RecomputeRange:
        """Return the range of `variant`, if no position from `stop` on is read."""
        width = replay.token_index.shape[1]
        # In a bidirectional model, an edit of any token changes all others.
        stop = stop if replay.is_causal else np.where(stop > 0, width, 0)
        start = stop.copy()
        for intervention in variant:
            np.minimum.at(start, intervention.selection.example, intervention.selection.position)
        first_changed = start * replay.is_causal
        if replay.mode is not ReplayMode.PACKED:
            start, stop = np.zeros_like(start), np.where(start < stop, width, 0)
        layer = min(get_stage(intervention.site)[0] for intervention in variant)
        # An edit of the last block's output runs no block.
        layer = layer if layer == len(replay.blocks) else min(layer, replay.max_start_layer)
        return cls(layer, start, stop, first_changed)

    @property
    def lengths(self) -> Int[np.ndarray, " example"]:
        return self.stop - self.start

    def restrict_to_examples(self, is_included: Bool[np.ndarray, " example"]) -> RecomputeRange:
        """Return this range with empty segments for the other examples."""
        return replace(self, start=self.start * is_included, stop=self.stop * is_included)


class Packing:
    """Segments packed into rows of slots. Each row holds segments of one example, or of one of `PrefixGroups`.

    `ranges` must be sorted by layer, so that the active segments at any layer lie in the first rows and slots.

    Attributes:
        first_changed: The first position of each segment that its variant can change, as `[variant, example]`.
        is_unchanged: Whether each packed token precedes that position.
        example: The example of each packed token.
        position: Its position in that example.
        layer: The layer at which it becomes active.
        index: Its row and slot.
        layout: The rows, for attention.
    """

    def __init__(self, ranges: Sequence[RecomputeRange], replay: Replay) -> None:
        self.ranges = ranges
        self._start = np.stack([recompute_range.start for recompute_range in ranges])
        self.first_changed = np.stack([recompute_range.first_changed for recompute_range in ranges])
        lengths = np.stack([recompute_range.lengths for recompute_range in ranges])
        self._rows = np.zeros_like(lengths)
        self._offsets = np.zeros_like(lengths)
        is_packed = replay.mode is ReplayMode.PACKED
        width = int(np.clip(replay.token_index.shape[1], _MIN_ROW_WIDTH, _MAX_ROW_WIDTH)) if is_packed else 0
        width = max(width, int(lengths.max()))
        prefix_lengths = (self._start * (lengths > 0)).max(axis=0)
        groups = group_examples(replay.token_index[: lengths.shape[1]], prefix_lengths, lengths.sum(axis=0), width)
        row_groups, row_lengths = self._assign_rows(lengths, groups.group.tolist(), width)
        self.shape = (len(row_lengths), max(row_lengths))

        segment_variants, segment_examples = lengths.nonzero()
        # From here on, arrays have one entry per token.
        segment = np.repeat(np.arange(len(segment_variants)), lengths[segment_variants, segment_examples])
        variant = segment_variants[segment]
        self.example = segment_examples[segment]
        start = self._start[variant, self.example]
        self.position = start + np.arange(len(segment)) - np.searchsorted(segment, segment)
        self.is_unchanged = self.position < self.first_changed[variant, self.example]
        self.layer = np.array([recompute_range.layer for recompute_range in ranges])[variant]
        self.index = self.locate_tokens(variant, self.example, self.position)
        self.layout = self._build_layout(groups, row_groups, segment, start)

    def locate_tokens(self, variant: Rows | int, example: Rows, position: Rows) -> tuple[Rows, Rows]:
        """Return the rows and slots of tokens in a variant's segments."""
        return self._rows[variant, example], self._offsets[variant, example] + position - self._start[variant, example]

    def get_active_shape(self, layer: int) -> tuple[int, int]:
        """Return the row count and the slot count in use at `layer`."""
        rows, slots = (axis[self.layer <= layer] for axis in self.index)
        return int(rows.max()) + 1, int(slots.max()) + 1

    def _assign_rows(
        self, lengths: Int[np.ndarray, "variant example"], groups: list[int], width: int
    ) -> tuple[list[int], list[int]]:
        """Set each segment's row and offset by first fit. Return each row's group and length."""
        row_groups: list[int] = []
        row_lengths: list[int] = []
        rows_by_group: dict[int, list[int]] = {}
        segments = np.argwhere(lengths).tolist()
        for (variant, example), length in zip(segments, lengths[lengths > 0].tolist(), strict=True):
            rows = rows_by_group.setdefault(groups[example], [])
            candidates = (row for row in rows[-_MAX_CANDIDATE_ROWS:] if row_lengths[row] + length <= width)
            row = next(candidates, len(row_lengths))
            if row == len(row_lengths):
                rows.append(row)
                row_lengths.append(0)
                row_groups.append(groups[example])
            self._rows[variant, example] = row
            self._offsets[variant, example] = row_lengths[row]
            row_lengths[row] += length
        return row_groups, row_lengths

    def _build_layout(self, groups: PrefixGroups, row_groups: list[int], segment: Rows, start: Rows) -> PackedLayout:
        def scatter_to_slots(values: Rows, fill_value: int) -> Tensor:
            grid = np.full(self.shape, fill_value)
            grid[self.index] = values
            return torch.from_numpy(grid)

        segments = scatter_to_slots(segment, -1)
        positions = scatter_to_slots(self.position, 0)
        examples = scatter_to_slots(self.example, -1).numpy()
        prefix_positions = torch.from_numpy(groups.positions[row_groups])
        is_before_segment = prefix_positions[:, None] < scatter_to_slots(start, 0)[..., None]
        is_before_segment &= torch.from_numpy(groups.is_own[examples])
        return PackedLayout(
            example=examples,
            position=positions,
            prefix=torch.from_numpy(groups.tokens[row_groups]),
            key_positions=torch.hstack([prefix_positions, positions]),
            is_visible=torch.cat([is_before_segment, segments[..., None] == segments[:, None]], dim=2),
        )


def run_packed(
    replay: Replay,
    writer: InterventionWriter,
    variants: Sequence[Variant],
    packing: Packing,
    is_read: Bool[np.ndarray, "example pos"],
    hooked_layers: Collection[int | None] = (),
) -> Float[Tensor, "row slot d_model"]:
    """Return the residual stream after the last block. It is valid at the packed tokens for which `is_read` is set.

    `hooked_layers` are the layers in which the user's edits are attached.
    """
    stages: defaultdict[tuple[int, int], list[LocatedIntervention]] = defaultdict(list)
    for variant_index, (variant, recompute_range) in enumerate(zip(variants, packing.ranges, strict=True)):
        for order, intervention in enumerate(variant):
            example, position = intervention.selection
            rows = np.flatnonzero(position < recompute_range.stop[example])
            if len(rows):
                index = packing.locate_tokens(variant_index, example[rows], position[rows])
                layer, step = get_stage(intervention.site)
                # The user's edit of a block's input precedes a variant's, as in a full pass.
                step = _INSIDE_BLOCK if step == _BLOCK_INPUT and layer in hooked_layers else step
                stages[layer, step].append(LocatedIntervention(intervention, order, rows, index, variant_index))

    last_layer = len(replay.blocks) - 1

    def find_required_slots(layer: int) -> Bool[np.ndarray, "row slot"] | None:
        is_token_required = ~packing.is_unchanged & (packing.layer <= layer)
        if layer == last_layer:
            is_token_required &= is_read[packing.example, packing.position]
        # A hook in the block expects every slot.
        has_hooks = layer in hooked_layers or stages[layer, _INSIDE_BLOCK]
        slot_count = np.prod(packing.get_active_shape(layer))
        if has_hooks or not 0 < is_token_required.sum() < _MAX_REQUIRED_FRACTION * slot_count:
            return None
        is_required = np.zeros(packing.shape, dtype=bool)
        is_required[packing.index] = is_token_required
        return is_required

    hidden: Tensor | None = None
    for layer in range(int(packing.layer.min()), last_layer + 2):
        is_copied = (packing.layer == layer) | (packing.is_unchanged & (packing.layer < layer))
        unedited = replay.get_residuals(layer, packing.example[is_copied], packing.position[is_copied])
        hidden = unedited.new_zeros(*packing.shape, unedited.shape[1]) if hidden is None else hidden.to(unedited)
        hidden[tuple(copy_index(axis[is_copied], hidden) for axis in packing.index)] = unedited
        writer.apply(stages[layer, PREVIOUS_OUTPUT], hidden)
        writer.apply(stages[layer, _BLOCK_INPUT], hidden)
        if layer <= last_layer:
            row_count, slot_count = packing.get_active_shape(layer)
            required = find_required_slots(layer)
            with HookScope() as scope, use_fast_kernels(replay.model):
                writer.attach_hooks(scope, stages[layer, _INSIDE_BLOCK], (row_count, slot_count))
                active = hidden[:row_count, :slot_count].contiguous()
                hidden[:row_count, :slot_count] = replay.run_block(layer, active, packing.layout, required)
            writer.require_fired()
    assert hidden is not None
    return hidden
