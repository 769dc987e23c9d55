import pickle

import numpy as np
import pytest
import torch

import tl_probing as tlp
from tl_probing.data.activation_tensor import attach_provenance, get_groups

GROUPS = np.arange(12) // 3
VALUES = torch.randn(12, 12, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def rows():
    return attach_provenance(VALUES.clone(), {}, GROUPS).numpy()


@pytest.mark.parametrize(
    ("operation", "indices"),
    [
        (lambda x: x, slice(None)),
        (lambda x: x[::-1], slice(None, None, -1)),
        (lambda x: x[[7, 0, 1], :4], [7, 0, 1]),
        (lambda x: x[GROUPS > 1], GROUPS > 1),
        (lambda x: x[..., :5].astype(float).copy(), slice(None)),
        (lambda x: np.tanh((x - x.mean(0)) / x.std(0, keepdims=True)), slice(None)),
        (lambda x: x @ np.eye(12)[:, :3], slice(None)),
    ],
)
def test_row_wise_operation_keeps_groups_and_values(rows, operation, indices):
    result = operation(rows)
    np.testing.assert_array_equal(get_groups(result), GROUPS[indices])
    np.testing.assert_array_equal(result, operation(VALUES.numpy()))


@pytest.mark.parametrize(
    "operation",
    [
        np.transpose,
        lambda x: np.eye(12)[::-1] @ x,
        lambda x: x.cumsum(0),
        lambda x: np.vstack([x, x]),
        lambda x: np.roll(x, 1, axis=0),
        lambda x: x.reshape(6, 24),
    ],
)
def test_operation_that_moves_rows_makes_a_split_fail(rows, operation):
    with pytest.raises(ValueError, match="Pass groups="):
        get_groups(operation(rows))


def test_vectors_independent_rows_and_pickles_are_plain_arrays(rows):
    independent = attach_provenance(VALUES.clone(), {}, np.arange(12)).numpy()
    arrays = (independent, rows[0], rows.mean(1), pickle.loads(pickle.dumps(rows)))
    assert {type(array) for array in arrays} == {np.ndarray}


def test_repeated_rows_with_random_labels_have_no_information_after_conversion():
    generator = torch.Generator().manual_seed(0)
    groups = np.arange(96).repeat(3)
    x = attach_provenance(torch.randn(96, 128, generator=generator)[groups], {}, groups)
    labels = (np.random.default_rng(0).permutation(96) % 2)[groups]
    assert tlp.mutual_information(np.asarray(x), labels).bits > 0.3
    assert tlp.mutual_information(x.numpy(), labels).bits == pytest.approx(tlp.mutual_information(x, labels).bits)
    assert tlp.mutual_information(x.numpy(), labels).bits < 0.1
