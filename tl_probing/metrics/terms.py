"""Preparing a metric's terms for given prompts, and summing their values."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from tl_probing.artifacts.store import StorePath
from tl_probing.lens.models.interface import Model, is_causal
from tl_probing.lens.runner.interventions import Variant
from tl_probing.lens.runner.readout import Readout
from tl_probing.lens.runner.runner import Runner
from tl_probing.lens.tokenization.tokens import Tokens, open_prefills
from tl_probing.metrics.base import Metric, MetricTerm


def prepare_terms(metric: Metric, model: Model, prompts: Tokens, *, allow_empty: bool = False) -> list[MetricTerm]:
    """Return the terms whose values sum to `metric`. They share `tokens.prompts`, in which edits count positions.

    Raises:
        ValueError: If `metric` reads next-token predictions and `model` is bidirectional, or if a prompt has no next
            token at the metric's positions and `allow_empty` is false.
    """
    metric_name = type(metric).__name__
    if metric.requires_causal_model and not is_causal(model):
        raise ValueError(
            f"metric={metric_name} reads next-token predictions, but this model is bidirectional. "
            'Use tlp.MaskedLoss(), tlp.KL(pos=...) at chosen positions, such as "all", or a function of the logits.'
        )
    terms = metric._build_terms(model, open_prefills(prompts) if metric.continues_prefill else prompts)
    readout = terms[0].readout
    if isinstance(readout, Readout) and not allow_empty:
        empty_examples = np.setdiff1d(np.arange(len(prompts)), readout.selection.example)
        if len(empty_examples):
            target = "next token" if metric.requires_causal_model else "token"
            raise ValueError(
                f"Prompt {empty_examples[0]} has no {target} to predict at the positions that {metric_name} reads."
            )
    return terms


def run_terms(
    runner: Runner,
    terms: Sequence[MetricTerm],
    build_variants: Callable[[Tokens], Sequence[Variant]],
    store: StorePath = None,
) -> tuple[Float[np.ndarray, " example"], Float[np.ndarray, "variant example"]]:
    """Return a metric's unedited values and each variant's. `build_variants` is called with each term's tokens."""
    results = [
        runner.run(term.tokens, build_variants(term.tokens), term.readout, term_store)
        for term, term_store in zip(terms, get_term_stores(store, len(terms)), strict=True)
    ]
    baselines, values = zip(*results, strict=True)
    return np.sum(baselines, axis=0), np.sum(values, axis=0)


def get_term_stores(store: StorePath, term_count: int) -> list[StorePath]:
    """Return a store for each term. With several terms, each is a subdirectory of `store`."""
    if store is None or term_count == 1:
        return [store] * term_count
    return [Path(store) / f"answer-{index}" for index in range(term_count)]
