import numpy as np
import pytest
import torch
from scipy.linalg import orth
from sklearn.linear_model import LogisticRegression

import tl_probing as tlp
from tests.erasers.test_leace import make_separable_rows
from tl_probing.data.splits import split_by_group


@pytest.mark.filterwarnings("ignore:INLP never")
@pytest.mark.parametrize(("n_classes", "n_rounds"), [(2, 3), (4, 3), (14, 2)])
def test_matches_reference_loop_with_scikit_learn(n_classes, n_rounds):
    x, y = make_separable_rows(2000, 40, n_classes)
    mixing = torch.randn(40, 40, generator=torch.Generator().manual_seed(0))
    x = (x + 3 * torch.randn(x.shape, generator=torch.Generator().manual_seed(1))) @ mixing
    eraser = tlp.inlp(x, y, min_rounds=n_rounds, max_rounds=n_rounds)

    dev = split_by_group(np.arange(len(y)), [0.8, 0.2], y) == 1
    rows = x.double().numpy()
    rows, removed, accuracies = (rows - rows.mean(0)) / np.median(rows.std(0)), np.zeros((40, 0)), []
    for _ in range(n_rounds):
        projected = rows - rows @ removed @ removed.T
        probe = LogisticRegression(alpha=10, solver="newton-cg", tol=1e-8).fit(projected[~dev], y[~dev])
        accuracies.append(probe.score(projected[dev], y[dev]))
        removed = orth(np.hstack([removed, probe.coef_.T]), rcond=1e-6)

    np.testing.assert_allclose(eraser.rounds["accuracy"][:-1], accuracies, atol=0.02)
    assert eraser.rounds["rank"].tolist() == [index * (n_classes - 1) for index in range(n_rounds + 1)]
    centered = (x - x.mean(0)).double().numpy()
    expected = centered @ removed @ removed.T
    assert np.linalg.norm((x - eraser(x)).numpy() - expected) < 0.05 * np.linalg.norm(expected)


def test_stops_at_first_round_near_majority_baseline():
    eraser = tlp.inlp(*make_separable_rows(2000, 32))
    above = eraser.rounds["accuracy"] - eraser.rounds["majority"] > 0.01
    assert above.tolist() == [True] * (len(above) - 1) + [False]
    assert eraser.converged
    assert eraser.rounds["solved"].all()
    assert eraser.rank == eraser.rounds["rank"].iloc[-1] > 0


@pytest.mark.parametrize(("width", "options", "remedy"), [(32, {"max_rounds": 1}, "max_rounds"), (6, {}, "wider")])
def test_warns_when_not_converged(width, options, remedy, tmp_path):
    x, y = make_separable_rows(2000, width)
    with pytest.warns(UserWarning, match=f"never reached the majority rate.*{remedy}"):
        eraser = tlp.load(tlp.inlp(x, y, **options).save(tmp_path / "eraser"))
    assert (eraser.converged, eraser.rank) == (False, 4)
    assert eraser.rounds["accuracy"].iloc[-1] > 0.25
    assert "never reached" in repr(eraser)


def test_erases_decodable_rare_class():
    x, y = torch.randn(2000, 8, generator=torch.Generator().manual_seed(0)), np.arange(2000) < 16
    x[y, 0] += 10
    assert tlp.inlp(x, y).basis[0].norm() > 0.9


def test_holds_out_whole_groups():
    """Copies of a row let a probe score on noise, unless they are held out together."""
    x = torch.randn(60, 200, generator=torch.Generator().manual_seed(0)).repeat(5, 1)
    groups = np.tile(np.arange(60), 5)
    assert tlp.inlp(x, groups % 2).rounds["accuracy"][0] > 0.95
    assert tlp.inlp(x, groups % 2, groups=groups).rounds["accuracy"][0] < 0.8


@pytest.mark.parametrize("options", [{"C": 0}, {"max_rounds": -1}, {"min_rounds": 101}, {"groups": [1, 2]}])
def test_rejects_invalid_parameters(options):
    with pytest.raises(ValueError, match=next(iter(options)).removesuffix("s")):
        tlp.inlp(*make_separable_rows(), **options)
