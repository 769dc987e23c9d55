"""The figures of amnesic probing."""

from itertools import batched, cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tl_probing.experiments.erasure.behavior import CONTROLS
from tl_probing.experiments.erasure.methods import get_display_name
from tl_probing.results import figures as draw
from tl_probing.results.legends import add_legend

_CONDITION_LABELS = {
    "erased": "erased",
    "restored": "label restored",
    "permuted": "permuted label",
    "random": "random subspace",
    "noise": "noise",
    "shuffled": "shuffled labels",
}
# Indices of colors, with markers.
_BUILTIN_STYLES = {"leace": (0, "o"), "inlp": (5, "s"), "mean_projection": (2, "^")}
_CUSTOM_STYLES = [(1, "D"), (3, "v"), (4, "P")]


def draw_amnesic(
    table: pd.DataFrame, effects: pd.DataFrame, draws: pd.DataFrame, metric_name: object, ax: draw.UserAxes
) -> Figure:
    """Draw the effects of each metric, method and held-out set, the probe accuracies and any reliability.

    A single axes gets only the first effects. `metric_name` applies if the tables have no `metric` column.
    """
    if "metric" not in table:
        effects, draws = effects.assign(metric=metric_name), draws.assign(metric=metric_name)
    keys = ["metric", "method", "held_out"]
    grouped = effects.groupby(keys, sort=False)
    has_several_sites = table["site"].nunique() > 1
    has_reliability = table["selectivity"].notna().any()
    axes_count = len(grouped) + 1 + has_reliability
    column_count = 2 if axes_count == 4 else 3
    figure, all_axes = draw.create_figure(axes_count, ax=ax, width=4.4, height=3.9, columns=column_count)
    draw_effects = _draw_effects_by_site if has_several_sites else _draw_effects_at_one_site
    for axes, ((metric, method, held_out), group) in zip(all_axes, grouped, strict=False):
        draw_effects(axes, group, draws.merge(group[keys].head(1)), draw.wrap_label(f"Change in {metric}"))
        suffix = f" on {held_out}" if table["held_out"].nunique() > 1 else ""
        draw.set_title(axes, f"Erased by {get_display_name(method)}{suffix}")
    if has_several_sites:
        add_legend(all_axes[0])
    axes_per_metric = len(grouped) // effects["metric"].nunique()
    for metric_axes in batched(all_axes[: len(grouped)], axes_per_metric, strict=True):
        draw.match_limits(metric_axes, "y" if has_several_sites else "x")
    _draw_probe_accuracy(all_axes[len(grouped)], table[table["held_out"] == table["held_out"].iloc[0]])
    if has_reliability:
        draw_reliability(all_axes[-1], table)
    return figure


def _get_condition_colors() -> dict[str, str]:
    colors = draw.get_colors()
    return dict(zip(_CONDITION_LABELS, (colors[0], colors[2], colors[4], draw.GRAY, colors[1], colors[3]), strict=True))


def draw_reliability(axes: Axes, table: pd.DataFrame) -> None:
    """Draw completeness against selectivity, with a marker style for each method."""
    for method, (color, marker) in _assign_method_styles(table).items():
        runs = table[table["method"] == method]
        label = draw.wrap_label(get_display_name(method))
        axes.plot(runs["selectivity"], runs["completeness"], marker, color=color, label=label, alpha=0.7, clip_on=False)
    axes.set(xlabel="Selectivity", ylabel="Completeness", xlim=(0, 1), ylim=(0, 1))
    draw.set_title(axes, "Reliability (best at top right)")
    add_legend(axes)


def _assign_method_styles(table: pd.DataFrame) -> dict[str, tuple[str, str]]:
    """Return a color and a marker for each method in `table`."""
    custom_styles = cycle(_CUSTOM_STYLES)
    styles = {method: _BUILTIN_STYLES.get(method) or next(custom_styles) for method in table["method"].unique()}
    return {method: (draw.get_color(index), marker) for method, (index, marker) in styles.items()}


def _draw_effects_by_site(axes: Axes, effects: pd.DataFrame, draws: pd.DataFrame, axis_label: str) -> None:
    """Draw a curve with its interval for each seed, over the central 95% of each control's draws."""
    sites = list(effects["site"].unique())
    x = pd.Series(draw.set_site_axis(axes, sites), index=sites)
    for condition, color in _get_condition_colors().items():
        label = condition.capitalize()
        if condition in CONTROLS:
            changes = draws[draws["condition"] == condition].groupby("site")["change"]
            quantiles = pd.concat([changes.quantile(level) for level in (0.5, 0.025, 0.975)], axis=1)
            draw.plot_curve(axes, x[quantiles.index], quantiles, color, label, marker="", linestyle="--")
            continue
        for index, (_, rows) in enumerate(effects[effects["condition"] == condition].groupby("seed")):
            estimates = rows[["change", "ci_low", "ci_high"]]
            draw.plot_curve(axes, x[rows["site"]], estimates, color, None if index else label)
    draw.plot_zero_line(axes, "y")
    axes.set_ylabel(axis_label)


def _draw_effects_at_one_site(axes: Axes, effects: pd.DataFrame, draws: pd.DataFrame, axis_label: str) -> None:
    """Draw the erased and restored changes with their intervals, above a point for each draw of a control."""
    for index, (condition, color) in enumerate(_get_condition_colors().items()):
        is_control = condition in CONTROLS
        table = draws if is_control else effects
        rows = table[table["condition"] == condition]
        y = index + np.linspace(-0.3, 0.3, len(rows) + 2)[1:-1]
        axes.plot(rows["change"], y, "o", color=color, markersize=draw.get_marker_size(0.5 if is_control else 1))
        if not is_control:
            axes.hlines(y, rows["ci_low"], rows["ci_high"], color=color)
    axes.set_yticks(range(len(_CONDITION_LABELS)), [label.capitalize() for label in _CONDITION_LABELS.values()])
    draw.plot_zero_line(axes, "x")
    axes.set_xlabel(axis_label)
    axes.invert_yaxis()


def _draw_probe_accuracy(axes: Axes, table: pd.DataFrame) -> None:
    sites = list(table["site"].unique())
    x = draw.set_site_axis(axes, sites)
    means = table.groupby(["method", "site"]).mean(numeric_only=True)

    def build_curves(method: str, stage: str, color: str, label: str) -> list[draw.AccuracyCurve]:
        rows = means.loc[method].loc[sites]
        return [
            draw.AccuracyCurve(f"{label}, linear", x, rows[f"linear_{stage}"], color),
            draw.AccuracyCurve(f"{label}, MLP", x, rows[f"mlp_{stage}"], color, marker="x", linestyle=":"),
        ]

    curves = build_curves(table["method"].iloc[0], "before", draw.GRAY, "Intact")
    for method, (color, _) in _assign_method_styles(table).items():
        curves += build_curves(method, "after", color, get_display_name(method))
    draw.plot_accuracy(axes, curves, majority=table["majority"].mean(), ylabel="Accuracy")
    draw.set_title(axes, "Retrained probes")
    add_legend(axes)
