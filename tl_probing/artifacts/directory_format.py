"""The saved format: a directory with a JSON manifest, one safetensors file and a Parquet file per table."""

import filecmp
import hashlib
import json
from pathlib import Path
from typing import Any

import pandas as pd
from safetensors.torch import load_file

from tl_probing.artifacts.distributed import get_world_size
from tl_probing.artifacts.encoding import Attachments, decode, encode
from tl_probing.artifacts.files import (
    get_child_path,
    lock_path,
    make_corrupt_file_error,
    make_temporary_directory,
    replace_directory,
    restore_directory,
    write_atomically,
    write_tensors,
)
from tl_probing.artifacts.shard import Shard

# Version 2 adds shards. A directory without any is written as version 1.
FORMAT_VERSION = 2
MANIFEST = "manifest.json"
STORE_SETTINGS = "settings"
_TENSORS = "tensors.safetensors"


def write_object(value: Any, path: Path, *, overwrite: bool = False) -> Path:
    """Save `value` atomically. Of several concurrent writers to a new `path`, exactly one succeeds.

    The ranks of a distributed run may all save the same object, or only one may, so no rank can wait for the others.
    There, finding identical files at `path` counts as success.
    """
    attachments = Attachments()
    content = encode(value, attachments)
    target = path.resolve()
    is_distributed = get_world_size() > 1
    with make_temporary_directory(target) as directory:
        if not is_distributed:
            # Fail before writing large files.
            with lock_path(target):
                _require_replaceable(path, overwrite)
        attachments.shards = {name: shard.copy_to(directory / name) for name, shard in attachments.shards.items()}
        _write_files(content, attachments, directory)
        with lock_path(target):
            if not (is_distributed and _has_same_files(directory, target)):
                _require_replaceable(path, overwrite)
                replace_directory(directory, target)
    return path


def write_object_beside_shards(value: Any, directory: Path) -> None:
    """Save `value` in a directory that already holds its shards."""
    attachments = Attachments()
    _write_files(encode(value, attachments), attachments, directory)


def read_object(path: Path) -> Any:
    """Load a saved object, verifying its checksums."""
    path = path.expanduser()
    restore_directory(path.resolve())
    manifest = _read_manifest(path)
    attachments = Attachments()
    for name, checksum in manifest["files"].items():
        file = get_child_path(path, name)
        if not file.is_file() or _compute_file_checksum(file) != checksum:
            raise make_corrupt_file_error(file)
        if name == _TENSORS:
            attachments.tensors = load_file(file)
        else:
            attachments.tables[name] = pd.read_parquet(file)
    for name, checksum in manifest.get("shards", {}).items():
        attachments.shards[name] = Shard.open(get_child_path(path, name), checksum)
    if _read_manifest(path) != manifest:
        raise ValueError(f"{path} was replaced while it was being loaded. Load it again.")
    return decode(manifest["content"], attachments)


def has_every_shard(path: Path) -> bool:
    if not (path / MANIFEST).exists():
        return False
    return all(get_child_path(path, name).exists() for name in _read_manifest(path)["shards"])


def _write_files(content: Any, attachments: Attachments, directory: Path) -> None:
    """Write the manifest last, because a directory without one does not load."""
    write_tensors(attachments.tensors, directory / _TENSORS)
    for name, table in attachments.tables.items():
        with write_atomically(directory / name) as temporary_file:
            table.to_parquet(temporary_file)
    files = {name: _compute_file_checksum(directory / name) for name in sorted([_TENSORS, *attachments.tables])}
    manifest = {"format": "tl_probing", "version": 1, "files": files, "content": content}
    if attachments.shards:
        manifest |= {"version": 2, "shards": {name: shard.checksum for name, shard in attachments.shards.items()}}
    manifest["checksum"] = _compute_manifest_checksum(manifest)
    with write_atomically(directory / MANIFEST) as temporary_file:
        temporary_file.write_text(json.dumps(manifest, allow_nan=False), encoding="utf-8")


def _has_same_files(directory: Path, target: Path) -> bool:
    names = [file.name for file in directory.iterdir()]
    equal_names, _, _ = filecmp.cmpfiles(directory, target, names, shallow=False)
    return equal_names == names


def _read_manifest(path: Path) -> dict[str, Any]:
    if not get_child_path(path, MANIFEST).is_file():
        if (path / STORE_SETTINGS / MANIFEST).exists():
            raise ValueError(f"{path} is an unfinished store, or a sweep's store. Repeat the call that created it.")
        raise FileNotFoundError(f"{path} is not a saved tl_probing object: it has no {MANIFEST}.")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path / MANIFEST} is corrupt: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != "tl_probing":
        raise ValueError(f"{path} was not saved by tl_probing.")
    if isinstance(manifest.get("version"), int) and manifest["version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {manifest['version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade tl_probing."
        )
    if manifest.pop("checksum", None) != _compute_manifest_checksum(manifest):
        raise ValueError(f"{path / MANIFEST} has been altered since it was saved.")
    return manifest


def _compute_manifest_checksum(manifest: dict[str, Any]) -> str:
    """Labels and settings are stored in the manifest, so it needs a checksum too."""
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _require_replaceable(path: Path, overwrite: bool) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if (path / STORE_SETTINGS / MANIFEST).exists():
        raise FileExistsError(f"{path} is a store, which is never overwritten. Choose another path.")
    if not (path / MANIFEST).is_file():
        raise FileExistsError(f"{path} exists and is not a saved tl_probing object. Choose another path.")
    if not overwrite:
        raise FileExistsError(f"{path} already holds a saved object. Pass overwrite=True to replace it.")
    manifest = _read_manifest(path)
    expected_names = {MANIFEST, *manifest["files"], *manifest.get("shards", ())}
    if unexpected_names := {file.name for file in path.iterdir()} - expected_names:
        raise FileExistsError(f"Replacing {path} would delete {sorted(unexpected_names)}. Move them out first.")


def _compute_file_checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
