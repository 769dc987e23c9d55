import networkx as nx
import pytest

from tl_probing.graphs.task.edge_list import read_graph
from tl_probing.graphs.task.structure import compute_adjacency

KITE = "0 1\n1 2\n2 0\n2 3\n"
CSV = KITE.replace(" ", ",")


@pytest.fixture
def read_edge_list(tmp_path):
    def read_edge_list(content):
        (tmp_path / "kite.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_graph(str(tmp_path / "kite.txt"))[1]

    return read_edge_list


EQUIVALENT_FILES = {
    "windows": "\ufeff" + KITE.replace("\n", "\r\n"),
    "tabs": KITE.replace(" ", "\t"),
    "networkx": "\n".join(nx.generate_edgelist(nx.Graph([(0, 1), (1, 2), (2, 0), (2, 3)]))),
    "unit weights": "source,target,weight\n" + CSV.replace("\n", ",1.0\n"),
    "spaced header": "from to\n" + KITE,
    "comments": "#a, b; c\n" + KITE.replace("3", "3 # the tail"),
    "title and header": "My graph,\n,\nSource,Target\n" + CSV,
    "other columns": "note;to;from\n" + "".join(f"x;{line}\n" for line in KITE.replace(" ", ";").splitlines()),
    "floats and quotes": CSV.replace("2,", '"2.0", '),
}


@pytest.mark.parametrize("form", EQUIVALENT_FILES)
def test_read_graph_ignores_file_layout(read_edge_list, form):
    assert sorted(map(sorted, read_edge_list(EQUIVALENT_FILES[form]).edges)) == [[0, 1], [0, 2], [1, 2], [2, 3]]


def test_read_graph_normalizes_names_with_spaces(read_edge_list):
    assert list(read_edge_list("Z\u00fcrich,New York\nZu\u0308rich,Oslo")) == ["Z\u00fcrich", "New York", "Oslo"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV + "#REF!,1", "Line 5"),
        ("a b\nb NaN", "Line 2"),
        ("0 1\n1 2 {'weight': 3}", "Line 2.*weights"),
        ("a,b\nb,c # the tail", "Line 2.*comment"),
        ("source,target\nsource,sink", "Line 1 could be a header or an edge"),
        ("7 1\n007 2", "Line 2.*differs from '7'"),
        (CSV + "3,", "Line 5"),
        ("source,target,weight\n0,1,0.5", "Line 2.*weights"),
        ("My graph\n" + KITE, "Line 1.*'My' among"),
        ("Oslo Rome\nRome oslo.", "Line 2.*differs from 'Oslo'"),
        ("source,target\n", "no edges"),
        (KITE.encode("utf-16"), "not UTF-8"),
        ("\n".join(f"{node} {node + 1}" for node in range(6000)), "6,001 nodes"),
    ],
    ids=range(13),
)
def test_read_graph_error_names_line(read_edge_list, content, message):
    with pytest.raises(ValueError, match=message):
        read_edge_list(content)


@pytest.mark.parametrize("text", ["grid:100000x100000", "ring:5001"])
def test_read_graph_rejects_too_many_nodes(text):
    with pytest.raises(ValueError, match="the limit is 5,000"):
        read_graph(text)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Room #1,Hall\nRoom #2,Hall", [("Room #1", "Hall"), ("Room #2", "Hall")]),
        ('"New\nYork",Oslo\nOslo,Rome\nRome,Bern', [("New\nYork", "Oslo"), ("Oslo", "Rome"), ("Rome", "Bern")]),
        ("from to\nto by", [("from", "to"), ("to", "by")]),
        ("by,from\nfrom,to", [("by", "from"), ("from", "to")]),
    ],
)
def test_read_graph_keeps_names_that_resemble_comments_or_headers(read_edge_list, content, expected):
    assert nx.utils.edges_equal(read_edge_list(content).edges, expected)


@pytest.mark.parametrize("graph", [nx.karate_club_graph(), nx.MultiGraph([(0, 1), (0, 1), (1, 2)])])
def test_adjacency_rejects_unequal_weights(graph):
    with pytest.raises(ValueError, match="edge weights or parallel edges"):
        compute_adjacency(graph)
    unweighted = nx.Graph(graph)
    nx.remove_edge_attributes(unweighted, "weight")
    assert compute_adjacency(unweighted).sum() == 2 * len(unweighted.edges)


def test_adjacency_accepts_equal_weights():
    assert compute_adjacency(nx.Graph([(0, 1, {"weight": 2.5})])).tolist() == [[False, True], [True, False]]
