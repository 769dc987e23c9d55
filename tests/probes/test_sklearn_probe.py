import numpy as np
import pytest
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.multiclass import OutputCodeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

import tl_probing as tlp
from tests.support.planted import make_synthetic_activations
from tl_probing.probes.sklearn_state import decode_state, encode_state

SITE = "blocks.0.hook_resid_post"
RNG = np.random.default_rng(0)
CODES = RNG.integers(3, size=300)
LABELS = np.array(["a", "b", "c"])[CODES]
X = (RNG.normal(size=(300, 5)) + 2.5 * np.eye(5)[CODES]).astype(np.float32)
ACTS = make_synthetic_activations(LABELS, X, value=X[:, 0] + 0.5 * RNG.normal(size=300))
CLASSIFIERS = [
    LogisticRegression(class_weight={"a": 5.0}),
    make_pipeline(StandardScaler(copy=False), PCA(4), LinearSVC(random_state=0)),
    SVC(decision_function_shape="ovo"),
    RandomForestClassifier(3, random_state=0),
    KNeighborsClassifier(algorithm="brute"),
    OutputCodeClassifier(RidgeClassifier(), random_state=0),
]


def get_split_rows(sweep):
    is_test = np.isin(np.arange(300), sweep.examples["example"])
    return ~is_test, is_test


@pytest.mark.parametrize("estimator", CLASSIFIERS, ids=lambda estimator: type(estimator).__name__)
def test_sweep_predicts_as_the_estimator_does_before_and_after_saving(estimator, tmp_path):
    sweep = tlp.probe_sweep(ACTS, probe=estimator)
    train, test = get_split_rows(sweep)
    expected = clone(estimator).fit(X[train], LABELS[train]).predict(X[test])
    assert sweep.examples["predicted"].tolist() == expected.tolist()
    assert -1 < sweep.best["information"] < np.log2(3)
    assert not hasattr(estimator, "n_features_in_")
    np.testing.assert_array_equal(ACTS[SITE], X)
    loaded = tlp.load(tlp.load(sweep.save(tmp_path / "first")).save(tmp_path / "second"))
    assert loaded.probe.predict(X[test]).tolist() == expected.tolist()
    np.testing.assert_array_equal(loaded.probe.predict_proba(X), sweep.probe.predict_proba(X))
    assert loaded.card == sweep.card


def test_saving_a_function_is_an_error_with_a_remedy(tmp_path):
    sweep = tlp.probe_sweep(ACTS, probe=make_pipeline(FunctionTransformer(np.tanh), LogisticRegression()), seed=[0, 1])
    with pytest.raises(TypeError, match="drop_estimators"):
        sweep.save(tmp_path / "sweep")
    loaded = tlp.load(sweep.drop_estimators().save(tmp_path / "sweep"))
    assert loaded.card == sweep.card
    assert sweep.probe.score(X, LABELS) > 0.8
    with pytest.raises(ValueError, match="no fitted estimator"):
        loaded.probe.predict(X)


def test_loading_rejects_other_classes_and_corrupt_trees():
    with pytest.raises(ValueError, match="not a class of this scikit-learn"):
        decode_state(("object", ["collections", "Counter", ("dict", [])]))
    tag, (arguments, (_, items)) = encode_state(DecisionTreeClassifier().fit(X, CODES).tree_)
    dict(dict(items)["nodes"][1])["left_child"][0] = 10**6
    with pytest.raises(ValueError, match="out of range"):
        decode_state((tag, [arguments, ("dict", items)]))


def test_unseeded_estimator_follows_the_seed_of_the_sweep():
    first, second = (tlp.probe_sweep(ACTS, probe=RandomForestClassifier(2)) for _ in range(2))
    assert first.table.equals(second.table)


def test_failure_to_converge_is_reported():
    with pytest.warns(match="did not converge"):
        sweep = tlp.probe_sweep(ACTS, probe=LogisticRegression(max_iter=1))
    assert not sweep.best["converged"]


def test_calibrated_scores_give_nearly_the_bound_of_a_logistic_probe():
    expected = tlp.mutual_information(X, LABELS).bits
    assert tlp.mutual_information(X, LABELS, probe=LinearSVC()).bits == pytest.approx(expected, abs=0.12)


@pytest.mark.parametrize("estimator", [KNeighborsClassifier(15), LinearSVC(), DecisionTreeClassifier(max_depth=3)])
def test_online_code_compresses_only_the_true_labels(estimator):
    assert 1.2 < tlp.mdl(X, LABELS, probe=estimator).compression < np.inf
    assert 0 < tlp.mdl(X, np.roll(LABELS, 1), probe=estimator).compression < 1.02


def test_regressor_sweep_predicts_as_the_estimator_does(tmp_path):
    sweep = tlp.load(tlp.probe_sweep(ACTS, label="value", probe=Ridge()).save(tmp_path / "sweep"))
    train, test = get_split_rows(sweep)
    values = ACTS.rows["value"].to_numpy()
    expected = Ridge().fit(X[train], values[train])
    assert sweep.best["r2"] == pytest.approx(expected.score(X[test], values[test]), abs=1e-5)
    np.testing.assert_allclose(sweep.probe.predict(X), expected.predict(X), atol=1e-5)
    assert sweep.verdict.is_effect
    with pytest.raises(ValueError, match="mdl applies to classifiers"):
        tlp.probe_sweep(ACTS, label="value", probe=Ridge(), mdl="online")


def test_regressor_bound_is_just_below_the_gaussian_mutual_information():
    x, noise = RNG.normal(size=(4000, 2)), RNG.normal(size=4000)
    y = x[:, 0] + noise
    assert 0.38 < tlp.mutual_information(x, y, probe=Ridge()).bits < 0.55  # The true value is 0.5 bits.
    assert not tlp.mutual_information(x, noise, probe=Ridge()).verdict.is_effect
    length = tlp.mdl(x[:1000], y[:1000], probe=Ridge())
    assert length.verdict.is_effect
    assert "16 quantile bins" in length.summary()
