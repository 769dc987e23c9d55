"""Amnesic probing (Elazar et al. 2021): erase a label, and measure the change in the model's behavior."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tl_probing.activations.plan import Pool
from tl_probing.data.arguments import as_integer, as_memory_limit, as_seeds
from tl_probing.erasers.eraser import Eraser
from tl_probing.experiments.erasure.behavior import BehaviorSample, ControlledEraser, prepare_erasure_terms
from tl_probing.experiments.erasure.data import AmnesicSplit, LabeledDataset, PropertyValues, Retain, collect_properties
from tl_probing.experiments.erasure.methods import ErasureMethod, Method, as_erasure_methods
from tl_probing.experiments.erasure.metric_arguments import ExpectedChange, resolve_mask_token_id, resolve_metrics
from tl_probing.experiments.erasure.probes import probe_site
from tl_probing.experiments.erasure.result import Amnesic
from tl_probing.experiments.erasure.tables import build_main_table, build_run_tables
from tl_probing.experiments.erasure.verdict import DIRECTION_BY_EXPECTED_CHANGE, RUN_COLUMNS
from tl_probing.experiments.interventions.metric_passes import (
    MetricKey,
    Metrics,
    stack_metric_tables,
    unwrap_single_metric,
)
from tl_probing.experiments.interventions.provenance import describe_run
from tl_probing.experiments.site_loop import map_sites
from tl_probing.experiments.splitting import RowSubset, encode_split_column
from tl_probing.lens.hook_points.sites import Sites, find_sites
from tl_probing.lens.models.interface import Model, get_input_device
from tl_probing.lens.positions.selection import Position
from tl_probing.lens.runner.runner import open_runner
from tl_probing.lens.tokenization.tokens import Prompts


def amnesic(
    model: Model,
    train: Prompts,
    test: Prompts | Mapping[str, Prompts] | None = None,
    sites: Sites = "blocks.*.hook_resid_post",
    *,
    method: Method | Sequence[Method] = "leace",
    metric: Metrics | Mapping[str, Metrics] | None = None,
    expected_change: ExpectedChange | Mapping[str, ExpectedChange] | None = None,
    retain: Retain = None,
    n_controls: int = 10,
    max_tokens: int | None = 2000,
    pos: Position | None = None,
    pool: Pool | None = None,
    truncate: bool = False,
    split_by: str | None = None,
    seed: int | Sequence[int] = 0,
    allow_overlap: bool = False,
    memory: int | None = None,
    progress: bool = False,
) -> Amnesic:
    """Erase the label at one site at a time, and compare the change in a metric with controls.

    Half of the training groups fit the erasers, and the other half fit new probes. Only the tokens that rows are
    extracted from are edited. An effect shows that the model relies on the erased directions, not what it reads there.

    Args:
        model: The TransformerLens model.
        train: Labeled data, in any form that `extract` takes. For token ids, use `Examples.from_tokens`.
        test: Held-out data, or a dict of named sets. By default a fifth of the groups, as in `probe_sweep`.
        sites: Hook names or patterns.
        method: "leace", "inlp", "mean_projection", a function `(rows, labels) -> Eraser`, or a list of these.
            A function's results are reported under its `__name__`.
        metric: By default `Loss()`, `MaskedLoss()` on a bidirectional model, or `KL()` at the last token if rows are
            whole texts. Its per-prompt answers follow the texts of `test`, or of `train` without it. A dict of named
            metrics adds a `metric` column to the tables. A dict whose keys are the held-out sets is one metric, with
            an instance for each set. If a metric masks tokens, each word or token row is extracted, edited and scored
            in a copy of its text in which only its token is masked.
        expected_change: How the metric changes if the model uses the label: "increase", "decrease", "either", or a
            dict of these by metric name. By default losses and `KL` increase, accuracies, `LogitDiff` and `LogProb`
            decrease, and any other metric may do either.
        retain: Properties that should stay decodable: columns of the rows, or a dict of the same texts as
            `Examples` with another label. By default, whether a row's position is above the median.
        n_controls: Draws of each control: random projections, noise, and erasers fitted to shuffled labels.
        max_tokens: The metric is measured on random texts of each held-out set, until an edit can affect this many
            tokens, and at least 20 texts. With masked rows, each copy of a text counts. None takes all texts.
            Probes are always scored on all.
        pos: The tokens to extract and edit, as for `extract`.
        pool: As for `extract`, except for "max".
        truncate: Truncate texts that are longer than the model's context.
        split_by: A column of the rows, such as a template, whose values are held out instead of groups. With
            `test`, its values are divided between the erasers' and the probes' training rows.
        seed: Seeds the splits, the sample of texts and the controls. A list repeats the whole experiment.
        allow_overlap: Keep the training rows that share a text or a group with a held-out set.
        memory: The memory limit in bytes, as for `run_variants`.
        progress: Show progress bars.

    Returns:
        A result whose table has a row for each site, method, seed, held-out set and metric. `Amnesic` lists its
        columns.

    Raises:
        ValueError: If the data has no labels, no erasure could change the metric, or two methods share a name.
        TypeError: If a `method` function does not return an `Eraser`.
    """
    methods = as_erasure_methods(method)
    seeds = as_seeds(seed)
    n_controls = as_integer("n_controls", n_controls, 2)
    memory = as_memory_limit(memory)
    max_tokens = None if max_tokens is None else as_integer("max_tokens", max_tokens, 1)
    sites = list(find_sites(model, sites))
    build_dataset = partial(
        LabeledDataset, model, sites=sites, pos=pos, pool=pool, truncate=truncate, progress=progress
    )
    train_set = build_dataset(train)
    if split_by is not None:
        encode_split_column(train_set.plan.rows, split_by)
    if isinstance(test, Mapping) and (not test or any(data is None for data in test.values())):
        raise ValueError("test must contain at least one held-out set, and data for each. test=None splits train.")
    test_data = test if isinstance(test, Mapping) else {"test": test}
    held_out = {name: train_set if data is None else build_dataset(data) for name, data in test_data.items()}
    properties = collect_properties(train_set, list(held_out.values()), retain)
    metrics = resolve_metrics(metric, expected_change, train_set, list(held_out))
    terms = {
        (key, name): prepare_erasure_terms(item.by_set[name], dataset)
        for key, item in metrics.items()
        for name, dataset in held_out.items()
    }
    mask_token_id = resolve_mask_token_id(metrics, train_set)
    for dataset in (train_set, *held_out.values()):
        dataset.mask_token_id = mask_token_id

    run_tables: defaultdict[MetricKey, list[dict[str, pd.DataFrame]]] = defaultdict(list)
    probe_tables = []
    erasers: dict[tuple[str, str, int], Eraser] = {}
    split_records = []
    for run_seed in seeds:
        split = AmnesicSplit.from_datasets(train_set, held_out, run_seed, allow_overlap, split_by)
        samples = {
            (key, name): BehaviorSample(split.held_out[name], sample_terms, max_tokens, run_seed)
            for (key, name), sample_terms in terms.items()
        }
        fits, probe_table = _fit_erasers_and_probes(split, properties, methods, n_controls, run_seed, progress)
        with open_runner(model, sites, memory, progress) as runner:
            for (key, name), sample in samples.items():
                run_tables[key].append(build_run_tables(fits, *sample.measure(runner, fits), name, run_seed))
            run_record = describe_run(runner, {key: item.first_instance for key, item in metrics.items()})
        probe_tables.append(probe_table)
        erasers |= {(fit.site, fit.method_name, run_seed): fit.eraser for fit in fits}
        split_records.append({"seed": run_seed, "by": split_by, **split.describe_sizes()})

    order: dict[str, list[Any]] = {
        "site": sites,
        "method": [erasure_method.name for erasure_method in methods],
        "seed": seeds,
        "held_out": list(held_out),
    }
    probes = _concatenate_runs(probe_tables, order)
    by_metric = {}
    for key, parts in run_tables.items():
        tables = {name: _concatenate_runs([part[name] for part in parts], order) for name in parts[0]}
        direction = DIRECTION_BY_EXPECTED_CHANGE[metrics[key].expected_change]
        by_metric[key] = {"table": build_main_table(tables.pop("runs"), tables["effects"], probes, direction), **tables}
    stacked = {
        # The metric column follows the run's columns.
        name: stack_metric_tables({key: by_metric[key][name] for key in metrics}, table.columns[len(RUN_COLUMNS)])
        for name, table in next(iter(by_metric.values())).items()
    }
    settings = {
        "expected_change": unwrap_single_metric({key: item.expected_change for key, item in metrics.items()}),
        "n_controls": n_controls,
        "max_tokens": max_tokens,
        "splits": split_records,
        "held_out_data": {name: dataset.examples.source for name, dataset in held_out.items()},
    }
    return Amnesic(
        **stacked, probes=probes, erasers=erasers, provenance=train_set.acts.provenance | run_record | settings
    )


def _fit_erasers_and_probes(
    split: AmnesicSplit,
    properties: Mapping[str, PropertyValues],
    methods: list[ErasureMethod],
    n_controls: int,
    seed: int,
    progress: bool,
) -> tuple[list[ControlledEraser], pd.DataFrame]:
    def fit_site(site: str, subsets: list[RowSubset]) -> tuple[list[ControlledEraser], list[dict[str, Any]]]:
        local = split.replace_subsets(subsets)
        fits = [ControlledEraser.fit(site, method, local.eraser_subset, n_controls, seed) for method in methods]
        return fits, list(probe_site(site, {fit.method_name: fit.eraser for fit in fits}, local, properties, seed))

    property_values = {name: list(values.values()) for name, values in properties.items()}
    results = map_sites(
        fit_site,
        split.train.sites,
        split.get_subsets(),
        settings={"methods": methods, "n_controls": n_controls, "seed": seed, "properties": property_values},
        description="Erasing and probing",
        progress=progress,
        device=get_input_device(split.train.model),
    )
    return [*fits for fits, _ in results], pd.DataFrame([*records for _, records in results])


def _concatenate_runs(tables: list[pd.DataFrame], order: Mapping[str, list[Any]]) -> pd.DataFrame:
    """Concatenate `tables` and sort by `RUN_COLUMNS`, each in the order in which the caller gave its values."""
    table = pd.concat(tables)
    sort_keys = [pd.Index(order[column]).get_indexer(table[column]) for column in reversed(RUN_COLUMNS)]
    return table.iloc[np.lexsort(sort_keys)].reset_index(drop=True)
