"""A control vector's file format, and its effect in the real llama.cpp."""

import shutil

import gguf
import pytest
import torch
import transformers

import tl_probing as tlp
from tests.support import llama_cpp
from tests.support.tiny_models import requires_latest_release

VECTOR = torch.tensor([1.0, -2.0, 3.0], dtype=torch.float64)
SITE = "blocks.2.hook_resid_post"


def test_tensors_are_named_by_the_block_whose_output_they_steer(tmp_path):
    vectors = {
        SITE: VECTOR,
        "blocks.3.hook_resid_pre": tlp.Steer(VECTOR, strength=2.0),
        "blocks.2.hook_in": tlp.SteeringVector(-VECTOR.bfloat16(), torch.zeros(0, 3), {}),
    }
    reader = gguf.GGUFReader(tlp.export_gguf(vectors, tmp_path / "new" / "control.gguf", strength=0.5))
    assert reader.fields["general.architecture"].contents() == "controlvector"
    assert {tensor.tensor_type for tensor in reader.tensors} == {gguf.GGMLQuantizationType.F32}
    actual = {tensor.name: tensor.data.tolist() for tensor in reader.tensors}
    assert actual == {"direction.1": [-0.5, 1, -1.5], "direction.2": [1.5, -3, 4.5]}


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ({"blocks.0.hook_resid_post": VECTOR}, "cannot steer before"),
        ({"blocks.1.hook_resid_pre": VECTOR}, "cannot steer before"),
        ({"blocks.2.hook_resid_mid": VECTOR}, "only between blocks"),
        ({"blocks.*.hook_resid_post": VECTOR}, "only between blocks"),
        ({SITE: torch.ones(2, 3)}, r"shape \[d\]"),
        ({SITE: tlp.Steer(VECTOR, preserve_norm=True)}, "preserve_norm"),
        ({SITE: tlp.AblateDirection(VECTOR)}, "only adds"),
        ({SITE: VECTOR, "blocks.3.hook_resid_post": torch.ones(4)}, "widths"),
        (VECTOR, "must map sites"),
        ({}, "must map sites"),
    ],
)
def test_what_llama_cpp_cannot_apply_is_rejected(vectors, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        tlp.export_gguf(vectors, tmp_path / "control.gguf")
    assert not any(tmp_path.iterdir())


def test_an_existing_file_is_replaced_only_on_request(tmp_path):
    path = tlp.export_gguf({SITE: VECTOR}, tmp_path / "control.gguf")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tlp.export_gguf({SITE: -VECTOR}, path)
    tlp.export_gguf({SITE: 2 * VECTOR}, path, overwrite=True)
    assert gguf.GGUFReader(path).tensors[0].data.tolist() == [2, -4, 6]


@pytest.mark.pretrained
@requires_latest_release
@pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp's programs on PATH")
@torch.no_grad()
def test_llama_cpp_applies_the_vector_where_the_hook_does(tmp_path):
    name, prompt = "HuggingFaceTB/SmolLM2-135M", "The old ferry leaves the harbour at"
    model = tlp.load_model(name, "cpu")
    model_path = tmp_path / "model.gguf"
    llama_cpp.convert_llama(transformers.AutoModelForCausalLM.from_pretrained(name), model.tokenizer, model_path)
    french, english = (
        ["Le chat dort ici", "Il pleut depuis hier"],
        ["The cat sleeps here", "It has rained since yesterday"],
    )
    vectors = tlp.mean_difference(french, english, model=model, sites="blocks.*.hook_resid_post")
    for layer in (1, 15, 29):
        vector = vectors[f"blocks.{layer}.hook_resid_post"]
        path = tlp.export_gguf({f"blocks.{layer}.hook_resid_post": vector}, tmp_path / f"{layer}.gguf")
        ids, actual = llama_cpp.compute_last_logits(model_path, prompt, tmp_path, "--control-vector", path)
        errors = {}
        for hook_layer in range(layer - 1, min(layer + 2, 30)):
            hook = tlp.Steer(vector).at(f"blocks.{hook_layer}.hook_resid_post", pos=slice(0, None))
            errors[hook_layer] = float((model.run_with_hooks(ids[None], fwd_hooks=[hook])[0, -1] - actual).abs().max())
        assert errors.pop(layer) < 0.01 and min(errors.values()) > 0.5
