"""The probes of one representation for each label and site, with their test scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from tl_probing.experiments.probing.description_length import CodeName, DescriptionLength, mdl
from tl_probing.experiments.probing.task import ProbingTask, RowScores, build_score_table, fit_tasks, score_tasks
from tl_probing.experiments.site_loop import map_sites
from tl_probing.experiments.splitting import RowSubset, TrainTestSplit
from tl_probing.probes.probe import Probe

_CODE_COLUMN_NAMES = {"ci_low": "compression_low", "ci_high": "compression_high", "converged": "code_converged"}


@dataclass(eq=False)
class SiteProbes:
    """The output of `fit_site_probes`. A cell is a label and a site, ordered by label first.

    Attributes:
        cells: The columns label and site. `probes`, `converged` and `code_lengths` have an entry for each of its rows.
        scores: For each of the split's `test_sets`, `[cell, row]` arrays.
        tables: For each of the split's `test_sets`, a table with a row for each cell.
    """

    cells: pd.DataFrame
    probes: list[Probe]
    converged: list[bool]
    code_lengths: list[DescriptionLength]
    scores: list[RowScores]
    tables: list[pd.DataFrame]


class _CellFit(NamedTuple):
    probe: Probe
    converged: bool
    code_length: DescriptionLength | None
    scores_by_set: tuple[RowScores, ...]


def fit_site_probes(
    tasks: Sequence[ProbingTask],
    probe: Probe,
    code: CodeName | None,
    split: TrainTestSplit,
    description: str,
    progress: bool,
    device: torch.device | None,
) -> SiteProbes:
    """Fit `probe` and its control for each task at each site of `split`, and score them on each of its test sets."""

    def fit_site(site: str, subsets: list[RowSubset]) -> list[_CellFit]:
        fit, *tests = subsets
        x = fit[site]
        pairs = fit_tasks(tasks, probe, x)
        scores_by_task = zip(*(score_tasks(tasks, pairs, rows[site], rows) for rows in tests), strict=True)
        lengths = [
            code and mdl(x, task.rows.labels, fit.groups, probe=probe, code=code, seed=task.seed) for task in tasks
        ]
        return [
            _CellFit(pair.task, pair.converged, length, scores)
            for pair, length, scores in zip(pairs, lengths, scores_by_task, strict=True)
        ]

    labels = [task.rows.label for task in tasks]
    columns = [(task.rows.label, task.control_column) for task in tasks]
    fits_by_site = map_sites(
        fit_site,
        split.sites,
        [split.fit, *split.test_sets],
        settings={
            "probe": probe.describe(),
            "code": code,
            "seed": split.seed,
            "folds": tasks[0].dev_folds,
            "labels": columns,
        },
        description=description,
        progress=progress,
        device=device,
    )
    fits = [*task_fits for task_fits in zip(*fits_by_site, strict=True)]
    cells = pd.DataFrame(product(labels, split.sites), columns=["label", "site"])
    code_lengths = [fit.code_length for fit in fits if fit.code_length is not None]
    scores_by_set = [RowScores.stack(scores) for scores in zip(*(fit.scores_by_set for fit in fits), strict=True)]
    tables = [
        cells.join(build_score_table(scores, test_set, len(cells)))
        for scores, test_set in zip(scores_by_set, split.test_sets, strict=True)
    ]
    if code_lengths:
        code_table = pd.concat([length.table for length in code_lengths], ignore_index=True)
        omitted = code_table.filter(regex="^(C$|uniform_bits|saving)").columns
        tables[0] = tables[0].join(code_table.drop(columns=omitted).rename(columns=_CODE_COLUMN_NAMES))
    probes, converged = [fit.probe for fit in fits], [fit.converged for fit in fits]
    return SiteProbes(cells, probes, converged, code_lengths, scores_by_set, tables)


def stack_cell_tables(cells: pd.DataFrame, tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate a table for each row of `cells`, after the columns of `cells`."""
    keys = cells.iloc[np.repeat(np.arange(len(cells)), list(map(len, tables)))]
    return keys.reset_index(drop=True).join(pd.concat(tables, ignore_index=True))
