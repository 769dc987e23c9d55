"""Grouping examples into batches."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Int

from tl_probing.lens.models.interface import (
    Model,
    evaluation_mode,
    get_input_device,
    is_causal,
    supports_attention_mask,
)
from tl_probing.lens.models.rope import group_by_rope_frequencies
from tl_probing.lens.passes.forward import call_model
from tl_probing.lens.tokenization.tokens import Tokens

_padding_test_results: WeakKeyDictionary[Model, bool] = WeakKeyDictionary()


def plan_batches(
    model: Model, tokens: Tokens, max_tokens: int, *, allow_padding: bool = True, new_token_count: int = 0
) -> Iterator[Int[np.ndarray, " batch"]]:
    """Yield batches of similar length, longest first, so that an out-of-memory error occurs immediately.

    An example is padded only if that cannot change its activations, even after generating `new_token_count` tokens.
    """
    order = np.argsort(-tokens.lengths, kind="stable")
    allow_padding = allow_padding and can_pad(model, tokens.lengths)
    keys = group_by_rope_frequencies(model, tokens.lengths, new_token_count) if allow_padding else tokens.lengths
    start = 0
    while start < len(order):
        width = tokens.lengths[order[start]]
        batch = order[start : start + max(1, max_tokens // width)]
        # A few more passes cost less than padding short examples to the length of long ones.
        padding_count = (width - tokens.lengths[batch]).cumsum()
        batch = batch[(padding_count <= max_tokens // 16) & (keys[batch] == keys[batch[0]])]
        yield np.sort(batch)
        start += len(batch)


def can_pad(model: Model, lengths: Int[np.ndarray, "*prompt_set example"]) -> bool:
    """Return whether examples of these lengths can share a right-padded batch without any token reading a pad."""
    if is_causal(model) or (lengths == lengths[..., :1]).all():
        return True
    if model not in _padding_test_results:
        _padding_test_results[model] = supports_attention_mask(model) and _run_padding_test(model)
    return _padding_test_results[model]


def _run_padding_test(model: Model) -> bool:
    """Return whether the output ignores masked tokens. Some bidirectional models mix tokens outside attention."""
    ids = torch.tensor([[1, 2, 3, 4], [1, 2, 5, 6]]) % model.cfg.d_vocab
    with evaluation_mode(model):
        first, second = call_model(model, ids, (torch.arange(4) < 2).expand(2, -1))[:, :2]
    return bool((first - second).norm() <= 100 * torch.finfo(torch.float32).eps * first.norm())


def get_default_batch_tokens(model: Model) -> int:
    """Return a batch size that saturates the device. On a CPU, larger batches no longer fit in the caches."""
    return 1024 if get_input_device(model).type == "cpu" else 8192
