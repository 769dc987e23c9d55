"""Rotary position embeddings (RoPE) whose frequencies depend on the longest sequence in the batch."""

from typing import Any

import numpy as np
from jaxtyping import Int

from tl_probing.lens.models.interface import Model, is_bridge


def group_by_rope_frequencies(
    model: Model, lengths: Int[np.ndarray, "*shape"], new_token_count: int = 0
) -> Int[np.ndarray, "*shape"]:
    """Return a key for each length. Lengths with equal keys use equal frequencies, also while generating."""
    keys = np.zeros_like(lengths)
    for rope_type, limit in _get_length_limits(model):
        # LongRoPE has one set of frequencies above its limit. Dynamic NTK scaling has one for each length.
        scaled = np.minimum(lengths, limit + 1) if rope_type == "longrope" else lengths
        keys = np.maximum(keys, np.where(lengths + new_token_count > limit, scaled, 0))
    config = _get_text_config(model)
    if new_token_count and getattr(config, "attn_temperature_tuning", False):
        # Llama 4 scales the queries of its layers without RoPE by their column, which padding on the left shifts.
        keys = np.where(lengths + new_token_count >= config.floor_scale, lengths, keys)
    return keys


def invalidates_kv_cache(model: Model, length: int, new_token_count: int) -> bool:
    """Return whether LongRoPE switches frequencies while generating, after which the cached keys are wrong."""
    limits = [limit for rope_type, limit in _get_length_limits(model) if rope_type == "longrope"]
    return any(length <= limit < length + new_token_count - 1 for limit in limits)


def reset_dynamic_rope(model: Model) -> None:
    """Discard the frequencies that dynamic NTK scaling cached for an earlier, longer sequence."""
    if not any(rope_type == "dynamic" for rope_type, _ in _get_length_limits(model)):
        return
    for module in model.original_model.modules():
        for name in list(module._buffers):
            if name.endswith("original_inv_freq"):
                prefix = name.removesuffix("original_inv_freq")
                setattr(module, f"{prefix}inv_freq", getattr(module, name).clone())
                setattr(module, f"{prefix}max_seq_len_cached", module.original_max_seq_len)


def _get_length_limits(model: Model) -> list[tuple[str, int]]:
    """Return each length-dependent RoPE type of the model, and the length above which it rescales."""
    config = _get_text_config(model)
    parameters = getattr(config, "rope_parameters", None) or {}
    limits = []
    # The parameters are either flat or nested by layer type.
    for settings in [value for value in parameters.values() if isinstance(value, dict)] or [parameters]:
        if settings.get("rope_type") == "longrope":
            limits.append(("longrope", settings["original_max_position_embeddings"]))
        elif settings.get("rope_type") == "dynamic":
            limits.append(("dynamic", config.max_position_embeddings))
    return limits


def _get_text_config(model: Model) -> Any:
    config = getattr(model.original_model, "config", None) if is_bridge(model) else None
    return getattr(config, "text_config", None) or config
