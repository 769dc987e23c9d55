"""Interventions, and the hooks that write them into the activations of a pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_probing.lens.hook_points.heads import view_heads
from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.hook_points.resid_mid import attach_edit
from tl_probing.lens.hook_points.sites import make_never_fired_error, require_vector_per_token, view_by_position
from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import Selection
from tl_probing.lens.runner.readout import Batch, Rows
from tl_probing.numerics.transfer import copy_to_device


@dataclass(frozen=True, eq=False)
class Intervention:
    """New values for selected tokens at one site.

    Attributes:
        site: A hook name.
        selection: The tokens, one per row.
        apply: Takes the activations of some rows and their indices in `selection`. Returns their new activations.
        parameters: Data that determines `apply`, for a store's signature.
    """

    site: str
    selection: Selection
    apply: Callable[[Float[Tensor, "row ..."], Rows], Float[Tensor, "row ..."]]
    parameters: Any = None

    def restrict_to_batch(self, batch: Batch, example_count: int) -> Intervention:
        """Return the intervention on the examples in `batch`, indexed within it."""
        where, global_rows = self.selection.restrict_to_batch(batch, example_count)
        return Intervention(
            self.site, where, lambda values, rows: self.apply(values, global_rows[rows]), self.parameters
        )


type Variant = Sequence[Intervention]


@dataclass(frozen=True, eq=False)
class LocatedIntervention:
    """An intervention with the coordinates of its tokens in one pass.

    Attributes:
        intervention: The intervention.
        order: Its index in its variant.
        rows: The rows of `intervention.selection` that the pass contains.
        index: Their indices on the first two axes of the pass's activations.
        variant: The index of its variant in the pass.
    """

    intervention: Intervention
    order: int
    rows: Rows
    index: tuple[Rows, Rows]
    variant: int


def locate_in_padded_batch(variant: Variant, batch: Batch, example_count: int) -> list[LocatedIntervention]:
    """Return the interventions of `variant` that select a token of `batch`, located in a full pass over it."""
    located = []
    for order, intervention in enumerate(variant):
        index, rows = intervention.selection.restrict_to_batch(batch, example_count)
        if len(rows):
            located.append(LocatedIntervention(intervention, order, rows, index, 0))
    return located


def copy_index(index: Sequence[int] | np.ndarray, target: Tensor) -> Tensor:
    """Copy `index` to the device of `target`. Indexing with a host array would wait for the device."""
    return copy_to_device(torch.as_tensor(index, device="cpu"), target.device)


@dataclass
class InterventionWriter:
    """Applies interventions at their hook points during one call of the model or of a block."""

    model: Model
    points: Mapping[str, Any]
    _unfired_sites: set[str] = field(default_factory=set)
    # For each write: its rows' variants and examples, and a mask on the device of the rows that it changed.
    _writes: list[tuple[Rows, Rows, Bool[Tensor, " row"]]] = field(default_factory=list)

    def apply(self, located: Sequence[LocatedIntervention], activation: Float[Tensor, "batch pos ..."]) -> None:
        """Modify `activation` in place. Variants share no tokens, so interventions of equal order are batched."""
        for order in sorted({item.order for item in located}):
            group = [item for item in located if item.order == order]
            index = tuple(copy_index(np.hstack([item.index for item in group]), activation))
            row_counts = [len(item.rows) for item in group]
            before = activation[index]
            inputs = zip(group, before.split(row_counts), strict=True)
            after = torch.cat([item.intervention.apply(values, item.rows) for item, values in inputs])
            variants = np.repeat([item.variant for item in group], row_counts)
            examples = np.concatenate([item.intervention.selection.example[item.rows] for item in group])
            self._writes.append((variants, examples, (after != before).flatten(1).any(1)))
            activation[index] = after

    def get_modified(self, variant_count: int, example_count: int) -> Bool[np.ndarray, "variant example"]:
        """Return which examples' activations each variant changed. This is the only read from the device."""
        is_modified = np.zeros((variant_count, example_count), dtype=bool)
        if self._writes:
            variants, examples, masks = zip(*self._writes, strict=True)
            differs = torch.cat([mask.to(masks[0].device) for mask in masks]).cpu().numpy()
            is_modified[np.concatenate(variants)[differs], np.concatenate(examples)[differs]] = True
        return is_modified

    def attach_hooks(self, scope: HookScope, located: Sequence[LocatedIntervention], shape: Sequence[int]) -> None:
        """Add one hook per site to `scope`. `shape` is the expected size of the activations' first two axes."""
        located_by_site: dict[str, list[LocatedIntervention]] = {}
        for item in located:
            located_by_site.setdefault(item.intervention.site, []).append(item)
        self._unfired_sites = set(located_by_site)
        for site, items in located_by_site.items():
            attach_edit(scope, self.model, self.points, site, partial(self._edit_activation, site, items, shape))

    def require_fired(self) -> None:
        """Raise an error if a hook from the last `attach_hooks` was not called."""
        if self._unfired_sites:
            raise make_never_fired_error(sorted(self._unfired_sites))

    def _edit_activation(
        self, site: str, located: Sequence[LocatedIntervention], shape: Sequence[int], activation: Tensor
    ) -> Tensor:
        self._unfired_sites.discard(site)
        edited = view_by_position(activation, site, self.points[site]).clone()
        require_vector_per_token(edited, site, shape)
        self.apply(located, view_heads(self.model, site, edited))
        return view_by_position(edited, site, self.points[site])
