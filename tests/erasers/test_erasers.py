"""Properties of all erasure methods, and of the two that accept a stream of batches."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import orth
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.flop_counter import FlopCounterMode

import tl_probing as tlp
from tests.erasers.test_leace import assert_means_coincide, compute_class_means, make_separable_rows
from tl_probing.data.activation_tensor import attach_provenance

WIDTH = 32
for_each_method = pytest.mark.parametrize("fit", [tlp.leace, tlp.mean_projection, tlp.inlp])
for_each_streaming_method = pytest.mark.parametrize("fit", [tlp.leace, tlp.mean_projection])


def compute_held_out_score(x, y, probe=None):
    """Train a probe on half of the rows, and score it on the other half."""
    x, half = x.double().numpy(), len(x) // 2
    pipeline = make_pipeline(StandardScaler(), probe or LogisticRegression(max_iter=1000))
    return pipeline.fit(x[:half], y[:half]).score(x[half:], y[half:])


def iterate_batches(x, y, size):
    return ((x[start : start + size], y[start : start + size]) for start in range(0, len(x), size))


@for_each_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "condition", ["informative outlier", "uninformative outlier", "tiny", "only in the outlier", "constant", "offset"]
)
def test_erasure_generalizes_with_ill_conditioned_activations(fit, condition, dtype):
    x, y = make_separable_rows(5000, WIDTH)
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    if condition == "only in the outlier":
        x = noise + torch.tensor(10.0 * y)[:, None].float() * (torch.arange(WIDTH) == 0)
    if condition == "tiny":
        x[:, 1:4] /= 1000
    x[:, 0] = {"uninformative outlier": 1000 * noise[:, 0], "constant": 7.3, "offset": x[:, 0] + 500}.get(
        condition, 1000 * x[:, 0]
    )
    x = x.to(dtype)
    erased = fit(x[:4000], y[:4000])(x[4000:])
    assert erased.dtype == dtype
    assert compute_held_out_score(x[4000:], y[4000:]) > 0.85
    assert compute_held_out_score(erased, y[4000:]) < 0.29


@for_each_method
def test_eraser_is_projection_with_correct_basis_and_change(fit, tmp_path):
    x, y = make_separable_rows(width=WIDTH)
    eraser, fresh = tlp.load(fit(x, y).save(tmp_path / "eraser")), make_separable_rows(width=WIDTH, seed=1)[0]
    assert type(eraser) is tlp.Eraser
    assert torch.equal(eraser(fresh), fit(x, y)(fresh))
    torch.testing.assert_close(eraser(eraser(fresh)), eraser(fresh), atol=1e-4, rtol=0)
    change, basis = eraser(x) - x, eraser.basis
    np.testing.assert_allclose(basis.T @ basis, np.eye(eraser.rank), atol=1e-5)
    np.testing.assert_allclose(change @ basis @ basis.T, change, atol=1e-4)
    assert eraser.change == pytest.approx(float(change.norm()) / len(x) ** 0.5, rel=1e-4)
    assert eraser.relative_change == pytest.approx(float(change.norm() / (x - x.mean(0)).norm()), rel=1e-4)


@given(st.integers(2, 5), st.integers(0, 50))
def test_leace_has_smallest_change(n_classes, seed):
    x, y = make_separable_rows(400, WIDTH, n_classes, seed)
    leace_change = tlp.leace(x, y).change
    assert leace_change <= tlp.mean_projection(x, y).change
    assert leace_change <= tlp.inlp(x, y, min_rounds=3).change


@given(st.integers(6, 200), st.integers(6, 40), st.integers(2, 6), st.integers(0, 9))
def test_mean_projection_removes_span_of_class_means_orthogonally(n_rows, width, n_classes, seed):
    x, y = make_separable_rows(n_rows, width, n_classes, seed)
    eraser, means = tlp.mean_projection(x, y), compute_class_means(x, y)
    span = torch.from_numpy(orth((means[1:] - means[0]).T)).float()
    assert eraser.rank == n_classes - 1
    assert_means_coincide(eraser(x), x, y)
    torch.testing.assert_close(eraser(x), x - (x - x.mean(0)) @ span @ span.T, atol=1e-4, rtol=0)


@for_each_method
def test_erases_with_fewer_rows_than_dimensions(fit):
    x, y = make_separable_rows(20, 64, 2)
    eraser = fit(x, y)
    difference_before, difference_after = (compute_class_means(rows, y).diff(dim=0).norm() for rows in (x, eraser(x)))
    assert difference_after < difference_before / 4


@for_each_streaming_method
def test_erased_subspace_is_equivariant_to_rescaling(fit):
    x, y = make_separable_rows(width=WIDTH)
    scales = torch.logspace(-2, 2, WIDTH)
    unscaled, rescaled = fit(x, y), fit(x * scales, y)
    removed = orth((rescaled.basis / scales[:, None]).double())
    np.testing.assert_allclose(removed @ removed.T, unscaled.basis @ unscaled.basis.T, atol=1e-2)


@for_each_method
@pytest.mark.parametrize("container", [dict, pd.DataFrame])
def test_erases_several_concepts_and_preserves_another(fit, container):
    rng = np.random.default_rng(0)
    color, big, preserved, age = (*rng.integers([3, 2, 2], size=(4000, 3)).T, rng.normal(size=4000))
    parts = np.column_stack([np.eye(3)[color], big, preserved, age])
    x = torch.tensor(5 * parts @ orth(rng.normal(size=(WIDTH, 6))).T + 0.5 * rng.normal(size=(4000, WIDTH))).float()
    concepts = {"color": np.array(list("rgb"))[color[:3000]], "big": big[:3000], "age": age[:3000]}
    eraser = fit(x[:3000], container(concepts), continuous=["age"])
    erased = eraser(x[3000:])
    assert eraser.rank >= 4
    assert compute_held_out_score(erased, color[3000:]) < 0.42
    assert compute_held_out_score(erased, big[3000:]) < 0.58
    assert (
        compute_held_out_score(erased, age[3000:], Ridge())
        < 0.05
        < 0.9
        < compute_held_out_score(x[3000:], age[3000:], Ridge())
    )
    assert compute_held_out_score(erased, preserved[3000:]) > 0.95


@for_each_streaming_method
def test_redundant_concept_adds_no_rank(fit):
    x, y = make_separable_rows()
    assert fit(x, {"class": y, "parity": y % 2, "again": y}).rank == 4


@for_each_method
def test_one_hot_labels_match_class_labels(fit):
    x, y = make_separable_rows(width=WIDTH)
    torch.testing.assert_close(fit(x, np.eye(5)[y])(x), fit(x, y)(x), atol=1e-4, rtol=0)


@for_each_streaming_method
@given(st.integers(1, 700), st.booleans(), st.booleans())
def test_streamed_fit_matches_full_fit(fit, size, sort_by_class, continuous):
    x, y = make_separable_rows(300)
    x[:, 0] = 1000 * x[:, 0] + 1e5
    order = np.argsort(-y, kind="stable") if sort_by_class else np.arange(len(y))
    labels = y**2 / 3 if continuous else np.array(list("abcde"))[y]
    full = fit(x, labels, continuous=continuous)
    streamed = fit(iterate_batches(x[order], labels[order], size), continuous=continuous)
    assert (streamed.rank, streamed.provenance["fit"]["rows"]) == (full.rank, 300)
    assert streamed.change == pytest.approx(full.change, rel=1e-4)
    np.testing.assert_allclose(streamed(x) / x.std(0), full(x) / x.std(0), atol=1e-3)


@for_each_streaming_method
def test_streamed_fit_releases_batches_and_records_provenance(fit):
    x, y = make_separable_rows()
    provenance, storages = {"model": {"name": "m", "fingerprint": "a"}, "site": "s"}, []

    def iterate_tracked_batches():
        yield x[:0], y[:0]
        for rows, labels in iterate_batches(x, y, 150):
            gc.collect(0)
            assert all(reference() is None for reference in storages[:-1])
            rows = rows.clone()
            storages.append(weakref.ref(rows.untyped_storage()))
            yield attach_provenance(rows, provenance, labels), {"class": labels}

    assert fit(iterate_tracked_batches()).provenance.items() >= provenance.items()


def test_apply_cost_is_linear_in_rank_and_width():
    x, y = make_separable_rows(100, 256, 3)
    eraser = tlp.leace(x, y)
    with FlopCounterMode(display=False) as counter:
        eraser(x)
    assert 0 < counter.get_total_flops() <= 8 * x.numel() * eraser.rank


def test_eraser_without_recorded_change_loads(tmp_path):
    eraser = tlp.leace(*make_separable_rows())
    del eraser.change, eraser.relative_change
    loaded = tlp.load(eraser.save(tmp_path / "old"))
    assert (loaded.change, loaded.rounds, repr(loaded)) == (None, None, "Eraser(LEACE, rank 4 of 12)")


X, Y = make_separable_rows()


@for_each_method
@pytest.mark.parametrize(
    ("x", "labels", "options", "message"),
    [
        (X, Y * 0, {}, "one class"),
        (X, {"fine": Y, "flat": Y * 0}, {}, "one class"),
        (X.where(X < 9, torch.nan), Y, {}, "NaN"),
        (X, np.where(Y == 3, np.nan, Y), {}, "missing"),
        (X, Y[1:], {}, "600 rows"),
        (X, [Y, Y], {}, "in a dict"),
        (X, {}, {}, "at least one"),
        (X, Y / 7, {}, "continuous=True"),
        (X, Y * 0.0 + 0.1, {"continuous": True}, "nothing to erase"),
        (X, {"age": Y}, {"continuous": ["height"]}, "height"),
        (X, np.arange(600) % 13, {}, "erase everything"),
        (X, X.double() ** 3, {"continuous": True}, "erase everything"),
    ],
)
def test_rejects_invalid_concepts(fit, x, labels, options, message):
    with pytest.raises(ValueError, match=message):
        fit(x, labels, **options)


@for_each_method
def test_rejects_wrong_width(fit):
    with pytest.raises(ValueError, match="width 32, got width 12"):
        fit(*make_separable_rows(width=WIDTH))(X)


def make_batch(fingerprint, site="s"):
    return attach_provenance(X, {"model": {"name": "m", "fingerprint": fingerprint}, "site": site}, Y), Y


@pytest.mark.parametrize(
    ("stream", "error", "message"),
    [
        ([], ValueError, "no batches"),
        (X, TypeError, "no labels"),
        ([X, X], TypeError, "pairs"),
        ([(X, Y), (X[:, :5], Y)], ValueError, "later one has 5"),
        ([(X, Y * 0), (X, Y * 0)], ValueError, "one class"),
        ([(X, Y), (X, Y.astype(str))], ValueError, "mix types"),
        ([(X, {"a": Y}), (X, {"b": Y})], ValueError, "same concepts"),
        ([(X, pd.get_dummies(Y)), (X, pd.get_dummies(Y + 1))], ValueError, "same concepts"),
        ([make_batch("a"), make_batch("b")], ValueError, "another model"),
        ([make_batch("a"), make_batch("a", "t")], ValueError, "one site"),
    ],
)
def test_leace_rejects_inconsistent_batches(stream, error, message):
    with pytest.raises(error, match=message):
        tlp.leace(stream)


def test_orthogonal_eraser_accepts_one_vector_and_defaults():
    eraser = tlp.Eraser.orthogonal(X.mean(0).numpy(), 3 * np.eye(12)[0])
    expected = X.clone()
    expected[:, 0] = X[:, 0].mean()
    torch.testing.assert_close(eraser(X), expected)
    assert repr(eraser) == "Eraser(custom, rank 1 of 12)"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tlp.Eraser(X, X[0], X[0]), r"mean must have shape \[d\]"),
        (lambda: tlp.Eraser(X[0], X[:2], X[:2]), r"reads must have shape \[12, rank\]"),
        (lambda: tlp.Eraser(X[0], X[:2].T, X[:3].T), "same rank, got 2 and 3"),
        (lambda: tlp.Eraser(X[0], X[0], X[0] * torch.nan), "writes contains NaN"),
        (lambda: tlp.Eraser.orthogonal(X[0], torch.zeros(12)), "independent, got rank 0"),
        (lambda: tlp.Eraser.orthogonal(X[0], (X[:3] - X[:3].mean(0)).T), "independent, got rank 2"),
    ],
)
def test_eraser_rejects_invalid_tensors(build, message):
    with pytest.raises(ValueError, match=message):
        build()
