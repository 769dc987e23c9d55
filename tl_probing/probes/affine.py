"""Probes whose logits are an affine function of the activations, and which therefore have a direction."""

from collections.abc import Hashable

import numpy as np
import torch
from jaxtyping import Float
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from tl_probing.artifacts.provenance import Provenance
from tl_probing.data.activation_tensor import attach_provenance
from tl_probing.data.labels import as_array
from tl_probing.numerics.matmul import linear
from tl_probing.probes.probe import Probe


class AffineProbe(Probe):
    """The base class of probes whose logits are `x @ coef_.T + intercept_`.

    A subclass implements only `fit_matrix`, which sets `coef_` (`[class, d]`) and `intercept_` (`[class]`) as tensors
    or arrays. They are converted to float64 arrays, and the component common to all classes is removed.

    Attributes:
        coef_: `[class, d]` weights in the units of the activations. Two classes have one row, toward `classes_[1]`.
        intercept_: An intercept for each row of `coef_`.
        mean_: The mean of the training rows.
    """

    coef_: np.ndarray
    intercept_: np.ndarray
    mean_: np.ndarray

    @property
    def n_parameters_(self) -> int:
        """The number of coefficients and intercepts."""
        return self.coef_.size + self.intercept_.size

    def direction(self, label: Hashable = None) -> Float[Tensor, " d"]:
        """Return the direction along which a class becomes more probable.

        Args:
            label: The class. With two classes, it defaults to `classes_[1]`.

        Returns:
            A `[d]` unit vector that carries this probe's provenance.

        Raises:
            ValueError: If `label` is not a class, or its coefficients are all zero.
        """
        check_is_fitted(self, "classes_")
        classes = self.classes_.tolist()
        label = classes[1] if label is None and len(classes) == 2 else label
        if label not in classes:
            raise ValueError(f"label must be the class to point toward, one of {classes}, got {label!r}.")
        coefficients = np.concatenate([-self.coef_, self.coef_]) if len(classes) == 2 else self.coef_
        return make_unit_direction(coefficients[classes.index(label)], self.provenance_)

    def compute_logits(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row output"]:
        return apply_affine_map(x, self.coef_, self.intercept_, self.mean_)

    def _finalize_fit(self, x: Float[Tensor, "row d"]) -> None:
        coef = as_array(self.coef_).astype(float)
        intercept = as_array(self.intercept_).astype(float)
        class_count = len(self.classes_)
        output_count = 1 if class_count == 2 and len(coef) == 1 else class_count
        if coef.shape != (output_count, x.shape[1]) or intercept.shape != (output_count,):
            raise ValueError(
                f"{type(self).__name__}.fit_matrix must set coef_ of shape {(output_count, x.shape[1])} and "
                f"intercept_ of shape {(output_count,)}, got {coef.shape} and {intercept.shape}."
            )
        # A component common to all classes does not affect the probabilities, so it is not part of a direction.
        if output_count == 2:
            coef, intercept = np.diff(coef, axis=0), np.diff(intercept)
        elif output_count > 2:
            coef, intercept = coef - coef.mean(axis=0), intercept - intercept.mean()
        self.coef_ = coef
        self.intercept_ = intercept
        self.mean_ = as_array(x.mean(0))


def apply_affine_map(
    x: Float[Tensor, "row d"], coef: Float[np.ndarray, "output d"], intercept: np.ndarray, mean: np.ndarray
) -> Float[Tensor, "row output"]:
    # Center first: a large common offset would cause cancellation in float32.
    return linear(x - x.new_tensor(mean), x.new_tensor(coef), x.new_tensor(intercept + coef @ mean))


def make_unit_direction(coefficients: Float[np.ndarray, " d"], provenance: Provenance) -> Float[Tensor, " d"]:
    if not coefficients.any():
        raise ValueError("This probe has no direction: all of its coefficients are zero.")
    vector = torch.tensor(coefficients / np.linalg.norm(coefficients), dtype=torch.float32)
    return attach_provenance(vector, provenance)
