from enum import Enum

import numpy as np
import pandas as pd
import pytest
import torch

from tl_probing.data.labels import encode_classes

PlainEnum = Enum("PlainEnum", ["A", "B"])
StringEnum = Enum("StringEnum", {"A": "a", "B": "b"}, type=str)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([10, -3, 10], [-3, 10]),
        (["b", "a", "b"], ["a", "b"]),
        ([True, False, True], [False, True]),
        (torch.tensor([2, 1, 2], dtype=torch.bfloat16), [1, 2]),
        (pd.Series(["b", "a", "b"], dtype="category", index=[2, 0, 1]), ["a", "b"]),
        (pd.Series([2, 1, 2], dtype="Int64"), [1, 2]),
        ([PlainEnum.B, PlainEnum.A, PlainEnum.B], [PlainEnum.A, PlainEnum.B]),
        ([StringEnum.B, StringEnum.A, StringEnum.B], [StringEnum.A, StringEnum.B]),
    ],
)
def test_encode_classes_sorts_labels_of_any_type(labels, expected):
    actual, codes = encode_classes(labels, 3)
    assert actual.tolist() == expected
    assert codes.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([], "no labels"),
        ([1, "1"], "mix types"),
        (["a", "a"], "one class"),
        ([0.5, 1.0], "continuous"),
        ([0.0, np.inf], "infinity"),
        (["a", np.nan], "missing"),
        (pd.Series([1, None], dtype="Int64"), "missing"),
        ([[0, 1], [1, 0]], "shape"),
    ],
)
def test_encode_classes_rejects_invalid_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        encode_classes(labels, len(labels))
