"""An orthogonalized checkpoint, loaded by plain transformers, equals the hooks, or the export raises a stated error."""

import pytest
import torch
import transformers

import tl_probing as tlp
from tests.support import tiny_models
from tests.support.architectures import ARCHITECTURES, WIDTH, build_bridge, build_reference
from tests.support.tiny_models import TEXTS, requires_latest_release
from tl_probing.lens.export import residual_writers

DIRECTIONS = torch.randn(WIDTH, 2, generator=torch.Generator().manual_seed(0))
IDS = torch.arange(20).view(2, 10) * 3
EXPECTED_ERRORS = dict.fromkeys(["Gemma 3", "Gemma 4", "OLMo 2"], "follows the sublayer") | {
    "BERT": "block 0 still has"
}


def export_and_compare(model, directory, tolerance=2e-4):
    """Return the loaded checkpoint, after checking it against the hooks and checking that `model` is unchanged."""
    mask = torch.ones_like(IDS)
    with torch.no_grad():
        unedited = model(IDS, attention_mask=mask)
        hook_count = tiny_models.count_hooks(model)
        tlp.orthogonalize_weights(model, DIRECTIONS, directory)
        assert torch.equal(model(IDS, attention_mask=mask), unedited) and tiny_models.count_hooks(model) == hook_count
        hooks = tlp.build_hooks(
            model, tlp.AblateDirection(DIRECTIONS), tlp.find_residual_sites(model), pos=slice(0, None)
        )
        with tlp.editing(model, hooks):
            expected = model(IDS, attention_mask=mask)
        loaded, report = transformers.AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
        assert not any(report.values())
        torch.testing.assert_close(loaded(IDS, attention_mask=mask).logits, expected, atol=tolerance, rtol=0)
    assert (expected - unedited).abs().max() > 5 * tolerance
    return loaded


@pytest.fixture
def build_bridge_model(model_kind, build_model):
    if model_kind != "bridge":
        pytest.skip("only a bridge holds a Hugging Face model")
    return build_model


@requires_latest_release
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_checkpoint_equals_the_hooks_on_every_architecture(name, tmp_path):
    # Square experts, whose shape does not show the output axis.
    overrides = {"gpt-oss": {"intermediate_size": WIDTH}, "Qwen3-MoE": {"moe_intermediate_size": WIDTH}}.get(name, {})
    model = build_bridge(build_reference(name, 64, tie_word_embeddings=True, **overrides))
    if name not in EXPECTED_ERRORS:
        export_and_compare(model, tmp_path / "checkpoint")
        return
    with pytest.raises(ValueError, match=EXPECTED_ERRORS[name]):
        tlp.orthogonalize_weights(model, DIRECTIONS, tmp_path / "checkpoint")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(("family", "dtype"), [("pythia", torch.float32), ("gpt2", torch.bfloat16)])
def test_checkpoint_has_the_models_dtype_and_the_published_tokenizer(
    build_bridge_model, make_tokenizer, family, dtype, tmp_path
):
    loaded = export_and_compare(build_bridge_model(family, dtype=dtype), tmp_path, 2e-4 if family == "pythia" else 0.3)
    assert loaded.dtype == dtype
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS) == make_tokenizer()(TEXTS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_unknown_writer_is_an_error(build_bridge_model, monkeypatch, dtype, tmp_path):
    monkeypatch.setattr(residual_writers, "_OUTPUT_PROJECTION", residual_writers.re.compile(r".*down_proj\.weight"))
    with pytest.raises(ValueError, match="block 0 still has the direction"):
        tlp.orthogonalize_weights(build_bridge_model("llama", dtype=dtype), DIRECTIONS, tmp_path)


def test_invalid_arguments_are_rejected_and_nothing_is_written(build_bridge_model, tmp_path):
    model = build_bridge_model()
    other_direction = tlp.extract(build_bridge_model(seed=1), TEXTS, "hook_embed")["hook_embed"].mean(0)
    for direction, message in [
        (torch.zeros(WIDTH), "is zero"),
        (torch.ones(5), "width 5"),
        (other_direction, "another"),
    ]:
        with pytest.raises(ValueError, match=message):
            tlp.orthogonalize_weights(model, direction, tmp_path)
    with model.hooks(fwd_hooks=[("hook_embed", lambda x, hook: x)]), pytest.raises(ValueError, match="has hooks"):
        tlp.orthogonalize_weights(model, DIRECTIONS, tmp_path)
    assert not any(tmp_path.iterdir())
    (tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(FileExistsError, match="new or empty"):
        tlp.orthogonalize_weights(model, DIRECTIONS, tmp_path)


def test_a_change_to_the_bridges_copy_of_a_fused_weight_is_not_lost(build_bridge_model, tmp_path):
    model = build_bridge_model("gpt2")
    model.blocks[1].attn.q.weight.data = 2 * model.blocks[1].attn.q.weight.data
    with pytest.raises(ValueError, match="changed after TransformerLens split them"):
        tlp.orthogonalize_weights(model, DIRECTIONS, tmp_path)


def test_converted_or_processed_weights_are_rejected(model_kind, build_model, tmp_path):
    model = build_model()
    if model_kind == "bridge":
        model.enable_compatibility_mode(disable_warnings=True)
    with pytest.raises(ValueError, match="has processed" if model_kind == "bridge" else "requires a TransformerBridge"):
        tlp.orthogonalize_weights(model, DIRECTIONS, tmp_path)
