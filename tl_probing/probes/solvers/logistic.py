"""Many L2-penalized logistic regressions on one matrix, solved together.

Folds, penalties, a task and its control are all columns of the same two matrix products. The method is
L-BFGS, preconditioned by (curvature between classes) x (covariance of the rows). Two classes on few rows use
Newton's method instead.
"""

from dataclasses import dataclass, fields, replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Real
from torch import Tensor

from tl_probing.numerics.matmul import compute_row_products, compute_weighted_row_sums
from tl_probing.probes.solvers.design_matrix import DesignMatrix, estimate_decomposition_cost
from tl_probing.probes.solvers.dual_newton import solve_dual_newton
from tl_probing.probes.solvers.lbfgs import (
    CurvatureHistory,
    PerProblem,
    Preconditioner,
    Solution,
    Weights,
    dot,
)
from tl_probing.probes.solvers.preconditioner import FeatureCovariance, build_preconditioner
from tl_probing.probes.solvers.sampled_hessian import SampledHessian, can_sample_hessians

_MAX_LINE_SEARCH_ITERATIONS = 20
_MAX_LOGITS_PER_BATCH = 1 << 24
# On a CPU, batches that stay in the cache are faster, unless they are too narrow for the matrix products.
_CACHED_LOGITS = 1 << 20
_MIN_OUTPUTS_PER_BATCH = 128
_MIN_SEQUENTIAL_PATH_ELEMENTS = 1 << 22
_HISTORY_SIZE_RANGE = (6, 24)
# In these first iterations the curvature changes quickly, and line searches often need several trials.
_INITIAL_ITERATIONS = 8
_PRECONDITIONER_INTERVAL = 4
# From zero weights, the initial iterations sample the Hessians only if the objective's relative decrease is small
# enough that the rows' curvatures are stable, but large enough that several iterations remain.
_MAX_DECREASE_TO_SAMPLE = 0.1
_MIN_TOLERANCES_TO_SAMPLE = 20
# Newton steps that rescale a warm start, before its Hessians are sampled.
_RESCALING_STEPS = 2
_SUBSPACE_DAMPING = 1e-4
# A low-rank solve that has cost twice as much as the full covariance, within this range, converts to that.
_LOW_RANK_ITERATION_RANGE = (150, 1000)
# How far the worst-case remaining decrease may exceed the tolerance.
_WORST_CASE_FACTOR = 20

type Logits = Float[Tensor, "problem output row"]


@torch.inference_mode()
def solve_logistic(
    design: DesignMatrix,
    labels: Int[Tensor, "problem row"],
    row_weights: Float[Tensor, "problem row"],
    C: Float[Tensor, " problem"],
    n_classes: int,
    *,
    tol: float,
    max_iter: int,
    start: Weights | None = None,
) -> Solution:
    """Minimize `C * sum(row_weights * log_loss) + |weights|^2 / 2` for each problem. Intercepts are not penalized.

    Args:
        design: The `[row, axis]` features that all problems share.
        labels: `[problem, row]` class indices.
        row_weights: `[problem, row]` loss weights. A weight of 0 holds a row out.
        C: `[problem]` inverse penalty strengths.
        n_classes: The number of classes. Two classes have one output, the log-odds of the second; more have one each.
        tol: A problem has converged when its estimated remaining decrease is below `tol` times its objective.
        max_iter: The maximum number of iterations.
        start: `[problem, output, axis]` initial weights for L-BFGS. Defaults to zeros.

    Returns:
        The `[problem, output, axis]` weights, and each problem's convergence flag and iteration count.
    """
    features = design.features
    if design.is_dual:
        return solve_dual_newton(features, labels, C[:, None] * row_weights, tol=tol, max_iter=max_iter)
    if start is None:
        start = features.new_zeros(len(labels), count_outputs(n_classes), features.shape[1])
    outputs_per_batch = _MAX_LOGITS_PER_BATCH // max(features.shape)
    if features.is_cpu:
        outputs_per_batch = min(outputs_per_batch, max(_MIN_OUTPUTS_PER_BATCH, _CACHED_LOGITS // len(features)))
    batch_size = max(1, outputs_per_batch // start.shape[1])
    batches = zip(*(tensor.split(batch_size) for tensor in (labels, row_weights, C, start)), strict=True)
    solutions = [_minimize(design, _ActiveProblems.from_arguments(design, *batch), tol, max_iter) for batch in batches]
    return Solution.concatenate(solutions)


def solve_logistic_path(
    design: DesignMatrix,
    labels: Int[Tensor, "problem row"],
    row_weights: Float[Tensor, "problem row"],
    penalties: Float[Tensor, " penalty"],
    n_classes: int,
    *,
    tol: float,
    max_iter: int,
) -> Solution:
    """Solve each problem at each `C` of the increasing `penalties`. The solutions are in `[penalty, problem]` order.

    The other arguments are those of `solve_logistic`.
    """
    features = design.features
    # Each solution identifies the rows near the next decision boundary, so the next sampled Hessians are accurate.
    # On a small matrix, one batch of all penalties is faster.
    is_sequential = features.numel() >= _MIN_SEQUENTIAL_PATH_ELEMENTS and can_sample_hessians(
        design.covariance, len(labels), count_outputs(n_classes)
    )
    solutions: list[Solution] = []
    for C in penalties.split(1 if is_sequential else len(penalties)):
        problems = labels.repeat(len(C), 1), row_weights.repeat(len(C), 1), C.repeat_interleave(len(labels))
        start = solutions[-1].weights if solutions else None
        solutions.append(solve_logistic(design, *problems, n_classes, tol=tol, max_iter=max_iter, start=start))
    return Solution.concatenate(solutions)


def count_outputs(n_classes: int) -> int:
    return 1 if n_classes == 2 else n_classes


def compute_logits(weights: Weights, features: Float[Tensor, "row axis"]) -> Logits:
    return compute_row_products(weights.flatten(0, 1), features).view(*weights.shape[:2], features.shape[0])


def compute_log_probabilities(logits: Float[Tensor, "... output row"]) -> Float[Tensor, "... classes row"]:
    if logits.shape[-2] == 1:
        return F.logsigmoid(torch.cat([-logits, logits], dim=-2))
    return logits.log_softmax(dim=-2)


def compute_weight_gradients(logit_gradients: Logits, features: Float[Tensor, "row axis"]) -> Weights:
    return compute_weighted_row_sums(logit_gradients.flatten(0, 1), features).view(*logit_gradients.shape[:2], -1)


@dataclass
class _ActiveProblems:
    """The problems that have not converged. Row weights sum to 1, and `ridge` is scaled to match.

    With two classes, `labels` is 1 for the first and -1 for the second, and a row's probability is that of the
    incorrect class: the correct one's would round to 1 in float32.
    """

    index: Int[Tensor, " problem"]
    labels: Real[Tensor, "problem 1 row"]
    row_weights: Float[Tensor, "problem 1 row"]
    ridge: Float[Tensor, "problem 1 axis"]
    weights: Weights
    logits: Logits

    @classmethod
    def from_arguments(
        cls, design: DesignMatrix, labels: Tensor, row_weights: Tensor, C: Tensor, start: Weights
    ) -> _ActiveProblems:
        total = row_weights.sum(1, keepdim=True)
        ridge = (1 / (C[:, None] * total)).repeat(1, start.shape[2])
        ridge[:, -1] = 0
        index = torch.arange(len(labels), device=labels.device)
        logits = compute_logits(start, design.features)
        labels = (1 - 2 * labels).to(start.dtype) if start.shape[1] == 1 else labels
        return cls(index, labels[:, None], (row_weights / total)[:, None], ridge[:, None], start.clone(), logits)

    def select(self, indices: Int[Tensor, " selected"]) -> _ActiveProblems:
        return _ActiveProblems(*(getattr(self, field.name)[indices] for field in fields(self)))

    def restart_from(self, start: Weights, features: Float[Tensor, "row axis"]) -> _ActiveProblems:
        index = torch.arange(len(start), device=start.device)
        return replace(self, index=index, weights=start, logits=compute_logits(start, features))

    def compute_probabilities(self, logits: Logits) -> Logits:
        if logits.shape[1] == 1:
            return (logits * self.labels).clamp_(-40, 40).sigmoid_()
        # Clamping keeps small probabilities from becoming denormal, which a CPU multiplies very slowly.
        odds = (logits - logits.amax(1, keepdim=True)).clamp_min_(-30).exp_()
        return odds.div_(odds.sum(1, keepdim=True))

    def compute_logit_gradients(self, probabilities: Logits) -> Logits:
        weighted = probabilities * self.row_weights
        if weighted.shape[1] == 1:
            return weighted.mul_(self.labels)
        # Use minus the sum of the other classes for the true class: p - 1 rounds to 0 in float32 when p is near 1.
        weighted.scatter_(1, self.labels, 0.0)
        return weighted.scatter_(1, self.labels, weighted.sum(1, keepdim=True).neg_())

    def compute_objective(self, probabilities: Logits) -> PerProblem:
        if probabilities.shape[1] == 1:
            log_likelihood = F.logsigmoid(-self.logits * self.labels)
        else:
            log_likelihood = probabilities.gather(1, self.labels).log_()
        return dot(self.weights, self.ridge * self.weights) / 2 - dot(self.row_weights, log_likelihood)

    def compute_row_curvatures(self, probabilities: Logits) -> Logits:
        """Compute the second derivative of the loss with respect to each logit."""
        return (1 - probabilities).mul_(probabilities).mul_(self.row_weights)

    def compute_class_curvature(self, probabilities: Logits) -> Float[Tensor, "problem output output"]:
        weighted = probabilities * self.row_weights
        products = weighted @ probabilities.mT
        if products.shape[1] == 1:
            return weighted.sum(2, keepdim=True) - products
        # Each row sums to zero, which gives the diagonal without the cancellation in p - p^2.
        products.diagonal(dim1=1, dim2=2).zero_()
        return torch.diag_embed(products.sum(2)) - products

    def build_preconditioner(self, probabilities: Logits, covariance: FeatureCovariance) -> Preconditioner:
        return build_preconditioner(self.compute_class_curvature(probabilities), covariance, self.ridge[..., :1])


def _minimize(design: DesignMatrix, active: _ActiveProblems, tol: float, max_iter: int) -> Solution:
    features, covariance = design.features, design.covariance
    converged = torch.zeros_like(active.index, dtype=torch.bool)
    start = active.weights.clone()
    solution = Solution(start.clone(), converged, torch.full_like(active.index, max_iter))
    # A longer history saves iterations, as long as it is much smaller than the features.
    history_size = int(np.clip(len(features) / (20 * active.weights.shape[:2].numel()), *_HISTORY_SIZE_RANGE))
    history = CurvatureHistory(active.weights, history_size)
    is_warm = can_sample_hessians(covariance, *start.shape[:2]) and bool(start.flatten(1).any(1).all())
    next_sample_iteration = 0 if is_warm else 1
    hessian: SampledHessian | None = None
    previous: tuple[Weights, Weights] | None = None
    probabilities = active.compute_probabilities(active.logits)
    logit_gradients = active.compute_logit_gradients(probabilities)
    for _ in range(_RESCALING_STEPS if is_warm else 0):
        rescaling = _compute_subspace_step(
            active, probabilities, torch.zeros_like(start), torch.zeros_like(active.logits)
        )
        _, probabilities, logit_gradients = _search_line(active, *rescaling, probabilities)
    objective = active.compute_objective(probabilities)
    for iteration in range(max_iter + 1):
        gradient = compute_weight_gradients(logit_gradients, features).addcmul_(active.ridge, active.weights)
        if previous is not None:
            step, previous_gradient = previous
            history.append(step, gradient - previous_gradient)
        if iteration < _INITIAL_ITERATIONS or iteration % _PRECONDITIONER_INTERVAL == 0:
            if _is_full_rank_cheaper(covariance, active, probabilities, iteration):
                covariance.convert_to_full_rank()
                # Restart: the stalled iterations may have saturated a few rows, which hides the remaining decrease.
                restarted = active.restart_from(start[active.index], features)
                weights, is_converged, n_iter = _minimize(design, restarted, tol, max_iter - iteration)
                for column, values in zip(solution, (weights, is_converged, n_iter + iteration), strict=True):
                    column[active.index] = values
                break
            if iteration >= next_sample_iteration and can_sample_hessians(covariance, *gradient.shape[:2]):
                previous_objective, objective = objective, active.compute_objective(probabilities)
                decrease = float((previous_objective / objective.clamp_min(1e-6)).mean()) - 1
                is_stable = _MIN_TOLERANCES_TO_SAMPLE * tol < decrease < _MAX_DECREASE_TO_SAMPLE
                if is_stable or not 0 < iteration <= _INITIAL_ITERATIONS:
                    next_sample_iteration = 2 * iteration + _INITIAL_ITERATIONS
                    curvatures = active.compute_row_curvatures(probabilities)[:, 0]
                    hessian = SampledHessian(features, curvatures, active.ridge[..., :1])
                    history = CurvatureHistory(active.weights, history_size)
            precondition = hessian or active.build_preconditioner(probabilities, covariance)
        direction = history.compute_direction(gradient, precondition)
        slope = dot(gradient, direction)

        # The objective only decreases, so an outdated value suffices to rule out convergence.
        if iteration == max_iter or (slope >= -tol * objective.clamp_min(1e-6)).any():
            objective = active.compute_objective(probabilities)
            is_done = _check_convergence(
                active, probabilities, covariance, gradient, slope, tol * objective.clamp_min(1e-6)
            )
            remaining = (~is_done).nonzero()[:, 0]
            if iteration == max_iter or len(remaining) < len(is_done):
                solution.weights[active.index] = active.weights
                solution.converged[active.index] = is_done
                solution.n_iter[active.index] = torch.full_like(active.index, iteration)
                if iteration == max_iter or not len(remaining):
                    break
                active = active.select(remaining)
                history.select(remaining)
                gradient, direction, slope, probabilities, objective = (
                    tensor[remaining] for tensor in (gradient, direction, slope, probabilities, objective)
                )
                if hessian is not None:
                    hessian.select(remaining)
                precondition = hessian or active.build_preconditioner(probabilities, covariance)

        logit_change = compute_logits(direction, features)
        if can_sample_hessians(covariance, *gradient.shape[:2]):
            direction, logit_change, slope = _compute_subspace_step(active, probabilities, direction, logit_change)
        step, probabilities, logit_gradients = _search_line(active, direction, logit_change, slope, probabilities)
        previous = (step, gradient)
    return solution


def _is_full_rank_cheaper(
    covariance: FeatureCovariance, active: _ActiveProblems, probabilities: Logits, iteration: int
) -> bool:
    """Return whether a low-rank solve has taken, or is expected to take, longer than the full decomposition would."""
    if covariance.features is None or covariance.residual_variance is None:
        return False
    n_rows, width = covariance.features.shape
    cost = estimate_decomposition_cost(n_rows, width, active.weights.shape[:2].numel())
    if iteration == _INITIAL_ITERATIONS:
        # With a weak penalty, the iteration count can grow as the square root of this condition number.
        curvature = active.compute_class_curvature(probabilities).amax((1, 2)) * covariance.residual_variance
        return float((curvature / active.ridge[:, 0, 0]).max()) ** 0.5 > cost
    return iteration >= np.clip(2 * cost, *_LOW_RANK_ITERATION_RANGE)


def _check_convergence(
    active: _ActiveProblems,
    probabilities: Logits,
    covariance: FeatureCovariance,
    gradient: Weights,
    slope: PerProblem,
    threshold: PerProblem,
) -> Bool[Tensor, " problem"]:
    """Return whether each problem's estimated remaining decrease, `-slope`, is below `threshold`."""
    # The preconditioner can overstate the curvature of some directions, and so understate the decrease.
    if covariance.residual_variance is None:
        fraction = _estimate_min_curvature_fraction(active, probabilities, len(covariance.variances))
        worst_case = replace(covariance, variances=fraction * covariance.variances)
    else:
        # The smallest variances are unknown, so only the penalty's curvature is certain.
        worst_case = FeatureCovariance(gradient.new_zeros(gradient.shape[2]))
    decrease = dot(gradient, active.build_preconditioner(probabilities, worst_case)(gradient))
    return ((slope.abs() <= threshold) & (decrease <= _WORST_CASE_FACTOR * threshold)).flatten()


def _estimate_min_curvature_fraction(active: _ActiveProblems, probabilities: Logits, rank: int) -> PerProblem:
    """Estimate the loss's smallest curvature along any direction, as a fraction of the preconditioner's.

    A few rows can hold most of the curvature, as duplicates with conflicting labels do. Only the others act on the
    directions that those rows do not span, so the `rank` rows with the most curvature are left out.
    """
    curvatures = active.compute_row_curvatures(probabilities).sum(1, keepdim=True)
    smallest = curvatures.topk(max(0, curvatures.shape[2] - rank), largest=False, sorted=False).values
    return smallest.sum(2, keepdim=True) / curvatures.sum(2, keepdim=True).clamp_min(1e-30)


def _compute_subspace_step(
    active: _ActiveProblems, probabilities: Logits, direction: Weights, logit_change: Logits
) -> tuple[Weights, Logits, PerProblem]:
    """Return a two-class Newton step in the span of `direction`, the weights and the intercept.

    Nearly separable rows need the weights rescaled, for which a sampled Hessian is least accurate. The logits of the
    two extra vectors need no matrix product.

    Returns:
        The step, its change of the logits, and the objective's slope along it.
    """
    basis = torch.cat([direction, active.weights, active.ridge == 0], dim=1)
    changes = torch.cat([logit_change, active.logits, torch.ones_like(logit_change)], dim=1)
    hessian = (changes * active.compute_row_curvatures(probabilities)).bmm(changes.mT)
    penalized = basis * active.ridge
    hessian.baddbmm_(penalized, basis.mT)
    gradient = active.compute_logit_gradients(probabilities).bmm(changes.mT).baddbmm_(active.weights, penalized.mT)
    # The vectors can be zero or collinear.
    hessian.diagonal(dim1=1, dim2=2).mul_(1 + _SUBSPACE_DAMPING).add_(1e-30)
    coefficients = torch.linalg.solve_ex(hessian, gradient.mT)[0].mT.neg_()
    return coefficients.bmm(basis), coefficients.bmm(changes), dot(coefficients, gradient)


def _search_line(
    active: _ActiveProblems,
    direction: Weights,
    logit_change: Logits,
    slope: PerProblem,
    probabilities: Logits,
) -> tuple[Weights, Logits, Logits]:
    """Move `active` to near the minimum along `direction`. Return the step, probabilities and logit gradients.

    Logits are linear in the step size, so an iteration needs no matrix product. Only slopes are compared: the
    objective is convex, and its differences fall below float32 precision long before the slopes do.
    """
    penalty_gradient_change = active.ridge * direction
    penalty_slope = dot(penalty_gradient_change, active.weights)
    penalty_curvature = dot(penalty_gradient_change, direction)
    weighted = probabilities * logit_change
    variance = (weighted * logit_change).sum(1, keepdim=True) - weighted.sum(1, keepdim=True).square_()
    step_size = (-slope / (dot(active.row_weights, variance).clamp_min(0) + penalty_curvature + 1e-30)).clamp(max=100)

    lower, lower_slope = torch.zeros_like(slope), slope
    upper, upper_slope = torch.full_like(slope, torch.inf), torch.ones_like(slope)
    for attempt in range(_MAX_LINE_SEARCH_ITERATIONS):
        logits = torch.addcmul(active.logits, logit_change, step_size)
        probabilities = active.compute_probabilities(logits)
        logit_gradients = active.compute_logit_gradients(probabilities)
        new_slope = dot(logit_gradients, logit_change) + penalty_slope + step_size * penalty_curvature
        too_short = new_slope < 0.5 * slope
        too_long = new_slope > -0.3 * slope
        if attempt == _MAX_LINE_SEARCH_ITERATIONS - 1 or not (too_short | too_long).any():
            break
        lower = torch.where(too_short, step_size, lower)
        lower_slope = torch.where(too_short, new_slope, lower_slope)
        upper = torch.where(too_long, step_size, upper)
        upper_slope = torch.where(too_long, new_slope, upper_slope)
        secant = lower + (upper - lower) * (lower_slope / (lower_slope - upper_slope)).clamp(0.1, 0.9)
        step_size = torch.where(too_short | too_long, torch.where(upper.isinf(), 3 * step_size, secant), step_size)
    step = direction.mul_(step_size)
    active.weights += step
    active.logits = logits
    return step, probabilities, logit_gradients
