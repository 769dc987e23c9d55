"""Generating text with hooks attached."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from tl_probing.artifacts.distributed import run_on_all_ranks
from tl_probing.artifacts.signature import require_same_outputs
from tl_probing.data.arguments import as_integer, as_number, as_positive_number, as_seed
from tl_probing.experiments.monitoring.hook import MonitorHook
from tl_probing.experiments.prompt_loop import can_divide_prompts, map_prompts
from tl_probing.hooks.adapter import EditHook
from tl_probing.hooks.editing import AnyHook, as_hook_list, editing
from tl_probing.hooks.token_hook import TokenHook
from tl_probing.lens.fingerprint.model_description import get_model_epsilon
from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.hook_points.sites import find_sites
from tl_probing.lens.hook_points.user_hooks import has_user_hooks
from tl_probing.lens.models.interface import Model, evaluation_mode
from tl_probing.lens.passes.batching import get_default_batch_tokens
from tl_probing.lens.passes.generation import generate_tokens, plan_generation_batches, resolve_generation_options
from tl_probing.lens.passes.out_of_memory import Indices
from tl_probing.lens.tokenization.tokens import Prompts, Tokens, encode_prompts, require_within_context

_SAMPLING_CONVERSIONS: dict[str, Callable[[str, Any], float]] = {
    "temperature": partial(as_number, minimum=0),
    "top_k": partial(as_integer, minimum=1),
    "top_p": lambda name, value: as_number(name, as_positive_number(name, value), maximum=1),
}


def generate(
    model: Model,
    prompts: Prompts,
    hooks: Iterable[AnyHook] = (),
    *,
    max_new_tokens: int = 20,
    do_sample: bool = False,
    seed: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    freq_penalty: float | None = None,
    repetition_penalty: float | None = None,
    stop_at_eos: bool = True,
    eos_token_id: int | Sequence[int] | None = None,
    stop_strings: str | list[str] | None = None,
    stopping_criteria: Any = None,
    use_past_kv_cache: bool = True,
    prepend_bos: bool | None = None,
    attention_mask: Shaped[Tensor, "batch pos"] | None = None,
    batch_tokens: int | None = None,
    verbose: bool = False,
) -> list[str]:
    """Generate text after each prompt with `hooks` attached.

    Args:
        model: A causal model with a tokenizer.
        prompts: Strings, chats or tokens. A chat gets the assistant's reply, or the rest of it if its last message is
            the assistant's. For several samples of a prompt, repeat it.
        hooks: `(name, function)` pairs. `edit.at(..., during=...)` says whether a hook edits the prompt, the new
            tokens or both.
        max_new_tokens: The maximum number of tokens to generate for a prompt.
        do_sample: Sample instead of decoding greedily.
        seed: Fixes each prompt's sample, whatever the batch size and the number of processes, and leaves the global
            random state unchanged.
        temperature: Divides the logits. Requires `do_sample`.
        top_k: Sample from this many of the most probable tokens. Requires `do_sample`.
        top_p: Sample from the most probable tokens with this total probability. Requires `do_sample`.
        freq_penalty: Subtracted from a token's logit for each earlier occurrence.
        repetition_penalty: Scales the logits of tokens that have occurred.
        stop_at_eos: End a text at EOS, and a chat's reply at the end of its turn.
        eos_token_id: The tokens that end a text, instead of those.
        stop_strings: End a text after any of these strings.
        stopping_criteria: Stopping criteria of transformers.
        use_past_kv_cache: Use the KV cache. The text is the same without it.
        prepend_bos: Override the model's default for strings.
        attention_mask: Which entries of a token tensor are not padding.
        batch_tokens: The maximum number of prompt tokens in one batch.
        verbose: Show the model's progress bar for each batch.

    Returns:
        The new text for each prompt.

    Raises:
        ValueError: If the text would exceed the model's context, or an option would have no effect or is not supported
            by the installed TransformerLens release.
    """
    tokens = encode_prompts(model, prompts, attention_mask=attention_mask, prepend_bos=prepend_bos, continuing=True)
    options = build_generation_options(
        model,
        tokens,
        max_new_tokens=max_new_tokens,
        do_sample=do_sample,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        freq_penalty=None if freq_penalty is None else as_number("freq_penalty", freq_penalty, 0),
        repetition_penalty=None
        if repetition_penalty is None
        else as_number("repetition_penalty", repetition_penalty, 0),
        stop_at_eos=stop_at_eos,
        eos_token_id=eos_token_id,
        stop_strings=stop_strings,
        stopping_criteria=stopping_criteria,
        use_past_kv_cache=use_past_kv_cache,
        verbose=verbose,
    )
    max_tokens = (
        get_default_batch_tokens(model) if batch_tokens is None else as_integer("batch_tokens", batch_tokens, 1)
    )
    hooks = as_hook_list(hooks)
    token_hooks = [function for _, function in hooks if isinstance(function, TokenHook)]
    required_points = find_required_points(model, tokens, token_hooks)

    monitors = [hook for hook in token_hooks if isinstance(hook, MonitorHook)]
    edits = [(site, function) for site, function in hooks if isinstance(function, EditHook)]
    seed = None if seed is None else as_seed(seed)
    sampling_seed = None
    if is_sampled(options):
        # Every process draws, so that their global generators stay equal.
        sampling_seed = run_on_all_ranks(_draw_seed)[0] if seed is None else seed

    def generate_texts(batch: Indices) -> list[str]:
        with _seed_hooks(seed, int(batch[0])), editing(model, hooks):
            continuations = generate_tokens(model, tokens.take(batch), options, required_points, sampling_seed)
        return decode_continuations(model.tokenizer, tokens, batch, continuations)

    with evaluation_mode(model):
        # A hand-written hook does not account for padding.
        allow_padding = len(token_hooks) == len(hooks) and not has_user_hooks(model)
        settings = {
            "options": (seed, options),
            "hooks": [_describe_hook(hook, tokens) for hook in [*monitors, *(function for _, function in edits)]],
        }
        has_opaque_state = not allow_padding or len(monitors) + len(edits) < len(hooks) or stopping_criteria is not None
        is_divided = can_divide_prompts(model, tokens, settings, has_opaque_state=has_opaque_state)
        if is_divided and edits:
            with _seed_hooks(seed, 0):
                require_same_outputs(
                    partial(_run_self_test, model, tokens, edits, options), max(1e-4, get_model_epsilon(model))
                )
        batches = plan_generation_batches(model, tokens, max_tokens, options, allow_padding=allow_padding)
        texts = map_prompts(generate_texts, tokens, batches, is_divided=is_divided)
    if is_divided:
        for log in dict.fromkeys(monitor.log for monitor in monitors):
            log.merge_across_ranks(tokens.prompts)
    return texts


def build_generation_options(model: Model, tokens: Tokens, **arguments: Any) -> dict[str, Any]:
    """Validate the decoding arguments of `generate`, and return the keyword arguments of `model.generate`."""
    if model.tokenizer is None:
        raise ValueError("model has no tokenizer to decode its tokens. Use model.generate in tlp.editing.")
    options = {name: value for name, value in arguments.items() if value is not None}
    options["max_new_tokens"] = as_integer("max_new_tokens", arguments["max_new_tokens"], 1)
    for name, convert in _SAMPLING_CONVERSIONS.items():
        if name in options:
            value = options[name] = convert(name, options[name])
            if not options["do_sample"] and (name, value) != ("temperature", 0):
                raise ValueError(f"{name}={value} has no effect on greedy decoding. Pass do_sample=True.")
    if "top_k" in options and "top_p" in options:
        raise ValueError(f"top_p={options['top_p']} has no effect with top_k, in TransformerLens. Pass only one.")
    if "eos_token_id" in options and not options["stop_at_eos"]:
        raise ValueError(f"eos_token_id={options['eos_token_id']} has no effect with stop_at_eos=False.")
    options = resolve_generation_options(model, tokens, options)
    require_within_context(model, tokens, extra=options["max_new_tokens"])
    return options


def is_sampled(options: Mapping[str, Any]) -> bool:
    return bool(options["do_sample"]) and options.get("temperature") != 0


def find_required_points(model: Model, tokens: Tokens, hooks: Iterable[TokenHook]) -> dict[str, Any]:
    """Return the hook points that must fire for generated tokens, by site."""
    sites = []
    for hook in hooks:
        selection = hook.select_prompt_tokens(tokens, generating=True)
        if hook.resolve_during(selection, len(tokens), generating=True, has_answers=False) != "prompt":
            sites += list_hook_sites(hook)
    return find_sites(model, list(dict.fromkeys(sites))) if sites else {}


def list_hook_sites(hook: TokenHook) -> list[str]:
    """Return a hook's site, and that of its gate if it is conditional."""
    gate = hook.gate if isinstance(hook, EditHook) else None
    return [hook.site] if gate is None else [hook.site, gate.site]


def _draw_seed() -> int:
    """Draw from the global generator, so that `torch.manual_seed` makes a call without `seed` repeatable."""
    return int(torch.randint(1 << 62, (), device="cpu"))


@contextmanager
def _seed_hooks(seed: int | None, first_example: int) -> Iterator[None]:
    """Seed the global generators for the hooks of one batch, and restore them afterwards."""
    devices = range(torch.accelerator.device_count())
    with torch.random.fork_rng(devices, enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(int(np.random.SeedSequence(seed, spawn_key=[first_example]).generate_state(1)[0]))
        yield


def _describe_hook(hook: TokenHook, tokens: Tokens) -> tuple[Any, ...]:
    action = hook.edit if isinstance(hook, EditHook) else cast(MonitorHook, hook).log.monitor
    return action, hook.site, hook.heads, hook.dims, hook.during, hook.select_prompt_tokens(tokens, generating=True)


def _run_self_test(model: Model, tokens: Tokens, edits: Sequence[AnyHook], options: dict[str, Any]) -> list[Tensor]:
    """Return the first prompt's logits for two new tokens, which reveal the edits' code and closures."""
    logits: list[Tensor] = []
    greedy_options: dict[str, Any] = {
        "do_sample": False,
        "stop_at_eos": False,
        "use_past_kv_cache": False,
        "verbose": False,
    }
    greedy_options["max_new_tokens"] = min(2, options["max_new_tokens"])
    with editing(model, edits), HookScope() as scope:
        scope.enter_context(model.unembed.register_forward_hook(lambda _, __, output: logits.append(output[:, -1])))
        generate_tokens(model, tokens.take(np.arange(1)), greedy_options, {}, None)
    return logits


def decode_continuations(
    tokenizer: Any, prompts: Tokens, examples: Iterable[int], continuations: Iterable[list[int]]
) -> list[str]:
    """Return the text that each of `continuations` adds to its prompt, whose index is in `examples`."""

    @cache
    def decode_with_prompt(example: int, new_ids: tuple[int, ...]) -> str:
        return tokenizer.decode([*prompts.ids[example], *new_ids], clean_up_tokenization_spaces=False)

    texts = []
    for example, new_ids in zip(examples, continuations, strict=True):
        # Decoded alone, a SentencePiece continuation would lose its leading space.
        prompt, full_text = decode_with_prompt(example, ()), decode_with_prompt(example, tuple(new_ids))
        texts.append(full_text.removeprefix(prompt) if full_text.startswith(prompt) else tokenizer.decode(new_ids))
    return texts
