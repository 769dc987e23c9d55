"""Building the hooks of one edit at many sites."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tl_probing.artifacts.model_identity import get_model_key
from tl_probing.hooks.dimensions import Dims
from tl_probing.hooks.edit import Edit
from tl_probing.hooks.token_hook import During, Hook
from tl_probing.lens.fingerprint.model_description import require_matching_model
from tl_probing.lens.hook_points.sites import Sites, find_sites, get_layer, match_sites, require_editable
from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import Position

type Edits = Edit | Callable[[str], Edit] | Mapping[str, Edit]


def build_hooks(
    model: Model,
    edit: Edits,
    sites: Sites | None = None,
    *,
    pos: Position,
    heads: int | Sequence[int] | Sequence[tuple[int, int]] | None = None,
    dims: Dims | None = None,
    during: During | None = None,
    transfer: bool = False,
) -> list[Hook]:
    """Build one hook for each matching site.

    Args:
        model: A `TransformerBridge` or a `HookedTransformer`. Nothing is attached to it.
        edit: One edit for all `sites`, a function from a site to its edit, or a mapping from sites to edits.
        sites: Hook names, with `*` for the layer. Omit them if `edit` is a mapping.
        pos: The tokens to edit, as for `Edit.at`.
        heads: The heads to edit at every site, or `(layer, head)` pairs. A layer without a pair gets no hook.
        dims: The entries of the last axis to edit, as for `Edit.at`.
        during: In generation, edit the "prompt", the "new" tokens or "both".
        transfer: Allow edits that were fitted on another model.

    Returns:
        The `(name, function)` pairs that `run_with_hooks`, `generate` and `variant_sweep` take.

    Raises:
        ValueError: If a site is unknown or cannot be edited, an edit was fitted on another model, or `heads` names
            a layer that has no site.
        TypeError: If `edit` has another form.
    """
    edits = resolve_edits(model, edit, sites)
    hooks = []
    for site, site_heads in _assign_heads(heads, list(edits)).items():
        require_editable(model, site)
        hooks.append(edits[site].at(site, pos=pos, heads=site_heads, dims=dims, during=during, transfer=transfer))
    if not transfer:
        require_matching_edits(model, edits.values())
    return hooks


def require_matching_edits(model: Model, edits: Iterable[Edit]) -> None:
    """Raise `ValueError` if one of `edits` was fitted on another model."""
    for edit in {get_model_key(edit.provenance): edit for edit in edits if "model" in edit.provenance}.values():
        require_matching_model(model, edit.provenance, edit)


def resolve_edits(model: Model, edit: Any, sites: Sites | None) -> dict[str, Edit]:
    """Return the edit of each site, from one edit, a function of the site, or a mapping from site patterns."""
    if isinstance(edit, type) or not (callable(edit) or isinstance(edit, Mapping)):
        raise TypeError(f"edit must be a tlp.Edit instance, a function or a mapping, got {reprlib.repr(edit)}.")
    if isinstance(edit, Mapping) != (sites is None):
        raise ValueError(f"sites is required if edit is not a mapping, and must be None if it is, got {sites!r}.")
    if sites is None:
        edits = expand_patterns(model, edit)
    else:
        edits = {site: edit if isinstance(edit, Edit) else edit(site) for site in find_sites(model, sites)}
    if not edits:
        raise ValueError("edit must map at least one site to an edit, got an empty mapping.")
    if invalid := [value for value in edits.values() if not isinstance(value, Edit)]:
        raise TypeError(f"edit must give a tlp.Edit for each site, got {type(invalid[0]).__name__}.")
    return edits


def expand_patterns[T](model: Model, by_pattern: Mapping[str, T]) -> dict[str, T]:
    """Return a mapping with one key for each site that a key of `by_pattern` matches."""
    if not by_pattern:
        return {}
    sites = list(find_sites(model, list(by_pattern)))
    return {site: value for pattern, value in by_pattern.items() for site in match_sites(pattern, sites)}


def _assign_heads(heads: Any, sites: list[str]) -> dict[str, Any]:
    if np.ndim(heads) < 2:
        return dict.fromkeys(sites, heads)
    pairs = np.asarray(heads)
    if pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu":
        raise TypeError(f"heads must be head indices or (layer, head) pairs, got {reprlib.repr(heads)}.")
    if missing := set(pairs[:, 0].tolist()) - set(map(get_layer, sites)):
        raise ValueError(f"heads names layer {min(missing)}, but no site is in that layer.")
    heads_by_site = {site: pairs[pairs[:, 0] == get_layer(site), 1].tolist() for site in sites}
    return {site: site_heads for site, site_heads in heads_by_site.items() if site_heads}
