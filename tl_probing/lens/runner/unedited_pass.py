"""The pass over prompts with no variant's edits, and what later work needs from it."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.lens.hook_points.heads import view_heads
from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.hook_points.sites import make_never_fired_error, require_vector_per_token, view_by_position
from tl_probing.lens.passes.forward import run_forward
from tl_probing.lens.passes.prefix_sharing import NonFiniteActivation, TreePass, plan_tree_pass, require_finite
from tl_probing.lens.passes.recording import can_share_sites
from tl_probing.lens.runner.replay import Replay, ReplayMode
from tl_probing.lens.runner.unembedding import Unembedder
from tl_probing.lens.tokenization.tokens import Tokens


class UneditedPass:
    """Runs `tokens` on construction, as a prefix tree where that is valid and faster.

    Attributes:
        token_index: The index of each `[example, position]` among the tokens that ran.
        final_states: Their final states.
        activations: Their activations at `cached_sites`.
        replay: The record for variants, unless `replay_mode` is None.
    """

    token_index: Int[np.ndarray, "example pos"]
    final_states: Float[Tensor, "token _"]
    activations: dict[str, Float[Tensor, "token ..."]]
    replay: Replay | None

    def __init__(
        self,
        unembedder: Unembedder,
        replay_mode: ReplayMode | None,
        tokens: Tokens,
        cached_sites: Sequence[str],
        *,
        may_share_prefixes: bool,
    ) -> None:
        self.unembedder = unembedder
        may_share_prefixes = may_share_prefixes and can_share_sites(cached_sites)
        if may_share_prefixes and (tree_pass := plan_tree_pass(unembedder.model, tokens)):
            with suppress(NonFiniteActivation):
                self._run_model(replay_mode, tokens, cached_sites, tree_pass)
                return
        self._run_model(replay_mode, tokens, cached_sites, None)

    def _run_model(
        self, replay_mode: ReplayMode | None, tokens: Tokens, cached_sites: Sequence[str], tree_pass: TreePass | None
    ) -> None:
        model, points = self.unembedder.model, self.unembedder.points
        shape = tree_pass.tree.shape if tree_pass else (len(tokens), int(tokens.lengths.max()))
        self.token_index = tree_pass.tree.node_index if tree_pass else np.arange(np.prod(shape)).reshape(shape)
        self.activations = {}

        def cache_activation(site: str, activation: Tensor) -> None:
            activation = view_by_position(activation, site, points[site])
            require_vector_per_token(activation, site, shape)
            by_head = view_heads(model, site, activation)
            self.activations[site] = by_head.clone(memory_format=torch.contiguous_format).flatten(0, 1)

        padded_pass = nullcontext(partial(run_forward, model, tokens))
        with (
            HookScope() as scope,
            tree_pass.attach(keeps_keys=bool(replay_mode)) if tree_pass else padded_pass as forward,
        ):
            self.replay = Replay(model, points, scope, tokens, replay_mode, tree_pass) if replay_mode else None
            for site in cached_sites:
                scope.add_hook(points[site], partial(cache_activation, site))
            self.final_states = self.unembedder.compute_final_states(forward).flatten(0, 1)
            if tree_pass:
                require_finite(self.final_states)
        if unfired_sites := [site for site in cached_sites if site not in self.activations]:
            raise make_never_fired_error(unfired_sites)
