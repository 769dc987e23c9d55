"""Normalized effects: how far an edit moves a metric from one prompt's value toward another's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from tl_probing.metrics.kl import KL
from tl_probing.results.intervals import (
    compute_accuracy_gap_interval,
    compute_mean_interval,
    compute_nanmean,
    compute_ratio_interval,
)
from tl_probing.results.result import format_estimate

# The default `min_gap` is the larger of these fractions of the median gap and of the median value.
_MIN_GAP_FRACTION = 0.01
_ROUNDING_TOLERANCE = 1e-5

POOLED_EFFECT_COLUMNS = ("pooled_effect", "pooled_low", "pooled_high")


class Effects(NamedTuple):
    """`values` is NaN for examples that are not `usable`: those whose two prompts score almost the same."""

    values: Float[np.ndarray, "cell example"]
    usable: Bool[np.ndarray, " example"]
    min_gap: float


def normalize_effects(
    values: Float[np.ndarray, "cell example"],
    start: Float[np.ndarray, " example"],
    goal: Float[np.ndarray, " example"],
    min_gap: float | None,
) -> Effects:
    """Return `(values - start) / (goal - start)` for the examples whose gap exceeds `min_gap`."""
    gap = np.abs(goal - start)
    if min_gap is None:
        rounding_error = _ROUNDING_TOLERANCE * np.median(np.abs([start, goal]))
        min_gap = float(max(_MIN_GAP_FRACTION * np.median(gap), rounding_error))
    usable = gap > min_gap
    return Effects((values - start) / np.where(usable, goal - start, np.nan), usable, min_gap)


class Gap(NamedTuple):
    """The mean difference in the metric between the two prompts of a pair, with its interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def from_values(cls, gaps: Float[np.ndarray, " example"], groups: Int[np.ndarray, " example"]) -> Gap:
        is_accuracy_gap = gaps.any() and is_binary(np.abs(gaps))
        low, high = (compute_accuracy_gap_interval if is_accuracy_gap else compute_mean_interval)(gaps[None], groups)
        return cls(gaps.mean(), low.item(), high.item())

    @classmethod
    def from_examples(cls, examples: pd.DataFrame, prompts: pd.DataFrame, start: str, goal: str) -> Gap:
        """Compute the gap from the column `start` of a result's `examples` to its column `goal`."""
        pairs = examples.drop_duplicates("example")
        return cls.from_values((pairs[goal] - pairs[start]).to_numpy(), prompts["group"].to_numpy()[pairs["example"]])

    @property
    def may_be_zero(self) -> bool:
        """Whether the interval includes zero, in which case a fraction of the gap has no meaning."""
        return bool(self.mean == 0 or self.low <= 0 <= self.high)

    def format_estimate(self) -> str:
        return format_estimate(self.mean, self.low, self.high, "+.3g")


def compute_pooled_effect(
    changes: Float[np.ndarray, "cell example"], gaps: Float[np.ndarray, "*cell example"], min_gap: float = 0
) -> Float[np.ndarray, " cell"]:
    """Return the mean change divided by the mean gap, or NaN for a cell whose mean gap is at most `min_gap`.

    Unlike a mean of ratios, it is robust to a few small gaps. Examples whose change is NaN are in neither mean.
    """
    mean_gaps = compute_nanmean(np.where(np.isnan(changes), np.nan, gaps))
    return compute_nanmean(changes) / np.where(np.abs(mean_gaps) > min_gap, mean_gaps, np.nan)


def build_pooled_columns(
    changes: Float[np.ndarray, "cell example"],
    gaps: Float[np.ndarray, "*cell example"],
    groups: Int[np.ndarray, " example"],
    min_gap: float = 0,
) -> dict[str, Float[np.ndarray, " cell"]]:
    """Return `compute_pooled_effect` and its interval, as the columns `POOLED_EFFECT_COLUMNS`."""
    effect = compute_pooled_effect(changes, gaps, min_gap)
    bounds = np.where(np.isnan(effect), np.nan, compute_ratio_interval(changes, np.atleast_2d(gaps), groups))
    return dict(zip(POOLED_EFFECT_COLUMNS, (effect, *bounds), strict=True))


def is_binary(scores: Float[np.ndarray, "..."], metric_name: str | None = None) -> bool:
    """Return whether every score other than NaN is 0 or 1, so that their mean is a proportion.

    An accuracy that is 0 on a few prompts need not be 0 on others. A KL divergence is 0 only if an edit does nothing.
    """
    return metric_name != KL.name and bool(((scores == 0) | (scores == 1) | np.isnan(scores)).all())


def get_value_groups(groups: Int[np.ndarray, " example"], value_count: int) -> Int[np.ndarray, " value"]:
    """Return the independent unit of each value. A metric that returns one value for all prompts has a single unit."""
    return groups if value_count == len(groups) else np.arange(value_count)


def require_finite_values(values: np.ndarray, describe_row: Callable[[int], str]) -> None:
    """Raise for a non-finite metric value, which the means would otherwise skip silently."""
    if len(invalid := np.argwhere(~np.isfinite(values))):
        index = tuple(invalid[0])
        raise ValueError(f"The metric is {values[index]} on prompt {index[-1]} {describe_row(int(index[0]))}.")
