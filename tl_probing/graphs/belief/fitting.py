"""Fitting belief models to neighbor-hit curves (Bigelow et al. 2025; Kowalyshyn et al. 2026)."""

from collections.abc import Mapping
from typing import get_args

import networkx as nx
import numpy as np
import pandas as pd

from tl_probing.artifacts.provenance import get_library_versions
from tl_probing.data.arguments import as_integer, as_seed, require_choice
from tl_probing.graphs.belief.comparison import BeliefComparison
from tl_probing.graphs.belief.models import BeliefModel, ModelName
from tl_probing.graphs.belief.observations import split_by_walk, validate_curves
from tl_probing.graphs.belief.result import BeliefFit
from tl_probing.graphs.belief.solver import (
    LAMBDA,
    Objective,
    compute_lambda_interval,
    minimize_with_restarts,
    sample_starts,
)
from tl_probing.graphs.belief.uncertainty import Linearization
from tl_probing.graphs.task.mixtures import get_mixture_columns
from tl_probing.graphs.task.structure import build_default_graphs, complexity


def fit_belief(
    curves: pd.DataFrame,
    model: ModelName = "per_graph",
    *,
    graphs: Mapping[str, nx.Graph] | None = None,
    early_length: int | None = None,
    n_restarts: int | None = None,
    seed: int = 0,
) -> BeliefFit:
    """Fit p(N) = p0 + (q - p0) sigmoid(b + gamma N^(1 - alpha)) by least squares over single observations.

    A graph's prior is b = b0 - lambda x its `complexity`, so a positive lambda favors simple graphs.

    Args:
        curves: A row for each observation, with `rho`, `graph`, `length` and `accuracy`. rho is the weight of the
            second graph; with more than two, give each a column `share_<name>`. With a `walk` column, half of the walks
            are fitted and the rest held out. Without one, all rows are fitted.
        model: "per_graph" gives each graph a separate prior and curve, and counts only its fraction of the context.
            "mixture_bias" has one curve, whose prior and p0 are the weighted means of the graphs'. "single" has one
            curve and a free b, and ignores the graphs and the mixture.
        graphs: The graphs by name. By default, `{"grid": grid(4, 4), "ring": ring(16)}`.
        early_length: None fits p0. An integer fixes it at the mean training accuracy at lengths up to that; 100 is the
            form of Kowalyshyn et al.
        n_restarts: The number of starting points: 24 by default, or 16 for "single".
        seed: The random seed.

    Returns:
        A fit whose table has `parameter`, `value`, `lower_bound`, `upper_bound`, `on_bound` and `identified`.

    Raises:
        ValueError: If `curves` has missing columns or invalid values, or too few rows to determine the parameters.
    """
    require_choice("model", model, get_args(ModelName))
    early_length = None if early_length is None else as_integer("early_length", early_length, 1)
    seed = as_seed(seed)
    if n_restarts is None:
        n_restarts = 16 if model == "single" else 24
    n_restarts = as_integer("n_restarts", n_restarts, 1)
    graphs = graphs or build_default_graphs()
    rows = validate_curves(curves, list(graphs), observed=True)
    rows["split"] = split_by_walk(rows, get_mixture_columns(rows, list(graphs)), seed)
    train = rows[rows["split"] == "train"]
    belief_model = _build_model(model, graphs, train, early_length)
    inputs = belief_model.build_inputs(rows)
    objective = build_objective(belief_model, train)
    bounds = belief_model.get_bounds(objective.lowest_q)
    if len(objective.means) < len(bounds):
        raise ValueError(
            f"The {model} model has {len(bounds)} parameters, but the training rows have only "
            f"{len(objective.means)} combinations of mixture, graph and length. Measure more lengths."
        )
    bounds_array = np.array(list(bounds.values()))
    best = minimize_with_restarts(objective, sample_starts(objective, bounds_array, n_restarts, seed), bounds_array)
    rows["predicted"] = inputs.predict_accuracy(best.parameters)

    train = rows[rows["split"] == "train"]
    linearization = Linearization(belief_model.build_inputs(train), best.parameters, train)
    params = dict(zip(bounds, best.parameters.tolist(), strict=True))
    table = pd.DataFrame({"parameter": list(params), "value": best.parameters})
    table[["lower_bound", "upper_bound"]] = bounds_array
    table["on_bound"] = np.isclose(best.parameters[:, None], bounds_array, rtol=1e-5, atol=1e-9).any(axis=1)
    table["identified"] = linearization.find_identified(table)
    interval = None
    if model != "single" and np.ptp(objective.cells.bias_weights[:, LAMBDA]) > 1e-9:
        interval = compute_lambda_interval(objective, best, bounds_array, linearization.compute_mse_threshold(LAMBDA))
        table.loc[LAMBDA, "identified"] = np.isfinite(interval).all()
    settings = {"model": model, "early_length": early_length, "n_restarts": n_restarts, "seed": seed}
    provenance = {"belief": settings | {"complexity": belief_model.complexity}, "versions": get_library_versions()}
    return BeliefFit(table, rows, provenance, belief_model, params, interval, best.converged)


def compare_beliefs(
    curves: pd.DataFrame,
    *,
    graphs: Mapping[str, nx.Graph] | None = None,
    early_length: int | None = None,
    seed: int = 0,
) -> BeliefComparison:
    """Fit all three belief models to the same training rows, and rank them by AIC.

    Args:
        curves: A row for each observation, as for `fit_belief`.
        graphs: The graphs by name. By default, `{"grid": grid(4, 4), "ring": ring(16)}`.
        early_length: None fits p0. An integer fixes it at the mean training accuracy at lengths up to that; 100 is the
            form of Kowalyshyn et al.
        seed: The random seed.

    Returns:
        A comparison whose table has `model`, `n_parameters`, `aic`, `bic` and `<split>_mse` for each split.

    Raises:
        ValueError: If `fit_belief` rejects `curves`.
    """
    fits = [
        fit_belief(curves, model, graphs=graphs, early_length=early_length, seed=seed) for model in get_args(ModelName)
    ]
    return BeliefComparison._from_fits(fits)


def build_objective(model: BeliefModel, train: pd.DataFrame) -> Objective:
    by_cell = train.groupby([*get_mixture_columns(train, list(model.complexity)), "graph", "length"])["accuracy"]
    cells = by_cell.agg(["mean", "size"]).reset_index()
    within_cell_mse = ((train["accuracy"] - by_cell.transform("mean")) ** 2).mean()
    return Objective(
        model.build_inputs(cells), cells["mean"].to_numpy(), cells["size"].to_numpy(), float(within_cell_mse)
    )


def _build_model(
    name: ModelName, graphs: Mapping[str, nx.Graph], train: pd.DataFrame, early_length: int | None
) -> BeliefModel:
    bits = {graph_name: complexity(graph) for graph_name, graph in graphs.items()}
    if early_length is None:
        return BeliefModel(name, bits, train[:0], [graph for graph in graphs if (train["graph"] == graph).any()])
    early = train[train["length"] <= early_length].reset_index(drop=True)
    if early.empty:
        raise ValueError(f"p0 needs training rows at lengths up to {early_length}. Add some, or raise early_length=.")
    return BeliefModel(name, bits, early, [])
