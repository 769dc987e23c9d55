"""Permutation p-values, for one cell and adjusted for many."""

import numpy as np
from jaxtyping import Float


def compute_p_value(
    observed: Float[np.ndarray, "*cell"] | float,
    null: Float[np.ndarray, "*cell draw"],
    *,
    tie_tolerance: float | None = None,
) -> Float[np.ndarray, "*cell"]:
    """Return the one-sided p-value (1 + draws at least as large as `observed`) / (1 + draws).

    NaN draws are not counted. The p-value is NaN if `observed` is NaN or there is no draw.

    Args:
        observed: The statistic of each cell. For a two-sided test, pass absolute values here and in `null`.
        null: The statistic under each control draw. Its leading axes broadcast against `observed`.
        tie_tolerance: The absolute tolerance within which a draw counts as equal to `observed`.
    """
    threshold = np.asarray(observed)[..., None]
    is_as_large = null >= threshold
    if tie_tolerance is not None:
        is_as_large |= np.isclose(null, threshold, atol=tie_tolerance)
    draw_counts = (~np.isnan(null) & ~np.isnan(threshold)).sum(axis=-1)
    return (1 + is_as_large.sum(axis=-1)) / np.where(draw_counts, 1 + draw_counts, np.nan)


def compute_adjusted_p_value(
    observed: Float[np.ndarray, "*cell"], null: Float[np.ndarray, "*cell draw"], *, tie_tolerance: float | None = None
) -> Float[np.ndarray, "*cell"]:
    """Return each cell's p-value against each draw's maximum over all cells, which bounds the familywise error rate.

    The arguments are those of `compute_p_value`. The statistic must have the same unit in every cell.
    """
    maxima = np.fmax.reduce(null, axis=tuple(range(null.ndim - 1)), initial=np.nan)
    adjusted = compute_p_value(observed, maxima, tie_tolerance=tie_tolerance)
    # A cell with NaN draws has a coarser raw p-value, which the adjusted one must not undercut.
    return np.maximum(adjusted, compute_p_value(observed, null, tie_tolerance=tie_tolerance))
