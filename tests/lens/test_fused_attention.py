import pytest
import torch
import torch.nn.functional as F

import tl_probing as tlp
from tests.support.accelerator import LargestTensorRecorder
from tests.support.architectures import build_bridge, build_reference
from tests.support.tiny_models import (
    HEAD_COUNT,
    LAYER_COUNT,
    RELEASE,
    RESID,
    get_cached_activation,
    requires_latest_release,
)
from tl_probing.lens.models.interface import is_bridge, use_fast_kernels
from tl_probing.numerics.attention import FusedAttention

LAST_SITE = f"blocks.{LAYER_COUNT - 1}.hook_resid_post"
LONG_TEXTS = [" ".join(tlp.read_example().texts[start:end]) for start, end in ((0, 4), (5, 8))]
TOKENS = torch.randint(1, 20, (1, 90), generator=torch.Generator().manual_seed(0))
SCORE_COUNT = HEAD_COUNT * TOKENS.numel() ** 2


@pytest.fixture
def fused_calls(monkeypatch):
    calls = []
    fused = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(k) or fused(*a, **k))
    return calls


@pytest.mark.parametrize("texts", [LONG_TEXTS[:1], LONG_TEXTS], ids=["alone", "padded"])
def test_fused_activations_equal_the_models(family_model, texts, fused_calls):
    expected = torch.cat([get_cached_activation(family_model, text, LAST_SITE)[1:] for text in texts])
    torch.testing.assert_close(
        tlp.extract(family_model, texts, LAST_SITE, pos="all")[LAST_SITE], expected, atol=2e-4, rtol=1e-4
    )
    soft_capped = "Gemma" in type(getattr(family_model, "original_model", None)).__name__
    assert bool(fused_calls) == (is_bridge(family_model) and not soft_capped)


@pytest.mark.parametrize("site", ["blocks.1.attn.hook_pattern", "blocks.1.attn.hook_attn_scores"])
def test_attention_hook_reads_and_edits_materialized_values(model, site):
    activations = []

    def edit_in_place(x, hook):
        activations.append(x.clone())
        x[..., 0] = 0

    with model.hooks(fwd_hooks=[(site, edit_in_place)]):
        expected = get_cached_activation(model, LONG_TEXTS[0], LAST_SITE)[1:]
        actual = tlp.extract(model, LONG_TEXTS[:1], RESID, pos="all")[LAST_SITE]
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(activations[-1].clamp(min=-1e9), activations[0].clamp(min=-1e9), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "operations",
    [
        lambda scores, mask, v: torch.matmul(F.softmax(scores * 0.5 + mask, dim=-1), v),
        lambda scores, mask, v: torch.matmul(F.softmax((scores + mask.clamp(min=-1)) * 0.5, dim=-1), v),
        lambda scores, mask, v: torch.matmul(F.softmax(scores + mask, dim=-2), v),
        lambda scores, mask, v: torch.matmul(F.softmax(scores, dim=-1) * 2.0, v),
        lambda scores, mask, v: torch.matmul(F.softmax(scores, dim=-1).to(torch.float16).float(), v),
        lambda scores, mask, v: torch.cat([scores, scores.tanh()], dim=-1),
        lambda scores, mask, v: torch.matmul(scores, v),
    ],
)
@torch.no_grad()
def test_operations_that_are_not_attention_are_not_fused(operations):
    q, k, v = torch.randn(3, 2, 2, 64, 8, generator=torch.Generator().manual_seed(0))
    mask = torch.full((1, 1, 64, 64), torch.finfo(torch.float32).min).triu(1)
    expected = operations(torch.matmul(q, k.mT), mask, v)
    with FusedAttention():
        actual = operations(torch.matmul(q, k.mT), mask, v)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("padding", "is_causal"), [(slice(0), True), (slice(50, None), True), (slice(10), False), (slice(20, 30), False)]
)
@torch.no_grad()
def test_causal_kernel_is_used_only_without_padding_before_a_token(padding, is_causal, fused_calls):
    q, k, v = torch.randn(3, 2, 2, 64, 8, generator=torch.Generator().manual_seed(0))
    is_token = torch.ones(2, 64, dtype=torch.bool)
    is_token[1, padding] = False
    is_visible = torch.ones(64, 64, dtype=torch.bool).tril() & is_token[:, None, None]
    mask = torch.where(is_visible, 0, torch.finfo(torch.float32).min)

    def attend():
        return torch.matmul(F.softmax(torch.matmul(q, k.mT) + mask, dim=-1), v).transpose(1, 2)[is_token]

    expected = attend()
    with FusedAttention():
        torch.testing.assert_close(attend(), expected, atol=1e-4, rtol=1e-4)
    assert [call["is_causal"] for call in fused_calls] == [is_causal]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("tl_probing.numerics.attention._CPU_CHUNK_SCORES", 1500)


@torch.no_grad()
def run_fused(model, tokens):
    """Return the logits, and the entry count of the largest tensor on the way."""
    with use_fast_kernels(model), LargestTensorRecorder() as recorder:
        return model(tokens), recorder.entry_count


@requires_latest_release
@pytest.mark.parametrize("name", ["Llama", "Qwen3", "gpt-oss", "DeepSeek-V3", "Gemma 4", "Llama 4", "SmolLM3"])
def test_no_architecture_stores_all_scores(name, small_chunks):
    reference = build_reference(name, 20, intermediate_size=16)
    logits, entry_count = run_fused(build_bridge(reference), TOKENS)
    torch.testing.assert_close(logits, reference(TOKENS).logits, atol=2e-4, rtol=1e-4)
    assert entry_count < SCORE_COUNT


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mistral"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_half_precision_is_fused_and_no_less_accurate(build_model, family, dtype, small_chunks, fused_calls):
    model = build_model(family, dtype=dtype)
    with model.hooks([(LAST_SITE, lambda x, hook: activations.append(x.float()))]):
        activations = []
        model(TOKENS)
        with use_fast_kernels(model):
            model(TOKENS)
        assert len(fused_calls) == LAYER_COUNT * (is_bridge(model) and family != "gemma2")
        model.to(torch.float32)(TOKENS)
    eager, fused, expected = activations
    assert (fused - expected).norm() < 1.25 * (eager - expected).norm()


def test_soft_caps_and_hooked_transformers_do_not_store_all_scores(get_shared_model, small_chunks):
    model = get_shared_model("gemma2")
    with LargestTensorRecorder() as recorder:
        actual = tlp.extract(model, TOKENS, LAST_SITE, pos=-1)[LAST_SITE]
    torch.testing.assert_close(actual, get_cached_activation(model, TOKENS, LAST_SITE)[-1:], atol=2e-4, rtol=1e-4)
    if RELEASE == 2:
        pytest.skip("the values are right, but release 2 uses an operation that needs all scores")
    assert recorder.entry_count < SCORE_COUNT


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@torch.no_grad()
def test_accelerator_uses_the_fused_kernel_without_reading_a_value(dtype, fused_calls):
    # Any read of a meta tensor's values raises an error.
    q, k, v = torch.empty(3, 2, 2, 64, 8, dtype=dtype, device="meta")
    with FusedAttention():
        scores = torch.matmul(q, k.mT) * 0.5 + q.new_empty(2, 1, 64, 64)
        output = torch.matmul(F.softmax(scores, dim=-1, dtype=torch.float32).to(dtype), v)
    assert (output.shape, output.dtype, len(fused_calls)) == (v.shape, dtype, 1)


@torch.no_grad()
def test_operand_that_changes_before_its_use_is_an_error():
    q, k = torch.ones(2, 1, 1, 64, 8)
    factor = torch.ones(())
    with FusedAttention():
        scores = torch.matmul(q, k.mT) * factor
    factor.zero_()
    with pytest.raises(RuntimeError, match="modified in place"):
        scores.sum()


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", torch.float32), ("gemma2", torch.float32), ("llama", torch.float64)]
)
def test_generation_from_padded_prompts_equals_unfused_generation(build_model, family, dtype, small_chunks):
    model = build_model(family, dtype=dtype)
    prompts = [
        model.tokenizer.decode(model.to_tokens(text)[0, 1:end]) for text, end in zip(LONG_TEXTS, (60, 50), strict=True)
    ]
    options = {"max_new_tokens": 3, "stop_at_eos": False, "do_sample": True, "seed": 0}
    with tlp.disable_optimizations():
        expected = tlp.generate(model, prompts, **options)
    assert tlp.generate(model, prompts, **options) == expected


@requires_latest_release
def test_compatibility_mode_does_not_store_all_scores(small_chunks):
    model = build_bridge(build_reference("Llama", 20))
    model.enable_compatibility_mode(no_processing=True, disable_warnings=True)
    logits, entry_count = run_fused(model, TOKENS)
    torch.testing.assert_close(logits, model(TOKENS), atol=2e-4, rtol=1e-4)
    assert entry_count < SCORE_COUNT


def test_switch_disables_fusion(model, fused_calls):
    with tlp.disable_optimizations():
        tlp.extract(model, LONG_TEXTS, LAST_SITE)
    assert not fused_calls
