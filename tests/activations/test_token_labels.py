import numpy as np
import pytest
import torch

import tl_probing as tlp
from tests.support.tiny_models import TEXTS, get_cached_activation
from tests.support.toy_models import build_toy_model, draw_tokens

pytestmark = pytest.mark.model
SITE = "blocks.1.hook_resid_post"
TOKENS = draw_tokens(5, 6)
RAGGED = [[3, 1, 4], [1, 5], [9, 2, 6, 5]]


@pytest.fixture(scope="module")
def toy_model(model_kind):
    return build_toy_model(model_kind)


def get_row_tokens(acts):
    return acts.rows["text"].astype(int)


def test_rows_of_a_token_tensor_have_the_label_and_the_activation_of_their_token(toy_model):
    acts = tlp.extract(toy_model, TOKENS, SITE, labels=TOKENS % 3)
    assert acts.rows["label"].tolist() == (TOKENS % 3).flatten().tolist()
    expected = torch.cat([get_cached_activation(toy_model, row[None], SITE) for row in TOKENS])
    torch.testing.assert_close(acts.tensors[SITE], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pos", ["all", -1, slice(1, None), [[0, 2], [1], [3]]])
def test_ragged_labels_follow_pos(toy_model, pos):
    labels = {"double": [[2 * token for token in row] for row in RAGGED], "side": ["a", "b", "a"], 7: RAGGED}
    acts = tlp.extract(toy_model, RAGGED, SITE, pos=pos, labels=labels)
    expected = [RAGGED[row.example][row.position] for row in acts.rows.itertuples()]
    assert acts.rows[7].tolist() == expected
    assert acts.rows["double"].tolist() == [2 * token for token in expected]
    assert acts.rows["side"].tolist() == ["aba"[example] for example in acts.rows["example"]]
    assert acts.select_label("double").rows["label"].equals(acts.rows["double"])


@pytest.mark.parametrize("labels", [[[-1, 3, 1], [4, 1, 5]], [[3, 1], [4, 1, 5]]])
def test_labels_skip_left_padding(toy_model, labels):
    tokens, mask = torch.tensor([[0, 3, 1], [4, 1, 5]]), torch.tensor([[0, 1, 1], [1, 1, 1]])
    acts = tlp.extract(toy_model, tokens, SITE, labels=labels, attention_mask=mask)
    assert acts.rows["label"].tolist() == get_row_tokens(acts).tolist() == [3, 1, 4, 1, 5]


def test_labels_skip_bos_and_inferred_padding(model):
    tokens = model.to_tokens(TEXTS)
    expected = [*model.to_tokens(text)[0, 1:].tolist() for text in TEXTS]
    assert tlp.extract(model, tokens, SITE, labels=tokens).rows["label"].tolist() == expected
    assert tlp.extract(model, tlp.Examples.from_tokens(tokens, tokens), SITE).rows["label"].tolist() == expected


@pytest.mark.parametrize("missing", [None, float("nan"), -100])
def test_unlabeled_tokens_get_no_row(toy_model, missing, tmp_path):
    labels = [[missing, 1, 4], [missing, missing], [9, missing, 6, 5]]
    acts = tlp.extract(toy_model, RAGGED, SITE, labels=labels, store=tmp_path / "store", batch_tokens=4)
    assert acts.rows["label"].tolist() == get_row_tokens(acts).tolist() == [1, 4, 9, 6, 5]
    assert acts.rows["label"].dtype == np.int64
    expected = tlp.extract(toy_model, RAGGED, SITE, pos="all").tensors[SITE][[1, 2, 5, 7, 8]]
    torch.testing.assert_close(acts.tensors[SITE], expected, atol=1e-4, rtol=1e-4)


def test_store_rejects_other_token_labels(toy_model, tmp_path):
    tlp.extract(toy_model, TOKENS, SITE, labels=TOKENS % 3, store=tmp_path / "store")
    with pytest.raises((ValueError, FileExistsError), match="data"):
        tlp.extract(toy_model, TOKENS, SITE, labels=TOKENS % 2, store=tmp_path / "store")


def test_indexing_examples_keeps_token_labels(toy_model):
    acts = tlp.extract(toy_model, tlp.Examples.from_tokens(RAGGED, RAGGED)[[2, 0]], SITE)
    assert acts.rows["label"].tolist() == get_row_tokens(acts).tolist() == [*RAGGED[2], *RAGGED[0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": TOKENS[:, 1:]}, "Example 0 has 6 tokens, but labels has 5"),
        ({"labels": {"a": TOKENS[1:]}}, r"5 token sequences, but labels\['a'\] has 4 rows"),
        ({"labels": TOKENS[..., None]}, "pass a dict"),
        ({"labels": {"position": TOKENS}}, "reserved"),
        ({"labels": {}}, "at least one key"),
        ({"labels": TOKENS, "pool": "mean"}, "combines tokens"),
        ({"labels": torch.full((5, 6), -100)}, "None of the tokens"),
    ],
)
def test_extract_rejects_invalid_token_labels(toy_model, options, message):
    with pytest.raises(ValueError, match=message):
        tlp.extract(toy_model, TOKENS, SITE, **options)


def test_baselines_reextract_token_ids(toy_model, tmp_path):
    tokens = draw_tokens(40, 6)
    acts = tlp.load(tlp.extract(toy_model, tokens, SITE, labels=tokens % 3).save(tmp_path / "acts"))
    names = ["token identity", "embeddings", "random weights", "shuffled layers"]
    baselines = tlp.probe_sweep(acts, C=1.0, baselines=names, model=toy_model).baselines.set_index("baseline")
    assert baselines.index.tolist() == names
    assert baselines.loc[["token identity", "embeddings"], "accuracy"].tolist() == [1, 1]


@pytest.mark.parametrize(("labels", "expected"), [([-1, -100, 1], [-1, 1]), ([-50, -100, 1], [-50, -100, 1])])
def test_minus_100_is_a_label_only_among_other_negative_quantities(toy_model, labels, expected):
    assert tlp.extract(toy_model, RAGGED[:1], SITE, labels=[labels]).rows["label"].tolist() == expected
