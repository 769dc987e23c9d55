"""The package's import graph is acyclic, and its exports resolve."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

import pytest

import tl_probing as tlp

PACKAGE_DIRECTORY = Path(tlp.__file__).parent


def get_module_name(path, package_directory):
    return ".".join(path.relative_to(package_directory.parent).with_suffix("").parts).removesuffix(".__init__")


def build_import_graph(package_directory):
    """Map each module to the modules that it imports anywhere: lazily, in a function or under `TYPE_CHECKING` too."""
    paths = {get_module_name(path, package_directory): path for path in sorted(package_directory.rglob("*.py"))}
    graph = {}
    for module, path in paths.items():
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        imported = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                submodules = (f"{source}.{alias.name}" for alias in node.names)
                imported |= {name if name in paths else source for name in submodules}
        graph[module] = sorted(imported & paths.keys())
    return graph


def find_cycle(graph):
    """Return one cycle, in which each module imports the next, or an empty list."""
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_package_has_no_import_cycle():
    assert find_cycle(build_import_graph(PACKAGE_DIRECTORY)) == []


@pytest.mark.parametrize(
    "source",
    [
        "lazy from package.first import name",
        "def function():\n    import package.first",
        "if TYPE_CHECKING:\n    from . import first",
    ],
)
def test_find_cycle_detects_deferred_imports(tmp_path, source):
    directory = tmp_path / "package"
    directory.mkdir()
    (directory / "first.py").write_text("from .second import name")
    (directory / "second.py").write_text(source)
    assert set(find_cycle(build_import_graph(directory))) == {"package.first", "package.second"}


@pytest.mark.parametrize("package_name", ["tl_probing", "tl_probing.graphs"])
def test_every_export_resolves(package_name):
    package = import_module(package_name)
    assert package.__all__
    for name in package.__all__:
        assert getattr(package, name) is not None
