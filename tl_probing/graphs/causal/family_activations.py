"""Activations labeled with their context's graph: the training data of probes, erasers and steering vectors."""

from dataclasses import asdict, replace

import numpy as np
import torch

from tl_probing.activations.activations import Activations
from tl_probing.activations.extract import extract
from tl_probing.activations.settings import ExtractionSettings
from tl_probing.data.arguments import as_integer
from tl_probing.graphs.task.pairs import PairsDescription, PromptPairs
from tl_probing.graphs.task.prompts import RESIDUAL_STREAM, encode_walks, tokenize_walks
from tl_probing.lens.hook_points.sites import Sites
from tl_probing.lens.models.interface import Model
from tl_probing.lens.tokenization.tokens import decode_tokens


def family_activations(
    model: Model,
    pairs: PromptPairs,
    sites: Sites = RESIDUAL_STREAM,
    *,
    n_positions: int | None = None,
    progress: bool = False,
) -> Activations:
    """Extract the last `n_positions` of every walk, labeled with the walk's graph.

    Args:
        model: A causal TransformerLens model.
        pairs: The training walks. Sample them with another seed than the pairs to erase or steer.
        sites: The sites to extract.
        n_positions: The number of final positions to extract from each walk. By default the last three quarters: an
            eraser needs several rows for each dimension, and the first positions do not yet identify the graph.
        progress: Whether to show a progress bar.

    Returns:
        Activations with a row for each walk and position, grouped by walk.

    Raises:
        ValueError: If `n_positions` exceeds the length of the walks.
    """
    length = pairs.clean.length
    n_positions = as_integer("n_positions", length - length // 4 if n_positions is None else n_positions, 1, length)
    ids = tokenize_walks(model, pairs.clean, pairs.corrupt)
    acts = extract(
        model,
        ids,
        sites,
        pos=slice(-n_positions, None),
        labels=np.repeat([pairs.clean.label, pairs.corrupt.label], len(pairs)),
        groups=np.arange(len(ids)),
        attention_mask=torch.ones_like(ids),
        progress=progress,
    )
    # A row represents the whole context that ends there. With unit "word", the control task would be to memorize a
    # label for each of a few word types, which any probe can do; with unit "text", the control is shuffled labels.
    extraction = asdict(replace(ExtractionSettings.from_provenance(acts.provenance), unit="text"))
    return replace(acts, provenance=acts.provenance | {"extraction": extraction, "contexts": pairs.describe()})


def require_held_out(model: Model, acts: Activations, pairs: PromptPairs) -> None:
    """Raise `ValueError` unless `pairs` has the task and graphs of `acts`, and none of its walks."""
    if "contexts" not in acts.provenance:
        raise ValueError("acts must come from family_activations.")
    fitted = PairsDescription(**acts.provenance["contexts"])
    evaluated = PairsDescription(**pairs.describe())
    if fitted.task != evaluated.task or {fitted.clean, fitted.corrupt} != {evaluated.clean, evaluated.corrupt}:
        raise ValueError("acts and pairs must come from the same task and the same two graphs.")
    if shared := set(acts.texts) & set(decode_tokens(model, encode_walks(model, pairs.clean, pairs.corrupt))):
        raise ValueError(
            f"{len(shared)} of the evaluated walks are among those fitted on. Sample the pairs with another seed, "
            "or make them longer."
        )
