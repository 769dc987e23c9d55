"""Graph constructors, and the matrices of a graph.

Node order is `list(graph.nodes)`, except that the nodes 0 to n - 1 are always in numerical order. Graphs are
unweighted: unequal edge weights are an error.
"""

import math

import networkx as nx
import numpy as np
from jaxtyping import Bool, Float

from tl_probing.data.arguments import as_integer


def grid(rows: int, columns: int) -> nx.Graph:
    """Build a square lattice.

    Args:
        rows: The number of rows.
        columns: The number of columns.

    Returns:
        The graph, with nodes numbered from 0 in row-major order.

    Raises:
        ValueError: If the grid has fewer than two nodes.
    """
    rows = as_integer("rows", rows)
    columns = as_integer("columns", columns)
    if rows * columns < 2:
        raise ValueError(f"rows x columns must be at least 2, got {rows} x {columns}.")
    return nx.convert_node_labels_to_integers(nx.grid_2d_graph(rows, columns), ordering="sorted")


def ring(n_nodes: int) -> nx.Graph:
    """Build a cycle graph.

    Args:
        n_nodes: The number of nodes.

    Returns:
        The graph, with nodes numbered from 0 around the cycle.

    Raises:
        ValueError: If `n_nodes` is less than 3.
    """
    n_nodes = as_integer("n_nodes", n_nodes)
    if n_nodes < 3:
        raise ValueError(f"n_nodes must be at least 3, got {n_nodes}.")
    return nx.cycle_graph(n_nodes)


def build_default_graphs() -> dict[str, nx.Graph]:
    """Return the two graphs of Kowalyshyn et al. (2026), by name."""
    return {"grid": grid(4, 4), "ring": ring(16)}


def complexity(graph: nx.Graph) -> int:
    """Compute the description length of a graph's edge list.

    Args:
        graph: A networkx graph.

    Returns:
        `|E| ceil(log2 |V|)`, in bits: 96 for the 4 x 4 grid and 64 for the 16-ring.
    """
    edges = compute_adjacency(graph)
    return int((edges if graph.is_directed() else np.triu(edges)).sum()) * math.ceil(math.log2(len(graph)))


def compute_adjacency(graph: nx.Graph) -> Bool[np.ndarray, "node node"]:
    """Return whether an edge leads from each row's node to each column's node.

    Raises:
        ValueError: If the edges have unequal weights. Parallel edges add their weights.
    """
    if not isinstance(graph, nx.Graph):
        raise TypeError(f"Expected a networkx graph, such as grid(4, 4), got {type(graph).__name__}.")
    indices = range(len(graph))
    order = list(indices if set(graph) == set(indices) else graph)
    edges = nx.to_numpy_array(graph, nodelist=order, weight=None) > 0
    weights = np.unique(nx.to_numpy_array(graph, nodelist=order)[edges])
    if len(weights) > 1 or not (weights > 0).all():
        raise ValueError(
            f"graph has edge weights or parallel edges (total weights from {weights[0]:g} to {weights[-1]:g}), but "
            "walks and measures treat all edges equally. Remove the weights with "
            'nx.remove_edge_attributes(graph, "weight"), and parallel edges with nx.Graph(graph).'
        )
    return edges


def compute_undirected_adjacency(graph: nx.Graph) -> Bool[np.ndarray, "node node"]:
    edges = compute_adjacency(graph)
    return edges | edges.T


def require_walkable(graph: nx.Graph, name: str) -> None:
    """Raise `ValueError` unless `graph` is strongly connected and has at least two nodes."""
    if len(compute_adjacency(graph)) < 2:
        raise ValueError(f"The graph {name!r} needs at least two nodes.")
    component_count = nx.number_strongly_connected_components(graph.to_directed())
    if component_count > 1:
        qualifier = " along the direction of its edges" if graph.is_directed() else ""
        raise ValueError(
            f"The graph {name!r} is disconnected{qualifier}: it has {component_count} connected components. "
            "Connect them, or pass one component."
        )


def compute_transition_matrix(edges: Bool[np.ndarray, "*graph word word"]) -> Float[np.ndarray, "*graph word word"]:
    """Normalize each row to a uniform distribution over its true entries. Empty rows stay zero."""
    return edges / edges.sum(axis=-1, keepdims=True).clip(min=1)


def compute_stationary_distribution(edges: Bool[np.ndarray, "word word"]) -> Float[np.ndarray, " word"]:
    """Return the stationary probability of each word under a uniform random walk."""
    if (edges == edges.T).all():
        return edges.sum(axis=1) / edges.sum()
    # p P = p and sum(p) = 1, as one square system. Words outside the graph get zero.
    is_in_graph = edges.any(axis=1).astype(float)
    system = np.eye(len(edges)) - compute_transition_matrix(edges) + np.outer(is_in_graph, is_in_graph)
    return np.linalg.solve(system.T, is_in_graph).clip(min=0)
