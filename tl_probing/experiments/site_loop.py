"""The loop over sites of the experiments that fit probes or erasers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tl_probing.activations.activations import Activations
from tl_probing.activations.sharded_matrices import ShardedMatrices
from tl_probing.activations.text_activations import TextActivations
from tl_probing.artifacts.digest import compute_row_checksums
from tl_probing.artifacts.distributed import (
    alone,
    create_progress_bar,
    get_world_size,
    map_across_ranks,
    process_device,
)
from tl_probing.artifacts.kinds import Encodable
from tl_probing.artifacts.messages import deserialize_message, serialize_message, unwrap_bytes, wrap_bytes
from tl_probing.artifacts.signature import require_same_settings
from tl_probing.experiments.splitting import RowSubset
from tl_probing.lens.passes.out_of_memory import call_if_memory_suffices

# Below this many entries in a site's matrices, a fit is bound by kernel launches rather than arithmetic.
_MIN_ACCELERATOR_ENTRIES = 1 << 20


def map_sites[T](
    function: Callable[[str, list[RowSubset]], T],
    sites: Sequence[str],
    subsets: Sequence[RowSubset],
    *,
    settings: Mapping[str, Any],
    description: str,
    progress: bool,
    device: str | torch.device | None = None,
) -> list[T]:
    """Return `function(site, subsets)` for each site. Processes divide the sites, and each gets every result.

    Args:
        function: It must read its matrices from the subsets that it is given, which may be on an accelerator, and
            have no side effects: it runs in one process only, and again on the host after an out-of-memory error.
            A result that `serialize_message` rejects is computed by every process.
        sites: The sites, in the order of the results.
        subsets: Every set of rows that `function` reads.
        settings: Everything else that determines the results, which must be equal in all processes.
        description: The title of the progress bar.
        progress: Show a progress bar.
        device: The model's device, if there is a model. By default, this process's GPU.
    """
    fit_site = _SiteFitter(function, subsets, torch.device(device or process_device()))
    results = []
    with create_progress_bar(description, len(sites), "site", progress) as bar:
        if get_world_size() > 1:
            require_same_settings(lambda: {"sites": sites, "rows": _summarize_rows(subsets, sites), **settings})
            for site, message in map_across_ranks(sites, partial(_fit_and_serialize, fit_site)):
                if message is None:
                    break
                results.append(deserialize_message(unwrap_bytes(message), _get_row_device(subsets[0], site)))
                bar.update()
        for site in sites[len(results) :]:
            results.append(fit_site(site))
            bar.update()
    return results


class _SiteFitter[T]:
    """Calls `function` with host rows moved to an accelerator, until the first out-of-memory error."""

    def __init__(
        self, function: Callable[[str, list[RowSubset]], T], subsets: Sequence[RowSubset], device: torch.device
    ) -> None:
        self._function = function
        self._subsets = list(subsets)
        self._device = device
        self._use_accelerator = device.type != "cpu"

    def __call__(self, site: str) -> T:
        with alone():
            if self._use_accelerator and self._should_move_rows(site):
                results = call_if_memory_suffices(lambda: [self._fit_on_accelerator(site)])
                if results is not None:
                    return results[0]
                self._use_accelerator = False
            return self._function(site, self._subsets)

    def _should_move_rows(self, site: str) -> bool:
        if any(_get_row_device(subset, site).type != "cpu" for subset in self._subsets):
            return False
        tensors = _get_source(self._subsets[0]).tensors
        matrix = tensors.shards[0].read(site, check=False) if isinstance(tensors, ShardedMatrices) else tensors[site]
        return sum(map(len, self._subsets)) * matrix.shape[1] >= _MIN_ACCELERATOR_ENTRIES

    def _fit_on_accelerator(self, site: str) -> T:
        sources = dict.fromkeys(map(_get_source, self._subsets))
        moved = {acts: replace(acts, tensors={site: acts.tensors[site].to(self._device)}) for acts in sources}
        subsets = [replace(subset, source=moved[_get_source(subset)]) for subset in self._subsets]
        return _move_to_host(self._function(site, subsets))


def _get_source(subset: RowSubset) -> Activations:
    return subset.acts if subset.source is None else subset.source


def _get_row_device(subset: RowSubset, site: str) -> torch.device:
    tensors = _get_source(subset).tensors
    return torch.device(tensors.device) if isinstance(tensors, ShardedMatrices) else tensors[site].device


def _fit_and_serialize(fit_site: Callable[[str], Any], site: str) -> Tensor | None:
    result = fit_site(site)
    try:
        return wrap_bytes(serialize_message(result))
    except TypeError:
        # A user's probe or eraser need not be saveable.
        return None


def _summarize_rows(subsets: Sequence[RowSubset], sites: Sequence[str]) -> list[Any]:
    """Return data that identifies the subsets, and is much faster to hash than their matrices."""
    checksums: list[Any] = []
    for source in dict.fromkeys(map(_get_source, subsets)):
        acts = source.tokens if isinstance(source, TextActivations) else source
        if isinstance(acts.tensors, ShardedMatrices):
            checksums.append([acts.tensors.offsets, *(shard.checksums for shard in acts.tensors.shards)])
        else:
            checksums.append([compute_row_checksums(acts.tensors[site]) for site in sites])
    return [checksums, *((subset.acts.rows, subset.index, subset.groups, subset.split_by) for subset in subsets)]


def _move_to_host(value: Any) -> Any:
    """Return `value` with its tensors on the CPU. The attributes of its objects are replaced in place."""
    if isinstance(value, Tensor | nn.Module):
        return value.cpu()
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(_move_to_host, value))
    if type(value) is dict:
        return {key: _move_to_host(item) for key, item in value.items()}
    if isinstance(value, Encodable) or (is_dataclass(value) and not isinstance(value, type)):
        vars(value).update(_move_to_host(vars(value)))
    return value
