"""The logistic solver's preconditioner: the inverse of (curvature between classes) x (covariance of the rows)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from tl_probing.numerics.matmul import compute_row_products, compute_weighted_row_sums
from tl_probing.numerics.principal_axes import decompose_covariance, estimate_top_axes
from tl_probing.probes.solvers.lbfgs import PerProblem, Preconditioner

_MAX_RANK = 96
_SAMPLE_ROWS_PER_AXIS = 8
_SIZE_PER_AXIS = 12
# Relative to the largest variance. A smaller value would lose the top axes to cancellation in float32.
_MIN_RESIDUAL_VARIANCE = 1e-4


@dataclass
class FeatureCovariance:
    """The covariance of a design matrix, in full or as its top principal axes and one variance for the rest.

    Attributes:
        variances: The variance along each principal axis, then 1 for the intercept.
        axes: The principal axes as rows, then the intercept's. None if the features are in that basis already.
        residual_variance: In the low-rank form, the mean variance of the other directions. None in the full form.
        features: In the low-rank form, the rows from which `convert_to_full_rank` computes the full form.
    """

    variances: Float[Tensor, " rank"]
    axes: Float[Tensor, "rank axis"] | None = None
    residual_variance: Float[Tensor, ""] | None = None
    features: Float[Tensor, "row axis"] | None = None

    @classmethod
    def from_features(cls, features: Float[Tensor, "row axis"]) -> FeatureCovariance:
        """Compute the full form from standardized rows with a last column of ones."""
        return cls(*_append_intercept_axis(*decompose_covariance(features[:, :-1])))

    @classmethod
    def estimate_low_rank(cls, features: Float[Tensor, "row axis"]) -> FeatureCovariance:
        """Estimate the low-rank form from a fixed random sample of the rows."""
        n_rows, width = len(features), features.shape[1] - 1
        rank = min(_MAX_RANK, min(n_rows, width) // _SIZE_PER_AXIS + 1)
        order = torch.randperm(n_rows, generator=torch.Generator().manual_seed(0), device="cpu")
        sample = features[:, :-1].index_select(0, order[: _SAMPLE_ROWS_PER_AXIS * rank].to(features.device))
        variances, axes = estimate_top_axes(sample, rank)
        residual = (sample.norm(dim=1).square().mean() - variances.sum()) / max(1, width - rank)
        # The floor also covers axes along which the sample is constant but other rows are not.
        residual = residual.maximum(_MIN_RESIDUAL_VARIANCE * variances[-1].clamp_min(1))
        return cls(*_append_intercept_axis(variances.maximum(residual), axes), residual, features)

    def convert_to_full_rank(self) -> None:
        """Replace the low-rank form in place, so that later solves on the same rows also use the full form."""
        assert self.features is not None
        vars(self).update(vars(self.from_features(self.features)))


def build_preconditioner(
    class_curvature: Float[Tensor, "problem output output"], covariance: FeatureCovariance, ridge: PerProblem
) -> Preconditioner:
    """Invert `class_curvature` x `covariance`, plus `ridge` for every weight but the intercepts."""
    eigenvalues, eigenvectors = class_curvature, None
    if class_curvature.shape[1] > 1:
        eigenvalues, eigenvectors = torch.linalg.eigh(class_curvature)
        largest = eigenvalues[:, -1:]
        # The loss is invariant to a constant added to all logits, so that null direction must not be amplified.
        eigenvalues = torch.cat([largest, eigenvalues[:, 1:].maximum(1e-5 * largest)], dim=1)[..., None]
    eigenvalues = eigenvalues.clamp_min(1e-12)
    curvatures = torch.addcmul(ridge, eigenvalues, covariance.variances)
    curvatures[..., -1:] = eigenvalues
    inverse, residual_inverse, axes = curvatures.reciprocal_(), None, covariance.axes
    if covariance.residual_variance is not None:
        residual_inverse = torch.addcmul(ridge, eigenvalues, covariance.residual_variance).reciprocal_()
        inverse -= residual_inverse

    def precondition(vectors: Tensor) -> Tensor:
        if eigenvectors is not None:
            vectors = eigenvectors.mT @ vectors
        if axes is None:
            result = vectors * inverse
        else:
            coordinates = compute_row_products(vectors.flatten(0, -2), axes)
            coordinates.view(*vectors.shape[:-1], -1).mul_(inverse)
            result = compute_weighted_row_sums(coordinates, axes).view_as(vectors)
        if residual_inverse is not None:
            result.addcmul_(vectors, residual_inverse)
        return result if eigenvectors is None else eigenvectors @ result

    return precondition


def _append_intercept_axis(variances: Float[Tensor, " rank"], axes: Float[Tensor, "d rank"]) -> tuple[Tensor, Tensor]:
    return F.pad(variances, (0, 1), value=1.0), torch.block_diag(axes.T, axes.new_ones(1, 1))
