"""Finding the context of the forward pass that calls a hook.

TransformerLens passes a hook only a tensor. Calls that this package makes declare their context. For the user's own
calls, the model, the tokens and the attention mask are read from the arguments of the frames further up the stack.
If they are not there, the hook raises an error.
"""

import inspect
import sys
import traceback
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_probing.lens.models.interface import Model, is_bridge, is_model, unwrap_compiled
from tl_probing.lens.passes.forward import declared_call
from tl_probing.lens.passes.pass_context import CallContext, PaddedPrompts, PassContext, get_generation_step
from tl_probing.lens.tokenization.padding import find_string_padding, infer_attention_mask
from tl_probing.lens.tokenization.special_tokens import get_bos_id
from tl_probing.lens.tokenization.token_tensor import TokenTensor, build_tokenized_texts

_GENERATE_METHODS = ("generate", "generate_stream", "hf_generate")
_MODEL_METHODS = frozenset(("forward", "input_to_embed", *_GENERATE_METHODS))
# Stored among a frame's locals, so that a context lives exactly as long as its call.
_CACHE_KEY = "__tl_probing__"


class _ModelFrames(NamedTuple):
    """The innermost call of a model. Both lists are ordered from the innermost frame to the outermost."""

    model: Model | None
    forward_frames: list[FrameType]
    generate_frames: list[FrameType]
    is_nested: bool


def get_pass_context(batch_size: int, column_count: int, site: str, attached_to: Model | None) -> PassContext:
    """Return the context of the pass that produced an activation of this shape.

    Args:
        batch_size: The size of the activation's first axis.
        column_count: The size of its position axis.
        site: The hook's site, for error messages.
        attached_to: The model that the hook is attached to, if `tlp.editing` attached it.
    """
    frames = _find_model_frames()
    declared = declared_call.get()
    model = attached_to if frames.model is None else frames.model
    if (
        declared is not None
        and not frames.is_nested
        and (model is None or unwrap_compiled(model) is unwrap_compiled(declared.model))
    ):
        return declared.get_pass(column_count)
    if not frames.forward_frames:
        raise ValueError(
            f"The hook at {site} was called outside the model's forward method, so the tokens and their padding are "
            "unknown. Call the whole model, not one of its blocks, and disable gradient checkpointing."
        )
    if model is None:
        raise ValueError(
            f"The hook at {site} cannot identify the model that is running. To call model.original_model or a compiled "
            "model, attach the hook with `with tlp.editing(model, hooks):`."
        )

    forward_locals = frames.forward_frames[-1].f_locals
    if _CACHE_KEY in forward_locals and len(forward_locals[_CACHE_KEY].call.batch) == batch_size:
        return forward_locals[_CACHE_KEY]
    generate_locals = frames.generate_frames[-1].f_locals if frames.generate_frames else {}
    if _CACHE_KEY in generate_locals:
        generate_locals[_CACHE_KEY].step += 1
        context = get_generation_step(generate_locals[_CACHE_KEY], column_count)
    else:
        call = CallContext.from_prompts(model, _read_prompts(model, frames, batch_size, column_count))
        call.generating = bool(frames.generate_frames)
        _require_whole_prompt(frames.generate_frames, call.width)
        context = PassContext(call, call.width - column_count)
        generate_locals[_CACHE_KEY] = call
    forward_locals[_CACHE_KEY] = context
    return context


def get_attaching_model() -> Model | None:
    """Return the model that is attaching a hook, if TransformerLens's `add_hook` called this function's caller."""
    frame = sys._getframe(2)
    if frame.f_code.co_name != "add_hook":
        return None
    owners = (caller.f_locals.get("self") for caller, _ in islice(traceback.walk_stack(frame), 8))
    return next(filter(is_model, owners), None)


def get_generation_state() -> tuple[Int[Tensor, " batch"] | None, Bool[Tensor, " batch"]]:
    """Return each example's newest generated token (None in the first pass), and whether the example has finished.

    A finished example is fed padding until the others finish too.
    """
    for frame in _walk_frames():
        names = frame.f_code.co_varnames
        if "sampled_tokens" in names and "finished_sequences" in names:
            return frame.f_locals.get("sampled_tokens"), frame.f_locals["finished_sequences"]
        # The loop of transformers, under the bridge's `hf_generate`.
        if "next_tokens" in names and "unfinished_sequences" in names:
            return frame.f_locals.get("next_tokens"), frame.f_locals["unfinished_sequences"] == 0
    raise ValueError("A monitor requires greedy or sampled generation. Beam search and the like are not supported.")


def _walk_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    frame = frame and frame.f_back
    while frame:
        yield frame
        frame = frame.f_back


def _find_model_frames() -> _ModelFrames:
    model = None
    forward_frames: list[FrameType] = []
    generate_frames: list[FrameType] = []
    for frame in _walk_frames():
        code = frame.f_code
        if code.co_name not in _MODEL_METHODS or not {"input_ids", "prepend_bos"}.intersection(code.co_varnames):
            continue
        owner = frame.f_locals.get("self")
        if model is not None and owner is not model:
            continue
        if is_model(owner):
            # An override and its parent have different code objects, so a repeated one is a call from a hook.
            if any(inner.f_code is code and inner.f_locals.get("self") is owner for inner in forward_frames):
                return _ModelFrames(owner, forward_frames, generate_frames, is_nested=True)
            model = owner
        if code.co_name in _GENERATE_METHODS:
            generate_frames.append(frame)
        elif not generate_frames:
            forward_frames.append(frame)
    return _ModelFrames(model, forward_frames, generate_frames, is_nested=False)


def _read_prompts(model: Model, frames: _ModelFrames, batch_size: int, column_count: int) -> PaddedPrompts:
    all_frames = [*frames.forward_frames, *frames.generate_frames]

    def find_matrix(*names: str, allow_float: bool = False) -> Tensor | None:
        values = (frame.f_locals.get(name) for frame in all_frames for name in names)
        matrices = (value for value in values if isinstance(value, Tensor) and value.shape[:-1] == (batch_size,))
        return next((matrix.cpu() for matrix in matrices if allow_float or not matrix.is_floating_point()), None)

    # `HookedTransformer.generate` runs the model on embeddings, with a mask that it infers.
    is_hooked_generate = not is_bridge(model) and any(
        frame.f_code.co_name == "generate" for frame in frames.generate_frames
    )
    ids = find_matrix("input_tokens") if is_hooked_generate else find_matrix("input_ids", "tokens", "input")
    if ids is not None and ids.shape[1] != column_count:
        ids = None
    mask = None if is_hooked_generate else find_matrix("attention_mask", allow_float=True)
    if mask is not None and mask.shape[1] < column_count:
        mask = None
    mask_has_cache = mask is not None and mask.shape[1] > column_count
    cached_count = 0 if mask_has_cache else _count_cached_tokens(frames.forward_frames, column_count)
    user_input = _find_user_input(all_frames, batch_size, column_count)

    if isinstance(user_input, TokenTensor) and not mask_has_cache:
        # The model may have inferred a mask that counts the padding as text.
        layout = user_input.attention_mask.cpu() != 0
        layout = layout if mask is None else layout & (mask != 0)
    elif isinstance(user_input, list) and ids is not None and not mask_has_cache:
        layout = find_string_padding(model, user_input, ids, mask)
    elif mask is not None:
        layout = mask != 0
    elif ids is not None and not cached_count:
        layout = infer_attention_mask(model, ids, allow_right_padding=not frames.generate_frames)
    else:
        layout = torch.ones(batch_size, column_count, dtype=torch.bool, device="cpu")
    full_layout = torch.nn.functional.pad(layout, (cached_count, 0), value=True).numpy()

    bos_id = get_bos_id(model)
    if ids is None or full_layout.shape[1] > column_count:
        return PaddedPrompts(
            full_layout, np.full(batch_size, bos_id is not None and bool(model.cfg.default_prepend_bos))
        )
    tokenized_texts = build_tokenized_texts(model, ids, full_layout, user_input)
    return PaddedPrompts(full_layout, np.array([text.has_bos for text in tokenized_texts]), tokenized_texts)


def _find_user_input(frames: list[FrameType], batch_size: int, column_count: int) -> Any:
    """Return the strings or the `TokenTensor` that the model was called with, if they are still among the locals."""
    for value in (frame.f_locals.get(name) for frame in frames for name in ("input", "input_tokens", "input_ids")):
        texts = [value] if isinstance(value, str) else value
        if isinstance(texts, list) and len(texts) == batch_size and isinstance(texts[0], str):
            return texts
        if isinstance(value, TokenTensor) and value.shape == (batch_size, column_count):
            return value
    return None


def _count_cached_tokens(forward_frames: list[FrameType], column_count: int) -> int:
    """Return the number of earlier tokens in a KV cache that the caller passed."""

    def get_argument(name: str) -> Any:
        # Inner frames replace None by a new cache, or by default positions.
        return next((frame.f_locals[name] for frame in reversed(forward_frames) if name in frame.f_locals), None)

    if (cache := get_argument("past_kv_cache")) is not None:
        return max(0, cache.previous_attention_mask.shape[1] - column_count)
    cache = get_argument("past_key_values")
    if cache is None:
        return 0
    # The cache's length includes this pass if and only if the first attention layer has already run.
    cache_length = int(cache.get_seq_length())
    candidates = {cache_length, cache_length - column_count} if cache_length >= column_count else {cache_length}
    for frame in forward_frames:
        if isinstance(position_ids := frame.f_locals.get("position_ids"), Tensor):
            candidates &= {int(position_ids.max()) + 1 - column_count} if len(candidates) > 1 else candidates
            break
    if len(candidates) != 1:
        raise ValueError(
            "A hook cannot determine how many tokens past_key_values holds, because position_ids do not continue from "
            "them. Pass an attention_mask that covers the cached and the new tokens."
        )
    return candidates.pop()


def _require_whole_prompt(generate_frames: list[FrameType], width: int) -> None:
    for frame in generate_frames:
        prompt_ids = frame.f_locals.get("input_ids")
        if isinstance(prompt_ids, Tensor) and prompt_ids.ndim == 2 and prompt_ids.shape[1] not in (0, width):
            raise ValueError(
                f"The first pass of this generate call has {width} tokens, but its prompt has {prompt_ids.shape[1]}. "
                "Hooks do not support chunked prefill (prefill_chunk_size) or assisted decoding."
            )
