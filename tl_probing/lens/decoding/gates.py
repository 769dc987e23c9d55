"""Gated interventions in decoding, where a token's flag is known only once the pass reaches the gate's site."""

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from tl_probing.lens.models.interface import Model, get_input_device
from tl_probing.lens.positions.selection import Selection
from tl_probing.lens.runner.gating import Gate, GatedIntervention, make_gate_order_error
from tl_probing.lens.runner.interventions import Intervention, Variant, copy_index
from tl_probing.lens.runner.readout import Rows
from tl_probing.lens.tokenization.tokens import Tokens


def expand_gates(model: Model, tokens: Tokens, examples: Int[np.ndarray, " reply"], variant: Variant) -> Variant:
    """Return ordinary interventions for one decoding of the sorted `examples`, with a reader before each gate's edits.

    The readers have state, so every token must pass through them exactly once, and a prompt's tokens together.
    """
    readers: dict[Gate, _GateReader] = {}
    expanded = []
    for item in variant:
        if not isinstance(item, GatedIntervention):
            expanded.append(item)
            continue
        if item.gate not in readers:
            reader = readers[item.gate] = _GateReader(model, item.gate, tokens, examples)
            expanded.append(Intervention(item.gate.site, reader.selection, reader.update_flags))
        expanded.append(readers[item.gate].restrict_to_flagged(item))
    return expanded


class _GateReader:
    """One gate's flags for every token of `examples`."""

    def __init__(self, model: Model, gate: Gate, tokens: Tokens, examples: Int[np.ndarray, " reply"]) -> None:
        self._gate = gate
        self._state = gate.start(model, tokens.prompts, examples)
        self._sequence, position = (np.arange(tokens.lengths.max()) < tokens.lengths[examples, None]).nonzero()
        self.selection = Selection(examples[self._sequence], position)
        self._first_rows = np.searchsorted(self.selection.example, np.arange(len(tokens)))
        self._flags = torch.zeros(len(position), dtype=torch.bool, device=get_input_device(model))
        self._is_read = np.zeros(len(position), dtype=bool)

    def update_flags(self, values: Tensor, rows: Rows) -> Tensor:
        flags = self._state.update(values, self._sequence[rows], self.selection.position[rows])
        self._flags[copy_index(rows, self._flags)] = flags.to(self._flags.device)
        self._is_read[rows] = True
        return values

    def restrict_to_flagged(self, item: GatedIntervention) -> Intervention:
        def apply(values: Tensor, rows: Rows) -> Tensor:
            example, position = item.selection.select_rows(rows)
            flag_rows = self._first_rows[example] + position
            if not self._is_read[flag_rows].all():
                raise make_gate_order_error(self._gate.site, item.site)
            flags = self._flags[copy_index(flag_rows, self._flags)].to(values.device)
            return torch.where(flags.view(-1, *[1] * (values.ndim - 1)), item.apply(values, rows), values)

        return Intervention(item.site, item.selection, apply)
