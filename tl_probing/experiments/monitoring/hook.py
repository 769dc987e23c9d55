"""The read-only hook that scores tokens with a monitor."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.activations.settings import ExtractionSettings, get_recorded_position
from tl_probing.experiments.monitoring.log import MonitorLog
from tl_probing.experiments.monitoring.readings import Readings
from tl_probing.experiments.monitoring.scorer import Scorer
from tl_probing.experiments.prompt_loop import can_divide_prompts, map_prompts
from tl_probing.hooks.editing import editing
from tl_probing.hooks.token_hook import During, Hook, TokenHook
from tl_probing.lens.fingerprint.setup_guard import SetupGuard
from tl_probing.lens.hook_points.heads import resolve_heads, view_heads
from tl_probing.lens.hook_points.sites import find_sites
from tl_probing.lens.hook_points.user_hooks import has_user_hooks
from tl_probing.lens.models.interface import Model, evaluation_mode
from tl_probing.lens.passes.out_of_memory import Indices
from tl_probing.lens.passes.pass_context import PassContext
from tl_probing.lens.passes.recording import plan_recording_batches, record_sites
from tl_probing.lens.positions.selection import Position, TokenLayout
from tl_probing.lens.tokenization.tokens import Prompts, encode_prompts
from tl_probing.numerics.rows import promote_to_float32


class MonitorHook(TokenHook):
    """Adds the scores of the selected tokens to `log`."""

    def __init__(self, monitor: Scorer, pos: Position | None, during: During | None, guard: SetupGuard | None) -> None:
        extraction = ExtractionSettings.from_provenance(monitor.provenance)
        # The default position depends on each prompt: a string or a chat, with or without a reply.
        self._uses_default = pos is None and extraction.unit != "word" and extraction.is_default_pos
        if self._uses_default:
            pos = "all" if extraction.pool else -1
        elif pos is None:
            pos = get_recorded_position(monitor.provenance, None)
        super().__init__(monitor.site, pos, extraction.heads, during)
        self.log = MonitorLog(monitor)
        self.guard = guard

    def get_position(self, prompts: TokenLayout) -> Position:
        """Return the position to score in these prompts."""
        if self._uses_default and prompts.tokenized_texts:
            return get_recorded_position(self.log.monitor.provenance, prompts)
        return self.pos

    def describe_action(self) -> str:
        """Return the monitor's description, for the hook's `repr`."""
        return repr(self.log.monitor)

    def select_heads(self, rows: Float[Tensor, "row ..."]) -> Float[Tensor, "row d"]:
        """Convert tokens' activations to rows like the monitor's training rows."""
        heads = resolve_heads(self.heads, rows.shape[1:], self.site)
        return promote_to_float32(rows[:, heads].flatten(1) if heads else rows)

    @torch.no_grad()
    def process(self, tokens: Float[Tensor, "batch pos ..."], context: PassContext, point: Any) -> Tensor:
        """Score the selected tokens, and return `tokens` unchanged."""
        if self.guard and context.call.model is not None and self not in context.call.verified:
            self.guard.check_model(context.call.model)
            context.call.verified.add(self)
        # A pass over generated texts, as for their fluency, holds only tokens that were already scored.
        if (context.call.generating and context.call.has_answers) or not self.log.start_pass(context.call):
            return tokens
        by_head = view_heads(context.call.model, self.site, tokens)
        index, token_index = self.locate_tokens(by_head, context)
        if len(token_index.row):
            self.log.add_rows(context, self.select_heads(by_head[index]), token_index)
        return tokens


class MonitorHookPair(Hook):
    """The `(name, function)` pair that TransformerLens takes, with the scores that it has recorded."""

    function: MonitorHook

    @property
    def readings(self) -> Readings:
        """The scores since the hook was created or cleared. Example indices continue from one call to the next."""
        return self.function.log.build_readings()

    def clear(self) -> None:
        """Discard the recorded scores."""
        self.function.log.clear()


def scan_texts(model: Model, texts: Prompts, hook: MonitorHookPair, prepend_bos: bool | None) -> Readings:
    """Run `model` on `texts` as far as the site of `hook`, and return the hook's scores."""
    points = find_sites(model, hook.name)
    tokens = encode_prompts(model, texts, prepend_bos=prepend_bos, name="texts")

    def scan_batch(batch: Indices) -> list[None]:
        with editing(model, [hook]):
            record_sites(model, tokens.take(batch), points, lambda *_: None)
        return [None] * len(batch)

    function = hook.function
    with evaluation_mode(model):
        selection = function.select_prompt_tokens(tokens.prompts, generating=False)
        settings = {"monitors": function.log.monitor, "positions": selection}
        is_divided = can_divide_prompts(model, tokens, settings, has_opaque_state=has_user_hooks(model))
        batches = plan_recording_batches(model, tokens, points)
        map_prompts(scan_batch, tokens, batches, is_divided=is_divided)
    if is_divided:
        function.log.merge_across_ranks(tokens.prompts)
    return hook.readings
