"""Models with adapters, replaced methods, compilation or offloading, and calls from several threads."""

import copy
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tl_probing as tlp
from tests.support.adapters import build_lora_model, get_lora_layers
from tests.support.architectures import build_bridge, build_reference
from tests.support.tiny_models import (
    RELEASE,
    TEXTS,
    WIDTH,
    build_hugging_face_model,
    count_hooks,
    requires_latest_release,
)
from tl_probing.lens.hook_points.user_hooks import has_user_hooks
from tl_probing.lens.models.interface import evaluation_mode, is_causal

pytestmark = pytest.mark.model
requires_bridge = pytest.mark.skipif(RELEASE < 3, reason="TransformerLens 2 has no bridge")
SITE = "blocks.0.hook_resid_post"
TOKENS = torch.randint(3, 200, (3, 9), generator=torch.Generator().manual_seed(0))
VECTOR = torch.linspace(-2, 2, WIDTH)
HOOKS = [tlp.Steer(VECTOR).at(SITE, pos=7)]


def add_vector(activation, hook):
    return activation + (torch.arange(activation.shape[1]) == 7)[:, None] * VECTOR.to(activation.dtype)


def run_sweep(model):
    return np.asarray(tlp.run_variants(model, TOKENS, [[], HOOKS], metric=tlp.LogitDiff(5, 9)))


@torch.no_grad()
def run_reference(model):
    logits = [model.run_with_hooks(TOKENS, fwd_hooks=hooks)[:, -1].float() for hooks in ([], [(SITE, add_vector)])]
    return np.stack([row[:, 5] - row[:, 9] for row in logits])


@pytest.mark.parametrize(
    ("target", "dtype", "tolerance"),
    [("q_proj", torch.float32, 1e-4), ("lm_head", torch.float32, 1e-4), ("lm_head", torch.bfloat16, 0.1)],
)
@torch.no_grad()
def test_sweep_applies_lora(make_tokenizer, target, dtype, tolerance):
    reference, model = build_lora_model(make_tokenizer(), [target], dtype)
    for layer in get_lora_layers(model):
        layer.enable_adapters(False)
    disabled = run_sweep(model)
    for layer in get_lora_layers(model):
        layer.enable_adapters(True)
    actual, logits = run_sweep(model), reference(TOKENS).logits[:, -1].float()
    assert_allclose(actual[0], logits[:, 5] - logits[:, 9], atol=tolerance)
    assert_allclose(actual, run_reference(model), atol=tolerance)
    assert abs(actual - disabled).max() > 5 * tolerance


@torch.no_grad()
def test_lora_model_extracts_and_generates(make_tokenizer):
    reference, model = build_lora_model(make_tokenizer(), ["v_proj", "down_proj", "lm_head"])
    expected = reference(TOKENS, output_hidden_states=True).hidden_states[1][:, -1]
    assert_allclose(tlp.extract(model, TOKENS, SITE)[SITE], expected, atol=1e-4)
    continuations = reference.generate(TOKENS, max_new_tokens=3, do_sample=False)[:, 9:]
    assert tlp.generate(model, TOKENS, max_new_tokens=3) == model.tokenizer.batch_decode(continuations)


def mix_long_inputs(output):
    """Mix positions only in inputs longer than the self-test's, so that the self-test cannot detect it."""
    return output + output.mean(1, keepdim=True) if output.shape[1] > 8 else output


class MixingWrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return mix_long_inputs(self.inner(*args, **kwargs))


@pytest.mark.parametrize("change", ["instance forward", "class forward", "wrapper module", "unembedding forward"])
def test_change_after_the_self_test_is_applied(build_model, model_kind, change, monkeypatch):
    model = build_model("llama")
    before = run_sweep(model)
    owner, name = (model.blocks[1], "_original_component") if model_kind == "bridge" else (model.blocks, "1")
    layer = owner._modules[name]
    if change == "wrapper module":
        setattr(owner, name, MixingWrapper(layer))
    else:
        unembedding = getattr(model.unembed, "original_component", model.unembed)
        target = {"instance forward": layer, "class forward": type(layer), "unembedding forward": unembedding}[change]
        original = target.forward
        replacement = functools.wraps(original)(lambda *args, **kwargs: mix_long_inputs(original(*args, **kwargs)))
        monkeypatch.setattr(target, "forward", replacement)
    assert has_user_hooks(model)
    assert_allclose(run_sweep(model), run_reference(model), atol=1e-4)
    assert abs(run_sweep(model) - before).max() > 0.01


@requires_bridge
def test_soft_cap_changed_after_the_self_test_is_applied(make_tokenizer):
    model = build_bridge(build_hugging_face_model("gemma2", 200))
    run_sweep(model)
    model.original_model.config.final_logit_softcapping = 0.5
    assert_allclose(run_sweep(model), run_reference(model), atol=1e-4)


@requires_latest_release
@pytest.mark.parametrize(
    ("name", "fused", "separate"),
    [
        ("GPT-2", "c_attn", "c_proj"),
        ("Phi-3 with LongRoPE", "qkv_proj", "o_proj"),
        ("Phi-3 with LongRoPE", "gate_up_proj", "down_proj"),
    ],
)
@torch.no_grad()
def test_adapter_that_the_bridge_ignores_is_rejected(name, fused, separate):
    import peft

    def add_adapter(target):
        config = peft.LoraConfig(r=2, target_modules=[target], init_lora_weights=False)
        return peft.get_peft_model(build_reference(name, 200), config).eval()

    def assert_sweep_equals(reference, logits):
        assert_allclose(run_sweep(build_bridge(reference))[0], logits[:, -1, 5] - logits[:, -1, 9], atol=1e-4)

    reference = add_adapter(fused)
    model, logits = build_bridge(reference.get_base_model()), reference(TOKENS).logits
    assert (model(TOKENS) - logits).abs().max() > 0.01
    with pytest.raises(ValueError, match="merge_and_unload"):
        tlp.extract(model, TOKENS, SITE)
    assert_sweep_equals(reference.merge_and_unload(), logits)
    reference = add_adapter(separate)
    assert_sweep_equals(reference.get_base_model(), reference(TOKENS).logits)


def test_unmodified_model_has_no_user_hooks(family_model):
    family_model(TOKENS)
    with evaluation_mode(family_model):
        assert not has_user_hooks(family_model)


@requires_bridge
@pytest.mark.parametrize("name", ["Granite", "OPT", "BERT"])
def test_hooks_of_the_bridge_are_not_user_hooks(name):
    model = build_bridge(build_reference(name, 200))
    model(TOKENS)
    assert not has_user_hooks(model)
    assert is_causal(model) == (name != "BERT")
    model.add_hook("blocks.0.mlp.out.hook_out", lambda activation, hook: None, is_permanent=True)
    assert has_user_hooks(model)


def test_threads_tokenize_with_one_tokenizer(model):
    texts = tlp.read_example().texts
    expected = tlp.tokenize(model, texts)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: torch.equal(tlp.tokenize(model, texts), expected), range(60)))


def test_concurrent_calls_equal_sequential_calls(model):
    calls = [functools.partial(run_sweep, model)] * 2
    calls += [lambda shift=shift: tlp.extract(model, TOKENS + shift, SITE, batch_tokens=9)[SITE] for shift in range(6)]
    calls += [lambda: tlp.extract(model, TEXTS, SITE)[SITE]] * 2
    expected = [call() for call in calls]
    hooks_before, interval = count_hooks(model), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            actual = list(pool.map(lambda call: call(), calls))
    finally:
        sys.setswitchinterval(interval)
    for result, reference in zip(actual, expected, strict=True):
        assert_allclose(result, reference, atol=1e-5)
    assert count_hooks(model) == hooks_before


@pytest.mark.parametrize("method", ["in place", "wrapper", "forward"])
def test_compiled_model_equals_the_original(build_model, method):
    model, graphs = build_model("llama"), []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    def run_all(model):
        texts = tlp.generate(model, TOKENS, [eraser.at(SITE, pos=-1)], max_new_tokens=2)
        return tlp.extract(model, TOKENS, SITE)[SITE].tolist(), run_sweep(model).round(4).tolist(), texts

    eraser = tlp.mean_projection(tlp.extract(model, TOKENS, SITE, pos="all")[SITE], np.arange(27) % 2)
    expected = run_all(model)
    if method == "in place":
        model.compile(backend=record_graph)
    elif method == "wrapper":
        model = torch.compile(model, backend=record_graph)
    else:
        model.forward = torch.compile(model.forward, backend=record_graph)
    call = vars(model).get("_compiled_call_impl") or vars(model)["forward"]
    assert run_all(model) == expected
    assert not graphs
    assert (vars(model).get("_compiled_call_impl") or vars(model)["forward"]) is call


@requires_bridge
@torch.no_grad()
def test_native_model_without_tokenizer():
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge import TransformerBridge

    config = TransformerBridgeConfig(WIDTH, d_head=8, n_layers=2, n_ctx=16, n_heads=4, d_vocab=200, d_mlp=48, seed=0)
    model, other = (TransformerBridge.boot_native(copy.deepcopy(config)) for _ in range(2))
    rows = tlp.extract(model, TOKENS, SITE, pos="all")[SITE]
    assert_allclose(rows, model.run_with_cache(TOKENS)[1][SITE].flatten(0, 1), atol=1e-5)
    assert_allclose(run_sweep(model), run_reference(model), atol=1e-4)
    assert not has_user_hooks(model)

    eraser = tlp.mean_projection(rows, np.arange(27) % 2)
    hooks, expected = [eraser.at(SITE, pos="all")], TOKENS
    for _ in range(3):
        logits = model.run_with_hooks(expected, fwd_hooks=[(SITE, lambda activation, hook: eraser(activation))])
        expected = torch.cat([expected, logits[:, -1:].argmax(-1)], dim=1)
    with tlp.editing(model, hooks):
        actual = model.generate(TOKENS, max_new_tokens=3, do_sample=False, stop_at_eos=False, verbose=False)
    assert torch.equal(actual, expected)
    other.cfg.eps = 0.1
    with pytest.raises(ValueError, match=r"eps=0\.1"):
        other.run_with_hooks(TOKENS, fwd_hooks=hooks)


@requires_latest_release
def test_offloaded_bfloat16_unembedding(make_tokenizer, tmp_path):
    from transformer_lens.model_bridge import TransformerBridge

    torch.manual_seed(0)
    build_hugging_face_model("llama", 600).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    options = {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_folder": str(tmp_path / "offload")}
    offloaded = TransformerBridge.boot_transformers(str(tmp_path), dtype=torch.bfloat16, **options)
    resident = tlp.load_model(str(tmp_path), "cpu", dtype=torch.bfloat16)
    assert offloaded.unembed.W_U.is_meta
    assert not has_user_hooks(offloaded)
    # The baselines agree more closely than bfloat16 logits could.
    assert_allclose(run_sweep(offloaded)[0], run_sweep(resident)[0], atol=1e-4)
    assert_allclose(run_sweep(offloaded), run_sweep(resident), atol=0.1)
