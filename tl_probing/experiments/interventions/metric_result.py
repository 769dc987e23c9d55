"""The base class of sweep results, whose tables may hold several metrics."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import islice
from typing import Any, Self

import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from tl_probing.data.arguments import require_choice
from tl_probing.results.result import Result
lazy from tl_probing.results.cell_plots import AxesLayout
lazy from tl_probing.results.figures import UserAxes, create_figure


class MetricResult(Result):
    """A result that summarizes and plots each of its metrics separately."""

    def select_metric(self, name: str) -> Self:
        """Return the result for one entry of a `metric` dict.

        Args:
            name: The metric's key.

        Returns:
            A result whose tables have that metric's rows, and no `metric` column.

        Raises:
            ValueError: If the sweep has no metric with this key.
        """
        return restrict_to_metric(self, name, ["min_gap"])

    def summary(self) -> str:
        """State each metric's verdict, and then the evidence for it.

        Returns:
            A few sentences of plain text for each metric.
        """
        if "metric" not in self.table:
            return self._summarize_metric("")
        return "\n".join(part._summarize_metric(f"on {part.provenance['metric']}") for part in self._split_by_metric())

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot the effects of each metric, as the class's description says.

        Args:
            ax: The axes to draw in: as many as the figure has by default, color bars aside, or one for the
                first plot. By default, new ones.

        Returns:
            The figure.

        Raises:
            ValueError: If `ax` has another number of axes than the plot requires.
        """
        parts = self._split_by_metric()
        counts, widths, heights = zip(*(part._get_layout() for part in parts), strict=True)
        columns = 2 if sum(counts) == 4 else 3
        figure, all_axes = create_figure(sum(counts), ax=ax, width=max(widths), height=max(heights), columns=columns)
        remaining_axes = iter(all_axes)
        for part, count in zip(parts, counts, strict=True):
            part._plot_metric(list(islice(remaining_axes, count)))
        return figure

    def _split_by_metric(self) -> list[Self]:
        return list(map(self.select_metric, self.table["metric"].unique())) if "metric" in self.table else [self]

    @abstractmethod
    def _summarize_metric(self, subject: str) -> str:
        """Summarize a result with one metric. `subject` follows the verdict's label."""

    @abstractmethod
    def _get_layout(self) -> AxesLayout:
        """Return the axes that a result with one metric requires."""

    @abstractmethod
    def _plot_metric(self, all_axes: list[Axes]) -> None:
        """Plot a result with one metric."""


def restrict_to_metric[T: Result](result: T, name: str, setting_names: Sequence[str]) -> T:
    """Return `result` with one metric's rows. `setting_names` are the provenance entries that are keyed by metric."""
    if "metric" not in result.table:
        raise ValueError(f"name={name!r} selects an entry of a metric dict, but this result has a single metric.")
    require_choice("name", name, list(result.table["metric"].unique()))
    attributes = {field.name: getattr(result, field.name) for field in fields(result)}
    tables: dict[str, Any] = {
        attribute: table[table["metric"] == name].drop(columns="metric").reset_index(drop=True)
        for attribute, table in attributes.items()
        if isinstance(table, pd.DataFrame) and "metric" in table
    }
    settings = {key: result.provenance[key][name] for key in setting_names if key in result.provenance}
    return replace(result, **tables, provenance=result.provenance | settings | {"metric": name})
