import numpy as np
import pytest
import torch

from tl_probing.numerics.principal_axes import compute_principal_axes


@pytest.mark.parametrize("shape", [(40, 20), (20, 40), (520, 600), (600, 520)])
@pytest.mark.parametrize("rank", [2, 20])
def test_principal_axes_match_singular_vectors(shape, rank):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    expected = np.linalg.svd(x, full_matrices=False)[2][:2]
    actual = compute_principal_axes(torch.tensor(x).float(), 2).numpy()
    np.testing.assert_allclose(np.abs(actual @ expected.T), np.eye(2), atol=1e-3)


def test_constant_rows_get_a_unit_axis():
    assert compute_principal_axes(torch.zeros(300, 300), 1).norm() == pytest.approx(1)
