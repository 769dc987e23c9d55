"""An output directory that commands share with each other and with the user's files."""

import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

import typer

from tl_probing.artifacts.files import lock_path, make_temporary_directory
from tl_probing.cli.output.legacy import infer_manifest, remove_legacy_temporaries
from tl_probing.cli.output.manifest import MANIFEST_NAME, OutputManifest

_ARCHIVE_NAME = "earlier"

type FileWriter = Callable[[Path], object]


class OutputDirectory:
    """Adds the outputs of one run to `root`, and moves or replaces nothing that a command did not write.

    The run's first outputs displace those of the previous run to `earlier/N`. If that run is still in progress, it
    continues there, so the outputs of two runs never mix.

    Args:
        root: The value of `--out`.
        input_paths: Files and directories that this run reads. They are never moved, even if a command wrote them.

    Attributes:
        location: The directory that held this run's outputs after the last `publish`.
    """

    def __init__(self, root: Path, input_paths: Iterable[Path] = ()) -> None:
        self.root = self.location = root
        self._input_paths = [path.resolve() for path in input_paths]
        self._manifest = OutputManifest(uuid.uuid4().hex)
        self._aliases: dict[str, str] = {}

    def validate(self, names: Iterable[str]) -> None:
        """Raise `ValueError` unless the relative paths `names` can be written without replacing a user's file."""
        require_writable_directory("--out", self.root)
        names = list(names)
        if inputs := [name for name in names if self._contains_input(name)]:
            raise ValueError(f"--out {self.root}: the output {inputs[0]} would replace an input. Choose another --out.")
        if not self.root.exists():
            return
        with lock_path(self.root / MANIFEST_NAME):
            previous = OutputManifest.read(self.root) or infer_manifest(self.root)
            conflicts = [
                name
                for name in names
                if os.path.lexists(self.root / name) and not previous.is_unmodified(self.root, name)
            ]
        subdirectories = sorted({_ARCHIVE_NAME, *(Path(name).parent.as_posix() for name in names)})
        conflicts += [name for name in subdirectories if _is_non_directory(self.root / name)]
        if conflicts:
            raise ValueError(
                f"--out {self.root} contains {', '.join(conflicts)}, which this run would replace, and which "
                "tl-probing did not write or which changed afterwards. Move those files, or choose another --out."
            )

    def publish(self, writers: Mapping[str, FileWriter]) -> None:
        """Call each writer with a temporary path, and move what it wrote to its relative path in the directory."""
        self.root.mkdir(parents=True, exist_ok=True)
        remove_legacy_temporaries(self.root)
        with make_temporary_directory(self.root / "output") as staging_directory:
            staged = {name: staging_directory / str(index) for index, name in enumerate(writers)}
            for name, write in writers.items():
                write(staged[name])
            with lock_path(self.root / MANIFEST_NAME):
                self.location = self._find_location() or self._archive_previous_run()
                for name, path in staged.items():
                    self._avoid_conflict(name)
                    self._manifest.add(self._aliases.get(name, name), path)
                # The manifest is written first, so that a killed run leaves no output that it does not list.
                self._manifest.write(self.location)
                for name, path in staged.items():
                    _move(path, self.get_path(name))

    def get_path(self, name: str) -> Path:
        """Return the path of the output that was published as `name`."""
        return self.location / self._aliases.get(name, name)

    def _find_location(self) -> Path | None:
        if not self._manifest.checksums:
            return None
        for directory in (self.location, *(self.root / _ARCHIVE_NAME).glob("*/")):
            if (manifest := OutputManifest.read(directory)) and manifest.run_id == self._manifest.run_id:
                return directory
        return None

    def _archive_previous_run(self) -> Path:
        """Move the previous run's outputs to `earlier/N`, and return the directory that they vacate."""
        previous = OutputManifest.read(self.root) or infer_manifest(self.root)
        names = [
            name
            for name in previous.checksums
            if previous.is_unmodified(self.root, name) and not self._contains_input(name)
        ]
        if not names:
            return self.root
        archive = next(path for n in count(1) if not os.path.lexists(path := self.root / _ARCHIVE_NAME / str(n)))
        archive.mkdir(parents=True)
        previous.write(archive)
        for name in names:
            _move(self.root / name, archive / name)
        (self.root / MANIFEST_NAME).unlink(missing_ok=True)
        for subdirectory in {(self.root / name).parent for name in names} - {self.root}:
            with suppress(OSError):
                subdirectory.rmdir()
        typer.echo(f"Moved the previous result to {archive}", err=True)
        return self.root

    def _avoid_conflict(self, name: str) -> None:
        """Rename an output whose path has been taken since `validate`, so that neither file is lost."""
        if not self._is_available(self._aliases.get(name, name)):
            occupied = self.get_path(name)
            self._aliases[name] = f"{uuid.uuid4().hex[:8]}-{name.replace('/', '-')}"
            typer.echo(f"Warning: {occupied} is in use, so the output is written to {self.get_path(name)}.", err=True)

    def _is_available(self, name: str) -> bool:
        path = self.location / name
        if os.path.lexists(path):
            return self._manifest.is_unmodified(self.location, name)
        return not _is_non_directory(path.parent)

    def _contains_input(self, name: str) -> bool:
        output = (self.root / name).resolve()
        return any(path.is_relative_to(output) for path in self._input_paths)


def require_writable_directory(option: str, directory: Path) -> None:
    """Raise `ValueError` unless `directory`, or else its nearest existing ancestor, is a writable directory."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise ValueError(f"{option} {directory}: {ancestor} is not a writable directory.")


def _is_non_directory(path: Path) -> bool:
    return os.path.lexists(path) and not path.is_dir()


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)
