"""Probing for the graph that a context followed, and measuring the effect of erasing it."""

import numpy as np
import torch

from tl_probing.activations.activations import Activations
from tl_probing.data.arguments import as_integer, as_seed
from tl_probing.data.splits import encode_groups
from tl_probing.experiments.controls import DEFAULT_DRAW_COUNT, shuffle_labels
from tl_probing.experiments.interventions.edits.sweep import edit_sweep
from tl_probing.experiments.probing.sweep import probe_sweep
from tl_probing.experiments.splitting import RowSubset
from tl_probing.graphs.causal.erasure_result import FamilyErasure, add_completeness, select_erasure_row
from tl_probing.graphs.causal.family_activations import require_held_out
from tl_probing.graphs.causal.family_erasers import build_family_concept, check_eraser, fit_erasers
from tl_probing.graphs.causal.verdicts import get_output_site
from tl_probing.graphs.task.pairs import PromptPairs
from tl_probing.graphs.task.prompts import build_contrast_metric, encode_unpadded, tokenize_walks
from tl_probing.lens.hook_points.sites import Sites, match_sites
from tl_probing.lens.models.interface import Model, get_input_device
from tl_probing.lens.positions.selection import Position

# A probe needs far fewer rows than an eraser, and one is fitted at every site.
_PROBED_ROW_COUNT = 2048
# The relative numbers of walks that fit the erasers, and that check them.
_SPLIT_FRACTIONS = (3, 1)


def probe_and_erase(
    model: Model,
    acts: Activations,
    pairs: PromptPairs,
    sites: Sites | None = None,
    *,
    pos: Position = -1,
    n_controls: int = DEFAULT_DRAW_COUNT,
    seed: int = 0,
    progress: bool = False,
) -> FamilyErasure:
    """Probe every site of `acts` for the graph, then erase it with LEACE at one site at a time.

    An eraser equalizes the graphs' mean activations at each current word, and is fitted on three quarters of the walks
    of `acts`. The other walks cross-validate a new probe at each erased site, which decides whether it is erased.
    The metric is the contrast in favor of a prompt's true graph, over both prompts of every pair: half the gap between
    the clean and the corrupt contrast. It is zero for a model that cannot distinguish the graphs.

    Args:
        model: A causal TransformerLens model.
        acts: From `family_activations`, on walks other than those of `pairs`.
        pairs: The prompt pairs to evaluate, from `prompt_pairs`.
        sites: The sites to erase at. By default, every site of `acts`.
        pos: The positions to erase at.
        n_controls: The number of equal-norm changes in random directions, and of erasers fitted on graph labels
            shuffled among the walks.
        seed: The random seed.
        progress: Whether to show a progress bar.

    Returns:
        A result whose table has the columns of `edit_sweep`, without `position` and `strength`, and the new probe's
        `probe_before`, `probe_after`, `probe_low`, `probe_high` and `is_erased`.

    Raises:
        ValueError: If `acts` and `pairs` share a walk, or come from different tasks or graphs.
    """
    n_controls = as_integer("n_controls", n_controls, 1)
    seed = as_seed(seed)
    require_held_out(model, acts, pairs)
    ids = tokenize_walks(model, pairs.clean, pairs.corrupt)
    # Reject an invalid `pos` before the probes and erasers are fitted.
    encode_unpadded(model, ids).select(pos)
    erased_sites = acts.sites if sites is None else match_sites(sites, acts.sites)
    positions = acts.rows["position"]
    position_count = max(1, _PROBED_ROW_COUNT // acts.rows["example"].nunique())
    probes = probe_sweep(acts.select(positions > positions.max() - position_count), seed=seed, progress=progress)

    fit, held_out = RowSubset.from_activations(acts).split(_SPLIT_FRACTIONS, seed)
    shuffled_labels = shuffle_labels(fit.labels, [fit.groups], np.random.default_rng(seed), n_controls)
    words = encode_groups(fit.rows["text"])
    concepts = [build_family_concept(labels, words) for labels in (fit.labels, *shuffled_labels)]
    erasers, controls, checks = {}, {}, {}
    for site in erased_sites:
        erasers[site], *controls[site] = fit_erasers(fit[site].to(get_input_device(model)), concepts)
        checks[site] = check_eraser(site, erasers[site], controls[site][0], held_out, seed)

    neighbor_masks = [pairs.clean_neighbours, pairs.corrupt_neighbours]
    sweep = edit_sweep(
        model,
        ids,
        erasers,
        metric=build_contrast_metric(pairs.task, np.vstack(neighbor_masks), np.vstack(neighbor_masks[::-1])),
        pos=pos,
        n_random=n_controls,
        controls={"shuffled": controls},
        groups=np.tile(np.arange(len(pairs)), 2),
        attention_mask=torch.ones_like(ids),
        seed=seed,
        progress=progress,
    )
    provenance = sweep.provenance | {"pairs": pairs.describe(), "fitted_on": acts.provenance["contexts"]}
    output_site = provenance["output_site"] = get_output_site(model)
    table, examples, draws = (
        frame.drop(columns=["position", "strength"]) for frame in (sweep.table, sweep.examples, sweep.draws)
    )
    table = add_completeness(table, checks)
    row, _ = select_erasure_row(table, output_site)
    return FamilyErasure(table, examples, provenance, draws, probes, checks[row["site"]], erasers)
