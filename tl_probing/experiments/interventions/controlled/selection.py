"""Selecting a sweep's best candidate on some prompts, and evaluating it on the others."""

import reprlib
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from tl_probing.artifacts.provenance import Provenance
from tl_probing.data.arguments import as_number, as_seed, require_choice
from tl_probing.data.splits import split_by_group
from tl_probing.experiments.interventions.cells import build_example_table
from tl_probing.experiments.interventions.controlled.comparison import compare_with_controls
from tl_probing.experiments.interventions.controlled.selection_result import BestVariant
from tl_probing.experiments.interventions.effects import is_binary
from tl_probing.experiments.interventions.metric_passes import MetricKey, stack_metric_tables
from tl_probing.results.intervals import compute_nanmean

type Bounds = tuple[float | None, float | None]
type Constraints = Mapping[str, float | Bounds]

# The index of the unedited run, which follows the sweep's runs in a matrix of values.
_UNEDITED = -1


def select_best(
    examples: pd.DataFrame,
    prompts: pd.DataFrame,
    provenance: Provenance,
    metric: str | None = None,
    *,
    constraints: Constraints | None = None,
    maximize: bool = True,
    selection_fraction: float = 0.5,
    seed: int = 0,
) -> BestVariant:
    """Implement `ControlledSweep.select_best`.

    `examples` has the columns that identify a candidate, followed by (metric,) condition, draw, example, value and
    baseline, with the runs in the order of `compare_with_controls`. `prompts` has each example's group.
    """
    require_choice("maximize", maximize, (True, False))
    seed = as_seed(seed)
    if not 0 < as_number("selection_fraction", selection_fraction) < 1:
        raise ValueError(f"selection_fraction must be between 0 and 1, exclusive, got {selection_fraction}.")
    key_columns = list(takewhile(lambda name: name not in ("metric", "condition"), examples))
    runs, values = _build_value_matrices(examples, [*key_columns, "condition", "draw"], len(prompts))
    objective = _resolve_metric(metric, list(values))
    bounds = _as_bounds(constraints, list(values))
    groups = prompts["group"].to_numpy()
    strata = prompts["prompt_set"].to_numpy() if "prompt_set" in prompts else None
    is_selection = split_by_group(groups, [selection_fraction, 1 - selection_fraction], strata, seed) == 0

    means = {key: compute_nanmean(matrix[:-1, is_selection]) for key, matrix in values.items()}
    changes = {key: compute_nanmean((matrix[:-1] - matrix[-1])[:, is_selection]) for key, matrix in values.items()}
    is_feasible = ~np.isnan(changes[objective])
    for name, (lower, upper) in bounds.items():
        is_feasible &= (lower is None or means[name] >= lower) & (upper is None or means[name] <= upper)
    is_real = (runs["condition"] == "real").to_numpy()
    if not is_feasible[is_real].any():
        ranges = {
            key: f"{np.nanmin(means[key][is_real]):.3g} to {np.nanmax(means[key][is_real]):.3g}" for key in bounds
        }
        raise ValueError(f"No candidate satisfies constraints={constraints} on the selection prompts. Means: {ranges}.")
    direction: Literal[-1, 1] = 1 if maximize else -1
    selected = _select_runs(runs, np.where(is_feasible, direction * changes[objective], -np.inf))

    choice = runs.loc[[selected["run"][0]], key_columns].to_dict("records")[0]
    keys = pd.DataFrame([choice] * len(selected)).join(selected[["condition", "draw"]])
    tables: dict[str, dict[MetricKey, pd.DataFrame]] = {"table": {}, "draws": {}, "examples": {}, "candidates": {}}
    names = provenance.get("metric")
    for key, matrix in values.items():
        held_out = np.where(is_selection, np.nan, matrix[selected["run"]])
        measures = {"value": held_out, "change": held_out - matrix[-1]}
        is_proportion = is_binary(matrix, names.get(key) if isinstance(names, Mapping) else names)
        tables["table"][key], tables["draws"][key] = compare_with_controls(
            keys, measures, groups, direction=direction if key == objective else 0, is_proportion=is_proportion
        )
        tables["examples"][key] = build_example_table(keys, **measures, baseline=matrix[-1]).dropna(subset="value")
        candidates = runs[key_columns].assign(value=means[key], change=changes[key], is_feasible=is_feasible)
        tables["candidates"][key] = candidates[is_real]
    stacked = {
        name: stack_metric_tables(by_key, "value" if name == "candidates" else "condition").reset_index(drop=True)
        for name, by_key in tables.items()
    }
    settings = {"metric": objective, "constraints": bounds, "maximize": maximize, "seed": seed}
    return BestVariant(
        **stacked,
        provenance=provenance | {"selection": settings | {"selection_fraction": float(selection_fraction)}},
        prompts=prompts.assign(split=np.where(is_selection, "selection", "held out")),
        choice=choice,
    )


def _build_value_matrices(
    examples: pd.DataFrame, run_columns: list[str], example_count: int
) -> tuple[pd.DataFrame, dict[MetricKey, Float[np.ndarray, "run example"]]]:
    """Return the keys of each run, and each metric's values with the unedited run in a last row."""
    indexed = examples.assign(run=examples.groupby(run_columns, sort=False, dropna=False).ngroup())
    runs = indexed.drop_duplicates("run")[run_columns].reset_index(drop=True)
    values: dict[Any, np.ndarray] = {}
    for key, rows in indexed.groupby("metric", sort=False) if "metric" in indexed else [(None, indexed)]:
        if rows["example"].nunique() < 2:
            raise ValueError("select_best requires values for at least 2 prompts, but a metric has only one value.")
        values[key] = np.full((len(runs) + 1, example_count), np.nan)
        values[key][rows["run"], rows["example"]] = rows["value"]
        values[key][_UNEDITED, rows["example"]] = rows["baseline"]
    return runs, values


def _select_runs(runs: pd.DataFrame, scores: Float[np.ndarray, " run"]) -> pd.DataFrame:
    """Return the `run` with the highest score among the real ones, and among each draw of its controls."""
    conditions = runs["condition"].to_numpy()
    starts = np.flatnonzero(conditions == "real")
    candidate_of_run = (conditions == "real").cumsum() - 1

    def select_run(indices: Int[np.ndarray, " candidate"]) -> int:
        best = indices[scores[indices].argmax()]
        return int(best) if np.isfinite(scores[best]) else _UNEDITED

    best_run = select_run(starts)
    selected = [("real", 0, best_run)]
    is_own_control: Bool[np.ndarray, " run"] = (candidate_of_run == candidate_of_run[best_run]) & (conditions != "real")
    for condition in dict.fromkeys(conditions[is_own_control]):
        has_condition = conditions == condition
        _, offsets, counts = np.unique(candidate_of_run[has_condition], return_index=True, return_counts=True)
        # A candidate with fewer draws repeats them, so that every draw selects among equally many candidates.
        for draw in range((has_condition & is_own_control).sum()):
            selected.append((condition, draw, select_run(np.flatnonzero(has_condition)[offsets + draw % counts])))
    return pd.DataFrame(selected, columns=["condition", "draw", "run"])


def _resolve_metric(metric: str | None, keys: list[MetricKey]) -> MetricKey:
    if metric is None and len(keys) == 1:
        return keys[0]
    if keys == [None]:
        raise ValueError(f"metric={metric!r} names an entry of a metric dict, but this sweep has a single metric.")
    require_choice("metric", metric, keys)
    return metric


def _as_bounds(constraints: Any, keys: list[MetricKey]) -> dict[str, Bounds]:
    constraints = {} if constraints is None else constraints
    if not isinstance(constraints, Mapping):
        raise TypeError(f"constraints must be a dict such as {{'kl': 0.1}}, got {reprlib.repr(constraints)}.")
    bounds = {}
    for key, limit in constraints.items():
        if key is None or key not in keys:
            names = [name for name in keys if name is not None]
            raise ValueError(f"constraints has the key {key!r}, but the sweep's metric dict has the keys {names}.")
        pair = limit if isinstance(limit, tuple | list) else (None, limit)
        if len(pair) != 2:
            raise ValueError(f"constraints[{key!r}] must be an upper limit or (lower, upper), got {limit!r}.")
        lower, upper = (None if bound is None else as_number(f"constraints[{key!r}]", bound) for bound in pair)
        bounds[key] = (lower, upper)
    return bounds
