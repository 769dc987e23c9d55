import numpy as np
import pytest

from tl_probing.experiments.controls import draw_balanced_weights, shuffle_labels


def test_labels_are_permuted_among_the_coarsest_units_with_one_label():
    rows = np.arange(24)
    labels = rows // 3 % 2
    shuffles = shuffle_labels(labels, [rows // 6, rows // 3], np.random.default_rng(0), draw_count=5)
    assert (np.ptp(shuffles.reshape(5, 8, 3), axis=2) == 0).all()
    assert (shuffles.reshape(5, 4, 6).sum(axis=2) == 3).all()
    assert len(np.unique(shuffles, axis=0)) > 1


def test_mixed_groups_keep_their_labels_and_uniform_groups_exchange_them():
    shuffles = shuffle_labels(np.array(list("abccdef")), [np.array(list("xxyyzww"))], np.random.default_rng(0), 100)
    expected = {first + middle + last for first in ("ab", "ba") for middle in ("ccd", "ddc") for last in ("ef", "fe")}
    assert set(map("".join, shuffles)) == expected


@pytest.mark.parametrize("groups", [np.arange(40) // 2, np.arange(40)], ids=["pairs", "rows"])
def test_balanced_shuffles_swap_half_of_each_class(groups):
    labels = np.arange(40) % 2 == 0
    shuffles = shuffle_labels(labels, [groups], np.random.default_rng(0), 400, is_balanced=True)
    assert (shuffles[:, labels].sum(axis=1) == 10).all() and (shuffles.sum(axis=1) == 20).all()
    np.testing.assert_allclose(shuffles.mean(axis=0), 0.5, atol=0.1)


def test_balanced_weights_cancel_the_concept_and_the_topics_of_an_odd_number_of_pairs():
    groups, is_positive = np.arange(14) // 2, np.arange(14) % 2 == 0
    weights = draw_balanced_weights(is_positive, [groups], np.random.default_rng(0), 10)
    np.testing.assert_allclose(weights @ np.column_stack([is_positive, np.eye(7)[groups]]), 0, atol=1e-12)
    assert (weights != 0).all()


def test_balanced_shuffles_require_two_classes():
    with pytest.raises(ValueError, match="2 classes, got 3"):
        shuffle_labels(np.arange(3), (), np.random.default_rng(0), is_balanced=True)
