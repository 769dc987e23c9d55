"""Graph-difference steering: adding the difference between two graphs' mean activations."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from tl_probing.activations.activations import Activations
from tl_probing.data.arguments import as_integer, as_number, as_seed
from tl_probing.experiments.controls import DEFAULT_DRAW_COUNT
from tl_probing.experiments.interventions.controlled.comparison import compare_with_controls
from tl_probing.experiments.interventions.edits.result import EditSweep
from tl_probing.experiments.interventions.edits.sweep import steer_sweep
from tl_probing.experiments.interventions.effects import normalize_effects
from tl_probing.experiments.interventions.vectors import mean_difference
from tl_probing.graphs.causal.family_activations import require_held_out
from tl_probing.graphs.causal.steering_result import GraphSteering
from tl_probing.graphs.task.pairs import PromptPairs
from tl_probing.graphs.task.prompts import build_contrast_metric, tokenize_walks
from tl_probing.hooks.steer import SteeringVector
from tl_probing.lens.hook_points.sites import Sites, match_sites
from tl_probing.lens.models.interface import Model
from tl_probing.results.result import stack_tables

DEFAULT_STRENGTHS = (-5, -2, -1, -0.5, 0, 0.5, 1, 2, 5)


def steer_graphs(
    model: Model,
    acts: Activations,
    pairs: PromptPairs,
    sites: Sites | None = None,
    *,
    strengths: Sequence[float] = DEFAULT_STRENGTHS,
    n_controls: int = DEFAULT_DRAW_COUNT,
    seed: int = 0,
    progress: bool = False,
) -> GraphSteering:
    """Steer each prompt toward the other graph of its pair, at the last position and one site at a time.

    Args:
        model: A causal TransformerLens model.
        acts: From `family_activations`, on walks other than those of `pairs`. Their last positions give the vector.
        pairs: The prompt pairs to evaluate, from `prompt_pairs`. Intervals are much narrower with at least four pairs
            for each last word: see `PromptPairs.groups`.
        sites: The sites to steer at. By default, every site of `acts`.
        strengths: Multiples of the vector from the prompt's graph to the other.
        n_controls: The number of Gaussian vectors of the same norm, and of mean differences under shuffled labels.
        seed: The random seed.
        progress: Whether to show a progress bar.

    Returns:
        A result whose table has `toward`, `site`, `strength`, `condition`, and `effect`, `value`, `change` and
        `pooled_effect` with their intervals.

    Raises:
        ValueError: If `acts` and `pairs` share a walk, or come from different tasks or graphs.
    """
    n_controls = as_integer("n_controls", n_controls, 1)
    seed = as_seed(seed)
    strengths = [as_number("strengths", strength) for strength in np.ravel(strengths).tolist()]
    require_held_out(model, acts, pairs)
    steered_sites = acts.sites if sites is None else match_sites(sites, acts.sites)
    clean, corrupt = pairs.clean.label, pairs.corrupt.label
    is_last = acts.rows["position"] == acts.rows["position"].max()
    last_acts = [acts.select(is_last & (acts.rows["label"] == graph)) for graph in (clean, corrupt)]
    fitted = mean_difference(*last_acts, n_shuffled=n_controls, seed=seed)
    vectors = {site: fitted[site] for site in steered_sites}
    metric = build_contrast_metric(pairs.task, pairs.clean_neighbours, pairs.corrupt_neighbours)

    sweeps = {}
    for toward, walks, sign in ((clean, pairs.corrupt, 1), (corrupt, pairs.clean, -1)):
        ids = tokenize_walks(model, walks)
        sweeps[toward] = steer_sweep(
            model,
            ids,
            {site: _scale_vector(vector, sign) for site, vector in vectors.items()},
            metric=metric,
            pos=-1,
            strengths=strengths,
            n_random=n_controls,
            groups=pairs.groups,
            attention_mask=torch.ones_like(ids),
            seed=seed,
            progress=progress,
        )
    # Each direction's prompts are the other's targets, so the targets need no extra forward passes.
    parts = {clean: _add_effects(sweeps[clean], sweeps[corrupt])}
    parts[corrupt] = _add_effects(sweeps[corrupt], sweeps[clean])
    table, examples, draws = (
        stack_tables(dict(zip(parts, frames, strict=True)), "toward") for frames in zip(*parts.values(), strict=True)
    )
    provenance = sweeps[clean].provenance | {"pairs": pairs.describe(), "fitted_on": acts.provenance["contexts"]}
    return GraphSteering(table, examples, provenance, draws, vectors)


def _scale_vector(vector: SteeringVector, sign: int) -> SteeringVector:
    return replace(vector, vector=sign * vector.vector, shuffled=sign * vector.shuffled)


def _add_effects(sweep: EditSweep, opposite: EditSweep) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return the sweep's table, examples and draws, with effects normalized from each prompt to its target."""
    keys = sweep.draws[["site", "strength", "condition", "draw"]]
    pair_count = len(sweep.prompts)
    values = sweep.examples["value"].to_numpy().reshape(len(keys), pair_count)
    baseline, target = (source.examples["baseline"].to_numpy()[:pair_count] for source in (sweep, opposite))
    effects = normalize_effects(values, baseline, target, None)
    measured = {"effect": effects.values, "value": values, "change": values - baseline}
    table, draws = compare_with_controls(keys, measured, sweep.prompts["group"].to_numpy(), gaps=target - baseline)
    examples = sweep.examples.drop(columns="position").assign(
        target=np.tile(target, len(keys)), effect=effects.values.ravel(), usable=np.tile(effects.usable, len(keys))
    )
    return table, examples, draws
