"""One figure that compares an estimate across several results."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tl_probing.results import figures as draw
from tl_probing.results.figures import UserAxes
from tl_probing.results.intervals import get_estimate_columns
from tl_probing.results.legends import add_legend
from tl_probing.results.result import Result

_MARKERS = ("o", "s", "^", "D", "v", "P", "X")
# The columns that can distinguish several rows of one site.
_KEY_COLUMNS = (
    "metric", "label", "variant", "method", "condition", "strength", "position", "head", "dim", "seed", "site",
    "graph", "rho", "length",
)  # fmt: skip


def plot_comparison(
    results: Mapping[str, Result],
    column: str,
    *,
    x: str | None = "site",
    where: Mapping[str, Any] | None = None,
    ax: UserAxes = None,
) -> Figure:
    """Plot one column of several results in the same axes, with its intervals.

    The intervals are each result's own. Whether they overlap is not a test of the difference.

    Args:
        results: The results, by the name to show for each.
        column: The column of their tables to plot, such as "accuracy" or "pooled_effect".
        x: The column on the x axis: "site" or a numeric one. With None, each result is one bar.
        where: The value to select in each column that distinguishes several rows at one `x`.
        ax: The one matplotlib axes to draw into. Defaults to a new figure.

    Returns:
        The figure.

    Raises:
        ValueError: If a table lacks a column, or has no row or several rows for one `x`.

    Example:
        >>> tlp.plot_comparison({"GPT-2": gpt2_sweep, "SmolLM2": smol_sweep}, "selectivity")
        >>> tlp.plot_comparison({"A": steered, "B": other}, "value", where={"condition": "real", "strength": 2})
    """
    if not isinstance(results, Mapping) or not results or not all(isinstance(r, Result) for r in results.values()):
        raise TypeError('results must be a non-empty dict of results by name, such as {"GPT-2": sweep}.')
    tables = {name: _select_rows(name, result.table, column, x, where or {}) for name, result in results.items()}
    estimates = [table.reindex(columns=_find_estimate_columns(table, column)) for table in tables.values()]
    # Each result takes a labeled bar or a legend entry, so many results require a taller figure.
    height = max(3.5, 1 + 0.45 * len(tables)) if x is None else max(3.5, 2.5 + 0.3 * len(tables))
    figure, (axes,) = draw.create_figure(ax=ax, height=height)
    if x is None:
        draw.plot_bars(axes, tables, pd.concat([estimate.set_axis(range(3), axis=1) for estimate in estimates]))
        axes.set_xlabel(_format_label(column))
        return figure
    coordinates = _set_x_axis(axes, x, [table[x] for table in tables.values()])
    styles = zip(cycle(draw.get_colors()), cycle(_MARKERS))
    for name, values, estimate, (color, marker) in zip(tables, coordinates, estimates, styles, strict=False):
        draw.plot_curve(axes, values, estimate, color, str(name), marker=marker)
    axes.set_ylabel(_format_label(column))
    add_legend(axes)
    return figure


def _select_rows(name: str, table: pd.DataFrame, column: str, x: str | None, where: Mapping[str, Any]) -> pd.DataFrame:
    if missing := [key for key in (column, x, *where) if key is not None and key not in table]:
        raise ValueError(f"The table of {name!r} has no column {missing[0]!r}. Its columns are {list(table)}.")
    for key, value in where.items():
        if not (is_selected := table[key].isin([value])).any():
            raise ValueError(f"No row of {name!r} has {key}={value!r}. The values are {table[key].unique().tolist()}.")
        table = table[is_selected]
    is_repeated = len(table) > 1 if x is None else table[x].duplicated().any()
    if is_repeated:
        keys = [key for key in _KEY_COLUMNS if key != x and key in table and table[key].nunique() > 1]
        raise ValueError(
            f"The table of {name!r} has several rows{f' for one {x}' if x else ''}. Select one with where=, in the "
            f"columns {keys or list(table)}."
        )
    return table


def _find_estimate_columns(table: pd.DataFrame, column: str) -> list[str]:
    """Return the names of `column` and of its bounds, which follow it or share its name. Absent bounds become NaN."""
    following = list(table)[table.columns.get_loc(column) + 1 :][:2]
    is_interval = [str(name).rpartition("_")[2] for name in following] == ["low", "high"]
    return [column, *following] if is_interval else get_estimate_columns(column)


def _set_x_axis(axes: Axes, x: str, columns: list[pd.Series]) -> list[pd.Series]:
    """Label the x axis, and return the coordinates of each column's values."""
    if x != "site":
        if not all(pd.api.types.is_numeric_dtype(values) for values in columns):
            raise ValueError(f'x must be "site", None or a numeric column, got {x!r}.')
        axes.set_xlabel(_format_label(x))
        return columns
    sites = pd.concat(columns).unique().tolist()
    coordinate_by_site = dict(zip(sites, draw.set_site_axis(axes, sites), strict=True))
    return [values.map(coordinate_by_site) for values in columns]


def _format_label(column: str) -> str:
    return draw.wrap_label(column.replace("_", " ").capitalize())
