"""A safetensors file that carries its tensors' checksums, so that each can be read and verified separately."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxtyping import Int
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tl_probing.artifacts.digest import compute_tensor_checksum
from tl_probing.artifacts.files import make_corrupt_file_error, write_tensors

_METADATA_KEY = "tl_probing"
_REMEDY = " In a store, delete this file and repeat the call that created it."


@dataclass(frozen=True, eq=False)
class Shard:
    """A file of tensors, none of which is held in memory.

    Attributes:
        job_id: Identifies the computation that the tensors belong to.
        row_indices: If given, a copy holds only these rows of each tensor.
    """

    file: Path
    job_id: str
    checksums: dict[str, str]
    row_indices: Int[Tensor, " row"] | None = None

    @classmethod
    def write(cls, file: Path, tensors: Mapping[str, Tensor], job_id: str) -> Shard:
        checksums = {name: compute_tensor_checksum(tensor) for name, tensor in tensors.items()}
        write_tensors(tensors, file, {_METADATA_KEY: json.dumps([job_id, checksums])})
        return cls(file, job_id, checksums)

    @classmethod
    def open(cls, file: Path, checksum: str | None = None) -> Shard:
        """Read only the header, which also detects a truncated file."""
        with _open_tensor_file(file) as stream:
            job_id, checksums = json.loads(stream.metadata()[_METADATA_KEY])
        # A relative path would break if the working directory changed before a tensor is read.
        shard = cls(file.absolute(), job_id, checksums)
        if checksum not in (None, shard.checksum):
            raise make_corrupt_file_error(file, _REMEDY)
        return shard

    @property
    def checksum(self) -> str:
        return hashlib.sha256(json.dumps([self.job_id, self.checksums]).encode()).hexdigest()

    def read(self, name: str, *, check: bool = True) -> Tensor:
        """Memory-map one tensor. With `check=False`, only the pages that are accessed are read."""
        with _open_tensor_file(self.file) as stream:
            tensor = stream.get_tensor(name)
            expected = self.checksums[name]
        if check and compute_tensor_checksum(tensor) != expected:
            raise make_corrupt_file_error(self.file, _REMEDY)
        return tensor

    def copy_to(self, file: Path) -> Shard:
        rows = slice(None) if self.row_indices is None else self.row_indices
        return Shard.write(file, {name: self.read(name)[rows] for name in self.checksums}, self.job_id)


@contextmanager
def _open_tensor_file(file: Path) -> Iterator[Any]:
    if not file.is_file():
        raise make_corrupt_file_error(file, _REMEDY)
    try:
        with safe_open(file, "pt") as stream:
            yield stream
    except SafetensorError, KeyError, TypeError, ValueError:
        raise make_corrupt_file_error(file, _REMEDY) from None
