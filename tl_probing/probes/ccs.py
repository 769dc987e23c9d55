"""Contrast-consistent search (Burns et al. 2022): a probe that needs pairs, not labels."""

import warnings
from typing import Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from tl_probing.artifacts.saveable import Saveable
from tl_probing.data.activation_tensor import get_provenance
from tl_probing.data.arguments import as_integer, as_number, as_positive_number, as_row_values, as_seed
from tl_probing.data.labels import as_labels, encode_classes, require_no_missing
from tl_probing.numerics.moments import compute_mean_and_scale
from tl_probing.numerics.rows import as_rows
from tl_probing.probes.affine import make_unit_direction
from tl_probing.probes.estimator import require_common_origin, require_same_origin
from tl_probing.probes.solvers.ccs import compute_pair_losses, solve_ccs

type Rows = Float[Tensor, "pair d"]

# The mean of fewer pairs is mostly their content, which centering would remove.
_MIN_WORDING_PAIRS = 4


class CCS(Saveable, BaseEstimator, kind="ccs"):
    """A sigmoid probe that gives a statement and its negation probabilities that sum to 1 and are far from 1/2.

    It minimizes `mean((p_yes + p_no - 1)^2 + min(p_yes, p_no)^2) + penalty * |weights|^2 / 2`. Row i of `yes` and row
    i of `no` are a pair. Each side is centered on its training mean, which removes whatever all negations share, and
    each dimension is scaled to unit variance. With `wordings`, each wording has its own means, and a new pair is
    centered on those that are nearest to it.

    Args:
        n_restarts: The number of random initializations. The one with the lowest objective is selected.
        penalty: The strength of the L2 penalty. Without it, a loss of 0 is only reached at infinity.
        seed: The seed of the initializations.
        tol: A restart stops when its estimated remaining decrease is below this fraction of its objective.
        max_iter: The maximum number of solver iterations.
        transfer: Accept activations from a model or site other than that of the training rows.

    Attributes:
        coef_: `[d]` weights. A side's logit is `(rows - its mean) @ coef_ + intercept_`.
        intercept_: The intercept.
        oriented_: Whether labels determined the sign. If not, every prediction may be inverted.
        sign_: -1 if `orient` negated `coef_` and `intercept_`, and otherwise 1.
        classes_: The second is predicted when the yes side is true. Without labels, False and True.
        loss_: The selected restart's CCS loss on the training pairs. A probe that ignores its input has 0.2.
        restarts_: Every restart's losses and convergence.
        wording_means_: `[side, wording, d]` means, or None if there is one wording.
    """

    def __init__(
        self,
        n_restarts: int = 10,
        *,
        penalty: float = 0.01,
        seed: int = 0,
        tol: float = 1e-5,
        max_iter: int = 2000,
        transfer: bool = False,
    ) -> None:
        self.n_restarts = n_restarts
        self.penalty = penalty
        self.seed = seed
        self.tol = tol
        self.max_iter = max_iter
        self.transfer = transfer

    def validate_parameters(self) -> None:
        """Raise `TypeError` or `ValueError` for an invalid constructor argument."""
        as_integer("n_restarts", self.n_restarts, 1)
        as_positive_number("penalty", self.penalty)
        as_seed(self.seed)
        as_number("tol", self.tol, 0)
        as_integer("max_iter", self.max_iter, 1)

    def fit(
        self, yes: ArrayLike, no: ArrayLike, labels: ArrayLike | None = None, *, wordings: ArrayLike | None = None
    ) -> Self:
        """Fit the probe. Labels determine only the sign.

        Args:
            yes: `[pair, d]` activations of the statements.
            no: `[pair, d]` activations of their negations.
            labels: One of two classes for each pair. The second in sorted order means that the yes side is true.
            wordings: The template of each pair. Wordings with fewer than 4 pairs are pooled. By default, all pairs
                have one wording.

        Returns:
            This probe.

        Raises:
            ValueError: If the sides differ in shape, model or site, or there are fewer than 2 pairs.
        """
        self.validate_parameters()
        sides = as_paired_rows(yes, no)
        n_pairs, width = sides[0].shape
        if n_pairs < 2:
            raise ValueError(f"CCS requires at least 2 pairs, got {n_pairs}.")
        if labels is not None:
            encode_two_classes(labels, n_pairs)
        wording_indices = _encode_wordings(wordings, n_pairs)
        wording_means = torch.stack([_compute_wording_means(rows, wording_indices) for rows in sides])
        features = sides[0].new_ones(2 * n_pairs, width + 1)
        for half, rows, side_means in zip(features.chunk(2), sides, wording_means, strict=True):
            half[:, :-1] = rows - side_means[wording_indices]
        # One scale for both sides keeps a direction comparable between them.
        _, scale = compute_mean_and_scale(features[:, :-1])
        features[:, :-1] /= scale
        means = torch.stack([compute_mean_and_scale(rows)[0] for rows in sides])
        start = draw_initial_weights(self.n_restarts, width, self.seed).to(features)
        solution, objective = solve_ccs(features, start[:, None], self.penalty, tol=self.tol, max_iter=self.max_iter)
        weights = solution.weights[:, 0]
        best = int(objective.argmin())
        loss = objective - self.penalty * weights[:, :-1].square().sum(1) / 2

        self.coef_ = (weights[best, :-1] / scale).cpu().double().numpy()
        self.intercept_ = float(weights[best, -1])
        self.yes_mean_, self.no_mean_ = means.cpu().double().numpy()
        self.wording_means_ = wording_means.cpu().double().numpy() if wording_indices.any() else None
        self.scale_ = scale.cpu().double().numpy()
        self.loss_ = float(loss[best])
        self.converged_ = bool(solution.converged.all())
        columns = {"objective": objective, "loss": loss, "n_iter": solution.n_iter, "converged": solution.converged}
        self.restarts_ = pd.DataFrame({name: column.tolist() for name, column in columns.items()})
        self.restarts_["chosen"] = self.restarts_.index == best
        self.n_features_in_ = width
        self.provenance_ = get_provenance(yes)
        self.classes_ = np.array([False, True])
        self.sign_ = 1.0
        self.oriented_ = False
        if not self.converged_:
            warnings.warn("CCS did not converge. Set a larger max_iter or penalty.", ConvergenceWarning, stacklevel=2)
        return self if labels is None else self.orient(yes, no, labels)

    def orient(self, yes: ArrayLike, no: ArrayLike, labels: ArrayLike, *, transfer: bool = False) -> Self:
        """Set the sign from labeled pairs. A few suffice; they must not be test pairs.

        Args:
            yes: `[pair, d]` activations of the statements.
            no: `[pair, d]` activations of their negations.
            labels: One of two classes for each pair. The second in sorted order means that the yes side is true.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            This probe.

        Raises:
            ValueError: If `labels` does not have two classes.
        """
        margins = self.decision_function(yes, no, transfer=transfer)
        self.classes_, class_indices = encode_two_classes(labels, len(margins))
        sign = float(compute_orientation(margins, class_indices))
        self.coef_, self.intercept_, self.sign_ = sign * self.coef_, sign * self.intercept_, sign * self.sign_
        self.oriented_ = True
        return self

    def decision_function(self, yes: ArrayLike, no: ArrayLike, *, transfer: bool = False) -> Float[np.ndarray, " pair"]:
        """Compute the yes side's logit minus the no side's.

        Args:
            yes: `[pair, d]` activations of the statements.
            no: `[pair, d]` activations of their negations.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            A margin for each pair, which is positive where `classes_[1]` is predicted.
        """
        yes_logits, no_logits = self._compute_logits(yes, no, transfer)
        return (yes_logits - no_logits).numpy()

    def predict_proba(self, yes: ArrayLike, no: ArrayLike, *, transfer: bool = False) -> Float[np.ndarray, "pair 2"]:
        """Compute uncalibrated class probabilities.

        Args:
            yes: `[pair, d]` activations of the statements.
            no: `[pair, d]` activations of their negations.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            `[pair, 2]` values. The second column is the CCS score, `(p_yes + 1 - p_no) / 2`.
        """
        yes_probability, no_probability = self._compute_logits(yes, no, transfer).sigmoid().numpy()
        score = (yes_probability + 1 - no_probability) / 2
        return np.stack([1 - score, score], axis=1)

    def predict(self, yes: ArrayLike, no: ArrayLike, *, transfer: bool = False) -> np.ndarray:
        """Predict labels.

        Args:
            yes: `[pair, d]` activations of the statements.
            no: `[pair, d]` activations of their negations.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            One of `classes_` for each pair.
        """
        is_yes = self.decision_function(yes, no, transfer=transfer) > 0
        return self.classes_[is_yes.astype(np.int64)]

    def score(self, yes: ArrayLike, no: ArrayLike, labels: ArrayLike, *, transfer: bool = False) -> float:
        """Compute the accuracy.

        Args:
            yes: `[pair, d]` activations of the statements.
            no: `[pair, d]` activations of their negations.
            labels: The true class of each pair.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            The fraction of pairs that are predicted correctly.

        Raises:
            ValueError: If the probe is not oriented, or a label is not one of `classes_`.
        """
        predicted = self.predict(yes, no, transfer=transfer)
        if not self.oriented_:
            raise ValueError("An unoriented CCS has no sign and no accuracy. Pass labels to fit, or call orient first.")
        labels = as_labels(labels, len(predicted))
        require_no_missing(labels, "label", "pair")
        if unknown := set(labels.tolist()) - set(self.classes_.tolist()):
            raise ValueError(f"This CCS's classes are {self.classes_.tolist()}, but a label is {unknown.pop()!r}.")
        return float(np.mean(predicted == labels))

    def losses(self, yes: ArrayLike, no: ArrayLike, *, transfer: bool = False) -> Float[np.ndarray, " pair"]:
        """Compute the CCS loss, which needs no labels and does not depend on the sign.

        Args:
            yes: `[pair, d]` activations of the statements.
            no: `[pair, d]` activations of their negations.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            The consistency loss plus the confidence loss of each pair.
        """
        consistency, confidence = compute_pair_losses(*(self.sign_ * self._compute_logits(yes, no, transfer)).sigmoid())
        return (consistency + confidence).numpy()

    def direction(self) -> Float[Tensor, " d"]:
        """Return the direction along which a statement becomes more likely to be `classes_[1]`.

        Returns:
            A `[d]` unit vector that carries this probe's provenance.

        Raises:
            ValueError: If all coefficients are zero.
        """
        check_is_fitted(self, "coef_")
        return make_unit_direction(self.coef_, self.provenance_)

    def _compute_logits(self, yes: ArrayLike, no: ArrayLike, transfer: bool) -> Float[Tensor, "2 pair"]:
        check_is_fitted(self, "coef_")
        if not (transfer or self.transfer):
            for side in (yes, no):
                require_same_origin(self.provenance_, side, "This CCS")
        sides = as_paired_rows(yes, no)
        if sides[0].shape[1] != self.n_features_in_:
            raise ValueError(f"This CCS was fitted on rows of width {self.n_features_in_}, got {sides[0].shape[1]}.")
        logits = [x @ x.new_tensor(self.coef_) for x in center_pairs(self, *sides)]
        return torch.stack(logits).cpu().double() + self.intercept_


def as_paired_rows(yes: ArrayLike, no: ArrayLike) -> tuple[Rows, Rows]:
    require_common_origin(get_provenance(yes), get_provenance(no), "yes and no")
    yes_rows = as_rows(yes)
    no_rows = as_rows(no)
    if len(yes_rows) != len(no_rows):
        raise ValueError(f"yes and no must have the same number of rows, got {len(yes_rows)} and {len(no_rows)}.")
    if yes_rows.shape[1] != no_rows.shape[1]:
        raise ValueError(f"yes has width {yes_rows.shape[1]}, but no has width {no_rows.shape[1]}.")
    return yes_rows, no_rows.to(yes_rows)


def find_nearest_wordings(ccs: CCS, yes: Rows, no: Rows) -> Int[np.ndarray, " pair"]:
    """Return the index of the wording whose means are nearest to each pair, in standardized units."""
    if ccs.wording_means_ is None:
        return np.zeros(len(yes), dtype=np.int64)
    scale = yes.new_tensor(ccs.scale_)
    # Subtracting the overall mean first avoids cancellation in the distances.
    squared_distances = [
        torch.cdist((x - x.new_tensor(mean)) / scale, x.new_tensor(wording_means - mean) / scale).square()
        for x, mean, wording_means in zip((yes, no), (ccs.yes_mean_, ccs.no_mean_), ccs.wording_means_, strict=True)
    ]
    return torch.add(*squared_distances).argmin(1).cpu().numpy()


def center_pairs(ccs: CCS, yes: Rows, no: Rows) -> tuple[Rows, Rows]:
    """Subtract from each side its training mean in the pair's wording."""
    if ccs.wording_means_ is None:
        return yes - yes.new_tensor(ccs.yes_mean_), no - no.new_tensor(ccs.no_mean_)
    indices = torch.tensor(find_nearest_wordings(ccs, yes, no), device=yes.device)
    yes_means, no_means = yes.new_tensor(ccs.wording_means_)[:, indices]
    return yes - yes_means, no - no_means


def _encode_wordings(wordings: ArrayLike | None, n_pairs: int) -> Int[np.ndarray, " pair"]:
    """Return consecutive indices. Small wordings are pooled, and join the largest if the pool is small too."""
    if wordings is None:
        return np.zeros(n_pairs, dtype=np.int64)
    wordings = as_row_values("wordings", wordings, n_pairs)
    require_no_missing(wordings, "wording", "pair")
    indices = pd.factorize(wordings)[0]
    counts = np.bincount(indices)
    is_small = counts[indices] < _MIN_WORDING_PAIRS
    indices[is_small] = -1 if is_small.sum() >= _MIN_WORDING_PAIRS else counts.argmax()
    return pd.factorize(indices)[0]


def _compute_wording_means(rows: Rows, wording_indices: np.ndarray) -> Float[Tensor, "wording d"]:
    indices = torch.tensor(wording_indices, device=rows.device)
    subsets = (rows[indices == index] for index in range(wording_indices.max() + 1))
    return torch.stack([compute_mean_and_scale(subset)[0] for subset in subsets])


def draw_initial_weights(n_restarts: int, width: int, seed: int) -> Float[Tensor, "restart d+1"]:
    """Draw weights and an intercept as `torch.nn.Linear` does, identically on every device."""
    uniform = torch.rand(n_restarts, width + 1, generator=torch.Generator().manual_seed(as_seed(seed)))
    return (2 * uniform - 1) / width**0.5


def encode_two_classes(labels: ArrayLike, n_pairs: int) -> tuple[np.ndarray, np.ndarray]:
    classes, class_indices = encode_classes(labels, n_pairs)
    if len(classes) > 2:
        raise ValueError(f"labels must have two classes, for which side of a pair is true, got {len(classes)}.")
    return classes, class_indices


def compute_orientation(margins: Float[np.ndarray, "... pair"], class_indices: np.ndarray) -> Float[np.ndarray, "..."]:
    """Compute the sign, 1 or -1, that gives the higher balanced accuracy."""
    covariance = (margins > 0) @ (class_indices - class_indices.mean())
    return np.where(covariance < 0, -1.0, 1.0)
