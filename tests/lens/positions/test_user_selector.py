"""A selector that is written with public names only works wherever `pos` does."""

from functools import cached_property

import pytest
import torch

import tl_probing as tlp
from tests.support.tiny_models import WIDTH

pytestmark = pytest.mark.model

SITE = "blocks.0.hook_resid_post"
TEXTS = ["Bees fly^1 and the ladder^2 moved", "^3 Who?"]


class AfterMarker(tlp.Selector, tag="test after marker"):
    """Selects the token after each occurrence of any marker character."""

    def __init__(self, markers):
        self.markers = markers

    @cached_property
    def marker_set(self):
        return set(self.markers)

    def find_tokens(self, text: tlp.TokenizedText):
        offsets = [offset + 1 for offset, character in enumerate(text.text) if character in self.marker_set]
        return [*text.find_overlapping_tokens(offset, offset + 1) for offset in offsets]


def find_expected_positions(model, text):
    tokens = model.to_str_tokens(text)
    return [index + 1 for index, token in enumerate(tokens) if token.endswith("^")]


@pytest.fixture(scope="module")
def training_activations(model):
    texts = [f"{number} fly^{digit} moved" for number in range(30) for digit in "12"]
    return tlp.extract(model, texts, SITE, pos=AfterMarker(["^"])[-1], labels=["one", "two"] * 30)


@torch.no_grad()
def test_extract_reads_selected_tokens(model):
    activations = tlp.extract(model, TEXTS, SITE, pos=AfterMarker(["^"]))
    expected = [model.run_with_cache(text)[1][SITE][0, find_expected_positions(model, text)] for text in TEXTS]
    assert activations.rows["text"].tolist() == ["1", "2", "3"]
    assert activations.provenance["extraction"]["pos"] == "AfterMarker(['^'])"
    torch.testing.assert_close(activations[SITE], torch.cat(expected), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_hook_edits_selected_tokens(model):
    vector = torch.linspace(-2, 2, WIDTH)
    logits = model.run_with_hooks(TEXTS, fwd_hooks=[tlp.Steer(vector).at(SITE, pos=AfterMarker(["^"]))])
    for actual, text in zip(logits, TEXTS, strict=True):

        def add_vector(activation, hook, text=text):
            activation[:, find_expected_positions(model, text)] += vector

        expected = model.run_with_hooks(text, fwd_hooks=[(SITE, add_vector)])[0]
        assert not torch.allclose(expected, model(text)[0], atol=1e-2)
        torch.testing.assert_close(actual[: len(expected)], expected, atol=2e-4, rtol=1e-4)


def test_saved_probe_sweep_applies_selector_to_new_texts(model, training_activations, tmp_path):
    tlp.probe_sweep(training_activations).save(tmp_path / "sweep")
    texts = ["7 fly^2 moved far", "50 fly^1 moved"]
    predictions = tlp.load(tmp_path / "sweep").predict(model, texts)
    assert predictions["position"].tolist() == [find_expected_positions(model, text)[-1] for text in texts]
    assert predictions["predicted"].tolist() == ["two", "one"]


def test_saved_monitor_scores_selected_tokens(model, training_activations, tmp_path):
    monitor = tlp.load(tlp.Monitor.fit(training_activations, SITE, positive="two").save(tmp_path / "monitor"))
    texts = ["7 fly^2 moved far", "50 fly^1 moved"]
    hook = monitor.at()
    model.run_with_hooks(texts, fwd_hooks=[hook])
    for table in (hook.readings.table, monitor.score(model, texts)):
        assert table["position"].tolist() == [find_expected_positions(model, text)[-1] for text in texts]
        assert table["flagged"].tolist() == [True, False]


def test_duplicate_tag_is_rejected():
    with pytest.raises(ValueError, match="selector tag 'Role' already belongs to Role"):

        class OtherRole(AfterMarker, tag="Role"):
            pass
