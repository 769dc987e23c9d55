"""Activation patching over sites, positions and heads."""

import reprlib
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.artifacts.store import StorePath
from tl_probing.data.arguments import as_memory_limit, as_number, as_seed, require_choice
from tl_probing.experiments.interventions.cells import (
    SweptPosition,
    build_coverage_mask,
    build_example_table,
    get_position_label,
    get_position_tokens,
    is_each,
)
from tl_probing.experiments.interventions.effects import get_value_groups, normalize_effects, require_finite_values
from tl_probing.experiments.interventions.hook_lists import as_edit_hooks, require_fitted_on
from tl_probing.experiments.interventions.metric_passes import (
    MetricPass,
    MetricPlan,
    Metrics,
    stack_metric_tables,
    unwrap_single_metric,
)
from tl_probing.experiments.interventions.patching.alignment import Alignment, align_positions
from tl_probing.experiments.interventions.patching.corruption import Corruption
from tl_probing.experiments.interventions.patching.grid import PatchedDims, PatchedHeads, PatchGrid
from tl_probing.experiments.interventions.patching.passes import run_patches
from tl_probing.experiments.interventions.patching.result import PatchSweep, build_patch_columns
from tl_probing.experiments.interventions.prompt_table import build_prompt_table, get_prompt_groups
from tl_probing.experiments.interventions.provenance import describe_run
from tl_probing.hooks.direction import DirectionLike
from tl_probing.hooks.token_hook import Hook
from tl_probing.lens.arguments import require_store_path
from tl_probing.lens.hook_points.sites import Sites, is_attention_map
from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import Position, Selection, as_position
from tl_probing.lens.runner.runner import Runner, open_runner
from tl_probing.lens.tokenization.tokens import Prompts, Tokens, encode_prompts


def patch_sweep(
    model: Model,
    clean: Prompts,
    corrupt: Prompts,
    sites: Sites,
    *,
    metric: Metrics,
    pos: SweptPosition,
    heads: PatchedHeads = None,
    dims: PatchedDims = None,
    basis: DirectionLike | Mapping[str, DirectionLike] | None = None,
    window: int = 1,
    freeze: Sites | None = None,
    corruption: Sequence[Hook] | None = None,
    n_noise: int | None = None,
    donors: Sequence[Prompts] | None = None,
    direction: Literal["restore", "corrupt"] = "restore",
    clean_pos: Position | None = None,
    groups: ArrayLike | None = None,
    min_gap: float | None = None,
    clean_mask: Tensor | None = None,
    corrupt_mask: Tensor | None = None,
    transfer: bool = False,
    seed: int = 0,
    memory: int | None = None,
    store: StorePath = None,
    progress: bool = False,
) -> PatchSweep:
    """Measure the fraction of the clean-corrupt gap that patching each site, position or head accounts for.

    Args:
        model: A `TransformerBridge` or a `HookedTransformer`.
        clean: Strings, chats, a table or `Examples` of them, or token ids.
        corrupt: One prompt for each clean prompt.
        sites: Hook names, with `*` for the layer.
        metric: A metric such as `LogitDiff`, a function of the `[batch, pos, vocab]` logits, or a dict of them by
            name, which adds a `metric` column.
        pos: An index, a slice or one entry per example, counted within each prompt; "all" together; or "each"
            separately. Prompts of unequal length are aligned from their ends for "all" and "each".
        heads: At per-head sites, the heads to patch together, or "each" separately. A list of `(layer, head)` pairs
            is patched together, and a dict of such lists gives a row for each name.
        dims: The entries of the last axis to patch together, such as MLP neurons, or "each" separately.
        basis: Patch only this subspace: `x + Q Q' (source - x)`. It is a `[d]` or `[d, rank]` tensor, a
            `SteeringVector`, a probe or an eraser, or a dict of them by site.
        window: An odd number of adjacent layers to patch together. A row's site is the central one, and the window
            is cut off at the model's first and last layers.
        freeze: Sites that keep their values from the unpatched run, except where they are patched.
        corruption: `edit.at(...)` hooks that act in every run of the corrupt prompts, which may then equal `clean`.
        n_noise: The number of draws of the `AddNoise` hooks in `corruption` to average over. The default is 10.
        donors: Further versions of the prompts that supply the activations: of `clean`, or of `corrupt` with
            `direction="corrupt"`. Each has one prompt per pair, and every value is averaged over all versions.
        direction: "restore" writes clean activations into the corrupt run; "corrupt" does the reverse.
        clean_pos: The positions in the clean prompts, if they differ from `pos` in the corrupt ones.
        groups: Pairs that are not independent, such as those from one template, count as one unit. By
            default, the `group` column of a table of prompts.
        min_gap: Pairs whose clean and corrupt values are this close have no normalized effect. By default, 1% of
            the median gap.
        clean_mask: Which entries of a token tensor `clean` are not padding.
        corrupt_mask: The same for `corrupt`.
        transfer: Allow a `basis` that was fitted on another model.
        seed: Draw `k` of the noise adds `seed * n_noise + k` to the seed of each `AddNoise`.
        memory: The approximate limit on working memory in bytes, as for `run_variants`.
        store: A directory that checkpoints computed values. The same call resumes an interrupted run.
        progress: Show a progress bar.

    Returns:
        A result whose `table` has the columns site, position, (head, dim, metric,) value, effect, ci_low, ci_high,
        pooled_effect, change, verdict, n and n_unusable. `PatchSweep` describes them.

    Raises:
        ValueError: If the prompts do not form pairs, `pos` selects unequal numbers of tokens in a pair, `window`
            is even, or `heads`, `dims` or `basis` does not fit a site.
        TypeError: If `heads`, `dims`, `corruption` or `donors` has another form than described above.
    """
    require_choice("direction", direction, ("restore", "corrupt"))
    require_choice("transfer", transfer, (True, False))
    require_store_path(store)
    seed = as_seed(seed)
    memory = as_memory_limit(memory)
    pos = as_position(pos)
    clean_pos = as_position(clean_pos)
    min_gap = None if min_gap is None else as_number("min_gap", min_gap, minimum=0)
    if clean_pos is not None and isinstance(pos, str):
        raise ValueError(f"clean_pos requires explicit positions in pos, got pos={pos!r}.")
    grid = PatchGrid.from_arguments(
        model, sites, heads=heads, dims=dims, window=window, basis=basis, freeze=freeze, transfer=transfer
    )
    is_restoring = direction == "restore"
    corruption_hooks = [] if corruption is None else as_edit_hooks(corruption)
    require_fitted_on(model, corruption_hooks)
    corruption_state = Corruption(corruption_hooks, n_noise, seed, is_target=is_restoring)
    clean_tokens = encode_prompts(model, clean, attention_mask=clean_mask, name="clean")
    corrupt_tokens = encode_prompts(model, corrupt, attention_mask=corrupt_mask, name="corrupt")
    if len(clean_tokens) != len(corrupt_tokens):
        raise ValueError(
            f"clean has {len(clean_tokens)} prompts and corrupt has {len(corrupt_tokens)}, but they must come in pairs."
        )
    groups = get_prompt_groups(groups, clean_tokens, corrupt_tokens, given_prompts=clean)
    # From here on, prompt sets are ordered as the target, which is patched, and then its sources.
    order = slice(None, None, 1 if is_restoring else -1)
    prompt_sets = [*[corrupt_tokens, clean_tokens][order], *_encode_donors(model, donors, len(groups))]
    plan = MetricPlan.from_prompts(model, metric, *prompt_sets)
    lengths_differ = any(np.ptp([tokens.lengths for tokens in item.tokens], axis=0).any() for item in plan.passes)
    if lengths_differ and any(map(is_attention_map, grid.sites)):
        raise ValueError("Attention patterns can be patched only between prompts of the same length.")
    target, *sources = plan.prompts
    corrupt_tokens, clean_tokens = plan.prompts[:2][order]
    target_pos, source_pos = [pos, pos if clean_pos is None else clean_pos][order]
    alignments = [align_positions(target, target_pos, source, source_pos, sources) for source in sources]
    if not is_each(pos):
        # The table shows `pos` in either direction.
        alignments = [dict(zip([get_position_label(pos)], item.values(), strict=True)) for item in alignments]
    # This checks the positions of the corruption before any pass.
    corruption_state.find_first_positions(corrupt_tokens)
    settings = _describe_options(grid, corruption_state, window, len(sources))

    runner_sites = list(dict.fromkeys([*grid.patched_sites, *grid.frozen_sites]))
    with corruption_state.attach(model), open_runner(model, runner_sites, memory, progress) as runner:
        cells = grid.build_cells(runner.get_site_shapes(target), list(alignments[0]))
        scores = plan.compute_values(partial(_average_draws, runner, grid, corruption_state, alignments), store)
        provenance = describe_run(
            runner, plan.metrics, direction=direction, pos=get_position_label(pos), seed=seed, **settings
        )

    keys = pd.DataFrame([cell.keys for cell in cells])
    selections = [alignments[0][label][0] for label in keys["position"]]
    tables, examples, min_gaps = {}, {}, {}
    for key, values in scores.items():
        tables[key], examples[key], min_gaps[key] = _build_tables(
            keys, selections, values, groups, min_gap, is_restoring
        )
    return PatchSweep(
        table=stack_metric_tables(tables, before="value"),
        examples=stack_metric_tables(examples, before="example"),
        provenance=provenance | {"min_gap": unwrap_single_metric(min_gaps)},
        prompts=build_prompt_table(model, groups, clean_prompt=clean_tokens, corrupt_prompt=corrupt_tokens),
        tokens=get_position_tokens(model, clean_tokens, alignments[0]) if is_each(pos) else {},
    )


def _encode_donors(model: Model, donors: Any, pair_count: int) -> list[Tokens]:
    donors = [] if donors is None else donors
    if not isinstance(donors, list | tuple) or any(isinstance(prompts, str) for prompts in donors):
        raise TypeError(f"donors must be a list of prompt lists, each like clean, got {reprlib.repr(donors)}.")
    encoded = [encode_prompts(model, prompts, name=f"donors[{index}]") for index, prompts in enumerate(donors)]
    for index, tokens in enumerate(encoded):
        if len(tokens) != pair_count:
            raise ValueError(
                f"donors[{index}] must have a prompt for each of the {pair_count} pairs, got {len(tokens)}."
            )
    return encoded


def _describe_options(grid: PatchGrid, corruption: Corruption, window: int, source_count: int) -> dict[str, Any]:
    """Return the provenance of the options that are in use."""
    options = {
        "window": int(window) if grid.windows else None,
        "heads": None if grid.heads is None else repr(grid.heads),
        "dims": None if grid.dims is None else repr(grid.dims),
        "basis_ranks": {site: basis.shape[1] for site, basis in grid.bases.items()},
        "freeze": grid.frozen_sites,
        "corruption": list(map(repr, corruption.hooks)),
        "n_noise": corruption.draw_count if corruption.draw_count > 1 else None,
        "n_donors": source_count if source_count > 1 else None,
    }
    return {name: value for name, value in options.items() if value}


def _average_draws(
    runner: Runner,
    grid: PatchGrid,
    corruption: Corruption,
    alignments: Sequence[Alignment],
    item: MetricPass,
    store: StorePath,
) -> Float[np.ndarray, "row column"]:
    """Return the target's values, the source's and each cell's, averaged over the sources and the noise draws."""
    draws = list(product(range(1, len(item.tokens)), range(corruption.draw_count)))
    readouts = item.readouts
    results = []
    for index, noise_draw in draws:
        corruption.draw = noise_draw
        path = store if store is None or len(draws) == 1 else Path(store) / f"donor-{index - 1}-noise-{noise_draw}"
        _, *rows = run_patches(
            runner,
            item.tokens[0],
            item.tokens[index],
            readouts[0],
            readouts[index],
            alignments[index - 1],
            grid,
            path,
            corruption,
        )
        results.append(np.vstack(rows))
    return np.mean(results, axis=0)


def _build_tables(
    keys: pd.DataFrame,
    selections: Sequence[Selection],
    scores: Float[np.ndarray, "row example"],
    groups: Int[np.ndarray, " example"],
    min_gap: float | None,
    is_restoring: bool,
) -> tuple[pd.DataFrame, pd.DataFrame, float]:
    """Return one metric's `table`, `examples` and `min_gap`."""
    start, goal, values = scores[0], scores[1], scores[2:]
    require_finite_values(scores[:2], lambda _: "with no edit")
    require_finite_values(values, lambda row: f"at {keys['site'][row]}")
    values = np.where(build_coverage_mask(selections, len(start), len(groups)), values, np.nan)
    effects = normalize_effects(values, start, goal, min_gap)
    table = keys.assign(**build_patch_columns(values, start, goal, effects, get_value_groups(groups, len(start))))
    unedited = {"corrupt": start, "clean": goal} if is_restoring else {"corrupt": goal, "clean": start}
    examples = build_example_table(keys, value=values, **unedited, effect=effects.values, usable=effects.usable)
    return table, examples.dropna(subset="value").reset_index(drop=True), effects.min_gap
