from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import tl_probing as tlp
from tests.support.planted import make_synthetic_activations
from tests.support.toy_models import build_toy_model, draw_tokens

LABELS = ["strong", "weak", "noise"]


def make_acts(row_count=300, seed=0, name="text"):
    """`strong` has three string classes and is at site 1; `weak` is binary and at site 0; `noise` is nowhere."""
    rng = np.random.default_rng(seed)
    strong, weak, noise = rng.integers(3, size=row_count), *rng.integers(2, size=(2, row_count))
    first, second = rng.normal(size=(2, row_count, 6))
    first[:, 0] += 4 * weak
    second[:, :3] += 5 * np.eye(3)[strong]
    words = rng.integers(20, size=row_count).astype(str)
    columns = {"strong": np.array(["x", "y", "z"])[strong], "weak": weak, "noise": noise}
    return make_synthetic_activations(
        [None] * row_count, first, second, name=name, unit="token", words=words, **columns
    )


ACTS = make_acts()


@cache
def get_sweep():
    return tlp.probe_sweep(ACTS, label=LABELS, baselines=["token identity"])


@pytest.mark.parametrize("options", [{}, {"cv": 3}, {"probe": tlp.MeanDifferenceProbe()}])
def test_each_label_equals_its_separate_sweep(options):
    joint = tlp.probe_sweep(ACTS, label=LABELS, **options)
    for label in LABELS:
        separate = tlp.probe_sweep(ACTS, label=label, **options)
        for name in ("table", "tried", "examples", "splits"):
            actual, expected = (getattr(sweep, name).filter(regex="^(?!is_)") for sweep in (joint[label], separate))
            pd.testing.assert_frame_equal(actual, expected, atol=2e-3)
        assert joint[label].best_site == separate.best_site
        assert joint[label].provenance["control"] == separate.provenance["control"]
        assert joint[label].probe.provenance_["data"]["label"] == label


def test_joint_probes_equal_probes_fitted_alone():
    sweep = get_sweep()
    rows = sweep.splits.loc[sweep.splits["split"] != "test", "example"].to_numpy().copy()
    for label, site in sweep.best_sites.items():
        probe = sweep.probes[label][site]
        expected = tlp.LinearProbe(probe.C_).fit(ACTS[site][rows], ACTS.rows[label].iloc[rows])
        np.testing.assert_allclose(probe.coef_, expected.coef_, atol=5e-3)


def test_verdict_counts_the_planted_labels():
    sweep = get_sweep()
    assert sweep.table[["label", "layer"]].to_numpy().tolist() == [[name, layer] for name in LABELS for layer in (0, 1)]
    assert sweep.best["is_effect"].tolist() == [True, True, False]
    assert sweep.best["layer"].tolist()[:2] == [1, 0]
    assert sweep.summary().startswith("Effect: after adjustment, 2 of 3 labels")
    assert "without a clear effect: noise." in sweep.summary()


def test_seeds_and_held_out_sets_survive_saving(tmp_path):
    test = {"other": make_acts(60, seed=1, name="other")}
    sweep = tlp.probe_sweep(ACTS, test, label=LABELS[:2], seed=[0, 1], C=1.0)
    loaded = tlp.load(sweep.save(tmp_path / "sweep"))
    assert loaded.summary() == sweep.summary()
    assert len(loaded.table) == len(loaded.held_out) == 8
    separate = tlp.probe_sweep(ACTS, test, label="weak", seed=[0, 1], C=1.0)
    pd.testing.assert_series_equal(loaded["weak"].held_out["accuracy"], separate.held_out["accuracy"])
    assert loaded["weak"].confusion().equals(separate.confusion())
    assert "Which labels are decodable?" in tlp.render_report("Labels", [loaded])


@pytest.mark.parametrize("axes_count", [1, 2])
def test_plots_draw_into_the_given_axes(axes_count):
    for result in (get_sweep(), get_sweep()["weak"]):
        figure = Figure()
        assert result.plot(ax=figure.subplots(axes_count)) is figure
        assert [bool(axes.lines) for axes in figure.axes] == [True] * axes_count


@pytest.mark.parametrize(
    ("control_labels", "is_decodable"),
    [("noise", False), (ACTS.rows["weak"].to_numpy(), True), (ACTS.rows["weak"].map({0: "no", 1: "yes"}), True)],
)
def test_control_task_predicts_the_given_labels(control_labels, is_decodable):
    sweep = tlp.probe_sweep(ACTS, label="weak", control_labels=control_labels, C=1.0)
    expected = tlp.probe_sweep(ACTS, label="weak" if is_decodable else "noise", C=1.0)
    assert sweep.table["control_accuracy"].tolist() == expected.table["accuracy"].tolist()
    assert sweep.verdict.is_effect != is_decodable
    assert sweep.card["Control task"].startswith("The given labels")


@pytest.mark.model
def test_per_token_labels_and_controls_match_a_sweep_of_one_label(model_kind):
    model, tokens = build_toy_model(model_kind), draw_tokens(40, 6)
    labels = {"parity": tokens % 2, "sum": tokens.cumsum(1) % 3}
    controls = {"parity": tokens % 3, "sum": tokens // 4}
    acts = tlp.extract(model, tokens, "hook_embed", pos="all", labels=labels)
    joint = tlp.probe_sweep(acts, label=list(labels), control_labels=controls, C=100.0)
    alone = tlp.probe_sweep(tlp.extract(model, tokens, "hook_embed", labels=labels["sum"]), C=100.0)
    assert joint["sum"].examples["predicted"].equals(alone.examples["predicted"])
    assert joint.table["control_accuracy"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": []}, "at least one column"),
        ({"label": ["weak", "weak"]}, "at most once"),
        ({"label": ["weak", "absent"]}, "no column 'absent'"),
        ({"label": ["weak", "position"]}, "In the column 'position'.*one class"),
        ({"label": LABELS, "control_labels": {"weak": "noise"}}, "a key for each label"),
        ({"label": "weak", "control_labels": [0, 1]}, "one value for each of 300 rows"),
        ({"label": "weak", "control_labels": ACTS.rows["noise"], "test": ACTS}, "must name a column"),
        ({"label": "weak", "test": replace(ACTS, rows=ACTS.rows.drop(columns="weak"))}, "the column 'weak'"),
        ({}, "select_label"),
    ],
)
def test_probe_sweep_rejects_invalid_labels(options, message):
    with pytest.raises(ValueError, match=message):
        tlp.probe_sweep(ACTS, **options)


@pytest.mark.model
def test_control_of_a_model_without_a_tokenizer_keeps_what_the_token_predicts(model_kind):
    tokens = draw_tokens(100, 6)
    labels = {"token": tokens % 2, "late": np.tile(np.arange(6) > 2, (100, 1))}
    acts = tlp.extract(build_toy_model(model_kind), tokens, "blocks.0.hook_resid_pre", labels=labels)
    best = tlp.probe_sweep(acts, label=list(labels), C=100.0).best.set_index("label")
    assert best["accuracy"].tolist() == [1, 1]
    assert best["control_accuracy"].tolist() == [1, pytest.approx(0.5, abs=0.15)]
    assert best["is_effect"].tolist() == [False, True]


def test_label_may_be_the_keys_of_a_dict():
    labels = {"b": np.arange(40) % 2, "a": np.arange(40) % 3}
    acts = make_synthetic_activations(labels["b"], np.eye(40), **labels)
    assert tlp.probe_sweep(acts, label=labels.keys(), C=1).labels == ["b", "a"]
