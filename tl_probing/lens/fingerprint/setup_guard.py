"""Rejecting a different model, tokenizer or chat template, cheaply enough to run in every pass."""

import weakref
from typing import Any

from tl_probing.artifacts.model_identity import require_same_model
from tl_probing.artifacts.provenance import Provenance
from tl_probing.lens.fingerprint.model_description import describe_tokenizer, require_matching_model
from tl_probing.lens.models.interface import Model


def require_same_setup(fitted: Provenance, actual: Provenance, description: str) -> None:
    require_same_model(fitted, actual, description)
    _require_same_tokenizer(fitted, actual["model"], description)


def _require_same_tokenizer(fitted: Provenance, record: Provenance, description: str) -> None:
    for key in ("tokenizer", "chat_template"):
        if fitted["model"].get(key) != record.get(key):
            raise ValueError(
                f"{description} was fitted on {fitted['model']['name']} with another {key.replace('_', ' ')}, "
                "so the same input would give different activations. Pass transfer=True to apply it anyway."
            )


class SetupGuard:
    """Checks the model in every call, and its tokenizer and chat template when they have been replaced."""

    def __init__(self, fitted: Provenance, description: str) -> None:
        self.fitted = fitted
        self.description = description
        self._verified_state: tuple[Any, ...] | None = None

    def check_model(self, model: Model) -> None:
        tokenizer = model.tokenizer
        # A weak reference, so that a hook does not keep the tokenizer alive.
        state = (None if tokenizer is None else weakref.ref(tokenizer), getattr(tokenizer, "chat_template", None))
        require_matching_model(model, self.fitted, self.description)
        if state != self._verified_state:
            _require_same_tokenizer(self.fitted, describe_tokenizer(model), self.description)
            self._verified_state = state
