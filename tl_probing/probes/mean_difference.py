"""The mean-difference probe."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.numerics.moments import compute_mean_and_scale
from tl_probing.probes.affine import AffineProbe
from tl_probing.probes.probe import ClassIndices, ClassWeight, Folds
from tl_probing.probes.solvers.logistic import compute_log_probabilities


class MeanDifferenceProbe(AffineProbe, kind="mean-difference probe"):
    """A classifier along the differences of the class means, without standardization (Marks and Tegmark 2023).

    Each class is modeled as an isotropic Gaussian with the within-class variance along those differences. With
    equally frequent classes, or `class_weight="balanced"`, it therefore predicts the nearest class mean.

    Args:
        class_weight: None, "balanced", or a dict with a weight for each label. It scales the class priors.
        transfer: Accept activations from a model or site other than that of the training rows.
    """

    def __init__(self, *, class_weight: ClassWeight = None, transfer: bool = False) -> None:
        self.class_weight = class_weight
        self.transfer = transfer

    def fit_jointly(
        self,
        probes: Sequence[MeanDifferenceProbe],
        x: Float[Tensor, "row d"],
        targets: Sequence[ClassIndices],
        held_out: Folds | None,
    ) -> None:
        mean = compute_mean_and_scale(x)[0]
        centered = x - mean
        for probe, class_indices in zip(probes, targets, strict=True):
            labels = torch.from_numpy(class_indices).to(x.device)
            weights = self._compute_row_weights(class_indices, x)
            coef, centered_intercept = (
                tensor.cpu().double().numpy() for tensor in self._fit_discriminant(centered, labels, weights)
            )
            probe.mean_ = mean.cpu().double().numpy()
            probe.coef_ = coef
            probe.intercept_ = centered_intercept - coef @ probe.mean_
        if held_out is not None:
            self.validation_ = self._score_folds(centered, targets[0], held_out)

    def _fit_discriminant(
        self, centered: Float[Tensor, "row d"], labels: Int[Tensor, " row"], weights: Float[Tensor, " row"]
    ) -> tuple[Float[Tensor, "output d"], Float[Tensor, " output"]]:
        one_hot = F.one_hot(labels, len(self.classes_)).T.to(centered.dtype)
        means = one_hot @ centered / one_hot.sum(1, keepdim=True).clamp_min(1)
        projections = centered @ means.T
        within_class_variance = (projections - (means @ means.T)[labels]).square().mean(0).sum()
        tiny = torch.finfo(torch.float32).tiny
        # Classes with zero variance must still give finite logits.
        within_class_variance += 1e-6 * projections.square().mean(0).sum()
        variance = within_class_variance / means.square().sum().clamp_min(tiny) + tiny
        coef = means / variance
        intercept = (one_hot @ weights).clamp_min(tiny).log() - (coef * means).sum(1) / 2
        return (coef.diff(dim=0), intercept.diff()) if len(means) == 2 else (coef, intercept)

    def _score_folds(
        self, centered: Float[Tensor, "row d"], class_indices: ClassIndices, held_out: Folds
    ) -> pd.DataFrame:
        labels = torch.from_numpy(class_indices).to(centered.device)
        weights = self._compute_row_weights(class_indices, centered)
        correct_weight = total_loss = total_weight = 0.0
        for mask in torch.from_numpy(held_out).to(centered.device):
            coef, intercept = self._fit_discriminant(centered[~mask], labels[~mask], weights[~mask])
            log_probabilities = compute_log_probabilities(F.linear(centered[mask], coef, intercept).T)
            correct_weight += float(((log_probabilities.argmax(0) == labels[mask]) * weights[mask]).sum())
            total_loss -= float((log_probabilities.gather(0, labels[mask][None])[0] * weights[mask]).sum())
            total_weight += float(weights[mask].sum())
        accuracy, log_loss = np.divide([correct_weight, total_loss], total_weight)
        return pd.DataFrame([{"accuracy": accuracy, "log_loss": log_loss, "converged": True, "chosen": True}])
