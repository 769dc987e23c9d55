"""Converting a `torch.nn.Module` to plain data and back, without pickling, importing or calling a constructor."""

from typing import Any

from torch import nn

from tl_probing.artifacts.kinds import get_uncached_attributes

_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))
_TORCH_PREFIX = "torch.nn."


def split_module(module: nn.Module, name: str) -> dict[str, Any]:
    """Return the class name and state of `module`, which errors call `name`. Submodules are left as they are."""
    if any(value for key, value in vars(module).items() if key in _BASE_ATTRIBUTES and key.endswith("_hooks")):
        raise TypeError(f"Cannot save {name}: this {type(module).__name__} has hooks attached. Remove them first.")
    class_name = _get_class_name(type(module))
    if class_name is None:
        raise TypeError(f"Cannot save {name}: {type(module).__name__} is a torch class that torch.nn does not export.")
    attributes = get_uncached_attributes(module)
    return {
        "class": class_name,
        "training": module.training,
        "attributes": {key: value for key, value in attributes.items() if key not in _BASE_ATTRIBUTES},
        "parameters": dict(module._parameters),
        "buffers": dict(module._buffers),
        "non_persistent_buffers": sorted(module._non_persistent_buffers_set),
        "modules": dict(module._modules),
    }


def join_module(state: dict[str, Any]) -> nn.Module:
    """Rebuild a module from the result of `split_module`."""
    module = object.__new__(_find_class(state["class"]))
    nn.Module.__init__(module)
    module.training = state["training"]
    vars(module).update(state["attributes"])
    module._parameters.update(state["parameters"])
    module._buffers.update(state["buffers"])
    module._non_persistent_buffers_set.update(state["non_persistent_buffers"])
    module._modules.update(state["modules"])
    return module


def _get_class_name(cls: type) -> str | None:
    """Name torch's layers by their public path, which is stable across releases. Its internal classes get no name."""
    if getattr(nn, cls.__name__, None) is cls:
        return _TORCH_PREFIX + cls.__name__
    if cls is nn.modules.linear.NonDynamicallyQuantizableLinear:
        return _TORCH_PREFIX + "Linear"
    return None if cls.__module__.startswith("torch.") else f"{cls.__module__}:{cls.__qualname__}"


def _find_class(class_name: str) -> type[nn.Module]:
    """Search the subclasses of `nn.Module` that are already defined. A redefined class gives its latest definition."""
    classes = [nn.Module]
    for cls in classes:
        if _get_class_name(cls) == class_name:
            return cls
        classes += reversed(cls.__subclasses__())
    raise ValueError(f"Unknown module class {class_name!r}: import the Python module that defines it first.")
