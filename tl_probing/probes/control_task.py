"""Control tasks (Hewitt and Liang 2019): labels that a probe can only memorize."""

import hashlib
from collections.abc import Iterable, Set

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from tl_probing.data.arguments import as_seed
from tl_probing.data.labels import as_array, encode_classes, require_no_missing
from tl_probing.probes.majority import compute_chance_accuracy


def control_labels(words: Iterable[str], train_labels: ArrayLike, seed: int = 0) -> np.ndarray:
    """Draw one label for each word type from the distribution of `train_labels`.

    The draw is a hash of the seed and the word, so a word has the same label in every split and process.

    Args:
        words: The word of each row.
        train_labels: The true labels of the training rows.
        seed: The seed of the hash.

    Returns:
        A control label for each of `words`.

    Raises:
        TypeError: If `words` is one string or a set.
        ValueError: If a word or a label is missing, or there are fewer than two classes.
    """
    if isinstance(words, str | Set):
        raise TypeError(f"words must be an ordered sequence of strings, got a {type(words).__name__}.")
    classes, class_indices = encode_classes(train_labels, len(as_array(train_labels)))
    return classes[draw_labels_by_word(words, class_indices, as_seed(seed))]


def draw_labels_by_word(words: Iterable[str], values: np.ndarray, seed: int) -> np.ndarray:
    """Draw one of `values` for each word type, independently of the order of either argument."""
    words = np.asarray(list(words), dtype=object)
    require_no_missing(words, "word")
    word_type, types = pd.factorize(words)
    hashes = (hashlib.blake2b(f"{seed}\0{word}".encode(), digest_size=6).digest() for word in types)
    uniform = np.array([int.from_bytes(digest, "big") for digest in hashes]) / 2**48
    return np.sort(values)[(uniform * len(values)).astype(int)][word_type]


def compute_control_ceiling(train_words: ArrayLike, test_words: ArrayLike, train_labels: ArrayLike) -> float:
    """Compute the highest possible control accuracy: 1 on training words, and the majority rate on the others."""
    train_types = pd.unique(np.asarray(train_words))
    seen = (pd.factorize(np.concatenate([train_types, test_words]))[0][len(train_types) :] < len(train_types)).mean()
    return float(seen + (1 - seen) * compute_chance_accuracy(as_array(train_labels)))
