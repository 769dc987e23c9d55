"""Principal axes. No `[d, d]` matrix is allocated when there are fewer rows than dimensions."""

import numpy as np
import torch
from jaxtyping import Float
from scipy.sparse.linalg import svds
from torch import Tensor

from tl_probing.numerics.matmul import linear
from tl_probing.numerics.moments import CHUNK_ROWS, compute_gram

# With this many rows and dimensions for each axis, Lanczos iteration is faster than a full eigendecomposition.
_MIN_SIZE_PER_LANCZOS_AXIS = 256


def compute_principal_axes(centered: Float[Tensor, "row d"], count: int) -> Float[Tensor, "count d"]:
    """Compute the top `count` principal axes, by decreasing variance."""
    # ARPACK fails on a matrix of zeros.
    if centered.is_cpu and min(centered.shape) >= _MIN_SIZE_PER_LANCZOS_AXIS * count > 0 and centered.any():
        start = np.random.default_rng(0).normal(size=min(centered.shape))
        return torch.tensor(svds(centered.numpy(), count, v0=start)[2].copy(), dtype=centered.dtype).flip(0)
    is_wide = len(centered) < centered.shape[1]
    eigenvectors = torch.linalg.eigh(compute_gram((centered.T if is_wide else centered).split(CHUNK_ROWS)))[1].flip(1)[
        :, :count
    ]
    # Axes beyond the rank of the rows are rounding error. QR keeps them orthogonal to the others.
    return (torch.linalg.qr(centered.T @ eigenvectors)[0] if is_wide else eigenvectors).T.contiguous()


def decompose_covariance(centered: Float[Tensor, "row d"]) -> tuple[Float[Tensor, " axis"], Float[Tensor, "d axis"]]:
    """Compute the variances and orthonormal directions of all `min(row, d)` principal axes, by increasing variance."""
    n_rows, width = centered.shape
    if n_rows > width:
        eigenvalues, axes = torch.linalg.eigh(compute_gram(centered.split(CHUNK_ROWS)))
    else:
        # QR keeps the basis orthonormal where the rows' Gram matrix would lose the small directions.
        axes, triangle = torch.linalg.qr(centered.T)
        eigenvalues, rotation = torch.linalg.eigh(linear(triangle, triangle))
        for chunk in axes.split(CHUNK_ROWS):
            chunk.copy_(linear(chunk, rotation.T))
    return eigenvalues.clamp_min(0) / n_rows, axes


def estimate_top_axes(
    centered: Float[Tensor, "row d"], count: int
) -> tuple[Float[Tensor, " count"], Float[Tensor, "d count"]]:
    """Estimate the top `count` variances and axes, by one subspace iteration that starts from the first rows."""
    basis = torch.linalg.qr(linear(linear(centered[:count], centered), centered.T).T)[0]
    coordinates = linear(basis.T, centered)
    eigenvalues, rotation = torch.linalg.eigh(linear(coordinates, coordinates))
    return eigenvalues.clamp_min(0) / len(centered), basis @ rotation
