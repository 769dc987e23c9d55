"""HTML rendering of results: one section for a notebook, or a self-contained page."""

import base64
import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from tl_probing.artifacts.provenance import Provenance
from tl_probing.results.figures import render_png
from tl_probing.results.verdicts import get_opening

# These limits bound the size of a section, whatever the number of classes, sites or examples.
_LIMITS = {"rows": 400, "columns": 50, "cell_characters": 4_000, "provenance_characters": 50_000}
_MAX_EXPANDED_ROWS = 30
# On a narrow screen, a figure scrolls rather than shrinks below this scale.
_MIN_PIXELS_PER_INCH = 64

# Takes a heading and a table, writes the table to a file, and returns the file's path relative to the page.
type TableExporter = Callable[[str, pd.DataFrame], str]


class Reportable(Protocol):
    """The members of `Result` that a report uses. `Result` imports this module for its notebook display."""

    title: ClassVar[str]
    definitions: ClassVar[Mapping[str, str]]
    table: pd.DataFrame
    provenance: Provenance

    def summary(self) -> str: ...
    def plot(self) -> Figure: ...
    def details(self) -> dict[str, pd.DataFrame]: ...


class Section(NamedTuple):
    """A rendered result, with the title and the conclusion that the page's table of contents gives for it."""

    title: str
    conclusion: str
    html: str

    @classmethod
    def from_result(cls, result: Reportable, html: str) -> Section:
        return cls(result.title, _truncate_text(get_opening(result.summary()), _LIMITS["cell_characters"]), html)


def render_report(title: str, results: Sequence[Reportable], subtitle: str = "") -> str:
    """Render results as one HTML page that needs no other file and no network.

    The page opens with a table of contents that gives each result's conclusion. Tables over 30 rows are collapsed.
    Each table is limited to 400 rows, 50 columns and 4,000 characters in a cell, and the page says what was omitted.

    Args:
        title: The page's heading.
        results: `Result` objects. One section is rendered for each, in order.
        subtitle: The text under the heading.

    Returns:
        The HTML document.
    """
    sections = [Section.from_result(result, render_section(result, expand_details=True)) for result in results]
    return render_page(title, sections, subtitle)


def render_page(title: str, sections: Sequence[Section], subtitle: str = "", notices: Sequence[str] = ()) -> str:
    """Combine sections into a page, with each of `notices` highlighted above them."""
    return render_template("report.html", title=title, subtitle=subtitle, notices=notices, sections=sections)


def render_section(
    result: Reportable, *, expand_details: bool = False, export_table: TableExporter | None = None
) -> str:
    """Render one result. `export_table` is called for each table that exceeds the limits."""
    tables = []
    for index, (heading, table) in enumerate([("Table", result.table), *result.details().items()]):
        view = _truncate_table(table)
        view["attribute"] = f"result.details()[{heading!r}]" if index else "result.table"
        view["file"] = export_table(heading, table) if view["omissions"] and export_table else None
        is_expanded = (index == 0 or (expand_details and index == 1)) and len(table) <= _MAX_EXPANDED_ROWS
        tables.append(view | {"heading": heading, "row_count": len(table), "is_expanded": is_expanded})
    figure = result.plot()
    return render_template(
        "section.html",
        title=result.title,
        summary=_truncate_text(result.summary(), _LIMITS["cell_characters"]),
        definitions=result.definitions,
        image=base64.b64encode(render_png(figure)).decode(),
        image_min_width=round(_MIN_PIXELS_PER_INCH * figure.get_figwidth()),
        tables=tables,
        provenance=_truncate_text(
            json.dumps(result.provenance, indent=2, ensure_ascii=False, default=str), _LIMITS["provenance_characters"]
        ),
    )


def render_template(name: str, **variables: Any) -> str:
    """Render a file of the `templates` directory, escaping every variable."""
    return _get_template_environment().get_template(name).render(**variables)


@cache
def _get_template_environment() -> Environment:
    return Environment(loader=PackageLoader("tl_probing.results"), autoescape=True, trim_blocks=True)


def _truncate_table(table: pd.DataFrame) -> dict[str, Any]:
    """Format the part of `table` that is within the limits, and describe what is omitted."""
    visible = table.iloc[: _LIMITS["rows"], : _LIMITS["columns"]]
    header = [str(name).replace("_", " ") for name in visible.columns]
    rows = [header, *([*map(_format_cell, row)] for row in visible.itertuples(index=False, name=None))]
    omissions = [
        f"the first {visible_count:,} of {total_count:,} {axis}"
        for axis, visible_count, total_count in zip(("rows", "columns"), visible.shape, table.shape, strict=True)
        if visible_count < total_count
    ]
    max_length = _LIMITS["cell_characters"]
    if any(len(cell) > max_length for row in rows for cell in row):
        omissions.append(f"the first {max_length:,} characters of a cell")
    header, *body = ([_truncate_text(cell, max_length) for cell in row] for row in rows)
    alignments = ["right" if dtype.kind in "biuf" else "left" for dtype in visible.dtypes]
    return {"header": header, "rows": body, "alignments": alignments, "omissions": omissions}


def _truncate_text(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    return f"{text[:max_length]}... ({len(text) - max_length:,} more characters)"


def _format_cell(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else f"{value:.3f}" if abs(float(value)) >= 1e-3 or value == 0 else f"{value:.1e}"
    return "" if value is None or value is pd.NA else str(value)
