"""Saving and loading any object, or a collection of objects and hooks."""

from functools import cache
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from tl_probing.artifacts.directory_format import read_object, write_object
from tl_probing.hooks.saved_hook import deserialize_hooks, serialize_hooks


def save(value: Any, path: str | PathLike[str], *, overwrite: bool = False) -> Path:
    """Save a collection, such as the vectors from `mean_difference` or a list of hooks, for `tlp.load`.

    A hook is saved with its edit, site, `pos`, `heads`, `dims`, `during` and `transfer`.

    Args:
        value: A hook from `Edit.at`, a tensor, an object that has a `save` method, or nested lists and dicts of them.
        path: The directory to create. It appears only when it is complete.
        overwrite: Replace an object that was saved at `path` earlier.

    Returns:
        `path`, with `~` expanded.

    Raises:
        FileExistsError: If `path` holds a saved object and `overwrite` is False, or holds anything else.
        TypeError: If `value` holds a hand-written hook, an edit without a kind or a selector without a tag.
    """
    return write_object(serialize_hooks(value), Path(path).expanduser(), overwrite=overwrite)


def load(path: str | PathLike[str]) -> Any:
    """Load what `.save()` or `tlp.save` wrote, or a finished store of `extract`. No code from the directory is run.

    Args:
        path: The object's directory.

    Returns:
        The object, with its tensors on the CPU.

    Raises:
        FileNotFoundError: If `path` holds no saved object.
        ValueError: If a file is corrupt, a key is unknown or missing, a class has not been imported, the store is
            unfinished, or a newer release wrote it.
    """
    _register_builtin_kinds()
    return deserialize_hooks(read_object(Path(path)))


@cache
def _register_builtin_kinds() -> None:
    """Import every public name, which defines and thereby registers every built-in kind."""
    for package in map(import_module, ("tl_probing", "tl_probing.graphs")):
        for name in package.__all__:
            getattr(package, name)
