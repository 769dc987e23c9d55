import copy
import io

import numpy as np
import pytest
import torch

from tl_probing.data.activation_tensor import attach_provenance, get_groups, get_provenance

PROVENANCE = {"model": {"name": "toy", "fingerprint": "abc"}}


@pytest.fixture
def rows():
    """Every entry of a row is that row's group."""
    return attach_provenance(torch.arange(4.0)[:, None].repeat(1, 4), PROVENANCE, np.arange(4))


@pytest.mark.parametrize(
    "index",
    [slice(1, 3), [3, 0, 0], np.array([2, 1]), torch.tensor([True, False, False, True]), (np.array([3, 1]), ...)],
    ids=str,
)
def test_indexing_preserves_groups_and_provenance(rows, index):
    assert get_groups(rows[index]).tolist() == rows[index][:, 0].tolist()
    assert get_provenance(rows[index]) == PROVENANCE


@pytest.mark.parametrize("method", ["float", "double", "half", "bfloat16", "cpu", "detach", "clone", "contiguous"])
def test_copy_or_conversion_preserves_provenance(rows, method):
    assert get_provenance(getattr(rows, method)()) == PROVENANCE


def test_deepcopy_preserves_provenance_and_copies_storage(rows):
    duplicate = copy.deepcopy(rows)
    assert get_provenance(duplicate) == PROVENANCE
    duplicate.zero_()
    assert rows.sum() == 24


def test_vector_supports_indexing_and_autograd():
    vector = attach_provenance(torch.ones(3), PROVENANCE)
    assert vector[None].shape == (1, 3)
    parameter = torch.nn.Parameter(vector)
    (2 * parameter.float()).sum().backward()
    assert parameter.grad.tolist() == [2, 2, 2]


def test_torch_load_accepts_rows_with_weights_only(rows):
    stream = io.BytesIO()
    torch.save(rows, stream)
    stream.seek(0)
    assert torch.equal(torch.load(stream, weights_only=True), rows)


def test_get_provenance_returns_a_copy(rows):
    get_provenance(rows)["model"]["name"] = "other"
    assert rows.provenance["model"]["name"] == "toy"
