"""The result of `node_geometry`."""

from dataclasses import dataclass
from itertools import combinations, cycle
from typing import ClassVar

import networkx as nx
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from torch import Tensor
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from tl_probing.artifacts.saveable import Saveable
from tl_probing.graphs.accuracy.graph_verdicts import combine_verdicts
from tl_probing.graphs.geometry.description import decide_overlap, decide_separation, describe_angle, describe_graph
from tl_probing.graphs.geometry.null_distributions import ENERGY, FIRST_PLANE, SECOND_PLANE
from tl_probing.graphs.geometry.pca_plot import draw_pca
from tl_probing.results.result import Result
from tl_probing.results.verdicts import CANNOT_TELL, Verdict
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend


@dataclass(eq=False, repr=False)
class Layout(Saveable, kind="node layout"):
    """The node means of one kind of walk, at its longest context and the site where PC1-2 best match its graphs.

    Attributes:
        walked: The graphs that the walks followed.
        edges: Those graphs, and any other that lies on the same words.
    """

    walks: str
    walked: list[str]
    site: str
    length: int
    words: list[str]
    edges: dict[str, Bool[np.ndarray, "node node"]]
    means: Float[Tensor, "node d"]

    @property
    def graphs(self) -> dict[str, nx.Graph]:
        return {name: nx.from_numpy_array(edges) for name, edges in self.edges.items()}


@dataclass(eq=False, repr=False)
class NodeGeometry(Result, kind="node geometry"):
    """`geometry_table` for each kind of walk, site and length, with the `baseline` of neighbor averaging.

    `p_adjusted` compares a site with each null draw's best site, at one length. The verdicts use the longest context,
    and also adjust for the number of graphs and mixtures.

    Attributes:
        examples: The number of tokens in each word's mean at each length.
        layouts: The means that the figure shows.
    """

    title = "Are the words laid out like the graph?"
    definitions: ClassVar[dict[str, str]] = {
        "Node mean": "A word's mean activation over the last positions of all walks.",
        "Layout": "The graph's two smoothest non-constant Laplacian eigenvectors, which embed it in a plane.",
        "Overlap": "The fraction of two principal components (PCs) of the node means that lies in the layout.",
        "Dirichlet energy": "The squared distance between neighbors over the variance, in all dimensions. It is "
        "about 1 by chance, and lower is smoother.",
        "Neighbor averaging": "Each word's embedding averaged with its neighbors', which reproduces the layout without "
        "inferring the graph.",
        "Partial R2": "The fraction of the variance left by the other layouts that a layout explains. It shows whether "
        "the layout is present.",
        "Angle": "The angle between two graphs' subspaces, from a regression on their layouts at once. Noise widens "
        "it, so the null is one shared plane with the observed noise. Separate planes need not be orthogonal.",
    }

    layouts: list[Layout]

    @property
    def left_out(self) -> pd.DataFrame:
        """The lengths at which the walks missed a node, so that nothing was measured."""
        missed = self.examples[self.examples["visits"] == 0]
        return missed.groupby(["walks", "length"], sort=False).size().reset_index(name="nodes_missed")

    @property
    def finding(self) -> Verdict:
        """Whether PC1-2 match a walked graph better than with permuted nodes. Pure walks decide, if there are any."""
        layouts = [layout for layout in self.layouts if layout.walked == [layout.walks]] or self.layouts
        cells = [(layout, graph) for layout in layouts for graph in layout.walked]
        return combine_verdicts(
            {
                f"the {graph}" + f" in {layout.walks} walks" * (graph != layout.walks): decide_overlap(
                    self._index_measures(layout), graph, self.provenance["n_permutations"], len(cells)
                )
                for layout, graph in cells
            }
        )

    @property
    def separation(self) -> Verdict:
        """Whether mixed walks lay two graphs out in separate planes, which need not be orthogonal."""
        cells = [(layout, pair) for layout in self.layouts for pair in combinations(layout.walked, 2)]
        if not cells:
            return Verdict(CANNOT_TELL, "no walks mix two graphs on the same words")
        return combine_verdicts(
            {
                f"{' versus '.join(pair)} in " * (len(layout.walked) > 2) + layout.walks: decide_separation(
                    self._index_measures(layout), pair, self.provenance["n_permutations"], len(cells)
                )
                for layout, pair in cells
            }
        )

    def at(self, layout: Layout) -> pd.DataFrame:
        """Select the table's rows for one layout.

        Args:
            layout: One of `layouts`.

        Returns:
            The rows at the layout's site and length.
        """
        selected = self._select_rows(layout)
        return selected[(selected["site"] == layout.site) & (selected["length"] == layout.length)]

    def summary(self) -> str:
        sentences = [self.finding.format_opening("of the graph on the layout of its words")]
        if any(len(layout.walked) > 1 for layout in self.layouts):
            sentences.append(self.separation.format_opening("of mixing on the separation of the graphs' planes"))
        sentences += map(self._describe_layout, self.layouts)
        if len(self.left_out):
            sentences.append(f"Lengths at which the walks missed a node are omitted ({len(self.left_out)} in total).")
        return " ".join(sentences)

    def details(self) -> dict[str, pd.DataFrame]:
        plotted = {"Measures at the plotted sites": pd.concat(map(self.at, self.layouts), ignore_index=True)}
        return plotted | ({"Omitted lengths": self.left_out} if len(self.left_out) else {})

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot the node means on PC1-2 and PC3-4, the overlap by site, and the energy by length.

        Args:
            ax: Four axes for each of `layouts`, a row at a time. By default, a new figure.

        Returns:
            The figure.
        """
        figure, all_axes = draw.create_figure(4 * len(self.layouts), ax=ax, width=3.8, height=3.5, columns=4)
        for index, layout in enumerate(self.layouts):
            pca_axes, second_pca_axes, site_axes, length_axes = all_axes[4 * index : 4 * index + 4]
            draw_pca(layout.means, layout.graphs, layout.words, ax=pca_axes)
            draw.set_title(pca_axes, f"Walks: {layout.walks}")
            if (self.at(layout)["measure"] == SECOND_PLANE).any():
                draw_pca(layout.means, layout.graphs, layout.words, pcs=(3, 4), ax=second_pca_axes)
            else:
                second_pca_axes.set_axis_off()
            rows = self._select_rows(layout)
            for graph, color in zip(layout.edges, cycle(draw.get_colors())):
                selected = rows[rows["graph"] == graph]
                overlap = selected[(selected["length"] == layout.length) & (selected["measure"] == FIRST_PLANE)]
                _plot_measure(site_axes, draw.set_site_axis(site_axes, list(overlap["site"])), overlap, color)
                energy = selected[(selected["site"] == layout.site) & (selected["measure"] == ENERGY)]
                _plot_measure(length_axes, energy["length"].to_numpy(), energy, color)
            site_axes.set(ylabel="Overlap of PC1-2\nwith the graph", ylim=(0, 1.02))
            draw.set_title(site_axes, f"After {layout.length:,} words")
            length_axes.set_ylabel("Dirichlet energy")
            draw.set_log_axis(length_axes, "Context length (words)", (1, 2, 5))
            draw.set_title(length_axes, f"At {layout.site}")
        # The colors identify the graphs, as in the first axes, so the legend lists each line style once.
        add_legend(all_axes[2])
        return figure

    def _select_rows(self, layout: Layout) -> pd.DataFrame:
        names = [*layout.edges, *(f"{first} and {second}" for first in layout.edges for second in layout.edges)]
        return self.table[(self.table["walks"] == layout.walks) & self.table["graph"].isin(names)]

    def _index_measures(self, layout: Layout) -> pd.DataFrame:
        return self.at(layout).set_index(["measure", "graph"])

    def _describe_layout(self, layout: Layout) -> str:
        rows = self._index_measures(layout)
        site_count = self._select_rows(layout)["site"].nunique()
        sentences = [
            f"After {layout.length:,} words of {layout.walks} walks, the highest overlap of {site_count} sites is at "
            f"{layout.site}."
            if site_count > 1
            else f"The {layout.walks} walks are measured at {layout.site} after {layout.length:,} words."
        ]
        sentences += [describe_graph(rows, graph, is_mixed=len(layout.walked) > 1) for graph in layout.walked]
        sentences += [*describe_angle(rows, pair) for pair in combinations(layout.walked, 2)]
        return " ".join(sentences)


def _plot_measure(axes: Axes, x: np.ndarray, rows: pd.DataFrame, color: str) -> None:
    draw.plot_curve(axes, x, rows["value"], color, "The model")
    draw.plot_curve(axes, x, rows["baseline"], color, "Neighbor averaging", marker="", linestyle="--")
    # A band needs a width to be visible at a single site.
    band_x = x if len(x) > 1 else np.ravel([x - 0.1, x + 0.1])
    low, high = (np.resize(rows[column], len(band_x)) for column in ("null_low", "null_high"))
    axes.fill_between(band_x, low, high, color=color, alpha=0.15, linewidth=0, label="95% of node permutations")
