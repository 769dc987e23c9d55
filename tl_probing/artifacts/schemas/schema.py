"""The declaration of one kind's saved keys, and its migrations."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

type Fields = dict[str, Any]


class AddKeys:
    """A migration that supplies values for the keys that earlier files may lack."""

    def __init__(self, **defaults: Any) -> None:
        self.defaults = defaults

    def __call__(self, fields: Fields) -> Fields:
        return copy.deepcopy(self.defaults) | fields


@dataclass(frozen=True)
class Schema:
    """The saved keys of one kind. Each group of keys is a space-separated string.

    Attributes:
        required: Keys that are always present.
        fitted: Keys that are all present once an estimator is fitted, and all absent before.
        optional: Keys that may be absent.
        attributes: The attribute name for each key that differs from it.
        migrations: Functions from the fields of one schema version to those of the next, starting at version 0.
    """

    required: str
    fitted: str = ""
    optional: str = ""
    attributes: Mapping[str, str] = field(default_factory=dict)
    migrations: tuple[Callable[[Fields], Fields], ...] = ()

    @property
    def version(self) -> int:
        return len(self.migrations)

    @property
    def attribute_by_key(self) -> dict[str, str]:
        return {key: self.attributes.get(key, key) for key in f"{self.required} {self.fitted} {self.optional}".split()}

    @property
    def defaults(self) -> Fields:
        """The values of added keys in files that predate them."""
        return {**step.defaults for step in self.migrations if isinstance(step, AddKeys)}

    def split_attributes(self, kind: str, attributes: Fields, cls: type) -> tuple[Fields, Fields]:
        """Return the declared fields by key, and any other attributes, which a user attached, by name."""
        extras = dict(attributes)
        fields = {}
        for key, name in self.attribute_by_key.items():
            if name in extras:
                fields[key] = extras.pop(name)
            elif key in self.required.split() and hasattr(cls, name):
                fields[key] = getattr(cls, name)
        self._validate_keys(kind, fields)
        return fields, extras

    def restore_attributes(self, kind: str, fields: Fields, version: int | None) -> Fields:
        """Migrate and validate saved fields, and return them by attribute name.

        `version` is None in files of release 0.1.0, which saved a user's extra attributes among the fields.
        """
        if (version or 0) > self.version:
            raise ValueError(
                f"This {kind!r} object has schema version {version}, and this release reads up to {self.version}. "
                "Upgrade tl_probing."
            )
        for migrate in self.migrations[version or 0 :]:
            fields = migrate(fields)
        names = self.attribute_by_key
        self._validate_keys(kind, {key: None for key in fields if version is not None or key in names})
        return {names.get(key, key): value for key, value in fields.items()}

    def _validate_keys(self, kind: str, fields: Fields) -> None:
        expected = set(self.required.split())
        # A migration supplies its keys to unfitted estimators too.
        if fields.keys() & set(self.fitted.split()) - self.defaults.keys():
            expected |= set(self.fitted.split())
        unknown = sorted(fields.keys() - self.attribute_by_key.keys())
        missing = sorted(expected - fields.keys())
        if unknown or missing:
            raise ValueError(
                f"This {kind!r} object does not match its schema: unknown keys {unknown}, missing keys {missing}."
            )


RESULT_KEYS = "table examples provenance"
CLASSIFIER_KEYS = "n_features_in_ classes_ provenance_ converged_"
OPTIONAL_ESTIMATOR_KEYS = "validation_ feature_names_in_"
