"""The withheld-edge test and the conclusion, on models with a planted mechanism."""

from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch

import tl_probing as tlp
from benchmarks.calibration import study as calibration
from tests.support import graph_models
from tests.support.tiny_models import requires_latest_release
from tl_probing import graphs
from tl_probing.graphs.conclusion import decide_answer
from tl_probing.graphs.withheld.result import Comparison
from tl_probing.graphs.withheld.scoring import compare_logits
from tl_probing.graphs.withheld.walks import find_testable_edges, sample_withheld_walks, stack_walks

GRAPHS = {"grid": graphs.grid(3, 3), "ring": graphs.ring(9)}
SETTINGS = graphs.StudySettings(
    vocabulary="shared",
    mixtures=(),
    n_walks=4,
    length=94,
    pair_length=63,
    n_pairs=4,
    n_edited_pairs=2,
    n_contexts=8,
    n_edited_layers=1,
    strengths=(1,),
    n_controls=1,
    n_head_sets=1,
    n_ablated_walks=2,
    n_withheld_walks=64,
)


def score_predictor(task, predict_logits, n_walks=32):
    walks = sample_withheld_walks(task, n_walks, 256, seed=0)
    logits = np.vstack([predict_logits(walk.words, 16)[walk.scored_positions] for walk in walks])
    return graphs.WithheldEdges(*compare_logits(task, walks, logits), {})


@requires_latest_release
@pytest.mark.parametrize(
    ("predict_logits", "expected"),
    [
        (partial(calibration.predict_by_counting, step_weights=(1, 0, 0.5)), "copying"),
        (partial(calibration.predict_by_inference, graphs=(GRAPHS["grid"],)), "structure inference"),
    ],
)
def test_study_identifies_planted_mechanism(model_kind, make_tokenizer, tmp_path, predict_logits, expected):
    model = graph_models.build_graph_model(model_kind, "gpt2", make_tokenizer(), tmp_path / "tokenizer")
    study = graphs.Study(model, GRAPHS, SETTINGS)
    graph_models.plant_predictor(model, study.task, predict_logits)
    dict(study.run())["conclusion"].save(tmp_path / "conclusion")
    conclusion = tlp.load(tmp_path / "conclusion")
    assert conclusion.answer == expected, conclusion.summary()
    assert conclusion.summary().lower().startswith(expected)


def test_multi_step_counts_pass_frequency_matching_but_not_count_matching(make_task):
    result = score_predictor(make_task(), partial(calibration.predict_by_counting, step_weights=(1, 0, 0.5)))
    assert result.table.set_index("comparison").loc[Comparison.FREQUENCY_MATCHED, "ci_low"] > 0
    assert decide_answer(result)[0] == "copying"


def test_word_frequency_supports_neither_side(make_task):
    result = score_predictor(make_task(), lambda words, count: -np.log1p(np.eye(count)[words].cumsum(0)))
    assert result.table.set_index("comparison").loc[Comparison.UNMATCHED, "ci_low"] > 0
    assert decide_answer(result)[0] == "cannot tell"


def test_counting_and_inference_together_give_both(make_task):
    predict_logits = partial(calibration.predict_by_inference, graphs=(graphs.grid(4, 4),), counting_weight=0.5)
    assert calibration.simulate_answer(make_task(), predict_logits, seed=0) == "both"


def test_too_few_walks_do_not_exclude_inference(make_task):
    rng = np.random.default_rng(0)

    def predict_logits(words, word_count):
        return calibration.predict_by_counting(words, word_count) + rng.normal(0, 2, (16, 16))[words]

    result = score_predictor(make_task(), predict_logits, n_walks=12)
    assert (result.copying.is_effect, decide_answer(result)[0]) == (True, "cannot tell")


def test_walks_follow_their_relabeled_graph_except_for_one_edge(make_task):
    walks = sample_withheld_walks(make_task(), 5, 2000, seed=0)
    for walk in walks:
        graph = nx.from_numpy_array(walk.edges)
        traversed = nx.Graph(zip(walk.words[:-1].tolist(), walk.words[1:].tolist(), strict=True))
        assert nx.is_isomorphic(graph, graphs.grid(4, 4))
        assert [set(edge) for edge in nx.symmetric_difference(graph, traversed).edges] == [set(walk.endpoints)]
    assert len({walk.edges.tobytes() for walk in walks}) == 5


def test_rings_and_trees_have_no_testable_edge(make_task, graph_model):
    task = make_task(ring=graphs.ring(9), tree=nx.star_graph(4))
    assert not len(find_testable_edges(task))
    with pytest.raises(ValueError, match="no testable edge"):
        graphs.score_withheld_edges(graph_model, task)


@torch.no_grad()
def test_gain_matches_plain_forward_pass(graph_model, shared_task):
    result = graphs.score_withheld_edges(graph_model, shared_task, 3, 90, seed=2)
    walks = sample_withheld_walks(shared_task, 3, 90, seed=2)
    ids = stack_walks(shared_task, walks).tokens(0)
    logits = graph_model(ids, attention_mask=torch.ones_like(ids))[:, 1:, shared_task.token_ids].numpy()
    expected = []
    for walk, walk_logits in zip(walks, logits, strict=True):
        gains = []
        for position in range(45, 90):
            current, seen_words = walk.words[position], set(walk.words[: position + 1])
            if current in walk.endpoints and seen_words >= set(walk.endpoints):
                (target,) = set(walk.endpoints) - {current}
                others = [word for word in seen_words - {current} if not walk.edges[current, word]]
                gains.append(walk_logits[position, target] - walk_logits[position, others].mean())
        expected.append(np.mean(gains))
    actual = result.examples.loc[result.examples["comparison"] == Comparison.UNMATCHED, "gain"]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
