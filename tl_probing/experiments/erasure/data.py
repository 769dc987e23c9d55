"""The data of amnesic probing: its datasets, the properties to retain, and the three-way split."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tl_probing.activations.activations import Activations
from tl_probing.activations.extract import extract
from tl_probing.activations.inputs import tokenize_examples
from tl_probing.activations.plan import Pool
from tl_probing.activations.token_labels import plan_labeled_rows
from tl_probing.data.examples import Examples
from tl_probing.experiments.erasure.masked_rows import extract_masked_rows
from tl_probing.experiments.erasure.methods import require_erasable
from tl_probing.experiments.splitting import RowSubset, require_labels, split_train_test
from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import Position
from tl_probing.lens.tokenization.tokens import Prompts

type Retain = str | Sequence[str] | Mapping[str, Examples | Sequence[Examples]] | None
type PropertyValues = dict[LabeledDataset, pd.Series]

TARGET_PROPERTY = "label"
_POSITION_PROPERTY = "late position"
# Below these limits, one class of the position property has too few rows for a probe.
_MIN_LATE_FRACTION = 0.25
_MIN_POSITION_ROWS = 50


@dataclass(eq=False)
class LabeledDataset:
    """A labeled dataset. Its rows are planned and validated at once, and extracted on first use.

    Attributes:
        mask_token_id: If it is set before the extraction, each row's token is replaced by it.
    """

    model: Model
    data: Prompts
    sites: list[str]
    pos: Position | None
    pool: Pool | None
    truncate: bool
    progress: bool
    mask_token_id: int | None = None

    def __post_init__(self) -> None:
        self.examples, self.tokens = tokenize_examples(self.model, self.data, truncate=self.truncate)
        self.plan = plan_labeled_rows(self.model, self.examples, self.tokens, self.pos, self.pool)
        require_labels(self.plan.rows)
        require_erasable(self.plan)

    @cached_property
    def acts(self) -> Activations:
        """The activations at `sites`."""
        options: dict[str, Any] = {"truncate": self.truncate, "progress": self.progress}
        if self.mask_token_id is None:
            return extract(self.model, self.data, self.sites, pos=self.pos, pool=self.pool, **options)
        return extract_masked_rows(
            self.model, self.examples, self.tokens, self.plan, self.sites, self.mask_token_id, **options
        )


class DatasetSubset(NamedTuple):
    """Some rows of a dataset."""

    dataset: LabeledDataset
    subset: RowSubset


class AmnesicSplit(NamedTuple):
    """The rows that fit erasers, the rows that fit probes, and the held-out rows. They share no group or text."""

    train: LabeledDataset
    eraser_subset: RowSubset
    probe_subset: RowSubset
    held_out: dict[str, DatasetSubset]

    @classmethod
    def from_datasets(
        cls,
        train: LabeledDataset,
        held_out: Mapping[str, LabeledDataset],
        seed: int,
        allow_overlap: bool,
        split_by: str | None,
    ) -> AmnesicSplit:
        """Split `train`. A held-out set that is `train` itself stands for a grouped test split of it."""
        splits = {
            name: split_train_test(
                train.acts, None if dataset is train else dataset.acts, seed, allow_overlap, split_by=split_by
            )
            for name, dataset in held_out.items()
        }
        all_rows = RowSubset.from_activations(train.acts)
        fit = all_rows.select(np.all([np.isin(all_rows.index, split.fit.index) for split in splits.values()], axis=0))
        if not len(fit):
            raise ValueError("Every training row shares its text or its group with one of the held-out sets.")
        is_split_from_train = train in held_out.values()
        fit = replace(fit, split_by=None if is_split_from_train else split_by)
        eraser_subset, probe_subset = fit.split([1, 1], seed)
        test_subsets = {name: DatasetSubset(dataset, splits[name].test) for name, dataset in held_out.items()}
        return cls(train, eraser_subset, probe_subset, test_subsets)

    def get_subsets(self) -> list[RowSubset]:
        return [self.eraser_subset, self.probe_subset, *(test.subset for test in self.held_out.values())]

    def replace_subsets(self, subsets: Sequence[RowSubset]) -> AmnesicSplit:
        """Return this split with other copies of its subsets, given in the order of `get_subsets`."""
        eraser_subset, probe_subset, *test_subsets = subsets
        tests = zip(self.held_out.items(), test_subsets, strict=True)
        held_out = {name: test._replace(subset=subset) for (name, test), subset in tests}
        return AmnesicSplit(self.train, eraser_subset, probe_subset, held_out)

    def describe_sizes(self) -> dict[str, Any]:
        """Return the row and group counts of each subset, for provenance."""
        return {
            "eraser_fit": self.eraser_subset.get_counts(),
            "probe_fit": self.probe_subset.get_counts(),
            "held_out": {name: test.subset.get_counts() for name, test in self.held_out.items()},
        }


def collect_properties(
    train: LabeledDataset, held_out: Sequence[LabeledDataset], retain: Retain
) -> dict[str, PropertyValues]:
    """Return the values of the label and of each property to retain. A property may be missing from some rows."""
    datasets = [train, *held_out]
    properties = {TARGET_PROPERTY: {dataset: dataset.plan.rows["label"] for dataset in datasets}}
    if retain is None:
        positions = train.plan.rows["position"]
        is_late = {dataset: dataset.plan.rows["position"] > positions.median() for dataset in datasets}
        if is_late[train].mean() > _MIN_LATE_FRACTION and len(positions) >= _MIN_POSITION_ROWS:
            properties[_POSITION_PROPERTY] = is_late
        return properties
    for name in [retain] if isinstance(retain, str) else retain:
        if name == TARGET_PROPERTY:
            raise ValueError(f"retain cannot contain {name!r}, which is the property that is erased.")
        annotations = retain[name] if isinstance(retain, Mapping) else None
        properties[name] = {dataset: _get_property_values(dataset, name, annotations) for dataset in datasets}
    return properties


def _get_property_values(
    dataset: LabeledDataset, name: str, annotations: Examples | Sequence[Examples] | None
) -> pd.Series:
    rows = dataset.plan.rows
    if annotations is not None:
        value_by_key: dict[tuple[Any, ...], Any] = {}
        for examples in [annotations] if isinstance(annotations, Examples) else annotations:
            if not isinstance(examples, Examples):
                raise TypeError(
                    f"retain[{name!r}] must be the same texts as Examples, with that property as their label."
                )
            value_by_key.update(zip(_build_row_keys(examples, examples.rows), examples.rows["label"], strict=True))
        values = pd.Series([value_by_key.get(key) for key in _build_row_keys(dataset.examples, rows)], dtype=object)
    elif name in rows:
        values = rows[name]
    else:
        raise ValueError(f"There is no column {name!r} to retain. The rows have {', '.join(map(str, rows))}.")
    if values.isna().all():
        raise ValueError(f"The training rows and every held-out set need values of {name!r}, but one has none.")
    return values


def _build_row_keys(examples: Examples, rows: pd.DataFrame) -> list[tuple[Any, ...]]:
    """Identify each row across datasets by its text and, for a word, its character span."""
    texts = [examples.texts[example] for example in rows["example"]]
    span_columns = [rows[column] for column in ("start", "end", "text")] if examples.unit == "word" else []
    return list(zip(texts, *span_columns, strict=True))
