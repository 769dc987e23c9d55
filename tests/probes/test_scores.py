import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score

from tl_probing.probes import scores


def make_predictions(seed, n_classes, n_rows=300):
    rng = np.random.default_rng(seed)
    codes = np.minimum(rng.geometric(0.5, n_rows) - 1, n_classes - 1)
    logits = (rng.normal(size=(n_rows, n_classes)) + np.eye(n_classes)[codes]).round()
    return log_softmax(logits, axis=1).round(9), codes


@given(seed=st.integers(0, 1000), n_classes=st.integers(2, 4))
def test_row_means_match_scikit_learn_scores_with_ties(seed, n_classes):
    log_p, codes = make_predictions(seed, n_classes)
    predicted = log_p.argmax(1)
    assert scores.compute_balanced_accuracy(predicted == codes, codes).mean() == pytest.approx(
        balanced_accuracy_score(codes, predicted)
    )
    assert scores.compute_auroc(log_p, codes).mean() == pytest.approx(roc_auc_score(np.eye(n_classes)[codes], log_p))
    assert scores.compute_r_squared(log_p[:, 0], codes).mean() == pytest.approx(r2_score(codes, log_p[:, 0]))


@pytest.mark.parametrize(
    "score",
    [
        lambda log_p, codes: scores.compute_balanced_accuracy(log_p.argmax(1) == codes, codes),
        scores.compute_auroc,
        lambda log_p, codes: scores.compute_r_squared(np.exp(log_p) @ np.arange(3), codes),
    ],
    ids=["balanced accuracy", "AUROC", "R squared"],
)
def test_row_standard_error_matches_sampling_distribution(score):
    samples = np.array([score(*make_predictions(seed, 3)) for seed in range(400)])
    assert samples.std(axis=1).mean() / 300**0.5 == pytest.approx(samples.mean(axis=1).std(), rel=0.1)


def test_code_probabilities_sum_to_one_with_unseen_classes():
    log_p = np.log(np.tile([0.7, 0.3], (5, 1)))
    assert np.exp2(-scores.compute_label_bits(log_p, np.array([0, 1, -1, -1, -1]), 3, 20)).sum() == pytest.approx(1)
