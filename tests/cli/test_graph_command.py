import subprocess
import sys

import networkx as nx
import pandas as pd
import pytest
from typer.testing import CliRunner

import tl_probing as tlp
from tests.support import graph_models
from tests.support.tiny_models import requires_latest_release
from tl_probing.cli.graph import read_graphs
from tl_probing.cli.main import app
from tl_probing.cli.output import run as run_module
from tl_probing.cli.output.checkpoints import open_checkpoint_directory
from tl_probing.cli.output.manifest import MANIFEST_NAME
from tl_probing.graphs import NeighbourCurves, Study, StudySettings, study
from tl_probing.graphs.task.vocabulary import PARK_WORDS

SMALL_STUDY = "--graphs grid:3x3,ring:9 --mixtures 0.5 --walks 4 --length 80 --pairs 3 --pair-length 32 --contexts 8"


@pytest.fixture(scope="module")
def models(model_kind, make_tokenizer, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    names = ["gpt2", "other"]
    return {
        name: graph_models.build_graph_model(model_kind, "gpt2", make_tokenizer(), directory, seed)
        for seed, name in enumerate(names)
    }


@pytest.fixture
def run_graph(models, monkeypatch, output_directory):
    monkeypatch.setattr(tlp, "load_model", lambda name, device: models[name])
    command = [
        "graph",
        *SMALL_STUDY.split(),
        "--controls",
        "2",
        "--withheld-walks",
        "4",
        "--out",
        str(output_directory),
    ]
    return lambda *arguments: CliRunner().invoke(app, [*command, *map(str, arguments)])


def raise_interrupt(*args, **kwargs):
    raise KeyboardInterrupt


def list_visible_names(directory):
    return {path.name for path in directory.iterdir() if not path.name.startswith(".")}


@requires_latest_release
def test_interrupted_run_writes_its_parts_and_resumes(run_graph, output_directory, monkeypatch):
    with monkeypatch.context() as learned_patch:
        # With random weights, the study would end after its first part.
        learned_patch.setattr(NeighbourCurves, "learned", True)
        with monkeypatch.context() as interrupt_patch:
            interrupt_patch.setattr(study, "steer_graphs", raise_interrupt)
            outcome = run_graph()
        assert (outcome.exit_code, "The steering step was interrupted" in outcome.output) == (130, True)
        assert list_visible_names(output_directory / "results") == set(study.PARTS[:-3])
        assert "Unfinished steps: steering, induction, conclusion" in (output_directory / "report.html").read_text()
        for finished_function in ("read_walks", "compare_beliefs", "probe_and_erase", "patch_graphs"):
            learned_patch.setattr(study, finished_function, raise_interrupt)
        outcome = run_graph()
    assert outcome.exit_code == 0, outcome.output
    table_names = {f"{part}.csv" for part in study.PARTS}
    assert list_visible_names(output_directory) == {"report.html", "results", "examples", "earlier", *table_names}
    page = (output_directory / "report.html").read_text()
    assert page.count("data:image/png") == len(study.PARTS)
    assert "report is incomplete" not in page
    assert page.index("<h2>Conclusion") == page.index("<h2>")
    assert outcome.output.index("[conclusion]") < outcome.output.index("[behaviour]")
    assert set(pd.read_csv(output_directory / "examples/patching.csv")["example"]) == {0, 1, 2}
    expected = tlp.load(output_directory / "results/steering").table["effect"].tolist()
    assert pd.read_csv(output_directory / "steering.csv")["effect"].tolist() == pytest.approx(expected)

    # The outputs must also be identified without a manifest.
    (output_directory / MANIFEST_NAME).unlink()
    outcome = run_graph()
    assert "do not show that the model learns the task" in outcome.output
    for text in (outcome.output, (output_directory / "report.html").read_text()):
        assert "would analyze noise" in text
    assert list_visible_names(output_directory) == {
        "report.html",
        "results",
        "examples",
        "behaviour.csv",
        "conclusion.csv",
        "earlier",
    }
    assert (output_directory / "earlier/2/report.html").read_text() == page

    script = "import sys, tl_probing as tlp; [tlp.load(path).summary() for path in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", script, *(output_directory / "earlier/2/results").iterdir()], check=True)


@pytest.mark.parametrize("options", ["--model other", "--seed 1", "--graphs ring:9,grid:3x3"])
def test_checkpoints_of_other_settings_are_neither_used_nor_deleted(run_graph, monkeypatch, options):
    with monkeypatch.context() as interrupt_patch:
        interrupt_patch.setattr(run_module, "render_section", raise_interrupt)
        assert run_graph().exit_code == 130
    outcome = run_graph(*options.split())
    assert (outcome.exit_code, "loaded from" in outcome.output) == (0, False)
    assert "Behaviour: loaded from a checkpoint" in run_graph().output


def test_checkpoint_directory_is_exclusive(tmp_path):
    with open_checkpoint_directory(tmp_path, "settings") as directory:
        with pytest.raises(FileExistsError, match="same study"), open_checkpoint_directory(tmp_path, "settings"):
            pass
        assert directory.exists()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--length 96", "Reduce --length"),
        ("--pair-length 96", "or --pair-length"),
        ("--walks 1", "--walks must be at least 4"),
        ("--controls 0", "--controls must be at least 1"),
        ("--mixtures 0,2", "--mixtures"),
        ("--mixtures half", "comma-separated numbers"),
        ("--graphs ring:9", "two or more different graphs"),
        ("--graphs ring:9,torus:3", "or a file"),
        ("--graphs ring:9,grid:9x9", "single-token words"),
        ("--words apple,bird", "--words"),
        ("--heads 7", "--heads"),
        ("--device gpu", "--device 'gpu'"),
    ],
)
def test_invalid_option_is_rejected_before_the_model_runs(run_graph, output_directory, monkeypatch, options, message):
    monkeypatch.setattr(study, "read_walks", raise_interrupt)
    outcome = run_graph(*options.split())
    assert (outcome.exit_code, message in outcome.output, output_directory.exists()) == (1, True, False)
    assert "=" not in outcome.output


def test_study_rejects_directed_graph(models):
    with pytest.raises(ValueError, match="directed"):
        Study(models["gpt2"], {"grid": tlp.graphs.grid(3, 3), "loop": nx.cycle_graph(9, nx.DiGraph)})


def test_study_skips_withheld_edges_and_interleaving_for_unequal_trees(models, monkeypatch):
    monkeypatch.setattr(NeighbourCurves, "learned", True)
    sizes = {"length": 80, "pair_length": 32, "n_pairs": 2, "n_edited_pairs": 2, "n_contexts": 8}
    settings = StudySettings(mixtures=(0,), n_controls=1, n_head_sets=1, **sizes)
    results = dict(Study(models["gpt2"], {"path": nx.path_graph(6), "star": nx.star_graph(4)}, settings).run())
    assert set(study.PARTS) - set(results) == {"withheld"}
    assert [layout.walks for layout in results["geometry"].layouts] == ["path", "star"]
    assert results["conclusion"].answer == "cannot tell"


@requires_latest_release
def test_command_runs_three_graphs_on_given_words(run_graph, output_directory, monkeypatch):
    monkeypatch.setattr(NeighbourCurves, "learned", True)
    words = PARK_WORDS.split()[:-7:-1]
    outcome = run_graph("--graphs", "grid:2x3,ring:6,ring:5", "--vocabulary", "shared", "--words", ",".join(words))
    assert outcome.exit_code == 0, outcome.output
    pairs = tlp.load(output_directory / "results/steering-3").provenance["pairs"]
    assert (pairs["clean"], pairs["corrupt"], pairs["task"]["ring:6"]["words"]) == ("grid:2x3", "ring:5", words)
    weights = pd.read_csv(output_directory / "behaviour.csv").filter(like="share_")
    assert set(weights.itertuples(index=False)) == {(1, 0, 0), (0, 1, 0), (0, 0, 1), (0.5, 0.25, 0.25)}


def test_study_takes_words_by_graph(models):
    words = {"grid": PARK_WORDS.split()[:4], "ring": PARK_WORDS.split()[3:8]}
    settings = StudySettings(length=80, pair_length=32)
    tasks = Study(
        models["gpt2"], {"grid": tlp.graphs.grid(2, 2), "ring": tlp.graphs.ring(5)}, settings, words=words
    ).describe()
    assert {name: graph["words"] for name, graph in tasks["task"].items()} == words
    assert tasks["shared_task"]["grid"]["words"] == words["ring"][:4]


def test_graphs_are_read_from_edge_lists(tmp_path):
    file = tmp_path / "kite.txt"
    file.write_text("# a triangle with a tail\n0 1\n1 2\n2 0\n\n2 3  # the tail\n")
    assert sorted(read_graphs(f"{file},ring:4")["kite"].edges) == [(0, 1), (0, 2), (1, 2), (2, 3)]
    assert list(read_graphs("ring:4,ring:5")) == ["ring:4", "ring:5"]
    for content, message in {"a b\nc d\n": "disconnected", "a b\nb c 0.5\n": "Line 2"}.items():
        file.write_text(content)
        with pytest.raises(ValueError, match=message):
            read_graphs(f"{file},ring:4")
