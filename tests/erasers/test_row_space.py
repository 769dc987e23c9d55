import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tl_probing as tlp
from tl_probing.numerics.principal_axes import compute_principal_axes
from tl_probing.probes.outlier_detector import OutlierDetector
from tl_probing.probes.solvers import logistic


def make_rows(row_count, width, seed=0):
    rng, labels = np.random.default_rng(seed), np.sort(np.arange(row_count) % 3)
    x = rng.normal(size=(row_count, width)) + rng.normal(size=(3, width))[labels] + rng.normal(size=(row_count, 1))
    return x * np.logspace(-1, 2, width) + 5, labels


def compute_reference(x, labels, new_rows, shrinkage):
    """LEACE from its definition, with the full covariance matrix in float64."""
    (row_count, width), mean = x.shape, x.mean(0)
    correlation = np.corrcoef(x.T)
    if shrinkage is None:
        squared_norm = np.square(correlation).sum()
        shrinkage = min(1, (squared_norm + width**2) / ((row_count + 1) * (squared_norm - width)))
    covariance = ((1 - shrinkage) * correlation + shrinkage * np.eye(width)) * np.outer(x.std(0), x.std(0))
    mean_differences = np.stack([x[labels == label].mean(0) - mean for label in (1, 2)], axis=1)
    reads = np.linalg.solve(covariance, mean_differences)
    return new_rows - (new_rows - mean) @ reads @ np.linalg.inv(
        mean_differences.T @ reads
    ) @ mean_differences.T, shrinkage


class LargestTensor(TorchDispatchMode):
    element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for output in result if isinstance(result, tuple) else [result]:
            if isinstance(output, torch.Tensor):
                self.element_count = max(self.element_count, output.numel())
        return result


@pytest.mark.parametrize("shrinkage", [None, 0.01, 1])
@pytest.mark.parametrize("batch_size", [7, 100])
@pytest.mark.parametrize("row_count", [20, 59, 60, 90])
def test_leace_matches_definition_on_both_sides_of_the_width(row_count, batch_size, shrinkage):
    (x, labels), new_rows = make_rows(row_count, 60), make_rows(10, 60, seed=1)[0]
    expected, expected_shrinkage = compute_reference(x, labels, new_rows, shrinkage)
    starts = range(0, row_count, batch_size)
    batches = ((x[start:][:batch_size].astype(np.float32), labels[start:][:batch_size]) for start in starts)
    eraser = tlp.leace(batches, shrinkage=shrinkage)
    assert eraser.provenance["fit"]["shrinkage"] == pytest.approx(expected_shrinkage, rel=1e-4)
    np.testing.assert_allclose(eraser(new_rows) / x.std(0), expected / x.std(0), atol=1e-3)
    assert eraser.change == pytest.approx(np.sqrt(np.square(eraser(x) - x).sum(1).mean()), rel=1e-4)


@pytest.mark.parametrize("fit", [tlp.leace, tlp.mean_projection])
def test_few_rows_allocate_no_square_matrix(fit):
    x, labels = make_rows(12, 500)
    with LargestTensor() as largest:
        eraser = fit([(x[:5], labels[:5]), (x[5:], labels[5:])])
    assert 0 < largest.element_count <= x.size
    np.testing.assert_allclose(eraser(x)[labels == 0].mean(0), x.mean(0), atol=1e-8)


FITS = {
    "linear": lambda x, y: tlp.LinearProbe().fit(x, y),
    "cross-validated linear": lambda x, y: tlp.LinearProbe([0.1, 1], cv=2).fit(x, y),
    "ridge": lambda x, y: tlp.RidgeProbe(cv=2).fit(x, y.astype(float)),
    "MLP": lambda x, y: tlp.MLPProbe(4, n_seeds=1, patience=1).fit(x, y),
    "mean difference": lambda x, y: tlp.MeanDifferenceProbe().fit(x, y),
    "CCS": lambda x, y: tlp.CCS(2, tol=0.01).fit(*x.chunk(2)),
    "online code": lambda x, y: tlp.mdl(x, y, probe=tlp.LinearProbe(0.1)),
    "INLP": lambda x, y: tlp.inlp(x, y, min_rounds=7),
    "continuous INLP": lambda x, y: tlp.inlp(x, y.astype(float), continuous=True),
    "outlier detector": lambda x, y: OutlierDetector.from_rows(x, np.arange(len(x))),
    "principal axes": lambda x, y: compute_principal_axes(x - x.mean(0), 3),
}


@pytest.mark.parametrize("name", FITS)
def test_no_fit_on_few_rows_allocates_a_square_matrix(monkeypatch, name):
    # The linear probes start with the low-rank covariance, and convert it to the full form.
    monkeypatch.setattr(logistic, "_LOW_RANK_ITERATION_RANGE", (1, 1))
    x, labels = make_rows(130, 1000)
    with LargestTensor() as largest:
        FITS[name](torch.tensor(x, dtype=torch.float32), labels)
    assert 0 < largest.element_count < 2 * x.size
