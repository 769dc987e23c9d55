"""Head layouts, sites that cannot be edited, batch composition and random weights on unusual architectures."""

import numpy as np
import pytest
import torch

import tl_probing as tlp
from tests.support.architectures import (
    ARCHITECTURES,
    HEAD_COUNT,
    HEAD_WIDTH,
    LAYER_COUNT,
    ROPE_LENGTH,
    WIDTH,
    build_bridge,
    build_reference,
)
from tests.support.tiny_models import requires_latest_release
from tl_probing.lens.hook_points.heads import view_heads
from tl_probing.lens.hook_points.hook_scope import HookScope
from tl_probing.lens.hook_points.sites import require_editable, view_by_position
from tl_probing.lens.models.baseline_weights import use_random_weights, use_shuffled_layers
from tl_probing.lens.passes.batching import plan_batches
from tl_probing.lens.tokenization.tokens import Tokens

pytestmark = requires_latest_release

VOCABULARY_SIZE = 50
IDS = torch.randint(3, VOCABULARY_SIZE, (3, 7), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


def build_model(name, **options):
    return build_bridge(build_reference(name, VOCABULARY_SIZE, **options))


def list_batches(model, lengths, **options):
    tokens = Tokens([[3] * length for length in lengths], np.zeros(len(lengths), dtype=bool))
    return [tokens.lengths[batch].tolist() for batch in plan_batches(model, tokens, 1024, **options)]


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("OPT", None),
        ("Gemma 4", None),
        ("DeepSeek-V3", None),
        ("GPT-2", "use_attn_in"),
        ("Llama", "use_split_qkv_input"),
    ],
)
@pytest.mark.filterwarnings("ignore:A hook on")
def test_site_is_editable_exactly_if_noise_there_changes_the_logits(name, flag):
    model = build_model(name)
    if flag:
        getattr(model, f"set_{flag}")(True)
    unedited, has_effect, is_accepted = model(IDS), {}, {}
    for site, point in model.hook_dict.items():
        if not site.startswith("blocks.1."):
            continue

        def add_noise(activation, site=site, point=point):
            try:
                view_by_position(activation, site, point)
            except ValueError:
                return None
            has_effect[site] = False
            return activation + torch.randn_like(activation)

        with HookScope() as scope:
            scope.add_hook(point, add_noise)
            logits = model(IDS)
        if site in has_effect:
            has_effect[site] = not torch.allclose(logits, unedited, atol=1e-4)
            try:
                require_editable(model, site, point)
                is_accepted[site] = True
            except ValueError:
                is_accepted[site] = False
    assert len(has_effect) > 20 and is_accepted == has_effect


def test_gated_queries_exclude_their_gates():
    model, site, queries = build_model("Qwen3.5"), "blocks.1.attn.hook_q", "blocks.1.attn.q_norm.hook_in"
    activations = tlp.extract(model, IDS, [site, queries])
    assert activations.n_heads[site] == HEAD_COUNT and torch.equal(activations[site], activations[queries])

    hooks = [tlp.Ablate().at(edited_site, pos=-1, heads=1) for edited_site in (site, queries)]
    scores = tlp.run_variants(model, IDS, [[hook] for hook in hooks], metric=tlp.KL())
    assert scores.min() > 1e-5 and scores[0] == pytest.approx(scores[1], rel=1e-3)
    torch.testing.assert_close(*(model.run_with_hooks(IDS, fwd_hooks=[hook]) for hook in hooks))


def test_head_count_that_contradicts_the_model_is_rejected():
    with pytest.raises(ValueError, match=r"into 8 heads .* has 4 query heads"):
        view_heads(build_model("Llama"), "blocks.0.attn.hook_z", torch.zeros(1, 3, 2 * HEAD_COUNT, HEAD_WIDTH // 2))


def test_resid_mid_of_a_post_norm_block_is_rejected_in_extraction():
    with pytest.raises(ValueError, match="fires after the MLP"):
        tlp.extract(build_model("BERT"), IDS, "blocks.0.hook_resid_mid")


@pytest.mark.parametrize("name", ["OLMo 2", "Gemma 4", "Granite", "OPT"])
def test_resid_mid_is_the_block_input_plus_attention(name):
    sites = [f"blocks.1.hook_{suffix}" for suffix in ("resid_pre", "attn_out", "resid_mid")]
    activations = tlp.extract(build_model(name), IDS, sites, pos="all")
    block_input, attention, middle = (np.asarray(activations[site]) for site in sites)
    np.testing.assert_allclose(middle, block_input + attention, atol=1e-5)


def test_longrope_batches_keep_one_set_of_frequencies():
    model, lengths = build_model("Phi-3 with LongRoPE"), [ROPE_LENGTH + offset for offset in (2, 1, 0, -1, -4, -5)]
    assert list_batches(model, lengths) == [lengths[:2], lengths[2:]]
    # Prompts that pass the limit while generating do so at different steps.
    assert list_batches(model, lengths, new_token_count=4) == [lengths[:2], lengths[2:3], lengths[3:4], lengths[4:]]
    assert list_batches(build_model("Llama"), lengths, new_token_count=4) == [lengths]


def test_callable_metric_rejects_prompts_with_different_rope_frequencies():
    mask = (torch.arange(ROPE_LENGTH + 1) < torch.tensor([[ROPE_LENGTH + 1], [ROPE_LENGTH]])).long()
    with pytest.raises(ValueError, match="one padded batch"):
        tlp.run_variants(
            build_model("Phi-3 with LongRoPE"), 3 * mask, [[]], metric=lambda x: x[:, -1, 0], attention_mask=mask
        )


def test_bidirectional_model_is_padded_only_if_it_ignores_masked_tokens():
    assert list_batches(build_model("BERT"), [5, 4]) == [[5, 4]]
    model = build_model("BERT")
    encoder = model.original_model.bert.encoder
    forward = encoder.forward
    encoder.forward = lambda hidden, *args, **kwargs: forward(hidden + hidden.mean(1, keepdim=True), *args, **kwargs)
    assert list_batches(model, [5, 4]) == [[5], [4]]


@pytest.mark.parametrize("name", ["Gemma 3", "Gemma 4", "Qwen3.5", "DeepSeek-V3", "gpt-oss", "Mamba"])
def test_random_weights_have_unit_norm_gains_and_no_trained_state(name):
    models, logits = [build_model(name, seed=seed) for seed in (0, 1)], []
    for model in models:
        before = model(IDS)
        with use_random_weights(model):
            logits.append(model(IDS))
        assert torch.equal(model(IDS), before)
    assert torch.equal(*logits) and logits[0].isfinite().all()

    # Hugging Face initializes every norm to a gain of 1, whichever way it is parameterized.
    module = models[0].original_model
    untrained = type(module)(module.config).state_dict()
    with use_random_weights(models[0]):
        actual = {key.replace("._original_component", ""): value for key, value in module.named_parameters()}
        keys = [key for key in untrained if "norm" in key]
        assert len(keys) > LAYER_COUNT and all(torch.equal(actual[key], untrained[key]) for key in keys)


def test_random_mamba_weights_follow_its_initialization():
    model = build_model("Mamba")
    with use_random_weights(model):
        mixer = model.blocks[0].mixer.original_component
        time_steps = torch.nn.functional.softplus(mixer.dt_proj.bias)
        assert time_steps.min() >= 1e-3 and time_steps.max() <= 0.1
        torch.testing.assert_close(mixer.A_log.exp(), torch.arange(1.0, 5).expand(2 * WIDTH, -1))
        assert float(mixer.conv1d.weight.std()) == pytest.approx(0.5 / 3**0.5, rel=0.15)


def test_random_expert_outputs_are_scaled_like_those_of_an_mlp():
    model = build_model("Qwen3-MoE")
    with use_random_weights(model):
        experts = model.blocks[0].mlp.original_component.experts
        assert float(experts.gate_up_proj.std()) == pytest.approx(0.02, rel=0.1)
        assert float(experts.down_proj.std()) == pytest.approx(0.02 / (2 * LAYER_COUNT) ** 0.5, rel=0.1)


def test_shuffled_layers_move_trained_buffers_with_their_weights():
    reference = build_reference("DeepSeek-V3", VOCABULARY_SIZE, first_k_dense_replace=0)
    model = build_bridge(reference)
    first, second = reference.get_submodule(ARCHITECTURES["DeepSeek-V3"].blocks)
    reference.model.layers = torch.nn.ModuleList([second, first])
    with use_shuffled_layers(model):
        torch.testing.assert_close(model(IDS), reference(IDS, use_cache=False).logits, atol=1e-4, rtol=1e-4)
