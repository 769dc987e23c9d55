"""The count baseline: a prediction of a model's logits from the counts in its context."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse.csgraph import shortest_path

from tl_probing.graphs.task.structure import compute_transition_matrix

MAX_STEP_COUNT = 6
_DISCOUNT = 0.7
_MIN_PROBABILITY = 1e-3


@dataclass(frozen=True, eq=False)
class ContextCounts:
    """What a context's counts say about each word as the successor of its last word.

    Attributes:
        frequencies: The number of occurrences.
        distances: The number of observed edges on a shortest path from the last word.
        features: The regressors of the count baseline.
    """

    frequencies: Int[np.ndarray, " word"]
    distances: Float[np.ndarray, " word"]
    features: Float[np.ndarray, "word feature"]


def count_context(context: Int[np.ndarray, " pos"], word_count: int) -> ContextCounts:
    """Compute frequency, recency, and co-occurrence and transition statistics of 2 to `MAX_STEP_COUNT` steps."""

    def count_pairs(lag: int) -> Int[np.ndarray, "word word"]:
        pairs = np.bincount(context[:-lag] * word_count + context[lag:], minlength=word_count**2)
        return pairs.reshape(word_count, -1) + pairs.reshape(word_count, -1).T

    current = context[-1]
    frequencies = np.bincount(context, minlength=word_count)
    last_positions = np.zeros(word_count)
    np.maximum.at(last_positions, context, np.arange(len(context)))
    bigrams = count_pairs(1)
    transitions = compute_transition_matrix(bigrams)
    lags = range(2, MAX_STEP_COUNT + 1)
    probabilities = [transitions[current]]
    for _ in lags:
        probabilities.append(probabilities[-1] @ transitions)
    # Row 0 is dropped: one-step counts are zero for every word that the baseline scores.
    multi_step = np.array(probabilities[1:])
    discounted = _DISCOUNT ** np.array(lags) @ multi_step
    features = [
        np.log1p(frequencies),
        np.log(len(context) - last_positions),
        *(np.log1p(count_pairs(lag)[current]) for lag in lags),
        *np.log(_MIN_PROBABILITY + np.vstack([multi_step, discounted])),
        # The indicator of each word absorbs the model's context-independent preferences.
        *np.eye(word_count),
    ]
    return ContextCounts(frequencies, shortest_path(bigrams > 0, indices=current), np.column_stack(features))


def predict_logits(
    counts: Sequence[ContextCounts],
    logits: Float[np.ndarray, "context word"],
    is_fitted: Bool[np.ndarray, "context word"],
) -> Float[np.ndarray, "context word"]:
    """Regress the logits where `is_fitted` on the count features, and predict all, up to a constant per context."""
    features = np.array([context.features for context in counts])
    # Centering within a context is equivalent to fitting an intercept for each.
    centered = features - np.einsum("cw,cwf->cf", compute_transition_matrix(is_fitted), features)[:, None]
    return features @ np.linalg.lstsq(centered[is_fitted], logits[is_fitted], rcond=1e-8)[0]
