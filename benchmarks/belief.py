"""A 24-restart belief fit with analytic gradients, against the same fit on finite differences.

    TL_PROBING_DATA=... python benchmarks/belief.py

Every method gets the same starts, scaling, stopping rule and optimizer. "cells" is the package's objective, which
merges observations that share their inputs; "observations" evaluates each one, as the definition does.
"""

import json
import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.optimize import fmin_l_bfgs_b

from tl_probing.graphs import fit_belief
from tl_probing.graphs.belief import solver as belief_solver
from tl_probing.graphs.belief.fitting import build_objective

N_RESTARTS, N_REPEATS = 24, 3


def read_curves(data_directory):
    nested = json.loads((data_directory / "llama-graph-icl" / "curves_disjoint.json").read_text())
    rows = [
        (float(rho), graph, int(length), accuracy)
        for rho, by_graph in nested.items()
        for graph in ("grid", "ring")
        for length, accuracies in by_graph[graph].items()
        for accuracy in accuracies
    ]
    return pd.DataFrame(rows, columns=["rho", "graph", "length", "accuracy"])


def fit_with_finite_differences(objective, starts, bounds, mse):
    """Run the solver with SciPy's finite-difference estimate of the gradient of `mse`."""

    analytic_minimize = belief_solver.minimize_from

    def minimize_from(objective, start, bounds):
        scales = belief_solver._estimate_sensitivity(objective, start)

        def minimize_without_gradient(_, point, **options):
            return fmin_l_bfgs_b(
                lambda scaled_point: 1e6 * mse(scaled_point / scales), point, approx_grad=True, **options
            )

        with patch.object(belief_solver, "fmin_l_bfgs_b", minimize_without_gradient):
            return analytic_minimize(objective, start, bounds)

    with patch.object(belief_solver, "minimize_from", minimize_from):
        return belief_solver.minimize_with_restarts(objective, starts, bounds).mse


def time_function(function):
    seconds = []
    for _ in range(N_REPEATS):
        start_time = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start_time)
    return min(seconds), result


def compare_gradients(curves, model):
    total_seconds, fit = time_function(lambda: fit_belief(curves, model, n_restarts=N_RESTARTS))
    objective = build_objective(fit.model, curves)
    bounds = fit.table[["lower_bound", "upper_bound"]].to_numpy()
    starts = belief_solver.sample_starts(objective, bounds, N_RESTARTS, seed=0)
    rows = fit.model.build_inputs(curves)
    accuracy = curves["accuracy"].to_numpy()

    def compute_cell_mse(parameters):
        return (
            objective.within_cell_mse
            + objective.weights @ (objective.cells.predict_accuracy(parameters) - objective.means) ** 2
        )

    def compute_observation_mse(parameters):
        return np.mean((rows.predict_accuracy(parameters) - accuracy) ** 2)

    analytic_seconds, analytic_mse = time_function(
        lambda: belief_solver.minimize_with_restarts(objective, starts, bounds).mse
    )
    print(f"{model}: fit_belief takes {total_seconds:.3f} s in all, with its checks and any interval for lambda")
    print(f"  {'analytic':34}{analytic_seconds:7.3f} s        MSE {analytic_mse:.8f}")
    for name, mse in {"cells": compute_cell_mse, "observations": compute_observation_mse}.items():
        seconds, result = time_function(lambda mse=mse: fit_with_finite_differences(objective, starts, bounds, mse))
        print(
            f"  {'finite differences, ' + name:34}{seconds:7.3f} s {seconds / analytic_seconds:5.1f}x MSE {result:.8f}"
        )
        np.testing.assert_allclose([analytic_mse, result], fit.mse, rtol=1e-5)


if __name__ == "__main__":
    if "TL_PROBING_DATA" not in os.environ:
        sys.exit("This benchmark needs public data: set TL_PROBING_DATA (see CONTRIBUTING.md).")
    llama = read_curves(Path(os.environ["TL_PROBING_DATA"]))
    for name in ("per_graph", "mixture_bias", "single"):
        compare_gradients(llama, name)
