"""The chance level: the best score of a classifier that ignores its input."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from tl_probing.data.labels import encode_classes


def find_majority_label(labels: Shaped[np.ndarray, " row"]) -> Any:
    """Return the most frequent label. A tie is resolved by the order of a probe's `classes_`."""
    codes, classes = pd.factorize(labels)
    counts = np.bincount(codes)
    tied = classes[counts == counts.max()]
    return tied[0] if len(tied) == 1 else encode_classes(tied, len(tied))[0][0]


def compute_chance_accuracy(test_labels: Shaped[np.ndarray, " row"], *, is_balanced: bool = False) -> float:
    """Return the frequency of the most frequent test label, or 1 / K for balanced accuracy over K test classes.

    The most frequent training label would give a lower level under label shift, which noise can exceed.
    """
    counts = np.bincount(pd.factorize(test_labels)[0])
    return 1 / len(counts) if is_balanced else float(counts.max() / counts.sum())
