import copy
import gc
import itertools
import weakref

import pytest
import torch

from tests.support.adapters import build_lora_model, get_lora_layers
from tests.support.architectures import build_bridge
from tests.support.tiny_models import RELEASE, build_hugging_face_model
from tl_probing.artifacts.model_identity import get_model_key, require_same_model
from tl_probing.lens.fingerprint import model_description as identity
from tl_probing.lens.fingerprint.setup_guard import SetupGuard
from tl_probing.lens.models.baseline_weights import use_random_weights

pytestmark = pytest.mark.model
requires_bridge = pytest.mark.skipif(RELEASE < 3, reason="TransformerLens 2 has no bridge")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def get_provenance(model):
    return {"model": identity.describe_model(model)}


def require_accepted(model, provenance):
    identity.require_matching_model(model, provenance, "The edit")


def assert_rejected(model, provenance, match="another model"):
    with pytest.raises(ValueError, match=match):
        require_accepted(model, provenance)


def build_llama(dtype=torch.float32, noise=0.0, family="llama", **overrides):
    torch.manual_seed(0)
    module = build_hugging_face_model(family, 200, **overrides)
    for weight in module.model.layers[1].mlp.parameters():
        weight.data.mul_(1 + noise * torch.randn(weight.shape))
    return build_bridge(module.to(dtype))


def test_model_matches_itself_in_every_pair_of_dtypes(build_model):
    provenances = [get_provenance(build_model(dtype=dtype)) for dtype in DTYPES]
    for first, second in itertools.permutations(provenances, 2):
        require_same_model(first, second, "The edit")
    assert [provenance["model"]["dtype"] for provenance in provenances] == ["float32", "bfloat16", "float16"]


@requires_bridge
def test_light_fine_tune_is_another_model_in_every_pair_of_dtypes():
    originals, tuned = ([get_provenance(build_llama(dtype, noise)) for dtype in DTYPES] for noise in (0, 1e-3))
    for first, second in itertools.product(originals, tuned):
        with pytest.raises(ValueError, match="weights"):
            require_same_model(first, second, "The edit")


def test_record_with_only_a_fingerprint_accepts_its_model(model, get_shared_model):
    for source in (model, get_shared_model("gpt2", dtype=torch.float16)):
        released = {"model": {key: get_provenance(source)["model"][key] for key in ("name", "fingerprint")}}
        require_accepted(model, released)
        require_same_model(get_provenance(model), released, "The edit")
        assert_rejected(get_shared_model("gpt2", seed=1), released)


@requires_bridge
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rope_parameters", {"rope_type": "default", "rope_theta": 5e5}),
        ("rope_parameters", {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}),
        ("sliding_window", None),
        ("rms_norm_eps", 1e-3),
        ("hidden_activation", "relu"),
        ("attn_logit_softcapping", None),
        ("final_logit_softcapping", 9.0),
        ("query_pre_attn_scalar", 4),
        ("layer_types", ["full_attention"] * 3),
        ("is_causal", False),
    ],
)
def test_setting_that_changes_activations_is_another_model(name, value):
    model = build_llama(family="gemma2")
    provenance = get_provenance(model)
    setattr(model.original_model.config, name, value)
    assert_rejected(model, provenance, match=f"configuration has {name}=")
    assert get_model_key(provenance) != get_model_key(get_provenance(model))


def test_other_settings_are_ignored(build_model, model_kind):
    model = build_model("llama")
    provenance = get_provenance(model)
    provenance["model"]["configuration"]["removed_in_a_later_release"] = 1
    model.cfg.model_name, model.cfg.default_prepend_bos = "renamed", False
    model.set_use_attn_result(True)
    if model_kind == "bridge":
        changes = {"use_cache": False, "_name_or_path": "/copy", "_attn_implementation": "sdpa", "pad_token_id": 7}
        changes |= {"max_position_embeddings": 64, "attention_dropout": 0.5, "added_in_a_later_release": 1}
        model.original_model.config.update(changes)
        model.original_model.config.rope_parameters |= {"type": "default", "partial_rotary_factor": 1.0}
    require_accepted(model, provenance)
    if model_kind == "hooked":
        model.cfg.rotary_base = 500_000
        assert_rejected(model, provenance, match="rotary_base=500000")


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.enable_adapters(False),
        lambda layer: layer.set_adapter("other"),
        lambda layer: layer.set_scale("default", 0.5),
        lambda layer: layer.merge(),
    ],
    ids=["disabled", "switched", "scaled", "merged"],
)
def test_adapter_state_is_part_of_the_model(make_tokenizer, change):
    _, model = build_lora_model(make_tokenizer(), ["q_proj"])
    provenance = get_provenance(model)
    require_accepted(model, provenance)
    change(get_lora_layers(model)[1])
    assert_rejected(model, provenance)


def test_model_with_disabled_adapters_is_its_base_model(make_tokenizer):
    reference, model = build_lora_model(make_tokenizer(), ["q_proj"])
    provenance = get_provenance(build_bridge(reference.unload()))
    assert_rejected(model, provenance, match="PEFT adapters")
    for layer in get_lora_layers(model):
        layer.enable_adapters(False)
    require_accepted(model, provenance)


def test_unchanged_model_is_sampled_once(build_model, monkeypatch):
    model, calls, describe_weights = build_model(), [], identity.describe_weights
    monkeypatch.setattr(identity, "describe_weights", lambda *args: calls.append(1) or describe_weights(*args))
    provenance = get_provenance(model)
    for _ in range(3):
        model(torch.tensor([[1, 2, 3]]))
        require_accepted(model, provenance)
        SetupGuard(provenance, "The monitor").check_model(model)
    assert len(calls) == 1


@pytest.mark.parametrize("change", ["in place", "through data", "data replaced", "parameter replaced"])
@torch.no_grad()
def test_weight_change_invalidates_the_cache(build_model, change):
    model = build_model()
    provenance = get_provenance(model)
    name, weight = next(iter(model.embed.named_parameters()))
    match change:
        case "in place":
            weight[0, 1] += 1
        case "through data":
            weight.data.mul_(2)
        case "data replaced":
            weight.data = weight.data.index_fill(1, torch.tensor([1]), 1)
        case "parameter replaced":
            owner, _, attribute = name.rpartition(".")
            setattr(model.embed.get_submodule(owner), attribute, torch.nn.Parameter(weight * 2))
    assert_rejected(model, provenance)


def test_temporary_weights_invalidate_the_cache(model):
    provenance = get_provenance(model)
    with use_random_weights(model, seed=0):
        baseline = get_provenance(model)
        assert_rejected(model, provenance)
    with use_random_weights(model, seed=1):
        assert_rejected(model, baseline)
    require_accepted(model, provenance)


def test_editing_a_provenance_does_not_change_the_cache(model):
    provenance = get_provenance(model)
    original = copy.deepcopy(provenance)
    provenance["model"]["configuration"]["is_causal"] = False
    assert_rejected(model, provenance)
    require_accepted(model, original)


def test_cache_does_not_keep_the_model_alive(build_model):
    model = build_model()
    require_accepted(model, get_provenance(model))
    reference = weakref.ref(next(model.parameters()))
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("EleutherAI/pythia-70m", "EleutherAI/pythia-70m"),
        ("gpt2", "gpt2"),
        ("/home/ada/models/mine/", "mine"),
        ("~/mine", "mine"),
        ("../../home/ada/mine", "mine"),
        (r"C:\Users\ada\mine", "mine"),
        ("ada/mine", "mine"),
        ("https://ada:secret@hub.invalid/org/mine?token=secret", "mine"),
    ],
)
def test_recorded_model_name_excludes_directories_and_credentials(model, name, expected, tmp_path, monkeypatch):
    (tmp_path / "ada/mine").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model.cfg, "model_name", name)
    assert identity.describe_model(model)["name"] == expected
