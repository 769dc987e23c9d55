"""INLP's rows after each projection, maintained as a design matrix for the solver."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from tl_probing.numerics.matmul import linear
from tl_probing.numerics.moments import get_widest_float
from tl_probing.probes.solvers.design_matrix import DesignMatrix
from tl_probing.probes.solvers.preconditioner import FeatureCovariance

_MAX_SCALE_RATIO = 5
# Recompute the principal axes only after this many directions are removed: it is slow, and they change little.
_ROTATION_INTERVAL = 12
# For unit-norm weights, smaller singular values are rounding error.
_MIN_SINGULAR_VALUE = 1e-4


class NullspaceProjector:
    """Training rows (`design`) and `dev` rows, from which directions are removed orthogonally.

    The unit is the median standard deviation. Each dimension is first rescaled to within a factor of five of it,
    because a probe gives an outlier dimension a tiny weight, and projecting that out would leave the dimension intact.
    """

    # Directions projected out since the last rotation. The basis still spans them.
    _pending: Float[Tensor, "axis rank"]

    def __init__(self, train: Float[Tensor, "row d"], dev: Float[Tensor, "dev d"]) -> None:
        self.design = design = DesignMatrix.from_rows(train)
        self.dev = F.pad(linear((dev - design.mean) / design.scale, self._axes.T), (0, 1), value=1.0)
        self._removed = train.new_zeros(train.shape[1], 0)
        relative_scale = (design.scale / design.scale.median()).clamp(1 / _MAX_SCALE_RATIO, _MAX_SCALE_RATIO)
        self._unit = design.scale / relative_scale
        self._rotate(*torch.linalg.qr(self._axes * relative_scale[:, None]))

    @property
    def removed(self) -> Float[Tensor, "d rank"]:
        """The directions removed so far, in the units of the input rows."""
        return self._removed.to(get_widest_float(self._unit.device)) * self._unit[:, None]

    def compute_row_space(self, weights: Float[Tensor, "output axis"]) -> Float[Tensor, "axis rank"]:
        """Compute an orthonormal basis of the span of `weights` within the remaining subspace."""
        weights = F.normalize(weights)
        _, singular_values, directions = torch.linalg.svd(
            weights - weights @ self._pending @ self._pending.T, full_matrices=False
        )
        return directions[singular_values > _MIN_SINGULAR_VALUE].T

    def remove(self, directions: Float[Tensor, "axis rank"]) -> None:
        self._removed = torch.cat([self._removed, self._axes @ directions], dim=1)
        self._pending = torch.cat([self._pending, directions], dim=1)
        if self._pending.shape[1] >= _ROTATION_INTERVAL:
            complement = torch.linalg.qr(self._pending, mode="complete").Q[:, self._pending.shape[1] :].T
            self._rotate(linear(self._axes, complement), complement)
            return
        padded = F.pad(directions.T, (0, 1))
        for rows in (self.design.features, self.dev):
            rows.addmm_(linear(padded, rows).T, padded, alpha=-1)

    @property
    def _axes(self) -> Float[Tensor, "d axis"]:
        assert self.design.axes is not None
        return self.design.axes

    def _rotate(self, basis: Float[Tensor, "d new"], to_basis: Float[Tensor, "new axis"]) -> None:
        """Rotate the rows onto the principal axes within `basis`, which follow from the current covariance."""
        design = self.design
        one = self.dev.new_ones(1)
        variances, axes = torch.linalg.eigh(linear(to_basis * design.covariance.variances[:-1], to_basis))
        rotation = torch.block_diag(linear(axes.T, to_basis.T), one)
        self.dev = linear(self.dev, rotation)
        self.design = replace(
            design,
            features=linear(design.features, rotation),
            covariance=FeatureCovariance(torch.cat([variances.clamp_min(0), one])),
            axes=linear(basis, axes.T),
            scale=self._unit,
        )
        self._pending = axes.new_zeros(len(axes), 0)
