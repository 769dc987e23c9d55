"""The neighbor hit of baseline predictors, at every position of given walks.

The hit is the probability assigned to `walks.neighbours()`, given the walk up to and including a position.
"""

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import softmax

from tl_probing.data.arguments import as_positive_number
from tl_probing.graphs.task.graph_task import Mixture
from tl_probing.graphs.task.structure import compute_stationary_distribution, compute_transition_matrix
from tl_probing.graphs.task.walks import Walks


def chance(walks: Walks) -> Float[np.ndarray, "walk pos"]:
    """Score a uniform distribution over the words of the current graph.

    Args:
        walks: The walks to evaluate.

    Returns:
        The neighbor hit, of shape [walk, pos].
    """
    return _get_degrees(walks) / _get_node_counts(walks)


def bigram_cache(walks: Walks, smoothing: float = 0.1) -> Float[np.ndarray, "walk pos"]:
    """Score a copying baseline, which predicts the words that followed the current word earlier in the context.

    p(w | u) = (count(u, w) + smoothing) / (count(u) + smoothing x the current graph's node count), so it starts at
    `chance`. Like the model, it has no access to segment boundaries.

    Args:
        walks: The walks to evaluate.
        smoothing: The positive pseudocount added to each bigram count.

    Returns:
        The neighbor hit, of shape [walk, pos].
    """
    smoothing = as_positive_number("smoothing", smoothing)
    words = walks.words
    edges = walks.task.edges
    # The roll gives the last position a false successor, but only earlier positions are ever counted.
    is_edge = pd.DataFrame(edges[:, words, np.roll(words, -1, axis=1)].reshape(len(edges), -1).T.astype(int))
    visits = is_edge.groupby((words + len(walks.task.words) * np.arange(len(words))[:, None]).ravel())
    previous_hits = (visits.cumsum() - is_edge).to_numpy()
    hits = previous_hits[np.arange(words.size), walks.graph.ravel()].reshape(words.shape)
    total = visits.cumcount().to_numpy().reshape(words.shape)
    return (hits + smoothing * _get_degrees(walks)) / (total + smoothing * _get_node_counts(walks))


def ideal_observer(walks: Walks, prior: Mixture | None = None) -> Float[np.ndarray, "walk pos"]:
    """Score a Bayesian observer that knows the graphs and segment boundaries, and infers each segment's graph.

    At a segment's last word it predicts that segment's continuation, which is what the hit scores. With disjoint words,
    one word identifies the graph, so the hit is always 1.

    Args:
        walks: The walks to evaluate.
        prior: The prior at the start of each segment, as rho or as weights by graph name. Uniform by default.

    Returns:
        The neighbor hit, of shape [walk, pos].

    Raises:
        ValueError: If the walks are interleaved, or have zero probability under `prior`.
    """
    if walks.segment_length is None:
        raise ValueError("The ideal observer infers one graph per segment, and interleaved walks have no segments.")
    task = walks.task
    words = walks.words
    prior_weights = np.ones(len(task.names)) if prior is None else task.shares(prior)
    transitions = compute_transition_matrix(task.edges)
    initial_probabilities = prior_weights[:, None] * np.array(
        [compute_stationary_distribution(edges) for edges in task.edges]
    )

    evidence = []
    for segment in np.split(words, range(walks.segment_length, words.shape[1], walks.segment_length), axis=1):
        likelihood = np.concatenate(
            [initial_probabilities[:, segment[:, :1]], transitions[:, segment[:, :-1], segment[:, 1:]]], axis=2
        )
        with np.errstate(divide="ignore"):
            evidence.append(np.log(likelihood).cumsum(axis=2))
    log_posterior = np.concatenate(evidence, axis=2)
    if np.isneginf(log_posterior).all(axis=0).any():
        raise ValueError("No graph that the prior allows could have produced these walks.")
    hit_if_believed = np.einsum("buw,guw->bgu", transitions, task.edges)
    return (softmax(log_posterior, axis=0) * hit_if_believed[:, walks.graph, words]).sum(axis=0)


def _get_degrees(walks: Walks) -> Int[np.ndarray, "walk pos"]:
    return walks.task.edges.sum(axis=2)[walks.graph, walks.words]


def _get_node_counts(walks: Walks) -> Int[np.ndarray, "walk pos"]:
    return np.array([len(nodes) for nodes in walks.task.nodes.values()])[walks.graph]
