"""The `metric` and `expected_change` arguments of amnesic probing."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tl_probing.data.arguments import require_choice
from tl_probing.experiments.erasure.data import LabeledDataset
from tl_probing.experiments.erasure.verdict import DIRECTION_BY_EXPECTED_CHANGE
from tl_probing.experiments.interventions.metric_passes import MetricKey, Metrics
from tl_probing.lens.models.interface import is_causal
from tl_probing.metrics.answers import LogitDiff, LogProb
from tl_probing.metrics.base import Metric, as_metric
from tl_probing.metrics.kl import KL
from tl_probing.metrics.masked import MaskedAccuracy, MaskedLoss, MaskedMetric
from tl_probing.metrics.next_token import Accuracy, Loss

type ExpectedChange = Literal["increase", "decrease", "either"]


class AmnesicMetric(NamedTuple):
    """One metric: its instance for each held-out set, and how it changes if the model uses the label."""

    by_set: dict[str, Metric]
    expected_change: ExpectedChange

    @property
    def first_instance(self) -> Metric:
        return next(iter(self.by_set.values()))


def resolve_metrics(
    metric: Metrics | Mapping[str, Metrics] | None,
    expected_change: ExpectedChange | Mapping[str, ExpectedChange] | None,
    train: LabeledDataset,
    set_names: list[str],
) -> dict[MetricKey, AmnesicMetric]:
    """Return the metrics by key. A dict with the name of a held-out set among its keys is one metric, keyed by None."""
    if metric is None:
        # A text's row is usually extracted at its last token, which has no next token to score.
        metric = KL() if train.plan.unit == "text" else Loss() if is_causal(train.model) else MaskedLoss()
    by_key: dict[Any, Any] = {None: metric}
    if isinstance(metric, Mapping) and metric.keys().isdisjoint(set_names):
        if not metric or not all(isinstance(key, str) for key in metric):
            raise ValueError(f"A metric dict must have at least one key, and only string keys, got {list(metric)}.")
        by_key = {**metric}
    changes: Mapping[Any, Any] = (
        expected_change if isinstance(expected_change, Mapping) else dict.fromkeys(by_key, expected_change)
    )
    if unknown_keys := [key for key in changes if key not in by_key]:
        raise ValueError(f"expected_change has the keys {unknown_keys}, which do not name entries of a metric dict.")
    return {key: _resolve_metric(value, changes.get(key), set_names) for key, value in by_key.items()}


def resolve_mask_token_id(metrics: Mapping[MetricKey, AmnesicMetric], train: LabeledDataset) -> int | None:
    """Return the token that replaces each word's or token's own during extraction, or None if rows are not masked."""
    if train.plan.unit == "text":
        return None
    token_ids = {
        metric._get_mask_token_id(train.model) if isinstance(metric, MaskedMetric) and metric.masked else None
        for by_set, _ in metrics.values()
        for metric in by_set.values()
    }
    if len(token_ids) > 1:
        raise ValueError(
            "All entries of metric share the erasers, so either all or none must mask tokens, with one mask_token_id. "
            "Call amnesic once for each kind."
        )
    return token_ids.pop()


def _resolve_metric(metric: Metrics, expected_change: ExpectedChange | None, set_names: list[str]) -> AmnesicMetric:
    require_choice("expected_change", expected_change, (*DIRECTION_BY_EXPECTED_CHANGE, None))
    by_set = metric if isinstance(metric, Mapping) else dict.fromkeys(set_names, metric)
    if set(by_set) != set(set_names):
        raise ValueError(
            f"A metric dict that is keyed by held-out set requires one for each held-out set, {set_names}, "
            f"got {list(by_set)}."
        )
    instances = {name: as_metric(by_set[name]) for name in set_names}
    if len(metric_names := {instance.name for instance in instances.values()}) > 1:
        raise ValueError(f"metric must be of one kind for all held-out sets, got {sorted(metric_names)}.")
    return AmnesicMetric(instances, expected_change or _get_expected_change(instances[set_names[0]]))


def _get_expected_change(metric: Metric) -> ExpectedChange:
    if isinstance(metric, Loss | MaskedLoss | KL):
        return "increase"
    return "decrease" if isinstance(metric, Accuracy | MaskedAccuracy | LogitDiff | LogProb) else "either"
