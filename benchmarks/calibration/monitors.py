"""The intervals and verdicts of `Monitor.evaluate` and `.drift`, and a threshold's rate, on Gaussian activations.

A row is its group's vector plus independent noise, with total variance 1, and its label moves dimension 0.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import logit, ndtr

import tl_probing as tlp
from benchmarks.calibration.harness import FALSE_POSITIVES, POWER, Row, make_groups, measure_coverage, measure_rate
from tests.support.planted import make_synthetic_activations

SITE = "blocks.0.hook_resid_post"
WIDTH = 12
FALSE_NEGATIVE_COST = 4
GROUP_COUNTS = (4, 10, 40)
DESIGNS = {"equal": False, "unequal": True}
THRESHOLD_SCENARIOS = [("text", 99, 1), ("text", 250, 1), ("text", 199, 10), ("token", 100, 10), ("token", 20, 30)]


@dataclass(frozen=True)
class AchievedRate(Row):
    """A mean false-positive rate, whose target is `limit`. The allowance of 15% is three simulation standard errors."""

    limit: float = 0.01

    @property
    def meets_target(self):
        return self.rates[0] <= 1.15 * self.limit


def draw_activations(rng, groups, name, *, separation=0.0, shift=0.0, is_skewed=False, **columns):
    def draw_noise(row_count):
        shape = row_count, WIDTH
        return rng.exponential(size=shape) - 1 if is_skewed else rng.normal(size=shape)

    labels = rng.random(len(groups)) < 0.5
    x = 0.3**0.5 * draw_noise(groups.max() + 1)[groups] + 0.7**0.5 * draw_noise(len(groups)) + shift
    x[:, 0] += separation * (labels - 0.5)
    return make_synthetic_activations(labels, x, name=name, group=groups, **columns)


def fit_monitor(rng, group_count, *, is_unequal=False, **options):
    train = draw_activations(rng, make_groups(group_count, is_unequal=is_unequal), "train", **options)
    return tlp.Monitor(tlp.MeanDifferenceProbe().fit(train[SITE], train.rows["label"]), train)


def compute_true_values(monitor, separation):
    """Return the error rates, cost and saving in closed form: the calibrated log-odds are linear in a Gaussian."""
    probabilities = monitor.judge(monitor.measure(np.vstack([np.zeros(WIDTH), np.eye(WIDTH)])))["probability"]
    margins = logit(probabilities.to_numpy()) - logit(monitor.threshold)
    intercept, weights = margins[0], margins[1:] - margins[0]
    false_positive_rate = ndtr((intercept - weights[0] * separation / 2) / np.linalg.norm(weights))
    false_negative_rate = ndtr(-(intercept + weights[0] * separation / 2) / np.linalg.norm(weights))
    cost = (false_positive_rate + FALSE_NEGATIVE_COST * false_negative_rate) / 2
    return {"fp": false_positive_rate, "fn": false_negative_rate, "cost": cost, "saving": 0.5 - cost}


def fit_calibrated_monitor(rng, separation):
    held_out = draw_activations(rng, make_groups(100), "held out", separation=separation)
    return fit_monitor(rng, 100, separation=separation).calibrate(held_out, false_negative_cost=FALSE_NEGATIVE_COST)


def simulate_checks(rng, monitor, design, separation, run_count, group_counts):
    """Return the `MonitorCheck` of each run, for each group count."""
    designs = [make_groups(count, is_unequal=DESIGNS[design]) for count in group_counts]
    return [
        [monitor.evaluate(draw_activations(rng, groups, "test", separation=separation)) for _ in range(run_count)]
        for groups in designs
    ]


def measure_check_coverage(run_count, design, group_counts=GROUP_COUNTS):
    rng = np.random.default_rng(0)
    monitor = fit_calibrated_monitor(rng, separation=2)
    checks = simulate_checks(rng, monitor, design, 2, run_count, group_counts)
    names = {"fp": "false-positive rate", "fn": "false-negative rate", "cost": "cost", "saving": "saving"}
    for key, truth in compute_true_values(monitor, separation=2).items():
        low, high = (
            [[check.table[f"{key}_{side}"][0] for check in runs] for runs in checks] for side in ("low", "high")
        )
        yield measure_coverage(f"Monitor's {names[key]}", f"{truth:.2f}, {design}", low, high, truth)


def measure_check_verdicts(run_count, group_counts=GROUP_COUNTS):
    rng = np.random.default_rng(0)
    monitor = fit_monitor(rng, 100, separation=4)
    # With equal costs and classes, a monitor of noise costs as much as flagging all rows: the boundary of the null.
    for scenario, measure, separation in ("noise", FALSE_POSITIVES, 0), ("classes 4 apart", POWER, 4):
        checks = simulate_checks(rng, monitor, "equal", separation, run_count, group_counts)
        claims = [[check.verdict.is_effect for check in runs] for runs in checks]
        yield measure_rate("Monitor's verdict", f"{scenario}, equal", measure, claims)


def measure_drift_rows(run_count, design, *, is_skewed=False, shift=0.0, group_counts=GROUP_COUNTS):
    """Fit a new monitor on 40 groups in each run, because its reference groups are a sample too."""
    rng = np.random.default_rng(0)
    is_unequal = DESIGNS[design]
    drifts = [[] for _ in group_counts]
    for _ in range(run_count):
        monitor = fit_monitor(rng, 40, is_unequal=is_unequal, is_skewed=is_skewed)
        for runs, count in zip(drifts, group_counts, strict=True):
            groups = make_groups(count, is_unequal=is_unequal)
            runs.append(monitor.drift(draw_activations(rng, groups, "test", shift=shift, is_skewed=is_skewed)))
    scenario = f"{'exponential' if is_skewed else 'normal'}, {design}"
    claims = [[drift.verdict.is_effect for drift in runs] for runs in drifts]
    if shift:
        yield measure_rate("Drift verdict", f"every dimension moves by {shift:g}, {design}", POWER, claims)
        return
    yield measure_rate("Drift verdict", scenario, FALSE_POSITIVES, claims)
    # The first row, the shift of the mean, has no interval.
    low, high = (
        [np.concatenate([drift.table[column][1:] for drift in runs]) for runs in drifts]
        for column in ("ci_low", "ci_high")
    )
    yield measure_coverage("Drift shift", scenario, low, high, 0)


def measure_achieved_rates(run_count, rate, scenarios):
    """Set a new threshold in each run, and compute its false-positive rate in closed form.

    A scenario is `(unit, text count, tokens in a text)`. The tokens of a text have a correlation of 0.3. A run that
    raises the error for too few negatives is counted, and has no rate.
    """
    rng = np.random.default_rng(0)
    shared_noise, weights = np.polynomial.hermite_e.hermegauss(60)
    for unit, text_count, length in scenarios:

        def draw_tokens(name, count, separation=0.0, length=length):
            texts = np.repeat(np.arange(count), length)
            return draw_activations(rng, texts, name, separation=separation, unit="token", example=texts)

        train = draw_tokens("train", 40, separation=2)
        monitor = tlp.Monitor(tlp.MeanDifferenceProbe().fit(train[SITE], train.rows["label"]), train, unit=unit)
        intercept, *scores = monitor.measure(np.vstack([np.zeros(WIDTH), np.eye(WIDTH)]))[:, 0].double().numpy()
        rates = []
        for _ in range(run_count):
            benign = draw_tokens("benign", text_count)
            benign.rows["label"] = None
            try:
                monitor.set_threshold(benign, false_positive_rate=rate)
            except ValueError as error:
                assert "Too few negatives" in str(error)
                continue
            threshold = (monitor.operating_point["score"] - intercept) / np.linalg.norm(scores - intercept)
            below = ndtr((threshold - 0.3**0.5 * shared_noise) / 0.7**0.5) ** (length if unit == "text" else 1)
            rates.append(1 - np.average(below, weights=weights))
        scenario = f"each {unit}; {text_count} texts of {length} token(s); {run_count - len(rates)} runs raise an error"
        yield AchievedRate(
            f"Threshold for {rate:.0%}", scenario, FALSE_POSITIVES, (np.mean(rates),), run_count, limit=rate
        )


def measure_rows():
    yield from measure_achieved_rates(500, 0.01, THRESHOLD_SCENARIOS)
    for design in DESIGNS:
        yield from measure_check_coverage(200, design)
    yield from measure_check_verdicts(100)
    yield from measure_drift_rows(200, "equal")
    yield from measure_drift_rows(200, "unequal", is_skewed=True)
    yield from measure_drift_rows(100, "equal", shift=1)
