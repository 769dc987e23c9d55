"""Selecting a hook's tokens in the pass that calls it. Edits and monitors share this."""

import copy
import reprlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, get_args
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_probing.data.arguments import require_choice
from tl_probing.lens.hook_points.heads import resolve_heads
from tl_probing.lens.hook_points.sites import require_site_enabled, view_by_position
from tl_probing.lens.models.interface import Model
from tl_probing.lens.passes.call_stack import get_attaching_model, get_pass_context
from tl_probing.lens.passes.pass_context import CallContext, PaddedPrompts, PassContext
from tl_probing.lens.passes.prefix_sharing import require_finite
from tl_probing.lens.passes.token_hooks import PackableHook, PackedPass, current_packed_pass, declare_packed_pass
from tl_probing.lens.positions.selection import (
    Position,
    Selection,
    TokenLayout,
    as_position,
    describe_position,
    require_every_example,
    select_tokens,
    uses_selector,
)
from tl_probing.lens.positions.selectors import Selector

During = Literal["prompt", "new", "both"]
NEW_TOKEN = -1
_UNSELECTED = -2


class TokenIndex(NamedTuple):
    """The tokens that a hook's rows belong to, as `Edit.for_place` receives them.

    Attributes:
        site: The hook's site.
        heads: The hook's `heads` argument.
        shape: One token's activation shape: `(d,)` or `(head, d_head)`.
        selection: All prompt tokens that the hook selects.
        layout: The attention mask of the user's padded batch of prompts.
        example: Each row's example.
        row: Each row's index in `selection`, or -1 for a generated or an answer token.
        column: Each row's column in the pass.
        key_mask: At an attention site, which columns of the pass are tokens of each row's example.
        position: Each row's index among its example's tokens, without padding. Generated tokens follow the prompt's.
        prompts: All prompts of the call, with their `lengths` and `tokenized_texts`.
        dims: The hook's `dims` argument, as a list or a slice.
    """

    site: str
    heads: int | Sequence[int] | None
    shape: tuple[int, ...]
    selection: Selection
    layout: Bool[np.ndarray, "example column"]
    example: Int[np.ndarray, " row"]
    row: Int[np.ndarray, " row"]
    column: Int[np.ndarray, " row"]
    key_mask: Bool[np.ndarray, "row key"] | None
    position: Int[np.ndarray, " row"]
    prompts: TokenLayout
    dims: list[int] | slice | None = None

    @property
    def selected_head_count(self) -> int:
        """The number of heads that the hook edits, or 0 at a site without heads."""
        return len(resolve_heads(self.heads, self.shape, self.site))

    def select_rows(self, rows: Any) -> TokenIndex:
        """Return the index of some rows.

        Args:
            rows: Indices or a mask.

        Returns:
            A copy whose per-row fields hold only those rows.
        """
        names = ("example", "row", "column", "position", "key_mask")
        return self._replace(**{name: getattr(self, name)[rows] for name in names if getattr(self, name) is not None})


class Hook(NamedTuple):
    """The `(name, function)` pair that TransformerLens takes."""

    name: str
    function: Callable[..., Tensor]


class TokenHook(PackableHook):
    """The function of a `Hook` that acts on selected tokens. One instance serves any number of passes."""

    dims: list[int] | slice | None = None

    def __init__(self, site: str, pos: Position, heads: int | Sequence[int] | None, during: During | None) -> None:
        require_single_site(site)
        if pos is None:
            raise TypeError('pos cannot be None. Give an index, a slice, "all", a selector, or one entry per example.')
        require_choice("during", during, (None, *get_args(During)))
        self.site = site
        self.pos = as_position(pos)
        self.heads = heads
        self.during = during
        self.model: Model | None = None
        self._selections: WeakKeyDictionary[Any, dict[bool, Selection]] = WeakKeyDictionary()

    def bind(self, model: Model) -> Self:
        """Return a copy for `tlp.editing` to attach to `model`."""
        bound = copy.copy(self)
        bound.model = model
        return bound

    @abstractmethod
    def process(self, tokens: Float[Tensor, "batch pos ..."], context: PassContext, point: Any) -> Tensor:
        """Return `tokens`, or an edited copy of them."""

    def process_packed(self, tokens: Float[Tensor, "row slot ..."], packed: PackedPass, point: Any) -> Tensor:
        """Give a read-only hook the activations of the padded batch, after the pass."""
        assert self.is_read_only and packed.token_index is not None
        require_finite(tokens)
        nodes = tokens.flatten(0, 1).clone()
        packed.deferred_calls.append(lambda: self.process(nodes[packed.token_index], packed.context, point))
        return tokens

    @abstractmethod
    def describe_action(self) -> str:
        """Return what `.at(...)` was called on."""

    def __call__(self, activation: Tensor, hook: Any = None) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(activation, hook)
        return self._run(activation, hook)

    def _run(self, activation: Tensor, point: Any) -> Tensor:
        # A bridge in compatibility mode can call a hook once for each of the site's names.
        if type(point).__name__ == "_AliasedHookPoint" and point.name != self.site:
            return activation
        packed = current_packed_pass.get()
        if packed is False:
            return activation
        tokens = view_by_position(activation, self.site, point)
        if isinstance(packed, PackedPass):
            # An edit may call another model, whose pass is not packed.
            with declare_packed_pass(None):
                processed = self.process_packed(tokens, packed, point)
        else:
            processed = self.process(tokens, self._get_context(len(tokens), tokens.shape[1], point), point)
        return activation if processed is tokens else view_by_position(processed, self.site, point)

    def _get_context(self, batch_size: int, column_count: int, point: Any) -> PassContext:
        if point is not None:
            return get_pass_context(batch_size, column_count, self.site, self.model)
        prompts = PaddedPrompts(np.ones((batch_size, column_count), dtype=bool), np.zeros(batch_size, dtype=bool))
        return PassContext(CallContext.from_prompts(None, prompts), 0)

    def get_position(self, prompts: TokenLayout) -> Position:
        return self.pos

    def select_prompt_tokens(self, prompts: TokenLayout, *, generating: bool) -> Selection:
        """Return the tokens that `pos` names. The result is cached, since every batch and step needs it."""
        cached = self._selections.setdefault(prompts, {})
        if generating not in cached:
            pos = self.get_position(prompts)
            cached[generating] = select_tokens(pos, prompts, generating=generating and self.during != "prompt")
        return cached[generating]

    def resolve_during(self, selection: Selection, example_count: int, generating: bool, has_answers: bool) -> During:
        """Return which tokens the hook acts on in this call, and check that there are some."""
        during = self.during or ("both" if generating and _reaches_end(self.pos) else "prompt")
        has_new_tokens = generating or has_answers
        if during == "new" and not has_new_tokens:
            raise ValueError('during="new" edits generated tokens, but this pass is not part of a generate call.')
        if during == "prompt" or not has_new_tokens:
            if uses_selector(self.pos):
                require_every_example(selection, example_count, self.pos)
            if not len(selection.example):
                raise ValueError(f"pos={describe_position(self.pos)} selects no token, so {self!r} would do nothing.")
        return during

    def locate_tokens(
        self, tokens: Float[Tensor, "batch pos ..."], context: PassContext, *, with_keys: bool = False
    ) -> tuple[tuple[np.ndarray, ...], TokenIndex]:
        """Return the index of the selected entries of `tokens`, and which tokens those are."""
        call, first_column = context
        example_count = len(call.prompts.lengths)
        selection = self.select_prompt_tokens(call.prompts, generating=call.generating)
        during = self.resolve_during(selection, example_count, call.generating, call.has_answers)

        row_of_column = np.full((len(tokens), first_column + tokens.shape[1]), _UNSELECTED)
        if during != "new":
            local, rows = selection.restrict_to_batch(call.batch, example_count)
            row_of_column[local.example, local.get_columns(call.attention_mask)] = rows
        if during != "prompt":
            row_of_column[:, call.width :] = NEW_TOKEN
            if call.has_answers:
                row_of_column[call.get_answer_mask()] = NEW_TOKEN
        batch_index, column = (row_of_column[:, first_column:] != _UNSELECTED).nonzero()

        key_mask = None
        query_column = column + first_column
        if with_keys:
            # With a KV cache, the keys end at this pass's last token, and a sliding window may have dropped the first.
            key_count = tokens.shape[-1]
            key_mask = np.pad(call.attention_mask, ((0, 0), (0, key_count)), constant_values=True)[batch_index]
            key_mask = key_mask[:, :key_count]
            query_column = column + key_count - tokens.shape[1]
        token_index = TokenIndex(
            site=self.site,
            heads=self.heads,
            shape=tuple(tokens.shape[2:]),
            selection=selection,
            layout=call.prompts.layout,
            example=call.batch[batch_index],
            row=row_of_column[batch_index, column + first_column],
            column=query_column,
            key_mask=key_mask,
            position=_get_token_positions(context, tokens.shape[1])[batch_index, column],
            prompts=call.prompts,
            dims=self.dims,
        )
        return (batch_index, column), token_index

    def __repr__(self) -> str:
        # A HookedTransformer accepts a hook at a disabled site and never calls it. It takes the hook's repr as it
        # attaches it, which is the only opportunity to raise an error.
        if (model := get_attaching_model()) is not None:
            require_site_enabled(model, self.site)
        heads = "" if self.heads is None else f", heads={self.heads}"
        dims = "" if self.dims is None else f", dims={reprlib.repr(self.dims)}"
        return f"{self.describe_action()}.at({self.site!r}, pos={describe_position(self.pos)}{heads}{dims})"


def require_single_site(site: object) -> None:
    if not isinstance(site, str) or "*" in site:
        raise ValueError(f"A hook takes exactly one site, got {site!r}. For several sites, use tlp.build_hooks.")


def select_suffixes(tokens: TokenLayout, starts: Int[np.ndarray, " example"]) -> Selection:
    """Return each example's tokens from its position in `starts` to its end."""
    positions = np.arange(tokens.lengths.max())
    return Selection(*((positions >= starts[:, None]) & (positions < tokens.lengths[:, None])).nonzero())


def _get_token_positions(context: PassContext, column_count: int) -> Int[np.ndarray, "batch pos"]:
    """Return each column's index among its example's tokens."""
    call, first_column = context
    # Every step with a KV cache starts at column `call.width`, whatever the number of tokens generated before it.
    start = first_column + max(call.step - 1, 0) * (first_column == call.width)
    generated_count = max(start + column_count - call.width, 0)
    is_token = np.pad(call.attention_mask, ((0, 0), (0, generated_count)), constant_values=True)
    return is_token.cumsum(axis=1)[:, start : start + column_count] - 1


def _reaches_end(pos: Any) -> bool:
    if isinstance(pos, Selector):
        return pos.covers_reply
    if isinstance(pos, slice):
        return pos.stop is None
    return pos in ("all", -1)
