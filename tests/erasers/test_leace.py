import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.preprocessing import scale

import tl_probing as tlp
from benchmarks.leace_peer import LeaceEraser
from tl_probing.data.activation_tensor import attach_provenance


def make_separable_rows(n_rows=600, width=12, n_classes=5, seed=0):
    """Separable classes in correlated dimensions."""
    rng, y = np.random.default_rng(seed), np.arange(n_rows) % n_classes
    x = rng.normal(size=(n_rows, width)) + 2 * rng.normal(size=(n_classes, width))[y]
    return torch.tensor(x + 0.5 * np.roll(x, 1, axis=1) + 3, dtype=torch.float32), y


def compute_class_means(x, y):
    return torch.stack([x[y == label].double().mean(0) for label in np.unique(y)])


def assert_means_coincide(erased, x, y):
    means = compute_class_means(erased, y)
    assert ((means - x.double().mean(0)).abs() <= 1e-4 * x.double().std(0) + 1e-6 * means.abs()).all()


def compute_training_accuracy(x, y):
    x = scale(x.double().numpy())
    return LogisticRegression().fit(x, y).score(x, y)


@given(
    st.integers(6, 200), st.integers(6, 40), st.integers(2, 6), st.sampled_from([None, 0, 0.3, 1]), st.integers(0, 9)
)
def test_class_means_coincide_for_any_shape_and_shrinkage(n_rows, width, n_classes, shrinkage, seed):
    x, y = make_separable_rows(n_rows, width, n_classes, seed)
    eraser = tlp.leace(x, y, shrinkage=shrinkage)
    assert_means_coincide(eraser(x), x, y)
    assert eraser.rank == n_classes - 1


def test_erasure_is_idempotent_on_new_rows():
    eraser, new_rows = tlp.leace(*make_separable_rows()), make_separable_rows(seed=1)[0]
    torch.testing.assert_close(eraser(eraser(new_rows)), eraser(new_rows), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("n_rows", "width"), [(600, 12), (2700, 260)])
def test_matches_concept_erasure_library(n_rows, width):
    x, y = make_separable_rows(n_rows, width)
    new_rows = make_separable_rows(50, width, seed=1)[0]
    reference = LeaceEraser.fit(
        x.double(), torch.eye(5)[y].double(), shrinkage=False, constrain_cov_trace=False, svd_tol=1e-8
    )
    np.testing.assert_allclose(tlp.leace(x, y)(new_rows), reference(new_rows.double()), atol=5e-3)


def test_change_is_minimal_among_linear_erasers():
    x, y = make_separable_rows()
    x = x.double() - x.double().mean(0)
    eraser, mean_differences = tlp.leace(x, y), compute_class_means(x, y)[1:].T
    leace_change = (eraser(x) - x).square().mean()
    # Every projection along the mean differences erases. Compare with perturbations of LEACE and the orthogonal one.
    nearby = [eraser.reads + 1e-3 * torch.tensor(np.random.default_rng(s).normal(size=(12, 4))) for s in range(20)]
    for reads in [mean_differences, *nearby]:
        assert (
            leace_change
            < (x @ reads @ torch.linalg.inv(mean_differences.T @ reads) @ mean_differences.T).square().mean()
        )


def test_change_lies_in_span_of_basis():
    x, y = make_separable_rows()
    eraser = tlp.leace(x, y)
    change, basis = eraser(x) - x, eraser.basis
    np.testing.assert_allclose(basis.T @ basis, np.eye(4), atol=1e-5)
    np.testing.assert_allclose(change @ basis @ basis.T, change, atol=1e-4)


@pytest.mark.parametrize(
    "as_labels",
    [torch.tensor, pd.Categorical, pd.get_dummies, lambda y: y * 1.0, lambda y: np.array(list("edcba"))[y].tolist()],
    ids=["integers", "categorical", "one-hot", "whole floats", "strings"],
)
def test_labels_are_treated_as_categorical(as_labels):
    x, y = make_separable_rows()
    eraser = tlp.leace(x, as_labels(y))
    assert eraser.rank == 4
    assert compute_training_accuracy(x, y) > 0.95
    assert compute_training_accuracy(eraser(x), y) < 0.25


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("condition", ["outlier", "constant", "repeated", "offset", "layer norm"])
def test_erases_ill_conditioned_activations(condition, dtype):
    x, y = make_separable_rows()
    x[:, 0] = {"outlier": 1000 * x[:, 0], "constant": 7.3, "repeated": x[:, 1]}.get(condition, x[:, 0] + 500)
    x = (torch.nn.functional.layer_norm(make_separable_rows()[0], (12,)) if condition == "layer norm" else x).to(dtype)
    eraser = tlp.leace(x, y)
    assert_means_coincide(eraser(x.float()), x, y)
    assert eraser(x).dtype == dtype
    assert compute_training_accuracy(eraser(x.float()), y) < 0.25


@pytest.mark.parametrize("n_rows", [10, 600])
def test_erasure_is_equivariant_to_rescaling(n_rows):
    x, y = make_separable_rows(n_rows)
    scales = torch.logspace(-4, 4, 12)
    np.testing.assert_allclose(tlp.leace(x * scales, y)(x * scales) / scales, tlp.leace(x, y)(x), atol=1e-3)


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_rank_equals_rank_of_class_means(rank):
    x, y = make_separable_rows()
    x = x - compute_class_means(x, y).float()[y]
    x[:, :rank] += torch.tensor(np.stack([y, y**2], axis=1)[:, :rank])
    eraser = tlp.leace(x, y)
    assert eraser.rank == rank
    assert_means_coincide(eraser(x), x, y)


@pytest.mark.parametrize("columns", [0, [0, 1]])
def test_continuous_concept_has_zero_r2_after_erasure(columns):
    x, _ = make_separable_rows()
    target = ((x[:, :2] + 0.3 * make_separable_rows(seed=1)[0][:, :2]) * torch.tensor([1e-6, 1e6]))[:, columns].double()
    eraser = tlp.leace(x, target, continuous=True)
    assert eraser.rank == np.size(columns)
    for rows, low, high in [(x, 0.8, 1), (eraser(x), -1e-6, 1e-6)]:
        # Drop the erased directions, which contain only rounding error.
        rows = torch.linalg.svd(rows.double() - rows.double().mean(0), full_matrices=False)
        components = rows.U[:, rows.S > 1e-3]
        assert low < LinearRegression().fit(components, target).score(components, target) < high


def test_accepts_any_leading_shape_and_does_not_modify_input():
    x, y = make_separable_rows()
    eraser = tlp.leace(x.numpy(), y)
    torch.testing.assert_close(eraser(x.view(20, 30, 12)).flatten(0, 1), eraser(x))
    np.testing.assert_array_equal(eraser(x.numpy()), eraser(x))
    assert torch.equal(x, make_separable_rows()[0])


def test_rejects_rows_from_another_model():
    x, y = make_separable_rows()
    train_rows, other_rows = (
        attach_provenance(x, {"model": {"name": "m", "fingerprint": fingerprint}}, y) for fingerprint in "ab"
    )
    with pytest.raises(ValueError, match="another model"):
        tlp.leace(train_rows, y)(other_rows)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (np.zeros(600), {}, "one class"),
        (np.arange(5), {}, "600 rows"),
        (np.linspace(0, 1, 600), {}, "continuous=True"),
        (np.arange(600)[:, None] % 3, {}, "zeros and ones"),
        (np.arange(600) % 13, {}, "spans all 12"),
        (np.ones(600), {"continuous": True}, "nothing to erase"),
        (np.full(600, np.nan), {"continuous": True}, "NaN"),
        (["a", "b"] * 300, {"continuous": True}, "Expected numbers"),
        (np.arange(600) % 2, {"shrinkage": 2}, "shrinkage must be at most 1"),
    ],
)
def test_rejects_invalid_labels_and_parameters(labels, options, message):
    with pytest.raises(ValueError, match=message):
        tlp.leace(make_separable_rows()[0], labels, **options)
