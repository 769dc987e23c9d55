"""A monitor's scores and flags: of single rows, and of texts whose tokens arrive over several calls."""

from collections.abc import Hashable
from typing import Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from scipy.special import expit
from torch import Tensor

from tl_probing.activations.settings import ExtractionSettings
from tl_probing.artifacts.provenance import Provenance
from tl_probing.data.labels import as_array
from tl_probing.experiments.monitoring.calibration import Calibration
from tl_probing.experiments.monitoring.threshold import OperatingPoint
from tl_probing.numerics.rows import as_tensor
from tl_probing.probes.estimator import require_same_origin
from tl_probing.probes.outlier_detector import OutlierDetector
from tl_probing.probes.probe import Probe
from tl_probing.probes.sequence.base import SequenceProbe
from tl_probing.probes.sequence.pooling import RunningPool, pool_first, pool_max, pool_mean
from tl_probing.probes.solvers.logistic import compute_log_probabilities

Unit = Literal["token", "text", "last token"]
# How the scores of a text's rows become one score. None if each row is flagged separately.
type Aggregation = Literal["max", "last"] | None

ERROR_SUBJECT = "This monitor"
_POOLS = {"first": pool_first, "mean": pool_mean, "max": pool_max}


class Scorer:
    """The base class of `Monitor`, which applies its probe, calibration and threshold to activations."""

    site: str
    provenance: Provenance
    probe: Probe
    positive: Hashable
    outlier_detector: OutlierDetector
    aggregation: Aggregation
    calibration: Calibration | None
    costs: tuple[float, float]
    operating_point: OperatingPoint | None

    @property
    def unit(self) -> Unit:
        """What is flagged, and what the threshold and the error rates are for."""
        if self.aggregation is None:
            return "text" if ExtractionSettings.from_provenance(self.provenance).unit == "text" else "token"
        return "text" if self.aggregation == "max" else "last token"

    @property
    def threshold(self) -> float:
        """The probability above which a unit is flagged: that of `set_threshold`, or else the one of lowest cost."""
        if self.operating_point is not None:
            slope, intercept = self._get_sigmoid()
            return float(expit(slope * self.operating_point["score"] + intercept))
        false_positive_cost, false_negative_cost = self.costs
        return false_positive_cost / (false_positive_cost + false_negative_cost)

    @torch.no_grad()
    def measure(self, x: Float[Tensor, "row d"], *, transfer: bool = False) -> Float[Tensor, "row 2"]:
        """Compute raw scores on the device of `x`.

        Args:
            x: `[row, d]` activations.
            transfer: Accept rows of another model or site.

        Returns:
            `[row, 2]`: the probe's log-odds of the positive class, and the log distance from the training rows.

        Raises:
            ValueError: If `x` has another shape, or comes from another model or site.
            TypeError: If the probe is a sequence probe, which has no score for a single row.
        """
        if not transfer:
            require_same_origin(self.provenance, x, ERROR_SUBJECT)
        x = as_tensor(x)
        if x.ndim != 2:
            raise ValueError(f"x must be a [row, d] matrix, got shape {tuple(x.shape)}.")
        require_width(self.probe, x)
        return self._measure_rows(x)

    def judge(self, measured: Float[Tensor | np.ndarray, "row 2"]) -> pd.DataFrame:
        """Apply the calibration and the thresholds to raw scores.

        Args:
            measured: The output of `measure`.

        Returns:
            A table with the columns score, probability, flagged and unfamiliar.
        """
        score, log_distance = as_array(measured).astype(float).T
        slope, intercept = self._get_sigmoid()
        return pd.DataFrame(
            {
                "score": score,
                "probability": expit(slope * score + intercept),
                "flagged": self.find_flagged(score),
                "unfamiliar": ~(log_distance <= self.outlier_detector.cutoff),
            }
        )

    def find_flagged(self, score: Float[np.ndarray, " row"]) -> Bool[np.ndarray, " row"]:
        """Apply the threshold.

        Args:
            score: The probe's raw log-odds.

        Returns:
            Which scores are above the threshold or NaN.
        """
        score = score.astype(float)
        if self.operating_point is not None:
            # Probabilities near 1 would round to a tie.
            return ~(score <= self.operating_point["score"])
        slope, intercept = self._get_sigmoid()
        return ~(expit(slope * score + intercept) <= self.threshold)

    def __repr__(self) -> str:
        state = f"calibrated on {self.calibration['rows']:,} rows" if self.calibration else "not calibrated"
        if self.operating_point is not None:
            state = f"set for {100 * self.operating_point['false_positive_rate']:g}% of negative {self._unit_noun}s"
        return f"Monitor(flags {self.positive!r} above {self.threshold:.3g} at {self.site}, {state})"

    @property
    def _unit_noun(self) -> str:
        return "token" if self.unit == "token" else "text"

    def _get_sigmoid(self) -> tuple[float, float]:
        return (self.calibration["slope"], self.calibration["intercept"]) if self.calibration else (1.0, 0.0)

    def _measure_rows(self, x: Float[Tensor, "row d"], logits: Tensor | None = None) -> Float[Tensor, "row 2"]:
        """Return the positive class's log-odds, by default from the probe's logits of `x`, and the log distance."""
        by_class = compute_log_probabilities((self.probe._compute_checked_logits(x) if logits is None else logits).T)
        index = self.probe.classes_.tolist().index(self.positive)
        log_odds = by_class[index] - torch.cat([by_class[:index], by_class[index + 1 :]]).logsumexp(0)
        return torch.stack([log_odds, self.outlier_detector.compute_features(x)[:, 0]], dim=1)


class ScoreStream:
    """Scores tokens that arrive over several calls. A pooled or a sequence monitor scores each token's text so far."""

    def __init__(self, monitor: Scorer) -> None:
        extraction = ExtractionSettings.from_provenance(monitor.provenance)
        pool = _POOLS.get(extraction.pool or "") if extraction.unit == "text" else None
        self._monitor = monitor
        self._pool = pool and RunningPool(pool)
        self._logit_stream = monitor.probe.start_stream() if isinstance(monitor.probe, SequenceProbe) else None

    @property
    def pools_activations(self) -> bool:
        return self._pool is not None

    @property
    def reads_earlier_tokens(self) -> bool:
        return self._pool is not None or self._logit_stream is not None

    @torch.no_grad()
    def measure(self, x: Float[Tensor, "row d"], text: Int[np.ndarray, " row"]) -> Float[Tensor, "row 2"]:
        """Return each row's log-odds and log distance. The rows of one text must be adjacent and in order."""
        require_width(self._monitor.probe, x)
        x = self._pool.update(x, text) if self._pool else x
        return self._monitor._measure_rows(x, self._logit_stream(x, text) if self._logit_stream else None)


def require_width(probe: Probe, x: Float[Tensor, "row d"]) -> None:
    if x.shape[1] != probe.n_features_in_:
        raise ValueError(f"The monitor's probe takes rows of width {probe.n_features_in_}, got {x.shape[1]}.")
