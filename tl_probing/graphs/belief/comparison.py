"""Comparison of belief models by information criteria and held-out error."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.graphs.belief.result import VERDICT_SUBJECT, BeliefFit
from tl_probing.results.result import Result
from tl_probing.results.verdicts import Verdict
lazy from tl_probing.results.figures import UserAxes

_MIN_AIC_DIFFERENCE = 2


@dataclass(eq=False, repr=False)
class BeliefComparison(Result, kind="belief comparison"):
    """Belief models fitted to the same rows.

    Attributes:
        table: A row for each model, lowest AIC first, with its BIC and its error on each split.
        fits: Each model's fit, by name, in the same order.
    """

    title = "Which belief model fits best?"
    definitions: ClassVar[dict[str, str]] = BeliefFit.definitions

    fits: dict[str, BeliefFit]

    @classmethod
    def _from_fits(cls, fits: Sequence[BeliefFit]) -> BeliefComparison:
        ranked: dict[str, BeliefFit] = {fit.model.name: fit for fit in sorted(fits, key=lambda fit: fit.aic)}
        table = pd.DataFrame(
            {"model": name, "n_parameters": len(fit.params), "aic": fit.aic, "bic": fit.bic}
            | {f"{row.split}_mse": row.mse for row in fit.errors.itertuples()}
            for name, fit in ranked.items()
        )
        examples = pd.concat([fit.examples.assign(model=name) for name, fit in ranked.items()], ignore_index=True)
        return cls(table, examples, {name: fit.provenance for name, fit in ranked.items()}, ranked)

    @property
    def best(self) -> BeliefFit:
        """The fit with the lowest AIC."""
        return next(iter(self.fits.values()))

    @property
    def finding(self) -> Verdict:
        """Whether a graph's complexity changes its prior, in the fit with the lowest AIC."""
        return self.best.finding

    def summary(self) -> str:
        opening = self.finding.format_opening(VERDICT_SUBJECT)
        if not any(fit.rises for fit in self.fits.values()):
            return f"{opening} No belief model does better than a constant, so there is nothing to compare."
        table = self.table.set_index("model")
        first, second = table.index[:2]
        gap = table["aic"].iloc[1] - table["aic"].iloc[0]
        caveat = ", which is too small a difference to choose between them" if gap < _MIN_AIC_DIFFERENCE else ""
        criteria = {"bic": "BIC", "validation_mse": "the validation error"}
        preferences = [f"{name} prefers {table[key].idxmin()}" for key, name in criteria.items() if key in table]
        ranking = f"AIC prefers {first} to {second} by {gap:.1f}{caveat}. {', and '.join(preferences)}."
        return f"{opening} {ranking} {self.best._describe_fit()}"

    def details(self) -> dict[str, pd.DataFrame]:
        return {f"Parameters of {name}": fit.table for name, fit in self.fits.items()} | self.best.details()

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot the curves of the model with the lowest AIC.

        Args:
            ax: One axes for each graph. By default, a new figure.

        Returns:
            The figure.
        """
        return self.best.plot(ax)
