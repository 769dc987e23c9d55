"""Causes of silently wrong results, tested at each entry point of the runner."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tl_probing as tlp
from tests.support import tiny_models
from tests.support.tiny_models import CONTEXT_LENGTH, RELEASE, RESID, TEXTS, WIDTH

SITE = "blocks.1.hook_resid_post"
OPTIONS = {"metric": tlp.LogitDiff(5, 9), "pos": "all"}
VECTOR = torch.linspace(-1, 1, WIDTH)


def run_patch_sweep(model, prompts):
    return tlp.patch_sweep(model, prompts, prompts[::-1], RESID, **OPTIONS).examples["value"].to_numpy()


def run_steer_sweep(model, prompts):
    return tlp.steer_sweep(model, prompts, {SITE: VECTOR}, n_random=1, **OPTIONS).examples["value"].to_numpy()


def run_ablation_variant(model, prompts):
    return tlp.run_variants(model, prompts, [[tlp.Ablate().at(SITE, pos="all")]], metric=tlp.Loss())


parametrize_sweeps = pytest.mark.parametrize("run_sweep", [run_patch_sweep, run_steer_sweep, run_ablation_variant])


@parametrize_sweeps
def test_sweep_rejects_overlong_prompt(model, run_sweep):
    with pytest.raises(ValueError, match=r"Example 1 .* too long"):
        run_sweep(model, ["Bees fly.", "word " * CONTEXT_LENGTH])


@parametrize_sweeps
def test_sweep_disables_dropout_and_preserves_weights_and_gradients(model, build_model, run_sweep):
    training_model = build_model().train()
    assert np.array_equal(run_sweep(training_model, TEXTS), run_sweep(model, TEXTS))
    assert training_model.training
    for weight, original_weight in zip(training_model.parameters(), model.parameters(), strict=True):
        assert weight.grad is None
        assert torch.equal(weight, original_weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_sweep_matches_float32(get_shared_model, model, dtype):
    half, full = run_steer_sweep(get_shared_model("gpt2", dtype=dtype), TEXTS), run_steer_sweep(model, TEXTS)
    assert_allclose(half, full, atol=30 * torch.finfo(dtype).eps)
    assert len(np.unique(half)) == len(np.unique(full))


@pytest.fixture
def model_directory(make_tokenizer, tmp_path):
    make_tokenizer().save_pretrained(tmp_path / "model")
    tiny_models.build_hugging_face_model("llama", len(make_tokenizer())).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.skipif(RELEASE < 4, reason="older releases do not offload")
@pytest.mark.parametrize("offloaded_module", ["model.layers.1", "lm_head"])
def test_disk_offloaded_model_matches_in_memory_model(model_directory, tmp_path, offloaded_module):
    from transformer_lens.model_bridge import TransformerBridge

    module_names = ["embed_tokens", "layers.0", "layers.1", "layers.2", "norm", "rotary_emb"]
    device_map = dict.fromkeys(["lm_head", *(f"model.{name}" for name in module_names)], "cpu") | {
        offloaded_module: "disk"
    }
    offloaded_model = TransformerBridge.boot_transformers(
        str(model_directory), device_map=device_map, offload_folder=str(tmp_path)
    )
    reference_model = tlp.load_model(str(model_directory), "cpu")
    assert any(weight.is_meta for weight in offloaded_model.parameters())
    torch.testing.assert_close(
        *(tlp.extract(model, TEXTS, RESID).tensors for model in (offloaded_model, reference_model))
    )
    for run_sweep in (run_patch_sweep, run_steer_sweep):
        assert_allclose(run_sweep(offloaded_model, TEXTS), run_sweep(reference_model, TEXTS), atol=1e-4)


def test_load_model_does_not_run_remote_code(model_directory):
    config = model_directory / "config.json"
    remote_code_entries = (
        '"model_type": "new", "auto_map": {"AutoConfig": "new.Config", "AutoModelForCausalLM": "new.Model"}'
    )
    config.write_text(config.read_text().replace('"model_type": "llama"', remote_code_entries))
    (model_directory / "new.py").write_text(f"open({str(model_directory / 'ran')!r}, 'w').close()")
    with pytest.raises(ValueError, match="Could not load"):
        tlp.load_model(str(model_directory), "cpu")
    assert not (model_directory / "ran").exists()
