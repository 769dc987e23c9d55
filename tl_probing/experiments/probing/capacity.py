"""Accuracy and selectivity as functions of a probe's width and penalty."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, product

import numpy as np
import pandas as pd
from sklearn.base import clone
from tqdm.auto import tqdm
lazy from matplotlib.figure import Figure

from tl_probing.activations.activations import Activations
from tl_probing.data.arguments import as_integer, as_seed
from tl_probing.experiments.probing.comparisons import decide_chance_comparison
from tl_probing.experiments.probing.seeds import ProbingResult, Seeds, repeat_over_seeds
from tl_probing.experiments.probing.task import ProbingTask, RowScores, build_score_table, describe_control
from tl_probing.experiments.site_loop import map_sites
from tl_probing.experiments.splitting import RowSubset, split_train_test
from tl_probing.probes.estimator import as_penalty_list
from tl_probing.probes.linear import LinearProbe
from tl_probing.probes.mlp import MLPProbe, as_mlp_probe
from tl_probing.results.verdicts import CANNOT_TELL, EFFECT, NO_CLEAR_EFFECT, Verdict
lazy from tl_probing.experiments.probing.plots import plot_probe_comparison
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend


@dataclass(eq=False, repr=False)
class CapacitySweep(ProbingResult, kind="capacity sweep"):
    """The scores of `probe_sweep` for each `width` and `C`. A width of 0 is the linear probe."""

    title = "Is it the model, or the probe?"
    _verdict_column = "is_above_chance"

    def _decide_verdict(self) -> Verdict:
        count = (self.table["is_above_chance"] & self.table["is_selective"]).sum()
        chance = decide_chance_comparison(self.table.loc[self.table["accuracy"].idxmax()])
        if not count and chance.label == CANNOT_TELL:
            return chance
        return Verdict(
            EFFECT if count else NO_CLEAR_EFFECT,
            f"after adjustment, {count} of {len(self.table)} probes exceed both chance and their control task",
        )

    def _get_main_score(self) -> tuple[str, float, str]:
        return "the probes' mean test accuracy", self.table["accuracy"].mean(), ".1%"

    def _format_evidence(self) -> str:
        def format_best(column: str) -> str:
            row = self.table.loc[self.table[column].idxmax()]
            probe = f"an MLP of width {row['width']}" if row["width"] else "the linear probe"
            return f"{probe} with C={row['C']:g} ({row['accuracy']:.1%}, selectivity {100 * row['selectivity']:.1f})"

        return (
            f"Of {len(self.table)} probes at {self.provenance['site']}, the most accurate is "
            f"{format_best('accuracy')}, and the most selective {format_best('selectivity')}. "
            "These are test scores: do not select a probe by them."
        )

    def _plot_run(self, ax: UserAxes) -> Figure:
        widths = pd.Index(self.table["width"].unique())
        figure, all_axes = plot_probe_comparison(
            [
                (f"C = {C:g}", widths.get_indexer(rows["width"]), rows, color, marker)
                for (C, rows), color, marker in zip(self.table.groupby("C"), cycle(draw.get_colors()), cycle("os^vDP*"))
            ],
            ax,
            majority=self.table["majority"][0],
        )
        for axes in all_axes:
            axes.set_xticks(range(len(widths)), [str(width or "linear") for width in widths])
            axes.set_xlabel("Hidden width")
        add_legend(all_axes[0])
        return figure


@repeat_over_seeds
def capacity_sweep(
    acts: Activations,
    site: str,
    test: Activations | None = None,
    *,
    widths: Sequence[int] = (0, 4, 16, 64, 256),
    C: float | Sequence[float] = (0.01, 1.0),
    mlp: MLPProbe | None = None,
    split_by: str | None = None,
    seed: Seeds = 0,
    allow_overlap: bool = False,
    progress: bool = False,
) -> CapacitySweep:
    """Fit a probe and its control task for each width and penalty at one site, on the split of `probe_sweep`.

    Args:
        acts: Labeled activations.
        site: The site to probe.
        test: Separate test rows. By default, a fifth of the groups is held out.
        widths: The hidden widths. A width of 0 is the linear probe.
        C: The inverse L2 penalties.
        mlp: The MLP whose other settings every width uses. By default, `MLPProbe(n_seeds=1)`.
        split_by: A column of `acts.rows` whose values are held out instead of groups.
        seed: The random seed of the splits, the default MLP and the control labels. A list repeats the
            experiment, and adds a `seed` column to every table.
        allow_overlap: Keep training rows that share a text or a named group with `test`.
        progress: Show a progress bar.

    Returns:
        A result whose `table` has one row for each width and penalty: width, C, parameters, converged, and the test
        scores of `probe_sweep`.

    Raises:
        TypeError: If `mlp` is not an `MLPProbe`, or `test` is a dict.
        ValueError: If `widths` is empty or has a negative width, `site` matches several sites, or the rows cannot be
            split.
    """
    widths = [as_integer("widths", width) for width in np.ravel(widths).tolist()]
    if not widths:
        raise ValueError("widths must contain at least one width.")
    seed = as_seed(seed)
    mlp = as_mlp_probe(mlp, MLPProbe(n_seeds=1, seed=seed))
    split = split_train_test(acts, test, seed, allow_overlap, split_by=split_by, sites=site, single_site=True)
    task = ProbingTask(split.fit, None, seed)
    cells = list(product(sorted(set(widths)), as_penalty_list(C, "C")))

    def fit_site(site: str, subsets: list[RowSubset]) -> list[tuple[dict[str, float], RowScores]]:
        fit_rows, test_rows = subsets
        fits = []
        for width, penalty in tqdm(cells, desc="Probing", unit="probe", disable=not progress):
            probe = clone(mlp).set_params(width=width, C=penalty) if width else LinearProbe(penalty)
            pair = task.fit(probe, site, fit_rows)
            cell = {"width": width, "C": penalty, "parameters": pair.task.n_parameters_, "converged": pair.converged}
            fits.append((cell, task.score(pair, site, test_rows)))
        return fits

    settings = {"cells": cells, "mlp": mlp.describe(), "seed": seed}
    (fits,) = map_sites(
        fit_site, split.sites, [split.fit, split.test], settings=settings, description="Probing", progress=False
    )
    records, cell_scores = zip(*fits, strict=True)
    scores = RowScores.stack(cell_scores)
    table = pd.DataFrame(list(records)).join(build_score_table(scores, split.test, len(cells)))
    names = [f"width {width}, C {penalty:g}" for width, penalty in cells]
    examples = split.test.build_examples_table(
        "probe", names, right=scores.is_correct, control_right=scores.control_accuracy
    )
    settings = {"site": split.site, "control": describe_control(split.fit, split.test), "mlp": mlp.describe()}
    return CapacitySweep(table, examples, split.build_provenance() | settings)
