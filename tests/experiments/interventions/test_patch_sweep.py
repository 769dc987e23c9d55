import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import tl_probing as tlp
from benchmarks.calibration.interventions import build_patch_result
from tests.support.tiny_models import HEAD_COUNT, LAYER_COUNT, RELEASE, RESID, get_cached_activation
from tl_probing.experiments.interventions.patching.alignment import align_positions
from tl_probing.experiments.interventions.patching.passes import run_patches
from tl_probing.lens.runner.runner import open_runner
from tl_probing.lens.tokenization.tokens import encode_prompts
from tl_probing.metrics.terms import prepare_terms

TOLERANCE = {"atol": 3e-4, "rtol": 3e-4}
METRIC = tlp.LogitDiff(5, 9)
CLEAN = torch.randint(1, 200, (3, 8), generator=torch.Generator().manual_seed(0))
CORRUPT = CLEAN.index_copy(1, torch.tensor([2, 5]), CLEAN[:, [2, 5]] + 200)
LONG = ["The old ferry leaves the harbour at noon.", "Bees fly."]
SHORT = ["Who moved the ladder?", "She will book a table."]


def compute_logit_diff(logits):
    return float(logits[0, -1, 5] - logits[0, -1, 9])


@torch.no_grad()
def compute_reference(model, source, target, site, written, read=None, head=slice(None)):
    source_activation = get_cached_activation(model, source, site)

    def patch(x, hook):
        x = x.clone()
        x[0, written, head] = source_activation[written if read is None else read, head]
        return x

    return compute_logit_diff(model.run_with_hooks(target, fwd_hooks=[(site, patch)]))


@pytest.mark.parametrize("direction", ["restore", "corrupt"])
def test_each_position_matches_run_with_hooks_and_is_normalized_per_pair(family_model, direction):
    pattern = "blocks.*.hook_resid_pre"
    result = tlp.patch_sweep(family_model, CLEAN, CORRUPT, pattern, metric=METRIC, pos="each", direction=direction)
    pairs = list(zip(*((CLEAN, CORRUPT) if direction == "restore" else (CORRUPT, CLEAN)), strict=True))
    cells = [(site, pos) for site in tlp.sites(family_model, pattern) for pos in range(8)]
    values = np.array([[compute_reference(family_model, a[None], b[None], *cell) for a, b in pairs] for cell in cells])
    goal, start = np.array([[compute_logit_diff(family_model(row[None]).detach()) for row in pair] for pair in pairs]).T
    table = result.table
    assert list(zip(table["site"], table["position"], strict=True)) == cells
    assert_allclose(table["value"], values.mean(1), **TOLERANCE)
    assert_allclose(result.examples["value"], values.ravel(), **TOLERANCE)
    assert_allclose(table["effect"], ((values - start) / (goal - start)).mean(1), atol=5e-3)
    assert_allclose(table["pooled_effect"], (values - start).mean(1) / (goal - start).mean(), atol=5e-3)
    assert (table.loc[table["position"] < 2, "effect"] == 0).all()
    assert ((table["ci_low"] <= table["effect"] + 1e-9) & (table["effect"] <= table["ci_high"] + 1e-9)).all()


def test_several_readouts_match_separate_sweeps(model):
    metrics = [METRIC, tlp.KL(), tlp.Loss()]
    target, source = encode_prompts(model, CORRUPT), encode_prompts(model, CLEAN)
    readouts = [[prepare_terms(metric, model, tokens)[0].readout for metric in metrics] for tokens in (target, source)]
    with open_runner(model, tlp.sites(model, RESID)) as runner:
        patched = run_patches(runner, target, source, *readouts, align_positions(target, 5, source, 5))
    for metric, columns in zip(metrics, np.arange(9).reshape(3, 3), strict=True):
        expected = tlp.patch_sweep(model, CLEAN, CORRUPT, RESID, metric=metric, pos=5).examples
        assert_allclose(patched.values[:, columns].ravel(), expected["value"], **TOLERANCE)
        assert_allclose(patched.goal[columns], expected["clean"][:3], **TOLERANCE)


@pytest.mark.parametrize(("name", "n_heads"), [("hook_z", HEAD_COUNT), ("hook_k", 2), ("hook_v", 2)])
def test_each_head_matches_run_with_hooks_with_grouped_queries(get_shared_model, name, n_heads):
    model, pattern = get_shared_model("llama"), f"blocks.*.attn.{name}"
    result = tlp.patch_sweep(model, CLEAN[:1], CORRUPT[:1], pattern, metric=METRIC, pos="all", heads="each")
    cells = [(site, head) for site in tlp.sites(model, pattern) for head in range(n_heads)]
    assert list(zip(result.table["site"], result.table["head"], strict=True)) == cells
    expected = [compute_reference(model, CLEAN[:1], CORRUPT[:1], site, slice(None), head=head) for site, head in cells]
    assert_allclose(result.table["value"], expected, **TOLERANCE)


def test_heads_are_counted_again_after_a_setting_changes(build_model):
    model = build_model("llama")

    def count_heads():
        site = "blocks.1.attn.hook_v"
        row_count = len(tlp.patch_sweep(model, CLEAN, CORRUPT, site, metric=METRIC, pos="all", heads="each").table)
        assert row_count == get_cached_activation(model, CLEAN[:1], site).shape[1]
        return row_count

    assert count_heads() == 2
    if hasattr(model, "set_ungroup_grouped_query_attention"):
        model.set_ungroup_grouped_query_attention(True)
        assert count_heads() == HEAD_COUNT


def test_attention_patterns_patch_by_head(model):
    site = "blocks.1.attn.hook_pattern"
    source_activation = get_cached_activation(model, CLEAN[:1], site)
    hooks = [(site, lambda x, hook: x.index_copy(1, torch.tensor([2]), source_activation[None, 2:3]))]
    table = tlp.patch_sweep(model, CLEAN[:1], CORRUPT[:1], site, metric=METRIC, pos="all", heads="each").table
    assert table["value"][2] == pytest.approx(
        compute_logit_diff(model.run_with_hooks(CORRUPT[:1], fwd_hooks=hooks).detach()), abs=1e-4
    )


def test_prompts_of_unequal_length_align_from_the_end_and_never_with_bos(model):
    site = "blocks.0.hook_resid_post"
    result = tlp.patch_sweep(model, LONG, SHORT, site, metric=METRIC, pos="each")
    common_lengths = [
        min(model.to_tokens(text).shape[1] for text in pair) - 1 for pair in zip(LONG, SHORT, strict=True)
    ]
    expected = [
        (-offset, example, compute_reference(model, LONG[example], SHORT[example], site, -offset))
        for offset in range(max(common_lengths), 0, -1)
        for example in range(2)
        if offset <= common_lengths[example]
    ]
    assert_allclose(result.examples[["position", "example", "value"]], expected, **TOLERANCE)
    all_positions = tlp.patch_sweep(model, LONG, SHORT, site, metric=METRIC, pos="all").examples["value"]
    expected = [
        compute_reference(model, *pair, site, slice(-n, None))
        for *pair, n in zip(LONG, SHORT, common_lengths, strict=True)
    ]
    assert_allclose(all_positions, expected, **TOLERANCE)


def test_clean_pos_may_differ_from_pos(model):
    site = "blocks.0.hook_resid_post"
    result = tlp.patch_sweep(model, LONG, SHORT, site, metric=METRIC, pos=[2, 4], clean_pos=[5, 1], memory=1024)
    expected = [
        compute_reference(model, LONG[0], SHORT[0], site, 2, 5),
        compute_reference(model, LONG[1], SHORT[1], site, 4, 1),
    ]
    assert_allclose(result.examples["value"], expected, **TOLERANCE)


@pytest.mark.parametrize("metric", [METRIC, tlp.KL(), tlp.LogProb(7), lambda logits: logits[:, -1, 5].mean()])
def test_patching_the_last_residual_has_effect_one(model, metric):
    table = tlp.patch_sweep(model, LONG, SHORT, RESID, metric=metric, pos=-1).table
    assert table["effect"].iloc[-1] == pytest.approx(1, abs=1e-3)


def test_pairs_without_a_gap_are_flagged_and_counted(model):
    result = tlp.patch_sweep(model, CLEAN, torch.cat([CLEAN[:1], CORRUPT[1:]]), RESID, metric=METRIC, pos=-1)
    assert result.examples["usable"].tolist() == [False, True, True] * LAYER_COUNT
    assert result.table[["n", "n_unusable"]].values.tolist() == [[2, 1]] * LAYER_COUNT
    identical = tlp.patch_sweep(model, CLEAN, CLEAN, RESID, metric=METRIC, pos=-1)
    assert identical.table["effect"].isna().all()
    assert "does not separate the prompts" in identical._repr_html_()


def test_summary_and_figure_use_the_ratio_of_means():
    """One small gap gives block 0 the largest mean of ratios, but block 1 restores most of the gap."""
    gaps = np.array([0.02, *np.linspace(0.9, 1.1, 11)])
    changes = np.array([np.full(12, 0.3), 0.8 * gaps, np.zeros(12)]) + [[0.01], [0.01], [0]] * np.sin(np.arange(12))
    result = build_patch_result(changes, gaps)
    assert result.table["effect"].argmax() == 0
    assert result.table["verdict"].tolist() == ["effect", "effect", "no clear effect"]
    assert result.summary().startswith("Effect of patching in 2 of 3 cells: the interval, adjusted for 2 comparisons,")
    assert "blocks.1.hook_resid_post (position -1), where patching restores 0.80 (95% interval" in result.summary()
    assert_allclose(result.plot().axes[0].lines[0].get_ydata(), changes.mean(axis=1) / gaps.mean())


def test_duplicates_of_one_pair_give_no_interval(model):
    table = tlp.patch_sweep(model, CLEAN[[0, 0, 0]], CORRUPT[[0, 0, 0]], RESID, metric=METRIC, pos=-1).table
    assert table["ci_low"].isna().all()


@pytest.mark.parametrize(
    "options", [{"pos": -1}, {"pos": "each"}, {"pos": "all", "heads": "each"}, {"pos": "each", "heads": "each"}]
)
def test_result_plots_and_round_trips(model, options, tmp_path):
    clean, corrupt = ["Pay $5 or $6 <b>", "It costs $x_$ now"], ["Pay $7 or $8 <b>", "It costs $y^$ now"]
    result = tlp.patch_sweep(model, clean, corrupt, "blocks.*.attn.hook_z", metric=METRIC, **options)
    loaded = tlp.load(result.save(tmp_path / "result"))
    pd.testing.assert_frame_equal(loaded.table, result.table)
    pd.testing.assert_frame_equal(loaded.examples, result.examples)
    assert loaded._repr_html_() == result._repr_html_()
    assert loaded.summary().startswith("Cannot tell: the model does not separate the prompts.")
    axes = loaded.plot().axes[0]
    if options["pos"] == -1:
        assert_allclose(axes.lines[0].get_ydata(), result.table["change"])
    elif options["pos"] == "all":
        assert_allclose(axes.images[0].get_array().ravel(), result.table["change"])
    else:
        assert any(r"\$" in label.get_text() for label in axes.get_xticklabels())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"corrupt": SHORT[:1]}, "come in pairs"),
        ({"pos": slice(2, None)}, "Use negative positions"),
        ({"heads": "each"}, "has no heads"),
        ({"direction": "back"}, "direction must be"),
        ({"groups": [1]}, "groups must have one value"),
        ({"sites": "blocks.0.attn.hook_pattern"}, "same length"),
        ({"metric": lambda logits: logits[:, -1, 0] * torch.nan}, "is nan on prompt 0"),
    ],
)
def test_invalid_arguments_are_rejected(model, arguments, message):
    merged_arguments = {"clean": LONG, "corrupt": SHORT, "sites": RESID, "metric": METRIC, "pos": -1} | arguments
    with pytest.raises(ValueError, match=message):
        tlp.patch_sweep(model, **merged_arguments)


@pytest.mark.parametrize("by_head", [False, True] if RELEASE > 3 else [False])
def test_gpt2_tables_equal_transformer_lens_patching(gpt2, by_head):
    from transformer_lens import patching

    clean, corrupt = (gpt2.to_tokens([f"Ann met Tom. {name} thanked"]) for name in ("Tom", "Ann"))
    ann, tom = gpt2.to_single_token(" Ann"), gpt2.to_single_token(" Tom")
    peer, site, options = (
        (patching.get_act_patch_attn_head_out_all_pos, "blocks.*.attn.hook_z", {"pos": "all", "heads": "each"})
        if by_head
        else (patching.get_act_patch_resid_pre, "blocks.*.hook_resid_pre", {"pos": "each"})
    )
    with torch.no_grad():
        expected = peer(gpt2, corrupt, gpt2.run_with_cache(clean)[1], lambda x: x[0, -1, ann] - x[0, -1, tom])
    result = tlp.patch_sweep(gpt2, clean, corrupt, site, metric=tlp.LogitDiff(" Ann", " Tom"), **options)
    assert result.provenance["path"] == "packed"
    assert_allclose(result.table["value"], expected.flatten(), atol=1e-3)


@pytest.mark.parametrize(("pair_count", "verdict"), [(3, "cannot tell"), (12, "effect")])
def test_accuracy_that_is_restored_in_every_pair_is_an_effect_only_with_enough_pairs(pair_count, verdict):
    # The two-sided sign test gives p = 0.25 for 3 pairs, and 0.0005 for 12.
    (row,) = build_patch_result(np.ones((1, pair_count)), np.ones(pair_count)).table.to_dict("records")
    assert row["verdict"] == verdict
    assert row["change_low"] < row["change"] == 1
