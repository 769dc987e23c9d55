"""Named graphs with a word on each node."""

import reprlib
from collections.abc import Mapping, Sequence, Set
from typing import TypedDict

import networkx as nx
import numpy as np
from jaxtyping import Bool, Float, Int
lazy from transformers import PreTrainedTokenizerBase

from tl_probing.graphs.task.structure import compute_adjacency, require_walkable
from tl_probing.graphs.task.vocabulary import Vocabulary, choose_words, find_token_id

type Mixture = float | Mapping[str, float]


class GraphDescription(TypedDict):
    """One graph in a result's provenance. Each edge is two words separated by a space."""

    words: list[str]
    edges: list[str]
    directed: bool


class GraphTask:
    """Graphs whose nodes are single-token words. Walks, masks and baselines all index `words`.

        task = GraphTask({"grid": grid(4, 4), "ring": ring(16)}, model.tokenizer, vocabulary="shared")

    Args:
        graphs: Connected networkx graphs, by name.
        tokenizer: A Hugging Face tokenizer.
        vocabulary: The graphs have no words in common ("disjoint", the default), three ("overlapping"), or
            the same word on the same node ("shared").
        words: A list that replaces the built-in words, or each graph's words in node order, by graph name.
            A word that is not a single token is an error.

    Attributes:
        names: The graphs' names. An axis called `graph` is in this order.
        words: Every word once, without its leading space. An axis called `word` is in this order.
        token_ids: The token of each word.
        nodes: For each graph, the word on each node. `means[task.nodes[name]]` puts rows in node order.
        edges: Whether a graph leads from one word to another.
    """

    def __init__(
        self,
        graphs: Mapping[str, nx.Graph],
        tokenizer: PreTrainedTokenizerBase,
        vocabulary: Vocabulary | None = None,
        words: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        if isinstance(graphs, nx.Graph) or not graphs:
            raise ValueError('graphs must contain one or more graphs by name, as in {"grid": grid(4, 4)}.')
        for name, graph in graphs.items():
            require_walkable(graph, name)
        if isinstance(words, str | Set):
            raise TypeError(f"words must be a list of words or a mapping of such lists, got {reprlib.repr(words)}.")
        sizes = {name: len(graph) for name, graph in graphs.items()}
        if not isinstance(words, Mapping):
            words = choose_words(sizes, tokenizer, vocabulary or "disjoint", words)
        elif vocabulary is not None:
            raise ValueError(
                "vocabulary cannot be combined with words by graph name, which determine the shared words."
            )
        _validate_node_words(sizes, words)

        self.graphs = {name: graph.copy() for name, graph in graphs.items()}
        self.names = tuple(graphs)
        self.words = tuple(dict.fromkeys(*words[name] for name in graphs))
        self.token_ids: Int[np.ndarray, " word"] = _get_token_ids(tokenizer, self.words)
        self.nodes = {name: np.array([self.words.index(word) for word in words[name]]) for name in graphs}
        self.edges: Bool[np.ndarray, "graph word word"] = np.zeros((len(graphs), *[len(self.words)] * 2), bool)
        for edges, (name, nodes) in zip(self.edges, self.nodes.items(), strict=True):
            edges[np.ix_(nodes, nodes)] = compute_adjacency(graphs[name])

    def index(self, name: str) -> int:
        """Look up a graph's index.

        Args:
            name: The graph's name.

        Returns:
            The index on the `graph` axis.

        Raises:
            ValueError: If the task has no graph called `name`.
        """
        if name not in self.names:
            raise ValueError(f"Unknown graph {name!r}. This task has {list(self.names)}.")
        return self.names.index(name)

    def shares(self, mixture: Mixture) -> Float[np.ndarray, " graph"]:
        """Convert a mixture to a weight for each graph.

        Args:
            mixture: rho, the weight of the second of two graphs, or the weights by graph name.

        Returns:
            The weights, in the order of `names`.

        Raises:
            ValueError: If a weight is negative, or the weights do not sum to 1.
        """
        if not isinstance(mixture, Mapping):
            if len(self.names) != 2:
                raise ValueError(
                    f"A scalar mixture requires two graphs. Pass the weights of {list(self.names)} by name."
                )
            mixture = dict(zip(self.names, (1 - mixture, mixture), strict=True))
        weights = np.zeros(len(self.names))
        weights[[self.index(name) for name in mixture]] = list(mixture.values())
        if (weights < 0).any() or not np.isclose(weights.sum(), 1):
            raise ValueError(f"mixture weights must be between 0 and 1 and sum to 1, got {dict(mixture)}.")
        return weights / weights.sum()

    def on_words(self, name: str) -> nx.Graph:
        """Relabel a graph's nodes with their indices in `words`.

        Args:
            name: The graph's name.

        Returns:
            A graph with a node for every word. Words outside the graph are isolated nodes.
        """
        return nx.from_numpy_array(self.edges[self.index(name)], create_using=type(self.graphs[name]))

    def describe(self) -> dict[str, GraphDescription]:
        """Describe the task for a result's provenance.

        Returns:
            Each graph's `words`, `edges` and `directed`, by graph name.
        """
        return {
            name: {
                "words": [self.words[word] for word in self.nodes[name]],
                "edges": [
                    f"{self.words[source]} {self.words[target]}" for source, target in self.on_words(name).edges()
                ],
                "directed": graph.is_directed(),
            }
            for name, graph in self.graphs.items()
        }

    def __repr__(self) -> str:
        return f"GraphTask({', '.join(map(str, self.names))}; {len(self.words)} words)"


def _validate_node_words(sizes: Mapping[str, int], words: Mapping[str, Sequence[str]]) -> None:
    for name, size in sizes.items():
        node_words = words.get(name, ())
        if isinstance(node_words, str | Set):
            raise TypeError(f"words[{name!r}] must be a list in node order, got {reprlib.repr(node_words)}.")
        if not len(node_words) == len(set(node_words)) == size:
            raise ValueError(
                f"The graph {name!r} needs {size} different words, one for each node, got {list(node_words)}."
            )
    if unknown := [name for name in words if name not in sizes]:
        raise ValueError(f"words has the keys {unknown}, but the graphs are {list(sizes)}.")


def _get_token_ids(tokenizer: PreTrainedTokenizerBase, words: Sequence[str]) -> Int[np.ndarray, " word"]:
    ids = {word: find_token_id(tokenizer, word) for word in words}
    if invalid_words := [word for word, token in ids.items() if token is None]:
        raise ValueError(
            f"With a leading space, these words are not a single token for this tokenizer: {invalid_words}. Choose "
            "others, and give them without the space."
        )
    return np.array(list(ids.values()), dtype=np.int64)
