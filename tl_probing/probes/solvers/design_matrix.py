"""The design matrix that all probes fitted on the same rows share."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from tl_probing.numerics.matmul import linear
from tl_probing.numerics.moments import CHUNK_ROWS, compute_mean_and_scale, count_chunk_rows
from tl_probing.numerics.principal_axes import decompose_covariance
from tl_probing.numerics.rows import allocate_like
from tl_probing.probes.solvers.dual_newton import is_dual_newton_cheaper
from tl_probing.probes.solvers.preconditioner import FeatureCovariance

# Rotating the steps of one solve costs, per output, about as much as rotating this many rows.
_ROTATION_COST_IN_ROWS = 100
# Reading the rows from memory costs about as much as multiplying them by this many weight vectors.
_READ_COST_IN_OUTPUTS = 6
# The full covariance saves about this many iterations over the low-rank one. With two classes it saves
# fewer, because a low-rank solve also samples the Hessian.
_ITERATIONS_SAVED = 20
_MULTICLASS_ITERATIONS_SAVED = 80
# Below this many rows or dimensions, the full covariance is cheaper than the overhead of those iterations.
_MIN_LOW_RANK_SIZE = 128
_SAMPLE_ROWS_PER_DIMENSION = 5


@dataclass(frozen=True)
class DesignMatrix:
    """Standardized rows, optionally in the basis of their principal axes, with a last column of ones for the intercept.

    A rotation leaves an L2-penalized fit unchanged, and makes the covariance diagonal for the solver. With
    fewer rows than dimensions, it also reduces the problem to the span of the rows.

    Attributes:
        features: The transformed rows.
        covariance: The covariance of `features`. It is diagonal unless `axes` is None.
        axes: The principal axes as columns, or None if `features` is standardized but not rotated.
        mean: The mean of each input dimension.
        scale: The standard deviation of each input dimension.
        is_dual: Whether two-class problems are solved on the rows' Gram matrix, which leaves `covariance` unused.
    """

    features: Float[Tensor, "row axis"]
    covariance: FeatureCovariance
    axes: Float[Tensor, "d axis-1"] | None
    mean: Float[Tensor, " d"]
    scale: Float[Tensor, " d"]
    is_dual: bool = False

    @classmethod
    def from_rows(cls, x: Float[Tensor, "row d"], order: np.ndarray | None = None) -> DesignMatrix:
        """Standardize `x`, permute its rows by `order`, and rotate it onto its principal axes."""
        features, mean, scale = _standardize(x, order)
        variances, axes = decompose_covariance(features[:, :-1])
        # In place: the last columns hold the rotated rows, so that the intercept's column stays last.
        rotated = features[:, -len(variances) - 1 :]
        for source, destination in zip(features.split(CHUNK_ROWS), rotated.split(CHUNK_ROWS), strict=True):
            destination[:, :-1] = linear(source[:, :-1], axes.T)
        return cls(rotated.contiguous(), FeatureCovariance(F.pad(variances, (0, 1), value=1.0)), axes, mean, scale)

    @classmethod
    def build_for_solver(
        cls,
        x: Float[Tensor, "row d"],
        n_outputs: int,
        order: np.ndarray | None = None,
        approximate_axes: bool = False,
        is_multiclass: bool = False,
    ) -> DesignMatrix:
        """Build the cheapest design matrix for a solve. The choice affects only the speed, not the optimum.

        Args:
            x: The `[row, d]` activations.
            n_outputs: The total number of weight vectors that will be solved for.
            order: A permutation to apply to the rows.
            approximate_axes: Allow the full covariance to be estimated from the first rows.
            is_multiclass: Whether the problems have more than two classes.
        """
        n_rows, width = x.shape
        if not is_multiclass and is_dual_newton_cheaper(x, n_outputs):
            features, mean, scale = _standardize(x, order)
            return cls(features, FeatureCovariance(features.new_ones(width + 1)), None, mean, scale, is_dual=True)
        iterations_saved = _MULTICLASS_ITERATIONS_SAVED if is_multiclass else _ITERATIONS_SAVED
        is_low_rank = (
            min(n_rows, width) >= _MIN_LOW_RANK_SIZE
            and estimate_decomposition_cost(n_rows, width, n_outputs) > iterations_saved
        )
        if not is_low_rank and n_rows <= max(4 * width, _ROTATION_COST_IN_ROWS * n_outputs):
            return cls.from_rows(x, order)
        features, mean, scale = _standardize(x, order)
        if is_low_rank:
            return cls(features, FeatureCovariance.estimate_low_rank(features), None, mean, scale)
        sample = features[: max(CHUNK_ROWS, _SAMPLE_ROWS_PER_DIMENSION * width)] if approximate_axes else features
        return cls(features, FeatureCovariance.from_features(sample), None, mean, scale)

    def to_input_units(
        self, weights: Float[Tensor, "output axis"]
    ) -> tuple[Float[np.ndarray, "output d"], Float[np.ndarray, " output"]]:
        """Convert solver weights to float64 coefficients and intercepts for the untransformed activations."""
        standardized = weights[:, :-1] if self.axes is None else weights[:, :-1] @ self.axes.T
        coefficients = (standardized / self.scale).cpu().double()
        intercepts = weights[:, -1].cpu().double() - coefficients @ self.mean.cpu().double()
        return coefficients.numpy(), intercepts.numpy()


def estimate_decomposition_cost(n_rows: int, width: int, n_outputs: int) -> float:
    """Estimate the cost of the full covariance and its axes, in solver iterations for `n_outputs` weight vectors."""
    size = min(n_rows, width)
    decomposition = (1.25 if n_rows > width else 8) * n_rows * width * size + 10 * size**3
    return decomposition / (4 * n_rows * width * (n_outputs + _READ_COST_IN_OUTPUTS))


def _standardize(x: Float[Tensor, "row d"], order: np.ndarray | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the standardized rows in `order` with a last column of ones, their mean, and their scale."""
    mean, scale = compute_mean_and_scale(x)
    features = allocate_like(x, len(x), x.shape[1] + 1)
    features[:, -1] = 1
    indices = None if order is None else torch.tensor(order, device=x.device)
    chunk_rows = count_chunk_rows(x)
    for start in range(0, len(x), chunk_rows):
        chunk = slice(start, start + chunk_rows)
        rows = x[chunk] if indices is None else x.index_select(0, indices[chunk])
        torch.sub(rows, mean, out=features[chunk, :-1]).div_(scale)
    return features, mean, scale
