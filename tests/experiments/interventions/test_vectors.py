"""The shuffled controls of steering vectors, on planted contrast pairs."""

import numpy as np
import pytest
import torch

import tl_probing as tlp
from tests.support.planted import make_synthetic_activations
from tests.support.tiny_models import TEXTS, get_cached_activation

SITE = "blocks.0.hook_resid_post"


def make_pair_rows(pair_count):
    """Return both sides' rows. Column 0 holds the concept, 1 to 8 each pair's topic, and the rest noise."""
    rng = np.random.default_rng(0)
    topics = 10 * rng.normal(size=(pair_count, 8))
    return [
        np.hstack([np.full((pair_count, 1), sign), topics, 0.1 * rng.normal(size=(pair_count, 8))]) for sign in (1, -1)
    ]


def compute_shuffled_vectors(sides, groups=({}, {})):
    acts = [
        make_synthetic_activations(np.zeros(len(rows)), rows, name=name, **columns)
        for rows, name, columns in zip(sides, "ab", groups, strict=True)
    ]
    return tlp.mean_difference(*acts)[SITE].shuffled


@pytest.mark.parametrize("pair_count", [12, 13])
@pytest.mark.parametrize("pairing", ["row for row", "shared groups", "reordered groups", "templates", "unique groups"])
def test_concept_and_topics_cancel_in_shuffled_mean_differences(pairing, pair_count):
    first, second = make_pair_rows(pair_count)
    names = np.array([f"pair {index // 4 if pairing == 'templates' else index}" for index in range(pair_count)])
    step = -1 if pairing == "reordered groups" else 1
    second_names = np.char.upper(names) if pairing == "unique groups" else names[::step]
    groups = ({}, {}) if pairing == "row for row" else ({"group": names}, {"group": second_names})
    shuffled = compute_shuffled_vectors([first, second[::step].copy()], groups)
    assert len(shuffled) == 39
    assert shuffled[:, :9].abs().max() < 1e-4
    assert shuffled.norm(dim=1).min() > 0.01


def test_unpaired_groups_are_shuffled_whole_and_the_concept_cancels():
    rows = np.hstack([np.repeat([[1], [-1]], 24, axis=0), np.eye(48)])
    groups = [{"group": [f"group {side} {index // 3}" for index in range(24)]} for side in "ab"]
    shuffled = compute_shuffled_vectors(np.split(rows, 2), groups)
    assert shuffled[:, 0].abs().max() < 1e-6
    assert shuffled[:, 1:].reshape(-1, 3).std(dim=1).max() < 1e-6


@pytest.mark.parametrize(("pair_count", "expected_count"), [(1, 0), (2, 1), (4, 3), (6, 10)])
def test_few_pairs_give_only_the_distinct_shuffles(pair_count, expected_count):
    assert len(compute_shuffled_vectors(make_pair_rows(pair_count))) == expected_count


def test_shuffled_probe_vectors_keep_pairs_and_are_balanced():
    groups = [f"pair {index}" for index in range(20)] * 2
    acts = make_synthetic_activations(np.repeat([1, 0], 20), np.vstack(make_pair_rows(20)), group=groups)
    directions = torch.nn.functional.normalize(tlp.probe_vectors(acts, n_shuffled=8)[SITE].shuffled)
    assert len(directions) == 8
    assert directions[:, :9].abs().max() < 0.01


def test_pooling_gives_each_text_equal_weight(model):
    sides = [TEXTS[:2], TEXTS[2:]]
    means = [sum(get_cached_activation(model, text, SITE)[1:].mean(0) for text in texts) / 2 for texts in sides]
    vector = tlp.mean_difference(*sides, model=model, sites=SITE, pool="mean")[SITE].vector
    torch.testing.assert_close(vector, means[0] - means[1], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="extracted with pool=None"):
        tlp.mean_difference(*(tlp.extract(model, texts, SITE) for texts in sides), pool="mean")
