"""Ridge regressions on one matrix, for several targets, penalties and folds, from the smaller of its Gram matrices."""

from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_probing.numerics.moments import CHUNK_ROWS, compute_gram, compute_mean_and_scale
from tl_probing.probes.solvers.cholesky import MAX_FLOAT32_CONDITION_NUMBER, factor_cholesky, solve_cholesky

# An eigendecomposition, which serves every penalty, costs about as much as this many Cholesky factorizations.
_MAX_FACTORIZATIONS = 16
_MIN_ALPHA_IN_ROUNDING_ERRORS = 1e6
_REFINEMENT_STEPS = 4


class RidgeSolver:
    """Minimizes `sum((target - prediction)^2) + alpha * |weights|^2` on standardized rows, with a free intercept.

    Args:
        x: `[row, d]` activations.
        targets: `[target, row]` values, whose dtype is that of the computation.

    Attributes:
        mean: The mean of each dimension of `x`.
    """

    def __init__(self, x: Float[Tensor, "row d"], targets: Float[Tensor, "target row"]) -> None:
        self._x = x
        self._targets = targets
        self.mean, self._scale = (statistic.to(targets) for statistic in compute_mean_and_scale(x))
        self._is_wide = len(x) <= x.shape[1]
        if self._is_wide:
            self._features = self._standardize(x)
            self._gram = compute_gram(self._features.T.split(CHUNK_ROWS))
        else:
            self._gram = self._compute_moments(torch.arange(len(x), device=x.device))

    def solve(
        self, alphas: Sequence[float], held_out: Bool[Tensor, " row"]
    ) -> tuple[Float[Tensor, "alpha target d"], Float[Tensor, "alpha target"]]:
        """Fit the rows that are not `held_out`. Return the coefficients in the units of `x`, and the intercepts."""
        train = (~held_out).nonzero()[:, 0]
        target_means = self._targets[:, train].mean(1)
        if self._is_wide:
            gram = self._gram[train[:, None], train]
            gram -= gram.mean(0)
            gram -= gram.mean(1, keepdim=True)
            dual = _solve_shifted_systems(gram, self._targets[:, train] - target_means[:, None], alphas)
            coefficients = dual.new_zeros(*dual.shape[:2], len(held_out))
            # Coefficients that sum to zero give the same weights from centered and from uncentered rows.
            coefficients[..., train] = dual - dual.mean(2, keepdim=True)
            weights = coefficients @ self._features
            feature_means = (~held_out).to(gram) @ self._features / len(train)
        else:
            moments = self._gram
            if len(train) < len(held_out):
                moments = moments - self._compute_moments(held_out.nonzero()[:, 0])
            width = len(self.mean)
            feature_means = moments[-1, :width] / len(train)
            centered = moments[:-1, :width].addr(moments[-1, :-1], feature_means, alpha=-1)
            weights = _solve_shifted_systems(centered[:width], centered[width:], alphas)
        coef = weights / self._scale
        return coef, target_means - weights @ feature_means - coef @ self.mean

    def _standardize(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        return x.to(self._targets, copy=True).sub_(self.mean).div_(self._scale)

    def _compute_moments(self, indices: Tensor) -> Tensor:
        """Compute the Gram matrix of these rows' standardized dimensions, their targets and a column of ones."""

        def build_chunks() -> Iterable[Tensor]:
            for chunk in indices.split(CHUNK_ROWS):
                columns = self._standardize(self._x[chunk]), self._targets.T[chunk], self.mean.new_ones(len(chunk), 1)
                yield torch.cat(columns, dim=1)

        return compute_gram(build_chunks())


def _solve_shifted_systems(
    gram: Float[Tensor, "size size"], right_sides: Float[Tensor, "target size"], alphas: Sequence[float]
) -> Float[Tensor, "alpha target size"]:
    """Solve `(gram + alpha * I) @ solution = right_side` for each of `alphas`. `gram` is positive semidefinite."""
    norm = float(gram.norm())
    rounding_error = torch.finfo(gram.dtype).eps * norm
    if len(alphas) > _MAX_FACTORIZATIONS or min(alphas) < _MIN_ALPHA_IN_ROUNDING_ERRORS * rounding_error:
        eigenvalues, axes = torch.linalg.eigh(gram)
        inverses = (eigenvalues + gram.new_tensor(alphas)[:, None, None]).reciprocal_()
        # The null space has no effect on the weights, but a tiny alpha would amplify its rounding errors.
        return (right_sides @ axes * inverses.where(eigenvalues > 4 * rounding_error, 0)) @ axes.T
    solutions = []
    for alpha in alphas:
        system = gram.to(torch.float32 if norm < MAX_FLOAT32_CONDITION_NUMBER * alpha else gram.dtype, copy=True)
        system.diagonal().add_(alpha)
        factor = factor_cholesky(system)
        # Iterative refinement recovers the precision that a float32 factor lacks.
        solution = torch.zeros_like(right_sides)
        for _ in range(_REFINEMENT_STEPS):
            residuals = right_sides - solution.addmm(solution, gram, beta=alpha)
            solution += solve_cholesky(factor, residuals.T.to(factor.dtype)).T
        solutions.append(solution)
    return torch.stack(solutions)
