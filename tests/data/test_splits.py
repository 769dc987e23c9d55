import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tl_probing.data.splits import merge_linked_groups, split_by_group


@given(st.integers(5, 60), st.lists(st.floats(0.01, 1), min_size=2, max_size=5), st.integers(0, 99))
def test_split_divides_no_group_and_leaves_no_partition_empty(group_count, fractions, seed):
    rng = np.random.default_rng(seed)
    groups = np.concatenate([np.arange(group_count), rng.integers(group_count, size=100)])
    partitions = split_by_group(groups, fractions, rng.integers(3, size=len(groups)), seed)
    assert (pd.Series(partitions).groupby(groups).nunique() == 1).all()
    assert set(partitions) == set(range(len(fractions)))


def test_split_is_stratified_by_class():
    classes = np.repeat([0, 1, 2], [160, 30, 10])
    partitions = split_by_group(np.arange(200), [0.6, 0.2, 0.2], classes)
    assert pd.crosstab(classes, partitions).values.tolist() == [[96, 32, 32], [18, 6, 6], [6, 2, 2]]


def test_split_depends_only_on_seed():
    first, repeated, other = (split_by_group(np.arange(50), [1, 1], seed=seed).tolist() for seed in (0, 0, 1))
    assert first == repeated != other


def test_split_rejects_too_few_groups():
    with pytest.raises(ValueError, match="at least 3 groups"):
        split_by_group(["a", "b", "a"], [1, 1, 1])


def test_merge_linked_groups_is_transitive():
    assert merge_linked_groups([0, 0, 1, 1, 2, 3], list("abbcdd")).tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("function", [merge_linked_groups, lambda groups: split_by_group(groups, [1, 1])])
def test_missing_group_is_rejected(function):
    with pytest.raises(ValueError, match=r"group is missing.*row 1"):
        function(["a", None, "b", "c"])
