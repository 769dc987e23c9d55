"""Detection of the optimizations that reproduce a model's logits, by a test on a few tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tl_probing.lens.fingerprint.model_cache import ModelCache
from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.models.interface import Model, unwrap_compiled
from tl_probing.lens.optimizations import (
    DISABLED_REASON,
    NO_ATTENTION_REASON,
    OPAQUE_HOOKS_REASON,
    PACKING_FAILED_REASON,
    are_optimizations_enabled,
    disable_optimizations,
)
from tl_probing.lens.passes.forward import run_forward
from tl_probing.lens.passes.packed_attention import has_causal_attention
from tl_probing.lens.passes.self_test import SelfTestOutOfMemory, make_test_tokens, passes_self_test
from tl_probing.lens.passes.token_hooks import PackableHook, bypass_token_hooks, find_packable_hooks
from tl_probing.lens.positions.selection import Selection
from tl_probing.lens.runner.interventions import Intervention, InterventionWriter, locate_in_padded_batch
from tl_probing.lens.runner.packing import Packing, RecomputeRange, run_packed
from tl_probing.lens.runner.replay import Replay, ReplayMode
from tl_probing.lens.runner.unembedding import Unembedder, has_linear_unembedding

# Attention is fused from this length on.
_FUSED_TEST_LENGTH = 48
# Three examples, so that a batch axis cannot be mistaken for an axis of heads.
_REPLAY_TEST_LENGTHS = (6, 4, 5)
_capabilities_cache: ModelCache[ModelCapabilities] = ModelCache()


@dataclass(frozen=True)
class ModelCapabilities:
    """The optimizations that are valid for one model.

    Attributes:
        uses_model_logits: Whether the model must compute its logits itself.
        replay_mode: None if every variant needs a full forward pass.
        reason: Why variants are not packed. Results record it in their provenance.
        allows_optimizations: False if even a full pass must run with optimizations disabled.
        has_hooks: Whether the user attached hooks other than `standing_edits`.
        standing_edits: The user's hooks, if they are all edits that can run in packed passes.
        shapes: A cache of one token's activation shape by site.
    """

    uses_model_logits: bool
    replay_mode: ReplayMode | None = None
    reason: str = ""
    allows_optimizations: bool = True
    has_hooks: bool = False
    standing_edits: Sequence[PackableHook] = ()
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)


def get_capabilities(model: Model, points: Mapping[str, Any]) -> ModelCapabilities:
    hooks = find_packable_hooks(model)
    # A monitor expects to see every token of every variant.
    has_hooks = hooks is None or any(hook.is_read_only for hook in hooks)
    if not are_optimizations_enabled():
        return ModelCapabilities(True, reason=DISABLED_REASON, allows_optimizations=False, has_hooks=has_hooks)
    if has_hooks:
        return ModelCapabilities(uses_model_logits=True, reason=OPAQUE_HOOKS_REASON, has_hooks=True)
    # Some architectures copy a setting, such as the logit scale, to an attribute of their outermost module.
    modules = (model.cfg, unwrap_compiled(model), getattr(model, "original_model", model.cfg))
    settings = [
        {name: value for name, value in vars(module).items() if isinstance(value, int | float | str) and name[0] != "_"}
        for module in modules
    ]
    try:
        with bypass_token_hooks():
            capabilities = _capabilities_cache.get(model, lambda: _detect_capabilities(model, points), key=settings)
    except SelfTestOutOfMemory as error:
        return ModelCapabilities(uses_model_logits=True, reason=error.reason)
    return replace(capabilities, standing_edits=hooks or ())


def _detect_capabilities(model: Model, points: Mapping[str, Any]) -> ModelCapabilities:
    if not has_linear_unembedding(model):
        return ModelCapabilities(
            uses_model_logits=True, reason="the unembedding has an adapter, or is quantized or offloaded"
        )
    unembedder = Unembedder(model, points, uses_model_logits=False)
    if not passes_self_test(model, partial(_compare_full_passes, unembedder)):
        if passes_self_test(model, partial(_compare_full_passes, replace(unembedder, uses_model_logits=True))):
            return ModelCapabilities(uses_model_logits=True, reason="the model changes its logits after unembedding")
        return ModelCapabilities(True, reason="fused kernels give other numbers", allows_optimizations=False)
    reason = PACKING_FAILED_REASON if has_causal_attention(model) else NO_ATTENTION_REASON
    if has_causal_attention(model) and passes_self_test(model, partial(_compare_replay, unembedder, ReplayMode.PACKED)):
        return ModelCapabilities(uses_model_logits=False, replay_mode=ReplayMode.PACKED)
    modes = (ReplayMode.BATCHED, ReplayMode.UNPRUNED)
    valid_modes = (mode for mode in modes if passes_self_test(model, partial(_compare_replay, unembedder, mode)))
    return ModelCapabilities(uses_model_logits=False, replay_mode=next(valid_modes, None), reason=reason)


def _compare_full_passes(unembedder: Unembedder) -> tuple[Tensor, Tensor]:
    """Return one prompt's logits from `unembedder` with fused kernels, and from the model without them."""
    model = unembedder.model
    forward = partial(run_forward, model, make_test_tokens(model, [_FUSED_TEST_LENGTH]))
    actual = unembedder.compute_logits(unembedder.compute_final_states(forward)[0])
    with disable_optimizations():
        return actual, replace(unembedder, uses_model_logits=True).compute_final_states(forward)[0]


def _compare_replay(unembedder: Unembedder, mode: ReplayMode) -> tuple[Tensor, Tensor]:
    """Return the final states of edits at the first and at the last block, from a replay and from full passes."""
    model, points = unembedder.model, unembedder.points
    tokens = make_test_tokens(model, _REPLAY_TEST_LENGTHS)
    forward = partial(run_forward, model, tokens)
    with HookScope() as scope:
        replay = Replay(model, points, scope, tokens, mode)
        unembedder.compute_final_states(forward)
    example = len(tokens) - 1
    length = tokens.lengths[example]
    # The first example's short segment leaves empty slots, so that every layer is tested with modules skipping some.
    interventions = [
        Intervention(
            f"blocks.{layer}.hook_resid_pre",
            Selection(np.array([0, example]), np.array([tokens.lengths[0] - 1, position])),
            lambda values, _: values.roll(1, -1),
        )
        for layer, position in ((0, length // 2), (len(replay.blocks) - 1, length // 4))
    ]
    variants = [[intervention] for intervention in interventions]
    packing = Packing([RecomputeRange.from_variant(variant, tokens.lengths, replay) for variant in variants], replay)
    if mode is ReplayMode.PACKED:
        packing.layout = packing.layout.insert_masked_keys(model)
    is_read = np.zeros_like(tokens.layout)
    is_read[example, length // 2 : length : 2] = True
    hidden = run_packed(replay, InterventionWriter(model, points), variants, packing, is_read)
    actual, expected = [], []
    for index, intervention in enumerate(interventions):
        actual.append(unembedder.run_head(hidden)[packing.locate_tokens(index, *is_read.nonzero())])
        located = locate_in_padded_batch([intervention], np.arange(len(tokens)), len(tokens))
        with HookScope() as scope:
            InterventionWriter(model, points).attach_hooks(scope, located, is_read.shape)
            expected.append(unembedder.compute_final_states(forward)[is_read])
    return unembedder.compute_logits(torch.cat(actual)), unembedder.compute_logits(torch.cat(expected))
