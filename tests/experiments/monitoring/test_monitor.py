import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import confusion_matrix

import tl_probing as tlp

SITE = "blocks.0.hook_resid_post"


def make_activations(row_count, seed, width=40, base_rate=0.5, gap=1.0, transform=lambda x: x, per_group=1):
    """Return unit Gaussians at +-gap on the first dimension, whose log-odds are `2 gap x[0] + logit(base_rate)`."""
    rng = np.random.default_rng(seed)
    label = rng.random(row_count) < base_rate
    example = np.arange(row_count) // per_group
    x = rng.normal(size=(example[-1] + 1, width))[example] + 0.1 * rng.normal(size=(row_count, width)) * (per_group > 1)
    x[:, 0] += np.where(label, gap, -gap)
    rows = pd.DataFrame({"example": example, "position": 1, "text": "", "label": label, "group": example})
    provenance = {
        "model": {"name": "synthetic", "fingerprint": "0"},
        "data": {},
        "extraction": {"unit": "text", "pool": None, "heads": None, "bos": True},
    }
    texts = [f"text {index} of {seed}" for index in range(example[-1] + 1)]
    return tlp.Activations({SITE: torch.tensor(transform(x)).float()}, rows, texts, {}, provenance)


def fit_monitor(train, probe=None, **options):
    return tlp.Monitor((probe or tlp.LinearProbe(C=10)).fit(train[SITE], train.rows["label"]), train, **options)


def assign_columns(acts, **columns):
    return tlp.Activations(acts.tensors, acts.rows.assign(**columns), acts.texts, {}, acts.provenance)


def test_calibration_corrects_an_overconfident_probe_like_scikit_learn():
    dev, test = make_activations(600, 1), make_activations(2000, 2)
    monitor = fit_monitor(make_activations(80, 0)).calibrate(dev)
    check = monitor.evaluate(test)
    reference = CalibratedClassifierCV(FrozenEstimator(monitor.probe)).fit(dev[SITE].numpy(), dev.rows["label"])
    np.testing.assert_allclose(
        check.examples["probability"], reference.predict_proba(test[SITE].numpy())[:, 1], atol=1e-3
    )
    assert check.table["brier"][0] < check.table["raw_brier"][0] - 0.03
    bins = check.reliability
    assert np.average(abs(bins["probability"] - bins["share_positive"]), weights=bins["rows"]) < 0.04


@pytest.mark.parametrize(("false_positive", "false_negative", "base_rate"), [(1, 1, 0.5), (1, 9, 0.5), (4, 1, 0.1)])
def test_threshold_is_the_bayes_rule_for_the_costs_and_base_rate(false_positive, false_negative, base_rate):
    costs = {"false_positive_cost": false_positive, "false_negative_cost": false_negative}
    monitor = fit_monitor(make_activations(2000, 0, width=2)).calibrate(
        make_activations(4000, 1, width=2), base_rate=base_rate, **costs
    )
    test = make_activations(1500, 2, width=2, base_rate=base_rate)
    examples = monitor.evaluate(test).examples
    true_probability = expit(2 * test[SITE][:, 0].numpy() + logit(base_rate))
    assert abs(examples["probability"] - true_probability).mean() < 0.015
    assert (
        np.mean(examples["flagged"] == (true_probability * false_negative > (1 - true_probability) * false_positive))
        > 0.98
    )


def test_slice_errors_match_the_confusion_matrix_and_identify_the_shifted_slice():
    monitor = fit_monitor(make_activations(400, 0)).calibrate(make_activations(200, 1), false_negative_cost=3)
    source = np.resize(["web", "<i>$news$", None], 600)
    test = assign_columns(
        make_activations(600, 2, transform=lambda x: x - 3 * np.outer(source == "web", np.eye(40)[0])), Source=source
    )
    check = monitor.evaluate(test, by="source")
    table = check.table.set_index("slice")
    assert table["rows"].tolist() == [600, 200, 200, 200]
    web = check.examples[source == "web"]
    (true_negative, false_positive), (false_negative, true_positive) = confusion_matrix(web["label"], web["flagged"])
    web_row = table.loc["source = web"]
    assert web_row["false_positive_rate"] == false_positive / (false_positive + true_negative)
    assert web_row["false_negative_rate"] == false_negative / (false_negative + true_positive)
    assert web_row["cost"] == pytest.approx((false_positive + 3 * false_negative) / 200)
    assert web_row["blind_cost"] == pytest.approx(1 - web["label"].mean())
    assert web_row["fn_low"] > table.loc["source = <i>$news$", "fn_high"]
    pd.testing.assert_frame_equal(monitor.evaluate(test, by={"source": source}).table, check.table)
    assert "&lt;i&gt;$news$" in check._repr_html_()


def test_single_class_or_error_free_slices_keep_their_uncertainty():
    monitor = fit_monitor(make_activations(100, 0, gap=9)).calibrate(make_activations(10, 1, gap=9))
    check = monitor.evaluate(make_activations(12, 2, gap=9), by="label")
    table = check.table.set_index("slice")
    assert table.loc["all", "cost"] == 0 < table.loc["all", "cost_high"]
    assert table.loc["label = True", ["false_positive_rate", "auroc"]].isna().all()
    assert 0.03 < check.examples["probability"].min() < check.examples["probability"].max() < 0.97


def test_training_rows_are_excluded_from_calibration_and_evaluation():
    acts = make_activations(600, 0, per_group=3)
    monitor = tlp.Monitor.fit(acts, SITE, seed=3, false_negative_cost=4)
    check = monitor.evaluate(acts)
    sweep_rows = tlp.probe_sweep(acts, seed=3, C=1).examples
    assert check.examples["example"].tolist() == sweep_rows["example"].tolist()
    assert (monitor.threshold, monitor.calibration["rows"]) == (0.2, 120)
    assert "excludes 480 of the given rows" in check.summary()
    assert monitor.calibrate(acts).calibration["left_out"] == 360
    with pytest.raises(ValueError, match="Every row shares"):
        monitor.evaluate(acts)


def test_named_groups_count_as_overlap():
    train, dev = make_activations(100, 0), make_activations(150, 1)
    train.provenance["data"] = dev.provenance["data"] = {"group": "city"}
    assert fit_monitor(train).calibrate(dev).calibration["rows"] == 50


@pytest.mark.parametrize(
    "probe", [tlp.LinearProbe(), tlp.MLPProbe(8, n_seeds=1, learning_rate=0.05, patience=1)], ids=["linear", "mlp"]
)
def test_monitor_supports_any_probe_and_any_positive_class(probe):
    train, test = (make_activations(200, seed, width=4) for seed in (0, 1))
    train, test = (
        assign_columns(acts, label=np.array(list("abc"))[acts[SITE][:, :3].argmax(1)]) for acts in (train, test)
    )
    monitor = fit_monitor(train, probe, positive="b")
    expected = probe.predict_proba(test[SITE])[:, 1]
    probe.fit(train[SITE], train.rows["label"] == "a")
    check = monitor.evaluate(test)
    np.testing.assert_allclose(check.examples["probability"], expected, atol=1e-5)
    assert check.table["positives"][0] == (test.rows["label"] == "b").sum()
    assert "not calibrated" in check.summary()


@pytest.mark.parametrize(("row_count", "width", "per_group"), [(60, 200, 1), (400, 20, 1), (600, 20, 10)])
def test_in_distribution_rows_rarely_report_drift(row_count, width, per_group):
    options = {"width": width, "per_group": per_group}
    drift_count = 0
    excess = []
    for seed in range(8):
        drift = fit_monitor(make_activations(row_count, seed, **options)).drift(
            make_activations(400, 100 + seed, **options)
        )
        drift_count += drift.drifted
        excess.append(drift.examples["unfamiliar"].mean() - drift.provenance["expected_unfamiliar"])
    assert drift_count <= 1
    assert abs(np.mean(excess)) < 0.04


@settings(max_examples=12)
@given(
    seed=st.integers(0, 50),
    transform=st.sampled_from(
        [lambda x: x * 1.3, lambda x: x * 0.7, lambda x: x + 0.5, lambda x: x + 9 * np.eye(40)[7]]
    ),
)
def test_drift_is_detected_without_labels(seed, transform):
    drift = fit_monitor(make_activations(300, seed)).drift(
        assign_columns(make_activations(150, 99, transform=transform), label=None)
    )
    assert drift.drifted and "have drifted" in drift.summary()


def test_many_small_shifts_are_detected_and_measured():
    monitor = fit_monitor(make_activations(300, 0, width=400))
    table = monitor.drift(make_activations(150, 1, width=400, transform=lambda x: x + 0.1)).table.set_index("feature")
    assert table.index[table["drifted"]].tolist() == ["mean"]
    assert table.loc["mean", "shift"] == pytest.approx(0.1, abs=0.02)


def test_drift_is_invariant_to_scale_and_ignores_constant_dimensions():
    def rescale(x):
        return x * np.logspace(-3, 3, 40) + 50

    tables = [
        fit_monitor(make_activations(300, 0, transform=transform))
        .drift(make_activations(99, 1, transform=transform))
        .table
        for transform in (np.array, rescale)
    ]
    np.testing.assert_allclose(tables[0]["shift"].abs(), tables[1]["shift"].abs(), atol=0.02)
    constant = fit_monitor(make_activations(50, 0, transform=np.ones_like))
    assert not constant.drift(make_activations(20, 1, transform=np.ones_like)).drifted
    assert constant.drift(make_activations(20, 1)).examples["unfamiliar"].all()


def test_monitor_and_results_save_without_the_training_texts(tmp_path):
    train, test = make_activations(200, 0), make_activations(100, 2)
    monitor = fit_monitor(train).calibrate(make_activations(100, 1), false_positive_cost=2)
    loaded = tlp.load(directory := monitor.save(tmp_path / "monitor"))
    assert not any(b"text 1 of" in file.read_bytes() for file in directory.iterdir())
    for name in ("evaluate", "drift"):
        result = tlp.load(getattr(loaded, name)(test).save(tmp_path / name))
        pd.testing.assert_frame_equal(result.table, getattr(monitor, name)(test).table)
        assert "data:image/png" in result._repr_html_()
    with pytest.raises(ValueError, match="Every row shares"):
        loaded.calibrate(train)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda monitor, dev: monitor.calibrate(dev, false_negative_cost=0),
            "false_negative_cost must be positive, got 0",
        ),
        (lambda monitor, dev: monitor.calibrate(dev, base_rate=1), "between 0 and 1"),
        (lambda monitor, dev: monitor.calibrate(assign_columns(dev, label=True)), "rows that are not"),
        (lambda monitor, dev: monitor.calibrate(assign_columns(dev, label=~dev.rows["label"])), "Calibration failed"),
        (lambda monitor, dev: monitor.calibrate(assign_columns(dev, label=None)), "no labels"),
        (lambda monitor, dev: monitor.evaluate(assign_columns(dev, label="True")), "have the label 'True'"),
        (lambda monitor, dev: monitor.evaluate(dev, by="source"), "no column 'source'"),
        (lambda monitor, dev: monitor.evaluate(dev, by={"a": [1]}), "one value for each of 60 rows"),
        (lambda monitor, dev: monitor.evaluate(make_activations(9, 5, width=3)), "width 40"),
        (lambda monitor, dev: monitor.drift(dev.select([0])), "at least 2 groups"),
        (lambda monitor, dev: tlp.Monitor(monitor.probe, dev, positive="yes"), "class to flag"),
        (lambda monitor, dev: tlp.Monitor(monitor.probe, dev, site="hook_embed"), "fitted at, blocks.0"),
        (lambda monitor, dev: tlp.Monitor(monitor.probe, dev.select([0, 1])), "at least 4 groups"),
    ],
)
def test_invalid_input_raises_and_leaves_the_monitor_unchanged(call, message):
    monitor = fit_monitor(make_activations(100, 0))
    with pytest.raises(ValueError, match=message):
        call(monitor, make_activations(60, 1))
    assert (monitor.calibration, monitor.threshold) == (None, 0.5)
