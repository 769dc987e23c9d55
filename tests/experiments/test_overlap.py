import numpy as np
import pytest

from tests.support.planted import make_synthetic_activations
from tl_probing.experiments.overlap import RowHashes


@pytest.mark.parametrize(("train_type", "test_type"), [(int, float), (float, int), (int, int)])
def test_equal_numeric_groups_overlap_whatever_their_type(train_type, test_type):
    train, test = (
        make_synthetic_activations([0, 1, 0], np.eye(3), name=name, group=np.array(groups, dtype=dtype))
        for name, groups, dtype in (("train", [1, 2, 30], train_type), ("test", [2, 3, 10], test_type))
    )
    for acts in (train, test):
        acts.provenance["data"]["group"] = "author"
    assert RowHashes.from_activations(train).find_overlap(test).tolist() == [True, False, False]
