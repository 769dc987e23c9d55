import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning

import tl_probing as tlp
from tests.probes.test_linear import make_blobs
from tests.support.planted import make_xor_data
from tl_probing.probes.probe import select_dev_rows
from tl_probing.probes.solvers.networks import LabeledRows, Trainer, initialize_layers

SMALL_MLP = {"width": 16, "n_seeds": 1, "learning_rate": 0.03, "patience": 1}


@pytest.mark.parametrize("options", [{}, {"depth": 2, "activation": "gelu", "width": 32}])
def test_mlp_solves_xor_and_linear_probe_does_not(options):
    x, y = make_xor_data(2000, width=20)
    fit, test = slice(1500), slice(1500, None)
    assert tlp.LinearProbe().fit(x[fit], y[fit]).score(x[test], y[test]) < 0.6
    assert tlp.MLPProbe(**options).fit(x[fit], y[fit]).score(x[test], y[test]) > 0.97


def test_mlp_gradients_match_autograd_of_objective():
    x, y = (torch.from_numpy(part) for part in make_blobs(40))
    layers, weights, C = initialize_layers([8, 5, 3], [0], x), torch.rand(1, 40) + 0.5, 0.3
    trainer = Trainer(torch.tanh, C, 0.1, 1, 1, True, 0)
    ridge = 1 / (C * weights.sum(1))[:, None, None]
    gradients = trainer._compute_gradients(
        layers, LabeledRows(x, y[None], weights / weights.mean()), torch.arange(40), ridge
    )

    w1, b1, w2, b2 = leaves = [layer[0].clone().requires_grad_() for layer in layers]
    losses = torch.nn.functional.cross_entropy((w2 @ torch.tanh(w1 @ x.T + b1) + b2).T, y, reduction="none")
    objective = C * losses @ weights[0] + (w1.square().sum() + w2.square().sum()) / 2
    for actual, expected in zip(gradients, torch.autograd.grad(objective / (C * weights.sum()), leaves), strict=True):
        torch.testing.assert_close(actual[0], expected)


def test_mlp_selects_best_round_and_seed_on_held_out_groups():
    x, y = make_blobs(300)
    groups = np.arange(300) // 10
    probe, dev = tlp.MLPProbe(16).fit(x, y, groups), select_dev_rows(y, groups, 0)[0]
    assert len(probe.validation_) == 3
    assert probe.score(x[dev], y[dev]) == pytest.approx(probe.validation_["accuracy"].max())
    np.testing.assert_allclose(probe.mean_, x[~dev].mean(0), rtol=1e-5)


def test_mlp_is_independent_of_jointly_trained_networks():
    x, y = make_blobs(300)
    held_out, shuffled = select_dev_rows(y, np.arange(300), 0), np.random.default_rng(0).permutation(y)
    separate = tlp.MLPProbe(16).fit_copies(x, np.arange(3), [y], held_out)[0]
    joint = tlp.MLPProbe(16).fit_copies(x, np.arange(3), [shuffled, y], held_out)[1]
    np.testing.assert_allclose(separate.predict_proba(x), joint.predict_proba(x), atol=1e-3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_mlp_trains_with_gradients_disabled_and_does_not_modify_input(mode):
    with mode():
        x, y = (torch.from_numpy(part).clone() for part in make_blobs(separation=3))
        before, state = x.clone(), torch.get_rng_state()
        assert tlp.MLPProbe(**SMALL_MLP).fit(x, y).score(x, y) > 0.95
    assert torch.equal(x, before) and torch.equal(state, torch.get_rng_state())


def test_mlp_warns_when_max_iter_is_reached():
    with pytest.warns(ConvergenceWarning):
        assert not tlp.MLPProbe(max_iter=1).fit(*make_xor_data(300)).converged_


def test_mlp_direction_raises_error():
    with pytest.raises(ValueError, match="differs from row to row"):
        tlp.MLPProbe(**SMALL_MLP).fit(*make_blobs()).direction(0)


@pytest.mark.parametrize("parameters", [{"width": 0}, {"depth": 1.5}, {"activation": "swish"}, {"C": [1, 2]}, {"C": 0}])
def test_mlp_rejects_invalid_parameters(parameters):
    with pytest.raises((TypeError, ValueError), match=next(iter(parameters))):
        tlp.MLPProbe(**parameters).fit(*make_blobs())
