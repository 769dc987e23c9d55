"""Any scikit-learn estimator as a classifying probe."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.base import is_regressor
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from tl_probing.probes.probe import ClassIndices, Folds, Probe, as_probe, select_dev_rows
from tl_probing.probes.sklearn_estimator import SklearnAdapter, copy_to_array, is_sklearn_estimator

type Scores = Float[np.ndarray, "row classes"]

# The precision of the calibration's prior on the slope of standardized scores. It bounds the slope if the held-out
# rows are separable.
_SLOPE_PENALTY = 0.1
_MIN_SLOPE = 1e-3


class SklearnProbe(SklearnAdapter, Probe, kind="scikit-learn probe"):
    """A scikit-learn classifier or pipeline as a probe. Every function with a `probe` argument creates it as needed.

    The rows are passed as they are, so put a scaler in a pipeline. Predictions are the estimator's. Without
    `predict_proba`, probabilities are calibrated on held-out training groups, from `decision_function` or else from
    `predict`. They are smoothed by Laplace's rule, so that a probability of 0 gives no infinite code length.
    A regressor is fitted to the index of the sorted classes, and calibrated likewise.

    Args:
        estimator: The estimator or pipeline. It is never modified.
        seed: The value of each `random_state` parameter that is None.
        transfer: Accept activations from a model or site other than that of the training rows.

    Attributes:
        calibration_: Without `predict_proba`, the slope of the scores followed by each class's intercept.
    """

    calibration_: np.ndarray | None
    n_training_rows_: int
    coefficient_count_: int
    class_weighted_: bool

    @property
    def n_parameters_(self) -> int:
        """The number of coefficients and intercepts of a linear model or a neural network, and otherwise 0."""
        check_is_fitted(self, "classes_")
        return self.coefficient_count_

    def fit_jointly(
        self, probes: Sequence[Self], x: Float[Tensor, "row d"], targets: Sequence[ClassIndices], held_out: Folds | None
    ) -> None:
        for probe, class_indices in zip(probes, targets, strict=True):
            present, class_indices = np.unique(class_indices, return_inverse=True)
            probe.classes_ = probe.classes_[present]
            probe.__dict__["estimator_"], probe.converged_ = probe._fit_classes(x, class_indices)
            probe.n_training_rows_ = len(x)
            probe.coefficient_count_ = probe._count_coefficients()
            probe.class_weighted_ = any(self._find_parameters("class_weight").values())
            probe.calibration_ = None
            if self._needs_held_out_rows():
                # Only the predictions of a control task are used, and those need no calibration.
                probe._calibrate(x, class_indices, held_out if probe is self else None)

    def compute_logits(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row output"]:
        class_count = len(self.classes_)
        if self.calibration_ is not None:
            scores = self._compute_scores(self.estimator_, x, np.arange(class_count))
            probabilities = np.exp(_apply_calibration(self.calibration_, scores))
        elif self.estimator_ is None:
            probabilities = np.ones((len(x), 1))
        else:
            probabilities = self.estimator_.predict_proba(copy_to_array(x)).astype(float)
        return torch.from_numpy(np.log(probabilities + 1 / self.n_training_rows_))

    def predict(self, X: ArrayLike, *, transfer: bool = False) -> np.ndarray:
        """Predict labels as the estimator does, which may differ from the most probable class.

        Args:
            X: `[row, d]` activations.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            A label for each row.
        """
        x = self._validate_test_rows(X, transfer)
        return self.classes_[self._predict_indices(self.estimator_, x, np.arange(len(self.classes_)))]

    def _needs_held_out_rows(self) -> bool:
        return not hasattr(self.estimator, "predict_proba")

    def _select_held_out_rows(self, class_indices: ClassIndices, groups: np.ndarray) -> Folds:
        return select_dev_rows(class_indices, groups, self.seed)

    def _fit_classes(self, x: Tensor, class_indices: ClassIndices) -> tuple[Any, bool]:
        """Fit an estimator to the classes that occur, indexed from 0. With one class, there is no estimator."""
        present, targets = np.unique(class_indices, return_inverse=True)
        if len(present) == 1:
            return None, True
        labels = self.classes_[present].tolist()
        class_weights = {}
        for name, weights in self._find_parameters("class_weight").items():
            if isinstance(weights, dict):
                if unknown := weights.keys() - set(self.classes_.tolist()):
                    raise ValueError(f"{name} names {list(unknown)}, but the classes are {self.classes_.tolist()}.")
                class_weights[name] = {index: weights.get(label, 1.0) for index, label in enumerate(labels)}
        return self._fit_estimator(copy_to_array(x), targets, **class_weights)

    def _compute_scores(self, estimator: Any, x: Tensor, present: np.ndarray) -> Scores:
        """Score each of `classes_`, given those that `estimator` was fitted on. The others get each row's minimum."""
        scores = np.zeros((len(x), 1))
        if hasattr(estimator, "decision_function") and getattr(estimator, "decision_function_shape", None) != "ovo":
            scores = estimator.decision_function(copy_to_array(x))
            scores = np.outer(scores, [-0.5, 0.5]) if scores.ndim == 1 else scores
        elif estimator is not None:
            offsets = np.reshape(estimator.predict(copy_to_array(x)), (-1, 1)) - np.arange(len(present))
            scores = -(offsets**2) if is_regressor(estimator) else offsets == 0
        if scores.shape[1] != len(present):
            raise ValueError(f"decision_function must give a score for each class, got shape {scores.shape}.")
        all_scores = np.repeat(scores.min(axis=1, keepdims=True).astype(float), len(self.classes_), axis=1)
        all_scores[:, present] = scores
        return all_scores

    def _predict_indices(self, estimator: Any, x: Tensor, present: np.ndarray) -> ClassIndices:
        predicted = np.zeros(len(x)) if estimator is None else np.ravel(estimator.predict(copy_to_array(x)))
        return present[predicted.round().clip(0, len(present) - 1).astype(int)]

    def _calibrate(self, x: Tensor, class_indices: ClassIndices, held_out: Folds | None) -> None:
        """Set `calibration_` and `validation_` from the scores of estimators that did not see the scored rows."""
        log_prior = np.log(np.bincount(class_indices) / len(x))
        if held_out is None:
            self.calibration_ = np.r_[1.0, log_prior]
            return
        folds = []
        for fold in held_out:
            mask, present = torch.tensor(fold, device=x.device), np.unique(class_indices[~fold])
            estimator, converged = self._fit_classes(x[~mask], class_indices[~fold])
            self.converged_ &= converged
            predicted = self._predict_indices(estimator, x[mask], present)
            folds.append((self._compute_scores(estimator, x[mask], present), predicted, class_indices[fold]))
        scores, predicted, labels = map(np.concatenate, zip(*folds, strict=True))
        self.calibration_ = _fit_calibration(scores, labels, log_prior)
        log_loss = -_apply_calibration(self.calibration_, scores)[np.arange(len(labels)), labels].mean()
        validation = {"accuracy": (predicted == labels).mean(), "log_loss": log_loss, "converged": self.converged_}
        self.validation_ = pd.DataFrame([validation | {"chosen": True}])


def as_classifier(probe: object, default: Probe, seed: int = 0, *, allow_regressor: bool = False) -> Probe:
    """Convert the `probe` argument: a `Probe`, a scikit-learn estimator, or None for `default`."""
    is_convertible = allow_regressor if is_regression_probe(probe) else is_sklearn_estimator(probe)
    return as_probe(SklearnProbe(probe, seed=seed) if is_convertible else probe, default)


def is_regression_probe(probe: object) -> bool:
    """Return whether the `probe` argument is a regressor, of this package or another."""
    return hasattr(probe, "__sklearn_tags__") and not isinstance(probe, type) and is_regressor(probe)


def _apply_calibration(calibration: np.ndarray, scores: Scores) -> Scores:
    return log_softmax(calibration[0] * scores + calibration[1:], axis=1)


def _fit_calibration(scores: Scores, labels: ClassIndices, log_prior: np.ndarray) -> np.ndarray:
    """Fit Platt scaling for any class count: one positive slope, and intercepts with a unit prior at `log_prior`."""
    top_scores = np.sort(scores, axis=1)[:, -2:]
    scale = np.ptp(top_scores, axis=1).mean() or 1.0
    scores = scores / scale
    center = np.r_[0, log_prior]
    precision = np.r_[_SLOPE_PENALTY, np.ones(len(log_prior))]
    rows = np.arange(len(labels))

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = _apply_calibration(parameters, scores)
        residuals = np.exp(log_probabilities)
        residuals[rows, labels] -= 1
        penalty_gradient = precision * (parameters - center)
        loss = penalty_gradient @ (parameters - center) / 2 - log_probabilities[rows, labels].sum()
        return loss, penalty_gradient + np.r_[(residuals * scores).sum(), residuals.sum(axis=0)]

    bounds = [(_MIN_SLOPE, None)] + [(None, None)] * len(log_prior)
    parameters = minimize(compute_loss, np.r_[_MIN_SLOPE, log_prior], jac=True, bounds=bounds, method="L-BFGS-B").x
    return np.r_[parameters[0] / scale, parameters[1:]]
