"""Passes that run each distinct token of a batch once, and the choice between them and padded passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.lens.fingerprint.model_cache import ModelCache
from tl_probing.lens.hook_points.hook_scope import HookScope, StopPass
from tl_probing.lens.models.interface import Model, get_input_device, is_bridge
from tl_probing.lens.models.rope import group_by_rope_frequencies
from tl_probing.lens.optimizations import (
    DISABLED_REASON,
    NO_ATTENTION_REASON,
    OPAQUE_HOOKS_REASON,
    PACKING_FAILED_REASON,
    are_optimizations_enabled,
    describe_use,
)
from tl_probing.lens.passes.batching import get_default_batch_tokens
from tl_probing.lens.passes.forward import call_model, make_pass_context, run_forward
from tl_probing.lens.passes.packed_attention import PackedAttention, PackedLayout, has_causal_attention
from tl_probing.lens.passes.prefix_tree import PrefixTree, estimate_padded_cost, group_by_prefix
from tl_probing.lens.passes.self_test import SelfTestOutOfMemory, make_test_tokens, passes_self_test
from tl_probing.lens.passes.token_hooks import (
    PackedPass,
    bypass_token_hooks,
    declare_packed_pass,
    find_packable_hooks,
    get_token_keys,
)
from tl_probing.lens.tokenization.tokens import Tokens

type Batch = Int[np.ndarray, " batch"]

_self_test_results: ModelCache[bool] = ModelCache()


class NonFiniteActivation(Exception):
    """A mask does not stop NaN from reaching the other prompts in a row, so the batch needs a padded pass."""


class TreePass:
    """One pass over a prefix tree. Its activations are `[row, slot, ...]`."""

    def __init__(self, model: Model, tokens: Tokens, tree: PrefixTree, layout: PackedLayout | None = None) -> None:
        self.tree = tree
        self.attention = PackedAttention(model, tree.node_index.shape[1])
        self._model = model
        self._tokens = tokens
        self._layout = layout or tree.build_layout()

    @contextmanager
    def attach(self, *, keeps_keys: bool = False) -> Iterator[Callable[[], Tensor]]:
        """Yield the function that calls the model. Deferred calls of hooks run if the block raises no exception."""
        model, layout = self._model, self._layout
        context = make_pass_context(model, self._tokens)
        packed = PackedPass(context, layout.example, layout.position.numpy(), self.tree.node_index)
        ids = self._tokens.to_padded_batch()[0][layout.example, layout.position]
        positions = layout.position.to(get_input_device(model))
        options = {"position_ids": positions} if is_bridge(model) else {}
        with HookScope() as scope:
            for layer, (block, kv_cache) in enumerate(zip(model.blocks, self.attention.kv_caches, strict=True)):
                self.attention.attach(scope, layer, layout, self.tree.shape)
                if not keeps_keys:
                    scope.add_post_hook(block, lambda *_, kv_cache=kv_cache: kv_cache.clear())
            if not options and model.cfg.positional_embedding_type == "standard":
                scope.add_post_hook(model.pos_embed, lambda *_: model.pos_embed.W_pos[positions])
            with declare_packed_pass(packed):
                yield lambda: call_model(model, ids, torch.ones_like(ids, dtype=torch.bool), **options)
        for call in packed.deferred_calls:
            call()


def require_finite(activation: Tensor) -> None:
    if not torch.stack(activation.aminmax()).isfinite().all():
        raise NonFiniteActivation


def plan_tree_pass(model: Model, tokens: Tokens) -> TreePass | None:
    """Return a pass over the distinct tokens of one batch, or None if a padded pass is faster or is required."""
    d_model = model.cfg.d_model
    # Inspecting the model takes longer than this estimate.
    if len(tokens) == 1 or not (tree := PrefixTree(tokens.ids)).is_faster(d_model) or find_sharing_obstacle(model):
        return None
    if hooks := find_packable_hooks(model):
        tree = PrefixTree(get_token_keys(tokens, hooks))
    return TreePass(model, tokens, tree) if tree.is_faster(d_model) else None


def count_pass_tokens(model: Model, tokens: Tokens) -> int:
    """Return how many tokens a pass over one batch runs, if nothing prevents prefix sharing."""
    tree = PrefixTree(tokens.ids)
    return tree.node_count if tree.is_faster(model.cfg.d_model) else tree.node_index.size


def find_sharing_obstacle(model: Model) -> str | None:
    """Return why `model` cannot share prefixes with the hooks that it has now, or None if it can."""
    if obstacle := _find_obstacle_without_self_test(model):
        return obstacle
    try:
        is_valid = _self_test_results.get(model, lambda: passes_self_test(model, lambda: _run_test_passes(model)))
    except SelfTestOutOfMemory as error:
        return error.reason
    return None if is_valid else PACKING_FAILED_REASON


def describe_sharing(model: Model, prompts: Sequence[Tokens], batches: Sequence[Batch]) -> str:
    """Return whether any of `batches` shares prefixes, or why none does, for a result's provenance."""
    if any(plan_tree_pass(model, tokens.take(batch)) for batch in batches for tokens in prompts):
        return describe_use(None)
    could_share = any(
        PrefixTree(tokens.take(batch).ids).is_faster(model.cfg.d_model) for batch in batches for tokens in prompts
    )
    obstacle = find_sharing_obstacle(model) if could_share else _find_obstacle_without_self_test(model)
    return describe_use(obstacle or "the prompts share too few tokens")


def _find_obstacle_without_self_test(model: Model) -> str | None:
    if not are_optimizations_enabled():
        return DISABLED_REASON
    if find_packable_hooks(model) is None:
        return OPAQUE_HOOKS_REASON
    return None if has_causal_attention(model) else NO_ATTENTION_REASON


def regroup_by_prefix(
    model: Model,
    prompts: Sequence[Tokens],
    plan_padded: Callable[[Batch], list[Batch]],
    max_nodes: int | None,
    max_padded_tokens: int | None = None,
) -> list[Batch]:
    """Return batches in which prompts share prefixes, or padded batches if those cost no more.

    Args:
        model: The model.
        prompts: The sets of prompts that each batch of example indices will be run on.
        plan_padded: Divides example indices into batches for padded passes.
        max_nodes: A limit on a batch's distinct tokens, if there is one besides the default size.
        max_padded_tokens: A limit on a batch's size after padding.

    Returns:
        The batches.
    """
    lengths = np.stack([tokens.lengths for tokens in prompts])
    padded_batches = plan_padded(np.arange(lengths.shape[1]))
    hooks = find_packable_hooks(model) if lengths.shape[1] > 1 and are_optimizations_enabled() else None
    if hooks is None:
        return padded_batches
    key_sets = [get_token_keys(tokens, hooks) for tokens in prompts]
    d_model = model.cfg.d_model
    # Each batch runs the common prefix again, so a batch must be several times as large as a prompt.
    default_size, length = get_default_batch_tokens(model), int(np.median(lengths))
    size = max(default_size, min(8 * length, 2 * (length + default_size)))
    size = min(size, max_nodes or size)

    def build_trees(batch: Batch) -> list[PrefixTree]:
        return [PrefixTree([keys[example] for example in batch]) for keys in key_sets]

    def estimate_cost(batch: Batch) -> float:
        return sum(
            min(
                tree.estimate_cost(d_model),
                estimate_padded_cost(len(tree.node_index), tree.node_index.shape[1], d_model),
            )
            for tree in build_trees(batch)
        )

    group_indices = np.unique(group_by_rope_frequencies(model, lengths), axis=1, return_inverse=True)[1].ravel()
    shared_batches = []
    remaining = np.ones(lengths.shape[1], dtype=bool)
    for group in range(group_indices.max() + 1):
        examples = np.flatnonzero(group_indices == group)
        for batch in group_by_prefix(key_sets, examples, size, max_padded_tokens or 32 * size):
            if all(tree.is_faster(d_model) for tree in build_trees(batch)):
                shared_batches.append(batch)
                remaining[batch] = False
    if not shared_batches:
        return padded_batches
    batches = shared_batches + (plan_padded(np.flatnonzero(remaining)) if remaining.any() else [])
    if sum(map(estimate_cost, batches)) >= sum(map(estimate_cost, padded_batches)) or find_sharing_obstacle(model):
        return padded_batches
    # Longest first, so that an out-of-memory error occurs immediately.
    return sorted(batches, key=lambda batch: -lengths[:, batch].max())


def _run_test_passes(model: Model) -> tuple[Tensor, Tensor]:
    """Return the last block's output for a branching tree of two rows, from a packed and from a padded pass."""
    long, short = make_test_tokens(model, [24, 14]).ids
    tokens = Tokens([long, long[:5] + short[5:], long[:-6] + short[:6]], np.zeros(3, dtype=bool))
    outputs: list[Float[Tensor, "batch pos d_model"]] = []

    def record_output(output: Tensor) -> None:
        outputs.append(output)
        raise StopPass

    tree = PrefixTree(tokens.ids)
    with HookScope() as scope, bypass_token_hooks():
        scope.add_hook(model.hook_dict[f"blocks.{len(model.blocks) - 1}.hook_resid_post"], record_output)
        with suppress(StopPass):
            run_forward(model, tokens)
        tree_pass = TreePass(model, tokens, tree, tree.build_layout().insert_masked_keys(model))
        with tree_pass.attach() as forward, suppress(StopPass):
            forward()
    expected, actual = outputs
    mask = tokens.layout
    return actual.flatten(0, 1)[tree.node_index[mask]], expected[mask]
