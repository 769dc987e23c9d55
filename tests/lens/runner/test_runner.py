"""The runner against a `run_with_hooks` reference, one prompt at a time."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import tl_probing as tlp
from tests.support.tiny_models import LAYER_COUNT, RESID, TEXTS, WIDTH, count_hooks

TOLERANCE = {"atol": 2e-4, "rtol": 2e-4}
SITE = "blocks.1.hook_resid_post"
VECTOR = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
STREAM_SITES = ["hook_resid_pre", "hook_resid_post", "hook_attn_out", "hook_mlp_out", "ln1.hook_normalized"]
HEAD_SITES = ["attn.hook_q", "attn.hook_k", "attn.hook_v", "attn.hook_z"]


class TanhEdit(tlp.Edit):
    def apply(self, x):
        return x.tanh() * x.norm(dim=-1, keepdim=True) / 3


positions = st.sampled_from([0, 1, 2, -1, -2, "all", slice(0, None), slice(1, 3), slice(-2, None)])
layers = st.integers(0, LAYER_COUNT - 1)
stream_hooks = st.builds(
    lambda edit, layer, name, pos: edit.at(f"blocks.{layer}.{name}", pos=pos),
    st.sampled_from([TanhEdit(), tlp.Ablate(mean=VECTOR), tlp.Steer(VECTOR, 1.5), tlp.Patch(-VECTOR)]),
    layers,
    st.sampled_from(STREAM_SITES),
    positions,
)
head_hooks = st.builds(
    lambda edit, layer, name, pos, heads: edit.at(f"blocks.{layer}.{name}", pos=pos, heads=heads),
    st.sampled_from([TanhEdit(), tlp.Ablate()]),
    layers,
    st.sampled_from(HEAD_SITES),
    positions,
    st.sampled_from([None, 0, [1]]),
)
unpackable_hooks = st.builds(
    lambda site, pos: TanhEdit().at(site, pos=pos),
    st.sampled_from(["hook_embed", "ln_final.hook_normalized"]),
    positions,
)
variants = st.lists(
    st.lists(st.one_of(stream_hooks, stream_hooks, head_hooks, head_hooks, unpackable_hooks), max_size=3),
    min_size=1,
    max_size=6,
)


@torch.no_grad()
def run_reference_loop(model, prompts, variants, score):
    return np.array(
        [[float(score(model.run_with_hooks(text, fwd_hooks=hooks)[0], text)) for text in prompts] for hooks in variants]
    )


def compute_logit_difference(logits, text):
    return logits[-1, 5] - logits[-1, 9]


def get_path(model, site=RESID):
    result = tlp.edit_sweep(model, TEXTS[:1], tlp.Ablate(), site, metric=tlp.KL(pos="all"), pos=-1, n_random=0)
    return result.provenance["path"]


def test_every_family_takes_the_packed_path(family_model):
    assert get_path(family_model) == "packed"


@given(
    variants=variants,
    prompts=st.lists(st.sampled_from(TEXTS), min_size=1, max_size=3),
    memory=st.sampled_from([1024, 300_000, None]),
    has_hooks=st.sampled_from([False, False, True]),
    every_position=st.booleans(),
)
def test_random_variants_match_the_reference(family_model, variants, prompts, memory, has_hooks, every_position):
    def compute_loss(logits, text):
        return torch.nn.functional.cross_entropy(logits[1:-1], family_model.to_tokens(text)[0, 2:])

    def mix_positions(x, hook):
        return x + x.mean(1, keepdim=True) * (torch.arange(x.shape[1]) == x.shape[1] - 2)[:, None]

    metric, score = (tlp.Loss(), compute_loss) if every_position else (tlp.LogitDiff(5, 9), compute_logit_difference)
    with family_model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", mix_positions)]) if has_hooks else nullcontext():
        actual = tlp.run_variants(family_model, prompts, variants, metric=metric, memory=memory)
        assert_allclose(actual, run_reference_loop(family_model, prompts, variants, score), **TOLERANCE)


@pytest.mark.parametrize("family", ["bloom", "cohere"])
def test_models_that_cannot_be_packed_match_the_reference(build_model, model_kind, family):
    model = (
        build_model("gpt2", attention_dir="bidirectional")
        if (model_kind, family) == ("hooked", "cohere")
        else build_model(family)
    )
    variants = [[tlp.Steer(VECTOR).at(SITE, pos=pos)] for pos in (1, -1)]
    assert get_path(model).startswith("plain")
    prompts, metric = TEXTS, tlp.LogitDiff(5, 9)
    if getattr(model.cfg, "attention_dir", "causal") != "causal":
        prompts, metric = TEXTS[:1], lambda logits: logits[:, -1, 5] - logits[:, -1, 9]
    actual = tlp.run_variants(model, prompts, variants, metric=metric)
    assert_allclose(actual, run_reference_loop(model, prompts, variants, compute_logit_difference), **TOLERANCE)


def test_gated_sites_and_logit_sites_match_the_reference(build_model):
    model = build_model()
    model.set_use_attn_result(True)
    model.set_use_split_qkv_input(True)
    names = ["attn.hook_result", "hook_q_input", "hook_v_input", "attn.hook_pattern"]
    variants = [[tlp.Ablate().at(f"blocks.1.{name}", pos=slice(2, None), heads=1)] for name in names]
    logit_variants = [[TanhEdit().at(site, pos=-1)] for site in model.hook_dict if site == "unembed.hook_out"]
    for extra in ([], logit_variants):
        actual = tlp.run_variants(model, TEXTS, variants + extra, metric=tlp.LogitDiff(5, 9))
        assert_allclose(
            actual, run_reference_loop(model, TEXTS, variants + extra, compute_logit_difference), **TOLERANCE
        )


def test_processed_weights_match_the_reference(build_model, model_kind):
    model = build_model()
    model.process_weights_() if model_kind == "hooked" else model.enable_compatibility_mode(disable_warnings=True)
    variants = [[tlp.Steer(VECTOR).at(SITE, pos=2)], [tlp.Ablate().at("blocks.0.attn.hook_z", pos="all", heads=1)]]
    assert get_path(model) == "packed"
    actual = tlp.run_variants(model, TEXTS, variants, metric=tlp.LogitDiff(5, 9))
    assert_allclose(actual, run_reference_loop(model, TEXTS, variants, compute_logit_difference), **TOLERANCE)


@pytest.mark.parametrize("side", ["left", "right"])
def test_patch_from_a_padded_batch_aligns_with_the_tokens(model, side):
    tokens = model.to_tokens(TEXTS, padding_side=side)
    source = torch.randn(*tokens.shape, WIDTH, generator=torch.Generator().manual_seed(1))
    lengths = [model.to_tokens(text).shape[1] for text in TEXTS]
    unpadded_sources = [row[-n:] if side == "left" else row[:n] for row, n in zip(source, lengths, strict=True)]
    expected = [
        run_reference_loop(
            model, [text], [[tlp.Patch(rows[None]).at(SITE, pos=slice(2, None))]], compute_logit_difference
        ).item()
        for text, rows in zip(TEXTS, unpadded_sources, strict=True)
    ]
    variant = [tlp.Patch(source).at(SITE, pos=slice(2, None))]
    assert_allclose(
        tlp.run_variants(model, tokens, [variant], metric=tlp.LogitDiff(5, 9), memory=1024)[0], expected, **TOLERANCE
    )


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_edit_at_resid_mid_enters_the_residual_stream(get_shared_model, family):
    model = get_shared_model(family)
    at_mid, at_attention = (
        tlp.Steer(VECTOR).at(f"blocks.1.{name}", pos=-2) for name in ("hook_resid_mid", "hook_attn_out")
    )
    expected = run_reference_loop(model, TEXTS, [[at_attention]], compute_logit_difference)
    assert_allclose(tlp.run_variants(model, TEXTS, [[at_mid]], metric=tlp.LogitDiff(5, 9)), expected, **TOLERANCE)
    with tlp.editing(model, [at_mid]):
        assert_allclose(run_reference_loop(model, TEXTS, [[]], compute_logit_difference), expected, **TOLERANCE)


def test_parallel_blocks_have_no_resid_mid(get_shared_model):
    with pytest.raises(ValueError, match="hook_resid_mid"):
        tlp.run_variants(
            get_shared_model("pythia"), TEXTS, [[tlp.Ablate().at("blocks.1.hook_resid_mid", pos=-1)]], metric=tlp.KL()
        )


def test_a_hook_that_cannot_fire_is_an_error(model):
    gated_hook = tlp.Ablate().at("blocks.1.attn.hook_result", pos=-1)
    with pytest.raises(ValueError, match="use_attn_result"):
        tlp.run_variants(model, TEXTS, [[gated_hook]], metric=tlp.KL())
    with pytest.raises(ValueError, match="use_attn_result"):
        model.run_with_hooks(TEXTS[0], fwd_hooks=[gated_hook])
    with pytest.raises(ValueError, match="never reached"), tlp.editing(model, [tlp.Ablate().at(SITE, pos=-1)]):
        model(TEXTS[0], stop_at_layer=1)


def test_nan_does_not_propagate_to_other_variants(model):
    class OverflowEdit(tlp.Edit):
        def apply(self, x):
            return x * torch.inf

    finite_variant = [tlp.Steer(VECTOR).at(SITE, pos=-2)]
    actual = tlp.run_variants(
        model, TEXTS, [[OverflowEdit().at(SITE, pos=-2)], finite_variant], metric=tlp.LogitDiff(5, 9)
    )
    assert np.isnan(actual[0]).all()
    assert_allclose(
        actual[1:], run_reference_loop(model, TEXTS, [finite_variant], compute_logit_difference), **TOLERANCE
    )


@pytest.mark.parametrize("error_type", [RuntimeError, KeyboardInterrupt])
def test_model_is_restored_after_an_exception(build_model, error_type):
    class FailingEdit(tlp.Edit):
        def apply(self, x):
            if len(x) > 1:
                raise error_type
            return x

    model = build_model("llama")
    expected = model(TEXTS[0])
    model.train()
    before = count_hooks(model), set(vars(model.blocks[1].attn)) - {"_captured_pre_ln_residual"}
    with pytest.raises(error_type):
        tlp.run_variants(model, TEXTS, [[FailingEdit().at("blocks.1.attn.hook_z", pos="all")]], metric=tlp.KL())
    assert (count_hooks(model), set(vars(model.blocks[1].attn)) - {"_captured_pre_ln_residual"}) == before
    assert model.training
    assert torch.equal(model.eval()(TEXTS[0]), expected)


@pytest.mark.parametrize("has_hooks", [False, True])
def test_half_precision_preserves_small_and_zero_effects(build_model, has_hooks):
    model = build_model(dtype=torch.bfloat16)
    last_site = f"blocks.{LAYER_COUNT - 1}.hook_resid_post"
    with torch.no_grad():
        # Trained models have large logits, where bfloat16's resolution is coarse.
        model.unembed.b_U.add_(100)
    directions = torch.randn(24, WIDTH, generator=torch.Generator().manual_seed(2))
    variants = [
        [],
        [tlp.Steer(VECTOR, 0).at(SITE, pos=-1)],
        *([tlp.Steer(d, 0.1).at(last_site, pos=-1)] for d in directions),
    ]
    with model.hooks(fwd_hooks=[("hook_embed", lambda x, hook: x)] if has_hooks else []):
        values = tlp.run_variants(model, TEXTS[:1], variants, metric=tlp.LogitDiff(5, 9))[:, 0]
    assert values[0] == values[1]
    assert len(set(values[2:])) == 24


def test_only_affected_tokens_and_layers_are_recomputed(model, monkeypatch):
    tokens = torch.arange(1, 41)[None]
    variants = [[tlp.Steer(VECTOR, strength).at(SITE, pos=-1)] for strength in range(1, 11)]
    tlp.run_variants(model, tokens, variants, metric=tlp.KL())
    token_counts = [0] * LAYER_COUNT
    mlps = [block.mlp for block in model.blocks]
    original = type(mlps[0])._call_impl

    def count_tokens(self, x, *args, **kwargs):
        token_counts[mlps.index(self)] += x.shape[0] * x.shape[1]
        return original(self, x, *args, **kwargs)

    monkeypatch.setattr(type(mlps[0]), "_call_impl", count_tokens)
    tlp.run_variants(model, tokens, variants, metric=tlp.KL())
    # The prompt once, and one token per variant in the layer after the edit.
    assert token_counts == [40, 40, 40 + 10]


def test_progress_bar_counts_examples_if_there_are_no_variants(model, capsys):
    tlp.run_variants(model, [[3, 4], [5, 6], [7, 8]], [], metric=tlp.LogitDiff(5, 9), progress=True)
    assert "3/3" in capsys.readouterr().err
