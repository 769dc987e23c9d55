"""The probes that INLP fits in each round: one for each concept."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_probing.data.labels import encode_classes
from tl_probing.erasers.concepts import Concept, make_constant_labels_error
from tl_probing.erasers.eraser import require_rank_below_width
from tl_probing.probes.majority import compute_chance_accuracy
from tl_probing.probes.probe import select_dev_rows
from tl_probing.probes.solvers.design_matrix import DesignMatrix
from tl_probing.probes.solvers.logistic import compute_log_probabilities, compute_logits, solve_logistic

_TOLERANCE = 1e-4
_MAX_ITER = 2000

type DevMask = Bool[np.ndarray, " row"]


class FittedProbe(NamedTuple):
    """Weights that span a probe's row space, its score on the dev rows, and whether its solver converged."""

    weights: Float[Tensor, "output axis"]
    score: float
    converged: bool


class ClassificationTask:
    """Logistic regression, scored by accuracy against the majority class of the dev rows."""

    def __init__(self, values: np.ndarray, is_dev: DevMask, like: Tensor) -> None:
        codes = encode_classes(values, len(values))[1]
        require_rank_below_width(int(codes.max()), like.shape[1])
        self._classes, train = encode_classes(values[~is_dev], int((~is_dev).sum()))
        self._train = torch.from_numpy(train).to(like.device)[None]
        self._dev = values[is_dev]
        self.baseline = compute_chance_accuracy(codes[is_dev])

    def fit(self, design: DesignMatrix, dev: Float[Tensor, "dev axis"], C: float) -> FittedProbe:
        row_weights = dev.new_ones(self._train.shape)
        penalty = dev.new_full((1,), C)
        solution = solve_logistic(
            design, self._train, row_weights, penalty, len(self._classes), tol=_TOLERANCE, max_iter=_MAX_ITER
        )
        predicted = compute_log_probabilities(compute_logits(solution.weights, dev))[0].argmax(0).cpu().numpy()
        weights = solution.weights[0, :, :-1]
        # Only differences between classes' logits matter.
        differences = weights if len(weights) == 1 else weights[1:] - weights[0]
        return FittedProbe(differences, float(np.mean(self._classes[predicted] == self._dev)), bool(solution.converged))


class RegressionTask:
    """Ridge regression, scored by R squared against the training mean."""

    baseline = 0.0

    def __init__(self, values: np.ndarray, is_dev: DevMask, like: Tensor) -> None:
        standardized = torch.from_numpy((values - values[~is_dev].mean()) / values.std()).to(like)
        self._train, self._dev = standardized[~is_dev], standardized[is_dev]

    def fit(self, design: DesignMatrix, dev: Float[Tensor, "dev axis"], C: float) -> FittedProbe:
        weights = (self._train @ design.features / (len(self._train) * design.covariance.variances + 1 / C))[:-1]
        unexplained = (self._dev - dev[:, :-1] @ weights).square().sum() / self._dev.square().sum()
        return FittedProbe(weights[None], 1 - float(unexplained), True)


type Task = ClassificationTask | RegressionTask


def build_tasks(
    concepts: Mapping[Hashable, Concept], groups: np.ndarray, seed: int, like: Tensor
) -> tuple[dict[Hashable, Task], DevMask]:
    """Build a task for each non-constant concept, and the mask of the dev rows that they share."""
    usable = {
        name: concept
        for name, concept in _merge_one_hot_columns(concepts).items()
        if concept.kind == "classes" or np.ptp(concept.values)
    }
    if not usable:
        raise make_constant_labels_error()
    classes = (encode_classes(values, len(groups))[1] for values, kind in usable.values() if kind != "quantity")
    is_dev = select_dev_rows(next(classes, None), groups, seed)[0]
    tasks = {
        name: (RegressionTask if kind == "quantity" else ClassificationTask)(values, is_dev, like)
        for name, (values, kind) in usable.items()
    }
    return tasks, is_dev


def _merge_one_hot_columns(concepts: Mapping[Hashable, Concept]) -> Mapping[Hashable, Concept]:
    """Merge one-hot columns into one concept: separately, each could reach its baseline with classes decodable."""
    if all(concept.kind == "indicator" for concept in concepts.values()):
        matrix = np.stack([concept.values for concept in concepts.values()], axis=1)
        if (matrix.sum(axis=1) == 1).all():
            return {"label": Concept(matrix.argmax(axis=1), "classes")}
    return concepts
