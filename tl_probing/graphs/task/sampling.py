"""Vectorized sampling of random walks from adjacency matrices."""

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse.csgraph import connected_components

from tl_probing.graphs.task.structure import compute_stationary_distribution


def sample_starts(
    edges: Bool[np.ndarray, "graph word word"], graph: Int[np.ndarray, " walk"], rng: np.random.Generator
) -> Int[np.ndarray, " walk"]:
    """Sample first words from each graph's stationary distribution, so all positions are identically distributed."""
    cumulative = np.cumsum([compute_stationary_distribution(adjacency) for adjacency in edges], axis=1)
    cumulative /= cumulative[:, -1:]
    return (rng.random((len(graph), 1)) >= cumulative[graph]).sum(axis=1)


def sample_steps(
    edges: Bool[np.ndarray, "graph word word"],
    graph: Int[np.ndarray, "walk pos"],
    starts: Int[np.ndarray, " walk"],
    rng: np.random.Generator,
) -> Int[np.ndarray, "walk pos"]:
    """Sample walks from `starts`. The step from each position follows the graph that `graph` gives for it."""
    degree = edges.sum(axis=-1)
    sorted_neighbors = np.argsort(~edges, axis=-1, kind="stable")
    words = np.empty(graph.shape, dtype=np.int64)
    words[:, 0] = starts
    for position, draws in enumerate(rng.random((graph.shape[1] - 1, len(graph)))):
        graph_index = graph[:, position]
        current = words[:, position]
        words[:, position + 1] = sorted_neighbors[
            graph_index, current, (draws * degree[graph_index, current]).astype(int)
        ]
    return words


def remove_edge(edges: Bool[np.ndarray, "word word"], first: int, second: int) -> Bool[np.ndarray, "word word"]:
    remaining = edges.copy()
    remaining[first, second] = remaining[second, first] = False
    return remaining


def is_edge_removable(edges: Bool[np.ndarray, "word word"], first: int, second: int) -> bool:
    """Return whether the graph stays strongly connected without the edge between `first` and `second`."""
    nodes = np.flatnonzero(edges.any(axis=1))
    remaining = remove_edge(edges, first, second)[np.ix_(nodes, nodes)]
    return connected_components(remaining, connection="strong", return_labels=False) == 1
