"""CCS against loops over its restarts, on GPT-2's rows for EWT's sentences with two opposite endings.

TL_PROBING_DATA=... python benchmarks/ccs.py
"""

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from threadpoolctl import threadpool_limits
from timing import SITE, load_model, measure_our_time, measure_time, print_comparison, read_treebank

import tl_probing as tlp
from tl_probing.probes.ccs import draw_initial_weights

PENALTY = 0.01
RESTART_COUNT = 10


def compute_objective(weights, features, penalty=PENALTY):
    plus, minus = torch.sigmoid(features @ weights[:-1] + weights[-1])
    return ((plus + minus - 1) ** 2 + torch.min(plus, minus) ** 2).mean() + penalty * weights[:-1].square().sum() / 2


def standardize_pairs(yes, no):
    centered = torch.stack([yes - yes.mean(0), no - no.mean(0)])
    return centered / centered.square().mean((0, 1)).sqrt()


def fit_torch_lbfgs(weights, features):
    options = {"max_iter": 2000, "history_size": 6, "tolerance_change": 1e-6, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS([weights], **options)

    def closure():
        optimizer.zero_grad()
        (value := compute_objective(weights, features)).backward()
        return value

    optimizer.step(closure)


def fit_scipy_lbfgs(weights, features):
    """Minimize with an analytic gradient instead of autograd."""
    rows = features.flatten(0, 1).numpy()

    def compute_value_and_gradient(point):
        w = point[:-1].astype(np.float32)
        p = expit(rows @ w + point[-1]).reshape(2, -1)
        excess = p.sum(0) - 1
        lower = p.min(0)
        errors = (2 * (excess + p * (p == lower)) * p * (1 - p) / p.shape[1]).ravel().astype(np.float32)
        return np.mean(excess**2 + lower**2) + PENALTY * w @ w / 2, np.append(errors @ rows + PENALTY * w, errors.sum())

    with threadpool_limits(1, "blas"):
        solution = minimize(
            compute_value_and_gradient, weights.detach(), jac=True, method="L-BFGS-B", options={"ftol": 1e-7}
        )
    weights.data = torch.from_numpy(solution.x).float()


def fit_paper_adamw(weights, features):
    optimizer = torch.optim.AdamW([weights], lr=1e-3, weight_decay=0.01)
    for _ in range(1000):
        optimizer.zero_grad()
        compute_objective(weights, features, penalty=0).backward()
        optimizer.step()


def run_restart_loop(fit, yes, no):
    features = standardize_pairs(yes, no)
    restarts = [start.clone().requires_grad_() for start in draw_initial_weights(RESTART_COUNT, yes.shape[1], seed=0)]
    for weights in restarts:
        fit(weights, features)
    return np.median([compute_objective(weights, features).item() for weights in restarts])


def benchmark_ccs(yes, no):
    """Compare the median restart's objective, because two optimizers can reach different minima from one start."""
    seconds, default_kernel_seconds, ccs = measure_our_time(
        lambda: tlp.CCS(RESTART_COUNT, penalty=PENALTY).fit(yes, no), 3
    )
    objective = ccs.restarts_["objective"].median()
    for fit, repeats in ((fit_torch_lbfgs, 2), (fit_scipy_lbfgs, 2), (fit_paper_adamw, 1)):
        peer_seconds, peer_objective = measure_time(lambda fit=fit: run_restart_loop(fit, yes, no), repeats)
        assert objective <= peer_objective * 1.05
        name = f"CCS, {len(yes)} pairs, against {fit.__name__}"
        print_comparison(
            name,
            peer_seconds,
            seconds,
            default_kernel_seconds,
            f"median objective {objective:.5f} against {peer_objective:.5f}",
        )


if __name__ == "__main__":
    model = load_model("gpt2")
    texts = [text for text in read_treebank().texts if len(text) < 50][:600]
    yes, no = (
        tlp.extract(model, [f"{text} That is {word}" for text in texts], SITE).tensors[SITE] for word in ("good", "bad")
    )
    for pair_count in (100, len(texts)):
        benchmark_ccs(yes[:pair_count], no[:pair_count])
