"""Limiting the coordinate of the activations along a direction."""

import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.data.arguments import as_number
from tl_probing.hooks.direction import DirectionLike
from tl_probing.hooks.directional_edit import DirectionalEdit


class ClampDirection(DirectionalEdit, kind="clamp direction"):
    """Clamp the coordinate along a unit vector `v`: `x + (clamp(x @ v, min, max) - x @ v) * v`.

    Args:
        direction: As for `AblateDirection`. It is scaled to unit length and keeps its sign, so the bounds are in the
            units of the activations. Several columns are orthonormalized in order, and each coordinate is clamped.
        min: The lower bound, or None for none.
        max: The upper bound, or None for none. Equal bounds set the coordinate.

    Raises:
        ValueError: If `direction` is not valid, both bounds are None, or `min` exceeds `max`.
    """

    def __init__(self, direction: DirectionLike, min: float | None = None, max: float | None = None) -> None:
        super().__init__(direction)
        self.min = None if min is None else as_number("min", min)
        self.max = None if max is None else as_number("max", max, minimum=self.min)
        if min is None and max is None:
            raise ValueError("ClampDirection requires min, max or both, but both are None.")

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        """Move each row along the direction until its coordinate is within the bounds.

        Args:
            x: The `[row, d]` activations.

        Returns:
            The clamped rows. A row within the bounds is unchanged.
        """
        coordinates = x @ self.basis
        return torch.addmm(x, coordinates.clamp(self.min, self.max) - coordinates, self.basis.T)
