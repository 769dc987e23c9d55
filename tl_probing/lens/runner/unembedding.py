"""Float32 logits, computed only for the positions and tokens that a readout needs."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tl_probing.lens.hook_points.hook_scope import HookScope, StopPass
from tl_probing.lens.models.interface import Model, is_bridge, is_causal, patch_attribute
from tl_probing.numerics.matmul import linear
from tl_probing.numerics.rows import promote_to_float32

# A float32 copy of a large half-precision unembedding would take gigabytes, so convert it in chunks.
_VOCABULARY_CHUNK_SIZE = 16_384
# A tile of logits stays in the CPU's cache, and has enough rows to amortize reading its weights.
_TILE_ROWS = 1024
_TILE_ELEMENTS = 1 << 20
_HALF_DTYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Unembedder:
    """Runs a pass up to its final states, and converts rows of them to logits.

    The final states are the input of the unembedding layer. With `uses_model_logits` they are the model's logits,
    because the model has hooks or transforms its logits in an unknown way.
    """

    model: Model
    points: Mapping[str, Any]
    uses_model_logits: bool

    def compute_final_states(self, forward: Callable[[], Tensor]) -> Float[Tensor, "batch pos _"]:
        """Return the final states of the pass that `forward` runs."""
        captured: list[Tensor] = []

        def capture_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            captured.append(args[0])
            raise StopPass

        with HookScope() as scope, suppress(StopPass):
            if not self.uses_model_logits:
                scope.add_pre_hook(self.model.unembed, capture_input)
            else:
                layer = _get_unembedding_layer(self.model)
                patch_attribute(scope, layer, "forward", partial(_call_in_float32, layer.forward))
            return forward()
        return captured[0]

    def run_head(self, residuals: Float[Tensor, "batch pos d_model"]) -> Float[Tensor, "batch pos _"]:
        """Return the final states for the last block's output."""
        if self._prediction_head is None:
            return self.model.ln_final(residuals)
        return self.compute_final_states(partial(self._prediction_head, residuals))

    @cached_property
    def _prediction_head(self) -> torch.nn.Module | None:
        """The module in which a masked language model transforms the residual stream and then unembeds it."""
        if not is_bridge(self.model) or is_causal(self.model):
            return None
        children = (child for child in self.model.original_model.children() if child is not self.model.unembed)
        return next((child for child in children if self.model.unembed in child.modules()), None)

    def compute_logits(
        self, final_states: Float[Tensor, "row _"], vocabulary: Int[Tensor, " vocab"] | slice | None = None
    ) -> Float[Tensor, "row vocab"]:
        if self.uses_model_logits:
            # Always a copy, because a metric may modify its logits in place.
            return promote_to_float32(final_states.clone() if vocabulary is None else final_states[:, vocabulary])
        weight = self.model.unembed.W_U.T
        bias = self.model.unembed.b_U
        if vocabulary is not None:
            weight, bias = weight[vocabulary], bias[vocabulary]
        logits = _compute_linear_in_float32(final_states.to(weight.device), weight, bias)
        cap = getattr(self.model.cfg, "output_logits_soft_cap", None) or 0
        return logits.div_(cap).tanh_().mul_(cap) if cap > 0 else logits

    def compute_cross_entropy(
        self, final_states: Float[Tensor, "row _"], target_ids: Int[np.ndarray, " row"]
    ) -> Float[np.ndarray, " row"]:
        """Return each target's negative log-probability, from tiles of logits. Not for `uses_model_logits`."""
        losses = np.zeros(len(target_ids))
        vocabulary_size = self.model.unembed.W_U.shape[1]
        for first_row in range(0, len(losses), _TILE_ROWS):
            rows = slice(first_row, first_row + _TILE_ROWS)
            states, targets = final_states[rows], target_ids[rows]
            tile_width = _TILE_ELEMENTS // len(states)
            log_sums = []
            for start in range(0, vocabulary_size, tile_width):
                logits = self.compute_logits(states, slice(start, start + tile_width))
                in_tile = np.flatnonzero((start <= targets) & (targets < start + tile_width))
                losses[first_row + in_tile] = -logits.cpu().numpy()[in_tile, targets[in_tile] - start]
                peaks = logits.amax(1, keepdim=True).clamp_(min=torch.finfo(logits.dtype).min)
                sums = logits.sub_(peaks).exp_().sum(1)
                # In float64, the sum with a large logit does not round a small loss away.
                log_sums.append(peaks[:, 0].cpu().double() + sums.cpu().double().log())
            losses[rows] += torch.stack(log_sums).logsumexp(0).numpy()
        return losses


def has_linear_unembedding(model: Model) -> bool:
    """Whether `W_U` and `b_U` are in memory and fully describe the unembedding layer."""
    layer = _get_unembedding_layer(model)
    return not is_bridge(model) or (type(layer).forward is torch.nn.Linear.forward and not layer.weight.is_meta)


def _get_unembedding_layer(model: Model) -> Any:
    return model.unembed.original_component if is_bridge(model) else model.unembed


class _Float32Linear(TorchFunctionMode):
    """Computes half-precision linear layers in float32.

    The unembedding layer's `forward` runs inside it, so adapters apply and offloaded weights are loaded.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1 and args[1].dtype in _HALF_DTYPES:
            return _compute_linear_in_float32(*args, **kwargs or {})
        if (
            func is torch.addmm
            and len(args) == 3
            and not kwargs
            and args[0].ndim == 1
            and args[2].dtype in _HALF_DTYPES
        ):
            bias, inputs, weight = args
            return _compute_linear_in_float32(inputs, weight.T, bias)
        return func(*args, **kwargs or {})


def _call_in_float32(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with _Float32Linear():
        return function(*args, **kwargs)


def _compute_linear_in_float32(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    inputs = promote_to_float32(inputs)
    if weight.dtype == inputs.dtype:
        return linear(inputs, weight, bias)
    chunks = (slice(start, start + _VOCABULARY_CHUNK_SIZE) for start in range(0, len(weight), _VOCABULARY_CHUNK_SIZE))
    return torch.cat(
        [linear(inputs, weight[chunk].float(), None if bias is None else bias[chunk].float()) for chunk in chunks],
        dim=-1,
    )
