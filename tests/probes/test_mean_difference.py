import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid

import tl_probing as tlp
from tests.probes.test_linear import make_blobs


@given(n_classes=st.integers(2, 5), offset=st.sampled_from([0, 1000]))
def test_balanced_mean_difference_predicts_nearest_centroid(n_classes, offset):
    x, y = make_blobs(n_classes=n_classes)
    probe = tlp.MeanDifferenceProbe(class_weight="balanced").fit(x + offset, y)
    assert np.mean(probe.predict(x + offset) == NearestCentroid().fit(x, y).predict(x)) > 0.99


def test_binary_mean_difference_matches_discriminant_along_difference():
    x, y = make_blobs(2000, n_classes=2)
    probe, difference = tlp.MeanDifferenceProbe().fit(x, y), x[y == 1].mean(0) - x[y == 0].mean(0)
    np.testing.assert_allclose(probe.direction(), difference / np.linalg.norm(difference), atol=1e-5)
    projections = x @ difference[:, None]
    expected = LinearDiscriminantAnalysis().fit(projections, y).predict_proba(projections)
    np.testing.assert_allclose(probe.predict_proba(x), expected, atol=2e-3)


def test_mean_difference_is_finite_with_zero_variance_or_equal_means():
    y = np.arange(10) % 2
    assert tlp.MeanDifferenceProbe().fit(y[:, None] * 3.0, y).score(y[:, None] * 3.0, y) == 1
    assert tlp.MeanDifferenceProbe().fit(np.ones((10, 2)), y).predict_proba(np.ones((1, 2))).tolist() == [[0.5, 0.5]]
