import numpy as np
import pandas as pd
import pytest
import torch

from tl_probing.data import arguments
from tl_probing.data.labels import as_labels


@pytest.mark.parametrize("value", [3, np.int32(3), np.array(3), torch.tensor(3)])
def test_scalars_become_python_numbers(value):
    converted = [arguments.as_integer("count", value), arguments.as_seed(value), *arguments.as_seeds(value)]
    assert [(type(number), number) for number in converted] == [(int, 3)] * 3
    assert type(arguments.as_positive_number("C", value)) is float


def test_seeds_keep_their_order_without_duplicates():
    assert arguments.as_seeds(np.array([2, 0, 2])) == [2, 0]


@pytest.mark.parametrize(
    ("convert", "value", "message"),
    [
        (arguments.as_seed, -1, "seed must be at least 0, got -1"),
        (arguments.as_seed, 2**32, "seed must be at most"),
        (arguments.as_seed, True, "seed must be an integer, got True"),
        (arguments.as_seed, [0, 1], r"seed must be an integer, got \[0, 1\]"),
        (arguments.as_seeds, [], "at least one seed"),
        (arguments.as_memory_limit, "4GB", "memory must be a number of bytes"),
        (arguments.as_memory_limit, 4, "memory is in bytes"),
        (lambda value: arguments.as_number("gap", value), "1%", "gap must be a number, got '1%'"),
        (lambda value: arguments.as_number("gap", value), np.nan, "gap must be finite"),
        (lambda value: arguments.as_positive_number("C", value), 0, "C must be positive, got 0"),
        (lambda value: arguments.require_choice("pool", value, ["mean"]), "sum", "pool must be one of 'mean'"),
    ],
)
def test_invalid_scalar_is_named(convert, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert(value)


@pytest.mark.parametrize(
    "rows",
    [
        [1, 3],
        [1, -1],
        slice(1, None, 2),
        [False, True, False, True],
        np.array([0.0, 1.0, 0.0, 1.0]),
        torch.tensor([0, 1, 0, 1]),
        pd.Series([0, 1, 0, 1], dtype="Int64"),
        pd.Series([False, True, False, True], index=[10, 11, 12, 13]),
        pd.Index([1, 3]),
    ],
    ids=repr,
)
def test_each_form_selects_the_same_rows(rows):
    assert arguments.as_row_indices("rows", rows, 4).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([True, False], "one value for each of 4 rows"),
        ([4], "contains the index 4"),
        ({1, 3}, "ordered sequence"),
        (pd.Series([True, None, False, True], dtype="boolean"), "without missing values"),
        (pd.Series([True, False, False, True], index=[3, 1, 2, 0]), "sort_index"),
    ],
)
def test_ambiguous_row_selection_is_rejected(rows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        arguments.as_row_indices("rows", rows, 4)


@pytest.mark.parametrize("convert", [list, torch.tensor, pd.Series, pd.Categorical, pd.DataFrame])
def test_each_form_gives_the_same_labels(convert):
    assert as_labels(convert([2, 0, 1]), 3).tolist() == [2, 0, 1]


def test_unordered_labels_are_rejected():
    with pytest.raises(TypeError, match="ordered sequence"):
        as_labels({"a", "b"}, 2)
