from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tests.erasers.test_leace import compute_class_means, make_separable_rows
from tl_probing.erasers.control_edits import MatchedNoise, RestoreLabel
from tl_probing.experiments.erasure.behavior import ControlledEraser
from tl_probing.experiments.erasure.methods import as_erasure_method
from tl_probing.experiments.splitting import RowSubset

X, Y = make_separable_rows(600, 64)
ERASER = tlp.leace(X, Y)


def apply_at_tokens(edit, tokens):
    return edit.for_place(SimpleNamespace(row=tokens))(X[tokens])


def test_noise_matches_the_erasers_distance_in_independent_directions_for_any_batch():
    tokens = np.arange(len(X))
    noise = apply_at_tokens(MatchedNoise(ERASER, seed=0), tokens) - X
    torch.testing.assert_close(noise.norm(dim=1), (ERASER(X) - X).norm(dim=1))
    directions = torch.nn.functional.normalize(noise)
    assert (directions @ directions.T - torch.eye(len(X))).abs().max() < 0.7
    assert directions.mean(0).norm() < 0.1
    for batch in (tokens[5:9], tokens[::-7].copy()):
        torch.testing.assert_close(apply_at_tokens(MatchedNoise(ERASER, seed=0), batch) - X[batch], noise[batch])
    assert not torch.allclose(apply_at_tokens(MatchedNoise(ERASER, seed=1), tokens) - X, noise)


def test_restored_adds_back_only_the_class_means():
    restored = apply_at_tokens(
        RestoreLabel(ERASER, compute_class_means(X, Y).float(), np.where(Y == 4, -1, Y)), np.arange(len(X))
    )
    torch.testing.assert_close(compute_class_means(restored, Y)[:4], compute_class_means(X, Y)[:4], atol=1e-4, rtol=0)
    added = restored - ERASER(X)
    torch.testing.assert_close(added, compute_class_means(added, Y).float()[Y], atol=1e-4, rtol=0)
    assert not added[Y == 4].any()


@pytest.mark.parametrize("method", ["leace", "inlp", "mean_projection"])
def test_control_erasers_match_the_rank_differ_by_draw_and_preserve_the_label(method):
    rows = tlp.Examples.from_texts([f"text {index}" for index in range(len(X))], Y).rows
    acts = tlp.Activations({"site": X}, rows, rows["text"].tolist(), {}, {})
    fit = ControlledEraser.fit(
        "site", as_erasure_method(method), RowSubset.from_activations(acts), n_controls=2, seed=0
    )
    erasers = [control for control in fit.controls if isinstance(control, tlp.Eraser)]
    assert [eraser.rank for eraser in erasers] == [fit.eraser.rank] * 4
    assert len({eraser.reads[0, 0].item() for eraser in erasers}) == 4
    for eraser in erasers:
        assert compute_class_means(eraser(X), Y).std(0).norm() > compute_class_means(X, Y).std(0).norm() / 2


@pytest.mark.parametrize("rows_per_label", [1, 3, 6], ids=["words", "texts", "groups"])
def test_shuffled_control_permutes_labels_among_the_units_that_they_belong_to(rows_per_label):
    index = np.arange(120)
    rows = pd.DataFrame({"example": index // 3, "label": index // rows_per_label % 2})
    subset = RowSubset(tlp.Activations({}, rows, [], {}, {}), index, groups=index // 6)
    received = []

    def record_labels(rows, labels):
        received.append(labels)
        return ERASER

    as_erasure_method(record_labels).fit_shuffled(ERASER, X[:120], subset, 0, np.random.default_rng(0))
    (shuffled,) = received
    assert shuffled.sum() == 60
    assert (shuffled != subset.labels).any()
    assert not np.ptp(shuffled.reshape(-1, rows_per_label), axis=1).any()
