"""What each cell of a patching sweep writes: its sites, heads, dimensions and subspace."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.data.arguments import as_integer
from tl_probing.experiments.interventions.cells import PositionLabel, SweptHeads, is_each
from tl_probing.hooks.ablate_direction import AblateDirection
from tl_probing.hooks.build import expand_patterns, require_matching_edits
from tl_probing.hooks.dimensions import Dims, as_dims, resolve_dims
from tl_probing.hooks.direction import as_direction
from tl_probing.lens.arguments import as_heads
from tl_probing.lens.hook_points.heads import resolve_heads
from tl_probing.lens.hook_points.sites import Sites, find_sites, get_layer, is_attention_map
from tl_probing.lens.models.interface import Model
from tl_probing.lens.runner.interventions import copy_index
lazy from tl_probing.results.figures import get_site_pattern

type HeadPairs = Sequence[tuple[int, int]]
type PatchedHeads = SweptHeads | HeadPairs | Mapping[str, HeadPairs]
type PatchedDims = Dims | Literal["each"] | None


class SitePatch(NamedTuple):
    """The part of one site's activation that a cell overwrites. None means no restriction."""

    site: str
    heads: int | list[int] | None = None
    dims: list[int] | None = None
    basis: Float[Tensor, "d rank"] | None = None

    def apply(self, values: Float[Tensor, "row ..."], source: Float[Tensor, "row ..."]) -> Float[Tensor, "row ..."]:
        """Return `values` with this part taken from `source`."""
        if self.basis is not None and len(self.basis) == values.shape[1:].numel():
            source = _patch_subspace(values, source, self.basis)
        if self.dims is not None:
            index = copy_index(self.dims, values)
            source = values.index_copy(-1, index, source.index_select(-1, index))
        is_per_head_basis = self.basis is not None and len(self.basis) < values.shape[1:].numel()
        if self.heads is None and not is_per_head_basis:
            return source
        index = copy_index(resolve_heads(self.heads, values.shape[1:], self.site), values)
        source = source[:, index]
        if self.basis is not None and is_per_head_basis:
            source = _patch_subspace(values[:, index], source, self.basis)
        return values.index_copy(1, index, source)


class PatchCell(NamedTuple):
    """One row of the table: its values in the key columns, and the patches that act together."""

    keys: dict[str, Any]
    patches: list[SitePatch]


@dataclass(frozen=True, eq=False)
class PatchGrid:
    """The validated arguments of `patch_sweep` that determine its cells.

    Attributes:
        sites: The swept sites.
        heads: As `as_heads` returns them, or the `(layer, head)` pairs of each named set.
        dims: As `as_dims` returns them, or "each".
        windows: The sites that are patched together for each swept site, if there is a window.
        bases: The orthonormal basis of each patched site, if there is one.
        frozen_sites: The sites that keep their unpatched values.
    """

    sites: list[str]
    heads: Any = None
    dims: Any = None
    windows: dict[str, list[str]] = field(default_factory=dict)
    bases: dict[str, Float[Tensor, "d rank"]] = field(default_factory=dict)
    frozen_sites: list[str] = field(default_factory=list)

    @classmethod
    def from_arguments(
        cls,
        model: Model,
        sites: Sites,
        *,
        heads: PatchedHeads,
        dims: PatchedDims,
        window: int,
        basis: Any,
        freeze: Sites | None,
        transfer: bool,
    ) -> Self:
        """Validate and convert the arguments of the same names of `patch_sweep`."""
        site_names = list(find_sites(model, sites))
        windows = _find_windows(model, site_names, window)
        if isinstance(heads, Mapping) or _has_pairs(heads):
            if windows:
                raise ValueError(f"window={window} does not apply to (layer, head) pairs, which name their own layers.")
            heads = _as_head_sets(heads, site_names)
            layers = {layer for pairs in heads.values() for layer, _ in pairs}
            site_names = [site for site in site_names if get_layer(site) in layers]
        else:
            heads = as_heads(heads, site_names, allow_each=True)
        if dims is not None and basis is not None:
            raise ValueError("dims and basis both restrict the patch to a subspace. Give only one of them.")
        for site in site_names:
            converted_dims = as_dims(0 if is_each(dims) else dims, site)  # type: ignore[arg-type]
        patched_sites = [*window_sites for window_sites in windows.values()] or site_names
        return cls(
            site_names,
            heads,
            dims if is_each(dims) else converted_dims,
            windows,
            {} if basis is None else _resolve_bases(model, basis, patched_sites, transfer),
            [] if freeze is None else list(find_sites(model, freeze)),
        )

    @property
    def patched_sites(self) -> list[str]:
        return list(dict.fromkeys([*self.windows.get(site, [site]) for site in self.sites]))

    def build_cells(self, shapes: Mapping[str, tuple[int, ...]], labels: Sequence[PositionLabel]) -> list[PatchCell]:
        """Return the cells ordered by site, position, head and dimension, and check them against the sites' shapes."""
        cells = []
        for name, patched_sites in self._group_sites().items():
            shape = shapes[patched_sites[0]]
            dim_keys = [{"dim": dim} for dim in range(shape[-1])] if is_each(self.dims) else [{}]
            variants = [
                (head_key | dim_key, [self._build_patch(site, heads, dim_key, shapes) for site, heads in site_heads])
                for (head_key, site_heads), dim_key in product(self._list_heads(patched_sites, shape), dim_keys)
            ]
            cells += [
                PatchCell({"site": name, "position": label, **keys}, patches)
                for label, (keys, patches) in product(labels, variants)
            ]
        return cells

    def _group_sites(self) -> dict[str, list[str]]:
        """Return the patched sites for each value of the `site` column."""
        if not isinstance(self.heads, dict):
            return {site: self.windows.get(site, [site]) for site in self.sites}
        patterns = dict.fromkeys(map(get_site_pattern, self.sites))
        return {pattern: [site for site in self.sites if get_site_pattern(site) == pattern] for pattern in patterns}

    def _list_heads(self, sites: list[str], shape: tuple[int, ...]) -> list[tuple[dict[str, Any], list[Any]]]:
        """Return the `head` key of each cell, with the `(site, heads)` pairs that it patches."""
        if is_each(self.heads):
            resolve_heads(0, shape, sites[0])
            return [({"head": head}, [(site, head) for site in sites]) for head in range(shape[0])]
        if not isinstance(self.heads, dict):
            return [({}, [(site, self.heads) for site in sites])]
        cells = []
        for name, pairs in self.heads.items():
            by_site = {site: [head for layer, head in pairs if layer == get_layer(site)] for site in sites}
            cells.append(({"head": name}, [(site, heads) for site, heads in by_site.items() if heads]))
        return cells

    def _build_patch(
        self, site: str, heads: Any, dim_key: Mapping[str, int], shapes: Mapping[str, tuple[int, ...]]
    ) -> SitePatch:
        shape, basis = shapes[site], self.bases.get(site)
        head_count = len(resolve_heads(heads, shape, site)) or 1
        if basis is not None and len(basis) not in (math.prod(shape), shape[-1], head_count * shape[-1]):
            raise ValueError(f"basis has width {len(basis)}, but {site} has shape {list(shape)} per token.")
        dims = [dim_key["dim"]] if dim_key else self.dims
        return SitePatch(site, heads, None if dims is None else resolve_dims(dims, shape[-1], site).tolist(), basis)


def _patch_subspace(values: Tensor, source: Tensor, basis: Float[Tensor, "d rank"]) -> Tensor:
    dtype = torch.promote_types(values.dtype, torch.float32)
    basis = basis.to(values.device, dtype, non_blocking=values.is_cuda)
    rows, source_rows = (tensor.to(dtype).reshape(-1, len(basis)) for tensor in (values, source))
    return torch.addmm(rows, (source_rows - rows) @ basis, basis.T).reshape(values.shape).to(values.dtype)


def _find_windows(model: Model, sites: list[str], window: int) -> dict[str, list[str]]:
    window = as_integer("window", window, minimum=1)
    if window % 2 == 0:
        raise ValueError(f"window must be odd, so that it is centered on each site's layer, got {window}.")
    if window == 1:
        return {}
    windows = {}
    for site in sites:
        if (layer := get_layer(site)) is None:
            raise ValueError(f"window={window} spans layers, but {site} is not in a layer.")
        neighbors = find_sites(model, get_site_pattern(site))
        windows[site] = [name for name in neighbors if abs((get_layer(name) or 0) - layer) <= window // 2]
    return windows


def _has_pairs(heads: Any) -> bool:
    return np.ndim(heads) == 2 if not isinstance(heads, list | tuple) else any(map(np.ndim, heads))


def _as_head_sets(heads: Any, sites: list[str]) -> dict[str, list[tuple[int, int]]]:
    as_heads(0, sites)
    if isinstance(heads, Mapping) and not (heads and all(isinstance(name, str) for name in heads)):
        raise TypeError(f"A dict as heads must map names to (layer, head) pairs, got {reprlib.repr(heads)}.")
    head_sets = {}
    for name, items in heads.items() if isinstance(heads, Mapping) else [(None, heads)]:
        if np.isscalar(items) or not len(items) or any(np.shape(item) != (2,) for item in items):
            raise TypeError(f"heads must be a non-empty list of (layer, head) pairs, got {reprlib.repr(items)}.")
        pairs = [(as_integer("A layer in heads", layer), as_integer("A head in heads", head)) for layer, head in items]
        for pattern, (layer, _) in product(set(map(get_site_pattern, sites)), pairs):
            if "*" not in pattern or pattern.replace("*", str(layer)) not in sites:
                raise ValueError(f"heads names layer {layer}, but sites has no {pattern} in that layer.")
        head_sets[", ".join(f"{layer}.{head}" for layer, head in pairs) if name is None else name] = pairs
    return head_sets


def _resolve_bases(model: Model, basis: Any, sites: list[str], transfer: bool) -> dict[str, Tensor]:
    if site := next(filter(is_attention_map, sites), None):
        raise ValueError(f"basis does not apply to {site}, whose last axis holds key positions.")
    if isinstance(basis, Mapping):
        directions = expand_patterns(model, {key: as_direction(value, "basis") for key, value in basis.items()})
        if missing := [site for site in sites if site not in directions]:
            raise ValueError(f"basis has no entry for {missing[0]}, which is patched.")
    else:
        directions = dict.fromkeys(sites, as_direction(basis, "basis"))
    if not transfer:
        require_matching_edits(model, (AblateDirection(directions[site]) for site in sites))
    return {site: directions[site].basis.detach() for site in sites}
