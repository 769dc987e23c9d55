"""Writing steering vectors as a llama.cpp control vector."""

import re
import reprlib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
lazy import gguf

from tl_probing.artifacts.files import write_atomically
from tl_probing.artifacts.model_identity import describe_difference
from tl_probing.data.arguments import as_number
from tl_probing.hooks.direction import SteeringVector
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.steer import Steer

_BLOCK_BOUNDARY = re.compile(r"blocks\.(?P<layer>\d+)\.hook_(?:resid_post|out|(?P<is_input>resid_pre|in))")


def export_gguf(
    vectors: Mapping[str, SteeringVector | Steer | ArrayLike],
    path: str | PathLike[str],
    *,
    strength: float = 1.0,
    overwrite: bool = False,
) -> Path:
    """Write a control vector for llama.cpp's `--control-vector` option.

    llama.cpp adds the tensor `direction.L` to the output of block L, counted from 0, at every token including BOS. That
    is `Steer(vector).at("blocks.L.hook_resid_post", pos=slice(0, None))`. It cannot steer the output of block 0.

    Args:
        vectors: A `[d]` vector, a `SteeringVector` or a `Steer` for each site. A site is a block's `hook_resid_post`,
            or the next block's `hook_resid_pre`.
        path: The file to write. It appears only when it is complete.
        strength: A factor for all vectors, in addition to the strength of a `Steer`.
        overwrite: Replace an existing file.

    Returns:
        `path`, with `~` expanded.

    Raises:
        ValueError: If llama.cpp cannot steer a site, a value is not one plain vector, or the vectors differ in width
            or in the model that they were fitted on.
        TypeError: If `vectors` is not a mapping from sites to vectors.
        FileExistsError: If `path` exists and `overwrite` is False.
    """
    if not isinstance(vectors, Mapping) or not vectors:
        raise TypeError(f"vectors must map sites to vectors, as {{site: vector}}, got {reprlib.repr(vectors)}.")
    strength = as_number("strength", strength)
    edits = {site: _as_plain_steer(site, vector) for site, vector in vectors.items()}
    if len(widths := {edit.width for edit in edits.values()}) > 1:
        raise ValueError(f"vectors must all have the width of the residual stream, got widths {widths}.")
    models = [edit.provenance["model"] for edit in edits.values() if "model" in edit.provenance]
    if any(describe_difference(models[0], model) for model in models):
        raise ValueError("vectors were fitted on different models.")
    directions: dict[int, Float[np.ndarray, " d"]] = {}
    for site, edit in edits.items():
        layer = _get_output_layer(site)
        # Two names of one block boundary add up, as their hooks do.
        addend = (strength * edit.strength * edit.vector).detach().cpu().numpy()
        directions[layer] = addend + directions.get(layer, 0)
    path = Path(path).expanduser()
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Pass overwrite=True to replace it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        _write_directions(temporary_path, directions, models[0]["name"] if models else "unknown")
    return path


def _as_plain_steer(site: str, vector: Any) -> Steer:
    if isinstance(vector, Edit) and type(vector) is not Steer:
        raise TypeError(f"A control vector only adds a vector, but vectors[{site!r}] is {vector!r}.")
    edit = vector if isinstance(vector, Steer) else Steer(vector)
    if not edit.is_one_vector:
        raise ValueError(f"vectors[{site!r}] must have shape [d], got {list(edit.shape or ())}.")
    if edit.preserve_norm:
        raise ValueError(f"llama.cpp does not rescale activations, but vectors[{site!r}] has preserve_norm=True.")
    return edit


def _get_output_layer(site: str) -> int:
    """Return the index of the block whose output is `site`."""
    match = _BLOCK_BOUNDARY.fullmatch(site) if isinstance(site, str) else None
    if match is None:
        raise ValueError(
            f"llama.cpp steers only between blocks, at sites like 'blocks.5.hook_resid_post', got {site!r}."
        )
    layer = int(match["layer"]) - bool(match["is_input"])
    if layer < 1:
        raise ValueError(f"llama.cpp cannot steer before blocks.1.hook_resid_post. Remove {site!r} from vectors.")
    return layer


def _write_directions(path: Path, directions: Mapping[int, Float[np.ndarray, " d"]], model_name: str) -> None:
    writer = gguf.GGUFWriter(path, "controlvector")
    try:
        # llama.cpp ignores these two keys, but its own generator writes them and other readers expect them.
        writer.add_string("controlvector.model_hint", model_name or "unknown")
        writer.add_uint32("controlvector.layer_count", len(directions))
        for layer in sorted(directions):
            writer.add_tensor(f"direction.{layer}", directions[layer].astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
