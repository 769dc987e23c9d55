"""Plots of probe scores."""

from collections.abc import Iterable, Mapping
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from tl_probing.experiments.probing.task import ACCURACY_COLUMNS, CONTROL_COLUMNS
from tl_probing.results import figures as draw
from tl_probing.results.intervals import get_estimate_columns
from tl_probing.results.legends import add_legend

# A line's label, x coordinates, score table, color and marker.
type ScoreSeries = tuple[str | None, ArrayLike, pd.DataFrame, str, str]

_SERIES_OFFSET = 0.06
# The second color is the control task's.
_LABEL_COLOR_INDICES = (0, 2, 3, 4, 5)


def create_axes(axes_count: int, ax: draw.UserAxes) -> tuple[Figure, list[Axes]]:
    """Return `axes_count` new axes, or the user's, who may give fewer to get only the first plots."""
    if ax is not None:
        axes_count = int(np.clip(np.asarray(ax, dtype=object).size, 1, axes_count))
    return draw.create_figure(axes_count, ax=ax, height=3.8, columns=2 if axes_count == 4 else 3)


def plot_probe_sweep(
    table: pd.DataFrame, best_site: str, comparisons: Mapping[str, pd.DataFrame], code: str | None, ax: draw.UserAxes
) -> Figure:
    """Plot accuracy and selectivity by site, then each of `comparisons`, then the compression by `code`."""
    names = ["accuracy", "selectivity", *comparisons, *table.columns.intersection(["compression"])]
    figure, all_axes = create_axes(len(names), ax)
    x = set_site_axes(all_axes, table, best_site)
    for name, axes in zip(names, all_axes, strict=False):
        if name == "accuracy":
            curves = [
                draw.AccuracyCurve("Task", x, table[list(ACCURACY_COLUMNS)], draw.get_color(0)),
                draw.AccuracyCurve("Control task", x, table[list(CONTROL_COLUMNS)], draw.get_color(1), "s"),
            ]
            draw.plot_accuracy(axes, curves, majority=table["majority"].iloc[0])
        elif name == "selectivity":
            plot_selectivity(axes, [(None, x, table, draw.get_color(2), "o")])
        elif name == "compression":
            axes.axhline(table["frequency_compression"].iloc[0], color=draw.GRAY, linestyle="--", label="Frequencies")
            baselines = comparisons.get("baseline", pd.DataFrame({"baseline": []}))
            for line in _build_curves(x, table, baselines, "baseline", get_estimate_columns("compression")):
                draw.plot_curve(axes, line.x, line.accuracy, line.color, line.label, marker=line.marker)
            axes.set_ylabel(f"Compression ({code} code)")
        else:
            curves = _build_curves(x, table, comparisons[name], name, list(ACCURACY_COLUMNS))
            draw.plot_accuracy(axes, curves, ylabel="Held-out accuracy" if name == "set" else "Test accuracy")
            axes.autoscale(axis="y")
        add_legend(axes)
    return figure


def plot_multi_label_sweep(
    table: pd.DataFrame, best: pd.DataFrame, baselines: pd.DataFrame | None, ax: draw.UserAxes
) -> Figure:
    """Plot every label's accuracy by site, then each label's scores at its selected site."""
    figure, (site_axes, *other_axes) = create_axes(2, ax)
    sites = table["site"].unique().tolist()
    x = draw.set_site_axis(site_axes, sites)
    order = x.argsort()
    accuracies = table["accuracy"].to_numpy().reshape(len(best), -1)
    means = table.groupby("site", sort=False)[["accuracy", "control_accuracy"]].mean()
    if len(best) <= len(_LABEL_COLOR_INDICES):
        groups = table.groupby("label", sort=False)
        curves = [
            draw.AccuracyCurve(str(name), x, rows[list(ACCURACY_COLUMNS)], color, marker)
            for (name, rows), color, marker in zip(
                groups, map(draw.get_color, _LABEL_COLOR_INDICES), "o^vDP", strict=False
            )
        ]
    else:
        lines = site_axes.plot(
            x[order], accuracies.T[order], ".-", color=draw.get_color(4), alpha=0.5, linewidth=draw.get_line_width(0.4)
        )
        lines[0].set_label("Each label")
        curves = [draw.AccuracyCurve("Mean", x, means["accuracy"], draw.get_color(0))]
    curves.append(draw.AccuracyCurve("Mean control task", x, means["control_accuracy"], draw.get_color(1), "s", ":"))
    draw.plot_accuracy(site_axes, curves)
    site_axes.axhline(best["majority"].mean(), color=draw.GRAY, linestyle="--", label="Mean majority")
    add_legend(site_axes)
    for axes in other_axes:
        _plot_scores_by_label(axes, best, baselines)
    return figure


def _plot_scores_by_label(axes: Axes, best: pd.DataFrame, baselines: pd.DataFrame | None) -> None:
    x = np.arange(len(best))
    axes.vlines(x, best["ci_low"], best["ci_high"], color=draw.get_color(0))
    axes.plot(x, best["majority"], "_", color=draw.GRAY, label="Majority baseline")
    curves = [
        draw.AccuracyCurve("Task", x, best["accuracy"], draw.get_color(0), "o", ""),
        draw.AccuracyCurve("Control task", x, best["control_accuracy"], draw.get_color(1), "s", ""),
    ]
    groups = () if baselines is None else baselines.groupby("baseline", sort=False)
    for (name, rows), color, marker in zip(groups, cycle(draw.get_colors()[2:]), cycle("^vDP*")):
        curves.append(draw.AccuracyCurve(str(name), x, rows["accuracy"], color, marker, ""))
    draw.plot_accuracy(axes, curves)
    draw.set_tick_labels(axes, "x", list(best["label"]), may_rotate=True)
    axes.set(xlabel="Label, at its selected site", xlim=(-0.5, len(x) - 0.5))
    add_legend(axes)


def plot_probe_comparison(
    series: list[ScoreSeries], ax: draw.UserAxes, majority: float | None = None
) -> tuple[Figure, list[Axes]]:
    """Plot the accuracy of several probes, then their selectivity."""
    figure, (accuracy_axes, *other_axes) = create_axes(2, ax)
    curves = [
        draw.AccuracyCurve(label, x, table[list(ACCURACY_COLUMNS)], color, marker)
        for label, x, table, color, marker in series
    ]
    draw.plot_accuracy(accuracy_axes, curves, majority=majority)
    accuracy_axes.autoscale(axis="y")
    for axes in other_axes:
        plot_selectivity(axes, series)
    return figure, [accuracy_axes, *other_axes]


def plot_selectivity(axes: Axes, series: Iterable[ScoreSeries]) -> None:
    for label, x, table, color, marker in series:
        draw.plot_curve(axes, x, 100 * table[get_estimate_columns("selectivity")], color, label, marker=marker)
    draw.plot_zero_line(axes, "y")
    axes.set_ylabel("Selectivity (points)")


def set_site_axes(all_axes: list[Axes], table: pd.DataFrame, best_site: str) -> np.ndarray:
    """Put the table's sites on each x axis, mark `best_site`, and return the sites' x coordinates."""
    sites = list(table["site"])
    for axes in all_axes:
        x = draw.set_site_axis(axes, sites)
        if len(sites) == 1:
            axes.set_xlim(x[0] - 0.5, x[0] + 0.5)
            continue
        label = "Selected site" if axes is all_axes[0] else None
        axes.axvline(x[sites.index(best_site)], color=draw.GRAY, linestyle=":", label=label)
    return x


def _build_curves(
    x: np.ndarray, table: pd.DataFrame, comparison: pd.DataFrame, key: str, columns: list[str]
) -> list[draw.AccuracyCurve]:
    """Return the sweep's line, and one for each value of `key` in `comparison` that has `columns`."""
    curves = [
        draw.AccuracyCurve("In distribution" if key == "set" else "The model", x, table[columns], draw.get_color(0))
    ]
    groups = comparison.groupby(key, sort=False)
    for (name, rows), color, marker in zip(groups, cycle(draw.get_colors()[1:]), cycle("s^vDP*")):
        if columns[0] in rows and rows[columns[0]].notna().any():
            # At a single site the intervals are vertical lines, which would cover each other.
            offset = _SERIES_OFFSET * len(curves) * (len(x) == 1)
            curves.append(draw.AccuracyCurve(str(name), x + offset, rows[columns], color, marker))
    return curves
