"""The base class of the results of edit, steering and variant sweeps."""

from dataclasses import dataclass

import pandas as pd

from tl_probing.experiments.interventions.controlled.selection import Constraints, select_best
from tl_probing.experiments.interventions.controlled.selection_result import BestVariant
from tl_probing.experiments.interventions.controlled.summary import describe_reported_change, select_reported_row
from tl_probing.experiments.interventions.effects import POOLED_EFFECT_COLUMNS, Gap
from tl_probing.experiments.interventions.metric_result import MetricResult
from tl_probing.results.result import format_estimate


@dataclass(eq=False, repr=False)
class ControlledSweep(MetricResult):
    """The tables of a sweep with controls. `EditSweep` describes them."""

    draws: pd.DataFrame
    prompts: pd.DataFrame

    def select_best(
        self,
        metric: str | None = None,
        *,
        constraints: Constraints | None = None,
        maximize: bool = True,
        selection_fraction: float = 0.5,
        seed: int = 0,
    ) -> BestVariant:
        """Select the best variant or cell on some groups of prompts, and evaluate it on the others.

        Each control draw undergoes the same selection, so the best of many arbitrary edits is not an effect.

        Args:
            metric: The key of the metric to optimize. Omit it if the sweep has one metric.
            constraints: By metric key, an upper limit on the mean value, or `(lower, upper)` with None for no limit.
            maximize: Select the largest increase of `metric`. If false, select the largest decrease.
            selection_fraction: The fraction of the groups on which to select.
            seed: The random seed of the split.

        Returns:
            A result whose `variant` and `choice` identify the selection, and whose `table` holds its held-out values.

        Raises:
            ValueError: If a key is not one of the sweep's metrics, there are fewer than 2 groups, or no candidate
                satisfies the constraints.
        """
        return select_best(
            self.examples,
            self.prompts,
            self.provenance,
            metric,
            constraints=constraints,
            maximize=maximize,
            selection_fraction=selection_fraction,
            seed=seed,
        )

    def _summarize_metric(self, subject: str) -> str:
        row, verdict = select_reported_row(self.table)
        change = describe_reported_change(row, self.table, self.draws, self.provenance["metric"])
        text = f"{verdict.format_opening(subject)} {change}"
        if row["change"] == 0 or (gap := self._compute_gap()) is None:
            return text
        if gap.may_be_zero:
            return (
                f"{text} There is no normalized effect, because the model does not separate the prompts from their "
                f"targets: the gap is {gap.format_estimate()}."
            )
        mean, low, high = row[list(POOLED_EFFECT_COLUMNS)]
        return f"{text} The normalized effect is {format_estimate(mean, low, high, '.2f')}, where 1 is the target."

    def _compute_gap(self) -> Gap | None:
        has_target = "target" in self.examples
        return Gap.from_examples(self.examples, self.prompts, "baseline", "target") if has_target else None

    def _get_plotted_measure(self) -> tuple[str, str]:
        """Return the key of `MEASURE_COLUMNS` that the figure shows, and its axis label."""
        gap = self._compute_gap()
        if gap is None or gap.may_be_zero:
            return "change", f"Change in {self.provenance['metric']}"
        return "pooled_effect", f"Normalized effect on {self.provenance['metric']}"
