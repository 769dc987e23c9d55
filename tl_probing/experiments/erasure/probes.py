"""Probing before and after an erasure: for the label (completeness), and for other properties (selectivity)."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.data.labels import as_array, encode_classes
from tl_probing.erasers.eraser import Eraser
from tl_probing.experiments.erasure.data import TARGET_PROPERTY, AmnesicSplit, DatasetSubset, PropertyValues
from tl_probing.experiments.erasure.methods import erase_for_probing
from tl_probing.probes.linear import DEFAULT_PENALTIES, LinearProbe
from tl_probing.probes.majority import compute_chance_accuracy, find_majority_label
from tl_probing.probes.mlp import MLPProbe
from tl_probing.probes.probe import Probe, select_dev_rows
from tl_probing.results.intervals import build_interval_columns, compute_accuracy_gap_interval
from tl_probing.results.verdicts import decide_verdict

type Probabilities = Float[np.ndarray, "row classes"]


class _LabeledRows(NamedTuple):
    """The rows of a subset that have a value of one property."""

    indices: Int[np.ndarray, " row"]
    labels: np.ndarray
    groups: Int[np.ndarray, " row"]


def probe_site(
    site: str, erasers: Mapping[str, Eraser], split: AmnesicSplit, properties: Mapping[str, PropertyValues], seed: int
) -> Iterator[dict[str, Any]]:
    """Yield a row of the probes table for each property, probe type, method and held-out set."""
    subsets = [DatasetSubset(split.train, split.probe_subset), *split.held_out.values()]
    intact_train, *intact_tests = (subset[site] for _, subset in subsets)
    erased = {method: erase_for_probing(eraser, intact_train, *intact_tests) for method, eraser in erasers.items()}
    for property_name, values in properties.items():
        train, *tests = (_select_labeled_rows(values, subset, property_name) for subset in subsets)
        is_target = property_name == TARGET_PROPERTY
        probes: dict[str, Probe] = {"linear": LinearProbe(C=DEFAULT_PENALTIES)}
        if is_target:
            probes["MLP"] = MLPProbe(n_seeds=1, seed=seed)
        for probe_name, probe in probes.items():
            before = _fit_probe(probe, intact_train, train, seed)
            for method, (erased_train, *erased_tests) in erased.items():
                after = _fit_probe(probe, erased_train, train, seed)
                for name, test, intact, edited in zip(split.held_out, tests, intact_tests, erased_tests, strict=True):
                    run = {"site": site, "method": method, "seed": seed, "held_out": name}
                    scores = _score_probes(before, after, intact, edited, train, test, is_target)
                    yield run | {"property": property_name, "probe": probe_name} | scores


def compute_completeness(after: Probabilities) -> float:
    """Return 1 if the probabilities on erased rows are uniform, and 0 if they are one-hot."""
    class_count = after.shape[1]
    return float(np.mean(1 - class_count / (class_count - 1) * _compute_total_variation(after, 1 / class_count)))


def compute_selectivity(before: Probabilities, after: Probabilities) -> float:
    """Return 1 if the erasure left the probabilities unchanged, and 0 if it moved them as far as possible."""
    max_distance = np.maximum(1 - before.min(axis=1), before.max(axis=1))
    return float(np.mean(1 - _compute_total_variation(after, before) / max_distance))


def _select_labeled_rows(values: PropertyValues, rows: DatasetSubset, property_name: str) -> _LabeledRows:
    labels = values[rows.dataset].iloc[rows.subset.index]
    indices = np.flatnonzero(labels.notna())
    if not len(indices):
        raise ValueError(f"Too few rows have a value of {property_name!r}: after the split, one subset has none.")
    return _LabeledRows(indices, as_array(labels.iloc[indices]), rows.subset.groups[indices])


def _fit_probe(probe: Probe, rows: Tensor, train: _LabeledRows, seed: int) -> Probe:
    classes, codes = encode_classes(train.labels, len(train.indices))
    return probe.fit_copies(rows[train.indices], classes, [codes], select_dev_rows(codes, train.groups, seed))[0]


def _score_probes(
    before: Probe,
    after: Probe,
    intact: Tensor,
    erased: Tensor,
    train: _LabeledRows,
    test: _LabeledRows,
    is_target: bool,
) -> dict[str, Any]:
    """Score the probes fitted `before` and `after` the erasure, on a held-out set's `intact` and `erased` rows."""
    intact, erased = intact[test.indices], erased[test.indices]
    predicted = {"before": before.predict(intact), "after": after.predict(erased)}
    is_correct = {stage: (labels == test.labels)[None] for stage, labels in predicted.items()}
    accuracies = build_interval_columns(is_correct, test.groups, is_proportion=True)
    gains = np.vstack(list(is_correct.values())).astype(float) - (test.labels == find_majority_label(test.labels))
    gain_bounds = zip(is_correct, *compute_accuracy_gap_interval(gains, test.groups), strict=True)
    _, codes = encode_classes(train.labels, len(train.indices))
    class_counts = np.bincount(codes)
    on_intact, on_erased = (_remove_class_prior(before.predict_proba(rows), class_counts) for rows in (intact, erased))
    return {
        **{column: values.item() for column, values in accuracies.items()},
        "majority": compute_chance_accuracy(test.labels),
        **{f"decodable_{stage}": decide_verdict(low, high).is_effect for stage, low, high in gain_bounds},
        "completeness": compute_completeness(on_erased) if is_target else np.nan,
        "selectivity": np.nan if is_target else compute_selectivity(on_intact, on_erased),
        "converged": before.converged_ and after.converged_,
    }


def _remove_class_prior(probabilities: Probabilities, class_counts: np.ndarray) -> Probabilities:
    """Divide by the training class frequencies, so that an uninformed probe predicts the uniform distribution."""
    ratios = probabilities / class_counts
    return ratios / ratios.sum(axis=1, keepdims=True)


def _compute_total_variation(p: Probabilities, q: Probabilities | float) -> Float[np.ndarray, " row"]:
    return np.abs(p - q).sum(axis=1) / 2
