from collections import Counter
from itertools import pairwise
from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tl_probing.graphs import bigram_cache, chance, ideal_observer, interleaved_walks, random_walks, segmented_walks

VOCABULARIES = st.sampled_from(["disjoint", "overlapping", "shared"])


def get_word_graphs(task):
    return [task.on_words(name) for name in task.names]


@given(vocabulary=VOCABULARIES, seed=st.integers(0, 1000))
def test_chance_and_bigram_cache_match_reference_counts(make_task, vocabulary, seed):
    walks = segmented_walks(make_task(vocabulary), 0.5, 2, 60, segment_length=7, seed=seed)
    graphs = get_word_graphs(walks.task)
    cache_hits = bigram_cache(walks)
    chance_hits = chance(walks)
    for (walk, position), current in np.ndenumerate(walks.words):
        followers = Counter(after for before, after in pairwise(walks.words[walk, : position + 1]) if before == current)
        neighbors = graphs[walks.graph[walk, position]][current]
        expected = sum((followers[word] + 0.1) / (followers.total() + 1.6) for word in neighbors)
        assert cache_hits[walk, position] == pytest.approx(expected)
        assert chance_hits[walk, position] == len(neighbors) / 16


@given(vocabulary=VOCABULARIES, rho=st.sampled_from([None, 0.2]), seed=st.integers(0, 1000))
def test_ideal_observer_matches_bayes_rule(make_task, vocabulary, rho, seed):
    walks = segmented_walks(make_task(vocabulary), 0.5, 2, 14, segment_length=4, seed=seed)
    graphs = get_word_graphs(walks.task)
    hits = ideal_observer(walks, rho)
    for (walk, position), current in np.ndenumerate(walks.words):
        segment = walks.words[walk, position // 4 * 4 : position + 1]
        true_neighbors = set(graphs[walks.graph[walk, position]][current])
        weights, scores = [], []
        for graph, prior in zip(graphs, (0.8, 0.2) if rho else (1, 1), strict=True):
            steps = prod(1 / graph.degree[a] if b in graph[a] else 0 for a, b in pairwise(segment))
            weights.append(prior * graph.degree[segment[0]] / (2 * len(graph.edges)) * steps)
            scores.append(len(true_neighbors & set(graph[current])) / max(graph.degree[current], 1))
        assert hits[walk, position] == pytest.approx(np.average(scores, weights=weights))


def test_ideal_observer_does_not_underflow(make_task):
    np.testing.assert_allclose(ideal_observer(random_walks(make_task(), "grid", 2, 3000))[:, -1], 1)


def test_ideal_observer_rejects_interleaved_and_impossible_walks(make_task):
    with pytest.raises(ValueError, match="no segments"):
        ideal_observer(interleaved_walks(make_task(), 0.5, 2, 10))
    with pytest.raises(ValueError, match="No graph that the prior allows"):
        ideal_observer(random_walks(make_task(), "grid", 2, 100), prior=1.0)
