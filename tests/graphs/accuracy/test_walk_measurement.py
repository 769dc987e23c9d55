"""Curves: measurements against a TransformerLens forward pass, and the results against planted hits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import tl_probing as tlp
from tests.support.tiny_models import CONTEXT_LENGTH, RESID, WIDTH, count_hooks
from tl_probing import graphs

SITE = "blocks.1.hook_resid_post"


@torch.no_grad()
def compute_reference_hits(model, walks, bos=0):
    ids = walks.tokens(bos)
    probabilities = model(ids, attention_mask=torch.ones_like(ids)).softmax(-1)[:, -walks.length :]
    hits = np.zeros(walks.words.shape)
    for walk, position in np.ndindex(hits.shape):
        graph = walks.task.on_words(walks.task.names[walks.graph[walk, position]])
        neighbor_ids = walks.task.token_ids[list(graph[walks.words[walk, position]])]
        hits[walk, position] = probabilities[walk, position, neighbor_ids].sum()
    return hits


@pytest.mark.parametrize("memory", [None, 1024], ids=["one batch", "a walk a batch"])
def test_hits_and_means_match_full_forward_pass(graph_model, shared_task, memory):
    walks = graphs.segmented_walks(shared_task, 0.5, 3, 40, segment_length=15)
    measurement = graphs.read_walks(graph_model, walks, RESID, lengths=[3, 40], window=5, mean_window=30, memory=memory)
    scored_positions = [0, 1, 2, 35, 36, 37, 38, 39]
    np.testing.assert_allclose(
        measurement.hits[:, scored_positions],
        compute_reference_hits(graph_model, walks)[:, scored_positions],
        rtol=1e-3,
    )
    assert np.isnan(np.delete(measurement.hits, scored_positions, axis=1)).all()

    ids = walks.tokens(0)
    with torch.no_grad():
        final_activations = graph_model.run_with_cache(ids, attention_mask=torch.ones_like(ids))[1][SITE][:, -30:]
    expected = torch.stack([final_activations[walks.words[:, -30:] == word].mean(0) for word in range(9)])
    torch.testing.assert_close(measurement.means[SITE][1], expected, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_read_walks_follows_default_prepend_bos(graph_model, shared_task, monkeypatch):
    monkeypatch.setattr(graph_model.cfg, "default_prepend_bos", False)
    walks = graphs.random_walks(shared_task, "grid", 2, 20)
    np.testing.assert_allclose(
        graphs.read_walks(graph_model, walks).hits, compute_reference_hits(graph_model, walks, None), rtol=1e-3
    )


def test_read_walks_applies_and_removes_hooks(graph_model, shared_task):
    walks = graphs.random_walks(shared_task, "ring", 3, 20)
    initial_hook_count = count_hooks(graph_model)
    hooks = [tlp.Steer(torch.arange(WIDTH) / 9).at(SITE, pos="all")]
    with graph_model.hooks(fwd_hooks=hooks):
        expected = compute_reference_hits(graph_model, walks)
    assert not np.allclose(expected, compute_reference_hits(graph_model, walks), rtol=0.05)
    np.testing.assert_allclose(
        graphs.read_walks(graph_model, walks, hooks=hooks, memory=1024).hits, expected, rtol=1e-3
    )
    assert count_hooks(graph_model) == initial_hook_count


def test_read_walks_rejects_invalid_walks(graph_model, shared_task, make_task):
    with pytest.raises(ValueError, match=f"window, which holds at most {CONTEXT_LENGTH - 1}"):
        graphs.read_walks(graph_model, graphs.random_walks(shared_task, "grid", 1, CONTEXT_LENGTH))
    with pytest.raises(ValueError, match="another tokenizer"):
        graphs.read_walks(graph_model, graphs.random_walks(make_task(), "grid", 1, 10))
    with pytest.raises(ValueError, match="lengths must be at most 10, got 11"):
        graphs.read_walks(graph_model, graphs.random_walks(shared_task, "grid", 1, 10), lengths=[11])


def test_window_across_segments_is_split_by_graph(graph_model, shared_task):
    mixed = graphs.segmented_walks(shared_task, 0.5, 6, 40, segment_length=15)
    pure = graphs.random_walks(shared_task, "ring", 2, 40)
    curves = graphs.neighbour_curves(*(graphs.read_walks(graph_model, walks) for walks in (pure, mixed)))
    rows = curves.examples[curves.examples["rho"] == 0.5]
    hits = compute_reference_hits(graph_model, mixed)
    assert rows.duplicated(["walk", "length"]).any()
    assert set(rows["walk"]) == set(range(2, 8))
    for row in rows.itertuples():
        walk = row.walk - 2
        span = slice(row.length - 20, row.length)
        is_on_graph = mixed.graph[walk, span] == shared_task.index(row.graph)
        assert row.accuracy == pytest.approx(hits[walk, span][is_on_graph].mean(), rel=1e-3)
        assert row.bigram_cache == pytest.approx(graphs.bigram_cache(mixed)[walk, span][is_on_graph].mean())
    assert curves.verdict["rho"].to_dict() == {"grid": 0.5, "ring": 1}


@pytest.mark.parametrize(
    ("scores", "n_walks", "learned", "expected_text"),
    [
        ((graphs.bigram_cache, graphs.bigram_cache), 6, True, "learns the task."),
        ((graphs.chance, graphs.bigram_cache), 6, True, "not clearly above chance on the grid."),
        ((graphs.chance, graphs.chance), 6, False, "do not show that the model learns"),
        ((graphs.bigram_cache, graphs.bigram_cache), 1, False, "too few walks"),
    ],
)
def test_verdict_matches_planted_hits(graph_model, shared_task, scores, n_walks, learned, expected_text):
    walks = [graphs.random_walks(shared_task, name, n_walks, 80) for name in shared_task.names]
    planted = [
        replace(graphs.read_walks(graph_model, walk_set), hits=score(walk_set))
        for walk_set, score in zip(walks, scores, strict=True)
    ]
    curves = graphs.neighbour_curves(*planted)
    assert (curves.learned, expected_text in curves.summary()) == (learned, True)
