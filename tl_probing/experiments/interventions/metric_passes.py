"""A sweep's `metric` argument, which is one metric or a dict of them, and the passes that compute it."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from tl_probing.artifacts.store import StorePath
from tl_probing.lens.hook_points.user_hooks import has_user_hooks
from tl_probing.lens.models.interface import Model, is_causal
from tl_probing.lens.models.rope import group_by_rope_frequencies
from tl_probing.lens.runner.interventions import Variant
from tl_probing.lens.runner.readout import Readout, Readouts
from tl_probing.lens.runner.runner import Runner
from tl_probing.lens.tokenization.tokens import Tokens
from tl_probing.metrics.base import AnyMetric, Metric, MetricTerm, as_metric
from tl_probing.metrics.terms import get_term_stores, prepare_terms
from tl_probing.results.result import stack_tables

type Metrics = AnyMetric | Mapping[str, AnyMetric]
# The key of a metric that was not given in a dict is None.
type MetricKey = str | None


@dataclass(eq=False)
class MetricPass:
    """Terms that are read from the same tokens.

    Attributes:
        tokens: The tokens to run, for each prompt set.
        keys: The metric that each term belongs to.
        terms: Each term, for each prompt set.
    """

    tokens: list[Tokens]
    keys: list[MetricKey]
    terms: list[Sequence[MetricTerm]]

    @property
    def readouts(self) -> list[Readouts]:
        """The readouts of each prompt set. A store's signature holds a single readout without a list."""
        by_set: list[list[Any]] = [[term.readout for term in terms] for terms in zip(*self.terms, strict=True)]
        return [readouts[0] if len(readouts) == 1 else readouts for readouts in by_set]


@dataclass(frozen=True, eq=False)
class MetricPlan:
    """Metrics, prepared for one or more paired prompt sets.

    Attributes:
        metrics: The metrics, by key.
        passes: The passes whose terms sum to the metrics.
    """

    metrics: dict[MetricKey, Metric]
    passes: list[MetricPass]

    @classmethod
    def from_prompts(cls, model: Model, metric: Metrics, *prompt_sets: Tokens) -> Self:
        """Validate `metric` against the prompts, and assign its terms to as few passes as possible."""
        metrics = _as_metrics(metric)
        keyed_terms = [
            (key, terms)
            for key, item in metrics.items()
            for terms in _zip_terms([prepare_terms(item, model, tokens) for tokens in prompt_sets])
        ]
        _require_same_prompts(keyed_terms)
        passes: list[MetricPass] = []
        for key, terms in keyed_terms:
            for candidate in passes:
                # A metric's own terms never share a pass, because released stores have one directory for each.
                if key not in candidate.keys and (tokens := _merge_tokens(model, candidate, terms)):
                    candidate.tokens = tokens
                    candidate.keys.append(key)
                    candidate.terms.append(terms)
                    break
            else:
                passes.append(MetricPass([term.tokens for term in terms], [key], [terms]))
        return cls(metrics, passes)

    @property
    def prompts(self) -> list[Tokens]:
        """Each prompt set as the metrics tokenize it. Positions count in these tokens."""
        return [tokens.prompts for tokens in self.passes[0].tokens]

    def compute_values(
        self, run_pass: Callable[[MetricPass, StorePath], Float[np.ndarray, "row column"]], store: StorePath
    ) -> dict[MetricKey, Float[np.ndarray, "row example"]]:
        """Call `run_pass` with each pass and its store, and return the sum of each metric's columns."""
        terms: dict[MetricKey, list[np.ndarray]] = {key: [] for key in self.metrics}
        for item, item_store in zip(self.passes, get_term_stores(store, len(self.passes)), strict=True):
            for key, values in zip(item.keys, np.hsplit(run_pass(item, item_store), len(item.keys)), strict=True):
                terms[key].append(values)
        return {key: np.sum(values, axis=0) for key, values in terms.items()}

    def score_variants(
        self, runner: Runner, build_variants: Callable[[Tokens], Sequence[Variant]], store: StorePath = None
    ) -> dict[MetricKey, Float[np.ndarray, "row example"]]:
        """Return each metric's unedited values on the first prompt set, followed by each variant's."""

        def run_pass(item: MetricPass, item_store: StorePath) -> np.ndarray:
            return np.vstack(runner.run(item.tokens[0], build_variants(item.tokens[0]), item.readouts[0], item_store))

        return self.compute_values(run_pass, store)


def unwrap_single_metric(by_key: Mapping[MetricKey, Any]) -> Any:
    """Return the value of the only metric if `metric` was not a dict, and otherwise `by_key`."""
    return by_key.get(None, by_key)


def stack_metric_tables(tables: Mapping[MetricKey, pd.DataFrame], before: str) -> pd.DataFrame:
    """Concatenate the metrics' tables. If `metric` was a dict, a `metric` column precedes the column `before`."""
    if None in tables:
        return tables[None]
    table = stack_tables(tables, "metric")
    keys = table.pop("metric")
    table.insert(list(table).index(before), "metric", keys)
    return table


def _as_metrics(metric: Metrics) -> dict[MetricKey, Metric]:
    if not isinstance(metric, Mapping):
        return {None: as_metric(metric)}
    if not metric:
        raise ValueError("metric must contain at least one metric, got an empty dict.")
    if not all(isinstance(key, str) for key in metric):
        raise TypeError(f"The keys of metric must be strings, got {reprlib.repr(list(metric))}.")
    return {key: as_metric(value) for key, value in metric.items()}


def _zip_terms(terms_by_set: Sequence[list[MetricTerm]]) -> list[list[MetricTerm]]:
    """Pair the prompt sets' terms. An answer may be one token after one set's prompts and several after another's."""

    def get_term(terms: list[MetricTerm], index: int) -> MetricTerm:
        if index < len(terms):
            return terms[index]
        readout = terms[0].readout
        assert isinstance(readout, Readout)
        return terms[0]._replace(readout=replace(readout, weights=np.zeros_like(readout.weights)))

    return [[get_term(terms, index) for terms in terms_by_set] for index in range(max(map(len, terms_by_set)))]


def _require_same_prompts(keyed_terms: Sequence[tuple[MetricKey, Sequence[MetricTerm]]]) -> None:
    first_key, first_terms = keyed_terms[0]
    for key, terms in keyed_terms[1:]:
        if any(a.tokens.prompts.ids != b.tokens.prompts.ids for a, b in zip(first_terms, terms, strict=True)):
            raise ValueError(
                f"metric[{first_key!r}] and metric[{key!r}] tokenize the prompts differently, so a position would "
                "select different tokens. This happens if a prompt ends with a space that moves into an answer, or "
                "with an assistant message that only one metric continues. Remove the space, or run separate sweeps."
            )


def _merge_tokens(model: Model, candidate: MetricPass, terms: Sequence[MetricTerm]) -> list[Tokens] | None:
    """Return tokens that serve both `candidate` and `terms`, or None if they require separate passes."""
    if not all(isinstance(term.readout, Readout) for term in (*candidate.terms[0], *terms)):
        return None
    merged = []
    for tokens, term in zip(candidate.tokens, terms, strict=True):
        shorter, longer = sorted([tokens, term.tokens], key=lambda item: (item.lengths.sum(), item.prompts is not item))
        if shorter.ids != longer.ids:
            # Appended answer tokens cannot change a prompt's logits, unless a hook or the rotary frequencies depend on
            # the sequence length.
            frequencies = group_by_rope_frequencies(model, np.stack([shorter.lengths, longer.lengths]))
            is_prefix = all(ids == extended[: len(ids)] for ids, extended in zip(shorter.ids, longer.ids, strict=True))
            if (
                not (is_prefix and is_causal(model))
                or has_user_hooks(model)
                or (frequencies[0] != frequencies[1]).any()
            ):
                return None
        merged.append(longer)
    return merged
