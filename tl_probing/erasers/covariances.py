"""The sufficient statistics of LEACE and mean projection, accumulated in one pass over batches."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.artifacts.provenance import Provenance
from tl_probing.data.activation_tensor import get_provenance
from tl_probing.erasers.concepts import (
    ConceptEncoder,
    Continuous,
    Labels,
    describe_continuous,
    make_constant_labels_error,
)
from tl_probing.erasers.eraser import Eraser
from tl_probing.numerics.moments import CHUNK_ROWS, add_upper_gram, get_widest_float
from tl_probing.numerics.rows import as_rows
from tl_probing.probes.estimator import require_common_origin

type Batches = Iterable[tuple[ArrayLike, Labels]]

# Correlations below this are float32 rounding error.
MIN_CORRELATION = 1e-5


class Covariances:
    """Running sums of squares and products of rows and their concept. Their size is at most `width ** 2`.

    While there are fewer rows than dimensions, the centered rows are stored instead of their `[d, d]` Gram matrix.
    """

    def __init__(self, like: Float[Tensor, "row d"], provenance: Provenance) -> None:
        self.row_count = 0
        self.width = like.shape[1]
        self.dtype = like.dtype
        self.provenance = provenance
        self._mean = like.new_zeros(self.width, dtype=get_widest_float(like.device))
        self._upper_squares: Tensor | None = None
        self._row_chunks: list[Tensor] = []
        self._concept_chunks: list[Tensor] = []
        self._concept_mean = self._mean.new_zeros(0)
        self._concept_squares = self._mean.new_zeros(0, 0)
        self._products = self._mean.new_zeros(0, self.width)

    @classmethod
    def from_data(cls, x: ArrayLike | Batches, labels: Labels | None, continuous: Continuous) -> Covariances:
        """Accumulate rows and their labels or, if `labels` is None, an iterable of `(rows, labels)` batches."""
        covariances = None
        batches: Iterable[tuple[Any, Labels]] = _iterate_batches(x) if labels is None else [(x, labels)]
        for batch, batch_labels in batches:
            rows = as_rows(batch)
            if covariances is None:
                covariances = cls(rows, get_provenance(batch))
                encoder = ConceptEncoder(rows.shape[1], continuous)
            covariances._validate_batch(rows, get_provenance(batch))
            covariances._add_batch(rows, encoder(batch_labels, len(rows)))
        if covariances is None:
            raise ValueError("There are no batches. A generator can be read only once.")
        encoder.validate_classes()
        if covariances._upper_squares is not None:
            covariances._upper_squares.triu_()
        if not covariances._sums_of_squares.isfinite().all():
            raise ValueError("The activations' covariance overflowed. Rescale them, or pass them in float64.")
        covariances.provenance["fit"] = {"rows": covariances.row_count, "continuous": describe_continuous(continuous)}
        return covariances

    @property
    def is_in_row_space(self) -> bool:
        """Whether there are fewer rows than dimensions, so that no `[d, d]` matrix exists."""
        return self._upper_squares is None

    @cached_property
    def _sums_of_squares(self) -> Float[Tensor, " d"]:
        if self._upper_squares is not None:
            return self._upper_squares.diagonal()
        return sum((chunk.square().sum(0) for chunk in self._row_chunks), torch.zeros_like(self._mean))

    @property
    def mean(self) -> Float[Tensor, " d"]:
        return self._mean.to(self.dtype)

    @property
    def scale(self) -> Float[Tensor, " d"]:
        """Each dimension's standard deviation, or 1 where it is constant."""
        scale = (self._sums_of_squares / self.row_count).sqrt()
        return scale.where(scale > 4 * torch.finfo(self.dtype).eps * self._mean.abs(), 1.0)

    def compute_correlation_diagonal(self) -> Float[Tensor, " d"]:
        """Return 1 for each dimension, or about 0 where it is constant."""
        return self._sums_of_squares / self.row_count / self.scale.square()

    def compute_upper_correlation(self) -> Float[Tensor, "d d"]:
        """Return the upper triangle of the correlation matrix, as a new tensor. Not available in the row space."""
        assert self._upper_squares is not None
        inverse = self._compute_inverse_norms()
        return self._upper_squares.to(self.dtype, copy=True).mul_(inverse).mul_(inverse[:, None])

    def factor_correlations(self) -> tuple[Float[Tensor, "row d"], Float[Tensor, "row k"]]:
        """In the row space, return `x` and `z` such that `x.T @ x` is the correlation and `x.T @ z` the concept's."""
        column_count = len(self._concept_mean)
        concept = torch.cat([F.pad(chunk, (0, column_count - chunk.shape[1])) for chunk in self._concept_chunks])
        is_varying, whitening = self._compute_concept_whitening()
        whitened = concept[:, is_varying] @ whitening / self.row_count**0.5
        return torch.cat(self._row_chunks).mul_(self._compute_inverse_norms()), whitened.to(self.dtype)

    def compute_concept_correlation(self) -> Float[Tensor, "d k"]:
        """Compute each dimension's correlation with whitened columns that span the concept."""
        is_varying, whitening = self._compute_concept_whitening()
        return (self._products[is_varying] / self.row_count / self.scale).T @ whitening

    def _compute_inverse_norms(self) -> Float[Tensor, " d"]:
        return (self.scale * self.row_count**0.5).reciprocal().to(self.dtype)

    def _compute_concept_whitening(self) -> tuple[Bool[Tensor, " column"], Float[Tensor, "varying k"]]:
        """Return a mask of the non-constant concept columns, and the matrix that whitens them."""
        precision = torch.finfo(self._mean.dtype).eps ** 0.75
        std = (self._concept_squares.diagonal() / self.row_count).sqrt()
        is_varying = std > precision * self._concept_mean.abs()
        if not is_varying.any():
            raise make_constant_labels_error()
        std = std[is_varying]
        correlation = self._concept_squares[is_varying][:, is_varying] / self.row_count / std / std[:, None]
        # A concept's last class, and any concept that the others imply, add no column.
        variances, axes = torch.linalg.eigh(correlation)
        return is_varying, (axes * variances.rsqrt())[:, variances > precision] / std[:, None]

    def record_change(self, eraser: Eraser) -> Eraser:
        """Record on `eraser` how far it moves these rows, and return it."""
        reads, writes = (tensor.to(self._mean.dtype) for tensor in (eraser.reads, eraser.writes))
        diagonal = self._sums_of_squares
        if self._upper_squares is None:
            projected = torch.cat([chunk @ eraser.reads for chunk in self._row_chunks]).to(reads.dtype)
            half = projected.T @ projected / 2
        else:
            half = reads.T @ (self._upper_squares @ reads - diagonal[:, None] * reads / 2)
        total_squared_change = 2 * (half * (writes.T @ writes)).sum()
        eraser.record_change(float(total_squared_change) / self.row_count, float(diagonal.sum()) / self.row_count)
        return eraser

    def _validate_batch(self, rows: Tensor, provenance: Provenance) -> None:
        if rows.shape[1] != self.width:
            raise ValueError(f"The first batch has width {self.width}, but a later one has {rows.shape[1]}.")
        require_common_origin(self.provenance, provenance, "An eraser's batches")

    def _add_batch(self, rows: Float[Tensor, "row d"], concept: Float[Tensor, "row k"]) -> None:
        # A class that is new here was zero in every earlier row.
        new_column_count = concept.shape[1] - len(self._concept_mean)
        self._concept_mean = F.pad(self._concept_mean, (0, new_column_count))
        self._concept_squares = F.pad(self._concept_squares, (0, new_column_count, 0, new_column_count))
        self._products = F.pad(self._products, (0, 0, 0, new_column_count))
        if self._upper_squares is None and self.row_count + len(rows) >= self.width:
            self._upper_squares = self._mean.new_zeros(self.width, self.width)
            if self._row_chunks:
                add_upper_gram(self._upper_squares, torch.cat(self._row_chunks))
            self._row_chunks, self._concept_chunks = [], []
        for row_chunk, concept_chunk in zip(rows.split(CHUNK_ROWS), concept.split(CHUNK_ROWS), strict=True):
            x, z = self._update_mean(row_chunk, self._mean), self._update_mean(concept_chunk, self._concept_mean)
            # Only the products with the concept decide whether an erasure is complete, so only they use float64.
            if self._upper_squares is None:
                self._row_chunks.append(x.to(self.dtype))
                self._concept_chunks.append(z)
            else:
                add_upper_gram(self._upper_squares, x.to(self.dtype))
            self._products.addmm_(z.T, x)
            self._concept_squares.addmm_(z.T, z)
            self.row_count += len(x)

    def _update_mean(self, chunk: Float[Tensor, "row n"], mean: Float[Tensor, " n"]) -> Float[Tensor, "row n"]:
        """Update `mean` in place, and return rows whose Gram matrix is the chunk's addition to the centered sums."""
        chunk = chunk.to(mean, copy=True)
        chunk_mean = chunk.mean(0)
        previous_fraction = self.row_count / (self.row_count + len(chunk))
        mean_difference = chunk_mean - mean
        mean += mean_difference * (1 - previous_fraction)
        return chunk.sub_(chunk_mean - mean_difference * previous_fraction**0.5)


def _iterate_batches(batches: object) -> Iterator[tuple[Any, Labels]]:
    remedy = "Pass rows and their labels, or an iterable of (rows, labels) pairs"
    if isinstance(batches, Tensor | np.ndarray | pd.DataFrame) or not isinstance(batches, Iterable):
        raise TypeError(f"There are no labels. {remedy}.")
    for batch in batches:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise TypeError(f"{remedy}, got an item of type {type(batch).__name__}.")
        if len(batch[0]):
            yield batch[0], batch[1]
