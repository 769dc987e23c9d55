"""The shared intervals and the verdict rule, on simulated grouped rows.

A row's value is its group's effect plus independent noise of the same distribution.
"""

from itertools import product

import numpy as np

from benchmarks.calibration.harness import (
    FALSE_POSITIVES,
    GROUP_COUNTS,
    POWER,
    make_groups,
    measure_coverage,
    measure_rate,
)
from tl_probing.results.intervals import (
    compute_accuracy_gap_interval,
    compute_accuracy_interval,
    compute_mean_interval,
    compute_ratio_interval,
)
from tl_probing.results.verdicts import decide_verdict

SITE_COUNT = 12
DESIGNS = {"equal": False, "unequal": True}
# Each has mean 0 and variance 1. Their skewnesses are 0, 2 and 6.2.
DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "exponential": lambda rng, shape: rng.exponential(size=shape) - 1,
    "log-normal": lambda rng, shape: (rng.lognormal(size=shape) - np.e**0.5) / (np.e * (np.e - 1)) ** 0.5,
}


def draw_values(rng, groups, run_count, distribution="normal"):
    draw = DISTRIBUTIONS[distribution]
    return draw(rng, (run_count, groups.max() + 1))[:, groups] + draw(rng, (run_count, len(groups)))


def draw_correctness(rng, groups, run_count, accuracy, correlation):
    """Draw beta-binomial rows with the given intraclass correlation."""
    concentration = 1 / max(correlation, 1e-6) - 1
    rates = rng.beta(accuracy * concentration, (1 - accuracy) * concentration, size=(run_count, groups.max() + 1))
    return (rng.random((run_count, len(groups))) < rates[:, groups]).astype(float)


def simulate_mean(rng, groups, run_count, distribution):
    return compute_mean_interval(draw_values(rng, groups, run_count, distribution), groups)


def simulate_ratio(rng, groups, run_count, ratio, distribution):
    denominators = 4 + draw_values(rng, groups, run_count, distribution)
    numerators = ratio * denominators + draw_values(rng, groups, run_count, distribution)
    return compute_ratio_interval(numerators, denominators, groups)


def simulate_accuracy(rng, groups, run_count, accuracy, correlation):
    return compute_accuracy_interval(draw_correctness(rng, groups, run_count, accuracy, correlation), groups)


def simulate_gap(rng, groups, run_count, accuracies, correlation):
    first, second = (draw_correctness(rng, groups, run_count, accuracy, correlation) for accuracy in accuracies)
    return compute_accuracy_gap_interval(first - second, groups)


def simulate_sweep(rng, groups, run_count, distribution, effect):
    """Return whether each sweep claims an effect: at the site that has one, or at any site if `effect` is 0."""
    values = draw_values(rng, groups, run_count * SITE_COUNT, distribution)
    values[::SITE_COUNT] += effect
    bounds = compute_mean_interval(values, groups, comparison_count=SITE_COUNT)
    claims = np.reshape(
        [decide_verdict(*pair, direction=0).is_effect for pair in zip(*bounds, strict=True)], (-1, SITE_COUNT)
    )
    return claims[:, 0] if effect else claims.any(axis=1)


# The statistic, the scenario, the true value, the simulation and its arguments.
COVERAGE_SCENARIOS = [
    *(("Mean", name, 0, simulate_mean, (name,)) for name in DISTRIBUTIONS),
    *(("Ratio of means", name, 0.5, simulate_ratio, (0.5, name)) for name in ("normal", "exponential")),
    *(
        ("Proportion", f"{accuracy}, correlation {correlation}", accuracy, simulate_accuracy, (accuracy, correlation))
        for accuracy, correlation in ((0.5, 0), (0.7, 0.3), (0.9, 0.5), (0.02, 0.3))
    ),
    ("Accuracy gap", "0.9 - 0.5, correlation 0.3", 0.4, simulate_gap, ((0.9, 0.5), 0.3)),
    ("Accuracy gap", "0.98 - 0.94, correlation 0.1", 0.04, simulate_gap, ((0.98, 0.94), 0.1)),
]


def simulate_group_counts(simulate, design, run_count, *arguments):
    rng = np.random.default_rng(0)
    designs = (make_groups(count, is_unequal=DESIGNS[design]) for count in GROUP_COUNTS)
    return np.array([simulate(rng, groups, run_count, *arguments) for groups in designs])


def measure_coverage_rows(run_count, scenarios=COVERAGE_SCENARIOS):
    for (statistic, scenario, truth, simulate, arguments), design in product(scenarios, DESIGNS):
        low, high = simulate_group_counts(simulate, design, run_count, *arguments).swapaxes(0, 1)
        yield measure_coverage(statistic, f"{scenario}, {design}", low, high, truth)


def measure_verdict_rows(run_count, distributions=tuple(DISTRIBUTIONS)):
    statistic = f"Mean at {SITE_COUNT} sites"
    for distribution, design in product(distributions, DESIGNS):
        claims = simulate_group_counts(simulate_sweep, design, run_count, distribution, 0)
        yield measure_rate(statistic, f"{distribution}, {design}", FALSE_POSITIVES, claims)
    for design in DESIGNS:
        claims = simulate_group_counts(simulate_sweep, design, run_count, "normal", 3)
        yield measure_rate(statistic, f"3 standard deviations of a group, {design}", POWER, claims)


def measure_rows():
    yield from measure_coverage_rows(10_000)
    yield from measure_verdict_rows(4000)
