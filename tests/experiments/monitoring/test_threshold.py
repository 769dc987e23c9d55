import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.stats import beta
from sklearn.metrics import auc

import tl_probing as tlp
from tests.support.planted import make_synthetic_activations
from tests.support.planted_cue import SITE, make_cue_texts, make_token_activations


def draw_rows(row_count, name, *, separation=3.0, shift=0.0, labeled=True, seed=0, **columns):
    """Return text rows, of which every other one is positive. Unlabeled rows are all negative."""
    x = np.random.default_rng([seed, *name.encode()]).normal(size=(row_count, 6))
    labels = np.arange(row_count) % 2 * labeled
    x[:, 0] += separation * labels + shift
    return make_synthetic_activations(labels if labeled else [None] * row_count, x, name=name, **columns)


@pytest.fixture
def monitor():
    return tlp.Monitor.fit(draw_rows(200, "train"), SITE, probe=tlp.MeanDifferenceProbe())


def count_flags(monitor, acts):
    return monitor.judge(monitor.measure(acts[SITE]))["flagged"].sum()


@pytest.mark.parametrize(
    ("count", "rate", "flag_count"), [(99, 0.01, 0), (198, 0.01, 0), (199, 0.01, 1), (99, 0.07, 6)]
)
def test_threshold_is_the_conformal_order_statistic(monitor, count, rate, flag_count):
    benign = draw_rows(count, "benign", labeled=False)
    assert count_flags(monitor.set_threshold(benign, false_positive_rate=rate), benign) == flag_count
    scores = monitor.judge(monitor.measure(benign[SITE]))
    assert (scores["flagged"] == (scores["probability"] > monitor.threshold)).all()


def test_evaluation_reports_the_true_positive_rate_and_the_roc_curve(tmp_path):
    acts = draw_rows(4000, "train")
    monitor = tlp.load(tlp.Monitor.fit(acts, SITE, false_positive_rate=0.05).save(tmp_path / "monitor"))
    check = tlp.load(monitor.evaluate(acts).save(tmp_path / "check"))
    overall = check.table.iloc[0]
    assert overall["rows"] == 800 and overall["fp_low"] < 0.05 < overall["fp_high"]
    # With classes 3 standard deviations apart, the best true-positive rate at 5% is Phi(3 - 1.645).
    assert overall["tp_low"] < 0.912 < overall["tp_high"]
    assert overall["true_positive_rate"] == check.examples.query("positive")["flagged"].mean()
    assert auc(check.roc["false_positive_rate"], check.roc["true_positive_rate"]) == pytest.approx(overall["auroc"])
    assert check.verdict.is_effect and "true-positive rate is" in check.summary() and "EXCEEDS" not in check.summary()
    axes = Figure().add_subplot()
    assert check.plot(ax=axes) is axes.figure and axes.get_ylabel() == "True-positive rate"
    assert len(check.plot().axes) == 3
    assert not monitor.evaluate(draw_rows(200, "noise", separation=0)).verdict.is_effect


def test_rate_holds_in_each_slice_only_if_the_threshold_is_set_by_slice(monitor):
    def draw_benign(name, **options):
        is_hard = np.arange(2000) < 400
        return draw_rows(2000, name, shift=1.5 * is_hard, hard=is_hard, separation=0, labeled=False, **options)

    test = draw_benign("test", label=0)
    for by, expected in ((), [False, False, True]), ("hard", [False, False, False]):
        check = monitor.set_threshold(draw_benign("benign"), false_positive_rate=0.05, by=by).evaluate(test, by="hard")
        assert check.table["exceeds_target"].tolist() == expected
        assert ("EXCEEDS the target in: hard = True" in check.summary()) == expected[-1]


def test_threshold_survives_calibration_and_its_rows_are_not_evaluated(monitor):
    benign = draw_rows(400, "benign")
    flag_count = count_flags(monitor.set_threshold(benign, false_positive_rate=0.1), benign)
    assert count_flags(monitor.calibrate(draw_rows(100, "other"), base_rate=0.01), benign) == flag_count
    with pytest.raises(ValueError, match="Every row shares"):
        monitor.evaluate(benign)


@pytest.mark.parametrize("probe", [tlp.MeanDifferenceProbe(), tlp.MultiMaxProbe(n_seeds=1)])
def test_a_text_is_flagged_if_any_of_its_tokens_is(probe):
    texts, labels = make_cue_texts(400, 12)
    benign = make_token_activations(make_cue_texts(199, 12, magnitude=0, seed=1)[0], [None] * 199, "benign")
    acts = make_token_activations(texts, labels)
    monitor = tlp.Monitor.fit(acts, SITE, probe=probe, false_positive_rate=0.05, benign=benign)
    check = monitor.evaluate(acts, by={"odd": np.arange(400) % 2})
    assert monitor.unit == "text" and monitor.operating_point["negatives"] == {"all": 199}
    assert check.table["rows"][0] == 80 and check.table["true_positive_rate"][0] > 0.9
    for row in check.examples.head(10).itertuples():
        tokens = texts[row.example]
        prefixes = [tokens[: end + 1] for end in range(len(tokens))]
        scores = monitor.probe.decision_function(prefixes if isinstance(probe, tlp.MultiMaxProbe) else tokens)
        assert row.score == pytest.approx(scores.max(), abs=1e-3)


def test_sequence_monitor_achieves_its_rate_on_new_texts():
    # With few texts and a weak cue the probe overfits, so scores of training texts would give too low a threshold.
    new_texts, _ = make_cue_texts(300, 4, width=48, magnitude=0, seed=100)
    negatives = make_token_activations(new_texts, [0] * 300, "new")
    rates = []
    for seed in range(9):
        acts = make_token_activations(*make_cue_texts(190, 4, width=48, magnitude=5, seed=seed))
        probe = tlp.MultiMaxProbe(n_seeds=1, patience=1)
        monitor = tlp.Monitor.fit(acts, SITE, probe=probe, false_positive_rate=0.2, seed=seed)
        assert monitor.operating_point["negatives"] == {"all": 19}
        rates.append(monitor.evaluate(negatives).examples["flagged"].mean())
    # The 16th of 19 exchangeable scores is exceeded at a rate with the distribution Beta(4, 16).
    assert np.mean(rates) == pytest.approx(beta.mean(4, 16), abs=3 * beta.std(4, 16) / len(rates) ** 0.5)


def test_last_token_unit_gives_the_score_of_the_complete_text():
    texts, labels = make_cue_texts(100, 12)
    acts = make_token_activations(texts, labels)
    monitor = tlp.Monitor.fit(acts, SITE, probe=tlp.PooledProbe("mean"), unit="last token")
    examples = monitor.evaluate(acts).examples
    expected = monitor.probe.decision_function([texts[example] for example in examples["example"]])
    np.testing.assert_allclose(examples["score"], expected, atol=1e-3)


def test_negatives_that_cluster_in_few_groups_count_as_few(monitor):
    groups = np.arange(200) // 20
    benign = draw_rows(200, "benign", labeled=False, shift=5.0 * groups, group=groups)
    with pytest.raises(ValueError, match="from 10 groups"):
        monitor.set_threshold(benign, false_positive_rate=0.01)
    assert monitor.operating_point is None


class UnfittableProbe(tlp.MeanDifferenceProbe):
    def fit(self, X, y):
        raise AssertionError("The arguments must be rejected before the fit.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"false_positive_rate": 0.01}, "at least 99 held-out negative texts, got 20. A fifth"),
        ({"false_positive_rate": 0.01, "benign": draw_rows(98, "benign", labeled=False)}, "got 98"),
        ({"false_positive_rate": 0.1, "by": {"rare": np.arange(200) < 30}}, "in the slice rare = True"),
        ({"false_positive_rate": 1}, "between 0 and 1"),
        ({"benign": draw_rows(98, "benign")}, "false_positive_rate is None"),
        ({"unit": "token"}, "these rows are texts"),
    ],
)
def test_invalid_threshold_options_are_rejected_before_fitting(options, message):
    with pytest.raises(ValueError, match=message):
        tlp.Monitor.fit(draw_rows(200, "train"), SITE, probe=UnfittableProbe(), **options)
