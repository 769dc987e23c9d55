"""Small seeded versions of benchmarks/calibration/geometry.py, and the wording of the verdicts."""

import pytest

from benchmarks.calibration import geometry as simulations
from tl_probing.results.verdicts import CANNOT_TELL, EFFECT, NO_CLEAR_EFFECT


@pytest.mark.parametrize(
    ("sizes", "degrees", "expected"), [((5, 5), 90, EFFECT), ((5, 5), 0, NO_CLEAR_EFFECT), ((5, 0), 90, CANNOT_TELL)]
)
def test_separation_matches_planted_planes(sizes, degrees, expected):
    results = [simulations.simulate_geometry(seed, sizes, degrees, draw_count=99) for seed in range(5)]
    assert [result.separation.label for result in results].count(expected) >= 4


def test_best_of_twelve_noise_layers_is_adjusted():
    results = [simulations.simulate_geometry(seed, (0, 0), is_mixed=False, draw_count=39) for seed in range(15)]
    raw = [result.table.query("measure == 'overlap PC1-2' and graph == 'grid'")["p_value"].min() for result in results]
    assert sum(p_value <= 0.05 for p_value in raw) >= 4
    assert sum(result.finding.is_effect for result in results) <= 2


def test_too_few_permutations_cannot_tell():
    assert simulations.simulate_geometry(0, (5, 0), is_mixed=False, draw_count=10).finding.label == CANNOT_TELL


def test_geometry_summary_reports_energy_above_its_null():
    result = simulations.simulate_geometry(0, (5, 0), is_mixed=False, draw_count=39)
    assert result.summary().startswith("Effect")
    assert ", lower than that of permuted nodes" in result.summary()
    result.table.loc[result.table["measure"] == "energy", "value"] = 1.9
    assert "Dirichlet energy is 1.90, higher than that of permuted nodes" in result.summary()


@pytest.mark.parametrize("measure_rows", [simulations.measure_curve_rows, simulations.measure_ablation_rows])
def test_verdicts_on_four_walks_are_calibrated(measure_rows):
    false_positives, power, coverage = (row.rates[0] for row in measure_rows(20))
    assert false_positives <= 0.1
    assert power >= 0.8
    assert coverage >= 0.85


def test_ablation_with_too_few_random_sets_cannot_tell():
    result = simulations.simulate_ablation(0, 8, 0.3)
    assert result.finding.label == EFFECT
    assert result.effects["p_adjusted"].tolist() == [1 / 40] * 2
    result.examples = result.examples.query("draw < 10")
    assert result.finding.label == CANNOT_TELL


def test_lambda_interval_covers_truth_with_correlated_walks():
    intervals = [simulations.simulate_belief(seed, 4, 0.1, model="mixture_bias").lambda_interval for seed in range(6)]
    assert sum(0 < low < 0.1 < high for low, high in intervals) >= 5
