"""Neighbor-hit curves, and whether they show that the model learned the task."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.graphs.accuracy.graph_verdicts import combine_verdicts
from tl_probing.graphs.task.mixtures import get_mixture_columns, read_mixture_weights
from tl_probing.results.intervals import compute_mean_interval
from tl_probing.results.result import Result, format_estimate
from tl_probing.results.verdicts import Verdict, decide_verdict
lazy from tl_probing.graphs.accuracy.hit_plot import iterate_mixtures, label_hit_axes
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend

BASELINES = {"chance": ":", "bigram_cache": "--", "ideal_observer": "-."}


@dataclass(eq=False, repr=False)
class NeighbourCurves(Result, kind="neighbour curves"):
    """A row for each mixture, graph and length: the mean hit, its 95% interval over walks, and the baselines.

    `above_chance` is True if the interval of the paired difference between the hit and chance is above zero,
    after adjustment for the number of graphs.

    Attributes:
        examples: The same values for each walk, which are the input of `fit_belief` and `compare_beliefs`.
    """

    title = "Does the model learn the graphs?"
    definitions: ClassVar[dict[str, str]] = {
        "Neighbor hit": "The next-token probability of the current word's neighbors in the graph being walked.",
        "rho": "The second graph's weight: the probability that a segment is a walk on it.",
        "Chance": "The hit of a uniform distribution over the graph's words.",
        "Bigram cache": "The hit of a predictor that only counts the transitions in the context.",
        "Ideal observer": "The hit of a Bayesian predictor that knows the candidate graphs.",
    }

    @property
    def verdict(self) -> pd.DataFrame:
        """For each graph, the row that decides `learned`: the longest context of its highest-weight mixture."""
        return pd.concat(
            [self._select_highest_weight_rows(graph).tail(1) for graph in self._measured_graph_names]
        ).set_index("graph")

    @property
    def finding(self) -> Verdict:
        """Whether the hit at the longest context is above chance on any graph."""
        columns = [*get_mixture_columns(self.table, self._task_graph_names), "graph", "length"]
        cells = self.examples.merge(self.verdict.reset_index()[columns]).groupby("graph", sort=False)
        verdicts = {}
        for graph, rows in cells:
            gains = (rows["accuracy"] - rows["chance"]).to_numpy()[None]
            low, high = compute_mean_interval(gains, rows["walk"].to_numpy(), comparison_count=cells.ngroups)
            verdicts[f"the {graph}"] = decide_verdict(low[0], high[0], comparison_count=cells.ngroups)
        return combine_verdicts(verdicts)

    @property
    def learned(self) -> bool:
        """Whether the model is clearly above chance on any graph. If not, other analyses describe noise."""
        return self.finding.is_effect

    def summary(self) -> str:
        opening = self.finding.format_opening("of the context on the neighbor hit, relative to chance")
        verdict = self.verdict
        scores = " ".join(
            f"After {row['length']:,} words on the {graph}, the neighbor hit is "
            f"{format_estimate(row['accuracy'], row['ci_low'], row['ci_high'], '.2f')}, compared with "
            f"{row['chance']:.2f} by chance, {row['bigram_cache']:.2f} for a bigram cache and "
            f"{row['ideal_observer']:.2f} for the ideal observer."
            for graph, row in verdict.iterrows()
        )
        if self.learned:
            unlearned = " or the ".join(verdict.index[~verdict["above_chance"]])
            conclusion = (
                f"The model learns part of the task: it is not clearly above chance on the {unlearned}."
                if unlearned
                else "The model learns the task."
            )
        elif verdict["n_walks"].min() < 2:
            conclusion = "There are too few walks to tell whether the model learns the task."
        else:
            conclusion = "These walks do not show that the model learns the task."
        return f"{opening} {conclusion} {scores}"

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot each graph's curves, with the baselines of its highest-weight mixture.

        Args:
            ax: One axes for each graph. By default, a new figure.

        Returns:
            The figure.
        """
        columns = get_mixture_columns(self.table, self._task_graph_names)
        figure, all_axes = draw.create_figure(len(self._measured_graph_names), ax=ax, height=4)
        for axes, graph in zip(all_axes, self._measured_graph_names, strict=True):
            for label, color, graph_rows in iterate_mixtures(self.table, columns, graph):
                draw.plot_curve(axes, graph_rows["length"], graph_rows[["accuracy", "ci_low", "ci_high"]], color, label)
            baseline_rows = self._select_highest_weight_rows(graph)
            for name, style in BASELINES.items():
                label = name.replace("_", " ").capitalize()
                axes.plot(
                    baseline_rows["length"],
                    baseline_rows[name],
                    style,
                    color=draw.get_foreground_color(),
                    linewidth=draw.get_line_width(0.7),
                    label=label,
                )
            label_hit_axes(axes, graph)
        add_legend(*all_axes)
        return figure

    @property
    def _task_graph_names(self) -> list[str]:
        return list(self.provenance["task"])

    @property
    def _measured_graph_names(self) -> list[str]:
        return [graph for graph in self._task_graph_names if (self.table["graph"] == graph).any()]

    def _select_highest_weight_rows(self, graph: str) -> pd.DataFrame:
        names = self._task_graph_names
        graph_rows = self.table[self.table["graph"] == graph]
        weight = read_mixture_weights(graph_rows, names)[:, names.index(graph)]
        return graph_rows[weight == weight.max()].sort_values("length")
