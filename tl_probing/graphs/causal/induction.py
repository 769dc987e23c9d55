"""The effect of ablating induction heads on accuracy and geometry."""

import numpy as np
import pandas as pd

from tl_probing.data.arguments import as_integer, as_seed
from tl_probing.experiments.controls import DEFAULT_DRAW_COUNT
from tl_probing.graphs.accuracy.baselines import chance
from tl_probing.graphs.accuracy.walk_measurement import Reading, get_window_slice, merge_provenance, read_walks
from tl_probing.graphs.causal.head_ablation import measure_ablations
from tl_probing.graphs.causal.head_scores import head_scores
from tl_probing.graphs.causal.induction_result import InductionAblation
from tl_probing.graphs.geometry.measures import dirichlet_energy, spectral_overlap
from tl_probing.graphs.task.prompts import RESIDUAL_STREAM, tokenize_walks
from tl_probing.graphs.task.walks import Walks
from tl_probing.lens.hook_points.sites import Sites, find_sites
from tl_probing.lens.models.interface import Model
from tl_probing.results.intervals import build_interval_columns

# Induction heads are redundant: with fewer, those that remain compensate, and enter the random sets.
_DEFAULT_HEAD_FRACTION = 0.1


def ablate_induction_heads(
    model: Model,
    *walks: Walks,
    k: int | None = None,
    n_random: int = DEFAULT_DRAW_COUNT,
    sites: Sites = RESIDUAL_STREAM,
    window: int = 50,
    mean_window: int = 50,
    seed: int = 0,
    progress: bool = False,
) -> InductionAblation:
    """Zero `hook_z` of the `k` heads with the highest induction score, and of random sets of `k` other heads.

    A random set matches the top heads' layers, because zeroing early heads disrupts a model for unrelated reasons.

    Args:
        model: A causal TransformerLens model.
        *walks: Pure walks, one set for each graph. They are measured at their full length, as by `read_walks`.
        k: The number of heads to ablate. By default, 10% of all heads.
        n_random: The number of random control sets. A verdict requires at least 19.
        sites: Geometry is measured at whichever of these has the highest overlap in the intact model.
        window: The number of final positions that the neighbor hit is averaged over.
        mean_window: The number of final positions that the node means are averaged over.
        seed: The random seed.
        progress: Whether to show a progress bar.

    Returns:
        A result whose table has `graph`, `condition`, `accuracy`, `ci_low`, `ci_high`, `chance`, `overlap`, `energy`
        and `n_draws`.

    Raises:
        ValueError: If `k` exceeds half of the heads, or `walks` are mixed or repeat a graph.
    """
    n_random = as_integer("n_random", n_random, 1)
    seed = as_seed(seed)
    window = as_integer("window", window, 1)
    mean_window = as_integer("mean_window", mean_window, 1)
    find_sites(model, sites)
    k = resolve_head_count(model, k)
    if not walks or len({walk_set.label for walk_set in walks} & set(walks[0].task.names)) < len(walks):
        raise ValueError("walks must be one set of pure walks for each graph, passed as separate arguments.")
    for walk_set in walks:
        tokenize_walks(model, walk_set)
    heads = head_scores(model, seed=seed)
    ranked = heads.sort_values("induction", ascending=False, kind="stable")
    rng = np.random.default_rng(seed)
    head_sets = {("intact", 0): ranked[:0], ("induction", 0): ranked[:k]}
    head_sets |= {("random", draw): _sample_matched_heads(ranked[:k], ranked[k:], rng) for draw in range(n_random)}

    intact, draws, examples = [], [], []
    for walk_set in walks:
        lengths = [walk_set.length]
        intact.append(read_walks(model, walk_set, sites, lengths=lengths, window=window, mean_window=mean_window))
        best = _measure_best_site(intact[-1])
        recorded_sites = [str(best["site"])] if "site" in best else []
        ablated = measure_ablations(model, intact[-1], list(head_sets.values())[1:], recorded_sites, progress)
        for ((condition, draw), head_set), measurement in zip(head_sets.items(), [intact[-1], *ablated], strict=True):
            geometry = _measure_best_site(measurement)
            keys = {"graph": walk_set.label, "condition": condition, "draw": draw}
            span = get_window_slice(walk_set.length, window)
            hits = {
                "accuracy": measurement.hits[:, span].mean(axis=1),
                "chance": chance(walk_set)[:, span].mean(axis=1),
            }
            examples.append(pd.DataFrame(keys | {"walk": np.arange(len(walk_set))} | hits))
            names = " ".join(f"{row.layer}.{row.head}" for row in head_set.itertuples())
            draws.append(keys | {name: values.mean() for name, values in hits.items()} | geometry | {"heads": names})

    by_draw = pd.DataFrame(draws)
    by_walk = pd.concat(examples, ignore_index=True)
    provenance = merge_provenance(intact) | {"k": k, "n_random": n_random, "seed": seed}
    heads["ablated"] = heads.index.isin(ranked.index[:k])
    return InductionAblation(_summarize_draws(by_draw, by_walk), by_walk, provenance, by_draw, heads)


def resolve_head_count(model: Model, k: int | None) -> int:
    n_heads = model.cfg.n_layers * model.cfg.n_heads
    # At least as many heads must remain for the random controls.
    return as_integer("k", max(1, round(_DEFAULT_HEAD_FRACTION * n_heads)) if k is None else k, 1, n_heads // 2)


def _sample_matched_heads(top: pd.DataFrame, others: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    """For each head of `top`, sample one of `others` without replacement, from the nearest layer that has any left."""
    shuffled = others.sample(frac=1, random_state=rng)
    layers = shuffled["layer"].to_numpy(float, copy=True)
    chosen = []
    for layer in top["layer"]:
        chosen.append(np.abs(layers - layer).argmin())
        layers[chosen[-1]] = np.inf
    return shuffled.iloc[chosen]


def _measure_best_site(measurement: Reading) -> dict[str, str | float]:
    """Return the site with the highest overlap, and its measures. They are NaN if the walks missed a node."""
    rows = measurement.walks.task.nodes[measurement.walks.label]
    graph = measurement.walks.task.graphs[measurement.walks.label]
    if not measurement.means or not measurement.visits[0, rows].all():
        return {"overlap": np.nan, "energy": np.nan}
    overlaps = {site: spectral_overlap(means[0, rows], graph) for site, means in measurement.means.items()}
    site = max(overlaps, key=overlaps.__getitem__)
    return {
        "overlap": overlaps[site],
        "energy": dirichlet_energy(measurement.means[site][0, rows], graph),
        "site": site,
    }


def _summarize_draws(draws: pd.DataFrame, examples: pd.DataFrame) -> pd.DataFrame:
    frames = []
    for (graph, condition), condition_draws in draws.groupby(["graph", "condition"], sort=False):
        rows = examples[(examples["graph"] == graph) & (examples["condition"] == condition)]
        by_walk = rows.groupby("walk")["accuracy"].mean()
        accuracy = build_interval_columns(
            {("accuracy", "ci_low", "ci_high"): by_walk.to_numpy()[None]}, by_walk.index.to_numpy()
        )
        means = condition_draws[["chance", "overlap", "energy"]].mean().to_dict()
        frames.append(
            pd.DataFrame({"graph": graph, "condition": condition, **accuracy, **means, "n_draws": len(condition_draws)})
        )
    table = pd.concat(frames, ignore_index=True)
    return table.assign(ci_low=table["ci_low"].clip(lower=0), ci_high=table["ci_high"].clip(upper=1))
