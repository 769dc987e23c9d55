"""The variational code: a Bayesian probe's KL from its prior, plus its expected log-loss.

Each input of each layer has a scale with a log-uniform prior, which lets the probe prune that input at no cost
(Louizos et al. 2017). The weights that it multiplies, and the biases, have a standard normal prior.
"""

import math
from collections.abc import Callable, Sequence
from itertools import islice, pairwise

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Generator, Tensor, nn

from tl_probing.numerics.matmul import linear
from tl_probing.numerics.moments import compute_mean_and_scale
from tl_probing.probes.coding.code_length import CodeLength
from tl_probing.probes.linear import LinearProbe
from tl_probing.probes.mlp import MLPProbe
from tl_probing.probes.probe import ClassIndices, Probe
from tl_probing.probes.solvers.logistic import compute_log_probabilities, count_outputs
from tl_probing.probes.solvers.networks import ACTIVATIONS, Activation, iterate_shuffled_batches

_STEPS = 2000
_LEARNING_RATE = 0.05
_SAMPLE_COUNT = 32
_CURVE_POINTS = 20


class BayesianLayer(nn.Module):
    """Weight ij is scale j times a Gaussian. A scale has a root mean square, and alpha = variance / mean^2."""

    def __init__(self, n_in: int, n_out: int, generator: Generator) -> None:
        super().__init__()
        self.mean = nn.Parameter(0.5 * torch.randn(n_out, n_in, generator=generator))
        self.log_variance = nn.Parameter(torch.full((n_out, n_in), -3.0))
        self.log_rms = nn.Parameter(torch.full((n_in,), -math.log(n_in) / 2))
        self.log_alpha = nn.Parameter(torch.full((n_in,), -3.0))
        self.bias = nn.Parameter(torch.zeros(n_out))
        self.bias_log_variance = nn.Parameter(torch.full((n_out,), -3.0))

    def compute_kl(self) -> Tensor:
        k1, k2, k3 = 0.63576, 1.87320, 1.48695
        scales = k1 - k1 * torch.sigmoid(k2 + k3 * self.log_alpha) + F.softplus(-self.log_alpha) / 2
        gaussians = ((self.mean, self.log_variance), (self.bias, self.bias_log_variance))
        return scales.sum() + sum((mean.square() + log.exp() - log - 1).sum() / 2 for mean, log in gaussians)

    def sample_outputs(self, x: Float[Tensor, "row in"], generator: Generator) -> Float[Tensor, "row out"]:
        """Sample each row's outputs from the posterior mean and variance (local reparameterization, for training)."""
        scale, scale_std = self._compute_scale_moments()
        variance = self.log_variance.exp() * (2 * self.log_rms).exp() + (self.mean * scale_std).square()
        std = F.linear(x.square(), variance, self.bias_log_variance.exp()).sqrt()
        return _sample_gaussian(F.linear(x, self.mean * scale, self.bias), std, generator)

    def sample_weights_and_apply(self, x: Float[Tensor, "row in"], generator: Generator) -> Float[Tensor, "row out"]:
        """Apply one sample of the weights to all rows."""
        weights = _sample_gaussian(self.mean, (self.log_variance / 2).exp(), generator) * _sample_gaussian(
            *self._compute_scale_moments(), generator
        )
        return linear(x, weights, _sample_gaussian(self.bias, (self.bias_log_variance / 2).exp(), generator))

    def _compute_scale_moments(self) -> tuple[Tensor, Tensor]:
        mean, std = ((self.log_rms + F.logsigmoid(sign * self.log_alpha) / 2).exp() for sign in (-1, 1))
        return mean, std


@torch.inference_mode(False)
def compute_variational_code(probe: Probe, x: Float[Tensor, "row d"], codes: ClassIndices, seed: int) -> CodeLength:
    """Compute an upper bound on the description length by minimizing KL + expected log-loss for a fixed step count.

    Args:
        probe: A `LinearProbe` or an `MLPProbe`, which supplies only the architecture.
        x: `[row, d]` activations.
        codes: `[row]` class indices.
        seed: The seed of the initialization, the batch order and the samples.
    """
    if type(probe) not in (LinearProbe, MLPProbe):
        raise ValueError(f"The variational code requires a LinearProbe or an MLPProbe, got {type(probe).__name__}.")
    hidden_sizes, activation_name = (
        (probe.hidden_sizes(), probe.activation) if isinstance(probe, MLPProbe) else ([], "relu")
    )
    n_classes = int(codes.max()) + 1
    init_generator = Generator().manual_seed(seed)
    sizes = [x.shape[1], *hidden_sizes, count_outputs(n_classes)]
    layers = [BayesianLayer(*shape, init_generator).to(x) for shape in pairwise(sizes)]
    mean, scale = compute_mean_and_scale(x)
    x = (x - mean) / scale
    labels = torch.from_numpy(codes).to(x.device)
    generator = Generator(x.device).manual_seed(seed)
    activation = ACTIVATIONS[activation_name]

    optimizer = torch.optim.Adam(nn.ModuleList(layers).parameters(), _LEARNING_RATE, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    history = []
    for batch in islice(iterate_shuffled_batches(len(x), seed, x.device), _STEPS):
        with torch.enable_grad():
            losses = _compute_losses(
                [layer.sample_outputs for layer in layers], activation, x[batch], labels[batch], generator
            )
            terms = torch.stack([torch.stack([layer.compute_kl() for layer in layers]).sum(), len(x) * losses.mean()])
            optimizer.zero_grad()
            terms.sum().backward()
        optimizer.step()
        schedule.step()
        history.append(terms.detach())

    with torch.no_grad():
        samples = [
            _compute_losses([layer.sample_weights_and_apply for layer in layers], activation, x, labels, generator)
            for _ in range(_SAMPLE_COUNT)
        ]
        data_bits = torch.stack(samples).mean(0).cpu().double().numpy() / math.log(2)
        model_bits = sum(float(layer.compute_kl()) for layer in layers) / math.log(2)
    curve_values = torch.stack(history).view(_CURVE_POINTS, -1, 2).mean(1) / math.log(2)
    curve = pd.DataFrame(curve_values.tolist(), columns=["model_bits", "data_bits"])
    curve.insert(0, "step", (curve.index + 1) * (_STEPS // _CURVE_POINTS))
    return CodeLength(data_bits + model_bits / len(x), float(data_bits.sum()), curve, {}, converged=True)


def _compute_losses(
    layers: Sequence[Callable[[Tensor, Generator], Tensor]],
    activation: Activation,
    x: Tensor,
    labels: Tensor,
    generator: Generator,
) -> Tensor:
    x = layers[0](x, generator)
    for layer in layers[1:]:
        x = layer(activation(x), generator)
    return -compute_log_probabilities(x.T).gather(0, labels[None])[0]


def _sample_gaussian(mean: Tensor, std: Tensor, generator: Generator) -> Tensor:
    return mean.addcmul(std, torch.empty_like(mean).normal_(generator=generator))
