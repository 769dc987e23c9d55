"""The sequences of a batch of replies as a tree, which grows by one token for each reply in a pass.

A reply is generated under a variant, and has two sequences with equal token ids: an edited one, which chooses the next
token, and an unedited one, which scores it. An edited token skips the blocks before its variant's first edit, and
copies their output from the unedited token. Tokens with equal activations are one node, and are computed once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.lens.decoding.layout import SCRATCH_NODE, build_layout
from tl_probing.lens.decoding.packed_model import PackedModel, PackedTokens
from tl_probing.lens.passes.pass_context import CallContext, PassContext
from tl_probing.lens.passes.prefix_tree import PrefixTree
from tl_probing.lens.runner.interventions import LocatedIntervention, Variant, copy_index
from tl_probing.lens.runner.packing import get_stage
from tl_probing.lens.runner.readout import Rows
from tl_probing.lens.runner.unembedding import Unembedder
from tl_probing.lens.tokenization.tokens import Tokens


@dataclass(frozen=True, eq=False)
class DecodedVariant:
    """A variant and the examples that get a reply under it.

    Attributes:
        interventions: Their selections include generated tokens. Each token is passed to `apply` at most once, in
            the order of the selection within a pass.
        examples: Distinct example indices.
        varies_by_token: Whether two selected tokens with equal activations can be edited differently.
        requires_whole_prompts: Whether each prompt's tokens must all be in one pass.
    """

    interventions: Variant
    examples: Int[np.ndarray, " reply"]
    varies_by_token: bool = False
    requires_whole_prompts: bool = False


@dataclass(frozen=True)
class SharingOptions:
    """How much work sequences may share.

    Attributes:
        shares_layers: Whether an edited token skips the blocks before its variant's first edit.
        shares_prefixes: Whether different prompts share the tokens of a common prefix.
        max_pass_tokens: The number of prompt tokens in one pass.
    """

    shares_layers: bool
    shares_prefixes: bool
    max_pass_tokens: int


class SequenceTree:
    """The replies of `variants`, in their order.

    `tokens` has each prompt followed by one placeholder for each generated token that will be run.

    Attributes:
        example: Each reply's index in `tokens`.
        row_width: Fixes the number of slots in a row, for a self-test.
        inserts_masked_keys: Whether passes have a long masked gap in their keys, for a self-test.
    """

    row_width: int | None = None
    inserts_masked_keys = False

    def __init__(
        self, unembedder: Unembedder, tokens: Tokens, variants: Sequence[DecodedVariant], options: SharingOptions
    ) -> None:
        model = unembedder.model
        self._unembedder = unembedder
        self._tokens = tokens
        self._variants = variants
        self._options = options
        self.example = np.concatenate([variant.examples for variant in variants])
        self._variant = np.repeat(np.arange(len(variants)), [len(variant.examples) for variant in variants])
        self._variant_layers = np.array(
            [min((get_stage(item.site)[0] for item in variant.interventions), default=0) for variant in variants]
        )
        self._variant_layers *= options.shares_layers
        self._is_edited = np.array([bool(variant.interventions) for variant in variants])[self._variant]
        self._lengths = tokens.prompts.lengths[self.example]
        self._ids = tokens.to_padded_batch()[0].numpy()[self.example]
        # The first half has each reply's unedited sequence, and the second half its edited one.
        self._nodes = np.full((2 * len(self.example), self._ids.shape[1]), SCRATCH_NODE)
        self._add_prompt_nodes()
        self._node_count = int(self._nodes.max()) + 1
        new_token_counts = (tokens.lengths[self.example] - self._lengths) * (1 + self._is_edited)
        call = CallContext.from_tokens(model, tokens, tokens.to_padded_batch()[1].numpy(), generating=True)
        self._packed_model = PackedModel(unembedder, PassContext(call, 0), self._node_count + new_token_counts.sum())

    def run_prompts(self) -> tuple[Float[Tensor, "node _"], Int[np.ndarray, "2 reply"]]:
        """Return the final states of the prompts' last tokens, and each unedited and edited sequence's row in them."""
        nodes, flat_indices = np.unique(self._nodes, return_index=True)
        sequence, position = np.divmod(flat_indices[nodes != SCRATCH_NODE], self._nodes.shape[1])
        last_nodes, rows = np.unique(self._get_last_nodes(np.arange(len(self.example))), return_inverse=True)
        # A pass has whole positions, so that each edited token is in the pass of its unedited token.
        pass_indices = (np.cumsum(np.bincount(position)) - 1)[position] // self._options.max_pass_tokens
        pass_indices *= not any(variant.requires_whole_prompts for variant in self._variants)
        states, state_nodes = [], []
        for pass_index in np.unique(pass_indices):
            in_pass = pass_indices == pass_index
            final_states, pass_nodes = self._run_pass(sequence[in_pass], position[in_pass])
            slots = np.flatnonzero(np.isin(pass_nodes, last_nodes))
            states.append(final_states[copy_index(slots, final_states)])
            state_nodes.append(pass_nodes[slots])
        return torch.cat(states), np.argsort(np.concatenate(state_nodes))[rows]

    def run_new_tokens(self, replies: Rows, ids: Rows) -> tuple[Float[Tensor, "node _"], Int[np.ndarray, "2 reply"]]:
        """Append a token to each of `replies`, and return what `run_prompts` does for them."""
        parents = self._get_last_nodes(replies)
        position = self._lengths[replies]
        self._lengths[replies] += 1
        self._ids[replies, position] = ids
        # Two examples may be edited differently from here on, even if their prompts are one node.
        keys = np.stack([self.example[replies], parents[0], ids])
        _, first_indices, unedited = np.unique(keys, axis=1, return_index=True, return_inverse=True)
        is_edited = self._is_edited[replies]
        edited = np.where(is_edited, len(first_indices) + is_edited.cumsum() - 1, unedited)
        nodes = self._node_count + np.stack([unedited, edited])
        self._nodes[self._get_sequences(replies), position] = nodes
        owners = np.concatenate([replies[first_indices], replies[is_edited] + len(self.example)])
        final_states, pass_nodes = self._run_pass(owners, self._lengths[owners % len(self.example)] - 1)
        rows = np.argsort(pass_nodes)[nodes - self._node_count]
        self._node_count += len(owners)
        return final_states[: len(owners)], rows

    def _get_sequences(self, replies: Rows) -> Int[np.ndarray, "2 reply"]:
        return np.stack([replies, replies + len(self.example)])

    def _get_last_nodes(self, replies: Rows) -> Int[np.ndarray, "2 reply"]:
        return self._nodes[self._get_sequences(replies), self._lengths[replies] - 1]

    @cached_property
    def _selection_rows(self) -> list[list[Int[np.ndarray, "example pos"]]]:
        """For each intervention of each variant, every token's row in its selection, or -1."""

        def build_lookup(example: Rows, position: Rows) -> np.ndarray:
            rows = np.full((len(self._tokens), self._ids.shape[1]), -1, dtype=np.int32)
            rows[example, position] = np.arange(len(example))
            return rows

        return [[build_lookup(*item.selection) for item in variant.interventions] for variant in self._variants]

    def _add_prompt_nodes(self) -> None:
        prompts = self._tokens.prompts
        examples = np.arange(len(prompts))[:, None]
        # Keys are equal only if the ids are, the same edits apply and, where that matters, the examples are equal.
        unedited_keys = self._tokens.to_padded_batch()[0].numpy()
        key_count = int(unedited_keys.max()) + 1
        if not self._options.shares_prefixes:
            unedited_keys, key_count = unedited_keys + key_count * examples, key_count * len(prompts)
        keys = [*unedited_keys]
        code_count = 1
        for variant, selection_rows in zip(self._variants, self._selection_rows, strict=True):
            codes = np.zeros_like(unedited_keys) + examples * variant.varies_by_token
            is_selected = np.zeros(codes.shape, dtype=bool)
            for rows in selection_rows:
                codes = np.unique(2 * codes + (rows >= 0), return_inverse=True)[1]
                is_selected |= rows >= 0
            keys += [*(unedited_keys + key_count * np.where(is_selected, code_count + codes, 0))[variant.examples]]
            code_count += int(codes.max()) + 1
        lengths = np.concatenate([prompts.lengths, self._lengths])
        tree = PrefixTree([row[:length].tolist() for row, length in zip(keys, lengths, strict=True)])
        nodes = np.vstack([tree.node_index[self.example], tree.node_index[len(prompts) :]])
        is_token = np.arange(nodes.shape[1]) < np.tile(self._lengths, 2)[:, None]
        self._nodes[:, : nodes.shape[1]] = np.where(is_token, nodes + SCRATCH_NODE + 1, SCRATCH_NODE)

    def _run_pass(self, sequence: Rows, position: Rows) -> tuple[Float[Tensor, "token _"], Rows]:
        """Run distinct tokens, each given by an unedited sequence if it has one. Return each slot's state and node."""
        reply = sequence % len(self.example)
        variant = np.where(sequence == reply, -1, self._variant[reply])
        start_layer = np.where(variant < 0, 0, self._variant_layers[variant])
        order = np.lexsort((position, sequence, self.example[reply], variant >= 0, start_layer))
        sequence, position, reply, variant, start_layer = (
            values[order] for values in (sequence, position, reply, variant, start_layer)
        )
        example, model = self.example[reply], self._unembedder.model
        history = self._nodes[sequence, : position.max() + 1]
        layout, slot_nodes = build_layout(history, example, position, model.cfg.d_model, self.row_width)
        nodes = slot_nodes.ravel()[: len(sequence)]
        by_node = np.argsort(nodes)
        source = by_node[np.searchsorted(nodes, self._nodes[reply, position], sorter=by_node)]
        located = []
        for index in np.unique(variant[variant >= 0]).tolist():
            slots = np.flatnonzero(variant == index)
            pairs = zip(self._variants[index].interventions, self._selection_rows[index], strict=True)
            for hook_order, (intervention, lookup) in enumerate(pairs):
                rows = lookup[example[slots], position[slots]]
                selected = np.argsort(rows)[np.count_nonzero(rows < 0) :]
                if len(selected):
                    slot_index = np.divmod(slots[selected], slot_nodes.shape[1])
                    located.append(LocatedIntervention(intervention, hook_order, rows[selected], slot_index, index))
        tokens = PackedTokens(layout, slot_nodes, self._ids[reply, position], start_layer, source, located)
        if self.inserts_masked_keys:
            tokens = replace(tokens, layout=layout.insert_masked_keys(model))
        return self._packed_model.compute_final_states(tokens), nodes
