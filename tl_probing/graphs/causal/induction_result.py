"""The result of `ablate_induction_heads`."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import MaxNLocator

from tl_probing.graphs.accuracy.graph_verdicts import combine_verdicts
from tl_probing.graphs.accuracy.result import NeighbourCurves
from tl_probing.graphs.geometry.result import NodeGeometry
from tl_probing.results.intervals import compute_mean_interval
from tl_probing.results.p_values import compute_adjusted_p_value, compute_p_value
from tl_probing.results.result import Result, format_estimate
from tl_probing.results.verdicts import Verdict, decide_verdict
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend

_MEASURES = {"accuracy": "Neighbor hit", "overlap": "Overlap of PC1-2 with the graph"}
_SUMMARY_MEASURES = {"accuracy": "hit", "overlap": "overlap of PC1-2", "energy": "Dirichlet energy"}


@dataclass(eq=False, repr=False)
class InductionAblation(Result, kind="induction ablation"):
    """For each graph, the model "intact", without its top "induction" heads, and without "random" other heads.

    `accuracy` is the neighbor hit, with its 95% interval over walks. `overlap` and `energy` are NaN if the walks
    missed a node. The "random" row is the mean of its draws.

    Attributes:
        draws: Each set of heads (as layer.head), with its measures and the site of its geometry.
        heads: Every head's scores, and whether it was `ablated`.
    """

    title = "Does the prediction depend on induction heads?"
    definitions: ClassVar[dict[str, str]] = {
        "Induction score": "A head's attention, on repeated random tokens, to the token that followed the current one.",
        "Neighbor hit": NeighbourCurves.definitions["Neighbor hit"],
        **{term: NodeGeometry.definitions[term] for term in ("Overlap", "Dirichlet energy")},
        "Random sets": "Equally many other heads from the same layers, which show the effect of zeroing any heads.",
    }

    draws: pd.DataFrame
    heads: pd.DataFrame

    @property
    def effects(self) -> pd.DataFrame:
        """For each graph, the `drop` in the hit without the top heads, its interval, and p-values against random sets.

        `p_adjusted` compares a graph with each random set's largest drop on any graph.
        """
        drops = self._compute_drops()
        means = np.array([graph_drops.mean(axis=1) for graph_drops in drops.values()])
        low, high = np.transpose([_compute_drop_interval(graph_drops, 1) for graph_drops in drops.values()])
        observed, null = means[:, 0], means[:, 1:]
        return pd.DataFrame(
            {"graph": list(drops), "drop": observed, "ci_low": low, "ci_high": high}
            | {"p_value": compute_p_value(observed, null), "p_adjusted": compute_adjusted_p_value(observed, null)}
        )

    @property
    def finding(self) -> Verdict:
        """Whether zeroing the top heads lowers the hit on any graph, and by more than random sets of heads do."""
        drops = self._compute_drops()
        return combine_verdicts(
            {
                f"the {graph}": decide_verdict(
                    *_compute_drop_interval(graph_drops, len(drops)),
                    p_values={"random-heads": p_value},
                    draw_count=len(graph_drops) - 1,
                    comparison_count=len(drops),
                )
                for (graph, graph_drops), p_value in zip(drops.items(), self.effects["p_adjusted"], strict=True)
            }
        )

    def summary(self) -> str:
        drops = self.effects.set_index("graph")
        scores = self.heads.loc[self.heads["ablated"], "induction"]
        sentences = [
            self.finding.format_opening("of zeroing the induction heads on the neighbor hit"),
            f"The top {len(scores)} heads have induction scores of {scores.min():.2f} to {scores.max():.2f}, and the "
            f"controls are {self.provenance['n_random']} random sets of equal size.",
        ]
        for graph, graph_draws in self.draws.groupby("graph", sort=False):
            by_condition = graph_draws.set_index("condition")
            intact = by_condition.loc["intact"]
            top = by_condition.loc["induction"]
            random = by_condition.loc[["random"]]
            mean, low, high = drops.loc[graph, ["drop", "ci_low", "ci_high"]]
            sentences.append(
                f"On the {graph}, zeroing them lowers the hit by {format_estimate(mean, low, high, '.2f')}."
            )
            sentences += [
                f"The {name} changes from {intact[column]:.2f} to {top[column]:.2f} (random sets: "
                f"{random[column].min():.2f} to {random[column].max():.2f})."
                for column, name in _SUMMARY_MEASURES.items()
                if not np.isnan(intact[column])
            ]
            if np.isnan(intact["overlap"]):
                sentences.append("Its geometry was not measured, because the walks missed a node.")
        return " ".join(sentences)

    def details(self) -> dict[str, pd.DataFrame]:
        top = self.heads[self.heads["ablated"]].sort_values("induction", ascending=False)
        return {
            "Drop in the neighbor hit": self.effects,
            "Ablated heads": top.drop(columns="ablated"),
            "All sets of heads": self.draws,
        }

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot every head's induction score, and the hit and the overlap under each set of heads.

        Args:
            ax: Three axes to draw on. By default, a new figure.

        Returns:
            The figure.
        """
        figure, (score_axes, *measure_axes) = draw.create_figure(3, ax=ax, width=4.2)
        score_matrix = self.heads.pivot(index="layer", columns="head", values="induction")
        is_ablated = self.heads["ablated"]
        image = score_axes.imshow(score_matrix, cmap="Blues", vmin=0, vmax=1, origin="lower", aspect="auto")
        score_axes.scatter(
            self.heads.loc[is_ablated, "head"], self.heads.loc[is_ablated, "layer"], marker="x", color=draw.get_color(5)
        )
        score_axes.set(xlabel="Head", ylabel="Layer")
        for axis in (score_axes.xaxis, score_axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
        draw.set_title(score_axes, "Induction score (x: ablated)")
        figure.colorbar(image, ax=score_axes)
        for axes, measure in zip(measure_axes, _MEASURES, strict=True):
            self._plot_measure(axes, measure)
        add_legend(*measure_axes)
        return figure

    def _compute_drops(self) -> dict[str, np.ndarray]:
        """Return each graph's drops from the intact hit, of shape [head set, walk]. Set 0 is the induction heads."""
        drops = {}
        for graph, rows in self.examples.groupby("graph", sort=False):
            hits = rows.pivot(index=["condition", "draw"], columns="walk", values="accuracy")
            drops[str(graph)] = hits.loc["intact"].to_numpy() - np.vstack([hits.loc["induction"], hits.loc["random"]])
        return drops

    def _plot_measure(self, axes: Axes, measure: str) -> None:
        x, graphs = pd.factorize(self.draws["graph"])
        styles = {
            "intact": (-0.2, "o", draw.get_color(0), "Intact"),
            "random": (0, ".", draw.GRAY, "Without random heads"),
            "induction": (0.2, "X", draw.get_color(5), "Without the top induction heads"),
        }
        for condition, (shift, marker, color, label) in styles.items():
            is_condition = (self.draws["condition"] == condition).to_numpy()
            axes.scatter(
                x[is_condition] + shift, self.draws.loc[is_condition, measure], color=color, marker=marker, label=label
            )
        axes.set_xticks(range(len(graphs)), [draw.wrap_label(graph, max(30 // len(graphs), 6)) for graph in graphs])
        # A y label here would read as the label of the color bar beside it.
        draw.set_title(axes, _MEASURES[measure])
        axes.set(ylim=(0, 1.02), xlim=(-0.5, len(graphs) - 0.5))


def _compute_drop_interval(drops: np.ndarray, comparison_count: int) -> tuple[float, float]:
    low, high = compute_mean_interval(drops[:1], np.arange(drops.shape[1]), comparison_count=comparison_count)
    return low[0], high[0]
