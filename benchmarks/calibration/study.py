"""The graph study's conclusion, for planted predictors that count transitions or know the graph.

A predictor maps a walk and the number of words to logits of shape [pos, word], from the words up to each position.
"""

from functools import cache, partial

import networkx as nx
import numpy as np

from benchmarks.calibration.geometry import build_word_tokenizer
from benchmarks.calibration.harness import FALSE_POSITIVES, POWER, measure_rate
from tl_probing.graphs import GraphTask, StudySettings, WithheldEdges, grid
from tl_probing.graphs.conclusion import BOTH, COPYING, STRUCTURE_INFERENCE, decide_answer
from tl_probing.graphs.withheld.scoring import compare_logits
from tl_probing.graphs.withheld.walks import sample_withheld_walks


def count_pairs(words, word_count, lag=1):
    counts = np.zeros((len(words), word_count, word_count))
    counts[np.arange(lag, len(words)), words[:-lag], words[lag:]] = 1
    return counts.cumsum(0)


def predict_by_counting(words, word_count, step_weights=(1,)):
    """Weighted powers of the observed transition matrix, with a backoff to word frequency."""
    counts = count_pairs(words, word_count)
    transitions = counts / counts.sum(2, keepdims=True).clip(min=1)
    state = np.eye(word_count)[words]
    scores = 1e-3 + 0.1 * state.cumsum(0) / np.arange(1, len(words) + 1)[:, None]
    for weight in step_weights:
        state = np.einsum("pu,puw->pw", state, transitions)
        scores += weight * state
    return np.log(scores)


def predict_by_cooccurrence(words, word_count):
    """Co-occurrence within three words, relative to frequency, which favors rare words such as a withheld one."""
    counts = sum(count_pairs(words, word_count, lag) / lag**2 for lag in (1, 2, 3))[np.arange(len(words)), words]
    return np.log(0.1 + counts) - np.log1p(np.eye(word_count)[words].cumsum(0))


@cache
def complete_graph(observed_edges, graphs):
    """Return the edges of the first of `graphs` that contains the observed edges under some assignment of words."""
    for graph in graphs:
        matcher = nx.isomorphism.GraphMatcher(graph, nx.Graph(observed_edges))
        for words in matcher.subgraph_monomorphisms_iter():
            return [(words[source], words[target]) for source, target in graph.subgraph(words).edges]
    return []


def predict_by_inference(words, word_count, graphs, counting_weight=0.0):
    """Know the shapes of `graphs`, and infer which word is on which node at every 16th position."""
    edges = count_pairs(words, word_count) > 0
    for start in range(16, len(words), 16):
        observed = tuple(map(tuple, np.argwhere(np.triu(edges[start - 1] | edges[start - 1].T)).tolist()))
        if len(observed) >= word_count and len(set(words[:start])) == word_count:
            for source, target in complete_graph(observed, graphs):
                edges[start : start + 16, source, target] = True
    is_neighbor = (edges | edges.transpose(0, 2, 1))[np.arange(len(words)), words]
    counted = predict_by_counting(words, word_count)
    return 4 * (1 - counting_weight) * is_neighbor + counting_weight * counted


def simulate_answer(task, predict_logits, seed):
    """Return the answer at the study's default sizes. Logits get noise for each walk's word pairs and each position."""
    settings = StudySettings()
    walks = sample_withheld_walks(task, settings.n_withheld_walks, settings.withheld_length, seed)
    rng = np.random.default_rng([seed, 1])
    word_count = len(task.words)
    logits = np.vstack(
        [
            (predict_logits(walk.words, word_count) + rng.normal(0, 0.5, (word_count, word_count))[walk.words])[
                walk.scored_positions
            ]
            for walk in walks
        ]
    )
    return decide_answer(WithheldEdges(*compare_logits(task, walks, logits + rng.normal(0, 0.3, logits.shape)), {}))[0]


def measure_rows(run_count=30):
    task = GraphTask({"grid": grid(4, 4)}, build_word_tokenizer())
    infer = partial(predict_by_inference, graphs=tuple(task.graphs.values()))
    scenarios = {
        "counts single steps": (predict_by_counting, COPYING),
        "counts up to 4 steps": (partial(predict_by_counting, step_weights=(1, 0.5, 0.25, 0.125)), COPYING),
        "counts 1 and 3 steps": (partial(predict_by_counting, step_weights=(1, 0, 0.5)), COPYING),
        "counts co-occurrences, favors rare words": (predict_by_cooccurrence, COPYING),
        "knows the graph": (infer, STRUCTURE_INFERENCE),
        "half counts, half knows": (partial(infer, counting_weight=0.5), BOTH),
    }
    for scenario, (predict_logits, expected) in scenarios.items():
        answers = np.array([simulate_answer(task, predict_logits, seed) for seed in range(run_count)])
        yield measure_rate(f'Graph study: "{expected}"', scenario, POWER, answers == expected)
        is_false_claim = ~np.isin(answers, [expected, "cannot tell"])
        yield measure_rate("Graph study: another answer", scenario, FALSE_POSITIVES, is_false_claim)
