"""Calibration of a probe's log-odds."""

import numpy as np
from jaxtyping import Bool, Float
from sklearn.linear_model import LogisticRegression


def fit_platt_scaling(scores: Float[np.ndarray, " row"], positive: Bool[np.ndarray, " row"]) -> tuple[float, float]:
    """Fit the slope and intercept of Platt's (1999) sigmoid.

    The targets are smoothed by one pseudo-count per class, so that a few separable rows do not imply certainty.
    """
    n_positive, n_negative = positive.sum(), (~positive).sum()
    target = np.where(positive, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))
    mean = scores.mean()
    std = scores.std() or 1.0
    # Represent a soft target as two weighted copies of its row, one with each label.
    features = np.tile((scores - mean) / std, 2)[:, None]
    labels = np.repeat([1, 0], len(scores))
    regression = LogisticRegression(alpha=1e-8, tol=1e-8, max_iter=1000).fit(
        features, labels, np.append(target, 1 - target)
    )
    slope = regression.coef_.item() / std
    return float(slope), float(regression.intercept_.item() - slope * mean)
