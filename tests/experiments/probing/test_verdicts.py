"""The verdicts of probing results, on data with a known truth."""

import numpy as np
import pytest

import tl_probing as tlp
from benchmarks.calibration import probing as calibration
from tests.support.planted import make_synthetic_activations, make_xor_data
from tl_probing.probes.coding import variational

MLP = tlp.MLPProbe(16, n_seeds=1, learning_rate=0.02, patience=2, C=1.0)


def make_noise(row_count, seed=0, width=8):
    return np.random.default_rng(seed).normal(size=(row_count, width))


def test_noise_under_label_shift_is_not_found():
    train = make_synthetic_activations(np.arange(1000) < 490, make_noise(1000))
    test = make_synthetic_activations(np.arange(600) < 420, make_noise(600, 1), name="test")
    diagnosis = tlp.diagnose(train, test, mlp=MLP)
    assert diagnosis.table["verdict"].item() == "not found" and diagnosis.linear.best["majority"] == 0.7
    assert diagnosis.summary().startswith("No clear effect") and diagnosis.linear.verdict.label == "no clear effect"


def test_mostly_nonlinear_label_has_no_direction():
    x, y = make_xor_data(4000)
    x[:, 2] += 0.6 * y
    diagnosis = tlp.diagnose(make_synthetic_activations(y, x), mlp=MLP)
    assert diagnosis.table[["verdict", "linear_is_above_baseline"]].iloc[0].tolist() == ["nonlinear", True]
    with pytest.raises(ValueError, match="no single direction"):
        diagnosis.direction()


@pytest.mark.parametrize(("is_mixed", "expected"), [(True, "linear"), (False, "cannot tell")])
def test_perfect_accuracy_on_five_groups_is_never_not_found(is_mixed, expected):
    groups = np.arange(500) // 20
    y = (np.arange(500) if is_mixed else groups) % 2
    diagnosis = tlp.diagnose(make_synthetic_activations(y, make_noise(500) + 5 * y[:, None], group=groups), mlp=MLP)
    assert diagnosis.table[["linear_accuracy", "verdict"]].iloc[0].tolist() == [1, expected]
    assert diagnosis.linear.verdict.label == ("effect" if is_mixed else "cannot tell")


def test_effect_must_exceed_every_baseline():
    y = np.arange(300) % 2
    acts = make_synthetic_activations(y, make_noise(300) + y[:, None])
    assert tlp.probe_sweep(acts, C=1).verdict.is_effect
    summary = tlp.probe_sweep(acts, C=1, baselines={"copy": acts}).summary()
    assert summary.startswith("No clear effect: for the gain over the baseline 'copy'")


def test_weighted_probe_is_judged_by_balanced_accuracy():
    y = np.arange(2000) % 10 == 0
    acts = make_synthetic_activations(y, make_noise(2000) + 0.6 * y[:, None])
    sweep = tlp.probe_sweep(acts, probe=tlp.LinearProbe(class_weight="balanced"))
    assert sweep.best["accuracy"] < sweep.best["majority"] and sweep.verdict.is_effect


def test_reversed_direction_is_reported_at_chance_accuracy():
    y = np.arange(200) % 2
    train = make_synthetic_activations(y, make_noise(200) + 2 * y[:, None])
    negated = make_synthetic_activations(y, make_noise(200, 1) - 2 * y[:, None] - 2, name="negated")
    summary = tlp.probe_sweep(train, {"negated": negated}, C=1).summary()
    assert "negated: 50.0% (" in summary and "on 200 rows" in summary and "AUROC 0.00" in summary
    assert "REVERSED" in summary


def test_summary_reports_a_good_ranking_at_chance_accuracy():
    y = np.arange(200) % 2
    train = make_synthetic_activations(y, make_noise(200) + 2 * y[:, None])
    shifted = make_synthetic_activations(y, make_noise(200, 1) + 2 * y[:, None] + 9, name="shifted")
    sweep = tlp.probe_sweep(train, shifted, C=1)
    assert sweep.best["accuracy"] == 0.5 and "ranking is better than chance" in sweep.summary()


def test_variational_control_memorizes_groups_as_the_real_labels_do(monkeypatch):
    monkeypatch.setattr(variational, "_STEPS", 200)
    groups = np.arange(1200) // 40
    code = tlp.mdl(make_noise(30, width=60)[groups], groups % 2, groups, code="variational")
    assert code.table[["compression", "shuffled_compression"]].min(axis=None) > 3
    assert code.verdict.label == "cannot tell"


def test_small_calibration_of_a_twelve_site_sweep():
    null, planted = (
        [calibration.run_probe_sweep(np.random.default_rng(seed), strength) for seed in range(run_count)]
        for strength, run_count in ((0, 6), (calibration.CLEAR_STRENGTH, 2))
    )
    assert sum(sweep.table["is_above_chance"].any() for sweep in null) == 0
    assert all(sweep.verdict.is_effect for sweep in planted)
