"""Erasing, patching, steering and ablating, each against a reference loop of `run_with_hooks`."""

from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tests.support.tiny_models import HEAD_COUNT, LAYER_COUNT, RESID
from tl_probing import graphs
from tl_probing.experiments.interventions.controlled.comparison import compare_with_controls
from tl_probing.graphs.causal.verdicts import select_expected_row
from tl_probing.results.verdicts import get_opening

SITE = "blocks.1.hook_resid_post"


@pytest.fixture(scope="module")
def pairs(shared_task):
    return graphs.prompt_pairs(shared_task, "grid", "ring", 6, 24, withhold=True)


@pytest.fixture(scope="module")
def contexts(shared_task):
    return graphs.prompt_pairs(shared_task, "grid", "ring", 10, 24, seed=1)


@pytest.fixture(scope="module")
def acts(graph_model, contexts):
    return graphs.family_activations(graph_model, contexts, n_positions=4)


@torch.no_grad()
def run_reference(model, walks, hooks=()):
    ids = walks.tokens(0)
    return model.run_with_hooks(ids, attention_mask=torch.ones_like(ids), fwd_hooks=list(hooks))


def record_residual(model, walks):
    recorded = []
    run_reference(model, walks, [(SITE, lambda x, hook: recorded.append(x.clone()))])
    return recorded[0]


def compute_word_logits(model, walks, edit=lambda last: last):
    def edit_last_position(x, hook):
        return torch.cat([x[:, :-1], edit(x[:, -1])[:, None]], dim=1)

    return run_reference(model, walks, [(SITE, edit_last_position)])[:, -1, walks.task.token_ids].numpy()


def compute_contrast(logits, positive, others):
    return np.array(
        [
            row[positive_mask].mean() - row[negative_mask].mean()
            for row, positive_mask, negative_mask in zip(logits, positive, others, strict=True)
        ]
    )


def test_patch_graphs_matches_reference_for_each_part(graph_model, pairs):
    patched = graphs.patch_graphs(graph_model, pairs)
    source = record_residual(graph_model, pairs.clean)[:, -1]
    runs = [
        compute_word_logits(graph_model, *arguments)
        for arguments in ([pairs.clean], [pairs.corrupt], [pairs.corrupt, lambda _: source])
    ]
    one_hot = np.eye(9, dtype=bool)
    last = pairs.clean.words[:, -1]
    non_neighbors = ~(pairs.task.edges.any(axis=0)[last] | one_hot[last])
    for row, clean, corrupt, target in zip(
        non_neighbors, pairs.clean.words, pairs.corrupt.words, pairs.withheld, strict=True
    ):
        surplus = np.bincount(clean, minlength=9) - np.bincount(corrupt, minlength=9)
        row &= abs(surplus - surplus[target]) == abs(surplus - surplus[target])[row].min()
    parts = {
        "all": (pairs.clean_neighbours, pairs.corrupt_neighbours),
        "seen": (pairs.seen, pairs.corrupt_neighbours),
        "unseen": (pairs.unseen, pairs.corrupt_neighbours),
        "withheld": (one_hot[pairs.withheld], non_neighbors),
    }
    for part, (positive, others) in parts.items():
        has_part = positive.any(axis=1) & (positive != others).any(axis=1)
        clean, corrupt, value = (
            compute_contrast(logits[has_part], positive[has_part], others[has_part]) for logits in runs
        )
        examples = patched.examples[(patched.examples["neighbours"] == part) & (patched.examples["site"] == SITE)]
        assert examples["example"].tolist() == np.flatnonzero(has_part).tolist()
        np.testing.assert_allclose(examples[["clean", "corrupt", "value"]].T, [clean, corrupt, value], atol=1e-4)
        np.testing.assert_allclose(examples["effect"], (value - corrupt) / (clean - corrupt), atol=0.01)


def test_patch_graphs_matches_patch_sweep(graph_model, pairs):
    masks = (pairs.clean_neighbours, pairs.corrupt_neighbours)
    metric = tlp.LogitDiff(*([pairs.task.token_ids[row].tolist() for row in mask] for mask in masks))
    sweep = tlp.patch_sweep(graph_model, pairs.clean.tokens(0), pairs.corrupt.tokens(0), RESID, metric=metric, pos=-1)
    columns = ["value", "effect", "ci_low", "ci_high", "n"]
    overall = graphs.patch_graphs(graph_model, pairs).table.query("neighbours == 'all'")
    np.testing.assert_allclose(overall[columns], sweep.table[columns], atol=1e-3)


def test_patching_summary_claims_no_effect_at_the_last_output(graph_model, pairs):
    output_site = f"blocks.{LAYER_COUNT - 1}.hook_resid_post"
    summaries = []
    for sites in (output_site, ["blocks.0.hook_resid_post", output_site]):
        patched = graphs.patch_graphs(graph_model, pairs, sites)
        # Random weights have no clear gap.
        patched.gaps[["ci_low", "ci_high"]] = 1.0
        patched.table.loc[patched.table["site"] != output_site, "pooled_effect"] = 0.1
        summaries.append(patched.summary())
    assert summaries[0].startswith("Cannot tell") and "by construction" in summaries[0]
    assert "blocks.0." in summaries[1] and output_site not in summaries[1]


def test_steering_summary_opens_with_both_directions(graph_model, pairs, acts):
    steered = graphs.steer_graphs(graph_model, acts, pairs, SITE, strengths=[2], n_controls=1)
    # Random weights have no clear gap.
    steered.examples["target"] = steered.examples["baseline"] + 1
    opening = get_opening(steered.summary())
    assert "toward the grid" in opening and "toward the ring" in opening


def test_steer_graphs_matches_reference_in_both_directions(graph_model, pairs, contexts, acts):
    steered = graphs.steer_graphs(graph_model, acts, pairs, strengths=[0, 2], n_controls=3)
    vector = (record_residual(graph_model, contexts.clean) - record_residual(graph_model, contexts.corrupt))[
        :, -1
    ].mean(0)
    measure = partial(compute_contrast, positive=pairs.clean_neighbours, others=pairs.corrupt_neighbours)
    directions = {"grid": (pairs.corrupt, pairs.clean, 2 * vector), "ring": (pairs.clean, pairs.corrupt, -2 * vector)}
    for toward, (source, target, shift) in directions.items():
        source_contrast, target_contrast = (
            measure(compute_word_logits(graph_model, source)),
            measure(compute_word_logits(graph_model, target)),
        )
        value = measure(compute_word_logits(graph_model, source, shift.add))
        cell = f"toward == '{toward}' and site == '{SITE}' and strength == 2"
        examples = steered.examples.query(f"{cell} and condition == 'real'")
        rows = steered.table.query(cell)
        np.testing.assert_allclose(
            examples["effect"], (value - source_contrast) / (target_contrast - source_contrast), atol=0.01, rtol=0.01
        )
        assert rows["effect"].iloc[0] == pytest.approx(examples["effect"].mean())
        assert rows["pooled_effect"].iloc[0] == pytest.approx(
            (value - source_contrast).mean() / (target_contrast - source_contrast).mean(), abs=0.01
        )
        assert dict(rows[["condition", "n_draws"]].to_numpy()) == {"real": 1, "random": 3, "shuffled": 3}


def test_probe_and_erase_matches_reference_and_splits_by_walk(graph_model, pairs, acts):
    erased = graphs.probe_and_erase(graph_model, acts, pairs, SITE, n_controls=2)
    eraser = erased.erasers[SITE]
    is_tested = acts.rows["example"].isin(erased.check.examples["example"])
    assert eraser.provenance["fit"]["rows"] == (~is_tested).sum()
    masks = (pairs.clean_neighbours, pairs.corrupt_neighbours)
    clean, corrupt = (
        compute_contrast(compute_word_logits(graph_model, walks, eraser), *masks)
        for walks in (pairs.clean, pairs.corrupt)
    )
    np.testing.assert_allclose(erased.examples.query("condition == 'real'")["value"], [*clean, *-corrupt], atol=1e-3)
    assert erased.draws["change"].nunique() == 5
    assert erased.summary().startswith("Cannot tell"), "random weights do not encode the graph"
    assert erased.probes.splits.groupby("example")["split"].nunique().max() == 1
    assert erased.probes.provenance["control"]["kind"] == "shuffled labels"


@pytest.mark.parametrize("experiment", [graphs.probe_and_erase, graphs.steer_graphs])
def test_evaluation_rejects_training_walks(graph_model, contexts, acts, experiment):
    with pytest.raises(ValueError, match="among those fitted on"):
        experiment(graph_model, acts, contexts)


def test_change_opposite_to_the_expected_direction_is_no_effect():
    rng = np.random.default_rng(0)
    keys = pd.DataFrame({"condition": ["real", *["random"] * 39], "draw": [0, *range(39)]})
    changes = rng.normal(size=(40, 20)) + 5 * (keys["condition"] == "real").to_numpy()[:, None]
    table, _ = compare_with_controls(keys, {"change": changes}, np.arange(20))
    assert [select_expected_row(table, sign)[1].label for sign in (1, -1)] == ["effect", "no clear effect"]


def test_head_scores_find_planted_heads(graph_model):
    def overwrite_pattern(pattern, hook):
        n_tokens = pattern.shape[-1]
        pattern[:, 2], pattern[:, 0] = torch.eye(n_tokens).roll(-9, dims=1), torch.eye(n_tokens).roll(-1, dims=1)
        return pattern

    with graph_model.hooks(fwd_hooks=[("blocks.1.attn.hook_pattern", overwrite_pattern)]):
        scores = graphs.head_scores(graph_model, period=10).set_index(["layer", "head"])
    assert len(scores) == LAYER_COUNT * HEAD_COUNT
    assert scores.loc[[(1, 2), (1, 0)]].to_numpy().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("layer", [0, LAYER_COUNT - 1])
def test_ablation_matches_reference_for_each_head_set(graph_model, shared_task, layer):
    walks = graphs.random_walks(shared_task, "grid", 3, 60)
    site = f"blocks.{layer}.hook_resid_post"
    result = graphs.ablate_induction_heads(graph_model, walks, k=3, n_random=2, sites=site, window=10)
    sets = [{tuple(map(int, name.split("."))) for name in names.split()} for names in result.draws["heads"]]
    top = set(map(tuple, result.heads.nlargest(3, "induction")[["layer", "head"]].to_numpy()))
    assert (sets[:2], [len(heads - top) for heads in sets[2:]]) == ([set(), top], [3, 3])
    for heads in sets[2:]:
        for top_layer, count in Counter(head[0] for head in top).items():
            assert sum(head[0] == top_layer for head in heads) >= min(count, HEAD_COUNT - count)

    def zero_head(head, z, hook):
        z[:, 1:, head] = 0
        return z

    recorded = []
    for heads, draw in zip(sets, result.draws.itertuples(), strict=True):
        hooks = [(f"blocks.{layer}.attn.hook_z", partial(zero_head, head)) for layer, head in heads]
        logits = run_reference(graph_model, walks, [*hooks, (site, lambda x, hook: recorded.append(x[:, -50:]))])
        hits = (logits.softmax(-1)[:, 1:, shared_task.token_ids].numpy() * walks.neighbours()).sum(-1)
        means = torch.stack([recorded[-1][walks.words[:, -50:] == word].mean(0) for word in range(9)])
        assert draw.accuracy == pytest.approx(hits[:, -10:].mean(), rel=1e-3)
        assert draw.energy == pytest.approx(graphs.dirichlet_energy(means, graphs.grid(3, 3)), rel=1e-3)
