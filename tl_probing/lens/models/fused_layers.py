"""Replacements for layers that models write as many elementwise operations, with the same values up to rounding."""

import math
import sys
from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
lazy from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tl_probing.lens.optimizations import are_optimizations_enabled

_GELU_SCALE = math.sqrt(8 / math.pi)
_DEFAULT_DELTA_RULE_CHUNK_SIZE = 64


class Replacement(NamedTuple):
    """A value for a module's attribute."""

    name: str
    function: Callable[..., Any]


def find_replacement(module: Any, dtype: torch.dtype) -> Replacement | None:
    """Return a faster function for one attribute of `module`, in a model of `dtype`. It requires disabled gradients."""
    attributes = vars(module)
    class_name = type(module).__name__
    # In half precision, GPT-2's eight operations round too differently from one kernel.
    if class_name == "NewGELUActivation" and dtype == torch.float32:
        return _replace_while_optimized("forward", module.forward, _compute_gelu)
    if "act_fn" in attributes and getattr(module.act_fn, "__name__", None) == "gelu_new" and dtype == torch.float32:
        return _replace_while_optimized("act_fn", module.act_fn, _compute_gelu)
    if class_name.endswith("RMSNorm") and _has_llama_norm_code(type(module).forward):
        return _replace_while_optimized("forward", module.forward, partial(_compute_rms_norm, module))
    if class_name == "NormalizationBridge" and _wraps_layer_norm(module):
        fused = partial(_compute_layer_norm, module)
        return _replace_while_optimized("_python_norm_forward", module._python_norm_forward, fused)
    if class_name.endswith("GatedDeltaNet"):
        default = getattr(sys.modules[type(module).__module__], "torch_chunk_gated_delta_rule", None)
        if original := attributes.get("chunk_gated_delta_rule", default):
            return _replace_while_optimized("chunk_gated_delta_rule", original, partial(_run_delta_rule, original))
    return None


def _replace_while_optimized(name: str, original: Callable[..., Any], fused: Callable[..., Any]) -> Replacement:
    """Self-tests disable optimizations after the replacement is in place, and must then get `original`."""

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (fused if are_optimizations_enabled() else original)(*args, **kwargs)

    return Replacement(name, dispatch)


def _compute_gelu(values: Tensor) -> Tensor:
    if not values.is_cpu:
        return F.gelu(values, approximate="tanh")
    # (1 + tanh(u)) / 2 equals sigmoid(2 * u), whose CPU kernel is several times as fast.
    factors = torch.addcmul(values.new_full((), _GELU_SCALE), values, values, value=0.044715 * _GELU_SCALE)
    return factors.mul_(values).sigmoid_().mul_(values)


@cache
def _has_llama_norm_code(forward: Callable[..., Any]) -> bool:
    """Most architectures have a copy of this method. Other norms with the same suffix scale differently."""
    get_code = attrgetter("__code__.co_code", "__code__.co_names", "__code__.co_consts")
    return hasattr(forward, "__code__") and get_code(forward) == get_code(LlamaRMSNorm.forward)


def _compute_rms_norm(norm: Any, hidden_states: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
    weight = norm.weight
    # The CPU has no fused kernel for it.
    if hidden_states.is_cpu or weight.dtype != hidden_states.dtype or weight.shape != hidden_states.shape[-1:]:
        return type(norm).forward(norm, hidden_states)
    return F.rms_norm(hidden_states, weight.shape, weight, norm.variance_epsilon)


def _wraps_layer_norm(bridge: Any) -> bool:
    norm = bridge.original_component
    return (
        type(norm) is torch.nn.LayerNorm
        and len(norm.normalized_shape) == 1
        and hasattr(type(bridge), "_python_norm_forward")
        and not (bridge.uses_rms_norm or getattr(bridge, "uses_weight_offset", False))
    )


def _compute_layer_norm(bridge: Any, hidden_states: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
    """The bridge computes a layer norm in steps, which only hooks on its intermediate values require."""
    norm = bridge.original_component
    has_hooks = torch.nn.modules.module._global_forward_hooks or any(
        point._forward_hooks or point._forward_pre_hooks for point in (bridge.hook_scale, bridge.hook_normalized)
    )
    if has_hooks or (norm.weight is not None and norm.weight.dtype != hidden_states.dtype):
        return type(bridge)._python_norm_forward(bridge, hidden_states)
    return F.layer_norm(hidden_states, norm.normalized_shape, norm.weight, norm.bias, norm.eps)


def _run_delta_rule(
    original: Callable[..., Any], queries: Float[Tensor, "batch pos head d_head"], *args: Any, **kwargs: Any
) -> Any:
    """The reference implementation, which the CPU uses, pads each prompt to a whole chunk."""
    if queries.is_cpu:
        kwargs.setdefault("chunk_size", min(queries.shape[1], _DEFAULT_DELTA_RULE_CHUNK_SIZE))
    return original(queries, *args, **kwargs)
