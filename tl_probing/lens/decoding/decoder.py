"""Generating replies under many variants in shared passes, with the unedited model's loss on each."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tl_probing.lens.decoding.self_test import DecodingSupport, get_decoding_support
from tl_probing.lens.decoding.sequences import DecodedVariant, SequenceTree, SharingOptions
from tl_probing.lens.hook_points.sites import is_packable
from tl_probing.lens.models.interface import Model
from tl_probing.lens.models.rope import group_by_rope_frequencies
from tl_probing.lens.optimizations import NO_ATTENTION_REASON, PACKING_FAILED_REASON, describe_use
from tl_probing.lens.passes.batching import get_default_batch_tokens
from tl_probing.lens.passes.generation import get_stop_token_ids
from tl_probing.lens.passes.packed_attention import has_causal_attention
from tl_probing.lens.passes.sampling import draw_quantiles, sample_tokens
from tl_probing.lens.passes.self_test import SelfTestOutOfMemory
from tl_probing.lens.runner.capabilities import get_capabilities
from tl_probing.lens.runner.interventions import copy_index
from tl_probing.lens.runner.runner import get_default_memory
from tl_probing.lens.runner.unembedding import Unembedder
from tl_probing.lens.tokenization.tokens import Tokens


class Replies(NamedTuple):
    """Generated replies.

    Attributes:
        ids: Each reply's tokens, without the one that ended it, followed by -1.
        loss: The unedited model's mean loss on those tokens in nats, or NaN for an empty reply.
    """

    ids: Int[np.ndarray, "reply step"]
    loss: Float[np.ndarray, " reply"]

    def list_ids(self) -> list[list[int]]:
        return [row[row >= 0].tolist() for row in self.ids]


class Decoder:
    """Decodes `prompts` with the keyword arguments `options` of `model.generate`. `seed` is None for greedy decoding.

    Attributes:
        unembedder: Computes float32 logits, also for passes that this decoder cannot run.
        allows_optimizations: False if even a full pass must run with optimizations disabled.
        tokens: The prompts, followed by a placeholder for each generated token that is run.
    """

    def __init__(
        self, model: Model, prompts: Tokens, options: Mapping[str, Any], seed: int | None, memory: int | None
    ) -> None:
        self._model = model
        self._options = options
        self._seed = seed
        self._memory = get_default_memory(model) if memory is None else memory
        self._step_count = options["max_new_tokens"]
        self.tokens = prompts.append_continuations([[0] * (self._step_count - 1)] * len(prompts))
        points = model.hook_dict
        self._capabilities = get_capabilities(model, points)
        self.allows_optimizations = self._capabilities.allows_optimizations
        self.unembedder = Unembedder(model, points, self._capabilities.uses_model_logits)
        self._support, self._obstacle = self._detect_support()

    def find_obstacle(self, sites: Sequence[str]) -> str | None:
        """Return why a variant that edits `sites` cannot be decoded here, or None if it can."""
        unpackable = [site for site in dict.fromkeys(sites) if not is_packable(site) and site != "hook_embed"]
        return self._obstacle or (f"a variant edits {', '.join(unpackable)}" if unpackable else None)

    def describe_optimizations(self, sites: Sequence[str]) -> dict[str, str]:
        """For a result's provenance: each optimization's name, with "used" or the reason why it was not."""
        obstacle = self.find_obstacle(sites)
        has_shared_state = self._support is DecodingSupport.PACKED
        has_edits = bool(self._capabilities.standing_edits)
        return {
            "packed_decoding": describe_use(obstacle),
            "shared_layers": describe_use("blocks read the state of earlier blocks" if has_shared_state else obstacle),
            "prefix_sharing": describe_use(obstacle or ("the model has edits attached" if has_edits else None)),
        }

    def get_reply_limit(self, edited_length: int) -> int:
        """Return the number of replies that saturates the device, capped by half of the memory limit.

        `edited_length` is the number of prompt tokens from the first edited one on, which a reply cannot share.
        """
        cfg = self._model.cfg
        key_width = (getattr(cfg, "n_key_value_heads", None) or cfg.n_heads) * cfg.d_head
        node_count = 2 * self._step_count + edited_length
        # The keys and values of all layers, and the copies that one layer gathers.
        element_count = node_count * (2 * cfg.n_layers * key_width + 4 * cfg.d_model)
        reply_size = element_count * next(self._model.parameters()).element_size() + 16 * cfg.d_vocab
        return max(1, min(int(self._memory // 2 // reply_size), get_default_batch_tokens(self._model) // 2))

    def decode(
        self, batch: Int[np.ndarray, " example"], variants: Sequence[DecodedVariant]
    ) -> tuple[Replies, Bool[np.ndarray, " reply"]]:
        """Return the replies of `variants`, which index examples within `batch`, and whether each is valid.

        A mask does not stop NaN from reaching other replies, so a reply with non-finite logits must be rerun alone.
        """
        cfg = self._model.cfg
        token_size = 4 * (48 * cfg.d_model + self.unembedder.uses_model_logits * cfg.d_vocab)
        sharing = SharingOptions(
            shares_layers=self._support is DecodingSupport.SHARED_LAYERS,
            shares_prefixes=not self._capabilities.standing_edits,
            max_pass_tokens=min(get_default_batch_tokens(self._model), self._memory // 2 // token_size + 1),
        )
        tree = SequenceTree(self.unembedder, self.tokens.take(batch), variants, sharing)
        reply_count = len(tree.example)
        quantiles = None if self._seed is None else draw_quantiles(self._seed, batch, self._step_count)[tree.example]
        stop_ids = get_stop_token_ids(self._model, self._options)
        ids = np.full((reply_count, self._step_count), -1)
        total_loss = np.zeros(reply_count)
        is_valid = np.ones(reply_count, dtype=bool)
        replies = np.arange(reply_count)
        final_states, rows = tree.run_prompts()
        for step in range(self._step_count):
            step_quantiles = None if quantiles is None else quantiles[replies, step]
            new_ids, loss = self._select_tokens(final_states, rows, step_quantiles)
            is_valid[replies] = np.isfinite(loss)
            continues = np.isfinite(loss) & ~np.isin(new_ids, stop_ids)
            replies = replies[continues]
            ids[replies, step] = new_ids[continues]
            total_loss[replies] += loss[continues]
            if not len(replies) or step == self._step_count - 1:
                break
            final_states, rows = tree.run_new_tokens(replies, new_ids[continues])
        lengths = (ids >= 0).sum(axis=1)
        return Replies(ids, total_loss / np.where(lengths, lengths, np.nan)), is_valid

    def _select_tokens(
        self,
        final_states: Float[Tensor, "node _"],
        rows: Int[np.ndarray, "2 reply"],
        quantiles: Float[np.ndarray, " reply"] | None,
    ) -> tuple[Int[np.ndarray, " reply"], Float[np.ndarray, " reply"]]:
        """Return each reply's next token and its unedited loss, which is NaN if the edited logits are not finite.

        A greedy step reads from the device only here.
        """
        logits = self.unembedder.compute_logits(final_states)
        # Unedited tokens mostly precede edited ones, so each reduction reads about half of the rows.
        first_edited = int(rows[1].min())
        unedited, edited = copy_index(rows[0], logits), copy_index(rows[1] - first_edited, logits)
        maxima, ids = (values[edited] for values in logits[first_edited:].max(-1))
        if quantiles is not None:
            ids = sample_tokens(logits[first_edited:][edited].nan_to_num_(0, 0, -torch.inf), quantiles, self._options)
        log_probabilities = logits[: rows[0].max() + 1].log_softmax(-1)
        loss = torch.where(maxima.isfinite(), -log_probabilities[unedited, ids], torch.nan)
        return ids.cpu().numpy(), loss.cpu().numpy()

    def _detect_support(self) -> tuple[DecodingSupport, str | None]:
        capabilities = self._capabilities
        if capabilities.has_hooks or not capabilities.allows_optimizations:
            return DecodingSupport.NONE, capabilities.reason
        if not has_causal_attention(self._model):
            return DecodingSupport.NONE, NO_ATTENTION_REASON
        if group_by_rope_frequencies(self._model, self.tokens.lengths).any():
            return DecodingSupport.NONE, "the model's rotary frequencies depend on the length of these texts"
        try:
            support = get_decoding_support(self.unembedder)
        except SelfTestOutOfMemory as error:
            return DecodingSupport.NONE, error.reason
        return support, PACKING_FAILED_REASON if support is DecodingSupport.NONE else None
