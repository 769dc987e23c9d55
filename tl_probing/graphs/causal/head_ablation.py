"""Neighbor hits and node means under many sets of zeroed heads, from one recorded pass."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.experiments.interventions.effects import require_finite_values
from tl_probing.graphs.accuracy.walk_measurement import Reading, build_hit_readout, get_window_slice, sum_by_word
from tl_probing.graphs.task.prompts import encode_walks
from tl_probing.hooks.ablate import Ablate
from tl_probing.hooks.adapter import EditHook
from tl_probing.lens.hook_points.sites import get_layer
from tl_probing.lens.models.interface import Model
from tl_probing.lens.runner.interventions import Intervention
from tl_probing.lens.runner.readout import Readout, Rows
from tl_probing.lens.runner.runner import open_runner


def measure_ablations(
    model: Model, intact: Reading, head_sets: Sequence[pd.DataFrame], sites: Sequence[str], progress: bool
) -> list[Reading]:
    """Repeat `intact`, which has one length, with each set of heads zeroed. Layers below a set are not recomputed.

    Each of `head_sets` has the columns `layer` and `head`. Node means are recorded at `sites`.
    """
    walks = intact.walks
    tokens = encode_walks(model, walks)
    bos_count = int(tokens.lengths[0]) - walks.length
    scored_positions = np.r_[get_window_slice(walks.length, intact.window)]
    mean_span = get_window_slice(walks.length, intact.provenance["reading"]["mean_window"])
    mean_positions = slice(mean_span.start + bos_count, None)
    readouts = [build_hit_readout(walks, tokens, scored_positions, bos_count)]
    if any(get_layer(site) in (None, model.cfg.n_layers - 1) for site in sites):
        # The last block is computed only where a readout reads, so one logit is read at each recorded position.
        read = tokens.select(mean_positions)
        readouts.append(Readout(read, np.ones(len(read.example)), lambda logits, *_: logits[:, 0], torch.tensor([0])))
    hook_sets = [
        [
            EditHook(Ablate(), f"blocks.{layer}.attn.hook_z", "all", heads.tolist())
            for layer, heads in head_set.groupby("layer")["head"]
        ]
        for head_set in head_sets
    ]

    def measure_batch(batch: Int[np.ndarray, " batch"]) -> tuple[np.ndarray, dict[str, Tensor]]:
        run = runner.start(tokens, batch, readouts, per_position=True)
        selection = run.tokens.select(mean_positions)
        recorded = {
            site: torch.zeros(len(head_sets), len(selection.example), intact.means[site].shape[-1]) for site in sites
        }
        variants = [
            [
                *(hook.to_intervention(run.tokens) for hook in hooks),
                *(Intervention(site, selection, partial(_record_rows, recorded[site][index])) for site in sites),
            ]
            for index, hooks in enumerate(hook_sets)
        ]
        values = run.score(variants, bar.update)
        batch_hits = values[:, : len(batch) * len(scored_positions)].reshape(len(head_sets), len(batch), -1)
        window_walks = replace(walks[batch], words=walks.words[batch, mean_span])
        return batch_hits, {
            site: torch.stack(
                [sum_by_word(rows.unflatten(0, (len(batch), -1)), window_walks, [slice(None)]) for rows in site_rows]
            )
            for site, site_rows in recorded.items()
        }

    hits = np.full((len(head_sets), *walks.words.shape), np.nan)
    sums = dict.fromkeys(sites, torch.zeros(()))
    edited_sites = sorted({hook.site for hooks in hook_sets for hook in hooks})
    settings = {"settings": (sites, [head_set[["layer", "head"]].to_numpy() for head_set in head_sets])}
    with (
        open_runner(model, edited_sites, progress=progress) as runner,
        runner.create_progress_bar(len(walks) * len(head_sets)) as bar,
    ):
        for batch, (batch_hits, batch_sums) in runner.map_batches(measure_batch, settings, tokens):
            hits[:, batch[:, None], scored_positions] = batch_hits
            sums = {site: sums[site] + batch_sums[site] for site in sites}
    require_finite_values(hits[..., scored_positions].sum(2), lambda row: f"without head set {row}")
    visits = torch.from_numpy(intact.visits)[..., None]
    return [
        replace(intact, hits=set_hits, means={site: sums[site][index] / visits for site in sites})
        for index, set_hits in enumerate(hits)
    ]


def _record_rows(buffer: Float[Tensor, "token d"], values: Float[Tensor, "row ..."], rows: Rows) -> Tensor:
    buffer[rows] = values.flatten(1).to(buffer)
    return values
