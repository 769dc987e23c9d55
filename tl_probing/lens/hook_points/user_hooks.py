"""Detecting the hooks, `forward` methods and wrapper modules that the user added to a model."""

import inspect
from collections.abc import Callable, Iterator, Set
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch.nn.modules import module as torch_module

from tl_probing.lens.models.attached_saes import SAE_PACKAGE, are_saes_row_wise, find_sae_wrappers
from tl_probing.lens.models.interface import Model, list_modules, lock_model

_HOOK_PACKAGES = {"transformer_lens", "transformers"}
# `transformers_modules` holds the code from a model's repository. If `kernels` is installed, it wraps attention.
_MODEL_PACKAGES = _HOOK_PACKAGES | {"transformers_modules", "torch", "accelerate", "kernels", "peft", "tl_probing"}


def get_hook_source(point: Any, handle: Any) -> Any:
    """Return the function that the user attached, without the wrappers of TransformerLens and of `tlp.editing`."""
    # TransformerLens 2 keeps the function only in its wrapper's closure.
    wrapper = point._forward_hooks.get(handle.hook.id)
    function: Any = inspect.getclosurevars(wrapper).nonlocals.get("hook") if isinstance(wrapper, FunctionType) else None
    # `TransformerBridge.hooks` records that a hook fired. The bridge's other wrappers change the activation.
    if isinstance(function, FunctionType) and function.__qualname__.startswith("_FiredHookTracker.track."):
        function = (function.__defaults__ or [None])[0]
    is_scope_wrapper = isinstance(function, FunctionType) and _is_defined_in(function, {"tl_probing"})
    return vars(function).get("source") if is_scope_wrapper else function


def has_user_hooks(model: Model, is_exempt: Callable[[Any, Any], bool] = lambda point, handle: False) -> bool:
    """Return whether the user added a hook that is not exempt, replaced a `forward` or wrapped a module."""
    # With the lock held, no other thread has this package's hooks attached.
    with lock_model(model):
        modules = list_modules(model)
        packages = _MODEL_PACKAGES | {SAE_PACKAGE} if are_saes_row_wise(modules) else _MODEL_PACKAGES
        modules += [*wrapper.sae.modules() for wrapper in find_sae_wrappers(modules)]
        hooks = [*torch_module._global_forward_hooks.values(), *torch_module._global_forward_pre_hooks.values()]
        forwards: list[Any] = []
        for module in modules:
            attributes = vars(module)
            for handle in attributes.get("fwd_hooks") or ():
                if not (_is_bridge_internal_hook(handle) or is_exempt(module, handle)):
                    return True
            if module._forward_hooks or module._forward_pre_hooks:
                hooks += (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            if "forward" in attributes:
                # accelerate moves the `forward` that it wraps to `_old_forward`.
                forwards += (attributes[name] for name in ("forward", "_old_forward") if name in attributes)
    # A third-party class without submodules, such as a quantized linear layer, is part of the architecture.
    parent_classes = {type(module) for module in modules if module._modules}
    classes: Iterator[Any] = (
        cls for cls in set(map(type, modules)) if cls in parent_classes or _is_in_packages(cls.__module__, packages)
    )
    forwards += (cls.forward for cls in classes)
    return not (
        all(_is_defined_in(hook, _HOOK_PACKAGES) for hook in hooks)
        and all(_is_defined_in(forward, packages) for forward in forwards)
    )


def _is_bridge_internal_hook(handle: Any) -> bool:
    """The bridge fires the MLP hook points of OPT and BERT from permanent hooks on their linear layers."""
    return handle.is_permanent and _is_defined_in(getattr(handle, "user_hook", None), {"transformer_lens"})


def _is_defined_in(function: Any, packages: Set[str]) -> bool:
    """Return whether `function`, and any function that it decorates, is defined in one of `packages`."""
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    # Not `__module__`, which `functools.wraps` copies from the wrapped function.
    source = (
        function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else type(function).__module__
    )
    wrapped = getattr(function, "__wrapped__", None)
    return _is_in_packages(source, packages) and (wrapped is None or _is_defined_in(wrapped, packages))


def _is_in_packages(module_name: str, packages: Set[str]) -> bool:
    return module_name.partition(".")[0] in packages
