from functools import partial

import numpy as np
import pytest
import torch

import tl_probing as tlp
from tests.support.masked_models import build_tiny_bert, replace_token, run_reference
from tests.support.tiny_models import requires_latest_release
from tl_probing.experiments.erasure.data import LabeledDataset

pytestmark = [requires_latest_release, pytest.mark.model]

SITE = "blocks.0.hook_resid_post"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return build_tiny_bert(tmp_path_factory.mktemp("bert"))


def find_word_positions(tokenizer, data, example):
    """Return a text's ids and each word's positions, from the tokenizer's offsets."""
    encoded = tokenizer(data.texts[example], return_offsets_mapping=True)
    spans = data.rows.query("example == @example")[["start", "end"]].to_numpy()
    offsets = list(enumerate(encoded["offset_mapping"]))
    positions = [[index for index, (left, right) in offsets if left < end and right > start] for start, end in spans]
    return encoded["input_ids"], positions


@pytest.mark.parametrize("pool", ["last", "mean"])
def test_masked_rows_are_the_activations_of_the_mask_token(models, pool):
    bert, reference = models
    data = tlp.read_example()[-2:]
    mask_token_id = bert.tokenizer.mask_token_id
    expected = []
    for example in range(len(data)):
        ids, word_positions = find_word_positions(bert.tokenizer, data, example)
        for positions in word_positions:
            rows = [
                run_reference(reference, replace_token(ids, index, mask_token_id), 0)[1][index] for index in positions
            ]
            expected.append(rows[-1] if pool == "last" else torch.stack(rows).mean(0))
    assert max(map(len, word_positions)) > 1
    acts = LabeledDataset(bert, data, [SITE], None, pool, False, False, mask_token_id).acts
    torch.testing.assert_close(acts.tensors[SITE], torch.stack(expected), atol=1e-4, rtol=0)
    assert acts.rows["text"].tolist() == data.rows["text"].tolist()


@pytest.mark.parametrize("masked", [True, False])
def test_amnesic_matches_hugging_face_at_each_word(models, masked, monkeypatch):
    monkeypatch.setattr("tl_probing.experiments.erasure.probes.MLPProbe", partial(tlp.MLPProbe, width=4, patience=1))
    bert, reference = models
    data = tlp.read_example()
    train, test = data[:30], data[-4:]
    result = tlp.amnesic(bert, train, test, [SITE], metric=tlp.MaskedLoss(masked=masked), n_controls=2, retain=[])
    eraser = result.eraser(SITE)
    assert eraser.provenance["extraction"].get("masked", False) == masked
    assert result.provenance["expected_change"] == "increase"
    assert result.provenance["optimizations"]["batched_variants"] == "used"

    losses = []
    for example in range(len(test)):
        ids, word_positions = find_word_positions(bert.tokenizer, test, example)
        last_positions = [positions[-1] for positions in word_positions]
        for position in last_positions:
            inputs = replace_token(ids, position, bert.tokenizer.mask_token_id) if masked else ids
            edited = [position] if masked else last_positions
            runs = [run_reference(reference, inputs, 0, edit, edited)[0] for edit in (None, eraser)]
            losses.append([-logits[position].log_softmax(0)[ids[position]].item() for logits in runs])
    words = test.rows.assign(intact=np.array(losses)[:, 0], erased=np.array(losses)[:, 1])
    columns = ["intact", "erased"]
    np.testing.assert_allclose(result.examples[columns], words.groupby("example")[columns].mean(), atol=1e-4)
    by_class = result.by_class.query("condition == 'erased'").set_index("label")["change"].sort_index()
    np.testing.assert_allclose(by_class, words.eval("erased - intact").groupby(words["label"]).mean(), atol=1e-4)


def test_amnesic_on_text_rows_scores_every_token_as_a_sweep_does(models, monkeypatch):
    monkeypatch.setattr("tl_probing.experiments.erasure.probes.MLPProbe", partial(tlp.MLPProbe, width=4, patience=1))
    bert, _ = models
    words = tlp.read_example().rows["text"].str.lower().drop_duplicates()
    texts = [f"the {word}" for word in words[words.isin(bert.tokenizer.vocab)][:40]] + ["she is", "he is old"]
    data = tlp.Examples.from_texts(texts, np.arange(len(texts)) % 2)
    metric = tlp.MaskedLoss()
    result = tlp.amnesic(bert, data[:-2], data[-2:], SITE, metric=metric, pos=0, n_controls=2)
    expected = tlp.run_variants(bert, texts[-2:], [[], [result.eraser(SITE).at(SITE, pos=0)]], metric=metric)
    np.testing.assert_allclose(result.examples[["intact", "erased"]].T, expected, atol=1e-5)


def test_masked_and_unmasked_metrics_cannot_share_erasers(models):
    metrics = {"masked": tlp.MaskedLoss(), "visible": tlp.MaskedLoss(masked=False)}
    with pytest.raises(ValueError, match="all or none must mask"):
        tlp.amnesic(models[0], tlp.read_example()[:10], None, SITE, metric=metrics)
