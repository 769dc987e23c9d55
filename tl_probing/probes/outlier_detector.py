"""Detection of rows outside a probe's training distribution."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.artifacts.saveable import Saveable
from tl_probing.data.splits import encode_groups, split_by_group
from tl_probing.numerics.matmul import linear
from tl_probing.numerics.moments import compute_mean_and_scale
from tl_probing.numerics.principal_axes import compute_principal_axes

_MAX_AXES = 16
_ROWS_PER_AXIS = 4
_MAX_FIT_ROWS = 2000
_MAX_CENTERS = 200
_CUTOFF_QUANTILE = 0.99
_MIN_VARIANCE = 1e-6


@dataclass(eq=False, repr=False)
class OutlierDetector(Saveable, kind="familiar rows"):
    """A Gaussian model of standardized rows, with a variance per principal axis and one for all other directions.

    It is fitted on half of the groups and calibrated on the other half, because in-sample distances are too small.

    Attributes:
        mean: The mean of each dimension.
        scale: The standard deviation of each dimension.
        axes: The principal axes of the standardized rows.
        variances: The variance along each axis, then the mean variance of the other directions.
        cutoff: The log distance above which a row is an outlier.
        expected_outlier_rate: The expected fraction of new in-distribution rows above `cutoff`.
        group_features: The mean features of each calibration group.
        feature_std: The standard deviation of each feature over the calibration rows.
        group_centers: The mean standardized row of up to 200 calibration groups.
    """

    mean: Float[Tensor, " d"]
    scale: Float[Tensor, " d"]
    axes: Float[Tensor, "axis d"]
    variances: Float[Tensor, " axis+1"]
    cutoff: float = 0.0
    expected_outlier_rate: float = 0.0
    group_features: Float[np.ndarray, "group 1+axis"] | None = None
    feature_std: Float[np.ndarray, " 1+axis"] | None = None
    group_centers: Float[Tensor, "group d"] | None = None

    @classmethod
    def from_rows(cls, x: Float[Tensor, "row d"], groups: Int[np.ndarray, " row"], seed: int = 0) -> OutlierDetector:
        if (group_count := len(np.unique(groups))) < 4:
            raise ValueError(f"The outlier detector requires at least 4 groups in train, got {group_count}.")
        is_calibration = split_by_group(groups, [1, 1], seed=seed) == 1
        fit_rows = x[np.random.default_rng(seed).permutation(np.flatnonzero(~is_calibration))[:_MAX_FIT_ROWS]]
        mean, scale = compute_mean_and_scale(fit_rows)
        standardized = (fit_rows - mean) / scale
        axes = compute_principal_axes(
            standardized, min(_MAX_AXES, len(fit_rows) // _ROWS_PER_AXIS, fit_rows.shape[1] - 1)
        )
        variances = _project(standardized, axes)[1].mean(0).clamp_min(_MIN_VARIANCE)
        detector = cls(mean.cpu(), scale.cpu(), axes.cpu(), variances.cpu())

        features = detector.compute_features(x[is_calibration]).cpu().double().numpy()
        rank = min(len(features), int(np.ceil(_CUTOFF_QUANTILE * (len(features) + 1))))
        detector.cutoff = float(np.sort(features[:, 0])[rank - 1])
        detector.expected_outlier_rate = 1 - rank / (len(features) + 1)
        detector.group_features = compute_group_means(features, groups[is_calibration])
        detector.feature_std = features.std(axis=0)
        detector.group_centers = detector.compute_group_centers(
            x[is_calibration], groups[is_calibration], _MAX_CENTERS
        ).cpu()
        return detector

    def compute_group_centers(
        self, x: Float[Tensor, "row d"], groups: np.ndarray, max_groups: int
    ) -> Float[Tensor, "group d"]:
        """Compute the mean standardized row of each group, for a random sample of at most `max_groups` groups."""
        codes = torch.from_numpy(encode_groups(groups)).to(x.device)
        sizes = codes.bincount()
        sums = x.new_zeros(len(sizes), x.shape[1]).index_add_(0, codes, (x - self.mean.to(x)).div_(self.scale.to(x)))
        return (sums / sizes[:, None])[np.random.default_rng(0).permutation(len(sizes))[:max_groups]]

    def compute_features(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row 1+axis"]:
        """Compute each row's log Mahalanobis distance, followed by its coordinate along each axis."""
        mean, scale, axes, variances = (tensor.to(x) for tensor in (self.mean, self.scale, self.axes, self.variances))
        coordinates, squares = _project((x - mean).div_(scale), axes)
        other_count = x.shape[1] - len(axes)
        squared_distance = (squares[:, :-1] / variances[:-1]).sum(1) + other_count * squares[:, -1] / variances[-1]
        return torch.cat([squared_distance.clamp_min(_MIN_VARIANCE).log()[:, None] / 2, coordinates], dim=1)


def compute_group_means(
    values: Float[np.ndarray, "row feature"], groups: np.ndarray
) -> Float[np.ndarray, "group feature"]:
    return pd.DataFrame(values).groupby(groups).mean().to_numpy()


def _project(
    standardized: Float[Tensor, "row d"], axes: Float[Tensor, "axis d"]
) -> tuple[Float[Tensor, "row axis"], Float[Tensor, "row axis+1"]]:
    """Return the coordinates along `axes`, and their squares followed by the mean square of the other directions."""
    coordinates = linear(standardized, axes)
    residual = standardized.square().sum(1, keepdim=True) - coordinates.square().sum(1, keepdim=True)
    return coordinates, torch.cat([coordinates.square(), residual.clamp_min(0) / (axes.shape[1] - len(axes))], dim=1)
