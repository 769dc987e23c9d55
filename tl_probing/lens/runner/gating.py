"""Interventions that apply only to the tokens that a gate flags, and their reduction to ordinary interventions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NoReturn, Protocol

import numpy as np
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.hook_points.sites import find_sites, get_layer
from tl_probing.lens.models.interface import Model
from tl_probing.lens.passes.out_of_memory import AdaptiveBatchSizer
from tl_probing.lens.passes.recording import plan_recording_batches, record_sites
from tl_probing.lens.positions.selection import Selection, TokenLayout
from tl_probing.lens.runner.interventions import Intervention, InterventionWriter, Variant, locate_in_padded_batch
from tl_probing.lens.tokenization.tokens import Tokens

type TokenFlags = Bool[np.ndarray, "example pos"]


class GateState(Protocol):
    """The state of a gate for some sequences, which may grow from one pass to the next."""

    def update(
        self,
        values: Float[Tensor, "token ..."],
        sequence: Int[np.ndarray, " token"],
        position: Int[np.ndarray, " token"],
    ) -> Bool[Tensor, " token"]:
        """Return which tokens are flagged, given their activations at the gate's site.

        Each token is passed once, sorted by sequence and position. A sequence's first call has its whole prompt.
        """


class Gate(Protocol):
    """Decides from the activations at `site` which tokens an edit at that site or a later one applies to."""

    @property
    def site(self) -> str:
        """The site to read."""

    def __hash__(self) -> int:
        """Return a hash by identity: edits with one gate share its flags."""

    def start(
        self, model: Model | None, prompts: TokenLayout, examples: Int[np.ndarray, " sequence"], generating: bool = True
    ) -> GateState:
        """Return the initial state of sequences, of which sequence `i` starts with the prompt `examples[i]`."""


@dataclass(frozen=True, eq=False)
class GatedIntervention(Intervention):
    """An intervention on those tokens of `selection` that `gate` flags. It must pass through `resolve_gates`."""

    gate: Gate = field(kw_only=True)

    def restrict_to_batch(self, batch: Any, example_count: int) -> NoReturn:
        raise TypeError("This experiment does not support a ConditionalEdit. Attach it with tlp.editing instead.")

    def restrict_to_flagged(self, flags: TokenFlags) -> Intervention:
        kept = np.flatnonzero(flags[*self.selection])
        selection = self.selection.select_rows(kept)
        return Intervention(self.site, selection, lambda values, rows: self.apply(values, kept[rows]), self.parameters)


def make_gate_order_error(gate_site: str, edit_site: str) -> ValueError:
    return ValueError(
        f"A ConditionalEdit at {edit_site} requires the monitor's flags, but the pass has not reached the monitor's "
        f"site, {gate_site}. Edit that site or a later one."
    )


def resolve_gates(model: Model, tokens: Tokens, variants: Sequence[Variant]) -> Sequence[Variant]:
    """Return `variants` with each gated intervention restricted to its flagged tokens.

    An edit cannot affect its own gate's site, so the flags are known before the sweep. The model runs as far as that
    site once for each gate and each distinct list of interventions before it.
    """
    if not any(isinstance(item, GatedIntervention) for variant in variants for item in variant):
        return variants
    points = model.hook_dict
    compute_flags: Callable[..., Any] = cache(partial(_compute_flags, model, tokens))
    require_order = cache(partial(_require_order, model, tokens))

    @cache
    def restrict(item: GatedIntervention, upstream: tuple[Intervention, ...]) -> Intervention:
        require_order(item.gate.site, item.site)
        return item.restrict_to_flagged(compute_flags(item.gate, upstream))

    def resolve(variant: Variant, item: Intervention) -> Intervention:
        if not isinstance(item, GatedIntervention):
            return item
        gate_point = points.get(item.gate.site)
        first = next(index for index, other in enumerate(variant) if getattr(other, "gate", None) is item.gate)
        # At its own site, a gate reads after the hooks that precede its first edit in the list.
        upstream = [
            other
            for index, other in enumerate(variant)
            if getattr(other, "gate", None) is not item.gate
            and not is_in_later_layer(other.site, item.gate.site)
            and (index < first or points.get(other.site) is not gate_point)
        ]
        return restrict(item, tuple(resolve(upstream, other) for other in upstream))

    return [[resolve(variant, item) for item in variant] for variant in variants]


def is_in_later_layer(site: str, other_site: str) -> bool:
    layer, other_layer = get_layer(site), get_layer(other_site)
    return layer is not None and other_layer is not None and layer > other_layer


def _require_order(model: Model, tokens: Tokens, gate_site: str, edit_site: str) -> None:
    if is_in_later_layer(edit_site, gate_site):
        return
    points = find_sites(model, [gate_site, edit_site])
    if points[gate_site] is not points[edit_site]:
        fired_sites: list[str] = []
        record_sites(model, tokens.take(np.arange(1)), points, lambda site, _: fired_sites.append(site))
        if fired_sites[0] != gate_site:
            raise make_gate_order_error(gate_site, edit_site)


def _compute_flags(model: Model, tokens: Tokens, gate: Gate, upstream: Sequence[Intervention]) -> TokenFlags:
    points = find_sites(model, gate.site)
    writer = InterventionWriter(model, model.hook_dict)
    flags = np.zeros((len(tokens), tokens.lengths.max()), dtype=bool)

    def flag_batch(batch: Int[np.ndarray, " batch"]) -> None:
        subset = tokens.take(batch)
        attention_mask = np.arange(subset.lengths.max()) < subset.lengths[:, None]
        every_token = Selection(*attention_mask.nonzero())
        state = gate.start(model, tokens.prompts, batch, generating=False)
        located = locate_in_padded_batch(upstream, batch, len(tokens))

        def store_flags(_: str, values: Tensor) -> None:
            flags[batch[every_token.example], every_token.position] = state.update(values, *every_token).cpu().numpy()

        with HookScope() as scope:
            writer.attach_hooks(scope, located, attention_mask.shape)
            record_sites(model, subset, points, store_flags, every_token)

    sizer = AdaptiveBatchSizer()
    for batch in plan_recording_batches(model, tokens, points):
        list(sizer.run_in_batches(batch, flag_batch, int(tokens.lengths[batch].max())))
    return flags
