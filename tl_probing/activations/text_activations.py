"""Token activations viewed with one row for each text, as sequence probes take them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy.typing import ArrayLike

from tl_probing.activations.activations import Activations
from tl_probing.activations.concatenation import find_repeated_rows
from tl_probing.activations.settings import ExtractionSettings
from tl_probing.activations.sharded_matrices import ShardedMatrices
from tl_probing.data.activation_tensor import unwrap_tensor
from tl_probing.data.arguments import as_row_indices
from tl_probing.lens.hook_points.sites import Sites
from tl_probing.probes.sequence.sequences import TokenSequences


@dataclass(eq=False, repr=False)
class TextActivations(Activations):
    """The output of `group_by_text`. `acts[site]` is the `TokenSequences` of the texts in `acts.rows`.

    Attributes:
        tokens: The activations with a row for each token.
    """

    tokens: Activations = field(kw_only=True)

    def __getitem__(self, site: str) -> TokenSequences:  # type: ignore[override]
        self._require_site(site)
        sequences: Any = self.tensors[site]
        return replace(sequences, groups=self.independent_groups())

    def select(self, rows: ArrayLike | slice) -> TextActivations:
        indices = as_row_indices("rows", rows, len(self))
        tensors = {site: sequences[indices] for site, sequences in self.tensors.items()}
        return replace(self, tensors=tensors, rows=self.rows.iloc[indices].reset_index(drop=True))

    def select_sites(self, sites: Sites) -> TextActivations:
        return self.replace_tokens(self.tokens.select_sites(sites))

    def replace_tokens(self, tokens: Activations) -> TextActivations:
        """Return the same texts with other activations of the same token rows, such as another model's."""
        indices = np.unique(tokens.rows["example"]).searchsorted(self.rows["example"])
        return replace(group_by_text(tokens, ()).select(indices), rows=self.rows)

    def get_token_indices(self) -> Int[np.ndarray, " token"]:
        """Return the indices in `tokens` of these texts' tokens."""
        return np.flatnonzero(self.tokens.rows["example"].isin(self.rows["example"]))

    def save(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("Activations that are grouped by text cannot be saved. Save their `tokens`.")


def group_by_text(acts: Activations, labels: Sequence[Hashable] = ("label",)) -> TextActivations:
    """View token or word rows with one row for each text. No activations are copied, and a store stays on disk.

    Args:
        acts: Activations with several rows for a text, as from `pos="all"`, and the same label in all of them.
        labels: The label columns, which must be constant within each text.

    Returns:
        Activations whose `[site]` is the input of a sequence probe. Their `rows` have the columns that are constant
        within each text, with the whole text as `text` and its last token's `position`.

    Raises:
        TypeError: If `acts` is not `Activations`.
        ValueError: If `acts` already has one row for each text, or a text has a repeated row, or several labels
            or groups.
    """
    if isinstance(acts, TextActivations):
        return acts
    if not isinstance(acts, Activations):
        raise TypeError(f"acts must be Activations from tlp.extract, got {type(acts).__name__}.")
    unit = ExtractionSettings.from_provenance(acts.provenance).unit
    if unit == "text":
        raise ValueError(
            "A sequence probe reads every token of a text, but these activations have one row for each text. "
            'Extract them with pos="all" or a selector such as tlp.Role("assistant"), and without pool.'
        )
    if len(repeated := np.flatnonzero(find_repeated_rows(acts.rows, unit))):
        example, position = (acts.rows[column].iloc[repeated[0]] for column in ("example", "position"))
        raise ValueError(
            f"A sequence probe reads each {unit} of a text once, but acts repeats position {position} of example "
            f"{example}. To repeat whole texts, concatenate their rows with Activations.concatenate."
        )
    varying_columns = find_varying_columns(acts.rows)
    for column in (*labels, "group"):
        if column in varying_columns:
            raise ValueError(f"A sequence probe requires one {column!r} for each text, but a text has several.")
    tensors: Any = {site: build_sequences(acts, site) for site in acts.sites}
    sequences = tensors[acts.sites[0]]
    rows = acts.rows.iloc[sequences.row_order[sequences.lengths.cumsum() - 1]].reset_index(drop=True)
    rows = rows.drop(columns=list(varying_columns - {"position", "text", "label"}))
    rows = rows.assign(label=None) if "label" in varying_columns else rows
    rows["text"] = [acts.texts[example] for example in rows["example"]]
    provenance = acts.provenance | {"extraction": acts.provenance["extraction"] | {"unit": "text"}}
    return TextActivations(tensors, rows, acts.texts, acts.n_heads, provenance, acts.token_ids, tokens=acts)


def find_varying_columns(rows: pd.DataFrame) -> set[str]:
    """Return the columns that have several values within some text."""
    _, first_rows, example_codes = np.unique(rows["example"], return_index=True, return_inverse=True)
    # An object column may hold unhashable values, such as lists.
    codes = {
        name: pd.factorize(values.astype(str) if values.dtype.kind == "O" else values)[0]
        for name, values in rows.items()
    }
    return {name for name, values in codes.items() if (values != values[first_rows][example_codes]).any()}


def build_sequences(acts: Activations, site: str, index: Int[np.ndarray, " row"] | None = None) -> TokenSequences:
    """Arrange the rows `index` of `acts`, by default all, by example and position."""
    acts._require_site(site)
    index = np.arange(len(acts)) if index is None else index
    examples, positions = (acts.rows[column].to_numpy()[index] for column in ("example", "position"))
    lengths = np.unique(examples, return_counts=True)[1]
    tensors: Mapping[str, Any] = acts.tensors
    read_rows = (
        tensors.make_reader(site) if isinstance(tensors, ShardedMatrices) else unwrap_tensor(tensors[site]).__getitem__
    )
    first_row = read_rows(index[:1].copy())
    return TokenSequences(
        read_rows=read_rows,
        row_order=index[np.lexsort((positions, examples))],
        starts=lengths.cumsum() - lengths,
        lengths=lengths,
        width=first_row.shape[1],
        device=first_row.device,
        provenance=acts.provenance | {"site": site},
    )
