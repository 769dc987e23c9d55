"""The layout of attention heads at a per-head site, and head selection."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from torch import Tensor

from tl_probing.lens import release_workarounds
from tl_probing.lens.models.interface import Model, is_bridge

_PROJECTION = re.compile(
    r"blocks\.(?P<layer>\d+)\.attn\.(?:hook_(?P<hook>[qkvz])|(?P<module>[qkv])\.hook_out|o\.hook_in)"
)


def view_heads(model: Model, site: str, activation: Float[Tensor, "batch pos ..."]) -> Float[Tensor, "batch pos ..."]:
    """Return a view of `activation` whose axis 2 indexes the model's heads. Writing to it changes `activation`.

    The bridge infers the head count from a projection's width. That is wrong where values are wider than
    `cfg.d_head` (DeepSeek-V3), and where each head's query is followed by its output gate (Qwen3.5).

    Raises:
        ValueError: If the activation's head count contradicts the model's.
    """
    match = _PROJECTION.fullmatch(site)
    if match is None or not is_bridge(model):
        return activation
    bridge = model.blocks[int(match["layer"])].attn
    attention = bridge.original_component
    projection = match["hook"] or match["module"] or "z"
    # Latent attention puts heads before positions, which the shape cannot show if their counts are equal.
    if projection != "z" and hasattr(attention, "kv_lora_rank"):
        release_workarounds.require_position_axis(bridge.hook_out, site)
    head_count = getattr(attention, "num_heads", None) or model.cfg.n_heads
    value_width = getattr(attention, "v_head_dim", None)
    if projection in "vz" and value_width and activation.shape[-1] != value_width:
        activation = activation.view(*activation.shape[:2], -1, value_width)
    elif projection == "q" and getattr(model.cfg, "gated_q_proj", False):
        # Weight processing moves the gates to a separate projection.
        activation = activation.view(*activation.shape[:2], -1, attention.head_dim)
        activation = activation[:, :, ::2] if activation.shape[2] == 2 * head_count else activation
    if activation.ndim == 4:
        site_head_count = activation.shape[2]
        if site_head_count != head_count and (projection in "qz" or head_count % site_head_count):
            raise ValueError(
                f"TransformerLens splits {site} into {site_head_count} heads of width {activation.shape[3]}, "
                f"but the layer has {head_count} query heads, so the layout of this site is unknown. "
                "Choose another site."
            )
    return activation


def resolve_heads(heads: int | Sequence[int] | None, shape: Sequence[int], site: str) -> list[int]:
    """Return non-negative head indices. `shape` is that of one token's activation, and None selects all heads."""
    if len(shape) > 2:
        raise ValueError(f"{site} holds neither one vector per token nor one per head.")
    head_count = shape[0] if len(shape) == 2 else 0
    if heads is None:
        return list(range(head_count))
    if not head_count:
        raise ValueError(f"{site} has no heads. Per-head sites are attn.hook_q, hook_k, hook_v, hook_z and the like.")
    indices = np.atleast_1d(np.asarray(heads))
    if indices.ndim > 1:
        raise ValueError(f"heads={heads!r} must hold indices at {site}. Pass (layer, head) pairs to tlp.build_hooks.")
    is_integer = indices.dtype.kind in "iu" and indices.size > 0
    if not is_integer or indices.min() < -head_count or indices.max() >= head_count:
        raise ValueError(
            f"{site} has heads 0 to {head_count - 1}, so heads={heads!r} is not valid. "
            "With grouped-query attention, keys and values have fewer heads than queries."
        )
    return list(dict.fromkeys((indices % head_count).tolist()))
