"""Seeded random walks on a task's graphs, pure or mixed."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.data.arguments import as_integer, as_row_indices, as_seed
from tl_probing.graphs.task.graph_task import GraphTask, Mixture
from tl_probing.graphs.task.sampling import is_edge_removable, remove_edge, sample_starts, sample_steps


@dataclass(frozen=True, eq=False)
class Walks:
    """Walks of equal length. Position p ends a context of p + 1 words.

    Attributes:
        task: The graphs and their words.
        words: Indices into `task.words`, of shape [walk, pos].
        graph: The graph of the step from each position, as an index into `task.names`. At the last position of a
            segment it is that segment's graph, although the next word starts a new walk.
        segment_length: An independent walk on one graph starts at each multiple of this. None if the graph changes from
            step to step.
        mixture: The weights with which the graphs were sampled or interleaved, if any.
    """

    task: GraphTask
    words: Int[np.ndarray, "walk pos"]
    graph: Int[np.ndarray, "walk pos"]
    segment_length: int | None
    mixture: Float[np.ndarray, " graph"] | None = None

    @property
    def length(self) -> int:
        return self.words.shape[1]

    @property
    def shares(self) -> Float[np.ndarray, " graph"]:
        """Each graph's weight: `mixture` if it is set, and otherwise the graph's fraction of all positions."""
        if self.mixture is not None:
            return self.mixture
        return np.bincount(self.graph.ravel(), minlength=len(self.task.names)) / self.graph.size

    @property
    def label(self) -> str:
        """The graph's name, or the mixing method and the weights."""
        used = {name: weight for name, weight in zip(self.task.names, self.shares, strict=True) if weight}
        if len(used) == 1:
            return next(iter(used))
        mixing = "interleaved" if self.segment_length is None else "segmented"
        return f"{mixing} " + " + ".join(f"{100 * weight:.3g}% {name}" for name, weight in used.items())

    def tokens(self, bos: int | None = None) -> Int[Tensor, "walk token"]:
        """Convert the walks to token ids.

        Args:
            bos: A token id to prepend to each walk, which shifts every position by one.

        Returns:
            Token ids of shape [walk, token].
        """
        ids = self.task.token_ids[self.words]
        return torch.from_numpy(ids if bos is None else np.insert(ids, 0, bos, axis=1))

    def neighbours(self) -> Bool[np.ndarray, "walk pos word"]:
        """Find the words that count as a hit at each position.

        Returns:
            A [walk, pos, word] mask of the current word's neighbors in the current graph.
        """
        return self.task.edges[self.graph, self.words]

    def seen_beside_last(self) -> Bool[np.ndarray, "walk word"]:
        """Find the words that are adjacent to any occurrence of each walk's last word.

        Returns:
            A [walk, word] mask.
        """
        seen = np.zeros((len(self), len(self.task.words)), dtype=bool)
        before, after = self.words[:, :-1], self.words[:, 1:]
        for source, target in ((before, after), (after, before)):
            walk, position = np.nonzero(source == self.words[:, -1:])
            seen[walk, target[walk, position]] = True
        return seen

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, index: int | slice | ArrayLike) -> Walks:
        """Select walks by index, slice or mask."""
        is_scalar = not isinstance(index, slice) and np.ndim(index) == 0
        rows = (
            np.arange(len(self))[np.array([index])]
            if is_scalar
            else as_row_indices("The index of Walks", index, len(self))
        )
        return replace(self, words=self.words[rows], graph=self.graph[rows])

    def __repr__(self) -> str:
        return f"Walks({len(self)} of {self.length} words, on {self.task})"


def random_walks(
    task: GraphTask, graph: str, n_walks: int, length: int, *, withhold: tuple[str, str] | None = None, seed: int = 0
) -> Walks:
    """Sample walks on one graph, starting from its stationary distribution.

    Args:
        task: The graphs and their words.
        graph: The graph's name in `task`.
        n_walks: The number of walks.
        length: The number of words in each walk.
        withhold: Two words whose edge is never traversed, in either direction. They still count as neighbors.
        seed: The random seed.

    Returns:
        The walks.

    Raises:
        ValueError: If `withhold` is not an edge, or removing it disconnects the graph.
    """
    n_walks = as_integer("n_walks", n_walks, 1)
    length = as_integer("length", length, 1)
    edges = task.edges[task.index(graph)]
    if withhold is not None:
        edges = remove_edge(edges, *_find_withheld_edge(task, graph, withhold))
    rng = np.random.default_rng(as_seed(seed))
    graph_indices = np.zeros((n_walks, length), dtype=np.int64)
    words = sample_steps(edges[None], graph_indices, sample_starts(edges[None], graph_indices[:, 0], rng), rng)
    return Walks(task, words, np.full_like(words, task.index(graph)), length)


def segmented_walks(
    task: GraphTask, mixture: Mixture, n_walks: int, length: int, *, segment_length: int = 100, seed: int = 0
) -> Walks:
    """Sample walks for accuracy curves: each segment is an independent walk on a graph sampled from `mixture`.

    Args:
        task: The graphs and their words.
        mixture: rho, the weight of the second of two graphs, or the weights by graph name.
        n_walks: The number of walks.
        length: The number of words in each walk.
        segment_length: The number of words in each segment.
        seed: The random seed.

    Returns:
        The walks.

    Raises:
        ValueError: If `mixture` is not a distribution over the task's graphs.
    """
    n_walks = as_integer("n_walks", n_walks, 1)
    length = as_integer("length", length, 1)
    segment_length = as_integer("segment_length", segment_length, 1)
    rng = np.random.default_rng(as_seed(seed))
    segment_count = -(-length // segment_length)
    weights = task.shares(mixture)
    segment_graphs = rng.choice(len(task.names), size=n_walks * segment_count, p=weights)
    graph = np.repeat(segment_graphs[:, None], min(segment_length, length), axis=1)
    words = sample_steps(task.edges, graph, sample_starts(task.edges, segment_graphs, rng), rng)
    words, graph = (joined.reshape(n_walks, -1)[:, :length] for joined in (words, graph))
    return Walks(task, words, graph, segment_length, weights)


def interleaved_walks(task: GraphTask, mixture: Mixture, n_walks: int, length: int, *, seed: int = 0) -> Walks:
    """Sample walks for geometry: continuous walks on shared words, whose steps alternate between the graphs.

    Args:
        task: The graphs and their words.
        mixture: rho, the weight of the second of two graphs, or the weights by graph name.
        n_walks: The number of walks.
        length: The number of words in each walk.
        seed: The random seed.

    Returns:
        The walks.

    Raises:
        ValueError: If the graphs in `mixture` have different words.
    """
    n_walks = as_integer("n_walks", n_walks, 1)
    length = as_integer("length", length, 1)
    weights = task.shares(mixture)
    used = np.flatnonzero(weights)
    if len({frozenset(task.nodes[task.names[index]]) for index in used}) > 1:
        raise ValueError(
            'A walk can switch graphs at any step only if they have the same words. Use vocabulary="shared" '
            "and graphs of equal size, or segmented_walks."
        )
    # A graph's j-th step is scheduled at time (j + 1/2) / weight, which spaces its steps evenly.
    step_times = (np.arange(length) + 0.5) / weights[used, None]
    schedule = used[np.argsort(step_times, axis=None, kind="stable")[:length] // length]
    rng = np.random.default_rng(as_seed(seed))
    graph = np.tile(schedule, (n_walks, 1))
    words = sample_steps(task.edges, graph, sample_starts(task.edges, graph[:, 0], rng), rng)
    return Walks(task, words, graph, length if len(used) == 1 else None, weights)


def _find_withheld_edge(task: GraphTask, graph: str, pair: tuple[str, str]) -> tuple[int, int]:
    edges = task.edges[task.index(graph)]
    endpoints = tuple(task.words.index(word) for word in pair if word in task.words)
    if len(endpoints) != 2 or not (edges | edges.T)[endpoints]:
        raise ValueError(f"withhold={pair} is not a pair of words that an edge of {graph!r} joins.")
    if not is_edge_removable(edges, *endpoints):
        raise ValueError(f"Withholding {pair} would leave {graph!r} disconnected. Choose an edge on a cycle.")
    return endpoints[0], endpoints[1]
