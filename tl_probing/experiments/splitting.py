"""Grouped train/test splits of labeled activations."""

import reprlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from tl_probing.activations.activations import Activations
from tl_probing.artifacts.provenance import Provenance, get_library_versions
from tl_probing.data.arguments import as_seed
from tl_probing.data.columns import find_column, normalize_text
from tl_probing.data.labels import as_array, encode_classes, map_distinct, require_no_missing
from tl_probing.data.splits import encode_groups, merge_linked_groups, split_by_group
from tl_probing.experiments.overlap import RowHashes, require_same_extraction
from tl_probing.lens.hook_points.sites import Sites, match_sites
from tl_probing.probes.estimator import require_common_origin
from tl_probing.probes.probe import Folds, build_grouped_folds, select_dev_rows

_TEST_FRACTION = 0.2


class SplitProvenance(TypedDict):
    """The type of `provenance["split"]`. Sizes are the output of `RowSubset.get_counts`."""

    seed: int
    by: str | None
    test: dict[str, int]
    test_data: Provenance | None
    dropped_for_overlap: int
    held_out: NotRequired[dict[str, dict[str, int]]]
    fit: NotRequired[dict[str, int]]
    dev: NotRequired[dict[str, int]]
    folds: NotRequired[int | None]


@dataclass(frozen=True, eq=False)
class RowSubset:
    """A subset of the rows of `acts`. A site's matrix is sliced only on access.

    Attributes:
        index: The row indices in `acts`.
        groups: The independent units of intervals.
        continuous: Whether the labels are quantities, so that splits are not stratified.
        split_by: A column whose values are the split units. By default, the split units are `groups`.
        source: Another representation of the rows of `acts`, which supplies the matrices.
        label: The column of the labels.
    """

    acts: Activations
    index: Int[np.ndarray, " row"]
    groups: Int[np.ndarray, " row"]
    continuous: bool = False
    split_by: str | None = None
    source: Activations | None = None
    label: Hashable = "label"

    @classmethod
    def from_activations(cls, acts: Activations) -> RowSubset:
        return cls(acts, np.arange(len(acts)), acts.independent_groups())

    @property
    def rows(self) -> pd.DataFrame:
        return self.acts.rows.iloc[self.index].reset_index(drop=True)

    @property
    def labels(self) -> Shaped[np.ndarray, " row"]:
        return self.get_column(self.label)

    def get_column(self, column: Hashable) -> Shaped[np.ndarray, " row"]:
        return as_array(self.acts.rows[column].iloc[self.index])

    def add_label_provenance(self, provenance: Provenance) -> Provenance:
        """Return `provenance` with the name of the label's column, unless that is the default."""
        if self.label == "label":
            return provenance
        return provenance | {"data": provenance.get("data", {}) | {"label": self.label}}

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, site: str) -> Float[Tensor, "row d"]:
        matrix = (self.acts if self.source is None else self.source)[site]
        return matrix if len(self) == len(self.acts) else matrix[self.index]

    def select(self, mask: Bool[np.ndarray, " row"]) -> RowSubset:
        return replace(self, index=self.index[mask], groups=self.groups[mask])

    def encode_labels(self) -> tuple[np.ndarray, Int[np.ndarray, " row"]]:
        """Return the sorted classes and each row's class index."""
        try:
            return encode_classes(self.labels, len(self))
        except ValueError as error:
            if self.label == "label":
                raise
            raise ValueError(f"In the column {self.label!r}: {error}") from None

    def get_counts(self) -> dict[str, int]:
        return {"rows": len(self), "groups": len(np.unique(self.groups))}

    def split(self, fractions: Sequence[float], seed: int) -> list[RowSubset]:
        """Divide the split units in proportion to `fractions`, or the groups if there are fewer units than parts."""
        part_index = split_by_group(self._get_units(len(fractions)), fractions, self._get_strata(), seed)
        return [self.select(part_index == index) for index in range(len(fractions))]

    def build_dev_folds(self, cv: int | None, seed: int) -> Folds:
        """Return the masks of the rows that select hyperparameters: a fifth of the units, or `cv` folds."""
        strata = self._get_strata()
        units = self._get_units(min_count=2)
        return select_dev_rows(strata, units, seed) if cv is None else build_grouped_folds(strata, units, cv, seed)

    def build_examples_table(self, key: str, cells: Sequence[str], **values: np.ndarray) -> pd.DataFrame:
        """Return one table row for each cell and row, from `[cell, row]` arrays. The column `key` names the cell."""
        rows = self.acts.rows[["example", "position", "text", self.label, "group"]]
        table = rows.set_axis(["example", "position", "text", "label", "group"], axis=1)
        table = table.iloc[np.tile(self.index, len(cells))].reset_index(drop=True)
        table.insert(0, key, pd.Series(list(cells)).array.repeat(len(self)))
        return table.assign(**{name: array.ravel() for name, array in values.items()})

    def _get_strata(self) -> np.ndarray | None:
        """Return the classes of the column `label`, so that every other label column gets the same split."""
        # A sequence of labeled tokens usually holds most classes, so its rarest class is not a useful stratum.
        if self.continuous or self.acts.provenance.get("data", {}).get("token_labels"):
            return None
        try:
            return replace(self, label="label").encode_labels()[1]
        except ValueError:
            if self.label == "label":
                raise
            return None

    def _get_units(self, min_count: int = 0) -> Int[np.ndarray, " row"]:
        """Return each row's split unit, or its group if there are fewer than `min_count` split units."""
        if self.split_by is None:
            return self.groups
        rows = self.rows
        units = encode_split_column(rows, self.split_by)
        is_constant_in_text = pd.Series(units).groupby(rows["example"]).nunique().max() == 1
        if is_constant_in_text:
            units = merge_linked_groups(units, self.acts.text_of_rows()[self.index])
        return units if len(np.unique(units)) >= min_count else self.groups


@dataclass(frozen=True, eq=False)
class TrainTestSplit:
    """The output of `split_train_test`.

    Attributes:
        fit: The rows for training and model selection.
        test: The rows for scoring only.
        dropped_count: The number of training rows that were dropped because they overlap the test rows.
        held_out: The named test sets.
    """

    fit: RowSubset
    test: RowSubset
    dropped_count: int
    seed: int
    sites: list[str]
    held_out: dict[str, RowSubset] = field(default_factory=dict)

    @property
    def site(self) -> str:
        """The site of a split that was made with `single_site`."""
        (site,) = self.sites
        return site

    @property
    def test_sets(self) -> list[RowSubset]:
        """`test`, then the named sets."""
        return [self.test, *self.held_out.values()]

    @property
    def has_separate_test_data(self) -> bool:
        return self.test.acts is not self.fit.acts

    def build_split_table(self, is_dev: Bool[np.ndarray, " fit_row"] | bool = False) -> pd.DataFrame:
        """Return each row's assignment to train, dev or test."""
        columns = ["example", "position", "label", "group"]
        fit_rows = self.fit.rows[columns].assign(split="train")
        fit_rows.loc[np.broadcast_to(is_dev, len(fit_rows)), "split"] = "dev"
        rows = pd.concat([fit_rows, self.test.rows[columns].assign(split="test")], ignore_index=True)
        return rows[["split", *columns]].astype({"group": str})

    def build_provenance(self, dev_folds: Folds | None = None) -> Provenance:
        """Return the training activations' provenance, with the split and the library versions."""
        split: SplitProvenance = {
            "seed": self.seed,
            "test": self.test.get_counts(),
            "test_data": self.test.acts.provenance["data"] if self.has_separate_test_data else None,
            "dropped_for_overlap": self.dropped_count,
            "by": self.fit.split_by,
            "held_out": {name: subset.get_counts() for name, subset in self.held_out.items()},
        }
        if dev_folds is not None:
            split["fit"] = self.fit.get_counts()
            split["dev"] = self.fit.select(dev_folds.sum(axis=0) > 0).get_counts()
            split["folds"] = len(dev_folds) if len(dev_folds) > 1 else None
        return self.fit.acts.provenance | {"split": split, "versions": get_library_versions()}


def split_train_test(
    acts: Activations,
    test: Activations | Mapping[str, Activations] | None,
    seed: int,
    allow_overlap: bool = False,
    *,
    split_by: str | None = None,
    sites: Sites | None = None,
    single_site: bool = False,
    continuous: bool = False,
    labels: Sequence[Hashable] = ("label",),
    control_columns: Sequence[Hashable] = (),
) -> TrainTestSplit:
    """Split labeled activations so that no group or text is in both the training and the test rows.

    Args:
        acts: The labeled activations.
        test: Separate test rows; training rows that overlap them are dropped. With None or a mapping of named test
            sets, a fifth of the split units is held out, and each named set loses its rows that overlap training.
        seed: The random seed of the split.
        allow_overlap: Drop no rows.
        split_by: A column whose values are the split units, instead of the groups.
        sites: The sites to use. By default, all.
        single_site: Require exactly one site and no named test sets.
        continuous: Whether the labels are quantities rather than classes.
        labels: The label columns, which every set must have. The subsets get the first.
        control_columns: Further columns that every set must have.
    """
    if single_site and isinstance(test, Mapping):
        raise TypeError(f"test must be one Activations, got the named sets {list(test)}. probe_sweep takes several.")
    seed = as_seed(seed)
    named_sets = dict(test) if isinstance(test, Mapping) else {}
    test_sets = list(named_sets.values()) if test is None or isinstance(test, Mapping) else [test]
    for argument in (acts, *test_sets):
        require_activations(argument)
        for column in dict.fromkeys([*labels, *control_columns]):
            require_labels(argument.rows, column)
    if split_by is not None:
        encode_split_column(acts.rows, split_by)
    site_names = acts.sites if sites is None else match_sites(sites, acts.sites)
    if single_site and len(site_names) > 1:
        raise ValueError(f"site must name one site, such as a sweep's best_site, got {sites!r}.")
    for test_set in test_sets:
        require_compatible_test_set(acts, test_set, site_names)
        for column in () if continuous else labels:
            _require_common_label(acts, test_set, column)

    def select_all_rows(source: Activations) -> RowSubset:
        return replace(RowSubset.from_activations(source), label=labels[0])

    all_rows = replace(select_all_rows(acts), continuous=continuous, split_by=split_by)
    if isinstance(test, Activations):
        is_dropped = find_rows_to_drop(RowHashes.from_activations(test).find_overlap(acts), allow_overlap)
        test_rows = select_all_rows(test)
        return TrainTestSplit(all_rows.select(~is_dropped), test_rows, int(is_dropped.sum()), seed, site_names)

    is_test = select_test_rows(all_rows._get_units(), all_rows._get_strata(), seed)
    fit_rows = all_rows.select(~is_test)
    test_rows = all_rows.select(is_test)
    # A score on new values of `split_by` varies with those values, so they are the units of intervals.
    test_rows = replace(test_rows, groups=test_rows._get_units(min_count=2))
    held_out = {name: select_all_rows(test_set) for name, test_set in named_sets.items()}
    if not allow_overlap:
        held_out = {name: _drop_training_overlap(name, subset, fit_rows) for name, subset in held_out.items()}
    return TrainTestSplit(fit_rows, test_rows, 0, seed, site_names, held_out)


def select_test_rows(units: np.ndarray, strata: np.ndarray | None, seed: int) -> Bool[np.ndarray, " row"]:
    """Return the mask of the rows in a stratified fifth of the units."""
    return split_by_group(units, [1 - _TEST_FRACTION, _TEST_FRACTION], strata, seed) == 1


def find_rows_to_drop(overlaps_test: Bool[np.ndarray, " row"], allow_overlap: bool) -> Bool[np.ndarray, " row"]:
    """Return the mask of the training rows to drop, or raise `ValueError` if none would remain."""
    is_dropped = overlaps_test & (not allow_overlap)
    if is_dropped.all():
        raise ValueError(
            "Every training row shares its text or its group with the test rows. Use separate test data; or pass "
            "allow_overlap=True if the overlap is what you are testing; or pass test={name: test} to probe_sweep "
            "to score it on held-out groups only."
        )
    return is_dropped


def encode_split_column(rows: pd.DataFrame, split_by: str) -> Int[np.ndarray, " row"]:
    """Return an integer code for each value of the column `split_by`, ignoring case and whitespace."""
    if not isinstance(split_by, str):
        raise TypeError(f"split_by must be the name of a column, got {reprlib.repr(split_by)}.")
    values = rows[find_column(split_by, rows.columns)]
    require_no_missing(values, split_by)
    return encode_groups(map_distinct(normalize_text, values))


def require_activations(acts: object) -> None:
    if not isinstance(acts, Activations):
        raise TypeError(f"Expected Activations, from tlp.extract, got {type(acts).__name__}.")


def require_labels(rows: pd.DataFrame, column: Hashable = "label") -> None:
    if column not in rows:
        raise ValueError(f"The training rows and every test set must have the column {column!r}, but one lacks it.")
    is_missing = pd.isna(rows[column].array)
    if column == "label" and is_missing.all():
        raise ValueError(
            "These rows have no labels. Read them with a label, or pass labels= to extract. "
            "If the labels are in another column, use acts.select_label(column)."
        )
    if is_missing.any():
        require_no_missing(rows[column], "label" if column == "label" else f"label {column!r}")


def require_compatible_test_set(train: Activations, test: Activations, sites: Sequence[str]) -> None:
    """Raise `ValueError` unless `test` has the model and the extraction options of `train`, and all of `sites`."""
    require_common_origin(train.provenance, test.provenance, "The training and test rows")
    if missing_sites := [site for site in sites if site not in test.sites]:
        raise ValueError(f"The test activations lack {', '.join(missing_sites)}.")
    require_same_extraction(train.provenance, test.provenance, "test rows")


def _require_common_label(train: Activations, test: Activations, column: Hashable) -> None:
    train_labels, test_labels = (set(acts.rows[column].unique().tolist()) for acts in (train, test))
    if not train_labels & test_labels:
        raise ValueError(
            "The training and test rows share no label: "
            f"{sorted(train_labels, key=str)[:5]} against {sorted(test_labels, key=str)[:5]}."
        )


def _drop_training_overlap(name: str, test_set: RowSubset, fit_rows: RowSubset) -> RowSubset:
    overlaps = RowHashes.from_activations(fit_rows.acts, fit_rows.index).find_overlap(test_set.acts)
    if overlaps.all():
        raise ValueError(f"Every row of the set {name!r} shares its text or its group with the training rows.")
    return test_set.select(~overlaps)
