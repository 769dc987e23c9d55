from enum import Enum

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.estimator_checks import parametrize_with_checks

from tl_probing import LinearProbe
from tl_probing.data.activation_tensor import attach_provenance
from tl_probing.probes.probe import build_grouped_folds
from tl_probing.probes.solvers import logistic as solver


def make_blobs(n_rows=200, width=8, n_classes=3, separation=0.5):
    rng = np.random.default_rng(0)
    y = np.minimum(np.arange(n_rows) % (n_classes + 2), n_classes - 1)
    x = rng.normal(size=(n_rows, width)) + separation * rng.normal(size=(n_classes, width))[y] + 3
    return x.astype(np.float32), y


def make_reference_pipeline(C=1.0, **options):
    in_float64 = FunctionTransformer(np.float64)
    return make_pipeline(
        in_float64, StandardScaler(), LogisticRegression(alpha=1 / C, solver="newton-cg", tol=1e-10, **options)
    )


def assert_reaches_optimum(x, y, C=1.0, class_weight=None):
    probe = LinearProbe(C, class_weight=class_weight).fit(x, y)
    x = torch.as_tensor(x).double().numpy()
    best = make_reference_pipeline(C, class_weight=class_weight).fit(x, y)

    def compute_objective(fitted, standard_coefficients):
        loss = -fitted.predict_log_proba(x)[np.arange(len(y)), y] @ compute_sample_weight(class_weight, y)
        return C * loss + np.square(standard_coefficients).sum() / 2

    assert compute_objective(probe, probe.coef_ * best[1].scale_) <= compute_objective(best, best[2].coef_) * (1 + 1e-4)
    np.testing.assert_allclose(probe.predict_proba(x), best.predict_proba(x), atol=5e-3)


@parametrize_with_checks([LinearProbe(), LinearProbe(C=[0.1, 1], cv=2)])
def test_passes_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("C", [1e-3, 1, 1e4])
@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize(
    "shape",
    [{}, {"n_rows": 3000}, {"n_rows": 30, "width": 100}, {"separation": 5}],
    ids=["tall", "unrotated", "wide", "separable"],
)
def test_reaches_scikit_learn_optimum(shape, n_classes, C):
    assert_reaches_optimum(*make_blobs(n_classes=n_classes, **shape), C)


def test_reaches_optimum_with_chunked_rows_and_columns():
    assert_reaches_optimum(*make_blobs(2100, 260, separation=0.1), C=0.01)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("class_weight", ["balanced", {0: 5.0}])
def test_class_weights_match_scikit_learn(n_classes, class_weight):
    assert_reaches_optimum(*make_blobs(n_classes=n_classes), 0.1, class_weight)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_reaches_optimum_with_constant_duplicate_and_outlier_dimensions(dtype):
    x, y = make_blobs()
    x[:, 0], x[:, 1], x[:, 2] = 7.3, x[:, 1] * 1000, x[:, 3]
    assert_reaches_optimum(torch.tensor(x).to(dtype), y)


def test_predictions_are_invariant_to_scale_and_offset():
    x, y = make_blobs()
    transformed = (x + 1000) * np.logspace(-4, 4, 8, dtype=np.float32)
    expected = LinearProbe().fit(x, y).predict_proba(x)
    np.testing.assert_allclose(LinearProbe().fit(transformed, y).predict_proba(transformed), expected, atol=2e-3)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_coefficients_are_in_input_units(n_classes):
    x, y = make_blobs(n_classes=n_classes)
    x[:, 0] *= 50
    probe = LinearProbe().fit(x, y)
    np.testing.assert_allclose(probe.decision_function(x), (x @ probe.coef_.T + probe.intercept_).squeeze(), atol=1e-4)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_direction_points_toward_its_class(n_classes):
    y = np.arange(600) % n_classes
    x = np.random.default_rng(0).normal(size=(600, 5)) + 2 * np.eye(5)[y]
    planted = np.eye(5)[:n_classes] - np.eye(5)[:n_classes].mean(0)
    probe = LinearProbe(0.1).fit(x, y)
    for label, vector in enumerate(planted):
        assert probe.direction(label).numpy() @ vector / np.linalg.norm(vector) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    "names", [[30, 10, 20], ["z", "a", "m"], [True, False], list(Enum("Color", "RED BLUE GREEN"))], ids=str
)
@pytest.mark.parametrize("container", [list, pd.Series, pd.Categorical])
def test_predictions_preserve_label_type(names, container):
    x, y = make_blobs(40, n_classes=len(names), separation=5)
    labels = [names[code] for code in y]
    probe = LinearProbe().fit(x, container(labels))
    assert repr(probe.predict(x).tolist()) == repr(labels)
    assert probe.score(x, container(labels[1:2] + labels[1:])) == 39 / 40


@pytest.mark.parametrize("n_classes", [2, 3])
def test_cross_validation_matches_scikit_learn_loop(n_classes):
    x, y = make_blobs(240, 40, n_classes, separation=0.25)
    groups, penalties = np.arange(240) // 3, [1e-4, 0.05, 10]
    probe = LinearProbe(penalties, cv=3).fit(x, y, groups)
    standardized, scores = StandardScaler().fit_transform(x.astype(float)), []
    for C in penalties:
        held_out = np.empty((len(y), n_classes))
        for fold in build_grouped_folds(y, groups, 3, seed=0):
            held_out[fold] = (
                make_reference_pipeline(C)[2].fit(standardized[~fold], y[~fold]).predict_proba(standardized[fold])
            )
        scores.append([np.mean(held_out.argmax(1) == y), log_loss(y, held_out)])
    np.testing.assert_allclose(probe.validation_[["accuracy", "log_loss"]], scores, rtol=0.02)
    assert penalties[np.argmax(scores, axis=0)[0]] == probe.C_
    np.testing.assert_allclose(
        probe.predict_proba(x), make_reference_pipeline(probe.C_).fit(x, y).predict_proba(x), atol=5e-3
    )


def test_cross_validation_holds_out_whole_groups():
    """Labels are random per group, so they are predictable only from other rows of the same group."""
    rng, groups = np.random.default_rng(0), np.arange(300) // 5
    x, y = torch.tensor(rng.normal(size=(60, 100))[groups]), rng.integers(2, size=60)[groups]

    def compute_best_accuracy(*arguments):
        return LinearProbe([1, 10]).fit(*arguments).validation_["accuracy"].max()

    assert compute_best_accuracy(x, y) > 0.95
    assert compute_best_accuracy(x, y, groups) == compute_best_accuracy(attach_provenance(x, {}, groups), y) < 0.7


@pytest.mark.parametrize("n_classes", [2, 3])
def test_class_absent_from_training_fold_is_scored_as_incorrect(n_classes):
    x, y = make_blobs(50, n_classes=n_classes, separation=5)
    probe = LinearProbe([1, 10]).fit(x, y, groups=np.where(y == 0, -1, np.arange(50)))
    assert probe.validation_["accuracy"].tolist() == pytest.approx([np.mean(y != 0)] * 2)
    assert np.isfinite(probe.validation_["log_loss"]).all()
    np.testing.assert_allclose(
        probe.predict_proba(x), make_reference_pipeline(probe.C_).fit(x, y).predict_proba(x), atol=5e-3
    )


def test_refit_with_one_penalty_removes_validation_table():
    probe = LinearProbe([0.1, 1]).fit(*make_blobs())
    assert not hasattr(probe.set_params(C=5).fit(*make_blobs()), "validation_")


def test_failed_refit_leaves_probe_unfitted():
    x, y = make_blobs()
    probe = LinearProbe(class_weight={0: 2}).fit(x, y)
    with pytest.raises(ValueError, match="class_weight"):
        probe.fit(x, y + 10)
    with pytest.raises(NotFittedError):
        probe.predict(x)


@pytest.mark.parametrize("limit", [1, 1 << 24])
def test_joint_fit_matches_separate_fits(monkeypatch, limit):
    monkeypatch.setattr(solver, "_MAX_LOGITS_PER_BATCH", limit)
    x, y = make_blobs()
    tasks = [y, np.random.default_rng(0).permutation(y)]
    probes = LinearProbe([0.1, 1]).fit_copies(x, np.arange(3), tasks, (np.arange(200) < 50)[None])
    for probe, labels in zip(probes, tasks, strict=True):
        np.testing.assert_allclose(
            probe.predict_proba(x), make_reference_pipeline(probe.C_).fit(x, labels).predict_proba(x), atol=5e-3
        )


def test_works_in_pipeline_and_cross_val_score():
    x, y = make_blobs()
    options = {"cv": GroupKFold(3), "groups": np.arange(200) // 4, "scoring": "neg_log_loss", "error_score": "raise"}
    for actual_estimator, reference_estimator, rows in [
        (LinearProbe(), make_reference_pipeline(), attach_provenance(torch.tensor(x), {}, np.arange(200))),
        (make_pipeline(PCA(4), LinearProbe()), make_pipeline(PCA(4), make_reference_pipeline()), x),
    ]:
        expected = cross_val_score(reference_estimator, x.astype(float), y, **options)
        np.testing.assert_allclose(cross_val_score(actual_estimator, rows, y, **options), expected, rtol=5e-3)


def test_warns_when_max_iter_is_reached():
    with pytest.warns(ConvergenceWarning):
        assert not LinearProbe(max_iter=1).fit(*make_blobs()).converged_
    assert LinearProbe().fit(*make_blobs()).converged_


def test_rejects_rows_from_another_model_without_transfer():
    x, y = make_blobs()
    train_rows, other_rows = (
        attach_provenance(torch.tensor(x), {"model": {"name": "m", "fingerprint": fingerprint}}, y)
        for fingerprint in "ab"
    )
    probe = LinearProbe().fit(train_rows, y)
    with pytest.raises(ValueError, match="another model"):
        probe.predict(other_rows[:5].detach().cpu())
    assert probe.score(train_rows, y) == probe.set_params(transfer=True).score(other_rows, y)


def test_fit_does_not_modify_input():
    x, y = make_blobs()
    rows = torch.tensor(x, requires_grad=True)
    LinearProbe().fit(rows, y).predict(rows)
    np.testing.assert_array_equal(rows.detach(), x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"C": 0}, "positive"),
        ({"C": []}, "positive"),
        ({"C": [1, 2], "cv": 1}, "cv must be at least 2, got 1"),
        ({"class_weight": {"0": 2}}, "classes are"),
        ({"class_weight": {0: -1}}, "at least 0"),
    ],
)
def test_rejects_invalid_parameters(options, message):
    with pytest.raises(ValueError, match=message):
        LinearProbe(**options).fit(*make_blobs())


@pytest.mark.parametrize(("labels", "message"), [(["0", np.nan], "missing"), ([0, 1], "like '0'"), (["0"], "2 rows")])
def test_score_rejects_incompatible_labels(labels, message):
    x, y = make_blobs()
    with pytest.raises(ValueError, match=message):
        LinearProbe().fit(x, y.astype(str)).score(x[:2], labels)
