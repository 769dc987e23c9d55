"""Comparing an edit with the draws of its controls: the table, the p-values and the verdict."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from tl_probing.experiments.interventions.effects import (
    POOLED_EFFECT_COLUMNS,
    build_pooled_columns,
    compute_pooled_effect,
)
from tl_probing.results.intervals import (
    build_interval_columns,
    compute_accuracy_gap_interval,
    compute_nanmean,
)
from tl_probing.results.p_values import compute_adjusted_p_value, compute_p_value
from tl_probing.results.verdicts import CANNOT_TELL, Verdict, decide_verdict

# The columns that hold each measure's estimate and interval.
MEASURE_COLUMNS = {
    "value": ("value", "ci_low", "ci_high"),
    "change": ("change", "change_low", "change_high"),
    "effect": ("effect", "effect_low", "effect_high"),
    "pooled_effect": POOLED_EFFECT_COLUMNS,
}
OUTDATED_RESULT = Verdict(CANNOT_TELL, "the result was saved by an earlier release, whose tests were not calibrated")
# Without a lower bound on its scale, a cell that holds only rounding error would supply the maxima.
_MIN_SCALE_FRACTION = 0.25
CONTROL_LABELS = {"shuffled": "shuffled-label"}


def compare_with_controls(
    keys: pd.DataFrame,
    measures: Mapping[str, Float[np.ndarray, "run example"]],
    groups: Int[np.ndarray, " example"],
    *,
    gaps: Float[np.ndarray, " example"] | None = None,
    direction: Literal[-1, 0, 1] = 0,
    is_proportion: bool = False,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the `table` and the `draws` of an `EditSweep`.

    Args:
        keys: A row for each run: a real run, followed by the draws of each of its controls, numbered from 0.
        measures: The values of "change", and of any other key of `MEASURE_COLUMNS`.
        groups: The independent unit of each example.
        gaps: Each example's target value minus its unedited value, which adds the pooled effect.
        direction: The sign that a change must have to count as an effect, or 0 for either.
        is_proportion: Whether the mean "value" is a proportion, as for `build_measure_columns`.
    """
    draws = keys.assign(**{name: compute_nanmean(values) for name, values in measures.items()})
    starts = np.flatnonzero(keys["draw"] == 0)
    draw_counts = np.diff(starts, append=len(keys))
    means = {name: np.add.reduceat(values, starts) / draw_counts[:, None] for name, values in measures.items()}
    columns = build_measure_columns(means, groups, is_proportion=is_proportion)
    if gaps is not None:
        columns |= build_pooled_columns(means["change"], gaps, groups)
        draws["pooled_effect"] = compute_pooled_effect(measures["change"], gaps)
    table = keys.iloc[starts].drop(columns="draw").reset_index(drop=True).assign(**columns, n_draws=draw_counts)
    real_rows = table.index[table["condition"] == "real"]
    table = table.join(pd.DataFrame(_compute_p_values(draws), index=real_rows))
    labels = [verdict.label for verdict in decide_cell_verdicts(table, direction).values()]
    return table.assign(verdict=pd.Series(labels, index=real_rows)), draws


def build_measure_columns(
    measures: Mapping[str, Float[np.ndarray, "row example"]], groups: Int[np.ndarray, " example"], is_proportion: bool
) -> dict[str, Float[np.ndarray, " row"]]:
    """Return each measure's mean and interval. With `is_proportion`, "value" and "change" get those of accuracies.

    Student's interval of a proportion or of its change can exceed their range, and can have zero width.
    """
    columns = build_interval_columns({MEASURE_COLUMNS[name]: values for name, values in measures.items()}, groups)
    if is_proportion:
        columns |= build_interval_columns({MEASURE_COLUMNS["value"]: measures["value"]}, groups, is_proportion=True)
        columns["change_low"], columns["change_high"] = compute_accuracy_gap_interval(measures["change"], groups)
    return columns


def _compute_p_values(draws: pd.DataFrame) -> dict[str, Float[np.ndarray, " cell"]]:
    """Return each real run's raw and adjusted two-sided p-value against each control, by column name."""
    magnitudes = draws["change"].abs().to_numpy()
    is_real = (draws["condition"] == "real").to_numpy()
    cell_indices, draw_indices = is_real.cumsum() - 1, draws["draw"].to_numpy()
    columns = {}
    for condition in draws["condition"][~is_real].unique():
        is_control = (draws["condition"] == condition).to_numpy()
        null = np.full((is_real.sum(), draw_indices[is_control].max() + 1), np.nan)
        null[cell_indices[is_control], draw_indices[is_control]] = magnitudes[is_control]
        columns[f"p_{condition}"] = compute_p_value(magnitudes[is_real], null)
        columns[f"p_{condition}_adjusted"] = _adjust_for_cells(magnitudes[is_real], null)
    return columns


def _adjust_for_cells(
    observed: Float[np.ndarray, " cell"], null: Float[np.ndarray, "cell draw"]
) -> Float[np.ndarray, " cell"]:
    """Return the larger maximum-statistic p-value: of the changes, or of the changes in units of each cell's scale.

    Controls take the real edit's norm, so the first alone favors the cell in which that norm is large by chance.
    """
    scales = np.sqrt(compute_nanmean(np.column_stack([observed, null]) ** 2))
    scales = np.fmax(scales, _MIN_SCALE_FRACTION * np.fmax.reduce(scales) or 1)
    scaled = compute_adjusted_p_value(observed / scales, null / scales[:, None])
    return np.maximum(compute_adjusted_p_value(observed, null), scaled)


def decide_cell_verdicts(table: pd.DataFrame, direction: Literal[-1, 0, 1] = 0) -> dict[Any, Verdict]:
    """Return the verdict on each real row of a table from `compare_with_controls`, by index label."""
    rows = table.to_dict("records")
    starts = np.flatnonzero(table["condition"] == "real")
    verdicts = {}
    for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
        real, *controls = rows[start:stop]
        names = [control["condition"] for control in controls]
        verdict = decide_verdict(
            real["change_low"],
            real["change_high"],
            direction=direction,
            p_values={CONTROL_LABELS.get(name, name): real[f"p_{name}_adjusted"] for name in names},
            draw_count=min((control["n_draws"] for control in controls), default=None),
        )
        if verdict.is_effect and not controls:
            verdict = Verdict(CANNOT_TELL, "the interval excludes zero, but no controls were run")
        verdicts[table.index[start]] = verdict
    return verdicts
