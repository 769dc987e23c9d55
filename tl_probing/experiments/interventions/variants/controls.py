"""Controls that match a whole variant: the same edits along other directions, or at other heads or dimensions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tl_probing.experiments.interventions.controlled.runs import VariantRun
from tl_probing.hooks.adapter import EditHook
from tl_probing.hooks.dimensions import resolve_dims
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.scaled import ScaledEdit
from tl_probing.hooks.steer import Steer
from tl_probing.lens.hook_points.heads import resolve_heads
from tl_probing.lens.hook_points.sites import find_sites, get_layer
from tl_probing.lens.models.interface import Model
lazy from tl_probing.results.figures import get_site_pattern

type ControlHooks = dict[str, dict[str, list[list[EditHook]]]]
type Shapes = Mapping[str, tuple[int, ...]]

# Enough attempts to find every set of heads, if there are fewer sets than draws.
_ATTEMPTS_PER_DRAW = 20


class Randomization(StrEnum):
    """What a hook's random controls vary."""

    DIRECTION = "direction"
    HEADS = "heads of any layer"
    LAYER_HEADS = "heads of the same layer"
    DIMS = "dims of the same site"
    CHANGE = "coordinates of the change"


_SET_RANDOMIZATIONS = {Randomization.HEADS, Randomization.LAYER_HEADS, Randomization.DIMS}


def find_control_sites(model: Model, hooks: Sequence[EditHook]) -> list[str]:
    """Return the sites of `hooks`, and those to which a random set of heads may move them."""
    patterns = [get_site_pattern(hook.site) if _can_change_layer(hook) else hook.site for hook in hooks]
    return list(find_sites(model, list(dict.fromkeys(patterns)))) if hooks else []


class VariantControls:
    """The control draws of one variant.

    A draw is one random permutation, applied to every hook. So directions keep their angles, and hooks that share a
    direction or a head still share one. Variants with the same `seed` use the same permutations.

    Attributes:
        hooks: The variant's hooks.
        randomizations: What the random controls vary in each hook.
    """

    def __init__(self, hooks: Sequence[EditHook], shapes: Shapes) -> None:
        """`shapes` has one token's activation shape at each site from `find_control_sites`."""
        self.hooks = hooks
        self._shapes = shapes
        # A draw's hooks share these `pos` objects. The same head at other positions is another unit.
        self._position_keys = {id(hook.pos): repr(hook.pos) for hook in hooks}
        self._all_heads = {hook.site: _list_all_heads(hook.site, shapes) for hook in hooks if hook.heads is not None}
        self.randomizations = [_choose_randomization(hook, shapes[hook.site]) for hook in hooks]
        if Randomization.LAYER_HEADS in self.randomizations:
            # All heads of the variant take one permutation, so that no two of them become the same head.
            self.randomizations = [
                Randomization.LAYER_HEADS if kind is Randomization.HEADS else kind for kind in self.randomizations
            ]
        if hooks and not any(map(self._has_other_sets, hooks, self.randomizations, strict=True)):
            self.randomizations = [Randomization.CHANGE] * len(hooks)

    def iterate_draws(
        self, n_random: int, n_shuffled: int | None, seed: int
    ) -> Iterator[tuple[str, int, list[EditHook]]]:
        """Yield the condition, the draw and the hooks of the variant itself, and then of each control."""
        yield "real", 0, list(self.hooks)
        if self.hooks:
            yield from (("random", *item) for item in enumerate(self._iterate_random_draws(n_random, seed)))
            yield from (("shuffled", *item) for item in enumerate(self._iterate_shuffled_draws(n_shuffled)))

    def count_shuffled_draws(self) -> int:
        """Return the number of shuffled-label controls that every hook's direction has."""
        return min(map(len, self._get_shuffled_directions()), default=0)

    def _iterate_random_draws(self, count: int, seed: int) -> Iterator[list[EditHook]]:
        has_only_sets = set(self.randomizations) <= _SET_RANDOMIZATIONS
        seen = {self._list_edited_units(self.hooks)} if has_only_sets else set()
        draw_seeds = np.random.default_rng(seed).integers(
            1 << 62, size=count * _ATTEMPTS_PER_DRAW if has_only_sets else count
        )
        for draw_seed in draw_seeds.tolist():
            hooks = self._draw_hooks(draw_seed)
            if has_only_sets:
                # A repeated set would overstate the evidence where there are few possible sets.
                if len(seen) > count:
                    return
                if (units := self._list_edited_units(hooks)) in seen:
                    continue
                seen.add(units)
            yield hooks

    def _iterate_shuffled_draws(self, count: int | None) -> Iterator[list[EditHook]]:
        directions = self._get_shuffled_directions()
        for draw in range(self.count_shuffled_draws())[:count]:
            yield [
                hook.replace(edit=_get_edit(hook).replace_direction(shuffled[draw]))
                for hook, shuffled in zip(self.hooks, directions, strict=True)
            ]

    def _get_shuffled_directions(self) -> list[Any]:
        directions = [
            _get_edit(hook).get_direction() if kind is Randomization.DIRECTION else None
            for hook, kind in zip(self.hooks, self.randomizations, strict=True)
        ]
        return [
            () if direction is None or direction.shuffled is None else direction.shuffled for direction in directions
        ]

    def _draw_hooks(self, seed: int) -> list[EditHook]:
        hooks = []
        # Hooks often share one edit, and so can share its control.
        edits: dict[int, Edit] = {}
        for hook, kind in zip(self.hooks, self.randomizations, strict=True):
            edit = _get_edit(hook)
            if kind is Randomization.DIRECTION:
                if id(edit) not in edits:
                    edits[id(edit)] = _permute_direction(edit, seed)
                hooks.append(hook.replace(edit=edits[id(edit)]))
            elif kind is Randomization.CHANGE:
                hooks.append(hook.replace(edit=ScaledEdit(edit, 1.0, seed, per_head=hook.heads is not None)))
            elif kind is Randomization.DIMS:
                order = _draw_site_permutation(self._shapes[hook.site][-1], hook.site, seed)
                hooks.append(hook.replace(dims=order[self._get_dims(hook)].tolist()))
            elif kind is Randomization.LAYER_HEADS:
                order = _draw_site_permutation(self._shapes[hook.site][0], hook.site, seed)
                hooks.append(hook.replace(heads=order[self._get_heads(hook)].tolist()))
            else:
                hooks += self._move_heads(hook, seed)
        return hooks

    def _move_heads(self, hook: EditHook, seed: int) -> list[EditHook]:
        units = self._all_heads[hook.site]
        order = np.random.default_rng(seed).permutation(len(units))
        heads_by_site: dict[str, list[int]] = {}
        for head in self._get_heads(hook):
            site, new_head = units[order[units.index((hook.site, head))]]
            heads_by_site.setdefault(site, []).append(new_head)
        return [hook.replace(site=site, heads=heads) for site, heads in heads_by_site.items()]

    def _list_edited_units(self, hooks: Sequence[EditHook]) -> frozenset[tuple[Any, ...]]:
        return frozenset(
            (hook.site, self._position_keys[id(hook.pos)], head, dim)
            for hook in hooks
            for head in self._get_heads(hook) or [0]
            for dim in ([None] if hook.dims is None else self._get_dims(hook))
        )

    def _has_other_sets(self, hook: EditHook, kind: Randomization) -> bool:
        """Return whether a draw can differ from the variant at this hook, which it cannot if all units are edited."""
        if kind not in _SET_RANDOMIZATIONS:
            return True
        shape = self._shapes[hook.site]
        sites = {site for site, _ in self._all_heads[hook.site]} if kind is Randomization.HEADS else {hook.site}
        key = self._position_keys[id(hook.pos)]
        others = [other for other in self.hooks if other.site in sites and self._position_keys[id(other.pos)] == key]
        if kind is Randomization.DIMS:
            return len({*self._get_dims(other) for other in others if other.dims is not None}) < shape[-1]
        edited = {(other.site, head) for other in others for head in self._get_heads(other)}
        return len(edited) < sum(self._shapes[site][0] for site in sites)

    def _get_heads(self, hook: EditHook) -> list[int]:
        return resolve_heads(hook.heads, self._shapes[hook.site], hook.site)

    def _get_dims(self, hook: EditHook) -> list[int]:
        assert hook.dims is not None
        return resolve_dims(hook.dims, self._shapes[hook.site][-1], hook.site).tolist()


def _choose_randomization(hook: EditHook, shape: tuple[int, ...]) -> Randomization:
    edit = _get_edit(hook)
    is_full_width = edit.width == math.prod(shape)
    if edit.get_direction() is not None:
        # Another direction would have another norm within the selected heads or dims.
        is_restricted = hook.dims is not None or (hook.heads is not None and is_full_width)
        return Randomization.CHANGE if is_restricted else Randomization.DIRECTION
    # An edit that holds values for the selected units only, such as one head's mean, does not apply to other units.
    has_all_heads = len(shape) == 2 and getattr(getattr(edit, "head_means", None), "shape", None) == shape
    if isinstance(edit, Steer) or not (edit.width is None or is_full_width or has_all_heads):
        return Randomization.CHANGE
    if hook.dims is not None:
        return Randomization.DIMS
    if hook.heads is not None:
        return Randomization.HEADS if _can_change_layer(hook) else Randomization.LAYER_HEADS
    return Randomization.CHANGE


def _can_change_layer(hook: EditHook) -> bool:
    """Return whether a hook selects heads, and its edit holds no data that could belong to its layer."""
    is_scalar = all(isinstance(value, int | float | str | None) for value in vars(hook.edit).values())
    return hook.heads is not None and is_scalar and get_layer(hook.site) is not None


def _list_all_heads(site: str, shapes: Shapes) -> list[tuple[str, int]]:
    """Return the site and the index of every head at this hook point of any layer."""
    sites = [other for other in shapes if get_site_pattern(other) == get_site_pattern(site)]
    sites.sort(key=lambda name: get_layer(name) or 0)
    return [(other, head) for other in sites for head in range(shapes[other][0])]


def _permute_direction(edit: Edit, seed: int) -> Edit:
    direction = edit.get_direction()
    assert direction is not None
    order, signs = _draw_signed_permutation(len(direction.basis), seed)
    basis = direction.basis.detach().cpu()
    return edit.replace_direction(basis[order] * signs[:, None].to(basis))


def _draw_signed_permutation(width: int, seed: int) -> tuple[Tensor, Tensor]:
    rng = np.random.default_rng(seed)
    return torch.from_numpy(rng.permutation(width)), torch.from_numpy(rng.choice([-1.0, 1.0], width))


def _draw_site_permutation(size: int, site: str, seed: int) -> np.ndarray:
    """Return a permutation that all sites of a layer share, so that a head's queries and values move together."""
    return np.random.default_rng([seed, get_layer(site) or 0]).permutation(size)


def _get_edit(hook: EditHook) -> Edit:
    assert isinstance(hook.edit, Edit)
    return hook.edit


def build_variant_runs(
    controls_by_name: Mapping[str, VariantControls],
    n_random: int,
    n_shuffled: int | None,
    seed: int,
    control_hooks: ControlHooks | None = None,
) -> list[VariantRun]:
    """Return each variant's run, followed by the draws of its controls."""
    counts = {name: count for name, item in controls_by_name.items() if (count := item.count_shuffled_draws())}
    if n_shuffled and n_shuffled > min(counts.values(), default=0):
        raise ValueError(f"n_shuffled is {n_shuffled}, but the numbers of shuffled-label controls are {counts or 0}.")
    runs = []
    for name, item in controls_by_name.items():
        draws = list(item.iterate_draws(n_random, n_shuffled, seed))
        for condition, by_name in (control_hooks or {}).items():
            if name in by_name and any(condition == other for other, _, _ in draws):
                raise ValueError(f"controls has the condition {condition!r}, which the sweep itself uses. Rename it.")
            draws += [(condition, draw, hooks) for draw, hooks in enumerate(by_name.get(name, ()))]
        runs += [
            VariantRun({"variant": name, "condition": condition, "draw": draw}, hooks)
            for condition, draw, hooks in draws
        ]
    return runs
