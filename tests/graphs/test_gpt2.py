"""GPT-2 on the graph task, against values measured with independent scripts on other walks."""

import numpy as np
import pytest

from tests.support.tiny_models import requires_latest_release
from tl_probing import graphs

pytestmark = requires_latest_release

GRAPHS = {"grid": graphs.grid(4, 4), "ring": graphs.ring(16)}


@pytest.mark.parametrize(("graph", "expected"), [("grid", [0.15, 0.39, 0.52]), ("ring", [0.14, 0.50, 0.79])])
def test_neighbor_hits_match_reference(gpt2, graph, expected):
    task = graphs.GraphTask(GRAPHS, gpt2.tokenizer, "shared")
    measurement = graphs.read_walks(gpt2, graphs.random_walks(task, graph, 4, 1000), lengths=[20, 100, 1000])
    curves = graphs.neighbour_curves(measurement)
    # Both sides are means of four walks.
    assert curves.table["accuracy"].tolist() == pytest.approx(expected, abs=0.12)
    assert curves.learned


def test_patching_profile_matches_reference(gpt2):
    pairs = graphs.prompt_pairs(graphs.GraphTask(GRAPHS, gpt2.tokenizer, "shared"), "grid", "ring", 16, 256)
    effects = graphs.patch_graphs(gpt2, pairs).table.query("neighbours == 'all'")["effect"]
    expected = np.array([0.01, 0.00, 0.03, 0.08, 0.14, 0.21, 0.50, 0.73, 0.78, 0.88, 0.96, 1.00])
    # One pair's standard deviation, over 160 pairs: the tails are too heavy for 16 to estimate it.
    standard_deviations = np.array([0.14, 0.12, 0.19, 0.26, 0.32, 0.38, 0.46, 0.47, 0.47, 0.35, 0.20, 0.00])
    # Both sides are means of 16 pairs, and the expected one is rounded.
    np.testing.assert_array_less(abs(effects - expected), 2 * standard_deviations * (2 / 16) ** 0.5 + 0.005)
