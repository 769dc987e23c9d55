"""The result of selecting a sweep's best variant."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
lazy from matplotlib.axes import Axes

from tl_probing.experiments.interventions.cells import describe_cell
from tl_probing.experiments.interventions.controlled.comparison import decide_cell_verdicts
from tl_probing.experiments.interventions.controlled.plots import plot_variants
from tl_probing.experiments.interventions.controlled.summary import describe_edit, format_change
from tl_probing.experiments.interventions.metric_result import MetricResult
from tl_probing.results.result import format_estimate
lazy from tl_probing.results.cell_plots import AxesLayout, get_row_layout


@dataclass(eq=False, repr=False)
class BestVariant(MetricResult, kind="best variant"):
    """The result of a sweep's `select_best`. `plot` takes one axes for each metric, and draws the held-out change.

    Attributes:
        table: The sweep's columns for the selected candidate, computed on the held-out prompts only. Each draw of a
            control is the candidate that the same selection picks among that draw's controls, or no edit if none of
            them satisfies the constraints.
        examples: A row for each metric, draw and held-out prompt.
        provenance: That of the sweep, with the arguments of `select_best` under "selection".
        draws: The held-out means of each draw.
        prompts: The sweep's prompts, with a `split` column: "selection" or "held out".
        candidates: Every candidate's mean `value` and `change` on the selection prompts, and whether it
            `is_feasible` under the constraints. The selected candidate's are biased by the selection.
        choice: The selected candidate's keys: its "variant", or its "site", "position", "strength" and any "head".
    """

    title = "Does the selected variant have an effect on held-out prompts?"

    draws: pd.DataFrame
    prompts: pd.DataFrame
    candidates: pd.DataFrame
    choice: dict[str, Any]

    @property
    def variant(self) -> str:
        """The name of the selected variant. For an edit or steering sweep, a description of the selected cell."""
        return self.choice["variant"] if "variant" in self.choice else describe_cell(self.choice)

    def summary(self) -> str:
        """State the held-out verdict on the optimized metric, the selection, and whether each constraint holds.

        Returns:
            A few sentences of plain text.
        """
        parts = sorted(self._split_by_metric(), key=lambda part: not part._is_objective())
        opening, *others = (part._summarize_metric(f"on {part.provenance['metric']}") for part in parts)
        candidates = self.candidates.drop_duplicates(list(self.choice))
        counts = self.prompts["split"].value_counts()
        pool = "the only candidate" if len(candidates) == 1 else f"selected from {len(candidates)} candidates"
        if self.provenance["selection"]["constraints"] and len(candidates) > 1:
            pool += f", of which {candidates['is_feasible'].sum()} satisfied the constraints"
        selection = (
            f"It was {pool}. The selection used {counts['selection']} prompts and held out {counts['held out']}."
        )
        return " ".join([opening, selection, *others])

    def details(self) -> dict[str, pd.DataFrame]:
        """Return the candidates, for a report.

        Returns:
            The table, by heading.
        """
        return {"Candidates on the selection prompts": self.candidates}

    def _is_objective(self) -> bool:
        return self.provenance["selection"]["metric"] in (None, self.provenance["metric"])

    def _summarize_metric(self, subject: str) -> str:
        name, settings, row = self.provenance["metric"], self.provenance["selection"], self.table.iloc[0]
        value = format_estimate(row["value"], row["ci_low"], row["ci_high"], ".3g")
        if name in settings["constraints"]:
            lower, upper = settings["constraints"][name]
            is_violated = (lower is not None and row["value"] < lower) or (upper is not None and row["value"] > upper)
            value += f", which {'violates' if is_violated else 'satisfies'} its constraint"
        if not self._is_objective():
            return f"The held-out mean {name} is {value}."
        verdict = decide_cell_verdicts(self.table, 1 if settings["maximize"] else -1)[0]
        return (
            f"{verdict.format_opening(subject)} The best candidate is {describe_edit(self.choice)}. On the held-out "
            f"prompts, it changes the mean {name} by {format_change(row)}, to {value}."
        )

    def _get_layout(self) -> AxesLayout:
        return get_row_layout(1)

    def _plot_metric(self, all_axes: list[Axes]) -> None:
        table, draws = (rows.assign(variant=self.variant) for rows in (self.table, self.draws))
        plot_variants(all_axes[0], table, draws, "change", f"Held-out change in {self.provenance['metric']}")
