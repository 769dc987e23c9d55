import numpy as np
import pytest
import torch

from tl_probing.numerics.rows import as_rows


@pytest.mark.parametrize(
    "x", [[[1, 2]], np.array([[2.0, 1.0]])[:, ::-1], torch.tensor([[1, 2]], dtype=torch.bfloat16)], ids=str
)
def test_as_rows_returns_at_least_float32(x):
    assert as_rows(x).tolist() == [[1, 2]]
    assert as_rows(x).dtype in (torch.float32, torch.float64)


def test_as_rows_accepts_finite_rows_whose_sum_overflows():
    assert as_rows(torch.full((2, 2), 3e38)).isfinite().all()


@pytest.mark.parametrize(
    ("x", "message"),
    [([[0.0], [np.nan]], "first in row 1"), ([[np.inf, -np.inf]], "row 0"), ([1.0], "shape"), ([[]], "non-empty")],
)
def test_as_rows_rejects_invalid_input(x, message):
    with pytest.raises(ValueError, match=message):
        as_rows(x)


def test_as_rows_names_the_type_of_non_numeric_input():
    with pytest.raises(TypeError, match=r"acts\[site\], got list"):
        as_rows(["blocks.0.hook_resid_post"])
