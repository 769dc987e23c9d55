"""Values cached per model, and invalidated when the model changes."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from jaxtyping import Int
from torch import Tensor

from tl_probing.lens.fingerprint.configuration import describe_configuration
from tl_probing.lens.models.attached_saes import describe_sae_output, describe_sae_settings, find_sae_wrappers
from tl_probing.lens.models.interface import Model, list_modules, unwrap_compiled
from tl_probing.lens.models.peft_layers import find_peft_layers, get_applied_adapters, get_merged_adapters

_SENTINEL_COUNT = 8


class _CacheEntry[T](NamedTuple):
    state: list[Any]
    value: T


class ModelCache[T]:
    """One value per model, valid until its modules, weights, configuration, adapters or SAEs change."""

    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[Any, _CacheEntry[T]] = WeakKeyDictionary()

    def get(self, model: Model, compute: Callable[[], T], *, key: object = None, refresh: bool = False) -> T:
        """Return the cached value, or that of `compute` if the model or `key` has changed or `refresh` is set."""
        model = unwrap_compiled(model)
        state = [key, *_capture_state(model)]
        entry = self._entries.get(model)
        if refresh or entry is None or entry.state != state:
            entry = self._entries[model] = _CacheEntry(state, compute())
        return entry.value


def _capture_state(model: Model) -> list[Any]:
    """Return a list that differs after a change to the model. It needs no device synchronization."""
    modules = list_modules(model)
    wrappers = find_sae_wrappers(modules)
    saes = [(describe_sae_settings(wrapper), describe_sae_output(wrapper)) for wrapper in wrappers]
    modules += [*wrapper.sae.modules() for wrapper in wrappers]
    weights = {id(weight): weight for module in modules for weight in module._parameters.values() if weight is not None}
    adapters = [
        (get_applied_adapters(layer), get_merged_adapters(layer), layer.disable_adapters)
        for layer in find_peft_layers(modules)
    ]
    # A hook runs inside our torch function modes, which would intercept each of these calls in Python.
    with torch._C.DisableTorchFunction():
        versions = list(map(_get_weight_version, weights.values()))
    return [describe_configuration(model), adapters, saes, list(map(ref, modules)), versions]


def _get_weight_version(weight: Tensor) -> tuple[Any, ...] | None:
    if weight.is_meta:
        return None
    if type(weight) is not torch.nn.Parameter:
        # Quantized and sharded tensors may have no storage.
        return id(weight), weight.is_inference() or weight._version
    # A write through `weight.data` does not increment `_version`. On the CPU, reading a few entries detects it.
    sentinels = weight.detach().take(_get_sentinel_indices(weight.numel())).tolist() if _is_readable(weight) else None
    # A reference to the storage, because an allocator gives a new tensor the address of a freed one.
    return ref(weight.untyped_storage()), weight.data_ptr(), weight.is_inference() or weight._version, sentinels


def _is_readable(weight: Tensor) -> bool:
    return weight.is_cpu and weight.element_size() > 1 and weight.numel() > 0


@lru_cache(maxsize=256)
def _get_sentinel_indices(entry_count: int) -> Int[Tensor, " sentinel"]:
    return torch.arange(_SENTINEL_COUNT, device="cpu") * (entry_count - 1) // (_SENTINEL_COUNT - 1)
