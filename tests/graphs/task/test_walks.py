from itertools import pairwise

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tl_probing.graphs import grid, interleaved_walks, prompt_pairs, random_walks, ring, segmented_walks

GRID, RING = grid(4, 4), ring(16)
DIRECTED = nx.DiGraph([(0, 1), (1, 2), (2, 0), (1, 0)])


def get_traversed_edges(words):
    return {frozenset(step) for walk in words.tolist() for step in pairwise(walk)}


def get_edges(graph):
    return set(map(frozenset, graph.edges))


@given(n_nodes=st.integers(4, 30), seed=st.integers(0, 1000))
def test_walks_traverse_only_graph_edges(make_task, n_nodes, seed):
    graph = nx.connected_watts_strogatz_graph(n_nodes, 3, 0.5, seed=seed)
    assert get_traversed_edges(random_walks(make_task(any=graph), "any", 4, 50, seed=seed).words) <= get_edges(graph)


@pytest.mark.parametrize(
    ("graph", "expected"), [(GRID, [degree / 48 for _, degree in GRID.degree]), (DIRECTED, [0.4, 0.4, 0.2])]
)
def test_every_position_has_the_stationary_distribution(make_task, graph, expected):
    task = make_task("disjoint", other=ring(5), any=graph)
    words = random_walks(task, "any", 40_000, 6).words - 5
    for position in (0, 5):
        np.testing.assert_allclose(np.bincount(words[:, position]) / 40_000, expected, rtol=0.08)


def test_seed_determines_walks(make_task):
    first, repeated, other = (segmented_walks(make_task(), 0.5, 3, 200, seed=seed).tokens() for seed in (1, 1, 2))
    assert first.equal(repeated)
    assert not first.equal(other)


def test_segments_are_independent_walks_on_recorded_graph(make_task):
    walks = segmented_walks(make_task(), 0.3, 1000, 25, segment_length=10)
    assert walks.words.shape == walks.graph.shape == (1000, 25)
    assert walks.graph.mean() == pytest.approx(0.3, abs=0.03)
    for start in (0, 10, 20):
        words, graph = walks.words[:, start : start + 10], walks.graph[:, start : start + 10]
        assert get_traversed_edges(words[(graph == 0).all(axis=1)]) == get_edges(GRID)
        assert get_traversed_edges(words[(graph == 1).all(axis=1)]) == get_edges(RING)
        assert (graph == graph[:, :1]).all()
    assert get_traversed_edges(walks.words[:, 9:11]) - get_edges(GRID) - get_edges(RING)


@given(rho=st.integers(0, 10).map(lambda tenths: tenths / 10))
def test_interleaved_steps_follow_mixture_weights(make_task, rho):
    walks = interleaved_walks(make_task(), rho, 2, 100)
    assert np.abs(walks.graph.cumsum(axis=1) - rho * np.arange(1, 101)).max() < 0.51
    neighbors = walks[1].neighbours()[0]
    for position, (current, successor) in enumerate(pairwise(walks.words[1])):
        expected = set((GRID, RING)[walks.graph[1, position]][current])
        assert successor in expected == set(np.flatnonzero(neighbors[position]))


def test_a_withheld_edge_is_the_only_one_missing(make_task):
    walks = random_walks(make_task(), "grid", 20, 500, withhold=("bird", "apple"))
    assert get_edges(GRID) ^ get_traversed_edges(walks.words) == {frozenset((0, 1))}


@given(length=st.integers(1, 60), withhold=st.booleans(), seed=st.integers(0, 1000))
def test_pairs_share_last_word_and_split_neighbors_by_corrupt_context(make_task, length, withhold, seed):
    pairs = prompt_pairs(make_task(), "grid", "ring", 8, length, withhold=withhold, seed=seed)
    assert get_traversed_edges(pairs.clean.words) <= get_edges(GRID)
    assert get_traversed_edges(pairs.corrupt.words) <= get_edges(RING)
    logits = np.random.default_rng(seed).normal(size=16)
    for index, last in enumerate(pairs.clean.words[:, -1]):
        assert pairs.corrupt.words[index, -1] == last
        seen = {word for word in GRID[last] if {last, word} in get_traversed_edges(pairs.corrupt[index].words)}
        assert set(np.flatnonzero(pairs.seen[index])) == seen
        assert set(np.flatnonzero(pairs.unseen[index])) == set(GRID[last]) - seen
        contrast = logits[list(GRID[last])].mean() - logits[list(RING[last])].mean()
        assert pairs.contrast[index] @ logits == pytest.approx(contrast)
        if withhold:
            assert pairs.unseen[index, pairs.withheld[index]]
            assert {last, pairs.withheld[index]} not in get_traversed_edges(pairs.clean[index].words)


def test_last_word_has_different_neighbors_in_each_graph(make_task):
    pairs = prompt_pairs(make_task(ring=ring(6), line=nx.path_graph(6)), "ring", "line", 50, 5)
    assert set(pairs.clean.words[:, -1]) == {0, 5}


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (lambda make: prompt_pairs(make(a=DIRECTED, b=ring(3)), "a", "b", 2, 5), "'a' is directed"),
        (lambda make: prompt_pairs(make("disjoint"), "grid", "ring", 2, 5), "both have"),
        (lambda make: prompt_pairs(make(a=grid(1, 4), b=ring(4)), "a", "b", 2, 5, withhold=True), "No edge"),
        (lambda make: interleaved_walks(make("overlapping"), 0.5, 2, 5), "the same words"),
        (lambda make: segmented_walks(make(), 1.2, 2, 5), "between 0 and 1"),
        (lambda make: segmented_walks(make(a=RING), 0.5, 2, 5), "by name"),
        (lambda make: random_walks(make(), "star", 2, 5), "Unknown graph"),
        (lambda make: random_walks(make(), "grid", 2, 0), "length must be"),
        (lambda make: random_walks(make(), "grid", 2, 5, withhold=("apple", "car")), "not a pair of words"),
        (lambda make: random_walks(make(a=grid(1, 4)), "a", 2, 5, withhold=("apple", "bird")), "disconnected"),
    ],
)
def test_sampling_rejects_invalid_arguments(make_task, sample, message):
    with pytest.raises(ValueError, match=message):
        sample(make_task)


def test_pairs_cycle_through_last_words_and_blocks_are_groups(make_task):
    pairs = prompt_pairs(make_task(), "grid", "ring", 66, 5)
    assert (np.sort(pairs.clean.words[:64, -1].reshape(4, 16)) == np.arange(16)).all()
    assert np.bincount(pairs.groups).tolist() == [16, 16, 16, 16, 2]
    assert prompt_pairs(make_task(), "grid", "ring", 63, 5).groups.tolist() == list(range(63))
