import pandas as pd
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

import tl_probing as tlp
from tl_probing.cli.main import app
from tl_probing.results import report


@pytest.fixture(autouse=True)
def skip_rasterization(monkeypatch):
    """Rasterizing the figures would take most of these tests' time."""
    monkeypatch.setattr(report, "render_png", lambda figure: b"")


@pytest.fixture
def skip_plots(monkeypatch):
    """Skip the two figures that every run draws. Tests without this fixture draw them."""
    for result_class in (tlp.ProbeSweep, tlp.ErasureCheck):
        monkeypatch.setattr(result_class, "plot", lambda self: Figure())


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def invoke_probe(output_directory):
    """Runs the command on one site. A later --site or --out overrides these."""
    command = ["probe", "--out", str(output_directory), "--site", "blocks.1.hook_resid_post"]
    return lambda *arguments: CliRunner().invoke(app, [*command, *map(str, arguments)])


@pytest.fixture
def run_probe(invoke_probe, model, monkeypatch):
    monkeypatch.setattr(tlp, "load_model", lambda name, device: model)
    return invoke_probe


@pytest.fixture(scope="session")
def example_texts():
    return tuple(tlp.read_example().texts)


@pytest.fixture
def facts(example_texts):
    texts = list(example_texts)
    return pd.DataFrame(
        {
            "text": texts,
            "label": [text.startswith("The") for text in texts],
            "negated": [f"Not so: {text}" for text in texts],
            "size": [len(text) / 3 for text in texts],
            "kind": ["a", "b"] * 50,
            "topic": [f"topic {index // 10}" for index in range(100)],
        }
    )


@pytest.fixture
def write_table(tmp_path):
    def write(table, name="facts.csv"):
        table.to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return write


@pytest.fixture
def read_files():
    return lambda root: {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}
