"""The verdicts and sentences of `NodeGeometry`. `rows` are the measures of one layout, by measure and graph."""

import numpy as np
import pandas as pd

from tl_probing.graphs.geometry.null_distributions import ENERGY, FIRST_PLANE, PRESENCE, SECOND_PLANE, SMALLEST_ANGLE
from tl_probing.results.verdicts import CANNOT_TELL, EFFECT, NO_CLEAR_EFFECT, SIGNIFICANCE_LEVEL, Verdict

_NO_ADJUSTMENT = Verdict(CANNOT_TELL, "the saved table has no adjusted p-values, so run node_geometry again")


def decide_overlap(rows: pd.DataFrame, graph: str, draw_count: int, comparison_count: int) -> Verdict:
    """Decide whether PC1-2 match `graph` better than the best site does with permuted nodes."""
    if "p_adjusted" not in rows:
        return _NO_ADJUSTMENT
    p_value = rows.loc[(FIRST_PLANE, graph), "p_adjusted"]
    return _decide_from_p_value(p_value, "the overlap", "that of permuted nodes", draw_count, comparison_count)


def decide_separation(rows: pd.DataFrame, pair: tuple[str, str], draw_count: int, comparison_count: int) -> Verdict:
    """Decide whether two layouts are both present, and further apart than noise would move one shared plane."""
    if "p_adjusted" not in rows:
        return _NO_ADJUSTMENT
    p_value = rows.loc[(SMALLEST_ANGLE, " and ".join(pair)), "p_adjusted"]
    if np.isnan(p_value):
        return Verdict(CANNOT_TELL, "the node means and the layouts do not determine an angle and its null")
    if absent := [graph for graph in pair if not rows.loc[(PRESENCE, graph), "p_adjusted"] <= SIGNIFICANCE_LEVEL]:
        return Verdict(CANNOT_TELL, f"the layout of the {' and the '.join(absent)} is not shown to be present")
    return _decide_from_p_value(p_value, "the smallest angle", "that of one shared plane", draw_count, comparison_count)


def describe_graph(rows: pd.DataFrame, graph: str, *, is_mixed: bool) -> str:
    """State the overlap with `graph` and the energy, each beside its controls."""
    overlap, energy = rows.loc[FIRST_PLANE, graph], rows.loc[ENERGY, graph]
    second_plane = rows["value"].get((SECOND_PLANE, graph)) if is_mixed else None
    comparison = "within the range of"
    if energy["value"] > energy["null_high"]:
        comparison = "higher than that of"
    elif energy["value"] < energy["null_low"]:
        is_significant = energy.get("p_adjusted", 1) <= SIGNIFICANCE_LEVEL
        comparison = "lower than that of" if is_significant else "not clearly lower than that of"
    return (
        f"The overlap of PC1-2 with the {graph} is {overlap['value']:.2f} (neighbor averaging: "
        f"{overlap['baseline']:.2f}{'' if second_plane is None else f'; PC3-4: {second_plane:.2f}'}). The Dirichlet "
        f"energy is {energy['value']:.2f}, {comparison} permuted nodes ({energy['null_low']:.2f} to "
        f"{energy['null_high']:.2f})."
    )


def describe_angle(rows: pd.DataFrame, pair: tuple[str, str]) -> list[str]:
    """State the smallest angle of `pair` beside its null, if the joint regression measured both."""
    angle = rows.loc[SMALLEST_ANGLE, " and ".join(pair)]
    if np.isnan(angle.get("p_adjusted", np.nan)):
        return []
    return [
        f"The smallest angle between the planes of the {' and the '.join(pair)} is {angle['value']:.0f} degrees, and "
        f"one shared plane with the same noise gives {angle['null_low']:.0f} to {angle['null_high']:.0f}."
    ]


def _decide_from_p_value(p_value: float, measure: str, null: str, draw_count: int, comparison_count: int) -> Verdict:
    # Node means pool all walks, so they have no interval, and the null distribution alone decides.
    if comparison_count / (1 + draw_count) > SIGNIFICANCE_LEVEL:
        return Verdict(CANNOT_TELL, f"n_permutations={draw_count} cannot reach p = {SIGNIFICANCE_LEVEL}")
    p_value = min(p_value * comparison_count, 1)
    if p_value <= SIGNIFICANCE_LEVEL:
        return Verdict(EFFECT, f"{measure} exceeds {null} (adjusted p = {p_value:.2g})")
    return Verdict(NO_CLEAR_EFFECT, f"{measure} does not clearly exceed {null} (adjusted p = {p_value:.2g})")
