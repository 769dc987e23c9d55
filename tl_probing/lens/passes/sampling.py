"""Sampling tokens with a separate random stream for each prompt."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tl_probing.numerics.moments import get_widest_float


def draw_quantiles(seed: int, examples: Int[np.ndarray, " batch"], step_count: int) -> Float[np.ndarray, "batch step"]:
    """Return the random number of each example's steps. It lies in (0, 1], so it never selects an impossible token."""
    return 1 - np.stack([np.random.default_rng([seed, example]).random(step_count) for example in examples.tolist()])


class PerPromptSampler(TorchFunctionMode):
    """Replaces the draw of `model.generate`, so that a prompt's sample is independent of its batch and its process.

    TransformerLens still computes the probabilities, with its temperature, filters and penalties.
    """

    def __init__(self, quantiles: Float[np.ndarray, "batch step"]) -> None:
        super().__init__()
        self._row_count = len(quantiles)
        self._steps = iter(quantiles.T)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.multinomial and not kwargs and args[1] == 1 and args[0].shape[:-1] == (self._row_count,):
            return self._sample_tokens(args[0])
        return func(*args, **(kwargs or {}))

    def _sample_tokens(self, probabilities: Float[Tensor, "batch vocab"]) -> Int[Tensor, "batch 1"]:
        cumulative = probabilities.cumsum(-1, dtype=get_widest_float(probabilities.device))
        return torch.searchsorted(cumulative, cumulative.new_tensor(next(self._steps)[:, None]) * cumulative[:, -1:])


def sample_tokens(
    logits: Float[Tensor, "batch vocab"], quantiles: Float[np.ndarray, " batch"], options: Mapping[str, Any]
) -> Int[Tensor, " batch"]:
    """Return the tokens that `model.generate` would draw with these keyword arguments under a `PerPromptSampler`."""
    utilities = importlib.import_module("transformer_lens.utilities")
    # TransformerLens 2 has the function in another module.
    module = utilities if hasattr(utilities, "sample_logits") else importlib.import_module("transformer_lens.utils")
    filters = {name: options[name] for name in ("temperature", "top_k", "top_p") if name in options}
    with PerPromptSampler(quantiles[:, None]):
        return module.sample_logits(logits, **filters)
