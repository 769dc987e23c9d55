"""Any scikit-learn regressor as a probe for continuous labels."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin, clone
from sklearn.metrics import r2_score

from tl_probing.data.activation_tensor import get_provenance
from tl_probing.data.labels import as_continuous_labels
from tl_probing.probes.probe import Folds
from tl_probing.probes.ridge import RidgeProbe
from tl_probing.probes.sklearn_estimator import SklearnAdapter, copy_to_array, is_sklearn_estimator
from tl_probing.probes.sklearn_probe import is_regression_probe


class SklearnRegressor(RegressorMixin, SklearnAdapter, kind="scikit-learn regressor"):
    """A scikit-learn regressor or pipeline as a probe. `ridge_sweep` creates it as needed.

    Args:
        estimator: The regressor or pipeline. It is never modified.
        seed: The value of each `random_state` parameter that is None.
        transfer: Accept activations from a model or site other than that of the training rows.
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit a copy of the estimator.

        Args:
            X: `[row, d]` activations.
            y: A number for each row.

        Returns:
            This probe.

        Raises:
            ValueError: If `X` is not a finite matrix, or `y` is constant or not finite.
        """
        x = self._validate_rows(X, reset=True)
        values = as_continuous_labels(self._validate_targets(y), len(x))
        return self._fit_values(X, values)

    def fit_copies(self, X: ArrayLike, values: Sequence[np.ndarray], held_out: Folds) -> list[Self]:
        """Fit a copy of this probe to each of several label vectors, such as a task and its control task.

        Args:
            X: `[row, d]` activations.
            values: For each copy, a number for each row.
            held_out: A `[fold, row]` mask of the rows on which the first copy's `validation_` is computed.

        Returns:
            The fitted copies, in the order of `values`.
        """
        probes = [clone(self)._fit_values(X, targets) for targets in values]
        x = copy_to_array(probes[0]._validate_rows(X, reset=False))
        predicted = [self._fit_estimator(x[~fold], values[0][~fold])[0].predict(x[fold]).ravel() for fold in held_out]
        r2 = r2_score(np.concatenate([values[0][fold] for fold in held_out]), np.concatenate(predicted))
        converged = all(probe.converged_ for probe in probes)
        probes[0].validation_ = pd.DataFrame([{"r2": r2, "converged": converged, "chosen": True}])
        return probes

    def predict(self, X: ArrayLike, *, transfer: bool = False) -> Float[np.ndarray, " row"]:
        """Predict labels.

        Args:
            X: `[row, d]` activations.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            A float64 prediction for each row.
        """
        x = copy_to_array(self._validate_test_rows(X, transfer))
        return np.ravel(self.estimator_.predict(x)).astype(float)

    def _fit_values(self, X: ArrayLike, values: np.ndarray) -> Self:
        x = copy_to_array(self._validate_rows(X, reset=True))
        self.__dict__["estimator_"], self.converged_ = self._fit_estimator(x, values.copy())
        self.provenance_ = get_provenance(X)
        return self


def as_regressor(probe: object, seed: int) -> RidgeProbe | SklearnRegressor:
    """Convert the `probe` argument: a `RidgeProbe`, a scikit-learn regressor, or None for `RidgeProbe()`."""
    if probe is None:
        return RidgeProbe()
    if is_sklearn_estimator(probe) and is_regression_probe(probe):
        return SklearnRegressor(probe, seed=seed)
    if not isinstance(probe, RidgeProbe | SklearnRegressor):
        raise TypeError(
            f"probe must be a tlp.RidgeProbe or a scikit-learn regressor, got {type(probe).__name__}. "
            "For classes, use probe_sweep."
        )
    probe.validate_parameters()
    return probe
