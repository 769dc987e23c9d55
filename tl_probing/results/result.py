"""The base class of experiment results."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
lazy from matplotlib.figure import Figure

from tl_probing.artifacts.provenance import Provenance
from tl_probing.artifacts.saveable import Saveable
lazy from tl_probing.lens.hook_points.sites import get_layer
lazy from tl_probing.results.figures import UserAxes
lazy from tl_probing.results.report import render_section

_MAX_PRINTED_ROWS = 40
_MAX_PRINTED_WIDTH = 120


@dataclass(eq=False, repr=False)
class Result(Saveable, ABC):
    """The base class of experiment results, which provides saving, notebook display and `render_report`.

    A subclass sets `title`, implements `summary` and `plot`, and names a kind so that it can be saved:
    `class Mine(Result, kind="mine")`. To add fields, decorate it with `@dataclass(eq=False, repr=False)`.

    Attributes:
        table: A tidy table of the findings, with their controls and intervals. If it has a `site` column, it also
            has an integer `layer`, which is missing for a site outside the blocks.
        examples: The per-example values that `table` aggregates.
        provenance: The model, the data and the settings.
    """

    title: ClassVar[str] = "Result"
    # The terms that a report defines under the summary.
    definitions: ClassVar[Mapping[str, str]] = {}

    table: pd.DataFrame
    examples: pd.DataFrame
    provenance: Provenance

    def __post_init__(self) -> None:
        self.table = add_layer_column(self.table)

    def _finish_loading(self) -> None:
        self.table = add_layer_column(self.table)

    @abstractmethod
    def summary(self) -> str:
        """Describe the findings.

        Returns:
            A few sentences of plain text, computed from the tables.
        """

    @abstractmethod
    def plot(self, ax: UserAxes = None) -> Figure:
        """Plot the findings.

        Args:
            ax: The matplotlib axes to draw into, one for each part of the plot, or a single one for its first part.
                Defaults to a new figure.

        Returns:
            A matplotlib figure, which displays in a notebook and has `savefig`.
        """

    def details(self) -> dict[str, pd.DataFrame]:
        """Return the tables that a report shows after `table`.

        Returns:
            The tables, by heading.
        """
        return {}

    def __repr__(self) -> str:
        return f"{self.summary()}\n\n{_format_table(self.table)}"

    def _repr_html_(self) -> str:
        return render_section(self)


def add_layer_column(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with an integer `layer` column after its `site` column, if it has only the latter."""
    if "site" not in table or "layer" in table:
        return table
    layer_by_site = {site: get_layer(site) for site in table["site"].unique() if isinstance(site, str)}
    layers = pd.array(list(map(layer_by_site.get, table["site"].tolist())), dtype="Int64")
    table = table.copy(deep=False)
    table.insert(table.columns.get_loc("site") + 1, "layer", layers if layers.isna().any() else layers.astype(int))
    return table


def stack_tables(tables: Mapping[Any, pd.DataFrame], key: str) -> pd.DataFrame:
    """Concatenate tables, with their names in a first column named `key`."""
    return pd.concat(tables, names=[key, None]).reset_index(key).reset_index(drop=True)


def format_estimate(value: float, low: float, high: float, format_spec: str) -> str:
    """Format a value for a sentence, with its interval unless `low` is NaN."""
    return f"{value:{format_spec}}" + (
        "" if pd.isna(low) else f" (95% interval {low:{format_spec}} to {high:{format_spec}})"
    )


def _format_table(table: pd.DataFrame) -> str:
    """Format the first columns of `table` that fit a terminal, and state how many are omitted."""
    text = ""
    for count in range(1, table.shape[1] + 1):
        wider = table.iloc[:, :count].to_string(index=False, float_format="{:.3f}".format, max_rows=_MAX_PRINTED_ROWS)
        if text and wider.find("\n") > _MAX_PRINTED_WIDTH:
            return f"{text}\n[{count - 1} of {table.shape[1]} columns; all are in .table]"
        text = wider
    return text
