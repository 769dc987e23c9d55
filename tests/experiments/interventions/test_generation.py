from functools import partial

import pytest
import torch

import tl_probing as tlp
from tests.support.architectures import build_bridge, build_reference
from tests.support.pass_observer import simulate_out_of_memory
from tests.support.tiny_models import RELEASE, TEXTS, WIDTH, requires_latest_release

SITE, STEPS = "blocks.0.hook_resid_post", 6
VECTOR = 2 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
OPTIONS = {"max_new_tokens": STEPS, "stop_at_eos": False}


@torch.no_grad()
def generate_reference(model, text, is_edited):
    """Greedy decoding with full forward passes. `is_edited(position, prompt_length)` says which tokens are steered."""
    tokens = model.to_tokens(text)
    length = tokens.shape[1]

    def steer(x, hook):
        return x + torch.tensor([is_edited(position, length) for position in range(x.shape[1])])[:, None] * VECTOR

    for _ in range(STEPS):
        logits = model.run_with_hooks(tokens, fwd_hooks=[(SITE, steer)])
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
    return tokens[0, length:].tolist()


def skip_if_generate_is_broken(model, cache):
    tokens = model.generate(
        model.to_tokens(TEXTS[0]), do_sample=False, verbose=False, use_past_kv_cache=cache, **OPTIONS
    )
    if tokens[0, -STEPS:].tolist() != generate_reference(model, TEXTS[0], lambda position, length: False):
        pytest.skip("this release's generate is incorrect on this model, even with no hooks")


CASES = [
    ({"pos": -1}, lambda position, length: position >= length - 1),
    ({"pos": -1, "during": "prompt"}, lambda position, length: position == length - 1),
    ({"pos": "all"}, lambda position, length: position >= 1),
    ({"pos": "all", "during": "new"}, lambda position, length: position >= length),
    ({"pos": slice(1, 4)}, lambda position, length: 1 <= position < 4),
    ({"pos": -2, "during": "both"}, lambda position, length: position == length - 2 or position >= length),
]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(("hook_options", "is_edited"), CASES)
def test_batched_text_is_the_same_with_the_cache_on_and_off(get_shared_model, family, hook_options, is_edited):
    model, hook = get_shared_model(family), tlp.Steer(VECTOR).at(SITE, **hook_options)
    expected = [model.tokenizer.decode(generate_reference(model, text, is_edited)) for text in TEXTS]
    assert expected != tlp.generate(model, TEXTS, **OPTIONS)
    for cache in (True, False):
        assert tlp.generate(model, TEXTS, [hook], use_past_kv_cache=cache, batch_tokens=4096, **OPTIONS) == expected


@pytest.mark.parametrize(("hook_options", "is_edited"), CASES)
@pytest.mark.parametrize("cache", [True, False])
def test_hook_position_is_stable_in_model_generate(model, hook_options, is_edited, cache):
    skip_if_generate_is_broken(model, cache)
    expected = [generate_reference(model, text, is_edited) for text in TEXTS[:2]]
    options = {"do_sample": False, "verbose": False, "use_past_kv_cache": cache, **OPTIONS}
    with model.hooks(fwd_hooks=[tlp.Steer(VECTOR).at(SITE, **hook_options)]):
        assert [model.generate(model.to_tokens(text), **options)[0, -STEPS:].tolist() for text in TEXTS[:2]] == expected


def test_per_example_patches_and_positions_are_independent_of_batching(model):
    sources, positions = 3 * torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(1)), [1, -1, 4, 2]
    batched = tlp.generate(model, TEXTS, tlp.Patch(sources).at(SITE, pos=positions), batch_tokens=30, **OPTIONS)
    individually = [
        tlp.generate(model, text, tlp.Patch(source).at(SITE, pos=pos, during="prompt"), **OPTIONS)[0]
        for text, source, pos in zip(TEXTS, sources, positions, strict=True)
    ]
    assert batched == individually


def test_text_ends_before_the_stop_token(model):
    tokens = generate_reference(model, TEXTS[0], lambda position, length: False)
    expected = model.tokenizer.decode(tokens[: tokens.index(tokens[3])])
    assert tlp.generate(model, TEXTS[0], max_new_tokens=STEPS, eos_token_id=tokens[3]) == [expected]


def test_user_supplied_cache_continues_the_positions(model, model_kind):
    skip_if_generate_is_broken(model, True)
    tokens, hook = model.to_tokens(TEXTS[0]), tlp.Steer(VECTOR).at(SITE, pos=slice(1, None))
    if model_kind == "bridge":
        from transformers import DynamicCache

        cache = {"past_key_values": DynamicCache()}
    else:
        import transformer_lens

        exports = vars(transformer_lens)
        cache_class = exports.get("TransformerLensKeyValueCache") or exports["HookedTransformerKeyValueCache"]
        cache = {"past_kv_cache": cache_class.init_cache(model.cfg, "cpu", 1)}
    with torch.no_grad(), model.hooks(fwd_hooks=[hook]):
        full = model(tokens)
        model(tokens[:, :-2], **cache)
        torch.testing.assert_close(model(tokens[:, -2:], **cache), full[:, -2:], atol=1e-4, rtol=1e-4)


def test_unsatisfiable_requests_are_rejected(model):
    with pytest.raises(ValueError, match="too long"):
        tlp.generate(model, TEXTS, max_new_tokens=90)
    with pytest.raises(ValueError, match="not part of a generate call"):
        model.run_with_hooks(TEXTS[0], fwd_hooks=[tlp.Ablate().at(SITE, pos=-1, during="new")])
    patch = tlp.Patch(torch.zeros(1, model.to_tokens(TEXTS[0]).shape[1], WIDTH))
    with pytest.raises(ValueError, match="no values for generated tokens"):
        tlp.generate(model, TEXTS[0], patch.at(SITE, pos=-1), **OPTIONS)


def test_seed_repeats_samples_and_keeps_global_state(model):
    state = torch.get_rng_state()
    first, repeated, other = (tlp.generate(model, TEXTS, do_sample=True, seed=seed, **OPTIONS) for seed in (0, 0, 1))
    assert first == repeated != other
    assert torch.equal(state, torch.get_rng_state())


def test_prepend_bos_is_applied(model):
    expected = tlp.generate(model, model.to_tokens(TEXTS[0], prepend_bos=False), **OPTIONS)
    assert tlp.generate(model, TEXTS[0], prepend_bos=False, **OPTIONS) == expected
    assert tlp.generate(model, TEXTS[0], **OPTIONS) != expected


@pytest.mark.parametrize("cache", [True, False])
def test_one_token_prompt_is_distinguished_from_generated_tokens(model, cache):
    hook = tlp.Steer(VECTOR).at(SITE, pos=-1, during="prompt")
    expected = model.tokenizer.decode(generate_reference(model, "", lambda position, length: position < length))
    assert tlp.generate(model, model.to_tokens(""), [hook], use_past_kv_cache=cache, **OPTIONS) == [expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 0.1}, "temprature"),
        ({"num_return_sequences": 2}, "num_return_sequences"),
        ({"top_k": 5}, "top_k=5 has no effect"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"batch_tokens": -1}, "batch_tokens must be at least 1"),
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"hooks": tlp.Steer(VECTOR)}, "hooks must be"),
    ],
)
def test_invalid_options_are_rejected(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tlp.generate(model, TEXTS, **options)


@pytest.mark.parametrize("pos", [tlp.Role("assistant", turn=-1), tlp.Role("assistant", turn=-1)[-1]])
def test_last_assistant_turn_is_the_generated_reply(build_model, pos):
    model = build_model()
    model.tokenizer.chat_template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), TEXTS, strict=False)]

    def generate_with(**hook_options):
        return tlp.generate(model, [chat], [tlp.Steer(3 * VECTOR).at(SITE, **hook_options)], **OPTIONS)

    assert generate_with(pos=pos) == generate_with(pos=-1, during="new")
    previous_reply = tlp.Turn(1)[-1] if pos.is_one_token else tlp.Turn(1)
    assert generate_with(pos=pos, during="prompt") == generate_with(pos=previous_reply) != generate_with(pos=pos)


@pytest.mark.skipif(RELEASE < 3, reason="Mamba needs the bridge")
def test_recurrent_model_generates_the_reference_text(make_tokenizer):
    make_tokenizer = make_tokenizer()
    reference = build_reference("Mamba", len(make_tokenizer))
    model = build_bridge(reference, make_tokenizer)
    prompts = [[5, 6, 7, 8, 9], [10, 11]]
    expected = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        for _ in range(STEPS):
            ids = torch.cat([ids, reference(ids).logits[:, -1:].argmax(-1)], dim=1)
        expected.append(make_tokenizer.decode(ids[0, len(prompt) :]))
    assert tlp.generate(model, prompts, **OPTIONS) == expected


@requires_latest_release
def test_site_that_the_cache_skips_raises(make_tokenizer):
    make_tokenizer = make_tokenizer()
    model = build_bridge(build_reference("Mamba", len(make_tokenizer)), make_tokenizer)
    with pytest.raises(ValueError, match="use_past_kv_cache=False"):
        tlp.generate(model, TEXTS[0], [tlp.Ablate().at("blocks.0.mixer.conv1d.hook_in", pos=-1)], **OPTIONS)


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "seed": 3, "top_k": 50}])
def test_text_is_independent_of_batch_size_and_out_of_memory_errors(model, sampling):
    generate = partial(tlp.generate, model, [TEXTS[0]] * 3 + TEXTS, **OPTIONS, **sampling)
    expected = generate()
    assert generate(batch_tokens=1) == expected
    with simulate_out_of_memory(model, 30):
        assert generate() == expected
    assert len(set(expected[:3])) == (3 if sampling else 1)


@torch.no_grad()
def test_samples_follow_the_models_probabilities(model):
    logits, ids = model(model.to_tokens(TEXTS[1]))[0, -1].topk(3)
    options = {"max_new_tokens": 1, "stop_at_eos": False, "do_sample": True, "top_k": 3, "temperature": 0.3}
    texts = tlp.generate(model, [TEXTS[1]] * 1000, seed=0, **options)
    frequencies = torch.tensor([texts.count(model.tokenizer.decode(token)) / len(texts) for token in ids])
    torch.testing.assert_close(frequencies, (logits / 0.3).softmax(0), atol=0.05, rtol=0)
