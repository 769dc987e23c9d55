"""Plots of a table whose cells are sites, positions, heads and dimensions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from tl_probing.lens.hook_points.sites import get_layer
from tl_probing.results import figures as draw
from tl_probing.results.legends import add_legend

_MAX_TICKS = 40
_LABELED_DIM_COUNT = 3
_AXIS_LABELS = {"position": "Token and position", "head": "Head", "dim": "Dimension"}


class AxesLayout(NamedTuple):
    """The number of axes that a plot requires, and the default size of each in inches."""

    axes_count: int
    width: float
    height: float


def get_varying_columns(table: pd.DataFrame) -> list[str]:
    """Return the key columns other than `site` that have several values."""
    return [name for name in _AXIS_LABELS if name in table and table[name].nunique() > 1]


def get_row_layout(row_count: int) -> AxesLayout:
    """Return the layout of a plot with one labeled row for each variant or set of heads."""
    return AxesLayout(1, 5.0, 1.3 + 0.38 * min(row_count, _MAX_TICKS))


def get_cell_layout(table: pd.DataFrame) -> AxesLayout:
    """Return the layout that `plot_cells` requires."""
    if _has_head_sets(table):
        return get_row_layout(len(table))
    if not (x_columns := _get_x_columns(table)):
        return AxesLayout(1, 5.5, 3.5)
    facets = _split_into_facets(table)
    if _has_dim_points(table):
        return AxesLayout(len(facets), 5.5, 3.5)
    width = 2.5 + 0.25 * min(table[x_columns[0]].nunique(), _MAX_TICKS // 2)
    height = 2 + 0.18 * min(facets[0][1][_get_row_column(table)].nunique(), _MAX_TICKS)
    return AxesLayout(len(facets), max(width, 4.5), height)


def plot_cells(
    all_axes: Sequence[Axes], table: pd.DataFrame, columns: list[str], label: str, tokens: Mapping[int, str]
) -> None:
    """Plot curves by layer if each site has one cell, or else heat maps. `columns` name a value and its bounds."""
    if _has_head_sets(table):
        _plot_head_sets(all_axes[0], table, columns, label)
    elif _has_dim_points(table):
        for axes, (title, rows) in zip(all_axes, _split_into_facets(table), strict=True):
            _plot_dims(axes, rows, columns[0], label)
            draw.set_title(axes, title)
    elif x_columns := _get_x_columns(table):
        color_limit = np.nanmax(np.abs(table[columns[0]]), initial=0) or 1
        for axes, (title, rows) in zip(all_axes, _split_into_facets(table), strict=True):
            image = _plot_heatmap(axes, rows, x_columns[0], columns[0], color_limit, tokens)
            draw.set_title(axes, title)
        figure = all_axes[0].figure
        parents = [axes for axes in all_axes if axes.figure is figure]
        figure.colorbar(image, ax=parents, label=draw.wrap_label(label), shrink=0.9)
    else:
        _plot_curves(all_axes[0], table, columns, label)


def _has_head_sets(table: pd.DataFrame) -> bool:
    """Return whether each row is a set of heads from several layers, whose site is a pattern."""
    return _get_row_column(table) == "head" and not _get_x_columns(table)


def _has_dim_points(table: pd.DataFrame) -> bool:
    """Return whether dimensions are plotted as points. Named sets of heads are the labeled rows of a heat map."""
    varying = get_varying_columns(table)
    return "dim" in varying and not (varying == ["head", "dim"] and _get_row_column(table) == "head")


def _get_row_column(table: pd.DataFrame) -> str:
    return "head" if "*" in table["site"].iloc[0] else "site"


def _get_x_columns(table: pd.DataFrame) -> list[str]:
    """Return the column on a heat map's x axis, followed by any that require separate heat maps."""
    return [name for name in get_varying_columns(table) if name != _get_row_column(table)]


def _split_into_facets(table: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """Return a title and the rows of each axes: one for each pattern and value of any further varying column."""
    x_columns = _get_x_columns(table)
    # A plot of dimensions has a point for every cell, at all positions and heads.
    others = [] if "dim" in x_columns else x_columns[1:]
    names = [name for name in ("strength", *others) if name in table and table[name].nunique() > 1]
    facets = table.groupby([table["site"].map(draw.get_site_pattern), *names], sort=False)
    return [
        (", ".join([pattern, *(f"{name} {value:g}" for name, value in zip(names, values, strict=True))]), rows)
        for (pattern, *values), rows in facets
    ]


def _plot_head_sets(axes: Axes, table: pd.DataFrame, columns: list[str], label: str) -> None:
    value, low, high = table[columns].to_numpy(dtype=float).T
    axes.barh(range(len(table)), value, color=draw.get_color(0), height=0.6)
    axes.hlines(range(len(table)), low, high, color=draw.get_foreground_color())
    draw.plot_zero_line(axes, "x")
    names = table["head"]
    if table["site"].nunique() > 1:
        names = names + " at " + table["site"].str.rpartition(".")[2]
    draw.set_tick_labels(axes, "y", list(names))
    axes.set(xlabel=draw.wrap_label(label), ylim=(len(table) - 0.5, -0.5))


def _plot_dims(axes: Axes, table: pd.DataFrame, value_column: str, label: str) -> None:
    """Plot a point for each cell by dimension, because a heat map of thousands of columns would hide single ones."""
    layers = [get_layer(site) or 0 for site in table["site"]]
    has_layers = len(set(layers)) > 1
    points = axes.scatter(
        table["dim"],
        table[value_column],
        s=draw.get_marker_size(0.5) ** 2,
        c=layers if has_layers else draw.get_color(0),
        linewidths=0,
    )
    if has_layers:
        axes.figure.colorbar(points, ax=axes, label="Layer", ticks=MaxNLocator(integer=True))
    other_columns = [name for name in get_varying_columns(table) if name != "dim"]
    for row in table.loc[table[value_column].abs().nlargest(_LABELED_DIM_COUNT).index].to_dict("records"):
        text = ", ".join([f"{row['dim']:.0f}", *(f"{name} {row[name]}" for name in other_columns)])
        point = row["dim"], row[value_column]
        axes.annotate(text, point, (-3, 0), textcoords="offset points", ha="right", fontsize="x-small")
    axes.set(xlabel=_AXIS_LABELS["dim"], ylabel=draw.wrap_label(label))


def _plot_curves(axes: Axes, table: pd.DataFrame, columns: list[str], label: str) -> None:
    patterns = table["site"].map(draw.get_site_pattern)
    if patterns.nunique() > 1 and table["site"].map(get_layer).notna().all():
        for index, (pattern, rows) in enumerate(table.groupby(patterns, sort=False)):
            x = draw.set_site_axis(axes, list(rows["site"]))
            color = draw.get_color(index)
            draw.plot_curve(axes, x, rows[columns], color, str(pattern).removeprefix("blocks.*."))
        axes.set_xlabel("Layer")
        add_legend(axes)
    else:
        draw.plot_curve(axes, draw.set_site_axis(axes, list(table["site"])), table[columns], draw.get_color(0))
    draw.plot_zero_line(axes, "y")
    axes.set_ylabel(draw.wrap_label(label))


def _plot_heatmap(
    axes: Axes, table: pd.DataFrame, x_column: str, value_column: str, color_limit: float, tokens: Mapping[int, str]
) -> AxesImage:
    row_column = _get_row_column(table)
    grid = table.pivot(index=row_column, columns=x_column, values=value_column).loc[table[row_column].unique()]
    image = axes.imshow(
        grid.to_numpy(float), cmap="RdBu", vmin=-color_limit, vmax=color_limit, aspect="auto", origin="lower"
    )
    is_position = x_column == "position"
    names = [f"{tokens.get(key, '').strip(' ')} {key}" if is_position else key for key in grid.columns]
    draw.set_tick_labels(axes, "x", names, may_rotate=is_position)
    layers = ["" if (layer := get_layer(site)) is None else layer for site in grid.index]
    draw.set_tick_labels(axes, "y", layers if row_column == "site" else list(grid.index))
    axes.set(xlabel=_AXIS_LABELS[x_column], ylabel="Layer" if row_column == "site" else "Heads")
    return image
