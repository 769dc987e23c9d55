"""Neighbor-hit curves of a model, with the baselines on the same walks."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from tl_probing.data.arguments import as_seed
from tl_probing.graphs.accuracy.baselines import bigram_cache, chance, ideal_observer
from tl_probing.graphs.accuracy.result import BASELINES, NeighbourCurves
from tl_probing.graphs.accuracy.walk_measurement import Reading, get_window_slice, merge_provenance
from tl_probing.graphs.task.mixtures import describe_mixture
from tl_probing.results.intervals import Jackknife


def neighbour_curves(*measurements: Reading, seed: int = 0) -> NeighbourCurves:
    """Tabulate the probability of the current word's neighbors, by mixture, graph and context length.

    Args:
        *measurements: Results of `read_walks` on pure or segmented walks, one for each mixture.
        seed: Recorded in the provenance. The intervals are deterministic.

    Returns:
        A result whose table has the mixture columns, `graph`, `length`, `accuracy`, `ci_low`, `ci_high`, `chance`,
        `bigram_cache`, `ideal_observer`, `above_chance` and `n_walks`. Its `examples` are the input of `fit_belief`.

    Raises:
        ValueError: If the measurements differ in their model, task, window or hooks.
    """
    seed = as_seed(seed)
    provenance = merge_provenance(measurements) | {"seed": seed}
    if any(measurement.walks.task.describe() != provenance["task"] for measurement in measurements):
        raise ValueError("measurements come from different tasks. Compute separate curves for each task.")
    if len({repr((measurement.window, measurement.provenance["hooks"])) for measurement in measurements}) > 1:
        raise ValueError(
            "measurements differ in their window or their hooks. Compute separate curves for each setting."
        )
    walk_offsets = np.cumsum([0, *(len(measurement.walks) for measurement in measurements[:-1])])
    frames = [
        *_build_observations(measurement, offset)
        for measurement, offset in zip(measurements, walk_offsets, strict=True)
    ]
    examples = pd.concat(frames, ignore_index=True)

    keys = [*describe_mixture(measurements[0].walks), "graph", "length"]
    by_cell = examples.groupby(keys)
    table = by_cell[["accuracy", *BASELINES]].mean().assign(n_walks=by_cell.size())
    graph_count = examples["graph"].nunique()
    bounds = []
    for _, cell in by_cell:
        values = np.array([cell["accuracy"], cell["accuracy"] - cell["chance"]])
        jackknife = Jackknife.from_rows(values, cell["walk"].to_numpy())
        low, high = np.clip(jackknife.compute_interval(), 0, 1)
        adjusted_low, _ = jackknife.compute_interval(graph_count)
        bounds.append((low[0], high[0], adjusted_low[1] > 0))
    table[["ci_low", "ci_high", "above_chance"]] = pd.DataFrame(bounds, index=table.index)
    table = table[["accuracy", "ci_low", "ci_high", *BASELINES, "above_chance", "n_walks"]].reset_index()
    return NeighbourCurves(table, examples, provenance)


def _build_observations(measurement: Reading, walk_offset: int) -> Iterator[pd.DataFrame]:
    """Yield a row for each walk, length and graph. A window that spans two graphs' segments gives two rows."""
    walks = measurement.walks
    scores = [measurement.hits, chance(walks), bigram_cache(walks), ideal_observer(walks)]
    for length in measurement.lengths:
        span = get_window_slice(length, measurement.window)
        for index, name in enumerate(walks.task.names):
            on_graph = walks.graph[:, span] == index
            if len(present := np.flatnonzero(on_graph.any(axis=1))):
                means = [score[present, span].mean(axis=1, where=on_graph[present]) for score in scores]
                keys = describe_mixture(walks) | {"graph": name, "length": length, "walk": walk_offset + present}
                yield pd.DataFrame(keys | dict(zip(("accuracy", *BASELINES), means, strict=True)))
