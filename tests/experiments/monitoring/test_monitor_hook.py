import gc
import html
import re
import weakref
from contextlib import contextmanager
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tests.support.pass_observer import record_passes, simulate_out_of_memory
from tests.support.tiny_models import TEXTS, count_hooks, get_cached_activation
from tl_probing.lens.models.interface import is_bridge

SITE = "blocks.1.hook_resid_post"
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)


@cache
def fit_monitor(model, site=SITE, **extraction_options):
    texts = tlp.read_example().texts[:40]
    acts = tlp.extract(model, texts, site, labels=[len(text) % 2 for text in texts], **extraction_options)
    return tlp.Monitor(tlp.LinearProbe(C=0.1).fit(acts[site], acts.rows["label"]), acts)


def compute_reference_scores(monitor, model, prompt):
    """Return the probe's log-odds for every token of one unpadded prompt, from the activation cache."""
    return monitor.probe.decision_function(get_cached_activation(model, prompt, monitor.site).flatten(1))


def get_scores(readings, example):
    return readings.table.loc[readings.table["example"] == example, "score"].to_numpy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@contextmanager
def patch_attribute(owner, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        yield


@pytest.mark.parametrize("side", ["right", "left"])
def test_padded_batch_scores_match_single_texts_and_logits_are_unchanged(model, side):
    monitor = fit_monitor(model)
    all_tokens_hook, last = monitor.at(pos="all"), monitor.at(pos=-1)
    with patch_attribute(model.tokenizer, "padding_side", side):
        assert torch.equal(model.run_with_hooks(TEXTS, fwd_hooks=[all_tokens_hook, last]), model(TEXTS))
    assert all_tokens_hook.readings.texts == TEXTS
    for example, text in enumerate(TEXTS):
        assert_close(get_scores(all_tokens_hook.readings, example), compute_reference_scores(monitor, model, text)[1:])
        assert (
            all_tokens_hook.readings.table.query("example == @example")["text"].tolist()
            == model.to_str_tokens(text)[1:]
        )
    assert_close(last.readings.table["probability"], monitor.score(model, TEXTS)["probability"])
    assert_close(all_tokens_hook.readings.by_text["score"], last.readings.table["score"])


@pytest.mark.parametrize(
    ("site", "heads"),
    [("blocks.1.hook_resid_mid", None), ("blocks.1.ln1.hook_normalized", None), ("blocks.1.attn.hook_z", (3, 1))],
)
def test_other_sites_are_scored_once_and_match_extraction(model, site, heads):
    monitor = fit_monitor(model, site, heads=heads)
    hooks_before = count_hooks(model)
    expected = monitor.probe.decision_function(tlp.extract(model, TEXTS, site, pos="all", heads=heads)[site])
    for attach in (lambda hook: model.hooks(fwd_hooks=[hook]), lambda hook: tlp.editing(model, [hook])):
        with attach(hook := monitor.at(pos="all")):
            logits = model(TEXTS)
        assert_close(hook.readings.table["score"], expected)
        assert torch.equal(logits, model(TEXTS))
    assert_close(monitor.scan(model, TEXTS, pos="all").table["score"], expected)
    assert count_hooks(model) == hooks_before


@pytest.mark.parametrize("kv_cache", [True, False])
def test_generation_is_unchanged_and_scores_match_a_single_pass(model, kv_cache):
    monitor = fit_monitor(model)
    options = {"max_new_tokens": 5, "stop_at_eos": False, "use_past_kv_cache": kv_cache}
    all_tokens_hook, new_tokens_hook = monitor.at(pos="all"), monitor.at(pos=-1, during="new")
    generated = tlp.generate(model, TEXTS, [all_tokens_hook, new_tokens_hook], batch_tokens=40, **options)
    assert generated == tlp.generate(model, TEXTS, **options)
    for example, text in enumerate(TEXTS):
        tokens = model.to_tokens(text)
        for _ in range(4):
            tokens = torch.cat([tokens, model(tokens, attention_mask=torch.ones_like(tokens))[:, -1:].argmax(-1)], 1)
        expected = compute_reference_scores(monitor, model, tokens)
        assert_close(get_scores(all_tokens_hook.readings, example), expected[1:])
        assert_close(get_scores(new_tokens_hook.readings, example), expected[-4:])
        example_rows = all_tokens_hook.readings.table.query("example == @example")
        assert example_rows["position"].tolist() == list(range(1, tokens.shape[1]))
        assert example_rows["generated"].tolist()[-5:] == [False, True, True, True, True]
        assert (text + generated[example]).startswith(all_tokens_hook.readings.texts[example])


def test_scoring_stops_when_an_example_finishes(model):
    tokens = torch.tensor([[0, 7, 8, 9], [0, 40, 50, 60]])
    sequences = tokens
    for _ in range(5):
        sequences = torch.cat(
            [sequences, model(sequences, attention_mask=torch.ones_like(sequences))[:, -1:].argmax(-1)], 1
        )
    generated = sequences[:, 4:].tolist()
    eos_id = int(sequences[0, 6])
    hook = fit_monitor(model).at(pos="all", during="new")
    tlp.generate(model, tokens, [hook], max_new_tokens=6, eos_token_id=eos_id)
    lengths = [row.index(eos_id) if eos_id in row else 5 for row in generated]
    assert lengths[0] != lengths[1]
    assert [len(get_scores(hook.readings, example)) for example in (0, 1)] == lengths


def test_hook_follows_the_models_native_sampling(model):
    monitor = fit_monitor(model)
    tokens = torch.tensor([[5, 7, 8, 9], [6, 40, 50, 60]])
    options = {"max_new_tokens": 4, "do_sample": True, "stop_at_eos": False}
    calls = [lambda: model.generate(tokens, verbose=False, use_past_kv_cache=False, **options)]
    calls += [lambda: model.hf_generate(tokens, use_cache=False, **options)] * is_bridge(model)
    for call in calls:
        torch.manual_seed(1)
        expected = call()
        torch.manual_seed(1)
        with model.hooks(fwd_hooks=[hook := monitor.at(pos=slice(0, None))]):
            assert torch.equal(call(), expected)
        # An incomplete multi-byte character is omitted.
        assert hook.readings.texts == [text.rstrip("\ufffd") for text in model.tokenizer.batch_decode(expected[:, :-1])]


@pytest.mark.parametrize("pool", ["mean", "max", "first"])
def test_pooled_probe_scores_each_prefix(model, pool):
    monitor = fit_monitor(model, pool=pool)
    assert_close(monitor.scan(model, TEXTS, pos=slice(None)).by_text["score"], monitor.score(model, TEXTS)["score"])
    hook = monitor.at(pos="all")
    tokens = model.to_tokens(TEXTS[1])
    tlp.generate(model, tokens, [hook], max_new_tokens=3, stop_at_eos=False)
    for _ in range(2):
        tokens = torch.cat([tokens, model(tokens, attention_mask=torch.ones_like(tokens))[:, -1:].argmax(-1)], 1)
    rows = get_cached_activation(model, tokens, SITE)[1:]
    reduce = {"mean": lambda x: x.mean(0), "max": lambda x: x.amax(0), "first": lambda x: x[0]}[pool]
    prefix_pools = torch.stack([reduce(rows[:end]) for end in range(1, len(rows) + 1)])
    assert_close(hook.readings.table["score"], monitor.probe.decision_function(prefix_pools))


def test_example_indices_continue_until_cleared_and_earlier_edits_apply(model):
    monitor = fit_monitor(model)
    hook = monitor.at(pos=-1)
    steering_hook = tlp.Steer(monitor.probe.direction(), 2.0).at(SITE, pos=-1)
    model.run_with_hooks(TEXTS[:2], fwd_hooks=[hook])
    model.run_with_hooks(TEXTS[:2], fwd_hooks=[steering_hook, hook])
    table = hook.readings.table
    assert table["example"].tolist() == [0, 1, 2, 3]
    assert_close(table["score"][2:].to_numpy() - table["score"][:2], 2 * np.linalg.norm(monitor.probe.coef_))
    hook.clear()
    with pytest.raises(ValueError, match="scored no tokens yet"):
        _ = hook.readings


def test_hook_preserves_gradients_and_holds_no_model_reference(build_model):
    model = build_model()
    hook = fit_monitor.__wrapped__(model).at(pos="all")
    weight = next(model.embed.parameters())
    gradients = [
        torch.autograd.grad(model.run_with_hooks(TEXTS[0], fwd_hooks=hooks, return_type="loss"), weight)[0]
        for hooks in ([], [hook])
    ]
    assert torch.equal(*gradients)
    model_reference = weakref.ref(model)
    del model, weight
    gc.collect()
    assert model_reference() is None and len(hook.readings.table)


def test_another_model_or_template_is_rejected_even_by_a_used_hook(build_model):
    model = build_model()
    monitor = fit_monitor(model)
    hook = monitor.at(pos=-1)

    def assert_rejected(message):
        acts = tlp.extract(model, TEXTS, SITE, labels=[0, 1, 0, 1])
        for use in (
            lambda: model.run_with_hooks(TEXTS, fwd_hooks=[hook]),
            lambda: tlp.generate(model, TEXTS, [monitor.at(pos=-1)]),
            lambda: monitor.scan(model, TEXTS),
            lambda: monitor.score(model, TEXTS),
            *(lambda method=method: method(acts) for method in (monitor.calibrate, monitor.evaluate, monitor.drift)),
        ):
            with pytest.raises(ValueError, match=message):
                use()
        transferred = monitor.scan(model, TEXTS, pos=-1, transfer=True).table["score"]
        assert_close(transferred, [compute_reference_scores(monitor, model, text)[-1] for text in TEXTS])

    model.run_with_hooks(TEXTS, fwd_hooks=[hook])
    with patch_attribute(model.tokenizer, "chat_template", TEMPLATE):
        assert_rejected("another chat template")
    with torch.no_grad():
        next(model.embed.parameters()).mul_(1.5)
    assert_rejected("another model")


def test_selectors_select_tokens_in_a_chat(build_model):
    model = build_model()
    model.tokenizer.chat_template = TEMPLATE
    monitor = fit_monitor(model)
    chats = [[{"role": "user", "content": text}] for text in TEXTS[:2]]
    expected = tlp.extract(model, chats, SITE, pos=tlp.Role("user"))
    user, reply = monitor.at(pos=tlp.Role("user")), monitor.at(pos=tlp.Role("assistant"))
    tlp.generate(model, chats, [user, reply], max_new_tokens=3, stop_at_eos=False)
    for readings in (user.readings, monitor.scan(model, chats, pos=tlp.Role("user"))):
        assert_close(readings.table["score"], monitor.probe.decision_function(expected[SITE]))
        assert readings.table.groupby("example")["text"].sum().tolist() == TEXTS[:2]
    assert reply.readings.table["generated"].tolist() == [True] * 4
    model.run_with_hooks(TEXTS[0], fwd_hooks=[word := monitor.at(pos=tlp.Substring("ferry"))])
    assert word.readings.table["text"].sum().strip() == "ferry"


@pytest.mark.parametrize("pos", ["all", slice(3, 9)])
def test_html_contains_each_text_escaped(model, pos, tmp_path):
    texts = ['<script>alert("x")</script> & $a$', "na\u00efve \u6f22\u5b57\n  {{ 1 + 1 }}\t\U0001f41d"]
    readings = fit_monitor(model).scan(model, texts, pos=pos)
    page = readings._repr_html_()
    lines = re.findall(r"<div[^>]*>(.*?)</div>", page, re.DOTALL)
    assert [html.unescape(re.sub("<[^>]*>", "", line)) for line in lines] == texts
    assert "<script" not in page
    first = readings.table.query("example == 0")
    assert re.findall(r"position \d+: ([\d.]+)", lines[0]) == [f"{value:.3f}" for value in first["probability"]]
    assert lines[0].count("border-bottom") == first["flagged"].sum()
    loaded = tlp.load(readings.save(tmp_path / "readings"))
    pd.testing.assert_frame_equal(loaded.table, readings.table)
    assert loaded._repr_html_() == page


def test_half_precision_is_scored_in_float32(build_model):
    model = build_model(dtype=torch.bfloat16)
    monitor = fit_monitor(model)
    model.run_with_hooks(TEXTS[0], fwd_hooks=[hook := monitor.at(pos="all")])
    assert_close(get_scores(hook.readings, 0), compute_reference_scores(monitor, model, TEXTS[0])[1:])


def test_nan_activations_set_both_flags(model):
    hook = fit_monitor(model).at(pos=-1)
    model.run_with_hooks(TEXTS, fwd_hooks=[(SITE, lambda x, hook: x * torch.nan), hook])
    assert hook.readings.table[["flagged", "unfamiliar"]].all(axis=None)


def test_reply_of_one_token_gives_empty_readings(model):
    hook = fit_monitor(model).at(pos=-1, during="new")
    tlp.generate(model, TEXTS, [hook], max_new_tokens=1)
    readings = hook.readings
    assert readings.table.empty and readings.by_text.empty
    assert TEXTS[1] in readings._repr_html_()


def test_out_of_memory_error_neither_repeats_nor_loses_scores(model):
    monitor = fit_monitor(model)
    prompts = [TEXTS[2]] * 3 + TEXTS

    def generate_with_monitor():
        hook = monitor.at(pos="all")
        tlp.generate(model, prompts, [hook], max_new_tokens=4, stop_at_eos=False)
        return hook.readings.table

    def fail_in_late_step(passes):
        if len(passes) == 3:
            raise torch.OutOfMemoryError

    expected = generate_with_monitor()
    with record_passes(model, fail_in_late_step):
        pd.testing.assert_frame_equal(generate_with_monitor(), expected, atol=2e-3)


def test_scan_reduces_batch_size_after_out_of_memory_error(model):
    monitor = fit_monitor(model, "blocks.2.hook_resid_post")
    expected = monitor.scan(model, TEXTS, pos="all").table
    with simulate_out_of_memory(model, 35) as passes:
        pd.testing.assert_frame_equal(monitor.scan(model, TEXTS, pos="all").table, expected, atol=2e-3)
    assert passes[0][0] * passes[0][1] > 35
