"""A probe and its control task at every site."""

from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from tl_probing.activations.activations import Activations
from tl_probing.data.arguments import as_seed
from tl_probing.experiments.probing.baselines import (
    COUNT_BASELINES,
    Baselines,
    build_baseline_split,
    compare_with_count_baseline,
    compare_with_probe_baseline,
    compare_with_text_baseline,
    select_held_out_columns,
    validate_baselines,
)
from tl_probing.experiments.probing.card import INTERVAL_PROVENANCE
from tl_probing.experiments.probing.comparisons import is_class_weighted
from tl_probing.experiments.probing.description_length import CodeName, require_code
from tl_probing.experiments.probing.label_columns import (
    ControlLabels,
    Labels,
    add_control_columns,
    find_label_columns,
    is_label_list,
)
from tl_probing.experiments.probing.multi_label import MultiLabelSweep
from tl_probing.experiments.probing.ridge_sweep import ridge_sweep
from tl_probing.experiments.probing.seeds import Seeds, repeat_over_seeds
from tl_probing.experiments.probing.sequence_inputs import group_sweep_inputs
from tl_probing.experiments.probing.site_probes import SiteProbes, fit_site_probes, stack_cell_tables
from tl_probing.experiments.probing.task import ProbingTask, describe_controls, stack_values
from tl_probing.experiments.probing.text_baselines import TEXT_BASELINES
from tl_probing.experiments.splitting import TrainTestSplit, split_train_test
from tl_probing.lens.hook_points.sites import Sites
from tl_probing.lens.models.interface import Model, get_input_device, require_model
from tl_probing.probes.linear import DEFAULT_PENALTIES, LinearProbe
from tl_probing.probes.majority import compute_chance_accuracy
from tl_probing.probes.probe import find_best_row
from tl_probing.probes.sequence.base import SequenceProbe
from tl_probing.probes.sklearn_probe import as_classifier, is_regression_probe
from tl_probing.results.intervals import compute_accuracy_interval
from tl_probing.results.result import stack_tables


@repeat_over_seeds
def probe_sweep(
    acts: Activations,
    test: Activations | Mapping[str, Activations] | None = None,
    *,
    label: Labels = "label",
    control_labels: ControlLabels = None,
    probe: BaseEstimator | None = None,
    C: float | Sequence[float] | None = None,
    cv: int | None = None,
    sites: Sites | None = None,
    split_by: str | None = None,
    mdl: CodeName | None = None,
    baselines: Baselines = (),
    model: Model | None = None,
    seed: Seeds = 0,
    allow_overlap: bool = False,
    progress: bool = False,
) -> Any:
    """Fit a probe and its control task at each site, and score both on test rows.

    Dev rows select each site's hyperparameters and the best site. A high accuracy does not show that the model uses
    the label.

    Args:
        acts: Labeled activations.
        test: Separate test rows; training rows that share a text or a named group with them are dropped. By default,
            a fifth of the groups is held out. A dict of named sets is scored in addition to that fifth, in the
            result's `held_out`, on the rows that do not overlap the training rows.
        label: The column of `acts.rows` to predict, or a list of columns, which share one split and are solved
            together. Each selects its own hyperparameters and site. The split does not depend on this argument.
        control_labels: The control task's labels, instead of drawn ones: a column that every set has or, without
            `test`, a value for each row, text or input token. A dict has one of these for each label.
        probe: The classifier to copy at each site: a `Probe`, or any scikit-learn classifier or pipeline. By default,
            a `LinearProbe` with the penalties `C`. With a regressor, this function returns `ridge_sweep`.
        C: The inverse L2 penalties to select from. By default 0.001, 0.01, 0.1 and 1.
        cv: The number of grouped cross-validation folds. By default, one fifth of the training groups is dev.
        sites: The sites to probe. By default, all sites of `acts`.
        split_by: A column of `acts.rows`, such as a template, whose values are held out instead of groups.
        mdl: "online" or "variational" adds each site's description length on the training rows.
        baselines: Any of "majority", "token identity", "bag of words", "length", "embeddings", "random weights" and
            "shuffled layers", which are scored on every test set; or a dict of other activations of the rows of `acts`.
        model: The model of `acts`, which the last three named baselines need.
        seed: The random seed of the splits, the control labels and the baselines' weights. A list repeats the
            experiment, and adds a `seed` column to every table.
        allow_overlap: Keep rows that overlap between the training and the test data.
        progress: Show a progress bar.

    Returns:
        A `ProbeSweep` whose `table` has one row for each site: site, accuracy, ci_low, ci_high, control_accuracy,
        selectivity, majority (the frequency of the most frequent test label), above_chance, balanced_accuracy, auroc
        and information (in bits), their other interval bounds, the selected hyperparameters, dev_accuracy,
        dev_log_loss and converged. is_above_chance, is_selective and is_reversed (an AUROC below 0.5) are adjusted
        for the number of sites. With a list of labels, a `MultiLabelSweep`, whose `table` has a row for each label and
        site, adjusted for the number of both.

    Raises:
        TypeError: If `acts` or `test` is not `Activations`, or `probe` is not an estimator.
        ValueError: If both `probe` and `C` are given, labels are missing, there are too few groups to split, `test`
            has another model or other extraction options, or a baseline cannot be computed.
    """
    if probe is not None and C is not None:
        raise ValueError("Pass either C or probe, not both. C sets the penalties of the default probe only.")
    seed = as_seed(seed)
    split_options: dict[str, Any] = {"seed": seed, "allow_overlap": allow_overlap, "split_by": split_by, "sites": sites}
    if is_regression_probe(probe):
        for name, value in {"mdl": mdl, "baselines": baselines or None, "model": model}.items():
            if value is not None:
                raise ValueError(f"{name} applies to classifiers, but probe is the regressor {type(probe).__name__}.")
        label_options: dict[str, Any] = {"label": label, "control_labels": control_labels}
        return ridge_sweep(acts, test, probe=probe, cv=cv, progress=progress, **label_options, **split_options)
    probe = as_classifier(probe, LinearProbe(C=DEFAULT_PENALTIES if C is None else C), seed)
    if mdl is not None:
        require_code(mdl, "mdl")
    labels = find_label_columns(label, acts)
    acts, control_columns = add_control_columns(acts, labels, control_labels, has_test_sets=test is not None)
    if isinstance(probe, SequenceProbe):
        columns = [*labels, *control_columns.values()]
        acts, test, baselines = group_sweep_inputs([acts, test, baselines], columns, cv, mdl)
    split = split_train_test(acts, test, **split_options, labels=labels, control_columns=[*control_columns.values()])
    baseline_names = validate_baselines(baselines, split, model)
    first_task = ProbingTask(split.fit, cv, seed, control_columns.get(labels[0]))
    tasks = [first_task, *(first_task.with_label(column, control_columns.get(column)) for column in labels[1:])]
    device = None
    if model is not None:
        require_model(model)
        device = get_input_device(model)

    probed = fit_site_probes(tasks, probe, mdl, split, "Probing", progress, device)
    baseline_tables = {}
    for name in baseline_names:
        if name in COUNT_BASELINES:
            baseline_tables[name] = compare_with_count_baseline(probed, name, tasks, split)
        elif name in TEXT_BASELINES:
            baseline_tables[name] = compare_with_text_baseline(probed, name, tasks, split)
        else:
            baseline_split = build_baseline_split(name, baselines, split, model, progress)
            baseline = fit_site_probes(tasks, probe, mdl, baseline_split, name.capitalize(), progress, device)
            baseline_tables[name] = compare_with_probe_baseline(probed, baseline, baseline_split)
            # Free these activations, which are as large as `acts`, before extracting the next baseline's.
            del baseline_split

    result = _build_result(tasks, split, probed, baseline_tables, {"probe": probe.describe(), "mdl": mdl})
    return result if is_label_list(label) else result[labels[0]]


def _build_result(
    tasks: list[ProbingTask],
    split: TrainTestSplit,
    probed: SiteProbes,
    baseline_tables: dict[str, list[pd.DataFrame]],
    settings: dict[str, Any],
) -> MultiLabelSweep:
    labels = [task.rows.label for task in tasks]
    site_count = len(split.sites)
    tried = stack_cell_tables(probed.cells, [fitted.validation_ for fitted in probed.probes])
    tried = tried.rename(columns={"accuracy": "dev_accuracy", "log_loss": "dev_log_loss"})
    selected = tried[tried["chosen"]].drop(columns=["label", "site", "chosen", "converged"])
    table = probed.tables[0].join(selected.reset_index(drop=True)).assign(converged=probed.converged)
    dev_scores = [table[column].to_numpy().reshape(-1, site_count) for column in ("dev_accuracy", "dev_log_loss")]

    scores = probed.scores[0]
    test_labels = [split.test.get_column(column) for column in labels]
    if is_class_weighted(probed.probes[0]):
        chance = np.repeat([compute_chance_accuracy(values, is_balanced=True) for values in test_labels], site_count)
        low, _ = compute_accuracy_interval(scores.balanced_accuracy, split.test.groups, comparison_count=len(table))
        table["is_balanced_above_chance"] = low > chance
    examples = split.test.build_examples_table(
        "site",
        split.sites * len(labels),
        predicted=scores.predicted,
        right=scores.is_correct,
        control_right=scores.control_accuracy,
    )
    if len(labels) > 1:
        examples["label"] = stack_values(test_labels).repeat(site_count, axis=0).ravel()
    examples.insert(0, "label_column", probed.cells["label"].array.repeat(len(split.test)))

    dev_folds = tasks[0].dev_folds
    split_labels = pd.concat(
        [rows.acts.rows[labels].iloc[rows.index] for rows in (split.fit, split.test)], ignore_index=True
    )
    controls = describe_controls(split.fit, split.test, {task.rows.label: task.control_column for task in tasks})
    held_out = {}
    for index, (set_name, rows) in enumerate(split.held_out.items(), start=1):
        gaps = [select_held_out_columns(name, tables[index]) for name, tables in baseline_tables.items() if tables[1:]]
        held_out[set_name] = pd.concat([probed.tables[index].assign(rows=len(rows)), *gaps], axis=1)
    baselines = {name: tables[0] for name, tables in baseline_tables.items()}
    curves = [length.curve for length in probed.code_lengths]
    return MultiLabelSweep(
        table=table,
        examples=examples,
        provenance=split.build_provenance(dev_folds) | {"controls": controls} | settings | INTERVAL_PROVENANCE,
        probes={
            column: dict(zip(split.sites, probes, strict=True))
            for column, probes in zip(labels, batched(probed.probes, site_count, strict=True), strict=True)
        },
        best_sites={column: split.sites[find_best_row(*dev)] for column, *dev in zip(labels, *dev_scores, strict=True)},
        tried=tried,
        splits=split.build_split_table(is_dev=dev_folds[0] if len(dev_folds) == 1 else False).drop(columns="label"),
        split_labels=split_labels.set_axis([str(index) for index in range(len(labels))], axis=1),
        held_out=stack_tables(held_out, "set") if held_out else None,
        baselines=stack_tables(baselines, "baseline") if baselines else None,
        learning_curves=stack_cell_tables(probed.cells, curves) if curves else None,
    )
