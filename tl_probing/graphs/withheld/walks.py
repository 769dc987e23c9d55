"""Walks that never traverse one edge, with a random assignment of words to nodes."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse.csgraph import shortest_path

from tl_probing.graphs.task.graph_task import GraphTask
from tl_probing.graphs.task.sampling import remove_edge, sample_steps
from tl_probing.graphs.task.walks import Walks


@dataclass(frozen=True, eq=False)
class WithheldWalk:
    """One walk, as indices into a task's words.

    Attributes:
        graph_index: The graph's index in the task.
        words: The walk, which ends on an endpoint of the withheld edge.
        edges: The complete graph under this walk's assignment of words.
        endpoints: The words of the withheld edge.
    """

    graph_index: int
    words: Int[np.ndarray, " pos"]
    edges: Bool[np.ndarray, "word word"]
    endpoints: tuple[int, int]

    @property
    def scored_positions(self) -> Int[np.ndarray, " visit"]:
        """The visits to either endpoint in the second half of the walk."""
        start = len(self.words) // 2
        return start + np.flatnonzero(np.isin(self.words[start:], self.endpoints))


def find_testable_edges(task: GraphTask) -> Int[np.ndarray, "edge 3"]:
    """Return (graph, source, target) for each edge without which a non-neighbor is as far from source as target is.

    Without such a non-neighbor, as in a ring or a tree, distance alone identifies the target.
    """
    testable = []
    for graph_index, edges in enumerate(task.edges):
        for source, target in np.argwhere(edges & (edges == edges.T).all()).tolist():
            distances = shortest_path(remove_edge(edges, source, target), unweighted=True, indices=source)
            if source != target and np.isfinite(distances[target]) and (distances == distances[target]).sum() > 1:
                testable.append((graph_index, source, target))
    return np.array(testable, dtype=np.int64).reshape(-1, 3)


def sample_withheld_walks(task: GraphTask, n_walks: int, length: int, seed: int) -> list[WithheldWalk]:
    """Sample walks that each withhold one testable edge. The edges are used equally often."""
    testable = find_testable_edges(task)
    if not len(testable):
        raise ValueError(
            f"The graphs {list(task.names)} have no testable edge: one on a cycle of an undirected graph, whose "
            "removal leaves a non-neighbor at the same distance as the withheld neighbor. A grid has such edges."
        )
    rng = np.random.default_rng(seed)
    chosen = testable[np.resize(rng.permutation(len(testable)), n_walks)]
    variants = np.array([remove_edge(task.edges[index], source, target) for index, source, target in chosen])
    steps = sample_steps(variants, np.repeat(np.arange(n_walks)[:, None], length, axis=1), chosen[:, 1], rng)
    walks = []
    for (graph_index, source, target), words in zip(chosen.tolist(), steps[:, ::-1], strict=True):
        # With fixed words, a pretrained association between two of them would be a bias that no sample size removes.
        nodes = task.nodes[task.names[graph_index]]
        assignment = np.arange(len(task.words))
        assignment[nodes] = rng.permutation(nodes)
        inverse = np.argsort(assignment)
        edges = task.edges[graph_index][np.ix_(inverse, inverse)]
        walks.append(
            WithheldWalk(graph_index, assignment[words], edges, (int(assignment[source]), int(assignment[target])))
        )
    return walks


def stack_walks(task: GraphTask, walks: list[WithheldWalk]) -> Walks:
    """Combine the walks for tokenization. Their steps follow each walk's `edges`, not those of `task`."""
    words = np.array([walk.words for walk in walks])
    graph = np.broadcast_to(np.array([walk.graph_index for walk in walks])[:, None], words.shape)
    return Walks(task, words, graph, words.shape[1])
