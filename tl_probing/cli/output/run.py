"""Running a command's steps, and writing each one's outputs and the report as soon as it finishes."""

import re
import textwrap
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO

import pandas as pd
import typer

from tl_probing.artifacts.distributed import alone, get_world_size, is_main_process, run_on_main_rank
from tl_probing.artifacts.saveable import Saveable
from tl_probing.cli.errors import EXPECTED_ERRORS, format_message
from tl_probing.cli.output.directory import OutputDirectory
from tl_probing.results.result import Result
from tl_probing.results.spreadsheet import write_csv
lazy from tl_probing.results.report import Section, render_page, render_section

REPORT_NAME = "report.html"
_INTERRUPTED_EXIT_CODE = 130

# Tables and saveable objects by their relative path in the output directory.
type Outputs = Mapping[str, pd.DataFrame | Saveable]


class CommandRun:
    """The finished and the failed steps of one command. Of several ranks, only the main one writes.

    Attributes:
        pending_steps: The names of the steps that have not finished. The report lists them.
        results: The result of each step whose outputs were written.
    """

    def __init__(self, directory: OutputDirectory, title: str, subtitle: str, step_names: Sequence[str]) -> None:
        self.directory = directory
        self.pending_steps = list(step_names)
        self.results: dict[str, Result] = {}
        self._title = title
        self._subtitle = subtitle
        self._sections: dict[str, Section] = {}
        self._failures: list[str] = []
        self._is_interrupted = False

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    @property
    def can_continue(self) -> bool:
        """Whether further steps may run. After a failure, ranks may no longer be in the same collective call."""
        return not self._is_interrupted and (not self._failures or get_world_size() == 1)

    @contextmanager
    def catch_failure(self, step_name: str) -> Iterator[None]:
        """Record an exception or Ctrl-C as the failure of a step, instead of raising it."""
        try:
            yield
        except KeyboardInterrupt:
            self._is_interrupted = True
            self._failures.append(f"The {step_name} step was interrupted.")
        except EXPECTED_ERRORS as error:
            self._failures.append(f"The {step_name} step failed: {format_message(error)}")
        except Exception as error:
            traceback.print_exception(error)
            self._failures.append(f"The {step_name} step failed: {type(error).__name__}: {format_message(error)}")

    def add_result(self, step_name: str, result: Result, outputs: Outputs, *, is_first: bool = False) -> None:
        """Write the outputs of a finished step, and add its `result` at the end or the start of the report."""
        # The outputs are written before the plot is rendered, so a rendering error cannot lose them.
        run_on_main_rank(lambda: self._write_outputs(outputs))
        self.results = {step_name: result} | self.results if is_first else self.results | {step_name: result}
        self.pending_steps.remove(step_name)
        run_on_main_rank(lambda: self._add_section(step_name, result))

    def write_summary(self, notes: Sequence[str] = ()) -> None:
        """Write the final report, and print each result's summary. `notes` appear in both."""
        if not self.results or not is_main_process():
            return
        with alone():
            self._write_report(notes)
        paragraphs = [f"[{name}] {result.summary()}" for name, result in self.results.items()]
        for paragraph in (*paragraphs, *notes):
            typer.echo("\n" + textwrap.fill(paragraph, 100))
        typer.echo(f"\nReport: {self.directory.get_path(REPORT_NAME)}")

    def exit_on_failure(self) -> None:
        """If a step failed, print which one and why, and exit with a non-zero status."""
        for failure in self._failures:
            typer.echo(f"Error: {failure}", err=True)
        if self._failures:
            raise typer.Exit(_INTERRUPTED_EXIT_CODE if self._is_interrupted else 1)

    def _write_outputs(self, outputs: Outputs) -> None:
        self.directory.publish(
            {
                name: partial(write_csv, output) if isinstance(output, pd.DataFrame) else output.save
                for name, output in outputs.items()
            }
        )

    def _add_section(self, step_name: str, result: Result) -> None:
        def export_table(heading: str, table: pd.DataFrame) -> str:
            name = f"tables/{step_name}-{'-'.join(re.findall(r'[a-z0-9]+', heading.lower()))}.csv"
            self._write_outputs({name: table})
            return self.directory.get_path(name).relative_to(self.directory.location).as_posix()

        html = render_section(result, expand_details=True, export_table=export_table)
        self._sections[step_name] = Section.from_result(result, html)
        self._write_report()

    def _write_report(self, notes: Sequence[str] = ()) -> None:
        notices = [*notes, *self._failures]
        if self.pending_steps:
            notices.append(f"This report is incomplete. Unfinished steps: {', '.join(self.pending_steps)}.")
        sections = [self._sections[name] for name in self.results if name in self._sections]
        page = render_page(self._title, sections, self._subtitle, notices)
        self.directory.publish({REPORT_NAME: lambda file: file.write_text(page, encoding="utf-8")})


@contextmanager
def silence_non_main_ranks() -> Iterator[None]:
    """Discard what every rank but the main one prints."""
    if is_main_process():
        yield
        return
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        yield
