"""Confidence intervals from the leave-one-group-out jackknife, because the rows of a group are not independent.

Every function is vectorized over cells and ignores NaN rows. Both bounds are NaN for a cell with fewer than two
groups. With `comparison_count` above 1, that many intervals hold simultaneously (Bonferroni).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.special import ndtri, stdtr, stdtrit

from tl_probing.data.splits import encode_groups

CONFIDENCE = 0.95
# Chosen so that exponential and log-normal values meet the targets of benchmarks/calibration at every group count.
_SKEWNESS_WEIGHT = 2
_SKEWNESS_MARGIN_SCALE = 0.8
_SKEWNESS_MARGIN_OFFSET = 5
_CLUSTER_SKEWNESS_WEIGHT = 0.7
# The skewness of groups that differ by less than this is rounding error.
_MIN_VARIANCE = 1e-24

type CellValues = Float[np.ndarray, " cell"]
type RowValues = Shaped[np.ndarray, "cell row"]
type GroupValues = Float[np.ndarray, "cell group"]
type Interval = tuple[CellValues, CellValues]
# The names of a value's column and of its lower and upper bounds' columns.
type EstimateColumns = tuple[str, str, str]


@dataclass(frozen=True)
class Jackknife:
    """Each cell's estimate, with the variance, skewness and degrees of freedom of its sampling distribution."""

    estimate: CellValues
    variance: CellValues
    skewness: CellValues
    degrees_of_freedom: CellValues

    @classmethod
    def from_replicates(cls, estimate: CellValues, replicates: GroupValues, group_sizes: ArrayLike) -> Self:
        """Summarize any statistic, given its value without each group and the row count of each group."""
        sizes = np.broadcast_to(np.asarray(group_sizes, dtype=float), replicates.shape)
        is_present = sizes > 0
        count = is_present.sum(axis=1)
        count = np.where(count > 1, count, np.nan)
        with np.errstate(invalid="ignore", divide="ignore"):
            center = np.where(is_present, replicates, 0).sum(axis=1) / count
            influence = np.where(is_present, center[:, None] - replicates, 0)
            squares = influence * influence
            sum_of_squares = squares.sum(axis=1)
            skewness = np.nan_to_num((squares * influence).sum(axis=1) / sum_of_squares**1.5, posinf=0, neginf=0)
            effective_count = sizes.sum(axis=1) ** 2 / (sizes * sizes).sum(axis=1)
        return cls(estimate, (count - 1) / count * sum_of_squares, skewness, np.maximum(effective_count - 1, 1))

    @classmethod
    def from_rows(cls, values: RowValues, groups: ArrayLike, denominators: RowValues | None = None) -> Self:
        """Summarize the mean of `values`, or its ratio to the mean of `denominators`."""
        codes = encode_groups(groups)
        row_count = values.shape[1]
        if len(codes) != row_count:
            raise ValueError(f"There are {row_count} rows, but groups for {len(codes)}.")
        membership = csr_array((np.ones(row_count), (codes, np.arange(row_count))))
        is_valid = ~np.isnan(values) if denominators is None else ~(np.isnan(values) | np.isnan(denominators))

        def sum_by_group(row_values: RowValues | float) -> GroupValues:
            return (membership @ np.where(is_valid, row_values, 0.0).T).T

        sums, sizes = sum_by_group(values), sum_by_group(1.0)
        weights = sizes if denominators is None else sum_by_group(denominators)
        total, total_weight = sums.sum(axis=1), weights.sum(axis=1)
        with np.errstate(invalid="ignore", divide="ignore"):
            replicates = (total[:, None] - sums) / (total_weight[:, None] - weights)
            return cls.from_replicates(total / total_weight, replicates, sizes)

    def subtract(self, other: Self) -> Self:
        """Return the difference from an estimate on other groups, with Welch's degrees of freedom."""
        variance = self.variance + other.variance
        with np.errstate(invalid="ignore", divide="ignore"):
            first, second = (np.where(variance > 0, term.variance / variance, 0.5) for term in (self, other))
        return type(self)(
            self.estimate - other.estimate,
            variance,
            self.skewness * first**1.5 - other.skewness * second**1.5,
            1 / (first**2 / self.degrees_of_freedom + second**2 / other.degrees_of_freedom),
        )

    def compute_critical_value(self, comparison_count: int = 1) -> CellValues:
        # Cells usually share their degrees of freedom, and the quantile function is slow.
        distinct, index = np.unique(self.degrees_of_freedom, return_inverse=True)
        return stdtrit(distinct, _compute_quantile_level(comparison_count))[index]

    def compute_interval(self, comparison_count: int = 1) -> Interval:
        """Return Student's interval, extended on each side toward which the groups may be skewed."""
        critical_value = self.compute_critical_value(comparison_count)
        return (
            self.estimate - critical_value * self._compute_side_error(-1, comparison_count),
            self.estimate + critical_value * self._compute_side_error(1, comparison_count),
        )

    def compute_p_value(self, comparison_count: int = 1) -> CellValues:
        """Return the two-sided p-value against zero, which is below 0.05 if and only if the interval excludes zero."""
        error = self._compute_side_error(-np.sign(self.estimate), comparison_count)
        with np.errstate(invalid="ignore", divide="ignore"):
            statistic = np.where((self.estimate == 0) & (error == 0), 0, np.abs(self.estimate) / error)
        return np.minimum(2 * comparison_count * stdtr(self.degrees_of_freedom, -statistic), 1)

    def _compute_side_error(self, side: CellValues | int, comparison_count: int) -> CellValues:
        # A small sample often misses a long tail altogether, and looks symmetric. As in the Cornish-Fisher expansion,
        # the effect of that unobserved skewness on a quantile grows with the quantile's square.
        quantile = ndtri(_compute_quantile_level(comparison_count))
        margin = _SKEWNESS_MARGIN_SCALE * quantile**2 / (self.degrees_of_freedom + _SKEWNESS_MARGIN_OFFSET)
        return np.sqrt(self.variance) * (1 + _SKEWNESS_WEIGHT * np.maximum(side * self.skewness + margin, 0))


def _compute_quantile_level(comparison_count: int) -> float:
    return 1 - (1 - CONFIDENCE) / (2 * comparison_count)


def get_estimate_columns(name: str | EstimateColumns) -> list[str]:
    """Return the three column names of an estimate. A single name gives `name`, `name_low` and `name_high`."""
    return [name, f"{name}_low", f"{name}_high"] if isinstance(name, str) else list(name)


def build_interval_columns(
    values: Mapping[Any, RowValues],
    groups: ArrayLike,
    *,
    is_proportion: bool = False,
    comparison_count: int = 1,
) -> dict[str, CellValues]:
    """Compute the table columns for each cell's mean and its interval.

    Args:
        values: Arrays of equal shape. Each key names three columns, as in `get_estimate_columns`.
        groups: The independent unit of each row.
        is_proportion: Whether the means are proportions, such as accuracies.
        comparison_count: The number of intervals that must hold simultaneously.

    Returns:
        The mean, lower bound and upper bound of each array, by column name.
    """
    compute_interval = compute_accuracy_interval if is_proportion else compute_mean_interval
    low, high = compute_interval(np.vstack(list(values.values())), groups, comparison_count=comparison_count)
    means = map(compute_nanmean, values.values())
    estimates = zip(means, np.split(low, len(values)), np.split(high, len(values)), strict=True)
    columns: dict[str, np.ndarray] = {}
    for name, estimate in zip(values, estimates, strict=True):
        columns.update(zip(get_estimate_columns(name), estimate, strict=True))
    return columns


def compute_nanmean(values: RowValues) -> CellValues:
    """Return each cell's mean, ignoring NaN. Unlike `np.nanmean`, an all-NaN cell causes no warning."""
    counts = (~np.isnan(values)).sum(axis=1)
    return np.nansum(values, axis=1) / np.where(counts, counts, np.nan)


def compute_mean_interval(values: RowValues, groups: ArrayLike, *, comparison_count: int = 1) -> Interval:
    """Return the interval of each cell's mean. For a paired difference, pass the difference of each row."""
    return Jackknife.from_rows(values, groups).compute_interval(comparison_count)


def compute_ratio_interval(
    numerators: RowValues, denominators: RowValues, groups: ArrayLike, *, comparison_count: int = 1
) -> Interval:
    """Return the interval of each cell's ratio of means. `denominators` broadcasts against `numerators`."""
    return Jackknife.from_rows(numerators, groups, denominators).compute_interval(comparison_count)


def compute_accuracy_gap_interval(gaps: RowValues, groups: ArrayLike, *, comparison_count: int = 1) -> Interval:
    """Return the interval of a paired difference of accuracies, given each row's difference: -1, 0 or 1.

    The variance includes one extra discordant row in each direction (Bonett and Price 2012). Without them, a few
    discordant rows that all favor one side would exclude zero. The values are bounded, so skewness is ignored.
    """
    gap = Jackknife.from_rows(gaps, groups)
    row_counts = (~np.isnan(gaps)).sum(axis=1).clip(1)
    half_width = gap.compute_critical_value(comparison_count) * np.sqrt(gap.variance + 2 / row_counts**2)
    return (gap.estimate - half_width).clip(-1, 1), (gap.estimate + half_width).clip(-1, 1)


def compute_accuracy_interval(is_correct: RowValues, groups: ArrayLike, *, comparison_count: int = 1) -> Interval:
    """Return Wilson's interval of each cell's proportion, with Student's t and the effective row count."""
    jackknife = Jackknife.from_rows(is_correct, groups)
    proportion = jackknife.estimate.clip(0, 1)
    row_variance = proportion * (1 - proportion)
    row_counts = (~np.isnan(is_correct)).sum(axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        effective_count = np.fmin(row_variance / jackknife.variance, row_counts)
        effective_count = np.where(row_variance > 0, effective_count, row_counts)
        shrinkage = jackknife.compute_critical_value(comparison_count) ** 2 / effective_count
        # Wilson's interval allows for the skewness of independent rows, but not for the excess from clustered errors.
        row_skewness = np.abs(1 - 2 * proportion) / np.sqrt(row_counts * row_variance)
        excess_skewness = np.where(jackknife.variance > _MIN_VARIANCE, np.abs(jackknife.skewness) - row_skewness, 0)
        shrinkage *= 1 + _CLUSTER_SKEWNESS_WEIGHT * np.fmax(excess_skewness, 0)
    # Few errors cannot show whether errors cluster. With none, use the exact bound for groups that fail as a whole.
    worst_shrinkage = (comparison_count / (1 - CONFIDENCE)) ** (1 / (jackknife.degrees_of_freedom + 1)) - 1
    minority_counts = row_counts * np.minimum(proportion, 1 - proportion)
    shrinkage += np.maximum(worst_shrinkage - shrinkage, 0) / (1 + minority_counts)
    shrinkage[np.isnan(jackknife.variance)] = np.nan
    center = (proportion + shrinkage / 2) / (1 + shrinkage)
    half_width = np.sqrt(shrinkage * row_variance + shrinkage**2 / 4) / (1 + shrinkage)
    return (center - half_width).clip(0, proportion), (center + half_width).clip(proportion, 1)
