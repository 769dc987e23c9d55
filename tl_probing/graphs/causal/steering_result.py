"""The result of `steer_graphs`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.experiments.interventions.controlled.plots import plot_controls
from tl_probing.experiments.interventions.effects import POOLED_EFFECT_COLUMNS, Gap
from tl_probing.graphs.causal.verdicts import NO_GAP, select_expected_row
from tl_probing.hooks.steer import SteeringVector
from tl_probing.results.result import Result, format_estimate
from tl_probing.results.verdicts import Verdict
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend

_EFFECT_COLUMNS = list(POOLED_EFFECT_COLUMNS)


@dataclass(eq=False, repr=False)
class GraphSteering(Result, kind="graph steering"):
    """The columns of an `EditSweep`, for each graph that prompts were steered `toward`.

    `effect` runs from a prompt's unsteered graph contrast (0) to that of the other prompt of its pair (1). One pair
    with a small gap can dominate its mean, so the summary and the figure show `pooled_effect`, the ratio of the means.

    Attributes:
        draws: The means of each control draw.
        vectors: For each site, the clean graph's mean minus the corrupt graph's.
    """

    title = "Does the difference between the graphs steer the model?"
    definitions: ClassVar[Mapping[str, str]] = {
        "Steering": "Adding the difference between two graphs' mean activations, times a strength, to the last word.",
        "Gap": "The change in the graph contrast from a walk on one graph to its paired walk on the other.",
        "Controls": "Random vectors, and differences under shuffled labels, at the same norm. Each draw is "
        "represented by its largest change at any site and strength.",
    }

    draws: pd.DataFrame
    vectors: dict[str, SteeringVector]

    def summary(self) -> str:
        labels, evidence = [], []
        for toward, table in self.table.groupby("toward", sort=False):
            pairs = self.examples[self.examples["toward"] == toward].drop_duplicates("example")
            gap = Gap.from_values((pairs["target"] - pairs["baseline"]).to_numpy(), pairs["example"].to_numpy())
            if gap.may_be_zero:
                return NO_GAP.format_opening("of steering")
            row, verdict = self._select_reported_row(toward)
            labels.append(verdict.format_label(f"of steering toward the {toward}"))
            mean, low, high = row[_EFFECT_COLUMNS]
            evidence.append(
                f"Toward the {toward}, {verdict.reason}. Strength {row['strength']:g} at {row['site']} closes "
                f"{format_estimate(mean, low, high, 'z.2f')} of the mean gap."
            )
            effects = _select_positive_strengths(table[table["condition"] == "real"])["pooled_effect"]
            if len(effects) > 1:
                evidence.append(
                    f"This setting was selected from {len(effects)}, whose fractions range from {effects.min():z.2f} "
                    f"to {effects.max():z.2f}."
                )
        # A report's conclusions show only the first sentence, so it must give the verdicts of both directions.
        opening = "; ".join(labels)
        scope = "The intervals do not include the sampling variance of the steering vectors."
        return " ".join([f"{opening[0].upper()}{opening[1:]}.", *evidence, scope])

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot the effect by site at the best strength, and by strength at the best site.

        Args:
            ax: Four axes: those two for each direction. By default, a new figure.

        Returns:
            The figure.
        """
        directions = list(self.draws.groupby("toward", sort=False))
        figure, all_axes = draw.create_figure(2 * len(directions), ax=ax, width=5.5, height=3.2, columns=2)
        for row, (toward, draws) in enumerate(directions):
            vector_rows = self._select_vector_rows(toward)
            best, _ = self._select_reported_row(toward)
            for axes, varied, fixed in zip(
                all_axes[2 * row :], ("site", "strength"), ("strength", "site"), strict=False
            ):
                selected = vector_rows[vector_rows[fixed] == best[fixed]]
                axes.set(xlabel="Strength", ylabel="Fraction of the\ngap closed")
                x = (
                    draw.set_site_axis(axes, list(selected["site"]))
                    if varied == "site"
                    else selected["strength"].to_numpy()
                )
                plot_controls(
                    axes, draws[draws[fixed] == best[fixed]], varied, pd.Series(x, selected[varied]), "pooled_effect"
                )
                draw.plot_curve(axes, x, selected[_EFFECT_COLUMNS], draw.get_color(0), "The graphs' difference")
                title = f"Toward the {draw.shorten_name(toward)}, {fixed} {best[fixed]}"
                draw.set_title(axes, title)
        add_legend(*all_axes)
        return figure

    def _select_vector_rows(self, toward: str) -> pd.DataFrame:
        return self.table[(self.table["toward"] == toward) & (self.table["condition"] == "real")]

    def _select_reported_row(self, toward: str) -> tuple[pd.Series, Verdict]:
        table = _select_positive_strengths(self.table[self.table["toward"] == toward])
        return select_expected_row(table, 1 if toward == self.provenance["pairs"]["clean"] else -1)


def _select_positive_strengths(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop non-positive strengths, if others exist: an effect of the opposite vector is no evidence for this one."""
    return rows[rows["strength"] > 0] if rows["strength"].max() > 0 else rows
