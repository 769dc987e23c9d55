"""Paired comparisons of a probe with chance, its controls and its baselines, and the verdict on all of them."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from jaxtyping import Bool, Shaped

from tl_probing.experiments.splitting import RowSubset
from tl_probing.probes.majority import find_majority_label
from tl_probing.results.intervals import EstimateColumns, compute_accuracy_gap_interval, get_estimate_columns
from tl_probing.results.verdicts import CANNOT_TELL, EFFECT, Verdict, decide_verdict


def build_gap_columns(
    name: str | EstimateColumns,
    is_correct: Bool[np.ndarray, "cell row"],
    other: Shaped[np.ndarray, "*cell row"],
    groups: np.ndarray,
    adjusted: tuple[str, int] | None = None,
) -> dict[str, np.ndarray]:
    """Return the columns of the paired difference between two accuracies.

    Args:
        name: The estimate's columns, as in `get_estimate_columns`.
        is_correct: Whether each prediction is correct.
        other: The accuracy to subtract, for each row.
        groups: The independent unit of each row.
        adjusted: The name of a further column, which says whether the gap is positive after adjustment, and the
            number of comparisons to adjust for.
    """
    gaps = is_correct.astype(float) - other
    estimate = gaps.mean(axis=1), *compute_accuracy_gap_interval(gaps, groups)
    columns = dict(zip(get_estimate_columns(name), estimate, strict=True))
    if adjusted is not None:
        column, comparison_count = adjusted
        columns[column] = compute_accuracy_gap_interval(gaps, groups, comparison_count=comparison_count)[0] > 0
    return columns


def build_chance_columns(
    is_correct: Bool[np.ndarray, "cell row"], test: RowSubset, comparison_count: int
) -> dict[str, np.ndarray | float]:
    """Return the columns `majority`, `above_chance` with its bounds, and the adjusted `is_above_chance`."""
    return build_majority_columns(is_correct, find_majority_rows(test.labels), test.groups, comparison_count)


def build_majority_columns(
    is_correct: Bool[np.ndarray, "cell row"],
    is_majority: Bool[np.ndarray, "*cell row"],
    groups: np.ndarray,
    comparison_count: int,
) -> dict[str, np.ndarray | float]:
    """Return the columns of `build_chance_columns`, for cells that may have different labels."""
    gap = build_gap_columns("above_chance", is_correct, is_majority, groups, ("is_above_chance", comparison_count))
    return {"majority": is_majority.mean(axis=-1), **gap}


def find_majority_rows(labels: np.ndarray) -> Bool[np.ndarray, " row"]:
    """Return the mask of the rows on which the majority baseline is correct."""
    return labels == find_majority_label(labels)


def get_bounds(row: pd.Series, name: str | EstimateColumns) -> tuple[float, float]:
    _, low, high = row[get_estimate_columns(name)]
    return low, high


def decide_comparisons(bounds: Mapping[str, Iterable[float]]) -> Verdict:
    """Claim an effect only if every interval in `bounds` is above zero. Requiring all needs no adjustment."""
    for name, (low, high) in bounds.items():
        verdict = decide_verdict(low, high)
        if not verdict.is_effect:
            return Verdict(verdict.label, f"for the gain over {name}, {verdict.reason}")
    *others, last = bounds
    if not others:
        return Verdict(EFFECT, f"for the gain over {last}, {verdict.reason}")
    return Verdict(EFFECT, f"the intervals of the gains over {', '.join(others)} and {last} exclude zero")


def decide_chance_comparison(row: pd.Series) -> Verdict:
    """Return the verdict on a table row's accuracy against chance, without adjustment."""
    verdict = decide_comparisons({"chance": get_bounds(row, "above_chance")})
    if verdict.is_effect or verdict.label == CANNOT_TELL or not is_underpowered(row["accuracy"], row["majority"]):
        return verdict
    if row["majority"] == 1:
        return Verdict(CANNOT_TELL, "all test rows have one label")
    return Verdict(CANNOT_TELL, "accuracy is far above chance, but there are too few test groups to confirm it")


def is_class_weighted(probe: object) -> bool:
    """Return whether a fitted probe weights its classes, and so trades accuracy for the recall of rare ones."""
    return getattr(probe, "class_weight", None) is not None or getattr(probe, "class_weighted_", False)


def is_underpowered(accuracy: float, baseline_accuracy: float) -> bool:
    """Whether a gain whose interval includes zero is too large to dismiss: it at least halves the error rate."""
    return 1 - accuracy <= (1 - baseline_accuracy) / 2
