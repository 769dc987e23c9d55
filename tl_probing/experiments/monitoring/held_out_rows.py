"""Selecting and scoring the rows on which a monitor is calibrated or evaluated."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from tl_probing.activations.activations import Activations
from tl_probing.activations.text_activations import build_sequences
from tl_probing.experiments.monitoring.scorer import ERROR_SUBJECT, Aggregation, Scorer, ScoreStream
from tl_probing.experiments.monitoring.training_rows import as_row_activations
from tl_probing.experiments.overlap import RowHashes, require_same_extraction
from tl_probing.experiments.splitting import RowSubset, require_labels
from tl_probing.lens.fingerprint.setup_guard import require_same_setup


class UnitScores(NamedTuple):
    """The scores of the units that a monitor flags.

    Attributes:
        rows: The row whose score is each unit's.
        scores: The output of `Monitor.judge` for each unit.
        unit_of_row: The unit of each of the scored rows.
    """

    rows: RowSubset
    scores: pd.DataFrame
    unit_of_row: Int[np.ndarray, " row"]

    def reduce_any(self, row_mask: np.ndarray) -> np.ndarray:
        """Return which units have a row in `row_mask`."""
        return np.bincount(self.unit_of_row, row_mask) > 0

    def describe_units(self, aggregation: Aggregation) -> pd.DataFrame:
        """Return the units' table rows. That of a text has the whole text, and the deciding token as `token`."""
        rows = self.rows.rows[["example", "position", "text", "label", "group"]]
        if aggregation is None:
            return rows
        return rows.assign(token=rows["text"], text=[self.rows.acts.texts[example] for example in rows["example"]])


def select_unused_rows(monitor: Scorer, acts: Activations, used: RowHashes, transfer: bool) -> RowSubset:
    """Check that `acts` is extracted like the training rows, and return its rows that do not overlap `used`."""
    acts = as_row_activations(acts)
    if not transfer:
        require_same_setup(monitor.provenance, acts.provenance, ERROR_SUBJECT)
    require_same_extraction(monitor.provenance, acts.provenance, "rows")
    if (is_used := used.find_overlap(acts)).all():
        raise ValueError(
            "Every row shares its text or its group with the monitor's training or calibration rows. Use other "
            "rows, or create the monitor with Monitor.fit, which holds some out."
        )
    return RowSubset.from_activations(acts).select(~is_used)


def find_positives(monitor: Scorer, subset: RowSubset) -> Bool[np.ndarray, " row"]:
    require_labels(subset.rows)
    labels = subset.labels.tolist()
    classes = monitor.probe.classes_.tolist()
    unknown = set(labels) - set(classes)
    # With more than two classes, a class that is absent from the training rows counts as negative.
    if unknown and (len(classes) == 2 or unknown == set(labels)):
        raise ValueError(f"The probe's classes are {classes}, but the rows have the label {unknown.pop()!r}.")
    return np.array([label == monitor.positive for label in labels])


def score_rows(monitor: Scorer, subset: RowSubset) -> pd.DataFrame:
    """Return `Monitor.judge` of each row of `subset`. A few texts are in memory at a time."""
    sequences = build_sequences(subset.acts, monitor.site, subset.index)
    measured = np.zeros((len(subset.acts), 2))
    for chunk in sequences.iterate_chunks():
        values = ScoreStream(monitor).measure(chunk.read(), chunk.get_text_indices())
        measured[chunk.get_row_indices()] = values.cpu().numpy()
    return monitor.judge(measured[subset.index])


def score_units(monitor: Scorer, subset: RowSubset) -> UnitScores:
    scores = score_rows(monitor, subset)
    if monitor.aggregation is None:
        return UnitScores(subset, scores, np.arange(len(subset)))
    rows = subset.rows
    keys = rows["position"] if monitor.aggregation == "last" else scores["score"].fillna(np.inf)
    is_deciding = rows.index.isin(keys.groupby(rows["example"]).idxmax())
    unit_of_row = pd.Index(rows["example"][is_deciding]).get_indexer(rows["example"])
    return UnitScores(subset.select(is_deciding), scores[is_deciding].reset_index(drop=True), unit_of_row)


def score_labeled_units(monitor: Scorer, subset: RowSubset) -> tuple[UnitScores, Bool[np.ndarray, " unit"]]:
    """Return the units' scores, and which units have a positive row."""
    is_positive = find_positives(monitor, subset)
    units = score_units(monitor, subset)
    return units, units.reduce_any(is_positive)
