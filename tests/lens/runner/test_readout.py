"""Several readouts in one pass, and per-position values, against `run_with_hooks`."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tl_probing as tlp
from tests.support.tiny_models import TEXTS, WIDTH
from tl_probing.lens.runner.readout import FullLogitsReadout, Readout
from tl_probing.lens.runner.runner import open_runner
from tl_probing.lens.tokenization.tokens import encode_prompts

STEER = tlp.Steer(torch.linspace(-2, 2, WIDTH))
# One packed variant, one that needs a full pass, and one after the first readout's position.
HOOKS = [
    STEER.at("blocks.0.hook_resid_post", pos=1),
    STEER.at("hook_embed", pos=2),
    STEER.at("blocks.1.hook_mlp_out", pos=-1),
]


def make_logit_readout(tokens, pos, token_id):
    where = tokens.select(pos)
    return Readout(where, 1.0 + where.example, lambda logits, rows, _: logits[:, 0], torch.tensor([token_id]))


@torch.no_grad()
def compute_expected(model, hooks, readout, per_position):
    logits = [model.run_with_hooks(text, fwd_hooks=hooks)[0, :, readout.vocabulary[0]] for text in TEXTS]
    scores = [logits[example][position].item() for example, position in zip(*readout.selection, strict=True)]
    weighted = readout.weights * scores
    return weighted if per_position else np.bincount(readout.selection.example, weighted, len(TEXTS))


@pytest.mark.parametrize("memory", [1024, None])
@pytest.mark.parametrize("per_position", [False, True])
def test_readouts_of_different_positions_match_the_reference(model, per_position, memory, tmp_path):
    tokens = encode_prompts(model, TEXTS)
    readouts = [make_logit_readout(tokens, [1, [], 1, 2], 5), make_logit_readout(tokens, "all", 9)]
    variants = [[hook.to_intervention(tokens)] for _, hook in HOOKS]
    expected = [
        np.concatenate([compute_expected(model, hooks, readout, per_position) for readout in readouts])
        for hooks in [[], *([hook] for hook in HOOKS)]
    ]
    with open_runner(model, [site for site, _ in HOOKS], memory) as runner:
        for _ in ("first run", "resumed"):
            actual = runner.run(tokens, variants, readouts, tmp_path, per_position=per_position)
            assert_allclose(np.vstack(actual), expected, atol=1e-3)
        with pytest.raises(ValueError, match="was made with different"):
            runner.run(tokens, variants, readouts, tmp_path, per_position=not per_position)


def test_readouts_share_their_passes(model):
    tokens = encode_prompts(model, TEXTS)
    site, hook = HOOKS[0]
    readout = make_logit_readout(tokens, -1, 5)
    call_counts = []
    with open_runner(model, [site]) as runner:
        for readouts in ([readout], [readout] * 3):
            calls = []
            with model.blocks[-1].register_forward_pre_hook(lambda *_, calls=calls: calls.append(1)):
                runner.run(tokens, [[hook.to_intervention(tokens)]], readouts)
            call_counts.append(len(calls))
    assert call_counts[0] == call_counts[1] > 0


def test_full_logits_readout_cannot_be_scored_per_position(model):
    with open_runner(model, []) as runner, pytest.raises(TypeError, match="per position"):
        runner.run(encode_prompts(model, TEXTS), [], FullLogitsReadout(torch.mean), per_position=True)
