"""Minimum description length: the code length of the labels, given the activations."""

from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from torch import Tensor
lazy from matplotlib.figure import Figure

from tl_probing.artifacts.provenance import get_library_versions
from tl_probing.data.activation_tensor import get_provenance
from tl_probing.data.arguments import as_seed, require_choice
from tl_probing.data.labels import bin_values, encode_classes
from tl_probing.experiments.controls import shuffle_labels
from tl_probing.experiments.probing.card import format_bins
from tl_probing.experiments.probing.comparisons import decide_comparisons, get_bounds
from tl_probing.experiments.probing.seeds import ProbingResult, Seeds, repeat_over_seeds
from tl_probing.numerics.rows import as_rows
from tl_probing.probes.coding.online import compute_online_code
from tl_probing.probes.coding.variational import compute_variational_code
from tl_probing.probes.estimator import get_row_groups
from tl_probing.probes.linear import DEFAULT_PENALTIES, LinearProbe
from tl_probing.probes.scores import compute_surprisal
from tl_probing.probes.sklearn_probe import as_classifier, is_regression_probe
from tl_probing.results.intervals import build_interval_columns, compute_ratio_interval
from tl_probing.results.result import format_estimate
from tl_probing.results.verdicts import CANNOT_TELL, Verdict
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend

CodeName = Literal["online", "variational"]


@dataclass(eq=False, repr=False)
class DescriptionLength(ProbingResult, kind="description length"):
    """The labels' length in bits under a probe, and their compression against a uniform code.

    With several seeds, `compression` and the lengths are their means.

    Attributes:
        curve: The online code's bits per row by block, or the variational code's data and model bits by training step.
    """

    title = "What is its description length?"
    _verdict_column = "saving"

    curve: pd.DataFrame

    @property
    def compression(self) -> float:
        """The length of a uniform code, divided by `bits`."""
        return float(self.table["compression"].mean())

    @property
    def bits(self) -> float:
        """The total code length."""
        return float(self.table["bits"].mean())

    @property
    def model_bits(self) -> float:
        """`bits` minus `data_bits`: for the variational code, the probe's KL divergence from its prior."""
        return float(self.table["model_bits"].mean())

    @property
    def data_bits(self) -> float:
        """The labels' code length under a probe that was fitted on all rows."""
        return float(self.table["data_bits"].mean())

    def _decide_verdict(self) -> Verdict:
        row = self.table.iloc[0]
        bounds = {"the label frequencies": get_bounds(row, "saving")}
        if "saving_over_shuffled" in row:
            if decide_comparisons(bounds).is_effect and row["saving_over_shuffled"] < row["saving"] / 2:
                # One shuffle cannot show how much the cost of memorizing varies between labelings.
                return Verdict(CANNOT_TELL, "shuffled labels save more than half as many bits, so use the online code")
            bounds["shuffled labels"] = get_bounds(row, "saving_over_shuffled")
        return decide_comparisons(bounds)

    def _get_main_score(self) -> tuple[str, float, str]:
        return "compression", self.compression, ".2f"

    def _format_evidence(self) -> str:
        row = self.table.iloc[0]
        return (
            f"The {self.provenance['code']} code takes {self.bits:,.0f} bits, {self.model_bits:,.0f} of them for the "
            f"probe: a compression of {format_estimate(self.compression, row['ci_low'], row['ci_high'], '.2f')}, "
            f"against {row['frequency_compression']:.2f} from the labels' frequencies alone."
            + (
                f" For shuffled labels it is {row['shuffled_compression']:.2f}."
                if "shuffled_compression" in row
                else ""
            )
            + format_bins(self.provenance)
            + ("" if row["converged"] else " Some probes did not converge.")
        )

    def _average_runs(self) -> Self:
        curves = pd.concat([run.curve for run in self.runs]).groupby(level=0).mean()
        return replace(super()._average_runs(), curve=curves)

    def _plot_run(self, ax: UserAxes) -> Figure:
        figure, (axes,) = draw.create_figure(ax=ax)
        row = self.table.iloc[0]
        curve = self.curve
        row_count = len(self.examples)
        if "step" in curve:
            bits_per_row = curve[["data_bits", "model_bits"]].to_numpy().T / row_count
            axes.stackplot(
                curve["step"], bits_per_row, colors=[draw.get_color(0), draw.get_color(4)], labels=["Data", "Probe"]
            )
            axes.set_xlabel("Training step")
        else:
            axes.plot(curve["rows_sent"], curve["bits_per_row"], "o-", color=draw.get_color(0), label="Each block")
            draw.set_log_axis(axes, "Rows encoded")
        uniform = row["uniform_bits"] / row_count
        axes.axhline(uniform, color=draw.GRAY, linestyle=":", label="Uniform code")
        axes.axhline(
            uniform / row["frequency_compression"], color=draw.get_color(1), linestyle="--", label="Frequencies"
        )
        axes.set(ylabel="Bits per label", ylim=(0, None))
        add_legend(axes)
        return figure


@repeat_over_seeds
def mdl(
    x: Tensor | ArrayLike,
    y: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    probe: BaseEstimator | None = None,
    code: CodeName = "online",
    seed: Seeds = 0,
) -> DescriptionLength:
    """Compute the description length of labels, given activations (Voita and Titov 2020).

    Unlike accuracy, it includes the cost of learning the probe, so memorization does not shorten it.

    Args:
        x: Activations of shape `[row, d]`.
        y: One class label for each row. With a regressor, a number, encoded as one of at most 16 quantile bins.
        groups: One group for each row; a group is encoded in one block, and is one unit of the intervals and of the
            shuffled control. By default, the groups that `acts[site]` carries.
        probe: A `Probe` or, for the online code, any scikit-learn classifier or regressor. By default, a `LinearProbe`
            with whichever of four penalties gives the shortest code.
        code: "online" or "variational".
        seed: The random seed of the row order, the variational training and the shuffle. A list repeats the
            experiment, and adds a `seed` column to every table.

    Returns:
        A result whose `table` has one row: compression, ci_low, ci_high, frequency_compression, bits, model_bits,
        data_bits, uniform_bits, converged, and saving (the bits per row saved over the label frequencies) with its
        bounds. The variational code adds shuffled_compression and saving_over_shuffled.

    Raises:
        ValueError: If `code` is unknown, `y` or `groups` has another row count than `x`, or there are too few classes
            or groups.
    """
    require_code(code)
    seed = as_seed(seed)
    is_binned = is_regression_probe(probe)
    probe = as_classifier(probe, LinearProbe(C=DEFAULT_PENALTIES), seed, allow_regressor=True)
    rows = as_rows(x)
    classes, codes = bin_values(y, len(rows)) if is_binned else encode_classes(y, len(rows))
    row_groups = get_row_groups(x, groups, len(rows))
    uniform_row_bits = np.log2(len(classes))
    controls = {"frequency_compression": uniform_row_bits / compute_surprisal(codes).mean()}
    reference_bits = {"saving": compute_surprisal(codes)}
    if code == "online":
        length = compute_online_code(probe, rows, codes, row_groups, seed)
    else:
        length = compute_variational_code(probe, rows, codes, seed)
        # The prior assigns no cost to selecting a few of many dimensions, so even noise compresses slightly.
        (shuffled_codes,) = shuffle_labels(codes, [row_groups], np.random.default_rng(seed))
        shuffled_length = compute_variational_code(probe, rows, shuffled_codes, seed)
        controls["shuffled_compression"] = uniform_row_bits / shuffled_length.row_bits.mean()
        reference_bits["saving_over_shuffled"] = shuffled_length.row_bits

    bits = length.row_bits.sum()
    (low,), (high,) = compute_ratio_interval(
        np.full((1, len(rows)), uniform_row_bits), length.row_bits[None], row_groups
    )
    savings = {name: (reference - length.row_bits)[None] for name, reference in reference_bits.items()}
    scores = {
        "compression": uniform_row_bits * len(rows) / bits,
        "ci_low": np.maximum(low, 0),
        "ci_high": high,
        **controls,
        "bits": bits,
        "model_bits": bits - length.data_bits,
        "data_bits": length.data_bits,
        "uniform_bits": uniform_row_bits * len(rows),
        **{name: column.item() for name, column in build_interval_columns(savings, row_groups).items()},
        **length.settings,
        "converged": length.converged,
    }
    examples = pd.DataFrame({"label": classes[codes], "group": row_groups, "bits": length.row_bits})
    settings = {"code": code, "probe": probe.describe(), "seed": seed, "versions": get_library_versions()}
    settings |= {"bins": len(classes)} if is_binned else {}
    return DescriptionLength(pd.DataFrame([scores]), examples, get_provenance(x) | settings, length.curve)


def require_code(code: object, name: str = "code") -> None:
    require_choice(name, code, get_args(CodeName))
