"""Testing whether new activations have the distribution of a monitor's training activations."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy import stats
from torch import Tensor
lazy from matplotlib.figure import Figure

from tl_probing.artifacts.provenance import Provenance
from tl_probing.experiments.splitting import RowSubset
from tl_probing.numerics.matmul import linear
from tl_probing.probes.outlier_detector import OutlierDetector, compute_group_means
from tl_probing.results.intervals import Jackknife
from tl_probing.results.result import Result
from tl_probing.results.verdicts import EFFECT, NO_CLEAR_EFFECT, Verdict
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes

# Drift is tested repeatedly, so its significance level is stricter than that of the intervals.
_SIGNIFICANCE_LEVEL = 0.01
_MIN_STD = 1e-3
_MAX_GROUPS = 1000

type Features = Float[np.ndarray, "group feature"]


@dataclass(eq=False, repr=False)
class Drift(Result, kind="monitor drift"):
    """The result of `Monitor.drift`: the shift in the mean, in the log distance, and along each principal axis.

    The table has the columns feature, shift, ci_low, ci_high, raw_p_value, p_value and drifted. A shift is in standard
    deviations of the training rows; the mean's is the root mean square over dimensions, and has no interval. The
    tests treat groups as the sampling units, and `p_value` is Bonferroni-adjusted for the number of features.
    """

    title = "Have the activations drifted?"

    @property
    def drifted(self) -> bool:
        """Whether any adjusted p-value is below 0.01."""
        return bool(self.table["drifted"].any())

    @property
    def verdict(self) -> Verdict:
        """Whether the rows have drifted, with the most significant shift."""
        if not self.drifted:
            return Verdict(
                NO_CLEAR_EFFECT, f"no drift was found in {len(self.table)} tests at adjusted p < {_SIGNIFICANCE_LEVEL}"
            )
        top_feature = self.table.loc[self.table["p_value"].idxmin()]
        return Verdict(
            EFFECT,
            f"the activations have drifted, most significantly in the feature {top_feature['feature']!r}, by "
            f"{top_feature['shift']:+.2f} standard deviations (adjusted p = {top_feature['p_value']:.1g})",
        )

    def summary(self) -> str:
        """Summarize the result.

        Returns:
            The verdict, and the fractions of outliers and of flagged rows.
        """
        rows = self.provenance["rows"]
        expected = self.provenance["expected_unfamiliar"]
        warning = " Calibration and error rates may no longer hold." if self.drifted else ""
        exclusions = ""
        if rows["left_out"]:
            exclusions = (
                f" The test excludes {rows['left_out']:,} of the given rows, because of overlap with the training rows."
            )
        return (
            f"{self.verdict.format_opening()}{warning} Of {rows['rows']:,} rows in {rows['groups']:,} groups, "
            f"{self.examples['unfamiliar'].mean():.1%} are outliers (expected: {expected:.1%}), and "
            f"{self.examples['flagged'].mean():.1%} are flagged.{exclusions}"
        )

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot each feature's shift with its interval.

        Args:
            ax: One axes. Defaults to a new figure.

        Returns:
            A matplotlib figure.
        """
        table = self.table
        y = np.arange(len(table))
        figure, (axes,) = draw.create_figure(ax=ax, width=6, height=1.2 + 0.2 * len(table))
        colors = [draw.get_color(5) if drifted else draw.get_color(0) for drifted in table["drifted"]]
        draw.plot_zero_line(axes, "x")
        axes.hlines(y, table["ci_low"], table["ci_high"], colors=colors)
        axes.scatter(table["shift"], y, c=colors, s=draw.get_marker_size(0.6) ** 2)
        axes.set_yticks(y, table["feature"].str.capitalize() + np.where(table["drifted"], " (drifted)", ""))
        axes.set_xlabel("Shift (training SD)")
        axes.invert_yaxis()
        return figure


def measure_drift(
    subset: RowSubset, rows: Tensor, scores: pd.DataFrame, detector: OutlierDetector, provenance: Provenance
) -> Drift:
    """Compare `rows`, the activations of `subset`, with the reference groups of `detector`."""
    if (group_count := subset.get_counts()["groups"]) < 2:
        raise ValueError(
            f"A drift test requires rows from at least 2 groups, got {group_count}. "
            "For one text, see the column `unfamiliar`."
        )
    assert (
        detector.group_features is not None and detector.feature_std is not None and detector.group_centers is not None
    )
    features = detector.compute_features(rows).cpu().double().numpy()
    mean_shift = _test_mean_shift(
        detector.compute_group_centers(rows, subset.groups, _MAX_GROUPS), detector.group_centers.to(rows)
    )
    shifts = _test_feature_shifts(
        compute_group_means(features, subset.groups), detector.group_features, detector.feature_std
    )
    table = pd.concat([pd.DataFrame([mean_shift]), shifts], ignore_index=True)
    table.insert(0, "feature", ["mean", "log distance", *(f"axis {index}" for index in range(1, len(shifts)))])
    table = table[["feature", "shift", "ci_low", "ci_high", "raw_p_value"]]
    table = table.assign(p_value=(len(table) * table["raw_p_value"]).clip(0, 1))
    table["drifted"] = table["p_value"] < _SIGNIFICANCE_LEVEL
    log_distance = features[:, 0]
    examples = subset.rows[["example", "position", "text", "group"]].join(scores).assign(distance=np.exp(log_distance))
    return Drift(table, examples, provenance | {"expected_unfamiliar": detector.expected_outlier_rate})


def _test_mean_shift(new: Float[Tensor, "group d"], reference: Float[Tensor, "other d"]) -> dict[str, float]:
    """Test the unbiased squared distance between two means (Chen and Qin 2010), which detects many small shifts.

    Under the null hypothesis each centered group is sign-symmetric, which gives the statistic's variance and skew.
    """
    n, m = len(new), len(reference)
    pooled = torch.cat([new, reference])
    pooled -= pooled.mean(0)
    weights = pooled.new_full((n + m, n + m), -1 / (n * m))
    weights[:n, :n] = 1 / (n * (n - 1))
    weights[n:, n:] = 1 / (m * (m - 1))
    terms = (weights * linear(pooled, pooled)).fill_diagonal_(0) / pooled.shape[1]
    squared_distance = float(terms.sum())
    standard_error = max(float(terms.norm()) * 2**0.5, _MIN_STD**2)
    scaled = terms / standard_error
    skew = max(0.0, 8 * float((linear(scaled, scaled) * scaled).sum()))
    p_value = float(stats.pearson3.sf(squared_distance / standard_error, skew))
    return {"shift": max(0.0, squared_distance) ** 0.5, "raw_p_value": p_value}


def _test_feature_shifts(new: Features, reference: Features, std: Float[np.ndarray, " feature"]) -> pd.DataFrame:
    """Compare each feature's mean over groups, and report its shift in units of `std`."""
    new_mean, reference_mean = (Jackknife.from_rows(means.T, np.arange(len(means))) for means in (new, reference))
    # A constant feature differs only by rounding error, which must not count as a shift.
    reference_mean = replace(reference_mean, variance=reference_mean.variance + _MIN_STD**2 / len(reference))
    # A small sample can underestimate the variance, so that of the training groups is a lower bound.
    minimum_variance = reference_mean.variance * len(reference) / len(new)
    shift = replace(new_mean, variance=np.maximum(new_mean.variance, minimum_variance)).subtract(reference_mean)
    low, high = shift.compute_interval()
    table = pd.DataFrame({"shift": shift.estimate, "ci_low": low, "ci_high": high})
    return table.div(np.maximum(std, _MIN_STD), axis=0).assign(raw_p_value=shift.compute_p_value())
