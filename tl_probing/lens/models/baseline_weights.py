"""Temporary random or shuffled weights for baselines. The original tensors are never written to."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from tl_probing.lens.models.interface import Model, is_bridge, list_modules, lock_model

_INITIAL_STD = 0.02
_ZERO_INITIALIZED = re.compile(r"(^|[._])(bias|b|b_[A-Za-z]+|sinks)$")
_TIME_STEP_BIAS = re.compile(r"\.dt_(proj\.)?bias$")
_TIME_STEP_RANGE = (1e-3, 1e-1)
# The output projections of experts and of recurrent layers, by their Hugging Face names.
_OUTPUT_PROJECTION = re.compile(r"blocks\..*\.(down_proj|out_proj)(\.weight)?")
# Training updates these without gradients, so they are not parameters.
_TRAINED_BUFFERS = (".e_score_correction_bias", ".expert_bias", "layer_scalar")


@contextmanager
def use_random_weights(model: Model, seed: int = 0) -> Iterator[None]:
    """Use untrained weights: Gaussian matrices with a standard deviation of 0.02, biases of 0 and norm gains of 1.

    As in GPT-2, matrices that write to the residual stream are divided by the square root of the sublayer count.
    Otherwise their output would dominate the token embedding, and the baseline would be too weak.
    A recurrent layer's decay rates, time steps and convolution are initialized as in Mamba.
    """
    generator = torch.Generator().manual_seed(seed)
    output_weights = set(_find_output_weights(model))
    weights = _get_named_weights(model)
    norm_weights = _compute_unit_gain_weights(model)

    def initialize(name: str, weight: Tensor) -> Tensor:
        if weight in norm_weights:
            return torch.full_like(weight, norm_weights[weight])
        if name.endswith(".A_log"):
            return torch.arange(1.0, weight.shape[-1] + 1).log().expand(weight.shape).contiguous()
        if _TIME_STEP_BIAS.search(name):
            time_step = torch.empty(weight.shape).uniform_(*np.log(_TIME_STEP_RANGE), generator=generator).exp()
            return time_step.expm1().log()  # The inverse of softplus.
        if name.endswith(".conv1d.weight"):
            bound = weight[0].numel() ** -0.5
            return torch.empty(weight.shape).uniform_(-bound, bound, generator=generator)
        if _ZERO_INITIALIZED.search(name):
            return torch.zeros_like(weight)
        if weight.ndim < 2:
            return torch.ones_like(weight)
        is_output_weight = weight in output_weights or _OUTPUT_PROJECTION.fullmatch(name)
        std = _INITIAL_STD / (2 * len(model.blocks)) ** 0.5 if is_output_weight else _INITIAL_STD
        return torch.randn(weight.shape, generator=generator).mul_(std)

    replacements = {
        weight: initialize(name.replace("._original_component", ""), weight).to(weight)
        for name, weight in weights.items()
    }
    with _replace_weights(model, replacements):
        yield


def _compute_unit_gain_weights(model: Model) -> dict[Tensor, float]:
    """Return, for each Hugging Face norm's weight, the value that gives a gain of 1.

    It is 0 for a norm that multiplies by `1 + weight`. One model can have both kinds, so each norm is evaluated.
    """
    values: dict[Tensor, float] = {}
    for module in list_modules(model):
        weight = module._parameters.get("weight")
        is_library_class = type(module).__module__.startswith(("torch.", "transformer_lens."))
        if weight is None or is_library_class or "Norm" not in type(module).__name__:
            continue
        sample = torch.arange(weight.numel()).reshape(1, *weight.shape).to(weight).sin()
        gate = {"gate": sample} if "gate" in inspect.signature(module.forward).parameters else {}
        zeros: dict[Tensor, Tensor] = {parameter: torch.zeros_like(parameter) for parameter in module.parameters()}
        with torch.no_grad(), _replace_weights(model, zeros):
            values[weight] = 0.0 if module.forward(sample, **gate).any() else 1.0
    return values


@contextmanager
def use_shuffled_layers(model: Model, seed: int = 0) -> Iterator[None]:
    """Give every block the weights of a different block."""
    blocks = [_get_named_weights(block) for block in model.blocks]
    shapes = [{name: weight.shape for name, weight in block.items()} for block in blocks]
    if len(blocks) < 2:
        raise ValueError(f"Shuffling layers requires at least two blocks, got {len(blocks)}.")
    if any(block_shapes != shapes[0] for block_shapes in shapes):
        raise ValueError("Shuffling layers requires blocks whose weights all have the same shapes.")
    order = np.random.default_rng(seed).permutation(len(blocks))
    replacements = {
        weight: blocks[source][name].data.to(weight.device)
        for target, source in zip(order, np.roll(order, 1), strict=True)
        for name, weight in blocks[target].items()
    }
    with _replace_weights(model, replacements):
        yield


def _find_output_weights(model: Model) -> Iterator[Parameter]:
    for block in model.blocks:
        for sublayer, bridge_name, hooked_name in (("attn", "o", "W_O"), ("mlp", "out", "W_out")):
            output = getattr(getattr(block, sublayer, None), bridge_name if is_bridge(model) else hooked_name, None)
            if output is not None:
                yield from torch.nn.Module.parameters(output) if is_bridge(model) else [output]


def _get_named_weights(module: torch.nn.Module) -> dict[str, Tensor]:
    # The bridge's own `named_parameters` leaves some out, depending on the release.
    weights: dict[str, Tensor] = dict(torch.nn.Module.named_parameters(module))
    weights |= {
        name: buffer for name, buffer in torch.nn.Module.named_buffers(module) if name.endswith(_TRAINED_BUFFERS)
    }
    if any(weight.is_meta or not weight.is_floating_point() for weight in weights.values()):
        raise ValueError("This baseline needs the model's weights in memory, neither offloaded nor quantized.")
    return weights


@contextmanager
def _replace_weights(model: Model, replacements: dict[Tensor, Tensor]) -> Iterator[None]:
    # Without the lock, another thread's pass would read the replacements.
    with lock_model(model):
        originals = {weight: weight.data for weight in replacements}
        try:
            for weight, data in replacements.items():
                weight.data = data
            yield
        finally:
            for weight, data in originals.items():
                weight.data = data
