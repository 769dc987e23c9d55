import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler
from torch.overrides import TorchFunctionMode

import tl_probing as tlp
from tl_probing.probes.solvers import ccs, design_matrix, logistic
from tl_probing.probes.solvers.design_matrix import DesignMatrix
from tl_probing.probes.solvers.lbfgs import CurvatureHistory
from tl_probing.probes.solvers.sampled_hessian import SampledHessian


def make_correlated_rows(row_count, width, class_count=2, decay=1.0):
    """Rows whose standard deviations follow a power law, with outlier, sparse, constant and duplicate dimensions."""
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(row_count, width))
    x = (latent * np.arange(1.0, width + 1) ** -decay) @ np.linalg.qr(rng.normal(size=(width, width)))[0]
    # The labels depend on low-variance directions as much as on the others.
    logits = 3 * latent @ rng.normal(size=(width, class_count)) / width**0.5
    x[:, 0] = 1000 * x[:, 0] + 5000
    x[:, 1], x[:, 2], x[:, 3] = 7.3, x[:, 4], np.arange(row_count) == 5
    return x.astype(np.float32), (logits + rng.gumbel(size=logits.shape)).argmax(1)


def compute_excess_objective(probe, x, y):
    """The probe's objective relative to that of a float64 Newton solver, minus 1."""
    scaler = StandardScaler().fit(x.astype(float))
    rows = scaler.transform(x.astype(float))
    best = LogisticRegression(alpha=1 / probe.C_, solver="newton-cholesky", tol=1e-10).fit(rows, y)
    actual = probe.C_ * log_loss(y, probe.predict_proba(x.astype(float)), normalize=False)
    expected = probe.C_ * log_loss(y, best.predict_proba(rows), normalize=False) + np.square(best.coef_).sum() / 2
    return (actual + np.square(probe.coef_ * scaler.scale_).sum() / 2) / expected - 1


@pytest.fixture(params=[10, 1e9], ids=["cheap conversion", "costly conversion"])
def force_low_rank(monkeypatch, request):
    monkeypatch.setattr(logistic, "estimate_decomposition_cost", lambda *shape: request.param)
    monkeypatch.setattr(design_matrix, "_MIN_LOW_RANK_SIZE", 0)
    monkeypatch.setattr(design_matrix, "is_dual_newton_cheaper", lambda *shape: False)
    monkeypatch.setattr(design_matrix, "estimate_decomposition_cost", lambda *shape: np.inf)


@pytest.fixture
def simulate_accelerator(monkeypatch):
    def simulate():
        monkeypatch.setattr(ccs, "get_sync_interval", lambda device: 4)

    return simulate


class SyncCounter(TorchFunctionMode):
    """Counts the calls for which the host waits on an accelerator."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        indices = args[1] if name in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        has_mask = any(getattr(index, "dtype", None) == torch.bool for index in indices)
        reads = ("__bool__", "__float__", "__int__", "item", "tolist", "cpu", "nonzero", "linalg_eigh")
        self.count += has_mask or name in reads
        return function(*args, **(kwargs or {}))


def test_history_matches_dense_bfgs_updates():
    generator = torch.Generator().manual_seed(0)
    steps, gradient = torch.randn(7, 5, generator=generator).double(), torch.randn(5, generator=generator).double()
    changes = steps * torch.arange(1, 6) + 0.1 * torch.randn(7, 5, generator=generator)
    changes[4] *= -1
    diagonal = torch.linspace(1, 2, 5).double()
    history = CurvatureHistory(gradient[None, None], size=4)
    for step, change in zip(steps, changes, strict=True):
        history.append(step[None, None], change[None, None])

    inverse = diagonal.diag() * (steps[-1] @ changes[-1]) / (changes[-1] * diagonal @ changes[-1])
    for step, change in zip(steps[[3, 5, 6]], changes[[3, 5, 6]], strict=True):
        projection = torch.eye(5) - step.outer(change) / (step @ change)
        inverse = projection @ inverse @ projection.T + step.outer(step) / (step @ change)
    direction = history.compute_direction(gradient[None, None], lambda vectors: vectors * diagonal)
    torch.testing.assert_close(direction[0, 0], -inverse @ gradient)


@pytest.mark.parametrize(("output_count", "is_low_rank"), [(1, True), (500, False)])
def test_full_covariance_is_used_only_where_many_fits_share_it(output_count, is_low_rank):
    x = torch.randn(300, 300, generator=torch.Generator().manual_seed(0))
    covariance = DesignMatrix.build_for_solver(x, output_count).covariance
    assert (len(covariance.variances) < len(x)) == is_low_rank


@pytest.mark.usefixtures("force_low_rank")
@pytest.mark.parametrize("C", [0.01, 100, 1e4])
@pytest.mark.parametrize("class_count", [2, 6])
@pytest.mark.parametrize(("row_count", "decay"), [(40, 1), (600, 2)])
def test_low_rank_solve_reaches_optimum(row_count, decay, class_count, C):
    x, y = make_correlated_rows(row_count, 60, class_count, decay)
    probe = tlp.LinearProbe(C).fit(x, y)
    assert probe.converged_
    assert compute_excess_objective(probe, x, y) < 2e-5


@pytest.mark.usefixtures("force_low_rank")
def test_low_rank_solve_does_not_overlook_a_direction_of_tiny_variance():
    """The label is the difference of two nearly equal dimensions, so the gradient along it is nearly zero."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1000, 40)), rng.integers(2, size=1000)
    x[:, 1] = x[:, 0] + 1e-4 * (y + rng.normal(size=1000))
    assert compute_excess_objective(tlp.LinearProbe(1e8).fit(x, y), x, y) < 1e-4


@pytest.mark.usefixtures("force_low_rank")
@pytest.mark.parametrize("shape", [(100, 250), (500, 250)], ids=["separable", "noisy"])
@pytest.mark.parametrize("min_elements", [0, np.inf], ids=["sequential", "batched"])
def test_penalty_path_matches_scikit_learn_on_each_fold(monkeypatch, min_elements, shape):
    monkeypatch.setattr(logistic, "_MIN_SEQUENTIAL_PATH_ELEMENTS", min_elements)
    x, y = make_correlated_rows(*shape, decay=0.5)
    penalties, held_out = [0.001, 0.1, 10], np.arange(len(x)) % 3 == np.arange(2)[:, None]
    (probe,) = tlp.LinearProbe(penalties, tol=1e-7).fit_copies(x, np.arange(2), [y], held_out)
    rows = StandardScaler().fit_transform(x.astype(float))
    expected = []
    for C in penalties:
        peer = LogisticRegression(alpha=1 / C, solver="newton-cholesky", tol=1e-10)
        losses = [log_loss(y[fold], peer.fit(rows[~fold], y[~fold]).predict_proba(rows[fold])) for fold in held_out]
        expected.append(np.average(losses, weights=held_out.sum(1)))
    assert probe.converged_
    np.testing.assert_allclose(probe.validation_["log_loss"], expected, rtol=3e-3)
    assert compute_excess_objective(probe, x, y) < 2e-5


@pytest.mark.parametrize(("class_count", "C"), [(2, 1e4), (3, 100)])
def test_full_rank_solve_reaches_optimum_with_conflicting_duplicates(class_count, C):
    """The duplicates hold nearly all of the curvature, so the preconditioner overstates it in other directions."""
    x, y = make_correlated_rows(90, 80, class_count, decay=0.5)
    x[:10], y[:10] = x[10:20], (y[10:20] + 1) % class_count
    probe = tlp.LinearProbe(C).fit(x, y)
    assert probe.converged_
    assert compute_excess_objective(probe, x, y) < 2e-5


@pytest.mark.parametrize("C", [1e-4, 0.1, 200, 300, 1e4])
@pytest.mark.parametrize("case", ["balanced", "one positive", "conflicting duplicates", "low rank"])
def test_dual_newton_reaches_optimum(case, C):
    x, y = make_correlated_rows(60, 120, decay=2)
    if case == "one positive":
        y = (np.arange(60) == 7).astype(int)
    elif case == "conflicting duplicates":
        x[:10], y[:10] = x[10:20], 1 - y[10:20]
    elif case == "low rank":
        x = np.tile(x[:, 4:12], 15)
    assert DesignMatrix.build_for_solver(torch.from_numpy(x), 1).is_dual
    probe = tlp.LinearProbe(C).fit(x, y)
    assert probe.converged_
    assert compute_excess_objective(probe, x, y) < 2e-5


def test_dual_newton_cross_validates_like_lbfgs(monkeypatch):
    x, y = make_correlated_rows(50, 200)
    options = {"C": [0.01, 1, 100], "class_weight": {0: 3}, "tol": 1e-8}
    assert DesignMatrix.build_for_solver(torch.from_numpy(x), 16).is_dual
    actual = tlp.LinearProbe(**options).fit(x.astype(float), y)
    monkeypatch.setattr(design_matrix, "is_dual_newton_cheaper", lambda *shape: False)
    expected = tlp.LinearProbe(**options).fit(x.astype(float), y)
    np.testing.assert_allclose(actual.validation_["log_loss"], expected.validation_["log_loss"], rtol=2e-3)
    np.testing.assert_allclose(actual.predict_proba(x), expected.predict_proba(x), atol=1e-3)


def test_ccs_takes_the_same_steps_with_fewer_syncs(simulate_accelerator):
    yes, no = make_correlated_rows(200, 30)[0].astype(float).reshape(2, 100, 30)
    expected = tlp.CCS(4).fit(yes, no)
    simulate_accelerator()
    with SyncCounter() as counter:
        actual = tlp.CCS(4).fit(yes, no)
    np.testing.assert_allclose(actual.restarts_["objective"], expected.restarts_["objective"], rtol=1e-9)
    assert counter.count < actual.restarts_["n_iter"].max() / 4 + 25


@pytest.mark.parametrize("shape", [(30, 50), (50, 30)], ids=["wide", "tall"])
def test_sample_of_all_rows_inverts_the_exact_hessians(shape):
    generator = torch.Generator().manual_seed(0)
    features, vectors = (torch.randn(size, generator=generator).double() for size in (shape, (2, 3, 1, shape[1])))
    curvatures, ridge = torch.rand(3, shape[0], generator=generator).double(), torch.tensor([0.5, 1, 2]).view(3, 1, 1)
    curvatures[:, :5] = 0
    expected = vectors @ (features.T * curvatures[:, None] @ features + ridge * torch.eye(shape[1])).inverse()
    hessian = SampledHessian(features, curvatures, ridge)
    torch.testing.assert_close(hessian(vectors), expected)
    hessian.select(torch.tensor([0, 2]))
    torch.testing.assert_close(hessian(vectors[:, [0, 2]]), expected[:, [0, 2]])


def test_separable_two_class_fit_with_a_weak_penalty_needs_few_iterations():
    """The correct class's probability rounds to 1 in float32, so a gradient computed from it would be noise."""
    x, y = make_correlated_rows(130, 400)
    probe = tlp.LinearProbe(1e5).fit(x, y)
    expected = tlp.LinearProbe(1e5).fit(x.astype(float), y)
    assert probe.n_iter_ < 100
    np.testing.assert_allclose(probe.decision_function(x), expected.decision_function(x), rtol=1e-2)
