"""Gates in a full forward pass: reading a gate's site, and keeping its flags for the edits that follow."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tl_probing.hooks.token_hook import Hook, TokenHook
from tl_probing.lens.hook_points.heads import view_heads
from tl_probing.lens.hook_points.sites import find_sites, view_by_position
from tl_probing.lens.passes.call_stack import get_generation_state, get_pass_context
from tl_probing.lens.passes.pass_context import CallContext, PassContext
from tl_probing.lens.runner.gating import Gate, GateState, make_gate_order_error


@dataclass
class _CallFlags:
    """A gate's flags for every column so far, and the last step of generation that it read."""

    state: GateState
    flags: Bool[Tensor, "batch column"]
    step: int = 0


# All edits with one gate share its flags, so that none of them is gated on activations that another has edited.
_flags_by_call: WeakKeyDictionary[CallContext, dict[Gate, _CallFlags]] = WeakKeyDictionary()


class GateReader(TokenHook):
    """Computes the flags of a gate, once for each token."""

    def __init__(self, gate: Gate) -> None:
        super().__init__(gate.site, "all", None, None)
        self.gate = gate

    def describe_action(self) -> str:
        return repr(self.gate)

    @torch.no_grad()
    def process(self, tokens: Float[Tensor, "batch pos ..."], context: PassContext, point: Any) -> Tensor:
        call, first_column = context
        values = view_heads(call.model, self.site, tokens)
        records = _flags_by_call.setdefault(call, {})
        if self.gate not in records:
            state = self.gate.start(call.model, call.prompts, call.batch, call.generating)
            index = call.attention_mask[:, first_column:].nonzero()
            position = call.attention_mask.cumsum(axis=1)[:, first_column:][index] - 1
            flags = torch.zeros(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
            flags[index] = state.update(values[index], index[0], position)
            records[self.gate] = _CallFlags(state, flags)
        record = records[self.gate]
        if call.step > record.step:
            # This raises an error in beam search, which reorders the sequences.
            get_generation_state()
            # Without the KV cache the whole text runs again, and earlier tokens keep their flags.
            record.step = call.step
            position = call.attention_mask.sum(axis=1) + record.flags.shape[1] - call.width
            new_flags = record.state.update(values[:, -1], np.arange(len(values)), position)
            record.flags = torch.cat([record.flags, new_flags[:, None]], dim=1)
        return tokens


def restore_unflagged_tokens(gate: Gate, call: CallContext, site: str, original: Tensor, edited: Tensor) -> Tensor:
    """Return `edited` at the tokens that `gate` flags, and `original` elsewhere. Both are `[batch, pos, ...]`."""
    record = _flags_by_call.get(call, {}).get(gate)
    if record is None:
        raise make_gate_order_error(gate.site, site)
    flags = record.flags[:, -original.shape[1] :].to(original.device)
    return torch.where(flags.view(*flags.shape, *[1] * (original.ndim - 2)), edited, original)


@dataclass(frozen=True)
class SiteFilter:
    """A TransformerLens name filter. It lets one `(name, function)` pair attach to two sites."""

    sites: tuple[str, ...]

    def __call__(self, name: str) -> bool:
        return name in self.sites


class GatedHookFunction:
    """The function that TransformerLens calls at both the gate's site and the edit's. `as_hook_list` unwraps it."""

    def __init__(self, gate: Gate, edit_hook: TokenHook) -> None:
        self.edit_hook = edit_hook
        self._reader = GateReader(gate)
        self._hooks_by_point: WeakKeyDictionary[Any, list[TokenHook]] = WeakKeyDictionary()

    @property
    def name(self) -> str | SiteFilter:
        """The name under which to attach this function."""
        site = self.edit_hook.site
        return site if site == self._reader.site else SiteFilter((self._reader.site, site))

    def unwrap(self) -> Hook:
        """Return the edit's hook alone, for code that reads the gate itself."""
        return Hook(self.edit_hook.site, self.edit_hook)

    def __call__(self, activation: Tensor, hook: Any = None) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(activation, hook)
        return self._run(activation, hook)

    def _run(self, activation: Tensor, point: Any) -> Tensor:
        for token_hook in self._get_hooks(activation, point):
            activation = token_hook(activation, point)
        return activation

    def _get_hooks(self, activation: Tensor, point: Any) -> list[TokenHook]:
        hooks = [self._reader, self.edit_hook]
        if isinstance(self.name, str):
            return hooks
        if point not in self._hooks_by_point:
            # A bridge reports another name than the user's, so the sites are distinguished by their hook points.
            batch_size, column_count = view_by_position(activation, self._reader.site, point).shape[:2]
            model = get_pass_context(batch_size, column_count, self._reader.site, None).call.model
            points = find_sites(model, [hook.site for hook in hooks])
            for site_point in points.values():
                self._hooks_by_point[site_point] = [hook for hook in hooks if points[hook.site] is site_point]
        return self._hooks_by_point[point]

    def __repr__(self) -> str:
        return f"{self.edit_hook!r} where {self._reader.gate!r} flags"
