"""A solver for the CCS loss, batched over random restarts.

The restarts are columns of the same two matrix products. The loss is not convex, so the line search compares
objective values, whereas the logistic solver compares slopes.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.probes.solvers.lbfgs import CurvatureHistory, PerProblem, Solution, Weights, dot, get_sync_interval
from tl_probing.probes.solvers.logistic import Logits, compute_logits, compute_weight_gradients

_HISTORY_SIZE = 6
_MAX_HALVINGS = 25
_SUFFICIENT_DECREASE = 1e-4


def compute_pair_losses(yes: Float[Tensor, "... pair"], no: Float[Tensor, "... pair"]) -> tuple[Tensor, Tensor]:
    """Compute each pair's consistency loss and confidence loss from the probabilities of its two sides."""
    return (yes + no - 1).square(), torch.minimum(yes, no).square()


@torch.inference_mode()
def solve_ccs(
    features: Float[Tensor, "side*pair axis"], start: Weights, penalty: float, *, tol: float, max_iter: int
) -> tuple[Solution, Float[Tensor, " restart"]]:
    """Find a local minimum of `mean(consistency + confidence) + penalty * |weights|^2 / 2` from each start.

    Args:
        features: `[2 * pair, axis]`: the yes rows, then the no rows, with a last column of ones for the intercept.
        start: `[restart, 1, axis]` initial weights.
        penalty: The strength of the L2 penalty. The intercept is not penalized.
        tol: A restart has converged when its estimated remaining decrease is below `tol` times its objective.
        max_iter: The maximum number of L-BFGS iterations.

    Returns:
        The solution, and the `[restart]` objective values.
    """
    ridge = features.new_full((1, 1, features.shape[1]), penalty)
    ridge[..., -1] = 0
    weights = start.clone()
    logits = compute_logits(start, features)
    objective = _compute_loss(logits) + dot(weights, ridge * weights) / 2
    done = torch.zeros_like(objective, dtype=torch.bool)
    n_iter = torch.zeros_like(objective, dtype=torch.int64)
    history = CurvatureHistory(weights, _HISTORY_SIZE)
    sync_interval = get_sync_interval(features.device)
    previous: tuple[Weights, Weights] | None = None
    for iteration in range(max_iter + 1):
        gradient = compute_weight_gradients(_compute_logit_gradients(logits), features).addcmul_(ridge, weights)
        if previous is not None:
            step, previous_gradient = previous
            history.append(step, gradient - previous_gradient)
        # No preconditioning: whitening would make it as easy to memorize the pairs as to find what they share.
        direction = history.compute_direction(gradient, lambda vectors: vectors)
        slope = dot(gradient, direction)
        done |= -slope <= tol * objective
        if iteration == max_iter or (iteration % sync_interval == 0 and done.all()):
            break
        n_iter += ~done
        direction.masked_fill_(done, 0)
        step, logits, objective = _backtrack(
            weights,
            logits,
            objective,
            direction,
            compute_logits(direction, features),
            slope.masked_fill_(done, 0),
            ridge,
            sync_interval == 1,
        )
        weights += step
        previous = (step, gradient)
    return Solution(weights, done.flatten(), n_iter.flatten()), objective.flatten()


def _compute_loss(logits: Float[Tensor, "... problem 1 row"]) -> Float[Tensor, "... problem 1 1"]:
    consistency, confidence = compute_pair_losses(*logits.sigmoid().chunk(2, dim=-1))
    return (consistency + confidence).mean(-1, keepdim=True)


def _compute_logit_gradients(logits: Logits) -> Logits:
    """Compute the gradient of the mean loss with respect to each logit."""
    probability = logits.clamp(-30, 30).sigmoid_()
    yes, no = probability.chunk(2, dim=2)
    inconsistency = yes + no - 1
    yes_is_lower = yes < no
    gradients = torch.cat([inconsistency + yes * yes_is_lower, inconsistency + no * ~yes_is_lower], dim=2)
    return gradients.mul_(probability).mul_(1 - probability).mul_(2 / yes.shape[2])


def _backtrack(
    weights: Weights,
    logits: Logits,
    objective: PerProblem,
    direction: Weights,
    logit_change: Logits,
    slope: PerProblem,
    ridge: Tensor,
    may_sync: bool,
) -> tuple[Weights, Logits, PerProblem]:
    """Halve each step until it satisfies the Armijo condition. Return the step, logits and objective."""
    # Near a minimum, the decrease can be smaller than the rounding error of the objective.
    upper_bound = objective * (1 + 4 * torch.finfo(objective.dtype).eps)

    def evaluate(step_size: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        new_logits = torch.addcmul(logits, logit_change, step_size)
        squares = torch.addcmul(weights, direction, step_size).square_().mul_(ridge)
        new_objective = _compute_loss(new_logits).add_(squares.sum(-1, keepdim=True), alpha=0.5)
        return (
            new_logits,
            new_objective,
            new_objective > upper_bound.addcmul(step_size, slope, value=_SUFFICIENT_DECREASE),
        )

    step_size = torch.ones_like(objective)
    if not may_sync:
        # Evaluating every halving at once finds the same step, and reads nothing on the host.
        halvings = torch.arange(_MAX_HALVINGS - 1, dtype=slope.dtype, device=slope.device)
        step_size = 0.5 ** evaluate(0.5 ** halvings.view(-1, 1, 1, 1))[2].to(slope.dtype).cumprod(0).sum(0)
    for attempt in range(_MAX_HALVINGS):
        new_logits, new_objective, too_long = evaluate(step_size)
        if not may_sync or attempt == _MAX_HALVINGS - 1 or not too_long.any():
            break
        step_size = torch.where(too_long, step_size / 2, step_size)
    return direction * step_size, new_logits, new_objective
