"""The runner's entry point: batching within a memory limit, and distribution across processes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from tqdm.auto import tqdm

from tl_probing.artifacts.distributed import (
    create_progress_bar,
    map_across_ranks,
    run_on_main_rank,
    split_batches_across_ranks,
)
from tl_probing.artifacts.encoding import collect_tensors
from tl_probing.artifacts.store import StorePath
from tl_probing.lens.hook_points.sites import get_layer, is_packable, require_editable
from tl_probing.lens.hook_points.user_hooks import has_user_hooks
from tl_probing.lens.models.interface import Model, evaluation_mode, get_input_device, is_causal, require_model
from tl_probing.lens.models.rope import group_by_rope_frequencies
from tl_probing.lens.optimizations import describe_use, disable_optimizations
from tl_probing.lens.passes.batching import can_pad, get_default_batch_tokens, plan_batches
from tl_probing.lens.passes.out_of_memory import AdaptiveBatchSizer
from tl_probing.lens.passes.prefix_sharing import (
    count_pass_tokens,
    describe_sharing,
    find_sharing_obstacle,
    regroup_by_prefix,
)
from tl_probing.lens.passes.prefix_tree import PrefixTree
from tl_probing.lens.passes.recording import can_share_sites, record_sites
from tl_probing.lens.passes.token_hooks import bypass_token_hooks, get_token_keys
from tl_probing.lens.runner.batch_run import BatchRun
from tl_probing.lens.runner.capabilities import get_capabilities
from tl_probing.lens.runner.gating import resolve_gates
from tl_probing.lens.runner.interventions import Variant
from tl_probing.lens.runner.readout import Batch, FullLogitsReadout, Readouts, get_batch_columns
from tl_probing.lens.runner.replay import ReplayMode
from tl_probing.lens.runner.signature import build_runner_job
from tl_probing.lens.runner.sweep import StartedBatch, Sweep
from tl_probing.lens.runner.unedited_pass import UneditedPass
from tl_probing.lens.runner.unembedding import Unembedder
from tl_probing.lens.tokenization.common_prefix import count_common_prefix
from tl_probing.lens.tokenization.tokens import Tokens

_DEFAULT_MEMORY = 2 << 30


class Runner:
    """Scores variants of prompts. Create one with `open_runner`."""

    def __init__(self, model: Model, sites: Sequence[str], memory: int | None, progress: bool) -> None:
        self.model = model
        self.sites = list(sites)
        self._show_progress = progress
        self._memory = get_default_memory(model) if memory is None else memory
        points = model.hook_dict
        for site in self.sites:
            require_editable(model, site, points.get(site))
        self._capabilities = get_capabilities(model, points)
        edits_logits = any("unembed" in site for site in sites)
        self._unembedder = Unembedder(model, points, self._capabilities.uses_model_logits or edits_logits)
        self._replay_mode = None if edits_logits else self._capabilities.replay_mode
        self._may_share_prefixes = self._replay_mode is ReplayMode.PACKED
        self._prefix_sharing = describe_use("no prompts were run")

    @property
    def allows_optimizations(self) -> bool:
        return self._capabilities.allows_optimizations

    @property
    def path(self) -> str:
        """How variants are run, for a result's provenance."""
        if self._capabilities.replay_mode is not ReplayMode.PACKED:
            return f"plain: {self._capabilities.reason}"
        unpackable = [site for site in self.sites if not is_packable(site)]
        return f"plain at {', '.join(unpackable)}" if unpackable else "packed"

    @property
    def optimizations(self) -> dict[str, str]:
        """For a result's provenance: each optimization's name, with "used" or the reason why it was not."""
        obstacle = self._capabilities.reason or f"the variants edit {', '.join(self.sites)}"
        can_replay = self._replay_mode is not None and (not self.sites or any(map(is_packable, self.sites)))
        is_used = {
            "packed_variants": can_replay and self._replay_mode is ReplayMode.PACKED,
            "batched_variants": can_replay,
            "partial_unembedding": not self._unembedder.uses_model_logits,
        }
        return {
            "prefix_sharing": self._prefix_sharing if self._may_share_prefixes else describe_use(obstacle),
            **{name: describe_use(None if value else obstacle) for name, value in is_used.items()},
            "fused_kernels": describe_use(None if self.allows_optimizations else obstacle),
        }

    def get_common_prefix_lengths(self, first: Tokens, second: Tokens) -> Int[np.ndarray, " example"]:
        """Return how many leading tokens of each pair of prompts are known to have equal activations."""
        if self._replay_mode is None or not is_causal(self.model):
            return np.zeros(len(first), dtype=np.int64)
        keys = (get_token_keys(tokens, self._capabilities.standing_edits) for tokens in (first, second))
        lengths = np.array(list(map(count_common_prefix, *keys, strict=True)))
        frequencies = group_by_rope_frequencies(self.model, np.stack([first.lengths, second.lengths]))
        return np.where(frequencies[0] == frequencies[1], lengths, 0)

    def get_site_shapes(self, tokens: Tokens) -> dict[str, tuple[int, ...]]:
        """Return one token's activation shape at each site. Raise an error if a site's hook never fires."""
        shapes = self._capabilities.shapes
        points = {site: self._unembedder.points[site] for site in self.sites if site not in shapes}

        def record_shapes(sample: Tokens) -> None:
            record_sites(
                self.model, sample, points, lambda site, values: shapes.update({site: tuple(values.shape[2:])})
            )

        if points and self._capabilities.has_hooks:
            # The user's hooks may require complete prompts.
            first_batch = self._plan_batches([tokens])[0]
            next(AdaptiveBatchSizer().run_in_batches(first_batch, lambda batch: record_shapes(tokens.take(batch))))
        elif points:
            with bypass_token_hooks():
                record_shapes(Tokens([tokens.ids[0][:2]], tokens.has_bos[:1]))
        return {site: shapes[site] for site in self.sites}

    def _plan_batches(self, prompts: Sequence[Tokens], needs_whole_batch: bool = False) -> list[Batch]:
        """Return batches of example indices that are valid for every set of `prompts`."""
        lengths = np.stack([tokens.lengths for tokens in prompts])
        may_pad = not self._capabilities.has_hooks and can_pad(self.model, lengths)
        keys = group_by_rope_frequencies(self.model, lengths) if may_pad else lengths
        group_indices = np.unique(keys, axis=1, return_inverse=True)[1].ravel()
        groups = [np.flatnonzero(group_indices == index) for index in range(group_indices.max() + 1)]
        if needs_whole_batch:
            if len(groups) > 1:
                raise ValueError(
                    "A callable metric needs all prompts in one padded batch, and padding would affect this model "
                    "or its hooks. Use prompts of one length, or a tlp.Metric such as tlp.LogitDiff."
                )
            return groups
        if may_pad:
            return self._plan_padded_or_shared_batches(prompts, groups, int(lengths.max()))
        # A user's hook may assume that it receives all prompts, in order and unpadded, so batch as many as fit.
        batches = []
        for group in groups:
            length = int(lengths[:, group].max())
            batch_size = max(1, self._get_token_limit(length, is_recorded=True) // length)
            batches += np.split(group, range(batch_size, len(group), batch_size))
        return batches

    def _plan_padded_or_shared_batches(
        self, prompts: Sequence[Tokens], groups: list[Batch], length: int
    ) -> list[Batch]:
        budget = self._get_tokens_per_pass(length, is_recorded=True)
        longest = max(prompts, key=lambda tokens: tokens.lengths.sum())

        def plan_padded(examples: Batch) -> list[Batch]:
            subsets = filter(len, (np.intersect1d(group, examples) for group in groups))
            return [
                subset[batch] for subset in subsets for batch in plan_batches(self.model, longest.take(subset), budget)
            ]

        if not self._may_share_prefixes:
            return plan_padded(np.arange(len(longest)))
        # The recorded pass holds the distinct tokens. Only a variant that cannot be packed runs the padded batch whole.
        padded_limit = None if all(map(is_packable, self.sites)) else self._get_token_limit(length, is_recorded=False)
        node_limit = self._get_token_limit(length, is_recorded=True)
        return regroup_by_prefix(self.model, prompts, plan_padded, node_limit, padded_limit)

    def _record_prefix_sharing(self, prompts: Sequence[Tokens], batches: Sequence[Batch]) -> None:
        if self._may_share_prefixes and self._prefix_sharing != describe_use(None):
            self._prefix_sharing = describe_sharing(self.model, prompts, batches)

    def start(
        self,
        tokens: Tokens,
        batch: Batch,
        readout: Readouts,
        *,
        per_position: bool = False,
        cached_sites: Sequence[str] = (),
        for_variants: bool = True,
    ) -> BatchRun:
        """Run one batch unedited.

        Args:
            tokens: The tokens of all examples.
            batch: The indices of the examples to run.
            readout: As for `run`.
            per_position: As for `run`.
            cached_sites: The sites whose activations to cache.
            for_variants: Whether to record the pass, which packed variants require.

        Returns:
            The run, with its baseline computed.
        """
        unedited = self._run_unedited(tokens.take(batch), cached_sites, for_variants=for_variants)
        return self._build_run(unedited, tokens, batch, readout, per_position=per_position)

    def start_pair(
        self,
        target: Tokens,
        source: Tokens,
        batch: Batch,
        target_readout: Readouts,
        source_readout: Readouts,
        *,
        target_sites: Sequence[str] = (),
        source_sites: Sequence[str] = (),
    ) -> tuple[BatchRun, BatchRun]:
        """Return the runs of `target`, for variants, and of `source`. Where it saves work, they share one pass.

        `target_sites` and `source_sites` are the sites whose activations each run must cache.
        """
        sides = (target.take(batch), source.take(batch))
        joined = Tokens([*side.ids for side in sides], np.concatenate([side.has_bos for side in sides]))
        sites = list(dict.fromkeys([*target_sites, *source_sites]))
        if not (can_share_sites(sites) and self._should_join(sides, joined)):
            source_run = self.start(source, batch, source_readout, cached_sites=source_sites, for_variants=False)
            return self.start(target, batch, target_readout, cached_sites=target_sites), source_run
        if PrefixTree(joined.ids).is_faster(self.model.cfg.d_model) and not find_sharing_obstacle(self.model):
            self._prefix_sharing = describe_use(None)
        unedited = self._run_unedited(joined, sites, for_variants=True)
        source_run = self._build_run(unedited, source, batch, source_readout, first_example=len(batch))
        return self._build_run(unedited, target, batch, target_readout), source_run

    def _should_join(self, sides: Sequence[Tokens], joined: Tokens) -> bool:
        # A standing edit's positions and values refer to the examples of one side.
        if not self._may_share_prefixes or self._capabilities.standing_edits:
            return False
        if np.ptp(group_by_rope_frequencies(self.model, joined.lengths)):
            return False
        token_count = count_pass_tokens(self.model, joined)
        separate_count = sum(count_pass_tokens(self.model, side) for side in sides)
        # A pass has a fixed cost too, for reading the weights or launching kernels.
        is_cheaper = token_count < 0.9 * separate_count + get_default_batch_tokens(self.model) // 16
        # The source's tokens are recorded too, which the limit assumes of the target's only.
        return is_cheaper and token_count <= self._get_token_limit(int(joined.lengths.max()), is_recorded=True)

    def _run_unedited(self, tokens: Tokens, cached_sites: Sequence[str], *, for_variants: bool) -> UneditedPass:
        replay_mode = self._replay_mode if for_variants else None
        return UneditedPass(
            self._unembedder, replay_mode, tokens, cached_sites, may_share_prefixes=self._may_share_prefixes
        )

    def _build_run(
        self,
        unedited: UneditedPass,
        tokens: Tokens,
        batch: Batch,
        readout: Readouts,
        *,
        per_position: bool = False,
        first_example: int = 0,
    ) -> BatchRun:
        return BatchRun(
            unedited,
            tokens,
            batch,
            readout,
            per_position=per_position,
            max_packed_tokens=self._get_tokens_per_pass(int(tokens.lengths[batch].max()), is_recorded=False),
            hooked_layers={get_layer(hook.site) for hook in self._capabilities.standing_edits},
            first_example=first_example,
        )

    def run(
        self,
        tokens: Tokens,
        variants: Sequence[Variant],
        readout: Readouts,
        store: StorePath = None,
        *,
        per_position: bool = False,
    ) -> tuple[Float[np.ndarray, " column"], Float[np.ndarray, "variant column"]]:
        """Score `variants` on every example.

        Args:
            tokens: The tokens of all examples.
            variants: The interventions of each variant.
            readout: One readout, or a list of readouts that share each pass. They may read different positions.
            store: A checkpoint directory.
            per_position: Return the weighted score at each position of a readout, instead of each example's sum.

        Returns:
            The unedited values, and each variant's. A readout has one column per example or, with `per_position`,
            one per row of its `selection`. The columns of several readouts are concatenated.
        """
        variants = resolve_gates(self.model, tokens, variants)

        def start_batch(batch: Batch) -> StartedBatch:
            def get_variant(index: int) -> Variant:
                return [intervention.restrict_to_batch(batch, len(tokens)) for intervention in variants[index]]

            run = self.start(tokens, batch, readout, per_position=per_position, for_variants=bool(variants))
            return StartedBatch(run, get_variant, [run.baseline])

        settings = {"edits": variants}
        values = self.sweep(start_batch, len(variants), settings, [tokens], [readout], store, per_position=per_position)
        return values[0], values[1:]

    def sweep(
        self,
        start_batch: Callable[[Batch], StartedBatch],
        variant_count: int,
        settings: Mapping[str, Any],
        prompts: Sequence[Tokens],
        readouts: Sequence[Readouts],
        store: StorePath = None,
        *,
        per_position: bool = False,
    ) -> Float[np.ndarray, "row column"]:
        """Score variants that are built per batch, such as patches from another run.

        Args:
            start_batch: Runs a batch unedited, with `readouts[0]` and `per_position`.
            variant_count: The number of variants.
            settings: All data that determines the variants. A store's mismatch error names its keys.
            prompts: Each set of prompts that `start_batch` runs, the edited set first.
            readouts: For each set, a readout or a list of them.
            store: A checkpoint directory.
            per_position: As for `run`.

        Returns:
            The references from `start_batch`, followed by each variant's values. Columns are as for `run`.
        """
        needs_whole_batch = isinstance(readouts[0], FullLogitsReadout)
        batches = self._plan_batches(prompts, needs_whole_batch)
        self._record_prefix_sharing(prompts, batches)
        settings = {"prompts": list(prompts), "metrics": list(readouts), **settings}
        if per_position:
            settings["per_position"] = True
        lengths = np.max([tokens.lengths for tokens in prompts], axis=0)
        get_columns = partial(get_batch_columns, readouts[0], len(lengths), per_position)
        with self.create_progress_bar(len(lengths) * max(1, variant_count)) as progress_bar:
            sweep = Sweep(start_batch, variant_count, lengths, get_columns, needs_whole_batch, progress_bar)
            get_shapes = partial(self.get_site_shapes, prompts[0])
            job = build_runner_job(
                self.model, settings, get_shapes, sweep.run_self_test, batches[0], matches_store=sweep.matches_store
            )
            with job.verify_and_open_store(store) as opened_store:
                return sweep.fill(batches, opened_store)

    def map_batches[T](
        self, function: Callable[[Batch], T], settings: Mapping[str, Any], *prompts: Tokens
    ) -> Iterator[tuple[Batch, T]]:
        """Yield each batch with the arrays and tensors that `function` returns for it.

        `function` must have no side effects, because it may run in another process, or twice on one batch.
        """
        # Hooks may have been attached since this runner was created.
        has_hooks = has_user_hooks(self.model)
        batches = run_on_main_rank(lambda: self._plan_batches(prompts))
        self._record_prefix_sharing(prompts, batches)
        batches = batches if has_hooks else split_batches_across_ranks(batches)
        sizer = AdaptiveBatchSizer()
        lengths = np.max([tokens.lengths for tokens in prompts], axis=0)

        def run_sub_batches(batch: Batch) -> list[tuple[Batch, T]]:
            return list(sizer.run_in_batches(batch, function, int(lengths[batch].max())))

        def run_self_test(batch: Batch) -> list[torch.Tensor]:
            return collect_tensors([function(batch)])

        settings = {"prompts": list(prompts), **settings}
        get_shapes = partial(self.get_site_shapes, prompts[0])
        job = build_runner_job(
            self.model, settings, get_shapes, run_self_test, batches[0][:1], is_fully_hashed=not has_hooks
        )
        with job.verify_and_open_store():
            for _, results in map_across_ranks(batches, run_sub_batches):
                yield from results

    def create_progress_bar(self, total: int) -> tqdm:
        return create_progress_bar("Running", total, "run", self._show_progress)

    def _get_tokens_per_pass(self, length: int, *, is_recorded: bool) -> int:
        """Return the token count that saturates the device, capped by the memory limit."""
        saturating_count = get_default_batch_tokens(self.model) * (1 if is_recorded else 2)
        return min(self._get_token_limit(length, is_recorded=is_recorded), saturating_count)

    def _get_token_limit(self, length: int, *, is_recorded: bool) -> int:
        """Return the token count that fills half of the memory limit. A recorded and a packed pass coexist."""
        cfg = self.model.cfg
        elements_per_token = 24 * cfg.d_model + 4 * cfg.n_heads * 2 * length
        if is_recorded:
            elements_per_token += 4 * cfg.n_layers * cfg.d_model + self._unembedder.uses_model_logits * cfg.d_vocab
        return max(1, self._memory // 2 // (elements_per_token * next(self.model.parameters()).element_size()))


@contextmanager
def open_runner(
    model: Model, sites: Sequence[str], memory: int | None = None, progress: bool = False
) -> Iterator[Runner]:
    """Yield a runner for edits at `sites` that uses about `memory` bytes in addition to the model."""
    require_model(model)
    with evaluation_mode(model):
        runner = Runner(model, sites, memory, progress)
        with nullcontext() if runner.allows_optimizations else disable_optimizations():
            yield runner


def get_default_memory(model: Model) -> int:
    device = get_input_device(model)
    return max(_DEFAULT_MEMORY, torch.cuda.mem_get_info(device)[0] // 2) if device.type == "cuda" else _DEFAULT_MEMORY
