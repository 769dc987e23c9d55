"""Calling the model on packed tokens, with a KV cache that holds each distinct token of all sequences once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.hook_points.sites import get_layer
from tl_probing.lens.models.interface import get_input_device, is_bridge, patch_attribute
from tl_probing.lens.passes.forward import call_model
from tl_probing.lens.passes.packed_attention import PackedAttention, PackedLayout, PrefixKVCache
from tl_probing.lens.passes.pass_context import PassContext
from tl_probing.lens.passes.token_hooks import PackedPass, declare_packed_pass
from tl_probing.lens.runner.interventions import InterventionWriter, LocatedIntervention, copy_index
from tl_probing.lens.runner.packing import PREVIOUS_OUTPUT, get_stage
from tl_probing.lens.runner.unembedding import Unembedder
from tl_probing.numerics.transfer import copy_to_device


@dataclass(frozen=True, eq=False)
class PackedTokens:
    """The input of one pass. The arrays list the occupied slots in order, which is by `start_layer`.

    Attributes:
        layout: The rows.
        slot_nodes: The cache entry of each slot.
        ids: Each token's id.
        start_layer: The first block that runs on it.
        source: The slot from which it copies the input of that block.
        interventions: The interventions, located in `layout`.
    """

    layout: PackedLayout
    slot_nodes: Int[np.ndarray, "row slot"]
    ids: Int[np.ndarray, " token"]
    start_layer: Int[np.ndarray, " token"]
    source: Int[np.ndarray, " token"]
    interventions: Sequence[LocatedIntervention]


class _NodeKVCache(PrefixKVCache):
    """One layer's keys and values by node. Each pass adds those of its slots.

    Attributes:
        key_nodes: The nodes of each row's keys in the current pass. The last ones are those of its slots.
    """

    key_nodes: Int[Tensor, "row key"]

    def __init__(self, position_axis: int, node_count: int) -> None:
        super().__init__(position_axis)
        self._node_count = node_count

    def update(self, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, ...]:
        if self._has_run:
            raise NotImplementedError("This attention layer runs more than once in a pass.")
        self._has_run = True
        axis = self._position_axis
        nodes = copy_to_device(self.key_nodes[: len(keys)], keys.device)
        slot_nodes = nodes[:, -keys.shape[axis] :].flatten()
        entries = [new.movedim(axis, 1).flatten(0, 1) for new in (keys, values)]
        # Zeros, because a row's keys may include nodes that skipped this layer, and a mask does not stop NaN.
        self._recorded = self._recorded or [new.new_zeros(self._node_count, *new.shape[1:]) for new in entries]
        return tuple(
            recorded.index_copy_(0, slot_nodes, new)
            .index_select(0, nodes.flatten())
            .unflatten(0, nodes.shape)
            .movedim(1, axis)
            for recorded, new in zip(self._recorded, entries, strict=True)
        )

    append = update


class PackedModel:
    """Runs successive passes over sequences of at most `context.call.width` tokens, which have `node_count` nodes."""

    def __init__(self, unembedder: Unembedder, context: PassContext, node_count: int) -> None:
        self._unembedder = unembedder
        self._model = unembedder.model
        self._context = context
        self._blocks = list(self._model.blocks)
        self._attention = PackedAttention(self._model, context.call.width)
        self._kv_caches = [_NodeKVCache(2 if is_bridge(self._model) else 1, node_count) for _ in self._blocks]
        self._attention.kv_caches[:] = self._kv_caches

    def compute_final_states(self, tokens: PackedTokens) -> Float[Tensor, "token _"]:
        """Run one pass, and return the final states of its slots."""
        model, layout = self._model, tokens.layout
        device, shape = get_input_device(model), tokens.slot_nodes.shape
        key_nodes = copy_to_device(torch.hstack([layout.prefix, torch.from_numpy(tokens.slot_nodes)]), device)
        ids = copy_to_device(torch.from_numpy(np.resize(tokens.ids, shape)), device)
        positions = copy_to_device(layout.position, device)
        options = {"position_ids": positions} if is_bridge(model) else {}
        # Keyed by the layer and by whether the site is its output. The layer of the embedding is None.
        located: defaultdict[tuple[int | None, bool], list[LocatedIntervention]] = defaultdict(list)
        for item in tokens.interventions:
            site = item.intervention.site
            located[get_layer(site), get_stage(site)[1] == PREVIOUS_OUTPUT].append(item)
        writer = InterventionWriter(model, self._unembedder.points)
        with HookScope() as scope:
            for layer, (block, kv_cache) in enumerate(zip(self._blocks, self._kv_caches, strict=True)):
                row_count = -(-int(np.searchsorted(tokens.start_layer, layer, side="right")) // shape[1])
                kv_cache.key_nodes = key_nodes
                self._attention.attach(scope, layer, layout, (row_count, shape[1]))
                run_block = partial(self._run_block, block.forward, layout, row_count, located[layer, False])
                finish_block = partial(_start_variants, tokens, layer + 1, writer, located[layer, True])
                patch_attribute(scope, block, "forward", partial(_map_hidden_states, run_block, finish_block))
            if not options and model.cfg.positional_embedding_type == "standard":
                scope.add_post_hook(model.pos_embed, lambda *_: model.pos_embed.W_pos[positions])
            writer.attach_hooks(scope, located[None, False], shape)
            with declare_packed_pass(PackedPass(self._context, layout.example, layout.position.numpy())):
                forward = partial(call_model, model, ids, torch.ones_like(ids, dtype=torch.bool), **options)
                final_states = self._unembedder.compute_final_states(forward)
        writer.require_fired()
        return final_states.flatten(0, 1)

    def _run_block(
        self,
        forward: Callable[..., Any],
        layout: PackedLayout,
        row_count: int,
        located: Sequence[LocatedIntervention],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run a block on the first `row_count` rows."""
        total_count, slot_count = layout.example.shape

        def select_rows(argument: Tensor) -> Tensor:
            return argument[:row_count] if argument.ndim > 1 and len(argument) == total_count else argument

        if row_count < total_count:
            args, kwargs = tree_map_only(Tensor, select_rows, (args, kwargs))
        packed = PackedPass(self._context, layout.example[:row_count], layout.position.numpy()[:row_count])
        writer = InterventionWriter(self._model, self._unembedder.points)
        with HookScope() as scope, declare_packed_pass(packed):
            writer.attach_hooks(scope, located, (row_count, slot_count))
            output = forward(*args, **kwargs)
        writer.require_fired()
        return output


def _map_hidden_states(
    run_block: Callable[..., Any], finish_block: Callable[[Tensor], Tensor], hidden: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Call a block, and apply `finish_block` to its output, in which the rows that it skipped are unchanged."""
    output = run_block(hidden, *args, **kwargs)
    active = output if isinstance(output, Tensor) else output[0]
    hidden = finish_block(torch.cat([active, hidden[len(active) :].to(active)]))
    return hidden if isinstance(output, Tensor) else (hidden, *output[1:])


def _start_variants(
    tokens: PackedTokens,
    layer: int,
    writer: InterventionWriter,
    located: Sequence[LocatedIntervention],
    hidden: Float[Tensor, "row slot d_model"],
) -> Tensor:
    """Fill the slots that start at `layer`, and edit the previous block's output. `hidden` is modified in place."""
    start, stop = np.searchsorted(tokens.start_layer, [layer, layer + 1]).tolist()
    if start < stop:
        flat = hidden.view(-1, *hidden.shape[2:])
        flat[start:stop] = flat[copy_index(tokens.source[start:stop], flat)]
    # An edit may call another model, whose pass is not packed.
    with declare_packed_pass(None):
        writer.apply(located, hidden)
    return hidden
