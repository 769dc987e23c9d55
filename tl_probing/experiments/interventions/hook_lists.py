"""Converting and validating the lists of hooks that a sweep runs."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from tl_probing.hooks.adapter import EditHook
from tl_probing.hooks.build import require_matching_edits
from tl_probing.hooks.editing import as_hook_list
from tl_probing.lens.hook_points.sites import is_attention_map
from tl_probing.lens.models.interface import Model
from tl_probing.lens.runner.interventions import Intervention


def as_edit_hooks(variant: Any) -> list[EditHook]:
    """Convert one `edit.at(...)` hook, or an iterable of them, to the hooks' functions."""
    return list(map(_get_edit_hook, as_hook_list(variant)))


def require_fitted_on(model: Model, hooks: Iterable[EditHook]) -> None:
    require_matching_edits(model, (hook.edit for hook in hooks if not hook.transfer))  # type: ignore[misc]


def dry_run(interventions: Iterable[Intervention], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Apply each intervention to one dummy token, so that an invalid width or head fails before the sweep starts."""
    for intervention in interventions:
        if not is_attention_map(intervention.site):
            intervention.apply(torch.ones(1, *shapes[intervention.site], device="cpu"), np.zeros(1, dtype=np.int64))


def _get_edit_hook(hook: Any) -> EditHook:
    if not (isinstance(hook, tuple) and isinstance(hook[-1], EditHook)):
        raise TypeError(
            f"A variant is a list of `edit.at(...)` hooks, but one contains {hook!r}. Write a hand-written hook as a "
            "tlp.Edit, or attach it around this call with model.hooks to have it act in every variant."
        )
    return hook[-1]


def as_named_variants(variants: Any) -> dict[str, list[EditHook]]:
    """Convert a mapping from names to lists of `edit.at(...)` hooks."""
    if not isinstance(variants, Mapping):
        raise TypeError(f'variants must be a dict such as {{"name": hooks}}, got {type(variants).__name__}.')
    if not variants:
        raise ValueError("variants must contain at least one variant, got an empty dict.")
    if not all(isinstance(name, str) for name in variants):
        raise TypeError(f"The keys of variants must be strings, got {reprlib.repr(list(variants))}.")
    return {name: as_edit_hooks(hooks) for name, hooks in variants.items()}
