"""Mean projection (Haghighatkhah et al. 2022)."""

import torch
from numpy.typing import ArrayLike

from tl_probing.erasers.concepts import Continuous, Labels
from tl_probing.erasers.covariances import MIN_CORRELATION, Batches, Covariances
from tl_probing.erasers.eraser import Eraser


@torch.no_grad()
def mean_projection(x: ArrayLike | Batches, labels: Labels | None = None, *, continuous: Continuous = False) -> Eraser:
    """Fit the orthogonal projection that removes the span of the differences between class means.

    As after `leace`, no linear probe can then predict `labels` on these rows, but the rows move further.
    For a continuous concept, it removes the concept's covariance with the rows.

    Args:
        x: `[row, d]` activations. Or, with no `labels`, an iterable of `(rows, labels)` batches, which is read
            once. Memory grows with the rows only while they are fewer than the dimensions.
        labels: A class of any type for each row, or a `[row, k]` matrix of zeros and ones. A dict or a DataFrame
            holds several concepts, which are erased together.
        continuous: Treat `labels`, `[row]` or `[row, k]`, as continuous values. A list names the continuous concepts.

    Returns:
        An orthogonal projection whose rank is that of the covariance between `x` and the labels.

    Raises:
        ValueError: If the labels are constant, have missing values, or span all `d` dimensions.
    """
    covariances = Covariances.from_data(x, labels, continuous)
    # The rank is determined in standardized units, where an outlier dimension cannot hide the other differences.
    directions, singular_values, _ = torch.linalg.svd(covariances.compute_concept_correlation(), full_matrices=False)
    differences = directions[:, singular_values > MIN_CORRELATION] * covariances.scale[:, None]
    return covariances.record_change(
        Eraser.orthogonal(covariances.mean, differences, "mean projection", covariances.provenance)
    )
