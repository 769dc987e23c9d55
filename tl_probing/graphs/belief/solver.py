"""Least squares for a belief model: L-BFGS-B with analytic gradients, from starts where the sigmoid has a slope."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.optimize import brentq, fmin_l_bfgs_b
from scipy.special import expit

from tl_probing.graphs.belief.models import BeliefInputs, Parameters

B0, LAMBDA = 0, 1  # Indices in the parameter vector.
_MAX_REFINEMENTS = 5

type Bounds = Float[np.ndarray, "parameter 2"]


@dataclass(frozen=True, eq=False)
class Solution:
    parameters: Parameters
    mse: float
    converged: bool


class Objective:
    """The mean squared error over single observations.

    Observations in one cell share their inputs, so the error is that of the cells' means, weighted by their
    counts, plus `within_cell_mse`, which no parameter changes.
    """

    def __init__(
        self, cells: BeliefInputs, means: Float[np.ndarray, " cell"], counts: np.ndarray, within_cell_mse: float
    ) -> None:
        self.cells = cells
        self.means = means
        self.weights = counts / counts.sum()
        self.within_cell_mse = within_cell_mse
        self.curve_indicators = (cells.curve[:, None] == np.arange(cells.curve.max() + 1)).astype(float)
        # The gradient's constant factors, with the 2 from the square.
        self._bias_slopes = 2 * cells.bias_weights
        self._p0_slopes = 2 * cells.p0_weights
        self._curve_slopes = 2 * self.curve_indicators
        self._alpha_slopes = -cells.log_n[:, None] * self._curve_slopes

    def compute_mse_and_gradient(self, parameters: Parameters) -> tuple[float, Parameters]:
        cells = self.cells
        b, gamma, alpha, q, p0 = cells.expand_parameters(parameters)
        growth = np.exp((1 - alpha) * cells.log_n)
        evidence = gamma * growth
        belief = expit(b + evidence)
        gain = (q - p0) * belief
        error = p0 + gain - self.means
        weighted = self.weights * error
        p0_gradient = weighted * (1 - belief)
        logit_gradient = p0_gradient * gain
        # On arrays this small, call overhead dominates, and `dot` is cheaper to call than `@`.
        bias_gradient = logit_gradient.dot(self._bias_slopes)
        gamma_gradient = (logit_gradient * growth).dot(self._curve_slopes)
        alpha_gradient = (logit_gradient * evidence).dot(self._alpha_slopes)
        q_gradient = (weighted * belief).dot(self._curve_slopes)
        return self.within_cell_mse + weighted.dot(error), np.concatenate(
            (bias_gradient, gamma_gradient, alpha_gradient, q_gradient, p0_gradient.dot(self._p0_slopes))
        )

    @property
    def lowest_q(self) -> Float[np.ndarray, " curve"]:
        """A rising curve ends above its p0. If p0 is fitted, the curve's mean accuracy lies between the two."""
        if self.cells.p0_weights.shape[1]:
            return self.average_by_curve(self.means).clip(min=0)
        return (self.curve_indicators * self.cells.fixed_p0[:, None]).max(axis=0)

    def average_by_curve(self, values: Float[np.ndarray, " cell"]) -> Float[np.ndarray, " curve"]:
        return (self.weights * values) @ self.curve_indicators / (self.weights @ self.curve_indicators)


def minimize_from(objective: Objective, start: Parameters, bounds: Bounds) -> Solution:
    """Find a local minimum, starting from `start`."""
    # L-BFGS-B is not scale-free. In these units, a step of 1 in any parameter moves the curve about equally.
    scales = _estimate_sensitivity(objective, start)
    # Its stopping rule is absolute for values under 1, so the MSE is scaled up.
    loss_scale = 1e6
    gradient_scales = loss_scale / scales

    def evaluate_scaled(point: Parameters) -> tuple[float, Parameters]:
        mse, gradient = objective.compute_mse_and_gradient(point / scales)
        return loss_scale * mse, gradient * gradient_scales

    point, value, info = fmin_l_bfgs_b(
        evaluate_scaled, start * scales, bounds=bounds * scales[:, None], m=20, maxiter=2000
    )
    # Flag 1 is the iteration limit. Flag 2, a failed line search, is normal at an exact fit.
    return Solution((point / scales).clip(*bounds.T), value / loss_scale, info["warnflag"] != 1)


def minimize_with_restarts(objective: Objective, starts: list[Parameters], bounds: Bounds) -> Solution:
    best = min((minimize_from(objective, start, bounds) for start in starts), key=lambda solution: solution.mse)
    # The scaling computed at a start can be ill-conditioned near the minimum, so restart with a new scaling.
    for _ in range(_MAX_REFINEMENTS):
        previous_mse = best.mse
        best = minimize_from(objective, best.parameters, bounds)
        if best.mse > previous_mse * (1 - 1e-7):
            break
    return best


def sample_starts(objective: Objective, bounds: Bounds, start_count: int, seed: int) -> list[Parameters]:
    """Sample curves that rise within the observed lengths. Elsewhere the sigmoid saturates, and has no gradient."""
    cells = objective.cells
    rng = np.random.default_rng(seed)
    bias_count = cells.bias_weights.shape[1]
    curve_count = objective.curve_indicators.shape[1]
    mean_log_n = objective.average_by_curve(cells.log_n)
    starts = []
    for _ in range(start_count):
        bias_magnitude = rng.uniform(1, 15)
        bias = np.array([-bias_magnitude, rng.uniform(-0.5, 1) * bias_magnitude / np.abs(cells.bias_weights).max()])[
            :bias_count
        ]
        b = objective.average_by_curve(cells.bias_weights @ bias)
        # At the transition, the logit's slope against log N is -b (1 - alpha).
        alpha = (1 + rng.uniform(0.5, 3, curve_count) / b).clip(0, 0.99)
        gamma = -b * np.exp((alpha - 1) * mean_log_n * rng.uniform(0.6, 1.1, curve_count))
        q = rng.uniform(objective.average_by_curve(objective.means).clip(max=1), 1)
        p0 = rng.uniform(0.5, 1, cells.p0_weights.shape[1]) * objective.means.min()
        starts.append(np.concatenate([bias, gamma, alpha, q, p0]).clip(*bounds.T))
    return starts


def compute_lambda_interval(
    objective: Objective, best: Solution, bounds: Bounds, mse_threshold: float
) -> tuple[float, float]:
    """Find the range of lambda in which the MSE, with the other parameters refitted, is below `mse_threshold`.

    An endpoint is infinite if the range reaches lambda's bound.

    b0 is unbounded here. At its bound, lambda would act as a shared offset on every graph's prior, and would appear
    positive even where the graphs do not differ.
    """
    solved = {best.parameters[LAMBDA]: best}
    extreme_bits = np.quantile(-objective.cells.bias_weights[:, LAMBDA], [0, 1])

    def compute_excess_error(value: float) -> float:
        if value not in solved:
            plausible = [solved_lambda for solved_lambda, solution in solved.items() if solution.mse <= mse_threshold]
            nearest = solved[min(plausible, key=lambda solved_lambda: abs(solved_lambda - value))]
            fixed_bounds = bounds.copy()
            fixed_bounds[B0] = (-np.inf, np.inf)
            fixed_bounds[LAMBDA] = value
            starts = [
                _build_start_for_lambda(objective, nearest.parameters, fixed_bounds, bits) for bits in extreme_bits
            ]
            solved[value] = minimize_with_restarts(objective, starts, fixed_bounds)
        # The excess MSE is nearly quadratic in lambda, so its square root is nearly linear and converges quickly.
        return np.sqrt(max(solved[value].mse - best.mse, 0)) - np.sqrt(mse_threshold - best.mse)

    def find_endpoint(limit: float) -> float:
        inside = best.parameters[LAMBDA]
        step = 0.01
        while inside != limit:
            candidate = np.clip(limit, inside - step, inside + step)
            if compute_excess_error(candidate) > 0:
                return brentq(compute_excess_error, inside, candidate, xtol=step / 200)
            inside = candidate
            step *= 2
        return np.copysign(np.inf, limit)

    return float(find_endpoint(bounds[LAMBDA, 0])), float(find_endpoint(bounds[LAMBDA, 1]))


def _build_start_for_lambda(
    objective: Objective, parameters: Parameters, fixed_bounds: Bounds, bits: float
) -> Parameters:
    """Set lambda to its fixed value, and adjust the other parameters so that the sigmoids do not saturate.

    A graph of complexity `bits` keeps its prior.
    """
    cells = objective.cells
    mean = objective.average_by_curve
    b, gamma, alpha, q, _ = cells.expand_parameters(parameters)
    p0 = parameters[len(parameters) - cells.p0_weights.shape[1] :]
    evidence = mean(gamma) * np.exp(mean((1 - alpha) * cells.log_n))
    mean_log_n = mean(cells.log_n)
    b0 = parameters[B0] + (fixed_bounds[LAMBDA, 0] - parameters[LAMBDA]) * bits
    bias = np.array([b0, fixed_bounds[LAMBDA, 0]])
    # Keep the logit and its slope at the typical length.
    new_evidence = np.maximum(evidence + mean(b - cells.bias_weights @ bias), evidence / 10)
    new_alpha = (1 - mean(1 - alpha) * evidence / new_evidence).clip(0, 0.99)
    new_gamma = new_evidence * np.exp((new_alpha - 1) * mean_log_n)
    return np.concatenate([bias, new_gamma, new_alpha, mean(q), p0]).clip(*fixed_bounds.T)


def _estimate_sensitivity(objective: Objective, parameters: Parameters) -> Parameters:
    """Estimate the change in accuracy for a unit change in each parameter."""
    cells = objective.cells
    mean = objective.average_by_curve
    _, gamma, alpha, *_ = cells.expand_parameters(parameters)
    growth = np.exp(mean((1 - alpha) * cells.log_n))
    alpha_sensitivity = np.maximum(mean(gamma * cells.log_n) * growth, 1)
    logit_sensitivity = np.concatenate([np.abs(cells.bias_weights).mean(axis=0), growth, alpha_sensitivity])
    return np.concatenate([logit_sensitivity / 20, np.ones(len(growth) + cells.p0_weights.shape[1])])
