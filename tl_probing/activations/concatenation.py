"""Concatenating the matrices, row tables and provenance of several extractions."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from tl_probing.activations.settings import ExtractionSettings
from tl_probing.activations.sharded_matrices import ShardedMatrices
from tl_probing.artifacts.model_identity import describe_difference
from tl_probing.artifacts.provenance import Provenance
from tl_probing.data.columns import normalize_text
from tl_probing.data.examples import Unit

# These options determine what a row represents.
_REQUIRED_EQUAL_OPTIONS = ("unit", "pool", "heads", "bos", "user_hooks")
# The columns that identify a row. Several words can share a token, and the words of a contraction share a span.
_KEY_COLUMNS = {"text": ["example"], "token": ["example", "position"], "word": ["example", "position", "start", "text"]}


def concatenate_matrices(parts: Sequence[Mapping[str, Tensor]]) -> Mapping[str, Tensor]:
    """Concatenate each site's rows. If all parts are stored, the rows stay on disk."""
    sites = list(parts[0])
    for index, part in enumerate(parts):
        if not isinstance(part, ShardedMatrices) and not all(isinstance(rows, Tensor) for rows in part.values()):
            raise TypeError(f"parts[{index}] is grouped by text. Concatenate the token rows, then call group_by_text.")
        if set(part) != set(sites):
            raise ValueError(
                f"parts[{index}] has the sites {list(part)}, but parts[0] has {sites}. Use select_sites first."
            )
    stored = [part for part in parts if isinstance(part, ShardedMatrices)]
    if len(stored) < len(parts):
        return {site: _concatenate_on_first_device([part[site] for part in parts]) for site in sites}
    starts = np.cumsum([0, *(sum(part.sizes) for part in stored[:-1])]).tolist()
    return replace(
        stored[0],
        shards=[*part.shards for part in stored],
        sizes=[*part.sizes for part in stored],
        offsets=torch.cat([part.offsets + start for part, start in zip(stored, starts, strict=True)]),
    )


def find_text_sources(text_lists: Sequence[list[str]], tables: Sequence[pd.DataFrame], unit: Unit) -> list[int]:
    """Return, for each part, the index of the part whose copy of the texts its `example` column will index.

    Selections of one extraction have the same list of texts. They share one copy unless a row would occur twice.
    """
    selections = defaultdict(list)
    for index, texts in enumerate(text_lists):
        selections[id(texts)].append(index)
    sources = np.arange(len(tables))
    for indices in selections.values():
        if len(indices) > 1 and not find_repeated_rows(pd.concat(tables[index] for index in indices), unit).any():
            sources[indices] = indices[0]
    return sources.tolist()


def find_repeated_rows(rows: pd.DataFrame, unit: Unit) -> Bool[np.ndarray, " row"]:
    """Return whether each row is the same text, word or token of its example as an earlier row."""
    return rows.duplicated(rows.columns.intersection(_KEY_COLUMNS[unit])).to_numpy()


def concatenate_token_ids(parts: Sequence[Tensor | None]) -> Int[Tensor, "example column"] | None:
    """Concatenate padded ids, or return None unless every part has them."""
    known = [ids for ids in parts if ids is not None]
    if len(known) < len(parts):
        return None
    width = max(ids.shape[1] for ids in known)
    return torch.cat([F.pad(ids, (0, width - ids.shape[1]), value=-1) for ids in known])


def concatenate_rows(tables: Sequence[pd.DataFrame], is_named: Sequence[bool], texts: list[str]) -> pd.DataFrame:
    """Concatenate row tables whose `example` already indexes `texts`. Only named groups can span parts."""
    if not any(is_named):
        return pd.concat([rows.assign(group=rows["example"]) for rows in tables], ignore_index=True)
    tables = [
        rows if has_names else rows.assign(group=_name_groups(rows["example"], texts))
        for rows, has_names in zip(tables, is_named, strict=True)
    ]
    dtypes = {rows["group"].dtype for rows in tables}
    # As strings, the groups 1 and 1.0 would differ.
    if len(dtypes) > 1 and not all(map(pd.api.types.is_numeric_dtype, dtypes)):
        tables = [rows.astype({"group": str}) for rows in tables]
    return pd.concat(tables, ignore_index=True)


def merge_provenance(records: Sequence[Provenance]) -> Provenance:
    """Describe the concatenated rows, or raise `ValueError` if the parts differ in their model or their options."""
    first = records[0]
    settings = [ExtractionSettings.from_provenance(record) for record in records]
    for index, record in enumerate(records):
        if difference := describe_difference(first["model"], record["model"]):
            raise ValueError(f"parts[{index}] comes from another model than parts[0]: {difference}")
        for option in _REQUIRED_EQUAL_OPTIONS:
            if (value := getattr(settings[index], option)) != (expected := getattr(settings[0], option)):
                raise ValueError(
                    f"parts[{index}] was extracted with {option}={value!r}, but parts[0] with {expected!r}."
                )
    merged = replace(
        settings[0],
        truncate=any(part.truncate for part in settings),
        is_default_pos=all(part.is_default_pos for part in settings),
    )
    if any((part.pos, part.rule) != (merged.pos, merged.rule) for part in settings):
        merged = replace(merged, pos="per example", rule=None)
    return first | {"data": _merge_sources([record["data"] for record in records]), "extraction": asdict(merged)}


def _merge_sources(sources: list[Provenance]) -> Provenance:
    if all(source == sources[0] for source in sources):
        return sources[0]
    flags = {key: source[key] for key in ("group", "chats", "token_labels") for source in sources if source.get(key)}
    return {"parts": sources} | flags


def _concatenate_on_first_device(matrices: list[Tensor]) -> Tensor:
    return torch.cat([matrix.to(matrices[0].device) for matrix in matrices])


def _name_groups(examples: pd.Series, texts: list[str]) -> pd.Series:
    """Name each default group after its text, so that it matches no other group of any data set."""
    digests = {index: hashlib.blake2b(normalize_text(texts[index]).encode(), digest_size=8) for index in set(examples)}
    return examples.map({index: f"text {digest.hexdigest()}" for index, digest in digests.items()})
