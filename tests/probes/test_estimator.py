import numpy as np
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import tl_probing as tlp
from tests.probes.test_linear import make_blobs

SMALL_MLP = {"width": 16, "n_seeds": 1, "learning_rate": 0.03, "patience": 1}


@parametrize_with_checks([tlp.MLPProbe(**SMALL_MLP), tlp.MeanDifferenceProbe(), tlp.RidgeProbe(cv=2)])
def test_passes_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("probe", [tlp.MLPProbe(**SMALL_MLP), tlp.MeanDifferenceProbe(), tlp.RidgeProbe()], ids=repr)
def test_save_and_load_preserve_predictions(probe, tmp_path):
    x, y = make_blobs()
    loaded = tlp.load(probe.fit(x, y).save(tmp_path / "probe"))
    np.testing.assert_array_equal(loaded.predict(x), probe.predict(x))
    assert loaded.get_params() == probe.get_params()
