"""Recording activations in a forward pass that stops at the last requested site."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.lens.hook_points.heads import view_heads
from tl_probing.lens.hook_points.hook_scope import HookScope, StopPass
from tl_probing.lens.hook_points.resid_mid import attach_order_check
from tl_probing.lens.hook_points.sites import (
    is_packable,
    make_never_fired_error,
    require_vector_per_token,
    view_by_position,
)
from tl_probing.lens.models.interface import Model
from tl_probing.lens.optimizations import describe_use
from tl_probing.lens.passes.batching import get_default_batch_tokens, plan_batches
from tl_probing.lens.passes.forward import run_forward
from tl_probing.lens.passes.prefix_sharing import (
    NonFiniteActivation,
    describe_sharing,
    plan_tree_pass,
    regroup_by_prefix,
    require_finite,
)
from tl_probing.lens.passes.token_hooks import find_packable_hooks
from tl_probing.lens.positions.selection import Selection
from tl_probing.lens.tokenization.tokens import Tokens
from tl_probing.numerics.transfer import copy_to_device


def plan_recording_batches(
    model: Model, tokens: Tokens, points: Mapping[str, Any], max_tokens: int | None = None
) -> list[Int[np.ndarray, " batch"]]:
    """Return batches for `record_sites`, in which prompts with a common prefix are together."""
    # A hand-written hook does not account for padding, so batches are unpadded if one is attached.
    allow_padding = find_packable_hooks(model) is not None
    batch_tokens = max_tokens or get_default_batch_tokens(model)

    def plan_padded(examples: Int[np.ndarray, " example"]) -> list[np.ndarray]:
        batches = plan_batches(model, tokens.take(examples), batch_tokens, allow_padding=allow_padding)
        return [examples[batch] for batch in batches]

    if not can_share_sites(points):
        return plan_padded(np.arange(len(tokens)))
    return regroup_by_prefix(model, [tokens], plan_padded, max_tokens)


def describe_recording(
    model: Model, tokens: Tokens, points: Mapping[str, Any], batches: Sequence[np.ndarray]
) -> dict[str, str]:
    """Return `provenance["optimizations"]` for recording `points` in `batches`."""
    if not can_share_sites(points):
        return {"prefix_sharing": describe_use("a site is not a vector for each distinct token")}
    return {"prefix_sharing": describe_sharing(model, [tokens], batches)}


def can_share_sites(sites: Iterable[str]) -> bool:
    """Return whether a pass over a prefix tree has one vector for each distinct token at all `sites`."""
    return all(is_packable(site) or site == "hook_embed" or site.startswith("ln_final.") for site in sites)


def record_sites(
    model: Model,
    batch: Tokens,
    points: Mapping[str, Any],
    callback: Callable[[str, Float[Tensor, "..."]], None],
    selection: Selection | None = None,
    *,
    may_repeat: bool = False,
) -> None:
    """Call `callback(site, activation)` as each site fires, and stop the pass after the last one.

    The activation is `[batch, pos, ...]` or, with `selection`, has a row for each selected token. A prefix that
    prompts share runs once, where that is valid and faster.

    With `may_repeat`, a site's callback may be called again with corrected values, and no site waits for the device.
    """
    pending_points = dict(points)

    def run_pass(forward: Callable[[], object], shape: tuple[int, int], select: Callable[[Tensor], Tensor]) -> None:
        def record_activation(site: str, activation: Tensor) -> None:
            # A HookedTransformer calls its first norm three times per block.
            if site not in pending_points:
                return
            activation = view_by_position(activation, site, pending_points[site])
            require_vector_per_token(activation, site, shape)
            callback(site, select(view_heads(model, site, activation)))
            del pending_points[site]
            if not pending_points:
                raise StopPass

        with HookScope() as scope, suppress(StopPass):
            for site, point in pending_points.items():
                attach_order_check(scope, model, site, point)
                scope.add_hook(point, partial(record_activation, site))
            forward()
        if pending_points:
            raise make_never_fired_error(list(pending_points))

    if can_share_sites(points) and (tree_pass := plan_tree_pass(model, batch)):
        node_index = tree_pass.tree.node_index
        nodes = node_index if selection is None else node_index[selection.example, selection.position]

        gather_nodes = _make_gather(nodes)
        extremes: list[Tensor] = []

        def select_nodes(activation: Tensor) -> Tensor:
            extremes.extend(activation.aminmax())
            if not may_repeat or len(pending_points) == 1:
                require_finite(torch.stack([extreme.to(activation.device) for extreme in extremes]))
                extremes.clear()
            return gather_nodes(activation.flatten(0, 1))

        with suppress(NonFiniteActivation), tree_pass.attach() as forward:
            run_pass(forward, tree_pass.tree.shape, select_nodes)
            return
        if may_repeat:
            pending_points.update(points)
    gather_tokens = _make_gather(*selection or ())
    run_pass(partial(run_forward, model, batch), (len(batch), int(batch.lengths.max())), gather_tokens)


def _make_gather(*index: np.ndarray) -> Callable[[Tensor], Tensor]:
    """Return a function that indexes a tensor's first axes. `index` is copied to each device once."""

    @cache
    def get_index(device: torch.device) -> tuple[Tensor, ...]:
        return tuple(copy_to_device(torch.tensor(axis, device="cpu"), device) for axis in index)

    return lambda activation: activation[get_index(activation.device)]
