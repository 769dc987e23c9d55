import networkx as nx
import pytest

from tl_probing.graphs import GraphTask, complexity, grid, random_walks, ring

GRAPHS = {"grid": grid(4, 4), "ring": ring(16)}


def test_grid_and_ring_are_numbered_in_row_order():
    assert set(grid(4, 4)[5]) == {1, 4, 6, 9}
    assert set(grid(2, 3)[2]) == {1, 5}
    assert len(nx.intersection(*GRAPHS.values()).edges) == 12
    assert [complexity(graph) for graph in (*GRAPHS.values(), ring(17))] == [96, 64, 85]


@pytest.mark.parametrize(("vocabulary", "n_common"), [("disjoint", 0), ("overlapping", 3), ("shared", 16)])
def test_vocabulary_sets_shared_word_count(make_task, vocabulary, n_common):
    task = make_task(vocabulary)
    assert len(set(task.nodes["grid"]) & set(task.nodes["ring"])) == n_common
    assert len(set(task.token_ids)) == 32 - n_common
    assert task.words[:5] == ("apple", "bird", "car", "egg", "house")
    for name, graph in GRAPHS.items():
        on_words = nx.relabel_nodes(graph, dict(enumerate(task.nodes[name])))
        assert nx.utils.edges_equal(task.on_words(name).edges, on_words.edges)


def test_fallback_words_replace_split_and_unknown_words(make_word_tokenizer):
    task = GraphTask({"grid": grid(4, 4)}, make_word_tokenizer(missing_words=["bird", "mango", "river"]))
    assert task.words[:3] == ("apple", "chair", "car")
    assert task.words[10:13] == ("sun", "gold", "rock")


@pytest.mark.pretrained
@pytest.mark.parametrize(("name", "has_mango"), [("gpt2", True), ("EleutherAI/pythia-70m", False)])
def test_walk_tokens_match_pretrained_tokenizer(name, has_mango):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    task = GraphTask({"grid": grid(8, 8)}, tokenizer)
    walks = random_walks(task, "grid", 1, 300)
    text = "".join(f" {task.words[word]}" for word in walks.words[0])
    assert walks.tokens(bos=0)[0].tolist() == [0, *tokenizer.encode(text, add_special_tokens=False)]
    assert ("mango" in task.words) == has_mango


def test_explicit_words_follow_node_order(make_word_tokenizer):
    graphs = {"numbered": nx.Graph([(2, 0), (0, 1)]), "named": nx.Graph([("z", "a"), ("a", "b")])}
    task = GraphTask(graphs, make_word_tokenizer(), words={name: ["sun", "egg", "box"] for name in graphs})
    assert task.describe()["numbered"]["edges"] == ["sun egg", "sun box"]
    assert task.describe()["named"]["edges"] == ["sun egg", "egg box"]


@pytest.mark.parametrize(
    ("graphs", "options", "message"),
    [
        ({"two": nx.Graph([(0, 1), (2, 3)])}, {}, "'two' is disconnected: it has 2 connected components"),
        ({"line": nx.DiGraph([(0, 1), (1, 2)])}, {}, "disconnected along the direction"),
        ({"big": grid(20, 20)}, {}, "need 400 single-token words"),
        (GRAPHS, {"words": ["sun", "egg"]}, "words has only 2"),
        (GRAPHS, {"vocabulary": "same"}, "vocabulary must be one of"),
        ({"ring": ring(3)}, {"words": ["sun", "egg", "sun"]}, "'sun' is given more than once"),
        ({"ring": ring(3)}, {"words": ["sun", "mango", "qq"]}, r"not a single token.*\['mango', 'qq'\]"),
        ({"ring": ring(3)}, {"words": {"ring": ["sun", "egg"]}}, "needs 3 different words"),
        (ring(3), {}, "by name"),
    ],
)
def test_graph_task_rejects_invalid_arguments(make_word_tokenizer, graphs, options, message):
    with pytest.raises(ValueError, match=message):
        GraphTask(graphs, make_word_tokenizer(missing_words=["mango"]), **options)
