"""Atomic writes of files and directories, and recovery from a writer that was killed."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

# `.NAME.ID.tmp` is being written, `.NAME.ID.lock` is held while its writer runs, and `.NAME.ID.old` is the
# directory that it replaces.
_WRITER_ENTRY = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{8}\.(tmp|lock|old)", re.DOTALL)


@contextmanager
def write_atomically(file: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `file` once its content is flushed to the disk."""
    temporary_file = _make_temporary_path(file)
    try:
        temporary_file.touch()
        mode = temporary_file.stat().st_mode
        yield temporary_file
        # safetensors may create the file with owner-only permissions, which breaks shared directories.
        temporary_file.chmod(mode)
        with temporary_file.open("r+b") as stream:
            os.fsync(stream.fileno())
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)


@contextmanager
def make_temporary_directory(target: Path) -> Iterator[Path]:
    """Yield a new hidden directory beside `target`, and delete it on exit.

    The directory is locked until this process exits. Stale ones in the same parent directory are removed first.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_stale_directories(target.parent)
    directory = _make_temporary_path(target)
    with _hold_lock(directory.with_suffix(".lock")):
        try:
            directory.mkdir()
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def remove_stale_directories(parent: Path) -> None:
    """Delete the temporary directories of dead writers in `parent`, and restore any directory that they moved aside."""
    matches = filter(None, (_WRITER_ENTRY.fullmatch(entry.name) for entry in parent.iterdir()))
    for directory, name in {((parent / match[0]).with_suffix(".tmp"), match["name"]) for match in matches}:
        # A lock timeout, which is an OSError, means a live writer. Another user's entries may be read-only.
        with suppress(OSError), _hold_lock(directory.with_suffix(".lock"), timeout=0):
            if directory.with_suffix(".old").is_dir():
                with lock_path(parent / name):
                    _resolve_backup(directory, parent / name)
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold the inter-process lock that guards the creation and replacement of `path`."""
    with _hold_lock(path.with_name(f".{path.name}.commit.lock")):
        yield


def replace_directory(temporary_directory: Path, target: Path) -> None:
    """Rename a directory from `make_temporary_directory` to `target`. The caller must hold `lock_path(target)`."""
    try:
        if target.exists():
            target.rename(temporary_directory.with_suffix(".old"))
        temporary_directory.rename(target)
    finally:
        _resolve_backup(temporary_directory, target)


def restore_directory(target: Path) -> None:
    """If `target` is missing because it is being replaced, wait for its writer or undo a dead writer's rename."""
    if not target.exists() and target.parent.is_dir():
        for entry in target.parent.iterdir():
            match = _WRITER_ENTRY.fullmatch(entry.name)
            if match and match["name"] == target.name and entry.suffix == ".old":
                with lock_path(target):
                    _resolve_backup(entry.with_suffix(".tmp"), target)


def _resolve_backup(temporary_directory: Path, target: Path) -> None:
    """Restore the backup of `target` if the replacement did not complete, and delete it otherwise."""
    backup = temporary_directory.with_suffix(".old")
    if not backup.exists():
        return
    if not target.exists():
        backup.rename(target)
    elif not temporary_directory.exists():
        # Renamed first, so that a partly deleted backup is never restored.
        shutil.rmtree(backup.rename(temporary_directory), ignore_errors=True)
    else:
        raise FileExistsError(f"{target} was created by another program, so its previous content remains in {backup}.")


@contextmanager
def _hold_lock(file: Path, timeout: float = -1) -> Iterator[None]:
    """Hold a lock that the operating system releases if this process dies, and remove its file on exit."""
    with FileLock(file, timeout=timeout):
        try:
            yield
        finally:
            # filelock retries if it locked an unlinked file. Windows forbids this unlink, and filelock does it there.
            with suppress(OSError):
                file.unlink()


def _make_temporary_path(path: Path) -> Path:
    """Return an unused path in the directory of `path`, so that a rename between them is atomic."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


def write_tensors(tensors: Mapping[str, Tensor], file: Path, metadata: dict[str, str] | None = None) -> None:
    try:
        with write_atomically(file) as temporary_file:
            save_file(copy_shared_tensors(tensors), temporary_file, metadata)
    except SafetensorError as error:
        raise OSError(f"Could not write {file}: {error}") from None


def copy_shared_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous CPU tensors, cloning those that share storage, which safetensors rejects."""
    seen_storages, result = set(), {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        result[name] = tensor.clone() if storage in seen_storages else tensor
        seen_storages.add(storage)
    return result


def get_child_path(directory: Path, name: str) -> Path:
    """Return `directory / name`, raising if the name or a symbolic link leads outside `directory`."""
    if (directory / name).resolve().parent != directory.resolve():
        raise ValueError(f"{directory} refers to {name!r}, which is outside it.")
    return directory / name


def make_corrupt_file_error(file: Path, remedy: str = "") -> ValueError:
    return ValueError(f"{file} is missing, truncated or altered since it was saved.{remedy}")
