"""Calls of the model that this package makes, with their context declared to hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from jaxtyping import Bool, Int
from torch import Tensor

from tl_probing.lens.models.interface import Model, get_input_device, is_bridge, use_fast_kernels
from tl_probing.lens.models.rope import reset_dynamic_rope
from tl_probing.lens.passes.pass_context import CallContext, PassContext
from tl_probing.lens.tokenization.tokens import Tokens


class DeclaredCall(NamedTuple):
    """A call in progress. `get_pass` takes the column count of an activation."""

    model: Model
    get_pass: Callable[[int], PassContext]


declared_call: ContextVar[DeclaredCall | None] = ContextVar("declared_call", default=None)


@contextmanager
def declare_call(model: Model, get_pass: Callable[[int], PassContext]) -> Iterator[None]:
    token = declared_call.set(DeclaredCall(model, get_pass))
    try:
        yield
    finally:
        declared_call.reset(token)


def run_forward(model: Model, tokens: Tokens) -> Tensor:
    """Run the model on `tokens`, padded on the right, and declare their context to hooks."""
    ids, attention_mask = tokens.to_padded_batch()

    with declare_call(model, cache(lambda _: make_pass_context(model, tokens))):
        return call_model(model, ids, attention_mask)


def make_pass_context(model: Model, tokens: Tokens) -> PassContext:
    """Return the context of a pass over `tokens`, padded on the right."""
    return PassContext(CallContext.from_tokens(model, tokens, tokens.to_padded_batch()[1].numpy()), 0)


def call_model(
    model: Model, ids: Int[Tensor, "batch pos"], attention_mask: Bool[Tensor, "batch pos"], **options: Any
) -> Tensor:
    """Call the model with an explicit `attention_mask`, so that it never infers one. No context is declared."""
    reset_dynamic_rope(model)
    device = get_input_device(model)
    options |= {"use_cache": False} if is_bridge(model) else {}
    with use_fast_kernels(model):
        return model(ids.to(device), attention_mask=attention_mask.long().to(device), **options)
