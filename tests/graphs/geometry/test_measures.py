import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy.linalg import subspace_angles
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression

from tl_probing import graphs
from tl_probing.graphs import dirichlet_energy, geometry_table, principal_angles, spectral_overlap

GRID, RING = graphs.grid(4, 4), graphs.ring(16)
GRAPHS = {"grid": GRID, "ring": RING}
# The lowest Laplacian eigenvectors, in closed form.
GRID_LAYOUT = np.cos(np.pi * (np.column_stack(np.divmod(np.arange(16), 4)) + 0.5) / 4)
RING_LAYOUT = np.column_stack([wave(np.arange(16) * np.pi / 8) for wave in (np.cos, np.sin)])
SEEDS = st.integers(0, 1000)


def sample_means(seed, n_nodes=16):
    return np.random.default_rng(seed).normal(size=(n_nodes, 40))


@pytest.mark.parametrize(("name", "energy", "overlap"), [("grid", 0.8805, 0.960), ("ring", 0.8417, 0.948)])
def test_llama_means_give_the_reference_values(data_directory, name, energy, overlap):
    means = np.load(data_directory / "llama-graph-icl" / f"pca_{name}.npz")["class_means_T1400"]
    assert dirichlet_energy(means, GRAPHS[name]) == pytest.approx(energy, abs=5e-5)
    assert spectral_overlap(torch.tensor(means), GRAPHS[name]) == pytest.approx(overlap, abs=5e-4)


@given(seed=SEEDS)
def test_energy_equals_the_sum_over_edges(seed):
    graph = nx.gnm_random_graph(9, 14, seed=seed)
    means = sample_means(seed, 9) + 100
    raw = sum(((means[a] - means[b]) ** 2).sum() for a, b in graph.edges)
    normalizer = sum(degree * ((means[node] - means.mean(axis=0)) ** 2).sum() for node, degree in graph.degree)
    assert dirichlet_energy(means, graph, normalised=False) == pytest.approx(raw)
    assert dirichlet_energy(means, graph) == pytest.approx(raw / normalizer)


def test_energy_accepts_half_precision_tensors_with_gradients():
    means = torch.tensor(RING_LAYOUT, dtype=torch.bfloat16, requires_grad=True)
    assert dirichlet_energy(means, RING) == pytest.approx(1 - np.cos(np.pi / 8), rel=0.01)


def test_pca_matches_scikit_learn():
    means = sample_means(0) + 3
    actual, reference = graphs.pca(means), PCA(15).fit(means)
    np.testing.assert_allclose(actual.explained, reference.explained_variance_ratio_)
    np.testing.assert_allclose(np.abs(reference.components_ @ actual.axes), np.eye(15), atol=1e-8)
    np.testing.assert_allclose(actual.scores @ actual.axes.T + reference.mean_, means)


@given(seed=SEEDS)
def test_overlap_does_not_depend_on_node_order_when_eigenvalues_tie(seed):
    cube = nx.convert_node_labels_to_integers(nx.hypercube_graph(3))
    means = sample_means(seed, 8)
    order = np.random.default_rng(seed).permutation(8)
    renumbered = nx.relabel_nodes(cube, dict(zip(order, range(8), strict=True)))
    assert spectral_overlap(means[order], renumbered) == pytest.approx(spectral_overlap(means, cube))
    corners = np.array(list(nx.hypercube_graph(3)))
    assert spectral_overlap(corners @ sample_means(seed, 3), cube) == pytest.approx(1)


@given(seed=SEEDS)
def test_principal_angles_match_scipy(seed):
    means = sample_means(seed) + 5
    coefficients = LinearRegression().fit(np.hstack([GRID_LAYOUT, RING_LAYOUT]), means).coef_
    expected = np.degrees(subspace_angles(coefficients[:, :2], coefficients[:, 2:]))[::-1]
    np.testing.assert_allclose(principal_angles(means, GRID, RING), expected, atol=1e-6)


@pytest.mark.parametrize("degrees", [0, 30, 90])
def test_principal_angles_recover_planted_angle(degrees):
    ring_plane = np.kron([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], np.eye(2))
    means = GRID_LAYOUT @ np.eye(2, 4) + RING_LAYOUT @ ring_plane
    assert principal_angles(means, GRID, RING) == pytest.approx([degrees] * 2, abs=1e-4)


def test_third_layout_is_partialled_out_of_each_angle():
    order = np.random.default_rng(0).permutation(16)
    shuffled = nx.relabel_nodes(RING, dict(zip(order, range(16), strict=True)))
    means = np.hstack([GRID_LAYOUT + RING_LAYOUT[order], RING_LAYOUT])
    table = geometry_table(means, GRAPHS | {"third": shuffled}, n_permutations=20).query("measure == 'smallest angle'")
    expected = {"grid and ring": 90, "grid and third": 0, "ring and third": 90}
    assert dict(zip(table["graph"], table["value"], strict=True)) == pytest.approx(expected, abs=1e-4)


def test_principal_angles_are_nan_for_equal_layouts():
    assert np.isnan(principal_angles(sample_means(0), RING, RING)).all()


def test_principal_angles_are_nan_for_rank_deficient_means():
    assert np.isnan(principal_angles(GRID_LAYOUT[:, :1] @ sample_means(0, 1), GRID, RING)).all()


def test_geometry_table_distinguishes_planted_graph_from_null():
    means = GRID_LAYOUT @ sample_means(0, 2) + 0.1 * sample_means(1)
    table = geometry_table(means, GRAPHS).set_index(["measure", "graph"])
    assert table.loc[("energy", "grid"), "value"] == pytest.approx(dirichlet_energy(means, GRID))
    assert table.loc[("overlap PC3-4", "ring"), "value"] == pytest.approx(spectral_overlap(means, RING, (3, 4)))
    assert table.loc[("largest angle", "grid and ring"), "value"] == pytest.approx(
        principal_angles(means, GRID, RING)[1]
    )
    assert table.loc[[("energy", "grid"), ("overlap PC1-2", "grid")], "p_value"].tolist() == [1 / 1001] * 2
    assert table.loc[("overlap PC3-4", "grid"), "p_value"] > 0.9
    assert table.loc[("overlap PC1-2", "grid"), "null_mean"] == pytest.approx(2 / 15, abs=0.01)
    assert table.loc[("energy", "ring"), "null_mean"] == pytest.approx(16 / 15, abs=0.02)


def test_graph_automorphisms_count_as_ties():
    assert (geometry_table(sample_means(0, 5), {"all": nx.complete_graph(5)}, n_permutations=50)["p_value"] == 1).all()


def test_neighbour_average_matches_definition():
    embeddings = sample_means(0)
    expected = [(embeddings[node] + embeddings[list(GRID[node])].mean(axis=0)) / 2 for node in GRID]
    np.testing.assert_allclose(graphs.neighbour_average(embeddings, GRID), expected)


def test_draw_pca_plots_edges_and_escapes_text():
    means = sample_means(0)
    figure = graphs.draw_pca(means, {"_$a^$": GRID, "ring": RING}, [r"$\bad$"] * 16, pcs=(3, 4))
    assert figure._repr_png_()
    points = graphs.pca(means).scores[:, 2:4]
    for lines, graph in zip(figure.axes[0].collections, GRAPHS.values(), strict=False):
        np.testing.assert_allclose(lines.get_segments(), points[np.array(sorted(graph.edges))])
    assert len(figure.axes[0].get_legend().get_texts()) == 2


@pytest.mark.parametrize(
    ("means", "graph", "message"),
    [
        (sample_means(0, 15), GRID, "16 nodes, but there are 15 rows"),
        (np.vstack([sample_means(0, 15), np.full(40, np.nan)]), GRID, r"Rows \[15\] are not finite"),
        (np.full((16, 4), 0.1), GRID, "the same mean"),
        (GRID_LAYOUT[:, :1], GRID, "from 1 to 1"),
        (sample_means(0, 4), nx.Graph([(0, 1), (2, 3)]), "disconnected"),
    ],
)
def test_spectral_overlap_rejects_invalid_inputs(means, graph, message):
    with pytest.raises(ValueError, match=message):
        spectral_overlap(means, graph)


def test_draw_pca_accepts_the_released_name_of_ax():
    means, (axes, other_axes) = np.random.default_rng(0).normal(size=(4, 3)), Figure().subplots(2)
    assert graphs.draw_pca(means, graphs.ring(4), panel=axes) is axes.figure
    assert axes.has_data()
    with pytest.raises(TypeError, match="pass only ax"):
        graphs.draw_pca(means, graphs.ring(4), ax=other_axes, panel=axes)
