"""Converting the `label` and `control_labels` arguments of a sweep to columns of the rows."""

import reprlib
from collections.abc import Hashable, KeysView, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tl_probing.activations.activations import Activations
from tl_probing.data.arguments import as_row_values, require_ordered
from tl_probing.data.columns import find_column
from tl_probing.data.labeled_tokens import align_with_tokens, get_token_values, is_per_token
from tl_probing.experiments.splitting import require_activations

type Labels = str | int | Sequence[str | int]
type ControlLabels = str | ArrayLike | Mapping[Any, str | ArrayLike] | None


def is_label_list(label: Labels) -> bool:
    """Return whether the `label` argument is a collection of columns, instead of one."""
    return hasattr(label, "__len__") and not isinstance(label, str)


def find_label_columns(label: Any, acts: Activations) -> list[Hashable]:
    """Return the distinct columns of `acts.rows` that the `label` argument names."""
    require_activations(acts)
    # The keys of a dict are a `Set` too, but they are ordered.
    require_ordered("label", list(label) if isinstance(label, KeysView) else label)
    names = list(label) if is_label_list(label) else [label]
    if not names:
        raise ValueError("label must contain at least one column.")
    available = acts.rows.columns.tolist()
    columns = [find_column(name, available) for name in names]
    if len(set(columns)) < len(columns):
        raise ValueError(f"label must name each column of acts.rows at most once, got {reprlib.repr(label)}.")
    return columns


def add_control_columns(
    acts: Activations, columns: Sequence[Hashable], control_labels: ControlLabels, has_test_sets: bool
) -> tuple[Activations, dict[Hashable, Hashable]]:
    """Return `acts` with the user's control labels among its columns, and the control column of each label."""
    if control_labels is None:
        return acts, {}
    by_label: Mapping[Any, Any] = dict.fromkeys(columns, control_labels)
    if isinstance(control_labels, Mapping):
        by_label = control_labels
        if by_label.keys() != set(columns):
            raise ValueError(
                f"control_labels must have a key for each label, {reprlib.repr(columns)}, "
                f"got {reprlib.repr(list(by_label))}."
            )
    rows = acts.rows.copy(deep=False)
    added_columns: dict[int, str] = {}
    for values in by_label.values():
        if not isinstance(values, str) and id(values) not in added_columns:
            if has_test_sets:
                raise ValueError("With test=, control_labels must name a column that acts and every test set have.")
            name = "control_labels"
            while name in rows:
                name += "_"
            rows[name] = _convert_control_values(values, acts)
            rows = rows.copy()
            added_columns[id(values)] = name
    control_columns = {
        column: find_column(values, rows.columns) if isinstance(values, str) else added_columns[id(values)]
        for column, values in by_label.items()
    }
    return replace(acts, rows=rows) if added_columns else acts, control_columns


def _convert_control_values(values: Any, acts: Activations) -> np.ndarray:
    if isinstance(values, Set) or acts.token_ids is None or not is_per_token(values):
        if hasattr(values, "__len__") and len(acts) != len(values) == len(acts.texts):
            return as_row_values("control_labels", values, len(acts.texts))[acts.rows["example"].to_numpy()]
        return as_row_values("control_labels", values, len(acts))
    attention_mask = (acts.token_ids >= 0).numpy()
    return get_token_values(align_with_tokens("control_labels", values, attention_mask), attention_mask, acts.rows)
