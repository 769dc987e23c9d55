"""Scoring the target prompts with the source's activations patched in."""

from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.artifacts.store import StorePath
from tl_probing.experiments.interventions.cells import (
    PositionLabel,
)
from tl_probing.experiments.interventions.patching.alignment import Alignment
from tl_probing.experiments.interventions.patching.corruption import Corruption
from tl_probing.experiments.interventions.patching.grid import PatchCell, PatchGrid, SitePatch
from tl_probing.hooks.token_hook import select_suffixes
from tl_probing.lens.hook_points.sites import get_layer
from tl_probing.lens.models.interface import is_causal
from tl_probing.lens.positions.selection import Selection
from tl_probing.lens.runner.batch_run import BatchRun
from tl_probing.lens.runner.interventions import Intervention, Variant
from tl_probing.lens.runner.readout import Batch, Readouts
from tl_probing.lens.runner.runner import Runner
from tl_probing.lens.runner.sweep import StartedBatch
from tl_probing.lens.tokenization.tokens import Tokens


class PatchedValues(NamedTuple):
    """The result of `run_patches`. The columns are the examples of each readout, concatenated.

    Attributes:
        cells: The patched cells.
        start: The target prompts' unedited values.
        goal: The source prompts' values.
        values: The target prompts' values under each cell's patch.
    """

    cells: list[PatchCell]
    start: Float[np.ndarray, " column"]
    goal: Float[np.ndarray, " column"]
    values: Float[np.ndarray, "cell column"]


def run_patches(
    runner: Runner,
    target: Tokens,
    source: Tokens,
    target_readout: Readouts,
    source_readout: Readouts,
    alignment: Alignment,
    grid: PatchGrid | None = None,
    store: StorePath = None,
    corruption: Corruption | None = None,
) -> PatchedValues:
    """Patch each cell of `grid` at each position of `alignment`. Several readouts share their passes.

    `grid` defaults to the runner's sites. `corruption` must have been attached before the runner was opened.
    """
    grid = grid or PatchGrid(runner.sites)
    corruption = corruption or Corruption([], None, 0, is_target=True)
    cells = grid.build_cells(runner.get_site_shapes(target), list(alignment))
    corrupted = target if corruption.is_target else source
    prefix_lengths = runner.get_common_prefix_lengths(target, source)
    effective = _drop_common_prefix(alignment, np.minimum(prefix_lengths, corruption.find_first_positions(corrupted)))
    is_model_causal = is_causal(runner.model)

    def start_runs(batch: Batch) -> tuple[BatchRun, BatchRun]:
        if not corruption.hooks:
            sites = {"target_sites": grid.frozen_sites, "source_sites": grid.patched_sites}
            return runner.start_pair(target, source, batch, target_readout, source_readout, **sites)
        corruption.is_enabled = not corruption.is_target
        source_run = runner.start(source, batch, source_readout, cached_sites=grid.patched_sites, for_variants=False)
        # This state also holds for the variants, which the sweep scores before it starts another batch.
        corruption.is_enabled = corruption.is_target
        return runner.start(target, batch, target_readout, cached_sites=grid.frozen_sites), source_run

    def start_batch(batch: Batch) -> StartedBatch:
        run, source_run = start_runs(batch)
        batch_alignment = {}
        for label, (written, source_positions) in effective.items():
            selection, rows = written.restrict_to_batch(batch, len(target))
            batch_alignment[label] = (selection, source_positions[rows])

        @cache
        def build_freezes(label: PositionLabel) -> list[Intervention]:
            affected = _select_affected_tokens(run.tokens, batch_alignment[label][0], is_model_causal)
            return [_build_patch(SitePatch(site), run, affected, affected.position) for site in grid.frozen_sites]

        def get_variant(index: int) -> Variant:
            label, patches = cells[index].keys["position"], cells[index].patches
            variant = [_build_patch(patch, source_run, *batch_alignment[label]) for patch in patches]
            if not grid.frozen_sites:
                return variant
            # Lower layers are unchanged, and freezing them would make the runner recompute them.
            first_layer = min(get_layer(patch.site) or 0 for patch in patches)
            freezes = [item for item in build_freezes(label) if not _is_below_layer(item.site, first_layer)]
            return freezes + variant

        return StartedBatch(run, get_variant, [run.baseline, run.score_source(source_run)])

    # Released stores describe a cell by its site, its heads and its tokens.
    options = [grid.frozen_sites, corruption.is_target, corruption.describe_draw(corrupted)]
    has_options = grid.frozen_sites or corruption.hooks
    described_cells = []
    for keys, patches in cells:
        is_plain = not has_options and len(patches) == 1 and patches[0].dims is None and patches[0].basis is None
        extras = () if is_plain else (patches, options)
        described_cells.append((patches[0].site, patches[0].heads, alignment[keys["position"]], *extras))
    settings = {"patches": described_cells}
    scores = runner.sweep(start_batch, len(cells), settings, [target, source], [target_readout, source_readout], store)
    return PatchedValues(cells, start=scores[0], goal=scores[1], values=scores[2:])


def _drop_common_prefix(alignment: Alignment, prefix_lengths: Int[np.ndarray, " example"]) -> Alignment:
    """Drop the patches before the first token at which two runs can differ, where their activations are equal."""
    trimmed = {}
    for label, (written, source_positions) in alignment.items():
        # A patch from another position changes the later tokens, which a window's next layer must overwrite again.
        first_differences = prefix_lengths.copy()
        np.minimum.at(first_differences, *written.select_rows(written.position != source_positions))
        may_differ = written.position >= first_differences[written.example]
        trimmed[label] = (written.select_rows(may_differ), source_positions[may_differ])
    return trimmed


def _select_affected_tokens(tokens: Tokens, patched: Selection, is_model_causal: bool) -> Selection:
    starts = tokens.lengths.copy()
    np.minimum.at(starts, patched.example, patched.position if is_model_causal else 0)
    return select_suffixes(tokens, starts)


def _is_below_layer(site: str, layer: int) -> bool:
    site_layer = get_layer(site)
    return site_layer is not None and site_layer < layer


def _build_patch(
    patch: SitePatch, source_run: BatchRun, selection: Selection, source_positions: Int[np.ndarray, " row"]
) -> Intervention:
    def apply(values: Tensor, rows: np.ndarray) -> Tensor:
        source = source_run.get_cached_rows(patch.site, Selection(selection.example[rows], source_positions[rows]))
        return patch.apply(values, source.to(values))

    return Intervention(patch.site, selection, apply)
