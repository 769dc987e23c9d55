"""Training a probe on each subset of the data and testing it on every subset."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from tqdm.auto import tqdm
lazy from matplotlib.figure import Figure

from tl_probing.activations.activations import Activations
from tl_probing.data.arguments import as_seed
from tl_probing.data.columns import find_column
from tl_probing.data.labels import require_no_missing
from tl_probing.experiments.probing.card import format_test_set
from tl_probing.experiments.probing.comparisons import decide_chance_comparison
from tl_probing.experiments.probing.seeds import ProbingResult, Seeds, repeat_over_seeds
from tl_probing.experiments.probing.task import ProbingTask, RowScores, build_score_table, describe_control, score_tasks
from tl_probing.experiments.splitting import RowSubset, split_train_test
from tl_probing.probes.linear import DEFAULT_PENALTIES, LinearProbe
from tl_probing.probes.sklearn_probe import as_classifier
from tl_probing.results.verdicts import CANNOT_TELL, EFFECT, NO_CLEAR_EFFECT, Verdict
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes

_MAX_SETS = 30
# The minimum widths of a cell in which its value and its interval are drawn.
_MIN_VALUE_INCHES = 0.4
_MIN_INTERVAL_INCHES = 0.7


@dataclass(eq=False, repr=False)
class TransferMatrix(ProbingResult, kind="transfer matrix"):
    """The scores of `probe_sweep` for each set that a probe was `trained` on and each that it was `tested` on."""

    title = "Does it transfer?"
    _verdict_column = "is_above_chance"

    @property
    def matrix(self) -> pd.DataFrame:
        """Accuracy, with the training sets as the index and the test sets as the columns. Seeds are averaged."""
        names = self.table["trained"].unique()
        return self.table.pivot_table(index="trained", columns="tested", values="accuracy").loc[names, names]

    @property
    def _off_diagonal(self) -> pd.DataFrame:
        return self.table[self.table["trained"] != self.table["tested"]]

    def _decide_verdict(self) -> Verdict:
        # The claim is that every transfer exceeds chance, which needs no adjustment.
        verdicts = [decide_chance_comparison(row) for _, row in self._off_diagonal.iterrows()]
        if failure_count := sum(verdict.label == NO_CLEAR_EFFECT for verdict in verdicts):
            reason = f"{failure_count} of {len(verdicts)} transfers between sets do not clearly exceed chance"
            return Verdict(NO_CLEAR_EFFECT, reason)
        for verdict in verdicts:
            if verdict.label == CANNOT_TELL:
                return Verdict(CANNOT_TELL, f"in at least one transfer, {verdict.reason}")
        return Verdict(EFFECT, f"all {len(verdicts)} transfers between sets exceed chance")

    def _get_main_score(self) -> tuple[str, float, str]:
        return "the mean accuracy on other sets", self._off_diagonal["accuracy"].mean(), ".1%"

    def _format_evidence(self) -> str:
        transfers = self._off_diagonal
        worst = transfers.loc[transfers["accuracy"].idxmin()]
        text = (
            f"At {self.provenance['site']}, probes average {self.table['accuracy'].drop(transfers.index).mean():.1%} "
            f"on the value of {self.provenance['by']!r} that they were trained on, and "
            f"{transfers['accuracy'].mean():.1%} on the others. "
            f"The worst transfer, from {worst['trained']} to {worst['tested']}, scores {format_test_set(worst)}."
        )
        if "is_reversed" in transfers and (count := transfers["is_reversed"].sum()):
            text += f" After adjustment, {count} of {len(transfers)} transfers have an AUROC below 0.5."
        return text

    def _plot_run(self, ax: UserAxes) -> Figure:
        names = list(self.matrix.index)
        figure, (axes,) = draw.create_figure(ax=ax, width=3 + 0.9 * len(names), height=1.8 + 0.7 * len(names))
        image = axes.imshow(100 * self.matrix, cmap="Blues", vmin=0, vmax=100, aspect="auto")
        axes.figure.colorbar(image, ax=axes, label="Test accuracy (%)")
        cell_inches = axes.bbox.width / figure.dpi / len(names)
        cells = zip(np.ndindex(len(names), len(names)), self.table.itertuples(), strict=True)
        for (y, x), row in cells if cell_inches >= _MIN_VALUE_INCHES else ():
            interval = (
                ""
                if pd.isna(row.ci_low) or cell_inches < _MIN_INTERVAL_INCHES
                else f"\n{100 * row.ci_low:.0f} to {100 * row.ci_high:.0f}"
            )
            color = "white" if row.accuracy > 0.6 else "black"
            axes.annotate(
                f"{row.accuracy:.0%}{interval}", (x, y), ha="center", va="center", fontsize="small", color=color
            )
        draw.set_tick_labels(axes, "x", names, may_rotate=True)
        draw.set_tick_labels(axes, "y", names)
        axes.set(xlabel="Tested on", ylabel="Trained on")
        return figure


@repeat_over_seeds
def transfer_matrix(
    acts: Activations,
    site: str,
    by: str,
    *,
    probe: BaseEstimator | None = None,
    split_by: str | None = None,
    seed: Seeds = 0,
    progress: bool = False,
) -> TransferMatrix:
    """Fit a probe on the rows of each value of a column, and test it on the rows of every value.

    All sets share one split of the groups, so no probe is tested on a group that any probe was trained on.

    Args:
        acts: Labeled activations.
        site: The site to probe.
        by: The column of `acts.rows` whose values define the sets. It must have 2 to 30 values.
        probe: The classifier to copy for each set, which may be scikit-learn's. By default, a `LinearProbe` whose
            penalty is selected on dev.
        split_by: Another column, whose values are held out instead of groups.
        seed: The random seed of the splits and the control labels. A list repeats the experiment, and adds a `seed`
            column to every table.
        progress: Show a progress bar.

    Returns:
        A result whose `table` has one row for each pair of sets: trained, tested, rows, the test scores of
        `probe_sweep`, and converged.

    Raises:
        ValueError: If `by` is not a column, equals `split_by` or has too few or too many values, or a set has one
            class or too few groups.
    """
    seed = as_seed(seed)
    probe = as_classifier(probe, LinearProbe(C=DEFAULT_PENALTIES), seed)
    split = split_train_test(acts, None, seed, split_by=split_by, sites=site, single_site=True)
    column = find_column(by, acts.rows.columns)
    if split_by is not None and find_column(split_by, acts.rows.columns) == column:
        raise ValueError(f"by and split_by must differ, because each set needs training and test rows, got {by!r}.")
    require_no_missing(acts.rows[column], by)
    set_indices, names = pd.factorize(acts.rows[column].astype(str))
    if not 2 <= len(names) <= _MAX_SETS:
        raise ValueError(f"by must name a column with 2 to {_MAX_SETS} values, but {by!r} has {len(names)}.")

    def select_set(subset: RowSubset, name: str) -> RowSubset:
        return subset.select(set_indices[subset.index] == names.get_loc(name))

    test_sets = {name: select_set(split.test, name) for name in names}
    tasks = {}
    for name in names:
        try:
            tasks[name] = ProbingTask(select_set(split.fit, name), None, split.seed)
            if not len(test_sets[name]):
                raise ValueError("None of its groups is in the test split.")
        except ValueError as error:
            raise ValueError(f"The set {name!r} has too few groups or classes. {error}") from None

    pairs = [task.fit(probe, split.site) for task in tqdm(tasks.values(), "Probing", unit="set", disable=not progress)]
    tables = []
    examples = []
    for tested, rows in test_sets.items():
        x = rows[split.site]
        scores = RowScores.stack(
            [*score_tasks([task], [pair], x, rows) for task, pair in zip(tasks.values(), pairs, strict=True)]
        )
        cells = pd.DataFrame({"trained": names, "tested": tested, "rows": len(rows)})
        score_table = build_score_table(scores, rows, len(names) ** 2)
        tables.append(cells.join(score_table).assign(converged=[pair.task.converged_ for pair in pairs]))
        examples.append(
            rows.build_examples_table("trained", list(tasks), right=scores.is_correct).assign(tested=tested)
        )

    def stack_by_training_set(parts: list[pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(parts).sort_values("trained", key=names.get_indexer, kind="stable", ignore_index=True)

    control = describe_control(split.fit, split.test)
    return TransferMatrix(
        table=stack_by_training_set(tables),
        examples=stack_by_training_set(examples),
        provenance=split.build_provenance()
        | {"site": split.site, "by": by, "probe": probe.describe(), "control": control},
    )
