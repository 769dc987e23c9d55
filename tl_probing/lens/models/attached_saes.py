"""The sparse autoencoders that SAELens attached to a model, read without importing sae_lens."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.nn import Module

SAE_PACKAGE = "sae_lens"

_WRAPPER_CLASS = "_SAEWrapper"
_KNOWN_CLASSES = {_WRAPPER_CLASS, "SAETransformerBridge", "SparseHookPoint"}
# Others, such as BatchTopK and temporal SAEs, encode a token differently depending on the other tokens of a pass.
_ROW_WISE_ARCHITECTURES = {"standard", "gated", "jumprelu", "topk"}
_STORAGE_SETTINGS = {"dtype", "device", "metadata"}


def find_sae_wrappers(modules: Iterable[Module]) -> list[Any]:
    """Return the modules that replace hook points. Each has its SAE as `sae`, which is not a registered submodule."""
    return [module for module in modules if type(module).__name__ == _WRAPPER_CLASS]


def are_saes_row_wise(modules: Sequence[Module]) -> bool:
    """Return whether every attached SAE is known to compute a token's output from that token's activation alone."""
    class_names = {cls.__name__ for cls in set(map(type, modules)) if cls.__module__.startswith(f"{SAE_PACKAGE}.")}
    # The mask of excluded tokens is set by the model's `forward`, which a replay of blocks does not call.
    return class_names <= _KNOWN_CLASSES and all(
        wrapper.exclude_special_tokens is False and wrapper.sae.cfg.architecture() in _ROW_WISE_ARCHITECTURES
        for wrapper in find_sae_wrappers(modules)
    )


def get_sae_site(wrapper: Any) -> str:
    """Return the name of the hook point that `wrapper` replaces."""
    return wrapper.hook_sae_output.name.rpartition(".")[0]


def describe_sae_settings(wrapper: Any) -> str:
    """Return the settings that, with the weights, determine an attached SAE's features."""
    settings = {name: value for name, value in wrapper.sae.cfg.to_dict().items() if name not in _STORAGE_SETTINGS}
    return repr(sorted(settings.items()))


def describe_sae_output(wrapper: Any) -> dict[str, Any]:
    """Return the options that determine whether, and at which tokens, the reconstruction replaces the activation."""
    return {name: getattr(wrapper, name) for name in ("use_error_term", "exclude_special_tokens")}
