"""`tl-probing probe`: from a labeled file to a report and an eraser."""

from typing import Any

import typer

import tl_probing as tlp
from tl_probing.cli.probe.inputs import ProbeInputs, read_inputs
from tl_probing.cli.probe.options import ProbeOptions
from tl_probing.data.examples import Examples
lazy from tl_probing.activations.activations import Activations
lazy from tl_probing.cli.model import load_model, validate_device
lazy from tl_probing.cli.output.directory import OutputDirectory
lazy from tl_probing.cli.output.run import REPORT_NAME, CommandRun, silence_non_main_ranks
lazy from tl_probing.cli.probe.hook_snippet import format_hook_snippet
lazy from tl_probing.cli.probe.steps import Step, StepContext, build_probe, select_steps
lazy from tl_probing.cli.probe.validation import validate_with_model, validate_without_model


def run_probe_command(options: ProbeOptions) -> None:
    """Validate the options, then run each step and write its outputs."""
    # The files are read before the slow imports, so that an error in one is reported at once.
    inputs = read_inputs(options)
    with silence_non_main_ranks():
        steps = select_steps(options)
        input_paths = [file.path for file in inputs.files] + ([options.store] if options.store else [])
        directory = OutputDirectory(options.out, input_paths)
        directory.validate([REPORT_NAME, *(name for step in steps for name in step.output_names)])
        validate_device(options.device)
        validate_without_model(options, inputs, steps)
        _print_missing_columns(options, inputs)
        model = load_model(options.model, options.device, options.dtype)
        validate_with_model(options, inputs, model)

        def extract(examples: Examples, store_name: str) -> Activations:
            store = options.store and options.store / store_name
            pos = _select_content_tokens(examples) if options.is_sequence_probe else None
            return tlp.extract(
                model,
                examples,
                options.site,
                pos=pos,
                pool=options.pooling,
                truncate=options.truncate,
                store=store,
                progress=True,
            )

        _run_steps(steps, StepContext(options, inputs, model, extract, build_probe(options)), directory)


def _select_content_tokens(examples: Examples) -> Any:
    """Return the `pos` of every token of a string, and of the content of every message of a chat."""
    positions = ["all" if isinstance(text, str) else tlp.Turn(slice(None)) for text in examples.texts]
    return positions[0] if len(set(map(type, positions))) == 1 else positions


def _run_steps(steps: list[Step], context: StepContext, directory: OutputDirectory) -> None:
    examples = context.inputs.train.examples
    provenance = context.train.provenance
    title = f"Probing {provenance['model']['name']} for {examples.source['label']}"
    subtitle = f"{examples.source['file']}: {len(examples.rows):,} {examples.unit}s"
    run = CommandRun(directory, title, subtitle, [step.name for step in steps])
    for step in steps:
        with run.catch_failure(step.name):
            result, extra_outputs = step.run(context)
            outputs = {step.name: result, step.table_name: result.table}
            run.add_result(step.name, result, outputs | {name: extra_outputs[name] for name in step.extra_names})
        if not run.can_continue or "sweep" not in run.results:
            break
    run.write_summary()
    if "erasure" in run.results:
        snippet = format_hook_snippet(directory.get_path("eraser"), context.best_site, provenance["extraction"])
        typer.echo(f"Hook:   {snippet}")
    run.exit_on_failure()


def _print_missing_columns(options: ProbeOptions, inputs: ProbeInputs) -> None:
    for file in inputs.tests.values():
        if inputs.train.examples.source.get("group") and not file.examples.source.get("group"):
            typer.echo(f"Note: {file.path} has no group column, so each of its texts is one group.", err=True)
        if options.negation is not None and file.negations is None and len(inputs.tests) == 1:
            message = f"Note: {file.path} has no --negation column, so CCS is tested on a fifth of the training file."
            typer.echo(message, err=True)
