from itertools import pairwise

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import entropy
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

import tl_probing as tlp
from tests.support.planted import make_synthetic_activations, make_xor_data
from tl_probing.probes.coding import variational as variational_code
from tl_probing.probes.coding.online import compute_transmission_order

MLP = tlp.MLPProbe(16, n_seeds=1, learning_rate=0.02, patience=2)
FAMILIES = pytest.mark.parametrize("probe", [None, MLP], ids=["linear", "MLP"])
CODES = pytest.mark.parametrize("code", ["online", "variational"])


@pytest.fixture(autouse=True)
def shorten_training(monkeypatch):
    monkeypatch.setattr(variational_code, "_STEPS", 400)


def make_gaussian_classes(row_count, class_count, separation, width=6):
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=row_count)
    return (rng.normal(size=(row_count, width)) + separation * np.eye(class_count, width)[y]).astype(np.float32), y


@FAMILIES
@CODES
def test_noise_compresses_by_about_one(probe, code):
    assert 0.9 < tlp.mdl(*make_gaussian_classes(1000, 3, separation=0), probe=probe, code=code).compression < 1.01


@CODES
def test_xor_compresses_only_under_the_mlp(code):
    linear, network = (tlp.mdl(*make_xor_data(1000), probe=probe, code=code) for probe in (None, MLP))
    assert linear.compression < 1.02 and network.compression > 3
    assert 0 < network.data_bits < network.bits == pytest.approx(network.examples["bits"].sum())


@CODES
def test_code_length_of_known_channel_is_just_above_its_entropy(code):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 4))
    p = expit(2 * x[:, 0])
    y = rng.random(4000) < p
    entropy_bits = log_loss(y, p, normalize=False) / np.log(2)
    assert entropy_bits < tlp.mdl(x, y, code=code).bits < 1.03 * entropy_bits


@pytest.mark.parametrize("class_count", [2, 3])
def test_online_code_matches_scikit_learn_loop(class_count):
    x, y = make_gaussian_classes(20_000, class_count, separation=1.5)
    result = tlp.mdl(x, y, probe=tlp.LinearProbe(0.1))
    order, ends = compute_transmission_order(np.arange(len(x)), 0)
    assert ends == [20, 40, 80, 160, 320, 640, 1250, 2500, 5000, 10_000, 20_000]
    x, y, bits = StandardScaler().fit_transform(x)[order], y[order], [ends[0] * np.log2(class_count)]
    for start, end in pairwise(ends):
        reference = LogisticRegression(alpha=10, tol=1e-8).fit(x[:start], y[:start])
        bits.append(log_loss(y[start:end], reference.predict_proba(x[start:end]), normalize=False) / np.log(2))
    np.testing.assert_allclose(result.curve["bits_per_row"] * np.diff(ends, prepend=0), bits, rtol=0.01)
    assert result.compression == pytest.approx(len(x) * np.log2(class_count) / sum(bits), rel=1e-3)


def test_duplicates_in_one_group_do_not_compress():
    x, y = (np.repeat(part, 20, axis=0) for part in make_gaussian_classes(60, 2, separation=0, width=100))
    assert tlp.mdl(x, y).compression > 2
    assert tlp.mdl(x, y, groups=np.arange(len(y)) // 20).compression < 1.1


@pytest.mark.parametrize("probe", [None, MLP, tlp.MeanDifferenceProbe()], ids=repr)
def test_class_missing_from_early_blocks_has_finite_length(probe):
    x, y = make_gaussian_classes(120, 3, separation=3)
    y[[5, 70]] = [3, 4]
    assert tlp.mdl(x, y, probe=probe).examples["bits"].max() < 200


def test_skewed_noise_compresses_no_more_than_its_frequencies():
    row = tlp.mdl(make_gaussian_classes(1000, 2, separation=0)[0], np.arange(1000) % 10 == 0).table.iloc[0]
    assert row["frequency_compression"] == pytest.approx(1 / entropy([0.1, 0.9], base=2))
    assert 0.9 < row["compression"] / row["frequency_compression"] < 1


def test_information_bound_approaches_channel_capacity_from_below():
    rng = np.random.default_rng(0)
    channel_input = rng.integers(2, size=20_000)
    x, y = (
        np.c_[channel_input, rng.normal(size=(len(channel_input), 30))],
        channel_input ^ (rng.random(len(channel_input)) < 0.1),
    )
    capacity = 1 - entropy([0.1, 0.9], base=2)
    small_sample_bits = np.mean(
        [tlp.mutual_information(x[start:][:100], y[start:][:100]).bits for start in range(0, 1000, 100)]
    )
    large_sample = tlp.mutual_information(x, y, control=x[:, 1:])
    assert small_sample_bits < capacity - 0.1 and large_sample.bits == pytest.approx(capacity, abs=0.03)
    assert large_sample.table["ci_low"][0] < capacity
    assert large_sample.gain == pytest.approx(large_sample.bits, abs=0.005)


def test_sweep_adds_code_columns_and_results_round_trip(tmp_path):
    (x, y), noise = (
        make_gaussian_classes(300, 3, separation=3),
        make_gaussian_classes(300, 2, separation=0)[0][::-1].copy(),
    )
    sweep = tlp.probe_sweep(make_synthetic_activations(y, noise, x), mdl="online")
    assert sweep.table["compression"][0] < 1.02 < 2 < sweep.table["compression"][1]
    assert sweep.table["information"][0] < 0.05 < 1 < sweep.table["information"][1]
    results = [sweep, tlp.mdl(x, y), tlp.mdl(x, y, code="variational"), tlp.mutual_information(x, y, control=noise)]
    for index, result in enumerate(results):
        assert tlp.load(result.save(tmp_path / str(index))).summary() == result.summary()
    assert tlp.render_report("Codes", results).count("data:image/png") == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [({"code": "zip"}, "'zip'"), ({"groups": [0] * 50}, "2 groups"), ({"groups": [0, 1]}, "50 rows")],
)
def test_mdl_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        tlp.mdl(*make_gaussian_classes(50, 2, separation=1), **options)


def test_error_of_a_custom_probe_in_an_early_block_is_raised():
    class FailingProbe(tlp.MeanDifferenceProbe):
        def fit(self, X, y, groups=None):
            if len(X) < 20:
                raise ValueError("Too few rows.")
            return super().fit(X, y, groups)

    with pytest.raises(ValueError, match="Too few rows"):
        tlp.mdl(np.random.default_rng(0).normal(size=(200, 3)), np.arange(200) % 2, probe=FailingProbe())
