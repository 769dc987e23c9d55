"""The runs of a generation sweep: vectors or edits at one site at a time, or named lists of hooks."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from tl_probing.data.arguments import as_integer, require_choice
from tl_probing.experiments.interventions.controlled.runs import VariantRun
from tl_probing.experiments.interventions.edits.grid import EditGrid, as_strengths, build_steering_edits
from tl_probing.experiments.interventions.generation.replies import get_site_shapes
from tl_probing.experiments.interventions.hook_lists import as_named_variants, require_fitted_on
from tl_probing.experiments.interventions.variants.controls import (
    VariantControls,
    build_variant_runs,
    find_control_sites,
)
from tl_probing.hooks.adapter import EditHook
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.scaled import ScaledEdit
from tl_probing.hooks.steer import Steer
from tl_probing.hooks.token_hook import Hook
from tl_probing.lens.arguments import as_heads
from tl_probing.lens.models.interface import Model
from tl_probing.lens.tokenization.tokens import Tokens


def build_generation_runs(
    model: Model,
    tokens: Tokens,
    edits: Any,
    hook_options: Mapping[str, Any],
    *,
    strengths: Any,
    n_random: int,
    n_shuffled: int | None,
    seed: int,
) -> tuple[list[VariantRun], dict[str, Any]]:
    """Return the runs in the order of `compare_with_controls`, and a description of each site's or variant's edits.

    `hook_options` has the arguments of `Edit.at`, and the others are those of `generation_sweep`. A run with strength
    0 has no hooks.
    """
    if not isinstance(edits, Mapping):
        raise TypeError(f"edits must be {{site: vector or edit}} or {{name: hooks}}, got {type(edits).__name__}.")
    if not edits:
        raise ValueError("edits must contain at least one site or variant, got an empty dict.")
    n_random = as_integer("n_random", n_random)
    n_shuffled = None if n_shuffled is None else as_integer("n_shuffled", n_shuffled)
    hook_list_count = sum(map(_is_hook_list, edits.values()))
    if 0 < hook_list_count < len(edits):
        raise TypeError("edits must map sites to vectors or edits, or names to lists of hooks, but it has both kinds.")
    if not hook_list_count:
        return _build_site_runs(model, edits, hook_options, as_strengths(strengths), n_random, n_shuffled, seed)
    for name, value in hook_options.items():
        if value is not None and value is not False:
            raise ValueError(f"{name}={value!r} has no effect on lists of hooks. Pass it to edit.at or build_hooks.")
    return _build_named_runs(model, tokens, edits, as_strengths(strengths), n_random, n_shuffled, seed)


def _is_hook_list(value: Any) -> bool:
    if isinstance(value, Hook):
        return True
    return isinstance(value, list | tuple) and all(
        isinstance(item, tuple | list) and callable(item[-1]) for item in value
    )


def _build_site_runs(
    model: Model,
    values: Mapping[str, Any],
    hook_options: Mapping[str, Any],
    strengths: list[float],
    n_random: int,
    n_shuffled: int | None,
    seed: int,
) -> tuple[list[VariantRun], dict[str, Any]]:
    if hook_options["pos"] is None:
        raise TypeError("pos is required with {site: vector}. pos=-1 edits the last prompt token and every new token.")
    require_choice("transfer", hook_options["transfer"], (True, False))
    vectors = {pattern: value for pattern, value in values.items() if not isinstance(value, Edit)}
    if n_shuffled and not vectors:
        raise ValueError(f"n_shuffled is {n_shuffled}, but edits has no steering vector with such controls.")
    steers, controls = build_steering_edits(vectors, n_shuffled)
    grid = EditGrid.from_arguments(
        model, {**values, **steers}, None, strengths=strengths, n_random=n_random, controls=controls, seed=seed
    )
    hook_options = {**hook_options, "heads": as_heads(hook_options["heads"], grid.edits)}
    real_hooks = [EditHook(edit, site, **hook_options) for site, edit in grid.edits.items()]
    _validate_hooks(model, real_hooks)
    runs = [
        VariantRun(
            {"site": hook.site, "strength": strength, "condition": condition, "draw": draw},
            [hook.replace(edit=edit)] if strength else [],
        )
        for hook in real_hooks
        for strength, condition, draw, edit in grid.iterate_runs(hook.site, per_head=hook.heads is not None)
    ]
    return runs, {hook.site: repr(hook) for hook in real_hooks}


def _build_named_runs(
    model: Model,
    tokens: Tokens,
    variants: Mapping[str, Any],
    strengths: list[float],
    n_random: int,
    n_shuffled: int | None,
    seed: int,
) -> tuple[list[VariantRun], dict[str, Any]]:
    hooks_by_name = as_named_variants(variants)
    all_hooks = [*hooks for hooks in hooks_by_name.values()]
    _validate_hooks(model, all_hooks)
    shapes = get_site_shapes(model, tokens, find_control_sites(model, all_hooks))
    controls_by_name = {name: VariantControls(hooks, shapes) for name, hooks in hooks_by_name.items()}
    unscaled = build_variant_runs(controls_by_name, n_random, n_shuffled, seed)
    runs = []
    for name, group in groupby(unscaled, lambda run: run.keys["variant"]):
        draws = list(group)
        runs += [
            VariantRun(
                {"variant": name, "strength": strength} | run.keys,
                [_scale_hook(hook, strength) for hook in run.hooks] if strength else [],
            )
            for strength in strengths
            for run in draws
        ]
    return runs, {name: list(map(repr, hooks)) for name, hooks in hooks_by_name.items()}


def _scale_hook(hook: EditHook, strength: float) -> EditHook:
    assert isinstance(hook.edit, Edit)
    if strength == 1:
        return hook
    if isinstance(edit := hook.edit, ScaledEdit):
        # A norm-preserving control must be scaled before its norm is restored, as the real edit is.
        return hook.replace(edit=ScaledEdit(edit.edit, edit.strength * strength, edit.seed, per_head=edit.per_head))
    return hook.replace(edit=ScaledEdit(edit, strength))


def _validate_hooks(model: Model, hooks: list[EditHook]) -> None:
    require_fitted_on(model, hooks)
    for hook in hooks:
        if isinstance(hook.edit, Steer) and not hook.edit.vector.any():
            raise ValueError(
                f"The steering vector for {hook.site} is zero, so it changes no reply and has no controls. "
                "For the unedited replies, include 0 in strengths."
            )
