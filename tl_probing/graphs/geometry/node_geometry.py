"""The geometry of a model's node means, by layer and context length."""

from collections.abc import Iterator

import networkx as nx
import numpy as np
import pandas as pd

from tl_probing.data.arguments import as_integer, as_seed
from tl_probing.graphs.accuracy.walk_measurement import Reading, merge_provenance
from tl_probing.graphs.geometry.measures import GeometrySampler, neighbour_average
from tl_probing.graphs.geometry.null_distributions import FIRST_PLANE, tabulate_draws, tabulate_sites
from tl_probing.graphs.geometry.result import Layout, NodeGeometry
from tl_probing.results.result import stack_tables


def node_geometry(*measurements: Reading, n_permutations: int = 1000, seed: int = 0) -> NodeGeometry:
    """Compare node means with the layout of the walked graph, and of any other graph on the same words.

    Every measure comes with its null (see `geometry_table`) and the neighbor-averaging baseline. Mixed walks are
    regressed on the layouts of the graphs in their mixture. A length at which the walks missed a node is omitted, and
    listed in the result's `left_out`.

    Args:
        *measurements: Results of `read_walks` with `sites`, one for each kind of walk: pure, interleaved or segmented.
        n_permutations: The number of draws of each null distribution.
        seed: The random seed.

    Returns:
        A result whose table has `walks`, `site`, `length`, the columns of `geometry_table`, `p_adjusted` (for the
        number of sites) and `baseline`.

    Raises:
        ValueError: If a measurement has no node means, two have the same kind of walk, or the walks miss a node at
            every length.
    """
    n_permutations = as_integer("n_permutations", n_permutations, 1)
    seed = as_seed(seed)
    provenance = merge_provenance(measurements) | {"n_permutations": n_permutations, "seed": seed}
    if not all(measurement.means for measurement in measurements):
        raise ValueError(
            'A measurement has no node means. Pass sites, such as "blocks.*.hook_resid_post", to read_walks.'
        )
    if len({measurement.walks.label for measurement in measurements}) < len(measurements):
        raise ValueError("Two measurements are of the same kind of walk. Call node_geometry on each separately.")
    tables, visits, layouts = [], [], []
    for measurement in measurements:
        for rows, graphs in _group_graphs_by_words(measurement):
            words = [measurement.walks.task.words[row] for row in rows]
            counts = pd.DataFrame(measurement.visits[:, rows], pd.Index(measurement.lengths, name="length"), words)
            counts = counts.rename_axis(columns="word").stack().reset_index(name="visits")
            visits.append(counts.assign(walks=measurement.walks.label)[["walks", "length", "word", "visits"]])
            if len(complete_lengths := np.flatnonzero(measurement.visits[:, rows].all(axis=1))):
                tables.append(_measure_geometry(measurement, rows, graphs, complete_lengths, n_permutations, seed))
                layouts.append(_select_best_layout(measurement, rows, graphs, tables[-1]))
    if not tables:
        raise ValueError("At every length the walks missed some node. Use more walks, or a larger mean_window.")
    table, examples = (pd.concat(parts, ignore_index=True) for parts in (tables, visits))
    return NodeGeometry(table, examples, provenance, layouts)


def _group_graphs_by_words(measurement: Reading) -> Iterator[tuple[np.ndarray, dict[str, nx.Graph]]]:
    """Yield the word indices of each walked graph, with all of the task's graphs on exactly those words."""
    task = measurement.walks.task
    word_sets = {name: frozenset(nodes) for name, nodes in task.nodes.items()}
    for words in dict.fromkeys(word_sets[name] for name in _get_graph_weights(measurement)):
        names = [name for name in task.names if word_sets[name] == words]
        rows = task.nodes[names[0]]
        yield rows, {name: nx.from_numpy_array(task.edges[task.index(name)][np.ix_(rows, rows)]) for name in names}


def _get_graph_weights(measurement: Reading) -> dict[str, float]:
    walks = measurement.walks
    return {name: weight for name, weight in zip(walks.task.names, walks.shares, strict=True) if weight}


def _measure_geometry(
    measurement: Reading,
    rows: np.ndarray,
    graphs: dict[str, nx.Graph],
    length_indices: np.ndarray,
    n_permutations: int,
    seed: int,
) -> pd.DataFrame:
    weights = {name: weight for name, weight in _get_graph_weights(measurement).items() if name in graphs}
    regressed = list(weights if len(weights) > 1 else graphs)
    sampler = GeometrySampler(graphs, regressed, n_permutations, seed)
    by_length = {
        measurement.lengths[index]: tabulate_sites(
            {site: sampler.sample_measures(means[index, rows]) for site, means in measurement.means.items()}
        )
        for index in length_indices
    }
    table = stack_tables(by_length, "length").set_index("site").loc[list(measurement.means)].reset_index()
    table.insert(0, "walks", measurement.walks.label)
    averaged = [neighbour_average(measurement.embeddings[rows], graphs[name]) for name in weights]
    baseline_means = np.average(averaged, axis=0, weights=list(weights.values()))
    baseline = tabulate_draws(GeometrySampler(graphs, regressed, 0, seed).sample_measures(baseline_means))
    return table.merge(baseline[["measure", "graph"]].assign(baseline=baseline["value"]), how="left")


def _select_best_layout(
    measurement: Reading, rows: np.ndarray, graphs: dict[str, nx.Graph], table: pd.DataFrame
) -> Layout:
    walked = [name for name in _get_graph_weights(measurement) if name in graphs]
    length = int(table["length"].max())
    overlaps = table[(table["length"] == length) & (table["measure"] == FIRST_PLANE) & table["graph"].isin(walked)]
    if overlaps.empty:
        raise ValueError(f"The node means of the {measurement.walks.label} walks do not span a plane.")
    site = overlaps.groupby("site", sort=False)["value"].mean().idxmax()
    return Layout(
        walks=measurement.walks.label,
        walked=walked,
        site=site,
        length=length,
        words=[measurement.walks.task.words[row] for row in rows],
        edges={name: nx.to_numpy_array(graph) > 0 for name, graph in graphs.items()},
        means=measurement.means[site][measurement.lengths.index(length), rows],
    )
