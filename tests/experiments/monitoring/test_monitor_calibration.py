import numpy as np

from benchmarks.calibration import monitors
from benchmarks.calibration.harness import make_groups


def test_check_intervals_cover_the_closed_form_values():
    for row in monitors.measure_check_coverage(15, "unequal", group_counts=[20]):
        assert row.rates[0] > 0.8 and row.widths[0] < 0.5, row


def test_check_verdict_distinguishes_a_signal_from_noise():
    noise, signal = monitors.measure_check_verdicts(10, group_counts=[10])
    assert noise.meets_target and signal.meets_target


def test_check_of_one_class_cannot_tell():
    rng = np.random.default_rng(0)
    test = monitors.draw_activations(rng, make_groups(10), "test", separation=4)
    check = monitors.fit_monitor(rng, 10, separation=4).evaluate(test.select(test.rows["label"]))
    assert check.summary().startswith("Cannot tell")


def test_drift_intervals_and_verdicts_are_calibrated():
    for shift in 0, 1:
        for row in monitors.measure_drift_rows(10, "unequal", is_skewed=True, shift=shift, group_counts=[10]):
            assert row.meets_target, row


def test_threshold_achieves_its_rate_for_tokens_and_for_whole_texts():
    for row in monitors.measure_achieved_rates(40, 0.1, [("text", 59, 5), ("token", 30, 5)]):
        assert 0.07 < row.rates[0] < 0.12, row
