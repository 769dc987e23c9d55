"""Diagnosis, capacity, baselines, generalization and other targets, on planted data and tiny models."""

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, r2_score, roc_auc_score

import tl_probing as tlp
from tests.support.planted import make_synthetic_activations, make_xor_data
from tests.support.tiny_models import LAYER_COUNT, RESID, TEXTS, build_hugging_face_model, get_cached_activation
from tl_probing.activations.reextraction import reextract
from tl_probing.experiments.probing import baselines
from tl_probing.lens.models.baseline_weights import use_random_weights, use_shuffled_layers

SITES = [f"blocks.{layer}.hook_resid_post" for layer in range(3)]
MLP = tlp.MLPProbe(32, n_seeds=1, learning_rate=0.02, patience=2)


def make_noise(row_count, width=8, seed=1):
    return np.random.default_rng(seed).normal(size=(row_count, width))


def plant_direction(axis, y, seed=1):
    return make_noise(len(y), seed=seed) + 5 * np.eye(8)[axis] * np.asarray(y)[:, None]


def round_trips_and_renders(result, directory):
    loaded = tlp.load(result.save(directory / "saved"))
    return loaded.summary() == result.summary() and "data:image/png" in loaded._repr_html_()


def test_diagnose_identifies_planted_sites_and_returns_only_linear_direction(tmp_path):
    x, y = make_xor_data(1500)
    diagnosis = tlp.diagnose(make_synthetic_activations(y, plant_direction(3, y), x, make_noise(1500)), mlp=MLP)
    assert diagnosis.table["verdict"].tolist() == ["linear", "nonlinear", "not found"]
    assert diagnosis.table["gap_low"][1] > 0.3 and abs(diagnosis.table["gap"][0]) < 0.02
    assert diagnosis.direction(SITES[0])[3] > 0.95
    for site, reason in zip(SITES[1:], ["only the MLP", "neither probe"], strict=True):
        with pytest.raises(ValueError, match=reason):
            diagnosis.direction(site)
    assert round_trips_and_renders(diagnosis, tmp_path)


def test_diagnose_reports_untrained_mlp():
    y = np.arange(400) % 4 == 0
    untrained_mlp = tlp.MLPProbe(1, learning_rate=1e-9, n_seeds=1, patience=1)
    assert (
        tlp.diagnose(make_synthetic_activations(y, plant_direction(3, y)), mlp=untrained_mlp).table["verdict"][0]
        == "MLP failed to train"
    )


def test_wide_mlp_memorizes_control_task_and_loses_selectivity(tmp_path):
    words = np.random.default_rng(0).integers(60, size=1500)
    x = np.c_[make_noise(60)[words], words % 2]
    acts = make_synthetic_activations(words % 2, x, unit="word", words=words.astype(str))
    capacity = tlp.capacity_sweep(acts, SITES[0], widths=[0, 64], C=1, mlp=MLP)
    assert capacity.table["accuracy"].min() > 0.99
    assert capacity.table["selectivity"][0] > 0.2 > 0.03 > capacity.table["selectivity"][1]
    assert round_trips_and_renders(capacity, tmp_path)


@pytest.mark.parametrize("probe", [None, MLP, tlp.MeanDifferenceProbe()], ids=repr)
def test_imbalanced_scores_match_scikit_learn(probe, tmp_path):
    y = np.arange(500) % 10 == 0
    train, test = (make_synthetic_activations(y, plant_direction(0, y / 3, seed), name=str(seed)) for seed in (1, 2))
    sweep = tlp.probe_sweep(train, test, probe=probe)
    predicted, p = sweep.probe.predict(test[SITES[0]]), sweep.probe.predict_proba(test[SITES[0]])[:, 1]
    assert sweep.best["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(y, predicted))
    assert sweep.best["auroc_low"] < sweep.best["auroc"] == pytest.approx(roc_auc_score(y, p))
    np.testing.assert_array_equal(sweep.confusion(), confusion_matrix(y, predicted))
    assert round_trips_and_renders(sweep, tmp_path)


def test_class_absent_from_training_gives_finite_scores():
    y = np.arange(200) % 2
    test = make_synthetic_activations(np.where(np.arange(200) < 5, 2, y), plant_direction(0, y, seed=2), name="test")
    sweep = tlp.probe_sweep(make_synthetic_activations(y, plant_direction(0, y)), test)
    assert np.isfinite(sweep.table.select_dtypes("number")).all(axis=None)
    assert sweep.confusion().loc[2].sum() == 5 and sweep.confusion()[2].sum() == 0


def test_named_sets_are_scored_in_addition_to_the_test_split(tmp_path):
    y = np.arange(300) % 2
    sets = {
        "same": make_synthetic_activations(y, plant_direction(0, y, 2), name="a"),
        "$flipped$": make_synthetic_activations(1 - y, plant_direction(0, y, 3), name="b"),
    }
    sweep = tlp.probe_sweep(make_synthetic_activations(y, plant_direction(0, y)), sets)
    assert sweep.best["accuracy"] > 0.95
    assert sweep.held_out.set_index("set")["accuracy"].round(1).to_dict() == {"same": 1, "$flipped$": 0}
    assert "Held-out set: same" in sweep.card and round_trips_and_renders(sweep, tmp_path)


def test_named_sets_exclude_training_groups():
    city = np.arange(200) % 100
    train, reworded = (
        make_synthetic_activations(city % 2, make_noise(100, 300)[city], name=name, group=city) for name in "ab"
    )
    train.provenance["data"] = reworded.provenance["data"] = {"group": "city"}
    row = tlp.probe_sweep(train, {"reworded": reworded}).held_out.iloc[0]
    assert row["rows"] == 40 and row["accuracy"] < 0.8
    assert tlp.probe_sweep(train, {"reworded": reworded}, allow_overlap=True).held_out["accuracy"][0] > 0.85


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_control_is_at_chance_for_any_seed(seed):
    y = np.arange(40) % 2
    sweep = tlp.probe_sweep(make_synthetic_activations(y, plant_direction(0, y)), seed=seed)
    assert sweep.best["control_accuracy"] == pytest.approx(0.5)


def test_split_by_exposes_memorized_templates():
    template = np.arange(800) % 40
    acts = make_synthetic_activations(template % 2, make_noise(40, width=200, seed=2)[template], Template=template)
    assert tlp.probe_sweep(acts).best["accuracy"] == 1
    sweep = tlp.probe_sweep(acts, split_by="template")
    assert sweep.splits.groupby(template[sweep.splits["example"]])["split"].nunique().max() == 1
    assert sweep.best["accuracy"] < 0.9
    assert sweep.best["ci_high"] - sweep.best["ci_low"] > 0.3


def test_probe_transfers_only_between_sets_with_one_direction(tmp_path):
    y, topic = np.arange(900) % 2, np.repeat(["cities", "animals", "negated"], 300)
    x = plant_direction(0, np.where(topic == "negated", 1 - y, y))
    transfer = tlp.transfer_matrix(make_synthetic_activations(y, x, topic=topic), SITES[0], by="topic")
    np.testing.assert_array_equal(transfer.matrix.round(), [[1, 1, 0], [1, 1, 0], [0, 0, 1]])
    assert round_trips_and_renders(transfer, tmp_path)
    with pytest.raises(ValueError, match=r"set '0'.*one class"):
        tlp.transfer_matrix(make_synthetic_activations(y, x, topic=y), SITES[0], by="topic")


def test_ridge_sweep_finds_planted_quantity(tmp_path):
    y = 1900 + 10 * make_noise(400, 1, seed=5)[:, 0]
    train, test = (
        make_synthetic_activations(y, make_noise(400), plant_direction(2, y / 25, seed), name=str(seed))
        for seed in (2, 3)
    )
    sweep = tlp.ridge_sweep(train, {"later": test})
    assert sweep.best_site == SITES[1] and sweep.table["ci_low"][0] < 0 and sweep.best["control_r2"] < 0.05
    assert sweep.best["ci_low"] < 4 / 5 < sweep.best["ci_high"]
    assert sweep.held_out["r2"][1] == pytest.approx(r2_score(y, sweep.probe.predict(test[SITES[1]])))
    assert round_trips_and_renders(sweep, tmp_path)


def test_two_unicode_spellings_of_a_text_are_one_group():
    acts = make_synthetic_activations([0, 1, 0], make_noise(3))
    acts.texts[:] = ["Caf\u00e9", "tea", "cafe\u0301"]
    assert acts.independent_groups().tolist() == [0, 1, 0]


def test_token_identity_predicts_most_frequent_label_of_each_word():
    words, labels = ["run", "run", "run", "the", "the", "the", "the"] * 9, ["V", "V", "N", "D", "D", "D", "D"] * 9
    train = make_synthetic_activations(labels, make_noise(63), unit="word", words=words)
    test = make_synthetic_activations(
        ["V", "N", "D", "D"], make_noise(4), name="test", unit="word", words=["run", "run", "the", "new"]
    )
    table = tlp.probe_sweep(train, test, baselines=["token identity", "majority"]).baselines
    assert table.set_index("baseline")["accuracy"].to_dict() == {"token identity": 0.75, "majority": 0.5}


def test_token_identity_breaks_a_tie_by_the_overall_frequency():
    words, labels = ["run", "run", "eat"] * 9, ["N", "V", "V"] * 9
    train = make_synthetic_activations(labels, make_noise(27), unit="word", words=words)
    test = make_synthetic_activations(["V", "V"], make_noise(2), name="test", unit="word", words=["run", "new"])
    assert tlp.probe_sweep(train, test, C=1, baselines="token identity").baselines["accuracy"].item() == 1


def test_custom_baseline_uses_the_same_split():
    y = np.arange(300) % 2
    acts, other = (
        make_synthetic_activations(y, make_noise(300), plant_direction(0, y)),
        make_synthetic_activations(y, plant_direction(1, y / 4)),
    )
    sweep, direct = tlp.probe_sweep(acts, baselines={"weak": other}), tlp.probe_sweep(other).best
    assert sweep.baselines["accuracy"].tolist() == [direct["accuracy"]] * 2
    np.testing.assert_allclose(sweep.baselines["gap"], sweep.table["accuracy"] - direct["accuracy"], atol=1e-9)
    np.testing.assert_allclose(sweep.baselines["information_gain"], sweep.table["information"] - direct["information"])
    with pytest.raises(ValueError, match="same rows"):
        tlp.probe_sweep(acts, baselines={"short": other.select(slice(100))})


def test_named_baselines_match_direct_sweeps_and_restore_weights(model, tmp_path):
    examples, before = tlp.read_example()[:30], model(TEXTS[0])
    sweep = tlp.probe_sweep(tlp.extract(model, examples, RESID), C=0.1, baselines=baselines.BASELINE_NAMES, model=model)
    assert torch.equal(model(TEXTS[0]), before)
    actual = sweep.baselines.groupby("baseline")["accuracy"].agg(list)
    for name, weights in {"random weights": use_random_weights, "shuffled layers": use_shuffled_layers}.items():
        with weights(model):
            acts = tlp.extract(model, examples, RESID)
        assert actual[name] == pytest.approx(tlp.probe_sweep(acts, C=0.1).table["accuracy"].tolist(), abs=0.03)
    embeddings = tlp.probe_sweep(tlp.extract(model, examples, "hook_embed"), C=0.1).best["accuracy"]
    assert actual["embeddings"] == pytest.approx([embeddings] * LAYER_COUNT)
    assert round_trips_and_renders(sweep, tmp_path)


def test_reextracted_baseline_on_a_named_set_matches_a_direct_sweep(model):
    def sweep_site(site, **options):
        train, other = (tlp.extract(model, tlp.read_example()[span], site) for span in (slice(20), slice(20, 30)))
        return tlp.probe_sweep(train, {"other": other}, C=0.1, **options).held_out

    held_out = sweep_site(RESID, baselines="embeddings", model=model)
    expected = sweep_site("hook_embed")["accuracy"].item()
    np.testing.assert_allclose(held_out["embeddings_accuracy"], expected)
    np.testing.assert_allclose(held_out["embeddings_gap"], held_out["accuracy"] - expected, atol=1e-9)


@pytest.mark.parametrize("family", ["gpt2", "llama", "pythia"])
def test_random_weights_are_independent_of_original_weights(build_model, family):
    logits = []
    for seed in (0, 1):
        with use_random_weights(model := build_model(family, seed=seed)):
            logits.append(model(TEXTS[0]))
    assert torch.equal(*logits) and logits[0].std() > 0.01


def test_random_weights_match_untrained_gpt2_scale(model, make_tokenizer):
    untrained = build_hugging_face_model("gpt2", 600)
    untrained.config.initializer_range = 0.02
    torch.manual_seed(0)
    ids = torch.arange(1, 90)[None]
    expected = type(untrained)(untrained.config).eval()(ids, output_hidden_states=True).hidden_states
    with use_random_weights(model):
        actual = [get_cached_activation(model, ids, f"blocks.{layer}.hook_resid_pre") for layer in (0, LAYER_COUNT - 1)]
        assert model.blocks[0].attn.W_O.std().item() == pytest.approx(0.02 / (2 * LAYER_COUNT) ** 0.5, rel=0.1)
    assert [hidden_state.std().item() for hidden_state in actual] == pytest.approx(
        [expected[0].std().item(), expected[-2].std().item()], rel=0.1
    )


def test_shuffled_layers_permute_blocks_and_are_restored_after_error(model):
    block_input, first = (
        get_cached_activation(model, TEXTS[0], "blocks.0.hook_resid_pre")[None],
        get_cached_activation(model, TEXTS[0], SITES[0]),
    )
    by_block = []
    for layer in range(LAYER_COUNT):
        with model.hooks(fwd_hooks=[(f"blocks.{layer}.hook_resid_pre", lambda x, hook: block_input)]):
            by_block.append(get_cached_activation(model, TEXTS[0], SITES[layer]))
    with pytest.raises(KeyboardInterrupt), use_shuffled_layers(model):
        shuffled = get_cached_activation(model, TEXTS[0], SITES[0])
        raise KeyboardInterrupt
    assert [torch.allclose(shuffled, block_output, atol=1e-5) for block_output in by_block] in (
        [False, True, False],
        [False, False, True],
    )
    assert torch.equal(get_cached_activation(model, TEXTS[0], SITES[0]), first)


@pytest.mark.parametrize(
    "options", [{}, {"pos": "all"}, {"pool": "mean"}, {"pos": [1, -1, 2, 3]}, {"prepend_bos": False}]
)
@pytest.mark.parametrize("words", [False, True])
def test_reextract_reproduces_selected_rows(model, words, options):
    data = tlp.read_example()[:4] if words and "pos" not in options else TEXTS
    acts = tlp.extract(model, data, SITES[1], **options)
    subset = acts.select([len(acts) - 1, 0, 2, 0])
    torch.testing.assert_close(reextract(model, subset, SITES[1:2])[SITES[1]], subset[SITES[1]], atol=1e-4, rtol=1e-4)


def test_baselines_reject_irreproducible_activations(model):
    with tlp.editing(model, [tlp.Ablate().at("blocks.0.hook_mlp_out", pos="all")]):
        acts = tlp.extract(model, tlp.read_example()[:20], SITES[1])
    with pytest.raises(ValueError, match="other activations"):
        tlp.probe_sweep(acts, baselines="embeddings", model=model)
    with pytest.raises(ValueError, match="needs model="):
        tlp.probe_sweep(acts, baselines="random weights")
