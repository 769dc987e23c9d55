import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import tl_probing as tlp
from tests.support.tiny_models import (
    CONTEXT_LENGTH,
    HEAD_COUNT,
    LAYER_COUNT,
    RESID,
    TEXTS,
    WIDTH,
    count_hooks,
    get_cached_activation,
)

SITE = "blocks.1.hook_resid_post"
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
SITE_KINDS = [
    "hook_embed",
    "blocks.0.hook_resid_pre",
    "blocks.1.hook_attn_out",
    "blocks.1.hook_mlp_out",
    "blocks.1.mlp.hook_post",
    "blocks.2.attn.hook_z",
    "blocks.2.attn.hook_k",
    "blocks.1.ln1.hook_normalized",
    "blocks.2.hook_resid_post",
    "ln_final.hook_normalized",
]


@pytest.mark.parametrize("batch_tokens", [1, 4096])
def test_every_site_kind_matches_run_with_cache(family_model, batch_tokens):
    acts = tlp.extract(family_model, TEXTS, SITE_KINDS, pos="all", batch_tokens=batch_tokens)
    assert acts.sites == SITE_KINDS
    for site in SITE_KINDS:
        expected = torch.cat([get_cached_activation(family_model, text, site)[1:].flatten(1) for text in TEXTS])
        assert_close(acts[site], expected, **TOLERANCE)


@given(
    texts=st.lists(st.sampled_from(TEXTS), min_size=1, max_size=6),
    pos=st.sampled_from([0, 1, -1, -2, slice(1, 3), slice(2, None), slice(-2, None)]),
    pool=st.sampled_from(["first", "last", "mean", "max"]),
    batch_tokens=st.integers(1, 700),
)
def test_positions_and_pooling_equal_plain_indexing(model, texts, pos, pool, batch_tokens):
    reduce = {"first": lambda x: x[0], "last": lambda x: x[-1], "mean": lambda x: x.mean(0), "max": lambda x: x.amax(0)}
    expected = torch.stack(
        [reduce[pool](get_cached_activation(model, text, SITE)[pos].reshape(-1, WIDTH)) for text in texts]
    )
    acts = tlp.extract(model, texts, SITE, pos=pos, pool=pool, batch_tokens=batch_tokens)
    assert_close(acts[SITE], expected, **TOLERANCE)
    assert acts.rows["text"].tolist() == texts


def test_positions_can_differ_by_example(model):
    positions = [3, -1, 5, 1]
    acts = tlp.extract(model, TEXTS, SITE, pos=positions)
    expected = [
        get_cached_activation(model, text, SITE)[position] for text, position in zip(TEXTS, positions, strict=True)
    ]
    assert_close(acts[SITE], torch.stack(expected), **TOLERANCE)
    assert acts.rows["position"].tolist() == [3, model.to_tokens(TEXTS[1]).shape[1] - 1, 5, 1]


@pytest.mark.parametrize("pos", [None, "all", slice(None), slice(-90, None)])
def test_pooling_excludes_bos(model, pos):
    acts = tlp.extract(model, TEXTS[1], SITE, pos=pos, pool="mean")
    assert_close(acts[SITE][0], get_cached_activation(model, TEXTS[1], SITE)[1:].mean(0), **TOLERANCE)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_tokens_give_the_rows_of_their_texts(model, side):
    tokens = model.to_tokens(TEXTS, padding_side=side)
    for pos in (0, 1, -1):
        assert_close(tlp.extract(model, tokens, SITE, pos=pos)[SITE], tlp.extract(model, TEXTS, SITE, pos=pos)[SITE])


def test_attention_mask_overrides_pad_detection(model):
    tokens = torch.tensor([[0, 7, 0, 0], [0, 8, 9, 10]])
    acts = tlp.extract(model, tokens, SITE, attention_mask=torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1]]))
    assert_close(acts[SITE][0], get_cached_activation(model, tokens[:1, :3], SITE)[-1], **TOLERANCE)


def test_bos_is_never_duplicated_and_can_be_disabled(model):
    def get_last_position(text, **options):
        return tlp.extract(model, [text], SITE, **options).rows["position"].item()

    length = len(model.tokenizer("Bees fly.", add_special_tokens=False)["input_ids"])
    assert get_last_position("Bees fly.") == get_last_position("<|end|>Bees fly.") == length
    assert get_last_position("Bees fly.", prepend_bos=False) == length - 1


def test_words_are_read_at_the_tokens_that_overlap_them(model):
    words = ["Zebras", "\u6f22\u5b57", "New York", "\U0001f600", "fly"]
    examples = tlp.Examples.from_words([words, ["Hi"]], [list("abcde"), ["f"]])
    ends = [model.to_tokens(" ".join(words[:n])).shape[1] for n in range(1, len(words) + 1)]
    full = get_cached_activation(model, " ".join(words), SITE)
    acts = tlp.extract(model, examples, SITE)
    assert acts.rows["text"].tolist() == [*words, "Hi"]
    assert_close(acts[SITE][:5], full[[end - 1 for end in ends]], **TOLERANCE)
    assert_close(tlp.extract(model, examples, SITE, pool="mean")[SITE][0], full[1 : ends[0]].mean(0), **TOLERANCE)
    assert_close(tlp.extract(model, examples, SITE, pool="first")[SITE][0], full[1], **TOLERANCE)


def test_two_words_inside_one_token_both_get_its_row(model):
    rows = pd.DataFrame({"example": 0, "text": ["Th", "e"], "label": 1, "group": 0, "start": [0, 2], "end": [2, 3]})
    assert model.to_str_tokens("The end")[1] == "The"
    assert tlp.extract(model, tlp.Examples(["The end"], rows), SITE).rows["position"].tolist() == [1, 1]


def test_dataframe_columns_are_copied_to_rows(model):
    frame = pd.DataFrame({"Text": TEXTS, "label": [1, 0, 1, 0], "group": list("aabb"), "topic": list("wxyz")})
    rows = tlp.extract(model, frame.iloc[::-1], SITE).rows
    assert rows[["label", "group", "topic"]].values.tolist() == frame.iloc[::-1, 1:].values.tolist()


def test_heads_can_be_selected_and_split(model):
    site = "blocks.1.attn.hook_z"
    expected = get_cached_activation(model, TEXTS[0], site)[-1]
    assert expected.shape[0] == HEAD_COUNT
    assert_close(tlp.extract(model, TEXTS, site).by_head(site)[0], expected, **TOLERANCE)
    assert_close(tlp.extract(model, TEXTS, site, heads=2)[site][0], expected[2], **TOLERANCE)


def test_nothing_runs_after_the_last_site(model):
    reached = []
    later = [
        (name, lambda x, hook: reached.append(hook.name)) for name in ("blocks.2.attn.hook_q", "ln_final.hook_scale")
    ]
    with model.hooks(fwd_hooks=later):
        tlp.extract(model, TEXTS, SITE)
        assert not reached
        model(TEXTS[0])
    assert len(reached) == 2


def test_rows_have_compact_storage_and_no_autograd_graph(model):
    rows = tlp.extract(model, TEXTS, RESID)[SITE]
    assert rows.untyped_storage().nbytes() == len(TEXTS) * WIDTH * 4
    assert not rows.requires_grad


def test_user_hooks_apply_and_remain_attached(model):
    def double_last(x, hook):
        return torch.cat([x[:, :-1], 2 * x[:, -1:]], dim=1)

    with model.hooks(fwd_hooks=[("blocks.0.hook_resid_post", double_last)]):
        acts = tlp.extract(model, TEXTS, SITE)
        assert model.hook_dict["blocks.0.hook_resid_post"].fwd_hooks
    with model.hooks(fwd_hooks=[("blocks.0.hook_resid_post", double_last)]):
        recorded = []
        for text in TEXTS:
            model.run_with_hooks(text, fwd_hooks=[(SITE, lambda x, hook: recorded.append(x[0, -1].detach()))])
            assert model.hook_dict["blocks.0.hook_resid_post"].fwd_hooks
    assert_close(acts[SITE], torch.stack(recorded), **TOLERANCE)
    assert acts.provenance["extraction"]["user_hooks"]


@pytest.mark.parametrize("error_type", [RuntimeError, KeyboardInterrupt])
def test_model_state_is_restored_after_an_exception(build_model, error_type):
    def fail(x, hook):
        raise error_type

    model = build_model().train()
    model(TEXTS[0])
    model.add_hook("blocks.1.hook_mlp_out", fail)
    before = count_hooks(model)
    with pytest.raises(error_type):
        tlp.extract(model, TEXTS, RESID)
    assert count_hooks(model) == before
    assert model.training
    assert torch.is_grad_enabled()


def test_dropout_is_disabled(build_model):
    model = build_model()
    expected = tlp.extract(model, TEXTS, SITE)[SITE]
    assert_close(tlp.extract(model.train(), TEXTS, SITE)[SITE], expected)


def test_half_precision_is_pooled_in_float32(build_model):
    model = build_model(dtype=torch.bfloat16)
    acts = tlp.extract(model, TEXTS[:1], SITE, pool="mean")
    assert_close(acts[SITE][0], get_cached_activation(model, TEXTS[0], SITE)[1:].float().mean(0))


def test_long_text_is_rejected_unless_truncated(model):
    examples = tlp.Examples.from_words([["Hi"], ["the"] * 200])
    with pytest.raises(ValueError, match=r"Example 1 .* too long"):
        tlp.extract(model, examples, SITE)
    rows = tlp.extract(model, examples, SITE, truncate=True).rows
    assert rows["position"].max() == CONTEXT_LENGTH - 1
    assert not rows.duplicated(["example", "position"]).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sites": "blocks.*.hook_resid_pots"}, r"Unknown site.*blocks\.\*\.hook_resid_post"),
        ({"sites": [SITE, f"blocks.{LAYER_COUNT}.hook_resid_post"]}, "Unknown site"),
        ({"sites": "blocks.0.attn.hook_result"}, "set_use_attn_result"),
        ({"sites": "blocks.0.attn.hook_pattern"}, "no fixed width"),
        ({"heads": 0}, "has no heads"),
        ({"pos": 9}, "outside example 1"),
        ({"pos": slice(9, 12)}, "no token of example 1"),
        ({"pos": [1, 2]}, "one entry per example"),
        ({"pool": "sum"}, "pool must be one of"),
        ({"data": []}, "no texts"),
        ({"data": ["fine", np.nan]}, "Example 1"),
        ({"labels": [1, 2]}, "4 texts"),
    ],
)
def test_invalid_arguments_are_rejected(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        tlp.extract(model, **{"data": TEXTS, "sites": SITE, **arguments})


def test_site_that_never_fires_raises(get_shared_model, model_kind):
    if model_kind == "bridge":
        model, site = get_shared_model("gpt2"), "blocks.0.hook_mlp_in"
        message = "is disabled"
    else:
        model, site = get_shared_model("pythia"), "blocks.0.hook_resid_mid"
        message = "Unknown site|never reached"
    with pytest.raises(ValueError, match=message):
        tlp.extract(model, TEXTS, site)


def test_nan_from_the_model_is_an_error(model):
    with model.hooks(fwd_hooks=[(SITE, lambda x, hook: x * torch.nan)]), pytest.raises(ValueError, match="NaN"):
        tlp.extract(model, TEXTS, SITE)


def test_activations_round_trip(model, tmp_path):
    acts = tlp.extract(model, tlp.read_example()[:5], RESID)
    loaded = tlp.load(acts.save(tmp_path / "acts"))
    assert loaded.sites == acts.sites
    assert all(torch.equal(loaded[site], acts[site]) for site in acts)
    pd.testing.assert_frame_equal(loaded.rows, acts.rows)
    assert (loaded.texts, loaded.provenance) == (acts.texts, acts.provenance)


def test_pretrained_rows_equal_run_with_cache(gpt2):
    site = "blocks.6.hook_resid_post"
    expected = torch.cat([get_cached_activation(gpt2, text, site)[1:] for text in TEXTS])
    acts = tlp.extract(gpt2, TEXTS, site, pos="all")
    assert_close(acts[site], expected, atol=1e-3, rtol=1e-4)
    assert len(acts.provenance["model"]["revision"]) == 40


def test_bidirectional_model_is_unaffected_by_padding(build_model, model_kind):
    if model_kind == "bridge":
        pytest.skip("the tiny bridges are all causal")
    model = build_model(attention_dir="bidirectional")
    expected = torch.stack([get_cached_activation(model, text, SITE)[1] for text in TEXTS])
    assert_close(tlp.extract(model, TEXTS, SITE, pos=1)[SITE], expected, **TOLERANCE)


def test_fused_kernels_are_removed_after_extraction(gpt2):
    before = gpt2(TEXTS[0]).detach(), [dict(vars(module)) for module in gpt2.blocks[0].mlp.modules()]
    tlp.extract(gpt2, TEXTS, SITE)
    assert [dict(vars(module)) for module in gpt2.blocks[0].mlp.modules()] == before[1]
    assert torch.equal(gpt2(TEXTS[0]), before[0])


@pytest.mark.parametrize(
    ("sites", "error", "message"),
    [
        ("blocks.10.hook_resid_post", ValueError, r"nearest are: blocks\.2\.hook_resid_post, blocks\.1\."),
        ("blocks.-1.hook_resid_post", ValueError, r"nearest are: blocks\.2\.hook_resid_post, blocks\.1\."),
        ("resid_post", ValueError, r"nearest are: blocks\.\*\.hook_resid_post"),
        (1, TypeError, "must be a hook name"),
    ],
)
def test_invalid_site_error_suggests_a_valid_site(model, sites, error, message):
    with pytest.raises(error, match=message):
        tlp.extract(model, TEXTS, sites)


def test_indexing_activations_by_row_is_rejected(model):
    acts = tlp.extract(model, TEXTS, SITE)
    with pytest.raises(TypeError, match=r"acts\.select"):
        acts[acts.rows["example"] > 0]


def test_groups_follow_changes_to_the_rows(model):
    acts = tlp.extract(model, ["a b", "c", "A  b", "d"], SITE, pos=[[1, 2], 1, 1, 1])
    assert acts.independent_groups().tolist() == [0, 0, 1, 0, 2]
    acts.rows["group"] = ["w", "x", "y", "z", "x"]
    assert acts.independent_groups().tolist() == [0, 0, 1, 0, 0]
    assert acts.select([4, 2, 0]).independent_groups().tolist() == [0, 1, 2]
    assert acts.select([])[SITE].shape == (0, acts[SITE].shape[1])
