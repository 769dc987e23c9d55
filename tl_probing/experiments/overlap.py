"""Checks of new rows against earlier ones: overlap in texts or groups, and equal extraction options."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_probing.activations.activations import Activations
from tl_probing.activations.settings import ExtractionSettings
from tl_probing.artifacts.provenance import Provenance
from tl_probing.artifacts.saveable import Saveable
from tl_probing.data.columns import normalize_text
from tl_probing.data.labels import map_distinct


@dataclass(eq=False)
class RowHashes(Saveable, kind="used rows"):
    """Hashes of some rows' texts and named groups. Saving them discloses none of the texts.

    Attributes:
        exempt: Hashes of rows that a `split_by` split held out. They never count as overlapping.
    """

    texts: Int[Tensor, " text"]
    groups: Int[Tensor, " group"]
    exempt: Int[Tensor, " row"] | None = None

    @classmethod
    def from_activations(cls, acts: Activations, index: np.ndarray | slice = slice(None)) -> RowHashes:
        texts = _hash_strings(acts.text_of_rows())[index]
        groups = _hash_named_groups(acts)
        return cls(texts.unique(), (groups[index] if len(groups) else groups).unique())

    def __or__(self, other: RowHashes) -> RowHashes:
        texts = torch.cat([self.texts, other.texts]).unique()
        groups = torch.cat([self.groups, other.groups]).unique()
        return RowHashes(texts, groups, self.exempt)

    def find_overlap(self, acts: Activations) -> Bool[np.ndarray, " row"]:
        """Return the mask of the rows of `acts` that share a text or a named group with these rows."""
        overlaps = torch.isin(_hash_strings(acts.text_of_rows()), self.texts)
        if len(groups := _hash_named_groups(acts)):
            overlaps |= torch.isin(groups, self.groups)
            # A column of integers becomes one of floats in a file or table where any value is missing.
            overlaps |= torch.isin(_hash_strings(map_distinct(_swap_integer_spelling, acts.rows["group"])), self.groups)
        if self.exempt is not None:
            overlaps &= ~torch.isin(_hash_rows(acts), self.exempt)
        return overlaps.numpy()

    def add_rows(self, acts: Activations) -> RowHashes:
        """Return a copy that also holds the rows of `acts`, none of which stays exempt."""
        exempt = None if self.exempt is None else self.exempt[~torch.isin(self.exempt, _hash_rows(acts))]
        return replace(self | RowHashes.from_activations(acts), exempt=exempt)

    def exempt_rows(self, acts: Activations) -> RowHashes:
        """Return a copy in which exactly the rows of `acts` are exempt."""
        return replace(self, exempt=_hash_rows(acts).unique())


def require_same_extraction(expected: Provenance, actual: Provenance, description: str) -> None:
    """Raise `ValueError` if the two records differ in an extraction option that changes what a row represents."""
    settings = [ExtractionSettings.from_provenance(provenance) for provenance in (expected, actual)]
    for option in ("unit", "pool", "heads", "bos"):
        expected_value, actual_value = (getattr(extraction, option) for extraction in settings)
        if actual_value != expected_value:
            raise ValueError(
                f"The {description} were extracted with {option}={actual_value!r}, but it should be {expected_value!r}."
            )


def has_named_groups(acts: Activations) -> bool:
    """Return whether the user supplied the groups. Default groups are not comparable between data sets."""
    return bool(acts.provenance["data"].get("group"))


def _hash_named_groups(acts: Activations) -> Int[Tensor, " row"]:
    """Return an empty tensor if the groups are not named."""
    return _hash_strings(map_distinct(normalize_text, acts.rows["group"]) if has_named_groups(acts) else [])


def _swap_integer_spelling(group: object) -> str:
    """Return "1" for the float 1.0, "1.0" for the integer 1, and the normalized text of any other group."""
    text = normalize_text(group)
    if isinstance(group, float):
        return text.removesuffix(".0")
    return f"{text}.0" if isinstance(group, int) else text


def _hash_rows(acts: Activations) -> Int[Tensor, " row"]:
    keys = zip(acts.rows["position"], acts.text_of_rows(), strict=True)
    return _hash_strings([f"{position} {text}" for position, text in keys])


def _hash_strings(strings: Sequence[str] | np.ndarray) -> Int[Tensor, " string"]:
    return torch.from_numpy(pd.util.hash_array(np.asarray(strings, dtype=object)).view(np.int64))
