"""INLP on GPT-2 and EWT against a scikit-learn loop, and applying an eraser against `concept-erasure`.

TL_PROBING_DATA=... python benchmarks/erasure.py [inlp] [apply]
"""

import sys
import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from leace_peer import LeaceEraser
from scipy.linalg import orth
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from timing import (
    SITE,
    load_gpt2_activations,
    measure_our_time,
    measure_time,
    print_comparison,
)

import tl_probing as tlp
from tl_probing.probes.probe import select_dev_rows


def run_scikit_learn_inlp(x, y, is_dev, round_count, solver, threads):
    """Return each round's dev accuracy, with our scaling and penalty."""
    scale = x[~is_dev].std(0)
    rows = (x - x[~is_dev].mean(0)) / scale * np.clip(scale / np.median(scale), 1 / 5, 5)
    train, held_out = rows[~is_dev], rows[is_dev]
    removed = np.zeros((x.shape[1], 0), x.dtype)
    accuracies = []
    with threadpool_limits(threads, "blas"), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        for _ in range(round_count + 1):
            probe = LogisticRegression(alpha=10, solver=solver, max_iter=5000).fit(train, y[~is_dev])
            accuracies.append(probe.score(held_out, y[is_dev]))
            weights = probe.coef_ if len(probe.coef_) == 1 else probe.coef_[1:] - probe.coef_[0]
            new_directions = orth((weights - weights @ removed @ removed.T).T).astype(x.dtype)
            removed = np.hstack([removed, new_directions])
            for part in (train, held_out):
                part -= part @ new_directions @ new_directions.T
    return np.array(accuracies)


def benchmark_inlp(name, x, y, groups):
    seconds, default_kernel_seconds, eraser = measure_our_time(lambda: tlp.inlp(x, y, groups=groups), 1)
    run_peer = partial(run_scikit_learn_inlp, x.numpy(), y, select_dev_rows(y, groups, seed=0)[0])
    best_setting = min(
        product(("lbfgs", "newton-cg"), (1, None)), key=lambda setting: measure_time(partial(run_peer, 0, *setting))[0]
    )
    round_count = len(eraser.rounds) - 1
    peer_seconds, accuracies = measure_time(partial(run_peer, round_count, *best_setting))
    difference = np.abs(accuracies - eraser.rounds["accuracy"]).max()
    assert difference < 0.03, difference
    print_comparison(
        name,
        peer_seconds,
        seconds,
        default_kernel_seconds,
        f"{round_count} rounds on {best_setting[0]}, accuracies within {difference:.3f}",
    )


def benchmark_eraser_application(width, rank=16, row_count=8192):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(row_count, width, generator=generator)
    directions = torch.randn(width, rank, generator=generator)
    eraser = tlp.Eraser.orthogonal(x.mean(0), directions, "random projection", {})
    peer = LeaceEraser(eraser.writes, eraser.reads.T, eraser.mean)
    matrix = peer.P.T
    dense_seconds, _ = measure_time(lambda: (x - eraser.mean) @ matrix + eraser.mean)
    peer_seconds, expected = measure_time(lambda: peer(x), 5)
    seconds, default_kernel_seconds, erased = measure_our_time(lambda: eraser(x), 5)
    torch.testing.assert_close(erased, expected, atol=1e-4, rtol=0)
    print_comparison(
        f"Applying rank {rank} to {row_count:,} x {width:,}",
        peer_seconds,
        seconds,
        default_kernel_seconds,
        f"a full matrix {dense_seconds:.2f} s",
    )


def benchmark_inlp_cases(acts):
    x = acts.tensors[SITE]
    labels = acts.rows["label"]
    groups = acts.independent_groups()
    benchmark_inlp("INLP, 25,147 x 768, 17 classes", x, pd.factorize(labels)[0], groups)
    benchmark_inlp("INLP, 25,147 x 768, 2 classes", x, (labels == "NOUN").to_numpy().astype(int), groups)


if __name__ == "__main__":
    cases = sys.argv[1:] or ["inlp", "apply"]
    if "inlp" in cases:
        benchmark_inlp_cases(load_gpt2_activations())
    if "apply" in cases:
        benchmark_eraser_application(768)
        benchmark_eraser_application(4096)
