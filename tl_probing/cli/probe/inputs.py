"""Reading the files of `tl-probing probe`, and resolving the options that name their columns and classes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tl_probing as tlp
from tl_probing.cli.errors import attribute_errors
from tl_probing.cli.probe.options import ProbeOptions
from tl_probing.data.columns import (
    INPUT_PREFIX,
    LOCATION_COLUMNS,
    ROLE_COLUMNS,
    find_column,
    match_columns,
    normalize_text,
)
from tl_probing.data.examples import Examples
from tl_probing.data.labels import as_continuous_labels, encode_classes
from tl_probing.data.readers.column_types import MISSING
from tl_probing.data.readers.example_set import EXAMPLE_FILE
from tl_probing.data.readers.suffixes import WORKBOOK_SUFFIXES


@dataclass(frozen=True)
class InputFile:
    """One data file. `negations` is None without `--negation`, and for a test file that lacks that column."""

    path: Path
    examples: Examples
    negations: Examples | None = None


@dataclass(frozen=True)
class ProbeInputs:
    """The data, and the options that refer to it.

    Attributes:
        tests: The `--test` files, by the name of their held-out set.
        split_column: The column of the training rows that `--split-by` names; `transfer_column` likewise.
        monitored_class: The label that `--monitor` names, in the labels' type.
        label_columns: With `--also-label`, the columns of the rows that hold the label and the further ones.
        control_column: The column of the rows that `--control-label` names.
    """

    train: InputFile
    tests: dict[str, InputFile]
    split_column: str | None
    transfer_column: str | None
    monitored_class: Any
    label_columns: list[str]
    control_column: str | None

    @property
    def files(self) -> list[InputFile]:
        return [self.train, *self.tests.values()]


def read_inputs(options: ProbeOptions) -> ProbeInputs:
    """Read every file, and raise `ValueError` if an option names a column or a class that does not exist."""
    paths = [options.file or EXAMPLE_FILE, *(options.test or [])]
    if missing := [path for path in paths if not path.exists()]:
        raise ValueError(f"The file {missing[0]} does not exist.")
    if options.sheet is not None and not any(map(_is_workbook, paths)):
        raise ValueError(f"--sheet {options.sheet!r} applies only to a workbook, but {paths[0]} is not one.")
    train = _read_file(paths[0], options, is_test=False)
    tests = {path.stem: _read_file(path, options, is_test=True) for path in paths[1:]}
    main_label = train.examples.source["label"]
    label_names = [main_label, *options.also_label] if options.also_label else []
    columns = {}
    for name in filter(None, [*label_names, options.control_label]):
        is_reserved = name in (*ROLE_COLUMNS, *LOCATION_COLUMNS) and not name == main_label == "label"
        columns[name] = INPUT_PREFIX * is_reserved + name
        with attribute_errors("--also-label" if name in label_names else "--control-label"):
            label_options = replace(options, label=name, negation=None)
            train = _add_label_column(train, columns[name], label_options, is_test=False)
            tests = {key: _add_label_column(tests[key], columns[name], label_options, is_test=True) for key in tests}
    labels = train.examples.rows["label"]
    (as_continuous_labels if options.is_regression else encode_classes)(labels, len(labels))
    return ProbeInputs(
        train,
        tests,
        split_column=_resolve_column("--split-by", options.split_by, train.examples),
        transfer_column=_resolve_column("--transfer-by", options.transfer_by, train.examples),
        monitored_class=None if options.monitor is None else _resolve_class(options.monitor, labels.unique().tolist()),
        label_columns=[columns[name] for name in label_names],
        control_column=columns[options.control_label] if options.control_label else None,
    )


def _add_label_column(file: InputFile, column: str, options: ProbeOptions, *, is_test: bool) -> InputFile:
    """Read the file again for `options.label`, so that its values are parsed as any label's are."""
    is_main_label = options.label == file.examples.source["label"]
    other = file.examples if is_main_label else _read_file(file.path, options, is_test=is_test).examples
    rows = file.examples.rows
    if options.is_treebank:
        # A word without a value has no row, so the two tables can differ.
        keys = ["example", "start", "end", "text", "occurrence"]
        words, other_words = (
            table.assign(occurrence=table.groupby(keys[:-1]).cumcount()) for table in (rows, other.rows)
        )
        values = words[keys].merge(other_words, how="left", on=keys)["label"]
        if other.texts != file.examples.texts or values.isna().any():
            raise ValueError(f"Every labeled word of {file.path} must have a value of {options.label!r}.")
    else:
        values = other.rows["label"]
    return replace(file, examples=replace(file.examples, rows=rows.assign(**{column: values.array})))


def _read_file(path: Path, options: ProbeOptions, *, is_test: bool) -> InputFile:
    if options.is_treebank:
        return InputFile(path, _read_treebank(path, options, is_test=is_test))
    text_column = "text" if options.text is None else options.text
    group_column = None if is_test else options.group
    examples = _read_table(path, options, text_column, group_column)
    if is_test and options.group is not None and (options.group == text_column or _has_column(options.group, examples)):
        group_column = options.group
        examples = _read_table(path, options, text_column, group_column)
    if options.negation is None or (is_test and not _has_column(options.negation, examples)):
        return InputFile(path, examples)
    with attribute_errors("--negation"):
        return InputFile(path, examples, _read_table(path, options, options.negation, group_column))


def _read_treebank(path: Path, options: ProbeOptions, *, is_test: bool) -> Examples:
    label = "upos" if options.label is None else options.label
    if options.group != "document":
        return tlp.read_conllu(path, label)
    try:
        return tlp.read_conllu(path, label, "document")
    except ValueError:
        if not is_test:
            raise
        # A test file need not mark its documents. Any other error occurs again here.
        return tlp.read_conllu(path, label)


def _read_table(path: Path, options: ProbeOptions, text_column: str, group_column: str | None) -> Examples:
    return tlp.read_table(
        path,
        text_column,
        "label" if options.label is None else options.label,
        group_column,
        missing=() if options.keep_labels else MISSING,
        sheet=options.sheet if _is_workbook(path) else None,
    )


def _is_workbook(path: Path) -> bool:
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def _has_column(name: str, examples: Examples) -> bool:
    """Whether the file has the column `name`, apart from those that the reader adds to every file."""
    return bool(match_columns(name, examples.rows.columns.drop(["example", "group"])))


def _resolve_column(option: str, name: str | None, examples: Examples) -> str | None:
    if name is None:
        return None
    with attribute_errors(option):
        return find_column(name, examples.rows.columns)


def _resolve_class(name: str, classes: list[Any]) -> Any:
    matches = [label for label in classes if str(label) == name]
    matches = matches or [label for label in classes if normalize_text(label) == normalize_text(name)]
    if len(matches) != 1:
        listed = ", ".join(map(repr, classes[:20])) + ", ..." * (len(classes) > 20)
        raise ValueError(f"--monitor must be one of the classes {listed}, got {name!r}.")
    return matches[0]
