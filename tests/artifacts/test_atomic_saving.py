"""Saves that overlap in time, or whose process is killed."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

import tl_probing as tlp
from tl_probing.artifacts import directory_format
from tl_probing.artifacts.files import make_temporary_directory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")


def save_edit(path, strength, **options):
    return tlp.Steer(torch.ones(4), strength).save(path, **options)


def run_in_processes(*functions):
    processes = [multiprocessing.get_context("fork").Process(target=function) for function in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def list_names(directory):
    return sorted(entry.name for entry in directory.iterdir())


def kill_during_overwrite(path, rename_count):
    """Overwrite `path` with strength 2 in a process that is killed after `rename_count` directory renames."""

    def overwrite():
        rename, renamed = Path.rename, []

        def rename_or_die(source, destination):
            if len(renamed) == rename_count:
                os.kill(os.getpid(), signal.SIGKILL)
            renamed.append(source)
            return rename(source, destination)

        Path.rename = rename_or_die
        save_edit(path, 2, overwrite=True)

    assert run_in_processes(overwrite) == [-signal.SIGKILL]
    assert any(name.startswith(".") for name in list_names(path.parent))


@pytest.mark.parametrize("world_size", ["1", "3"])
def test_exactly_one_concurrent_save_succeeds(tmp_path, monkeypatch, world_size):
    barrier, write_files = multiprocessing.get_context("fork").Barrier(3), directory_format._write_files
    monkeypatch.setattr(directory_format, "_write_files", lambda *args: (write_files(*args), barrier.wait(30)))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", world_size)

    def save_or_exit(strength):
        try:
            save_edit(tmp_path / "edit", strength)
        except FileExistsError:
            sys.exit(7)

    exit_codes = run_in_processes(*(lambda strength=strength: save_or_exit(strength) for strength in range(3)))
    assert sorted(exit_codes) == [0, 7, 7]
    assert tlp.load(tmp_path / "edit").strength == exit_codes.index(0)
    assert list_names(tmp_path) == ["edit"]


@pytest.mark.parametrize(("rename_count", "expected_strength"), [(0, 1), (1, 1), (2, 2)])
def test_next_save_recovers_from_a_kill(tmp_path, rename_count, expected_strength):
    kill_during_overwrite(save_edit(tmp_path / "edit", 1), rename_count)
    save_edit(tmp_path / "other", 3)
    assert [name for name in list_names(tmp_path) if not name.endswith("commit.lock")] == ["edit", "other"]
    assert tlp.load(tmp_path / "edit").strength == expected_strength


def test_object_moved_aside_by_a_kill_still_loads(tmp_path):
    kill_during_overwrite(save_edit(tmp_path / "edit", 1), rename_count=1)
    assert not (tmp_path / "edit").exists()
    assert tlp.load(tmp_path / "edit").strength == 1


def test_object_moved_aside_by_a_kill_still_requires_overwrite(tmp_path):
    kill_during_overwrite(save_edit(tmp_path / "edit", 1), rename_count=1)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save_edit(tmp_path / "edit", 3)
    assert list_names(tmp_path) == ["edit"]


def test_temporary_directory_of_a_live_writer_is_kept(tmp_path):
    with make_temporary_directory(tmp_path / "edit") as directory:
        (directory / "data").write_text("in progress")
        assert run_in_processes(lambda: save_edit(tmp_path / "edit", 1)) == [0]
        save_edit(tmp_path / "other", 1)
        assert (directory / "data").read_text() == "in progress"
    assert list_names(tmp_path) == ["edit", "other"]


def test_overwrite_during_a_load_is_detected(tmp_path, monkeypatch):
    path, load_file = save_edit(tmp_path / "edit", 1), directory_format.load_file
    monkeypatch.setattr(
        directory_format, "load_file", lambda file: (save_edit(path, 2, overwrite=True), load_file(file))[1]
    )
    with pytest.raises(ValueError, match="replaced while"):
        tlp.load(path)
