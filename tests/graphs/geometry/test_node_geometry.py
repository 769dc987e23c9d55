import pytest
import torch

from tests.support.tiny_models import LAYER_COUNT, RESID
from tl_probing import graphs
from tl_probing.graphs.geometry.bases import compute_spectral_layout

SITE = "blocks.1.hook_resid_post"


def test_node_geometry_finds_planted_layout_and_lists_omitted_lengths(graph_model, shared_task):
    walks = graphs.random_walks(shared_task, "ring", 4, 80)
    measurement = graphs.read_walks(graph_model, walks, RESID, lengths=[2, 80])
    measurement.means[SITE][1, :, :2] += 1000 * torch.from_numpy(compute_spectral_layout(graphs.ring(9)))
    geometry = graphs.node_geometry(measurement, n_permutations=200)
    (layout,) = geometry.layouts
    rows = geometry.at(layout).set_index(["measure", "graph"])
    ring = rows.loc["overlap PC1-2", "ring"]
    assert (layout.site, ring["value"] > 0.99, ring["p_value"] < 0.02) == (SITE, True, True)
    averaged = graphs.neighbour_average(graph_model.W_E[shared_task.token_ids], graphs.ring(9))
    assert ring["baseline"] == pytest.approx(graphs.spectral_overlap(averaged, graphs.ring(9)))
    assert geometry.table["site"].nunique() == LAYER_COUNT
    assert (set(geometry.table["length"]), geometry.left_out["length"].tolist()) == ({80}, [2])


def test_node_geometry_measures_disjoint_graphs_separately(graph_model):
    task = graphs.GraphTask({"grid": graphs.grid(2, 3), "ring": graphs.ring(5)}, graph_model.tokenizer)
    walks = graphs.segmented_walks(task, 0.5, 6, 80, segment_length=20)
    measurement = graphs.read_walks(graph_model, walks, SITE, lengths=[80])
    energy = graphs.node_geometry(measurement, n_permutations=5).table.query("measure == 'energy'")
    expected = [graphs.dirichlet_energy(measurement.means[SITE][0, task.nodes[n]], task.graphs[n]) for n in task.names]
    assert energy["value"].tolist() == pytest.approx(expected)
