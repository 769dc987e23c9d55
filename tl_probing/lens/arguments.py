"""Checks of the arguments that extraction and the sweeps share, made before the model runs."""

import os
import re
from collections.abc import Iterable
from typing import Any

import torch

from tl_probing.data.labels import as_array

# At any other site, the activation's shape in the first pass decides whether it has heads.
_SITE_WITHOUT_HEADS = re.compile(
    r"hook_(resid_\w+|attn_out|mlp_out|embed|pos_embed)$|\.mlp\.|^blocks\.\d+\.hook_(in|out)$"
)


def as_heads(heads: Any, sites: Iterable[str], *, allow_each: bool = False) -> Any:
    """Convert `heads` to None, an index, a list of indices or, in a sweep, "each"."""
    if heads is None:
        return None
    if site := next(filter(_SITE_WITHOUT_HEADS.search, sites), None):
        raise ValueError(f"heads={heads!r} needs a per-head site such as attn.hook_z, but {site} has no heads.")
    if allow_each and isinstance(heads, str) and heads == "each":
        return heads
    indices = as_array(heads)
    if indices.dtype.kind not in "iu" or indices.ndim > 1 or not indices.size:
        raise ValueError(f"heads={heads!r} is not valid. Pass a head index or a non-empty list of them.")
    return indices.tolist()


def require_device(device: Any) -> None:
    """Check that tensors can be stored on `device`."""
    try:
        torch.empty(0, device=torch.device(device))
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(f"device must be an available PyTorch device, got {device!r}: {error}") from error


def require_store_path(store: object) -> None:
    """Raise `TypeError` unless `store` is a path or None."""
    if not isinstance(store, str | os.PathLike | None):
        raise TypeError(f"store must be the path of a directory, got {store!r}.")
