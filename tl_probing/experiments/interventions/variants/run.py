"""Running lists of hooks through the runner."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float
from torch import Tensor

from tl_probing.artifacts.store import StorePath
from tl_probing.data.arguments import as_memory_limit
from tl_probing.experiments.interventions.hook_lists import as_edit_hooks, dry_run, require_fitted_on
from tl_probing.experiments.interventions.metric_passes import MetricPlan, Metrics, unwrap_single_metric
from tl_probing.hooks.token_hook import Hook
from tl_probing.lens.arguments import require_store_path
from tl_probing.lens.hook_points.sites import find_sites
from tl_probing.lens.models.interface import Model
from tl_probing.lens.runner.runner import open_runner
from tl_probing.lens.tokenization.tokens import Prompts, encode_prompts


def run_variants(
    model: Model,
    prompts: Prompts,
    variants: Iterable[Sequence[Hook]],
    *,
    metric: Metrics,
    attention_mask: Tensor | None = None,
    memory: int | None = None,
    store: StorePath = None,
    progress: bool = False,
) -> Float[np.ndarray, "variant prompt"] | dict[str, Float[np.ndarray, "variant prompt"]]:
    """Compute the metric under each variant, like a loop over `run_with_hooks` but without redundant computation.

    This is the building block for a custom experiment. It adds no controls or intervals.

    Args:
        model: A `TransformerBridge` or a `HookedTransformer`.
        prompts: Strings, chats, a table or `Examples` of them, or token ids.
        variants: Lists of `edit.at(...)` hooks. An empty list is the unedited run.
        metric: A metric such as `LogitDiff`, a function of the `[batch, pos, vocab]` logits, or a dict of them.
        attention_mask: Which entries of a token tensor are not padding.
        memory: The approximate limit on working memory in bytes, excluding the model. By default 2 GiB, or half of a
            GPU's free memory.
        store: A directory that checkpoints computed values. The same call resumes an interrupted run.
        progress: Show a progress bar.

    Returns:
        The metric for each variant and prompt. For a dict of metrics, a dict of such arrays.

    Raises:
        ValueError: If an edit could not take effect at its site, or was fitted on another model.
        TypeError: If a variant holds a hook that `Edit.at` did not create.
    """
    memory = as_memory_limit(memory)
    require_store_path(store)
    plan = MetricPlan.from_prompts(model, metric, encode_prompts(model, prompts, attention_mask=attention_mask))
    hooks = list(map(as_edit_hooks, variants))
    all_hooks = [*variant for variant in hooks]
    require_fitted_on(model, all_hooks)
    interventions = {
        tokens: [[hook.to_intervention(tokens) for hook in variant] for variant in hooks]
        for tokens in (item.tokens[0] for item in plan.passes)
    }
    sites = list(find_sites(model, list(dict.fromkeys(hook.site for hook in all_hooks)))) if all_hooks else []
    with open_runner(model, sites, memory, progress) as runner:
        tokens = plan.passes[0].tokens[0]
        dry_run((*variant for variant in interventions[tokens]), runner.get_site_shapes(tokens))
        scores = plan.score_variants(runner, interventions.__getitem__, store)
    return unwrap_single_metric({key: values[1:] for key, values in scores.items()})
