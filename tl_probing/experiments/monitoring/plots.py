"""The figure of a monitor's evaluation."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tl_probing.experiments.monitoring.error_rates import FALSE_NEGATIVE_COLUMNS, FALSE_POSITIVE_COLUMNS
from tl_probing.results import figures as draw
from tl_probing.results.legends import add_legend

_MAX_PLOTTED_SLICES = 20


def plot_check(
    table: pd.DataFrame,
    roc: pd.DataFrame | None,
    reliability: pd.DataFrame,
    threshold: float,
    target_rate: float | None,
    ax: draw.UserAxes,
) -> Figure:
    costliest = table.loc[(table["cost"] * table["rows"]).nlargest(_MAX_PLOTTED_SLICES).index.sort_values()]
    figure, all_axes = draw.create_figure(3, ax=ax, width=4, height=max(3.5, 1 + 0.3 * len(costliest)))
    _plot_roc(all_axes[0], roc, table.iloc[0], target_rate)
    _plot_reliability(all_axes[1], reliability, threshold)
    _plot_error_rates(all_axes[2], costliest)
    return figure


def _plot_roc(axes: Axes, roc: pd.DataFrame | None, overall: pd.Series, target_rate: float | None) -> None:
    # Low rates matter most, so the axis is logarithmic above the smallest rate that the negatives can show.
    smallest_rate = min(1 / max(overall["rows"] - overall["positives"], 1), target_rate or 1, 0.1)
    linear_limit = 10.0 ** np.floor(np.log10(smallest_rate))
    axes.set_xscale("symlog", linthresh=linear_limit, linscale=0.7)
    chance = np.append(0, np.geomspace(linear_limit, 1, 50))
    axes.plot(chance, chance, color=draw.GRAY, linestyle="--", label="Chance")
    if roc is not None:
        label = f"AUROC {overall['auroc']:.3f}"
        axes.plot(roc["false_positive_rate"], roc["true_positive_rate"], color=draw.get_color(0), label=label)
    if target_rate is not None:
        axes.axvline(target_rate, color=draw.GRAY, linestyle=":", label="Target rate")
    x, x_low, x_high = overall[list(FALSE_POSITIVE_COLUMNS)].astype(float)
    y, y_high, y_low = 1 - overall[list(FALSE_NEGATIVE_COLUMNS)].astype(float)
    axes.hlines(y, x_low, x_high, color=draw.get_color(5))
    axes.vlines(x, y_low, y_high, color=draw.get_color(5))
    axes.plot(x, y, "o", color=draw.get_color(5), label="Threshold", clip_on=False)
    axes.set(xlabel="False-positive rate", ylabel="True-positive rate", xlim=(0, 1), ylim=(0, 1.03))
    axes.xaxis.set_major_formatter(lambda rate, _: f"{100 * rate:g}%" if rate else "0")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(axes)


def _plot_reliability(axes: Axes, bins: pd.DataFrame, threshold: float) -> None:
    axes.plot([0, 1], [0, 1], color=draw.GRAY, linestyle="--", label="Perfect calibration")
    axes.axvline(threshold, color=draw.get_color(5), linestyle=":", label="Threshold")
    axes.vlines(bins["probability"], bins["ci_low"], bins["ci_high"], color=draw.get_color(0))
    axes.scatter(
        bins["probability"],
        bins["share_positive"],
        color=draw.get_color(0),
        s=draw.get_marker_size(0.7) ** 2,
        label="Observed",
    )
    axes.set(xlabel="Predicted probability", ylabel="Fraction of positives")
    add_legend(axes)


def _plot_error_rates(axes: Axes, table: pd.DataFrame) -> None:
    y = np.arange(len(table))
    for (rate, low, high), offset, color, marker, label in (
        (FALSE_POSITIVE_COLUMNS, -0.15, draw.get_color(1), "s", "False positives"),
        (FALSE_NEGATIVE_COLUMNS, 0.15, draw.get_color(2), "o", "False negatives"),
    ):
        axes.hlines(y + offset, table[low], table[high], color=color)
        axes.scatter(table[rate], y + offset, s=draw.get_marker_size(0.7) ** 2, color=color, marker=marker, label=label)
    draw.set_tick_labels(axes, "y", list(table["slice"]))
    axes.set(xlabel="Error rate", ylim=(len(table) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=None))
    add_legend(axes)
