"""A monitor as the gate of an edit."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_probing.activations.settings import ExtractionSettings
from tl_probing.experiments.monitoring.hook import MonitorHook
from tl_probing.experiments.monitoring.scorer import ERROR_SUBJECT, Scorer, ScoreStream
from tl_probing.hooks.token_hook import During
from tl_probing.lens.fingerprint.setup_guard import SetupGuard
from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import Position, TokenLayout
from tl_probing.probes.sequence.base import SequenceProbe


class MonitorGate:
    """Flags each token as the monitor flags the latest token that it has read. `ConditionalEdit` lists the options."""

    def __init__(
        self, monitor: Scorer, pos: Position | None, during: During | None, latch: bool, transfer: bool
    ) -> None:
        extraction = ExtractionSettings.from_provenance(monitor.provenance)
        stream = ScoreStream(monitor)
        if pos is None and not stream.reads_earlier_tokens and (extraction.unit == "text" or extraction.rule is None):
            pos = "all"
        self.monitor = monitor
        self.site = monitor.site
        self.latch = latch
        # Such a threshold holds for complete texts. Most texts have a short prefix that exceeds it.
        self.flags_whole_prompts = stream.pools_activations or (
            isinstance(monitor.probe, SequenceProbe) and monitor.aggregation == "last"
        )
        self.hook = MonitorHook(
            monitor, pos, during, None if transfer else SetupGuard(monitor.provenance, ERROR_SUBJECT)
        )

    def start(
        self, model: Model | None, prompts: TokenLayout, examples: Int[np.ndarray, " sequence"], generating: bool = True
    ) -> MonitorGateState:
        hook = self.hook
        if hook.guard and model is not None:
            hook.guard.check_model(model)
        example_count = len(prompts.lengths)
        selection = hook.select_prompt_tokens(prompts, generating=generating)
        during = hook.resolve_during(selection, example_count, generating, has_answers=False)
        # The last column represents all generated tokens, and the answer tokens of a metric.
        is_read = np.zeros((example_count, prompts.lengths.max() + 1), dtype=bool)
        is_read[*selection] = during != "new"
        is_read[:, -1] = hook.resolve_during(selection, example_count, True, has_answers=False) != "prompt"
        return MonitorGateState(self, is_read[examples], prompts.lengths[examples])

    def __repr__(self) -> str:
        return repr(self.monitor)


class MonitorGateState:
    """The running scores and the latest flag of each sequence."""

    def __init__(
        self, gate: MonitorGate, is_read: Bool[np.ndarray, "sequence pos"], prompt_lengths: Int[np.ndarray, " sequence"]
    ) -> None:
        self._gate = gate
        self._is_read = is_read
        self._prompt_lengths = prompt_lengths
        self._stream = ScoreStream(gate.monitor)
        self._latest_flags = np.zeros(len(is_read), dtype=bool)
        self._is_started = np.zeros(len(is_read), dtype=bool)

    def update(
        self,
        values: Float[Tensor, "token ..."],
        sequence: Int[np.ndarray, " token"],
        position: Int[np.ndarray, " token"],
    ) -> Bool[Tensor, " token"]:
        gate = self._gate
        is_first = np.diff(sequence, prepend=-1) != 0
        if (gate.latch or self._stream.reads_earlier_tokens) and position[is_first & ~self._is_started[sequence]].any():
            raise ValueError(
                "This ConditionalEdit depends on earlier tokens, but they are in a KV cache that it has not read. "
                "Run the whole text, or use generate."
            )
        self._is_started[sequence] = True
        is_prompt = position < self._prompt_lengths[sequence]
        is_read = self._is_read[sequence, np.where(is_prompt, position, -1)]
        flags = np.zeros(len(sequence), dtype=bool)
        if is_read.any():
            measured = self._stream.measure(gate.hook.select_heads(values[is_read]), sequence[is_read])
            flags[is_read] = gate.monitor.find_flagged(measured[:, 0].cpu().numpy())
        flags = _forward_fill(np.where(is_read, flags, self._latest_flags[sequence]), is_read | is_first)
        if gate.flags_whole_prompts:
            prompt_flags = np.zeros_like(self._latest_flags)
            is_prompt_end = position == self._prompt_lengths[sequence] - 1
            prompt_flags[sequence[is_prompt_end]] = flags[is_prompt_end]
            flags = np.where(is_prompt, prompt_flags[sequence], flags)
        if gate.latch:
            flags = _forward_fill(flags | self._latest_flags[sequence], flags | is_first)
        is_last = np.roll(is_first, -1)
        self._latest_flags[sequence[is_last]] = flags[is_last]
        return torch.from_numpy(flags).to(values.device)


def _forward_fill(values: Any, is_source: Bool[np.ndarray, " token"]) -> Any:
    """Return, at each index, the value at the latest source. The first index must be one."""
    return values[np.maximum.accumulate(np.arange(len(values)) * is_source)]
