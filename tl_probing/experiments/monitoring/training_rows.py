"""Validating and splitting a monitor's training rows."""

from collections.abc import Hashable
from typing import Any, NamedTuple, get_args

import numpy as np
from jaxtyping import Int
from torch import Tensor

from tl_probing.activations.activations import Activations
from tl_probing.activations.settings import ExtractionSettings
from tl_probing.activations.text_activations import TextActivations, build_sequences, group_by_text
from tl_probing.data.arguments import require_choice
from tl_probing.experiments.monitoring.scorer import Aggregation, Unit
from tl_probing.experiments.monitoring.slices import Slices, resolve_slices, split_slices
from tl_probing.experiments.monitoring.threshold import require_enough_negatives
from tl_probing.experiments.splitting import RowSubset, require_activations, split_train_test
from tl_probing.numerics.rows import as_rows
from tl_probing.probes.estimator import require_common_origin
from tl_probing.probes.probe import Probe
from tl_probing.probes.sequence.base import SequenceProbe

_MAX_REFERENCE_TOKENS = 10_000


class MonitorSplit(NamedTuple):
    """The site's name, the training classes, and the indices of each part's rows."""

    site: str
    classes: list[Any]
    train: Int[np.ndarray, " row"]
    calibration: Int[np.ndarray, " row"]
    test: Int[np.ndarray, " row"]


def as_row_activations(acts: Activations) -> Activations:
    """Return `acts`, or the token rows of activations that are grouped by text."""
    require_activations(acts)
    if not isinstance(acts, TextActivations):
        return acts
    indices = acts.get_token_indices()
    return acts.tokens if len(indices) == len(acts.tokens) else acts.tokens.select(indices)


def resolve_probe_site(probe: Probe, train: Activations, site: str | None) -> str:
    """Return the monitor's site, after checking that `probe` is a classifier that was fitted on `train` there."""
    if not isinstance(probe, Probe) or not hasattr(probe, "classes_"):
        raise TypeError(f"probe must be a fitted probe that classifies single rows or texts, got {probe!r}.")
    probe_site = probe.provenance_.get("site")
    resolved = site or probe_site or (train.sites[0] if len(train.sites) == 1 else "")
    if not resolved or probe_site not in (None, resolved):
        expected = f", {probe_site}" if probe_site else ""
        raise ValueError(f"site must be the site that the probe was fitted at{expected}, got {site!r}.")
    require_common_origin(probe.provenance_, train.provenance, "probe and train")
    if probe.provenance_.get("transformed"):
        raise ValueError(
            "probe was fitted on rows computed from the activations, but a monitor applies it to the activations "
            "themselves. Fit it on train[site]: a probe centers and scales its input."
        )
    return resolved


def select_positive_class(positive: Hashable | None, classes: list[Any]) -> Hashable:
    selected = classes[1] if positive is None and len(classes) == 2 else positive
    if selected not in classes:
        raise ValueError(f"positive must be the class to flag, one of {classes}, got {positive!r}.")
    return selected


def resolve_aggregation(unit: Unit | None, probe: Probe, acts: Activations) -> Aggregation:
    require_choice("unit", unit, (None, *get_args(Unit)))
    if isinstance(probe, SequenceProbe):
        if unit == "token":
            raise ValueError(
                f'{type(probe).__name__} scores texts, so unit must be "text" or "last token", got "token".'
            )
        unit = unit or "text"
    elif ExtractionSettings.from_provenance(acts.provenance).unit == "text":
        if unit not in (None, "text"):
            raise ValueError(
                f'unit={unit!r} requires a row for each token, as from pos="all", but these rows are texts.'
            )
        return None
    return "max" if unit == "text" else "last" if unit == "last token" else None


def split_monitor_rows(
    acts: Activations, site: str, split_by: str | None, seed: int, *, is_sequence_probe: bool, by_text: bool
) -> MonitorSplit:
    """Split the groups 60/20/20, so that the test rows are those of `probe_sweep` with the same probe."""
    if isinstance(split_by, str):
        # A split within a text would leave no whole text to flag.
        resolve_slices(split_by, acts, by_text=by_text)
    split_rows = group_by_text(acts) if is_sequence_probe else acts
    split = split_train_test(split_rows, None, seed, split_by=split_by, sites=site, single_site=True)

    def get_row_indices(subset: RowSubset) -> Int[np.ndarray, " row"]:
        return np.flatnonzero(acts.rows["example"].isin(subset.rows["example"])) if is_sequence_probe else subset.index

    train, calibration, test = map(get_row_indices, (*split.fit.split([3, 1], seed), split.test))
    return MonitorSplit(split.site, split.fit.encode_labels()[0].tolist(), train, calibration, test)


def require_enough_rows(
    acts: Activations, positive: Hashable, rate: float, by: Slices, *, by_text: bool, is_benign: bool
) -> None:
    """Raise `ValueError` if the labels of `acts` already show that it has too few negatives for `rate`."""
    examples = acts.rows["example"]
    is_negative = ~acts.rows["label"].isin([positive])
    if by_text:
        is_negative = is_negative.groupby(examples).transform("all") & ~examples.duplicated()
    slices = split_slices(resolve_slices(by, acts, by_text=by_text), np.flatnonzero(is_negative))
    is_text = by_text or ExtractionSettings.from_provenance(acts.provenance).unit == "text"
    remedy = (
        "Add texts to benign" if is_benign else "A fifth of acts is held out for this. Pass more negatives as benign="
    )
    require_enough_negatives(slices, rate, "text" if is_text else "token", f"{remedy}, or accept a higher rate.")


def read_reference_rows(probe: Probe, train: Activations, site: str) -> tuple[Tensor, np.ndarray]:
    """Return the rows and groups for the outlier detector. A sequence probe's tokens need not fit in memory."""
    groups = train.independent_groups()
    if not isinstance(probe, SequenceProbe):
        return as_rows(train[site]), groups
    sequences = build_sequences(train, site)
    tokens = sequences.sample_tokens(_MAX_REFERENCE_TOKENS, seed=0)
    return sequences.read(tokens), groups[sequences.get_row_indices()[tokens]]
