"""Stratified splits that never divide a group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tl_probing.data.arguments import as_seed
from tl_probing.data.labels import as_array, require_no_missing

type Codes = Int[np.ndarray, " row"]


def encode_groups(groups: Any) -> Codes:
    """Return each row's group index. Groups are indexed in order of first appearance."""
    values = as_array(groups)
    if values.ndim != 1:
        raise ValueError(f"Expected one group for each row, but their shape is {values.shape}.")
    require_no_missing(values, "group")
    return pd.factorize(values)[0].astype(np.int64)


def merge_linked_groups(*keys: Any) -> Codes:
    """Return each row's connected component, where two rows are linked if any of their keys is equal."""
    codes = [encode_groups(key) for key in keys]
    row_count = len(codes[0])
    first_row_with_key = np.concatenate([np.unique(key, return_index=True)[1][key] for key in codes])
    rows = np.tile(np.arange(row_count), len(codes))
    links = coo_array((np.ones(len(rows)), (rows, first_row_with_key)), shape=(row_count, row_count))
    return connected_components(links, directed=False)[1].astype(np.int64)


def split_by_group(groups: Any, fractions: Sequence[float], classes: Codes | None = None, seed: int = 0) -> Codes:
    """Return each row's partition index. The partitions' group counts are proportional to `fractions`.

    Groups are stratified by their rarest class, so each class is divided in the same proportions, as far as its
    group count allows.
    """
    codes = encode_groups(groups)
    group_count = int(codes.max(initial=-1)) + 1
    if group_count < len(fractions):
        raise ValueError(
            f"A split into {len(fractions)} parts needs at least {len(fractions)} groups of rows, but there are "
            f"{group_count}. Identical texts count as one group."
        )
    strata = np.zeros(group_count, dtype=np.int64)
    if classes is not None:
        rarity = np.bincount(classes).argsort(kind="stable").argsort()
        strata += len(rarity)
        np.minimum.at(strata, codes, rarity[classes])
    order = np.lexsort((np.random.default_rng(as_seed(seed)).random(group_count), strata))
    sizes = 1 + _apportion(group_count - len(fractions), np.asarray(fractions) * group_count / sum(fractions) - 1)
    # Interleaving the partitions evenly along `order` divides every stratum in the requested proportions.
    offsets = np.concatenate([(np.arange(size) + 0.5) / size for size in sizes])
    partition_by_group = np.empty(group_count, dtype=np.int64)
    partition_by_group[order] = np.repeat(np.arange(len(fractions)), sizes)[offsets.argsort(kind="stable")]
    return partition_by_group[codes]


def _apportion(total: int, weights: np.ndarray) -> np.ndarray:
    """Divide `total` into integers that are proportional to `weights`."""
    weights = np.maximum(weights, 1e-9)
    return np.diff(np.round(weights.cumsum() / weights.sum() * total), prepend=0).astype(np.int64)
