"""The L-BFGS search direction, for a batch of independent problems."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

type Weights = Float[Tensor, "problem output axis"]
type PerProblem = Float[Tensor, "problem 1 1"]
# Multiplies `[..., problem, output, axis]` vectors by an approximate inverse Hessian.
type Preconditioner = Callable[[Tensor], Tensor]


class Solution(NamedTuple):
    """The weights, convergence flag and iteration count of each problem."""

    weights: Weights
    converged: Bool[Tensor, " problem"]
    n_iter: Int[Tensor, " problem"]

    @classmethod
    def concatenate(cls, solutions: Sequence[Solution]) -> Solution:
        return cls(*(torch.cat(column) for column in zip(*solutions, strict=True)))


class CurvatureHistory:
    """A ring buffer of the last `size` steps, and of the change of the gradient over each.

    In the compact form of Byrd, Nocedal and Schnabel (1994), the number of tensor operations is independent of `size`.
    """

    def __init__(self, like: Weights, size: int) -> None:
        self._steps = like.new_zeros(len(like), size, like[0].numel())
        self._changes = torch.zeros_like(self._steps)
        self._curvatures = like.new_zeros(len(like), 1, size)
        # The inverse of the matrix of `step[i] @ change[j]`, restricted to pairs `i` that are not newer than `j`.
        self._inverse_products = like.new_zeros(len(like), size, size)
        self._newest = -1

    def append(self, step: Weights, gradient_change: Weights) -> None:
        """Replace the oldest pair. A pair whose curvature is not positive has no effect on the direction."""
        self._newest = slot = (self._newest + 1) % self._steps.shape[1]
        self._steps[:, slot] = step.flatten(1)
        self._changes[:, slot] = gradient_change.flatten(1)
        products = self._changes[:, slot : slot + 1].bmm(self._steps.mT)
        curvature = products[..., slot]
        self._curvatures[..., slot] = curvature
        inverse_curvature = curvature.reciprocal().nan_to_num_(0, 0, 0).clamp_min_(0)
        # The oldest pair's column is zero outside its row, so clearing the row removes the pair.
        self._inverse_products[:, slot] = 0
        column = products.bmm(self._inverse_products.mT)[:, 0].neg_()
        column[:, slot] = 1
        self._inverse_products[..., slot] = column.mul_(inverse_curvature)

    def select(self, indices: Int[Tensor, " selected"]) -> None:
        """Discard all problems but those at `indices`."""
        self._steps, self._changes, self._curvatures, self._inverse_products = (
            tensor[indices] for tensor in (self._steps, self._changes, self._curvatures, self._inverse_products)
        )

    def compute_direction(self, gradient: Weights, precondition: Preconditioner) -> Weights:
        """Compute a descent direction, starting from `precondition` rescaled to fit the newest pair."""
        if self._newest < 0:
            return -precondition(gradient)
        flat_gradient = gradient.reshape(len(gradient), 1, -1)
        coefficients = flat_gradient.bmm(self._steps.mT).bmm(self._inverse_products.mT)
        residual = flat_gradient.baddbmm(coefficients, self._changes, beta=-1)
        change = self._changes[:, self._newest : self._newest + 1]
        vectors = torch.stack([residual, change])
        direction, preconditioned_change = precondition(vectors.view(2, *gradient.shape)).reshape_as(vectors)
        scale = self._curvatures[..., self._newest, None] / dot(change, preconditioned_change)
        direction = direction * scale.where(scale > 0, 1).nan_to_num_(1, 1)
        corrections = direction.bmm(self._changes.mT).addcmul_(coefficients, self._curvatures)
        return direction.baddbmm_(corrections.bmm(self._inverse_products), self._steps, alpha=-1).view_as(gradient)


def dot(a: Float[Tensor, "problem i j"], b: Float[Tensor, "problem i j"]) -> PerProblem:
    """Compute the inner product for each problem."""
    return (a * b).sum((1, 2), keepdim=True)


def get_sync_interval(device: torch.device) -> int:
    """Return the number of iterations between reads of a solver's state, each of which stalls an accelerator."""
    return 1 if device.type == "cpu" else 4
