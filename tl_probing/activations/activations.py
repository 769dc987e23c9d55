"""Extracted activations: a matrix per site, and a table that describes the rows."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from tl_probing.activations.concatenation import (
    concatenate_matrices,
    concatenate_rows,
    concatenate_token_ids,
    find_text_sources,
    merge_provenance,
)
from tl_probing.activations.settings import ExtractionSettings
from tl_probing.activations.sharded_matrices import ShardedMatrices
from tl_probing.artifacts.provenance import Provenance
from tl_probing.artifacts.saveable import Saveable
from tl_probing.data.activation_tensor import attach_provenance
from tl_probing.data.arguments import as_integer, as_row_indices
from tl_probing.data.columns import find_column, normalize_text
from tl_probing.data.labels import as_array, require_no_missing
from tl_probing.data.row_groups import RowGroups, hash_values
from tl_probing.data.splits import merge_linked_groups
from tl_probing.lens.hook_points.sites import Sites, match_sites


@dataclass(eq=False, repr=False)
class Activations(Saveable, kind="activations"):
    """`acts[site]` is a `[row, d]` tensor, and `acts.rows` describes its rows.

    Activations in a store stay on disk: a site is read on each access and is not cached.

    Attributes:
        tensors: The matrix of each site. Prefer `acts[site]`, which attaches provenance and groups.
        rows: The columns example, position, text (the word, token or whole text), label and group.
        texts: The model's input text for each example.
        n_heads: For per-head sites, the number of heads concatenated in a row.
        provenance: The model, the data and every setting that affects the values.
        token_ids: If the input was token ids, its `[example, pos]` batch, with -1 for padding.
    """

    tensors: Mapping[str, Tensor]
    rows: pd.DataFrame
    texts: list[str]
    n_heads: dict[str, int]
    provenance: Provenance
    token_ids: Int[Tensor, "example pos"] | None = None

    @classmethod
    def concatenate(cls, parts: Iterable[Activations]) -> Activations:
        """Concatenate the rows of several extractions. Stored parts stay on disk if all parts are stored.

        Examples are renumbered, except that disjoint selections of one extraction share its examples. Named groups
        with equal values are one group, as are equal texts.

        Args:
            parts: Activations of one model, with the same sites and extraction options. `pos` may differ.

        Returns:
            The rows of all parts, in order. A column that a part lacks is missing in its rows.

        Raises:
            TypeError: If `parts` is not a sequence of `Activations`.
            ValueError: If `parts` is empty, or they differ in their model, sites, unit, pooling, heads, BOS or hooks.
        """
        parts = list(parts)
        if invalid := [part for part in parts if not isinstance(part, Activations)]:
            raise TypeError(f"parts must be a sequence of Activations, but contains a {type(invalid[0]).__name__}.")
        if not parts:
            raise ValueError("parts must contain at least one Activations.")
        provenance = merge_provenance([part.provenance for part in parts])
        unit = ExtractionSettings.from_provenance(provenance).unit
        source_indices = find_text_sources([part.texts for part in parts], [part.rows for part in parts], unit)
        sources = {index: parts[index] for index in source_indices}
        texts = [*part.texts for part in sources.values()]
        offsets = dict(zip(sources, np.cumsum([0, *(len(part.texts) for part in sources.values())]), strict=False))
        tables = [
            part.rows.assign(example=part.rows["example"] + offsets[index])
            for part, index in zip(parts, source_indices, strict=True)
        ]
        return cls(
            concatenate_matrices([part.tensors for part in parts]),
            concatenate_rows(tables, [part._has_custom_groups() for part in parts], texts),
            texts,
            parts[0].n_heads,
            provenance,
            concatenate_token_ids([part.token_ids for part in sources.values()]),
        )

    @property
    def sites(self) -> list[str]:
        """The site names, in extraction order."""
        return list(self.tensors)

    def __getitem__(self, site: str) -> Float[Tensor, "row d"]:
        self._require_site(site)
        return attach_provenance(self.tensors[site], self.provenance | {"site": site}, self._build_row_groups())

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.rows)

    def by_head(self, site: str) -> Float[Tensor, "row head d_head"]:
        """Split the rows of a per-head site by head.

        Args:
            site: One of `sites`.

        Returns:
            A `[row, head, d_head]` tensor.

        Raises:
            ValueError: If `site` is unknown or has no heads.
        """
        rows = self[site]
        if site not in self.n_heads:
            raise ValueError(f"{site} has no heads.")
        return rows.unflatten(1, (self.n_heads[site], -1))

    def batches(self, site: str, size: int = 8192) -> Iterator[tuple[Float[Tensor, "row d"], np.ndarray]]:
        """Iterate over a site's rows in order. With a store, only the current batch is in memory.

        Args:
            site: One of `sites`.
            size: The number of rows in a batch.

        Returns:
            An iterator over `(rows, labels)` pairs.

        Raises:
            ValueError: If `site` is unknown, or `size` is less than 1.
        """
        self._require_site(site)
        size = as_integer("size", size, 1)
        tensors = self.tensors
        provenance = self.provenance | {"site": site}
        parts = tensors.split(site, size) if isinstance(tensors, ShardedMatrices) else tensors[site].split(size)
        groups = self._build_row_groups()
        labels = as_array(self.rows["label"])
        spans = (slice(start, start + size) for start in range(0, len(self), size))
        return (
            (attach_provenance(rows, provenance, groups.take(span)), labels[span])
            for span, rows in zip(spans, parts, strict=False)
        )

    def select(self, rows: ArrayLike | slice) -> Activations:
        """Select rows, as in `acts.select(acts.rows["label"] != "X")`.

        Args:
            rows: A boolean or 0/1 mask, a slice, or row indices.

        Returns:
            The selected rows at every site.

        Raises:
            TypeError: If `rows` is none of these.
            ValueError: If an index is out of range.
        """
        row_indices = as_row_indices("rows", rows, len(self))
        if isinstance(self.tensors, ShardedMatrices):
            tensors: Mapping[str, Tensor] = self.tensors.select(row_indices)
        else:
            tensors = {site: tensor[row_indices] for site, tensor in self.tensors.items()}
        table = self.rows.iloc[row_indices].reset_index(drop=True)
        return replace(self, tensors=tensors, rows=table)

    def select_label(self, column: Hashable) -> Activations:
        """Make a column the label, for the functions that read the column `label`.

        Args:
            column: A column of `rows`, such as a key of the `labels` of `extract`.

        Returns:
            The rows that have a value in `column`, with that value as their label.

        Raises:
            ValueError: If there is no such column.
        """
        column = find_column(column, self.rows.columns)
        provenance = self.provenance | {"data": self.provenance["data"] | {"label": column}}
        is_labeled = self.rows[column].notna()
        acts = self if is_labeled.all() else self.select(is_labeled)
        return replace(acts, rows=acts.rows.assign(label=as_array(acts.rows[column])), provenance=provenance)

    def select_sites(self, sites: Sites) -> Activations:
        """Select sites.

        Args:
            sites: A name, a pattern with `*`, or a list of them.

        Returns:
            The same rows at the matching sites.

        Raises:
            ValueError: If a name or a pattern matches no site.
        """
        names = match_sites(sites, self.sites)
        tensors: Mapping[str, Tensor]
        if isinstance(self.tensors, ShardedMatrices):
            tensors = replace(self.tensors, sites=names)
        else:
            tensors = {site: self.tensors[site] for site in names}
        return replace(
            self, tensors=tensors, n_heads={site: self.n_heads[site] for site in names if site in self.n_heads}
        )

    def text_of_rows(self) -> np.ndarray:
        """Get each row's full text, with case, spacing and Unicode form normalized so that near-duplicates are equal.

        Returns:
            A `[row]` array of strings.
        """
        example_codes, examples = pd.factorize(self.rows["example"])
        return np.array(self._get_normalized_texts(examples), dtype=object)[example_codes]

    def independent_groups(self) -> Int[np.ndarray, " row"]:
        """Get the units for splits and intervals. Rows that share a group or a text are one unit.

        Returns:
            A `[row]` array of unit indices.
        """
        return self._build_row_groups().codes

    def _build_row_groups(self) -> RowGroups:
        require_no_missing(self.rows["group"], "group")
        example_codes, examples = pd.factorize(self.rows["example"])
        group_codes, names = pd.factorize(self.rows["group"])
        keys = [hash_values(self._get_normalized_texts(examples))[example_codes]]
        if self._has_custom_groups():
            keys.append(hash_values(names.tolist())[group_codes])
        # Only the first of consecutive rows with the same example and group needs to be linked.
        is_first = (np.diff(example_codes, prepend=-1) != 0) | (np.diff(group_codes, prepend=-1) != 0)
        codes = merge_linked_groups(group_codes[is_first], keys[0][is_first])
        return RowGroups(codes[is_first.cumsum() - 1], np.stack(keys, axis=1))

    def _get_normalized_texts(self, examples: pd.Index) -> list[str]:
        texts = [self.texts[example] for example in examples.tolist()]
        cache = self._normalized_text_cache
        cache |= {text: normalize_text(text) for text in texts if text not in cache}
        return [cache[text] for text in texts]

    @cached_property
    def _normalized_text_cache(self) -> dict[str, str]:
        """Every `acts[site]` needs the normalized texts. The keys are the texts, so an entry is never stale."""
        return {}

    def _has_custom_groups(self) -> bool:
        """Return False for default groups: they are example indices, which are not comparable between data sets."""
        is_named = bool(self.provenance.get("data", {}).get("group"))
        return is_named or not np.array_equal(self.rows["group"], self.rows["example"])

    def _require_site(self, site: str) -> None:
        if not isinstance(site, str):
            raise TypeError(
                f"site must be a name such as {self.sites[0]!r}, got {type(site).__name__}. For rows, use acts.select."
            )
        if site not in self.tensors:
            matches = match_sites(site, self.sites)
            raise ValueError(f"{site!r} is a pattern. Pass one site, such as {matches[0]!r}.")

    def __repr__(self) -> str:
        sites = self.sites[0] if len(self.sites) == 1 else f"{len(self.sites)} sites"
        unit = ExtractionSettings.from_provenance(self.provenance).unit
        return f"Activations({len(self):,} {unit} rows, {sites}, from {self.provenance['model']['name']})"
