import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.metrics import balanced_accuracy_score

from tl_probing.probes.majority import compute_chance_accuracy, find_majority_label


@pytest.mark.parametrize("letters", ["bbba", "baba", "bb", "aaabc"])
def test_chance_level_is_the_score_of_the_best_constant_prediction(letters):
    labels = np.array(list(letters))
    classifier = DummyClassifier(strategy="most_frequent").fit(labels, labels)
    predicted = classifier.predict(labels)
    assert find_majority_label(labels) == predicted[0]
    assert compute_chance_accuracy(labels) == classifier.score(labels, labels)
    assert compute_chance_accuracy(labels, is_balanced=True) == balanced_accuracy_score(labels, predicted)
