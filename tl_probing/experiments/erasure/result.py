"""`Amnesic`: the result of amnesic probing."""

from dataclasses import dataclass

import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.erasers.eraser import Eraser
from tl_probing.experiments.erasure.methods import Method, as_erasure_method
from tl_probing.experiments.erasure.verdict import DIRECTION_BY_EXPECTED_CHANGE, format_conclusion
from tl_probing.experiments.interventions.metric_result import restrict_to_metric
from tl_probing.results.result import Result
lazy from tl_probing.experiments.erasure.figures import draw_amnesic, draw_reliability
lazy from tl_probing.results.figures import UserAxes, create_figure


@dataclass(eq=False, repr=False)
class Amnesic(Result, kind="amnesic"):
    """The result of `amnesic`, with a table row for each run: a `site`, `method`, `seed` and `held_out` set.

    `rank`, `relative_change` and `converged` describe the eraser. `change` is the mean change of the metric from
    `intact` over `n_texts` texts, with a 95% interval over held-out groups (`ci_low`, `ci_high`). `random`, `noise`
    and `shuffled` are the controls' mean changes. `restored` is the change with the label restored, `permuted` that
    with another token's label, and `recovery` the fraction of `change` that restoring undoes. `p_adjusted` is the
    largest p-value of the four comparisons, adjusted for the number of sites. `verdict` is "effect", "no clear
    effect" or "cannot tell", and `exceeds_controls` is whether it is "effect". `majority`,
    `linear_before`, `linear_after`, `mlp_before`, `mlp_after`, `completeness`, `selectivity` and `reliability` are
    probe scores. `examples` has each text's metric under every condition. With a dict of named metrics, every table
    but `probes` also has a `metric` column.

    Attributes:
        effects: Each condition's change, and the erasure's `excess` over it, with intervals and p-values.
        by_class: `effects` for each class.
        draws: The change under each draw of each control.
        probes: Probe accuracy before and after erasure, for the label and each property to retain.
        erasers: The evaluated erasers, by site, method name and seed.
    """

    title = "Does the model use it?"

    effects: pd.DataFrame
    by_class: pd.DataFrame
    draws: pd.DataFrame
    probes: pd.DataFrame
    erasers: dict[tuple[str, str, int], Eraser]

    @property
    def conclusions(self) -> dict[str, str]:
        """The verdict and its evidence for each site, with a line for each metric."""
        if "metric" in self.table:
            parts = [self.select_metric(name).conclusions for name in self.table["metric"].unique()]
            return {site: "\n".join(part[site] for part in parts) for site in parts[0]}
        direction = DIRECTION_BY_EXPECTED_CHANGE[self.provenance.get("expected_change", "either")]
        return {
            str(site): format_conclusion(runs, self.effects, self.probes, self.provenance["metric"], direction)
            for site, runs in self.table.groupby("site", sort=False)
        }

    def select_metric(self, name: str) -> Amnesic:
        """Return the result for one entry of a dict of named metrics.

        Args:
            name: The metric's key.

        Returns:
            A result whose tables have that metric's rows, and no `metric` column.

        Raises:
            ValueError: If the result has no metric with this key.
        """
        return restrict_to_metric(self, name, ["expected_change"])

    def eraser(self, site: str, method: str | Method | None = None, seed: int | None = None) -> Eraser:
        """Return the eraser of one run.

        Args:
            site: The site, as the table spells it.
            method: A method's name or function. By default the first method.
            seed: By default the first seed.

        Returns:
            The eraser that was evaluated.

        Raises:
            ValueError: If there is no such run.
        """
        _, first_method, first_seed = next(iter(self.erasers))
        method_name = as_erasure_method(method).name if callable(method) else method or first_method
        key = (site, method_name, first_seed if seed is None else seed)
        if key not in self.erasers:
            raise ValueError(
                f"No eraser was fitted for {key}. The fitted ones are {', '.join(map(str, self.erasers))}."
            )
        return self.erasers[key]

    def summary(self) -> str:
        """Summarize the result.

        Returns:
            The `conclusions`, one on each line.
        """
        return "\n".join(self.conclusions.values())

    def details(self) -> dict[str, pd.DataFrame]:
        """List the additional tables of the report.

        Returns:
            The effects, the probe scores and the change by class, by heading.
        """
        erased = self.by_class[self.by_class["condition"] == "erased"].dropna(axis=1, how="all")
        return {
            "Erasure against each control": self.effects,
            "Probe accuracy before and after erasure": self.probes,
            "The change by class": erased.drop(columns=["condition", "exceeded"], errors="ignore"),
        }

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot the effect against its controls, the probe accuracies, and completeness against selectivity.

        Args:
            ax: One axes, which gets the effect of the first method on the first metric and held-out set. Or one for
                each metric, method and held-out set, one for the probes and, if a property was retained, one for the
                reliability.

        Returns:
            A matplotlib figure.

        Raises:
            ValueError: If `ax` has another number of axes.
        """
        return draw_amnesic(self.table, self.effects, self.draws, self.provenance["metric"], ax)

    def plot_reliability(self, ax: UserAxes = None) -> Figure:
        """Plot completeness against selectivity, with a point for each run.

        Args:
            ax: One axes to draw on. By default, a new figure.

        Returns:
            A matplotlib figure.

        Raises:
            ValueError: If no property was retained, so that selectivity was not measured.
        """
        if self.table["selectivity"].isna().all():
            raise ValueError("Selectivity was not measured, because amnesic had no property in retain.")
        figure, (axes,) = create_figure(ax=ax, width=4.5, height=4)
        draw_reliability(axes, self.table)
        return figure
