"""The figure of a generation sweep: the change in the score, beside the change in the fluency loss."""

from itertools import cycle

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tl_probing.experiments.interventions.controlled.comparison import MEASURE_COLUMNS
from tl_probing.experiments.interventions.controlled.plots import plot_controls, plot_variants
from tl_probing.experiments.interventions.generation.tables import FLUENCY_CHANGE_COLUMNS, PROMPTING
from tl_probing.results import figures as draw
from tl_probing.results.cell_plots import get_row_layout
from tl_probing.results.legends import add_legend

_CHANGE_COLUMNS = list(MEASURE_COLUMNS["change"])
# The second color is the second control's.
_REAL_COLOR_INDICES = (0, 2, 3, 4, 5)
_MARKERS = "os^vDPX"


def plot_generation_sweep(table: pd.DataFrame, draws: pd.DataFrame, ax: draw.UserAxes) -> Figure:
    """Plot curves for sites, or rows for named variants, in two axes."""
    has_variants = "variant" in table
    height = get_row_layout((table["condition"] == "real").sum()).height + 0.5 if has_variants else 3.2
    figure, all_axes = draw.create_figure(2, ax=ax, width=4.2, height=height)
    # The shared plotting functions read the change columns.
    renamed = dict(zip(FLUENCY_CHANGE_COLUMNS, _CHANGE_COLUMNS, strict=True))
    fluency = [frame.drop(columns=_CHANGE_COLUMNS, errors="ignore").rename(columns=renamed) for frame in (table, draws)]
    labels = ("Change in score", "Change in fluency loss (nats)")
    for axes, (rows, draw_rows), label in zip(all_axes, ((table, draws), fluency), labels, strict=True):
        for change in rows.loc[rows["condition"] == PROMPTING, "change"]:
            draw_line = axes.axvline if has_variants else axes.axhline
            draw_line(change, color=draw.get_foreground_color(), linestyle=":", label="Prompting")
        if has_variants:
            plot_variants(axes, _label_variants(rows), _label_variants(draw_rows), "change", label)
        else:
            _plot_curves(axes, rows[rows["condition"] == "real"], draw_rows)
            axes.set_ylabel(draw.wrap_label(label))
    if not has_variants:
        add_legend(all_axes[0])
    return figure


def _label_variants(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows[rows["condition"] != PROMPTING]
    if (rows["strength"] == 1).all():
        return rows
    return rows.assign(variant=rows["variant"] + rows["strength"].map(", strength {:g}".format))


def _plot_curves(axes: Axes, real: pd.DataFrame, draws: pd.DataFrame) -> None:
    """Put the key with more values on the x axis. A control's band pools its draws over the other key."""
    is_by_site = real["site"].nunique() > real["strength"].nunique()
    if is_by_site and real["strength"].any():
        real, draws = (rows[rows["strength"] != 0] for rows in (real, draws))
    x_column, series_column = ("site", "strength") if is_by_site else ("strength", "site")
    x_values = list(real[x_column].unique())
    x_by_value = pd.Series(draw.set_site_axis(axes, x_values) if is_by_site else x_values, index=x_values)
    if not is_by_site:
        axes.set_xlabel("Strength")
    plot_controls(axes, draws, x_column, x_by_value, "change")
    has_one_pattern = real["site"].map(draw.get_site_pattern).nunique() == 1 and real["layer"].notna().all()
    styles = zip(cycle(map(draw.get_color, _REAL_COLOR_INDICES)), cycle(_MARKERS))
    for (value, rows), (color, marker) in zip(real.groupby(series_column, sort=False), styles, strict=False):
        label = f"Strength {value:g}" if is_by_site else f"Layer {rows['layer'].iloc[0]}" if has_one_pattern else value
        draw.plot_curve(axes, x_by_value[rows[x_column]], rows[_CHANGE_COLUMNS], color, str(label), marker=marker)
