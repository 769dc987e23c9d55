import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import tl_probing as tlp
from tl_probing.data.activation_tensor import attach_provenance


def make_contrast_pairs(n=200, width=24, strength=2.0, offset=10.0, positive_fraction=0.5, seed=0):
    """Pairs have common high-variance content, a constant offset, and opposite signs along one direction."""
    rng = np.random.default_rng(seed)
    direction, marker = np.linalg.qr(rng.normal(size=(width, 2)))[0].T
    labels, content = rng.random(n) < positive_fraction, rng.normal(size=(n, width))
    truth = strength * np.where(labels, 1, -1)[:, None] * direction
    yes, no = (content + sign * (truth + offset * marker) + 0.3 * rng.normal(size=(n, width)) for sign in (1, -1))
    return torch.tensor(yes).float(), torch.tensor(no).float(), labels, direction


@pytest.fixture(scope="module")
def pairs():
    return make_contrast_pairs()[:3]


@pytest.fixture(scope="module")
def fitted(pairs):
    return tlp.CCS().fit(*pairs)


@given(seed=st.integers(0, 99), offset=st.sampled_from([0, 10, 1000]), positive_fraction=st.sampled_from([0.2, 0.5]))
def test_recovers_planted_direction_at_any_offset(seed, offset, positive_fraction):
    yes, no, labels, direction = make_contrast_pairs(300, offset=offset, positive_fraction=positive_fraction, seed=seed)
    ccs = tlp.CCS().fit(yes[:200], no[:200], labels[:200])
    assert ccs.score(yes[200:], no[200:], labels[200:]) >= 0.97
    assert ccs.direction().numpy() @ direction > 0.8


def test_recovers_direction_with_fewer_pairs_than_dimensions():
    yes, no, labels, _ = make_contrast_pairs(260, width=256)
    assert tlp.CCS().fit(yes[:60], no[:60], labels[:60]).score(yes[60:], no[60:], labels[60:]) > 0.95


def test_offset_without_signal_gives_chance_accuracy_and_high_test_loss():
    yes, no, labels, _ = make_contrast_pairs(1200, strength=0)
    ccs = tlp.CCS().fit(yes[:200], no[:200], labels[:200])
    assert ccs.score(yes[200:], no[200:], labels[200:]) == pytest.approx(0.5, abs=0.05)
    assert 0.4 < ccs.predict(yes[200:], no[200:]).mean() < 0.6
    assert ccs.losses(yes[200:], no[200:]).mean() > 0.15


def test_fit_has_zero_gradient_of_published_loss(pairs):
    yes, no = (side.double() for side in pairs[:2])
    ccs = tlp.CCS(tol=1e-12).fit(yes, no)
    centered = torch.stack([yes - yes.mean(0), no - no.mean(0)])
    scale = centered.square().mean((0, 1)).sqrt()
    weights, bias = (torch.tensor(ccs.coef_) * scale).requires_grad_(), torch.tensor(ccs.intercept_, requires_grad=True)
    yes_probability, no_probability = torch.sigmoid(centered / scale @ weights + bias)
    loss = ((yes_probability + no_probability - 1) ** 2 + torch.min(yes_probability, no_probability) ** 2).mean()
    (loss + 0.01 * weights.square().sum() / 2).backward()
    assert max(weights.grad.abs().max(), bias.grad.abs()) < 1e-6
    assert ccs.loss_ == pytest.approx(loss.item()) == pytest.approx(ccs.losses(yes, no).mean())
    np.testing.assert_allclose(
        ccs.predict_proba(yes, no)[:, 1], ((yes_probability + 1 - no_probability) / 2).detach(), atol=1e-6
    )


def test_selects_lowest_objective_among_independent_restarts():
    yes, no = (side.double() for side in make_contrast_pairs(30, width=64, strength=0)[:2])
    multi_start, single_start = tlp.CCS(10).fit(yes, no), tlp.CCS(1).fit(yes, no)
    restarts = multi_start.restarts_
    assert restarts["objective"].round(4).nunique() > 3
    assert restarts["chosen"].idxmax() == restarts["objective"].idxmin()
    assert multi_start.losses(yes, no).mean() == pytest.approx(restarts["loss"][restarts["objective"].idxmin()])
    assert single_start.restarts_["objective"][0] == pytest.approx(restarts["objective"][0], rel=1e-4)


def test_labels_determine_only_sign(pairs, fitted):
    yes, no, labels = pairs
    unoriented, reverse = tlp.CCS().fit(yes, no), tlp.CCS().fit(yes, no, ~labels)
    assert (unoriented.oriented_, fitted.oriented_) == (False, True)
    np.testing.assert_array_equal(reverse.coef_, -fitted.coef_)
    np.testing.assert_array_equal(unoriented.coef_, fitted.sign_ * fitted.coef_)
    np.testing.assert_allclose(reverse.predict_proba(yes, no), fitted.predict_proba(yes, no)[:, ::-1], atol=1e-12)
    np.testing.assert_allclose(reverse.losses(yes, no), unoriented.losses(yes, no))
    np.testing.assert_allclose(fitted.losses(yes, no), unoriented.losses(yes, no))
    with pytest.raises(ValueError, match="no sign"):
        unoriented.score(*pairs)
    words = np.where(labels, "true", "false")
    assert unoriented.orient(yes[:8], no[:8], words[:8]).score(yes, no, words) == 1


def test_prediction_is_independent_of_other_test_pairs(pairs, fitted):
    yes, no, labels = pairs
    assert fitted.predict(yes[labels], no[labels]).all()
    np.testing.assert_allclose(fitted.predict_proba(yes[:1], no[:1]), fitted.predict_proba(yes, no)[:1], atol=1e-6)


def test_fit_is_invariant_to_scale_constant_columns_and_half_precision(pairs, fitted):
    scale = torch.logspace(-3, 3, pairs[0].shape[1])
    yes, no = (torch.cat([side * scale, torch.full((len(side), 1), 7.1)], dim=1) for side in pairs[:2])
    expected = fitted.predict_proba(*pairs[:2])
    np.testing.assert_allclose(tlp.CCS().fit(yes, no, pairs[2]).predict_proba(yes, no), expected, atol=0.02)
    halves = [side.bfloat16() for side in pairs[:2]]
    assert tlp.CCS().fit(*halves, pairs[2]).score(*pairs) == 1


@pytest.mark.parametrize("rows", [torch.ones(9, 4), torch.arange(36.0).reshape(9, 4).sin()], ids=["constant", "varied"])
def test_identical_sides_get_probability_one_half(rows):
    ccs = tlp.CCS().fit(rows, rows)
    np.testing.assert_allclose(ccs.predict_proba(rows, rows), 0.5)
    assert ccs.loss_ == pytest.approx(0.2, abs=1e-3)
    assert ccs.direction().isfinite().all()


def test_fit_accepts_arrays_and_does_not_modify_inputs(pairs, fitted):
    yes, no = (side.clone().requires_grad_() for side in pairs[:2])
    state = torch.get_rng_state()
    np.testing.assert_array_equal(clone(fitted).fit(yes, no.detach().numpy(), pairs[2]).coef_, fitted.coef_)
    assert torch.equal(yes, pairs[0]) and torch.equal(no, pairs[1]) and torch.equal(state, torch.get_rng_state())


def test_save_and_load_preserve_predictions(pairs, fitted, tmp_path):
    loaded = tlp.load(fitted.save(tmp_path / "ccs"))
    np.testing.assert_array_equal(loaded.predict_proba(*pairs[:2]), fitted.predict_proba(*pairs[:2]))
    assert loaded.score(*pairs) == 1


def test_rejects_rows_from_another_model(pairs):
    def attach_model_provenance(name):
        return [
            attach_provenance(side, {"model": {"name": name, "fingerprint": name}}, np.arange(200))
            for side in pairs[:2]
        ]

    train_rows, other_rows = attach_model_provenance("a"), attach_model_provenance("b")
    with pytest.raises(ValueError, match="another model"):
        tlp.CCS().fit(*train_rows).predict(*other_rows)
    with pytest.raises(ValueError, match="another model"):
        tlp.CCS().fit(train_rows[0], other_rows[1])
    assert tlp.CCS(transfer=True).fit(*train_rows, pairs[2]).score(*other_rows, pairs[2]) == 1


def test_warns_when_max_iter_is_reached(pairs):
    with pytest.warns(ConvergenceWarning):
        assert not tlp.CCS(max_iter=1).fit(*pairs).converged_


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ccs, yes, no, y: clone(ccs).fit(yes, no[:-1]), "got 200 and 199"),
        (lambda ccs, yes, no, y: clone(ccs).fit(yes, no[:, 1:]), "width 24"),
        (lambda ccs, yes, no, y: clone(ccs).fit(yes[:1], no[:1]), "at least 2 pairs"),
        (lambda ccs, yes, no, y: clone(ccs).fit(yes / 0, no), "NaN or infinity"),
        (lambda ccs, yes, no, y: clone(ccs).fit(yes, no, np.arange(200) % 3), "two classes.* got 3"),
        (lambda ccs, yes, no, y: clone(ccs).fit(yes, no, y[1:]), "each of 200"),
        (lambda ccs, yes, no, y: tlp.CCS(penalty=0).fit(yes, no), "must be positive"),
        (lambda ccs, yes, no, y: ccs.predict(yes[:1], no), "got 1 and 200"),
        (lambda ccs, yes, no, y: ccs.predict(yes[:, 1:], no[:, 1:]), "width 24"),
        (lambda ccs, yes, no, y: ccs.score(yes, no, y.astype(str)), "classes are"),
    ],
)
def test_rejects_invalid_input(pairs, fitted, call, message):
    with pytest.raises(ValueError, match=message):
        call(fitted, *pairs)


def test_unfitted_probe_raises_not_fitted_error(pairs):
    with pytest.raises(NotFittedError):
        tlp.CCS().predict(*pairs[:2])
