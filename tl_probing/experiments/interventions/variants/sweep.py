"""Sweeping named lists of hooks, with controls that match each whole list."""

import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.artifacts.store import StorePath
from tl_probing.data.arguments import as_integer, as_memory_limit, as_seed
from tl_probing.experiments.controls import DEFAULT_DRAW_COUNT
from tl_probing.experiments.interventions.controlled.runs import SweepInputs, run_with_controls
from tl_probing.experiments.interventions.hook_lists import as_edit_hooks, as_named_variants, dry_run, require_fitted_on
from tl_probing.experiments.interventions.metric_passes import Metrics
from tl_probing.experiments.interventions.variants.controls import (
    ControlHooks,
    VariantControls,
    build_variant_runs,
    find_control_sites,
)
from tl_probing.experiments.interventions.variants.prompt_sets import concatenate_prompt_sets, split_by_prompt_set
from tl_probing.experiments.interventions.variants.result import VariantSweep
from tl_probing.hooks.token_hook import Hook
from tl_probing.lens.arguments import require_store_path
from tl_probing.lens.models.interface import Model
from tl_probing.lens.runner.runner import open_runner
from tl_probing.lens.tokenization.tokens import Prompts


def variant_sweep(
    model: Model,
    prompts: Prompts | Mapping[str, Prompts],
    variants: Mapping[str, Sequence[Hook]],
    *,
    metric: Metrics,
    n_random: int = DEFAULT_DRAW_COUNT,
    n_shuffled: int | None = None,
    controls: Mapping[str, Mapping[str, Sequence[Sequence[Hook]]]] | None = None,
    target: Prompts | None = None,
    groups: ArrayLike | None = None,
    min_gap: float | None = None,
    attention_mask: Tensor | None = None,
    seed: int = 0,
    memory: int | None = None,
    store: StorePath = None,
    progress: bool = False,
) -> VariantSweep:
    """Score named lists of hooks that act together, each against controls that match the whole list.

    A random control applies one random permutation to all hooks of a variant. An edit along a direction takes a signed
    permutation of that direction, so a direction shared by all layers gets a shared control direction. An edit of
    some heads or dims moves to a random set of the same size. Any other edit's change is permuted, as in `edit_sweep`.

    Args:
        model: A `TransformerBridge` or a `HookedTransformer`.
        prompts: Strings, chats, a table or `Examples` of them, or token ids. With a dict of metrics, a dict with the
            same keys gives each metric its own prompts, as for a KL limit on unrelated text.
        variants: A list of `edit.at(...)` hooks for each name. An empty list is the unedited run.
        metric: A metric such as `LogitDiff`, a function of the `[batch, pos, vocab]` logits, or a dict of them by
            name, which adds a `metric` column.
        n_random: The number of random controls. A variant with fewer other sets of heads or dims gets each once.
        n_shuffled: The number of shuffled-label controls of each variant whose hooks all hold a `SteeringVector`.
            By default, all that the vectors have.
        controls: Further controls, as `{condition: {variant: [hooks, ...]}}` with one list of hooks for each draw.
        target: A prompt for each prompt, which adds a normalized effect as in `edit_sweep`.
        groups: Prompts that are not independent count as one unit. By default, the `group` column of a table
            of prompts.
        min_gap: With `target`, as for `patch_sweep`.
        attention_mask: Which entries of a token tensor `prompts` are not padding.
        seed: The random seed of the controls.
        memory: The approximate limit on working memory in bytes, as for `run_variants`.
        store: A directory that checkpoints computed values. The same call resumes an interrupted run.
        progress: Show a progress bar.

    Returns:
        A result whose `table` has the columns variant, (metric,) condition, value, ci_low, ci_high, change, change_low
        and change_high, a raw and an adjusted p-value for each kind of control, and a verdict.

    Raises:
        ValueError: If an edit could not take effect at its site or was fitted on another model, if `controls` names
            an unknown variant, or if a variant has fewer than `n_shuffled` controls.
        TypeError: If `variants` or `controls` has another form than described above.
    """
    require_store_path(store)
    seed = as_seed(seed)
    memory = as_memory_limit(memory)
    n_random = as_integer("n_random", n_random)
    n_shuffled = None if n_shuffled is None else as_integer("n_shuffled", n_shuffled)
    hooks_by_name = as_named_variants(variants)
    control_hooks = _as_control_hooks(controls, list(hooks_by_name))
    options = {"target": target, "groups": groups, "min_gap": min_gap, "attention_mask": attention_mask}
    prompt_sets = [
        SweepInputs.from_arguments(model, *arguments, **options)  # type: ignore[arg-type]
        for arguments in split_by_prompt_set(prompts, metric, options)
    ]
    given_hooks = [*hooks for hooks in hooks_by_name.values()]
    given_hooks += [*hooks for by_name in control_hooks.values() for draws in by_name.values() for hooks in draws]
    require_fitted_on(model, given_hooks)
    all_tokens = [inputs.plan.passes[0].tokens[0] for inputs in prompt_sets]
    interventions = [hook.to_intervention(tokens) for hook in given_hooks for tokens in all_tokens]

    with open_runner(model, find_control_sites(model, given_hooks), memory, progress) as runner:
        shapes = runner.get_site_shapes(all_tokens[0])
        dry_run(interventions, shapes)
        controls_by_name = {name: VariantControls(hooks, shapes) for name, hooks in hooks_by_name.items()}
        runs = build_variant_runs(controls_by_name, n_random, n_shuffled, seed, control_hooks)
        settings = {
            "variants": {name: list(map(repr, hooks)) for name, hooks in hooks_by_name.items()},
            "controls": {name: sorted(set(map(str, item.randomizations))) for name, item in controls_by_name.items()},
            "seed": seed,
        }
        results = []
        for index, inputs in enumerate(prompt_sets):
            path = store if store is None or len(prompt_sets) == 1 else Path(store) / f"prompts-{index}"
            results.append(run_with_controls(runner, inputs, runs, path, **settings))
    return VariantSweep(**concatenate_prompt_sets(results))


def _as_control_hooks(controls: Any, names: list[str]) -> ControlHooks:
    controls = {} if controls is None else controls
    if not isinstance(controls, Mapping) or not all(isinstance(value, Mapping) for value in controls.values()):
        raise TypeError(f"controls must be {{condition: {{variant: [hooks, ...]}}}}, got {reprlib.repr(controls)}.")
    for condition, by_name in controls.items():
        for name, draws in by_name.items():
            if name not in names:
                raise ValueError(f"controls[{condition!r}] names {name!r}, but the variants are {reprlib.repr(names)}.")
            # A flat list of hooks would silently become one draw for each hook.
            if not isinstance(draws, Sequence) or not all(isinstance(hooks, list) for hooks in draws):
                raise TypeError(f"controls[{condition!r}][{name!r}] must hold one list of hooks for each draw.")
    return {
        condition: {name: list(map(as_edit_hooks, draws)) for name, draws in by_name.items()}
        for condition, by_name in controls.items()
    }
