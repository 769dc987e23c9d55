import json
from pathlib import Path

import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tl_probing.artifacts import directory_format, files
from tl_probing.artifacts.kinds import KINDS

FILES = ["manifest.json", "table-0.parquet", "tensors.safetensors"]


def make_edit(strength):
    edit = tlp.Steer(torch.full((4,), strength), strength)
    edit.notes = pd.DataFrame({"strength": [strength]})
    return edit


@pytest.fixture
def saved(tmp_path):
    return make_edit(1.5).save(tmp_path / "saved")


def test_directory_holds_three_files_with_equal_permissions(saved):
    assert sorted(file.name for file in saved.iterdir()) == FILES
    assert len({file.stat().st_mode for file in saved.iterdir()}) == 1


def test_replacing_requires_overwrite_and_preserves_loaded_objects(saved):
    with pytest.raises(FileExistsError, match="overwrite=True"):
        make_edit(2.0).save(saved)
    before = tlp.load(saved)
    make_edit(2.0).save(saved, overwrite=True)
    assert (before.vector[0], tlp.load(saved).vector[0]) == (1.5, 2.0)
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("target", ["saved", "saved/mine.txt", "."])
def test_overwrite_never_deletes_other_files(saved, target):
    (saved / "mine.txt").write_text("mine")
    with pytest.raises(FileExistsError):
        make_edit(2.0).save(saved.parent / target, overwrite=True)
    assert (saved / "mine.txt").read_text() == "mine"


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("stage", ["write", "move"])
def test_failed_save_keeps_the_previous_object_and_no_temporary_files(saved, monkeypatch, stage, failure):
    def fail(*args):
        raise failure

    rename = Path.rename
    if stage == "write":
        monkeypatch.setattr(files, "save_file", fail)
    else:
        monkeypatch.setattr(Path, "rename", lambda old, new: fail() if old.suffix == ".tmp" else rename(old, new))
    with pytest.raises(failure):
        make_edit(2.0).save(saved, overwrite=True)
    assert tlp.load(saved).strength == 1.5
    assert list(saved.parent.iterdir()) == [saved]


def test_previous_object_survives_a_failed_rollback(saved, monkeypatch):
    rename = Path.rename

    def fail_for_target(old, new):
        if new.name == saved.name:
            raise OSError
        return rename(old, new)

    monkeypatch.setattr(Path, "rename", fail_for_target)
    with pytest.raises(OSError):
        make_edit(2.0).save(saved, overwrite=True)
    assert [tlp.load(path).strength for path in saved.parent.iterdir()] == [1.5]


def test_save_names_an_unsupported_attribute_and_writes_nothing(tmp_path):
    edit = make_edit(1.0)
    edit.callback = print
    with pytest.raises(TypeError, match="Cannot save callback"):
        edit.save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", FILES)
def test_load_rejects_a_truncated_file(saved, name):
    (saved / name).write_bytes((saved / name).read_bytes()[:-5])
    with pytest.raises(ValueError, match=name):
        tlp.load(saved)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("manifest.json", b"1.5", b"2.5"),
        ("manifest.json", b"version", b"v"),
        ("tensors.safetensors", b"\xc0?", b"\x80?"),
    ],
)
def test_load_rejects_an_altered_file(saved, name, old, new):
    (saved / name).write_bytes((saved / name).read_bytes().replace(old, new))
    with pytest.raises(ValueError, match="altered"):
        tlp.load(saved)


def test_load_rejects_a_newer_format_version(saved):
    (saved / "manifest.json").write_text(
        json.dumps({"format": "tl_probing", "version": directory_format.FORMAT_VERSION + 1})
    )
    with pytest.raises(ValueError, match="Upgrade"):
        tlp.load(saved)


def test_load_rejects_an_unknown_kind(saved, monkeypatch):
    monkeypatch.delitem(KINDS, "steer")
    with pytest.raises(ValueError, match="'steer': import the module"):
        tlp.load(saved)


def test_load_rejects_a_directory_without_a_manifest(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a saved"):
        tlp.load(tmp_path)


def test_directory_without_shards_has_version_one(saved):
    assert json.loads((saved / "manifest.json").read_text())["version"] == 1


@pytest.mark.parametrize("name", FILES)
def test_load_rejects_a_symlink_to_an_outside_file(saved, name):
    (saved / name).symlink_to((saved / name).rename(saved.parent / name))
    with pytest.raises(ValueError, match="outside it"):
        tlp.load(saved)


def test_load_follows_a_symlink_to_the_directory(saved):
    (saved.parent / "link").symlink_to(saved)
    assert tlp.load(saved.parent / "link").strength == 1.5


@pytest.mark.parametrize("name", ["../table.parquet", "{parent}/table.parquet", ".."])
def test_load_rejects_a_manifest_path_outside_the_directory(saved, name):
    (saved / "table-0.parquet").rename(saved.parent / "table.parquet")
    manifest = directory_format._read_manifest(saved)
    manifest["files"][name.format(parent=saved.parent)] = manifest["files"].pop("table-0.parquet")
    (saved / "manifest.json").write_text(
        json.dumps(manifest | {"checksum": directory_format._compute_manifest_checksum(manifest)})
    )
    with pytest.raises(ValueError, match="outside it"):
        tlp.load(saved)
