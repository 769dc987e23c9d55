import subprocess
import sys

import pytest
import torch

import tl_probing as tlp
from tests.support.tiny_models import RELEASE, build_hugging_face_model


@pytest.mark.model
@pytest.mark.skipif(RELEASE > 2, reason="later releases run remote code only when asked")
@pytest.mark.parametrize("name", ["santacoder", "phi-2", "phi-1"])
def test_load_model_rejects_models_that_run_remote_code(name, monkeypatch):
    from transformer_lens import HookedTransformer

    monkeypatch.setattr(HookedTransformer, "from_pretrained", lambda *_, **__: "loaded")
    with pytest.raises(ValueError, match="would run code"):
        tlp.load_model(name)
    assert tlp.load_model("gpt2") == "loaded"


@pytest.mark.skipif(RELEASE < 3, reason="TransformerLens 2 loads no local directory")
@pytest.mark.parametrize(("dtype", "expected"), [(None, "float32"), (torch.bfloat16, "bfloat16"), ("half", "float16")])
def test_load_model_applies_dtype(make_tokenizer, tmp_path, dtype, expected):
    make_tokenizer().save_pretrained(tmp_path)
    build_hugging_face_model("llama", 600).bfloat16().save_pretrained(tmp_path)
    model = tlp.load_model(str(tmp_path), "cpu", dtype=dtype)
    assert {weight.dtype for weight in model.parameters()} == {getattr(torch, expected)}


@pytest.mark.parametrize("dtype", ["bf16", torch.int8, 16])
def test_load_model_rejects_invalid_dtype(dtype):
    with pytest.raises(ValueError, match=f"dtype must be .* got {dtype!r}"):
        tlp.load_model("gpt2", dtype=dtype)


@pytest.mark.skipif(RELEASE < 3, reason="TransformerLens 2 loads no multimodal model")
def test_multimodal_checkpoint_loads_without_installing_packages(make_tokenizer, tmp_path, monkeypatch):
    import transformers
    from transformer_lens.model_bridge import TransformerBridge

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision_config = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision_config, text_config=build_hugging_face_model("llama", 600).config
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)

    def fail_to_load_processor(*_, **__):
        raise ImportError("torchvision is required")

    commands = []
    monkeypatch.setattr(subprocess, "check_call", commands.append)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", fail_to_load_processor)
    model = tlp.load_model(str(tmp_path), "cpu")
    assert commands == []
    assert tlp.extract(model, ["Bees fly."], "blocks.1.hook_resid_post")["blocks.1.hook_resid_post"].shape == (1, 32)
    # Control: TransformerLens alone reaches the mock.
    TransformerBridge.boot_transformers(str(tmp_path), device="cpu")
    assert "torchvision" in commands[0]
