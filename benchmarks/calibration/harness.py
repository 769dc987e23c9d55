"""What the calibration modules share: simulated designs, and rows that compare a measured rate with its target."""

from dataclasses import dataclass

import numpy as np

COVERAGE, FALSE_POSITIVES, POWER = "coverage", "false positives", "power"
TARGET_RANGES = {COVERAGE: (0.93, 1.0), FALSE_POSITIVES: (0.0, 0.07), POWER: (0.8, 1.0)}
GROUP_COUNTS = (3, 4, 6, 10, 20, 40)
TABLE_HEADER = "| Statistic | Scenario | Measure | Rate | Median width | Runs | Target |\n" + "| --- " * 7 + "|"


@dataclass(frozen=True)
class Row:
    """One measured rate. A row of several settings, such as group counts, has one rate and width for each."""

    statistic: str
    scenario: str
    measure: str
    rates: tuple[float, ...]
    run_count: int
    widths: tuple[float, ...] = ()

    @property
    def meets_target(self):
        low, high = TARGET_RANGES[self.measure]
        return all(low <= rate <= high for rate in self.rates)

    def format_markdown(self):
        rates = ", ".join(f"{100 * rate:.1f}" if self.run_count >= 500 else f"{100 * rate:.0f}" for rate in self.rates)
        widths = ", ".join(f"{width:.2g}" for width in self.widths)
        target = "met" if self.meets_target else "**missed**"
        cells = self.statistic, self.scenario, self.measure, f"{rates}%", widths, f"{self.run_count:,}", target
        return f"| {' | '.join(cells)} |"


def measure_rate(statistic, scenario, measure, claims):
    """Build a row of FALSE_POSITIVES or POWER from whether each run claims an effect: [run] or [setting, run]."""
    claims = np.atleast_2d(claims)
    return Row(statistic, scenario, measure, tuple(claims.mean(axis=1).tolist()), claims.shape[1])


def measure_coverage(statistic, scenario, low, high, truth):
    """Build a row of COVERAGE from bounds of shape [run] or [setting, run]. A NaN bound does not cover."""
    low, high = np.atleast_2d(low), np.atleast_2d(high)
    rates = ((low <= truth) & (truth <= high)).mean(axis=1)
    widths = np.nanmedian(high - low, axis=1)
    return Row(statistic, scenario, COVERAGE, tuple(rates.tolist()), low.shape[1], tuple(widths.tolist()))


def make_groups(group_count, *, is_unequal=False, mean_size=10):
    """Return each row's group. Unequal sizes are a geometric sequence whose largest is about 20 times its smallest."""
    sizes = np.geomspace(1, 20 if is_unequal else 1, group_count)
    return np.repeat(np.arange(group_count), np.rint(sizes * mean_size / sizes.mean()).clip(1).astype(int))
