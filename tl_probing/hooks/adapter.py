"""The adapter from an edit to a TransformerLens hook. It handles positions, heads, dims and the model check."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_probing.artifacts.model_identity import get_model_key
from tl_probing.artifacts.provenance import Provenance
from tl_probing.hooks.dimensions import Dims, RestrictedEdit, as_dims
from tl_probing.hooks.gating import restore_unflagged_tokens
from tl_probing.hooks.token_hook import NEW_TOKEN, During, TokenHook, TokenIndex, select_suffixes
from tl_probing.lens.fingerprint.model_description import require_matching_model
from tl_probing.lens.hook_points.heads import resolve_heads, view_heads
from tl_probing.lens.hook_points.resid_mid import misses_skip_connection
from tl_probing.lens.hook_points.sites import is_attention_map, require_editable, require_vector_per_token
from tl_probing.lens.passes.pass_context import CallContext, PassContext
from tl_probing.lens.passes.token_hooks import PackedPass
from tl_probing.lens.positions.selection import Position, Selection
from tl_probing.lens.runner.gating import Gate, GatedIntervention
from tl_probing.lens.runner.interventions import Intervention, copy_index
from tl_probing.lens.tokenization.tokens import Tokens


class RowEdit(Protocol):
    width: int | None
    provenance: Provenance

    @property
    def varies_by_token(self) -> bool: ...

    def split_gate(self, transfer: bool = False) -> tuple[Gate | None, RowEdit]: ...

    def for_place(self, place: TokenIndex) -> RowEdit: ...

    def __call__(self, x: Any) -> Any: ...


class EditHook(TokenHook):
    """Applies an edit to the selected tokens, as a TransformerLens hook or as a runner intervention."""

    is_read_only = False

    def __init__(
        self,
        edit: RowEdit,
        site: str,
        pos: Position,
        heads: int | Sequence[int] | None = None,
        during: During | None = None,
        transfer: bool = False,
        dims: Dims | None = None,
    ) -> None:
        super().__init__(site, pos, heads, during)
        self.edit = edit
        self.transfer = transfer
        self.dims = as_dims(dims, site)

    def replace(self, **changes: Any) -> EditHook:
        """Return a copy with other values for attributes other than `pos`. It shares the cache of selected tokens."""
        replaced = copy.copy(self)
        vars(replaced).update(changes)
        return replaced

    @property
    def gate(self) -> Gate | None:
        """What selects the tokens of a conditional edit. `_edit_rows` ignores it."""
        return self.edit.split_gate(self.transfer)[0]

    def describe_action(self) -> str:
        return repr(self.edit)

    def process(self, tokens: Float[Tensor, "batch pos ..."], context: PassContext, point: Any) -> Tensor:
        self._validate_model(context.call, point)
        original = view_heads(context.call.model, self.site, tokens)
        index, token_index = self.locate_tokens(original, context, with_keys=is_attention_map(self.site))
        edited = self._edit_tokens(tokens, context.call, index, token_index)
        gate = self.gate
        return edited if gate is None else restore_unflagged_tokens(gate, context.call, self.site, tokens, edited)

    def process_packed(self, tokens: Float[Tensor, "row slot ..."], packed: PackedPass, point: Any) -> Tensor:
        """Edit every slot that holds a token which `process` would edit in the padded batch."""
        assert self.gate is None, "A gate's reader is an opaque hook, so the pass cannot be packed."
        call = packed.context.call
        self._validate_model(call, point)
        require_vector_per_token(tokens, self.site, packed.example.shape)
        token = view_heads(call.model, self.site, tokens)[0, 0]
        index, token_index = self.locate_tokens(token.expand(*call.attention_mask.shape, *token.shape), packed.context)
        row_of_token = np.full(call.attention_mask.shape, -1)
        row_of_token[index] = np.arange(len(token_index.row))
        row_of_slot = np.where(packed.example >= 0, row_of_token[packed.example, packed.position], -1)
        slots = (row_of_slot >= 0).nonzero()
        return self._edit_tokens(tokens, call, slots, token_index.select_rows(row_of_slot[slots]))

    @property
    def varies_by_token(self) -> bool:
        return self.edit.varies_by_token

    def select_edited_tokens(self, tokens: Tokens) -> Selection:
        return self.to_intervention(tokens, self.select_prompt_tokens(tokens.prompts, generating=False)).selection

    def _edit_tokens(
        self, tokens: Tensor, call: CallContext, index: tuple[np.ndarray, ...], token_index: TokenIndex
    ) -> Tensor:
        if not len(token_index.row):
            return tokens
        edited = tokens.clone()
        by_head = view_heads(call.model, self.site, edited)
        device_index = tuple(copy_index(axis, tokens) for axis in index)
        by_head[device_index] = self._edit_rows(view_heads(call.model, self.site, tokens)[device_index], token_index)
        return edited

    def to_intervention(self, tokens: Tokens, selection: Selection | None = None) -> Intervention:
        """Return the same edit of `tokens` for the runner.

        Args:
            tokens: The prompts, followed by any answer tokens that a metric scores.
            selection: The prompt tokens to edit, if they are already known.
        """
        prompts = tokens.prompts
        selection = prompts.select(self.pos) if selection is None else selection
        during = self.resolve_during(selection, len(prompts), generating=False, has_answers=prompts is not tokens)
        edited_tokens = selection
        selection_rows = np.arange(len(selection.example))
        if during != "prompt" and prompts is not tokens:
            answers = select_suffixes(tokens, prompts.lengths)
            selection_rows = selection_rows[:0] if during == "new" else selection_rows
            edited_tokens = Selection(*np.hstack([selection.select_rows(selection_rows), answers]))
            selection_rows = np.append(selection_rows, np.full(len(answers.example), NEW_TOKEN))

        def apply(values: Tensor, rows: np.ndarray) -> Tensor:
            example, position = edited_tokens.select_rows(rows)
            key_mask = None
            if is_attention_map(self.site):
                key_mask = np.arange(values.shape[-1]) < tokens.lengths[example, None]
            token_index = TokenIndex(
                site=self.site,
                heads=self.heads,
                shape=tuple(values.shape[1:]),
                selection=selection,
                layout=prompts.layout,
                example=example,
                row=selection_rows[rows],
                column=position,
                key_mask=key_mask,
                position=position,
                prompts=prompts,
                dims=self.dims,
            )
            return self._edit_rows(values, token_index)

        parameters = (self.edit, self.heads) if self.dims is None else (self.edit, self.heads, self.dims)
        if self.gate is not None:
            return GatedIntervention(self.site, edited_tokens, apply, parameters, gate=self.gate)
        return Intervention(self.site, edited_tokens, apply, parameters)

    def _edit_rows(self, rows: Float[Tensor, "row ..."], token_index: TokenIndex) -> Float[Tensor, "row ..."]:
        edit: Any = self.edit.split_gate(self.transfer)[1].for_place(token_index)
        if self.dims is not None:
            edit = RestrictedEdit(edit, token_index)
        if token_index.key_mask is None:
            return self._edit_heads(edit, rows)
        # No edit may let a token attend to padding or to later tokens.
        is_masked = _find_masked_keys(rows, token_index)
        return torch.where(is_masked, rows, self._edit_heads(edit, rows.masked_fill(is_masked, 0)))

    def _edit_heads(self, edit: RowEdit, rows: Float[Tensor, "row ..."]) -> Float[Tensor, "row ..."]:
        shape = rows.shape
        heads = resolve_heads(self.heads, shape[1:], self.site)
        if len(shape) == 2:
            return edit(rows)
        _, head_count, d_head = shape
        if self.heads is None and edit.width in (None, head_count * d_head):
            return edit(rows.flatten(1)).reshape(shape)
        index = copy_index(heads, rows)
        if edit.width == head_count * d_head:
            edited = edit(rows.flatten(1)).reshape(shape).index_select(1, index)
        elif edit.width in (None, d_head, len(heads) * d_head):
            selected = rows.index_select(1, index)
            edited = edit(selected.reshape(-1, edit.width or d_head)).reshape(selected.shape)
        else:
            raise ValueError(
                f"{edit!r} takes vectors of width {edit.width}, but {self.site} has {head_count} heads "
                f"of width {d_head}."
            )
        return rows.index_copy(1, index, edited)

    def _validate_model(self, call: CallContext, point: Any) -> None:
        if call.model is None or self in call.verified:
            return
        require_editable(call.model, self.site, point)
        if misses_skip_connection(call.model, self.site) and self.model is None:
            raise ValueError(
                f"On a TransformerBridge, a plain hook at {self.site} reaches the MLP but not the skip connection. "
                "Attach it with `with tlp.editing(model, hooks):`, which passes the change on."
            )
        if not self.transfer and (model_key := get_model_key(self.edit.provenance)) not in call.verified:
            require_matching_model(call.model, self.edit.provenance, self.edit)
            call.verified.add(model_key)
        call.verified.add(self)


def _find_masked_keys(rows: Float[Tensor, "row head key"], token_index: TokenIndex) -> Bool[Tensor, "row head key"]:
    if token_index.site.endswith("hook_attn_scores"):
        return rows <= torch.finfo(rows.dtype).min / 2
    assert token_index.key_mask is not None
    is_visible = token_index.key_mask & (np.arange(rows.shape[-1]) <= token_index.column[:, None])
    # A bidirectional model gives later tokens a weight, and a visible key's weight may have underflowed.
    return (rows == 0) & ~torch.from_numpy(is_visible).to(rows.device)[:, None]
