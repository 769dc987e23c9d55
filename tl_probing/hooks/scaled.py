"""The edits that a sweep runs: a multiple of an edit's change, and controls whose change has the same norm."""

import copy
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.artifacts.digest import get_digest_parts
from tl_probing.hooks.dimensions import RestrictedEdit
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.steer import Steer, restore_norm
from tl_probing.hooks.token_hook import TokenIndex
from tl_probing.lens.runner.gating import Gate

_CACHED_DRAW_COUNT = 256


class ScaledEdit(Edit):
    """`x + strength * (edit(x) - x)`. With a `seed`, the change is randomized and keeps its norm.

    The random change is a signed permutation of the change's coordinates, the same one in every row, so rows that the
    edit moves in opposite directions still move in opposite directions. A `Steer` with the same vector for all
    rows has a Gaussian direction instead. With `per_head`, each head's part of the change keeps its own norm.
    """

    def __init__(self, edit: Edit, strength: float, seed: int | None = None, *, per_head: bool = False) -> None:
        self.edit = edit
        self.strength = strength
        self.seed = seed
        self.per_head = per_head
        self.width = edit.width
        self.provenance = edit.provenance
        self._head_width: int | None = None
        self._key_count: int | None = None
        self._restricted: RestrictedEdit | None = None

    @property
    def varies_by_token(self) -> bool:
        return self.edit.varies_by_token

    def split_gate(self, transfer: bool = False) -> tuple[Gate | None, Edit]:
        gate, edit = self.edit.split_gate(transfer)
        return gate, self if gate is None else ScaledEdit(edit, self.strength, self.seed, per_head=self.per_head)

    def for_place(self, place: TokenIndex) -> ScaledEdit:
        local = ScaledEdit(self.edit.for_place(place), self.strength, self.seed)
        local._head_width = place.shape[-1] if self.per_head else None
        local._key_count = None if place.key_mask is None else place.shape[-1]
        if place.dims is not None and self.seed is not None:
            # The random change must lie within `dims`, or the hook would discard a part of it.
            restricted = RestrictedEdit(local.edit, place)
            local._restricted = restricted if restricted.takes_whole_vectors else None
            local._head_width = len(restricted.dims) if self.per_head else None
        return local

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        if isinstance(self.edit, Steer) and self.edit.preserve_norm:
            # The strength and the random direction apply before the norm is restored.
            unnormalized = copy.copy(self.edit)
            unnormalized.preserve_norm = False
            return restore_norm(self._scale_change(x, unnormalized(x)), x)
        return self._scale_change(x, self.edit(x))

    def _scale_change(self, x: Float[Tensor, "row d"], edited: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        if self.seed is None:
            return x.lerp(edited, self.strength)
        randomize = partial(self._randomize_change, x=x, seed=self.seed)
        change = edited - x
        change = randomize(change) if self._restricted is None else self._restricted.transform_dims(change, randomize)
        return x.add(change, alpha=self.strength)

    def _randomize_change(self, rows: Float[Tensor, "row d"], x: Tensor, seed: int) -> Float[Tensor, "row d"]:
        change = rows.reshape(-1, self._head_width or rows.shape[1])
        width = change.shape[1]
        if isinstance(self.edit, Steer) and self.edit.vector.ndim == 1:
            return (change.norm(dim=1, keepdim=True) * _sample_unit_vector(width, seed, x.device)).reshape(rows.shape)
        order, signs = _sample_signed_permutation(width, self._key_count or width, seed, x.device)
        if self._key_count is None:
            randomized = change[:, order]
        else:
            # The adapter passes masked keys as zeros. Only the other keys are permuted.
            is_visible = (x != 0).reshape(change.shape)
            permuted = change[:, order][is_visible[:, order]]
            randomized = torch.zeros_like(change).masked_scatter_(is_visible, permuted)
        return (randomized * signs).reshape(rows.shape)

    def __repr__(self) -> str:
        return repr(self.edit)


class MatchedSteer(Edit):
    """Adds `direction`, rescaled to the norm of the vector of `reference`: for each head, if a hook selects heads."""

    def __init__(self, direction: Tensor, reference: Steer) -> None:
        self.direction = direction.flatten()
        self.reference = reference.vector
        self.width = reference.width
        self.provenance = reference.provenance
        self._head_width: int | None = None

    def for_place(self, place: TokenIndex) -> MatchedSteer:
        local = copy.copy(self)
        local._head_width = None if place.heads is None else place.shape[-1]
        return local

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        shape = (-1, self._head_width or x.shape[1])
        norms = self.reference.reshape(shape).norm(dim=1, keepdim=True)
        return x + (norms * torch.nn.functional.normalize(self.direction.reshape(shape))).flatten()


@get_digest_parts.register(ScaledEdit)
def _get_scaled_digest_parts(scaled: ScaledEdit) -> list[Any]:
    parts = [scaled.edit, scaled.strength, scaled.seed]
    # A store of release 0.1.0 holds Gaussian controls of whole rows, which must not be mixed with any other kind.
    is_whole_row_gaussian = isinstance(scaled.edit, Steer) and not scaled.per_head
    return parts if scaled.seed is None or is_whole_row_gaussian else [*parts, scaled.per_head]


get_digest_parts.register(MatchedSteer, lambda steer: ["matched steer", steer.direction, steer.reference])


# Generation applies each control at every step.
@lru_cache(_CACHED_DRAW_COUNT)
@torch.inference_mode(False)
def _sample_signed_permutation(
    width: int, key_count: int, seed: int, device: torch.device
) -> tuple[Int[Tensor, " d"], Int[Tensor, " d"]]:
    # Drawn key by key, so that padding changes neither the signs nor the order of the other keys.
    draws = np.random.default_rng(seed).random((key_count, width // key_count, 2))
    sort_keys, sign_draws = draws.T.reshape(2, width)
    values = np.stack([sort_keys.argsort(), np.where(sign_draws < 0.5, -1, 1)])
    order, signs = torch.from_numpy(values).to(device, non_blocking=True)
    return order, signs


@lru_cache(_CACHED_DRAW_COUNT)
@torch.inference_mode(False)
def _sample_unit_vector(width: int, seed: int, device: torch.device) -> Float[Tensor, " d"]:
    """Sample uniformly from the unit sphere, on the CPU so that the result does not depend on the device."""
    direction = torch.randn(width, generator=torch.Generator().manual_seed(seed))
    return (direction / direction.norm()).to(device, non_blocking=True)
