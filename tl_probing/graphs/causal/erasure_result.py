"""The result of `probe_and_erase`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.erasers.eraser import Eraser
from tl_probing.experiments.erasure.check import ErasureCheck
from tl_probing.experiments.interventions.controlled.plots import plot_controls
from tl_probing.experiments.probing.result import ProbeSweep
from tl_probing.graphs.causal.verdicts import drop_output_sites, select_expected_row
from tl_probing.graphs.task.pairs import PairsDescription
from tl_probing.results.result import Result, format_estimate
from tl_probing.results.verdicts import CANNOT_TELL, Verdict
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend

# Sampling error always leaves some signal, so a site is erased if a new probe clearly keeps less than this fraction
# of its gain over chance.
_MAX_REMAINING_FRACTION = 0.25


@dataclass(eq=False, repr=False)
class FamilyErasure(Result, kind="family erasure"):
    """The contrast in favor of a prompt's true graph under each site's eraser, in the columns of an `EditSweep`.

    The `verdict` of a site is "cannot tell" unless it `is_erased`.

    Attributes:
        examples: The clean prompts come first, then the corrupt ones in the same order.
        draws: The means of each control draw.
        probes: The accuracy of a probe for the graph at each site, on held-out walks.
        check: The accuracy of a new probe after LEACE, at the site that the summary reports.
        erasers: The eraser of each site.
    """

    title = "Is the graph decodable, and does erasing it change the prediction?"
    definitions: ClassVar[Mapping[str, str]] = {
        "Probe": "A linear classifier of a context's graph, from one word's activation.",
        "LEACE": "The smallest linear edit after which the graphs' mean activations coincide at each word.",
        "Erased": "On other walks, a new probe keeps clearly less than a quarter of its gain over chance. Otherwise "
        "the erasure is incomplete, and the change in the contrast is not interpreted.",
        "Contrast": "The mean logit of the last word's neighbors in the walk's true graph minus that in the other.",
        "Controls": "Random changes of the same size, and erasers fitted on shuffled labels. Each draw is represented "
        "by its largest change at any site.",
    }

    draws: pd.DataFrame
    probes: ProbeSweep
    check: ErasureCheck
    erasers: dict[str, Eraser]

    def summary(self) -> str:
        best = self.probes.best
        intact, erased = (self.check.table.set_index("condition").loc[name] for name in ("intact", "erased"))
        row, verdict = select_erasure_row(self.table, self.provenance.get("output_site"))
        pairs = PairsDescription(**self.provenance["pairs"])
        change = format_estimate(row["change"], row["change_low"], row["change_high"], "+.2g")
        remaining = format_estimate(erased["accuracy"], erased["ci_low"], erased["ci_high"], ".0%")
        if not is_erased(self.check):
            outcome = "The erasure is not shown to be complete, so fit it on more walks."
        elif erased["ci_low"] > erased["majority"]:
            outcome = "The graph counts as erased, although a small part of it is still decodable."
        else:
            outcome = "The graph counts as erased."
        changes = self._leace_rows["change"]
        change_range = (
            f" Over the {len(changes)} sites, the changes range from {changes.min():+.2g} to {changes.max():+.2g}."
        )
        return (
            f"{verdict.format_opening(f'of erasing the graph ({pairs.clean} or {pairs.corrupt}) on the prediction')} "
            f"The contrast in favor of a prompt's true graph is {self.examples['baseline'].mean():.2f}, and LEACE at "
            f"{row['site']} changes it by {change}.{change_range if len(changes) > 1 else ''} "
            f"At {self.check.site}, a new probe has an accuracy of {intact['accuracy']:.0%} before the erasure and "
            f"{remaining} after it, where chance is {erased['majority']:.0%}. {outcome} "
            f"Without erasure, the best probe is at {self.probes.best_site}. Its accuracy on held-out walks is "
            f"{format_estimate(best['accuracy'], best['ci_low'], best['ci_high'], '.0%')}, and its selectivity "
            f"against shuffled labels is {100 * best['selectivity']:.0f} percentage points."
        )

    def details(self) -> dict[str, pd.DataFrame]:
        return {"Probes by site": self.probes.table, "A new probe after LEACE": self.check.table}

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot the probes' accuracy and the change in the contrast, by site.

        Args:
            ax: Two axes to draw on. By default, a new figure.

        Returns:
            The figure.
        """
        figure, (probe_axes, erasure_axes) = draw.create_figure(2, ax=ax, width=5.5)
        probes = self.probes.table
        leace_rows = self._leace_rows
        x = draw.set_site_axis(probe_axes, list(probes["site"]))
        curves = [
            draw.AccuracyCurve("The graph", x, probes[["accuracy", "ci_low", "ci_high"]], draw.get_color(0)),
            draw.AccuracyCurve(
                "Shuffled labels", x, probes[["control_accuracy", "control_low", "control_high"]], draw.get_color(1)
            ),
        ]
        if "probe_after" in leace_rows:
            erased_x = pd.Series(x, index=probes["site"])[leace_rows["site"]]
            remaining = leace_rows[["probe_after", "probe_low", "probe_high"]]
            curves.append(draw.AccuracyCurve("The graph, after LEACE", erased_x, remaining, draw.get_color(2)))
        draw.plot_accuracy(probe_axes, curves, ylabel="Held-out probe accuracy")

        x_by_site = pd.Series(draw.set_site_axis(erasure_axes, list(leace_rows["site"])), index=leace_rows["site"])
        plot_controls(erasure_axes, self.draws, "site", x_by_site, "change")
        draw.plot_curve(
            erasure_axes, x_by_site, leace_rows[["change", "change_low", "change_high"]], draw.get_color(0), "LEACE"
        )
        erasure_axes.set_ylabel("Change in the contrast")
        for axes in (probe_axes, erasure_axes):
            add_legend(axes)
        return figure

    @property
    def _leace_rows(self) -> pd.DataFrame:
        return self.table[self.table["condition"] == "real"]


def is_erased(check: ErasureCheck) -> bool:
    """Return whether the graph was decodable, and the upper bound of the gain that remains is below the margin."""
    intact, erased = (check.table.set_index("condition").loc[name] for name in ("intact", "erased"))
    # Chance is a constant, as both graphs have equally many walks. The paired `gain` would add the labels' variance.
    chance = erased["majority"]
    margin = _MAX_REMAINING_FRACTION * (intact["accuracy"] - chance)
    return bool(intact["ci_low"] > chance and erased["ci_high"] - chance < margin)


def add_completeness(table: pd.DataFrame, checks: Mapping[str, ErasureCheck]) -> pd.DataFrame:
    """Add each site's check to its real row, and withdraw the verdicts of the sites that are not erased."""
    real = table[table["condition"] == "real"]
    rows = []
    for site in real["site"]:
        accuracy = checks[site].table.set_index("condition")[["accuracy", "ci_low", "ci_high"]]
        rows.append([accuracy.loc["intact", "accuracy"], *accuracy.loc["erased"], is_erased(checks[site])])
    columns = ["probe_before", "probe_after", "probe_low", "probe_high", "is_erased"]
    table = table.join(pd.DataFrame(rows, real.index, columns).astype({"is_erased": float}))
    table["is_erased"] = table["is_erased"] == 1
    table.loc[(table["condition"] == "real") & ~table["is_erased"], "verdict"] = CANNOT_TELL
    return table


def select_erasure_row(table: pd.DataFrame, output_site: str | None) -> tuple[pd.Series, Verdict]:
    """Return the row to report and its verdict. Only an erased site below `output_site` can support a claim."""
    if "is_erased" not in table:
        return select_expected_row(table, -1)[0], Verdict(CANNOT_TELL, "the saved result did not check its erasers")
    inner = drop_output_sites(table, output_site)
    if inner.empty:
        reason = "at the last layer's output the erasure removes the contrast by construction"
        return select_expected_row(table, -1)[0], Verdict(CANNOT_TELL, reason)
    if not inner["is_erased"].any():
        reason = "no site below the output is shown to be both decodable and erased"
        return select_expected_row(inner, -1)[0], Verdict(CANNOT_TELL, reason)
    return select_expected_row(inner[inner["site"].isin(inner.loc[inner["is_erased"], "site"])], -1)
