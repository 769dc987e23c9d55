"""The state of PEFT adapters, read without importing peft."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.nn import Module, Parameter

_CALLED_PROJECTIONS = ("q", "k", "v", "o", "gate", "in", "out")


def find_peft_layers(modules: Iterable[Module]) -> list[Any]:
    # On the class, because a bridge component forwards attribute reads to the module that it wraps.
    modules = list(modules)
    classes = {cls for cls in set(map(type, modules)) if hasattr(cls, "adapter_layer_names")}
    return [module for module in modules if type(module) in classes] if classes else []


def get_applied_adapters(layer: Any) -> dict[str, float | None]:
    """Return the scaling of each adapter that `layer` adds to its base layer's output. A merged one adds nothing."""
    if layer.disable_adapters or get_merged_adapters(layer):
        return {}
    scaling = vars(layer).get("scaling")
    if not isinstance(scaling, dict):
        return dict.fromkeys(layer.active_adapters)
    return {name: float(scaling[name]) for name in layer.active_adapters if name in scaling}


def get_merged_adapters(layer: Any) -> list[str]:
    return list(vars(layer).get("merged_adapters", ()))


def find_unused_parameters(layer: Any) -> Iterator[Parameter]:
    """Yield the parameters of the adapters that `layer` holds but does not apply."""
    containers = tuple(f"{container}." for container in layer.adapter_layer_names)
    applied = get_applied_adapters(layer).keys()
    for name, parameter in layer.named_parameters():
        if name.startswith(containers) and applied.isdisjoint(name.split(".")):
            yield parameter


def require_effective_adapters(modules: Sequence[Module]) -> None:
    """Raise a ValueError if an adapter is on a fused projection, which the bridge replaces with split copies."""
    if not find_peft_layers(modules):
        return
    for bridge in (module for module in modules if type(module).__name__.startswith(("JointQKV", "JointGateUp"))):
        projections = filter(None, map(bridge._modules.get, _CALLED_PROJECTIONS))
        called = {module for projection in projections for module in projection.modules()}
        for layer in find_peft_layers(bridge.modules()):
            if layer not in called and (adapters := get_applied_adapters(layer)):
                raise ValueError(
                    f"The PEFT adapter {next(iter(adapters))!r} is on a fused projection of {bridge.name!r}, such as "
                    "c_attn, qkv_proj or gate_up_proj. TransformerLens splits that weight and ignores the adapter. "
                    "Build the bridge from peft_model.merge_and_unload()."
                )
