"""Adding a vector."""

import copy
import math
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.artifacts.digest import get_digest_parts
from tl_probing.data.activation_tensor import get_provenance
from tl_probing.data.arguments import as_number, require_choice
from tl_probing.hooks.dimensions import resolve_dims
from tl_probing.hooks.direction import Direction, DirectionLike, as_direction, as_replacement_basis, copy_shuffled
from tl_probing.hooks.direction import SteeringVector as SteeringVector
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.token_hook import TokenIndex
from tl_probing.numerics.rows import as_tensor, require_finite


class Steer(Edit, kind="steer"):
    """Add `strength * vector`. The vector is not normalized.

    Args:
        vector: A `[d]` vector or a `SteeringVector`, or `[example, d]` for one vector per prompt. At a per-head site,
            `[head, d_head]`, `[d_head]` to add to each selected head, or `[example, head, d_head]`.
        strength: The multiple of `vector` to add.
        preserve_norm: Rescale each steered activation to the norm that it had before.

    Raises:
        TypeError: If `vector` is a probe, or `strength` is not one number.
        ValueError: If `vector` is empty or is a scalar, or `vector` or `strength` is not finite.
    """

    preserve_norm = False
    # The shape of the argument, if it had several rows. Only the hook determines whether they are heads or examples.
    shape: tuple[int, ...] | None = None
    shuffled: Float[np.ndarray, "draw d"] | None = None

    def __init__(
        self, vector: SteeringVector | ArrayLike, strength: float = 1.0, *, preserve_norm: bool = False
    ) -> None:
        if hasattr(vector, "direction"):
            raise TypeError("vector is a probe. Pass probe.direction(), which has unit length.")
        require_choice("preserve_norm", preserve_norm, (True, False))
        # A tensor is stored as it is, so that it can be trained.
        as_number("strength", strength.item() if isinstance(strength, Tensor) and strength.numel() == 1 else strength)
        values = as_tensor(vector.vector if isinstance(vector, SteeringVector) else vector)
        if not values.ndim or not values.numel():
            raise ValueError(f"vector must have shape [d] or [example, d], got {list(values.shape)}.")
        self.vector = values.flatten()
        require_finite(self.vector[None], "The steering vector's entries")
        self.strength = strength
        self.width = len(self.vector)
        self.provenance = vector.provenance if isinstance(vector, SteeringVector) else get_provenance(vector)
        self.preserve_norm = preserve_norm
        self.shape = tuple(values.shape) if values.ndim > 1 and len(values) > 1 else None
        self.shuffled = copy_shuffled(vector) if isinstance(vector, SteeringVector) else None

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        """Add the vector to each row.

        Args:
            x: The `[row, d]` activations.

        Returns:
            `x + strength * vector`, rescaled to the norm of `x` if `preserve_norm` is set.
        """
        steered = x + self.strength * self.vector
        return restore_norm(steered, x) if self.preserve_norm else steered

    @property
    def varies_by_token(self) -> bool:
        return self.shape is not None

    @property
    def is_one_vector(self) -> bool:
        """Whether `vector` was `[d]`, `[1, d]` or `[d, 1]`."""
        return self.shape is None or self.shape[0] == self.width

    def for_place(self, place: TokenIndex) -> Self:
        """Gather each token's vector, if there is one for each example.

        Args:
            place: The tokens that the rows belong to.

        Returns:
            This edit, or a copy with one vector for each row.

        Raises:
            ValueError: If the number of vectors is not the number of prompts, or they lack a head axis.
        """
        if self.shape is None or self._is_column_vector(place) or self._has_vector_per_head(place):
            return self
        example_count, width = self.shape[0], math.prod(self.shape[1:])
        if example_count != len(place.layout):
            raise ValueError(
                f"vector has shape {list(self.shape)}, which is neither the width {list(place.shape)} of {place.site} "
                f"nor one vector for each of the {len(place.layout)} prompt(s)."
            )
        example = place.example
        if len(place.shape) == 2 and width == self.shape[-1] <= place.shape[1]:
            if len(self.shape) == 2:
                # This shape would mean one vector per head whenever there are as many prompts as heads.
                raise ValueError(
                    f"At {place.site}, a vector of shape {list(self.shape)} must have a row for each head. For one "
                    "vector per prompt, pass vector[:, None], of shape [example, 1, d_head]."
                )
            # Each selected head is a row.
            example = np.repeat(example, place.selected_head_count)
        local = copy.copy(self)
        local.vector = self.vector.reshape(example_count, width)[example]
        local.width = width
        return local

    def get_direction(self) -> Direction | None:
        if not self.is_one_vector or not self.vector.any():
            return None
        return Direction(as_direction(self.vector).basis, self.provenance, self.shuffled)

    def replace_direction(self, direction: DirectionLike) -> Self:
        replaced = copy.copy(self)
        basis = as_replacement_basis(direction, (len(self.vector), 1))
        replaced.vector = self.vector.norm() * basis[:, 0].to(self.vector)
        replaced.shuffled = None
        return replaced

    def _is_column_vector(self, index: TokenIndex) -> bool:
        """Return whether an `[n, 1]` argument is one vector, not each prompt's value for the one entry in `dims`."""
        is_one_dim = index.dims is not None and len(resolve_dims(index.dims, index.shape[-1], index.site)) == 1
        return self.is_one_vector and not (is_one_dim and self.width == len(index.layout))

    def _has_vector_per_head(self, index: TokenIndex) -> bool:
        assert self.shape is not None
        if len(index.shape) == 1:
            # The heads are side by side, as at the input of the output projection.
            return self.width == index.shape[0] and index.dims is None
        is_head_count = self.shape[0] in (index.shape[0], index.selected_head_count)
        return len(self.shape) == 2 and is_head_count and self.shape[1] <= index.shape[1]


def restore_norm(edited: Float[Tensor, "row d"], original: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
    """Rescale each row of `edited` to the norm of that row of `original`. A zero row stays zero."""
    norm = edited.norm(dim=1, keepdim=True)
    return edited * (original.norm(dim=1, keepdim=True) / torch.where(norm > 0, norm, 1))


@get_digest_parts.register(Steer)
def _get_steer_digest_parts(steer: Steer) -> Any:
    # Stores of release 0.1.0 recorded neither the controls nor that a vector was given as [head, d_head].
    recorded = copy.copy(steer)
    recorded.shuffled = None
    recorded.shape = steer.shape if len(steer.shape or ()) > 2 else None
    return get_digest_parts.dispatch(object)(recorded)
