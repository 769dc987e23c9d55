"""The sentences that summarize a sweep with controls."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from tl_probing.experiments.interventions.cells import describe_cell
from tl_probing.experiments.interventions.controlled.comparison import (
    CONTROL_LABELS,
    OUTDATED_RESULT,
    decide_cell_verdicts,
)
from tl_probing.results.result import format_estimate
from tl_probing.results.verdicts import EFFECT, Verdict


def select_reported_row(table: pd.DataFrame) -> tuple[pd.Series, Verdict]:
    """Return the real row with the largest change, among those with an effect if there are any, and its verdict."""
    real = table[table["condition"] == "real"]
    if "verdict" not in table:
        return real.iloc[real["change"].abs().argmax()], OUTDATED_RESULT
    has_effect = real["verdict"] == EFFECT
    candidates = real[has_effect] if has_effect.any() else real
    row = candidates.iloc[candidates["change"].abs().argmax()]
    return row, decide_cell_verdicts(table)[row.name]


def describe_reported_change(row: pd.Series, table: pd.DataFrame, draws: pd.DataFrame, metric_name: str) -> str:
    """State the change in the `row` from `select_reported_row`, and its rank among the draws of the controls."""
    if row["change"] == 0:
        return f"No edit changes the mean {metric_name}."
    real = table[table["condition"] == "real"]
    unit = "variant" if "variant" in row else "cell"
    effect_count = (real["verdict"] == EFFECT).sum() if "verdict" in real else 0
    clause, change = f"{describe_edit(row)} changes the mean {metric_name}", format_change(row)
    if len(real) == 1:
        text = f"{clause[0].upper()}{clause[1:]} by {change}."
    elif effect_count == 0:
        text = f"Among {len(real)} {unit}s, {clause} most, by {change}."
    elif effect_count == 1:
        text = f"One of {len(real)} {unit}s has an effect: {clause} by {change}."
    else:
        text = f"Of {len(real)} {unit}s, {effect_count} have an effect. Among those, {clause} most, by {change}."
    if abs(row["change"]) < real["change"].abs().max() or len(draws) == len(real):
        return text
    adjustment = f", each taken in the {unit} where it is largest" if len(real) > 1 else ""
    return f"{text} In magnitude, that exceeds {_format_control_ranks(draws)}{adjustment}."


def describe_edit(keys: pd.Series | Mapping[str, Any]) -> str:
    """Return a noun phrase for the variant or the edited cell that `keys` identify."""
    return describe_cell(keys) if "variant" in keys else f"the edit at {describe_cell(keys)}"


def format_change(row: pd.Series) -> str:
    return format_estimate(row["change"], row["change_low"], row["change_high"], "+.3g")


def _format_control_ranks(draws: pd.DataFrame) -> str:
    # The real edit's largest cell is selected post hoc, so each draw is also represented by its maximum over cells.
    maxima = draws["change"].abs().groupby([draws["condition"], draws["draw"]], sort=False).max()
    real_maximum = maxima["real"].iloc[0]
    return " and ".join(
        f"{(controls < real_maximum).sum()} of the {len(controls)} {CONTROL_LABELS.get(condition, condition)} controls"
        for condition, controls in maxima.drop("real").groupby("condition", sort=False)
    )
