"""Plotting an edit's effect beside the draws of its controls."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes

from tl_probing.experiments.interventions.controlled.comparison import CONTROL_LABELS, MEASURE_COLUMNS
from tl_probing.results.intervals import CONFIDENCE
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.legends import add_legend


def iterate_control_bands(
    draws: pd.DataFrame, key_column: str, measure: str
) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield each control's legend label, its color, and the median and central 95% of its draws by `key_column`."""
    levels = [0.5, (1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    controls = draws[draws["condition"] != "real"].groupby("condition", sort=False)
    for (condition, condition_draws), color in zip(controls, cycle([draw.GRAY, *draw.get_colors()[1:]])):
        quantiles = condition_draws.groupby(key_column)[measure].quantile(np.array(levels)).unstack()[levels]
        yield f"{CONTROL_LABELS.get(condition, condition).capitalize()} controls", color, quantiles


def plot_controls(axes: Axes, draws: pd.DataFrame, x_column: str, x_by_value: pd.Series, measure: str) -> None:
    """Plot each control's median and the central 95% of its draws. `x_by_value` maps `x_column` to coordinates."""
    for label, color, quantiles in iterate_control_bands(draws, x_column, measure):
        draw.plot_curve(axes, x_by_value[quantiles.index], quantiles, color, label, marker="", linestyle="--")
    draw.plot_zero_line(axes, "y")


def plot_variants(axes: Axes, table: pd.DataFrame, draws: pd.DataFrame, measure: str, label: str) -> None:
    """Plot a row for each `variant`: its real effect with the interval, above the band of each control."""
    real = table[table["condition"] == "real"]
    y_by_variant = pd.Series(range(len(real)), index=real["variant"])
    estimates = real.set_index("variant")[list(MEASURE_COLUMNS[measure])]
    series = [("Real", draw.get_color(0), estimates), *iterate_control_bands(draws, "variant", measure)]
    for index, (name, color, rows) in enumerate(series):
        y = y_by_variant[rows.index].to_numpy() + 0.5 * (index - (len(series) - 1) / 2) / len(series)
        value, low, high = rows.to_numpy(dtype=float).T
        axes.hlines(
            y, low, high, color=color, alpha=0.4 if index else 1, linewidth=draw.get_line_width(2.7 if index else 1)
        )
        axes.plot(
            value,
            y,
            "|" if index else "o",
            color=color,
            markersize=draw.get_marker_size(0.8),
            label=draw.escape_mathtext(name),
        )
    draw.plot_zero_line(axes, "x")
    draw.set_tick_labels(axes, "y", list(real["variant"]))
    axes.set(xlabel=draw.wrap_label(label), ylim=(len(real) - 0.5, -0.5))
    add_legend(axes)
