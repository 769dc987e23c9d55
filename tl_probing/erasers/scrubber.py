"""Erasers for several sites that act together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from tl_probing.artifacts.saveable import Saveable
from tl_probing.erasers.eraser import Eraser
from tl_probing.hooks.adapter import During
from tl_probing.hooks.token_hook import Hook
from tl_probing.lens.positions.selection import Position


@dataclass(eq=False, repr=False)
class Scrubber(Saveable, Mapping[str, Eraser], kind="scrubber"):
    """A mapping from sites to erasers, each of which was fitted with the earlier ones applied.

    Attributes:
        erasers: The eraser of each site, in the order in which the model reaches the sites.
    """

    erasers: dict[str, Eraser]

    def hooks(
        self,
        *,
        pos: Position,
        heads: int | Sequence[int] | None = None,
        during: During | None = None,
        transfer: bool = False,
    ) -> list[Hook]:
        """Build a hook for every eraser at its site.

        Args:
            pos: The tokens to edit, as for `Edit.at`.
            heads: At a per-head site, the heads to edit.
            during: In generation, edit the "prompt", the "new" tokens or "both".
            transfer: Allow a model other than the one that the erasers were fitted on.

        Returns:
            The `(name, function)` pairs that `run_with_hooks` and `hooks` take.
        """
        return [
            eraser.at(site, pos=pos, heads=heads, during=during, transfer=transfer) for site, eraser in self.items()
        ]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each site: site, method, rank, change, relative_change and converged."""
        attributes = ("method", "rank", "change", "relative_change", "converged")
        columns = {name: [getattr(eraser, name) for eraser in self.values()] for name in attributes}
        return pd.DataFrame({"site": list(self), **columns})

    def __getitem__(self, site: str) -> Eraser:
        return self.erasers[site]

    def __iter__(self) -> Iterator[str]:
        return iter(self.erasers)

    def __len__(self) -> int:
        return len(self.erasers)

    def __repr__(self) -> str:
        return self.table.to_string(index=False, float_format="{:.3f}".format)
