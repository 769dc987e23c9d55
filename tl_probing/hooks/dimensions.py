"""The `dims` argument of a hook: restricting an edit to some entries of the last axis, such as MLP neurons."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.data.labels import as_array
from tl_probing.hooks.token_hook import TokenIndex
from tl_probing.lens.hook_points.heads import resolve_heads
from tl_probing.lens.hook_points.sites import is_attention_map
from tl_probing.lens.runner.interventions import copy_index

type Dims = int | slice | Sequence[int] | np.ndarray | Tensor


def as_dims(dims: Dims | None, site: str) -> list[int] | slice | None:
    """Convert `dims` to a list of integers or a slice. Its range is checked once the site's width is known."""
    if dims is not None and is_attention_map(site):
        raise ValueError(f"dims does not apply to {site}, whose last axis holds key positions.")
    if dims is None or isinstance(dims, slice):
        return dims
    indices = as_array([dims] if np.isscalar(dims) else dims)
    if indices.dtype.kind not in "iu" or indices.ndim > 1 or not indices.size:
        raise TypeError(f"dims must be an index, a slice or a non-empty list of indices, got {reprlib.repr(dims)}.")
    return indices.ravel().tolist()


def resolve_dims(dims: list[int] | slice, width: int, site: str) -> Int[np.ndarray, " dim"]:
    """Return distinct non-negative indices into a last axis of size `width`, in the order given."""
    indices = list(range(width)[dims]) if isinstance(dims, slice) else dims
    if not indices or min(indices) < -width or max(indices) >= width:
        raise ValueError(f"{site} has dimensions 0 to {width - 1}, so dims={reprlib.repr(dims)} is not valid.")
    return np.array(list(dict.fromkeys(index % width for index in indices)))


class RestrictedEdit:
    """An edit of whole vectors that changes only a hook's `dims`, in each head at a per-head site.

    An edit that is as wide as whole vectors receives them. Any other receives only the selected entries.
    """

    def __init__(self, edit: Any, token_index: TokenIndex) -> None:
        assert token_index.dims is not None
        site, shape = token_index.site, token_index.shape
        self.edit = edit
        self.axis_width = shape[-1]
        self.dims = resolve_dims(token_index.dims, self.axis_width, site)
        head_count = shape[0] if len(shape) == 2 else 1
        vector_counts = (head_count, len(resolve_heads(token_index.heads, shape, site)) or 1, 1)
        whole_widths = [count * self.axis_width for count in vector_counts]
        self.takes_whole_vectors = edit.width in whole_widths
        if self.takes_whole_vectors:
            self.width = edit.width
        elif edit.width is None:
            self.width = whole_widths[0] if token_index.heads is None else self.axis_width
        elif edit.width in [count * len(self.dims) for count in vector_counts]:
            self.width = edit.width // len(self.dims) * self.axis_width
        else:
            raise ValueError(
                f"{edit!r} takes vectors of width {edit.width}, but {site} has shape {list(shape)} per token, and dims "
                f"selects {len(self.dims)} entries."
            )

    def __call__(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        if self.takes_whole_vectors:
            return self.transform_dims(x, lambda _: self.select_dims(self.edit(x)))
        return self.transform_dims(x, self.edit)

    def select_dims(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row selected"]:
        return x.reshape(len(x), -1, self.axis_width).index_select(2, copy_index(self.dims, x)).flatten(1)

    def transform_dims(self, x: Float[Tensor, "row d"], function: Callable[[Tensor], Tensor]) -> Float[Tensor, "row d"]:
        """Return a copy of `x` in which the selected entries are replaced by `function` of them."""
        values = function(self.select_dims(x)).reshape(len(x), -1, len(self.dims))
        return x.reshape(len(x), -1, self.axis_width).index_copy(2, copy_index(self.dims, x), values).flatten(1)
