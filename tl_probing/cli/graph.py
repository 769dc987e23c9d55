"""`tl-probing graph`: the graph random-walk study, from a model name to a report."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import networkx as nx
import typer

import tl_probing as tlp
from tl_probing.cli.errors import attribute_errors
from tl_probing.graphs.settings import PRESETS, StudySettings
from tl_probing.graphs.task.edge_list import read_graph
from tl_probing.graphs.task.structure import require_walkable
lazy from tl_probing.cli.model import load_model, validate_device
lazy from tl_probing.cli.output.checkpoints import open_checkpoint_directory
lazy from tl_probing.cli.output.directory import OutputDirectory
lazy from tl_probing.cli.output.run import REPORT_NAME, CommandRun, silence_non_main_ranks
lazy from tl_probing.graphs.causal.induction import resolve_head_count
lazy from tl_probing.graphs.geometry.bases import compute_spectral_layout
lazy from tl_probing.graphs.study import Study, list_parts
lazy from tl_probing.graphs.task.graph_task import GraphTask
lazy from tl_probing.results.result import Result

_NOT_LEARNED_MESSAGE = "The other parts were skipped, because they would analyze noise."
_SETTINGS_BY_OPTION = {
    "--vocabulary": ("vocabulary",),
    "--mixtures": ("mixtures",),
    "--walks": ("n_walks",),
    "--length": ("length",),
    "--pairs": ("n_pairs", "n_edited_pairs"),
    "--withheld-walks": ("n_withheld_walks",),
    "--pair-length": ("pair_length",),
    "--contexts": ("n_contexts",),
    "--controls": ("n_controls", "n_head_sets"),
    "--heads": ("n_heads",),
    "--seed": ("seed",),
}


def run_graph_command(
    graph_specifications: str,
    settings: StudySettings,
    output_directory: Path,
    *,
    words: str | None,
    model_name: str,
    device: str | None,
    dtype: str | None,
) -> None:
    """Validate the options, then run each part of the study and write its outputs."""
    graphs = read_graphs(graph_specifications)
    with silence_non_main_ranks():
        input_paths = [Path(text).expanduser() for text in _split_list(graph_specifications)]
        directory = OutputDirectory(output_directory, input_paths)
        directory.validate(
            [REPORT_NAME, *(name for part in list_parts(len(graphs)) for name in _get_output_names(part))]
        )
        validate_device(device)
        model = load_model(model_name, device, dtype)
        with attribute_errors("--heads"):
            resolve_head_count(model, settings.n_heads)
        word_list = None if words is None else _split_list(words)
        if word_list is not None:
            with attribute_errors("--words"):
                GraphTask(graphs, model.tokenizer, settings.vocabulary, word_list)
        run_study(Study(model, graphs, settings, words=word_list, progress=True), directory)


def run_study(study: Study, directory: OutputDirectory) -> None:
    """Run the parts of `study` that have no checkpoint, and write all of them to `directory`."""
    description = study.describe()
    settings = study.settings
    title = f"{description['model']['name']} on random walks: {' and '.join(description['task'])}"
    subtitle = (
        f"{settings.n_walks} walks of {settings.length:,} words for each mixture, on {settings.vocabulary} words; "
        f"seed {settings.seed}. Prompt pairs have {settings.pair_length:,} words, which the graphs share."
    )
    run = CommandRun(directory, title, subtitle, list_parts(len(study.task.names)))

    def run_part(name: str, compute: Callable[[], Result]) -> Result:
        with run.catch_failure(name):
            result = _load_or_compute(checkpoint_directory / name, compute)
            outputs = dict(zip(_get_output_names(name), (result, result.table, result.examples), strict=False))
            run.add_result(name, result, outputs, is_first=name == "conclusion")
        if run.has_failed:
            run.write_summary()
            run.exit_on_failure()
        return result

    with open_checkpoint_directory(directory.root, description) as checkpoint_directory:
        is_learned = "belief" in dict(study.run(run_part))
        # The study has skipped the parts that remain.
        run.pending_steps.clear()
        run.write_summary([] if is_learned else [_NOT_LEARNED_MESSAGE])


def build_settings(preset: str, values: Mapping[str, Any]) -> StudySettings:
    """Override a preset with `values`, which maps options such as `--walks` to a value or None."""
    settings = PRESETS[preset]
    for option, value in values.items():
        if value is not None:
            names = _SETTINGS_BY_OPTION[option]
            with attribute_errors(option, *names):
                settings = replace(settings, **dict.fromkeys(names, value))
    return settings


def parse_mixtures(text: str) -> tuple[float, ...]:
    """Parse the value of `--mixtures`."""
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise ValueError(f"--mixtures must be comma-separated numbers, such as 0,0.5,1, got {text!r}.") from None


def read_graphs(text: str) -> dict[str, nx.Graph]:
    """Parse the value of `--graphs`. The keys are short names, or the full specifications if two names are equal."""
    specifications = _split_list(text)
    if not 2 <= len(specifications) == len(set(specifications)):
        raise ValueError(f"--graphs must be two or more different graphs, such as grid:4x4,ring:16, got {text!r}.")
    with attribute_errors("--graphs"):
        names, graphs = zip(*map(read_graph, specifications), strict=True)
        graphs_by_name = dict(zip(names if len(set(names)) == len(names) else specifications, graphs, strict=True))
        for name, graph in graphs_by_name.items():
            require_walkable(graph, name)
            compute_spectral_layout(graph)
    return graphs_by_name


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _get_output_names(part: str) -> list[str]:
    """Return the paths of a part's result, its table and, if it has any, its rows for each pair or walk."""
    has_examples = part not in ("belief", "geometry", "conclusion")
    return [f"results/{part}", f"{part}.csv", *[f"examples/{part}.csv"] * has_examples]


def _load_or_compute(checkpoint: Path, compute: Callable[[], Result]) -> Result:
    if checkpoint.exists():
        typer.echo(f"{checkpoint.name.capitalize()}: loaded from a checkpoint", err=True)
        return tlp.load(checkpoint)
    typer.echo(checkpoint.name.capitalize(), err=True)
    result = compute()
    result.save(checkpoint)
    return result
