"""`TokenSequences`: the token activations of texts, read on demand so that they need not fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.artifacts.provenance import Provenance
from tl_probing.data.activation_tensor import get_provenance
from tl_probing.data.arguments import as_row_indices
from tl_probing.numerics.rows import as_rows

type RowIndices = Int[np.ndarray, " token"]

# The number of activation entries that are read at once: 32 MB in float32.
CHUNK_ENTRIES = 1 << 23


@dataclass(frozen=True, eq=False, repr=False)
class TokenSequences:
    """The input of a sequence probe: for each text, a `[token, d]` matrix. Index it like an array of texts.

    Attributes:
        read_rows: Returns the rows of the source at the given indices.
        row_order: The source's row indices, with each text's tokens adjacent and in order.
        starts: Each text's first index in `row_order`.
        lengths: Each text's token count.
        width: The size of a token's activation.
        device: The device on which tokens are returned.
        provenance: Where the tokens came from.
        groups: Each text's independent unit, if it is known.
    """

    read_rows: Callable[[RowIndices], Tensor]
    row_order: RowIndices
    starts: Int[np.ndarray, " text"]
    lengths: Int[np.ndarray, " text"]
    width: int
    device: torch.device
    provenance: Provenance = field(default_factory=dict)
    groups: Int[np.ndarray, " text"] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The text count and the width."""
        return len(self), self.width

    @property
    def chunk_size(self) -> int:
        """The number of tokens to read at once."""
        return max(1, CHUNK_ENTRIES // self.width)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Any) -> TokenSequences:
        texts = as_row_indices("index", index, len(self))
        groups = None if self.groups is None else self.groups[texts]
        return replace(self, starts=self.starts[texts], lengths=self.lengths[texts], groups=groups)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"Expected a [row, d] matrix, got {self!r}. Only a sequence probe such as tlp.AttentionProbe takes these, "
            "in its own methods, in probe_sweep and in Monitor.fit. Otherwise extract with pool= for one row per text."
        )

    def to(self, device: str | torch.device) -> TokenSequences:
        """Set the device to which tokens are copied as they are read.

        Args:
            device: The new device.

        Returns:
            A copy that shares its source.
        """
        return replace(self, device=torch.device(device))

    def get_text_indices(self) -> Int[np.ndarray, " token"]:
        """Locate the tokens in the texts.

        Returns:
            The index of each token's text.
        """
        return np.repeat(np.arange(len(self)), self.lengths)

    def get_row_indices(self) -> RowIndices:
        """Locate the tokens in the source.

        Returns:
            The index of each token's row.
        """
        offsets = self.starts - (self.lengths.cumsum() - self.lengths)
        return self.row_order[np.arange(self.lengths.sum()) + offsets.repeat(self.lengths)]

    def read(self, tokens: Int[np.ndarray, " token"] | slice = slice(None)) -> Float[Tensor, "token d"]:
        """Read tokens from the source.

        Args:
            tokens: Indices into the concatenated tokens of all texts. By default, all.

        Returns:
            A finite float32 or float64 copy of their activations.
        """
        return as_rows(self.read_rows(self.get_row_indices()[tokens]).to(self.device))

    def iterate_chunks(self) -> Iterator[TokenSequences]:
        """Divide the texts into chunks that are small enough to read at once.

        Yields:
            Consecutive runs of whole texts.
        """
        chunk = (self.lengths.cumsum() - self.lengths) // self.chunk_size
        return (self[texts] for texts in np.split(np.arange(len(self)), np.flatnonzero(np.diff(chunk)) + 1))

    def sample_tokens(self, max_count: int, seed: int) -> Int[np.ndarray, " token"]:
        """Sample tokens so that every text has one before any has two.

        Args:
            max_count: The largest number of tokens to return.
            seed: The random seed.

        Returns:
            Sorted indices into the concatenated tokens of all texts.
        """
        text = self.get_text_indices()
        random_keys = np.random.default_rng(seed).random(len(text))
        rank_in_text = np.empty(len(text))
        rank_in_text[np.lexsort((random_keys, text))] = np.arange(len(text)) - np.searchsorted(text, text)
        return np.sort(np.lexsort((random_keys, rank_in_text))[:max_count])

    def __repr__(self) -> str:
        return f"TokenSequences({len(self):,} texts, {self.lengths.sum():,} tokens of width {self.width})"


def as_sequences(X: Any) -> TokenSequences:
    """Convert a list of `[token, d]` matrices, or a `[text, token, d]` array without padding."""
    if isinstance(X, TokenSequences):
        return X
    is_list = isinstance(X, Sequence) and len(X) > 0 and all(np.ndim(matrix) == 2 for matrix in X)
    if not is_list and getattr(X, "ndim", None) != 3:
        shape = f" of shape {tuple(X.shape)}" if hasattr(X, "shape") else ""
        raise TypeError(
            f"A sequence probe takes the tokens of each text, got a {type(X).__name__}{shape}. Pass "
            "tlp.group_by_text(acts)[site] or a list of [token, d] matrices, or use probe_sweep or Monitor.fit."
        )
    matrices = list(map(as_rows, X))
    if len(widths := {matrix.shape[1] for matrix in matrices}) > 1:
        raise ValueError(f"The tokens of all texts must have one width, got {sorted(widths)}.")
    rows = torch.cat(matrices)
    lengths = np.array(list(map(len, matrices)))
    starts = lengths.cumsum() - lengths
    provenance = get_provenance(X[0] if is_list else X)
    return TokenSequences(
        rows.__getitem__, np.arange(len(rows)), starts, lengths, rows.shape[1], rows.device, provenance
    )
