"""Tables that compare geometry measures with their null distributions."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float

from tl_probing.results.intervals import CONFIDENCE
from tl_probing.results.p_values import compute_adjusted_p_value, compute_p_value

ENERGY, PRESENCE, SMALLEST_ANGLE = "energy", "partial R2", "smallest angle"
FIRST_PLANE, SECOND_PLANE = "overlap PC1-2", "overlap PC3-4"

# By measure and graph: the observed value, then its null distribution.
type Draws = dict[tuple[str, str], Float[np.ndarray, " draw"]]

# A symmetry of the graph reproduces the observed value, up to rounding, and must count as a tie.
_TIE_TOLERANCE = 1e-5
_MIN_STANDARD_DEVIATION = 1e-3


def tabulate_draws(draws: Draws) -> pd.DataFrame:
    """Return a row for each measure and graph, with its value, a summary of its null and its p-value."""
    table = pd.DataFrame(list(draws), columns=["measure", "graph"])
    return table.assign(**_summarize_draws(table, np.array(list(draws.values()))))


def tabulate_sites(draws_by_site: Mapping[str, Draws]) -> pd.DataFrame:
    """Tabulate each site, and add `p_adjusted`: the p-value against each null draw's best site."""
    keys = [(site, *key) for site, draws in draws_by_site.items() for key in draws]
    table = pd.DataFrame(keys, columns=["site", "measure", "graph"])
    values = np.array([*draws.values() for draws in draws_by_site.values()])
    table = table.assign(**_summarize_draws(table, values))
    adjusted = np.full(len(table), np.nan)
    for (measure, _), rows in table.dropna(subset="p_value").groupby(["measure", "graph"]).groups.items():
        signed = _get_expected_sign(measure) * values[rows]
        # The nulls of the energy and the angles differ between sites, so the maximum is of standardized values.
        scales = np.nanstd(signed, axis=1, keepdims=True).clip(min=_MIN_STANDARD_DEVIATION)
        z_scores = (signed - np.nanmean(signed, axis=1, keepdims=True)) / scales
        adjusted[rows] = compute_adjusted_p_value(z_scores[:, 0], z_scores[:, 1:], tie_tolerance=_TIE_TOLERANCE)
    return table.assign(p_adjusted=np.maximum(adjusted, table["p_value"]))


def _summarize_draws(keys: pd.DataFrame, values: Float[np.ndarray, "row draw"]) -> dict[str, np.ndarray]:
    signed = keys["measure"].map(_get_expected_sign).to_numpy()[:, None] * values
    p_values = compute_p_value(signed[:, 0], signed[:, 1:], tie_tolerance=_TIE_TOLERANCE)
    summaries = {name: np.full(len(values), np.nan) for name in ("null_mean", "null_low", "null_high")}
    if (is_tested := ~np.isnan(p_values)).any():
        null = values[is_tested, 1:]
        bounds = np.nanquantile(null, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2], axis=1)
        for column, statistic in zip(summaries.values(), [np.nanmean(null, axis=1), *bounds], strict=True):
            column[is_tested] = statistic
    return {"value": values[:, 0], **summaries, "p_value": p_values}


def _get_expected_sign(measure: str) -> int:
    return -1 if measure == ENERGY else 1
