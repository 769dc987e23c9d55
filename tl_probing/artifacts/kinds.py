"""The registry from the kind names in saved files to classes."""

from functools import cached_property
from typing import Any, ClassVar

KINDS: dict[str, type[Encodable]] = {}


class Encodable:
    """An object that a saved file can hold. A subclass registers by naming its kind: `class Mine(Edit, kind="mine")`.

    A built-in kind saves the keys that its schema declares. Any other kind saves its attributes under their names,
    except the values of a `cached_property`.
    """

    saved_kind: ClassVar[str | None] = None

    def __init_subclass__(cls, kind: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.saved_kind = kind
        if kind is not None:
            register_class(KINDS, kind, cls, "kind")

    def _get_saved_attributes(self) -> dict[str, Any]:
        """Return the attributes to save, by attribute name."""
        return get_uncached_attributes(self)

    def _finish_loading(self) -> None:
        """Derive what earlier files lack. Loading calls this after it sets the attributes, and no constructor."""


def register_class[T](registry: dict[str, type[T]], name: str, cls: type[T], description: str) -> None:
    """Add `cls` to `registry` under `name`. A class may replace an earlier definition of itself, as in a notebook."""
    registered = registry.get(name, cls)
    if (registered.__module__, registered.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(f"The {description} {name!r} already belongs to {registered.__qualname__}.")
    registry[name] = cls


def get_uncached_attributes(instance: object) -> dict[str, Any]:
    """Return an object's attributes, without the values of its `cached_property` members."""
    return {
        name: value
        for name, value in vars(instance).items()
        if not isinstance(getattr(type(instance), name, None), cached_property)
    }
