"""A directory that holds the finished shards of one job, so that an interrupted run can resume."""

import re
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from tl_probing.artifacts.directory_format import (
    MANIFEST,
    STORE_SETTINGS,
    has_every_shard,
    read_object,
    write_object,
    write_object_beside_shards,
)
from tl_probing.artifacts.files import get_child_path, make_corrupt_file_error
from tl_probing.artifacts.shard import Shard

type StorePath = str | PathLike[str] | None

_LOCK = ".lock"
# This package's temporary files and their locks, and the temporary files of safetensors.
_TEMPORARY_NAME = re.compile(r"\..+\.([0-9a-f]{8}\.(tmp|lock)|commit\.lock)|\.tmp[0-9A-Za-z]{6}")


@dataclass(frozen=True)
class Store:
    """A directory of shards. Each shard records `job_id`, so that one from another store is detected."""

    directory: Path
    job_id: str

    def acquire(self, exit_stack: ExitStack) -> Any:
        """Hold the write lock until `exit_stack` closes. Return the saved signature, or None for a new store."""
        if self.is_finished():
            return self._read_signature()
        self.directory.mkdir(parents=True, exist_ok=True)
        names = {entry.name for entry in self.directory.iterdir() if not _TEMPORARY_NAME.fullmatch(entry.name)}
        if names - {_LOCK} and not self._has_signature():
            raise FileExistsError(
                f"{self.directory} holds other files, so it cannot be a store. Choose a new directory."
            )
        try:
            # The operating system releases this lock when its process dies, so a killed run never blocks the next.
            exit_stack.enter_context(FileLock(self.directory / _LOCK, timeout=0))
        except Timeout:
            raise FileExistsError(f"Another run is writing to the store {self.directory}.") from None
        return self._read_signature() if self._has_signature() else None

    def begin(self, signature: Any) -> None:
        """Delete the temporary files of a killed run, and save `signature` if the store is new."""
        if self.is_finished():
            return
        for entry in list(self.directory.iterdir()):
            if _TEMPORARY_NAME.fullmatch(entry.name):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        if not self._has_signature():
            write_object(signature, self.directory / STORE_SETTINGS)
        (self.directory / MANIFEST).unlink(missing_ok=True)

    def add_shard(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        if not self._has_signature():
            raise FileNotFoundError(f"The store {self.directory} was deleted, or is not visible to every process.")
        Shard.write(self.directory / f"shard-{name}.safetensors", tensors, self.job_id)

    def open_shards(self) -> list[Shard]:
        names = sorted(file.name for file in self.directory.glob("shard-*.safetensors"))
        shards = [Shard.open(get_child_path(self.directory, name)) for name in names]
        for shard in shards:
            if shard.job_id != self.job_id:
                remedy = " It may be from another store. Move it out, and repeat the call."
                raise make_corrupt_file_error(shard.file, remedy)
        return shards

    def read_tensors(self) -> list[dict[str, Tensor]]:
        """Return a copy in memory of each shard's tensors, by name."""
        return [{name: shard.read(name).clone() for name in shard.checksums} for shard in self.open_shards()]

    def finish(self, value: Any) -> None:
        """Make the directory load as `value`, which refers to its shards."""
        write_object_beside_shards(value, self.directory)

    def is_finished(self) -> bool:
        return self._has_signature() and has_every_shard(self.directory)

    def _has_signature(self) -> bool:
        return (self.directory / STORE_SETTINGS / MANIFEST).exists()

    def _read_signature(self) -> Any:
        return read_object(get_child_path(self.directory, STORE_SETTINGS))
