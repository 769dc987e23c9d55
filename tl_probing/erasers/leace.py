"""LEACE: least-squares concept erasure (Belrose et al. 2023)."""

import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.data.arguments import as_number
from tl_probing.erasers.concepts import Continuous, Labels
from tl_probing.erasers.covariances import MIN_CORRELATION, Batches, Covariances
from tl_probing.erasers.eraser import Eraser, require_rank_below_width
from tl_probing.numerics.matmul import linear

_ROWS_PER_DIMENSION_WITHOUT_SHRINKAGE = 10

# The directions that are read and written, in standardized units, and the shrinkage that was used.
type _Solution = tuple[Float[Tensor, "d rank"], Float[Tensor, "d rank"], float]


@torch.no_grad()
def leace(
    x: ArrayLike | Batches,
    labels: Labels | None = None,
    *,
    continuous: Continuous = False,
    shrinkage: float | None = None,
) -> Eraser:
    """Fit the smallest change to `x` after which no linear probe can predict `labels` on these rows.

    It minimizes the mean squared change among affine maps whose output has zero covariance with the labels. On other
    rows a probe can still exceed chance, and a nonlinear one may do so anywhere: `amnesic` measures both.

    Args:
        x: `[row, d]` activations. Or, with no `labels`, an iterable of `(rows, labels)` batches, which is read
            once. Memory grows with the rows only while they are fewer than the dimensions.
        labels: A class of any type for each row, or a `[row, k]` matrix of zeros and ones. A dict or a DataFrame
            holds several concepts, which are erased together.
        continuous: Treat `labels`, `[row]` or `[row, k]`, as continuous values. A list names the continuous concepts.
        shrinkage: The fraction, from 0 to 1, by which correlations between dimensions are shrunk toward zero. The
            default is 0 with at least ten rows per dimension, and otherwise the oracle-approximating amount (Chen
            et al. 2010). The erased class means coincide for any value.

    Returns:
        An oblique projection whose rank is that of the covariance between `x` and the labels.

    Raises:
        ValueError: If the labels are constant, have missing values, or span all `d` dimensions.
    """
    shrinkage = None if shrinkage is None else as_number("shrinkage", shrinkage, 0, 1)
    covariances = Covariances.from_data(x, labels, continuous)
    # Standardization makes the fit invariant to each dimension's scale, so outlier dimensions do not dominate.
    solve = _solve_in_row_space if covariances.is_in_row_space else _solve_in_feature_space
    reads, writes, shrinkage = solve(covariances, shrinkage)
    require_rank_below_width(writes.shape[1], covariances.width)
    # With reads.T @ writes exactly the identity, the erasure is complete despite rounding error in the solve.
    reads = torch.linalg.solve(reads.T @ writes, reads.T).T

    covariances.provenance["fit"]["shrinkage"] = shrinkage
    scale = covariances.scale[:, None]
    return covariances.record_change(
        Eraser(covariances.mean, reads / scale, writes * scale, "LEACE", covariances.provenance)
    )


def _solve_in_feature_space(covariances: Covariances, shrinkage: float | None) -> _Solution:
    correlation = covariances.compute_upper_correlation()
    cross = covariances.compute_concept_correlation()
    shrinkage = _estimate_shrinkage(correlation, covariances) if shrinkage is None else shrinkage
    upper = _factorize_correlation(correlation, shrinkage)
    whitened = torch.linalg.solve_triangular(upper.T, cross.to(upper.dtype), upper=False)
    _, singular_values, directions = torch.linalg.svd(whitened.to(cross.dtype), full_matrices=False)
    combinations = (directions.T / singular_values)[:, singular_values > MIN_CORRELATION]
    reads = torch.linalg.solve_triangular(upper, whitened @ combinations.to(upper.dtype), upper=True)
    return reads.to(cross.dtype), cross @ combinations, shrinkage


def _solve_in_row_space(covariances: Covariances, shrinkage: float | None) -> _Solution:
    """Solve a `[row, row]` system: `inv(a x.T x + b I) x.T z = x.T inv(a x x.T + b I) z`."""
    x, z = covariances.factor_correlations()
    cross = covariances.compute_concept_correlation()
    gram = linear(x, x).triu_()
    shrinkage = _estimate_shrinkage(gram, covariances) if shrinkage is None else shrinkage
    solved = (x.T @ torch.cholesky_solve(z, _factorize_correlation(gram, shrinkage), upper=True)).to(cross.dtype)
    # Restricting to the span of `cross` first keeps the solve's rounding from adding a direction.
    _, singular_values, directions = torch.linalg.svd(cross, full_matrices=False)
    span = directions[singular_values > MIN_CORRELATION].T
    products = (cross @ span).T @ (solved @ span)
    eigenvalues, axes = torch.linalg.eigh((products + products.T) / 2)
    combinations = (span @ axes * eigenvalues.rsqrt())[:, eigenvalues > MIN_CORRELATION**2].flip(1)
    return solved @ combinations, cross @ combinations, shrinkage


def _estimate_shrinkage(upper_gram: Float[Tensor, "n n"], covariances: Covariances) -> float:
    """`upper_gram` is the upper triangle of `x.T @ x` or of `x @ x.T`, which have the same Frobenius norm."""
    row_count = covariances.row_count
    diagonal = covariances.compute_correlation_diagonal()
    if row_count >= _ROWS_PER_DIMENSION_WITHOUT_SHRINKAGE * covariances.width:
        return 0.0
    squared_norm = 2 * upper_gram.norm(dim=1).square().sum() - upper_gram.diagonal().square().sum()
    off_diagonal = float(squared_norm) - float(diagonal.square().sum())
    trace = float(diagonal.sum())
    return min(1.0, (off_diagonal + trace + trace**2) / max((row_count + 1) * off_diagonal, 1e-12))


def _factorize_correlation(correlation: Float[Tensor, "d d"], shrinkage: float) -> Float[Tensor, "d d"]:
    """Compute the upper Cholesky factor of the shrunk correlation matrix, which is overwritten."""
    matrix = correlation.mul_(1 - shrinkage)
    # Constant or collinear dimensions (any output of a layer norm) make the matrix singular.
    ridge = 32 * torch.finfo(matrix.dtype).eps
    matrix.diagonal().add_(shrinkage)
    while ridge < 1:
        matrix.diagonal().add_(ridge)
        upper, failed = torch.linalg.cholesky_ex(matrix, upper=True)
        if not failed:
            return upper
        ridge *= 10
    raise ValueError(
        "The activations' covariance cannot be factorized in float32. Rescale them, or pass them in float64."
    )
