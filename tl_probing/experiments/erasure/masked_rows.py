"""Extracting each row from a copy of its text in which the row's token is masked."""

from dataclasses import replace

import numpy as np
import torch

from tl_probing.activations.activations import Activations
from tl_probing.activations.extract import extract
from tl_probing.activations.plan import ExtractionPlan
from tl_probing.activations.settings import serialize_position
from tl_probing.data.examples import Examples
from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import describe_position
from tl_probing.lens.tokenization.masking import copy_examples, find_maskable_tokens, mask_tokens
from tl_probing.lens.tokenization.tokens import Tokens
from tl_probing.numerics.rows import promote_to_float32


def extract_masked_rows(
    model: Model,
    examples: Examples,
    tokens: Tokens,
    plan: ExtractionPlan,
    sites: list[str],
    mask_token_id: int,
    *,
    truncate: bool,
    progress: bool,
) -> Activations:
    """Return the rows of `plan`. Each token is masked alone, also where several are averaged into a row."""
    copies, selection = copy_examples(tokens, plan.tokens)
    is_maskable = find_maskable_tokens(model, copies, selection)
    ids, attention_mask = mask_tokens(copies, selection.select_rows(is_maskable), mask_token_id).to_padded_batch()
    acts = extract(model, ids, sites, pos=selection.position, attention_mask=attention_mask, progress=progress)
    tensors = acts.tensors
    if plan.pool == "mean":
        tensors = {site: _average_tokens(values, plan.row) for site, values in tensors.items()}
    settings = {
        "unit": plan.unit,
        "pos": None if plan.pos is None else describe_position(plan.pos),
        "pool": plan.pool,
        "truncate": truncate,
        "rule": serialize_position(plan.pos),
        "masked": True,
    }
    provenance = acts.provenance | {"data": examples.source, "extraction": acts.provenance["extraction"] | settings}
    return replace(acts, tensors=tensors, rows=plan.rows, texts=examples.texts, provenance=provenance)


def _average_tokens(values: torch.Tensor, row_of_token: np.ndarray) -> torch.Tensor:
    token_counts = torch.from_numpy(np.bincount(row_of_token))
    return torch.segment_reduce(promote_to_float32(values), "mean", lengths=token_counts)
