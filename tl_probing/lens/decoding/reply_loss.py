"""The model's loss on finished replies, from an ordinary forward pass."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch.nn.functional as F
from jaxtyping import Float, Int

from tl_probing.lens.passes.batching import get_default_batch_tokens, plan_batches
from tl_probing.lens.passes.forward import call_model, declare_call
from tl_probing.lens.passes.pass_context import CallContext, PassContext
from tl_probing.lens.runner.interventions import copy_index
from tl_probing.lens.runner.unembedding import Unembedder
from tl_probing.lens.tokenization.tokens import Tokens


def compute_reply_loss(
    unembedder: Unembedder,
    prompts: Tokens,
    examples: Int[np.ndarray, " reply"],
    replies: Sequence[list[int]],
    *,
    allow_padding: bool,
) -> Float[np.ndarray, " reply"]:
    """Return the mean loss on the reply to each of `examples` in nats, or NaN for an empty one.

    This package's hooks treat a reply's tokens as generated ones.
    """
    model = unembedder.model
    reply_by_example = dict(zip(examples.tolist(), replies, strict=True))
    tokens = prompts.append_continuations([reply_by_example.get(example, [])[:-1] for example in range(len(prompts))])
    losses = np.full(len(prompts), np.nan)
    scored = np.array([example for example, reply in reply_by_example.items() if reply], dtype=np.int64)
    max_tokens = get_default_batch_tokens(model)
    for indices in plan_batches(model, tokens.take(scored), max_tokens, allow_padding=allow_padding):
        batch = tokens.take(scored[indices])
        ids, attention_mask = batch.to_padded_batch()
        context = PassContext(CallContext.from_tokens(model, batch, attention_mask.numpy(), generating=True), 0)
        with declare_call(model, partial(lambda context, _: context, context)):
            final_states = unembedder.compute_final_states(partial(call_model, model, ids, attention_mask))
        for states, example in zip(final_states, scored[indices].tolist(), strict=True):
            logits = unembedder.compute_logits(states[prompts.lengths[example] - 1 : tokens.lengths[example]])
            losses[example] = F.cross_entropy(logits, copy_index(reply_by_example[example], logits)).item()
    return losses[examples]
