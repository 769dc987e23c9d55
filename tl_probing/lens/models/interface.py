"""One interface to `HookedTransformer` and `TransformerBridge`: type checks, inspection and evaluation mode."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tl_probing.lens import release_workarounds
from tl_probing.lens.models.fused_layers import find_replacement
from tl_probing.lens.models.peft_layers import require_effective_adapters
from tl_probing.lens.optimizations import are_optimizations_enabled
from tl_probing.numerics.attention import FusedAttention

# No release has both classes under the same import, so they cannot be named in a type.
type Model = Any

_locks: WeakKeyDictionary[Any, threading.RLock] = WeakKeyDictionary()


def unwrap_compiled(model: Any) -> Any:
    """Return the module inside the wrapper that `torch.compile` returns, or `model` if it is not one."""
    return model._orig_mod if type(model).__name__ == "OptimizedModule" else model


def _has_base_class(candidate: object, class_name: str) -> bool:
    # By name, because importing TransformerLens takes seconds and 4.x raises on `HookedTransformer`.
    return any(base.__name__ == class_name for base in type(unwrap_compiled(candidate)).__mro__)


def is_bridge(model: object) -> bool:
    return _has_base_class(model, "TransformerBridge")


def is_model(candidate: object) -> bool:
    return is_bridge(candidate) or _has_base_class(candidate, "HookedTransformer")


def require_model(model: object) -> None:
    if not is_model(model):
        raise TypeError(f"Expected a TransformerBridge or a HookedTransformer, not {type(model).__name__}.")


def get_input_device(model: Model) -> torch.device:
    return next(model.embed.parameters()).device


def get_hf_config(model: Model) -> Any:
    """Return the transformers configuration, or None for a `HookedTransformer` or a `boot_native` model."""
    config = getattr(model.original_model, "config", None) if is_bridge(model) else None
    return config if hasattr(config, "get_text_config") else None


def is_causal(model: Model) -> bool:
    """Return whether a token's activations are independent of all later tokens."""
    if getattr(model.cfg, "attention_dir", "causal") != "causal":
        return False
    if not is_bridge(model):
        return True
    if release_workarounds.has_bidirectional_adapter(model):
        return False
    config = get_hf_config(model)
    if config is None:
        return True
    text_config = config.get_text_config()
    # Embedding models reuse decoder architectures with one of these settings. "vision" applies to image tokens only.
    return not (
        config.is_encoder_decoder
        or getattr(text_config, "is_causal", None) is False
        or getattr(text_config, "use_bidirectional_attention", None) in (True, "all")
    )


def supports_attention_mask(model: Model) -> bool:
    """Return whether the model applies its attention mask. A bidirectional `HookedTransformer` ignores it."""
    return is_bridge(model) or is_causal(model)


def list_modules(model: Model) -> list[torch.nn.Module]:
    # A bridge has thousands, and `Module.modules` spends most of its time building their names.
    modules = [model, model.original_model] if is_bridge(model) else [model]
    seen = {None, *modules}
    for module in modules:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                modules.append(child)
    return modules


def lock_model(model: Model) -> threading.RLock:
    """Return the model's re-entrant lock. Hooks are shared by all threads, so hold it while any are attached."""
    return _locks.setdefault(unwrap_compiled(model), threading.RLock())


@contextmanager
def evaluation_mode(model: Model) -> Iterator[None]:
    """Hold the model's lock, disable dropout, gradients and compilation, and fuse layers. Then restore them."""
    with lock_model(model), ExitStack() as stack, torch.no_grad():
        dtype = next(model.parameters()).dtype
        modules = list_modules(model)
        require_effective_adapters(modules)
        for module in modules:
            attributes = vars(module)
            if module.training:
                patch_attribute(stack, module, "training", False)
            if "forward" in attributes or "_compiled_call_impl" in attributes:
                _disable_compilation(stack, module)
            elif replacement := find_replacement(module, dtype):
                patch_attribute(stack, module, *replacement)
        yield


def _disable_compilation(stack: ExitStack, module: torch.nn.Module) -> None:
    """A compiled graph can skip hooks attached after tracing, and is traced again for each new hook and shape."""
    patch_attribute(stack, module, "_compiled_call_impl", None)
    if (original := unwrap_compiled(module)) is not module:
        patch_attribute(stack, module, "forward", original.__call__)
    elif (function := getattr(module.forward, "_torchdynamo_orig_callable", None)) is not None:
        patch_attribute(stack, module, "forward", function)


def patch_attribute(stack: ExitStack, instance: object, name: str, value: Any) -> None:
    """Replace an instance attribute or method until `stack` closes. The class is not modified."""
    attributes = vars(instance)
    if name in attributes:
        stack.callback(attributes.__setitem__, name, attributes[name])
    else:
        stack.callback(attributes.pop, name, None)
    attributes[name] = value


def uses_fast_matmul(model: Model) -> bool:
    """Return whether `use_fast_kernels` also speeds up the linear layers, as in a float32 model on the CPU."""
    weight = next(model.embed.parameters())
    return weight.is_cpu and weight.dtype == torch.float32


def use_fast_kernels(model: Model) -> AbstractContextManager[Any]:
    """Return a context that fuses attention, on any device and in any dtype, and selects faster matmul kernels."""
    return FusedAttention(uses_operator=not is_bridge(model)) if are_optimizations_enabled() else nullcontext()
