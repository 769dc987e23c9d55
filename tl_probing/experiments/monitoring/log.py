"""The scores that a monitor's hook accumulates across passes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.artifacts.distributed import run_on_all_ranks
from tl_probing.experiments.monitoring.readings import Readings
from tl_probing.experiments.monitoring.scorer import Scorer, ScoreStream
from tl_probing.hooks.token_hook import NEW_TOKEN, TokenIndex
from tl_probing.lens.passes.call_stack import get_generation_state
from tl_probing.lens.passes.pass_context import CallContext, PassContext
from tl_probing.lens.positions.selection import TokenLayout
from tl_probing.lens.positions.tokenized_text import TokenizedText, decode_with_spans
from tl_probing.numerics.transfer import copy_to_host


@dataclass
class _Example:
    """`prompt` is None if the model was given embeddings, or the continuation of a cached text."""

    prompt: TokenizedText | None
    prompt_length: int
    generated_ids: list[int]

    @classmethod
    def from_prompts(cls, prompts: TokenLayout, example: int, generated_ids: list[int]) -> _Example:
        tokenized_text = prompts.tokenized_texts[example] if prompts.tokenized_texts else None
        return cls(tokenized_text, int(prompts.lengths[example]), generated_ids)


@dataclass
class _CallState:
    """One forward or generate call.

    Attributes:
        offset: The index in the log of the first of the user's prompts.
        stream: The running scores of the call's texts.
        newest_ids: The generated tokens of the current pass.
        finished: The examples, by their index in the log, whose generation has ended.
        is_scored: Whether the current pass has been scored.
    """

    offset: int
    stream: ScoreStream
    newest_ids: Tensor | None = None
    finished: list[int] = field(default_factory=list)
    is_scored: bool = False


class _ScoredRows(NamedTuple):
    example: Int[np.ndarray, " row"]
    position: Int[np.ndarray, " row"]
    measured: Float[Tensor, "row 2"]


def _concatenate_rows(parts: list[_ScoredRows]) -> _ScoredRows:
    """Join `parts`, with their scores on the CPU."""
    empty = _ScoredRows(np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int64), torch.zeros(0, 2, device="cpu"))
    examples, positions, measured = zip(empty, *parts, strict=True)
    return _ScoredRows(np.concatenate(examples), np.concatenate(positions), torch.cat(copy_to_host(measured)))


class MonitorLog:
    """Scores each token once, however often it is run, and leaves the scores on their device until they are read."""

    def __init__(self, monitor: Scorer) -> None:
        self.monitor = monitor
        self.clear()

    def clear(self) -> None:
        """Discard all scores and examples."""
        self._examples: dict[int, _Example] = {}
        self._scored: list[_ScoredRows] = []
        self._example_count = 0
        self._last_batch = np.zeros(0, dtype=np.int64)
        # Weak keys tie each record to the call that it describes, and keep no model alive.
        self._offsets: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._calls: WeakKeyDictionary[CallContext, _CallState] = WeakKeyDictionary()

    def start_pass(self, call: CallContext) -> bool:
        """Register the running pass, and return whether it is still to be scored: some sites fire several times."""
        if call not in self._calls:
            self._calls[call] = self._start_call(call)
        state = self._calls[call]
        if call.generating:
            newest_ids, is_finished = get_generation_state()
            if newest_ids is not None and newest_ids is not state.newest_ids:
                state.newest_ids = newest_ids
                state.is_scored = False
                examples, is_active = state.offset + call.batch, ~is_finished.cpu().numpy()
                state.finished = examples[~is_active].tolist()
                for example, token in zip(
                    examples[is_active], newest_ids.cpu().numpy()[is_active].tolist(), strict=True
                ):
                    self._examples[example].generated_ids.append(token)
        return not state.is_scored

    def add_rows(self, context: PassContext, rows: Float[Tensor, "row d"], token_index: TokenIndex) -> None:
        """Score those of the selected rows that are new in this pass."""
        state = self._calls[context.call]
        state.is_scored = True
        examples = state.offset + token_index.example
        if state.newest_ids is None:
            if context.first_column and state.stream.reads_earlier_tokens:
                raise ValueError(
                    "This monitor pools over a text's tokens, but some are in a KV cache that it has not read. "
                    "Run the whole text, or use generate."
                )
            # Answer tokens that a metric appended are not part of the text.
            is_new = token_index.row != NEW_TOKEN
            positions = token_index.selection.position[token_index.row[is_new]]
        else:
            # Without the KV cache the whole text is run again, and only each example's last row is new.
            is_last = np.diff(examples, append=-1) != 0
            is_new = (token_index.row == NEW_TOKEN) & is_last & ~np.isin(examples, state.finished)
            records = [self._examples[example] for example in examples[is_new]]
            positions = np.array([record.prompt_length + len(record.generated_ids) - 1 for record in records])
        if is_new.any():
            measured = state.stream.measure(rows if is_new.all() else rows[is_new], examples[is_new])
            self._scored.append(_ScoredRows(examples[is_new], positions, measured))

    def build_readings(self) -> Readings:
        """Decode the logged examples, and return their scores as a table."""
        if not self._examples:
            raise ValueError(
                "This hook has scored no tokens yet. Pass it to run_with_hooks, hooks, tlp.editing or tlp.generate, "
                f"in a pass that reaches {self.monitor.site}."
            )
        rows = _concatenate_rows(self._scored)
        order = np.lexsort((rows.position, rows.example))
        examples, positions = rows.example[order], rows.position[order]
        bounds = examples.searchsorted(np.arange(self._example_count + 1))
        texts = [""] * self._example_count
        spans = np.zeros((len(order), 2), dtype=np.int64)
        is_generated = np.zeros(len(order), dtype=bool)
        for example, record in self._examples.items():
            tokens = slice(bounds[example], bounds[example + 1])
            is_generated[tokens] = positions[tokens] >= record.prompt_length
            if record.prompt:
                texts[example], all_spans = decode_with_spans(record.prompt, record.generated_ids)
                spans[tokens] = all_spans[positions[tokens]]
        starts, ends = spans.T
        token_texts = [texts[example][start:end] for example, start, end in zip(examples, starts, ends, strict=True)]
        table = pd.DataFrame(
            {"example": examples, "position": positions, "text": token_texts, "generated": is_generated}
        )
        table = table.join(self.monitor.judge(rows.measured.numpy()[order])).assign(start=starts, end=ends)
        return Readings(table, texts, repr(self.monitor))

    def merge_across_ranks(self, prompts: TokenLayout) -> None:
        """Give every process the scores of all `prompts`, of which each process has run some."""
        offset = self._register_prompts(prompts)
        # Offsets are local: earlier calls may have been made by this process alone.
        generated_ids = {
            example - offset: record.generated_ids for example, record in self._examples.items() if example >= offset
        }
        local_rows = _concatenate_rows([rows for rows in self._scored if rows.example[0] >= offset])
        self._scored = [rows for rows in self._scored if rows.example[0] < offset]
        message = (generated_ids, local_rows._replace(example=local_rows.example - offset))
        for ids_by_example, rows in run_on_all_ranks(lambda: message):
            for example, ids in ids_by_example.items():
                self._examples[offset + example] = _Example.from_prompts(prompts, example, ids)
            if len(rows.example):
                self._scored.append(rows._replace(example=rows.example + offset))

    def _register_prompts(self, prompts: TokenLayout) -> int:
        """Return the index in the log of the first of `prompts`."""
        if prompts not in self._offsets:
            self._offsets[prompts] = self._example_count
            self._example_count += len(prompts.lengths)
        return self._offsets[prompts]

    def _start_call(self, call: CallContext) -> _CallState:
        offset = self._register_prompts(call.prompts)
        examples = offset + call.batch
        if call.generating and np.isin(examples, self._last_batch).any():
            # This repeats a batch that ran out of memory. The rest of that batch is repeated too.
            self._scored = [rows for rows in self._scored if not np.isin(rows.example, self._last_batch).any()]
            for example in self._last_batch.tolist():
                del self._examples[example]
        self._last_batch = examples
        for example in call.batch.tolist():
            self._examples[offset + example] = _Example.from_prompts(call.prompts, example, [])
        return _CallState(offset, ScoreStream(self.monitor))
