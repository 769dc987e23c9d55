"""The result of a probe sweep over several labels."""

import reprlib
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.experiments.probing.card import describe_inputs, format_interval_method, format_settings
from tl_probing.experiments.probing.result import ProbeSweep, build_details, drop_estimators
from tl_probing.experiments.probing.seeds import ProbingResult, combine_runs
from tl_probing.probes.probe import Probe
from tl_probing.results.verdicts import CANNOT_TELL, EFFECT, NO_CLEAR_EFFECT, Verdict
lazy from tl_probing.experiments.probing.plots import plot_multi_label_sweep
lazy from tl_probing.results.figures import UserAxes

_MAX_LISTED_LABELS = 5


@dataclass(eq=False, repr=False)
class MultiLabelSweep(ProbingResult, kind="multi-label probe sweep"):
    """The scores of `probe_sweep` for each label and site, on one split. `result[label]` is that label's `ProbeSweep`.

    The tables are those of `ProbeSweep` with a `label` column. In `examples`, where `label` is a row's true value,
    the label's name is in `label_column`. The `is_` columns are adjusted for the number of labels and sites.

    Attributes:
        probes: The fitted probes, by label and then by site.
        best_sites: Each label's site with the highest dev accuracy. With several seeds, they are the first seed's.
        tried: The dev scores of each label, site and hyperparameter setting.
        splits: Each row's assignment to train, dev or test.
        split_labels: The labels of the rows of `splits`, in columns that are named by their index in `labels`.
        held_out: With named test sets, the same scores for each set, label and site.
        baselines: Each baseline's scores, and each cell's paired `gap` over it.
        learning_curves: With `mdl`, each cell's learning curve.
    """

    title = "Which labels are decodable?"

    probes: dict[Hashable, dict[str, Probe]]
    best_sites: dict[Hashable, str]
    tried: pd.DataFrame
    splits: pd.DataFrame
    split_labels: pd.DataFrame
    held_out: pd.DataFrame | None = None
    baselines: pd.DataFrame | None = None
    learning_curves: pd.DataFrame | None = None

    @property
    def labels(self) -> list[Hashable]:
        """The label columns, in the order given."""
        return list(self.probes)

    @property
    def best(self) -> pd.DataFrame:
        """Each label's table row at its best site. `is_effect` is whether it exceeds chance and all controls."""
        run = self._first_run
        best = run._select_best_sites(run.table)
        is_effect = best["is_above_chance"] & best["is_selective"]
        if "is_balanced_above_chance" in best:
            is_effect = best["is_balanced_above_chance"] & best["is_selective"]
        if run.baselines is not None:
            is_above = run._select_best_sites(run.baselines)["is_above_baseline"]
            is_effect &= is_above.to_numpy(dtype=bool).reshape(-1, len(best)).all(axis=0)
        return best.assign(is_effect=is_effect)

    @property
    def card(self) -> dict[str, str]:
        """The verdict, the method and the findings as text, by heading. `result[label].card` has a label's details."""
        run = self._first_run
        return {
            "Verdict": self.verdict.format_opening(),
            **describe_inputs(run.provenance, "row"),
            "Labels": ", ".join(map(str, self.labels)),
            "Sites": f"{', '.join(self.table['site'].unique())}; each label selects one on dev",
            "Settings": format_settings(run.provenance["probe"]),
            "Findings": run._format_evidence(),
            "Intervals": format_interval_method(run.provenance, "the control labels"),
            "What this shows": "How well this kind of probe can decode each label, on data like this. "
            "It does not show that the model uses it.",
        }

    def __getitem__(self, label: Hashable) -> ProbeSweep:
        if label not in self.probes:
            raise KeyError(f"label must be one of {reprlib.repr(self.labels)}, got {label!r}.")
        if self.runs:
            return combine_runs(
                {seed: run[label] for seed, run in zip(self.provenance["seed"], self.runs, strict=True)}
            )

        def select_rows(table: Any, key: str = "label") -> Any:
            return None if table is None else table[table[key] == label].drop(columns=key).reset_index(drop=True)

        index = self.labels.index(label)
        examples = select_rows(self.examples, "label_column")
        splits = self.splits.copy()
        splits.insert(splits.columns.get_loc("group"), "label", self.split_labels[str(index)])
        provenance = dict(self.provenance)
        provenance["control"] = provenance.pop("controls")[index]
        if len(self.probes) > 1:
            provenance["label_count"] = len(self.probes)
        if label != "label":
            provenance["data"] = provenance["data"] | {"label": label}
        return ProbeSweep(
            table=select_rows(self.table),
            examples=examples.infer_objects() if len(self.probes) > 1 else examples,
            provenance=provenance,
            probes=self.probes[label],
            best_site=self.best_sites[label],
            tried=select_rows(self.tried),
            splits=splits,
            held_out=select_rows(self.held_out),
            baselines=select_rows(self.baselines),
            learning_curves=select_rows(self.learning_curves),
        )

    def drop_estimators(self) -> Self:
        """Remove the scikit-learn estimators from the probes, for a result that cannot be saved with them.

        Returns:
            A copy with all tables, whose scikit-learn probes cannot predict.
        """
        probes = {label: drop_estimators(by_site) for label, by_site in self.probes.items()}
        return replace(self, probes=probes, runs=[run.drop_estimators() for run in self.runs])

    def details(self) -> dict[str, pd.DataFrame]:
        tables = {
            "Each label at its selected site": self.best,
            "Held-out sets": self.held_out,
            "Baselines": self.baselines,
            "Learning curves": self.learning_curves,
            "Every setting tried": self.tried,
        }
        return build_details("Probe card", self.card, tables)

    def _select_best_sites(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[table["site"] == table["label"].map(self.best_sites)].reset_index(drop=True)

    def _decide_verdict(self) -> Verdict:
        count = self.best["is_effect"].sum()
        if not count and all(self[label].verdict.label == CANNOT_TELL for label in self.labels):
            return self[self.labels[0]].verdict
        comparisons = "chance and their control task"
        if self.baselines is not None:
            comparisons = "chance, their control task and every baseline"
        reason = f"after adjustment, {count} of {len(self.labels)} labels exceed {comparisons}"
        return Verdict(EFFECT if count else NO_CLEAR_EFFECT, reason)

    def _get_main_score(self) -> tuple[str, float, str]:
        return "the labels' mean test accuracy", self.best["accuracy"].mean(), ".1%"

    def _format_evidence(self) -> str:
        best = self.best
        lowest, highest = (best.loc[index] for index in (best["accuracy"].idxmin(), best["accuracy"].idxmax()))
        text = (
            f"At each label's site, selected on dev, test accuracy averages {best['accuracy'].mean():.1%} and ranges "
            f"from {lowest['accuracy']:.1%} ({lowest['label']}) to {highest['accuracy']:.1%} ({highest['label']}). "
            f"The majority baseline averages {best['majority'].mean():.1%}, and the control task "
            f"({self.provenance['controls'][0]['kind']}) {best['control_accuracy'].mean():.1%}."
        )
        for key, heading, table in (("set", "held-out sets", self.held_out), ("baseline", "baselines", self.baselines)):
            if table is not None:
                means = self._select_best_sites(table).groupby(key, sort=False)["accuracy"].mean()
                text += f" Means of the {heading}: {', '.join(f'{name} {mean:.1%}' for name, mean in means.items())}."
        if 0 < len(others := best.loc[~best["is_effect"], "label"].tolist()) < len(best):
            listed = ", ".join(map(str, others[:_MAX_LISTED_LABELS])) + ", ..." * (len(others) > _MAX_LISTED_LABELS)
            text += f" Labels without a clear effect: {listed.removesuffix('.')}."
        return text + ("" if np.all(self.table.filter(like="converged")) else " Some probes did not converge.")

    def _plot_run(self, ax: UserAxes) -> Figure:
        baselines = None if self.baselines is None else self._select_best_sites(self.baselines)
        return plot_multi_label_sweep(self.table, self._select_best_sites(self.table), baselines, ax)
