"""The steps of `tl-probing probe`, and the files that each one writes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import typer
from sklearn.base import BaseEstimator

import tl_probing as tlp
from tl_probing.activations.activations import Activations
from tl_probing.cli.probe.estimators import build_estimator
from tl_probing.cli.probe.inputs import ProbeInputs
from tl_probing.cli.probe.options import ProbeOptions
from tl_probing.data.examples import Examples
from tl_probing.lens.models.interface import Model
from tl_probing.probes.linear import DEFAULT_PENALTIES
from tl_probing.results.result import Result


@dataclass(eq=False)
class StepContext:
    """What the steps share.

    Attributes:
        extract: Takes examples and the name of their subdirectory in `--store`, and returns their activations.
        best_site: The site that the sweep selected. The later steps use it.
    """

    options: ProbeOptions
    inputs: ProbeInputs
    model: Model
    extract: Callable[[Examples, str], Activations]
    probe: Any
    best_site: str = ""

    @cached_property
    def train(self) -> Activations:
        return self.extract(self.inputs.train.examples, "train")

    @cached_property
    def test(self) -> Any:
        return _unwrap_single(
            {name: self.extract(file.examples, f"test-{name}") for name, file in self.inputs.tests.items()}
        )

    @property
    def single_test(self) -> Activations | None:
        """The test set of the steps that do not take named sets. None selects a fifth of the training file."""
        return self.test if len(self.inputs.tests) == 1 else None

    @property
    def split_arguments(self) -> dict[str, Any]:
        return {"split_by": self.inputs.split_column, "seed": self.options.seed}


# A step's result, and its further outputs by file name.
type StepOutcome = tuple[Result, dict[str, Any]]


@dataclass(frozen=True)
class Step:
    """One analysis. Its result is saved as `name`, and the result's table as `table_name`.

    Attributes:
        option: The option that requests the step, or None if it runs by default.
        extra_names: The names of the further outputs of `run` that are written.
    """

    name: str
    option: str | None
    run: Callable[[StepContext], StepOutcome]
    extra_names: tuple[str, ...] = ()

    @property
    def table_name(self) -> str:
        return "probes.csv" if self.name == "sweep" else f"{self.name}.csv"

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.name, self.table_name, *self.extra_names


def select_steps(options: ProbeOptions) -> list[Step]:
    """List the steps that `options` request. The first is the sweep, on which the others depend."""
    sweep_tables = {
        "predictions.csv": True,
        "baselines.csv": bool(options.baseline),
        "held_out.csv": len(options.test or []) > 1,
    }
    candidates = [
        (True, Step("sweep", None, _run_sweep, tuple(name for name, is_written in sweep_tables.items() if is_written))),
        (bool(options.also_label), Step("labels", "--also-label", _run_label_sweep)),
        (options.diagnose, Step("diagnosis", "--diagnose", _run_diagnosis)),
        (options.capacity, Step("capacity", "--capacity", _run_capacity_sweep)),
        (options.transfer_by is not None, Step("transfer", "--transfer-by", _run_transfer_matrix)),
        (options.negation is not None, Step("ccs", "--negation", _run_ccs)),
        (options.monitor is not None, Step("monitoring", "--monitor", _run_monitoring, ("monitor",))),
        (not (options.is_regression or options.is_sequence_probe), Step("erasure", None, _run_erasure, ("eraser",))),
        (options.amnesic, Step("amnesic", "--amnesic", _run_amnesic)),
    ]
    return [step for is_requested, step in candidates if is_requested]


def build_probe(options: ProbeOptions) -> BaseEstimator:
    """Create the unfitted probe that `--probe`, `--estimator` and `--balanced` specify."""
    if options.estimator is not None:
        return build_estimator(options.estimator, options.balanced)
    if options.probe == "ridge":
        return tlp.RidgeProbe()
    class_weight = "balanced" if options.balanced else None
    if options.probe == "mlp":
        return tlp.MLPProbe(class_weight=class_weight, seed=options.seed)
    if options.probe == "attention":
        return tlp.AttentionProbe(class_weight=class_weight, seed=options.seed)
    if options.probe == "multimax":
        return tlp.MultiMaxProbe(class_weight=class_weight, seed=options.seed)
    if options.is_sequence_probe:
        pooling: Any = options.probe.removeprefix("pooled-")
        return tlp.PooledProbe(pooling, seed=options.seed)
    if options.probe == "mean-difference":
        return tlp.MeanDifferenceProbe(class_weight=class_weight)
    return tlp.LinearProbe(C=DEFAULT_PENALTIES, class_weight=class_weight, seed=options.seed)


def _sweep_labels(context: StepContext, label: str | list[str]) -> Any:
    options = context.options
    return tlp.probe_sweep(
        context.train,
        context.test,
        label=label,
        control_labels=context.inputs.control_column,
        probe=context.probe,
        mdl=options.mdl,
        baselines=[name.replace("-", " ") for name in options.baseline or []],
        model=None if options.is_regression else context.model,
        **context.split_arguments,
        progress=True,
    )


def _run_label_sweep(context: StepContext) -> StepOutcome:
    return _sweep_labels(context, context.inputs.label_columns), {}


def _run_sweep(context: StepContext) -> StepOutcome:
    sweep = _sweep_labels(context, "label")
    context.best_site = sweep.best_site
    return sweep, {
        "predictions.csv": sweep.examples[sweep.examples["site"] == sweep.best_site],
        "baselines.csv": getattr(sweep, "baselines", None),
        "held_out.csv": sweep.held_out,
    }


def _run_diagnosis(context: StepContext) -> StepOutcome:
    return tlp.diagnose(context.train, context.single_test, **context.split_arguments, progress=True), {}


def _run_capacity_sweep(context: StepContext) -> StepOutcome:
    test = context.single_test
    return tlp.capacity_sweep(context.train, context.best_site, test, **context.split_arguments, progress=True), {}


def _run_transfer_matrix(context: StepContext) -> StepOutcome:
    column = context.inputs.transfer_column
    assert column is not None
    arguments = context.split_arguments
    # The matrix already tests each value of its column on the others, and needs training and test rows of each.
    if arguments["split_by"] in (None, column):
        del arguments["split_by"]
    site = context.best_site
    return tlp.transfer_matrix(context.train, site, column, probe=context.probe, **arguments, progress=True), {}


def _run_ccs(context: StepContext) -> StepOutcome:
    train_file, *test_files = context.inputs.files
    assert train_file.negations is not None
    negations = context.extract(train_file.negations, "negated-0")
    test_pair = None
    if len(test_files) == 1 and test_files[0].negations is not None:
        test_pair = (context.test, context.extract(test_files[0].negations, "negated-1"))
    arguments = context.split_arguments
    return tlp.ccs_sweep(context.train, negations, test_pair, model=context.model, **arguments, progress=True), {}


def _run_monitoring(context: StepContext) -> StepOutcome:
    positive = context.inputs.monitored_class
    site = context.best_site
    monitor = tlp.Monitor.fit(
        context.train,
        site,
        probe=context.probe,
        positive=positive,
        false_positive_rate=context.options.false_positive_rate,
        **context.split_arguments,
    )
    test = context.train if context.single_test is None else context.single_test
    return monitor.evaluate(test), {"monitor": monitor}


def _run_erasure(context: StepContext) -> StepOutcome:
    typer.echo(f"Erasing at {context.best_site}", err=True)
    check = tlp.check_erasure(context.train, context.best_site, context.single_test, **context.split_arguments)
    return check, {"eraser": check.eraser}


def _run_amnesic(context: StepContext) -> StepOutcome:
    result = tlp.amnesic(
        context.model,
        context.inputs.train.examples,
        _unwrap_single({name: file.examples for name, file in context.inputs.tests.items()}),
        [context.best_site],
        pool=context.options.pooling,
        truncate=context.options.truncate,
        **context.split_arguments,
        progress=True,
    )
    return result, {}


def _unwrap_single[T](test_sets: dict[str, T]) -> T | dict[str, T] | None:
    """One test file is the test set. Several are named sets, in addition to a held-out fifth of the training file."""
    return test_sets if len(test_sets) > 1 else next(iter(test_sets.values()), None)
