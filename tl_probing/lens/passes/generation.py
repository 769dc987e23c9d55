"""Batched calls of `model.generate`."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Int

from tl_probing.lens import release_workarounds
from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.models.interface import (
    Model,
    get_input_device,
    is_bridge,
    is_causal,
    use_fast_kernels,
    uses_fast_matmul,
)
from tl_probing.lens.models.rope import invalidates_kv_cache, reset_dynamic_rope
from tl_probing.lens.passes.batching import plan_batches
from tl_probing.lens.passes.forward import declare_call
from tl_probing.lens.passes.pass_context import CallContext, PassContext, get_generation_step
from tl_probing.lens.passes.sampling import PerPromptSampler, draw_quantiles
from tl_probing.lens.tokenization.chat_template import find_end_of_turn_token
from tl_probing.lens.tokenization.tokens import Tokens


def resolve_generation_options(model: Model, tokens: Tokens, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of `model.generate`, with a chat's reply ending at the end of its turn."""
    if not is_causal(model):
        raise ValueError("Generation requires a causal model, but this model's attention is bidirectional.")
    # The bridge would pass an unknown keyword on to a model that ignores it.
    if unsupported := options.keys() - inspect.signature(model.generate).parameters.keys():
        raise ValueError(f"This TransformerLens release's generate does not support {', '.join(sorted(unsupported))}.")
    resolved = dict(options)
    is_chat = any(tokenized_text.messages for tokenized_text in tokens.tokenized_texts or ())
    if is_chat and options["stop_at_eos"] and "eos_token_id" not in options:
        resolved["eos_token_id"] = [*get_stop_token_ids(model, options), *find_end_of_turn_token(model.tokenizer)]
    return resolved


def plan_generation_batches(
    model: Model, tokens: Tokens, max_tokens: int, options: Mapping[str, Any], *, allow_padding: bool
) -> list[Int[np.ndarray, " batch"]]:
    if not options["stop_at_eos"] and options.keys() & {"stop_strings", "stopping_criteria"}:
        # The padding after a row that stopped early would be indistinguishable from its text.
        return list(np.arange(len(tokens))[:, None])
    # A frequency penalty would count the padding.
    allow_padding &= _accepts_attention_mask(model) and not options.get("freq_penalty")
    # Padding on the left enters a recurrent state.
    allow_padding &= not getattr(model.cfg, "is_stateful", False)
    # A float64 mask overflows in a float32 softmax, so a padding token, which sees no token, becomes NaN.
    allow_padding &= next(model.parameters()).dtype != torch.float64
    new_token_count = options["max_new_tokens"]
    return list(plan_batches(model, tokens, max_tokens, allow_padding=allow_padding, new_token_count=new_token_count))


def generate_tokens(
    model: Model, batch: Tokens, options: Mapping[str, Any], required_points: Mapping[str, Any], seed: int | None
) -> list[list[int]]:
    """Return each prompt's continuation, cut before the token that ended it.

    `required_points` must fire in every pass. `seed` is None for greedy decoding.
    """
    width = int(batch.lengths.max())
    if invalidates_kv_cache(model, width, options["max_new_tokens"]) or release_workarounds.has_faulty_state_cache(
        model
    ):
        options = {**options, "use_past_kv_cache": False}
    ids = torch.tensor([row[:1] * (width - len(row)) + row for row in batch.ids], device=get_input_device(model))
    attention_mask = np.arange(width) >= width - batch.lengths[:, None]
    if _accepts_attention_mask(model):
        options = {**options, "attention_mask": ids.new_tensor(attention_mask)}
    call = CallContext.from_tokens(model, batch, attention_mask, generating=True)
    unfired_sites: set[str] = set()
    sampler = None if seed is None else PerPromptSampler(draw_quantiles(seed, call.batch, options["max_new_tokens"]))
    keeps_fast_kernels = uses_fast_matmul(model) or not options["use_past_kv_cache"]

    def end_pass(*_: Any) -> None:
        if call.step and unfired_sites:
            raise ValueError(
                f"With its cache, the model skips {', '.join(sorted(unfired_sites))} for generated tokens. "
                'Pass use_past_kv_cache=False, or attach the hook with during="prompt".'
            )
        unfired_sites.update(required_points)
        call.step += 1
        # A torch function mode slows every operation, so each is active only while it is of use.
        sampling_scope.close()
        if not keeps_fast_kernels:
            kernel_scope.close()
        if sampler is not None:
            sampling_scope.enter_context(sampler)

    def get_pass(column_count: int) -> PassContext:
        # The column count alone cannot distinguish the first pass over a one-token prompt from a cached step.
        return get_generation_step(call, column_count) if call.step else PassContext(call, 0)

    reset_dynamic_rope(model)
    with (
        HookScope() as scope,
        ExitStack() as kernel_scope,
        ExitStack() as sampling_scope,
        declare_call(model, get_pass),
    ):
        kernel_scope.enter_context(use_fast_kernels(model))
        scope.add_pre_hook(model.embed, lambda *_: sampling_scope.close())
        scope.add_post_hook(model.unembed, end_pass)
        for site, point in required_points.items():
            scope.add_hook(point, partial(lambda site, _: unfired_sites.discard(site), site))
        with release_workarounds.fix_generate(model, is_bridge=is_bridge(model)):
            generated = model.generate(ids, **options, return_type="tokens")
    stop_ids = get_stop_token_ids(model, options)
    rows = [row[width:] for row in generated.tolist()]
    return [row[: next((index for index, token in enumerate(row) if token in stop_ids), None)] for row in rows]


def _accepts_attention_mask(model: Model) -> bool:
    return is_bridge(model) and release_workarounds.generate_accepts_attention_mask(model)


def get_stop_token_ids(model: Model, options: Mapping[str, Any]) -> list[int]:
    """Return the tokens that end a text under these keyword arguments of `model.generate`."""
    if not options["stop_at_eos"]:
        return []
    eos_ids = options.get("eos_token_id")
    if eos_ids is None and is_bridge(model):
        eos_ids = getattr(model.cfg, "eos_token_id", None)
    return np.ravel(model.tokenizer.eos_token_id if eos_ids is None else eos_ids).tolist()
