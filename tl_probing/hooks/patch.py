"""Writing activations from another run."""

import copy
import math

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.artifacts.model_identity import describe_difference
from tl_probing.data.activation_tensor import get_provenance
from tl_probing.hooks.direction import Direction, DirectionLike, as_direction, as_replacement_basis
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.token_hook import NEW_TOKEN, TokenIndex
from tl_probing.lens.hook_points.heads import resolve_heads
from tl_probing.numerics.rows import as_tensor


class Patch(Edit, kind="patch"):
    """Replace activations with those in `source`.

    Args:
        source: One of the following, where `...` is `d`, or `head, d_head` at a per-head site. A batch of one serves
            every example.

            - `[batch, pos, ...]`, a cached activation of the same shape: each token takes the value in its column;
            - `[batch, head, query, key]`, a cached attention pattern or its scores, likewise;
            - `[batch, selected, ...]`, a value for each selected position of each example, in order;
            - `[batch, ...]`, one value per example, as `extract` gives for texts;
            - `[row, ...]`, one value per selected token, as `extract` gives for the same `pos`;
            - `[...]`, one value for all.
        basis: Replace only the component in this subspace: `x + Q Q' (source - x)`. It takes every form that
            `AblateDirection` does, such as a probe, an eraser or TransformerLens's `DASResult`.

    Raises:
        ValueError: If `basis` is not valid, does not fit the width of `source`, or comes from another model.
    """

    basis: Float[Tensor, "d rank"] | None = None
    shuffled: Float[np.ndarray, "draw d"] | None = None

    def __init__(self, source: ArrayLike, *, basis: DirectionLike | None = None) -> None:
        self.source = source.as_subclass(Tensor) if isinstance(source, Tensor) else as_tensor(source)
        self.provenance = get_provenance(source)
        if basis is not None:
            self._set_basis(as_direction(basis, "basis"))

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        """Replace each row.

        Args:
            x: The `[row, d]` activations.

        Returns:
            The source's values, in the shape of `x`. With a `basis`, only within its span.
        """
        if self.source.numel() not in (x.numel(), x.shape[1]):
            raise ValueError(f"{self!r} cannot replace rows of shape {tuple(x.shape)}.")
        source = self.source.reshape(-1, x.shape[1]).expand_as(x)
        return source.clone() if self.basis is None else torch.addmm(x, (source - x) @ self.basis, self.basis.T)

    def for_place(self, place: TokenIndex) -> Patch:
        """Gather the source's values for the given tokens.

        Args:
            place: The tokens that the rows belong to.

        Returns:
            A copy whose source has one row for each token.
        """
        is_cached_attention = place.key_mask is not None and self.source.ndim == 4
        local = copy.copy(self)
        local.source = self._gather_attention_rows(place) if is_cached_attention else self._gather_rows(place)
        if self.basis is None:
            local.width = local.source.shape[-1]
        elif place.heads is not None and len(self.basis) < local.source.shape[-1]:
            heads = resolve_heads(place.heads, place.shape, place.site)
            local.source = local.source.unflatten(1, place.shape)[:, heads]
        return local

    def get_direction(self) -> Direction | None:
        return None if self.basis is None else Direction(self.basis, self.provenance, self.shuffled)

    def replace_direction(self, direction: DirectionLike) -> Edit:
        if self.basis is None:
            return super().replace_direction(direction)
        replaced = copy.copy(self)
        replaced.basis = as_replacement_basis(direction, self.basis.shape)
        replaced.shuffled = None
        return replaced

    def _set_basis(self, direction: Direction) -> None:
        self.basis, self.shuffled, self.width = direction.basis, direction.shuffled, len(direction.basis)
        widths = (math.prod(self.source.shape[-axis_count:]) for axis_count in (1, 2))
        # At a per-head site, a basis may span any number of heads.
        if all(width % self.width for width in widths) and self.width % math.prod(self.source.shape[-1:]):
            raise ValueError(f"basis has width {self.width}, but source has shape {list(self.source.shape)}.")
        source_model, basis_model = self.provenance.get("model"), direction.provenance.get("model")
        if source_model and basis_model and (difference := describe_difference(basis_model, source_model)):
            raise ValueError(f"source is not from the model that basis was fitted on: {difference}")
        self.provenance = self.provenance | direction.provenance

    def _gather_rows(self, index: TokenIndex) -> Float[Tensor, "row d"]:
        source = self.source
        example_count, column_count = index.layout.shape
        if source.ndim == 4 and source.shape[1] == source.shape[2] and "_norm" in index.site:
            raise ValueError(
                f"A patch source of shape {tuple(source.shape)} is ambiguous at {index.site}, where heads may precede "
                "positions. Pass the rows from tlp.extract for the same pos."
            )
        if tuple(source.shape[-len(index.shape) :]) == index.shape:
            source = source.flatten(-len(index.shape))
        if source.shape[-1] != np.prod(index.shape) or source.ndim > 3:
            raise self._make_shape_error(index)
        source = torch.atleast_2d(source)
        example = index.example if len(source) > 1 else np.zeros_like(index.example)
        is_per_example = len(source) in (1, example_count)
        if source.ndim == 2 and is_per_example:
            return source[example]
        self._require_prompt_tokens(index)
        if source.ndim == 2 and len(source) == len(index.selection.example):
            return source[index.row]
        if source.ndim == 3 and is_per_example:
            if source.shape[1] == column_count:
                return source[example, index.selection.select_rows(index.row).get_columns(index.layout)]
            if (np.unique(index.selection.example, return_counts=True)[1] == source.shape[1]).all():
                return source[example, index.row % source.shape[1]]
        raise self._make_shape_error(index)

    def _gather_attention_rows(self, index: TokenIndex) -> Float[Tensor, "row head_key"]:
        """Return each query's weights, with the keys moved from the source's padding to that of this pass."""
        assert index.key_mask is not None
        example_count, column_count = index.layout.shape
        head_count = index.shape[0]
        if len(self.source) not in (1, example_count) or self.source.shape[1:] != (head_count, *[column_count] * 2):
            raise self._make_shape_error(index)
        self._require_prompt_tokens(index)
        query = index.selection.select_rows(index.row).get_columns(index.layout)
        row, source_key = index.layout[index.example].nonzero()
        is_prompt_key = index.key_mask.cumsum(axis=1) <= index.layout[index.example].sum(axis=1, keepdims=True)
        _, key = (index.key_mask & is_prompt_key).nonzero()
        rows = self.source.new_zeros(len(index.row), *index.shape)
        rows[row, :, key] = self.source[index.example[row] % len(self.source), :, query[row], source_key]
        # The adapter restores masked scores, and their infinities must not reach a control's norm.
        return rows.masked_fill(rows <= torch.finfo(rows.dtype).min / 2, 0).flatten(1)

    def _require_prompt_tokens(self, index: TokenIndex) -> None:
        if (index.row == NEW_TOKEN).any():
            raise ValueError(f'{self!r} has no values for generated tokens. Pass during="prompt".')

    def _make_shape_error(self, index: TokenIndex) -> ValueError:
        return ValueError(
            f"A patch source of shape {tuple(self.source.shape)} does not fit {len(index.selection.example)} selected "
            f"token(s) at {index.site}, in {len(index.layout)} prompt(s) of width {index.layout.shape[1]} with shape "
            f"{index.shape} per token. If the two runs differ in length, pass the rows from "
            "tlp.extract(model, source_prompts, site, pos=...)[site]."
        )
