"""Replacing activations by those of a randomly chosen donor prompt."""

from weakref import WeakKeyDictionary

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.data.activation_tensor import get_provenance
from tl_probing.data.arguments import as_seed
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.patch import Patch
from tl_probing.hooks.prompt_keys import compute_key, get_prompt_keys
from tl_probing.hooks.token_hook import NEW_TOKEN, TokenIndex
from tl_probing.lens.positions.selection import TokenLayout
from tl_probing.numerics.rows import as_tensor, require_finite

_donors_by_prompts: WeakKeyDictionary[TokenLayout, dict[tuple[int, int], np.ndarray]] = WeakKeyDictionary()


class Resample(Edit, kind="resample"):
    """Resample ablation: replace each prompt's activations by those of a random donor.

    A prompt's donor is a function of `seed` and its token ids, so edits with equal seeds and donor counts choose the
    same donor at every site and in every batch. Copies of a prompt in one call get different donors until all are
    used. To average over k donors, repeat the prompts k times.

    Args:
        donors: `[donor, ...]` values, such as `acts[site]`, of which one is written at every selected position. Or
            `[donor, pos, ...]`, a cached activation of unpadded prompts as long as the edited ones, of which each
            token takes the value at its position. `...` is `d`, or `head, d_head` at a per-head site.
        seed: The random seed.

    Raises:
        ValueError: If `donors` has another shape or is not finite.
    """

    varies_by_token = True

    def __init__(self, donors: ArrayLike, seed: int = 0) -> None:
        self.donors = as_tensor(donors)
        if not 2 <= self.donors.ndim <= 4 or not self.donors.numel():
            raise ValueError(f"donors must have shape [donor, d] or [donor, pos, d], got {list(self.donors.shape)}.")
        require_finite(self.donors, "The donors' activations")
        self.seed = as_seed(seed)
        self.provenance = get_provenance(donors)

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        """Replace each row by a different random donor, as if each were a copy of one prompt.

        Args:
            x: The `[row, d]` activations.

        Returns:
            The donors' values, in the shape of `x`.
        """
        order = np.random.default_rng(self.seed).permutation(len(self.donors))
        return self.donors[np.resize(order, len(x)).tolist()].flatten(1)

    def for_place(self, place: TokenIndex) -> Edit:
        """Choose the donor of each token's prompt.

        Args:
            place: The tokens that the rows belong to.

        Returns:
            A `Patch` with one row for each token.

        Raises:
            ValueError: If `donors` does not fit the site, or has positions that differ from a prompt's.
        """
        donors = self.donors
        if tuple(donors.shape[-len(place.shape) :]) == place.shape and donors.ndim > len(place.shape):
            donors = donors.flatten(-len(place.shape))
        if place.key_mask is not None or donors.shape[-1] != np.prod(place.shape) or donors.ndim > 3:
            raise ValueError(f"donors of shape {list(self.donors.shape)} do not fit {place.site}.")
        index = [_choose_donors(place.prompts, len(donors), self.seed)[place.example]]
        if donors.ndim == 3:
            _require_positions(place, donors.shape[1])
            index.append(place.position)
        patch = Patch(donors[tuple(index)])
        patch.width = donors.shape[-1]
        return patch


def _choose_donors(prompts: TokenLayout, donor_count: int, seed: int) -> Int[np.ndarray, " example"]:
    """Return the donor of each prompt. It is cached, because every site, control and batch needs it."""
    cached = _donors_by_prompts.setdefault(prompts, {})
    if (donor_count, seed) not in cached:
        donors = [
            np.random.default_rng(compute_key((seed, key))).permutation(donor_count)[copy_index % donor_count]
            for key, copy_index in get_prompt_keys(prompts)
        ]
        cached[donor_count, seed] = np.array(donors)
    return cached[donor_count, seed]


def _require_positions(index: TokenIndex, position_count: int) -> None:
    if (index.row == NEW_TOKEN).any():
        raise ValueError('donors has no values for generated tokens. Pass during="prompt".')
    if len(unequal := np.flatnonzero(index.prompts.lengths != position_count)):
        raise ValueError(
            f"donors has {position_count} positions, but prompt {unequal[0]} has "
            f"{index.prompts.lengths[unequal[0]]} tokens. Pass one row for each donor, as tlp.extract gives."
        )
