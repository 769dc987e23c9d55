"""Logistic regression."""

import copy
from collections.abc import Sequence
from itertools import batched
from typing import Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from sklearn.base import clone
from torch import Tensor

from tl_probing.data.activation_tensor import get_provenance
from tl_probing.data.arguments import as_integer, as_number, as_seed
from tl_probing.numerics.rows import as_rows
from tl_probing.probes.affine import AffineProbe
from tl_probing.probes.estimator import as_penalty_list
from tl_probing.probes.probe import (
    ClassIndices,
    ClassWeight,
    Criterion,
    Folds,
    Task,
    build_grouped_folds,
    find_best_row,
)
from tl_probing.probes.solvers.design_matrix import DesignMatrix
from tl_probing.probes.solvers.lbfgs import Weights
from tl_probing.probes.solvers.logistic import (
    compute_log_probabilities,
    compute_logits,
    count_outputs,
    solve_logistic,
    solve_logistic_path,
)

DEFAULT_PENALTIES = (0.001, 0.01, 0.1, 1.0)

# Ranking penalties needs less precision than the final fit.
_SELECTION_TOLERANCE_FACTOR = 100
# A batch of tasks holds a label and a weight for each row of each of its problems.
_MAX_LABELS_PER_BATCH = 1 << 24


class LinearProbe(AffineProbe, kind="linear probe"):
    """Logistic regression on standardized rows, with scikit-learn's objective for `alpha=1 / C`.

    It minimizes `C * sum(row_weight * log_loss) + |weights|^2 / 2`. Intercepts are not penalized.

    Args:
        C: The inverse strength of the L2 penalty, or a list from which grouped cross-validation selects one.
        class_weight: None, "balanced", or a dict with a weight for each label.
        choose_by: Select `C` by held-out "accuracy", with ties broken by log-loss, or by "log_loss".
        cv: The number of folds, when `C` is a list.
        seed: The seed of the folds. The fit itself is deterministic.
        tol: Stop when the estimated remaining decrease is below this fraction of the objective.
        max_iter: The maximum number of solver iterations.
        transfer: Accept activations from a model or site other than that of the training rows.

    Attributes:
        coef_: `[class, d]` weights in the units of the activations. Two classes have one row, toward `classes_[1]`.
        intercept_: An intercept for each row of `coef_`.
        C_: The selected penalty.
    """

    C_: float
    n_iter_: int

    def __init__(
        self,
        C: float | Sequence[float] = 1.0,
        *,
        class_weight: ClassWeight = None,
        choose_by: Criterion = "accuracy",
        cv: int = 5,
        seed: int = 0,
        tol: float = 1e-6,
        max_iter: int = 2000,
        transfer: bool = False,
    ) -> None:
        self.C = C
        self.class_weight = class_weight
        self.choose_by = choose_by
        self.cv = cv
        self.seed = seed
        self.tol = tol
        self.max_iter = max_iter
        self.transfer = transfer

    def validate_parameters(self) -> None:
        super().validate_parameters()
        as_penalty_list(self.C, "C")
        as_integer("cv", self.cv, 2)
        as_seed(self.seed)
        as_number("tol", self.tol, 0)
        as_integer("max_iter", self.max_iter, 1)

    def _needs_held_out_rows(self) -> bool:
        return len(as_penalty_list(self.C, "C")) > 1

    def _select_held_out_rows(self, class_indices: ClassIndices, groups: np.ndarray) -> Folds:
        return build_grouped_folds(class_indices, groups, self.cv, self.seed)

    def fit_jointly(
        self,
        probes: Sequence[LinearProbe],
        x: Float[Tensor, "row d"],
        targets: Sequence[ClassIndices],
        held_out: Folds | None,
    ) -> None:
        self._solve_with_shared_design([probes], x, [Task(self.classes_, targets)], held_out)

    def _fit_task_copies(self, X: ArrayLike, tasks: Sequence[Task], held_out: Folds | None) -> list[list[Self]]:
        self.validate_parameters()
        unfitted = clone(self)
        task_probes = [[copy.copy(unfitted) for _ in task.targets] for task in tasks]
        self._fit_tasks(task_probes, as_rows(X), get_provenance(X), tasks, held_out)
        return task_probes

    def _solve_tasks(
        self, task_probes: Sequence[Sequence[Self]], x: Tensor, tasks: Sequence[Task], held_out: Folds | None
    ) -> None:
        if type(self).fit_jointly is LinearProbe.fit_jointly:
            self._solve_with_shared_design(task_probes, x, tasks, held_out)
        else:
            super()._solve_tasks(task_probes, x, tasks, held_out)

    def _solve_with_shared_design(
        self, task_probes: Sequence[Sequence[LinearProbe]], x: Tensor, tasks: Sequence[Task], held_out: Folds | None
    ) -> None:
        """Solve the tasks in batches of equal class count, on one design matrix."""
        selection_count = 0 if held_out is None else len(held_out) * len(as_penalty_list(self.C, "C"))
        class_counts = np.array([len(task.classes) for task in tasks])
        output_count = sum((len(task.targets) + selection_count) * count_outputs(len(task.classes)) for task in tasks)
        design = DesignMatrix.build_for_solver(x, output_count, is_multiclass=bool(class_counts.max() > 2))
        batch_size = max(1, _MAX_LABELS_PER_BATCH // (len(x) * max(selection_count, len(tasks[0].targets))))
        for class_count in np.unique(class_counts):
            for batch in batched(np.flatnonzero(class_counts == class_count).tolist(), batch_size, strict=False):
                self._solve_batch(design, [task_probes[i] for i in batch], [tasks[i] for i in batch], held_out)

    def _solve_batch(
        self,
        design: DesignMatrix,
        task_probes: list[Sequence[LinearProbe]],
        tasks: list[Task],
        held_out: Folds | None,
    ) -> None:
        features = design.features
        probes = [*copies for copies in task_probes]
        targets = [*task.targets for task in tasks]
        labels = torch.from_numpy(np.stack(targets)).to(features.device)
        row_weights = torch.stack(
            [probe._compute_row_weights(target, features) for probe, target in zip(probes, targets, strict=True)]
        )
        copy_counts = [len(copies) for copies in task_probes]
        penalties = as_penalty_list(self.C, "C")[:1] * len(tasks)
        start = None
        if held_out is not None:
            first = np.cumsum([0, *copy_counts[:-1]]).tolist()
            selectors = [probes[index] for index in first]
            penalties, warm_starts = self._select_penalties(
                selectors, design, labels[first], row_weights[first], held_out
            )
            start = warm_starts.new_zeros(len(probes), *warm_starts.shape[1:])
            start[first] = warm_starts
        penalties = np.repeat(penalties, copy_counts).tolist()
        solution = solve_logistic(
            design,
            labels,
            row_weights,
            features.new_tensor(penalties),
            len(tasks[0].classes),
            tol=self.tol,
            max_iter=self.max_iter,
            start=start,
        )
        mean = design.mean.cpu().double().numpy()
        for probe, C, weights, converged, n_iter in zip(probes, penalties, *solution, strict=True):
            probe.coef_, probe.intercept_ = design.to_input_units(weights)
            probe.mean_ = mean
            probe.C_ = C
            probe.converged_ &= bool(converged)
            probe.n_iter_ = int(n_iter)

    def _select_penalties(
        self,
        probes: Sequence[LinearProbe],
        design: DesignMatrix,
        labels: Int[Tensor, "task row"],
        row_weights: Float[Tensor, "task row"],
        held_out: Folds,
    ) -> tuple[list[float], Weights]:
        """Set each task's `validation_`. Return its best `C`, and the mean of its folds' weights as a warm start."""
        penalties = as_penalty_list(self.C, "C")
        shape = (len(penalties), len(probes), len(held_out))
        masks = torch.from_numpy(held_out).to(labels.device)
        solution = solve_logistic_path(
            design,
            labels.repeat_interleave(len(masks), dim=0),
            (row_weights[:, None] * ~masks).flatten(0, 1),
            design.features.new_tensor(penalties),
            len(probes[0].classes_),
            tol=self.tol * _SELECTION_TOLERANCE_FACTOR,
            max_iter=self.max_iter,
        )
        weights = solution.weights.unflatten(0, shape).transpose(0, 1)
        correct_weights, losses = weights.new_zeros(2, *weights.shape[:2])
        for fold, rows in enumerate(masks):
            features = design.features[rows]
            for task, (task_labels, task_weights) in enumerate(zip(labels[:, rows], row_weights[:, rows], strict=True)):
                log_probabilities = compute_log_probabilities(compute_logits(weights[task, :, fold], features))
                correct_weights[task] += (log_probabilities.max(1).indices == task_labels).to(weights) @ task_weights
                losses[task] -= log_probabilities.gather(1, task_labels.expand(shape[0], 1, -1))[:, 0] @ task_weights
        total_weights = (row_weights * masks.sum(0)).sum(1, keepdim=True).cpu().double()
        accuracies, log_losses = ((sums.cpu().double() / total_weights).numpy() for sums in (correct_weights, losses))
        is_converged = solution.converged.view(shape).all(2).T.cpu().numpy()
        best = []
        for probe, accuracy, log_loss, converged in zip(probes, accuracies, log_losses, is_converged, strict=True):
            best.append(find_best_row(accuracy, log_loss, self.choose_by))
            scores = {"accuracy": accuracy, "log_loss": log_loss, "converged": converged}
            probe.validation_ = pd.DataFrame({"C": penalties, **scores, "chosen": np.arange(shape[0]) == best[-1]})
            probe.converged_ = bool(converged.all())
        return [penalties[index] for index in best], weights[range(len(best)), best].mean(1)
