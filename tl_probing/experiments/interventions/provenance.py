"""The provenance of a sweep."""

from collections.abc import Mapping
from typing import Any

from tl_probing.artifacts.provenance import Provenance, get_library_versions
from tl_probing.experiments.interventions.metric_passes import MetricKey, unwrap_single_metric
from tl_probing.lens.fingerprint.model_description import describe_model
from tl_probing.lens.runner.runner import Runner
from tl_probing.metrics.base import Metric


def describe_run(runner: Runner, metric: Metric | Mapping[MetricKey, Metric], **settings: Any) -> Provenance:
    metrics = metric if isinstance(metric, Mapping) else {None: metric}
    names = unwrap_single_metric({key: item.name for key, item in metrics.items()})
    model = describe_model(runner.model)
    execution = {"path": runner.path, "optimizations": runner.optimizations, "versions": get_library_versions()}
    return {"model": model, "metric": names, **settings, **execution}
