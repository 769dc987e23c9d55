"""A trainer for a batch of small networks on one matrix. Their first layers are a single matrix product."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.optim.adam import adam

from tl_probing.numerics.matmul import linear
from tl_probing.probes.solvers.logistic import Logits, compute_log_probabilities, compute_logits

type Activation = Callable[[Tensor], Tensor]
ACTIVATIONS: dict[str, Activation] = {"relu": F.relu, "gelu": F.gelu, "tanh": torch.tanh, "sigmoid": torch.sigmoid}

_BATCH_SIZE = 256
_MIN_STEPS_PER_ROUND = 10
_MIN_IMPROVEMENT = 1e-3


class LabeledRows(NamedTuple):
    """Standardized rows, with each network's labels and row weights."""

    x: Float[Tensor, "row d"]
    labels: Int[Tensor, "network row"]
    weights: Float[Tensor, "network row"]


class TrainingResult(NamedTuple):
    """Each network at its best round. Layers alternate weights `[network, out, in]` and biases `[network, out, 1]`."""

    layers: list[Tensor]
    accuracy: Float[Tensor, " network"]
    log_loss: Float[Tensor, " network"]
    round: Int[Tensor, " network"]
    converged: Bool[Tensor, " network"]


def initialize_layers(sizes: Sequence[int], seeds: Sequence[int], like: Tensor) -> list[Tensor]:
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    layers = []
    for n_in, n_out in pairwise(sizes):
        weights = torch.stack([torch.randn(n_out, n_in, generator=generator) for generator in generators])
        layers += [weights.to(like) * (3 * n_in) ** -0.5, like.new_zeros(len(seeds), n_out, 1)]
    return layers


def compute_network_logits(layers: Sequence[Tensor], x: Float[Tensor, "row d"], activation: Activation) -> Logits:
    return _apply_remaining_layers(compute_logits(layers[0], x), layers[1:], activation)


def _apply_remaining_layers(product: Tensor, layers: Sequence[Tensor], activation: Activation) -> Logits:
    hidden = product + layers[0]
    for weights, biases in zip(layers[1::2], layers[2::2], strict=True):
        hidden = torch.baddbmm(biases, weights, activation(hidden))
    return hidden


@dataclass
class Trainer:
    """Adam on `C * sum(row_weights * log_loss) + |weights|^2 / 2`, with early stopping.

    Attributes:
        activation: The hidden layers' activation function.
        C: The inverse strength of the L2 penalty. Biases are not penalized.
        learning_rate: Adam's step size.
        patience: A network stops after this many rounds in which neither dev accuracy nor dev log-loss improves.
        max_rounds: The maximum number of rounds. A round is an epoch, or 10 steps if that is more.
        by_accuracy: Select the best round by dev accuracy, with ties broken by log-loss, instead of by log-loss.
        seed: The seed of the batch order.
    """

    activation: Activation
    C: float
    learning_rate: float
    patience: int
    max_rounds: int
    by_accuracy: bool
    seed: int

    @torch.no_grad()
    def train(self, layers: list[Tensor], train: LabeledRows, dev: LabeledRows) -> TrainingResult:
        """Train all networks, and return each at its best round.

        Args:
            layers: Alternating `[network, out, in]` weights and `[network, out, 1]` biases. They are modified.
            train: `[row, d]` training rows, with `[network, row]` labels and weights.
            dev: The rows for early stopping, in the same form.
        """
        active = torch.arange(len(layers[0]), device=dev.x.device)
        accuracy, loss = self._evaluate(layers, dev, active)
        best = TrainingResult(
            [layer.clone() for layer in layers], accuracy, loss, torch.zeros_like(active), converged=active < 0
        )
        best_scores = torch.stack([accuracy, -loss])
        stale_rounds = torch.zeros_like(active)
        # The layers, then Adam's two moments of each.
        state = [layers, *([torch.zeros_like(layer) for layer in layers] for _ in range(2))]
        steps = [torch.zeros((), device=active.device) for _ in layers]
        batches = iterate_shuffled_batches(len(train.x), self.seed, active.device)
        for round_number in range(1, self.max_rounds + 1):
            active_rows = LabeledRows(
                train.x, train.labels[active], train.weights[active] / train.weights[active].mean(1, keepdim=True)
            )
            ridge = 1 / (self.C * train.weights[active].sum(1))[:, None, None]
            for batch in islice(batches, max(_MIN_STEPS_PER_ROUND, -(-len(train.x) // _BATCH_SIZE))):
                gradients = self._compute_gradients(state[0], active_rows, batch, ridge)
                apply_adam_step(state, gradients, steps, self.learning_rate)

            accuracy, loss = self._evaluate(state[0], dev, active)
            is_better = loss < best.log_loss[active]
            if self.by_accuracy:
                is_better = (accuracy > best.accuracy[active]) | (is_better & (accuracy == best.accuracy[active]))
            for best_tensor, current in zip(
                [*best.layers, best.accuracy, best.log_loss], [*state[0], accuracy, loss], strict=True
            ):
                best_tensor[active[is_better]] = current[is_better]
            best.round[active[is_better]] = round_number

            scores = torch.stack([accuracy, -loss])
            improved = scores > best_scores[:, active] + _MIN_IMPROVEMENT
            best_scores[:, active] = torch.where(improved, scores, best_scores[:, active])
            stale_rounds[active] = (stale_rounds[active] + 1) * ~improved.any(0)
            if (done := stale_rounds[active] >= self.patience).any():
                best.converged[active[done]] = True
                active = active[~done]
                state = [[tensor[~done] for tensor in tensors] for tensors in state]
            if not len(active):
                break
        return best

    def _compute_gradients(self, layers: list[Tensor], rows: LabeledRows, batch: Tensor, ridge: Tensor) -> list[Tensor]:
        x = rows.x.index_select(0, batch)
        # The largest matrix product stays outside autograd, so that it runs on the faster kernel.
        leaves = [tensor.detach().requires_grad_() for tensor in (compute_logits(layers[0], x), *layers[1:])]
        with torch.enable_grad():
            scores = compute_log_probabilities(_apply_remaining_layers(leaves[0], leaves[1:], self.activation))
            log_likelihood = scores.gather(1, rows.labels[:, None, batch])[:, 0]
        product_gradient, *gradients = torch.autograd.grad(log_likelihood, leaves, rows.weights[:, batch] / -len(batch))
        gradients.insert(0, linear(product_gradient.flatten(0, 1), x.T).view_as(layers[0]))
        for gradient, weights in zip(gradients[::2], layers[::2], strict=True):
            gradient.addcmul_(weights, ridge)
        return [gradient.contiguous() for gradient in gradients]

    def _evaluate(self, layers: list[Tensor], dev: LabeledRows, active: Tensor) -> tuple[Tensor, Tensor]:
        scores = compute_log_probabilities(compute_network_logits(layers, dev.x, self.activation))
        return score_dev_rows(scores, dev.labels[active], dev.weights[active])


def apply_adam_step(state: list[list[Tensor]], gradients: list[Tensor], steps: list[Tensor], step_size: float) -> None:
    """Update `state` in place: the parameters, then Adam's two moments of each."""
    layers, first_moments, second_moments = state
    options: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "lr": step_size, "weight_decay": 0.0, "eps": 1e-8}
    adam(
        layers,
        gradients,
        first_moments,
        second_moments,
        [],
        steps,
        fused=True,
        amsgrad=False,
        maximize=False,
        **options,
    )


def score_dev_rows(
    log_probabilities: Float[Tensor, "network classes row"],
    labels: Int[Tensor, "network row"],
    weights: Float[Tensor, "network row"],
) -> tuple[Tensor, Tensor]:
    """Compute the weighted accuracy and log-loss of each network."""
    row_weights = F.normalize(weights, p=1, dim=1)
    losses = -log_probabilities.gather(1, labels[:, None])[:, 0]
    return ((log_probabilities.max(1).indices == labels) * row_weights).sum(1), (losses * row_weights).sum(1)


def iterate_shuffled_batches(n_rows: int, seed: int, device: torch.device) -> Iterator[Int[Tensor, " batch"]]:
    """Yield row indices indefinitely, in batches of nearly equal size, reshuffling after each epoch."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(n_rows, generator=generator).to(device).tensor_split(-(-n_rows // _BATCH_SIZE))
