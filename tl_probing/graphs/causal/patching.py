"""Patching the last position from one graph's prompt into the other's."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.artifacts.provenance import get_library_versions
from tl_probing.data.arguments import as_seed
from tl_probing.experiments.interventions.cells import build_example_table
from tl_probing.experiments.interventions.effects import Gap, normalize_effects, require_finite_values
from tl_probing.experiments.interventions.patching.alignment import align_positions
from tl_probing.experiments.interventions.patching.passes import run_patches
from tl_probing.experiments.interventions.patching.result import build_patch_columns
from tl_probing.experiments.interventions.prompt_table import get_prompt_groups
from tl_probing.graphs.causal.patching_result import GraphPatching
from tl_probing.graphs.causal.verdicts import get_output_site
from tl_probing.graphs.task.pairs import PromptPairs
from tl_probing.graphs.task.prompts import RESIDUAL_STREAM, encode_walks
from tl_probing.graphs.task.structure import compute_transition_matrix
from tl_probing.lens.fingerprint.model_description import describe_model
from tl_probing.lens.hook_points.sites import Sites, find_sites
from tl_probing.lens.models.interface import Model
from tl_probing.lens.runner.readout import Readout, Rows
from tl_probing.lens.runner.runner import open_runner
from tl_probing.lens.tokenization.tokens import Tokens

type Weights = Float[np.ndarray, "pair word"]


def patch_graphs(
    model: Model, pairs: PromptPairs, sites: Sites = RESIDUAL_STREAM, *, seed: int = 0, progress: bool = False
) -> GraphPatching:
    """Patch each site's last position from the clean into the corrupt prompt, and measure the graph contrast.

    The whole contrast equals that of `patch_sweep` with `pos=-1`. Its parts, by kind of neighbor, come from the same
    forward passes.

    Args:
        model: A causal TransformerLens model.
        pairs: The prompt pairs to evaluate, from `prompt_pairs`.
        sites: The sites to patch, one at a time.
        seed: Recorded in the provenance. Patching is deterministic.
        progress: Whether to show a progress bar.

    Returns:
        A result whose table has `neighbours`, `site` and the columns of a `PatchSweep`.

    Raises:
        ValueError: If the walks exceed the context window or use another tokenizer, or a value is not finite.
    """
    site_names = list(find_sites(model, sites))
    seed = as_seed(seed)
    clean, corrupt = (encode_walks(model, walks) for walks in (pairs.clean, pairs.corrupt))
    contrasts = _build_contrasts(pairs)
    groups = get_prompt_groups(None, clean, corrupt)
    clean_readouts, corrupt_readouts = (
        [_build_contrast_readout(pairs, tokens, weights) for weights in contrasts.values()]
        for tokens in (clean, corrupt)
    )
    alignment = align_positions(corrupt, -1, clean, -1)
    with open_runner(model, site_names, progress=progress) as runner:
        patched = run_patches(runner, corrupt, clean, corrupt_readouts, clean_readouts, alignment)
        provenance = {
            "model": describe_model(model),
            "pairs": pairs.describe(),
            "output_site": get_output_site(model),
            "seed": seed,
            "path": runner.path,
            "optimizations": runner.optimizations,
        }

    require_finite_values(np.vstack([patched.start, patched.goal]), lambda _: "with no edit")
    require_finite_values(patched.values, lambda row: f"at {site_names[row]}")

    tables, examples, gaps = [], [], []
    for part_index, (part, weights) in enumerate(contrasts.items()):
        pair_indices = np.flatnonzero(weights.any(axis=1))
        pair_groups = groups[pair_indices]
        columns = part_index * len(pairs) + pair_indices
        corrupt_values = patched.start[columns]
        clean_values = patched.goal[columns]
        values = patched.values[:, columns]
        keys = pd.DataFrame({"neighbours": part, "site": site_names})
        effects = normalize_effects(values, corrupt_values, clean_values, None)
        tables.append(keys.assign(**build_patch_columns(values, corrupt_values, clean_values, effects, pair_groups)))
        pair_rows = build_example_table(
            keys, value=values, clean=clean_values, corrupt=corrupt_values, effect=effects.values, usable=effects.usable
        )
        examples.append(pair_rows.assign(example=pair_indices[pair_rows["example"]]))
        gap = Gap.from_values(clean_values - corrupt_values, pair_groups)
        gaps.append([part, clean_values.mean(), corrupt_values.mean(), *gap])
    table, by_pair = (pd.concat(frames, ignore_index=True) for frames in (tables, examples))
    unpatched = pd.DataFrame(gaps, columns=["neighbours", "clean", "corrupt", "gap", "ci_low", "ci_high"])
    return GraphPatching(table, by_pair, provenance | {"versions": get_library_versions()}, unpatched)


def _build_contrasts(pairs: PromptPairs) -> dict[str, Weights]:
    """Return each part's weights on the words' logits. They are zero for a pair that lacks the part."""
    masks = {
        "all": (pairs.clean_neighbours, pairs.corrupt_neighbours),
        "seen": (pairs.seen, pairs.corrupt_neighbours),
        "unseen": (pairs.unseen, pairs.corrupt_neighbours),
    }
    if pairs.withheld is not None:
        # Compare with non-neighbors: a drop in the corrupt neighbors' logits is no evidence of an inferred edge.
        one_hot = np.eye(len(pairs.task.words), dtype=bool)
        on_graph = one_hot[pairs.task.nodes[pairs.clean.label]].any(axis=0)
        is_adjacent = pairs.clean_neighbours | pairs.corrupt_neighbours | one_hot[pairs.clean.words[:, -1]]
        # Withholding makes a word rarer, so only the words whose frequency changes most similarly are compared.
        surplus = one_hot[pairs.clean.words].sum(axis=1) - one_hot[pairs.corrupt.words].sum(axis=1)
        mismatch = np.abs(surplus - np.take_along_axis(surplus, pairs.withheld[:, None], axis=1))
        mismatch = np.where(on_graph & ~is_adjacent, mismatch, np.inf)
        is_matched = np.isfinite(mismatch) & (mismatch == mismatch.min(axis=1, keepdims=True))
        masks["withheld"] = (one_hot[pairs.withheld], is_matched)
    weights = {
        part: (compute_transition_matrix(positive) - compute_transition_matrix(negative))
        * (positive.any(1, keepdims=True) & negative.any(1, keepdims=True))
        for part, (positive, negative) in masks.items()
    }
    return {part: part_weights for part, part_weights in weights.items() if part_weights.any()}


def _build_contrast_readout(pairs: PromptPairs, tokens: Tokens, weights: Weights) -> Readout:
    def compute_contrast(logits: Float[Tensor, "row word"], rows: Rows, _: None) -> Float[Tensor, " row"]:
        return (logits.cpu() * torch.from_numpy(weights[rows])).sum(1)

    return Readout(tokens.select(-1), np.ones(len(tokens)), compute_contrast, torch.from_numpy(pairs.task.token_ids))
