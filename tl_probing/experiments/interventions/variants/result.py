"""The result of a variant sweep."""

from dataclasses import dataclass

lazy from matplotlib.axes import Axes

from tl_probing.experiments.interventions.controlled.plots import plot_variants
from tl_probing.experiments.interventions.controlled.result import ControlledSweep
lazy from tl_probing.results.cell_plots import AxesLayout, get_row_layout


@dataclass(eq=False, repr=False)
class VariantSweep(ControlledSweep, kind="variant sweep"):
    """The result of `variant_sweep`.

    `plot` takes one axes for each metric. It draws each variant's change with its interval, and the median and the
    central 95% of each control's draws.

    Attributes:
        table: A row for each metric, variant and condition ("real", or a kind of control). The columns are `variant`,
            `metric` if the sweep had a dict of metrics, and those of `EditSweep.table` from `condition` on.
        examples: A row for each metric, draw and prompt.
        provenance: The model, the metrics and the settings. "variants" describes each variant's hooks, and
            "controls" what its random controls randomize.
        draws: The means of each draw.
        prompts: The prompts, by example. If metrics have their own prompts, `prompt_set` numbers the sets.
    """

    title = "Does each variant change the metric more than its controls?"

    def _get_layout(self) -> AxesLayout:
        return get_row_layout(self.table["variant"].nunique())

    def _plot_metric(self, all_axes: list[Axes]) -> None:
        plot_variants(all_axes[0], self.table, self.draws, *self._get_plotted_measure())
