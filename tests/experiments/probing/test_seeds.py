import numpy as np
import pandas as pd
import pytest

import tl_probing as tlp
from tests.experiments.probing.test_ccs_sweep import make_pairs
from tests.support.planted import make_synthetic_activations

SITE = "blocks.1.hook_resid_post"
LABELS = np.arange(160) % 2
NOISE = np.random.default_rng(0).normal(size=(3, 160, 4))
X = NOISE[0] + 4 * LABELS[:, None]
ACTS = make_synthetic_activations(LABELS, NOISE[1], X, topic=np.arange(160) // 80)
OTHER = make_synthetic_activations(LABELS, NOISE[2], X, name="other")
MLP = tlp.MLPProbe(4, n_seeds=1, learning_rate=0.05, patience=1, C=1.0)
EXPERIMENTS = {
    "probe_sweep": lambda seed: tlp.probe_sweep(ACTS, {"other": OTHER}, C=1, baselines="majority", seed=seed),
    "ridge_sweep": lambda seed: tlp.ridge_sweep(ACTS, seed=seed),
    "diagnose": lambda seed: tlp.diagnose(ACTS, mlp=MLP, sites=SITE, seed=seed),
    "capacity_sweep": lambda seed: tlp.capacity_sweep(ACTS, SITE, widths=[0], seed=seed),
    "transfer_matrix": lambda seed: tlp.transfer_matrix(ACTS, SITE, "topic", probe=tlp.LinearProbe(), seed=seed),
    "ccs_sweep": lambda seed: tlp.ccs_sweep(*make_pairs([2]), ccs=tlp.CCS(2), seed=seed),
    "mdl": lambda seed: tlp.mdl(X, LABELS, seed=seed),
    "mutual_information": lambda seed: tlp.mutual_information(X, LABELS, control=NOISE[1], seed=seed),
}


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_seed_list_stacks_the_runs_of_single_seeds(name, tmp_path):
    single = EXPERIMENTS[name](5)
    result = tlp.load(EXPERIMENTS[name]([2, 5]).save(tmp_path / "result"))
    for attribute in ("table", "examples"):
        first, second = (rows.drop(columns="seed") for _, rows in getattr(result, attribute).groupby("seed"))
        pd.testing.assert_frame_equal(second.reset_index(drop=True), getattr(single, attribute), check_dtype=False)
    assert not first.equals(second.reset_index(drop=True))
    assert single.summary().startswith("Effect: ") and result.summary().startswith("Effect: the 2 seeds agree.")
    assert result.plot().get_supxlabel().startswith("Mean of 2 seeds") and all(map(len, result.details().values()))


def test_fitted_attributes_are_those_of_the_first_seed():
    sweep, first = tlp.probe_sweep(ACTS, C=1, seed=[3, 0]), tlp.probe_sweep(ACTS, C=1, seed=3)
    np.testing.assert_array_equal(sweep.probe.coef_, first.probe.coef_)
    pd.testing.assert_series_equal(sweep.best, first.best)
    pd.testing.assert_frame_equal(sweep.confusion(), first.confusion())
    assert sweep.card["Split"] == first.card["Split"] and sweep.provenance["seed"] == [3, 0]
    plotted = sweep.plot().axes[0].lines[1].get_ydata()
    np.testing.assert_allclose(plotted, sweep.table.groupby("site")["accuracy"].mean())


def test_disagreeing_seeds_give_no_verdict():
    acts = make_synthetic_activations(LABELS, NOISE[0] + 0.65 * LABELS[:, None])
    sweep = tlp.probe_sweep(acts, C=1, seed=range(6))
    assert {run.verdict.is_effect for run in sweep.runs} == {True, False}
    assert sweep.summary().startswith("Cannot tell: the 6 seeds disagree")
