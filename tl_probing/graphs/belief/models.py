"""The three belief models, as one formula whose inputs differ.

    p = p0 + (q - p0) sigmoid(b + gamma N^(1 - alpha))

A vector of parameters holds those of the bias b, then each curve's gamma, each curve's alpha and each curve's q,
and last any p0 that is fitted.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import expit

from tl_probing.artifacts.saveable import Saveable
from tl_probing.graphs.task.mixtures import read_mixture_weights

ModelName = Literal["per_graph", "mixture_bias", "single"]
type Parameters = Float[np.ndarray, " parameter"]


@dataclass(frozen=True, eq=False)
class BeliefInputs:
    """The formula's inputs for each row.

    Attributes:
        bias_weights: b is this times the bias parameters.
        curve: The index of the gamma, alpha and q that apply.
        context_fraction: The fraction of the context's tokens that count toward N.
        fixed_p0: p0 if it is fixed, and otherwise 0.
        p0_weights: A fitted p0 is this times the p0 parameters. It has no columns if p0 is fixed.
    """

    bias_weights: Float[np.ndarray, "row bias"]
    curve: Int[np.ndarray, " row"]
    context_fraction: Float[np.ndarray, " row"]
    log_n: Float[np.ndarray, " row"]
    fixed_p0: Float[np.ndarray, " row"]
    p0_weights: Float[np.ndarray, "row p0"]

    def expand_parameters(self, parameters: Parameters) -> tuple[Float[np.ndarray, " row"], ...]:
        """Return b, gamma, alpha, q and p0 for each row."""
        bias_count = self.bias_weights.shape[1]
        p0_offset = len(parameters) - self.p0_weights.shape[1]
        gamma, alpha, q = parameters[bias_count:p0_offset].reshape(3, -1).take(self.curve, axis=1)
        p0 = self.p0_weights.dot(parameters[p0_offset:]) if self.p0_weights.shape[1] else self.fixed_p0
        return self.bias_weights.dot(parameters[:bias_count]), gamma, alpha, q, p0

    def predict_accuracy(self, parameters: Parameters) -> Float[np.ndarray, " row"]:
        b, gamma, alpha, q, p0 = self.expand_parameters(parameters)
        return p0 + (q - p0) * expit(b + gamma * np.exp((1 - alpha) * self.log_n))

    def compute_transition(self, parameters: Parameters) -> Float[np.ndarray, " row"]:
        """Return the context length at which the belief reaches 0.5, or NaN if b >= 0."""
        b, gamma, alpha, *_ = self.expand_parameters(parameters)
        with np.errstate(over="ignore", divide="ignore"):
            return (np.where(b < 0, -b, np.nan) / gamma) ** (1 / (1 - alpha)) / self.context_fraction


@dataclass(eq=False)
class BeliefModel(Saveable, kind="belief model"):
    """The parts of a belief model that are fixed before fitting.

    Attributes:
        complexity: The bits of each graph that can be in a mixture, by name.
        early: The training rows at short lengths, whose means give a fixed p0. Empty if p0 is fitted.
        fitted_p0_graphs: The graphs whose p0 is a parameter. Empty if p0 is fixed.
    """

    name: ModelName
    complexity: dict[str, int]
    early: pd.DataFrame
    fitted_p0_graphs: list[str]

    @property
    def p0(self) -> dict[str, float]:
        """The fixed p0, or mean early accuracy, of each graph that has any. A fitted p0 is a parameter of the fit."""
        means = self.early.groupby("graph")["accuracy"].mean()
        return {graph: float(means[graph]) for graph in self.complexity if graph in means.index}

    @property
    def measured_graphs(self) -> list[str]:
        """The graphs that have a p0, fitted or fixed."""
        return self.fitted_p0_graphs or list(self.p0)

    def get_bounds(self, lowest_q: Float[np.ndarray, " curve"]) -> dict[str, tuple[float, float]]:
        """Return each parameter's bounds, by name, in vector order."""
        bias = {"b": (-30.0, 30.0)} if self.name == "single" else {"b0": (-15.0, 15.0), "lambda": (-2.0, 2.0)}
        suffixes = [f"_{graph}" for graph in self.measured_graphs] if self.name == "per_graph" else [""]
        p0_names = ["p0" if self.name == "single" else f"p0_{graph}" for graph in self.fitted_p0_graphs]
        return (
            bias
            | {f"gamma{suffix}": (1e-6, 50.0) for suffix in suffixes}
            | {f"alpha{suffix}": (0.0, 0.99) for suffix in suffixes}
            | {f"q{suffix}": (min(q + 1e-6, 1.0), 1.0) for suffix, q in zip(suffixes, lowest_q, strict=True)}
            | dict.fromkeys(p0_names, (0.0, 1.0))
        )

    def build_inputs(self, rows: pd.DataFrame) -> BeliefInputs:
        ones = np.ones(len(rows))
        graphs = list(self.complexity)
        measured_graphs = self.measured_graphs
        curve = np.zeros(len(rows), dtype=int)
        context_fraction = ones
        bias_weights = p0_weights = ones[:, None]
        if self.name != "single":
            weights = read_mixture_weights(rows, graphs)
            if self.name == "per_graph":
                graph_indices = pd.Index(graphs).get_indexer(rows["graph"])
                curve = pd.Index(measured_graphs).get_indexer(rows["graph"])
                context_fraction = weights[np.arange(len(rows)), graph_indices]
                weights = np.eye(len(graphs))[graph_indices]
            self._require_p0({graph for graph, weight in zip(graphs, weights.T, strict=True) if weight.any()})
            bias_weights = np.column_stack([ones, -weights @ list(self.complexity.values())])
            p0_weights = weights[:, pd.Index(graphs).get_indexer(measured_graphs)]
        log_n = np.log(np.maximum(context_fraction * rows["length"].to_numpy(float), 1))
        if self.fitted_p0_graphs:
            return BeliefInputs(bias_weights, curve, context_fraction, log_n, 0 * ones, p0_weights)
        if self.name == "single":
            p0 = ones * self.early["accuracy"].mean()
        elif self.name == "per_graph":
            p0 = p0_weights @ list(self.p0.values())
        else:
            p0 = self._compute_mixture_p0(weights)
        return BeliefInputs(bias_weights, curve, context_fraction, log_n, p0, p0_weights[:, :0])

    def _compute_mixture_p0(self, weights: Float[np.ndarray, "row graph"]) -> Float[np.ndarray, " row"]:
        """Mix the graphs' p0 at each row's mixture. A graph with no early row at that mixture uses its overall p0."""
        graphs = list(self.complexity)
        overall_p0 = self.p0
        mixtures, mixture_of_row = np.unique(weights, axis=0, return_inverse=True)
        early_weights = read_mixture_weights(self.early, graphs)
        mixture_p0 = []
        for mixture in mixtures:
            mixture_rows = self.early[np.isclose(early_weights, mixture).all(axis=1)]
            p0 = overall_p0 | mixture_rows.groupby("graph")["accuracy"].mean().to_dict()
            mixture_p0.append(sum(weight * p0[graph] for graph, weight in zip(graphs, mixture, strict=True) if weight))
        return np.array(mixture_p0)[mixture_of_row.ravel()]

    def _require_p0(self, graphs: set[str]) -> None:
        if missing := sorted(graphs - set(self.measured_graphs)):
            lengths = "" if self.fitted_p0_graphs else " at lengths up to early_length"
            raise ValueError(
                f"A graph's p0 requires training rows{lengths}, and {missing} had no such rows. Fit with more walks"
                + ("." if self.fitted_p0_graphs else " or shorter lengths, or raise early_length=.")
            )
