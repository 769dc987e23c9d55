"""Two-class logistic regressions on few rows, by Newton's method on the rows' Gram matrix.

The weights are a combination of the rows, so after one product no iteration depends on the width.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from torch.linalg import vecdot

from tl_probing.numerics.moments import compute_gram, get_widest_float
from tl_probing.probes.solvers.cholesky import MAX_FLOAT32_CONDITION_NUMBER, factor_cholesky, solve_cholesky
from tl_probing.probes.solvers.lbfgs import Solution

type RowValues = Float[Tensor, "problem row"]

_MAX_ROWS = 1024
# For one problem, L-BFGS is as fast at this size of the Gram matrix. It gains more from a batch of problems.
_MAX_GRAM_ELEMENTS_PER_DIMENSION = 128
_MAX_GRAM_ELEMENTS_PER_BATCH = 1 << 24
# Separable rows need steps far longer than Newton's. The step size 0 keeps the objective from increasing.
_STEP_SIZES = (1, 1.25, 1.6, 2, 3, 5, 0.7, 0.4, 0.1, 0.01, 0)


def is_dual_newton_cheaper(x: Float[Tensor, "row d"], n_problems: int) -> bool:
    if get_widest_float(x.device) != torch.float64:
        return False
    n_rows, width = x.shape
    cost = n_rows**2 * n_problems ** (1 / 3)
    return n_rows <= min(width, _MAX_ROWS) and cost <= _MAX_GRAM_ELEMENTS_PER_DIMENSION * width


def solve_dual_newton(
    features: Float[Tensor, "row axis"],
    labels: Int[Tensor, "problem row"],
    loss_weights: RowValues,
    *,
    tol: float,
    max_iter: int,
) -> Solution:
    """Minimize `sum(loss_weights * log_loss) + |weights|^2 / 2` for each problem.

    The last column of `features` is the intercept's, which is not penalized. The other arguments and the result are
    those of `solve_logistic`.
    """
    # In float32 the Gram matrix of linearly dependent rows is indefinite, and the objective then has no minimum.
    rows = features[:, :-1].double()
    gram = compute_gram([rows.T])
    batch_size = max(1, _MAX_GRAM_ELEMENTS_PER_BATCH // gram.numel())
    batches = zip((1 - 2 * labels).to(gram).split(batch_size), loss_weights.to(gram).split(batch_size), strict=True)
    results = [_minimize(gram, *batch, tol, max_iter) for batch in batches]
    coefficients, intercepts, converged, n_iter = (torch.cat(column) for column in zip(*results, strict=True))
    return Solution(torch.cat([coefficients @ rows, intercepts], dim=1)[:, None].to(features), converged, n_iter)


def _minimize(
    gram: Float[Tensor, "row row"], signs: RowValues, loss_weights: RowValues, tol: float, max_iter: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the rows' coefficients, the intercept, the convergence flag and the iteration count of each problem.

    `signs` is 1 for the first class and -1 for the second.
    """
    # The factorization only gives the direction, so float32 suffices unless the system is ill-conditioned.
    is_well_conditioned = loss_weights.max() * gram.trace() / 4 < MAX_FLOAT32_CONDITION_NUMBER
    system_gram = gram.float() if is_well_conditioned else gram
    coefficients, projections = torch.zeros_like(signs), torch.zeros_like(signs)
    intercepts = signs.new_zeros(len(signs), 1)
    min_objective = 1e-6 * loss_weights.sum(1)
    step_sizes = gram.new_tensor(_STEP_SIZES)[:, None]
    active = torch.arange(len(signs), device=signs.device)
    solution = (
        torch.empty_like(coefficients),
        torch.empty_like(intercepts),
        torch.empty_like(active, dtype=torch.bool),
        torch.empty_like(active),
    )
    for iteration in range(1, max_iter + 1):
        margins = (projections + intercepts).mul_(signs)
        # The probability of the incorrect class: that of the correct one would round to 1.
        probabilities = margins.clamp(-40, 40).sigmoid_()
        weighted = loss_weights * probabilities
        curvatures = (1 - probabilities).clamp_min_(1e-7).mul_(weighted)
        residuals = coefficients.addcmul(weighted, signs)
        step, intercept_step = _compute_newton_step(system_gram, coefficients, residuals, curvatures)

        projection_step = step @ gram
        logit_step = projection_step + intercept_step
        losses = vecdot(F.softplus(margins.addcmul(step_sizes[..., None], signs * logit_step)), loss_weights)
        quadratic_term = vecdot(step, projection_step)
        changes = losses.addcmul(step_sizes, vecdot(step, projections).addcmul(step_sizes, quadratic_term, value=0.5))
        step_size = step_sizes[changes.nan_to_num_(torch.inf).argmin(0)]

        # Newton's decrement, as a sum of squares that has no cancellation.
        decrement = vecdot(curvatures, logit_step.square_()).add_(quadratic_term.abs_())
        objective = losses[-1].add(vecdot(coefficients, projections), alpha=0.5)
        converged = decrement <= tol * objective.maximum(min_objective)
        coefficients.addcmul_(step_size, step.nan_to_num_())
        projections.addcmul_(step_size, projection_step.nan_to_num_())
        intercepts.addcmul_(step_size, intercept_step.nan_to_num_())
        is_done = converged | (step_size[:, 0] == 0)
        if iteration == max_iter or is_done.any():
            for column, values in zip(solution, (coefficients, intercepts, converged, iteration), strict=True):
                column[active] = values
            remaining = (~is_done).nonzero()[:, 0]
            if not len(remaining):
                break
            state = (active, signs, loss_weights, min_objective, coefficients, projections, intercepts)
            active, signs, loss_weights, min_objective, coefficients, projections, intercepts = (
                tensor[remaining] for tensor in state
            )
    return solution


def _compute_newton_step(
    gram: Float[Tensor, "row row"], coefficients: RowValues, residuals: RowValues, curvatures: RowValues
) -> tuple[RowValues, Float[Tensor, "problem 1"]]:
    """Solve `(gram + diag(1 / curvatures)) @ step + intercept_step = -residuals / curvatures`, in the dtype of `gram`.

    At the optimal intercept, the coefficients sum to zero.
    """
    # Held-out rows have no curvature.
    diagonal = curvatures.clamp_min(1e-24).reciprocal_()
    system = gram.repeat(len(curvatures), 1, 1)
    system.diagonal(dim1=1, dim2=2).add_(diagonal)
    factor = factor_cholesky(system)
    right_sides = torch.stack([diagonal.mul_(residuals).neg_(), torch.ones_like(diagonal)], dim=2).to(gram.dtype)
    step, response = solve_cholesky(factor, right_sides).to(residuals.dtype).unbind(2)
    intercept_step = (coefficients + step).sum(1, keepdim=True) / response.sum(1, keepdim=True)
    return step.addcmul(response, intercept_step, value=-1), intercept_step
