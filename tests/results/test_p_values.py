import numpy as np

from tl_probing.results.p_values import compute_adjusted_p_value, compute_p_value


def test_p_value_counts_ties_and_the_observed_value():
    null = np.array([[1.0, 2.0, 3.0], [1.0, 2.0, 3.0]])
    assert compute_p_value(np.array([2.0, 9.0]), null).tolist() == [3 / 4, 1 / 4]


def test_tie_tolerance_counts_rounding_error_as_a_tie():
    null = np.array([1 - 1e-7])
    assert compute_p_value(1.0, null) == 1 / 2
    assert compute_p_value(1.0, null, tie_tolerance=1e-5) == 1


def test_nan_is_never_significant_and_nan_draws_are_not_counted():
    null = np.array([[1, 2, 3], [1, np.nan, np.nan], [np.nan] * 3])
    for compute in compute_p_value, compute_adjusted_p_value:
        np.testing.assert_array_equal(compute(np.array([np.nan, 9, 9]), null), [np.nan, 1 / 2, np.nan])


def test_maximum_statistic_bounds_false_positives_over_cells():
    sweeps = np.random.default_rng(0).normal(size=(1000, 3, 4, 40))
    raw, adjusted = (
        np.mean([compute(sweep[..., 0], sweep[..., 1:]).min() <= 0.05 for sweep in sweeps])
        for compute in (compute_p_value, compute_adjusted_p_value)
    )
    assert 0.035 < adjusted < 0.065 and raw > 0.4
