"""Conversion of walks to model inputs, and of word sets to a metric."""

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_probing.graphs.task.graph_task import GraphTask
from tl_probing.graphs.task.vocabulary import find_token_id
from tl_probing.graphs.task.walks import Walks
from tl_probing.lens.models.interface import Model, is_causal, require_model
from tl_probing.lens.tokenization.special_tokens import get_bos_id
from tl_probing.lens.tokenization.tokens import Tokens, encode_prompts
from tl_probing.metrics.answers import LogitDiff

RESIDUAL_STREAM = "blocks.*.hook_resid_post"


def tokenize_walks(model: Model, *walks: Walks) -> Int[Tensor, "walk token"]:
    """Concatenate the token ids of `walks` along the batch axis, with BOS if the model prepends it by default."""
    require_model(model)
    if not is_causal(model):
        raise ValueError("The graph task measures next-word predictions, so it requires a causal model.")
    bos = get_default_bos_id(model)
    for walk_set in walks:
        _require_same_tokenizer(model, walk_set.task)
        if walk_set.length > (max_length := model.cfg.n_ctx - (bos is not None)):
            raise ValueError(
                f"Walks of {walk_set.length:,} words exceed this model's context window, which holds at most "
                f"{max_length:,}. Use shorter walks."
            )
    return torch.cat([walk_set.tokens(bos) for walk_set in walks])


def encode_walks(model: Model, *walks: Walks) -> Tokens:
    """Return the result of `tokenize_walks` as the runner's `Tokens`."""
    return encode_unpadded(model, tokenize_walks(model, *walks))


def get_default_bos_id(model: Model) -> int | None:
    """Return the BOS id if the model prepends BOS by default, and otherwise None."""
    return get_bos_id(model) if model.tokenizer is not None and encode_prompts(model, "a").has_bos[0] else None


def encode_unpadded(model: Model, ids: Int[Tensor, "walk token"]) -> Tokens:
    """Encode `ids` with an all-ones attention mask, because BOS often has the same id as the padding token."""
    return encode_prompts(model, ids, attention_mask=torch.ones_like(ids))


def build_contrast_metric(
    task: GraphTask, positive: Bool[np.ndarray, "prompt word"], negative: Bool[np.ndarray, "prompt word"]
) -> LogitDiff:
    """Build the metric: the mean logit of each prompt's `positive` words minus that of its `negative` words."""
    metric = LogitDiff(*([task.token_ids[row].tolist() for row in mask] for mask in (positive, negative)))
    metric.name = "graph contrast"
    return metric


def _require_same_tokenizer(model: Model, task: GraphTask) -> None:
    if model.tokenizer is None:
        return
    if [find_token_id(model.tokenizer, word) for word in task.words] != task.token_ids.tolist():
        raise ValueError("The task was built with another tokenizer. Use GraphTask(graphs, model.tokenizer).")
