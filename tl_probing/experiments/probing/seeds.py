"""Repeating a probing experiment over seeds, and the base class of the results that can hold several runs."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import wraps
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.data.arguments import as_seeds, is_seed_list
from tl_probing.results.result import Result, stack_tables
from tl_probing.results.verdicts import CANNOT_TELL, Verdict
lazy from tl_probing.results.figures import UserAxes

type Seeds = int | Sequence[int]

# These tables have the same cells, in the same order, for every seed.
_CELL_TABLES = ("table", "held_out", "baselines")


@dataclass(eq=False, repr=False)
class ProbingResult(Result):
    """A result of one seed, or of a list of seeds.

    With a list, every table has a first column `seed`, and fitted probes are those of the first seed.

    Attributes:
        runs: With a list of seeds, the complete result of each, in order. Otherwise empty.
    """

    # A column that the verdict needs, and that files of release 0.1.0 lack.
    _verdict_column: ClassVar[str | None] = None

    runs: list[Self] = field(default_factory=list, kw_only=True)

    @property
    def verdict(self) -> Verdict:
        """The conclusion, as a `label` and a `reason`. It is "cannot tell" if the seeds disagree."""
        if not self.runs:
            if self._verdict_column is not None and self._verdict_column not in self.table:
                return Verdict(CANNOT_TELL, "this result was saved without calibrated intervals, so run it again")
            return self._decide_verdict()
        counts = Counter(run.verdict.label for run in self.runs)
        if len(counts) > 1:
            listed = ", ".join(f"{label} for {count}" for label, count in counts.most_common())
            return Verdict(CANNOT_TELL, f"the {len(self.runs)} seeds disagree ({listed})")
        first = self._first_run.verdict
        return first if len(self.runs) == 1 else Verdict(first.label, f"the {len(self.runs)} seeds agree")

    def summary(self) -> str:
        if len(self.runs) < 2:
            return f"{self.verdict.format_opening()} {self._first_run._format_evidence()}"
        name, _, format_spec = self._first_run._get_main_score()
        scores = [run._get_main_score()[1] for run in self.runs]
        verdict = self._first_run.verdict
        return (
            f"{self.verdict.format_opening()} Over the seeds, {name} averages {np.mean(scores):{format_spec}} and "
            f"ranges from {min(scores):{format_spec}} to {max(scores):{format_spec}}. "
            f'For seed {self.provenance["seed"][0]}, the verdict is "{verdict.label}": {verdict.reason}. '
            f"{self._first_run._format_evidence()}"
        )

    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot the findings. With several seeds, the plot shows their mean.

        Args:
            ax: The matplotlib axes to draw into. The default figure of a sweep has several; fewer axes get its first
                plots, so a single one gets the main score.

        Returns:
            The figure of the axes.
        """
        if len(self.runs) < 2:
            return self._first_run._plot_run(ax)
        figure = self._average_runs()._plot_run(ax)
        if ax is None:
            figure.supxlabel(f"Mean of {len(self.runs)} seeds; intervals span those of all seeds", fontsize="small")
        else:
            axes = np.ravel(np.asarray(ax, dtype=object))[0]
            axes.set_xlabel(f"{axes.get_xlabel()}\nMean of {len(self.runs)} seeds")
        return figure

    @property
    def _first_run(self) -> Self:
        return self.runs[0] if self.runs else self

    @abstractmethod
    def _decide_verdict(self) -> Verdict:
        """Return the verdict of a single run."""

    @abstractmethod
    def _format_evidence(self) -> str:
        """Return the sentences that follow the verdict of a single run."""

    @abstractmethod
    def _get_main_score(self) -> tuple[str, float, str]:
        """Return the name, the value and the format specification of the score to compare between runs."""

    @abstractmethod
    def _plot_run(self, ax: UserAxes) -> Figure:
        """Plot tables that have no `seed` column."""

    def _average_runs(self) -> Self:
        changes: dict[str, Any] = {}
        for name, value in _get_fields(self).items():
            if isinstance(value, ProbingResult):
                changes[name] = value._average_runs()
            elif name in _CELL_TABLES and value is not None:
                changes[name] = _average_tables([getattr(run, name) for run in self.runs])
        return replace(self._first_run, **changes)


def repeat_over_seeds[**P, R: ProbingResult](experiment: Callable[P, R]) -> Callable[P, R]:
    """Let an experiment's keyword argument `seed` be a list. The experiment itself always receives one seed."""

    @wraps(experiment)
    def run_seeds(*args: P.args, **kwargs: P.kwargs) -> R:
        seed = kwargs.get("seed", 0)
        runs = {}
        for run_seed in as_seeds(seed):
            kwargs["seed"] = run_seed
            runs[run_seed] = experiment(*args, **kwargs)
        return combine_runs(runs) if is_seed_list(seed) else runs[run_seed]

    return run_seeds


def combine_runs[R: ProbingResult](runs: dict[int, R]) -> R:
    """Stack the tables of results that differ in their seed."""
    first = next(iter(runs.values()))
    changes: dict[str, Any] = {"runs": list(runs.values()), "provenance": first.provenance | {"seed": list(runs)}}
    for name, value in _get_fields(first).items():
        by_seed = {seed: getattr(run, name) for seed, run in runs.items()}
        if isinstance(value, pd.DataFrame):
            # An existing `seed` column, such as that of an MLP's initializations, is renamed and keeps its values.
            tables = {seed: table.rename(columns={"seed": "probe_seed"}) for seed, table in by_seed.items()}
            changes[name] = stack_tables(tables, "seed")
        elif isinstance(value, ProbingResult):
            changes[name] = combine_runs(by_seed)
    return replace(first, **changes)


def _average_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Return each cell's mean, with the lowest lower bound and the highest upper bound."""
    aggregations = {
        column: "min" if column.endswith("_low") else "max" if column.endswith("_high") else "mean"
        for column in tables[0].select_dtypes(float)
    }
    return tables[0].assign(**pd.concat(tables).groupby(level=0).agg(aggregations))


def _get_fields(result: ProbingResult) -> dict[str, Any]:
    return {attribute.name: getattr(result, attribute.name) for attribute in fields(result)}
