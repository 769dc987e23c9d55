"""The tables of amnesic probing: changes in the metric, their intervals, and the comparison with the controls."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float

from tl_probing.experiments.erasure.behavior import CONDITIONS, CONTROLS, ControlledEraser, MetricValues
from tl_probing.experiments.erasure.data import TARGET_PROPERTY
from tl_probing.experiments.erasure.verdict import RUN_COLUMNS, TESTED_CONDITIONS, Direction, decide_erasure_verdict
from tl_probing.results.intervals import Jackknife, build_interval_columns
from tl_probing.results.verdicts import EFFECT, SIGNIFICANCE_LEVEL

# The true label must repair this much more of the erasure's change than a permuted one. A smaller advantage can come
# from the sampling error of the class means, which the true label cancels and a permuted one doubles.
_MIN_LABEL_FRACTION = 0.25


def build_run_tables(
    fits: Sequence[ControlledEraser], by_text: MetricValues, by_labeled_unit: MetricValues, held_out: str, seed: int
) -> dict[str, pd.DataFrame]:
    """Return the tables of one seed and held-out set, by name."""
    runs = pd.DataFrame(
        {"site": fit.site, "method": fit.method_name, "seed": seed, "held_out": held_out} for fit in fits
    )
    eraser_columns = {
        name: [getattr(fit.eraser, name) for fit in fits] for name in ("rank", "relative_change", "converged")
    }
    return {
        "runs": runs.assign(**eraser_columns, n_texts=len(by_text.units)),
        "effects": build_effects_table(runs, by_text, runs["site"].nunique()),
        "by_class": _build_class_table(runs, by_labeled_unit),
        "draws": _build_draws_table(runs, by_text),
        "examples": _build_examples_table(runs, by_text),
    }


def build_effects_table(runs: pd.DataFrame, values: MetricValues, comparison_count: int) -> pd.DataFrame:
    """Return a row for each of `runs` and each condition, with p-values adjusted for `comparison_count` tests.

    A control's row is the mean of its draws. The p-value of "permuted" compares it with "restored".
    """
    changes = dict(zip(CONDITIONS, values.compute_changes().swapaxes(0, 1), strict=True))
    draws = dict(zip(CONTROLS, values.compute_draw_changes().mean(axis=-1).swapaxes(0, 1), strict=True))
    groups = values.units["group"].to_numpy()
    effect = changes["erased"].mean(axis=1)
    tables = []
    for condition, condition_changes in changes.items():
        columns = build_interval_columns({("change", "ci_low", "ci_high"): condition_changes}, groups)
        tested, min_p_value = None, 0
        if condition != "erased":
            excess = Jackknife.from_rows(changes["erased"] - condition_changes, groups)
            if condition in CONTROLS:
                tested = excess = excess.subtract(_estimate_draw_error(draws[condition]))
                # Student's t assumes normal draws, so a draw that is as large as the effect overrules it.
                min_p_value = (np.abs(draws[condition]) >= np.abs(effect)[:, None]).mean(axis=1)
            elif condition == "permuted":
                margin = _MIN_LABEL_FRACTION * changes["erased"]
                tested = Jackknife.from_rows(condition_changes - changes["restored"] - margin, groups)
            low, high = excess.compute_interval()
            columns |= {"excess": excess.estimate, "excess_low": low, "excess_high": high}
        if tested is not None:
            min_p_value = np.where(tested.estimate * effect > 0, min_p_value, 1)
            columns["p"] = np.maximum(tested.compute_p_value(), min_p_value)
            columns["p_adjusted"] = np.maximum(tested.compute_p_value(comparison_count), min_p_value)
        tables.append(runs.assign(condition=condition, intact=values.intact.mean(), **columns))
    table = pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)
    is_exceeded = (table["p_adjusted"] <= SIGNIFICANCE_LEVEL).astype("boolean")
    return table.assign(exceeded=is_exceeded.mask(table["condition"].isin(["erased", "restored"])))


def _estimate_draw_error(draws: Float[np.ndarray, "run draw"]) -> Jackknife:
    """Return the deviation of one more draw from the mean of `draws`: the eraser must differ from a new draw."""
    mean = Jackknife.from_rows(draws, np.arange(draws.shape[1]))
    zeros = np.zeros(len(draws))
    return replace(mean, estimate=zeros, variance=mean.variance * (draws.shape[1] + 1), skewness=zeros)


def build_main_table(
    runs: pd.DataFrame, effects: pd.DataFrame, probes: pd.DataFrame, direction: Direction
) -> pd.DataFrame:
    """Return one row for each of `runs`, with its main effects, verdict and probe scores."""
    by_condition = {name: rows.set_index(RUN_COLUMNS) for name, rows in effects.groupby("condition")}
    label_probes = probes[probes["property"] == TARGET_PROPERTY]
    by_probe = {name: rows.set_index(RUN_COLUMNS) for name, rows in label_probes.groupby("probe", sort=False)}
    effects_by_run, label_probes_by_run = (dict(list(rows.groupby(RUN_COLUMNS))) for rows in (effects, label_probes))
    table = runs.set_index(RUN_COLUMNS).join(by_condition["erased"][["intact", "change", "ci_low", "ci_high"]])
    for name in (*CONTROLS, "restored", "permuted"):
        table[name] = by_condition[name]["change"]
    has_effect = (table["ci_low"] > 0) | (table["ci_high"] < 0)
    table["recovery"] = (1 - table["restored"] / table["change"]).where(has_effect)
    p_values = pd.concat([by_condition[name]["p_adjusted"] for name in TESTED_CONDITIONS], axis=1)
    table["p_adjusted"] = p_values.max(axis=1, skipna=False)
    verdicts = [
        decide_erasure_verdict(run, effects_by_run[key], label_probes_by_run[key], direction)
        for key, run in table.iterrows()
    ]
    table["verdict"] = [verdict.label for verdict in verdicts]
    table["exceeds_controls"] = table["verdict"] == EFFECT
    table["majority"] = by_probe["linear"]["majority"]
    for name, scores in by_probe.items():
        table[f"{name.lower()}_before"] = scores["before"]
        table[f"{name.lower()}_after"] = scores["after"]
    table["completeness"] = by_probe["linear"]["completeness"]
    table["selectivity"] = probes.groupby(RUN_COLUMNS)["selectivity"].mean()
    table["reliability"] = 2 / (1 / table["completeness"] + 1 / table["selectivity"])
    return table.reset_index()


def _build_class_table(runs: pd.DataFrame, values: MetricValues) -> pd.DataFrame:
    """Return the effects table of each class. It is empty if no unit has a label."""
    indices_by_label = values.units.groupby("label", sort=False).indices
    comparison_count = runs["site"].nunique() * len(indices_by_label)
    tables = [
        build_effects_table(runs.assign(label=label, n=len(indices)), values.select_units(indices), comparison_count)
        for label, indices in indices_by_label.items()
    ]
    if not tables:
        return pd.DataFrame(columns=[*RUN_COLUMNS, "label", "n", "condition", "change"])
    return pd.concat(tables).sort_values("n", ascending=False, kind="stable")


def _build_draws_table(runs: pd.DataFrame, values: MetricValues) -> pd.DataFrame:
    draws = values.compute_draw_changes().mean(axis=-1)
    keys = pd.MultiIndex.from_product([CONTROLS, range(draws.shape[-1])], names=["condition", "draw"])
    return runs.merge(keys.to_frame(index=False), how="cross").assign(change=draws.ravel())


def _build_examples_table(runs: pd.DataFrame, values: MetricValues) -> pd.DataFrame:
    """Return a row for each run and text, with the metric under each condition."""
    table = runs.merge(values.units.dropna(axis=1, how="all").assign(intact=values.intact), how="cross")
    edited = values.compute_changes() + values.intact
    return table.assign(**{name: edited[:, index].ravel() for index, name in enumerate(CONDITIONS)})
