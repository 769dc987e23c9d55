"""Column lookup that ignores case, spacing and Unicode form."""

import textwrap
import unicodedata
from collections.abc import Iterable
from typing import Any

# `rows` reserves these names, so an input column that has one of them is renamed with `INPUT_PREFIX`.
ROLE_COLUMNS = ("text", "label", "group")
LOCATION_COLUMNS = ("example", "position", "pooled_positions", "start", "end")
INPUT_PREFIX = "input_"

_MAX_LISTED_CHARACTERS = 1_000


def normalize_text(name: Any) -> str:
    """Normalize the case, spacing and Unicode form of `name`."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).split()).casefold()


def normalize_name(name: Any) -> str:
    """Normalize `name` as `normalize_text` does, and remove a final period."""
    return normalize_text(name).removesuffix(".")


def match_columns(name: Any, columns: Iterable[Any]) -> list[Any]:
    """Return the columns equal to `name` or, if there are none, those equal to it after normalization."""
    columns = list(columns)
    exact_matches = [column for column in columns if column == name]
    return exact_matches or [column for column in columns if normalize_text(column) == normalize_text(name)]


def find_column(name: Any, columns: Iterable[Any]) -> Any:
    """Return the one column that matches `name`. For a location column, the renamed input column has priority.

    Raises:
        ValueError: If no column matches, or several do.
    """
    columns = list(columns)
    matches = match_columns(INPUT_PREFIX + name, columns) if name in LOCATION_COLUMNS else []
    matches = matches or match_columns(name, columns)
    if not matches:
        listed = textwrap.shorten(", ".join(map(str, columns)), _MAX_LISTED_CHARACTERS)
        raise ValueError(f"There is no column {name!r}. The columns are: {listed}.")
    if len(matches) > 1:
        raise ValueError(f"The column {name!r} is ambiguous: the header has {matches}.")
    return matches[0]


def resolve_roles(columns: Iterable[Any], text: str, label: str | None, group: str | None) -> dict[str, Any]:
    """Map "text", "label" and "group" to their columns. `group` defaults to the column "group", if there is one."""
    columns = list(columns)
    names = {"text": text, "label": label, "group": group}
    roles = {role: find_column(name, columns) for role, name in names.items() if name is not None}
    # A column "group" that holds the labels, such as control and treatment, does not also hold the groups.
    if group is None and match_columns("group", (column for column in columns if column not in roles.values())):
        roles["group"] = find_column("group", columns)
    return roles
