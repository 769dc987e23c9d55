"""The inputs and the tolerance of the self-tests that decide which optimizations a model supports."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.lens.models.interface import Model
from tl_probing.lens.passes.out_of_memory import call_if_memory_suffices
from tl_probing.lens.tokenization.tokens import Tokens


class SelfTestOutOfMemory(Exception):
    """The outcome of a self-test is unknown, so it must not be cached."""

    reason = "the self-test ran out of memory"


def make_test_tokens(model: Model, lengths: Sequence[int]) -> Tokens:
    """Return distinct prompts of these lengths, or of the model's context length if that is less."""
    ids = [
        [(11 + 7 * position + 3 * example) % model.cfg.d_vocab for position in range(min(length, model.cfg.n_ctx))]
        for example, length in enumerate(lengths)
    ]
    return Tokens(ids, np.zeros(len(ids), dtype=bool))


def passes_self_test(
    model: Model, compute: Callable[[], tuple[Float[Tensor, "row d"], Float[Tensor, "row d"]]]
) -> bool:
    """Return whether the actual and the expected rows from `compute` agree to within the model's rounding error."""
    # An unknown architecture can raise any exception. The unoptimized pass is correct in every such case.
    try:
        rows = call_if_memory_suffices(compute)
    except Exception:
        return False
    if rows is None:
        raise SelfTestOutOfMemory
    actual, expected = (tensor.float() for tensor in rows)
    # Relative to each row, because the first token's norm can be far larger than all others.
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return bool(errors.mean() <= max(1e-4, 4 * torch.finfo(next(model.parameters()).dtype).eps))
