"""The sampling error of a belief fit, from its linearization at the fitted parameters."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.optimize import approx_fprime
from scipy.special import stdtrit

from tl_probing.graphs.belief.models import BeliefInputs, Parameters
from tl_probing.results.intervals import CONFIDENCE

# Added to the diagonal of a normalized J'J, so that a singular one gives very large variances and no error.
_RIDGE = 1e-12
_MAX_PROBABILITY_HALF_WIDTH = 0.25


class Linearization:
    """The variance of each parameter, with the walks as the independent units if `train` has walk ids.

    Attributes:
        design_effects: Each parameter's leave-one-walk-out variance over its variance for independent rows. It is
            at least that of the mean error, because a parameter with no gradient has no usable estimate.
        critical_value: The quantile of Student's t for a 95% interval. Infinite with one training walk.
        half_widths: The half-width of each parameter's linearized interval.
    """

    def __init__(self, inputs: BeliefInputs, parameters: Parameters, train: pd.DataFrame) -> None:
        errors = (train["accuracy"] - train["predicted"]).to_numpy()
        jacobian = approx_fprime(parameters, inputs.predict_accuracy).reshape(len(errors), -1)
        scales = np.linalg.norm(jacobian, axis=0).clip(min=_RIDGE)
        jacobian = jacobian / scales
        gram = jacobian.T @ jacobian + _RIDGE * np.eye(len(parameters))
        self._mse = max(float(np.mean(errors**2)), 1e-14)
        self._residual_dof = dof = max(len(errors) - len(parameters), 1)
        variances = np.abs(np.linalg.inv(gram).diagonal()) * self._mse * len(errors) / dof
        self.design_effects = np.ones(len(parameters))
        if "walk" in train:
            walks = list(train.groupby("walk").indices.values())
            dof = len(walks) - 1
            if dof:
                blocks = np.array([jacobian[rows].T @ jacobian[rows] for rows in walks])
                gradients = np.array([jacobian[rows].T @ errors[rows] for rows in walks])
                shifts = np.linalg.solve(gram - blocks, gradients[..., None])[..., 0]
                mean_effect = sum(errors[rows].sum() ** 2 for rows in walks) / (self._mse * len(errors))
                self.design_effects = (dof * shifts.var(axis=0) / variances).clip(min=max(mean_effect, 1))
        self.critical_value = float(stdtrit(dof, (1 + CONFIDENCE) / 2)) if dof else np.inf
        self.half_widths = self.critical_value * np.sqrt(variances * self.design_effects) / scales

    def compute_mse_threshold(self, index: int) -> float:
        """Return the MSE above which an F test rejects a fit that holds parameter `index` at another value."""
        excess = self.critical_value**2 * self.design_effects[index] / self._residual_dof
        # The floor keeps a perfect fit's interval wider than the solver's precision.
        return float(self._mse * (1 + excess) + 1e-12)

    def find_identified(self, table: pd.DataFrame) -> Bool[np.ndarray, " parameter"]:
        """Mark the parameters in `table` that are not on a bound, and whose intervals stay inside their bounds.

        The bounds of q and p0 are those of any probability, so the width of their intervals decides.
        """
        distances: Float[np.ndarray, " parameter"] = np.minimum(
            table["value"] - table["lower_bound"], table["upper_bound"] - table["value"]
        )
        limits = np.where(table["parameter"].str.match("q|p0"), _MAX_PROBABILITY_HALF_WIDTH, distances)
        return (self.half_widths < limits) & ~table["on_bound"].to_numpy()
