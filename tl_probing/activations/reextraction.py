"""Extracting the rows of existing activations again, at other sites or with other weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tl_probing.activations.activations import Activations
from tl_probing.activations.extract import extract
from tl_probing.activations.settings import ExtractionSettings, get_matching_extraction_options
from tl_probing.activations.text_activations import TextActivations
from tl_probing.data.examples import Examples
from tl_probing.lens.fingerprint.model_description import get_model_epsilon, require_matching_model
from tl_probing.lens.models.interface import Model, require_model
from tl_probing.lens.tokenization.tokens import Prompts

_SAMPLE_ROW_COUNT = 16


def reextract(model: Model, acts: Activations, sites: Sequence[str], progress: bool = False) -> Activations:
    """Extract the rows of `acts`, in their order, from `model` at `sites`."""
    if isinstance(acts, TextActivations):
        return acts.replace_tokens(reextract(model, acts.tokens, sites, progress))
    settings = ExtractionSettings.from_provenance(acts.provenance)
    original_examples, example = np.unique(acts.rows["example"], return_inverse=True)
    texts = [acts.texts[index] for index in original_examples]
    data: Prompts = texts
    prepend_bos: bool | None = settings.bos
    if acts.token_ids is not None:
        token_ids = acts.token_ids[original_examples]
        data, prepend_bos = {"input_ids": token_ids.clamp_min(0), "attention_mask": token_ids >= 0}, None
    options: dict[str, Any]
    if settings.pool not in ("mean", "max"):
        tokens, row = np.unique(np.c_[example, acts.rows["position"]], axis=0, return_inverse=True)
        token_examples, token_positions = tokens.T
        boundaries = np.flatnonzero(np.diff(token_examples)) + 1
        options = {"pos": [positions.tolist() for positions in np.split(token_positions, boundaries)]}
    elif settings.unit == "word":
        row = example.argsort(kind="stable").argsort()
        words = acts.rows.drop(columns="position").assign(example=example).iloc[row.argsort()]
        data = Examples(texts, words.reset_index(drop=True))
        options = {"pool": settings.pool}
    elif "pooled_positions" in acts.rows:
        row = example
        position_strings = acts.rows["pooled_positions"].groupby(example).first()
        options = {"pos": [[*map(int, string.split())] for string in position_strings], "pool": settings.pool}
    else:
        row = example
        _, options = get_matching_extraction_options(texts, acts.provenance, None)
    heads = settings.heads if sites[0] in acts.n_heads else None
    options |= {"heads": heads, "truncate": settings.truncate, "prepend_bos": prepend_bos}
    extracted = extract(model, data, sites, progress=progress, **options)
    if not np.array_equal(row.ravel(), np.arange(len(extracted))):
        extracted = extracted.select(row.ravel())
    # The new extraction has its own example indices, no labels, and possibly another unit.
    provenance = extracted.provenance | {key: acts.provenance[key] for key in ("data", "extraction")}
    return replace(acts, tensors=extracted.tensors, n_heads=extracted.n_heads, provenance=provenance)


def require_repeatable(model: Model, acts: Activations) -> None:
    """Check on a sample that `reextract` reproduces `acts`. Decoded text may tokenize differently, and hooks change."""
    acts = acts.tokens if isinstance(acts, TextActivations) else acts
    require_model(model)
    require_matching_model(model, acts.provenance, "This sweep")
    site = acts.sites[0]
    sample = acts.select(np.linspace(0, len(acts) - 1, _SAMPLE_ROW_COUNT).astype(int))
    stored = sample[site].cpu().float()
    recomputed = reextract(model, sample, [site])[site].float()
    tolerance = max(1e-3, 8 * get_model_epsilon(model))
    if ((stored - recomputed).norm(dim=1) > tolerance * stored.norm(dim=1)).any():
        raise ValueError(
            f"Extracting these rows' texts again gives other activations at {site}, so a baseline would not match. "
            "Extract the baseline's rows yourself, and pass baselines={name: activations}."
        )
