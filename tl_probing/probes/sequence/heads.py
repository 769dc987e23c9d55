"""Sequence probes with linear heads that are trained through their pooling: attention and MultiMax."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_probing.data.arguments import as_integer, as_memory_limit, as_positive_number, as_seed
from tl_probing.numerics.matmul import linear
from tl_probing.probes.probe import ClassIndices, ClassWeight, Folds
from tl_probing.probes.sequence.base import SequenceProbe
from tl_probing.probes.sequence.pooling import Pool, pool_attention, pool_max
from tl_probing.probes.sequence.training import HeadTrainer, TokenBatches
from tl_probing.probes.solvers.logistic import count_outputs

_DEFAULT_MEMORY = 2 << 30
_INITIAL_NORM = 0.1
# The factor of the scores inside a softmax over tokens during training. With 1, the penalty keeps attention diffuse,
# and a cue is diluted in texts that are longer than the training texts.
_SHARPNESS = 4


class _HeadProbe(SequenceProbe):
    # The number of weight vectors in a head.
    _vector_count: ClassVar[int]
    # The signs to try with two classes.
    _binary_signs: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        n_heads: int = 4,
        *,
        C: float = 0.1,
        class_weight: ClassWeight = None,
        n_seeds: int = 3,
        learning_rate: float = 0.03,
        patience: int = 5,
        max_iter: int = 200,
        memory: int | None = None,
        seed: int = 0,
        transfer: bool = False,
    ) -> None:
        self.n_heads = n_heads
        self.C = C
        self.class_weight = class_weight
        self.n_seeds = n_seeds
        self.learning_rate = learning_rate
        self.patience = patience
        self.max_iter = max_iter
        self.memory = memory
        self.seed = seed
        self.transfer = transfer

    weights_: Float[Tensor, "vector output head d"]
    intercept_: Float[Tensor, " output"]
    mean_: Float[Tensor, " d"]
    sign_: int
    n_iter_: int

    @property
    def n_parameters_(self) -> int:
        """The number of weights and intercepts."""
        return self.weights_.numel() + self.intercept_.numel()

    def validate_parameters(self) -> None:
        super().validate_parameters()
        for name in ("n_heads", "n_seeds", "patience", "max_iter"):
            as_integer(name, getattr(self, name), 1)
        for name in ("C", "learning_rate"):
            as_positive_number(name, getattr(self, name))
        as_memory_limit(self.memory)
        as_seed(self.seed)

    @torch.inference_mode(False)
    def fit_jointly(
        self, probes: Sequence[Self], x: Any, targets: Sequence[ClassIndices], held_out: Folds | None
    ) -> None:
        assert held_out is not None
        seed = as_seed(self.seed)
        batches = TokenBatches(x, held_out[0], as_memory_limit(self.memory) or _DEFAULT_MEMORY, seed)
        like = batches.mean
        output_count = count_outputs(len(self.classes_))
        shape = (self._vector_count, output_count, int(self.n_heads), x.width)
        starts = [
            (seed * int(self.n_seeds) + index, sign)
            for index in range(self.n_seeds)
            for sign in (self._binary_signs if output_count == 1 else (1,))
        ]
        table = pd.DataFrame(starts * len(probes), columns=["start", "sign"])
        initial = [torch.randn(shape, generator=torch.Generator().manual_seed(start)) for start, _ in starts]
        weights = torch.stack(initial * len(probes)).to(like).flatten(1, 3) * (_INITIAL_NORM * x.width**-0.5)
        text_weights = torch.stack([self._compute_row_weights(target, like) for target in targets])
        trainer = HeadTrainer(
            pool=lambda scores, mask: self._pool_heads(scores.unflatten(3, shape[:3]), mask[..., None]),
            batches=batches,
            labels=torch.from_numpy(np.stack(targets)).to(like.device).repeat_interleave(len(starts), dim=0),
            text_weights=text_weights.repeat_interleave(len(starts), dim=0),
            signs=like.new_tensor(table["sign"].tolist()),
            C=float(self.C),
            # Adam moves every weight by about the learning rate, so this makes a step's norm independent of the width.
            learning_rate=self.learning_rate * (32 / x.width) ** 0.5,
            patience=self.patience,
            max_rounds=self.max_iter,
            seed=seed,
        )
        result = trainer.train(weights, like.new_zeros(len(table), output_count))
        table = table.assign(
            **{name: getattr(result, name).tolist() for name in ("accuracy", "log_loss", "round", "converged")}
        )
        for probe, offset in zip(probes, range(0, len(table), len(starts)), strict=True):
            scores = table.iloc[offset : offset + len(starts)].reset_index(drop=True)
            best = int(scores["log_loss"].idxmin())
            probe.sign_ = int(scores["sign"][best])
            probe.validation_ = scores.assign(chosen=scores.index == best).drop(
                columns=["sign"] * (len(starts) == self.n_seeds)
            )
            probe.weights_ = (result.layers[0][offset + best] / batches.scale).view(shape).cpu()
            # Every vector but the last is a query.
            probe.weights_[:-1] *= _SHARPNESS
            probe.intercept_ = result.layers[1][offset + best].to("cpu", copy=True)
            probe.mean_ = batches.mean.cpu()
            probe.converged_ = bool(scores["converged"][best])
            probe.n_iter_ = int(scores["round"][best])

    @staticmethod
    @abstractmethod
    def _pool_heads(
        scores: Float[Tensor, "text token model vector output head"], mask: Bool[Tensor, "text token 1 1 1"]
    ) -> Float[Tensor, "text model output"]:
        """Pool whole texts for training, and sum over heads."""

    def _score_tokens(self, x: Float[Tensor, "token d"]) -> Float[Tensor, "token score"]:
        return linear(x - self.mean_.to(x), self.weights_.to(x).flatten(0, 2))

    def _convert_to_logits(self, pooled: Float[Tensor, "token pooled"]) -> Float[Tensor, "token output"]:
        return self.sign_ * pooled.unflatten(1, self.weights_.shape[1:3]).sum(2) + self.intercept_.to(pooled)


class AttentionProbe(_HeadProbe, kind="attention probe"):
    """Scores a text by the sum over heads and tokens of `softmax(q @ h) * (v @ h)`, plus an intercept.

    It can learn which tokens to read, so it finds a cue that mean pooling dilutes. `SequenceProbe` describes its input.

    Args:
        n_heads: The number of heads. With more than two classes, each class has this many.
        C: The inverse strength of the L2 penalty on the weights of standardized tokens, as in `LinearProbe`.
        class_weight: None, "balanced", or a dict with a weight for each label.
        n_seeds: The number of initializations to train. The one with the lowest dev log-loss is selected.
        learning_rate: Adam's step size at width 32. It is scaled by the inverse square root of the width.
        patience: Stop after this many rounds in which the dev log-loss does not improve.
        max_iter: The maximum number of rounds. A round is an epoch, or 20 steps of 32 texts if that is more.
        memory: The size in bytes of the cache of tokens, by default 2 GiB. The rest is read again in every epoch.
        seed: The seed of the held-out groups, the initializations and the batch order.
        transfer: Accept activations from a model or site other than that of the training rows.

    Attributes:
        weights_: `[2, output, head, d]`: the queries `q`, then the values `v`, for tokens `h` minus `mean_`. Two
            classes have one output.
        validation_: Each initialization's best dev scores, and the round that reached them.
    """

    _vector_count = 2
    _binary_signs = (1,)

    @staticmethod
    def _pool_heads(scores: Tensor, mask: Tensor) -> Tensor:
        queries, values = scores.unbind(3)
        return ((_SHARPNESS * queries).masked_fill(~mask, -torch.inf).softmax(1) * values).sum((1, 4))

    def _get_pool(self) -> Pool:
        return pool_attention


class MultiMaxProbe(_HeadProbe, kind="MultiMax probe"):
    """Scores a text by the sum over heads of the maximum over tokens of `v @ h`, plus an intercept.

    Further tokens cannot lower a maximum, so a cue is not diluted in a long text. `SequenceProbe` describes its input.

    Args:
        n_heads: The number of heads. With more than two classes, each class has this many.
        C: The inverse strength of the L2 penalty on the weights of standardized tokens, as in `LinearProbe`.
        class_weight: None, "balanced", or a dict with a weight for each label.
        n_seeds: The number of initializations to train. The one with the lowest dev log-loss is selected.
        learning_rate: Adam's step size at width 32. It is scaled by the inverse square root of the width.
        patience: Stop after this many rounds in which the dev log-loss does not improve.
        max_iter: The maximum number of rounds. A round is an epoch, or 20 steps of 32 texts if that is more.
        memory: The size in bytes of the cache of tokens, by default 2 GiB. The rest is read again in every epoch.
        seed: The seed of the held-out groups, the initializations and the batch order.
        transfer: Accept activations from a model or site other than that of the training rows.

    Attributes:
        weights_: `[1, output, head, d]`: the vectors `v`, for tokens `h` minus `mean_`. Two classes have one output.
        sign_: With two classes, 1 if the heads detect the second and -1 if they detect the first. Both are trained.
        validation_: Each initialization's best dev scores, and the round that reached them.
    """

    _vector_count = 1
    _binary_signs = (1, -1)

    @staticmethod
    def _pool_heads(scores: Tensor, mask: Tensor) -> Tensor:
        values = scores[:, :, :, 0].masked_fill(~mask, -torch.inf)
        peaks = values.detach().amax(1)
        if values.requires_grad:
            # The gradient is that of a soft maximum. That of the maximum reaches one token, which is rarely the cue.
            smooth = (_SHARPNESS * values).logsumexp(1) / _SHARPNESS
            peaks = peaks + (smooth - smooth.detach())
        return peaks.sum(3)

    def _get_pool(self) -> Pool:
        return pool_max
