"""Replies decoded in shared passes equal those of `tlp.generate`, and their loss that of a plain forward pass."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import tl_probing as tlp
from tests.experiments.monitoring.test_conditional_edit import PROMPTS as GATED_PROMPTS
from tests.experiments.monitoring.test_conditional_edit import fit_monitor
from tests.support.accelerator import record_host_reads
from tests.support.architectures import ARCHITECTURES, build_bridge, build_reference
from tests.support.chat_templates import make_chat
from tests.support.pass_observer import count_tokens, record_passes, simulate_out_of_memory
from tests.support.tiny_models import TEXTS, WIDTH, count_hooks, requires_latest_release
from tl_probing.lens.decoding.layout import build_layout

VECTOR = torch.linspace(-2, 2, WIDTH).roll(5)
STEP_COUNT = 5
# Two prompts share a prefix, and most exceed the sliding window.
PROMPTS = [TEXTS[0], TEXTS[1], f"{TEXTS[0]} Who moved it?"]
FIRST, MIDDLE, LAST = (f"blocks.{layer}.hook_resid_post" for layer in range(3))


class Cap(tlp.Edit):
    def apply(self, x):
        return x.clamp(max=0.2)


def run_sweep(model, variants, prompts=PROMPTS, **options):
    options = {"max_new_tokens": STEP_COUNT, "n_random": 0} | options
    return tlp.generation_sweep(model, prompts, variants, scorer=lambda _, replies: list(map(len, replies)), **options)


def assert_matches_generate(model, variants, prompts=PROMPTS, **options):
    """Return the sweep's result, after comparing its text with that of one `generate` call for each variant."""
    result = run_sweep(model, variants, prompts, **options)
    options = {"max_new_tokens": STEP_COUNT} | options
    unedited = tlp.generate(model, prompts, **options)
    expected = [*tlp.generate(model, prompts, hooks, **options) for hooks in variants.values()]
    assert result.prompts["text"].tolist() == unedited
    assert result.examples["text"].tolist() == expected
    assert expected != unedited * len(variants)
    return result


def assert_same_replies(actual, expected):
    assert actual.examples["text"].tolist() == expected.examples["text"].tolist()
    np.testing.assert_allclose(actual.examples["fluency_loss"], expected.examples["fluency_loss"], atol=2e-4)


def build_two_layer_variants():
    return {
        "last token": [tlp.Steer(VECTOR).at(FIRST, pos=-1)],
        "two sites": [tlp.Steer(-VECTOR).at("blocks.1.hook_resid_pre", pos="all"), Cap().at(MIDDLE, pos="all")],
    }


def test_every_kind_of_hook_matches_generate(family_model, model_kind):
    # `HookedTransformer.generate`, the reference here, skips hook_embed.
    embedding_site = "hook_embed" if model_kind == "bridge" else "blocks.0.hook_resid_pre"
    variants = {
        "embedding": [tlp.Steer(VECTOR).at(embedding_site, pos=1)],
        "heads": [tlp.Ablate().at("blocks.1.attn.hook_z", pos="all", heads=[0, 2])],
        "mid-block": [tlp.Steer(VECTOR).at("blocks.1.hook_mlp_out", pos=-1)],
        "noise": [tlp.AddNoise(2.0).at(FIRST, pos="all")],
        "one vector for each prompt": [tlp.Steer(VECTOR * torch.tensor([[1], [-1], [2]])).at(MIDDLE, pos="all")],
        "prompt only": [tlp.Steer(VECTOR).at(FIRST, pos=slice(1, 3))],
        "new tokens only": [Cap().at(LAST, pos="all", during="new"), tlp.Steer(VECTOR).at(LAST, pos=-1)],
        "no hooks": [],
    }
    result = assert_matches_generate(family_model, variants)
    assert set(result.provenance["optimizations"].values()) == {"used"}


PLAIN_REASONS = {
    "Llama with dynamic NTK scaling": "rotary frequencies",
    "Phi-3 with LongRoPE": "rotary frequencies",
    "Qwen3.5": "not plain causal attention",
    "Mamba": "not plain causal attention",
    "GPT-Neo": "other numbers on packed tokens",
}


@requires_latest_release
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "BERT"])
def test_each_architecture_matches_unoptimized_generation(make_tokenizer, name):
    tokenizer = make_tokenizer()
    model = build_bridge(build_reference(name, len(tokenizer)), tokenizer)
    result = run_sweep(model, build_two_layer_variants(), PROMPTS[:2])
    with tlp.disable_optimizations():
        expected = run_sweep(model, build_two_layer_variants(), PROMPTS[:2])
    assert_same_replies(result, expected)
    assert PLAIN_REASONS.get(name, "packed") in result.provenance["path"]
    assert result.provenance["optimizations"]["batched_variants"] == "used"
    assert set(expected.provenance["optimizations"].values()) == {"not used: optimizations are disabled"}


@requires_latest_release
def test_blocks_that_read_earlier_blocks_keys_run_for_every_token(make_tokenizer):
    tokenizer = make_tokenizer()
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = build_bridge(build_reference("Gemma 4", len(tokenizer), num_kv_shared_layers=2, **layers), tokenizer)
    variants = {"late": [tlp.Steer(3 * VECTOR).at("blocks.2.hook_resid_pre", pos="all")]}
    result = assert_matches_generate(model, variants)
    assert result.provenance["path"] == "packed"
    assert "state of earlier blocks" in result.provenance["optimizations"]["shared_layers"]


@torch.no_grad()
def test_fluency_loss_is_the_unedited_loss_on_the_generated_tokens(model):
    hooks = [tlp.Steer(VECTOR).at(MIDDLE, pos="all")]
    result = run_sweep(model, {"steered": hooks}, stop_at_eos=False)
    for prompt, actual in zip(PROMPTS, result.examples["fluency_loss"], strict=True):
        tokens = model.to_tokens(prompt)
        for _ in range(STEP_COUNT):
            tokens = torch.cat([tokens, model.run_with_hooks(tokens, fwd_hooks=hooks)[:, -1:].argmax(-1)], dim=1)
        expected = F.cross_entropy(model(tokens)[0, -STEP_COUNT - 1 : -1], tokens[0, -STEP_COUNT:])
        assert actual == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("filters", [{"temperature": 0.7, "top_k": 20}, {"top_p": 0.8}])
def test_samples_match_generate_whatever_the_batch(model, filters):
    options = {"do_sample": True, "seed": 3, **filters}
    result = assert_matches_generate(model, build_two_layer_variants(), [*PROMPTS, PROMPTS[0]], **options)
    assert result.prompts["text"][0] != result.prompts["text"][3]
    assert_same_replies(
        run_sweep(model, build_two_layer_variants(), [*PROMPTS, PROMPTS[0]], memory=1 << 17, **options), result
    )


def test_chat_replies_match_generate_under_role_selectors(make_chat_model):
    model = make_chat_model(style="sentencepiece", family="llama")
    chats = [make_chat(text, system=TEXTS[3]) for text in TEXTS[:2]] + [make_chat(TEXTS[1], "Yes")]
    variants = {role: [tlp.Steer(VECTOR).at(FIRST, pos=tlp.Role(role))] for role in ("user", "assistant")}
    result = assert_matches_generate(model, variants, chats)

    def count_messages(prompts, replies):
        for messages, reply in zip(prompts, replies, strict=True):
            messages.append({"role": "assistant", "content": reply})
        return list(map(len, prompts))

    assert result.rescore(count_messages).examples["value"].tolist() == [len(chat) + 1 for chat in chats] * 2


def test_standing_edits_act_in_every_variant_and_in_the_loss(model):
    standing = [tlp.Steer(VECTOR.flip(0)).at(FIRST, pos=-1), tlp.AddNoise(0.5).at(LAST, pos="all")]
    with tlp.editing(model, standing):
        result = assert_matches_generate(model, build_two_layer_variants())
        with tlp.disable_optimizations():
            assert_same_replies(result, run_sweep(model, build_two_layer_variants()))
    assert result.provenance["path"] == "packed"
    assert result.prompts["text"].tolist() != tlp.generate(model, PROMPTS, max_new_tokens=STEP_COUNT)


@pytest.mark.parametrize("kind", ["token", "mean"])
def test_conditional_edits_match_generate(model, kind):
    edit = tlp.ConditionalEdit(tlp.Steer(VECTOR, 2), fit_monitor(model, kind))
    variants = {site: [edit.at(site, pos="all")] for site in (FIRST, MIDDLE)}
    result = assert_matches_generate(model, variants, GATED_PROMPTS)
    assert result.provenance["path"] == "packed"
    by_site = run_sweep(model, {MIDDLE: edit}, GATED_PROMPTS, pos="all", n_random=1)
    with tlp.disable_optimizations():
        assert_same_replies(by_site, run_sweep(model, {MIDDLE: edit}, GATED_PROMPTS, pos="all", n_random=1))
    ungated = run_sweep(model, {MIDDLE: edit.edit}, GATED_PROMPTS, pos="all", n_random=1)
    assert by_site.examples["text"].tolist() != ungated.examples["text"].tolist()


def test_a_standing_monitor_reads_each_generated_token_once(model):
    hooks = [fit_monitor(model, "token").at(pos="all") for _ in range(2)]
    with tlp.editing(model, hooks[:1]):
        run_sweep(model, {"no hooks": []}, PROMPTS[:1])
    tlp.generate(model, PROMPTS[:1], hooks[1:], max_new_tokens=STEP_COUNT)
    actual, expected = (hook.readings.table.query("generated")["score"] for hook in hooks)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_opaque_hooks_take_the_plain_path(model):
    with tlp.editing(model, [(FIRST, lambda x, hook: x.roll(1, -1)), Cap().at(LAST, pos="all", during="new")]):
        result = assert_matches_generate(model, build_two_layer_variants())
    assert result.provenance["path"] == "plain: the model has hooks attached"


def test_only_variants_at_unpackable_sites_take_the_plain_path(model):
    site = "blocks.0.attn.hook_pattern"
    variants = build_two_layer_variants() | {
        f"head {head}": [tlp.Ablate().at(site, pos="all", heads=head)] for head in (0, 1)
    }
    assert assert_matches_generate(model, variants).provenance["path"] == f"plain: a variant edits {site}"


def test_a_non_finite_variant_does_not_affect_the_others(model):
    class Overflow(tlp.Edit):
        def apply(self, x):
            return x * torch.inf

    variants = build_two_layer_variants()
    result = run_sweep(model, variants | {"overflow": [Overflow().at(FIRST, pos=-1)]})
    result.examples = result.examples.query("variant != 'overflow'")
    assert_same_replies(result, run_sweep(model, variants))


def test_finished_replies_are_dropped(model):
    variants = build_two_layer_variants()
    # The first prompt's replies end at once.
    first_texts = run_sweep(model, variants, PROMPTS[:1], max_new_tokens=1)
    texts = {*first_texts.examples["text"], *first_texts.prompts["text"]}
    stop_ids = [token for token in range(model.cfg.d_vocab) if model.tokenizer.decode([token]) in texts]
    with record_passes(model) as all_passes:
        run_sweep(model, variants, max_new_tokens=8, stop_at_eos=False)
    with record_passes(model) as passes:
        result = run_sweep(model, variants, max_new_tokens=8, eos_token_id=stop_ids)
    assert result.examples["token_count"].nunique() > 1
    assert count_tokens(passes[1:]) < 0.8 * count_tokens(all_passes[1:])
    assert_matches_generate(model, variants, max_new_tokens=8, eos_token_id=stop_ids)


def test_prompts_and_equal_replies_run_once(model):
    prompt = torch.arange(1, 61)[None]
    # These edits are too weak to change a reply, so all variants share one unedited sequence.
    variants = {str(index): [tlp.Steer(VECTOR, 1e-5 * (index + 1)).at(FIRST, pos=-1)] for index in range(15)}
    run_sweep(model, variants, prompt, max_new_tokens=1)
    with record_passes(model) as passes:
        run_sweep(model, variants, prompt, stop_at_eos=False)
    assert len(passes) == STEP_COUNT
    assert count_tokens(passes) <= 1.1 * (60 + 16 * STEP_COUNT)


def test_batches_shrink_after_out_of_memory(model):
    variants = {str(strength): [tlp.Steer(VECTOR, strength).at(FIRST, pos="all")] for strength in range(1, 5)}
    expected = run_sweep(model, variants)
    hook_count = count_hooks(model)
    with simulate_out_of_memory(model, 70) as passes:
        assert_same_replies(run_sweep(model, variants), expected)
    assert max(rows * slots for rows, slots in passes) > 70
    assert count_hooks(model) == hook_count


def test_host_reads_in_a_step_do_not_grow_with_variants_or_layers(model, monkeypatch):
    # A layout's tensors are always on the host.
    monkeypatch.setattr(
        "tests.support.accelerator._READING_METHODS", ("cpu", "item", "tolist", "__bool__", "__float__")
    )

    def count_step_reads(sites, variant_count):
        variants = {
            str(index): [tlp.Steer(VECTOR, index + 1).at(site, pos=-1) for site in sites]
            for index in range(variant_count)
        }
        counts = []
        with record_host_reads() as reads, record_passes(model, lambda _: counts.append(len(reads))):
            run_sweep(model, variants, stop_at_eos=False, n_random=2)
        return counts[-1] - counts[-2]

    assert count_step_reads([FIRST], 1) == count_step_reads([FIRST, MIDDLE, LAST], 4) <= 6


@settings(max_examples=40)
@given(st.integers(0, 10_000), st.sampled_from([None, 1, 3, 8]))
def test_each_slot_attends_exactly_once_to_each_ancestor(seed, row_width):
    rng = np.random.default_rng(seed)
    paths = [tuple(rng.integers(2, size=rng.integers(1, 7)).tolist()) for _ in range(12)]
    nodes = {}
    history = np.zeros((len(paths), 6), dtype=int)
    for row, path in zip(history, paths, strict=True):
        row[: len(path)] = [nodes.setdefault(path[: end + 1], len(nodes) + 1) for end in range(len(path))]
    distinct = [paths.index(path) for path in dict.fromkeys(paths)]
    history, position = history[distinct], np.array([len(paths[index]) - 1 for index in distinct])
    layout, slot_nodes = build_layout(history, np.zeros_like(position), position, 8, row_width)
    key_nodes = np.hstack([layout.prefix, slot_nodes])
    for token, (row, slot) in enumerate(zip(*(layout.example >= 0).nonzero(), strict=True)):
        is_visible = layout.is_visible[row, slot].numpy()
        visible = sorted(zip(layout.key_positions[row][is_visible].tolist(), key_nodes[row, is_visible], strict=True))
        assert visible == list(enumerate(history[token, : position[token] + 1]))
