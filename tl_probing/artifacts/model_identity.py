"""Comparison of the model records in two provenances. docs/reference/file-format.md defines a record's keys."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from tl_probing.artifacts.provenance import Provenance

type ModelRecord = Mapping[str, Any]

_COMPARED_KEYS = ("fingerprint", "weight_hashes", "configuration", "adapters")


def require_same_model(fitted: Provenance, supplied: Provenance, subject: object) -> None:
    """Raise `ValueError` if `subject` was fitted on another model than that of `supplied`. A missing record passes."""
    expected, actual = fitted.get("model"), supplied.get("model")
    if expected and actual and (difference := describe_difference(expected, actual)):
        raise ValueError(
            f"{subject} was fitted on {expected['name']}, but this is another model: {difference} "
            "Pass transfer=True to apply it to another model."
        )


def describe_difference(expected: ModelRecord, actual: ModelRecord) -> str | None:
    """Return a sentence on the first difference that changes activations, or None if there is none."""
    if "adapters" in expected and "adapters" in actual and expected["adapters"] != actual["adapters"]:
        return "its PEFT adapters differ in which are active, disabled or merged, or in their scaling."
    if not _have_same_weights(expected, actual):
        return (
            f"its weights have the fingerprint {actual['fingerprint']}, not {expected['fingerprint']}. Weight "
            "processing, as in from_pretrained's defaults or compatibility mode, also changes activations."
        )
    # Library releases add and remove settings, so only those in both records are compared.
    settings = actual.get("configuration", {})
    for name, value in expected.get("configuration", {}).items():
        if settings.get(name, value) != value:
            return f"its configuration has {name}={settings[name]!r}, not {value!r}."
    return None


def get_model_key(provenance: Provenance) -> str:
    """Return a key for deduplicating checks: provenances with equal keys accept the same models."""
    return repr([provenance.get("model", {}).get(key) for key in _COMPARED_KEYS])


def encode_sketch(values: Float[np.ndarray, " sample"]) -> str:
    return base64.b64encode(values.astype("<f2").tobytes()).decode()


def _decode_sketch(sketch: str) -> Float[np.ndarray, " sample"]:
    return np.frombuffer(base64.b64decode(sketch), "<f2").astype(np.float64)


def _have_same_weights(first: ModelRecord, second: ModelRecord) -> bool:
    first_hashes, second_hashes = (set(record.get("weight_hashes", ())) for record in (first, second))
    if not (first_hashes and second_hashes):
        # A record of release 0.1.0 has only `fingerprint`.
        return not {first["fingerprint"], *first_hashes}.isdisjoint({second["fingerprint"], *second_hashes})
    if not first_hashes.isdisjoint(second_hashes):
        return True
    # Neither of the two 16-bit roundings of a float32 checkpoint determines the other, so no hash can match them.
    if {first.get("dtype"), second.get("dtype")} != {"float16", "bfloat16"}:
        return False
    first_values, second_values = (_decode_sketch(record["weight_sketch"]) for record in (first, second))
    if first_values.shape != second_values.shape:
        return False
    # Half a bfloat16 step (four float16 steps), and one float16 step for the rounding of the sketches.
    float16_step = np.spacing(np.maximum(abs(first_values), abs(second_values)).astype(np.float16))
    return bool((abs(first_values - second_values) <= 5 * float16_step.astype(np.float64)).all())
