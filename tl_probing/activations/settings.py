"""The settings that an extraction records in its provenance, and how to apply them to new prompts."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from tl_probing.activations.plan import Pool, get_default_position
from tl_probing.artifacts.provenance import Provenance
from tl_probing.data.examples import Examples, Unit
from tl_probing.lens.positions.selection import Position, TokenLayout
from tl_probing.lens.positions.selectors import Selector, deserialize_position, serialize_selector
from tl_probing.lens.tokenization.prompts import TokenBatch, convert_prompts, is_token_tensor


@dataclass(frozen=True)
class ExtractionSettings:
    """The typed form of `provenance["extraction"]`.

    The field names and their order are the saved keys. A default is the value that a file without the key implies.

    Attributes:
        unit: What one row is.
        pos: The `pos` argument as text, for display. None for word rows.
        pool: How the tokens of a row were combined.
        heads: The heads that were selected at per-head sites, or None for all.
        bos: Whether any example started with BOS.
        prepend_bos: The `prepend_bos` argument.
        padding: How batches were padded, for display.
        truncate: Whether texts were truncated to the model's context.
        user_hooks: Whether the user's hooks were attached.
        rule: `pos` in JSON form, or None for word rows and per-example positions.
        is_default_pos: Whether `pos` was omitted, so that it depends on the kind of prompt.
    """

    unit: Unit
    pos: str | None = None
    pool: Pool | None = None
    heads: list[int] | None = None
    bos: bool = False
    prepend_bos: bool | None = None
    padding: str = "right, masked"
    truncate: bool = False
    user_hooks: bool = False
    rule: Any = None
    is_default_pos: bool = False

    @classmethod
    def from_provenance(cls, provenance: Provenance) -> ExtractionSettings:
        """Read the settings from the provenance of activations, or of anything fitted on them."""
        recorded = provenance["extraction"]
        return cls(**{field.name: recorded[field.name] for field in fields(cls) if field.name in recorded})

    def deserialize_rule(self) -> Position:
        """Return the `pos` that `rule` encodes."""
        if self.rule is None:
            raise ValueError("The original rows were read at per-example positions. Pass pos for the new texts.")
        return deserialize_position(self.rule)


def serialize_position(pos: Position | None) -> Any:
    """Return `pos` in JSON form, or None if it is valid only for the examples that it was given with."""
    if isinstance(pos, slice | Selector):
        return serialize_selector(pos)
    if isinstance(pos, int | np.integer):
        return int(pos)
    return pos if isinstance(pos, str) else None


def get_matching_extraction_options(
    texts: Any, provenance: Provenance, pos: Position | None
) -> tuple[Any, dict[str, Any]]:
    """Return the data and the options with which `extract` reads `texts` like the rows with this provenance."""
    settings = ExtractionSettings.from_provenance(provenance)
    if settings.unit == "word":
        texts = texts if isinstance(texts, Examples) else _split_into_words(texts)
    elif pos is None and not settings.is_default_pos:
        pos = settings.deserialize_rule()
    options = {"pos": pos, "pool": settings.pool, "heads": settings.heads, "truncate": settings.truncate}
    return texts, options | {"prepend_bos": get_prepend_bos(provenance, texts)}


def get_prepend_bos(provenance: Provenance, prompts: Any) -> bool | None:
    """Return the `prepend_bos` with which `prompts` start like the texts of the rows with this provenance."""
    settings = ExtractionSettings.from_provenance(provenance)
    if is_token_tensor(prompts):
        return None
    if settings.prepend_bos is not None:
        return settings.prepend_bos
    # Saved rows may come from chats with a BOS that their template does not write, or from BERT without [CLS].
    return settings.bos if provenance["data"].get("chats") or not settings.bos else None


def get_recorded_position(provenance: Provenance, tokens: TokenLayout | None) -> Position:
    """Return the `pos` that selects in new prompts the kind of token that the rows with this provenance hold."""
    settings = ExtractionSettings.from_provenance(provenance)
    if settings.unit == "word":
        return "all"
    return get_default_position(tokens, settings.pool) if settings.is_default_pos else settings.deserialize_rule()


def _split_into_words(texts: Any) -> Examples:
    converted = convert_prompts(texts, name="texts")
    if isinstance(converted, TokenBatch):
        raise ValueError("The original rows are words, so texts must be strings, got token ids.")
    sentences: list[Any] = converted.texts if isinstance(converted, Examples) else converted
    return Examples.split_into_words(sentences)
