"""Making a model's own attention layers run on packed tokens.

A block processes tokens independently, except in attention. It therefore accepts tokens in any arrangement, if its
attention receives their original positions, the keys of their prefixes and a mask. The mask is gathered from the one
that the model builds for an unpacked prompt, so sliding windows need no code here.
"""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_probing.lens.hook_points.hook_scope import HookScope, StopPass
from tl_probing.lens.models.interface import Model, is_bridge, is_causal, patch_attribute
from tl_probing.lens.passes.forward import call_model
from tl_probing.lens.passes.token_hooks import bypass_token_hooks
from tl_probing.numerics.transfer import copy_to_device

# The self-tests detect a window of up to this many keys that a layer applies by column, outside its mask argument.
_MAX_TESTED_WINDOW = 4096


@dataclass(frozen=True, eq=False)
class PackedLayout:
    """Rows of slots. The keys of a row are those of its prefix, followed by its own.

    Attributes:
        example: The example of each slot's token, or -1 for an empty slot.
        position: The token's position in that example.
        prefix: The index of each prefix key among the flattened tokens of a `PrefixKVCache`.
        key_positions: The position of each key.
        is_visible: Which keys belong to each slot's own sequence.
        cache: Tensors derived from this layout, which layers share.
    """

    example: Int[np.ndarray, "row slot"]
    position: Int[Tensor, "row slot"]
    prefix: Int[Tensor, "row prefix"]
    key_positions: Int[Tensor, "row key"]
    is_visible: Bool[Tensor, "row slot key"]
    cache: dict[Hashable, Tensor] = field(default_factory=dict)

    def insert_masked_keys(self, model: Model) -> PackedLayout:
        """Return an equivalent layout with a long masked gap after each prefix, for a self-test.

        A layer that derives positions or windows from key columns gives other values on it, or raises an error.
        """
        key_count = min(model.cfg.n_ctx, _MAX_TESTED_WINDOW) + 1
        prefix_length = self.prefix.shape[1]

        def insert_zeros(tensor: Tensor) -> Tensor:
            return torch.cat([F.pad(tensor[..., :prefix_length], (0, key_count)), tensor[..., prefix_length:]], dim=-1)

        names = ("prefix", "key_positions", "is_visible")
        padded: dict[str, Any] = {name: insert_zeros(getattr(self, name)) for name in names}
        return replace(self, cache={}, **padded)


class PrefixKVCache:
    """Replaces a layer's KV cache, and prepends each row's prefix to the keys and values.

    The first call records its tokens. Prefixes are gathered from those, also in that call.
    """

    def __init__(self, position_axis: int) -> None:
        self._position_axis = position_axis
        self._recorded: list[Float[Tensor, "token head d_head"]] = []
        self._prefix: Int[Tensor, "row prefix"] | None = None
        self._has_run = False
        # A HookedTransformer reads only this tensor's length, as an offset that `PackedAttention` overrides.
        self.past_keys = torch.empty(0, 0)

    def start_pass(self, prefix: Int[Tensor, "row prefix"] | None) -> None:
        self._prefix = prefix
        self._has_run = False

    def clear(self) -> None:
        self._recorded = []

    def update(self, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, ...]:
        if self._has_run:
            raise NotImplementedError("This attention layer runs more than once in a pass.")
        self._has_run = True
        axis = self._position_axis
        self._recorded = self._recorded or [new.movedim(axis, 1).flatten(0, 1).contiguous() for new in (keys, values)]
        if self._prefix is None:
            return keys, values
        index = copy_to_device(self._prefix.flatten(), keys.device)
        return tuple(
            torch.cat([recorded.index_select(0, index).unflatten(0, self._prefix.shape).movedim(1, axis), new], axis)
            for recorded, new in zip(self._recorded, (keys, values), strict=True)
        )

    append = update

    def get_seq_length(self, *_: Any) -> int:
        if self._prefix is not None:
            raise NotImplementedError("This attention layer derives positions from the length of its KV cache.")
        return 0


class PackedAttention:
    """The attention layers of `model`, for prompts of at most `length` tokens."""

    def __init__(self, model: Model, length: int) -> None:
        self._model = model
        self._length = length
        self._is_bridge = is_bridge(model)
        self._layers = [block.attn for block in model.blocks]
        self.kv_caches = [PrefixKVCache(position_axis=2 if self._is_bridge else 1) for _ in self._layers]

    def attach(self, scope: HookScope, layer: int, layout: PackedLayout | None, shape: tuple[int, int]) -> None:
        """Make `layer` attend as the first `shape` rows and slots of `layout` do. With None, only record its keys."""
        kv_cache = self.kv_caches[layer]
        kv_cache.start_pass(None if layout is None else layout.prefix[: shape[0]])
        overrides = {}
        if layout is not None:
            override = self._override_bridge if self._is_bridge else self._override_hooked_transformer
            overrides = override(scope, layer, layout, *shape)

        def replace_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            bridge_name = "layer_past" if "layer_past" in kwargs else "past_key_values"
            return args, kwargs | overrides | {bridge_name if self._is_bridge else "past_kv_cache_entry": kv_cache}

        scope.add_pre_hook(self._layers[layer], replace_arguments)

    @cached_property
    def _model_masks(self) -> list[Bool[Tensor, "query key"]]:
        """Each layer's mask for one unpacked prompt. Layers of one kind share a tensor."""
        weight = next(self._model.embed.parameters())
        causal = torch.ones(self._length, self._length, dtype=torch.bool, device=weight.device).tril()
        if not self._is_bridge:
            by_type = {attention.attn_type: attention for attention in self._layers}
            for name, attention in by_type.items():
                scores = torch.zeros(1, 1, *causal.shape, dtype=weight.dtype, device=attention.IGNORE.device)
                by_type[name] = attention.apply_causal_mask(scores)[0, 0] == 0
            return [by_type[attention.attn_type] for attention in self._layers]
        masks = _record_block_masks(self._model, self._length)
        by_id = {id(mask): mask for mask in masks}
        for key, mask in by_id.items():
            by_id[key] = causal if mask is None else mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0
        return [by_id[id(mask)] for mask in masks]

    def _get_mask(self, layer: int, layout: PackedLayout, row_count: int, slot_count: int) -> Tensor:
        """Return `[row, 1, slot, key]`: additive on the bridge, and Boolean on a `HookedTransformer`."""
        model_mask = self._model_masks[layer]
        if id(model_mask) not in layout.cache:
            queries, keys, is_visible = (
                copy_to_device(tensor, model_mask.device)
                for tensor in (layout.position, layout.key_positions, layout.is_visible)
            )
            mask = (model_mask[queries[..., None], keys[:, None]] & is_visible)[:, None]
            dtype = next(self._model.embed.parameters()).dtype
            layout.cache[id(model_mask)] = (~mask).to(dtype) * torch.finfo(dtype).min if self._is_bridge else mask
        return layout.cache[id(model_mask)][:row_count, :, :slot_count, : layout.prefix.shape[1] + slot_count]

    def _override_bridge(
        self, scope: HookScope, layer: int, layout: PackedLayout, row_count: int, slot_count: int
    ) -> dict[str, Any]:
        attention = self._layers[layer].original_component
        if getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope:
            # Llama 4 scales these queries by their column, which in a packed row is not their position.
            steps = ((layout.position[:row_count, :slot_count, None] + 1.0) / attention.floor_scale).floor()
            scales = steps.log1p() * attention.attn_scale + 1
            patch_attribute(scope, attention, "attn_temperature_tuning", False)
            scope.add_post_hook(attention.q_proj, lambda _, queries: (queries * scales.to(queries.device)).to(queries))
        return {"attention_mask": self._get_mask(layer, layout, row_count, slot_count)}

    def _override_hooked_transformer(
        self, scope: HookScope, layer: int, layout: PackedLayout, row_count: int, slot_count: int
    ) -> dict[str, Any]:
        """Its attention takes neither positions nor a full mask, so two methods are patched."""
        attention = self._layers[layer]
        original_apply_rotary = attention.apply_rotary
        is_visible = self._get_mask(layer, layout, row_count, slot_count)
        positions = layout.key_positions[:row_count, : is_visible.shape[-1]]

        def apply_rotary(x: Float[Tensor, "row token head d_head"], *_: Any) -> Tensor:
            # The original computes positions as mask.cumsum() - 1, so pass one token per row with mask position + 1.
            counts = rearrange(positions[:, -x.shape[1] :] + 1, "row token -> (row token) 1").to(x.device)
            return original_apply_rotary(x.flatten(0, 1)[:, None], 0, counts).reshape(x.shape)

        def apply_causal_mask(scores: Tensor, *_: Any) -> Tensor:
            return scores.where(is_visible.to(scores.device), attention.IGNORE)

        patch_attribute(scope, attention, "apply_rotary", apply_rotary)
        patch_attribute(scope, attention, "apply_causal_mask", apply_causal_mask)
        return {}


def has_causal_attention(model: Model) -> bool:
    """Return whether every block has causal attention with a KV cache. A self-test must still confirm packing."""
    if not is_bridge(model):
        return is_causal(model) and model.cfg.positional_embedding_type in ("standard", "rotary")
    return is_causal(model) and all(hasattr(block, "attn") for block in model.blocks)


def _record_block_masks(model: Model, length: int) -> list[Any]:
    """Return the 4-D mask, or None, that each block receives for one prompt. The blocks do not run."""
    masks = []
    blocks = list(model.blocks)

    def record_mask(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        tensors = (value for value in (*args, kwargs.get("attention_mask")) if isinstance(value, Tensor))
        masks.append(next((tensor for tensor in tensors if tensor.ndim == 4), None))
        if len(masks) == len(blocks):
            raise StopPass
        return hidden

    ids = torch.zeros(1, length, dtype=torch.long, device="cpu")
    with HookScope() as scope, bypass_token_hooks(), suppress(StopPass):
        for block in blocks:
            patch_attribute(scope, block, "forward", record_mask)
        call_model(model, ids, ids == 0)
    return masks
