"""The result of a steering or edit sweep."""

from dataclasses import dataclass

import pandas as pd
lazy from matplotlib.axes import Axes

from tl_probing.experiments.interventions.controlled.comparison import MEASURE_COLUMNS
from tl_probing.experiments.interventions.controlled.plots import plot_controls
from tl_probing.experiments.interventions.controlled.result import ControlledSweep
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.cell_plots import (
    AxesLayout,
    get_cell_layout,
    get_varying_columns,
    plot_cells,
)
lazy from tl_probing.results.legends import add_legend


@dataclass(eq=False, repr=False)
class EditSweep(ControlledSweep, kind="edit sweep"):
    """The result of `edit_sweep` or `steer_sweep`.

    `plot` draws the real effect and its interval over the central 95% of each control's draws: in one axes for one
    site, and otherwise in one for each nonzero strength. If several positions or heads were swept, it draws heat maps
    without controls. With a dict of metrics, every table has a `metric` column, and each metric has its own axes.

    Attributes:
        table: A row for each cell, strength and condition ("real", or a kind of control). `value` is the mean metric
            and `change` its difference from the unedited run, each with a 95% interval over prompts; a control's are
            averaged over its draws. In a real row, `p_random` is the fraction of draws, the real edit included, that
            changed the metric at least as much in either direction, and `p_random_adjusted` compares it with each
            draw's maximum over all cells and strengths. Every other control has such columns too. `verdict` is
            "effect", "no clear effect" or "cannot tell". With a target, `pooled_effect` is the mean change over the
            mean gap, and `effect` the mean of the prompts' own ratios.
        examples: A row for each draw and prompt.
        provenance: The model, the metric and the settings.
        draws: The means of each draw.
        prompts: The prompts, by example.
        tokens: The longest prompt's token at each position, for `pos="each"`.
    """

    title = "Does the edit change the metric more than its controls?"

    tokens: dict[int, str]

    def _get_layout(self) -> AxesLayout:
        real = self._get_plotted_rows()
        if get_varying_columns(real):
            return get_cell_layout(real)
        count = real["strength"].nunique() if real["site"].nunique() > 1 else 1
        return AxesLayout(count, 4.2 if count > 1 else 5.5, 3.2)

    def _plot_metric(self, all_axes: list[Axes]) -> None:
        measure, label = self._get_plotted_measure()
        real = self._get_plotted_rows()
        if get_varying_columns(real):
            plot_cells(all_axes, real, list(MEASURE_COLUMNS[measure]), label, self.tokens)
            return
        x_column, facet_column = ("site", "strength") if real["site"].nunique() > 1 else ("strength", "site")
        for axes, (value, facet) in zip(all_axes, real.groupby(facet_column, sort=False), strict=True):
            _plot_facet(axes, facet, self.draws[self.draws[facet_column] == value], x_column, measure)
            draw.set_title(axes, f"Strength {value:g}" if facet_column == "strength" else value)
            axes.set_ylabel(draw.wrap_label(label))
        draw.match_limits(all_axes, "y")
        add_legend(all_axes[0])

    def _get_plotted_rows(self) -> pd.DataFrame:
        real = self.table[self.table["condition"] == "real"]
        return real[real["strength"] != 0] if real["site"].nunique() > 1 and real["strength"].any() else real


def _plot_facet(axes: Axes, real: pd.DataFrame, draws: pd.DataFrame, x_column: str, measure: str) -> None:
    coordinates = draw.set_site_axis(axes, list(real["site"])) if x_column == "site" else real["strength"].to_numpy()
    x_by_value = pd.Series(coordinates, index=real[x_column])
    if x_column == "strength":
        axes.set_xlabel("Strength")
    plot_controls(axes, draws, x_column, x_by_value, measure)
    draw.plot_curve(axes, x_by_value, real[list(MEASURE_COLUMNS[measure])], draw.get_color(0), "Real")
