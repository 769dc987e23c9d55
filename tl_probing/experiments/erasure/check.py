"""Evaluating an eraser with a retrained probe, on rows that the eraser was not fitted on."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import PercentFormatter

from tl_probing.activations.activations import Activations
from tl_probing.data.arguments import as_seed
from tl_probing.erasers.eraser import Eraser
from tl_probing.experiments.erasure.methods import Method, as_erasure_method, erase_for_probing
from tl_probing.experiments.interventions.controlled.comparison import OUTDATED_RESULT
from tl_probing.experiments.site_loop import map_sites
from tl_probing.experiments.splitting import RowSubset, split_train_test
from tl_probing.probes.linear import DEFAULT_PENALTIES, LinearProbe
from tl_probing.probes.majority import compute_chance_accuracy, find_majority_label
from tl_probing.results.intervals import build_interval_columns, compute_accuracy_gap_interval, get_estimate_columns
from tl_probing.results.result import Result, format_estimate
from tl_probing.results.verdicts import CANNOT_TELL, Verdict, decide_verdict
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.legends import add_legend

_CONDITIONS = ("intact", "erased", "shuffled-label eraser")


@dataclass(eq=False, repr=False)
class ErasureCheck(Result, kind="erasure check"):
    """The result of `check_erasure`: a linear probe's test accuracy on intact, erased and control-erased rows.

    `gain` is a condition's accuracy minus the majority baseline, and `excess` its accuracy minus that on erased rows.
    Each has a paired 95% interval.

    Attributes:
        site: The site of the rows.
        eraser: The evaluated eraser, ready for `.at(site, pos=...)`.
    """

    title = "Can it be erased?"

    site: str
    eraser: Eraser

    def summary(self) -> str:
        """Summarize the result.

        Returns:
            Whether the erasure lowers the accuracy, the three accuracies, and whether the label is still decodable.
        """
        intact, erased, control = (self.table.set_index("condition").loc[name] for name in _CONDITIONS)
        verdict = decide_check_verdict(self.table)
        is_decodable = (
            verdict.label != CANNOT_TELL and decide_verdict(erased["gain_low"], erased["gain_high"]).is_effect
        )
        # A report's conclusions show only the opening sentence.
        qualifier = ", although the erasure is incomplete" if is_decodable and verdict.is_effect else ""
        text = (
            f"{verdict.format_opening(f'on the accuracy of a linear probe{qualifier}')} "
            f"After {self.eraser.method} at {self.site} (rank {self.eraser.rank}), a retrained probe scores "
            f"{format_estimate(erased['accuracy'], erased['ci_low'], erased['ci_high'], '.1%')} on test rows, against "
            f"{intact['accuracy']:.1%} before and {control['accuracy']:.1%} after an eraser fitted to shuffled "
            f"labels. The majority baseline is {erased['majority']:.1%}."
        )
        if verdict.label == CANNOT_TELL:
            return text
        if is_decodable:
            return f"{text} The label is still partly linearly decodable; more training rows would remove more of it."
        return f"{text} The probe is not clearly better than that baseline."

    def plot(self, ax: draw.UserAxes = None) -> Figure:
        """Plot the accuracy in each condition against the majority baseline.

        Args:
            ax: One axes to draw on. By default, a new figure.

        Returns:
            A matplotlib figure.
        """
        table = self.table
        figure, (axes,) = draw.create_figure(ax=ax, width=5, height=2.4)
        draw.plot_bars(axes, ["Intact", "Erased", "Shuffled labels"], table[["accuracy", "ci_low", "ci_high"]])
        axes.axvline(
            table["majority"].iloc[0], color=draw.get_foreground_color(), linestyle="--", label="Majority baseline"
        )
        axes.set(xlabel="Retrained probe's accuracy", xlim=(0, 1))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        add_legend(axes)
        return figure


def decide_check_verdict(table: pd.DataFrame) -> Verdict:
    """Decide whether the erasure lowers a probe's accuracy below both the intact rows' and the control's."""
    if "gain" not in table:
        return OUTDATED_RESULT
    intact, _, control = (table.set_index("condition").loc[name] for name in _CONDITIONS)
    weaker = intact if intact["excess_low"] < control["excess_low"] else control
    verdict = decide_verdict(weaker["excess_low"], weaker["excess_high"])
    if verdict.label == CANNOT_TELL:
        return verdict
    if not decide_verdict(intact["gain_low"], intact["gain_high"]).is_effect:
        return Verdict(CANNOT_TELL, "even before erasure the probe does not clearly exceed the majority baseline")
    reference = "the intact rows" if weaker is intact else "the shuffled-label eraser"
    return Verdict(verdict.label, f"for the drop relative to {reference}, {verdict.reason}")


def build_accuracy_table(
    is_correct: Bool[np.ndarray, "condition row"], labels: np.ndarray, groups: Int[np.ndarray, " row"]
) -> pd.DataFrame:
    """Return each condition's accuracy, and its paired differences from the majority baseline and the erased rows."""
    columns = build_interval_columns({("accuracy", "ci_low", "ci_high"): is_correct}, groups, is_proportion=True)
    table = pd.DataFrame({"condition": _CONDITIONS, **columns, "majority": compute_chance_accuracy(labels)})
    references = {"gain": labels == find_majority_label(labels), "excess": is_correct[_CONDITIONS.index("erased")]}
    for name, reference in references.items():
        gaps = is_correct.astype(float) - reference
        estimates = (gaps.mean(axis=1), *compute_accuracy_gap_interval(gaps, groups))
        table[get_estimate_columns(name)] = np.column_stack(estimates)
    table.loc[table["condition"] == "erased", get_estimate_columns("excess")] = np.nan
    return table


def check_erasure(
    acts: Activations,
    site: str,
    test: Activations | None = None,
    *,
    method: Method = "leace",
    split_by: str | None = None,
    seed: int = 0,
    allow_overlap: bool = False,
) -> ErasureCheck:
    """Fit an eraser on half of the training groups and a probe on the other half, and score the probe on test rows.

    On an eraser's training rows a linear probe is at chance by construction, so those rows cannot evaluate it.

    Args:
        acts: Labeled activations.
        site: One site of `acts`.
        test: Test activations. By default the test rows of `probe_sweep` with the same arguments.
        method: "leace", "inlp", "mean_projection", or a function `(rows, labels) -> Eraser`.
        split_by: A column of `acts.rows` whose values are held out instead of groups. With `test`, its values are
            divided between the eraser's and the probe's training rows.
        seed: Seeds the splits and the label shuffle.
        allow_overlap: Keep the training rows that share a text or a group with `test`.

    Returns:
        A result whose table has the columns condition, accuracy, ci_low, ci_high, majority, gain, excess, rank,
        C and converged.

    Raises:
        ValueError: If `site` matches several sites, or the rows have no labels.
        TypeError: If a `method` function does not return an `Eraser`.
    """
    erasure_method = as_erasure_method(method)
    seed = as_seed(seed)
    split = split_train_test(acts, test, seed, allow_overlap, split_by=split_by, sites=site, single_site=True)
    site = split.site
    eraser_subset, probe_subset = replace(split.fit, split_by=None if test is None else split_by).split([1, 1], seed)

    def fit_site(site: str, subsets: list[RowSubset]) -> tuple[Eraser, Eraser, list[LinearProbe], list[np.ndarray]]:
        eraser_subset, probe_subset, test_subset = subsets
        eraser_rows = eraser_subset[site]
        eraser = erasure_method.fit(eraser_rows, eraser_subset.labels, seed)
        control = erasure_method.fit_shuffled(eraser, eraser_rows, eraser_subset, seed, np.random.default_rng(seed))
        intact = [probe_subset[site], test_subset[site]]
        fold_count = min(3, probe_subset.get_counts()["groups"])
        probes, predicted = [], []
        for probe_rows, test_rows in (intact, erase_for_probing(eraser, *intact), erase_for_probing(control, *intact)):
            probe = LinearProbe(C=DEFAULT_PENALTIES, cv=fold_count, seed=seed).fit(probe_rows, probe_subset.labels)
            probes.append(probe)
            predicted.append(probe.predict(test_rows))
        return eraser, control, probes, predicted

    ((eraser, control, probes, predicted),) = map_sites(
        fit_site,
        [site],
        [eraser_subset, probe_subset, split.test],
        settings={"method": erasure_method, "seed": seed},
        description="Erasing and probing",
        progress=False,
    )
    is_correct = np.array(predicted) == split.test.labels
    table = build_accuracy_table(is_correct, split.test.labels, split.test.groups).assign(
        rank=[0, eraser.rank, control.rank],
        C=[probe.C_ for probe in probes],
        converged=[probe.converged_ for probe in probes],
    )
    examples = split.test.build_examples_table(
        "condition", _CONDITIONS, predicted=np.array(predicted), right=is_correct
    )
    provenance = split.build_provenance()
    provenance["site"] = site
    provenance["split"] |= {"eraser_fit": eraser_subset.get_counts(), "probe_fit": probe_subset.get_counts()}
    return ErasureCheck(table, examples, provenance, site, eraser)
