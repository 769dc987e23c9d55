"""Whether a label is linear, nonlinear or absent at each site, from a linear and an MLP probe."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor
lazy from matplotlib.figure import Figure

from tl_probing.activations.activations import Activations
from tl_probing.data.arguments import as_seed, require_choice
from tl_probing.experiments.probing.baselines import BASELINE_NAMES
from tl_probing.experiments.probing.comparisons import build_gap_columns, is_underpowered
from tl_probing.experiments.probing.result import ProbeSweep
from tl_probing.experiments.probing.seeds import ProbingResult, Seeds, repeat_over_seeds
from tl_probing.experiments.probing.sweep import probe_sweep
from tl_probing.experiments.splitting import split_train_test
from tl_probing.lens.hook_points.sites import Sites, match_sites
from tl_probing.lens.models.interface import Model
from tl_probing.probes.affine import AffineProbe
from tl_probing.probes.linear import DEFAULT_PENALTIES, LinearProbe
from tl_probing.probes.mlp import MLPProbe, as_mlp_probe
from tl_probing.results.result import format_estimate
from tl_probing.results.verdicts import CANNOT_TELL, EFFECT, NO_CLEAR_EFFECT, Verdict
lazy from tl_probing.experiments.probing.plots import plot_probe_comparison
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend

# Each site verdict's label under the common verdict rule, and its reason.
_VERDICTS = {
    "linear": Verdict(EFFECT, "the linear probe exceeds the baseline, and the MLP does not clearly double that gain"),
    "MLP failed to train": Verdict(EFFECT, "the linear probe exceeds the baseline, and the MLP is clearly worse"),
    "nonlinear": Verdict(
        EFFECT,
        "only the MLP decodes most of the label, so no single direction encodes it, and linear steering would not "
        "change it",
    ),
    "not found": Verdict(NO_CLEAR_EFFECT, "neither probe clearly exceeds the baseline"),
    CANNOT_TELL: Verdict(CANNOT_TELL, "the test groups are too few to compare the probes and the baseline"),
}
_DIRECTION_VERDICTS = ("linear", "MLP failed to train")


@dataclass(eq=False, repr=False)
class Diagnosis(ProbingResult, kind="diagnosis"):
    """Each site's `verdict`, and the paired `gap` of the MLP's accuracy over the linear probe's.

    Attributes:
        linear: The sweep of the linear probe.
        mlp: The sweep of the MLP, on the same split.
    """

    title = "Is it linear?"
    _verdict_column = "is_mlp_better"

    linear: ProbeSweep
    mlp: ProbeSweep

    def direction(self, site: str | None = None, label: Any = None) -> Float[Tensor, " d"]:
        """Return the linear probe's direction, if the verdict of every seed supports steering along it.

        Args:
            site: The probe's site. By default, the linear sweep's best site.
            label: The class that the direction points toward. With two classes, the default is the second.

        Returns:
            A unit vector in the activations' space.

        Raises:
            ValueError: If the verdict at `site` is "nonlinear", "not found" or "cannot tell".
        """
        (site,) = match_sites(site or self.linear.best_site, list(self.linear.probes))
        for verdict in self.table.loc[self.table["site"] == site, "verdict"]:
            if verdict not in _DIRECTION_VERDICTS:
                raise ValueError(f"There is no reliable steering direction at {site}: {_VERDICTS[verdict].reason}.")
        probe = self.linear.probes[site]
        assert isinstance(probe, AffineProbe)
        return probe.direction(label)

    @property
    def verdict(self) -> Verdict:
        """The conclusion at the site with the best dev accuracy. It is "cannot tell" if the seeds disagree."""
        site_verdicts = sorted({run._get_best_row()["verdict"] for run in self.runs})
        if "nonlinear" in site_verdicts and len(site_verdicts) > 1:
            return Verdict(CANNOT_TELL, f"the {len(self.runs)} seeds disagree ({', '.join(site_verdicts)})")
        return super().verdict

    def _get_best_row(self) -> pd.Series:
        """Return the table row of the site at which either probe has the highest dev accuracy."""
        sweep = max(self.linear, self.mlp, key=lambda sweep: sweep.best["dev_accuracy"])
        return self.table.set_index("site").loc[sweep.best_site]

    def _decide_verdict(self) -> Verdict:
        row = self._get_best_row()
        verdict = _VERDICTS[row["verdict"]]
        name = f' ("{row["verdict"]}")' if row["verdict"] != CANNOT_TELL else ""
        return Verdict(verdict.label, f"at {row.name}, selected on dev, {verdict.reason}{name}")

    def _get_main_score(self) -> tuple[str, float, str]:
        return "the MLP's gain in accuracy over the linear probe", self._get_best_row()["gap"], "+.1%"

    def _format_evidence(self) -> str:
        verdicts = self.table["verdict"]
        counts = ", ".join(f'"{verdict}" at {count}' for verdict, count in verdicts.value_counts().items())
        row = self._get_best_row()
        gap, low, high = 100 * row[["gap", "gap_low", "gap_high"]]
        assert self.linear.baselines is not None
        baseline_accuracy = self.linear.baselines.set_index("site").loc[row.name, "accuracy"]
        text = (
            f"The MLP scores {row['mlp_accuracy']:.1%}, the linear probe {row['linear_accuracy']:.1%}, and the "
            f"{self.provenance['baseline']} baseline {baseline_accuracy:.1%}. The MLP's gain over the linear probe is "
            f"{format_estimate(gap, low, high, '+.1f')} points. Selectivity is "
            f"{100 * row['mlp_selectivity']:.1f} points for the MLP and {100 * row['linear_selectivity']:.1f} for the "
            "linear probe."
        )
        if len(verdicts) > 1:
            text += f" Of the {len(verdicts)} sites, the verdict is {counts}."
        return text + (" Do not steer linearly at a nonlinear site." if (verdicts == "nonlinear").any() else "")

    def _plot_run(self, ax: UserAxes) -> Figure:
        sites = list(self.table["site"])
        x = draw.get_site_coordinates(sites)
        figure, all_axes = plot_probe_comparison(
            [
                ("Linear", x, self.linear.table, draw.get_color(0), "o"),
                ("MLP", x, self.mlp.table, draw.get_color(5), "s"),
            ],
            ax,
        )
        for axes in all_axes:
            draw.set_site_axis(axes, sites)
        accuracy_axes = all_axes[0]
        for sweep, linestyle, family in ((self.linear, "--", "Linear"), (self.mlp, ":", "MLP")):
            label = f"{family}, {self.provenance['baseline']}"
            assert sweep.baselines is not None
            accuracy = sweep.baselines["accuracy"]
            accuracy_axes.plot(x, accuracy, color=draw.GRAY, linestyle=linestyle, marker="_", label=label)
        add_legend(accuracy_axes)
        return figure


@repeat_over_seeds
def diagnose(
    acts: Activations,
    test: Activations | None = None,
    *,
    mlp: MLPProbe | None = None,
    baseline: str = "majority",
    model: Model | None = None,
    sites: Sites | None = None,
    split_by: str | None = None,
    seed: Seeds = 0,
    allow_overlap: bool = False,
    progress: bool = False,
) -> Diagnosis:
    """Sweep a linear and an MLP probe, and classify each site by which of them exceed a baseline.

    Every comparison is a paired interval, adjusted for the number of sites. The verdict is "nonlinear" if the MLP
    exceeds the baseline and the linear probe, unless the linear probe exceeds the baseline by at least that gap.
    Otherwise, if the linear probe exceeds the baseline, it is "linear", or "MLP failed to train" if the MLP does not
    and is below the linear probe. If neither probe exceeds the baseline, it is "not found". It is "cannot tell" if the
    MLP exceeds only the baseline, or if a probe halves the baseline's error rate without clearly exceeding it.

    Args:
        acts: Labeled activations.
        test: Separate test rows. By default, a fifth of the groups is held out.
        mlp: The MLP to copy at each site. By default, `MLPProbe()`.
        baseline: The name of one baseline of `probe_sweep`.
        model: The model of `acts`, for a baseline that extracts activations again.
        sites: The sites to probe. By default, all sites of `acts`.
        split_by: A column of `acts.rows` whose values are held out instead of groups.
        seed: The random seed of the splits, the default MLP and the control labels. A list repeats the
            experiment, and adds a `seed` column to every table.
        allow_overlap: Keep training rows that share a text or a named group with `test`.
        progress: Show a progress bar.

    Returns:
        A result whose `table` has one row for each site: site, verdict, gap, gap_low, gap_high, is_mlp_better,
        is_mlp_worse, and accuracy, selectivity, above_baseline, above_baseline_low and is_above_baseline with the
        prefixes `linear_` and `mlp_`.

    Raises:
        TypeError: If `mlp` is not an `MLPProbe`.
        ValueError: If `baseline` is unknown or cannot be computed, or there are fewer than 2 test groups.
    """
    seed = as_seed(seed)
    mlp = as_mlp_probe(mlp, MLPProbe(seed=seed))
    require_choice("baseline", baseline, BASELINE_NAMES)
    split_options: dict[str, Any] = {"seed": seed, "allow_overlap": allow_overlap, "split_by": split_by, "sites": sites}
    test_rows = split_train_test(acts, test, **split_options).test
    if (group_count := test_rows.get_counts()["groups"]) < 2:
        raise ValueError(f"A verdict needs intervals, and so at least 2 groups of test rows, got {group_count}.")
    sweeps = {
        name: probe_sweep(acts, test, probe=probe, baselines=baseline, model=model, progress=progress, **split_options)
        for name, probe in {"linear": LinearProbe(C=DEFAULT_PENALTIES), "mlp": mlp}.items()
    }
    table = sweeps["linear"].table[["site"]]
    examples = sweeps["linear"].examples[["site", "example", "position", "text", "label", "group"]]
    for name, sweep in sweeps.items():
        assert sweep.baselines is not None
        gains = sweep.baselines[["gap", "gap_low", "is_above_baseline"]]
        gains = gains.rename(columns={"gap": "above_baseline", "gap_low": "above_baseline_low"})
        scores = sweep.table[["accuracy", "selectivity"]].join(gains)
        table = table.join(scores.add_prefix(f"{name}_"))
        examples = examples.assign(**{f"{name}_right": sweep.examples["right"]})
    linear_is_correct, mlp_is_correct = (
        examples[f"{name}_right"].to_numpy().reshape(len(table), -1) for name in sweeps
    )
    groups = test_rows.groups
    gap = build_gap_columns("gap", mlp_is_correct, linear_is_correct, groups, ("is_mlp_better", len(table)))
    reverse_gap = build_gap_columns("gap", linear_is_correct, mlp_is_correct, groups, ("is_mlp_worse", len(table)))
    table = table.assign(**gap, is_mlp_worse=reverse_gap["is_mlp_worse"])
    table.insert(1, "verdict", [_classify_site(row) for _, row in table.iterrows()])
    provenance = sweeps["linear"].provenance | {"baseline": baseline, "mlp": sweeps["mlp"].provenance["probe"]}
    return Diagnosis(table, examples, provenance, sweeps["linear"], sweeps["mlp"])


def _classify_site(row: pd.Series) -> str:
    is_linear_found, is_mlp_found = row["linear_is_above_baseline"], row["mlp_is_above_baseline"]
    if is_mlp_found and row["is_mlp_better"] and not (is_linear_found and row["linear_above_baseline"] >= row["gap"]):
        return "nonlinear"
    if is_linear_found:
        return "MLP failed to train" if row["is_mlp_worse"] and not is_mlp_found else "linear"
    is_unresolved = any(
        is_underpowered(row[f"{name}_accuracy"], row[f"{name}_accuracy"] - row[f"{name}_above_baseline"])
        for name in ("linear", "mlp")
    )
    return CANNOT_TELL if is_mlp_found or is_unresolved else "not found"
