"""Converting a `direction` or `basis` argument to an orthonormal basis with its provenance."""

import reprlib
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
lazy from sklearn.pipeline import Pipeline
lazy from sklearn.preprocessing import StandardScaler

from tl_probing.artifacts.provenance import Provenance
from tl_probing.artifacts.saveable import Saveable
from tl_probing.data.activation_tensor import get_provenance
from tl_probing.numerics.moments import get_widest_float
from tl_probing.numerics.rows import as_tensor
lazy from tl_probing.probes.sklearn_estimator import SklearnAdapter

# Above the rounding error of float32 columns.
_RANK_TOLERANCE = 1e-5


@dataclass(eq=False, repr=False)
class SteeringVector(Saveable, kind="steering vector"):
    """A steering vector with its shuffled-label controls, from `mean_difference` or `probe_vectors`.

    Attributes:
        vector: The `[d]` vector.
        shuffled: The `[draw, d]` vectors that the same method gave with the labels shuffled. `steer_sweep` rescales
            them to the norm of `vector`.
        provenance: The model, the site and the method.
    """

    vector: Float[Tensor, " d"]
    shuffled: Float[Tensor, "draw d"]
    provenance: Provenance

    def __repr__(self) -> str:
        return f"SteeringVector(norm {self.vector.norm():.3g}, {len(self.shuffled)} shuffled-label controls)"


@dataclass(frozen=True, eq=False)
class Direction:
    """A direction or a subspace, as `Edit.get_direction` returns it.

    Attributes:
        basis: Orthonormal `[d, rank]` columns. The first one is the given first column, scaled to unit length.
        provenance: What it was fitted on.
        shuffled: The `[draw, d]` shuffled-label controls of a `SteeringVector`, or None.
    """

    basis: Float[Tensor, "d rank"]
    provenance: Provenance
    shuffled: Float[np.ndarray, "draw d"] | None = None


class HasBasis(Protocol):
    @property
    def basis(self) -> Float[Tensor, "d rank"]: ...


type DirectionLike = ArrayLike | SteeringVector | BaseEstimator | HasBasis


def as_direction(direction: DirectionLike, name: str = "direction") -> Direction:
    """Convert a `[d]` vector, `[d, rank]` columns, a `SteeringVector`, a fitted probe or an object with a `basis`.

    Erasers, and TransformerLens's `DASResult` and `LearnedSubspace`, have a `basis`. A probe of more than two classes
    gives the span of its class directions. `name` is the parameter's name in error messages.
    """
    if isinstance(direction, Direction):
        return direction
    if isinstance(direction, SteeringVector):
        return Direction(_orthonormalize(direction.vector, name), direction.provenance, copy_shuffled(direction))
    if isinstance(direction, BaseEstimator):
        return Direction(_orthonormalize(_get_probe_span(direction, name), name), getattr(direction, "provenance_", {}))
    if hasattr(direction, "basis"):
        return Direction(_orthonormalize(direction.basis, name), getattr(direction, "provenance", {}))
    return Direction(_orthonormalize(direction, name), get_provenance(direction))


def as_replacement_basis(direction: DirectionLike, shape: tuple[int, ...]) -> Float[Tensor, "d rank"]:
    """Convert the argument of `Edit.replace_direction`, which must have the `[d, rank]` of the replaced basis."""
    basis = as_direction(direction).basis
    if basis.shape != shape:
        raise ValueError(
            f"direction must have the shape {list(shape)} of the one it replaces, got {list(basis.shape)}."
        )
    return basis


def copy_shuffled(vector: SteeringVector) -> Float[np.ndarray, "draw d"] | None:
    """Return the controls as an array, which an edit can hold without its being moved to the device in each pass."""
    return as_tensor(vector.shuffled).detach().cpu().numpy().copy() if len(vector.shuffled) else None


def _get_probe_span(probe: Any, name: str) -> ArrayLike:
    check_is_fitted(probe)
    # A sweep wraps a scikit-learn estimator.
    estimator = probe.estimator_ if isinstance(probe, SklearnAdapter) else probe
    *transforms, final = [step for _, step in estimator.steps] if isinstance(estimator, Pipeline) else [estimator]
    coefficients = np.atleast_2d(getattr(final, "coef_", ()))
    if len(coefficients) == 1 and hasattr(estimator, "direction"):
        return estimator.direction()
    if not coefficients.size:
        raise TypeError(f"{name} must be a linear probe, but {type(final).__name__} has no coef_.")
    for transform in transforms:
        if not isinstance(transform, StandardScaler):
            raise TypeError(f"{name} is a pipeline with the step {transform!r}, but only StandardScaler is supported.")
        # The last step's coefficients are in standardized units.
        coefficients = coefficients if transform.scale_ is None else coefficients / transform.scale_
    if len(coefficients) == 1:
        return coefficients[0]
    # A component common to all classes does not affect the prediction. The rows of an SVC are pairs of classes.
    if hasattr(final, "classes_") and not hasattr(final, "decision_function_shape"):
        coefficients = coefficients - coefficients.mean(axis=0)
    columns, singular_values, _ = np.linalg.svd(coefficients.T, full_matrices=False)
    return columns[:, singular_values >= _RANK_TOLERANCE * singular_values[0]] * singular_values[0]


def _orthonormalize(values: Any, name: str) -> Float[Tensor, "d rank"]:
    try:
        columns = as_tensor(values)
    except TypeError, ValueError:
        raise TypeError(
            f"{name} must be a [d] or [d, rank] tensor, a SteeringVector, a fitted probe or an eraser, "
            f"got {reprlib.repr(values)}."
        ) from None
    shape = list(columns.shape)
    if columns.ndim not in (1, 2) or not columns.numel():
        raise ValueError(f"{name} must have shape [d] or [d, rank], got {shape}.")
    columns = columns.reshape(len(columns), -1)
    width, rank = columns.shape
    if rank > width:
        raise ValueError(f"{name} must have shape [d] or [d, rank], got {shape}. Transpose it if its rows are vectors.")
    if not columns.isfinite().all():
        raise ValueError(f"{name} contains NaN or infinity.")
    if not columns.any(dim=0).all():
        raise ValueError(f"{name} {'is zero' if rank == 1 else 'has a zero column'}, which has no direction.")
    unit = F.normalize(columns.to(get_widest_float(columns.device)) / columns.abs().amax(dim=0), dim=0)
    if rank == 1:
        return unit.to(columns.dtype)
    # QR would replace a dependent column by an arbitrary direction.
    if (actual_rank := int(torch.linalg.matrix_rank(unit.detach().cpu(), rtol=_RANK_TOLERANCE))) < rank:
        raise ValueError(f"{name} must have linearly independent columns, got rank {actual_rank} with {rank} columns.")
    basis, triangle = torch.linalg.qr(unit)
    return (basis * triangle.diagonal().sign()).to(columns.dtype).contiguous()
