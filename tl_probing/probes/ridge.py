"""Ridge regression, for continuous labels."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin, clone
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from tl_probing.data.activation_tensor import get_provenance
from tl_probing.data.arguments import as_integer, as_seed
from tl_probing.data.labels import as_array, as_continuous_labels, as_labels
from tl_probing.numerics.moments import get_widest_float
from tl_probing.numerics.rows import as_rows
from tl_probing.probes.affine import apply_affine_map, make_unit_direction
from tl_probing.probes.estimator import Estimator, as_penalty_list, get_row_groups
from tl_probing.probes.probe import Folds, build_grouped_folds
from tl_probing.probes.solvers.ridge import RidgeSolver

DEFAULT_ALPHAS = (1.0, 10.0, 100.0, 1e3, 1e4, 1e5)


class RidgeProbe(RegressorMixin, Estimator, kind="ridge probe"):
    """Ridge regression on standardized rows, with scikit-learn's objective for the same `alpha`.

    It minimizes `sum((y - prediction)^2) + alpha * |weights|^2`. The intercept is not penalized.

    Args:
        alpha: The strength of the L2 penalty, or a list from which grouped cross-validation selects one.
        cv: The number of folds, when `alpha` is a list.
        seed: The seed of the folds.
        transfer: Accept activations from a model or site other than that of the training rows.

    Attributes:
        coef_: `[d]` weights in the units of the activations and the label.
        intercept_: The intercept, in the units of the label.
        alpha_: The selected penalty.
    """

    coef_: np.ndarray
    intercept_: float
    mean_: np.ndarray
    alpha_: float

    def __init__(
        self, alpha: float | Sequence[float] = DEFAULT_ALPHAS, *, cv: int = 5, seed: int = 0, transfer: bool = False
    ) -> None:
        self.alpha = alpha
        self.cv = cv
        self.seed = seed
        self.transfer = transfer

    def validate_parameters(self) -> None:
        as_penalty_list(self.alpha, "alpha")
        as_integer("cv", self.cv, 2)
        as_seed(self.seed)

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the probe.

        Args:
            X: `[row, d]` activations.
            y: A number for each row.
            groups: A group for each row; a group's rows are held out together. Defaults to those of `acts[site]`.

        Returns:
            This probe.

        Raises:
            ValueError: If `X` is not a finite matrix, or `y` is constant or not finite.
        """
        self.validate_parameters()
        x = self._validate_rows(X, reset=True)
        values = as_continuous_labels(self._validate_targets(y), len(x))
        held_out = None
        groups = None if groups is None else as_labels(groups, len(x), "group")
        if len(as_penalty_list(self.alpha, "alpha")) > 1:
            held_out = build_grouped_folds(None, get_row_groups(X, groups, len(x)), self.cv, self.seed)
        self._fit_jointly([self], X, x, [values], held_out)
        return self

    def fit_copies(self, X: ArrayLike, values: Sequence[np.ndarray], held_out: Folds) -> list[RidgeProbe]:
        """Fit a copy of this probe to each of several label vectors, such as a task and its control task.

        Args:
            X: `[row, d]` activations.
            values: For each copy, a number for each row.
            held_out: A `[fold, row]` mask of the rows on which the first copy selects `alpha` for all.

        Returns:
            The fitted copies, in the order of `values`.
        """
        probes = [clone(self) for _ in values]
        probes[0]._fit_jointly(probes, X, as_rows(X), values, held_out)
        return probes

    def predict(self, X: ArrayLike, *, transfer: bool = False) -> Float[np.ndarray, " row"]:
        """Predict labels.

        Args:
            X: `[row, d]` activations.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            A float64 prediction for each row.
        """
        x = self._validate_test_rows(X, transfer)
        # Add the label mean in float64, so that large labels such as timestamps keep their precision.
        centered_prediction = apply_affine_map(x, self.coef_[None], -self.coef_[None] @ self.mean_, self.mean_)[:, 0]
        return centered_prediction.cpu().double().numpy() + (self.intercept_ + self.coef_ @ self.mean_)

    def score(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, *, transfer: bool = False
    ) -> float:
        """Compute R squared.

        Args:
            X: `[row, d]` activations.
            y: The true value of each row.
            sample_weight: A weight for each row. Defaults to equal weights.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            The weighted fraction of the variance of `y` that the predictions explain.
        """
        predicted = self.predict(X, transfer=transfer)
        return float(r2_score(as_labels(y, len(predicted)), predicted, sample_weight=sample_weight))

    def direction(self) -> Float[Tensor, " d"]:
        """Return the direction along which the prediction increases.

        Returns:
            A `[d]` unit vector that carries this probe's provenance.

        Raises:
            ValueError: If all coefficients are zero.
        """
        check_is_fitted(self, "coef_")
        return make_unit_direction(self.coef_, self.provenance_)

    def _fit_jointly(
        self,
        probes: Sequence[RidgeProbe],
        X: ArrayLike,
        x: Float[Tensor, "row d"],
        values: Sequence[np.ndarray],
        held_out: Folds | None,
    ) -> None:
        alphas = as_penalty_list(self.alpha, "alpha")
        offsets = np.mean(values, axis=1)
        targets = torch.tensor(np.stack(values) - offsets[:, None], dtype=get_widest_float(x.device), device=x.device)
        solver = RidgeSolver(x, targets)
        alpha = alphas[0]
        self.__dict__.pop("validation_", None)
        if held_out is not None:
            r2 = _compute_held_out_r2(solver, x, targets[0], alphas, held_out)
            self.validation_ = pd.DataFrame({"alpha": alphas, "r2": r2, "chosen": np.arange(len(r2)) == r2.argmax()})
            alpha = alphas[r2.argmax()]
        solution = solver.solve([alpha], x.new_zeros(len(x), dtype=torch.bool))
        (coefs,), (intercepts,) = map(as_array, solution)
        for probe, coef, intercept in zip(probes, coefs, intercepts + offsets, strict=True):
            probe.coef_ = coef
            probe.intercept_ = float(intercept)
            probe.alpha_ = alpha
            probe.mean_ = as_array(solver.mean)
            probe.n_features_in_ = x.shape[1]
            probe.provenance_ = get_provenance(X)


def _compute_held_out_r2(
    solver: RidgeSolver, x: Float[Tensor, "row d"], target: Float[Tensor, " row"], alphas: list[float], held_out: Folds
) -> Float[np.ndarray, " alpha"]:
    """Score the first target of `solver` on all folds together. `target` is centered."""
    errors = target.new_zeros(len(alphas))
    for mask in torch.from_numpy(held_out).to(x.device):
        coef, intercept = (as_array(tensor[:, 0]) for tensor in solver.solve(alphas, mask))
        predicted = apply_affine_map(x[mask], coef, intercept, as_array(solver.mean))
        errors += (predicted - target[mask, None]).square().sum(0)
    return as_array(1 - errors / (target.square() @ target.new_tensor(held_out.sum(0))))
