"""The checks of `tl-probing probe` that run before any activation is extracted."""

import warnings
from collections import defaultdict
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from io import StringIO
from typing import NoReturn

import torch

import tl_probing as tlp
from tl_probing.activations.activations import Activations
from tl_probing.cli.errors import attribute_errors
from tl_probing.cli.output.directory import require_writable_directory
from tl_probing.cli.probe.inputs import ProbeInputs
from tl_probing.cli.probe.options import ProbeOptions
from tl_probing.cli.probe.steps import Step, StepContext, build_probe
from tl_probing.data.examples import Examples
from tl_probing.experiments.splitting import split_train_test
from tl_probing.lens.hook_points.sites import is_attention_map
from tl_probing.lens.models.interface import Model, is_causal
from tl_probing.lens.tokenization.tokens import encode_prompts

_PLACEHOLDER_SITE = "blocks.0.hook_resid_post"
_MODEL_FREE_BASELINES = ("majority", "token-identity", "bag-of-words", "length")


class _ActivationsRequired(Exception):
    """A step in a dry run has passed every check that precedes its first use of activations."""


class _UnavailableTensors(dict[str, torch.Tensor]):
    def __getitem__(self, site: str) -> NoReturn:
        raise _ActivationsRequired


def validate_without_model(options: ProbeOptions, inputs: ProbeInputs, steps: list[Step]) -> None:
    """Raise the `ValueError` that a step would raise for these options, labels and groups.

    Each step runs on the input rows until it needs their activations, so the library's checks are not repeated here.
    """
    if is_attention_map(options.site):
        raise ValueError(f"--site {options.site} has no fixed width, so it cannot be probed.")
    # A finished store is only read, so it may be read-only.
    if options.store is not None and not options.store.is_dir():
        require_writable_directory("--store", options.store)
    baselines = [name for name in options.baseline or [] if name in _MODEL_FREE_BASELINES]
    dry_options = replace(options, baseline=baselines)
    # A sequence probe splits whole texts, as a probe of one row for each text does.
    probe = tlp.MeanDifferenceProbe() if options.is_sequence_probe else build_probe(options)
    context = StepContext(dry_options, inputs, None, _make_placeholder, probe, _PLACEHOLDER_SITE)
    split_options = {"--split-by": options.split_by, "--group": options.group}
    split_description = "".join(f" with {option} {value}" for option, value in split_options.items() if value)
    for step in steps:
        with (
            attribute_errors(f"Cannot run {step.option or f'the {step.name} step'}{split_description}"),
            suppress(_ActivationsRequired),
            redirect_stderr(StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            _dry_run_step(step, context)


def validate_with_model(options: ProbeOptions, inputs: ProbeInputs, model: Model) -> None:
    """Raise `ValueError` if the model lacks the site, or cannot process one of the files or run one of the steps."""
    with attribute_errors("--site"):
        tlp.sites(model, options.site)
    if "embeddings" in (options.baseline or []):
        with attribute_errors("--baseline embeddings"):
            tlp.sites(model, "hook_embed")
    if options.amnesic and not is_causal(model):
        raise ValueError(f"--amnesic measures next-token predictions, but --model {options.model} is not causal.")
    for file in inputs.files:
        for examples in (file.examples, file.negations):
            # The training texts are extracted first, which checks them before the model runs.
            if examples is not None and examples is not inputs.train.examples:
                with attribute_errors(str(file.path) if examples is file.examples else f"--negation in {file.path}"):
                    encode_prompts(model, examples.texts, truncate=options.truncate)


def _dry_run_step(step: Step, context: StepContext) -> None:
    if step.name in ("erasure", "amnesic"):
        _validate_erasure_split(context, is_amnesic=step.name == "amnesic")
    elif step.name == "monitoring":
        # A monitor checks its splits while it is fitted, so it is fitted on two synthetic features.
        def make_features(examples: Examples, name: str) -> Activations:
            is_positive = torch.tensor((examples.rows["label"] == context.inputs.monitored_class).tolist())
            noise = torch.randn(len(is_positive), 2, generator=torch.Generator().manual_seed(0))
            features = is_positive[:, None] + 0.1 * noise
            return replace(_make_placeholder(examples, name), tensors={_PLACEHOLDER_SITE: features})

        probe = (
            tlp.MeanDifferenceProbe() if context.options.probe == "mlp" or context.options.estimator else context.probe
        )
        step.run(replace(context, extract=make_features, probe=probe))
    else:
        step.run(context)


def _validate_erasure_split(context: StepContext, *, is_amnesic: bool) -> None:
    """Half of the training groups fit the eraser, and the other half fit a cross-validated probe."""
    tests = context.test.values() if is_amnesic and isinstance(context.test, dict) else [context.single_test]
    for test in tests:
        training_rows = split_train_test(context.train, test, **context.split_arguments).fit
        halves = replace(training_rows, split_by=None).split([1, 1], context.options.seed)
        if halves[1].get_counts()["groups"] < 2:
            raise ValueError(f"The training rows have too few groups: {training_rows.get_counts()['groups']}.")
        for half in halves:
            with attribute_errors("In one half of the training groups"):
                half.encode_labels()


def _make_placeholder(examples: Examples, _store_name: str) -> Activations:
    """Create activations that have the rows of `examples`, and raise `_ActivationsRequired` when a tensor is read."""
    extraction: dict[str, str | None] = defaultdict(lambda: None, unit=examples.unit)
    return Activations(
        _UnavailableTensors({_PLACEHOLDER_SITE: torch.empty(len(examples.rows), 0)}),
        examples.rows.assign(position=0),
        [str(text) for text in examples.texts],
        {},
        {"model": {}, "data": examples.source, "extraction": extraction},
    )
