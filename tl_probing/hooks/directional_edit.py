"""The base class of edits that act along one direction or within one subspace."""

import copy
from typing import Self

from tl_probing.hooks.direction import Direction, DirectionLike, as_direction, as_replacement_basis
from tl_probing.hooks.edit import Edit


class DirectionalEdit(Edit):
    """An edit that holds an orthonormal `[d, rank]` basis, which a sweep's controls replace."""

    def __init__(self, direction: DirectionLike) -> None:
        converted = as_direction(direction)
        self.basis = converted.basis
        self.shuffled = converted.shuffled
        self.provenance = converted.provenance
        self.width = len(self.basis)

    def get_direction(self) -> Direction:
        return Direction(self.basis, self.provenance, self.shuffled)

    def replace_direction(self, direction: DirectionLike) -> Self:
        replaced = copy.copy(self)
        replaced.basis = as_replacement_basis(direction, self.basis.shape)
        replaced.shuffled = None
        return replaced
