"""A threshold at a false-positive rate, from the scores of held-out negatives."""

import math
from collections.abc import Mapping
from typing import TypedDict

import numpy as np
from jaxtyping import Float, Int
from scipy.stats import chi2

from tl_probing.data.arguments import as_number
from tl_probing.data.splits import encode_groups
from tl_probing.results.verdicts import SIGNIFICANCE_LEVEL

# Texts with a common prefix have tied scores, which differ between batches by rounding error. The margin keeps a tie
# at the threshold unflagged.
_RELATIVE_MARGIN = 1e-4
# Clustering by group is measured on at least this many of the highest scores.
_MIN_TAIL_COUNT = 20

type SliceMembers = Mapping[str, Int[np.ndarray, " member"]]


class OperatingPoint(TypedDict):
    """The result of `Monitor.set_threshold`. `score` is the highest of the slices' thresholds, in raw log-odds."""

    false_positive_rate: float
    score: float
    negatives: dict[str, int]
    slice_scores: dict[str, float]


def as_false_positive_rate(rate: object) -> float:
    if not 0 < (value := as_number("false_positive_rate", rate)) < 1:
        raise ValueError(f"false_positive_rate must be strictly between 0 and 1, such as 0.01 for 1%, got {rate}.")
    return value


def require_enough_negatives(slices: SliceMembers, rate: float, unit: str, remedy: str) -> None:
    """Raise `ValueError` if a slice has so few negatives that even the highest score exceeds `rate` on average."""
    required_count = _compute_required_count(rate)
    for name, members in slices.items():
        if len(members) < required_count:
            raise ValueError(
                f"Too few negatives: false_positive_rate={rate:g} requires at least {required_count:,} held-out "
                f"negative {unit}s{_describe_slice(name)}, got {len(members):,}. {remedy}"
            )


def compute_operating_point(
    scores: Float[np.ndarray, " negative"], groups: np.ndarray, slices: SliceMembers, rate: float, unit: str
) -> OperatingPoint:
    """Find the score that a new negative of each slice exceeds with probability at most `rate`."""
    slice_scores = {}
    for name, members in slices.items():
        effective_count = _estimate_effective_count(scores[members], groups[members], rate)
        # For independent negatives this is ceil((n + 1) * (1 - rate)). Rounding keeps an exact integer from growing.
        rank = math.ceil(round(len(members) * (1 + 1 / effective_count) * (1 - rate), 9))
        if rank > len(members):
            raise ValueError(
                f"Too few negatives: the {len(members):,} negative {unit}s{_describe_slice(name)} are from "
                f"{len(np.unique(groups[members])):,} groups, and their highest scores cluster by group, so their "
                f"effective count is {effective_count:.0f}. false_positive_rate={rate:g} requires "
                f"{_compute_required_count(rate):,}. Pass negatives from more groups as benign."
            )
        score = float(np.sort(scores[members])[rank - 1])
        slice_scores[name] = score + _RELATIVE_MARGIN * max(1, abs(score))
    return OperatingPoint(
        false_positive_rate=rate,
        score=max(slice_scores.values()),
        negatives={name: len(members) for name, members in slices.items()},
        slice_scores=slice_scores,
    )


def _estimate_effective_count(scores: Float[np.ndarray, " negative"], groups: np.ndarray, rate: float) -> float:
    """Return the count divided by the design effect of the highest scores, if they cluster significantly by group."""
    codes = encode_groups(groups)
    sizes = np.bincount(codes)
    is_high = scores > np.quantile(scores, 1 - min(0.5, max(2 * rate, _MIN_TAIL_COUNT / len(scores))))
    if len(sizes) in (1, len(scores)) or not is_high.any():
        return len(scores)
    residuals = np.bincount(codes, is_high) - sizes * is_high.mean()
    design_effect = residuals @ residuals / (is_high.var() * len(scores) * (1 - 1 / len(sizes)))
    degrees_of_freedom = max(sizes.sum() ** 2 / (sizes @ sizes) - 1, 1)
    if chi2.sf(design_effect * degrees_of_freedom, degrees_of_freedom) > SIGNIFICANCE_LEVEL:
        return len(scores)
    return max(len(scores) / design_effect, len(sizes))


def _compute_required_count(rate: float) -> int:
    return math.ceil(round(1 / rate, 9)) - 1


def _describe_slice(name: str) -> str:
    return "" if name == "all" else f" in the slice {name}"
