"""Regression of node means on several graphs' layouts at once.

Graphs with common edges have correlated layouts, so a regression on one layout alone also picks up the others.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.linalg import null_space

from tl_probing.graphs.geometry.bases import RANK_TOLERANCE

type Modes = Float[np.ndarray, "node mode"]
type Scores = Float[np.ndarray, "node d"]


class JointRegression:
    """The least-squares fit of node means to the `tested` layouts, with the mean and the `covariates` partialled out.

    The null distributions take the residuals of different nodes as independent draws from one Gaussian, of any
    covariance. A rotation over nodes then leaves their distribution unchanged.

    Attributes:
        is_identified: False if a layout is a linear combination of the others.
    """

    def __init__(self, tested: Sequence[Modes], covariates: Sequence[Modes], draw_count: int, seed: int) -> None:
        self._widths = [modes.shape[1] for modes in tested]
        self._mode_count = sum(self._widths)
        self._draw_count = draw_count
        free_basis = null_space(np.column_stack([np.ones(len(tested[0])), *covariates]).T, rcond=RANK_TOLERANCE)
        left, singular_values, right = np.linalg.svd(free_basis.T @ np.hstack(tested))
        self.is_identified = bool((singular_values > RANK_TOLERANCE).sum() == self._mode_count)
        # The first `_mode_count` rows span the tested layouts, and the remaining rows the residuals.
        self._basis = (free_basis @ left).T
        if self.is_identified:
            self._to_coefficients = right.T / singular_values
        # Equal seeds give all sites the same rotations, which a maximum statistic requires.
        rng = np.random.default_rng(seed)
        self._rotations = _sample_orthonormal_rows(rng, draw_count, self._mode_count, len(self._basis))
        self._noise_rotations = _sample_orthonormal_rows(
            rng, draw_count, self._mode_count, len(self._basis) - self._mode_count
        )

    def sample_partial_r2(self, scores: Scores) -> Float[np.ndarray, " draw"]:
        """Return the fraction of the variance left by the covariates that the tested layouts explain, then its null."""
        rows = self._basis @ scores
        total = (rows**2).sum()
        if not self.is_identified or self._rotations is None or total <= RANK_TOLERANCE**2 * (scores**2).sum():
            return np.full(1 + self._draw_count, np.nan)
        return (
            np.append((rows[: self._mode_count] ** 2).sum(), ((self._rotations @ rows) ** 2).sum(axis=(1, 2))) / total
        )

    def sample_angles(self, scores: Scores) -> Float[np.ndarray, "draw angle"]:
        """Return the angles between two tested layouts' coefficients, then those of a shared plane with equal noise.

        The null is NaN if there are fewer residual degrees of freedom than coefficients.
        """
        angles = np.full((1 + self._draw_count, min(self._widths)), np.nan)
        if not self.is_identified:
            return angles
        fitted, residuals = np.split(self._basis @ scores, [self._mode_count])
        draws = fitted[None]
        if self._noise_rotations is not None:
            plane = _fit_shared_plane(fitted, residuals, max(self._widths))
            draws = np.concatenate([draws, plane + self._noise_rotations @ residuals])
        blocks = np.split(self._to_coefficients @ draws, self._widths[:1], axis=1)
        angles[: len(draws)] = _compute_angles(blocks, RANK_TOLERANCE * float(np.linalg.norm(scores)))
        return angles


def _sample_orthonormal_rows(
    rng: np.random.Generator, draw_count: int, row_count: int, width: int
) -> Float[np.ndarray, "draw row width"] | None:
    """Sample uniformly from the matrices with orthonormal rows. There are none if `row_count` exceeds `width`."""
    if row_count > width:
        return None
    orthonormal, triangular = np.linalg.qr(rng.normal(size=(draw_count, width, row_count)))
    return orthonormal.mT * np.sign(np.diagonal(triangular, axis1=1, axis2=2))[..., None]


def _fit_shared_plane(fitted: np.ndarray, residuals: np.ndarray, rank: int) -> np.ndarray:
    """Return the best approximation of `fitted` with the given rank, less the variance that noise adds to it."""
    left, singular_values, right = np.linalg.svd(fitted, full_matrices=False)
    noise_variance = (residuals**2).sum() / len(residuals)
    signal = np.sqrt((singular_values[:rank] ** 2 - noise_variance).clip(min=0))
    return (left[:, :rank] * signal) @ right[:rank]


def _compute_angles(blocks: Sequence[np.ndarray], tolerance: float) -> Float[np.ndarray, "draw angle"]:
    bases = []
    is_full_rank = np.ones(len(blocks[0]), dtype=bool)
    for block in blocks:
        _, singular_values, basis = np.linalg.svd(block, full_matrices=False)
        is_full_rank &= (singular_values > tolerance).sum(axis=-1) == block.shape[1]
        bases.append(basis)
    if not is_full_rank.any():
        return np.full((len(is_full_rank), 1), np.nan)
    cosines = np.linalg.svd(bases[0] @ bases[1].mT, compute_uv=False)
    return np.where(is_full_rank[:, None], np.degrees(np.arccos(cosines.clip(max=1))), np.nan)
