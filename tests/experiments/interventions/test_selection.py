import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import tl_probing as tlp
from benchmarks.calibration.interventions import build_variant_result
from tests.support.tiny_models import RESID, TEXTS, WIDTH
from tl_probing.experiments.interventions.controlled.runs import VariantRun

PROMPT_COUNT = 40
NOISE = 0.01 * np.sin(np.arange(PROMPT_COUNT))


def build_result(margins, divergences, groups=None):
    """Return a sweep of planted `[variant, draw]` changes, which may vary by prompt. Draw 0 is the real variant."""
    conditions = [("real", 0), *(("random", draw) for draw in range(np.shape(margins)[1] - 1))]
    runs = [
        VariantRun({"variant": f"v{index}", "condition": condition, "draw": draw}, [])
        for index in range(len(margins))
        for condition, draw in conditions
    ]
    changes = {"margin": margins, "kl": divergences}
    return build_variant_result(
        runs, {key: np.reshape(x, (len(runs), -1)) + NOISE for key, x in changes.items()}, groups
    )


def test_constraints_exclude_a_larger_effect():
    result = build_result([[5], [3], [1], [-4]], [[0.5], [0.05], [0.2], [0.03]])
    assert result.select_best("margin").variant == "v0"
    assert result.select_best("margin", constraints={"kl": 0.1}).variant == "v1"
    assert result.select_best("margin", constraints={"kl": (0.1, 0.3)}).variant == "v2"
    assert result.select_best("margin", maximize=False).variant == "v3"
    with pytest.raises(ValueError, match="No candidate satisfies"):
        result.select_best("margin", constraints={"kl": 0.001})


def test_held_out_prompts_decide_the_report_but_not_the_selection():
    groups = np.arange(PROMPT_COUNT) // 4
    splits = build_result([[0]], [[0]], groups).select_best("margin").prompts["split"]
    assert (splits.groupby(groups).nunique() == 1).all()
    is_held_out = (splits == "held out").to_numpy()
    margins = np.where(is_held_out, [[[-1]], [[100]]], [[[2]], [[1]]])
    divergences = np.where(is_held_out, 1, np.zeros((2, 1, 1)))
    best = build_result(margins, divergences, groups).select_best("margin", constraints={"kl": 0.1})
    assert best.variant == "v0"
    assert_allclose(best.table["change"], [-1, 1], atol=0.01)
    assert set(best.examples["example"]) == set(np.flatnonzero(is_held_out))
    assert best.summary().startswith("No clear effect on margin: the interval excludes zero in the direction opposite")
    assert "violates its constraint" in best.summary()


def test_each_control_draw_undergoes_the_same_selection():
    """The real variant beats all of its own controls, but not the best feasible control of each draw."""
    margins = np.array([[2] + [1] * 39, [0] + [3] * 39])
    best = build_result(margins, 0 * margins).select_best("margin", constraints={"kl": 0.1})
    assert best.table.query("metric == 'margin'")["p_random"].iloc[0] == 1
    best = build_result(margins, margins == 3).select_best("margin", constraints={"kl": 0.1})
    assert best.summary().startswith("Effect on margin")
    best = build_result(margins, margins % 2).select_best("margin", constraints={"kl": 0.1})
    assert best.draws.query("condition == 'random'")["change"].eq(0).all()


def test_steering_sweep_selects_a_site_and_strength(model, tmp_path):
    vectors = {RESID: torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))}
    result = tlp.steer_sweep(model, TEXTS, vectors, metric=tlp.LogitDiff(5, 9), pos=-1, strengths=[-1, 1], n_random=2)
    best = tlp.load(result.select_best().save(tmp_path / "best"))
    real = result.examples[result.examples["condition"] == "real"].merge(best.prompts)
    means = real.pivot_table(index=["site", "strength"], columns="split", values="value")
    assert (best.choice["site"], best.choice["strength"]) == means["selection"].idxmax()
    assert best.table["value"][0] == pytest.approx(means["held out"][means["selection"].idxmax()])
    pd.testing.assert_series_equal(
        best.candidates["value"], means["selection"].reset_index(drop=True), check_names=False
    )
    assert best.variant in best.summary()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"metric": None}, ValueError, "metric must be one of 'margin', 'kl'"),
        ({"constraints": {"loss": 1}}, ValueError, "has the key 'loss'"),
        ({"constraints": {"kl": "0.1"}}, TypeError, "must be a number"),
        ({"constraints": 0.1}, TypeError, "must be a dict"),
        ({"selection_fraction": 1}, ValueError, "between 0 and 1"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, error, message):
    with pytest.raises(error, match=message):
        build_result([[1]], [[0]]).select_best(**{"metric": "margin"} | arguments)
