"""Replacing activations by zero or by their mean."""

import copy
from typing import Never

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.data.activation_tensor import get_provenance
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.token_hook import TokenIndex
from tl_probing.numerics.moments import compute_mean_and_scale
from tl_probing.numerics.rows import as_rows, as_tensor

_MAX_HEAD_COUNT = 256


class Ablate(Edit, kind="ablate"):
    """Replace activations by zeros, or by a mean.

    The mean comes from reference rows, never from the batch being edited, so a result does not depend on its batch.

    Args:
        *positional: Rejected, because `Ablate(direction)` would overwrite the activation with the direction.
        mean: `[row, d]` or `[row, head, d_head]` rows to average, such as `acts[site]`. Or a tensor that is already a
            mean: `[d]`, or `[head, d_head]` at a per-head site. By default zeros are written.

    Raises:
        TypeError: If an argument is positional, or `mean` is not numeric.
    """

    head_means: Float[Tensor, "head d_head"] | None = None
    varies_by_token = False

    def __init__(self, *positional: Never, mean: ArrayLike | None = None) -> None:
        if positional or isinstance(mean, str | bool):
            raise TypeError(
                "Ablate replaces the whole activation: Ablate() with zeros, and Ablate(mean=acts[site]) with the mean "
                "of those rows. It does not remove a direction."
            )
        self.value: Tensor | None = None
        if mean is None:
            return
        values = as_tensor(mean)
        self.value, _ = compute_mean_and_scale(as_rows(torch.atleast_2d(values).flatten(1)))
        self.width = len(self.value)
        self.provenance = get_provenance(mean)
        # Only the site's shape can distinguish per-head means from a few rows. Extracted rows have groups.
        if values.ndim == 2 and 1 < len(values) <= _MAX_HEAD_COUNT and getattr(mean, "groups", None) is None:
            self.head_means = values.detach().clone()

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        """Replace each row.

        Args:
            x: The `[row, d]` activations.

        Returns:
            Zeros or the mean, in the shape of `x`.
        """
        return torch.zeros_like(x) if self.value is None else self.value.repeat(len(x), 1)

    def for_place(self, place: TokenIndex) -> Edit:
        """Interpret a 2-D `mean` as per-head means if it matches the site's heads.

        Args:
            place: The tokens that the rows belong to.

        Returns:
            This edit, or a copy that writes the per-head means.
        """
        if self.head_means is None or place.shape[1:] != self.head_means.shape[1:]:
            return self
        if len(self.head_means) not in (place.shape[0], np.size(place.heads)):  # type: ignore[arg-type]
            return self
        per_head = copy.copy(self)
        per_head.value = self.head_means.flatten()
        per_head.width = self.head_means.numel()
        return per_head
