"""A token probe whose scores are pooled over a text."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from tl_probing.artifacts.provenance import Provenance
from tl_probing.data.arguments import as_integer, as_number, as_seed, require_choice
from tl_probing.probes.calibration import fit_platt_scaling
from tl_probing.probes.linear import LinearProbe
from tl_probing.probes.probe import ClassIndices, Folds, Probe, select_dev_rows
from tl_probing.probes.sequence.base import SequenceProbe
from tl_probing.probes.sequence.pooling import Pool, pool_max, pool_mean, pool_moving_average
from tl_probing.probes.sequence.sequences import TokenSequences
from tl_probing.probes.sklearn_probe import as_classifier
from tl_probing.probes.solvers.logistic import compute_log_probabilities, count_outputs
from tl_probing.probes.solvers.networks import score_dev_rows

Pooling = Literal["mean", "max", "ema"]

_MIN_SLOPE = 1e-3


class PooledProbe(SequenceProbe, kind="pooled probe"):
    """Fits a token probe, with each token labeled like its text, and pools its scores over a text.

    A sigmoid that is fitted on the dev texts turns the pooled score into a probability. `SequenceProbe` describes the
    input.

    Args:
        pooling: "mean", "max", or "ema": the highest value of the exponential moving average, which starts at the mean
            score of the training tokens.
        probe: Any classifier of single tokens. By default, `LinearProbe(C=0.01)`.
        decay: With "ema", the weight of the previous average, by default 0.9.
            The average spans about `1 / (1 - decay)` tokens.
        max_tokens: The token probe is fitted on at most this many tokens, which are spread evenly over the texts.
        seed: The seed of the held-out groups and of the sample of tokens.
        transfer: Accept activations from a model or site other than that of the training rows.

    Attributes:
        probe_: The fitted token probe.
        sign_: With two classes, 1 if the scores of the second are pooled and -1 if those of the first. It is selected
            on the dev texts.
        validation_: The dev scores of each sign.
    """

    def __init__(
        self,
        pooling: Pooling = "mean",
        *,
        probe: Probe | None = None,
        decay: float | None = None,
        max_tokens: int = 50_000,
        seed: int = 0,
        transfer: bool = False,
    ) -> None:
        self.pooling = pooling
        self.probe = probe
        self.decay = decay
        self.max_tokens = max_tokens
        self.seed = seed
        self.transfer = transfer

    probe_: Probe
    sign_: int
    center_: Float[Tensor, " output"]
    slope_: Float[Tensor, " output"]
    intercept_: Float[Tensor, " output"]

    @property
    def n_parameters_(self) -> int:
        """The number of parameters of the token probe and the sigmoid."""
        return self.probe_.n_parameters_ + 2 * len(self.slope_)

    def describe(self) -> Provenance:
        """Describe this probe for a result's provenance.

        Returns:
            The class name as `family`, its arguments, and those of the token probe with the prefix `token_`.
        """
        settings = {name: value for name, value in super().describe().items() if not name.startswith("probe")}
        return settings | {f"token_{name}": value for name, value in self._get_token_probe().describe().items()}

    def validate_parameters(self) -> None:
        require_choice("pooling", self.pooling, get_args(Pooling))
        if isinstance(self._get_token_probe(), SequenceProbe):
            raise TypeError(f"probe must classify single tokens, got the sequence probe {self.probe!r}.")
        if self.decay is not None and self.pooling != "ema":
            raise ValueError(f'decay={self.decay} applies only to pooling="ema", got pooling={self.pooling!r}.')
        if self.decay is not None and as_number("decay", self.decay, 0) >= 1:
            raise ValueError(f"decay must be less than 1, got {self.decay}.")
        as_integer("max_tokens", self.max_tokens, 2)
        as_seed(self.seed)

    def fit_jointly(
        self, probes: Sequence[Self], x: Any, targets: Sequence[ClassIndices], held_out: Folds | None
    ) -> None:
        assert held_out is not None
        is_dev = held_out[0]
        train, dev = x[~is_dev], x[is_dev]
        tokens = train.sample_tokens(self.max_tokens, self.seed)
        text = train.get_text_indices()[tokens]
        rows = train.read(tokens)
        token_targets = [target[~is_dev][text] for target in targets]
        token_probe = self._get_token_probe()
        token_dev = None
        if token_probe._needs_held_out_rows():
            token_dev = select_dev_rows(
                token_targets[0], text if train.groups is None else train.groups[text], self.seed
            )
        fitted = token_probe.fit_copies(rows, self.classes_, token_targets, token_dev)
        for probe, token_probe, target in zip(probes, fitted, targets, strict=True):
            if len(token_probe.classes_) < len(self.classes_):
                raise ValueError(
                    f"The training texts have only the classes {token_probe.classes_.tolist()}. Add texts."
                )
            probe.probe_ = token_probe
            probe.converged_ = token_probe.converged_
            probe.center_ = probe._compute_token_logits(rows).mean(0).cpu()
            probe._fit_sigmoid(dev, target[is_dev])

    def _fit_sigmoid(self, dev: TokenSequences, class_indices: ClassIndices) -> None:
        """Set `sign_`, `slope_`, `intercept_` and `validation_`."""
        output_count = count_outputs(len(self.classes_))
        is_class = class_indices == np.arange(len(self.classes_))[-output_count:, None]
        candidates, records = [], []
        for sign in (1, -1) if output_count == 1 and self.pooling != "mean" else (1,):
            self.sign_ = sign
            pooled = self._pool_texts(dev).cpu()
            sigmoids = list(map(_fit_increasing_sigmoid, self.sign_ * pooled.T.double().numpy(), is_class, strict=True))
            self.slope_, self.intercept_ = pooled.new_tensor(sigmoids).T.contiguous()
            log_probabilities = compute_log_probabilities(self._convert_to_logits(pooled).T)
            labels = torch.tensor(class_indices)[None]
            accuracy, log_loss = score_dev_rows(log_probabilities[None], labels, pooled.new_ones(labels.shape))
            candidates.append((self.sign_, self.slope_.clone(), self.intercept_.clone()))
            records.append({"sign": self.sign_, "accuracy": accuracy.item(), "log_loss": log_loss.item()})
        table = pd.DataFrame(records)
        best = int(table["log_loss"].idxmin())
        self.sign_, self.slope_, self.intercept_ = candidates[best]
        self.validation_ = table.assign(converged=self.converged_, chosen=table.index == best)

    def _get_token_probe(self) -> Probe:
        return as_classifier(self.probe, LinearProbe(C=0.01), self.seed)

    @torch.no_grad()
    def _compute_token_logits(self, x: Float[Tensor, "token d"]) -> Float[Tensor, "token output"]:
        logits = self.probe_._compute_checked_logits(x)
        # A shift of all of a token's logits changes no probability, so it must not change a maximum either.
        return logits if logits.shape[1] == 1 else logits - logits.mean(1, keepdim=True)

    def _score_tokens(self, x: Float[Tensor, "token d"]) -> Float[Tensor, "token score"]:
        return self.sign_ * (self._compute_token_logits(x) - self.center_.to(x))

    def _get_pool(self) -> Pool:
        if self.pooling == "ema":
            return partial(pool_moving_average, decay=0.9 if self.decay is None else float(self.decay))
        return pool_max if self.pooling == "max" else pool_mean

    def _convert_to_logits(self, pooled: Float[Tensor, "token pooled"]) -> Float[Tensor, "token output"]:
        log_odds = self.sign_ * self.slope_.to(pooled) * pooled + self.intercept_.to(pooled)
        return log_odds if log_odds.shape[1] == 1 else F.logsigmoid(log_odds)


def _fit_increasing_sigmoid(scores: np.ndarray, is_positive: np.ndarray) -> tuple[float, float]:
    """Fit Platt's sigmoid. If its slope is not positive, keep the scores' order and predict about the base rate."""
    slope, intercept = fit_platt_scaling(scores, is_positive)
    minimum = _MIN_SLOPE / (scores.std() or 1.0)
    return (slope, intercept) if slope > 0 else (minimum, intercept + (slope - minimum) * scores.mean())
