import numpy as np
import pytest
from scipy import stats

from benchmarks.calibration.harness import GROUP_COUNTS
from benchmarks.calibration.intervals import measure_coverage_rows, measure_verdict_rows
from tl_probing.results.intervals import (
    Jackknife,
    build_interval_columns,
    compute_accuracy_gap_interval,
    compute_accuracy_interval,
    compute_mean_interval,
    compute_ratio_interval,
)


def make_symmetric_values(count, center=0.0, seed=0):
    values = np.random.default_rng(seed).normal(size=count // 2)
    return center + np.concatenate([values, -values])


@pytest.mark.parametrize("comparison_count", [1, 12])
def test_symmetric_equal_groups_widen_students_interval_by_the_documented_margin(comparison_count):
    group_means = make_symmetric_values(6, center=2)
    values = np.repeat(group_means, 2) + np.tile([-5, 5], 6)
    expected = stats.ttest_1samp(group_means, 0).confidence_interval(1 - 0.05 / comparison_count)
    actual = compute_mean_interval(values[None], np.repeat(list("abcdef"), 2), comparison_count=comparison_count)
    factor = 1 + 2 * 0.8 * stats.norm.isf(0.025 / comparison_count) ** 2 / (5 + 5)
    np.testing.assert_allclose(np.ravel(actual) - 2, factor * (np.array(expected) - 2))


def test_many_groups_give_students_interval():
    values = np.random.default_rng(0).normal(size=5000)
    actual = compute_mean_interval(values[None], np.arange(5000))
    np.testing.assert_allclose(np.ravel(actual), stats.ttest_1samp(values, 0).confidence_interval(), atol=1e-4)


def test_ratio_variance_matches_a_leave_one_group_out_loop():
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(4), [1, 2, 3, 6]))
    numerators, denominators = rng.exponential(size=(2, 12))
    replicates = [numerators[groups != group].sum() / denominators[groups != group].sum() for group in range(4)]
    jackknife = Jackknife.from_rows(numerators[None], groups, denominators)
    assert jackknife.estimate == pytest.approx(numerators.mean() / denominators.mean())
    assert jackknife.variance == pytest.approx(3 * np.var(replicates))
    assert jackknife.degrees_of_freedom == pytest.approx(12**2 / (1 + 4 + 9 + 36) - 1)


def test_proportional_rows_give_an_exact_ratio():
    denominators = np.array([1.0, 5.0, np.nan, 2.0])
    np.testing.assert_allclose(compute_ratio_interval(np.array([[2, 10, 7, 4.0]]), denominators, range(4)), 2)


def test_unpaired_difference_matches_welchs_test():
    first, second = make_symmetric_values(6, center=1), 3 * make_symmetric_values(10, seed=1)
    difference = Jackknife.from_rows(first[None], np.arange(6)).subtract(
        Jackknife.from_rows(second[None], np.arange(10))
    )
    expected = stats.ttest_ind(first, second, equal_var=False)
    assert difference.estimate / np.sqrt(difference.variance) == pytest.approx(expected.statistic)
    assert difference.degrees_of_freedom == pytest.approx(expected.df)


def test_skew_extends_only_the_side_of_the_long_tail():
    values = np.array([0, 1, 1, 2, 1, 0, 2, 1, 9.0])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    low, high = compute_mean_interval(np.stack([values, -values]), np.arange(9))
    assert low[0] == pytest.approx(expected.low) and high[0] > expected.high + 1
    assert (low[1], high[1]) == pytest.approx((-high[0], -low[0]))


def test_p_value_agrees_with_the_interval():
    values = np.random.default_rng(0).exponential(size=(300, 8)) + np.linspace(-4, 2, 300)[:, None]
    jackknife = Jackknife.from_rows(np.vstack([values, np.zeros(8), np.ones(8)]), np.arange(8))
    low, high = jackknife.compute_interval(5)
    np.testing.assert_array_equal(jackknife.compute_p_value(5) < 0.05, (low > 0) | (high < 0))


def test_coverage_of_every_statistic_and_design():
    """The thresholds allow for the sampling error of 400 runs."""
    for row in measure_coverage_rows(400):
        assert np.mean(row.rates) > 0.94 and min(row.rates) > 0.89, row


def test_sweep_verdicts_have_their_size_and_power():
    *null_rows, equal_power, _ = measure_verdict_rows(200)
    assert all(np.mean(row.rates) < 0.05 and max(row.rates) < 0.1 for row in null_rows)
    assert equal_power.rates[GROUP_COUNTS.index(20)] > 0.9


def test_independent_rows_give_wilsons_interval():
    expected = stats.binomtest(900, 1000).proportion_ci(method="wilson")
    actual = compute_accuracy_interval((np.arange(1000) < 900)[None], np.arange(1000))
    np.testing.assert_allclose(np.ravel(actual), expected, atol=1e-4)


def test_error_free_groups_give_the_exact_bound_for_the_group_count():
    expected = stats.binomtest(5, 5, alternative="greater").proportion_ci().low
    low, high = compute_accuracy_interval(np.repeat([[True], [False]], 100, axis=1), np.arange(100) // 20)
    np.testing.assert_allclose([low, high], [[expected, 0], [1, 1 - expected]], atol=1e-9)


@pytest.mark.parametrize("discordant_count", range(1, 9))
def test_accuracy_gap_agrees_with_the_exact_mcnemar_test(discordant_count):
    (low,), _ = compute_accuracy_gap_interval((np.arange(100) < discordant_count)[None], np.arange(100))
    assert (low > 0) == (stats.binomtest(discordant_count, discordant_count).pvalue < 0.05)


def test_perfect_accuracy_on_five_mixed_groups_beats_chance_at_twelve_sites():
    is_minority = np.arange(20) < np.array([8, 9, 10, 10, 11])[:, None]
    (low,), _ = compute_accuracy_gap_interval(is_minority.reshape(1, -1), np.arange(100) // 20, comparison_count=12)
    assert low > 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compute", [compute_mean_interval, compute_accuracy_interval, compute_accuracy_gap_interval])
def test_nan_is_ignored_and_one_group_gives_no_interval(compute):
    values = np.array([[1, np.nan, 0, 1], [1, 0, np.nan, np.nan], [np.nan] * 4])
    bounds = np.array(compute(values, [0, 0, 1, 2]))
    np.testing.assert_allclose(bounds[:, :1], compute(np.array([[1, 0, 1.0]]), [0, 1, 2]))
    assert np.isnan(bounds[:, 1:]).all()


@pytest.mark.parametrize(("groups", "message"), [([0, None, 1], "missing"), ([0, 1], "3 rows")])
def test_invalid_groups_are_rejected(groups, message):
    with pytest.raises(ValueError, match=message):
        compute_mean_interval(np.ones((1, 3)), groups)


def test_interval_columns_match_separate_intervals():
    first, second = np.random.default_rng(0).normal(size=(2, 3, 40))
    first[0, 0] = np.nan
    groups = np.arange(40) // 2
    columns = build_interval_columns({"gap": first, ("value", "ci_low", "ci_high"): second}, groups)
    assert list(columns) == ["gap", "gap_low", "gap_high", "value", "ci_low", "ci_high"]
    expected = [[np.nanmean(values, axis=1), *compute_mean_interval(values, groups)] for values in (first, second)]
    np.testing.assert_allclose(list(columns.values()), np.concatenate(expected))
