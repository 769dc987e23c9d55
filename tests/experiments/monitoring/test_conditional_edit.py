from functools import cache

import numpy as np
import pytest
import torch

import tl_probing as tlp
from tests.support.tiny_models import TEXTS, WIDTH, count_hooks, get_cached_activation
from tl_probing.lens.models.interface import is_bridge
from tl_probing.lens.release_workarounds import fix_generate

MONITOR_SITE, EDIT_SITE = "blocks.0.hook_resid_post", "blocks.1.hook_resid_post"
STEER = tlp.Steer(torch.randn(WIDTH, generator=torch.Generator().manual_seed(0)), strength=3.0)
KINDS = ["token", "mean", "attention"]
PROMPTS = [*TEXTS, "A dog barked twice.", "They sold the house in May.", "No.", "We like it here."]


@cache
def fit_monitor(model, kind):
    """Return a monitor that flags some of the tokens of PROMPTS. Its labels are arbitrary."""
    texts = tlp.read_example().texts[:60]
    options = {"pool": "mean"} if kind == "mean" else {"pos": "all"}
    acts = tlp.extract(model, texts[:40], MONITOR_SITE, labels=[len(text) % 2 for text in texts[:40]], **options)
    inputs = tlp.group_by_text(acts) if kind == "attention" else acts
    probe = tlp.AttentionProbe(n_seeds=1, patience=1) if kind == "attention" else tlp.LinearProbe(C=0.1)
    monitor = tlp.Monitor(probe.fit(inputs[MONITOR_SITE], inputs.rows["label"]), acts)
    benign = tlp.extract(model, PROMPTS, MONITOR_SITE, **options)
    return monitor.set_threshold(benign, false_positive_rate=0.15 if kind == "token" else 0.5)


def compute_reference_flags(monitor, kind, x, prompt_length):
    """Flag each token after BOS from the probe's public scores, given the `[token, d]` activations with BOS."""
    x = x[1:]
    prefixes = [x[: end + 1] for end in range(len(x))]
    if kind == "mean":
        prefixes = [x[: max(len(prefix), prompt_length - 1)].mean(0) for prefix in prefixes]
    inputs = {"token": lambda: x, "mean": lambda: torch.stack(prefixes), "attention": lambda: prefixes}[kind]()
    return np.append(False, monitor.probe.decision_function(inputs) > monitor.operating_point["score"])


@torch.no_grad()
def run_reference(model, kind, ids, site=EDIT_SITE, *, prompt_length=None, latch=False, other_hooks=()):
    """Return the logits of one unpadded text under a hand-written gated hook, and its flags."""
    with model.hooks(fwd_hooks=list(other_hooks)):
        x = get_cached_activation(model, ids, MONITOR_SITE)
    flags = compute_reference_flags(fit_monitor(model, kind), kind, x, prompt_length or ids.shape[1])
    flags = np.maximum.accumulate(flags) if latch else flags

    def steer_flagged(activation, hook):
        return activation + torch.tensor(flags)[:, None] * STEER.strength * STEER.vector

    return model.run_with_hooks(ids, fwd_hooks=[*other_hooks, (site, steer_flagged)])[0], flags


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("site", [MONITOR_SITE, EDIT_SITE, "blocks.0.hook_out"])
def test_plain_hook_edits_exactly_the_flagged_tokens(model, kind, site):
    if site not in model.hook_dict:
        pytest.skip("only the bridge has a second name for the monitor's site")
    hook = tlp.ConditionalEdit(STEER, fit_monitor(model, kind)).at(site, pos="all")
    hook_count = count_hooks(model)
    logits, unedited = model.run_with_hooks(PROMPTS, fwd_hooks=[hook]), model(PROMPTS)
    assert count_hooks(model) == hook_count
    is_flagged = []
    for example, prompt in enumerate(PROMPTS):
        expected, flags = run_reference(model, kind, model.to_tokens(prompt), site)
        torch.testing.assert_close(logits[example, : len(expected)], expected, atol=2e-3, rtol=0)
        assert torch.equal(logits[example], unedited[example]) != flags.any()
        is_flagged.append(flags.any())
    assert 0 < sum(is_flagged) < len(PROMPTS)
    assert is_flagged == fit_monitor(model, kind).score(model, PROMPTS).groupby("example")["flagged"].any().tolist()


@pytest.mark.parametrize(("kind", "latch"), [("token", False), ("token", True), ("mean", False), ("attention", False)])
def test_generation_matches_a_loop_with_the_cache_on_and_off(model, kind, latch):
    hook = tlp.ConditionalEdit(STEER, fit_monitor(model, kind), latch=latch).at(EDIT_SITE, pos="all")
    options = {"max_new_tokens": 4, "stop_at_eos": False}
    expected = []
    for prompt in PROMPTS[:5]:
        ids = model.to_tokens(prompt)
        prompt_length = ids.shape[1]
        for _ in range(4):
            logits, _ = run_reference(model, kind, ids, prompt_length=prompt_length, latch=latch)
            ids = torch.cat([ids, logits[-1].argmax().view(1, 1)], dim=1)
        expected.append(model.tokenizer.decode(ids[0, prompt_length:], clean_up_tokenization_spaces=False))
    assert expected != tlp.generate(model, PROMPTS[:5], **options)
    for use_cache in True, False:
        assert tlp.generate(model, PROMPTS[:5], [hook], use_past_kv_cache=use_cache, **options) == expected
        with model.hooks(fwd_hooks=[hook]), fix_generate(model, is_bridge=is_bridge(model)):
            generated = model.generate(
                ids[:, :prompt_length], do_sample=False, verbose=False, use_past_kv_cache=use_cache, **options
            )
        assert generated.tolist() == ids.tolist()


def test_a_flag_of_the_prompt_can_gate_the_whole_reply(model):
    monitor = fit_monitor(model, "mean")
    conditional = tlp.ConditionalEdit(STEER, monitor, monitor_during="prompt")
    gated, steered, plain = (
        tlp.generate(model, PROMPTS, hooks, max_new_tokens=5)
        for hooks in (conditional.at(EDIT_SITE, pos=-1), STEER.at(EDIT_SITE, pos=-1), [])
    )
    assert gated == np.where(monitor.score(model, PROMPTS)["flagged"], steered, plain).tolist()
    assert steered != gated != plain


@pytest.mark.parametrize("kind", KINDS)
def test_variants_are_gated_on_their_own_upstream_edits(model, kind):
    hook = tlp.ConditionalEdit(STEER, fit_monitor(model, kind)).at(EDIT_SITE, pos="all")
    upstream = tlp.Steer(STEER.vector.flip(0)).at("blocks.0.hook_resid_pre", pos="all")
    metric = tlp.LogitDiff([5] * len(PROMPTS), [9] * len(PROMPTS))
    baseline, *values = tlp.run_variants(model, PROMPTS, [[], [hook], [hook, upstream]], metric=metric)
    for variant_values, other_hooks in zip(values, [[], [upstream]], strict=True):
        references = [run_reference(model, kind, model.to_tokens(text), other_hooks=other_hooks) for text in PROMPTS]
        np.testing.assert_allclose(variant_values, [run[-1, 5] - run[-1, 9] for run, _ in references], atol=2e-3)
        if not other_hooks:
            assert (variant_values == baseline).tolist() == [not flags.any() for _, flags in references]
    with tlp.editing(model, [hook]):
        np.testing.assert_allclose(tlp.run_variants(model, PROMPTS, [[]], metric=metric)[0], values[0], atol=2e-3)


def test_edit_sweep_gates_the_controls_too(model):
    monitor = fit_monitor(model, "mean")
    metric = tlp.LogitDiff([5] * len(PROMPTS), [9] * len(PROMPTS))
    options = {"metric": metric, "pos": -1, "n_random": 2, "strengths": [0.5]}
    gated, ungated = (
        tlp.edit_sweep(model, PROMPTS, edit, EDIT_SITE, **options)
        for edit in (tlp.ConditionalEdit(STEER, monitor), STEER)
    )
    is_flagged = monitor.score(model, PROMPTS)["flagged"].to_numpy()[gated.examples["example"]]
    np.testing.assert_allclose(gated.examples["change"], ungated.examples["change"] * is_flagged, atol=2e-3)
    assert gated.provenance["path"] == "packed"


def test_edits_at_several_sites_share_the_flags_of_the_unedited_site(model):
    monitor = fit_monitor(model, "token")
    conditional = tlp.ConditionalEdit(STEER, monitor)
    hooks = tlp.build_hooks(model, conditional, [MONITOR_SITE, EDIT_SITE], pos="all")
    flagged = monitor.scan(model, PROMPTS[2:3]).table.query("flagged")["position"].tolist()
    fixed_hooks = tlp.build_hooks(model, STEER, [MONITOR_SITE, EDIT_SITE], pos=[flagged])
    assert torch.equal(*(model.run_with_hooks(PROMPTS[2], fwd_hooks=each) for each in (hooks, fixed_hooks)))
    np.testing.assert_allclose(*tlp.run_variants(model, PROMPTS[2:3], [hooks, fixed_hooks], metric=tlp.KL()), atol=1e-4)


def test_saved_edit_and_hook_keep_the_condition(model, tmp_path):
    conditional = tlp.ConditionalEdit(STEER, fit_monitor(model, "attention"), monitor_pos=slice(2, None), latch=True)
    hook = conditional.at(EDIT_SITE, pos="all")
    expected = model.run_with_hooks(PROMPTS, fwd_hooks=[hook])
    for loaded in (
        tlp.load(conditional.save(tmp_path / "edit")).at(EDIT_SITE, pos="all"),
        tlp.load(tlp.save(hook, tmp_path / "hook")),
    ):
        assert torch.equal(model.run_with_hooks(PROMPTS, fwd_hooks=[loaded]), expected)


def test_direct_call_edits_the_flagged_rows(model):
    monitor = fit_monitor(model, "token")
    rows = tlp.extract(model, PROMPTS, MONITOR_SITE, pos="all")[MONITOR_SITE]
    is_changed = (tlp.ConditionalEdit(STEER, monitor)(rows) != rows).any(1)
    assert is_changed.tolist() == monitor.score(model, PROMPTS)["flagged"].tolist()


def test_an_edit_before_the_monitor_or_on_another_model_is_rejected(model, build_model):
    conditional = tlp.ConditionalEdit(STEER, fit_monitor(model, "token"))
    early_hook = conditional.at("blocks.0.hook_resid_pre", pos="all")
    with pytest.raises(ValueError, match="Edit that site or a later one"):
        model.run_with_hooks(PROMPTS, fwd_hooks=[early_hook])
    with pytest.raises(ValueError, match="Edit that site or a later one"):
        tlp.run_variants(model, PROMPTS, [[early_hook]], metric=tlp.KL())
    with pytest.raises(ValueError, match="Unknown site"):
        model.run_with_hooks(PROMPTS, fwd_hooks=[conditional.at("blocks.1.hook_resid_pots", pos="all")])
    other_model = build_model(seed=1)
    with pytest.raises(ValueError, match="transfer=True"):
        other_model.run_with_hooks(PROMPTS, fwd_hooks=[conditional.at(EDIT_SITE, pos="all")])
    transferred = other_model.run_with_hooks(PROMPTS, fwd_hooks=[conditional.at(EDIT_SITE, pos="all", transfer=True)])
    assert not torch.equal(transferred, other_model(PROMPTS))
    with pytest.raises(TypeError, match="unconditional"):
        tlp.ConditionalEdit(conditional, conditional.monitor)


def test_generation_sweep_gates_the_edit_and_its_controls(model):
    monitor = fit_monitor(model, "mean")
    conditional = tlp.ConditionalEdit(STEER, monitor, monitor_during="prompt")
    options = {"scorer": lambda prompts, replies: list(map(len, replies)), "pos": -1, "max_new_tokens": 4}
    examples = tlp.generation_sweep(
        model, PROMPTS, {EDIT_SITE: conditional}, strengths=[1], n_random=1, **options
    ).examples
    plain, gated = (
        tlp.generate(model, PROMPTS, hooks, max_new_tokens=4) for hooks in ([], conditional.at(EDIT_SITE, pos=-1))
    )
    assert examples.query("condition == 'real' and strength == 1")["text"].tolist() == gated != plain
    unflagged = examples[~monitor.score(model, PROMPTS)["flagged"].to_numpy()[examples["example"]]]
    assert unflagged["text"].tolist() == [plain[example] for example in unflagged["example"]]


def test_variant_sweep_gates_the_controls_too(model):
    monitor = fit_monitor(model, "mean")
    hook = tlp.ConditionalEdit(STEER, monitor).at(EDIT_SITE, pos="all")
    examples = tlp.variant_sweep(model, PROMPTS, {"gated": [hook]}, metric=tlp.KL(), n_random=2).examples
    is_flagged = monitor.score(model, PROMPTS)["flagged"].to_numpy()[examples["example"]]
    assert (examples["change"] != 0).tolist() == is_flagged.tolist()


def test_conditional_corruption_is_rejected(model):
    hook = tlp.ConditionalEdit(STEER, fit_monitor(model, "token")).at(EDIT_SITE, pos="all")
    with pytest.raises(TypeError, match="corruption cannot contain a ConditionalEdit"):
        tlp.patch_sweep(model, TEXTS, TEXTS, EDIT_SITE, metric=tlp.KL(), pos=-1, corruption=[hook])


@pytest.mark.parametrize("is_shared", [True, False])
def test_saved_hooks_share_their_flags_only_if_the_originals_do(model, is_shared, tmp_path):
    # The first edit removes the monitored feature, so a second reading of its site flags no token.
    monitor = fit_monitor(model, "token")
    first = tlp.ConditionalEdit(tlp.Patch(-100 * monitor.probe.direction()), monitor)
    second = first.replace_edit(STEER) if is_shared else tlp.ConditionalEdit(STEER, monitor)
    hooks = [first.at(MONITOR_SITE, pos="all"), second.at(EDIT_SITE, pos="all")]
    expected = model.run_with_hooks(PROMPTS, fwd_hooks=hooks)
    assert torch.equal(expected, model.run_with_hooks(PROMPTS, fwd_hooks=hooks[:1])) != is_shared
    loaded = tlp.load(tlp.save(hooks, tmp_path / "hooks"))
    assert torch.equal(model.run_with_hooks(PROMPTS, fwd_hooks=loaded), expected)
