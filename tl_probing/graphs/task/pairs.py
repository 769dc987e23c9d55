"""Prompt pairs from two graphs that end on the same word, for patching and steering."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from tl_probing.data.arguments import as_integer, as_seed
from tl_probing.graphs.task.graph_task import GraphDescription, GraphTask
from tl_probing.graphs.task.sampling import is_edge_removable, remove_edge, sample_steps
from tl_probing.graphs.task.structure import compute_transition_matrix
from tl_probing.graphs.task.walks import Walks

# Intervals are calibrated from this many groups.
_MIN_BLOCK_COUNT = 4


@dataclass(frozen=True)
class PairsDescription:
    """The typed form of `PromptPairs.describe()`. The field names are the saved provenance keys."""

    clean: str
    corrupt: str
    pairs: int
    length: int
    withholding: bool
    task: dict[str, GraphDescription]


@dataclass(frozen=True, eq=False)
class PromptPairs:
    """A clean and a corrupt walk for each pair. Masks and weights are over `task.words`.

    Attributes:
        clean: The walks on the clean graph.
        corrupt: The walks on the corrupt graph. Each ends on the same word as its clean walk.
        withheld: For each pair, the clean-graph neighbor whose edge to the last word occurs in neither walk. None
            without `withhold=True`.
        block_size: Each consecutive block of this many pairs ends once on every eligible word. 1 if the last words
            are independent.
    """

    clean: Walks
    corrupt: Walks
    withheld: Int[np.ndarray, " pair"] | None
    block_size: int = 1

    @property
    def groups(self) -> Int[np.ndarray, " pair"]:
        """The units of a steering interval: blocks if there are at least four, and otherwise pairs.

        A vector's effect depends mostly on the last word, and that variance cancels within a block.
        """
        return np.arange(len(self)) // (self.block_size if len(self) >= _MIN_BLOCK_COUNT * self.block_size else 1)

    @property
    def task(self) -> GraphTask:
        """The graphs and their words."""
        return self.clean.task

    @property
    def clean_neighbours(self) -> Bool[np.ndarray, "pair word"]:
        """The last word's neighbors in the clean graph."""
        return _get_last_neighbors(self.clean)

    @property
    def corrupt_neighbours(self) -> Bool[np.ndarray, "pair word"]:
        """The last word's neighbors in the corrupt graph."""
        return _get_last_neighbors(self.corrupt)

    @property
    def seen(self) -> Bool[np.ndarray, "pair word"]:
        """The clean neighbors whose edge to the last word occurs in the corrupt walk, in either direction."""
        return self.clean_neighbours & self.corrupt.seen_beside_last()

    @property
    def unseen(self) -> Bool[np.ndarray, "pair word"]:
        """The other clean neighbors. For a given pair, this or `seen` may be empty."""
        return self.clean_neighbours & ~self.seen

    @property
    def contrast(self) -> Float[np.ndarray, "pair word"]:
        """Weights on the words' logits: the mean over clean neighbors minus the mean over corrupt ones."""
        return compute_transition_matrix(self.clean_neighbours) - compute_transition_matrix(self.corrupt_neighbours)

    def describe(self) -> dict[str, Any]:
        """Describe the pairs for a result's provenance.

        Returns:
            The graph names, the sizes and the task.
        """
        description = PairsDescription(
            clean=self.clean.label,
            corrupt=self.corrupt.label,
            pairs=len(self),
            length=self.clean.length,
            withholding=self.withheld is not None,
            task=self.task.describe(),
        )
        return asdict(description)

    def __len__(self) -> int:
        return len(self.clean)


def prompt_pairs(
    task: GraphTask, clean: str, corrupt: str, n_pairs: int, length: int, *, withhold: bool = False, seed: int = 0
) -> PromptPairs:
    """Sample a walk from one word on each of two graphs, then reverse both walks.

    The word is one of the shared words whose neighbors differ between the graphs. At any other word the contrast is
    zero for every model. Without `withhold`, the pairs cycle through those words in random orders.

    Args:
        task: The graphs and their words.
        clean: The name of the clean graph.
        corrupt: The name of the corrupt graph.
        n_pairs: The number of pairs.
        length: The number of words in each walk.
        withhold: Whether to sample one of the last word's clean-graph edges and exclude it from both walks.
        seed: The random seed.

    Returns:
        The pairs.

    Raises:
        ValueError: If a graph is directed, no word qualifies as the last word, or no edge can be withheld.
    """
    n_pairs = as_integer("n_pairs", n_pairs, 1)
    length = as_integer("length", length, 1)
    seed = as_seed(seed)
    indices = [task.index(clean), task.index(corrupt)]
    adjacency = task.edges[indices]
    for name, edges in zip((clean, corrupt), adjacency, strict=True):
        if (edges != edges.T).any():
            raise ValueError(
                f"The graph {name!r} is directed, and pairs are made by reversing walks, which would follow edges "
                "that it does not have. Pass graph.to_undirected()."
            )
    is_valid_last = adjacency.any(axis=2).all(axis=0) & (adjacency[0] != adjacency[1]).any(axis=1)
    if not is_valid_last.any():
        raise ValueError(
            f"A pair must end on a word that {clean!r} and {corrupt!r} both have, with different neighbors, and "
            'there is none. Use two different graphs and vocabulary="shared".'
        )

    rng = np.random.default_rng(seed)
    if withhold:
        block_size = 1
        last, withheld = _sample_removable_edges(adjacency, is_valid_last, n_pairs, rng)
        edge_ids, variant_indices = np.unique(last * len(task.words) + withheld, return_inverse=True)
        variants = np.array(
            [[remove_edge(edges, *divmod(edge_id, len(edges))) for edge_id in edge_ids] for edges in adjacency]
        )
    else:
        block_size = int(is_valid_last.sum())
        blocks = np.tile(np.flatnonzero(is_valid_last), (-(-n_pairs // block_size), 1))
        last = rng.permuted(blocks, axis=1).ravel()[:n_pairs]
        withheld = None
        variants = adjacency[:, None]
        variant_indices = np.zeros(n_pairs, dtype=np.int64)

    def sample_reversed_walks(side: int) -> Walks:
        words = sample_steps(variants[side], np.repeat(variant_indices[:, None], length, axis=1), last, rng)
        return Walks(task, words[:, ::-1].copy(), np.full_like(words, indices[side]), length)

    return PromptPairs(sample_reversed_walks(0), sample_reversed_walks(1), withheld, block_size)


def _sample_removable_edges(
    adjacency: Bool[np.ndarray, "2 word word"],
    is_valid_last: Bool[np.ndarray, " word"],
    n_pairs: int,
    rng: np.random.Generator,
) -> tuple[Int[np.ndarray, " pair"], Int[np.ndarray, " pair"]]:
    is_removable = adjacency[0] & is_valid_last[:, None]
    for first, second in np.argwhere(is_removable).tolist():
        is_removable[first, second] = all(is_edge_removable(edges, first, second) for edges in adjacency)
    if not is_removable.any():
        raise ValueError("No edge can be withheld: removing any candidate would disconnect a graph.")
    last = rng.choice(np.flatnonzero(is_removable.any(axis=1)), size=n_pairs)
    return last, np.where(is_removable[last], rng.random(is_removable[last].shape), -1).argmax(axis=1)


def _get_last_neighbors(walks: Walks) -> Bool[np.ndarray, "walk word"]:
    return walks.task.edges[walks.graph[:, -1], walks.words[:, -1]]
