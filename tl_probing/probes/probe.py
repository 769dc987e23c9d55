"""The base class of classifying probes: label encoding, validation on held-out rows, and prediction."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, Self, get_args

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from tl_probing.artifacts.provenance import Provenance
from tl_probing.data.activation_tensor import get_provenance
from tl_probing.data.arguments import as_integer, require_choice
from tl_probing.data.labels import as_labels, encode_classes, require_no_missing
from tl_probing.data.splits import split_by_group
from tl_probing.numerics.rows import as_rows
from tl_probing.probes.estimator import Estimator, get_row_groups
from tl_probing.probes.scores import compute_label_bits
from tl_probing.probes.solvers.logistic import compute_log_probabilities

type ClassIndices = Int[np.ndarray, " row"]
# True where a fold holds a row out.
type Folds = Bool[np.ndarray, "fold row"]
type ClassWeight = str | Mapping[Hashable, float] | None
Criterion = Literal["accuracy", "log_loss"]

_DEV_FRACTION = 0.2


class Task(NamedTuple):
    """Sorted labels, and vectors of indices into them. The first vector selects the settings of all."""

    classes: np.ndarray
    targets: Sequence[ClassIndices]


class Probe(ClassifierMixin, Estimator, ABC):
    """The base class of classifiers of activations, for labels of any one type.

    A subclass implements `fit_matrix` and `compute_logits`. As in scikit-learn, its constructor only stores its
    arguments, and the names of fitted attributes end in an underscore. Declare a kind to make it saveable:
    `class MyProbe(tlp.Probe, kind="my probe")`.

    Attributes:
        classes_: The sorted labels. A class index is an index into this array.
        converged_: True unless fitting sets it to False, in which case `fit` warns.
        validation_: If rows were held out, a row per setting: `accuracy`, `log_loss` (nats), `converged`, `chosen`.
    """

    classes_: np.ndarray
    converged_: bool
    validation_: pd.DataFrame

    def fit_matrix(self, x: Float[Tensor, "row d"], class_indices: Int[Tensor, " row"]) -> None:
        """Set the fitted attributes from one training matrix. A subclass implements this or `fit_jointly`.

        Args:
            x: A copy of the training rows, finite and in float32 or float64. Gradients are enabled.
            class_indices: Each row's index into `classes_`, on the device of `x`. Every class occurs.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement fit_matrix.")

    @abstractmethod
    def compute_logits(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row output"]:
        """Compute the logits of each row, independently of the other rows.

        Args:
            x: Rows in float32 or float64, on any device. They must not be modified.

        Returns:
            A column per class. Two classes may have one column instead: the log-odds of `classes_[1]`.
        """

    def fit_jointly(
        self,
        probes: Sequence[Self],
        x: Float[Tensor, "row d"],
        targets: Sequence[ClassIndices],
        held_out: Folds | None,
    ) -> None:
        """Fit several probes on one matrix. The default calls `fit_matrix` on each; override it to batch the fits.

        Args:
            probes: This probe, then copies of it for control tasks. Their `classes_` are set.
            x: The training rows. They must not be modified.
            targets: The class indices for each probe. A class may be absent.
            held_out: A `[fold, row]` mask of the rows on which to select settings, or None. Unless this method
                sets `validation_`, it is called again on each fold's other rows to compute that table.
        """
        for probe, class_indices in zip(probes, targets, strict=True):
            present, class_indices = np.unique(class_indices, return_inverse=True)
            probe.classes_ = probe.classes_[present]
            if len(present) > 1:
                with torch.inference_mode(False), torch.enable_grad():
                    probe.fit_matrix(x.clone(), torch.tensor(class_indices, device=x.device))
                probe._finalize_fit(x)

    @property
    def n_parameters_(self) -> int:
        """The parameter count: by default, the elements of all fitted tensors, arrays and modules."""
        check_is_fitted(self, "classes_")
        fitted = {name for name in vars(self) if name.endswith("_")} - {"classes_", "feature_names_in_"}
        return _count_elements([getattr(self, name) for name in fitted])

    def validate_parameters(self) -> None:
        """Raise `TypeError` or `ValueError` for an invalid constructor argument. `fit` calls it first."""
        if not isinstance(class_weight := getattr(self, "class_weight", None), dict):
            require_choice("class_weight (unless it is a dict)", class_weight, (None, "balanced"))
        require_choice("choose_by", getattr(self, "choose_by", "accuracy"), get_args(Criterion))

    def fit(self, X: ArrayLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the probe.

        Args:
            X: `[row, d]` activations.
            y: A label of any type for each row.
            groups: A group for each row; a group's rows are held out together. Defaults to those of `acts[site]`.

        Returns:
            This probe.

        Raises:
            ValueError: If `X` is not a finite matrix, or `y` has missing values or fewer than two classes.
        """
        self.validate_parameters()
        x = self._validate_rows(X, reset=True)
        classes, class_indices = encode_classes(self._validate_targets(y), len(x))
        groups = None if groups is None else as_labels(groups, len(x), "group")
        held_out = None
        if self._needs_held_out_rows():
            held_out = self._select_held_out_rows(class_indices, get_row_groups(X, groups, len(x)))
        self._fit_probes([self], x, get_provenance(X), classes, [class_indices], held_out)
        return self

    def fit_copies(
        self, X: ArrayLike, classes: np.ndarray, codes: Sequence[ClassIndices], held_out: Folds | None
    ) -> list[Self]:
        """Fit a copy of this probe to each of several label vectors, such as a task and its control task.

        Args:
            X: `[row, d]` activations.
            classes: The sorted labels.
            codes: For each copy, each row's index into `classes`.
            held_out: A `[fold, row]` mask of the rows on which the first copy selects the settings of all, or None.

        Returns:
            The fitted copies, in the order of `codes`.
        """
        self.validate_parameters()
        probes = [clone(self) for _ in codes]
        self._fit_probes(probes, as_rows(X), get_provenance(X), classes, codes, held_out)
        return probes

    def _fit_task_copies(self, X: ArrayLike, tasks: Sequence[Task], held_out: Folds | None) -> list[list[Self]]:
        """Return `fit_copies` of each task. A probe that can share work between tasks overrides this."""
        return [self.fit_copies(X, *task, held_out) for task in tasks]

    def decision_function(self, X: ArrayLike, *, transfer: bool = False) -> np.ndarray:
        """Compute logits.

        Args:
            X: `[row, d]` activations.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            `[row, class]` logits; with two classes, the `[row]` log-odds of `classes_[1]`.
        """
        return self._predict_logits(X, transfer).squeeze(1).cpu().numpy()

    def predict_log_proba(self, X: ArrayLike, *, transfer: bool = False) -> Float[np.ndarray, "row classes"]:
        """Compute log-probabilities.

        Args:
            X: `[row, d]` activations.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            `[row, class]` natural logarithms, in the order of `classes_`.
        """
        logits = self._predict_logits(X, transfer).cpu().double()
        return logits.numpy() if len(self.classes_) == 1 else compute_log_probabilities(logits.T).T.numpy()

    def predict_proba(self, X: ArrayLike, *, transfer: bool = False) -> Float[np.ndarray, "row classes"]:
        """Compute probabilities.

        Args:
            X: `[row, d]` activations.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            `[row, class]` probabilities, in the order of `classes_`.
        """
        return np.exp(self.predict_log_proba(X, transfer=transfer))

    def predict(self, X: ArrayLike, *, transfer: bool = False) -> np.ndarray:
        """Predict labels.

        Args:
            X: `[row, d]` activations.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            The most probable label of each row.
        """
        class_indices = self.predict_log_proba(X, transfer=transfer).argmax(axis=1)
        return self.classes_[class_indices]

    def score(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, *, transfer: bool = False
    ) -> float:
        """Compute the accuracy.

        Args:
            X: `[row, d]` activations.
            y: The true label of each row.
            sample_weight: A weight for each row. Defaults to equal weights.
            transfer: Accept rows from another model or site, which otherwise raise `ValueError`.

        Returns:
            The weighted fraction of rows that are predicted correctly.

        Raises:
            ValueError: If a label is missing, or only one of `y` and `classes_` holds strings.
        """
        predicted = self.predict(X, transfer=transfer)
        labels = as_labels(y, len(predicted))
        require_no_missing(labels, "label")
        first_class = self.classes_.tolist()[0]
        first_label = labels.tolist()[0]
        if isinstance(first_class, str) != isinstance(first_label, str):
            raise ValueError(f"This probe's classes are like {first_class!r}, but y has labels like {first_label!r}.")
        weights = None if sample_weight is None else np.asarray(sample_weight)
        return float(np.average(predicted == labels, weights=weights))

    def _needs_held_out_rows(self) -> bool:
        """Return whether `fit` selects settings on held-out rows, and therefore needs the groups."""
        return False

    def _select_held_out_rows(self, class_indices: ClassIndices, groups: np.ndarray) -> Folds:
        raise NotImplementedError

    def _finalize_fit(self, x: Float[Tensor, "row d"]) -> None:
        """Validate and convert the attributes that `fit_matrix` set."""

    def _fit_probes(
        self,
        probes: Sequence[Self],
        x: Float[Tensor, "row d"],
        provenance: Provenance,
        classes: np.ndarray,
        targets: Sequence[ClassIndices],
        held_out: Folds | None,
    ) -> None:
        self._fit_tasks([probes], x, provenance, [Task(classes, targets)], held_out)

    def _fit_tasks(
        self,
        task_probes: Sequence[Sequence[Self]],
        x: Float[Tensor, "row d"],
        provenance: Provenance,
        tasks: Sequence[Task],
        held_out: Folds | None,
    ) -> None:
        """Fit a probe to each target of each task."""
        probes = [*copies for copies in task_probes]
        for copies, task in zip(task_probes, tasks, strict=True):
            for probe in copies:
                probe.__dict__.pop("validation_", None)
                probe.classes_ = task.classes
                probe.provenance_ = provenance
                probe.n_features_in_ = x.shape[1]
                probe.converged_ = True
        try:
            self._solve_tasks(task_probes, x, tasks, held_out)
        except BaseException:
            # An interrupted refit must not pair the new classes with the old weights.
            for probe in probes:
                del probe.classes_, probe.provenance_
            raise
        if not all(probe.converged_ for probe in probes):
            message = f"{self.describe()['family']} did not converge. Set a larger max_iter or a stronger penalty."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        for (probe, *_), task in zip(task_probes, tasks, strict=True):
            if held_out is not None and not hasattr(probe, "validation_"):
                probe.validation_ = probe._cross_validate(x, task.classes, task.targets[0], held_out)

    def _solve_tasks(
        self, task_probes: Sequence[Sequence[Self]], x: Tensor, tasks: Sequence[Task], held_out: Folds | None
    ) -> None:
        for probes, task in zip(task_probes, tasks, strict=True):
            probes[0].fit_jointly(probes, x, task.targets, held_out)

    def _cross_validate(
        self, x: Float[Tensor, "row d"], classes: np.ndarray, class_indices: ClassIndices, held_out: Folds
    ) -> pd.DataFrame:
        """Score each fold with a copy that is fitted on the other rows."""
        is_correct, bits, converged = [], [], []
        for fold in held_out:
            mask = torch.tensor(fold, device=x.device)
            present, train_indices = np.unique(class_indices[~fold], return_inverse=True)
            (probe,) = self.fit_copies(x[~mask], classes[present], [train_indices], None)
            log_probabilities = probe.predict_log_proba(x[mask])
            columns = pd.Index(present).get_indexer(class_indices[fold])
            is_correct.append(pd.Index(probe.classes_).get_indexer(probe.predict(x[mask])) == columns)
            bits.append(compute_label_bits(log_probabilities, columns, len(classes) - len(present), len(train_indices)))
            converged.append(probe.converged_)
        scores = {"accuracy": np.concatenate(is_correct).mean(), "log_loss": np.concatenate(bits).mean() * np.log(2)}
        return pd.DataFrame([scores | {"converged": all(converged), "chosen": True}])

    def _compute_row_weights(self, class_indices: ClassIndices, like: Tensor) -> Float[Tensor, " row"]:
        class_weight = getattr(self, "class_weight", None)
        classes = self.classes_.tolist()
        weights = np.ones(len(classes))
        if isinstance(class_weight, dict):
            if unknown := set(class_weight) - set(classes):
                raise ValueError(f"class_weight names {list(unknown)}, but the classes are {classes}.")
            weights = np.array([class_weight.get(label, 1.0) for label in classes])
            if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
                raise ValueError(f"class_weight must be finite, at least 0 and not all 0, got {class_weight}.")
        elif class_weight is not None:
            present = np.unique(class_indices)
            weights[present] = compute_class_weight(class_weight, classes=present, y=class_indices)
        return torch.tensor(weights[class_indices]).to(like.dtype).to(like.device)

    @torch.no_grad()
    def _predict_logits(self, X: ArrayLike, transfer: bool) -> Float[Tensor, "row output"]:
        logits = self._compute_checked_logits(self._validate_test_rows(X, transfer))
        if logits.isnan().any():
            raise ValueError(f"{type(self).__name__}.compute_logits returned NaN.")
        return logits

    def _compute_checked_logits(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row output"]:
        """Call `compute_logits`, check the shape, and reduce two classes to one column of log-odds."""
        class_count = len(self.classes_)
        if class_count == 1 and type(self).fit_matrix is not Probe.fit_matrix:
            # A fold or a control task can have a single class, for which `fit_matrix` is not called.
            return x.new_zeros(len(x), 1)
        logits = self.compute_logits(x)
        shapes = [(len(x), class_count), (len(x), 1)] if class_count == 2 else [(len(x), class_count)]
        if not isinstance(logits, Tensor) or logits.shape not in shapes:
            actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(
                f"{type(self).__name__}.compute_logits must return a tensor of shape {shapes[0]}, got {actual}."
            )
        return (logits.diff(dim=1) if logits.shape[1] == 2 else logits).to(x)


def as_probe(probe: object, default: Probe) -> Probe:
    """Return the `probe` argument, or `default` for None, after checking its type and its parameters."""
    probe = default if probe is None else probe
    if not isinstance(probe, Probe):
        raise TypeError(
            f"probe must be one of tl_probing's classifiers, another tlp.Probe or an instance of a scikit-learn "
            f"classifier, got {type(probe).__name__}. "
            "For continuous labels, use ridge_sweep."
        )
    probe.validate_parameters()
    return probe


def build_grouped_folds(class_indices: ClassIndices | None, groups: np.ndarray, n_folds: int, seed: int) -> Folds:
    """Partition the groups into `n_folds` folds, stratified by `class_indices` if given."""
    n_folds = as_integer("cv", n_folds, 2)
    return split_by_group(groups, [1] * n_folds, class_indices, seed) == np.arange(n_folds)[:, None]


def select_dev_rows(class_indices: ClassIndices | None, groups: np.ndarray, seed: int) -> Folds:
    """Return a single fold that holds out a fifth of the groups, stratified by `class_indices` if given."""
    return (split_by_group(groups, [1 - _DEV_FRACTION, _DEV_FRACTION], class_indices, seed) == 1)[None]


def find_best_row(
    accuracy: np.ndarray | pd.Series, log_loss: np.ndarray | pd.Series, choose_by: Criterion = "accuracy"
) -> int:
    """Return the index of the highest accuracy with ties broken by log-loss, or of the lowest log-loss."""
    return int(np.lexsort((log_loss, -np.round(accuracy, 6) * (choose_by == "accuracy")))[0])


def _count_elements(value: object) -> int:
    if isinstance(value, nn.Module):
        return _count_elements(list(value.parameters()))
    if isinstance(value, list | tuple):
        return sum(map(_count_elements, value))
    return int(np.prod(value.shape)) if isinstance(value, Tensor | np.ndarray) else 0
