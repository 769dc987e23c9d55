"""Tensors of different shapes as the value of `Ablate` and the source of `Patch`."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tl_probing as tlp
from tests.support.tiny_models import HEAD_COUNT, TEXTS, WIDTH, get_cached_activation

HEAD_SITE = "blocks.1.attn.hook_z"
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
METRIC = tlp.LogitDiff(5, 9)


@torch.no_grad()
def compute_reference(model, prompt, site, function):
    logits = model.run_with_hooks(prompt, fwd_hooks=[(site, lambda x, hook: function(x.clone()))])[0, -1]
    return float(logits[5] - logits[9])


@pytest.mark.parametrize("heads", [None, [1, 3]])
def test_ablate_keeps_per_head_means(model, heads, tmp_path):
    index = slice(None) if heads is None else heads
    means = torch.randn(HEAD_COUNT, WIDTH // HEAD_COUNT, generator=torch.Generator().manual_seed(0))[index]

    def write_means(z):
        z[:, -1, index] = means
        return z

    ablate = tlp.load(tlp.Ablate(mean=means).save(tmp_path / "ablate"))
    actual = tlp.run_variants(model, TEXTS[0], [[ablate.at(HEAD_SITE, pos=-1, heads=heads)]], metric=METRIC)
    assert actual.item() == pytest.approx(compute_reference(model, TEXTS[0], HEAD_SITE, write_means), abs=1e-4)


def test_ablate_averages_extracted_rows_of_one_head(model):
    rows = tlp.extract(model, TEXTS, HEAD_SITE, heads=2)[HEAD_SITE]
    assert len(rows) == HEAD_COUNT
    with tlp.editing(model, [tlp.Ablate(mean=rows).at(HEAD_SITE, pos=-1, heads=2)]):
        assert_close(tlp.extract(model, TEXTS[0], HEAD_SITE, heads=2)[HEAD_SITE][0], rows.mean(0))


def test_ablate_rejects_a_direction():
    with pytest.raises(TypeError, match="does not remove a direction"):
        tlp.Ablate(torch.ones(WIDTH))


def test_patch_subclass_apply_is_called(model):
    class HalfPatch(tlp.Patch):
        def apply(self, x):
            return (x + super().apply(x)) / 2

    site = "blocks.1.hook_resid_post"
    sources = torch.randn(len(TEXTS), WIDTH, generator=torch.Generator().manual_seed(0))
    expected = (tlp.extract(model, TEXTS, site)[site] + sources) / 2
    with tlp.editing(model, [HalfPatch(sources).at(site, pos=-1)]):
        assert_close(tlp.extract(model, TEXTS, site)[site], expected, **TOLERANCE)


@pytest.mark.parametrize("site", ["blocks.1.attn.hook_pattern", "blocks.1.attn.hook_attn_scores"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_patch_accepts_cached_attention(model, site, side):
    source_tokens, tokens = torch.randint(1, 200, (2, 2, 7), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    mask = mask.flip(1) if side == "left" else mask
    with torch.no_grad():
        source = model.run_with_cache(source_tokens, attention_mask=mask)[1][site]
    expected = []
    for source_row, row, is_token in zip(source_tokens, tokens, mask.bool(), strict=True):
        unpadded = get_cached_activation(model, source_row[is_token][None], site)[None]
        expected.append(compute_reference(model, row[is_token][None], site, lambda _, value=unpadded: value))
    hook = tlp.Patch(source).at(site, pos="all")
    for memory in (None, 1 << 12):
        actual = tlp.run_variants(model, tokens, [[hook]], metric=METRIC, attention_mask=mask, memory=memory)
        np.testing.assert_allclose(actual[0], expected, atol=1e-3)
    with torch.no_grad():
        logits = model.run_with_hooks(tokens, attention_mask=mask, fwd_hooks=[hook])[mask.bool()][[6, 10]]
    np.testing.assert_allclose(logits[:, 5] - logits[:, 9], expected, atol=1e-3)


@pytest.mark.parametrize("site", ["blocks.1.attn.hook_pattern", "blocks.1.attn.hook_attn_scores"])
def test_attention_edits_and_controls_do_not_reach_later_tokens(model, site):
    tokens = torch.tensor([[5, 6, 7, 8, 9, 10], [5, 6, 7, 80, 90, 100]])
    result = tlp.edit_sweep(model, tokens, tlp.Ablate(), site, metric=tlp.KL(pos=2), pos=2, n_random=3)
    values = result.examples.pivot(index=["condition", "draw"], columns="example", values="value")
    assert (values > 1e-6).all(axis=None)
    np.testing.assert_allclose(values[0], values[1], rtol=1e-3)
