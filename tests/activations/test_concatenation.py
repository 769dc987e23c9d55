import pytest
import torch

import tl_probing as tlp
from tests.support.toy_models import build_toy_model, draw_tokens

pytestmark = pytest.mark.model
SITE = "blocks.1.hook_resid_post"
TOKENS = draw_tokens(5, 6)
RAGGED = [[3, 1, 4], [1, 5], [9, 2, 6, 5]]


@pytest.fixture(scope="module")
def toy_model(model_kind):
    return build_toy_model(model_kind)


@pytest.mark.parametrize("is_stored", [False, True])
def test_concatenation_equals_one_extraction(toy_model, is_stored, tmp_path):
    parts = [
        tlp.extract(toy_model, ids, SITE, labels=ids, store=tmp_path / name if is_stored else None)
        for name, ids in (("first", RAGGED[:2]), ("second", RAGGED[2:]))
    ]
    joined = tlp.load(tlp.Activations.concatenate(parts).save(tmp_path / "joined"))
    expected = tlp.extract(toy_model, RAGGED, SITE, labels=RAGGED)
    assert joined.rows.equals(expected.rows)
    assert joined.texts == expected.texts
    assert torch.equal(joined.token_ids, expected.token_ids)
    assert joined.provenance["extraction"] == expected.provenance["extraction"]
    torch.testing.assert_close(joined.tensors[SITE], expected.tensors[SITE], atol=1e-4, rtol=1e-4)


def test_concatenation_links_named_groups_and_equal_texts_only(toy_model):
    parts = [
        tlp.extract(toy_model, [[1], [2]], SITE, groups=[0, 1]),
        tlp.extract(toy_model, [[3], [4]], SITE, groups=[1, 2]),
        tlp.extract(toy_model, [[5], [4]], SITE),
    ]
    joined = tlp.Activations.concatenate(parts)
    assert joined.independent_groups().tolist() == [0, 1, 1, 2, 3, 2]
    assert joined.provenance["data"]["group"] == "given"
    assert tlp.Activations.concatenate([joined.select([1]), joined.select([0])]).rows["example"].tolist() == [1, 0]


def test_concatenation_links_integer_and_float_groups(toy_model):
    parts = [
        tlp.extract(toy_model, [[1], [2]], SITE, groups=[0, 1]),
        tlp.extract(toy_model, [[3], [4]], SITE, groups=[1.0, 2.0]),
    ]
    assert tlp.Activations.concatenate(parts).independent_groups().tolist() == [0, 1, 1, 2]


def test_concatenation_rejects_other_models_options_and_sites(toy_model, model_kind):
    acts = tlp.extract(toy_model, TOKENS, SITE)
    for other, message in (
        (tlp.extract(build_toy_model(model_kind, seed=1), TOKENS, SITE), "another model"),
        (tlp.extract(toy_model, TOKENS, SITE, pool="mean"), "pool='mean'"),
        (tlp.extract(toy_model, TOKENS, "hook_embed"), "select_sites"),
    ):
        with pytest.raises(ValueError, match=message):
            tlp.Activations.concatenate([acts, other])
    joined = tlp.Activations.concatenate([acts, tlp.extract(toy_model, TOKENS, SITE, pos=0)])
    assert joined.provenance["extraction"]["rule"] is None


@pytest.mark.parametrize("pos", ["all", -1])
def test_concatenation_of_overlapping_selections_equals_extracting_the_texts_twice(toy_model, pos):
    acts = tlp.extract(toy_model, RAGGED, SITE, pos=pos)
    joined = tlp.Activations.concatenate([acts, acts])
    expected = tlp.extract(toy_model, RAGGED * 2, SITE, pos=pos)
    assert joined.rows.equals(expected.rows)
    assert joined.texts == expected.texts
    assert torch.equal(joined.token_ids, expected.token_ids)
    assert joined.independent_groups().tolist() == expected.independent_groups().tolist()


def test_concatenation_of_disjoint_selections_restores_each_text(toy_model):
    acts = tlp.extract(toy_model, RAGGED, SITE, pos="all")
    joined = tlp.Activations.concatenate([acts.select(slice(start, None, 2)) for start in (0, 1)])
    assert torch.equal(tlp.group_by_text(joined)[SITE].read(), acts.tensors[SITE])
    assert tlp.group_by_text(tlp.Activations.concatenate([acts, acts]))[SITE].lengths.tolist() == [3, 2, 4] * 2
