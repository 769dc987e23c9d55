"""Online MDL and an MLP sweep against the same work on scikit-learn, on GPT-2's rows for EWT.

TL_PROBING_DATA=... python benchmarks/mdl_and_mlp.py [mdl] [mlp]
"""

import sys
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
from probes import time_fastest_solver
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from timing import SITE, load_gpt2_activations, measure_our_time, print_comparison

import tl_probing as tlp
from tl_probing.probes.coding.online import compute_transmission_order
from tl_probing.probes.scores import compute_label_bits


def benchmark_online_mdl(name, x, y, groups, C=0.01):
    order, ends = compute_transmission_order(groups, seed=0)
    class_count = y.max() + 1

    def run_peer(solver, **tuning):
        rows = StandardScaler().fit_transform(x.numpy())[order]
        labels = y[order]
        bits = [ends[0] * np.log2(class_count)]
        peer = None
        # The last fit, on all rows, separates the model cost from the data cost.
        for start, end in [*pairwise(ends), (len(y), len(y))]:
            if peer is None or len(peer.classes_) != len(set(labels[:start])):
                peer = LogisticRegression(alpha=1 / C, solver=solver, max_iter=5000, **tuning)
            block = slice(start % len(y), end)
            scores = peer.fit(rows[:start], labels[:start]).predict_log_proba(rows[block])
            columns = pd.Index(peer.classes_).get_indexer(labels[block])
            bits.append(compute_label_bits(scores, columns, class_count - len(peer.classes_), start).sum())
        return sum(bits[:-1])

    seconds, default_kernel_seconds, code = measure_our_time(lambda: tlp.mdl(x, y, groups, probe=tlp.LinearProbe(C)), 3)
    for setting_name, tuning in {"default": {}, "warm, loose": {"warm_start": True, "tol": 1e-3}}.items():
        peer_seconds, expected = time_fastest_solver(partial(run_peer, **tuning), repeats=3 if tuning else 1)
        assert abs(code.bits / expected - 1) < 0.01
        print_comparison(
            f"{name} ({setting_name})",
            peer_seconds,
            seconds,
            default_kernel_seconds,
            f"{code.bits:,.0f} bits against {expected:,.0f}",
        )


def benchmark_mlp_sweep(name, acts, n_seeds):
    seconds, default_kernel_seconds, sweep = measure_our_time(
        lambda: tlp.probe_sweep(acts, probe=tlp.MLPProbe(n_seeds=n_seeds)), 1
    )
    is_test = acts.rows["example"].isin(sweep.examples["example"]).to_numpy()
    labels = acts.rows["label"].to_numpy()
    tasks = [
        pd.factorize(task_labels)[0]
        for task_labels in (labels, tlp.control_labels(acts.rows["text"], labels[~is_test]))
    ]
    shared_options = {"batch_size": 256, "learning_rate_init": 2e-3, "validation_fraction": 0.2, "tol": 1e-3}

    def fit_network(y, seed, solver):
        # scikit-learn stops after more than `n_iter_no_change` epochs with no gain, so 4 is our patience of 5.
        network = MLPClassifier(
            (128,), solver=solver, early_stopping=True, n_iter_no_change=4, random_state=seed, **shared_options
        )
        return network.fit(rows[~is_test], y[~is_test])

    def run_peer(solver):
        best_networks = [
            max(
                (fit_network(y, seed, solver) for seed in range(n_seeds)),
                key=lambda network: network.best_validation_score_,
            )
            for y in tasks
        ]
        return [network.score(rows[is_test], y[is_test]) for network, y in zip(best_networks, tasks, strict=True)]

    rows = StandardScaler().fit_transform(acts[SITE].numpy())
    peer_seconds, (accuracy, control) = time_fastest_solver(run_peer, repeats=1, solvers=["adam"])
    best = sweep.best
    assert best["accuracy"] > accuracy - 0.01
    quality = f"accuracy {best['accuracy']:.3f} against {accuracy:.3f}, control {best['control_accuracy']:.3f}"
    print_comparison(name, peer_seconds, seconds, default_kernel_seconds, f"{quality} against {control:.3f}")


if __name__ == "__main__":
    cases = sys.argv[1:] or ["mdl", "mlp"]
    acts = load_gpt2_activations()
    x = acts.tensors[SITE]
    y = pd.factorize(acts.rows["label"])[0]
    groups = acts.independent_groups()
    if "mdl" in cases:
        benchmark_online_mdl("Online MDL, 25,147 x 768, 17 classes", x, y, groups)
        benchmark_online_mdl("Online MDL, 2,000 x 768", x[:2000], pd.factorize(y[:2000])[0], groups[:2000])
    if "mlp" in cases:
        benchmark_mlp_sweep("MLP and its control, 25,147 x 768, 3 seeds", acts, 3)
        benchmark_mlp_sweep("MLP and its control, 3,000 x 768, 1 seed", acts.select(slice(3000)), 1)
