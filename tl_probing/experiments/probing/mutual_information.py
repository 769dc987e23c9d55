"""A lower bound on the mutual information between activations and labels."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from torch import Tensor
lazy from matplotlib.figure import Figure

from tl_probing.artifacts.provenance import get_library_versions
from tl_probing.data.activation_tensor import get_provenance
from tl_probing.data.arguments import as_seed
from tl_probing.data.labels import bin_values, encode_classes
from tl_probing.experiments.probing.card import format_bins
from tl_probing.experiments.probing.comparisons import decide_comparisons
from tl_probing.experiments.probing.seeds import ProbingResult, Seeds, repeat_over_seeds
from tl_probing.experiments.splitting import select_test_rows
from tl_probing.numerics.rows import as_rows
from tl_probing.probes.estimator import get_row_groups
from tl_probing.probes.linear import DEFAULT_PENALTIES, LinearProbe
from tl_probing.probes.probe import select_dev_rows
from tl_probing.probes.scores import compute_information_bound, compute_surprisal
from tl_probing.probes.sklearn_probe import as_classifier, is_regression_probe
from tl_probing.results.intervals import build_interval_columns
from tl_probing.results.result import format_estimate
from tl_probing.results.verdicts import Verdict
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend


@dataclass(eq=False, repr=False)
class MutualInformation(ProbingResult, kind="mutual information"):
    """In bits: the "bound" and, given a control representation, the "control bound" and the "gain" over it."""

    title = "How much information about the label does it hold?"

    @property
    def bits(self) -> float:
        """The lower bound on the mutual information. Seeds are averaged."""
        return self._get_mean_bits("bound")

    @property
    def gain(self) -> float:
        """The control's cross-entropy minus that of the activations. A difference of two bounds is not a bound."""
        if len(self._first_run.table) == 1:
            raise ValueError("A gain needs a control representation: pass control= to mutual_information.")
        return self._get_mean_bits("gain")

    def _get_mean_bits(self, quantity: str) -> float:
        return float(self.table.loc[self.table["quantity"] == quantity, "bits"].mean())

    def _decide_verdict(self) -> Verdict:
        names = {"bound": "the label frequencies", "gain": "the control representation"}
        rows = self.table[self.table["quantity"].isin(names)].itertuples()
        return decide_comparisons({names[row.quantity]: (row.ci_low, row.ci_high) for row in rows})

    def _get_main_score(self) -> tuple[str, float, str]:
        return "the bound in bits", self.bits, ".2f"

    def _format_evidence(self) -> str:
        estimates = [format_estimate(row.bits, row.ci_low, row.ci_high, ".2f") for row in self.table.itertuples()]
        text = f"The activations hold at least {estimates[0]} of the label's {self.table['entropy'][0]:.2f} bits."
        if len(estimates) > 1:
            text += f" The gain over the control, which is not a bound, is {estimates[-1]}."
        return text + format_bins(self.provenance)

    def _plot_run(self, ax: UserAxes) -> Figure:
        figure, (axes,) = draw.create_figure(ax=ax, width=7, height=2.2)
        draw.plot_bars(
            axes,
            (name[0].upper() + name[1:] for name in self.table["quantity"]),
            self.table[["bits", "ci_low", "ci_high"]],
        )
        axes.axvline(
            self.table["entropy"][0], color=draw.get_foreground_color(), linestyle="--", label="The label's entropy"
        )
        axes.set_xlabel("Bits")
        add_legend(axes)
        return figure


@repeat_over_seeds
def mutual_information(
    x: Tensor | ArrayLike,
    y: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    control: Tensor | ArrayLike | None = None,
    probe: BaseEstimator | None = None,
    seed: Seeds = 0,
) -> MutualInformation:
    """Bound the mutual information between activations and labels from below (Pimentel et al. 2020).

    The bound is the labels' entropy minus a probe's cross-entropy, on a held-out fifth of the groups.

    Args:
        x: Activations of shape `[row, d]`.
        y: One class label for each row. With a regressor, a number: the bound is then for its quantile bin, of at
            most 16, and so holds for the number too.
        groups: One group for each row; a group is held out whole. By default, the groups that `acts[site]` carries.
        control: Another representation of the same rows, such as their embeddings.
        probe: A `Probe`, or any scikit-learn classifier or regressor. By default, a `LinearProbe` with the penalty
            of the lowest dev log-loss. A better probe tightens the bound.
        seed: The random seed of the splits. A list repeats the experiment, and adds a `seed` column to every table.

    Returns:
        A result whose `table` has the columns quantity, bits, ci_low, ci_high and entropy.

    Raises:
        ValueError: If `y`, `groups` or `control` has another row count than `x`, or there are too few classes or
            groups.
    """
    seed = as_seed(seed)
    is_binned = is_regression_probe(probe)
    probe = as_classifier(probe, LinearProbe(C=DEFAULT_PENALTIES, choose_by="log_loss"), seed, allow_regressor=True)
    matrices = {"bound": as_rows(x)}
    row_count = len(matrices["bound"])
    if control is not None:
        matrices["control bound"] = as_rows(control)
        if (control_count := len(matrices["control bound"])) != row_count:
            raise ValueError(f"control must have the {row_count} rows of x, got {control_count}.")
    classes, codes = bin_values(y, row_count) if is_binned else encode_classes(y, row_count)
    row_groups = get_row_groups(x, groups, row_count)
    is_test = select_test_rows(row_groups, codes, seed)
    present, train_codes = encode_classes(codes[~is_test], int((~is_test).sum()))
    train_classes = classes[present]
    dev_folds = select_dev_rows(train_codes, row_groups[~is_test], seed)
    test_labels = classes[codes[is_test]]

    bits = {}
    for quantity, matrix in matrices.items():
        (fitted,) = probe.fit_copies(matrix[~is_test], train_classes, [train_codes], dev_folds)
        log_probabilities = fitted.predict_log_proba(matrix[is_test])
        bits[quantity] = compute_information_bound(log_probabilities, train_classes, test_labels, len(train_codes))
    if control is not None:
        bits["gain"] = bits["bound"] - bits["control bound"]
    values = {("bits", "ci_low", "ci_high"): np.array(list(bits.values()))}
    table = pd.DataFrame({"quantity": list(bits), **build_interval_columns(values, row_groups[is_test])})
    table["entropy"] = compute_surprisal(codes[is_test]).mean()
    examples = pd.DataFrame({"row": np.flatnonzero(is_test), "label": test_labels, **bits})
    provenance = get_provenance(x) | {"probe": probe.describe(), "seed": seed, "versions": get_library_versions()}
    return MutualInformation(table, examples, provenance | ({"bins": len(classes)} if is_binned else {}))
