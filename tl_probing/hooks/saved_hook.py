"""The saved form of a hook: its edit and the arguments of `Edit.at`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tl_probing.artifacts.kinds import Encodable
from tl_probing.hooks.adapter import EditHook
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.gating import GatedHookFunction
from tl_probing.hooks.token_hook import During, Hook
from tl_probing.lens.positions.selectors import Selector, as_index, deserialize_position, serialize_selector
from tl_probing.lens.runner.gating import Gate


@dataclass(eq=False)
class SavedHook(Encodable, kind="hook"):
    """`pos`, `heads` and `dims` are in JSON form. Conditional hooks with equal `gate_index` share their flags."""

    edit: Edit
    site: str
    pos: Any
    heads: Any
    dims: Any
    during: During | None
    transfer: bool
    gate_index: int | None

    @classmethod
    def from_hook(cls, hook: EditHook, gate_indices: dict[Gate, int]) -> SavedHook:
        pos, heads, dims = map(serialize_index, (hook.pos, hook.heads, hook.dims))
        gate = hook.edit.split_gate()[0]
        gate_index = None if gate is None else gate_indices.setdefault(gate, len(gate_indices))
        return cls(cast(Edit, hook.edit), hook.site, pos, heads, dims, hook.during, hook.transfer, gate_index)

    def to_hook(self, edits_by_gate: dict[int, Any]) -> Hook:
        edit = self.edit
        if self.gate_index is not None:
            # A separate gate would read the monitor's site again, after an earlier hook has edited it.
            edit = edits_by_gate.setdefault(self.gate_index, edit).replace_edit(edit.split_gate()[1])
        pos, heads, dims = map(deserialize_index, (self.pos, self.heads, self.dims))
        return edit.at(self.site, pos=pos, heads=heads, dims=dims, during=self.during, transfer=self.transfer)


def serialize_hooks(value: Any, gate_indices: dict[Gate, int] | None = None) -> Any:
    """Replace each hook in nested lists and mappings by a `SavedHook`."""
    gate_indices = {} if gate_indices is None else gate_indices
    if isinstance(value, tuple) and len(value) == 2 and callable(value[1]) and not isinstance(value[1], Encodable):
        value = value[1].unwrap() if isinstance(value[1], GatedHookFunction) else value
        if not isinstance(value[1], EditHook):
            raise TypeError(f"Only hooks from edit.at(...) can be saved, got {value[1]!r}. Write it as a tlp.Edit.")
        return SavedHook.from_hook(value[1], gate_indices)
    if isinstance(value, list | tuple):
        return [serialize_hooks(item, gate_indices) for item in value]
    if isinstance(value, Mapping) and not isinstance(value, Encodable):
        return {key: serialize_hooks(item, gate_indices) for key, item in value.items()}
    return value


def deserialize_hooks(value: Any, edits_by_gate: dict[int, Any] | None = None) -> Any:
    """Invert `serialize_hooks`."""
    edits_by_gate = {} if edits_by_gate is None else edits_by_gate
    if isinstance(value, list):
        return [deserialize_hooks(item, edits_by_gate) for item in value]
    if isinstance(value, dict):
        return {key: deserialize_hooks(item, edits_by_gate) for key, item in value.items()}
    return value.to_hook(edits_by_gate) if isinstance(value, SavedHook) else value


def serialize_index(index: Any) -> Any:
    if isinstance(index, slice | Selector):
        if (rule := serialize_selector(as_index(index) if isinstance(index, slice) else index)) is None:
            raise TypeError(f'Cannot save pos={index!r}. Give its class a tag: `class Mine(Selector, tag="mine")`.')
        return {"rule": rule}
    if isinstance(index, list | tuple | range):
        return list(map(serialize_index, index))
    return np.asarray(index).tolist() if hasattr(index, "tolist") else index


def deserialize_index(record: Any) -> Any:
    if isinstance(record, list):
        return list(map(deserialize_index, record))
    return deserialize_position(record["rule"]) if isinstance(record, dict) else record
