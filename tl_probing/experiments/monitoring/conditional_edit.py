"""`ConditionalEdit`: an edit that acts only where a monitor flags."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.data.arguments import require_choice
from tl_probing.experiments.monitoring.gate import MonitorGate
from tl_probing.experiments.monitoring.monitor import Monitor
from tl_probing.hooks.adapter import EditHook
from tl_probing.hooks.dimensions import Dims
from tl_probing.hooks.direction import Direction, DirectionLike
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.gating import GatedHookFunction
from tl_probing.hooks.saved_hook import deserialize_index, serialize_index
from tl_probing.hooks.token_hook import During, Hook, TokenIndex
from tl_probing.lens.positions.selection import Position, as_position
from tl_probing.lens.runner.gating import Gate, is_in_later_layer, make_gate_order_error


class ConditionalEdit(Edit, kind="conditional edit"):
    """Applies `edit` to the tokens that `monitor` flags. Every other token keeps its activation exactly.

    The monitor reads its own site in the same pass, so the edit must be at that site or a later one. A token takes
    the flag of the latest token that the monitor has read. A monitor whose threshold is for complete texts, such as one
    of pooled activations, flags a prompt as a whole, and each generated token by the text so far.

    Args:
        edit: Any edit.
        monitor: The monitor, which is not copied: a later `set_threshold` takes effect.
        monitor_pos: The tokens that the monitor reads. By default, the kind that it was trained on, or every token if
            it was trained on one token of each text.
        monitor_during: In generation, whether it reads the "prompt", the "new" tokens or "both".
        latch: Once a token is flagged, edit the rest of its text too.

    Raises:
        TypeError: If `edit` is not an `Edit` or is itself conditional, or `monitor` is not a `Monitor`.
    """

    def __init__(
        self,
        edit: Edit,
        monitor: Monitor,
        *,
        monitor_pos: Position | None = None,
        monitor_during: During | None = None,
        latch: bool = False,
    ) -> None:
        if not isinstance(edit, Edit) or edit.split_gate()[0] is not None:
            raise TypeError(f"edit must be an unconditional tlp.Edit, such as tlp.Steer(vector), got {edit!r}.")
        if not isinstance(monitor, Monitor):
            raise TypeError(f"monitor must be a tlp.Monitor, got {type(monitor).__name__}.")
        require_choice("latch", latch, (True, False))
        self.edit = edit
        self.monitor = monitor
        self.width = edit.width
        self.provenance = edit.provenance
        self.serialized_monitor_pos = serialize_index(as_position(monitor_pos))
        self.monitor_during = monitor_during
        self.latch = latch
        # This validates the monitor's options.
        self.split_gate()

    @cached_property
    def _gates(self) -> dict[bool, Gate]:
        """The gate for each value of `transfer`. Hooks with one gate share its flags."""
        pos = deserialize_index(self.serialized_monitor_pos)
        return {
            transfer: MonitorGate(self.monitor, pos, self.monitor_during, self.latch, transfer)
            for transfer in (False, True)
        }

    def split_gate(self, transfer: bool = False) -> tuple[Gate, Edit]:
        return self._gates[transfer], self.edit

    @property
    def varies_by_token(self) -> bool:
        return True

    def replace_edit(self, edit: Edit) -> ConditionalEdit:
        """Build another edit with the same condition, such as a control.

        Args:
            edit: The unconditional edit.

        Returns:
            A copy that applies `edit`.
        """
        replaced = copy.copy(self)
        vars(replaced).update(edit=edit, width=edit.width, provenance=edit.provenance, _gates=self._gates)
        return replaced

    def get_direction(self) -> Direction | None:
        return self.edit.get_direction()

    def replace_direction(self, direction: DirectionLike) -> ConditionalEdit:
        return self.replace_edit(self.edit.replace_direction(direction))

    def for_place(self, place: TokenIndex) -> NoReturn:
        raise TypeError("A ConditionalEdit cannot be inside another edit. Make that edit the conditional one.")

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        """Edit the rows that the monitor flags. Hooks do not use this: they read the monitor's site.

        Args:
            x: `[row, d]` activations like the monitor's training rows.

        Returns:
            The rows, of which the flagged ones are edited.
        """
        is_flagged = self.monitor.find_flagged(self.monitor.measure(x)[:, 0].cpu().numpy())
        return torch.where(torch.from_numpy(is_flagged).to(x.device)[:, None], self.edit(x), x)

    def at(
        self,
        site: str,
        *,
        pos: Position,
        heads: int | Sequence[int] | None = None,
        dims: Dims | None = None,
        during: During | None = None,
        transfer: bool = False,
    ) -> Hook:
        """Create a hook that applies the edit to the flagged tokens among `pos`.

        Args:
            site: One hook name: the monitor's site or a later one.
            pos: The tokens that may be edited, as for `Edit.at`.
            heads: At a per-head site, the heads to edit.
            dims: The entries of the last axis to edit.
            during: In generation, edit the "prompt", the "new" tokens or "both", as for `Edit.at`.
            transfer: Allow a model other than the one that the edit and the monitor were fitted on.

        Returns:
            The `(name, function)` pair that `run_with_hooks` and `hooks` take. If `site` is not the monitor's, `name`
            is a TransformerLens name filter that matches both.

        Raises:
            ValueError: If `site` is in an earlier layer than the monitor's.
        """
        edit_hook = EditHook(self, site, pos, heads, during, transfer, dims)
        if is_in_later_layer(self.monitor.site, site):
            raise make_gate_order_error(self.monitor.site, site)
        function = GatedHookFunction(self.split_gate(transfer)[0], edit_hook)
        name: Any = function.name
        return Hook(name, function)

    def __repr__(self) -> str:
        return f"ConditionalEdit({self.edit!r}, {self.monitor!r}{', latch=True' * self.latch})"
