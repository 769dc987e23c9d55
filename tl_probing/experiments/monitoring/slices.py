"""The slices of a monitor's units, for thresholds and error rates by slice."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy.typing import ArrayLike

from tl_probing.activations.activations import Activations
from tl_probing.activations.text_activations import find_varying_columns
from tl_probing.data.arguments import as_row_values
from tl_probing.data.columns import find_column

type Slices = str | Sequence[str] | Mapping[str, ArrayLike]
type SliceColumns = dict[str, np.ndarray]


def resolve_slices(by: Slices, acts: Activations, *, by_text: bool) -> SliceColumns:
    """Return each of the columns `by` with a value for each row of `acts`. `by_text` requires one value in a text."""
    if not isinstance(by, Mapping):
        names = [by] if isinstance(by, str) else by
        if not isinstance(names, list | tuple):
            raise TypeError(f"by takes column names, or {{name: a value for each row}}, got {type(by).__name__}.")
        by = {name: acts.rows[find_column(name, acts.rows.columns)] for name in names}
    examples = acts.rows["example"].to_numpy()
    columns = {}
    for name, column in by.items():
        is_per_text = by_text and np.shape(column) == (len(acts.texts),) != (len(acts),)
        values = as_row_values(f"by[{name!r}]", column, len(acts.texts) if is_per_text else len(acts))
        columns[name] = values[examples] if is_per_text else values
        if by_text and find_varying_columns(pd.DataFrame({"example": examples, "value": columns[name]})):
            raise ValueError(f"This monitor flags whole texts, but {name!r} has several values within a text.")
    return columns


def split_slices(columns: SliceColumns, index: Int[np.ndarray, " unit"]) -> dict[str, Int[np.ndarray, " member"]]:
    """Return the members of the slice "all" and of each column's values. `index` has each unit's row."""
    units = pd.Series(np.arange(len(index)))
    slices = {"all": units.to_numpy()}
    for name, values in columns.items():
        slices |= {f"{name} = {value}": group.to_numpy() for value, group in units.groupby(values[index], dropna=False)}
    return slices
