"""Finding induction heads by their attention on repeated random tokens (Olsson et al. 2022)."""

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from tl_probing.data.arguments import as_integer, as_seed
from tl_probing.graphs.task.prompts import encode_unpadded, get_default_bos_id
from tl_probing.lens.hook_points.sites import find_sites, get_layer
from tl_probing.lens.models.interface import Model, evaluation_mode
from tl_probing.lens.passes.recording import record_sites


def head_scores(model: Model, *, period: int = 50, n_sequences: int = 8, seed: int = 0) -> pd.DataFrame:
    """Score each attention head on the second of two copies of a random token sequence.

    Args:
        model: A causal TransformerLens model.
        period: The number of tokens in a copy. It is reduced if two copies exceed the context window.
        n_sequences: The number of random sequences.
        seed: The random seed.

    Returns:
        A table with `layer`, `head`, `induction` (the mean attention to the token after the first copy of the current
        token) and `previous_token` (the mean attention to the preceding token).
    """
    period = as_integer("period", period, 1)
    n_sequences = as_integer("n_sequences", n_sequences, 1)
    rng = np.random.default_rng(as_seed(seed))
    pattern_sites = find_sites(model, "blocks.*.attn.hook_pattern")
    bos = get_default_bos_id(model)
    period = min(period, (model.cfg.n_ctx - 1) // 2)
    candidate_ids = np.arange(model.cfg.d_vocab)
    if model.tokenizer is not None:
        candidate_ids = np.setdiff1d(candidate_ids[: model.tokenizer.vocab_size], model.tokenizer.all_special_ids)
    ids = np.tile([rng.choice(candidate_ids, period, replace=False) for _ in range(n_sequences)], 2)
    ids = ids if bos is None else np.insert(ids, 0, bos, axis=1)
    second_copy = np.arange(ids.shape[1] - period, ids.shape[1])
    layers = []

    def score_layer(site: str, pattern: Float[Tensor, "batch query head key"]) -> None:
        by_head = rearrange(pattern.float().mean(0), "query head key -> head query key").cpu().numpy()
        offsets = {"induction": period - 1, "previous_token": 1}
        scores = {name: by_head[:, second_copy, second_copy - offset].mean(axis=1) for name, offset in offsets.items()}
        layers.append(pd.DataFrame({"layer": get_layer(site), "head": np.arange(len(by_head)), **scores}))

    with evaluation_mode(model):
        record_sites(model, encode_unpadded(model, torch.from_numpy(ids)), pattern_sites, score_layer)
    return pd.concat(layers, ignore_index=True)
