"""This package's own hooks, attached by the user around a call. They state their tokens, so passes can be packed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.lens.hook_points.sites import is_packable
from tl_probing.lens.hook_points.user_hooks import get_hook_source, has_user_hooks
from tl_probing.lens.models.interface import Model, lock_model
from tl_probing.lens.passes.pass_context import PassContext
from tl_probing.lens.positions.selection import Selection
from tl_probing.lens.tokenization.tokens import Tokens

_unique_keys = count(-1, -1)


@dataclass(frozen=True, eq=False)
class PackedPass:
    """A pass whose activations are packed, as its hooks see it.

    Attributes:
        context: The context of a pass over the padded batch.
        example: The example of each slot's token, or -1 for an empty slot.
        position: The token's position in that example.
        token_index: The flat slot of each token of the padded batch, if the pass has them all.
        deferred_calls: Side effects of hooks, to run once the pass has succeeded.
    """

    context: PassContext
    example: Int[np.ndarray, "row slot"]
    position: Int[np.ndarray, "row slot"]
    token_index: Int[np.ndarray, "batch pos"] | None = None
    deferred_calls: list[Callable[[], object]] = field(default_factory=list)


class PackableHook(ABC):
    """A hook that can run in a packed pass."""

    site: str
    is_read_only = True

    @property
    def varies_by_token(self) -> bool:
        """Whether two selected tokens with equal activations can be edited differently."""
        return False

    def select_edited_tokens(self, tokens: Tokens) -> Selection:
        return Selection(*np.zeros((2, 0), dtype=np.int64))

    @abstractmethod
    def process_packed(self, tokens: Float[Tensor, "row slot ..."], packed: PackedPass, point: Any) -> Tensor:
        """Return `tokens`, or an edited copy of them."""


# None in an ordinary pass. False in a pass that hooks must ignore, such as a self-test.
current_packed_pass: ContextVar[PackedPass | bool | None] = ContextVar("current_packed_pass", default=None)


@contextmanager
def declare_packed_pass(packed: PackedPass | bool | None) -> Iterator[None]:
    # Hooks stay bypassed in the packed passes of a self-test.
    token = current_packed_pass.set(current_packed_pass.get() is not False and packed)
    try:
        yield
    finally:
        current_packed_pass.reset(token)


def bypass_token_hooks() -> AbstractContextManager[None]:
    return declare_packed_pass(False)


def find_packable_hooks(model: Model) -> list[PackableHook] | None:
    """Return the user's hooks, or None if any of them is opaque or is at a site that cannot be packed."""
    hooks = []

    def accept_hook(point: Any, handle: Any) -> bool:
        hook = get_hook_source(point, handle)
        if not isinstance(hook, PackableHook) or not (is_packable(hook.site) or hook.site == "hook_embed"):
            return False
        hooks.append((hook, point))
        return True

    with lock_model(model):
        if has_user_hooks(model, accept_hook):
            return None
    points = model.hook_dict if hooks else {}
    return [hook for hook, _ in hooks] if all(points.get(hook.site) is point for hook, point in hooks) else None


def get_token_keys(tokens: Tokens, hooks: Sequence[PackableHook]) -> list[list[int]]:
    """Return keys that are equal for two tokens only if their ids are, and `hooks` edit both in the same way."""
    edits = [hook for hook in hooks if not hook.is_read_only]
    if not edits:
        return tokens.ids
    keys = [list(ids) for ids in tokens.ids]
    all_tokens, batch = tokens.origin or (tokens, np.arange(len(tokens)))
    for index, hook in enumerate(edits):
        selection, _ = hook.select_edited_tokens(all_tokens).restrict_to_batch(batch, len(all_tokens))
        varies = hook.varies_by_token
        for example, position in zip(selection.example.tolist(), selection.position.tolist(), strict=True):
            key = keys[example][position]
            if key >= 0:
                keys[example][position] = next(_unique_keys) if varies else key | 1 << (32 + index)
    return keys
