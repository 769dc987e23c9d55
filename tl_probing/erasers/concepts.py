"""Parsing and encoding of the concepts to erase: categorical, continuous, or several of each."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.data.labels import as_array, encode_classes, require_no_missing
from tl_probing.erasers.eraser import require_rank_below_width
from tl_probing.numerics.rows import require_finite

type Labels = ArrayLike | Mapping[Hashable, ArrayLike] | pd.DataFrame
type Continuous = bool | Collection[Hashable]
Kind = Literal["classes", "quantity", "indicator"]


class Concept(NamedTuple):
    """One value for each row. An indicator is one column of a matrix of zeros and ones."""

    values: np.ndarray
    kind: Kind


def parse_concepts(labels: Labels, row_count: int, continuous: Continuous) -> dict[Hashable, Concept]:
    """Return the concepts in `labels` by name. A mapping or a DataFrame holds several."""
    labels_by_name = dict(labels.items()) if isinstance(labels, Mapping | pd.DataFrame) else {"label": labels}
    if not labels_by_name:
        raise ValueError("labels must contain at least one concept, got none.")
    if isinstance(labels, pd.DataFrame) and labels.columns.has_duplicates:
        raise ValueError(f"The columns of labels must have distinct names, got {labels.columns.tolist()}.")
    continuous_names = _get_continuous_names(labels_by_name, continuous)
    is_indicator_frame = isinstance(labels, pd.DataFrame) and all(dtype.kind == "b" for dtype in labels.dtypes)
    concepts: dict[Hashable, Concept] = {}
    for name, column in labels_by_name.items():
        values = as_array(column)
        if values.ndim not in (1, 2) or len(values) != row_count:
            raise ValueError(
                f"Expected a value of {name!r} for each of {row_count} rows, but their shape is {values.shape}. "
                "Several concepts go in a dict."
            )
        if name in continuous_names or values.ndim == 2 or is_indicator_frame:
            concepts |= _parse_numeric_concept(name, values, "quantity" if name in continuous_names else "indicator")
        else:
            require_no_missing(values, str(name))
            concepts[name] = Concept(values, "classes")
    return concepts


class ConceptEncoder:
    """An encoder of label batches as numeric columns. A class gets the next column when it first appears."""

    def __init__(self, width: int, continuous: Continuous) -> None:
        self._width = width
        self._continuous = continuous
        self._kinds: dict[Hashable, Kind] = {}
        self._classes: dict[Hashable, dict[Any, None]] = {}
        self._columns: dict[tuple[Hashable, Any], int] = {}

    def __call__(self, labels: Labels, row_count: int) -> Float[Tensor, "row k"]:
        concepts = parse_concepts(labels, row_count, self._continuous)
        kinds = {name: concept.kind for name, concept in concepts.items()}
        if self._kinds and kinds != self._kinds:
            raise ValueError(f"Every batch must hold the same concepts, but {self._kinds} were followed by {kinds}.")
        self._kinds = kinds
        entries = [
            (self._encode_classes(name, values), 1.0) if kind == "classes" else (self._get_column_index(name), values)
            for name, (values, kind) in concepts.items()
        ]
        columns = np.zeros((row_count, len(self._columns)))
        for column, values in entries:
            columns[np.arange(row_count), column] = values
        return torch.from_numpy(columns)

    def validate_classes(self) -> None:
        """Check the classes of all batches together, because one batch may hold a single class."""
        for name in self._classes:
            self._validate_classes(name)

    def _get_column_index(self, name: Hashable, label: Any = None) -> int:
        return self._columns.setdefault((name, label), len(self._columns))

    def _encode_classes(self, name: Hashable, values: np.ndarray) -> np.ndarray:
        codes, classes = pd.factorize(values)
        seen = self._classes.setdefault(name, {})
        seen |= dict.fromkeys(classes.tolist())
        if len(seen) > 1:
            self._validate_classes(name)
        return np.array([self._get_column_index(name, label) for label in classes.tolist()])[codes]

    def _validate_classes(self, name: Hashable) -> None:
        seen = self._classes[name]
        encode_classes(np.fromiter(seen, dtype=object), len(seen))
        require_rank_below_width(len(seen) - 1, self._width)


def describe_continuous(continuous: Continuous) -> Continuous:
    return continuous if isinstance(continuous, bool | str) else list(continuous)


def make_constant_labels_error() -> ValueError:
    return ValueError("The labels are the same in every row, so there is nothing to erase.")


def _get_continuous_names(labels_by_name: Collection[Hashable], continuous: Continuous) -> Collection[Hashable]:
    if isinstance(continuous, bool):
        return labels_by_name if continuous else ()
    names = [continuous] if isinstance(continuous, str) else continuous
    if unknown := [name for name in names if name not in labels_by_name]:
        raise ValueError(f"continuous names {unknown}, but the concepts are {list(labels_by_name)}.")
    return names


def _parse_numeric_concept(name: Hashable, values: np.ndarray, kind: Kind) -> dict[Hashable, Concept]:
    if values.dtype.kind not in "biuf":
        raise ValueError(f"Expected numbers for {name!r}, got dtype {values.dtype} and shape {values.shape}.")
    floats = values.astype(float)
    require_finite(torch.from_numpy(floats), "The labels")
    if kind == "indicator" and not np.isin(floats, (0, 1)).all():
        raise ValueError(
            "A matrix of labels must hold only zeros and ones. Pass classes as one label per row, "
            "several concepts as a dict, or quantities with continuous=True."
        )
    if floats.ndim == 1:
        return {name: Concept(floats, kind)}
    return {f"{name}[{index}]": Concept(column, kind) for index, column in enumerate(floats.T)}
