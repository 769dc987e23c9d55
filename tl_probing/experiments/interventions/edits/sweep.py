"""Sweeping an edit or a steering vector over sites and strengths, with control distributions."""

from collections.abc import Callable, Mapping, Sequence

from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.artifacts.store import StorePath
from tl_probing.data.arguments import as_memory_limit, as_seed, require_choice
from tl_probing.experiments.controls import DEFAULT_DRAW_COUNT
from tl_probing.experiments.interventions.cells import (
    SweptHeads,
    SweptPosition,
    build_cell_table,
    build_cells,
    get_position_label,
    get_position_tokens,
    is_each,
    select_each_position,
)
from tl_probing.experiments.interventions.controlled.runs import SweepInputs, VariantRun, run_with_controls
from tl_probing.experiments.interventions.edits.grid import ControlEdits, EditGrid, build_steering_edits
from tl_probing.experiments.interventions.edits.result import EditSweep
from tl_probing.experiments.interventions.hook_lists import dry_run, require_fitted_on
from tl_probing.experiments.interventions.metric_passes import Metrics
from tl_probing.hooks.adapter import EditHook
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.steer import SteeringVector
from tl_probing.lens.arguments import as_heads, require_store_path
from tl_probing.lens.hook_points.sites import Sites
from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import as_position, require_every_example
from tl_probing.lens.runner.runner import open_runner
from tl_probing.lens.tokenization.tokens import Prompts


def steer_sweep(
    model: Model,
    prompts: Prompts,
    vectors: Mapping[str, SteeringVector | ArrayLike],
    *,
    metric: Metrics,
    pos: SweptPosition,
    strengths: Sequence[float] = (-2, -1, 0, 1, 2),
    n_random: int = DEFAULT_DRAW_COUNT,
    n_shuffled: int | None = None,
    heads: SweptHeads = None,
    target: Prompts | None = None,
    groups: ArrayLike | None = None,
    min_gap: float | None = None,
    attention_mask: Tensor | None = None,
    transfer: bool = False,
    seed: int = 0,
    memory: int | None = None,
    store: StorePath = None,
    progress: bool = False,
) -> EditSweep:
    """Add `strength * vector` at one site at a time, with random and shuffled-label controls of the same norm.

    Args:
        model: A `TransformerBridge` or a `HookedTransformer`.
        prompts: Strings, chats, a table or `Examples` of them, or token ids.
        vectors: A vector for each site, or for a pattern of sites. Those from `mean_difference` and
            `probe_vectors` include shuffled-label controls.
        metric: A metric such as `LogitDiff`, a function of the `[batch, pos, vocab]` logits, or a dict of them by
            name, which adds a `metric` column.
        pos: As for `Edit.at`, or "each" position separately.
        strengths: The multiples of each vector to add.
        n_random: The number of random controls.
        n_shuffled: The number of shuffled-label controls. By default, all that a vector has.
        heads: At per-head sites, the heads to steer together, or "each" separately.
        target: A prompt for each prompt, which adds a normalized effect as in `edit_sweep`.
        groups: Prompts that are not independent count as one unit. By default, the `group` column of a table
            of prompts.
        min_gap: With `target`, prompts whose value is this close to their target's have no normalized effect.
        attention_mask: Which entries of a token tensor `prompts` are not padding.
        transfer: Allow vectors that were fitted on another model.
        seed: The random seed of the controls.
        memory: The approximate limit on working memory in bytes, as for `run_variants`.
        store: A directory that checkpoints computed values. The same call resumes an interrupted run.
        progress: Show a progress bar.

    Returns:
        The same result as `edit_sweep`, with the conditions "real", "random" and "shuffled".

    Raises:
        ValueError: If a vector has fewer than `n_shuffled` controls, or does not fit its site.
        TypeError: If `vectors` is not a mapping, or holds a probe.
    """
    edits, controls = build_steering_edits(vectors, n_shuffled)
    return edit_sweep(
        model,
        prompts,
        edits,
        metric=metric,
        pos=pos,
        heads=heads,
        strengths=strengths,
        n_random=n_random,
        controls=controls,
        target=target,
        groups=groups,
        min_gap=min_gap,
        attention_mask=attention_mask,
        transfer=transfer,
        seed=seed,
        memory=memory,
        store=store,
        progress=progress,
    )


def edit_sweep(
    model: Model,
    prompts: Prompts,
    edit: Edit | Mapping[str, Edit] | Callable[[str], Edit],
    sites: Sites | None = None,
    *,
    metric: Metrics,
    pos: SweptPosition,
    heads: SweptHeads = None,
    strengths: Sequence[float] = (1,),
    n_random: int = DEFAULT_DRAW_COUNT,
    controls: ControlEdits | None = None,
    target: Prompts | None = None,
    groups: ArrayLike | None = None,
    min_gap: float | None = None,
    attention_mask: Tensor | None = None,
    transfer: bool = False,
    seed: int = 0,
    memory: int | None = None,
    store: StorePath = None,
    progress: bool = False,
) -> EditSweep:
    """Apply an edit at one site at a time, with controls that randomly permute and negate its change's coordinates.

    Args:
        model: A `TransformerBridge` or a `HookedTransformer`.
        prompts: Strings, chats, a table or `Examples` of them, or token ids.
        edit: One edit for all `sites`, a function from a site to its edit, or a mapping from sites to edits.
        sites: Hook names, with `*` for the layer. Omit them if `edit` is a mapping.
        metric: A metric such as `LogitDiff`, a function of the `[batch, pos, vocab]` logits, or a dict of them by
            name, which adds a `metric` column.
        pos: As for `Edit.at`, or "each" position separately.
        heads: At per-head sites, the heads to edit together, or "each" separately.
        strengths: Multiples of the edit's change: 0 is no edit and 1 is the edit itself.
        n_random: The number of random controls.
        controls: Further control edits, as `{condition: {site: [edit, ...]}}`.
        target: A prompt for each prompt. The result then has a normalized effect, from the prompt's value (0)
            to its target's (1).
        groups: Prompts that are not independent count as one unit. By default, the `group` column of a table
            of prompts.
        min_gap: With `target`, as for `patch_sweep`.
        attention_mask: Which entries of a token tensor `prompts` are not padding.
        transfer: Allow edits that were fitted on another model.
        seed: The random seed of the controls.
        memory: The approximate limit on working memory in bytes, as for `run_variants`.
        store: A directory that checkpoints computed values. The same call resumes an interrupted run.
        progress: Show a progress bar.

    Returns:
        A result whose `table` has the columns site, position, (head,) strength, condition, value, ci_low, ci_high and
        change, a raw and an adjusted p-value for each kind of control, and a verdict.

    Raises:
        ValueError: If an edit could not take effect at its site or was fitted on another model, or if `controls`
            names a site that is not swept.
        TypeError: If `edit` or `controls` has another form than described above.
    """
    require_choice("transfer", transfer, (True, False))
    require_store_path(store)
    seed = as_seed(seed)
    memory = as_memory_limit(memory)
    pos = as_position(pos)
    grid = EditGrid.from_arguments(
        model, edit, sites, strengths=strengths, n_random=n_random, controls=controls, seed=seed
    )
    heads = as_heads(heads, grid.edits, allow_each=True)
    inputs = SweepInputs.from_arguments(
        model, prompts, metric, target=target, groups=groups, min_gap=min_gap, attention_mask=attention_mask
    )
    tokens = inputs.tokens
    if is_each(pos):
        selections = select_each_position(tokens)
    else:
        selection = tokens.select(pos)
        require_every_example(selection, len(tokens), pos)
        selections = {get_position_label(pos): selection}
    require_fitted_on(
        model, [EditHook(site_edit, site, pos, transfer=transfer) for site, site_edit in grid.list_edits()]
    )

    with open_runner(model, list(grid.edits), memory, progress) as runner:
        shapes = runner.get_site_shapes(tokens)
        cells = build_cells(shapes, selections, heads)
        runs = []
        for cell, cell_keys in zip(cells, build_cell_table(cells).to_dict("records"), strict=True):
            cell_hook = EditHook(grid.edits[cell.site], cell.site, pos, cell.heads, transfer=transfer)
            for strength, condition, draw, scaled in grid.iterate_runs(cell.site, per_head=heads is not None):
                hook = cell_hook.replace(edit=scaled)
                if draw == 0 and strength == grid.strengths[0]:
                    dry_run([hook.to_intervention(tokens, cell.selection)], shapes)
                keys = {**cell_keys, "strength": strength, "condition": condition, "draw": draw}
                runs.append(VariantRun(keys, [hook] if strength else [], cell.selection))
        descriptions = {site: repr(site_edit) for site, site_edit in grid.edits.items()}
        fields = run_with_controls(
            runner, inputs, runs, store, edits=descriptions, pos=get_position_label(pos), seed=seed
        )
    return EditSweep(**fields, tokens=get_position_tokens(model, tokens, selections) if is_each(pos) else {})
