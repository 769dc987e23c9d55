"""Converting the arguments of a sweep for a sequence probe, which takes one row for each text."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tl_probing.activations.activations import Activations
from tl_probing.activations.text_activations import group_by_text


def group_sweep_inputs(inputs: Sequence[Any], labels: Sequence[Hashable], cv: int | None, mdl: str | None) -> list[Any]:
    """Return `inputs` with all activations grouped by text, also in a mapping. Other values are unchanged."""
    for name, value in {"cv": cv, "mdl": mdl}.items():
        if value is not None:
            raise ValueError(f"{name}={value!r} is not available for a sequence probe. Use a probe of pooled rows.")

    def convert(value: Any) -> Any:
        if isinstance(value, Activations):
            return group_by_text(value, [column for column in labels if column in value.rows])
        return {name: convert(item) for name, item in value.items()} if isinstance(value, Mapping) else value

    return list(map(convert, inputs))
