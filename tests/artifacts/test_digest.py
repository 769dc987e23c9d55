from functools import partial

import numpy as np
import pandas as pd
import torch

import tl_probing as tlp
from tl_probing.artifacts.digest import compute_digest
from tl_probing.hooks.scaled import ScaledEdit


def make_layer(offset):
    torch.manual_seed(0)
    module = torch.nn.Linear(300, 200)
    module.weight.data[123, 45] += offset
    return module


def make_distinct_values():
    loop = []
    loop.append(loop)
    return [
        *(1, "1", 1.5, None, [1], [[1]], ["a", "b"], ["a, b"], {"a": 1}, {"a": 2}, {"a", "c"}, loop),
        *(slice(1, None), slice(2, None), pd.Timestamp("2020-01-01"), pd.Timestamp("2020-01-02")),
        *(np.zeros(4), np.zeros((2, 2)), np.arange(5000), np.r_[np.arange(2500), 0, np.arange(2501, 5000)]),
        *(torch.zeros(4), torch.zeros(2, 2), torch.zeros(4, dtype=torch.int32), torch.tensor(0.0), torch.zeros(0)),
        *(pd.DataFrame({"a": [1, 2]}), pd.DataFrame({"b": [1, 2]}), pd.DataFrame({"a": [2, 1]})),
        *(partial(max, 1), partial(max, 2), torch.relu),
        *(tlp.Steer([1.0, 2.0]), tlp.Steer([1.0, 2.0], 2), tlp.Ablate(), make_layer(0), make_layer(1e-6)),
    ]


def test_digests_are_equal_only_for_equal_values():
    digests = list(map(compute_digest, make_distinct_values()))
    assert digests == list(map(compute_digest, make_distinct_values()))
    assert len(set(digests)) == len(digests)


def test_digest_ignores_memory_layout_and_sharing():
    x = torch.arange(6.0).reshape(2, 3)
    assert compute_digest([x.T, x, x]) == compute_digest([x.T.contiguous(), x, x.clone()])


def test_digest_of_an_edit_is_pinned_and_ignores_provenance():
    """Stores record this value, so a change stops them from resuming."""
    edit = tlp.Steer(torch.tensor([1.0, 2.0]), 3.0)
    edit.provenance = {"versions": {"torch": "0"}}
    assert compute_digest(edit) == compute_digest(
        ["steer", [("strength", 3.0), ("vector", torch.tensor([1.0, 2.0])), ("width", 2)]]
    )
    assert compute_digest(ScaledEdit(edit, 0.5, seed=7)) == compute_digest([edit, 0.5, 7])
    assert compute_digest([1, "a", torch.ones(2)]) == "fee90398e68c92bd20115056f29589f889fc208ce14b32509b96eb6125fc1fea"
