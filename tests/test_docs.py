"""The code in the manual runs as written."""

import re
import sys
from pathlib import Path
from types import ModuleType

import nbformat
import pytest
import torch
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.util import run_sync

import tl_probing as tlp
from tests.support import graph_models
from tests.support.tiny_models import TEXTS, WIDTH, requires_latest_release

ROOT = Path(__file__).parents[1]
MARKDOWN_FILES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def run_page(page, **names):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    module = sys.modules["manual"] = ModuleType("manual")
    vars(module).update(names, tlp=tlp)
    exec("\n".join(blocks), vars(module))
    return vars(module)


def test_contributing_recipes_run_outside_the_package(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    direction = torch.linspace(-1, 1, WIDTH)
    site = "blocks.1.hook_resid_post"
    acts = tlp.extract(model, tlp.read_example(), site)
    names = run_page("CONTRIBUTING.md", model=model, prompts=TEXTS, direction=direction, acts=acts, site=site)
    cap = tlp.load(names["cap"].save(tmp_path / "cap"))
    before = tlp.extract(model, TEXTS, site, pos="all")[site] @ direction
    with tlp.editing(model, [cap.at(site, pos="all")]):
        after = tlp.extract(model, TEXTS, site, pos="all")[site] @ direction
    assert before.max() > 0
    torch.testing.assert_close(after, before.clamp(max=0), atol=1e-3, rtol=0)
    assert names["result"].provenance["path"] == "packed"
    assert names["probe"].score(acts[site], acts.rows["label"]) > acts.rows["label"].value_counts(normalize=True).max()
    assert names["rows"].rows["position"].tolist()[1] == len(model.to_tokens("Bees")[0])
    assert "The mean norm" in names["page"]


PAGES_WITH_CODE = sorted(page for page in ROOT.glob("docs/**/*.md") if "```python" in page.read_text())


@requires_latest_release
@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.stem)
def test_page_code_runs(model_kind, make_tokenizer, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = graph_models.build_graph_model(model_kind, "gpt2", make_tokenizer(), tmp_path / "tokenizer")
    last_variable = re.findall(r"^(\w+) = ", page.read_text(), re.MULTILINE)[-1]
    assert last_variable in run_page(page, model=model)


def test_api_reference_lists_every_public_name():
    listed = re.findall(r"^(?:   |\.\. data:: )(\w+)$", (ROOT / "docs/reference/api.rst").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted({*tlp.__all__} - {"graphs"} | {*tlp.graphs.__all__})


def test_every_link_resolves():
    for page in MARKDOWN_FILES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
                assert anchor in anchors, page.name


@requires_latest_release
@pytest.mark.pretrained
def test_readme_example_decodes_parts_of_speech():
    assert run_page("README.md")["sweep"].best["selectivity"] > 0.2


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """One kernel for all notebooks, because importing TransformerLens takes longer than most of them."""
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)(cwd=tmp_path_factory.mktemp("notebooks"))
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.pretrained
@requires_latest_release
@pytest.mark.parametrize("path", sorted((ROOT / "tutorials").glob("*.ipynb")), ids=lambda path: path.stem)
def test_tutorial_runs_and_shows_a_figure(path, kernel):
    notebook = nbformat.read(path, 4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
    client = NotebookClient(notebook, km=kernel)
    assert "image/png" in nbformat.writes(client.execute())
    client.kc.stop_channels()
