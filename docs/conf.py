"""Sphinx settings. The source directory is the repository's root, so links work both on the site and in a clone."""

from importlib.metadata import version as get_version
from pathlib import Path

from sphinx.application import Sphinx
from typer.testing import CliRunner

import tl_probing
from tl_probing.cli.main import app

# Autodoc reads each module's namespace, where a lazy import is only a placeholder until its first use.
for package in (tl_probing, tl_probing.graphs):
    for name in package.__all__:
        setattr(package, name, getattr(package, name))

project = "tl_probing"
release = get_version("tl-probing")
root_doc = "README"
include_patterns = ["docs/**", "tutorials/*.ipynb", "README.md", "CONTRIBUTING.md", "CHANGELOG.md"]
exclude_patterns = ["docs/_*"]
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
]

myst_heading_anchors = 3
myst_enable_extensions = ["substitution"]
myst_substitutions = {
    f"{command}_help": f"```text\n{CliRunner().invoke(app, [command, '--help'], prog_name='tl-probing').output}```"
    for command in ("probe", "graph")
}
# The tests execute the notebooks. The site shows their saved outputs.
nb_execution_mode = "off"

default_role = "literal"
# Autosummary would resolve a relative path against the source directory, and the theme against this one.
templates_path = [str(Path(__file__).with_name("_templates"))]
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_numpy_docstring = False
napoleon_use_ivar = True
add_module_names = False
toc_object_entries_show_parents = "hide"
python_maximum_signature_line_length = 90

html_theme = "furo"
html_title = "tl_probing"
html_show_copyright = False
html_copy_source = False
html_static_path = ["_static"]
html_css_files = ["outputs.css"]
html_additional_pages = {"index": "redirect.html"}


def append_navigation(app: Sphinx, document_name: str, source: list[str]) -> None:
    """Give the README the site's navigation, which would show as code if the file itself held it."""
    if document_name == root_doc:
        source[0] += Path(__file__).with_name("_navigation.md").read_text(encoding="utf-8")


def setup(app: Sphinx) -> None:
    app.connect("source-read", append_navigation)
