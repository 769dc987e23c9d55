"""Hashes of a sample of a model's weights, comparable across devices and dtypes."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_probing.artifacts.model_identity import encode_sketch
from tl_probing.numerics.transfer import copy_to_host

# Saved files hold hashes of exactly this sample.
_SAMPLES_PER_TENSOR = 1021
_SAMPLES_PER_AXIS = 31
_SKETCH_SIZE = 4096


def describe_weights(parameters: Iterable[Tensor], unused_ids: Collection[int]) -> dict[str, Any]:
    """Return the weight keys of a model record, with one transfer from each device.

    Every tensor is sampled evenly, which detects weight processing and fine-tuning but can miss a change to a few
    entries. `unused_ids` are the ids of parameters that take no part in a pass, which only `fingerprint` covers.
    """
    weights = list(parameters)
    dtype = str(weights[0].dtype).removeprefix("torch.")
    weights = [weight for weight in weights if not weight.is_meta and weight.numel()]
    # A fully offloaded model has no weight in memory.
    samples = _read_samples(weights) or [torch.zeros(1, device="cpu")]
    values = torch.cat(samples)
    lengths = np.array([sample.numel() for sample in samples])
    fingerprint = used_hash = _hash_samples(values, lengths)
    if unused_ids and weights:
        is_used = np.array([id(weight) not in unused_ids for weight in weights])
        values, lengths = values[torch.from_numpy(is_used.repeat(lengths))], lengths[is_used]
        used_hash = _hash_samples(values, lengths)
    record: dict[str, Any] = {
        "fingerprint": fingerprint,
        "dtype": dtype,
        # A float32 model has the first hash in common with its bfloat16 copy, and the second with its float16 copy.
        "weight_hashes": [used_hash, _hash_samples(values.half(), lengths)],
    }
    if dtype in ("float16", "bfloat16"):
        record["weight_sketch"] = encode_sketch(_select_sketch(values.half(), lengths))
    return record


def _read_samples(weights: Sequence[Tensor]) -> list[Float[Tensor, " sample"]]:
    samples = []
    for weight in weights:
        values = weight.detach()
        if values.ndim == 2:
            row_step, column_step = (max(1, size // _SAMPLES_PER_AXIS) for size in values.shape)
            values = values[::row_step, ::column_step]
        values = values.flatten()
        samples.append(values[:: max(1, len(values) // _SAMPLES_PER_TENSOR)].float())
    return copy_to_host(samples)


def _hash_samples(values: Float[Tensor, " sample"], lengths: Int[np.ndarray, " tensor"]) -> str:
    bits = values.bfloat16().view(torch.int16).numpy()
    return hashlib.sha256(bits[_find_nonzero_tensors(bits, lengths).repeat(lengths)].tobytes()).hexdigest()[:16]


def _select_sketch(
    values: Float[Tensor, " sample"], lengths: Int[np.ndarray, " tensor"]
) -> Float[np.ndarray, " value"]:
    is_nonzero = _find_nonzero_tensors(values.view(torch.int16).numpy(), lengths)
    starts, lengths = (lengths.cumsum() - lengths)[is_nonzero], lengths[is_nonzero]
    count = max(2, _SKETCH_SIZE // max(1, len(lengths)))
    indices = starts[:, None] + lengths[:, None] * np.arange(count) // count
    return np.nan_to_num(values.numpy()[indices.ravel()])


def _find_nonzero_tensors(
    bits: Int[np.ndarray, " sample"], lengths: Int[np.ndarray, " tensor"]
) -> Bool[np.ndarray, " tensor"]:
    """Bridges add biases of zero to some layers, depending on the release. The mask removes the sign bit."""
    return np.maximum.reduceat(bits & 0x7FFF, lengths.cumsum() - lengths) > 0
