import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tl_probing as tlp
from tl_probing.probes.control_task import compute_control_ceiling

LABELS = ["a"] * 7 + ["b"] * 2 + ["c"]
WORDS = [f"word {index}" for index in range(5000)]


def test_word_label_is_independent_of_other_words():
    label_by_word = dict(zip(WORDS, tlp.control_labels(WORDS, LABELS), strict=True))
    others = WORDS[::-7] * 2
    assert tlp.control_labels(others, LABELS[::-1]).tolist() == [label_by_word[word] for word in others]


def test_labels_follow_training_distribution_and_seeds_are_independent():
    first, second = (tlp.control_labels(WORDS, LABELS, seed) for seed in (0, 1))
    assert [np.mean(first == label) for label in "abc"] == pytest.approx([0.7, 0.2, 0.1], abs=0.02)
    assert np.mean(first == second) == pytest.approx(0.7**2 + 0.2**2 + 0.1**2, abs=0.02)


def test_labels_are_identical_across_processes():
    code = f"import tl_probing; print(*tl_probing.control_labels({WORDS[:50]}, {LABELS}))"
    options = {"env": os.environ | {"PYTHONHASHSEED": "123"}, "cwd": Path(tlp.__file__).parents[1], "text": True}
    output = subprocess.check_output([sys.executable, "-c", code], **options)
    assert output.split() == tlp.control_labels(WORDS[:50], LABELS).tolist()


def test_rejects_missing_word():
    with pytest.raises(ValueError, match="word is missing"):
        tlp.control_labels(["a", None], LABELS)


def test_ceiling_combines_seen_words_and_majority_rate():
    assert compute_control_ceiling(["x", "y"], ["x", "x", "y", "new"], LABELS) == pytest.approx(0.75 + 0.25 * 0.7)
