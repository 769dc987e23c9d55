"""A fitted belief model."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import expit
lazy from matplotlib.figure import Figure

from tl_probing.graphs.belief.models import BeliefModel, Parameters
from tl_probing.graphs.belief.observations import SPLITS, validate_curves
from tl_probing.graphs.task.mixtures import get_mixture_columns
from tl_probing.results.result import Result, format_estimate
from tl_probing.results.verdicts import CANNOT_TELL, Verdict, decide_verdict
lazy from tl_probing.graphs.accuracy.hit_plot import iterate_mixtures, label_hit_axes
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend

VERDICT_SUBJECT = "of a graph's complexity on its prior"


@dataclass(eq=False, repr=False)
class BeliefFit(Result, kind="belief fit"):
    """A belief model's parameters and errors.

    AIC and BIC assume independent observations. Those of one walk are correlated, so prefer the held-out errors.

    Attributes:
        table: Each parameter's value, its allowed range, whether it is at a bound, and whether it is `identified`.
        examples: The observations, each with its `split` and `predicted` accuracy.
        model: The model's name, the graphs' complexities and any fixed p0.
        params: The values by name: `b0` and `lambda` (or `b`), then `gamma`, `alpha` and `q`, which in the
            per_graph model end in the graph's name, as in `q_grid`, and last any fitted `p0_<graph>` (or `p0`).
        lambda_interval: The 95% profile interval, with b0 free of its bounds. With walk ids, it is widened for the
            correlation within walks. An end is infinite if the search reached lambda's bound. None if there is no
            lambda, or the rows do not differ in complexity.
        converged: False if the best restart reached the iteration limit.
    """

    title = "How does belief grow with context?"
    definitions: ClassVar[dict[str, str]] = {
        "Belief curve": "p(N) = p0 + (q - p0) sigmoid(b + gamma N^(1 - alpha)): the neighbor hit after N words, which "
        "rises from p0 to q as evidence accumulates.",
        "Prior": "The log-odds b = b0 - lambda C of a graph before any context, where C is its complexity in bits. A "
        "positive lambda favors simple graphs.",
        "Models": "per_graph has a curve for each graph, mixture_bias has one whose prior follows the mixture, and "
        "single ignores the graphs.",
        "AIC and BIC": "The training error with a penalty for each parameter. Lower is better.",
        "Not identified": "The data do not determine the parameter: its 95% interval reaches a bound of the search.",
    }

    model: BeliefModel
    params: dict[str, float]
    lambda_interval: tuple[float, float] | None
    converged: bool

    @property
    def errors(self) -> pd.DataFrame:
        """The number of rows and the mean squared error of each split that has any."""
        squared = (self.examples["accuracy"] - self.examples["predicted"]) ** 2
        by_split = squared.groupby(self.examples["split"]).agg(rows="size", mse="mean")
        return by_split.loc[[split for split in SPLITS if split in by_split.index]].reset_index()

    @property
    def mse(self) -> float:
        """The mean squared error on the training rows."""
        return float(self.errors["mse"].iloc[0])

    @property
    def aic(self) -> float:
        """The Akaike information criterion on the training rows."""
        return self._compute_deviance(self.mse) + 2 * len(self.params)

    @property
    def bic(self) -> float:
        """The Bayesian information criterion on the training rows."""
        return self._compute_deviance(self.mse) + float(np.log(len(self._training_rows))) * len(self.params)

    @property
    def on_bound(self) -> list[str]:
        """The parameters that are at a bound, and so are not determined by the data."""
        return self.table.loc[self.table["on_bound"], "parameter"].tolist()

    @property
    def not_identified(self) -> list[str]:
        """The parameters on a bound, or whose 95% interval reaches one (for q and p0, is wider than 0.5)."""
        names = self.table.loc[~self.table.get("identified", ~self.table["on_bound"]), "parameter"].tolist()
        if "lambda" in self.params and "lambda" not in names and not self._is_lambda_bounded:
            names.append("lambda")
        return names

    @property
    def p0(self) -> dict[str, float]:
        """Each graph's accuracy before any belief, fitted or fixed."""
        if self.model.name == "single":
            p0 = self.params["p0"] if self.model.fitted_p0_graphs else float(self.model.early["accuracy"].mean())
            return dict.fromkeys(self.model.measured_graphs, p0)
        return self.model.p0 or {graph: self.params[f"p0_{graph}"] for graph in self.model.fitted_p0_graphs}

    @property
    def priors(self) -> pd.DataFrame:
        """Each graph's `complexity`, its prior as `log_odds` and `probability`, and whether that is `identified`."""
        bits = np.array(list(self.model.complexity.values()))
        log_odds = self.params["b0" if "b0" in self.params else "b"] - self.params.get("lambda", 0) * bits
        identified = self.rises and not {"b", "b0", "lambda"} & set(self.not_identified)
        return pd.DataFrame(
            {"graph": list(self.model.complexity), "complexity": bits, "log_odds": log_odds}
            | {"probability": expit(log_odds), "identified": identified}
        )

    @property
    def finding(self) -> Verdict:
        """Whether a graph's complexity changes its prior: whether lambda differs from zero."""
        if not self.rises:
            return Verdict(CANNOT_TELL, "the fit does no better than a constant")
        if "lambda" not in self.params:
            return Verdict(CANNOT_TELL, "the single model has one prior for all graphs")
        if self.lambda_interval is None:
            return Verdict(CANNOT_TELL, "the rows do not differ in complexity, so they do not determine lambda")
        verdict = decide_verdict(*self.lambda_interval, direction=0)
        # An interval with one open end can still exclude zero.
        if verdict.is_effect or self._is_lambda_bounded:
            return verdict
        return Verdict(CANNOT_TELL, "lambda is not identified")

    @property
    def rises(self) -> bool:
        """Whether the fit has a lower BIC than a constant for each graph and mixture, at their mean accuracy.

        If not, the parameters describe noise.
        """
        train = self._training_rows
        constant = train.groupby([*self._mixture_columns, "graph"])["accuracy"].transform("mean")
        return self.bic < self._compute_deviance(((train["accuracy"] - constant) ** 2).mean())

    @property
    def transitions(self) -> pd.DataFrame:
        """For each mixture and graph, the context length at which the belief passes one half.

        Under per_graph this is N* divided by the graph's weight. It is NaN where the belief starts above one half.
        """
        rows = self.examples[[*self._mixture_columns, "graph"]].drop_duplicates()
        rows = rows.sort_values(list(rows.columns), ignore_index=True)
        return rows.assign(
            transition=self.model.build_inputs(rows.assign(length=1)).compute_transition(self._parameter_vector)
        )

    def predict(self, curves: pd.DataFrame) -> Float[np.ndarray, " row"]:
        """Predict the accuracy of each row.

        Args:
            curves: A table with the mixture columns, `graph` and `length`.

        Returns:
            The fitted accuracies, in row order.

        Raises:
            ValueError: If a column is missing, or a graph was not fitted.
        """
        return self.model.build_inputs(
            validate_curves(curves, list(self.model.complexity), observed=False)
        ).predict_accuracy(self._parameter_vector)

    def summary(self) -> str:
        return f"{self.finding.format_opening(VERDICT_SUBJECT)} {self._describe_fit()}"

    def _describe_fit(self) -> str:
        errors = ", ".join(f"{row.mse:.4f} ({row.split})" for row in self.errors.itertuples())
        if "walk" in self.examples:
            sentences = [f"The {self.model.name} model's mean squared errors by split are {errors}."]
        else:
            sentences = [
                f"The {self.model.name} model has a mean squared error of {self.mse:.4f}. The rows have no walk ids, "
                f"so all {len(self.examples):,} were fitted and are treated as independent."
            ]
        if not self.rises:
            return f"{sentences[0]} It does no better than a constant, so its parameters should not be interpreted."
        if self.lambda_interval is not None:
            sentences.append(self._describe_lambda(*self.lambda_interval))
        priors = self.priors
        log_odds = " and ".join(f"{row.log_odds:.3g} for the {row.graph}" for row in priors.itertuples())
        caveat = "" if priors["identified"].all() else ", but they are not identified"
        sentences.append(f"The fitted prior log-odds are {log_odds}{caveat}.")
        if self.not_identified:
            sentences.append(f"These parameters are not identified: {', '.join(self.not_identified)}.")
        if not self.converged:
            sentences.append("The optimizer stopped before it converged.")
        return " ".join(sentences)

    def details(self) -> dict[str, pd.DataFrame]:
        return {"Priors": self.priors, "Error by split": self.errors, "Transition points, in words": self.transitions}

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot the observed means as dots, and the fitted curves as lines.

        Args:
            ax: One axes for each graph. By default, a new figure.

        Returns:
            The figure.
        """
        rows = self.examples
        lengths = np.geomspace(max(rows["length"].min(), 1), rows["length"].max(), 100)
        graphs = [graph for graph in self.model.complexity if (rows["graph"] == graph).any()]
        figure, all_axes = draw.create_figure(len(graphs), ax=ax, height=4)
        for axes, graph in zip(all_axes, graphs, strict=True):
            for label, color, graph_rows in iterate_mixtures(rows, self._mixture_columns, graph):
                means = graph_rows.groupby("length")["accuracy"].mean()
                fitted = self.predict(graph_rows.iloc[[0] * len(lengths)].assign(length=lengths))
                axes.plot(means.index, means, "o", color=color, markersize=draw.get_marker_size(0.5), alpha=0.6)
                axes.plot(lengths, fitted, color=color, label=draw.wrap_label(label or "Fit"))
            label_hit_axes(axes, graph)
        add_legend(*all_axes, title=draw.wrap_label(f"Dots: observed. Lines: {self.model.name}", 40))
        return figure

    @property
    def _training_rows(self) -> pd.DataFrame:
        return self.examples[self.examples["split"] == "train"]

    @property
    def _mixture_columns(self) -> list[str]:
        return get_mixture_columns(self.examples, list(self.model.complexity))

    @property
    def _parameter_vector(self) -> Parameters:
        return np.array(list(self.params.values()))

    def _compute_deviance(self, mse: float) -> float:
        # Errors below the floor are rounding error, and must not decide a comparison.
        return len(self._training_rows) * float(np.log(2 * np.pi * max(mse, 1e-20)) + 1)

    @property
    def _is_lambda_bounded(self) -> bool:
        limit = self.table.set_index("parameter").loc["lambda", "upper_bound"]
        return self.lambda_interval is not None and max(map(abs, self.lambda_interval)) < limit

    def _describe_lambda(self, low: float, high: float) -> str:
        preference = f"the prior favors the {'simpler' if low > 0 else 'more complex'} graph"
        if not self._is_lambda_bounded:
            if low <= 0 <= high:
                return "The interval of lambda reaches a bound of the search."
            return (
                f"The size of lambda is not identified, but it is beyond {low if low > 0 else high:.3g}: {preference}."
            )
        if low <= 0 <= high:
            preference = "the curves do not show a preference for simple graphs"
        estimate = format_estimate(self.params["lambda"], low, high, ".3g")
        return f"The estimate of lambda, per bit, is {estimate}: {preference}."
