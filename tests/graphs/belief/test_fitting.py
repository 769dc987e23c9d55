import json
from itertools import product

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import approx_fprime, least_squares
from scipy.special import expit

import tl_probing as tlp
from tl_probing.graphs import compare_beliefs, fit_belief, grid, ring
from tl_probing.graphs.belief.fitting import build_objective
from tl_probing.graphs.belief.solver import sample_starts

LENGTHS = [10, 50, 100, *range(150, 1000, 50), 1200, 1500, 2000, 3000]
BITS, P0 = {"grid": 96, "ring": 64, "star": 21}, 0.3
# The priors are low, so that accuracy at short lengths really is p0.
PLANTED = {
    "single": {"b": -14, "gamma": 0.6, "alpha": 0.5, "q": 0.9},
    "mixture_bias": {"b0": -8, "lambda": 0.08, "gamma": 0.6, "alpha": 0.5, "q": 0.9},
    "per_graph": {"b0": -8, "lambda": 0.08}
    | {"gamma_grid": 0.8, "gamma_ring": 0.4, "alpha_grid": 0.5, "alpha_ring": 0.4, "q_grid": 0.85, "q_ring": 0.95},
}


def compute_reference_accuracy(model, params, row, p0=P0):
    """Evaluate the model's definition for one row."""
    weights = {"grid": 1 - row["rho"], "ring": row["rho"]} if "rho" in row else {k: row[f"share_{k}"] for k in BITS}
    suffix = f"_{row['graph']}" if model == "per_graph" else ""
    n = row["length"]
    b = params.get("b")
    if model == "per_graph":
        n = max(weights[row["graph"]] * n, 1)
        b = params["b0"] - params["lambda"] * BITS[row["graph"]]
    if model == "mixture_bias":
        b = sum(weight * (params["b0"] - params["lambda"] * BITS[name]) for name, weight in weights.items())
    return p0 + (params[f"q{suffix}"] - p0) * expit(b + params[f"gamma{suffix}"] * n ** (1 - params[f"alpha{suffix}"]))


def simulate_curves(model, params=None, n_walks=1, noise=0.0, seed=0):
    cells = product([0, 0.3, 0.5, 0.7, 1], ["grid", "ring"], LENGTHS, range(n_walks))
    rows = pd.DataFrame(cells, columns=["rho", "graph", "length", "walk"])
    rows = rows[rows["rho"] != (rows["graph"] == "grid")]
    exact = [compute_reference_accuracy(model, params or PLANTED[model], row) for row in rows.to_dict("records")]
    rows = rows.assign(accuracy=exact + np.random.default_rng(seed).normal(0, noise, len(rows)))
    return rows if n_walks > 1 else rows.drop(columns="walk")


@pytest.fixture(scope="module")
def llama_curves(data_directory):
    nested = json.loads((data_directory / "llama-graph-icl" / "curves_disjoint.json").read_text())
    rows = [
        (float(rho), graph, int(length), accuracy)
        for rho, graph in product(nested, ("grid", "ring"))
        for length, accuracies in nested[rho][graph].items()
        for accuracy in accuracies
    ]
    return pd.DataFrame(rows, columns=["rho", "graph", "length", "accuracy"])


@pytest.fixture(scope="module")
def comparison():
    return compare_beliefs(simulate_curves("per_graph", n_walks=8, noise=0.02))


def test_per_graph_matches_published_llama_fit_and_has_lowest_aic(llama_curves):
    comparison = compare_beliefs(llama_curves, early_length=100)
    fit = comparison.best
    assert fit is comparison.fits["per_graph"]
    assert fit.mse == pytest.approx(0.016178, abs=1e-6)
    assert fit.aic < comparison.fits["mixture_bias"].aic - 50
    assert "gamma_grid" in fit.on_bound
    # Refits with lambda pinned, by scipy's least_squares, reach a deviance of 3.84 at these two.
    assert fit.lambda_interval == pytest.approx((-1.311, 1.604), abs=0.01)
    assert "no walk ids, so all 2,160 were fitted" in fit.summary()


def test_fitted_p0_lowers_llama_error_and_priors_are_not_identified(llama_curves):
    fit = fit_belief(llama_curves)
    assert fit.mse == pytest.approx(0.015756, abs=1e-6)
    assert {"b0", "gamma_grid"} <= set(fit.not_identified)
    assert "q_grid" not in fit.not_identified
    assert fit.priors["identified"].tolist() == [False, False]
    assert fit.summary().startswith("No clear effect")


def test_p0_is_recovered_when_the_curve_rises_before_length_100():
    params = {"b": -5, "gamma": 0.8, "alpha": 0.5, "q": 0.9}
    curves = simulate_curves("single", params)
    assert fit_belief(curves, "single").params == pytest.approx(params | {"p0": P0}, rel=0.005)
    assert fit_belief(curves, "single", early_length=100).p0["grid"] > P0 + 0.2


def test_priors_follow_planted_parameters():
    fit = fit_belief(simulate_curves("per_graph"))
    assert fit.priors["log_odds"].tolist() == pytest.approx([-8 - 0.08 * 96, -8 - 0.08 * 64], rel=0.01)
    assert fit.p0 == pytest.approx({"grid": P0, "ring": P0}, abs=1e-3)
    assert (fit.not_identified, fit.finding.label) == ([], "effect")


def test_lambda_is_not_identified_when_its_interval_is_the_search_range():
    # One step between two lengths fits any sufficiently low prior.
    curves = simulate_curves("per_graph", noise=0.05).query(
        "rho in (0, 1) and length in (10, 50, 100, 1500, 2000, 3000)"
    )
    fit = fit_belief(curves)
    assert fit.lambda_interval == (-np.inf, np.inf)
    assert ("lambda" in fit.not_identified, fit.finding.label) == (True, "cannot tell")
    assert "95% interval" not in fit.summary()


def test_published_parameters_reproduce_published_mse(llama_curves, data_directory):
    published = json.loads((data_directory / "llama-graph-icl" / "fits_disjoint.json").read_text())["models"][
        "per_graph"
    ]
    fit = fit_belief(llama_curves, early_length=100, n_restarts=1)
    fit.params = {name: published["params"][name.replace("lambda", "lam")] for name in fit.params}
    fit.model.early["accuracy"] = fit.model.early["graph"].map(published["p0"])
    assert np.mean((fit.predict(llama_curves) - llama_curves["accuracy"]) ** 2) == pytest.approx(0.016068, abs=1e-6)


@pytest.mark.parametrize("model", PLANTED)
def test_planted_parameters_are_recovered(model):
    fit = fit_belief(simulate_curves(model), model, early_length=10)
    assert fit.params == pytest.approx(PLANTED[model], rel=0.005)
    assert fit.converged
    assert not fit.on_bound


def test_three_graphs_are_fitted_from_share_columns():
    params = PLANTED["per_graph"] | {"b0": -12, "gamma_star": 0.3, "alpha_star": 0.35, "q_star": 0.7}
    rows = [
        {"share_grid": a, "share_ring": b, "share_star": 1 - a - b, "graph": graph, "length": length}
        for (a, b), graph, length in product([(0.5, 0.25), (0.25, 0.5)], BITS, LENGTHS)
    ]
    curves = pd.DataFrame([row | {"accuracy": compute_reference_accuracy("per_graph", params, row)} for row in rows])
    graphs = {"star": nx.star_graph(7), "grid": grid(4, 4), "ring": ring(16)}
    fit = fit_belief(curves, graphs=graphs, early_length=10)
    assert fit.params == pytest.approx(params, rel=0.02)
    assert len(fit.plot().axes) == 3


@given(model=st.sampled_from(list(PLANTED)), seed=st.integers(0, 1000))
def test_objective_and_gradient_match_per_observation_reference(comparison, model, seed):
    fit = comparison.fits[model]
    rows = fit.examples.sample(300, random_state=seed)
    objective = build_objective(fit.model, rows)
    inputs = fit.model.build_inputs(rows)
    (point,) = sample_starts(objective, fit.table[["lower_bound", "upper_bound"]].to_numpy(), 1, seed)

    def compute_mse(parameters):
        return np.mean((inputs.predict_accuracy(parameters) - rows["accuracy"].to_numpy()) ** 2)

    value, gradient = objective.compute_mse_and_gradient(point)
    assert value == pytest.approx(compute_mse(point))
    np.testing.assert_allclose(gradient, approx_fprime(point, compute_mse, 1e-9), rtol=1e-3, atol=1e-6)


def test_mixture_bias_mixes_the_p0_of_each_mixture():
    curves = simulate_curves("mixture_bias")
    curves.loc[(curves["rho"] == 0.3) & (curves["graph"] == "ring") & (curves["length"] <= 100), "accuracy"] = 0.5
    fit = fit_belief(curves, "mixture_bias", early_length=100, n_restarts=2)
    # 0.9 was never seen, so it takes the graphs' overall p0.
    for rho, p0 in {0.3: 0.7 * P0 + 0.3 * 0.5, 0.5: P0, 0.9: 0.1 * P0 + 0.9 * 0.35}.items():
        row = {"rho": rho, "graph": "grid", "length": 20}
        assert fit.predict(pd.DataFrame([row])) == pytest.approx(
            compute_reference_accuracy("mixture_bias", fit.params, row, p0), abs=1e-3
        )


def test_errors_and_criteria_follow_their_definitions(comparison):
    fit = comparison.best
    rows = fit.examples
    assert list(comparison.fits) == comparison.table.sort_values("aic")["model"].tolist()
    assert fit.model.name == "per_graph"
    assert rows.groupby("split")["walk"].nunique().to_dict() == {"train": 4, "validation": 2, "test": 2}
    predicted = [
        compute_reference_accuracy("per_graph", fit.params, row, fit.p0[row["graph"]])
        for row in rows.to_dict("records")
    ]
    errors = ((rows["accuracy"] - predicted) ** 2).groupby(rows["split"]).mean()
    assert dict(zip(fit.errors["split"], fit.errors["mse"], strict=True)) == pytest.approx(errors.to_dict())
    n = len(rows) / 2
    assert fit.aic == pytest.approx(n * (np.log(2 * np.pi * errors["train"]) + 1) + 20)
    assert fit.bic - fit.aic == pytest.approx(10 * np.log(n) - 20)


def test_held_out_walks_do_not_affect_fit(comparison):
    rows = comparison.best.examples
    modified = rows.assign(accuracy=rows["accuracy"].where(rows["split"] == "train", 0.0))
    assert fit_belief(modified).params == comparison.best.params


def test_each_mixture_has_walks_in_every_split():
    curves = simulate_curves("single", n_walks=4)
    rows = fit_belief(curves.assign(walk=curves["rho"].astype(str) + curves["walk"].astype(str)), "single").examples
    assert rows.groupby(["rho", "split"])["walk"].nunique().tolist() == [1, 2, 1] * 5


def test_accuracy_is_halfway_at_the_transition(comparison):
    fit = comparison.best
    points = fit.transitions
    halfway = [(fit.p0[graph] + fit.params[f"q_{graph}"]) / 2 for graph in points["graph"]]
    np.testing.assert_allclose(fit.predict(points.rename(columns={"transition": "length"})), halfway)


def test_lambda_interval_ends_at_f_test_threshold():
    curves = simulate_curves("per_graph", noise=0.003)
    fit = fit_belief(curves)
    inputs = fit.model.build_inputs(curves)
    accuracy = curves["accuracy"].to_numpy()
    lower, upper = fit.table[["lower_bound", "upper_bound"]].to_numpy()[2:].T
    dof = len(curves) - len(fit.params)
    for endpoint in fit.lambda_interval:
        refit = least_squares(
            lambda rest, endpoint=endpoint: inputs.predict_accuracy(np.insert(rest, 1, endpoint)) - accuracy,
            [fit.params["b0"] + 80 * (endpoint - fit.params["lambda"]), *fit.table["value"][2:]],
            bounds=([-np.inf, *lower], [np.inf, *upper]),
            x_scale="jac",
        )
        assert (np.mean(refit.fun**2) / fit.mse - 1) * dof == pytest.approx(stats.f.ppf(0.95, 1, dof), abs=0.1)


def test_lambda_interval_width_matches_sampling_error():
    model = "mixture_bias"
    fits = [fit_belief(simulate_curves(model, noise=0.02, seed=seed), model, n_restarts=4) for seed in range(20)]
    low, high = np.transpose([fit.lambda_interval for fit in fits])
    assert ((low < 0.08) & (high > 0.08)).sum() >= 16
    assert np.median(high - low) == pytest.approx(3.92 * np.std([fit.params["lambda"] for fit in fits]), rel=0.5)


def test_duplicate_rows_do_not_narrow_lambda_interval():
    curves = simulate_curves("mixture_bias", n_walks=8, noise=0.01)
    curves["accuracy"] += np.linspace(-0.03, 0.03, 8)[curves["walk"]]
    once, copied = (fit_belief(pd.concat([curves] * n), "mixture_bias").lambda_interval for n in (1, 4))
    assert np.ptp(copied) == pytest.approx(np.ptp(once), rel=0.1)


def test_lambda_is_unidentified_with_one_graph():
    fit = fit_belief(simulate_curves("per_graph").query("rho == 0"))
    assert list(fit.params) == ["b0", "lambda", "gamma_grid", "alpha_grid", "q_grid", "p0_grid"]
    assert "do not determine lambda" in fit.summary()
    with pytest.raises(ValueError, match=r"\['ring'\] had no such rows"):
        fit.predict(simulate_curves("per_graph"))


@pytest.mark.parametrize(("level", "noise"), [(0, 0), (1, 0), (0.01, 0.003)])
def test_constant_curves_are_not_interpreted(level, noise):
    curves = simulate_curves("single")
    constant_fits = compare_beliefs(curves.assign(accuracy=np.random.default_rng(0).normal(level, noise, len(curves))))
    assert "nothing to compare" in constant_fits.summary()
    assert "should not be interpreted" in constant_fits.best.summary()


def test_comparison_saves_loads_and_renders(comparison, tmp_path):
    loaded = tlp.load(comparison.save(tmp_path / "beliefs"))
    assert repr(loaded) == repr(comparison)
    for name, fit in loaded.fits.items():
        np.testing.assert_array_equal(fit.predict(fit.examples), comparison.fits[name].examples["predicted"])
    assert "Transition points" in loaded._repr_html_()


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda rows: rows, {"model": "both"}, "model must be one of"),
        (lambda rows: rows.drop(columns="rho"), {}, r"lacks the columns \['rho'\]"),
        (lambda rows: rows.replace("ring", "star"), {}, r"\['star'\] are not among"),
        (lambda rows: rows, {"graphs": {"ring": ring(16), "grid": grid(4, 4)}}, "check the order"),
        (lambda rows: rows, {"graphs": dict.fromkeys(["grid", "ring", "c"], ring(3))}, "share_c"),
        (lambda rows: rows.assign(accuracy=np.nan), {}, "missing or infinite"),
        (lambda rows: rows.assign(accuracy=rows["accuracy"] * 100), {}, "percentages"),
        (lambda rows: rows.assign(rho=rows["rho"] * 100), {}, "between 0 and 1"),
        (lambda rows: rows.query("length > 100"), {"early_length": 100}, "raise early_length"),
        (lambda rows: rows.query("length == 100 and rho == 0.5"), {}, "Measure more lengths"),
    ],
)
def test_fit_belief_rejects_invalid_curves(transform, options, message):
    with pytest.raises(ValueError, match=message):
        fit_belief(transform(simulate_curves("single")), **options)
