"""Batched Cholesky solves that avoid copies and host synchronization."""

import torch
from jaxtyping import Float
from torch import Tensor

# Up to this condition number, a solve with a float32 factor has a relative error of a few percent at most.
MAX_FLOAT32_CONDITION_NUMBER = 5e5


def factor_cholesky(matrix: Float[Tensor, "... size size"]) -> Float[Tensor, "... size size"]:
    """Compute the lower factor from the upper triangle of `matrix`, which must be positive definite."""
    # The transpose has LAPACK's layout.
    return torch.linalg.cholesky_ex(matrix.mT)[0]


def solve_cholesky(
    factor: Float[Tensor, "... size size"], right_sides: Float[Tensor, "... size column"]
) -> Float[Tensor, "... size column"]:
    """Solve `factor @ factor.mT @ solution = right_sides`. `torch.cholesky_solve` would copy the factor."""
    half = torch.linalg.solve_triangular(factor, right_sides, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)
