"""The record of which files in an output directory a command wrote."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tl_probing.artifacts.files import write_atomically

MANIFEST_NAME = ".tl-probing.json"


@dataclass
class OutputManifest:
    """The outputs of one run.

    Attributes:
        run_id: Identifies the run, which finds its outputs by it after another run has archived them.
        checksums: For each output's relative path, the checksum of each version that the run wrote.
    """

    run_id: str
    checksums: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def read(cls, directory: Path) -> OutputManifest | None:
        """Read the manifest of `directory`, or return None if it has none."""
        file = directory / MANIFEST_NAME
        try:
            content = json.loads(file.read_bytes())
            manifest = cls(content["run_id"], {name: list(values) for name, values in content["checksums"].items()})
        except FileNotFoundError, NotADirectoryError:
            return None
        except ValueError, KeyError, TypeError, AttributeError:
            raise ValueError(f"{file} is corrupt. Delete it, or choose another --out.") from None
        if any(path.is_absolute() or ".." in path.parts for path in map(PurePosixPath, manifest.checksums)):
            raise ValueError(f"{file} lists a path outside its directory. Delete it, or choose another --out.")
        return manifest

    def write(self, directory: Path) -> None:
        with write_atomically(directory / MANIFEST_NAME) as file:
            file.write_text(json.dumps({"run_id": self.run_id, "checksums": self.checksums}), encoding="utf-8")

    def add(self, name: str, source: Path) -> None:
        """Record the content of the file or directory `source` as a version of the output `name`."""
        self.checksums.setdefault(name, []).append(_compute_checksum(source))

    def is_unmodified(self, directory: Path, name: str) -> bool:
        """Whether `directory / name` exists and is exactly what the run wrote."""
        path = directory / name
        if name not in self.checksums or path.is_symlink() or not path.exists():
            return False
        return _compute_checksum(path) in self.checksums[name]


def _compute_checksum(path: Path) -> str:
    if path.is_file():
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    files = sorted(file for file in path.rglob("*") if file.is_file())
    listing = [(file.relative_to(path).as_posix(), _compute_checksum(file)) for file in files]
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
