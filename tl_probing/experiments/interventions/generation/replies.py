"""The reply of every variant to every prompt, computed in blocks that can be distributed, checkpointed and split."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from tl_probing.artifacts.digest import compute_digest
from tl_probing.artifacts.distributed import (
    create_progress_bar,
    get_world_size,
    is_main_process,
    map_across_ranks,
    run_on_main_rank,
)
from tl_probing.artifacts.store import StorePath
from tl_probing.experiments.interventions.generation.generate import find_required_points, is_sampled, list_hook_sites
from tl_probing.experiments.interventions.hook_lists import dry_run
from tl_probing.hooks.adapter import EditHook
from tl_probing.hooks.editing import AnyHook, editing
from tl_probing.lens.decoding.decoder import Decoder, Replies
from tl_probing.lens.decoding.gates import expand_gates
from tl_probing.lens.decoding.reply_loss import compute_reply_loss
from tl_probing.lens.decoding.row_hooks import combine_row_hooks
from tl_probing.lens.decoding.sequences import DecodedVariant
from tl_probing.lens.hook_points.user_hooks import has_user_hooks
from tl_probing.lens.models.interface import Model
from tl_probing.lens.optimizations import OPAQUE_HOOKS_REASON, describe_use, disable_optimizations
from tl_probing.lens.passes.batching import get_default_batch_tokens
from tl_probing.lens.passes.generation import generate_tokens, plan_generation_batches
from tl_probing.lens.passes.out_of_memory import AdaptiveBatchSizer, Indices
from tl_probing.lens.passes.token_hooks import bypass_token_hooks
from tl_probing.lens.runner.interventions import Intervention
from tl_probing.lens.runner.runner import open_runner
from tl_probing.lens.runner.signature import build_runner_job
from tl_probing.lens.tokenization.tokens import Tokens

# The keys are "replies", "ids" and "loss". A reply's index is `variant * prompt count + example`.
type BlockResult = dict[str, Tensor]

# An interrupted run loses its current block. Smaller blocks would leave forward passes half empty.
_MIN_STORED_BLOCK_COUNT = 8
_MIN_STORED_BLOCK_SIZE = 64


class ReplyGenerator:
    """Generates a reply to each of `prompts` under each of `variants`. Use it within `evaluation_mode`.

    Args:
        model: A causal model.
        prompts: The prompts.
        variants: Lists of hooks. An empty list is the unedited model.
        options: The keyword arguments of `model.generate`.
        seed: The random seed of sampling.
        memory: The approximate limit on working memory in bytes, or None for the default.

    Raises:
        ValueError: If a hook selects no token, or its edit does not fit its site.
    """

    def __init__(
        self,
        model: Model,
        prompts: Tokens,
        variants: Sequence[Sequence[EditHook]],
        options: Mapping[str, Any],
        seed: int,
        memory: int | None,
    ) -> None:
        self._model = model
        self._prompts = prompts
        self._variants = variants
        self._options = options
        self._seed = seed if is_sampled(options) else None
        sites_by_variant = [[*list_hook_sites(hook) for hook in hooks] for hooks in variants]
        self._sites = list(dict.fromkeys([*sites for sites in sites_by_variant]))
        self._has_user_hooks = has_user_hooks(model)
        self._decoder = Decoder(model, prompts, options, self._seed, memory)
        self._shapes = get_site_shapes(model, prompts, self._sites)
        # One generated token represents them all in the dry run and in a store's signature.
        tokens = prompts.append_continuations([[0]] * len(prompts))
        self._interventions = [[_to_intervention(hook, tokens) for hook in hooks] for hooks in variants]
        dry_run((*variant for variant in self._interventions), self._shapes)
        self._is_packable = np.array([not self._decoder.find_obstacle(sites) for sites in sites_by_variant])
        self._is_gated = np.array([any(hook.gate is not None for hook in hooks) for hooks in variants])
        self._sizer = AdaptiveBatchSizer()

    @property
    def path(self) -> str:
        """How replies are generated, for a result's provenance."""
        obstacle = self._decoder.find_obstacle(self._sites)
        return f"plain: {obstacle}" if obstacle else "packed"

    @property
    def optimizations(self) -> dict[str, str]:
        """For a result's provenance: each optimization's name, with "used" or the reason why it was not."""
        obstacle = None
        if not (self._is_packable | (~self._is_gated & self._can_batch_variants)).all():
            obstacle = OPAQUE_HOOKS_REASON if self._has_user_hooks else self._decoder.find_obstacle(self._sites)
        return self._decoder.describe_optimizations(self._sites) | {"batched_variants": describe_use(obstacle)}

    def describe_options(self) -> dict[str, Any]:
        """For a result's provenance: the decoding options."""
        names = (name for name in self._options if name not in ("use_past_kv_cache", "verbose"))
        return {name: np.asarray(self._options[name]).tolist() for name in names}

    @property
    def _can_batch_variants(self) -> bool:
        # A user's hook may assume that no prompt occurs twice in a batch.
        return self._decoder.allows_optimizations and not self._has_user_hooks

    def generate_all(self, store: StorePath = None, progress: bool = False) -> Replies:
        """Return the replies, ordered by variant and then by prompt. Those that `store` holds are not generated."""
        reply_count = len(self._variants) * len(self._prompts)
        replies = Replies(np.full((reply_count, self._options["max_new_tokens"]), -1), np.zeros(reply_count))
        is_missing = np.ones(reply_count, dtype=bool)
        settings = {"prompts": [self._prompts], "edits": self._interventions, "options": (self._seed, self._options)}
        job = build_runner_job(self._model, settings, lambda: self._shapes, self._run_self_test, np.arange(1))

        def record_results(results: Sequence[BlockResult]) -> None:
            for result in results:
                indices = result["replies"].numpy()
                replies.ids[indices], replies.loss[indices] = result["ids"].numpy(), result["loss"].numpy()
                is_missing[indices] = False
                progress_bar.update(len(indices))

        with (
            nullcontext() if self._decoder.allows_optimizations else disable_optimizations(),
            job.verify_and_open_store(store) as opened_store,
            create_progress_bar("Generating", reply_count, "reply", progress) as progress_bar,
        ):
            if opened_store:
                record_results(run_on_main_rank(opened_store.read_tensors))
            # Free memory differs between processes, so one plans for all.
            plan_blocks = partial(self._plan_blocks, np.flatnonzero(is_missing), get_world_size(), store is not None)
            blocks = run_on_main_rank(plan_blocks)
            for _, results in map_across_ranks(blocks, self._compute_block):
                if opened_store and is_main_process():
                    for result in results:
                        opened_store.add_shard(compute_digest(result["replies"])[:16], result)
                record_results(results)
        return replies

    def generate_unedited(self, examples: Int[np.ndarray, " reply"]) -> Replies:
        """Return the first variant's replies to a few sorted `examples`, in this process."""
        results = self._compute_block(examples)
        order = torch.cat([result["replies"] for result in results]).argsort()
        return Replies(*(torch.cat([result[name] for result in results])[order].numpy() for name in Replies._fields))

    def compute_loss(self, examples: Int[np.ndarray, " reply"], replies: Sequence[list[int]]) -> np.ndarray:
        """Return the unedited model's loss on one reply to each of the distinct `examples`."""

        def compute_batch(indices: Indices) -> np.ndarray:
            batch_replies = [replies[index] for index in indices]
            return compute_reply_loss(
                self._decoder.unembedder,
                self._prompts,
                examples[indices],
                batch_replies,
                allow_padding=not self._has_user_hooks,
            )

        batches = AdaptiveBatchSizer().run_in_batches(np.arange(len(examples)), compute_batch)
        return np.concatenate([losses for _, losses in batches])

    def _run_self_test(self, examples: Int[np.ndarray, " example"]) -> list[Tensor]:
        """Return the loss on a fixed reply, which reveals the hooks on the model."""
        reply = [1, 2][: self._options["max_new_tokens"]]
        return [torch.from_numpy(self.compute_loss(examples, [reply] * len(examples)))]

    def _plan_blocks(self, replies: Indices, world_size: int, has_store: bool) -> list[Indices]:
        """Divide replies into blocks of few, similar prompts, since the replies to one prompt share the most."""
        prompts = self._prompts
        suffix_lengths = [
            (prompts.lengths[item.selection.example] - item.selection.position).max(initial=0)
            for variant in self._interventions
            for item in variant
        ]
        # A gate reads every token of a prompt.
        edited_length = prompts.lengths.max() if self._is_gated.any() else max(suffix_lengths, default=0)
        block_size = self._decoder.get_reply_limit(int(edited_length))
        if has_store:
            block_size = min(block_size, max(_MIN_STORED_BLOCK_SIZE, len(replies) // _MIN_STORED_BLOCK_COUNT))
        block_count = min(len(replies), math.ceil(len(replies) / block_size / world_size) * world_size)
        prompt_ranks = np.argsort(sorted(range(len(prompts)), key=prompts.ids.__getitem__))
        order = np.argsort(prompt_ranks[replies % len(prompts)], kind="stable")
        return np.array_split(replies[order], block_count) if block_count else []

    def _compute_block(self, block: Indices) -> list[BlockResult]:
        """Return one result for each part of `block` that fits in memory."""
        parts = []
        is_packable = self._is_packable[block // len(self._prompts)]
        invalid = []
        for part, (replies, is_valid) in self._sizer.run_in_batches(block[is_packable], self._decode_packed):
            part = np.sort(part)
            parts.append((part[is_valid], Replies(replies.ids[is_valid], replies.loss[is_valid])))
            invalid.append(part[~is_valid])
        remaining = np.sort(np.concatenate([block[~is_packable], *invalid]))
        # Each group is one variant, or -1 for all that can share calls of `model.generate`.
        groups = remaining // len(self._prompts)
        groups[~self._is_gated[groups] & self._can_batch_variants] = -1
        for group in np.unique(groups):
            members = remaining[groups == group]
            tokens = self._prompts.take(members % len(self._prompts))
            max_tokens, allow_padding = get_default_batch_tokens(self._model), not self._has_user_hooks
            for batch in plan_generation_batches(
                self._model, tokens, max_tokens, self._options, allow_padding=allow_padding
            ):
                parts += self._sizer.run_in_batches(members[batch], partial(self._generate_plain, group < 0))
        arrays = ({"replies": indices, **replies._asdict()} for indices, replies in parts if len(indices))
        return [{name: torch.from_numpy(array) for name, array in result.items()} for result in arrays]

    def _decode_packed(self, replies: Indices) -> tuple[Replies, np.ndarray]:
        """Decode `replies` in sorted order."""
        variant_indices, examples = np.divmod(np.sort(replies), len(self._prompts))
        batch = np.unique(examples)
        tokens = self._decoder.tokens
        variants = []
        for index in np.unique(variant_indices).tolist():
            hooks, variant_examples = self._variants[index], examples[variant_indices == index]
            gated = [_to_intervention(hook, tokens) for hook in hooks]
            interventions = expand_gates(self._model, tokens, variant_examples, gated)
            variants.append(
                DecodedVariant(
                    [item.restrict_to_batch(batch, len(tokens)) for item in interventions],
                    np.searchsorted(batch, variant_examples),
                    varies_by_token=self._is_gated[index] or any(hook.varies_by_token for hook in hooks),
                    requires_whole_prompts=self._is_gated[index],
                )
            )
        return self._decoder.decode(batch, variants)

    def _generate_plain(self, is_batched: bool, replies: Indices) -> Replies:
        """Generate sorted `replies` with `model.generate`. Unless `is_batched`, they are those of one variant."""
        model = self._model
        variant_indices, examples = np.divmod(replies, len(self._prompts))
        variants, starts, counts = np.unique(variant_indices, return_index=True, return_counts=True)
        row_slices = [slice(start, start + count) for start, count in zip(starts, counts, strict=True)]
        located = [
            (rows, hook) for index, rows in zip(variants, row_slices, strict=True) for hook in self._variants[index]
        ]
        hooks: list[AnyHook] = [(hook.site, hook) for _, hook in located]
        if is_batched:
            parts_by_site = defaultdict(list)
            for rows, hook in located:
                parts_by_site[hook.site].append((rows, hook.bind(model)))
            hooks = [(site, combine_row_hooks(parts)) for site, parts in parts_by_site.items()]
        required_points = find_required_points(model, self._prompts, [hook for _, hook in located])
        with editing(model, hooks):
            new_ids = generate_tokens(model, self._prompts.take(examples), self._options, required_points, self._seed)
        ids = np.array([row + [-1] * (self._options["max_new_tokens"] - len(row)) for row in new_ids])
        return Replies(ids, np.concatenate([self.compute_loss(examples[rows], new_ids[rows]) for rows in row_slices]))


def get_site_shapes(model: Model, prompts: Tokens, sites: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Return one token's activation shape at each site."""
    # An attached edit of generated tokens would raise an error in this pass, and a monitor would record it.
    with open_runner(model, sites) as runner, bypass_token_hooks():
        return runner.get_site_shapes(prompts)


def _to_intervention(hook: EditHook, tokens: Tokens) -> Intervention:
    """Return the edit that `hook` makes in generation. The tokens after each prompt stand for generated ones."""
    selection = hook.select_prompt_tokens(tokens.prompts, generating=True)
    during = hook.resolve_during(selection, len(tokens), generating=True, has_answers=False)
    return hook.replace(during=during).to_intervention(tokens, selection)
