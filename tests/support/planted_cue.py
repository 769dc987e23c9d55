"""Texts of Gaussian tokens, in which one token of each positive text holds a cue."""

import numpy as np
import pandas as pd
import torch

from tests.support.planted import make_synthetic_activations

SITE = "blocks.0.hook_resid_post"


def make_cue_texts(text_count, length, width=16, *, magnitude=8.0, class_count=2, seed=0):
    """Return a `[token, d]` matrix and a label for each text. Class `k > 0` moves one token along dimension `k - 1`.

    The lengths are between half of `length` and `length`.
    """
    rng = np.random.default_rng(seed)
    labels = rng.permutation(text_count) % class_count
    texts = [rng.normal(size=(count, width)) for count in rng.integers(length // 2, length + 1, text_count)]
    for tokens, label in zip(texts, labels, strict=True):
        tokens[rng.integers(len(tokens)), label - 1] += magnitude * (label > 0)
    return [torch.tensor(tokens, dtype=torch.float32) for tokens in texts], labels


def make_token_activations(texts, labels, name="text", **columns):
    """Return `Activations` with a row for each token. `labels` and `columns` have a value for each text."""
    lengths = list(map(len, texts))
    example = np.repeat(np.arange(len(texts)), lengths)
    per_token = {column: np.asarray(values)[example] for column, values in columns.items()}
    position = pd.Series(example).groupby(example).cumcount().to_numpy() + 1
    acts = make_synthetic_activations(
        np.asarray(labels)[example],
        torch.cat(texts).numpy(),
        name=name,
        unit="token",
        example=example,
        group=example,
        position=position,
        **per_token,
    )
    acts.texts = acts.texts[: len(texts)]
    return acts
