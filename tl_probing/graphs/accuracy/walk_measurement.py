"""Neighbor hits and node means, from one forward pass over each walk."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.artifacts.provenance import Provenance, get_library_versions
from tl_probing.data.arguments import as_integer, as_memory_limit
from tl_probing.experiments.interventions.effects import require_finite_values
from tl_probing.graphs.task.prompts import encode_walks
from tl_probing.graphs.task.walks import Walks
from tl_probing.hooks.editing import AnyHook, as_hook_list, editing
from tl_probing.lens.fingerprint.model_description import describe_model
from tl_probing.lens.hook_points.sites import Sites, find_sites, is_attention_map
from tl_probing.lens.models.interface import Model
from tl_probing.lens.runner.readout import Readout, Rows
from tl_probing.lens.runner.runner import open_runner
from tl_probing.lens.tokenization.tokens import Tokens
from tl_probing.numerics.rows import promote_to_float32
from tl_probing.probes.estimator import require_common_origin

_DEFAULT_LENGTHS = (20, 40, 60, 80, 100, 150, 200, 300, 400, 600, 800, 1000, 1400, 2000, 3000, 4000, 6000, 8000)


@dataclass(frozen=True, eq=False)
class Reading:
    """A model's measurements on a set of walks: the input of `neighbour_curves` and `node_geometry`.

    Attributes:
        walks: The measured walks.
        lengths: The measured context lengths, in words.
        window: The number of positions that a hit is averaged over.
        hits: The neighbor hit in the `window` positions that end at each of `lengths`, and NaN elsewhere.
        means: For each site, each word's mean activation over all walks, in the `mean_window` positions that end at
            each length. NaN for a word with no visits.
        visits: The number of tokens in each mean, of shape [length, word].
        embeddings: The words' input embeddings, for the neighbor-averaging baseline.
        provenance: The model, task, windows, hooks and library versions.
    """

    walks: Walks
    lengths: list[int]
    window: int
    hits: Float[np.ndarray, "walk pos"]
    means: dict[str, Float[Tensor, "length word d"]]
    visits: Int[np.ndarray, "length word"]
    embeddings: Float[Tensor, "word d"]
    provenance: Provenance

    def __repr__(self) -> str:
        return f"Reading({len(self.walks)} {self.walks.label} walks, at lengths {self.lengths})"


def read_walks(
    model: Model,
    walks: Walks,
    sites: Sites = (),
    *,
    lengths: Sequence[int] | None = None,
    window: int = 20,
    mean_window: int = 50,
    hooks: Sequence[AnyHook] = (),
    memory: int | None = None,
    progress: bool = False,
) -> Reading:
    """Run each walk once, and record its neighbor hits and node means.

    Args:
        model: A causal TransformerLens model.
        walks: The walks to evaluate.
        sites: The sites at which to record node means. None are recorded by default.
        lengths: The context lengths to measure at, in words. By default 20, 40 and so on, in increasing steps.
        window: A hit is the mean over this many positions, ending at the length. Only those are unembedded.
        mean_window: A node mean is over this many positions, ending at the length.
        hooks: Hooks to attach during the run, such as an ablation. They receive one batch of walks at a time.
        memory: The memory limit for a batch, in bytes. None selects the default.
        progress: Whether to show a progress bar.

    Returns:
        The measurements.

    Raises:
        ValueError: If the walks exceed the context window or use another tokenizer, or a site is an attention map.
    """
    window = as_integer("window", window, 1)
    mean_window = as_integer("mean_window", mean_window, 1)
    memory = as_memory_limit(memory)
    tokens = encode_walks(model, walks)
    lengths = _resolve_lengths(lengths, walks.length)
    hooks = as_hook_list(hooks)
    recorded_sites = list(find_sites(model, sites)) if sites else []
    if attention_maps := list(filter(is_attention_map, recorded_sites)):
        raise ValueError(f"{attention_maps[0]} has no fixed width, so it has no node means.")
    bos_count = int(tokens.lengths[0]) - walks.length
    scored_positions = np.unique(np.concatenate([np.r_[get_window_slice(length, window)] for length in lengths]))
    readout = build_hit_readout(walks, tokens, scored_positions, bos_count)
    spans = [get_window_slice(length, mean_window) for length in lengths]

    def measure_batch(batch: Int[np.ndarray, " batch"]) -> tuple[np.ndarray, dict[str, Tensor]]:
        run = runner.start(tokens, batch, readout, cached_sites=recorded_sites, for_variants=False, per_position=True)
        site_sums = {
            site: sum_by_word(activations[:, bos_count:].flatten(2), walks[batch], spans)
            for site, activations in run.cached_activations.items()
        }
        return run.baseline.reshape(len(batch), -1), site_sums

    hits = np.full(walks.words.shape, np.nan)
    sums = dict.fromkeys(recorded_sites, torch.zeros(()))
    # The runner is opened before the hooks are attached, so it still unembeds only the scored positions.
    edited_sites = [site for site, _ in hooks]
    with (
        open_runner(model, edited_sites, memory, progress) as runner,
        editing(model, hooks),
        runner.create_progress_bar(len(walks)) as bar,
    ):
        for batch, (batch_hits, batch_sums) in runner.map_batches(
            measure_batch, {"settings": (recorded_sites, scored_positions, spans)}, tokens
        ):
            hits[np.ix_(batch, scored_positions)] = batch_hits
            sums = {site: sums[site] + batch_sums[site] for site in recorded_sites}
            bar.update(len(batch))
    require_finite_values(hits[:, scored_positions].T, lambda row: f"after {scored_positions[row] + 1} words")

    visits = np.array([np.bincount(walks.words[:, span].ravel(), minlength=len(walks.task.words)) for span in spans])
    means = {site: total.cpu() / torch.from_numpy(visits)[..., None] for site, total in sums.items()}
    embeddings = model.W_E.detach()[walks.task.token_ids].cpu()
    provenance = {
        "model": describe_model(model),
        "task": walks.task.describe(),
        "reading": {"bos": bool(bos_count), "window": window, "mean_window": mean_window},
        "hooks": [repr(function) for _, function in hooks],
        "versions": get_library_versions(),
    }
    return Reading(walks, lengths, window, hits, means, visits, embeddings, provenance)


def get_window_slice(length: int, window: int) -> slice:
    """Return the last `window` positions of a context of `length` words, or all positions if it is shorter."""
    return slice(max(0, length - window), length)


def merge_provenance(measurements: Sequence[Reading]) -> Provenance:
    """Merge the provenance of `measurements`, which must come from one model."""
    if not measurements or not all(isinstance(measurement, Reading) for measurement in measurements):
        raise TypeError("measurements must be one or more results of read_walks, passed as separate arguments.")
    for measurement in measurements:
        require_common_origin(measurements[0].provenance, measurement.provenance, "The measurements")
    settings = {
        f"{index}: {len(measurement.walks)} {measurement.walks.label} walks of {measurement.walks.length} words": {
            key: measurement.provenance[key] for key in ("reading", "hooks")
        }
        for index, measurement in enumerate(measurements)
    }
    return {key: measurements[0].provenance[key] for key in ("model", "task", "versions")} | {"readings": settings}


def _resolve_lengths(lengths: Sequence[int] | None, max_length: int) -> list[int]:
    if lengths is None:
        return [*(length for length in _DEFAULT_LENGTHS if length < max_length), max_length]
    if not np.size(lengths):
        raise ValueError("lengths must contain at least one context length.")
    return sorted({as_integer("lengths", length, 1, max_length) for length in np.ravel(lengths)})


def build_hit_readout(walks: Walks, tokens: Tokens, positions: Int[np.ndarray, " read"], bos_count: int) -> Readout:
    selection = tokens.select([(positions + bos_count).tolist()] * len(walks))
    neighbors = torch.from_numpy(walks.neighbours()[selection.example, selection.position - bos_count])

    def compute_hits(logits: Float[Tensor, "row vocab"], rows: Rows, _: None) -> Float[Tensor, " row"]:
        return (logits.softmax(1)[:, walks.task.token_ids].cpu() * neighbors[rows]).sum(1)

    return Readout(selection, np.ones(len(selection.example)), compute_hits)


def sum_by_word(
    activations: Float[Tensor, "walk pos d"], walks: Walks, spans: Sequence[slice]
) -> Float[Tensor, "length word d"]:
    rows = promote_to_float32(activations)
    words = torch.from_numpy(walks.words).to(rows.device)
    sums = rows.new_zeros(len(spans), len(walks.task.words), rows.shape[-1])
    for total, span in zip(sums, spans, strict=True):
        total.index_add_(0, words[:, span].flatten(), rows[:, span].flatten(0, 1))
    return sums
