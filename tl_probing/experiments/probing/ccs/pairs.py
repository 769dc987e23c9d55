"""Contrast pairs (statements and their negations), and their train/test split."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from tl_probing.activations.activations import Activations
from tl_probing.activations.settings import ExtractionSettings
from tl_probing.data.splits import merge_linked_groups
from tl_probing.experiments.overlap import RowHashes, has_named_groups, require_same_extraction
from tl_probing.experiments.splitting import (
    RowSubset,
    encode_split_column,
    find_rows_to_drop,
    require_compatible_test_set,
    select_test_rows,
)
from tl_probing.probes.ccs import encode_two_classes
from tl_probing.probes.estimator import require_common_origin


@dataclass(frozen=True, eq=False)
class ContrastPairs:
    """Statements and their negations.

    Attributes:
        yes: The statements, which hold the pairs' labels and groups.
        no: All negations, with the row indices of `yes.acts`.
        units: The split unit of each pair: its group, or its value of a `split_by` column.
    """

    yes: RowSubset
    no: Activations
    units: Int[np.ndarray, " pair"]

    @classmethod
    def from_activations(cls, yes: Activations, no: Activations, split_by: str | None = None) -> ContrastPairs:
        _require_paired(yes, no)
        # One pair's statement can be another's negation, so texts link pairs across the two sides.
        texts = np.concatenate([yes.text_of_rows(), no.text_of_rows()])

        def link_by_text(codes: np.ndarray) -> np.ndarray:
            return merge_linked_groups(texts, np.tile(codes, 2))[: len(yes)]

        groups = link_by_text(yes.independent_groups())
        units = groups if split_by is None else link_by_text(encode_split_column(yes.rows, split_by))
        return cls(RowSubset(yes, np.arange(len(yes)), groups), no, units)

    @property
    def has_labels(self) -> bool:
        return bool(self.yes.acts.rows["label"].notna().any())

    def __len__(self) -> int:
        return len(self.yes)

    @property
    def sides(self) -> list[RowSubset]:
        return [self.yes, replace(self.yes, acts=self.no)]

    def get_texts(self) -> list[list[str]]:
        """Return the statements and the negations."""
        return [[side.acts.texts[example] for example in side.rows["example"]] for side in self.sides]

    def select(self, mask: Bool[np.ndarray, " pair"]) -> ContrastPairs:
        """Return a subset, whose groups for cross-validation and intervals are its units if it has at least two."""
        yes = self.yes.select(mask)
        units = self.units[mask]
        return ContrastPairs(replace(yes, groups=units) if len(np.unique(units)) > 1 else yes, self.no, units)


def split_pairs(
    pairs: ContrastPairs, test: ContrastPairs | None, seed: int, allow_overlap: bool
) -> tuple[ContrastPairs, ContrastPairs]:
    """Return training and test pairs by the rules of `split_train_test`, applied to both sides of each pair."""
    codes = encode_two_classes(pairs.yes.labels, len(pairs))[1] if pairs.has_labels else None
    if test is None:
        is_test = select_test_rows(pairs.units, codes, seed)
        return pairs.select(~is_test), pairs.select(is_test)

    require_compatible_test_set(pairs.yes.acts, test.yes.acts, pairs.yes.acts.sites)
    if pairs.has_labels != test.has_labels:
        raise ValueError("Label both the training and the test pairs, or neither: training labels determine the sign.")
    if pairs.has_labels:
        classes = set(pairs.yes.labels.tolist())
        if unknown := set(test.yes.labels.tolist()) - classes:
            raise ValueError(f"The training pairs' labels are {classes}, but a test pair's is {unknown.pop()!r}.")
    test_hashes = RowHashes.from_activations(test.yes.acts) | RowHashes.from_activations(test.no)
    overlaps_test = test_hashes.find_overlap(pairs.yes.acts) | test_hashes.find_overlap(pairs.no)
    return pairs.select(~find_rows_to_drop(overlaps_test, allow_overlap)), test


def _require_paired(yes: Activations, no: Activations) -> None:
    for side in (yes, no):
        if ExtractionSettings.from_provenance(side.provenance).unit != "text":
            raise ValueError("CCS requires one row for each text. Extract at one position, or pass pool= to extract.")
    if len(yes) != len(no):
        raise ValueError(f"yes and no must have the same number of rows, got {len(yes)} and {len(no)}.")
    require_common_origin(yes.provenance, no.provenance, "yes and no")
    require_same_extraction(yes.provenance, no.provenance, "negations")
    if set(yes.sites) != set(no.sites):
        raise ValueError(f"yes and no must have the same sites, got {yes.sites} and {no.sites}.")
    statements, negations = (np.array(side.texts, dtype=object)[side.rows["example"].to_numpy()] for side in (yes, no))
    if (identical := np.flatnonzero(statements == negations)).size:
        index = identical[0]
        raise ValueError(f"In pair {index}, the statement and its negation are identical: {statements[index]!r}.")
    for column in ("label", "group") if has_named_groups(yes) and has_named_groups(no) else ("label",):
        values = pd.DataFrame({"yes": yes.rows[column], "no": no.rows[column]}).dropna()
        # A negation may have its statement's label or the opposite one, so any one-to-one mapping is valid.
        if not len(values.drop_duplicates()) == values["yes"].nunique() == values["no"].nunique():
            raise ValueError(f"The two sides' {column}s do not match, so their rows are not in the same order.")
    if yes.rows["label"].isna().all() and no.rows["label"].notna().any():
        raise ValueError("Only the negations have labels. Label the statements, which come first.")
