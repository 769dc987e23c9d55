import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tl_probing as tlp
from tl_probing.probes.probe import build_grouped_folds


def make_regression_data(n_rows, width):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n_rows, width)) * rng.uniform(0.1, 100, width) + 50
    return x.astype(np.float32), 1.7e9 + (x / x.std(0))[:, :3].sum(1) + rng.normal(size=n_rows)


@given(shape=st.sampled_from([(200, 8), (30, 100)]), alpha=st.sampled_from([0.1, 10, 1000]))
def test_ridge_matches_scikit_learn(shape, alpha):
    x, y = make_regression_data(*shape)
    expected = make_pipeline(StandardScaler(), Ridge(alpha)).fit(np.float64(x[:-5]), y[:-5]).predict(np.float64(x))
    np.testing.assert_allclose(tlp.RidgeProbe(alpha).fit(x[:-5], y[:-5]).predict(x), expected, rtol=0, atol=2e-3)


@pytest.mark.parametrize("shape", [(200, 8), (30, 100), (30, 28)])
@pytest.mark.parametrize("alphas", [[1, 30, 1000], np.geomspace(1, 1000, 20)], ids=["Cholesky", "eigendecomposition"])
def test_ridge_cross_validation_matches_refit_on_each_fold(shape, alphas):
    x, y = make_regression_data(*shape)
    groups, standardized = np.arange(len(x)) // 3, StandardScaler().fit_transform(np.float64(x))
    probe = tlp.RidgeProbe(alphas).fit(x, y, groups)
    folds = [(np.flatnonzero(~fold), np.flatnonzero(fold)) for fold in build_grouped_folds(None, groups, 5, 0)]
    errors = [np.mean((cross_val_predict(Ridge(alpha), standardized, y, cv=folds) - y) ** 2) for alpha in alphas]
    np.testing.assert_allclose(probe.validation_["r2"], 1 - errors / y.var(), atol=1e-3)
    assert probe.alpha_ == alphas[np.argmin(errors)]


@pytest.mark.parametrize("shape", [(200, 8), (30, 100)])
@pytest.mark.parametrize("alpha", [1e-20, 1e-12, 1e-6])
def test_tiny_penalty_gives_the_minimum_norm_solution_with_duplicate_rows_and_columns(shape, alpha):
    x, y = make_regression_data(*shape)
    x[:5] = x[5:10]
    x[:, 0] = x[:, 1]
    scaler = StandardScaler().fit(np.float64(x))
    expected = np.linalg.lstsq(scaler.transform(np.float64(x)), y - y.mean(), rcond=1e-9)[0]
    np.testing.assert_allclose(tlp.RidgeProbe(alpha).fit(x, y).coef_ * scaler.scale_, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("y", "cause"), [(["1", "two", "3"], "row 1"), ([1, 2, np.nan], "row 2"), ([2] * 3, "nothing")]
)
def test_ridge_rejects_invalid_labels(y, cause):
    with pytest.raises(ValueError, match=cause):
        tlp.RidgeProbe(1).fit(np.eye(3), y)
