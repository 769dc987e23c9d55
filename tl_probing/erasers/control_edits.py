"""Control edits for an eraser: one of equal rank, one of equal norm, and one that restores the label."""

import copy

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.erasers.eraser import Eraser
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.token_hook import TokenIndex

_BASE_VECTOR_COUNT = 251


def make_random_projection(like: Eraser, seed: int) -> Eraser:
    """Build an eraser of a uniformly random subspace, with the rank and the mean of `like`."""
    directions = torch.randn(like.reads.shape, generator=torch.Generator().manual_seed(seed)).to(like.mean)
    return Eraser.orthogonal(like.mean, directions, "random projection", like.provenance)


class _PerTokenEdit(Edit):
    """An edit that depends on each row's index among its hook's tokens, independently of batching."""

    _token_rows: Int[np.ndarray, " row"]

    def __init__(self, eraser: Eraser) -> None:
        self.eraser = eraser
        self.width = eraser.width
        self.provenance = eraser.provenance

    def for_place(self, place: TokenIndex) -> Edit:
        bound = copy.copy(self)
        bound._token_rows = place.row
        return bound


class MatchedNoise(_PerTokenEdit):
    """Moves each token exactly as far as `eraser` would, in a Gaussian direction that differs between tokens."""

    def __init__(self, eraser: Eraser, seed: int) -> None:
        super().__init__(eraser)
        self.seed = seed

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        directions = torch.nn.functional.normalize(self._sample_directions(x.shape[1]).to(x))
        return x + (self.eraser(x) - x).norm(dim=1, keepdim=True) * directions

    def _sample_directions(self, width: int) -> Float[Tensor, "row d"]:
        """Combine a few base vectors with many sign patterns: uncorrelated between tokens, without storing all."""
        pattern, vector = np.divmod(self._token_rows, _BASE_VECTOR_COUNT)
        rng = np.random.default_rng(self.seed)
        vectors = rng.standard_normal((_BASE_VECTOR_COUNT, width), dtype=np.float32)
        signs = np.where(rng.random((pattern.max() + 1, width)) < 0.5, np.float32(-1), np.float32(1))
        return torch.from_numpy(vectors[vector] * signs[pattern])


class RestoreLabel(_PerTokenEdit):
    """Erases, then adds back what `eraser` removes from the mean of each token's class, restoring only the label.

    `codes` has each token's row in `class_means`, or -1 for a class without one, to which nothing is added.
    """

    def __init__(
        self, eraser: Eraser, class_means: Float[Tensor, "classes d"], codes: Int[np.ndarray, " token"]
    ) -> None:
        super().__init__(eraser)
        self.class_offsets = torch.nn.functional.pad(class_means - eraser(class_means), (0, 0, 0, 1))
        self.codes = codes

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        return self.eraser(x) + self.class_offsets[self.codes[self._token_rows]]
