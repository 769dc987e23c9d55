"""Sweeping steering vectors or other edits, scored on the text that the model generates."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.artifacts.provenance import get_library_versions
from tl_probing.artifacts.store import StorePath
from tl_probing.data.arguments import as_memory_limit, as_seed, require_choice
from tl_probing.data.examples import Examples
from tl_probing.experiments.controls import DEFAULT_DRAW_COUNT
from tl_probing.experiments.interventions.generation.generate import build_generation_options, decode_continuations
from tl_probing.experiments.interventions.generation.replies import ReplyGenerator
from tl_probing.experiments.interventions.generation.result import GenerationSweep
from tl_probing.experiments.interventions.generation.runs import build_generation_runs
from tl_probing.experiments.interventions.generation.scoring import ReplyScorer, compute_repetition, validate_scorer
from tl_probing.experiments.interventions.generation.tables import PROMPTING
from tl_probing.experiments.interventions.prompt_table import build_prompt_table, get_prompt_groups
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.steer import SteeringVector
from tl_probing.hooks.token_hook import During, Hook
from tl_probing.lens.arguments import require_store_path
from tl_probing.lens.decoding.decoder import Replies
from tl_probing.lens.fingerprint.model_description import describe_model
from tl_probing.lens.models.interface import Model, evaluation_mode
from tl_probing.lens.positions.selection import Position
from tl_probing.lens.tokenization.prompts import TokenBatch, convert_prompts
from tl_probing.lens.tokenization.tokens import Prompts, Tokens, decode_tokens, encode_converted, encode_prompts

_SCORER_SAMPLE_SIZE = 3


def generation_sweep(
    model: Model,
    prompts: Prompts,
    edits: Mapping[str, SteeringVector | ArrayLike | Edit] | Mapping[str, Sequence[Hook]],
    *,
    scorer: ReplyScorer,
    pos: Position | None = None,
    strengths: Sequence[float] = (1,),
    max_new_tokens: int = 20,
    n_random: int = DEFAULT_DRAW_COUNT,
    n_shuffled: int | None = None,
    prompting_baseline: Prompts | None = None,
    heads: int | Sequence[int] | None = None,
    during: During | None = None,
    do_sample: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_at_eos: bool = True,
    eos_token_id: int | Sequence[int] | None = None,
    groups: ArrayLike | None = None,
    attention_mask: Tensor | None = None,
    transfer: bool = False,
    seed: int = 0,
    memory: int | None = None,
    store: StorePath = None,
    progress: bool = False,
) -> GenerationSweep:
    """Generate a reply to each prompt under each edit, strength and control, and score the replies.

    Each reply is the one that `generate` gives with the same hooks and options, up to floating-point error. If `scorer`
    raises an exception on them, the replies are saved, and a note on the exception says how to score them.

    Args:
        model: A causal model with a tokenizer.
        prompts: Strings, chats, a table or `Examples` of them, or token ids. Repeat a prompt to sample it again.
        edits: A vector or an `Edit` for each site or pattern of sites, applied at one site at a time. Alternatively,
            a list of `edit.at(...)` hooks for each name, which act together as in `variant_sweep`.
        scorer: A function of `(prompts, replies)` that returns one number for each reply, or NaN for no score. Both are
            lists: a prompt is a string or a list of messages, and a reply is a string, which may be empty. It is
            called on a few sample replies first, and then once on all distinct replies.
        pos: As for `Edit.at`. It is required for sites, and not allowed for lists of hooks.
        strengths: The multiples of each vector, or of each edit's change: 0 is no edit.
        max_new_tokens: The maximum number of tokens in a reply.
        n_random: The number of random controls, which are those of `steer_sweep` or of `variant_sweep`.
        n_shuffled: The number of shuffled-label controls. By default, all that a vector has.
        prompting_baseline: For each prompt, one that asks for the behavior in words. The unedited model replies to it,
            and that reply's score and fluency are computed with the original prompt.
        heads: As for `Edit.at`.
        during: As for `Edit.at`.
        do_sample: Sample instead of decoding greedily. All replies to a prompt use the same random numbers.
        temperature: Divides the logits. Requires `do_sample`.
        top_k: Sample from this many of the most probable tokens. Requires `do_sample`.
        top_p: Sample from the most probable tokens with this total probability. Requires `do_sample`.
        stop_at_eos: End a reply at EOS, and a chat's reply at the end of its turn.
        eos_token_id: The tokens that end a reply, instead of those.
        groups: Prompts that are not independent count as one unit. By default, the `group` column of a table
            of prompts.
        attention_mask: Which entries of a token tensor `prompts` are not padding.
        transfer: Allow vectors or edits that were fitted on another model.
        seed: The random seed of the controls and of sampling.
        memory: The approximate limit on working memory in bytes, as for `run_variants`.
        store: A directory that checkpoints the replies. The same call resumes an interrupted run, with any scorer.
        progress: Show a progress bar.

    Returns:
        A result whose `table` has the columns site (or variant), strength, condition, value, ci_low, ci_high,
        fluency_loss, repetition and change, p-values and a verdict, and whose `examples` has every reply's text.

    Raises:
        ValueError: If an edit is a zero vector, does not fit its site or was fitted on another model, if a reply could
            exceed the model's context, or if `scorer` does not return one number for each reply.
        TypeError: If `edits` has another form than described above, or `pos` is missing.
    """
    require_store_path(store)
    require_choice("do_sample", do_sample, (True, False))
    require_choice("stop_at_eos", stop_at_eos, (True, False))
    seed = as_seed(seed)
    memory = as_memory_limit(memory)
    converted = convert_prompts(prompts, attention_mask)
    tokens = encode_converted(model, converted, continuing=True)
    groups = get_prompt_groups(groups, tokens, given_prompts=prompts)
    decoding = {
        "max_new_tokens": max_new_tokens,
        "do_sample": do_sample,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "stop_at_eos": stop_at_eos,
        "eos_token_id": eos_token_id,
        "use_past_kv_cache": True,
        "verbose": False,
    }

    def create_generator(prompt_tokens: Tokens, variants: Sequence[Sequence[Any]]) -> ReplyGenerator:
        options = build_generation_options(model, prompt_tokens, **decoding)
        return ReplyGenerator(model, prompt_tokens, [[], *variants], options, seed, memory)

    hook_options = {"pos": pos, "heads": heads, "during": during, "transfer": transfer}
    runs, descriptions = build_generation_runs(
        model, tokens, edits, hook_options, strengths=strengths, n_random=n_random, n_shuffled=n_shuffled, seed=seed
    )
    baseline_tokens = _encode_baseline(model, prompting_baseline, len(tokens))
    with evaluation_mode(model):
        generator = create_generator(tokens, [run.hooks for run in runs if run.hooks])
        baseline_generator = baseline_tokens and create_generator(baseline_tokens, [])
        scorer_prompts = _list_scorer_prompts(model, converted, tokens)

        def generate_sample() -> list[str]:
            replies = generator.generate_unedited(np.arange(len(tokens))[:_SCORER_SAMPLE_SIZE])
            return _build_reply_table(model, tokens, replies)["text"].tolist()

        validate_scorer(scorer, scorer_prompts, generate_sample)
        replies = _build_reply_table(model, tokens, generator.generate_all(store, progress))
        # The first variant is the unedited model, which every run without hooks shares.
        has_hooks = np.array([bool(run.hooks) for run in runs])
        rows = (has_hooks * has_hooks.cumsum())[:, None] * len(tokens) + np.arange(len(tokens))
        keys = [run.keys for run in runs]
        tables = [replies.iloc[rows.ravel()]]
        if baseline_tokens and baseline_generator:
            prompted = baseline_generator.generate_all(None if store is None else Path(store) / PROMPTING, progress)
            loss = generator.compute_loss(np.arange(len(tokens)), prompted.list_ids())
            tables.append(_build_reply_table(model, baseline_tokens, prompted._replace(loss=loss)))
            keys.append({"condition": PROMPTING, "draw": 0})
    examples = pd.DataFrame(keys).iloc[np.arange(len(keys)).repeat(len(tokens))].reset_index(drop=True)
    prompt_columns = {"prompt": tokens} | ({"prompting_baseline": baseline_tokens} if baseline_tokens else {})
    prompt_table = build_prompt_table(model, groups, **prompt_columns)
    provenance = {
        "model": describe_model(model),
        "edits": descriptions,
        "decoding": generator.describe_options(),
        "seed": seed,
        "path": generator.path,
        "optimizations": generator.optimizations,
        "versions": get_library_versions(),
    }
    return GenerationSweep._from_replies(
        scorer,
        examples.join(pd.concat(tables, ignore_index=True)),
        prompt_table.merge(replies.iloc[: len(tokens)], on="example"),
        scorer_prompts,
        provenance,
        saves_on_failure=True,
    )


def _encode_baseline(model: Model, prompts: Prompts | None, prompt_count: int) -> Tokens | None:
    if prompts is None:
        return None
    tokens = encode_prompts(model, prompts, continuing=True, name="prompting_baseline")
    if len(tokens) != prompt_count:
        raise ValueError(
            f"prompting_baseline must have one entry for each of the {prompt_count} prompts, got {len(tokens)}."
        )
    return tokens


def _list_scorer_prompts(model: Model, prompts: list[Any] | Examples | TokenBatch, tokens: Tokens) -> list[Any]:
    """Return each prompt as a string or as a list of messages."""
    if isinstance(prompts, TokenBatch):
        return decode_tokens(model, tokens)
    texts = prompts.texts if isinstance(prompts, Examples) else prompts
    return [text if isinstance(text, str) else list(map(dict, text.messages)) for text in texts]


def _build_reply_table(model: Model, prompts: Tokens, replies: Replies) -> pd.DataFrame:
    """Return a row for each of `replies`, which cycle through `prompts`."""
    examples = (np.arange(len(replies.ids)) % len(prompts)).tolist()
    ids = replies.list_ids()
    return pd.DataFrame(
        {
            "example": examples,
            "text": decode_continuations(model.tokenizer, prompts, examples, ids),
            "token_count": list(map(len, ids)),
            "fluency_loss": replies.loss,
            "repetition": list(map(compute_repetition, ids)),
        }
    )
