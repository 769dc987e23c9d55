"""The rules that select which site and strength a causal verdict reports."""

from typing import Literal

import pandas as pd

from tl_probing.experiments.interventions.controlled.comparison import OUTDATED_RESULT, decide_cell_verdicts
from tl_probing.graphs.task.prompts import RESIDUAL_STREAM
from tl_probing.lens.models.interface import Model
from tl_probing.results.verdicts import CANNOT_TELL, EFFECT, Verdict, decide_verdict

NO_GAP = Verdict(CANNOT_TELL, "these pairs show no clear gap between the contrasts of the two graphs' prompts")


def get_output_site(model: Model) -> str:
    return RESIDUAL_STREAM.replace("*", str(model.cfg.n_layers - 1))


def drop_output_sites(table: pd.DataFrame, output_site: str | None) -> pd.DataFrame:
    """Drop the rows at `output_site`, its alias and later sites, where an edit has its effect by construction."""
    sites = table["site"].str.replace(".hook_out", ".hook_resid_post")
    return table[(sites != output_site) & ~sites.str.startswith(("ln_final.", "unembed."))]


def select_expected_row(table: pd.DataFrame, direction: Literal[-1, 1]) -> tuple[pd.Series, Verdict]:
    """Return the real row with the largest change in `direction`, preferring those with an effect, and its verdict."""
    real = table[table["condition"] == "real"]
    changes = direction * real["change"]
    if "verdict" not in table:
        return real.loc[changes.idxmax()], OUTDATED_RESULT
    has_effect = (real["verdict"] == EFFECT) & (changes > 0)
    row = real.loc[(changes[has_effect] if has_effect.any() else changes).idxmax()]
    if changes[row.name] <= 0:
        return row, decide_verdict(row["change_low"], row["change_high"], direction=direction)
    return row, decide_cell_verdicts(table)[row.name]
