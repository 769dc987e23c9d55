"""A preconditioner for two-class problems: their Hessians, estimated from rows near the decision boundary."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.numerics.matmul import compute_row_products, compute_weighted_row_sums
from tl_probing.numerics.moments import add_upper_gram
from tl_probing.probes.solvers.cholesky import factor_cholesky, solve_cholesky
from tl_probing.probes.solvers.lbfgs import PerProblem
from tl_probing.probes.solvers.preconditioner import FeatureCovariance

# The elements of the sample's Gram matrix for each row of the features. It then costs about five iterations.
_GRAM_ELEMENTS_PER_ROW = 120
_MIN_SAMPLE_ROWS = 400
_OMITTED_CURVATURE_FRACTION = 0.2
_MIN_RELATIVE_SHIFT = 1e-5


def can_sample_hessians(covariance: FeatureCovariance, n_problems: int, n_outputs: int) -> bool:
    """Return whether these are two-class problems with a low-rank covariance, and few enough to factor each Hessian."""
    if n_outputs > 1 or covariance.features is None:
        return False
    # The Cholesky factors must be smaller than the features.
    return n_problems <= max(1, covariance.features.shape[1] // _GRAM_ELEMENTS_PER_ROW)


class SampledHessian:
    """Multiplies vectors by the inverse of each problem's estimated Hessian. All problems share one sample of rows.

    Args:
        features: The `[row, axis]` design matrix.
        curvatures: `[problem, row]` second derivatives of the loss with respect to each row's logit.
        ridge: Each problem's L2 penalty.
    """

    def __init__(
        self, features: Float[Tensor, "row axis"], curvatures: Float[Tensor, "problem row"], ridge: PerProblem
    ) -> None:
        n_rows, width = features.shape
        budget = _GRAM_ELEMENTS_PER_ROW * n_rows
        sample_size = min(n_rows, max(_MIN_SAMPLE_ROWS, int(budget**0.5), budget // (width * len(curvatures))))
        indices, inclusion = _sample_by_priority(F.normalize(curvatures, p=1, eps=1e-30).sum(0), sample_size)
        self._sample = features.index_select(0, indices)
        self._scales = (curvatures / inclusion).index_select(1, indices).sqrt_()
        self._is_wide = sample_size < width

        size = min(sample_size, width)
        grams = features.new_zeros(len(curvatures), size, size)
        if self._is_wide:
            add_upper_gram(grams[0], self._sample.T)
            grams[1:] = grams[0]
            grams.mul_(self._scales[:, None]).mul_(self._scales[..., None])
        else:
            for gram, scales in zip(grams, self._scales, strict=True):
                add_upper_gram(gram, self._sample * scales[:, None])
        # The shift stands for the omitted rows, and keeps the condition number within float32's precision.
        diagonals = grams.diagonal(dim1=1, dim2=2)
        shift = ridge[:, 0] + _OMITTED_CURVATURE_FRACTION * (curvatures * (1 - inclusion)).sum(1, keepdim=True)
        self._shift = shift.maximum(_MIN_RELATIVE_SHIFT * diagonals.sum(1, keepdim=True))
        diagonals.add_(self._shift)
        # As transposes, the factors keep their layout when `select` indexes them.
        self._upper = factor_cholesky(grams).mT

    def __call__(self, vectors: Float[Tensor, "... problem 1 axis"]) -> Float[Tensor, "... problem 1 axis"]:
        stacked = vectors.reshape(-1, len(self._scales), vectors.shape[-1])
        if not self._is_wide:
            return self._solve(stacked).reshape_as(vectors)
        # By the Woodbury identity, only the sample's `[row, row]` Gram matrix is inverted.
        products = compute_row_products(stacked.flatten(0, 1), self._sample).view(*stacked.shape[:2], -1)
        coefficients = self._solve(products.mul_(self._scales)).mul_(self._scales)
        correction = compute_weighted_row_sums(coefficients.flatten(0, 1), self._sample).view_as(stacked)
        return (stacked - correction).div_(self._shift).view_as(vectors)

    def select(self, indices: Int[Tensor, " selected"]) -> None:
        """Discard all problems but those at `indices`."""
        self._scales, self._shift, self._upper = (
            tensor[indices] for tensor in (self._scales, self._shift, self._upper)
        )

    def _solve(self, vectors: Float[Tensor, "vector problem size"]) -> Float[Tensor, "vector problem size"]:
        return solve_cholesky(self._upper.mT, vectors.permute(1, 2, 0)).permute(2, 0, 1).contiguous()


def _sample_by_priority(
    weights: Float[Tensor, " row"], count: int
) -> tuple[Int[Tensor, " count"], Float[Tensor, " row"]]:
    """Return `count` row indices, and each row's probability of inclusion (Duffield et al. 2007). The seed is fixed."""
    weights = weights.clamp_min(1e-20)
    uniform = 1 - torch.rand(len(weights), generator=torch.Generator().manual_seed(0), device="cpu")
    priorities, indices = F.pad(weights / uniform.to(weights), (0, 1)).topk(count + 1)
    return indices[:-1], (weights / priorities[-1]).clamp_max_(1)
