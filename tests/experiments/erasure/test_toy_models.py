from functools import partial

import numpy as np
import pytest
import torch

import tl_probing as tlp
from tests.support.toy_models import build_toy_model, draw_tokens

pytestmark = pytest.mark.model

SITE = "blocks.0.hook_resid_post"


@pytest.fixture(scope="module")
def toy_model(model_kind):
    return build_toy_model(model_kind)


def label_tokens(tokens):
    """Label each token by its residue modulo 3, except for the second of each sequence."""
    return tlp.Examples.from_tokens(tokens, (tokens % 3).index_fill(1, torch.tensor(1), -100))


@torch.no_grad()
def test_amnesic_edits_only_labeled_tokens_and_reports_each_class(toy_model, monkeypatch):
    monkeypatch.setattr("tl_probing.experiments.erasure.probes.MLPProbe", partial(tlp.MLPProbe, width=4, patience=1))
    tokens = draw_tokens(12, 6, seed=1)
    with torch.enable_grad():
        result = tlp.amnesic(toy_model, label_tokens(draw_tokens(60, 6)), label_tokens(tokens), [SITE], n_controls=2)
    is_labeled = torch.arange(6) != 1
    hook = (SITE, lambda x, hook: result.eraser(SITE)(x).where(is_labeled[:, None], x))
    intact, erased = (
        -toy_model.run_with_hooks(tokens, fwd_hooks=hooks)[:, :-1]
        .log_softmax(-1)
        .gather(2, tokens[:, 1:, None])[..., 0]
        for hooks in ([], [hook])
    )
    np.testing.assert_allclose(result.examples["erased"], erased.mean(1), atol=1e-4)
    by_class = result.by_class.query("condition == 'erased'").sort_values("label")
    expected = [(erased - intact)[(tokens[:, :-1] % 3 == label) & is_labeled[:-1]].mean() for label in range(3)]
    np.testing.assert_allclose(by_class["change"], expected, atol=1e-4)


def test_scrub_and_check_erasure_take_ragged_ids(toy_model):
    sequences = [row[: 4 + index % 3].tolist() for index, row in enumerate(draw_tokens(120, 6))]
    data = tlp.Examples.from_tokens(sequences, [[token % 3 for token in row] for row in sequences])
    scrubber = tlp.scrub(toy_model, data, "blocks.*.hook_resid_post")
    with tlp.editing(toy_model, scrubber.hooks(pos="all")):
        scrubbed = tlp.extract(toy_model, data, list(scrubber))
    for rows in scrubbed.tensors.values():
        means = torch.stack([rows[scrubbed.rows["label"] == label].mean(0) for label in range(3)])
        assert means.std(0).max() < 1e-3 * rows.std(0).mean()
    intact, erased, _ = tlp.check_erasure(tlp.extract(toy_model, data, SITE), SITE).table["accuracy"]
    assert erased < intact - 0.15


def test_sweeps_read_the_ids_of_token_examples(toy_model):
    tokens = draw_tokens(3, 6)
    values = [tlp.run_variants(toy_model, data, [[]], metric=tlp.Loss()) for data in (tokens, label_tokens(tokens))]
    np.testing.assert_array_equal(*values)
