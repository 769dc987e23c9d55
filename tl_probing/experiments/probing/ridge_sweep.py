"""A ridge probe and its control task at every site, for continuous labels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.base import BaseEstimator
lazy from matplotlib.figure import Figure

from tl_probing.activations.activations import Activations
from tl_probing.data.arguments import as_seed
from tl_probing.data.labels import as_continuous_labels
from tl_probing.experiments.probing.card import INTERVAL_PROVENANCE, describe_supervised_method, format_score
from tl_probing.experiments.probing.comparisons import decide_comparisons, get_bounds
from tl_probing.experiments.probing.label_columns import (
    ControlLabels,
    Labels,
    add_control_columns,
    find_label_columns,
    is_label_list,
)
from tl_probing.experiments.probing.result import SiteSweep
from tl_probing.experiments.probing.seeds import Seeds, repeat_over_seeds
from tl_probing.experiments.probing.task import describe_control, draw_control_labels
from tl_probing.experiments.site_loop import map_sites
from tl_probing.experiments.splitting import RowSubset, split_train_test
from tl_probing.lens.hook_points.sites import Sites
from tl_probing.probes.ridge import RidgeProbe
from tl_probing.probes.scores import compute_r_squared
from tl_probing.probes.sklearn_regressor import SklearnRegressor, as_regressor
from tl_probing.results.intervals import build_interval_columns, compute_mean_interval, get_estimate_columns
from tl_probing.results.result import stack_tables
from tl_probing.results.verdicts import Verdict
lazy from tl_probing.experiments.probing.plots import create_axes
lazy from tl_probing.results import figures as draw
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.legends import add_legend

_R2_COLUMNS = ("r2", "ci_low", "ci_high")


@dataclass(eq=False, repr=False)
class RidgeSweep(SiteSweep[RidgeProbe | SklearnRegressor], kind="ridge sweep"):
    """Test R squared by site, the control task's R squared, and their difference.

    Attributes:
        probes: The fitted probe of each site.
        best_site: The site with the highest dev R squared. Test rows do not affect it.
        tried: The dev scores of each site and penalty.
        held_out: With named test sets, the same scores for each set and site.
    """

    tried: pd.DataFrame
    held_out: pd.DataFrame | None

    def _build_card(self) -> dict[str, str]:
        method = describe_supervised_method(self.provenance, self.best, self.tried)
        return method | {"Findings": self._format_evidence()}

    def _decide_verdict(self) -> Verdict:
        r2, selectivity = get_bounds(self.best, _R2_COLUMNS), get_bounds(self.best, "selectivity")
        return decide_comparisons({"predicting the mean": r2, "the control task": selectivity})

    def _get_main_score(self) -> tuple[str, float, str]:
        return "test R squared at each seed's selected site", self.best["r2"], ".2f"

    def _format_evidence(self) -> str:
        text = (
            f"At {self.best_site}, selected on dev, test R squared is {self._format_best(_R2_COLUMNS, '.2f')}, where "
            f"predicting the mean scores 0.{self._format_site_count()} The control task "
            f"({self.provenance['control']['kind']}) scores {self.best['control_r2']:.2f}, so selectivity is "
            f"{self.best['selectivity']:.2f}."
        )
        for row in self._get_best_site_rows(self.held_out):
            row_count = self.provenance["split"]["held_out"][row["set"]]["rows"]
            text += f" Held-out set {row['set']}: {format_score(row, _R2_COLUMNS, '.2f')} on {row_count:,} rows."
        return text + ("" if np.all(self.table.get("converged", True)) else " Some probes did not converge.")

    def _plot_run(self, ax: UserAxes) -> Figure:
        figure, (score_axes, *other_axes) = create_axes(2, ax)
        x = draw.set_site_axis(score_axes, list(self.probes))
        draw.plot_curve(score_axes, x, self.table[list(_R2_COLUMNS)], draw.get_color(0), "Task")
        draw.plot_curve(
            score_axes, x, self.table[get_estimate_columns("control_r2")], draw.get_color(1), "Control task", marker="s"
        )
        score_axes.axhline(0, color=draw.GRAY, linestyle="--", label="Mean baseline")
        score_axes.set_ylabel("Test R squared")
        add_legend(score_axes)
        for axes in other_axes:
            rows = self.examples[self.examples["site"] == self.best_site]
            axes.scatter(
                rows["label"],
                rows["predicted"],
                s=draw.get_marker_size(0.5) ** 2,
                color=draw.get_color(0),
                alpha=0.4,
                linewidths=0,
            )
            axes.axline((rows["label"].iloc[0],) * 2, slope=1, color=draw.GRAY, linestyle="--")
            axes.set(xlabel="Label", ylabel=draw.wrap_label(f"Predicted at {self.best_site}"))
        return figure

    def _get_detail_tables(self) -> dict[str, pd.DataFrame | None]:
        return {"Held-out sets": self.held_out, "Every setting tried": self.tried}


@repeat_over_seeds
def ridge_sweep(
    acts: Activations,
    test: Activations | Mapping[str, Activations] | None = None,
    *,
    label: Labels = "label",
    control_labels: ControlLabels = None,
    probe: BaseEstimator | None = None,
    cv: int | None = None,
    sites: Sites | None = None,
    split_by: str | None = None,
    seed: Seeds = 0,
    allow_overlap: bool = False,
    progress: bool = False,
) -> RidgeSweep:
    """Fit a ridge probe and its control task at each site, and score both on test rows.

    The control task assigns one training label to each word type, or shuffles the labels of whole texts.

    Args:
        acts: Activations with numeric labels.
        test: Separate test rows, or a dict of named test sets, as in `probe_sweep`.
        label: The column of `acts.rows` to predict.
        control_labels: The control task's labels, instead of drawn ones, as in `probe_sweep`.
        probe: The regressor to copy at each site, which may be scikit-learn's. By default, `RidgeProbe()`.
        cv: The number of grouped cross-validation folds. By default, one fifth of the training groups is dev.
        sites: The sites to probe. By default, all sites of `acts`.
        split_by: A column of `acts.rows` whose values are held out instead of groups.
        seed: The random seed of the splits and the control labels. A list repeats the experiment, and adds a `seed`
            column to every table.
        allow_overlap: Keep rows that overlap between the training and the test data.
        progress: Show a progress bar.

    Returns:
        A result whose `table` has one row for each site: site, r2, ci_low, ci_high, control_r2 and selectivity with
        their interval bounds, is_above_chance (adjusted for the number of sites), the selected alpha, and dev_r2.

    Raises:
        TypeError: If `probe` is not a regressor, or `acts` or `test` is not `Activations`.
        ValueError: If a label is not a finite number, all labels are equal, or the rows cannot be split.
    """
    seed = as_seed(seed)
    probe = as_regressor(probe, seed)
    if is_label_list(label):
        raise TypeError(f"With a regressor, label must be one column, got {label!r}.")
    (column,) = find_label_columns(label, acts)
    acts, control_columns = add_control_columns(acts, [column], control_labels, has_test_sets=test is not None)
    control_column = control_columns.get(column)
    split = split_train_test(
        acts,
        test,
        seed,
        allow_overlap,
        split_by=split_by,
        sites=sites,
        continuous=True,
        labels=[column],
        control_columns=[*control_columns.values()],
    )
    labels = as_continuous_labels(split.fit.labels, len(split.fit))

    def get_control_values(rows: RowSubset) -> np.ndarray:
        if control_column is None:
            return draw_control_labels(rows, labels, split.seed).astype(float)
        return as_continuous_labels(rows.get_column(control_column), len(rows))

    control_values = get_control_values(split.fit)
    dev_folds = split.fit.build_dev_folds(cv, split.seed)
    test_sets = split.test_sets
    test_labels = [as_continuous_labels(rows.labels, len(rows)) for rows in test_sets]

    def fit_site(site: str, subsets: list[RowSubset]) -> tuple[Any, list[np.ndarray], list[np.ndarray]]:
        fit_rows, *tests = subsets
        fitted, control = probe.fit_copies(fit_rows[site], [labels, control_values], dev_folds)
        fitted.provenance_ = fit_rows.add_label_provenance(fitted.provenance_)
        matrices = [rows[site] for rows in tests]
        return fitted, [fitted.predict(x) for x in matrices], [control.predict(x) for x in matrices]

    fits = map_sites(
        fit_site,
        split.sites,
        [split.fit, *test_sets],
        settings={"probe": probe.describe(), "seed": seed, "cv": cv, "labels": (column, control_column)},
        description="Probing",
        progress=progress,
    )
    fitted_probes, *predictions_by_site = zip(*fits, strict=True)
    probes = dict(zip(split.sites, fitted_probes, strict=True))
    # Both lists are indexed by test set, then by site.
    predictions, control_predictions = (list(zip(*by_site, strict=True)) for by_site in predictions_by_site)

    tables = []
    for index, rows in enumerate(test_sets):
        r2 = _compute_r_squared_by_site(predictions[index], test_labels[index])
        control_r2 = _compute_r_squared_by_site(control_predictions[index], get_control_values(rows))
        scores = {_R2_COLUMNS: r2, "control_r2": control_r2, "selectivity": r2 - control_r2}
        adjusted_low, _ = compute_mean_interval(r2, rows.groups, comparison_count=len(split.sites))
        columns = build_interval_columns(scores, rows.groups) | {"is_above_chance": adjusted_low > 0}
        tables.append(pd.DataFrame({"site": split.sites, **columns}))
    table, *held_out_tables = tables

    tried = stack_tables({site: fitted.validation_ for site, fitted in probes.items()}, "site")
    tried = tried.rename(columns={"r2": "dev_r2"})
    table = table.merge(tried[tried["chosen"]].drop(columns="chosen"), on="site")
    examples = split.test.build_examples_table("site", split.sites, predicted=np.array(predictions[0]))
    settings = {"control": describe_control(split.fit, split.test, control_column), "probe": probe.describe()}
    held_out = dict(zip(split.held_out, held_out_tables, strict=True))
    return RidgeSweep(
        table=table,
        examples=examples.astype({"label": float}),
        provenance=split.fit.add_label_provenance(split.build_provenance(dev_folds)) | settings | INTERVAL_PROVENANCE,
        probes=probes,
        best_site=split.sites[table["dev_r2"].argmax()],
        tried=tried,
        held_out=stack_tables(held_out, "set") if held_out else None,
    )


def _compute_r_squared_by_site(predictions: Iterable[np.ndarray], labels: np.ndarray) -> Float[np.ndarray, "site row"]:
    return np.array([compute_r_squared(predicted, labels) for predicted in predictions])
