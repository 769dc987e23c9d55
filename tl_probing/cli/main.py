"""The options of the `tl-probing` commands. The modules that import torch are imported when a command runs."""

from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from tl_probing.cli.choices import Baseline, DataType, MDLCode, Pooling, Preset, ProbeFamily, Vocabulary
from tl_probing.cli.errors import print_errors
from tl_probing.cli.probe.options import ProbeOptions
lazy from tl_probing.cli.graph import build_settings, parse_mixtures, run_graph_command
lazy from tl_probing.cli.probe.command import run_probe_command

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

OutputOption = Annotated[Path, Option(help="The output directory. A previous result in it moves to earlier/N.")]
ModelOption = Annotated[str, Option(help="A Hugging Face model name, or a local directory.")]
DeviceOption = Annotated[str | None, Option(help="The model's device, such as cuda:1. [default: a GPU if available]")]
DataTypeOption = Annotated[DataType | None, Option(help="The type of the model's weights. [default: float32]")]
SeedOption = Annotated[int, Option(min=0, max=2**32 - 1, help="The random seed of sampling, splits and controls.")]


def make_flag(name: str, description: str) -> Any:
    """Create a boolean option that has no --no- form."""
    return Option(f"--{name}", help=description)


@app.callback()
def main() -> None:
    """Probing and erasure for TransformerLens models, with the controls built in."""


@app.command("probe")
def run_probe(
    out: OutputOption,
    file: Annotated[Path | None, typer.Argument(help="A .conllu treebank, or a table: CSV, JSONL, Excel, ...")] = None,
    example: Annotated[bool, make_flag("example", "Use the small treebank that the package includes.")] = False,
    text: Annotated[str | None, Option(help="A table's column of texts or chats. [default: text]")] = None,
    label: Annotated[str | None, Option(help="The column or feature to predict. [default: upos, or label]")] = None,
    also_label: Annotated[
        list[str] | None, Option(help="A further column or feature, for a joint sweep of all labels. May be repeated.")
    ] = None,
    control_label: Annotated[
        str | None, Option(help="A column or feature with the labels of the sweep's control task. [default: random]")
    ] = None,
    group: Annotated[
        str | None,
        Option(
            help="A column whose rows are never split apart; the text column, for no groups; or 'document' for a "
            "treebank. [default: the column 'group', if there is one]"
        ),
    ] = None,
    sheet: Annotated[str | None, Option(help="A workbook's sheet, if several have these columns.")] = None,
    keep_labels: Annotated[
        bool, make_flag("keep-labels", "Read labels such as NA and . as classes, not as missing values.")
    ] = False,
    test: Annotated[
        list[Path] | None, Option(help="A test file. Repeat it for named held-out sets. [default: a fifth of FILE]")
    ] = None,
    split_by: Annotated[str | None, Option(help="A column whose values every step holds out, not groups.")] = None,
    model: ModelOption = "gpt2",
    site: Annotated[str, Option(help="A hook name, with * for the layer.")] = "blocks.*.hook_resid_post",
    pool: Annotated[
        Pooling | None, Option(help="How the tokens of a word or text become one row. [default: last]")
    ] = None,
    truncate: Annotated[bool, make_flag("truncate", "Truncate texts that exceed the model's context.")] = False,
    probe: Annotated[
        ProbeFamily,
        Option(help="The probe family. 'ridge' is for numeric labels; those after it read all tokens of a text."),
    ] = ProbeFamily.linear,
    estimator: Annotated[
        str | None, Option(help="A scikit-learn classifier or regressor to use as the probe, such as LinearSVC.")
    ] = None,
    balanced: Annotated[bool, make_flag("balanced", "Give every class equal weight in the probe's loss.")] = False,
    mdl: Annotated[MDLCode | None, Option(help="Add the labels' description length under this code.")] = None,
    baseline: Annotated[list[Baseline] | None, Option(help="Add a baseline to the sweep. May be repeated.")] = None,
    diagnose: Annotated[bool, make_flag("diagnose", "Compare a linear and an MLP probe at each site.")] = False,
    capacity: Annotated[bool, make_flag("capacity", "Vary the probe's width and penalty at the best site.")] = False,
    transfer_by: Annotated[str | None, Option(help="A column: train on each of its values, test on all.")] = None,
    negation: Annotated[str | None, Option(help="A column with each statement's negation, for CCS.")] = None,
    monitor: Annotated[str | None, Option(help="A class: save and test a calibrated monitor that flags it.")] = None,
    false_positive_rate: Annotated[
        float | None, Option(help="Set the monitor's threshold at this rate, such as 0.01. [default: fewest errors]")
    ] = None,
    amnesic: Annotated[bool, make_flag("amnesic", "Test whether the model uses the label at the best site.")] = False,
    store: Annotated[Path | None, Option(help="A directory to stream activations to, and to resume from.")] = None,
    device: DeviceOption = None,
    dtype: DataTypeOption = None,
    seed: SeedOption = 0,
) -> None:
    """Probe every layer with a control task, then erase the label at the best layer."""
    values = {name: _unwrap_enums(value) for name, value in locals().items()}
    with print_errors():
        run_probe_command(ProbeOptions(**values))


@app.command("graph")
def run_graph(
    out: OutputOption,
    model: ModelOption = "gpt2",
    graphs: Annotated[
        str, Option(help="Two or more of grid:ROWSxCOLUMNS, ring:NODES or a file with an edge on each line.")
    ] = "grid:4x4,ring:16",
    vocabulary: Annotated[
        Vocabulary, Option(help="How many words the graphs share in the accuracy curves.")
    ] = Vocabulary.disjoint,
    words: Annotated[str | None, Option(help="Single-token words for the nodes, between commas.")] = None,
    preset: Annotated[
        Preset, Option(help="The defaults of the sizes below. 'paper' is the full protocol, for a GPU.")
    ] = Preset.quick,
    mixtures: Annotated[str | None, Option(help="Total weights of the graphs after the first: 0,0.5,1.")] = None,
    walks: Annotated[int | None, Option(help="The number of walks for each mixture.")] = None,
    length: Annotated[int | None, Option(help="The number of words in each of those walks.")] = None,
    pairs: Annotated[int | None, Option(help="The number of prompt pairs to erase, patch and steer.")] = None,
    withheld_walks: Annotated[int | None, Option(help="The number of walks that withhold an edge.")] = None,
    pair_length: Annotated[int | None, Option(help="The number of words in each prompt of a pair.")] = None,
    contexts: Annotated[int | None, Option(help="The number of walks per graph that fit probes and vectors.")] = None,
    controls: Annotated[int | None, Option(help="The number of samples of each control.")] = None,
    heads: Annotated[int | None, Option(help="The number of induction heads to ablate.")] = None,
    device: DeviceOption = None,
    dtype: DataTypeOption = None,
    seed: SeedOption = 0,
) -> None:
    """Test whether the model infers a graph from a random walk. Repeat the command to resume an interrupted run."""
    with print_errors():
        overrides = {
            "--vocabulary": vocabulary.value,
            "--mixtures": None if mixtures is None else parse_mixtures(mixtures),
            "--walks": walks,
            "--length": length,
            "--pairs": pairs,
            "--withheld-walks": withheld_walks,
            "--pair-length": pair_length,
            "--contexts": contexts,
            "--controls": controls,
            "--heads": heads,
            "--seed": seed,
        }
        settings = build_settings(preset.value, overrides)
        run_graph_command(
            graphs, settings, out, words=words, model_name=model, device=device, dtype=_unwrap_enums(dtype)
        )


def _unwrap_enums(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_unwrap_enums, value)]
    return value.value if isinstance(value, Enum) else value
