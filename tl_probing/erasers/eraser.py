"""The low-rank affine edit that every erasure method returns."""

from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from tl_probing.artifacts.provenance import Provenance, require_same_site
from tl_probing.data.activation_tensor import get_provenance
from tl_probing.hooks.edit import Edit
from tl_probing.numerics.matmul import linear
from tl_probing.numerics.moments import get_widest_float
from tl_probing.numerics.rows import as_tensor


class Eraser(Edit, kind="eraser"):
    """The edit `x - (x - mean) @ reads @ writes.T`. It needs no labels, and costs O(d * rank) per row.

    Args:
        mean: The `[d]` mean of the training rows, which is a fixed point.
        reads: The `[d, rank]` or `[d]` directions along which the concept is measured.
        writes: The directions along which a row is moved, with the shape of `reads`.
        method: The name of the erasure method, for display.
        provenance: The `provenance` of the training rows, such as `acts[site].provenance`. With it, other models and
            sites are rejected. Defaults to the provenance that `mean` carries, if any.

    Attributes:
        change: The root mean square distance by which the training rows move, or None if it was not recorded.
        relative_change: `change` divided by the root mean square distance of those rows from `mean`.
        rounds: For INLP, each round's rank, and the dev accuracy of a probe after that rank is removed.
        converged: False if INLP stopped while a probe still exceeded the majority baseline.

    Raises:
        ValueError: If the shapes are inconsistent, a value is not finite, or the rank is not less than `d`.
    """

    change: float | None = None
    relative_change: float | None = None
    rounds: pd.DataFrame | None = None
    converged: bool = True

    def __init__(
        self,
        mean: Float[Tensor, " d"],
        reads: Float[Tensor, "d rank"],
        writes: Float[Tensor, "d rank"],
        method: str = "custom",
        provenance: Provenance | None = None,
    ) -> None:
        self.provenance = get_provenance(mean) if provenance is None else provenance
        self.mean = _as_mean(mean)
        self.width = len(self.mean)
        self.reads = _as_directions("reads", reads, self.mean).to(self.mean).contiguous()
        self.writes = _as_directions("writes", writes, self.mean).to(self.mean).contiguous()
        if self.reads.shape != self.writes.shape:
            raise ValueError(f"reads and writes must have the same rank, got {self.rank} and {self.writes.shape[1]}.")
        self.method = method

    @classmethod
    def orthogonal(
        cls,
        mean: Float[Tensor, " d"],
        directions: Float[Tensor, "d rank"],
        method: str = "custom",
        provenance: Provenance | None = None,
    ) -> Eraser:
        """Build the orthogonal projection that removes the span of `directions`.

        Args:
            mean: The `[d]` mean of the training rows, which is a fixed point.
            directions: `[d, rank]` linearly independent columns of any length, or one `[d]` vector.
            method: The name of the erasure method, for display.
            provenance: As for the constructor.

        Returns:
            An eraser whose `reads` and `writes` are an orthonormal basis of that span.

        Raises:
            ValueError: If the shapes are inconsistent, or the columns are zero, dependent or span all dimensions.
        """
        directions = _as_directions("directions", directions, _as_mean(mean))
        basis = _orthonormalize(directions)
        # QR would replace a dependent column by an arbitrary direction, which would then be erased.
        # The test is independent of the scales of the columns and of the dimensions.
        scaled = F.normalize(F.normalize(directions.to(basis), dim=0, eps=1e-30), dim=1, eps=1e-30)
        rank = int(torch.linalg.matrix_rank(scaled.cpu(), rtol=torch.finfo(directions.dtype).eps ** 0.75))
        if rank < directions.shape[1]:
            raise ValueError(f"directions must be linearly independent, got rank {rank} with {basis.shape[1]} columns.")
        return cls(mean, basis, basis, method, provenance)

    @property
    def rank(self) -> int:
        """The number of dimensions that are removed."""
        return self.reads.shape[1]

    @property
    def basis(self) -> Float[Tensor, "d rank"]:
        """An orthonormal basis of the subspace in which rows move."""
        return _orthonormalize(self.writes).to(self.writes.dtype)

    def __call__(self, x: Any, *, transfer: bool = False) -> Any:
        """Erase a `[..., d]` tensor or array. Rows of another model or site need `transfer=True`."""
        if not transfer:
            require_same_site(self.provenance, get_provenance(x), self)
        return super().__call__(x, transfer=transfer)

    def apply(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "row d"]:
        return torch.addmm(x, (x - self.mean) @ self.reads, self.writes.T, alpha=-1)

    def record_change(self, mean_square: float, total_variance: float) -> None:
        """Set `change` and `relative_change`.

        Args:
            mean_square: The mean squared distance by which the training rows move.
            total_variance: The mean squared distance of those rows from `mean`.
        """
        self.change = max(mean_square, 0.0) ** 0.5
        self.relative_change = self.change / total_variance**0.5 if total_variance else 0.0

    def __repr__(self) -> str:
        status = "" if self.converged else ", never reached the majority rate"
        return f"Eraser({self.method}, rank {self.rank} of {self.width}{status})"


@torch.no_grad()
def record_change_of_rows(eraser: Eraser, rows: Float[Tensor, "row d"]) -> Eraser:
    """Record on `eraser` how far it moves `rows`, and return it."""
    # With writes = Q R, a row moves by the norm of its coordinates times R.T.
    triangle = torch.linalg.qr(eraser.writes.to(rows)).R
    changes = linear(rows - eraser.mean.to(rows), triangle @ eraser.reads.to(rows).T)
    total_variance = (rows - rows.mean(0)).norm(dim=1).square().mean()
    eraser.record_change(float(changes.norm(dim=1).square().mean()), float(total_variance))
    return eraser


def require_rank_below_width(rank: int, width: int) -> None:
    if rank >= width:
        raise ValueError(
            f"This concept spans all {width} dimensions, so erasing it would erase everything. "
            "Use fewer classes, or wider activations."
        )


def _as_mean(mean: Float[Tensor, " d"]) -> Float[Tensor, " d"]:
    mean = as_tensor(mean)
    if mean.ndim != 1:
        raise ValueError(f"mean must have shape [d], got {list(mean.shape)}.")
    if not mean.isfinite().all():
        raise ValueError("mean contains NaN or infinity.")
    return mean


def _as_directions(name: str, directions: Tensor, mean: Float[Tensor, " d"]) -> Float[Tensor, "d rank"]:
    directions = as_tensor(directions)
    if directions.ndim not in (1, 2) or len(directions) != len(mean):
        raise ValueError(f"{name} must have shape [{len(mean)}, rank] or [{len(mean)}], got {list(directions.shape)}.")
    if not directions.isfinite().all():
        raise ValueError(f"{name} contains NaN or infinity.")
    directions = directions[:, None] if directions.ndim == 1 else directions
    require_rank_below_width(directions.shape[1], len(mean))
    return directions


def _orthonormalize(directions: Float[Tensor, "d rank"]) -> Float[Tensor, "d rank"]:
    return torch.linalg.qr(directions.to(get_widest_float(directions.device))).Q
