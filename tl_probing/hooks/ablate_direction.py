"""Projecting a direction or a subspace out of the activations."""

import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.hooks.directional_edit import DirectionalEdit


class AblateDirection(DirectionalEdit, kind="ablate direction"):
    """Set the component along a direction to zero: `x - Q Q' x`, with no centering (Arditi et al. 2024).

    Args:
        direction: A `[d]` vector, `[d, rank]` independent columns, a `SteeringVector`, a fitted linear probe, an
            eraser, or TransformerLens's `DASResult`. Only its span matters.

    Raises:
        ValueError: If `direction` has another shape, is zero or not finite, or has dependent columns.
        TypeError: If `direction` has another type.
    """

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        """Remove each row's component in the subspace.

        Args:
            x: The `[row, d]` activations.

        Returns:
            The rows, orthogonal to every column of `basis`.
        """
        return torch.addmm(x, x @ self.basis, self.basis.T, alpha=-1)
