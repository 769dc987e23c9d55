"""Scoring variants and their controls, and building the result's tables. Edit, steering and variant sweeps share it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.artifacts.store import StorePath
from tl_probing.data.arguments import as_number
from tl_probing.experiments.interventions.cells import build_coverage_mask, build_example_table
from tl_probing.experiments.interventions.controlled.comparison import compare_with_controls
from tl_probing.experiments.interventions.effects import (
    get_value_groups,
    is_binary,
    normalize_effects,
    require_finite_values,
)
from tl_probing.experiments.interventions.metric_passes import (
    MetricPlan,
    Metrics,
    stack_metric_tables,
    unwrap_single_metric,
)
from tl_probing.experiments.interventions.prompt_table import build_prompt_table, get_prompt_groups
from tl_probing.experiments.interventions.provenance import describe_run
from tl_probing.hooks.adapter import EditHook
from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import Selection
from tl_probing.lens.runner.interventions import Variant
from tl_probing.lens.runner.runner import Runner
from tl_probing.lens.tokenization.tokens import Prompts, Tokens, encode_prompts


class VariantRun(NamedTuple):
    """A real variant, or one draw of one of its controls.

    Attributes:
        keys: Its values in the key columns of the tables, which end with "condition" and "draw".
        hooks: The hooks that act together.
        selection: The tokens that the hooks edit, in place of their own `pos`. Other prompts then have no value.
    """

    keys: dict[str, Any]
    hooks: Sequence[EditHook]
    selection: Selection | None = None


@dataclass(frozen=True, eq=False)
class SweepInputs:
    """The prompts, targets and metrics of a sweep with controls."""

    plan: MetricPlan
    target_plan: MetricPlan | None
    groups: Int[np.ndarray, " example"]
    min_gap: float | None

    @classmethod
    def from_arguments(
        cls,
        model: Model,
        prompts: Prompts,
        metric: Metrics,
        *,
        target: Prompts | None,
        groups: Any,
        min_gap: float | None,
        attention_mask: Tensor | None,
    ) -> Self:
        """Validate and convert the arguments of the same names of `edit_sweep`."""
        min_gap = None if min_gap is None else as_number("min_gap", min_gap, minimum=0)
        if min_gap is not None and target is None:
            raise ValueError(
                f"min_gap={min_gap} applies to the gap between a prompt and its target, but target is None."
            )
        tokens = encode_prompts(model, prompts, attention_mask=attention_mask)
        targets = None if target is None else encode_prompts(model, target, name="target")
        if targets is not None and len(targets) != len(tokens):
            raise ValueError(f"target must have one entry for each of the {len(tokens)} prompts, got {len(targets)}.")
        groups = get_prompt_groups(groups, tokens, given_prompts=prompts)
        plan = MetricPlan.from_prompts(model, metric, tokens)
        if targets is None:
            return cls(plan, None, groups, min_gap)
        target_plan = MetricPlan.from_prompts(model, metric, targets)
        for item in target_plan.passes:
            for key, (term,) in zip(item.keys, item.terms, strict=True):
                if getattr(term.readout, "needs_unedited_logits", False):
                    name = plan.metrics[key].name
                    raise ValueError(
                        f"target cannot be used with the metric {name!r}, which compares a run with the unedited one."
                    )
        return cls(plan, target_plan, groups, min_gap)

    @property
    def tokens(self) -> Tokens:
        """The prompts, in which positions count."""
        return self.plan.prompts[0]


def run_with_controls(
    runner: Runner, inputs: SweepInputs, runs: Sequence[VariantRun], store: StorePath, **settings: Any
) -> dict[str, Any]:
    """Score `runs`, which are in the order of `compare_with_controls`, and return a `ControlledSweep`'s fields."""

    def build_variants(tokens: Tokens) -> list[Variant]:
        def select_tokens(run: VariantRun, hook: EditHook) -> Selection:
            return run.selection or hook.select_prompt_tokens(tokens.prompts, generating=False)

        return [[hook.to_intervention(tokens, select_tokens(run, hook)) for hook in run.hooks] for run in runs]

    scores = inputs.plan.score_variants(runner, build_variants, store)
    prompt_columns = {"prompt": inputs.tokens}
    target_scores = {}
    if inputs.target_plan is not None:
        target_scores = {
            key: values[0] for key, values in inputs.target_plan.score_variants(runner, lambda _: []).items()
        }
        prompt_columns["target_prompt"] = inputs.target_plan.prompts[0]
    provenance = describe_run(runner, inputs.plan.metrics, **settings)

    tables, min_gaps = {}, {}
    for key, values in scores.items():
        tables[key], min_gaps[key] = build_sweep_tables(
            runs, values, inputs.groups, target_scores.get(key), inputs.min_gap, inputs.plan.metrics[key].name
        )
    if target_scores:
        provenance["min_gap"] = unwrap_single_metric(min_gaps)
    fields = {
        name: stack_metric_tables({key: by_name[name] for key, by_name in tables.items()}, before="condition")
        for name in ("table", "draws", "examples")
    }
    prompts = build_prompt_table(runner.model, inputs.groups, **prompt_columns)
    return {**fields, "provenance": provenance, "prompts": prompts}


def build_sweep_tables(
    runs: Sequence[VariantRun],
    scores: Float[np.ndarray, "row example"],
    groups: Int[np.ndarray, " example"],
    target: Float[np.ndarray, " example"] | None = None,
    min_gap: float | None = None,
    metric_name: str | None = None,
) -> tuple[dict[str, pd.DataFrame], float | None]:
    """Return one metric's `table`, `draws` and `examples`, and its `min_gap`. The first row of `scores` is unedited."""
    keys = pd.DataFrame([run.keys for run in runs])
    baseline, values = scores[0], scores[1:]
    require_finite_values(baseline[None], lambda _: "with no edit")
    require_finite_values(values, lambda row: _describe_run_keys(runs[row].keys))
    values = np.where(build_coverage_mask([run.selection for run in runs], len(baseline), len(groups)), values, np.nan)
    measures = {"value": values, "change": values - baseline}
    references: dict[str, np.ndarray] = {"baseline": baseline}
    if target is not None:
        require_finite_values(target[None], lambda _: "of the targets")
        effects = normalize_effects(values, baseline, target, min_gap)
        min_gap = effects.min_gap
        measures["effect"] = effects.values
        references |= {"target": target, "usable": effects.usable}
    gaps = None if target is None else target - baseline
    is_proportion = is_binary(scores, metric_name)
    value_groups = get_value_groups(groups, len(baseline))
    table, draws = compare_with_controls(keys, measures, value_groups, gaps=gaps, is_proportion=is_proportion)
    examples = build_example_table(keys, **measures, **references).dropna(subset="value").reset_index(drop=True)
    return {"table": table, "draws": draws, "examples": examples}, min_gap


def _describe_run_keys(keys: dict[str, Any]) -> str:
    if "variant" in keys:
        return f"in the variant {keys['variant']!r} (condition {keys['condition']!r})"
    return f"at {keys['site']} with strength {keys['strength']:g}"
