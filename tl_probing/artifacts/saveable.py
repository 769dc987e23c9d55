"""The base class of everything that `tlp.load` can open."""

from os import PathLike
from pathlib import Path

from tl_probing.artifacts.directory_format import write_object
from tl_probing.artifacts.kinds import Encodable


class Saveable(Encodable):
    """An object with a `save` method. A subclass opts in by naming its kind: `class Mine(Edit, kind="mine")`."""

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a directory that `tlp.load` opens.

        Args:
            path: The directory to create. It appears only when it is complete.
            overwrite: Replace an object that was saved at `path` earlier.

        Returns:
            `path`, with `~` expanded.

        Raises:
            FileExistsError: If `path` holds a saved object and `overwrite` is False, or holds anything else.
            TypeError: If the class has no kind, or an attribute has a type that cannot be saved.
        """
        return write_object(self, Path(path).expanduser(), overwrite=overwrite)
