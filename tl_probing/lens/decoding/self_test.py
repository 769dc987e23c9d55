"""Whether a model can decode on packed tokens, by a comparison with full passes on a few tokens."""

from enum import Enum
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tl_probing.lens.decoding.sequences import DecodedVariant, SequenceTree, SharingOptions
from tl_probing.lens.fingerprint.model_cache import ModelCache
from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.passes.forward import run_forward
from tl_probing.lens.passes.self_test import make_test_tokens, passes_self_test
from tl_probing.lens.passes.token_hooks import bypass_token_hooks
from tl_probing.lens.runner.interventions import Intervention, InterventionWriter, LocatedIntervention
from tl_probing.lens.runner.unembedding import Unembedder
from tl_probing.lens.tokenization.tokens import Tokens

_PROMPT_LENGTHS = (6, 4)
# The row width of each step. Some models have separate code for a single token.
_STEP_ROW_WIDTHS = (1, 4)


class DecodingSupport(Enum):
    """What a model's blocks reproduce."""

    NONE = "none"
    # Some blocks read the state of earlier ones, so every token must run in all of them.
    PACKED = "packed"
    SHARED_LAYERS = "shared layers"


_self_test_results: ModelCache[DecodingSupport] = ModelCache()


def get_decoding_support(unembedder: Unembedder) -> DecodingSupport:
    """Return the cached outcome of the self-test, or raise `SelfTestOutOfMemory`."""

    def detect_support() -> DecodingSupport:
        for support, shares_layers in ((DecodingSupport.SHARED_LAYERS, True), (DecodingSupport.PACKED, False)):
            if passes_self_test(unembedder.model, partial(_compare_decoding, unembedder, shares_layers)):
                return support
        return DecodingSupport.NONE

    with bypass_token_hooks():
        return _self_test_results.get(unembedder.model, detect_support, key=unembedder.uses_model_logits)


def _compare_decoding(unembedder: Unembedder, shares_layers: bool) -> tuple[Tensor, Tensor]:
    """Return the logits of each step under edits in the first and in the last block, packed and from full passes."""
    model = unembedder.model
    step_count = len(_STEP_ROW_WIDTHS)
    ids = make_test_tokens(model, [length + step_count for length in _PROMPT_LENGTHS]).ids
    new_ids = [row[-step_count:] for row in ids]
    tokens = Tokens([row[:-step_count] for row in ids], np.zeros(len(ids), dtype=bool)).append_continuations(new_ids)
    selection = tokens.select(slice(-step_count - 2, None))
    interventions = [
        Intervention(f"blocks.{layer}.hook_resid_pre", selection, lambda values, _: values.roll(1, -1))
        for layer in (0, len(model.blocks) - 1)
    ]
    examples = np.arange(len(tokens))
    variants = [DecodedVariant([intervention], examples) for intervention in interventions]
    tree = SequenceTree(unembedder, tokens, variants, SharingOptions(shares_layers, True, max_pass_tokens=12))
    tree.row_width = 3
    steps = [tree.run_prompts()]
    for step, row_width in enumerate(_STEP_ROW_WIDTHS):
        tree.row_width, tree.inserts_masked_keys = row_width, row_width > 1
        steps.append(tree.run_new_tokens(np.arange(len(tree.example)), np.array(new_ids)[tree.example, step]))
    actual = torch.stack([states[rows[1]] for states, rows in steps], dim=1)

    expected = []
    columns = tokens.prompts.lengths[:, None] + np.arange(-1, step_count)
    for intervention in interventions:
        with HookScope() as scope:
            located = LocatedIntervention(intervention, 0, np.arange(len(selection.example)), selection, 0)
            InterventionWriter(model, unembedder.points).attach_hooks(scope, [located], tokens.layout.shape)
            final_states = unembedder.compute_final_states(partial(run_forward, model, tokens))
        expected.append(final_states[torch.as_tensor(examples[:, None]), torch.as_tensor(columns)])
    return unembedder.compute_logits(actual.flatten(0, 1)), unembedder.compute_logits(torch.cat(expected).flatten(0, 1))
