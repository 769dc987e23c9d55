"""Sweeps in which each metric has its own prompts."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from tl_probing.data.splits import merge_linked_groups
from tl_probing.experiments.interventions.metric_passes import Metrics


def split_by_prompt_set(prompts: Any, metric: Metrics, options: Mapping[str, Any]) -> list[tuple[Any, Metrics]]:
    """Return each distinct set of prompts with its metrics. `options` are the arguments that describe one set."""
    # Any other mapping, such as a tokenizer's output, is a single set of prompts.
    if not (isinstance(prompts, Mapping) and isinstance(metric, Mapping)) or prompts.keys().isdisjoint(metric):
        return [(prompts, metric)]
    if prompts.keys() != metric.keys():
        raise ValueError(f"prompts must have the keys of metric, {list(metric)}, got {list(prompts)}.")
    if name := next((name for name, value in options.items() if value is not None), None):
        raise ValueError(f"{name} applies to one set of prompts, but prompts is a dict by metric.")
    distinct = {id(prompts[key]): prompts[key] for key in metric}
    return [(item, {key: metric[key] for key in metric if prompts[key] is item}) for item in distinct.values()]


def concatenate_prompt_sets(results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Concatenate the fields from `run_with_controls`. Examples are numbered across the sets."""
    if len(results) == 1:
        return results[0]
    tables: dict[str, list[pd.DataFrame]] = {"table": [], "draws": [], "examples": [], "prompts": []}
    offset = 0
    for index, fields in enumerate(results):
        examples, prompts = fields["examples"], fields["prompts"]
        tables["table"].append(fields["table"])
        tables["draws"].append(fields["draws"])
        tables["examples"].append(examples.assign(example=examples["example"] + offset))
        tables["prompts"].append(
            (prompts[["example", "group"]] + offset).assign(prompt=prompts["prompt"], prompt_set=index)
        )
        offset += len(prompts)
    merged = {name: pd.concat(parts, ignore_index=True) for name, parts in tables.items()}
    # A prompt that is in several sets must not be on both sides of a later split.
    merged["prompts"]["group"] = merge_linked_groups(merged["prompts"]["group"], merged["prompts"]["prompt"])
    names = {**fields["provenance"]["metric"] for fields in results}
    return {**merged, "provenance": results[-1]["provenance"] | {"metric": names}}
