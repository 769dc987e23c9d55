"""Scoring the neighbor that a walk never showed, against matched non-neighbors."""

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float

from tl_probing.artifacts.provenance import get_library_versions
from tl_probing.data.arguments import as_integer, as_seed
from tl_probing.experiments.interventions.effects import require_finite_values
from tl_probing.graphs.task.graph_task import GraphTask
from tl_probing.graphs.task.prompts import encode_walks
from tl_probing.graphs.task.structure import compute_transition_matrix
from tl_probing.graphs.withheld.counts import ContextCounts, count_context, predict_logits
from tl_probing.graphs.withheld.result import Comparison, WithheldEdges
from tl_probing.graphs.withheld.walks import WithheldWalk, sample_withheld_walks, stack_walks
from tl_probing.lens.fingerprint.model_description import describe_model
from tl_probing.lens.models.interface import Model
from tl_probing.lens.runner.readout import Readout
from tl_probing.lens.runner.runner import open_runner
from tl_probing.results.intervals import build_interval_columns

_MIN_LENGTH = 16


def score_withheld_edges(
    model: Model, task: GraphTask, n_walks: int = 64, length: int = 192, *, seed: int = 0, progress: bool = False
) -> WithheldEdges:
    """Test whether the model predicts an edge that its context never shows, beyond what counting explains.

    Each walk omits one edge and assigns the graph's words to its nodes at random. Every visit to an endpoint of that
    edge in the second half of the walk is scored. Walks are on those of the task's graphs in which a non-neighbor can
    be as far away as the withheld neighbor, which excludes rings and trees.

    Args:
        model: A causal TransformerLens model.
        task: The graphs and their words.
        n_walks: The number of walks, which are the independent units of the intervals.
        length: The number of words in each walk.
        seed: The random seed.
        progress: Whether to show a progress bar.

    Returns:
        A result whose table has `comparison`, `gain`, `ci_low`, `ci_high`, `count_baseline`, `excess`, `excess_low`,
        `excess_high` and `n_walks`.

    Raises:
        ValueError: If no edge is testable, or the walks exceed the context window or use another tokenizer.
    """
    n_walks = as_integer("n_walks", n_walks, 2)
    length = as_integer("length", length, _MIN_LENGTH)
    seed = as_seed(seed)
    walks = sample_withheld_walks(task, n_walks, length, seed)
    logits = _compute_word_logits(model, task, walks, progress)
    provenance = {"model": describe_model(model), "task": task.describe(), "length": length, "seed": seed}
    return WithheldEdges(*compare_logits(task, walks, logits), provenance | {"versions": get_library_versions()})


def compare_logits(
    task: GraphTask, walks: list[WithheldWalk], logits: Float[np.ndarray, "context word"]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the `table` and `examples` of a `WithheldEdges`, given the logits at the walks' scored positions."""
    examples = _score_walks(task, walks, logits)
    gain, excess = (examples[column].to_numpy().reshape(len(walks), -1).T for column in ("gain", "excess"))
    estimates = build_interval_columns({("gain", "ci_low", "ci_high"): gain, "excess": excess}, np.arange(len(walks)))
    table = pd.DataFrame({"comparison": list(map(str, Comparison)), **estimates, "n_walks": (~np.isnan(gain)).sum(1)})
    table.insert(4, "count_baseline", table["gain"] - table["excess"])
    return table, examples


def _score_walks(task: GraphTask, walks: list[WithheldWalk], logits: Float[np.ndarray, "context word"]) -> pd.DataFrame:
    """Return each walk's mean of each comparison. It is NaN if no scored position has a matching word."""
    positions = [walk.scored_positions for walk in walks]
    walk_indices = np.repeat(np.arange(len(walks)), list(map(len, positions)))
    contexts = [
        (walks[index], walks[index].words[: position + 1])
        for index, position in zip(walk_indices, np.concatenate(positions), strict=True)
    ]
    counts = [count_context(words, len(task.words)) for _, words in contexts]
    is_non_neighbor = np.array(
        [
            ~walk.edges[words[-1]] & (context_counts.distances > 1) & (context_counts.frequencies > 0)
            for (walk, words), context_counts in zip(contexts, counts, strict=True)
        ]
    )
    predicted = predict_logits(counts, logits, is_non_neighbor)
    targets = [sum(walk.endpoints) - words[-1] for walk, words in contexts]
    weights = np.array(list(map(_build_contrasts, counts, targets, is_non_neighbor, predicted, strict=True)))
    scores = pd.DataFrame(
        {
            "walk": np.repeat(walk_indices, len(Comparison)),
            "comparison": list(map(str, Comparison)) * len(contexts),
            "gain": np.einsum("ckw,cw->ck", weights, logits).ravel(),
            "count_baseline": np.einsum("ckw,cw->ck", weights, predicted).ravel(),
        }
    )
    grouped = scores.groupby(["walk", "comparison"], sort=False)
    means = grouped.mean().assign(n_positions=grouped["gain"].count()).reset_index()
    # The baseline is fitted on non-neighbors, so it makes no prediction for a seen neighbor.
    means.loc[means["comparison"].isin([Comparison.SEEN, Comparison.SEEN_MINUS_WITHHELD]), "count_baseline"] = np.nan
    means.insert(4, "excess", means["gain"] - means["count_baseline"])
    means.insert(1, "graph", [task.names[walks[index].graph_index] for index in means["walk"]])
    means.insert(2, "edge", [" ".join(task.words[word] for word in walks[index].endpoints) for index in means["walk"]])
    return means


def _build_contrasts(
    counts: ContextCounts,
    target: int,
    is_non_neighbor: Bool[np.ndarray, " word"],
    predicted: Float[np.ndarray, " word"],
) -> Float[np.ndarray, "comparison word"]:
    """Return each comparison's weights on the words' logits in one context. They are NaN if no word matches."""
    one_hot = np.eye(len(predicted))

    def contrast_with_nearest(word: int, values: np.ndarray, is_eligible: np.ndarray) -> np.ndarray:
        if not is_eligible.any() or not counts.frequencies[target]:
            return np.full(len(values), np.nan)
        differences = np.where(is_eligible, np.abs(values - values[word]), np.inf)
        return one_hot[word] - compute_transition_matrix(differences == differences.min())

    frequency_matched = contrast_with_nearest(target, counts.frequencies, is_non_neighbor)
    seen = np.mean(
        [
            contrast_with_nearest(word, counts.frequencies, is_non_neighbor)
            for word in np.flatnonzero(counts.distances == 1).tolist()
        ]
        or [frequency_matched],
        axis=0,
    )
    # Matching from above means that an imperfect match favors copying, never inference.
    is_favored = is_non_neighbor & (counts.distances == counts.distances[target]) & (predicted >= predicted[target])
    contrasts = {
        Comparison.UNMATCHED: contrast_with_nearest(target, np.zeros(len(predicted)), is_non_neighbor),
        Comparison.FREQUENCY_MATCHED: frequency_matched,
        Comparison.COUNT_MATCHED: contrast_with_nearest(target, predicted, is_favored),
        Comparison.SEEN: seen,
        Comparison.SEEN_MINUS_WITHHELD: seen - frequency_matched,
    }
    return np.array([contrasts[comparison] for comparison in Comparison])


def _compute_word_logits(
    model: Model, task: GraphTask, walks: list[WithheldWalk], progress: bool
) -> Float[np.ndarray, "context word"]:
    tokens = encode_walks(model, stack_walks(task, walks))
    bos_count = int(tokens.lengths[0]) - len(walks[0].words)
    selection = tokens.select([(walk.scored_positions + bos_count).tolist() for walk in walks])
    readouts = [
        Readout(selection, np.ones(len(selection.example)), lambda logits, *_: logits[:, 0], torch.tensor([token_id]))
        for token_id in task.token_ids.tolist()
    ]
    with open_runner(model, [], progress=progress) as runner:
        values, _ = runner.run(tokens, [], readouts, per_position=True)
    logits = values.reshape(len(readouts), -1)
    require_finite_values(logits, lambda row: f"for the word {task.words[row]!r}")
    return logits.T.astype(float)
