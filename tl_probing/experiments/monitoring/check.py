"""Evaluating a monitor's error rates, cost and calibration on held-out rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.artifacts.provenance import Provenance
from tl_probing.experiments.monitoring.error_rates import (
    COST_COLUMNS,
    FALSE_NEGATIVE_COLUMNS,
    FALSE_POSITIVE_COLUMNS,
    SAVING_COLUMNS,
    TRUE_POSITIVE_COLUMNS,
    build_reliability_table,
    build_roc_table,
    score_slice,
)
from tl_probing.experiments.probing.card import format_settings
from tl_probing.results.intervals import EstimateColumns, compute_accuracy_interval
from tl_probing.results.result import Result, format_estimate
from tl_probing.results.verdicts import CANNOT_TELL, Verdict, decide_verdict
lazy from tl_probing.experiments.monitoring.plots import plot_check
lazy from tl_probing.results.figures import UserAxes


@dataclass(eq=False, repr=False)
class MonitorCheck(Result, kind="monitor check"):
    """The result of `Monitor.evaluate`: error rates and mean cost, overall and by slice, with 95% intervals.

    The table has the columns slice, rows (the count of tokens or texts: the monitor's `unit`), positives,
    true_positive_rate (tp_low, tp_high), false_positive_rate (fp_low, fp_high), false_negative_rate (fn_low, fn_high),
    cost (cost_low, cost_high), blind_cost, saving (saving_low, saving_high), auroc, brier, raw_brier and unfamiliar.
    `blind_cost` is the lower cost of flagging every row or none, and `saving` is `blind_cost - cost`. `raw_brier` is
    the Brier score before calibration. A rate is NaN in a slice with no row of its class. With a target rate,
    `exceeds_target` says whether the false-positive rate is clearly above it, adjusted for the number of slices.

    Attributes:
        reliability: The calibration curve: the fraction of positive rows in each of ten probability bins.
        roc: The false_positive_rate and true_positive_rate at each threshold `score`, or None with one class.
    """

    title = "Can the monitor be trusted?"

    reliability: pd.DataFrame
    roc: pd.DataFrame | None = None

    @property
    def verdict(self) -> Verdict:
        """Whether the monitor costs less than flagging every row or none, over all rows.

        With a target rate, whether it flags positives more often than negatives, which random flags would not.
        """
        overall = self.table.iloc[0]
        if overall["positives"] in (0, overall["rows"]):
            return Verdict(CANNOT_TELL, "the rows are all positive or all negative")
        if self._target_rate is not None:
            quantity = "the true-positive rate minus the false-positive rate"
            low, high = overall["tp_low"] - overall["fp_high"], overall["tp_high"] - overall["fp_low"]
        else:
            quantity = "the cost saving over flagging all rows or none"
            # A result saved without the paired interval treats `blind_cost` as a constant.
            low = overall.get("saving_low", overall["blind_cost"] - overall["cost_high"])
            high = overall.get("saving_high", overall["blind_cost"] - overall["cost_low"])
        verdict = decide_verdict(low, high)
        return Verdict(verdict.label, f"for {quantity}, {verdict.reason}")

    @property
    def card(self) -> dict[str, str]:
        """The monitor's probe, unit and threshold as text, by heading."""
        monitor = self.provenance["monitor"]
        threshold = "from the costs {:g} of a false positive and {:g} of a false negative".format(*monitor["costs"])
        if point := monitor.get("operating_point"):
            counts = "; ".join(f"{name}: {count:,}" for name, count in point["negatives"].items())
            threshold = (
                f"for a false-positive rate of {point['false_positive_rate']:g}, from held-out negatives ({counts})"
            )
        return {
            "Model": f"{monitor['trained_on']['model']['name']}, at {self.provenance['site']}",
            "Probe": format_settings(monitor.get("probe", {})) or "not recorded",
            "Flags": f"{monitor['positive']!r}, for each {monitor.get('unit', 'row')}",
            "Threshold": f"{monitor['threshold']:.3g}, {threshold}",
            "What this shows": "The error rates of this monitor at this threshold, on data like this. They do not hold "
            "for other lengths or topics, or for texts that were written to evade it.",
        }

    @property
    def _target_rate(self) -> float | None:
        return (self.provenance["monitor"].get("operating_point") or {}).get("false_positive_rate")

    def summary(self) -> str:
        """Summarize the result.

        Returns:
            The verdict and the error rates over all rows. Without a target rate, also the cost and the Brier score.
        """
        overall = self.table.iloc[0]
        monitor = self.provenance["monitor"]
        rows = self.provenance["rows"]

        def format_columns(columns: EstimateColumns, style: str) -> str:
            value, low, high = overall[list(columns)]
            return "unknown" if pd.isna(value) else format_estimate(value, low, high, style)

        exclusions = ""
        if rows["left_out"]:
            exclusions = (
                f" The evaluation excludes {rows['left_out']:,} of the given rows, because of overlap with the "
                "monitor's training or calibration rows."
            )
        units = f"{overall['rows']:,} {'texts' if monitor.get('unit') in ('text', 'last token') else 'rows'}"
        opening = self.verdict.format_opening()
        if self._target_rate is not None:
            exceeding = self.table["slice"][self.table["exceeds_target"]]
            warning = (
                f" The false-positive rate EXCEEDS the target in: {'; '.join(exceeding)}." if len(exceeding) else ""
            )
            return (
                f"{opening} On {units}, with the threshold for {monitor['positive']!r} set for a false-positive rate "
                f"of {100 * self._target_rate:g}%, the true-positive rate is "
                f"{format_columns(TRUE_POSITIVE_COLUMNS, '.1%')} and the false-positive rate is "
                f"{format_columns(FALSE_POSITIVE_COLUMNS, '.1%')}.{warning}{exclusions}"
            )
        saving = f", a saving of {format_columns(SAVING_COLUMNS, '.3f')}" if "saving" in overall else ""
        calibration = (
            f"The Brier score is {overall['brier']:.3f}, and {overall['raw_brier']:.3f} without calibration."
            if monitor["calibration"]
            else "The monitor is not calibrated."
        )
        return (
            f"{opening} On {units}, with the class {monitor['positive']!r} flagged above a probability of "
            f"{monitor['threshold']:.3g}, the false-positive rate is {format_columns(FALSE_POSITIVE_COLUMNS, '.1%')} "
            f"and the false-negative rate is {format_columns(FALSE_NEGATIVE_COLUMNS, '.1%')}. The mean cost is "
            f"{format_columns(COST_COLUMNS, '.3f')}, against {overall['blind_cost']:.3f} for "
            f"flagging all rows or none{saving}. {calibration}{exclusions}"
        )

    def details(self) -> dict[str, pd.DataFrame]:
        """List the additional tables of the report.

        Returns:
            The card and the calibration curve, by heading.
        """
        return {
            "Monitor card": pd.DataFrame(self.card.items(), columns=["item", "value"]),
            "Calibration": self.reliability,
        }

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot the ROC curve, the calibration curve, and the error rates of the 20 slices with the highest total cost.

        Args:
            ax: Three axes, or one for the ROC curve alone. Defaults to a new figure.

        Returns:
            A matplotlib figure.
        """
        threshold = self.provenance["monitor"]["threshold"]
        # Files of release 0.1.0 have no ROC table.
        roc = build_roc_table(self.examples) if self.roc is None else self.roc
        return plot_check(self.table, roc, self.reliability, threshold, self._target_rate, ax)


def check_monitor(
    units: pd.DataFrame,
    scores: pd.DataFrame,
    groups: np.ndarray,
    slices: Mapping[str, np.ndarray],
    provenance: Provenance,
) -> MonitorCheck:
    """Evaluate `scores`: the output of `Monitor.judge` for `units`, with the true class in the column `positive`."""
    monitor = provenance["monitor"]
    false_positive_cost, false_negative_cost = monitor["costs"]
    is_error = scores["flagged"] != scores["positive"]
    scores = scores.assign(cost=is_error * np.where(scores["positive"], false_negative_cost, false_positive_cost))
    rows = scores.assign(group=groups, is_error=is_error)
    table = pd.DataFrame(
        {"slice": name, **score_slice(rows.iloc[members], monitor["costs"])} for name, members in slices.items()
    )
    if point := monitor["operating_point"]:
        false_positives = np.where(scores["positive"], np.nan, scores["flagged"])
        lower_bounds = (
            compute_accuracy_interval(false_positives[None, members], groups[members], comparison_count=len(slices))[0]
            for members in slices.values()
        )
        table["exceeds_target"] = np.concatenate(list(lower_bounds)) > point["false_positive_rate"]
    return MonitorCheck(table, units.join(scores), provenance, build_reliability_table(rows), build_roc_table(rows))
