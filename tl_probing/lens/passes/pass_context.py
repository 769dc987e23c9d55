"""The context of the forward pass that calls a hook: the model, the prompts and their padding."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import TokenLayout
from tl_probing.lens.positions.tokenized_text import TokenizedText
from tl_probing.lens.tokenization.tokens import Tokens


@dataclass(eq=False)
class PaddedPrompts:
    """The prompts of a call that the user made. `tokenized_texts` is None if their token ids are unknown."""

    layout: Bool[np.ndarray, "example column"]
    has_bos: Bool[np.ndarray, " example"]
    tokenized_texts: list[TokenizedText] | None = None

    @cached_property
    def lengths(self) -> Int[np.ndarray, " example"]:
        return self.layout.sum(axis=1)


@dataclass(eq=False)
class CallContext:
    """One `forward` or `generate` call.

    Attributes:
        model: None only if a hook is called directly on a tensor.
        prompts: All prompts that the user passed. Positions and per-example values refer to these.
        batch: The indices in `prompts` of this call's examples.
        attention_mask: The mask of this call's input, which has each prompt and then any answer tokens.
        has_answers: Whether a metric scores answers after the prompts.
        verified: The hooks, and the keys of fitted models, that were already checked against this call's model.
        step: In generation, the number of passes before the current one.
    """

    model: Model | None
    prompts: TokenLayout
    batch: Int[np.ndarray, " batch"]
    attention_mask: Bool[np.ndarray, "batch column"]
    has_answers: bool = False
    generating: bool = False
    verified: set[Any] = field(default_factory=set)
    step: int = 0

    @classmethod
    def from_tokens(
        cls, model: Model, tokens: Tokens, attention_mask: Bool[np.ndarray, "batch column"], *, generating: bool = False
    ) -> CallContext:
        all_tokens, batch = tokens.origin or (tokens, np.arange(len(tokens)))
        has_answers = all_tokens.prompts is not all_tokens
        return cls(model, all_tokens.prompts, batch, attention_mask, has_answers, generating)

    @classmethod
    def from_prompts(cls, model: Model | None, prompts: PaddedPrompts) -> CallContext:
        return cls(model, prompts, np.arange(len(prompts.layout)), prompts.layout)

    @property
    def width(self) -> int:
        return self.attention_mask.shape[1]

    def get_answer_mask(self) -> Bool[np.ndarray, "batch column"]:
        return self.attention_mask & (self.attention_mask.cumsum(axis=1) > self.prompts.lengths[self.batch, None])


class PassContext(NamedTuple):
    """One pass of `call`, whose activations start at `first_column`. Columns from `call.width` on are generated."""

    call: CallContext
    first_column: int


def get_generation_step(call: CallContext, column_count: int) -> PassContext:
    """Return the context of a pass after the first one of a generation."""
    # Without the KV cache a step runs the whole text again; with it, only the newest token.
    return PassContext(call, 0 if column_count > call.width else call.width)
