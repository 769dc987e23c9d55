"""Node means on two principal components, with graphs drawn over them."""

from collections.abc import Mapping, Sequence

import networkx as nx
import numpy as np
lazy from matplotlib.collections import LineCollection
lazy from matplotlib.figure import Figure

from tl_probing.graphs.geometry.bases import NodeMeans, as_node_matrix, pca
from tl_probing.graphs.task.structure import compute_undirected_adjacency
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend


def draw_pca(
    node_means: NodeMeans,
    graphs: nx.Graph | Mapping[str, nx.Graph],
    words: Sequence[str] | None = None,
    *,
    pcs: tuple[int, int] = (1, 2),
    ax: UserAxes = None,
    panel: UserAxes = None,
) -> Figure:
    """Plot node means on two principal components, with each graph's edges.

    Args:
        node_means: Shape [node, d], in the graph's node order.
        graphs: One graph, or several by name, each with a node for every row (see `GraphTask.on_words`).
        words: A label for each row.
        pcs: Two principal components, numbered from 1.
        ax: The axes to draw on. By default, a new figure.
        panel: The name of `ax` in release 0.1.0.

    Returns:
        The figure.

    Raises:
        ValueError: If `graphs` or `words` does not match the rows of `node_means`.
        TypeError: If both `ax` and `panel` are given.
    """
    if ax is not None and panel is not None:
        raise TypeError("panel is an earlier name of ax, so pass only ax.")
    graphs_by_name = {"": graphs} if isinstance(graphs, nx.Graph) else graphs
    components = pca(as_node_matrix(node_means, *graphs_by_name.values()))
    points = components.plane(pcs)
    if words is not None and len(words) != len(points):
        raise ValueError(f"There are {len(points)} nodes, but words has {len(words)} entries.")
    figure, (axes,) = draw.create_figure(ax=ax if panel is None else panel, width=5, height=4.5)

    for index, (name, graph) in enumerate(graphs_by_name.items()):
        # Later graphs are thinner, so an edge that several have shows all their colors.
        width = draw.get_line_width(0.8 + 1.2 * (len(graphs_by_name) - 1 - index))
        segments = list(points[np.argwhere(np.triu(compute_undirected_adjacency(graph)))])
        label = draw.wrap_label(name)
        axes.add_collection(LineCollection(segments, colors=draw.get_color(index), linewidths=width, label=label))
    axes.scatter(
        points[:, 0], points[:, 1], s=draw.get_marker_size(0.7) ** 2, color=draw.get_foreground_color(), zorder=3
    )
    label_box = {"facecolor": draw.get_background_color(), "alpha": 0.7, "linewidth": 0, "pad": 0.5}
    for word, point in zip(() if words is None else words, points, strict=False):
        axes.annotate(
            draw.escape_mathtext(draw.shorten_name(word)),
            point,
            (4, 4),
            textcoords="offset points",
            fontsize="small",
            bbox=label_box,
        )
    xlabel, ylabel = (f"PC{pc} ({components.explained[pc - 1]:.0%} of the variance)" for pc in pcs)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.set_aspect("equal", adjustable="datalim")
    axes.margins(0.12)
    add_legend(axes)
    return figure
