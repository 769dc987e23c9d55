"""Synthetic activations with a known structure."""

import numpy as np
import pandas as pd
import torch

from tl_probing import Activations


def make_xor_data(row_count, width=8, seed=0):
    """Return rows and binary labels. A label is the XOR of the signs of the first two columns."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, width))
    signs = rng.choice([-1, 1], size=(row_count, 2))
    x[:, :2] = 0.3 * x[:, :2] + signs
    return x.astype(np.float32), (signs.prod(1) > 0).astype(np.int64)


def make_synthetic_activations(labels, *layers, name="text", unit="text", words=None, **columns):
    """Return `Activations` with one site for each matrix in `layers`, and one text for each row."""
    texts = [f"{name} {index}" for index in range(len(labels))]
    indices = np.arange(len(labels))
    rows = {"example": indices, "position": 1, "text": texts if words is None else words, "label": labels}
    tensors = {
        f"blocks.{layer}.hook_resid_post": torch.tensor(x, dtype=torch.float32) for layer, x in enumerate(layers)
    }
    provenance = {
        "model": dict.fromkeys(("name", "revision", "class", "dtype", "fingerprint"), "planted"),
        "data": {},
        "extraction": {"unit": unit, "pos": "-1", "pool": None, "heads": None, "bos": True},
    }
    return Activations(tensors, pd.DataFrame(rows | {"group": indices} | columns), texts, {}, provenance)
