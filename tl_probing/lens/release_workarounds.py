"""Workarounds for faults of particular TransformerLens releases. Remove each one when its release is unsupported.

The summary line of each function starts with the releases that need it.
"""

import inspect
import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any
lazy from unittest import mock

import torch
from torch import Tensor

type _Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@contextmanager
def block_package_installation() -> Iterator[None]:
    """3.9, 4.x: the bridge runs `pip install torchvision` if a processor fails to load, and continues if that fails."""
    check_call = subprocess.check_call

    def call_unless_installing(args: Any, *positional: Any, **options: Any) -> int:
        if isinstance(args, list) and "pip" in args and "install" in args:
            raise PermissionError(f"load_model does not install packages. Run `{' '.join(args)}` yourself.")
        return check_call(args, *positional, **options)

    with mock.patch.object(subprocess, "check_call", call_unless_installing):
        yield


def require_no_remote_code(name: str) -> None:
    """2.18: loading enables `trust_remote_code` by itself for some models, or for their tokenizers."""
    from transformer_lens import loading_from_pretrained as loading

    prefixes = (*loading.NEED_REMOTE_CODE_MODELS, "microsoft/phi", "microsoft/Phi")
    if loading.get_official_model_name(name).startswith(prefixes):
        raise ValueError("TransformerLens 2 would run code from its repository. Load it yourself if you trust that.")


def has_bidirectional_adapter(bridge: Any) -> bool:
    """3.9: only adapter flags mark BERT and the masked diffusion models, whose `attention_dir` is "causal"."""
    return not all(getattr(bridge.adapter, flag, True) for flag in ("supports_causal_loss", "supports_generation"))


def fires_after_use(attention: Any, hook_name: str) -> bool:
    """3.9: there is no `hook_fires_post_hoc`, and only subclasses that override `forward` compute attention."""
    if hasattr(attention, "hook_fires_post_hoc"):
        return bool(attention.hook_fires_post_hoc(hook_name))
    return type(attention).forward.__qualname__ == "AttentionBridge.forward"


def get_position_axis(point: Any, site: str, activation: Tensor) -> int | None:
    """3.9: hook points have no `pos_dim`. 4.x: in compatibility mode a hook receives a proxy that hides it."""
    point = getattr(point, "_target", point)
    if activation.ndim == 4 and re.search(r"[qk]_norm", site):
        require_position_axis(point, site)
    return getattr(point, "pos_dim", None)


def require_position_axis(point: Any, site: str) -> None:
    """3.9: without `pos_dim`, the layout of a site that may put heads before positions is unknown."""
    if not hasattr(point, "pos_dim"):
        raise ValueError(f"This TransformerLens release does not say which axis of {site} holds positions.")


def has_faulty_state_cache(model: Any) -> bool:
    """3.9: with a recurrent model's cache, the bridge generates different text from transformers."""
    return getattr(model.cfg, "is_stateful", False) and version("transformer-lens").startswith("3.")


def generate_accepts_attention_mask(bridge: Any) -> bool:
    """Before 3.9: a `generate` without an `attention_mask` parameter attends to padding, or infers it from the ids."""
    return "attention_mask" in inspect.signature(bridge.generate).parameters


@contextmanager
def fix_generate(model: Any, *, is_bridge: bool) -> Iterator[None]:
    """2.18, 3.9: correct the arguments that `generate` passes to attention and to the position embedding."""
    attention_hook = _rename_cache_argument if is_bridge else _unmask_attention
    hooks = [(block.attn, attention_hook) for block in model.blocks if hasattr(block, "attn")]
    with ExitStack() as stack:
        for module, hook in hooks:
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        if not is_bridge and hasattr(model, "pos_embed"):
            stack.enter_context(model.pos_embed.register_forward_pre_hook(_unmask_positions, with_kwargs=True))
        yield


def _rename_cache_argument(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    """3.9: the bridge ignores a KV cache that transformers passes as `cache`, and generates without context."""
    return (args, kwargs | {"past_key_values": kwargs["cache"]}) if "cache" in kwargs else None


def _unmask_attention(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    """2.18, 3.9: a `HookedTransformer` masks every token with the pad id, although its batches have no padding."""
    if kwargs.get("attention_mask") is None:
        return None
    return args, kwargs | {"attention_mask": torch.ones_like(kwargs["attention_mask"])}


def _unmask_positions(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    """2.18, 3.9: the same mask reaches the position embedding of a `HookedTransformer`."""
    tokens, offset, attention_mask = args
    return None if attention_mask is None else ((tokens, offset, torch.ones_like(attention_mask)), kwargs)
