"""The result of a patching sweep."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
lazy from matplotlib.axes import Axes

from tl_probing.experiments.interventions.cells import describe_cell
from tl_probing.experiments.interventions.controlled.comparison import OUTDATED_RESULT
from tl_probing.experiments.interventions.effects import (
    POOLED_EFFECT_COLUMNS,
    Effects,
    Gap,
    build_pooled_columns,
    is_binary,
)
from tl_probing.experiments.interventions.metric_result import MetricResult
from tl_probing.results.intervals import (
    build_interval_columns,
    compute_accuracy_gap_interval,
    compute_mean_interval,
    compute_nanmean,
)
from tl_probing.results.result import format_estimate
from tl_probing.results.verdicts import CANNOT_TELL, EFFECT, Verdict, decide_verdict
lazy from tl_probing.results.cell_plots import AxesLayout, get_cell_layout, plot_cells

_CHANGE_COLUMNS = ("change", "change_low", "change_high")


def build_patch_columns(
    values: Float[np.ndarray, "cell example"],
    start: Float[np.ndarray, " example"],
    goal: Float[np.ndarray, " example"],
    effects: Effects,
    groups: Int[np.ndarray, " example"],
) -> dict[str, Any]:
    """Return the columns of `PatchSweep.table` that follow the cell's keys."""
    changes = values - start
    mean_changes = compute_nanmean(changes)
    # If an accuracy changes by 1 in each of a few pairs, Student's interval has zero width.
    is_proportion = all(map(is_binary, (start, goal, values)))
    compute_interval = compute_accuracy_gap_interval if is_proportion else compute_mean_interval
    low, high = compute_interval(changes, groups, comparison_count=_count_comparisons(mean_changes))
    gap = Gap.from_values(goal - start, groups)
    return {
        "value": compute_nanmean(values),
        **build_interval_columns({("effect", "ci_low", "ci_high"): effects.values}, groups),
        **build_pooled_columns(changes, goal - start, groups, effects.min_gap),
        **dict(zip(_CHANGE_COLUMNS, (mean_changes, *compute_interval(changes, groups)), strict=True)),
        "adjusted_low": low,
        "adjusted_high": high,
        "verdict": [_decide_cell_verdict(*bounds, gap).label for bounds in zip(low, high, strict=True)],
        "n": (~np.isnan(effects.values)).sum(axis=1),
        "n_unusable": (~np.isnan(values) & ~effects.usable).sum(axis=1),
    }


def _count_comparisons(mean_changes: Float[np.ndarray, " cell"]) -> int:
    """Count the cells that could be a false positive. A patch inside a shared prefix changes exactly nothing."""
    return max(int(np.count_nonzero(mean_changes)), 1)


def _decide_cell_verdict(low: float, high: float, gap: Gap, comparison_count: int = 1) -> Verdict:
    if gap.may_be_zero:
        return Verdict(CANNOT_TELL, "the model does not separate the prompts")
    return decide_verdict(low, high, direction=0, comparison_count=comparison_count)


@dataclass(eq=False, repr=False)
class PatchSweep(MetricResult, kind="patch sweep"):
    """The result of `patch_sweep`.

    `plot` draws the pooled effect, or the change in the metric if the model does not separate the prompts: a curve
    over layers in one axes, or for each site pattern a heat map of layers by tokens or heads, or a point for each
    dimension. Named sets of heads are bars in one axes. With a dict of metrics, `table` and `examples` have a `metric`
    column, and each metric has its own axes.

    Attributes:
        table: A row for each cell. `value` is the mean metric. `pooled_effect`, which the summary and the figure show,
            is the mean `change` over the mean gap: 0 is the unpatched run and 1 is the source run. `effect` is the
            mean of the pairs' own ratios, over the `n` pairs whose gap exceeds `min_gap`; `n_unusable` counts the
            others. Each has a 95% interval. `adjusted_low` and `adjusted_high` bound `change` in all cells at once,
            and decide the `verdict`: "effect", "no clear effect" or "cannot tell".
        examples: A row for each cell and pair.
        provenance: The model, the metric and the settings.
        prompts: The prompts, by example.
        tokens: The longest clean prompt's token at each position, for `pos="each"`.
    """

    title = "Which activations account for the difference between the prompts?"

    prompts: pd.DataFrame
    tokens: dict[int, str]

    def _summarize_metric(self, subject: str) -> str:
        table, gap = self.table, self._compute_gap()
        largest = table.iloc[self._get_magnitudes().argmax()]
        has_effect = (table["verdict"] == EFFECT).to_numpy() if "verdict" in table else np.zeros(len(table), bool)
        reported = table[has_effect].iloc[self._get_magnitudes()[has_effect].argmax()] if has_effect.any() else largest
        verdict = OUTDATED_RESULT
        if "verdict" in table:
            comparison_count = _count_comparisons(table["change"].to_numpy())
            verdict = _decide_cell_verdict(reported["adjusted_low"], reported["adjusted_high"], gap, comparison_count)
        if verdict.is_effect:
            cells = f"in {has_effect.sum()} of {len(table)} cells" if len(table) > 1 else ""
            subject = " ".join(filter(None, ["of patching", subject, cells]))
        pairs = self.examples.drop_duplicates("example")
        sentences = [
            verdict.format_opening(subject),
            f"The mean {self.provenance['metric']} is {pairs['clean'].mean():.3g} on the clean prompts and "
            f"{pairs['corrupt'].mean():.3g} on the corrupt ones, a gap of {gap.format_estimate()}.",
        ]
        if self._is_normalized(gap):
            opening = f"Among {len(table)} cells, the effect is largest at" if len(table) > 1 else "The only cell is"
            sentences.append(f"{opening} {self._format_effect(largest)}.")
            if reported.name != largest.name:
                effect = self._format_effect(reported)
                sentences.append(f"That effect is not significant. The largest significant one is at {effect}.")
            if unusable_count := int((~pairs["usable"]).sum()):
                sentences.append(
                    f"The `effect` column omits {unusable_count} of {len(pairs)} pairs, whose gap is at most `min_gap`."
                )
        if len(pairs) < len(self.prompts):
            sentences.append("The metric returned one value for all prompts.")
        return " ".join(sentences)

    def _get_layout(self) -> AxesLayout:
        return get_cell_layout(self.table)

    def _plot_metric(self, all_axes: list[Axes]) -> None:
        if self._is_normalized(self._compute_gap()):
            columns = POOLED_EFFECT_COLUMNS
            participle = "restored" if self.provenance["direction"] == "restore" else "destroyed"
            label = f"Fraction of the {self.provenance['metric']} gap {participle}"
        elif "change" in self.table:
            columns, label = _CHANGE_COLUMNS, f"Change in {self.provenance['metric']}"
        else:
            columns, label = ("value", "low", "high"), f"Mean {self.provenance['metric']}"
        # A result of release 0.1.0 lacks these bounds.
        table = self.table.assign(**{column: np.nan for column in columns if column not in self.table})
        plot_cells(all_axes, table, list(columns), label, self.tokens)

    def _compute_gap(self) -> Gap:
        return Gap.from_examples(self.examples, self.prompts, "corrupt", "clean")

    def _is_normalized(self, gap: Gap) -> bool:
        return not gap.may_be_zero and bool(self.table["pooled_effect"].notna().any())

    def _get_magnitudes(self) -> Float[np.ndarray, " cell"]:
        return self.table["pooled_effect"].abs().fillna(-1).to_numpy()

    def _format_effect(self, row: pd.Series) -> str:
        verb = "restores" if self.provenance["direction"] == "restore" else "destroys"
        mean, low, high = row.reindex(POOLED_EFFECT_COLUMNS)
        effect = format_estimate(mean, low, high, ".2f")
        return f"{describe_cell(row)}, where patching {verb} {effect} of the gap"
