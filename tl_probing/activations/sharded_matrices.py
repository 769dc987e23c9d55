"""Activation matrices that are read from shards on demand."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.artifacts.saveable import Saveable
from tl_probing.artifacts.shard import Shard

# The name of the tensor that holds a shard's row indices in the full matrix.
ROW_INDICES_KEY = "rows"


@dataclass(eq=False, repr=False)
class ShardedMatrices(Saveable, Mapping[str, Tensor], kind="stored matrices"):
    """A matrix for each site, assembled from the shards on each access and never cached.

    Attributes:
        sizes: The row count of each shard.
        offsets: Each row's index in the concatenation of the shards.
    """

    sites: list[str]
    shards: list[Shard]
    sizes: list[int]
    offsets: Int[Tensor, " row"]
    device: str | torch.device = "cpu"

    @classmethod
    def from_shards(cls, sites: Sequence[str], shards: list[Shard], row_count: int) -> ShardedMatrices:
        shard_rows = [shard.read(ROW_INDICES_KEY).clone() for shard in shards]
        rows, offsets = torch.cat(shard_rows).sort()
        if not torch.equal(rows, torch.arange(row_count)):
            raise ValueError(
                f"The shards in {shards[0].file.parent} do not hold each row once. A shard may have been moved."
            )
        return cls(list(sites), shards, list(map(len, shard_rows)), offsets)

    def __getitem__(self, site: str) -> Float[Tensor, "row d"]:
        if site not in self:
            raise KeyError(site)
        return self._gather_rows(site, self.offsets, set())

    def __contains__(self, site: object) -> bool:
        return site in self.sites

    def __iter__(self) -> Iterator[str]:
        return iter(self.sites)

    def __len__(self) -> int:
        return len(self.sites)

    def split(self, site: str, size: int) -> Iterator[Float[Tensor, "row d"]]:
        verified: set[Shard] = set()
        return (self._gather_rows(site, offsets, verified) for offsets in self.offsets.split(size))

    def make_reader(self, site: str) -> Callable[[Int[np.ndarray, " selected"]], Float[Tensor, "selected d"]]:
        """Return a function that reads any rows, and verifies each shard only the first time."""
        verified: set[Shard] = set()
        return lambda rows: self._gather_rows(site, self.offsets[rows], verified)

    def select(self, rows: Int[np.ndarray, " selected"]) -> ShardedMatrices:
        return replace(self, offsets=self.offsets[rows])

    def _gather_rows(self, site: str, offsets: Int[Tensor, " row"], verified: set[Shard]) -> Float[Tensor, "row d"]:
        template = self.shards[0].read(site, check=self.shards[0] not in verified)
        verified.add(self.shards[0])
        matrix = template.new_empty(len(offsets), template.shape[1], device=self.device)
        for shard, rows, local_rows in self._group_by_shard(offsets):
            if len(rows):
                matrix[rows] = shard.read(site, check=shard not in verified)[local_rows].to(self.device)
                verified.add(shard)
        return matrix

    def _group_by_shard(self, offsets: Int[Tensor, " row"]) -> Iterator[tuple[Shard, Tensor, Tensor]]:
        """Yield each shard, the indices of the `offsets` that fall in it, and their row indices within the shard."""
        starts = torch.tensor([0, *self.sizes]).cumsum(0)
        sorted_offsets, rows = offsets.sort()
        bounds = torch.searchsorted(sorted_offsets, starts).tolist()
        for shard, start, low, high in zip(self.shards, starts.tolist(), bounds, bounds[1:], strict=False):
            yield shard, rows[low:high], sorted_offsets[low:high] - start

    def _get_saved_attributes(self) -> dict[str, Any]:
        """Return the attributes of a copy that holds only the selected rows."""
        unique_offsets, offsets = self.offsets.unique(return_inverse=True)
        selections = [(shard, local_rows) for shard, _, local_rows in self._group_by_shard(unique_offsets)]
        shards = [replace(shard, row_indices=local_rows) for shard, local_rows in selections]
        sizes = [len(local_rows) for _, local_rows in selections]
        return {"sites": self.sites, "shards": shards, "sizes": sizes, "offsets": offsets}
