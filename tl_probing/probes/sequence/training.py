"""A trainer for a batch of models whose linear heads are pooled over tokens. All heads share each matrix product."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_probing.numerics.matmul import linear
from tl_probing.numerics.moments import compute_mean_and_scale
from tl_probing.probes.sequence.pooling import bucket_by_length, pad_tokens
from tl_probing.probes.sequence.sequences import TokenSequences
from tl_probing.probes.solvers.logistic import compute_log_probabilities
from tl_probing.probes.solvers.networks import TrainingResult, apply_adam_step, score_dev_rows

type HeadPool = Callable[
    [Float[Tensor, "text token model score"], Bool[Tensor, "text token 1 1"]], Float[Tensor, "text model output"]
]

_BATCH_SIZE = 32
_MIN_STEPS_PER_ROUND = 20
_MIN_IMPROVEMENT = 2e-3
# A pooled maximum is far from zero, so at the weights' step size the intercept would take most of the training time.
_INTERCEPT_STEP_SIZE = 0.5


class _Chunk(NamedTuple):
    """Texts that are read together, with their indices. `x` holds their standardized tokens if those are cached."""

    sequences: TokenSequences
    texts: Int[Tensor, " text"]
    x: Float[Tensor, "token d"] | None


class TokenBatches:
    """Fixed random batches of standardized texts. Those beyond `memory` bytes are read again in every epoch."""

    def __init__(self, sequences: TokenSequences, is_dev: Bool[np.ndarray, " text"], memory: int, seed: int) -> None:
        train = sequences[~is_dev]
        self.mean, self.scale = compute_mean_and_scale(train.read(train.sample_tokens(train.chunk_size, seed)))
        self._free_bytes = memory
        order = np.random.default_rng(seed).permutation(np.flatnonzero(~is_dev))
        self.train = [self._load(sequences, texts) for texts in np.array_split(order, -(-len(order) // _BATCH_SIZE))]
        self.dev = self._load(sequences, np.flatnonzero(is_dev))

    def read(self, chunk: _Chunk) -> Float[Tensor, "token d"]:
        return chunk.sequences.read().sub_(self.mean).div_(self.scale) if chunk.x is None else chunk.x

    def _load(self, sequences: TokenSequences, texts: Int[np.ndarray, " text"]) -> list[_Chunk]:
        chunks = []
        for bucket in bucket_by_length(sequences.lengths[texts]):
            remaining = torch.tensor(texts[bucket], device=sequences.device)
            for part in sequences[texts[bucket]].iterate_chunks():
                chunk = _Chunk(part, remaining[: len(part)], None)
                remaining = remaining[len(part) :]
                self._free_bytes -= int(part.lengths.sum()) * part.width * self.mean.itemsize
                chunks.append(chunk._replace(x=self.read(chunk)) if self._free_bytes >= 0 else chunk)
        return chunks


@dataclass
class HeadTrainer:
    """Adam on `C * sum(text_weights * log_loss) + |weights|^2 / 2`, with early stopping on the dev log-loss.

    Attributes:
        pool: Maps padded token scores to each text's logits, before their sign and intercept.
        labels: Each model's class indices.
        text_weights: Each model's weight for each text.
        signs: The factor of each model's pooled scores.
        patience: A model stops after this many rounds in which its dev log-loss does not improve.
        max_rounds: The maximum number of rounds. A round is an epoch, or 20 steps if that is more.
    """

    pool: HeadPool
    batches: TokenBatches
    labels: Int[Tensor, "model text"]
    text_weights: Float[Tensor, "model text"]
    signs: Float[Tensor, " model"]
    C: float
    learning_rate: float
    patience: int
    max_rounds: int
    seed: int

    @torch.no_grad()
    def train(
        self, weights: Float[Tensor, "model score d"], intercepts: Float[Tensor, "model output"]
    ) -> TrainingResult:
        """Train all models from these parameters, which are modified, and return each at its best round."""
        active = torch.arange(len(weights), device=weights.device)
        # The parameters, then Adam's two moments of each.
        state = [[weights, intercepts], *([torch.zeros_like(weights), torch.zeros_like(intercepts)] for _ in range(2))]
        steps = [torch.zeros((), device=weights.device) for _ in range(2)]
        accuracy, loss = self._evaluate(state[0], active)
        best = TrainingResult(
            [weights.clone(), intercepts.clone()], accuracy, loss, torch.zeros_like(active), active < 0
        )
        reference_loss = loss.clone()
        stale_rounds = torch.zeros_like(active)
        train_texts = torch.cat([chunk.texts for batch in self.batches.train for chunk in batch])
        total_weights = self.text_weights[:, train_texts].sum(1)
        batches = self._iterate_batches()
        for round_number in range(1, self.max_rounds + 1):
            # With these weights, the mean gradient of a batch estimates that of the objective over its total weight.
            text_weights = self.text_weights[active] * (len(self.batches.train) / total_weights[active, None])
            ridge = 1 / (self.C * total_weights[active, None, None])
            for batch in islice(batches, max(_MIN_STEPS_PER_ROUND, len(self.batches.train))):
                gradients = [state[0][0] * ridge, torch.zeros_like(state[0][1])]
                for chunk in batch:
                    self._add_gradients(gradients, state[0], active, chunk, text_weights[:, chunk.texts])
                for index, step_size in enumerate([self.learning_rate, _INTERCEPT_STEP_SIZE]):
                    part = slice(index, index + 1)
                    apply_adam_step([tensors[part] for tensors in state], gradients[part], steps[part], step_size)

            accuracy, loss = self._evaluate(state[0], active)
            is_better = loss < best.log_loss[active]
            current = [*state[0], accuracy, loss]
            for best_tensor, tensor in zip([*best.layers, best.accuracy, best.log_loss], current, strict=True):
                best_tensor[active[is_better]] = tensor[is_better]
            best.round[active[is_better]] = round_number
            has_improved = loss < reference_loss[active] - _MIN_IMPROVEMENT
            reference_loss[active[has_improved]] = loss[has_improved]
            stale_rounds[active] = (stale_rounds[active] + 1) * ~has_improved
            is_done = stale_rounds[active] >= self.patience
            best.converged[active[is_done]] = True
            active = active[~is_done]
            state = [[tensor[~is_done] for tensor in tensors] for tensors in state]
            if not len(active):
                break
        return best

    def _iterate_batches(self) -> Iterator[list[_Chunk]]:
        rng = np.random.default_rng(self.seed)
        return (self.batches.train[index] for _ in count() for index in rng.permutation(len(self.batches.train)))

    def _compute_log_probabilities(
        self, scores: Float[Tensor, "token score"], intercepts: Tensor, active: Tensor, chunk: _Chunk
    ) -> Float[Tensor, "model classes text"]:
        padded, mask = pad_tokens(scores, chunk.sequences.lengths)
        pooled = self.pool(padded.unflatten(2, (len(active), -1)), mask[..., None])
        return compute_log_probabilities((pooled * self.signs[active, None] + intercepts).permute(1, 2, 0))

    def _add_gradients(
        self, gradients: list[Tensor], parameters: list[Tensor], active: Tensor, chunk: _Chunk, text_weights: Tensor
    ) -> None:
        x = self.batches.read(chunk)
        # The matrix products stay outside autograd, so that they run on the faster kernel.
        scores = linear(x, parameters[0].flatten(0, 1)).requires_grad_()
        intercepts = parameters[1].detach().requires_grad_()
        with torch.enable_grad():
            log_probabilities = self._compute_log_probabilities(scores, intercepts, active, chunk)
            log_likelihood = log_probabilities.gather(1, self.labels[active][:, None, chunk.texts])[:, 0]
        score_gradient, intercept_gradient = torch.autograd.grad(log_likelihood, [scores, intercepts], -text_weights)
        gradients[0].flatten(0, 1).addmm_(score_gradient.T, x)
        gradients[1] += intercept_gradient

    def _evaluate(self, parameters: list[Tensor], active: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the weighted dev accuracy and log-loss of each active model."""
        weights, intercepts = parameters
        parts = [
            self._compute_log_probabilities(
                linear(self.batches.read(chunk), weights.flatten(0, 1)), intercepts, active, chunk
            )
            for chunk in self.batches.dev
        ]
        texts = torch.cat([chunk.texts for chunk in self.batches.dev])
        return score_dev_rows(
            torch.cat(parts, dim=2), self.labels[active][:, texts], self.text_weights[active][:, texts]
        )
