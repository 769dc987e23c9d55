import einops
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import tl_probing as tlp
from tl_probing.data.activation_tensor import attach_provenance, get_groups, get_provenance

MODEL = {"name": "toy", "fingerprint": "abc"}
GROUPS = np.array([0, 0, 1, 1, 2, 3])
PERMUTATION = [4, 2, 0, 5, 1, 3]
MATRIX = torch.randn(6, 6, generator=torch.Generator().manual_seed(0))


def make_rows(site="blocks.1.hook_resid_post", groups=GROUPS):
    """A square matrix, so that no operation can be classified by its shape alone."""
    return attach_provenance(MATRIX.clone(), {"model": MODEL, "site": site}, groups)


def get_partition(groups):
    return pd.factorize(np.asarray(groups))[0].tolist()


def subtract_in_place(x):
    x -= x.mean(0)
    x[:, 2] = 0
    x[:3] *= 2
    return x


def permute_in_place(x):
    x[:] = x[PERMUTATION]
    return x


ROW_WISE = {
    "centre": lambda x: x - x.mean(0),
    "standardise": lambda x: (x - x.mean(0, keepdim=True)) / x.std(0),
    "reflected operators": lambda x: 1 - 2 / (3 * x) ** 2,
    "plain operand first": lambda x: MATRIX + x,
    "in place": subtract_in_place,
    "projection": lambda x: x @ MATRIX,
    "remove direction": lambda x: x - (x @ MATRIX[0])[:, None] * MATRIX[0],
    "linear layer": lambda x: torch.nn.Linear(6, 3)(x).relu(),
    "einsum": lambda x: einops.einsum(x, MATRIX, "row d, d k -> row k"),
    "einsum with ellipsis": lambda x: torch.einsum("...d,dk->...k", x, MATRIX),
    "column slice": lambda x: x[:, :2],
    "column list": lambda x: x[..., [4, 1]],
    "unit norm": lambda x: x / x.norm(dim=1, keepdim=True),
    "normalize": lambda x: F.normalize(x),
    "layer norm": lambda x: F.layer_norm(x, (6,)),
    "concatenate columns": lambda x: torch.cat([x, MATRIX, x], dim=-1),
    "masked fill": lambda x: x.masked_fill(x < 0, 0),
    "where": lambda x: torch.where(x > 0, x, 0.0),
    "binarise": lambda x: (x > 0).float(),
    "one head": lambda x: x.unflatten(1, (2, 3))[:, 1],
    "mean of heads": lambda x: einops.reduce(x, "row (head d) -> row d", "mean", head=2),
    "maximum of heads": lambda x: x.view(6, 2, 3).max(dim=1).values,
    "column chunk": lambda x: x.chunk(2, dim=1)[1],
    "flip columns": lambda x: x.flip(1),
}
ROW_MOVES = {
    "index": lambda x: x[PERMUTATION],
    "index and columns": lambda x: x[PERMUTATION, :3],
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1, 0),
    "index_select": lambda x: torch.index_select(x, 0, torch.tensor(PERMUTATION)),
    "repeat": lambda x: x.repeat(2, 1),
    "split": lambda x: x.split(3)[1],
    "concatenate rows": lambda x: torch.cat([x[3:], x[:3]]),
    "vstack": lambda x: torch.vstack([x, x]),
}
ROW_MIXING = {
    "transpose": lambda x: x.T,
    "transpose in place": lambda x: x.t_(),
    "add transpose": lambda x: x + x.T,
    "permutation matrix": lambda x: torch.eye(6)[PERMUTATION] @ x,
    "einsum transpose": lambda x: torch.einsum("ij->ji", x),
    "sort columns": lambda x: x.sort(dim=0).values,
    "cumulative sum": lambda x: x.cumsum(0),
    "reshape": lambda x: x.reshape(12, 3),
    "roll flattened": lambda x: x.roll(1),
    "mean over rows": lambda x: x.mean(0)[:, None] * torch.ones(6),
    "stack rows": lambda x: torch.stack([x[index] for index in PERMUTATION]),
    "concatenate plain rows": lambda x: torch.cat([x, MATRIX]),
    "permute in place": permute_in_place,
    "copy in place": lambda x: x.copy_(x[PERMUTATION]),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_operation_keeps_groups(name):
    assert get_groups(ROW_WISE[name](make_rows())).tolist() == GROUPS.tolist()


@pytest.mark.parametrize("name", ROW_MOVES)
def test_groups_follow_moved_rows(name):
    group_in_every_entry = torch.tensor(GROUPS, dtype=torch.float32)[:, None].repeat(1, 6)
    result = ROW_MOVES[name](attach_provenance(group_in_every_entry, {}, GROUPS))
    assert get_partition(get_groups(result)) == get_partition(result[:, 0].tolist())


@pytest.mark.parametrize("name", ROW_MIXING)
def test_row_mixing_operation_loses_groups(name):
    with pytest.raises(ValueError, match="Pass groups="):
        get_groups(ROW_MIXING[name](make_rows()))


def test_independent_rows_have_no_groups_to_lose():
    assert get_groups(make_rows(groups=np.arange(6)).cumsum(0)) is None


def test_difference_links_the_groups_of_both_operands():
    difference = make_rows() - make_rows(groups=np.array([10, 11, 11, 12, 13, 14]))
    assert get_partition(get_groups(difference)) == [0, 0, 0, 0, 1, 2]


def test_provenance_keeps_what_all_operands_share():
    first, second = make_rows(), make_rows("blocks.2.hook_resid_post")
    assert get_provenance(first - second) == {"model": MODEL, "transformed": True}
    assert get_provenance(first - first.mean(0))["site"] == "blocks.1.hook_resid_post"
    assert tlp.Steer(first[:3].mean(0) - first[3:].mean(0)).provenance["model"] == MODEL
    assert get_provenance(MATRIX @ first) == {}


def test_results_of_plain_activations_stay_plain():
    rows = make_rows()
    activation = torch.ones(6, 4, 6)
    mean = rows.mean(0)
    results = [
        activation - mean,
        activation[:, -1] - mean,
        activation @ mean,
        activation + rows[:, None],
        mean.expand(6, 4, 6),
        activation[:, 0].clone().add_(rows),
        activation.to(rows),
        torch.nn.LayerNorm(6)(rows[:, None]),
        rows.new_zeros(6, 6),
        torch.randn_like(rows),
        rows.argmax(1),
        rows.sum(),
    ]
    assert [type(result) for result in results] == [torch.Tensor] * len(results)


def test_gradients_equal_those_of_plain_tensors():
    gradients = []
    for rows in (make_rows(), MATRIX):
        weight = torch.nn.Parameter(rows.mean(0))
        optimizer = torch.optim.Adam([weight], foreach=True)
        ((rows - weight).relu() @ weight).square().sum().backward()
        optimizer.step()
        gradients.append((weight.grad.tolist(), weight.tolist()))
    assert gradients[0] == gradients[1]


@pytest.mark.parametrize("convert", [pd.Series, np.array, torch.tensor, list])
@pytest.mark.parametrize("dtype", [int, bool])
def test_mask_selects_rows(convert, dtype):
    mask = convert([dtype(value) for value in (0, 0, 1, 0, 1, 1)])
    assert torch.equal(make_rows()[mask], MATRIX[[2, 4, 5]])
    assert get_groups(make_rows()[mask, :2]).tolist() == [1, 2, 3]


def test_cross_validation_on_centered_noise_stays_at_chance():
    rng = np.random.default_rng(0)
    groups = np.arange(400) // 10
    labels = (np.arange(40) % 2)[groups]
    rows = attach_provenance(
        torch.tensor(rng.normal(size=(40, 64))[groups] + 0.1 * rng.normal(size=(400, 64))), {}, groups
    )
    centered = rows - rows.mean(0)
    probe = tlp.LinearProbe(C=[0.1, 1])
    assert probe.fit(centered, labels).validation_["accuracy"].max() < 0.7
    assert probe.fit(centered, labels, np.arange(400)).validation_["accuracy"].max() > 0.9


def test_lost_groups_are_an_error_only_where_rows_are_held_out():
    rows = make_rows().T
    labels = [0, 1] * 3
    for fit in (tlp.LinearProbe(C=[1, 2]).fit, tlp.MLPProbe().fit, tlp.RidgeProbe().fit, tlp.mdl, tlp.inlp):
        with pytest.raises(ValueError, match="Pass groups="):
            fit(rows, labels)
    assert tlp.LinearProbe().fit(rows, labels).score(rows, labels) == 1
    assert tlp.LinearProbe(C=[1, 2], cv=2).fit(rows, labels, GROUPS).converged_
