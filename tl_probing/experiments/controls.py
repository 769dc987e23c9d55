"""Shuffled-label controls that keep the design of the data."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

# The smallest p-value is 0.025, so an effect reaches 0.05 even if one draw exceeds it.
DEFAULT_DRAW_COUNT = 39

type Groupings = Sequence[Shaped[np.ndarray, " row"]]


def shuffle_labels(
    labels: Shaped[np.ndarray, " row"],
    groupings: Groupings,
    rng: np.random.Generator,
    draw_count: int = 1,
    *,
    is_balanced: bool = False,
) -> Shaped[np.ndarray, "draw row"]:
    """Permute the labels within each group that has several, and among the groups that have one.

    Args:
        labels: One label for each row.
        groupings: Nested units, coarsest first, each as one id for each row. Within a unit that has several labels,
            the same rule applies to the units of the next grouping, and finally to the rows.
        rng: The random generator.
        draw_count: The number of shuffles.
        is_balanced: Whether each shuffle is uncorrelated with `labels`, up to rounding: half of the contrast pairs
            swap. It requires two classes. Balanced shuffles are not a permutation null; use them for vectors that
            are rescaled to the real vector's norm.

    Returns:
        One row of labels for each shuffle.
    """
    codes = pd.factorize(labels, use_na_sentinel=False)[0]
    if is_balanced and codes.max() != 1:
        raise ValueError(f"is_balanced=True requires labels with 2 classes, got {codes.max() + 1}.")
    unit_index, first_rows, strata = _find_exchangeable_units(codes, groupings)
    sorted_units = np.argsort(strata, kind="stable")
    shuffles = np.empty((draw_count, len(labels)), dtype=labels.dtype)
    for shuffle in shuffles:
        if is_balanced:
            sources = _draw_balanced_swaps(codes[first_rows], strata, rng)
        else:
            sources = np.empty_like(strata)
            sources[sorted_units] = _shuffle_within_strata(strata, rng)
        shuffle[:] = labels[first_rows[sources]][unit_index]
    return shuffles


def draw_balanced_weights(
    is_positive: Bool[np.ndarray, " row"], groupings: Groupings, rng: np.random.Generator, draw_count: int
) -> Float[np.ndarray, "draw row"]:
    """Return row weights for which `weights @ rows` is the mean difference under each balanced shuffle.

    The real class difference cancels exactly, even with an odd number of pairs or unequal groups. A draw is all zero
    if the design has no balanced shuffle, as with a single pair.
    """
    labelings = np.vstack([is_positive, shuffle_labels(is_positive, groupings, rng, draw_count, is_balanced=True)])
    weights = compute_contrast_weights(labelings)
    real, shuffled = weights[0], weights[1:]
    balanced = shuffled - np.outer(shuffled @ real / (real @ real), real)
    return np.where(np.abs(balanced) > 1e-12, balanced, 0.0)


def compute_contrast_weights(labelings: Bool[np.ndarray, "draw row"]) -> Float[np.ndarray, "draw row"]:
    """Return row weights for which `weights @ rows` is the mean of the true rows minus the mean of the false ones."""
    return labelings / labelings.sum(axis=1, keepdims=True) - ~labelings / (~labelings).sum(axis=1, keepdims=True)


def _find_exchangeable_units(
    codes: Int[np.ndarray, " row"], groupings: Groupings
) -> tuple[Int[np.ndarray, " row"], Int[np.ndarray, " unit"], Int[np.ndarray, " unit"]]:
    """Return each row's unit (its coarsest group with one label), and each unit's first row and parent stratum."""
    row_count = len(codes)
    units, strata = np.full(row_count, -1), np.zeros(row_count, dtype=int)
    parents = np.zeros(row_count, dtype=int)
    for level, grouping in enumerate((*groupings, np.arange(row_count))):
        members = pd.factorize(parents * row_count + pd.factorize(np.asarray(grouping), use_na_sentinel=False)[0])[0]
        first_rows = np.unique(members, return_index=True)[1]
        has_one_label = np.bincount(members, codes != codes[first_rows][members]) == 0
        is_new = (units < 0) & has_one_label[members]
        units[is_new] = level * row_count + members[is_new]
        strata[is_new] = level * row_count + parents[is_new]
        parents = members
    _, first_rows, unit_index = np.unique(units, return_index=True, return_inverse=True)
    return unit_index, first_rows, pd.factorize(strata[first_rows])[0]


def _shuffle_within_strata(strata: Int[np.ndarray, " unit"], rng: np.random.Generator) -> Int[np.ndarray, " unit"]:
    """Return the units sorted by stratum, in random order within each."""
    order = rng.permutation(len(strata))
    return order[np.argsort(strata[order], kind="stable")]


def _draw_balanced_swaps(
    codes: Int[np.ndarray, " unit"], strata: Int[np.ndarray, " unit"], rng: np.random.Generator
) -> Int[np.ndarray, " unit"]:
    """Return each unit's source unit, after m * n / (m + n) swaps in a stratum with class sizes m and n."""
    stratum_count = strata.max() + 1
    keys = 2 * rng.permutation(stratum_count)[strata] + codes
    counts = np.bincount(keys, minlength=2 * stratum_count).reshape(-1, 2)
    # Systematic rounding keeps the total within one swap of its expected value.
    cumulative_swaps = np.floor(rng.random() + np.cumsum(counts.prod(axis=1) / counts.sum(axis=1))).astype(int)
    swap_counts = np.diff(cumulative_swaps, prepend=0)
    order = _shuffle_within_strata(keys, rng)
    ranks = np.arange(len(order)) - np.searchsorted(keys[order], keys[order])
    swapped = order[ranks < swap_counts[keys[order] // 2]]
    first, second = swapped[codes[swapped] == 0], swapped[codes[swapped] == 1]
    sources = np.arange(len(codes))
    sources[first], sources[second] = second, first
    return sources
