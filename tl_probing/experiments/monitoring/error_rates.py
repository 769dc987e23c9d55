"""The tables of a monitor's evaluation: error rates and cost by slice, calibration, and the ROC curve."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.metrics import roc_auc_score, roc_curve

from tl_probing.results.intervals import EstimateColumns, build_interval_columns, compute_accuracy_gap_interval

TRUE_POSITIVE_COLUMNS = ("true_positive_rate", "tp_low", "tp_high")
FALSE_POSITIVE_COLUMNS = ("false_positive_rate", "fp_low", "fp_high")
FALSE_NEGATIVE_COLUMNS = ("false_negative_rate", "fn_low", "fn_high")
COST_COLUMNS = ("cost", "cost_low", "cost_high")
SAVING_COLUMNS = ("saving", "saving_low", "saving_high")

_BIN_COUNT = 10


def build_reliability_table(rows: pd.DataFrame) -> pd.DataFrame:
    bins = rows.groupby(np.minimum(rows["probability"] * _BIN_COUNT, _BIN_COUNT - 1).astype(int))
    return pd.DataFrame(_score_bin(bin_rows) for _, bin_rows in bins)


def build_roc_table(rows: pd.DataFrame) -> pd.DataFrame | None:
    """Return the rates of flagging every unit with at least each score, or None if the units are of one class."""
    if rows["positive"].nunique() < 2:
        return None
    columns = ("false_positive_rate", "true_positive_rate", "score")
    return pd.DataFrame(dict(zip(columns, roc_curve(rows["positive"], rows["score"]), strict=True)))


def score_slice(rows: pd.DataFrame, costs: Sequence[float]) -> dict[str, Any]:
    """Return one table row. `rows` has the output of `Monitor.judge`, and positive, group, is_error and cost."""
    is_positive = rows["positive"]
    false_positives = _estimate_mean(rows[~is_positive], "is_error", FALSE_POSITIVE_COLUMNS)
    false_negatives = _estimate_mean(rows[is_positive], "is_error", FALSE_NEGATIVE_COLUMNS)
    cost = _estimate_mean(rows, "cost", COST_COLUMNS, is_proportion=False)
    weights = np.array(costs) * [1 - is_positive.mean(), is_positive.mean()]
    # The jackknife underestimates the upper bound if the sample contains no costly error.
    upper_bound = _compute_cost_upper_bound(weights, false_positives | false_negatives)
    cost["cost_high"] = np.maximum(cost["cost_high"], upper_bound)
    cost["cost_low"] = np.maximum(cost["cost_low"], 0)
    baseline_costs = costs[0] * ~is_positive if weights[0] <= weights[1] else costs[1] * is_positive
    savings = (baseline_costs - rows["cost"]).to_numpy()
    (saving_low,), (saving_high,) = compute_accuracy_gap_interval(savings[None] / max(costs), rows["group"])
    return {
        "rows": len(rows),
        "positives": int(is_positive.sum()),
        **_estimate_mean(rows[is_positive], "flagged", TRUE_POSITIVE_COLUMNS),
        **false_positives,
        **false_negatives,
        **cost,
        "blind_cost": weights.min(),
        "saving": savings.mean(),
        "saving_low": saving_low * max(costs),
        "saving_high": saving_high * max(costs),
        "auroc": roc_auc_score(is_positive, rows["score"]) if is_positive.nunique() == 2 else np.nan,
        "brier": np.mean((rows["probability"] - is_positive) ** 2),
        "raw_brier": np.mean((expit(rows["score"]) - is_positive) ** 2),
        "unfamiliar": rows["unfamiliar"].mean(),
    }


def _score_bin(rows: pd.DataFrame) -> dict[str, float]:
    positive_rate = _estimate_mean(rows, "positive", ("share_positive", "ci_low", "ci_high"))
    return {"probability": rows["probability"].mean(), "rows": len(rows), **positive_rate}


def _compute_cost_upper_bound(weights: np.ndarray, rates: dict[str, float]) -> float:
    """Bound the weighted sum of the two error rates, by adding their upper half-widths in quadrature."""
    values = np.array([rates["false_positive_rate"], rates["false_negative_rate"]])
    highs = np.nan_to_num([rates["fp_high"], rates["fn_high"]], nan=1)
    return np.nansum(weights * values) + np.sqrt(np.nansum((weights * (highs - values)) ** 2))


def _estimate_mean(
    rows: pd.DataFrame, column: str, names: EstimateColumns, *, is_proportion: bool = True
) -> dict[str, float]:
    """Return the mean of `column` and its interval under `names`. They are NaN if `rows` is empty."""
    if rows.empty:
        return dict.fromkeys(names, np.nan)
    samples = {names: rows[column].to_numpy()[None]}
    estimate = build_interval_columns(samples, rows["group"], is_proportion=is_proportion)
    return {name: values.item() for name, values in estimate.items()}
