"""Linear probes against scikit-learn's fastest solver, and LEACE against concept-erasure, on GPT-2's rows for EWT.

TL_PROBING_DATA=... python benchmarks/probes.py [narrow] [wide] [wide-cv] [wide-hard] [leace]

The first three cases run by default.
"""

import signal
import sys
import warnings
from contextlib import contextmanager, suppress
from itertools import product

import numpy as np
import pandas as pd
import torch
from leace_peer import LeaceEraser
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from timing import SITE, load_gpt2_activations, measure_our_time, measure_time, print_comparison

import tl_probing as tlp
from tl_probing.probes.linear import DEFAULT_PENALTIES
from tl_probing.probes.probe import build_grouped_folds

PENALTIES = [1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0]


@contextmanager
def limit_duration(seconds):
    """Leave the block after `seconds`, or never if that is 0."""

    def interrupt(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, interrupt)
    with suppress(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def time_fastest_solver(fit, repeats=3, solvers=("lbfgs", "newton-cg")):
    """Try each solver and thread count once. Return the fastest's median duration in `repeats` runs, and its result."""

    def measure(solver, threads, timeout=0):
        outcome = np.inf, None
        with threadpool_limits(threads, "blas"), warnings.catch_warnings(), limit_duration(timeout):
            warnings.simplefilter("ignore", FutureWarning)
            outcome = measure_time(lambda: fit(solver))
        return outcome

    best_setting, *other_settings = product(solvers, (1, None))
    best_seconds, result = measure(*best_setting)
    for setting in other_settings:
        # A trial that outlasts the fastest so far cannot be selected.
        seconds, trial_result = measure(*setting, timeout=best_seconds)
        if seconds < best_seconds:
            best_setting, best_seconds, result = setting, seconds, trial_result
    return np.median([best_seconds, *(measure(*best_setting)[0] for _ in range(repeats - 1))]), result


def make_wide_rows(x):
    """Project to width 4,096. The nonlinearity gives full rank and a decaying spectrum. 4 dimensions are outliers."""
    projection = torch.randn(x.shape[1], 4096, generator=torch.Generator().manual_seed(0)) / x.shape[1] ** 0.5
    rows = (x - x.mean(0)) / x.std(0) @ projection
    rows += torch.nn.functional.gelu(rows)
    rows[:, :4] *= 1000
    return rows


def benchmark_single_probe(name, x, y, C, peer_tol=1e-4, repeats=3):
    """With its default `tol` of 1e-4, scikit-learn stops above the optimum, and far above it for a weak penalty."""
    rows = x.numpy()
    scaler = StandardScaler().fit(rows)

    def compute_objective(probabilities, coefficients):
        return C * log_loss(y, probabilities, normalize=False) + (coefficients**2).sum() / 2

    def fit(solver):
        return LogisticRegression(alpha=1 / C, solver=solver, tol=peer_tol, max_iter=5000).fit(
            StandardScaler().fit_transform(rows), y
        )

    peer_seconds, peer = time_fastest_solver(fit, repeats)
    seconds, default_kernel_seconds, probe = measure_our_time(lambda: tlp.LinearProbe(C=C).fit(x, y), repeats)
    objective = compute_objective(probe.predict_proba(x), probe.coef_ * scaler.scale_)
    peer_objective = compute_objective(peer.predict_proba(scaler.transform(rows)), peer.coef_)
    assert probe.converged_
    assert peer_objective * 0.99 <= objective <= peer_objective * (1 + 1e-5)
    print_comparison(
        name, peer_seconds, seconds, default_kernel_seconds, f"objective {objective:.4f} against {peer_objective:.4f}"
    )


def benchmark_cross_validation(name, x, y, groups, penalties=PENALTIES):
    folds = [
        (np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))
        for is_held_out in build_grouped_folds(y, groups, 5, seed=0)
    ]

    def fit(solver):
        search = LogisticRegressionCV(
            alphas=[1 / C for C in penalties], cv=folds, solver=solver, scoring="accuracy", max_iter=5000
        )
        return search.fit(StandardScaler().fit_transform(x.numpy()), y)

    peer_seconds, peer = time_fastest_solver(fit)
    seconds, default_kernel_seconds, probe = measure_our_time(lambda: tlp.LinearProbe(C=penalties).fit(x, y, groups), 3)
    scores = np.average(peer.scores_, axis=0, weights=[len(test_rows) for _, test_rows in folds])
    difference = abs(scores.max() - probe.validation_["accuracy"].max())
    assert probe.converged_
    assert difference < 0.01
    print_comparison(
        name, peer_seconds, seconds, default_kernel_seconds, f"best held-out accuracy differs by {difference:.3f}"
    )


def benchmark_leace(name, x, y):
    one_hot = torch.nn.functional.one_hot(torch.from_numpy(y)).float()

    def compute_class_mean_norm(rows):
        return ((one_hot.T @ (rows - rows.mean(0))) / one_hot.sum(0)[:, None]).norm()

    peer_seconds, peer = measure_time(lambda: LeaceEraser.fit(x, one_hot), 3 if x.shape[1] < 1000 else 1)
    seconds, default_kernel_seconds, eraser = measure_our_time(lambda: tlp.leace(x, y), 3)
    residual, peer_residual = (
        compute_class_mean_norm(erase(x)) / compute_class_mean_norm(x) for erase in (eraser, peer)
    )
    assert residual < 1e-4
    print_comparison(
        name,
        peer_seconds,
        seconds,
        default_kernel_seconds,
        f"relative class-mean norm {residual:.0e} against {peer_residual:.0e}",
    )


if __name__ == "__main__":
    cases = sys.argv[1:] or ["narrow", "wide", "wide-cv"]
    acts = load_gpt2_activations()
    x = acts.tensors[SITE]
    y = pd.factorize(acts.rows["label"])[0]
    groups = acts.independent_groups()
    is_noun = (acts.rows["label"] == "NOUN").to_numpy().astype(int)
    wide_rows = make_wide_rows(x[:6000])
    if "narrow" in cases:
        benchmark_single_probe("One probe, 25,147 x 768, 17 classes", x, y, 0.01)
        benchmark_single_probe("One probe, 25,147 x 768, 2 classes", x, is_noun, 0.01, repeats=5)
        benchmark_single_probe("One probe, 300 x 768, 2 classes", x[:300], is_noun[:300], 1.0, repeats=15)
        benchmark_single_probe("The same, peer tol=1e-6", x[:300], is_noun[:300], 1.0, 1e-6, repeats=15)
        rows = np.flatnonzero(np.bincount(y[:1500], minlength=17)[y[:1500]] >= 10)[:1200]
        labels = pd.factorize(y[rows])[0]
        name = "6 penalties x 5 folds, 1,200 x 768"
        benchmark_cross_validation(f"{name}, {labels.max() + 1} classes", x[rows], labels, groups[rows])
        benchmark_cross_validation(f"{name}, 2 classes", x[:1200], is_noun[:1200], groups[:1200])
    if "wide" in cases:
        benchmark_single_probe("One probe, 6,000 x 4,096, 2 classes", wide_rows, is_noun[:6000], 0.01, repeats=5)
        name = "One probe, 300 x 4,096, 2 classes, peer tol=1e-6"
        benchmark_single_probe(name, wide_rows[:300], is_noun[:300], 1.0, 1e-6, repeats=15)
        name = "4 penalties x 5 folds, 300 x 4,096, 2 classes"
        benchmark_cross_validation(name, wide_rows[:300], is_noun[:300], groups[:300], DEFAULT_PENALTIES)
    if "wide-cv" in cases:
        name = "4 penalties x 5 folds, 6,000 x 4,096, 2 classes"
        benchmark_cross_validation(name, wide_rows, is_noun[:6000], groups[:6000], DEFAULT_PENALTIES)
    if "wide-hard" in cases:
        benchmark_single_probe("One probe, 6,000 x 4,096, C=1, peer tol=1e-6", wide_rows, is_noun[:6000], 1.0, 1e-6)
        benchmark_single_probe("One probe, 6,000 x 4,096, 17 classes", wide_rows, y[:6000], 0.01)
    if "leace" in cases:
        benchmark_leace("LEACE, 25,147 x 768", x, y)
        torch.manual_seed(0)
        noisy_rows = x[:5000] @ torch.randn(768, 4096) / 768**0.5 + torch.randn(5000, 4096)
        benchmark_leace("LEACE, 5,000 x 4,096", noisy_rows, pd.factorize(y[:5000])[0])
