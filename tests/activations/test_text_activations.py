import pytest
import torch

import tl_probing as tlp
from tests.support.tiny_models import TEXTS, get_cached_activation
from tl_probing.activations.reextraction import reextract

SITE = "blocks.1.hook_resid_post"
OTHER_SITE = "blocks.0.hook_resid_post"


def test_repeated_token_is_rejected(model):
    acts = tlp.extract(model, TEXTS, SITE, pos="all")
    with pytest.raises(ValueError, match="repeats position 3 of example 0"):
        tlp.group_by_text(acts.select([0, 2, 2]))


def test_words_that_share_a_token_are_not_repeated_rows(model):
    words = tlp.Examples.split_into_words(["See the ferry"])
    words.rows.loc[[0, 1], ["start", "end"]] = [[4, 5], [5, 7]]
    acts = tlp.extract(model, words, SITE)
    assert acts.rows["position"].nunique() == 2
    assert tlp.group_by_text(acts)[SITE].lengths.tolist() == [3]


def test_column_of_lists_is_kept_only_if_constant_within_each_text(model):
    acts = tlp.extract(model, TEXTS, SITE, pos="all")
    acts.rows["tags"] = [[example] for example in acts.rows["example"]]
    acts.rows["heads"] = [[position] for position in acts.rows["position"]]
    rows = tlp.group_by_text(acts).rows
    assert rows["tags"].tolist() == [[0], [1], [2], [3]]
    assert "heads" not in rows


def test_reextraction_of_a_subset_of_texts_reads_those_texts(model):
    acts = tlp.extract(model, TEXTS, SITE, pos="all")
    grouped = tlp.group_by_text(acts.select(acts.rows["example"] > 0)).select([2, 0])
    expected = torch.cat([get_cached_activation(model, TEXTS[example], OTHER_SITE)[1:] for example in (3, 1)])
    actual = reextract(model, grouped, [OTHER_SITE])[OTHER_SITE].read()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
