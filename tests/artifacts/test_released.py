"""Everything that an earlier release saved must load completely. Never rewrite an archive: add one."""

import json
import re
import tarfile

import pytest

import tl_probing as tlp
from tests.artifacts.samples import RELEASED, compute_outputs
from tl_probing.artifacts.kinds import KINDS
from tl_probing.results.result import Result


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    for path in RELEASED.glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(root / path.name, filter="data")
    return list(root.iterdir())


def read_saved_columns(path):
    return json.loads((path / "manifest.json").read_text())["content"]["fields"]["table"]["names"]


def test_every_sample_loads_with_the_same_values_and_renders(directories):
    assert directories
    for directory in directories:
        for name, expected in json.loads((directory / "expected.json").read_text()).items():
            loaded = tlp.load(directory / name)
            if isinstance(loaded, Result):
                assert loaded.summary() and loaded.plot().axes and all(map(len, loaded.details().values())), name
                loaded.table = loaded.table[read_saved_columns(directory / name)]
            assert compute_outputs(loaded) == pytest.approx(expected, rel=1e-3, abs=1e-4), name


def test_results_saved_without_a_layer_column_load_with_one(directories):
    samples = [path.parent for directory in directories for path in directory.glob("*/manifest.json")]
    tables = [
        loaded.table
        for path in samples
        if isinstance(loaded := tlp.load(path), Result) and {"site", "layer"} & {*read_saved_columns(path)} == {"site"}
    ]
    assert len(tables) >= 5
    for table in tables:
        assert list(table)[list(table).index("site") + 1] == "layer"
        assert table["layer"].dtype == "int64"
        assert table["layer"].tolist() == [int(site.split(".")[1]) for site in table["site"]]


def test_every_kind_has_a_sample(directories):
    tlp.load(next(directories[0].glob("00-*")))
    manifests = "".join(path.read_text() for directory in directories for path in directory.rglob("manifest.json"))
    builtin_kinds = {kind for kind, cls in KINDS.items() if cls.__module__.startswith("tl_probing")}
    # A store's sample is in tests/activations.
    assert builtin_kinds - set(re.findall(r'"kind": "([^"]+)"', manifests)) == {"stored matrices"}
