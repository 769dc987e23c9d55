"""Adding seeded Gaussian noise."""

import copy
import math

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.data.arguments import as_number, as_seed
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.prompt_keys import compute_key, get_prompt_keys
from tl_probing.hooks.token_hook import TokenIndex


class AddNoise(Edit, kind="add noise"):
    """Add independent Gaussian noise to every entry, as causal tracing does (Meng et al. 2022).

    A token's noise is a function of `seed`, the site, its prompt's token ids and its position. It does not depend on
    the batch, the padding, the device or generation's KV cache. Copies of a prompt in one call get independent noise,
    so repeat the prompts to average over draws.

    Args:
        std: The standard deviation, in the units of the activations.
        seed: The random seed.

    Raises:
        ValueError: If `std` is negative or not finite.
    """

    _noise: Float[Tensor, "row d"] | None = None

    def __init__(self, std: float, seed: int = 0) -> None:
        self.std = as_number("std", std, minimum=0)
        self.seed = as_seed(seed)

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        """Add the noise.

        Args:
            x: The `[row, d]` activations. Outside a hook, a row's noise depends on `seed` and on its index.

        Returns:
            `x + std * noise`.
        """
        noise = self._noise
        if noise is None:
            noise = torch.from_numpy(np.random.default_rng(self.seed).standard_normal(x.shape, np.float32)).to(x)
        return x.add(noise, alpha=self.std)

    def for_place(self, place: TokenIndex) -> AddNoise:
        """Draw the noise of the given tokens.

        Args:
            place: The tokens that the rows belong to.

        Returns:
            A copy that holds one row of noise for each token.

        Raises:
            ValueError: At an attention pattern or its scores.
        """
        if place.key_mask is not None:
            raise ValueError(f"AddNoise does not apply to {place.site}, whose width depends on the padding.")
        prompt_keys = get_prompt_keys(place.prompts)
        noise = np.empty((len(place.example), math.prod(place.shape)), dtype=np.float32)
        for row, example, position in zip(noise, place.example.tolist(), place.position.tolist(), strict=True):
            key = compute_key((self.seed, place.site, prompt_keys[example], position))
            np.random.default_rng(key).standard_normal(dtype=np.float32, out=row)
        local = copy.copy(self)
        local._noise = torch.from_numpy(noise)
        local.width = noise.shape[1]
        return local
