"""The statistics and the conclusion of amnesic probing, on synthetic measurements."""

import numpy as np
import pandas as pd
import pytest

from tl_probing.experiments.erasure.behavior import PERMUTATION_COUNT, MetricValues
from tl_probing.experiments.erasure.probes import compute_completeness, compute_selectivity
from tl_probing.experiments.erasure.tables import build_effects_table, build_main_table
from tl_probing.experiments.erasure.verdict import format_conclusion

N_TEXTS = 40
N_DRAWS = 10


def analyze_synthetic_runs(
    effect,
    controls=(0, 0, 0),
    permuted=None,
    direction=1,
    n_runs=1,
    draw_std=0.05,
    groups=None,
    accuracies=(0.9, 0.5, 0.5),
):
    """`accuracies` are those of the linear probe before erasure, and of the linear probe and the MLP after it."""
    rng = np.random.default_rng(0)
    means = np.repeat(controls, N_DRAWS) + draw_std * rng.normal(size=(n_runs, 3 * N_DRAWS))
    erased = effect + draw_std * rng.normal(size=n_runs)
    permuted = erased if permuted is None else np.full(n_runs, permuted)
    means = np.column_stack([erased, np.zeros(n_runs), *[permuted] * PERMUTATION_COUNT, means])
    edited = 3 + means[..., None] + 0.02 * rng.normal(size=(*means.shape, N_TEXTS))
    units = pd.DataFrame({"group": np.arange(N_TEXTS) if groups is None else groups})
    runs = pd.DataFrame({"site": "s", "method": "leace", "seed": range(n_runs), "held_out": "test"})
    effects = build_effects_table(runs, MetricValues(units, np.full(N_TEXTS, 3.0), edited), 1)
    probes = pd.DataFrame({"probe": ["linear", "MLP"], "before": accuracies[0], "after": accuracies[1:]})
    probes = runs.merge(probes, how="cross").eval("decodable_before = before > 0.55\ndecodable_after = after > 0.55")
    probes = probes.assign(property="label", majority=0.5, completeness=1.0, selectivity=np.nan)
    table = build_main_table(runs, effects, probes, direction)
    return table, effects, format_conclusion(table, effects, probes, "loss", direction)


def test_eraser_distributed_like_the_controls_rarely_exceeds_them():
    table, effects, _ = analyze_synthetic_runs(0.3, controls=(0.3, 0.3, 0.3), n_runs=300)
    controls = effects[effects["condition"].isin(["random", "noise", "shuffled"])]
    assert 0 < ((controls["excess_low"] > 0) | (controls["excess_high"] < 0)).mean() < 0.08
    assert (table["ci_low"] > 0).all()
    assert table["exceeds_controls"].mean() < 0.02


@pytest.mark.parametrize(
    ("options", "verdict", "expected_text"),
    [
        ({"effect": 1}, "effect", "the model relies"),
        ({"effect": -1}, "no clear effect", "opposite to the expected one"),
        ({"effect": -1, "direction": 0}, "effect", "changes the loss by -"),
        ({"effect": 1, "permuted": 0}, "no clear effect", "not beat the permuted-restoration control"),
        ({"effect": 1, "permuted": -1}, "no clear effect", "not beat the permuted-restoration control"),
        ({"effect": 1, "controls": (0, 2, 0)}, "no clear effect", "not beat the noise control"),
        ({"effect": 1, "controls": (-2, 0, 0)}, "no clear effect", "not beat the random-projection control"),
        ({"effect": 0, "draw_std": 0}, "no clear effect", "includes zero"),
        ({"effect": 0, "accuracies": (0.9, 0.7, 0.8)}, "no clear effect", "linear probe still scores 70%"),
        ({"effect": 0, "accuracies": (0.9, 0.5, 0.8)}, "no clear effect", "MLP still scores 80%"),
        ({"effect": 1, "accuracies": (0.52, 0.5, 0.5)}, "cannot tell", "scores only 52%"),
        ({"effect": 1, "groups": np.zeros(N_TEXTS)}, "cannot tell", "at least 2 groups"),
        ({"effect": np.array([0, 1, 1]), "n_runs": 3}, "cannot tell", "an effect in 2 of 3 runs"),
    ],
)
def test_conclusion_opens_with_the_verdict(options, verdict, expected_text):
    table, _, conclusion = analyze_synthetic_runs(**options)
    assert conclusion.startswith(verdict.capitalize())
    assert expected_text in conclusion
    assert ("relies" in conclusion) == (verdict == "effect") == table["exceeds_controls"].all()


def test_completeness_and_selectivity_range_from_zero_to_one():
    one_hot, uniform = np.eye(4), np.full((4, 4), 0.25)
    assert [compute_completeness(after) for after in (one_hot, (one_hot + uniform) / 2, uniform)] == [0, 0.5, 1]
    assert [compute_selectivity(one_hot, after) for after in (one_hot[::-1], uniform, one_hot)] == [0, 0.25, 1]
    assert compute_selectivity(uniform, one_hot) == 0
