"""The projection onto the null space of one fitted linear probe: a single round of INLP."""

from typing import Any

import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from tl_probing.data.activation_tensor import get_provenance
from tl_probing.erasers.eraser import Eraser, record_change_of_rows, require_rank_below_width
from tl_probing.hooks.direction import as_direction
from tl_probing.numerics.moments import compute_mean_and_scale
from tl_probing.numerics.rows import as_rows
from tl_probing.probes.estimator import require_same_origin
from tl_probing.probes.mlp import MLPProbe


def nullspace_projection(probe: Any, x: ArrayLike | None = None) -> Eraser:
    """Build the orthogonal projection that removes the directions which a fitted linear probe reads.

    Afterward that probe gives every row the output that it gives the mean of its training rows. A new probe can
    usually still read the label from other directions: `inlp` repeats this step, and `leace` needs only one.

    Args:
        probe: A fitted `LinearProbe`, `MeanDifferenceProbe`, `RidgeProbe` or other `AffineProbe`, or a scikit-learn
            estimator with `coef_`, alone or in a pipeline after `StandardScaler`.
        x: The `[row, d]` training rows, whose mean the projection leaves unchanged. A scikit-learn estimator requires
            them, because it does not store their mean.

    Returns:
        An eraser with the probe's provenance, of rank at most K - 1 for K classes. Without `x`, its `change` is None.

    Raises:
        TypeError: If `probe` is not a linear probe.
        ValueError: If `probe` is not fitted, its weights are zero or span all dimensions, or `x` is missing or comes
            from another model or site.
    """
    if not isinstance(probe, BaseEstimator) or isinstance(probe, MLPProbe):
        raise TypeError(
            f"probe must be a fitted linear probe such as tlp.LinearProbe, got {type(probe).__name__}. For other "
            "weights, use tlp.Eraser.orthogonal(mean, directions)."
        )
    direction = as_direction(probe, "probe")
    width, rank = direction.basis.shape
    require_rank_below_width(rank, width)
    if x is not None:
        require_same_origin(direction.provenance, x, "This probe")
        rows = as_rows(x)
        if rows.shape[1] != width:
            raise ValueError(f"x must have the width {width} of the probe's weights, got {rows.shape[1]}.")
        mean = compute_mean_and_scale(rows)[0]
    elif hasattr(probe, "mean_"):
        mean = torch.tensor(probe.mean_, device="cpu")
    else:
        raise ValueError(
            f"{type(probe).__name__} does not store the mean of its training rows, which the projection must leave "
            "unchanged. Pass those rows: nullspace_projection(probe, x)."
        )
    provenance = get_provenance(x) | direction.provenance
    provenance["fit"] = provenance.get("fit", {}) | {"probe": type(probe).__name__}
    eraser = Eraser.orthogonal(mean, direction.basis.to(mean), "null-space projection", provenance)
    return eraser if x is None else record_change_of_rows(eraser, rows)
