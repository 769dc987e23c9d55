"""The conversion of a monitor's scores to probabilities, and its error costs."""

from collections.abc import Hashable
from typing import TypedDict

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import logit

from tl_probing.artifacts.provenance import Provenance
from tl_probing.data.arguments import as_number, as_positive_number
from tl_probing.experiments.splitting import RowSubset
from tl_probing.probes.calibration import fit_platt_scaling


class Calibration(TypedDict):
    """The sigmoid `slope * score + intercept` of `Monitor.calibrate`, and the rows that it was fitted on."""

    rows: int
    groups: int
    positives: int
    left_out: int
    base_rate: float | None
    slope: float
    intercept: float
    model: Provenance


def fit_calibration(
    scores: Float[np.ndarray, " unit"],
    is_positive: Bool[np.ndarray, " unit"],
    subset: RowSubset,
    positive: Hashable,
    base_rate: float | None,
) -> Calibration:
    """Fit Platt scaling to the units of `subset`, and shift its prior to `base_rate`."""
    if is_positive.all() or not is_positive.any():
        raise ValueError(f"Calibration requires rows that are {positive!r} and rows that are not.")
    slope, intercept = fit_platt_scaling(scores, is_positive)
    if slope <= 0:
        raise ValueError(
            f"Calibration failed: on the held-out rows, the probe scores {positive!r} no higher than other classes."
        )
    prior_shift = 0.0 if base_rate is None else float(logit(base_rate) - logit(is_positive.mean()))
    return Calibration(
        rows=len(scores),
        groups=subset.get_counts()["groups"],
        positives=int(is_positive.sum()),
        left_out=len(subset.acts) - len(subset),
        base_rate=base_rate,
        slope=slope,
        intercept=intercept + prior_shift,
        model=subset.acts.provenance["model"],
    )


def validate_costs(
    false_positive_cost: float, false_negative_cost: float, base_rate: float | None
) -> tuple[float, float]:
    if base_rate is not None and not 0 < as_number("base_rate", base_rate) < 1:
        raise ValueError(f"base_rate must be strictly between 0 and 1, got {base_rate}.")
    return (
        as_positive_number("false_positive_cost", false_positive_cost),
        as_positive_number("false_negative_cost", false_negative_cost),
    )
