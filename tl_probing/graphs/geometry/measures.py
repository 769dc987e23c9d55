"""Measures of how closely node means match a graph's layout.

`node_means` has a row for each node: node i in row i if the nodes are numbered from 0, and otherwise in the order of
`list(graph.nodes)`. Edge directions are ignored. Unequal edge weights are an error.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.spatial.distance import pdist, squareform

from tl_probing.data.arguments import as_integer, as_seed
from tl_probing.graphs.geometry.bases import (
    NodeMeans,
    as_node_matrix,
    compute_spectral_layout,
    pca,
)
from tl_probing.graphs.geometry.joint_regression import JointRegression, Modes, Scores
from tl_probing.graphs.geometry.null_distributions import ENERGY, PRESENCE, SMALLEST_ANGLE, Draws, tabulate_draws
from tl_probing.graphs.task.structure import compute_transition_matrix, compute_undirected_adjacency

type Edges = Bool[np.ndarray, "node node"]
# For each draw, the row of the node means that each node receives.
type Orders = Int[np.ndarray, "*draw node"]


def dirichlet_energy(node_means: NodeMeans, graph: nx.Graph, *, normalised: bool = True) -> float:
    """Compute tr(H'LH) / tr(Hc'DHc), where Hc is the node means H centered on their unweighted mean.

    Args:
        node_means: Shape [node, d], in the graph's node order.
        graph: A networkx graph.
        normalised: False gives the numerator alone: the squared distance summed over edges, each counted once.

    Returns:
        The energy. Normalized, it is about 1 by chance, and lower if neighbors are close.

    Raises:
        ValueError: If `node_means` is not finite or does not match `graph`, or the normalized energy is undefined.
    """
    means = as_node_matrix(node_means, graph)
    edges, order = compute_undirected_adjacency(graph), np.arange(len(means))
    if normalised:
        return float(_compute_energy(pca(means).scores, edges, order))
    return float(_sum_squared_edge_lengths(means, edges, order))


def spectral_overlap(node_means: NodeMeans, graph: nx.Graph, pcs: tuple[int, int] = (1, 2)) -> float:
    """Compute `|U'V|^2 / 2`: the fraction of two principal components that lies in the graph's spectral layout.

    The layout is the lowest two non-constant eigenvectors of the Laplacian, with any that tie with the second.

    Args:
        node_means: Shape [node, d], in the graph's node order.
        graph: A networkx graph.
        pcs: Two principal components, numbered from 1.

    Returns:
        The overlap, from 0 to 1. With m eigenvectors on n nodes, chance is m / (n - 1).

    Raises:
        ValueError: If `node_means` is not finite or does not match `graph`, or `graph` is disconnected.
    """
    plane = pca(as_node_matrix(node_means, graph)).plane(pcs)
    return float(_compute_overlap(plane, compute_spectral_layout(graph), np.arange(len(plane))))


def principal_angles(node_means: NodeMeans, first: nx.Graph, second: nx.Graph) -> Float[np.ndarray, " angle"]:
    """Compute the angles between the subspaces in which two graphs are laid out.

    The means are regressed on both graphs' spectral layouts at once, and a graph's subspace is the span of its
    coefficients. Noise alone drives the angles toward 90 degrees, and an absent layout has only noise: `geometry_table`
    tests for both.

    Args:
        node_means: Shape [node, d], in the graph's node order.
        first: A networkx graph.
        second: A graph on the same nodes.

    Returns:
        The angles in degrees, smallest first. NaN if the means do not span a graph's layout, or the two
        layouts have a dimension in common.

    Raises:
        ValueError: If `node_means` is not finite or does not match the graphs, or a graph is disconnected.
    """
    scores = pca(as_node_matrix(node_means, first, second)).scores
    regression = JointRegression([compute_spectral_layout(graph) for graph in (first, second)], [], 0, 0)
    return regression.sample_angles(scores)[0]


def neighbour_average(embeddings: NodeMeans, graph: nx.Graph) -> Float[np.ndarray, "node d"]:
    """Average each word's embedding with the mean of its neighbors' embeddings.

    This baseline reproduces the graph's layout without any inference. Measure it like the model's node means.

    Args:
        embeddings: Shape [node, d], in the graph's node order.
        graph: A networkx graph.

    Returns:
        The averaged embeddings, of shape [node, d].
    """
    vectors = as_node_matrix(embeddings, graph)
    edges = compute_undirected_adjacency(graph)
    return np.where(
        edges.any(axis=1, keepdims=True), (vectors + compute_transition_matrix(edges) @ vectors) / 2, vectors
    )


def geometry_table(
    node_means: NodeMeans,
    graphs: Mapping[str, nx.Graph],
    *,
    n_planes: int = 2,
    n_permutations: int = 1000,
    seed: int = 0,
) -> pd.DataFrame:
    """Compute every measure with its null distribution.

    For the energy and the overlap, the null permutes the means among the nodes. For the partial R2, which shows that a
    layout is present beside the others, it rotates what the other layouts leave unexplained. For the angles, it is one
    plane that both graphs share, with the observed noise. An angle is meaningful only if both layouts are present.

    Args:
        node_means: Shape [node, d], in the graph's node order.
        graphs: Graphs on the same nodes, by name.
        n_planes: The maximum number of consecutive pairs of principal components to measure.
        n_permutations: The number of draws of each null distribution.
        seed: The random seed.

    Returns:
        A table with `measure`, `graph`, `value`, `null_mean`, `null_low`, `null_high` and `p_value`. The measures are
        "energy"; "overlap PC1-2", "overlap PC3-4" and so on; and with several graphs, "partial R2" and each pair's
        "smallest angle" and "largest angle". `null_low` to `null_high` holds 95% of the null. `p_value` is one-sided:
        toward low energy, and high values of the other measures.

    Raises:
        ValueError: If `node_means` is not finite or does not match the graphs, or a graph is disconnected.
    """
    n_planes = as_integer("n_planes", n_planes)
    n_permutations = as_integer("n_permutations", n_permutations, 1)
    sampler = GeometrySampler(graphs, list(graphs), n_permutations, as_seed(seed), n_planes)
    return tabulate_draws(sampler.sample_measures(node_means))


class GeometrySampler:
    """Samples every measure's null distribution, with the same random draws for any node means.

    The joint regression is on the graphs in `regressed`, and requires at least two.
    """

    def __init__(
        self, graphs: Mapping[str, nx.Graph], regressed: Sequence[str], draw_count: int, seed: int, n_planes: int = 2
    ) -> None:
        if not graphs:
            raise ValueError("graphs must contain at least one graph.")
        self._graphs = graphs
        self._plane_count = n_planes
        sizes = {len(graph) for graph in graphs.values()}
        if len(sizes) > 1:
            raise ValueError(f"graphs must be on the same nodes, but their node counts are {sorted(sizes)}.")
        nodes = np.arange(sizes.pop())
        # Draw 0 is unpermuted.
        self._orders = np.vstack([nodes, np.random.default_rng(seed).permuted(np.tile(nodes, (draw_count, 1)), axis=1)])
        self._edges = {name: compute_undirected_adjacency(graph) for name, graph in graphs.items()}
        self._layouts = {name: compute_spectral_layout(graph) for name, graph in graphs.items()}
        layouts = {name: self._layouts[name] for name in regressed}
        subsets = [*combinations(layouts, 1), *combinations(layouts, 2)] if len(layouts) > 1 else []
        self._regressions = {
            names: JointRegression(
                [layouts[name] for name in names],
                [layouts[name] for name in layouts if name not in names],
                draw_count,
                seed,
            )
            for names in subsets
        }

    def sample_measures(self, node_means: NodeMeans) -> Draws:
        # No measure depends on the basis, so the PCA scores replace the much wider means.
        scores = pca(as_node_matrix(node_means, *self._graphs.values())).scores
        draws: Draws = {}
        for name, layout in self._layouts.items():
            draws[ENERGY, name] = _compute_energy(scores, self._edges[name], self._orders)
            for pc in range(0, 2 * min(self._plane_count, scores.shape[1] // 2), 2):
                draws[f"overlap PC{pc + 1}-{pc + 2}", name] = _compute_overlap(
                    scores[:, pc : pc + 2], layout, self._orders
                )
        for names, regression in self._regressions.items():
            label = " and ".join(names)
            if len(names) == 1:
                draws[PRESENCE, label] = regression.sample_partial_r2(scores)
            else:
                angles = regression.sample_angles(scores)
                draws[SMALLEST_ANGLE, label], draws["largest angle", label] = angles[:, 0], angles[:, -1]
        return draws


def _sum_squared_edge_lengths(points: Scores, edges: Edges, orders: Orders) -> Float[np.ndarray, "*draw"]:
    sources, targets = np.nonzero(np.triu(edges))
    return squareform(pdist(points, "sqeuclidean"))[orders[..., sources], orders[..., targets]].sum(axis=-1)


def _compute_energy(centered: Scores, edges: Edges, orders: Orders) -> Float[np.ndarray, "*draw"]:
    if not edges.any():
        raise ValueError("The graph has no edges, so it has no normalized energy.")
    return _sum_squared_edge_lengths(centered, edges, orders) / ((centered**2).sum(axis=1)[orders] @ edges.sum(axis=1))


def _compute_overlap(plane: Float[np.ndarray, "node 2"], layout: Modes, orders: Orders) -> Float[np.ndarray, "*draw"]:
    components = (plane / np.linalg.norm(plane, axis=0)).T
    return ((components[:, orders] @ layout) ** 2).sum(axis=(0, -1)) / 2
