"""Scores as per-row values whose mean is the score, so that one grouped jackknife applies to all of them.

For a score that is not a mean, a row's value is the score plus that row's influence function.
"""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

type RowValues = Float[np.ndarray, " row"]
# Each row's column in the probabilities, or -1 for a class that the probe never saw.
type Columns = Int[np.ndarray, " row"]


def compute_label_bits(
    log_probabilities: Float[np.ndarray, "row seen"], columns: Columns, n_unseen: int, n_training_rows: int
) -> RowValues:
    """Compute the code length of each true label, in bits. Unseen classes get their probability by Laplace's rule."""
    unseen = 1 / (n_training_rows + log_probabilities.shape[1] + n_unseen)
    seen = log_probabilities[np.arange(len(columns)), columns] + np.log1p(-n_unseen * unseen)
    return np.where(columns >= 0, seen, np.log(unseen)) / -np.log(2)


def compute_surprisal(codes: Int[np.ndarray, " row"]) -> RowValues:
    """Compute each label's surprisal in bits under the empirical distribution. The mean is the entropy."""
    return -np.log2(np.bincount(codes)[codes] / len(codes))


def compute_information_bound(
    log_probabilities: Float[np.ndarray, "row seen"], seen: np.ndarray, labels: np.ndarray, n_training_rows: int
) -> RowValues:
    """Compute the held-out entropy minus the cross-entropy: a lower bound on the mutual information, in bits."""
    columns = pd.Index(seen).get_indexer(labels)
    codes = pd.factorize(labels)[0]
    return compute_surprisal(codes) - compute_label_bits(
        log_probabilities, columns, len(set(codes[columns < 0])), n_training_rows
    )


def compute_balanced_accuracy(is_correct: Bool[np.ndarray, " row"], codes: Int[np.ndarray, " row"]) -> RowValues:
    """Compute the mean recall of the classes that occur. `codes` are consecutive class indices from 0."""
    class_counts = np.bincount(codes)
    recalls = np.bincount(codes, is_correct) / class_counts
    return recalls.mean() + (is_correct - recalls[codes]) * len(codes) / (len(class_counts) * class_counts[codes])


def compute_auroc(log_probabilities: Float[np.ndarray, "row seen"], columns: Columns) -> RowValues:
    """Compute the mean one-versus-rest AUROC, or NaN if no class has both positive and negative rows."""
    by_class = []
    for column, score in enumerate(log_probabilities.T):
        positive = columns == column
        if positive.any() and not positive.all():
            by_class.append(_compute_binary_auroc(score, positive))
    return np.mean(by_class, axis=0) if by_class else np.full(len(columns), np.nan)


def _compute_binary_auroc(score: RowValues, positive: Bool[np.ndarray, " row"]) -> RowValues:
    """Use DeLong's placement values: the fraction of the opposite class against which a row is ranked correctly."""
    distinct, level = np.unique(score, return_inverse=True)
    negatives, positives = np.bincount(level + len(distinct) * positive, minlength=2 * len(distinct)).reshape(2, -1)
    # A tie counts as half a correct ranking.
    above = (negatives.cumsum() - negatives / 2) / negatives.sum()
    below = 1 - (positives.cumsum() - positives / 2) / positives.sum()
    auroc = above @ positives / positives.sum()
    rate = positives.sum() / len(score)
    return auroc + np.where(positive, (above[level] - auroc) / rate, (below[level] - auroc) / (1 - rate))


def compute_r_squared(predicted: RowValues, values: RowValues) -> RowValues:
    errors = (predicted - values) ** 2
    squared_deviations = (values - values.mean()) ** 2
    unexplained = errors.mean() / squared_deviations.mean()
    return 1 - unexplained - (errors - unexplained * squared_deviations) / squared_deviations.mean()
