"""INLP: iterative nullspace projection (Ravfogel et al. 2020)."""

import warnings
from collections.abc import Hashable
from itertools import count

import pandas as pd
import torch
from numpy.typing import ArrayLike

from tl_probing.data.activation_tensor import get_provenance
from tl_probing.data.arguments import as_integer, as_positive_number, as_seed
from tl_probing.erasers.concepts import Continuous, Labels, describe_continuous, parse_concepts
from tl_probing.erasers.eraser import Eraser, record_change_of_rows, require_rank_below_width
from tl_probing.erasers.inlp_tasks import Task, build_tasks
from tl_probing.erasers.nullspace_projector import NullspaceProjector
from tl_probing.numerics.moments import compute_mean_and_scale
from tl_probing.numerics.rows import as_rows
from tl_probing.probes.estimator import get_row_groups


@torch.no_grad()
def inlp(
    x: ArrayLike,
    labels: Labels,
    *,
    continuous: Continuous = False,
    groups: ArrayLike | None = None,
    C: float = 0.1,
    max_rounds: int = 100,
    min_rounds: int = 0,
    seed: int = 0,
) -> Eraser:
    """Fit a linear probe, project out its weights, and repeat until a probe is no better than the majority baseline.

    Each probe is scored on a held-out fifth of the groups. For a continuous concept, the probe is a ridge regression,
    and its R squared is compared with 0.

    Args:
        x: `[row, d]` activations.
        labels: A class of any type for each row, or a `[row, k]` matrix of zeros and ones. A dict or a DataFrame
            holds several concepts, which are erased together.
        continuous: Treat `labels`, `[row]` or `[row, k]`, as continuous values. A list names the continuous concepts.
        groups: A group for each row; a group's rows are held out together. Defaults to those of `acts[site]`.
        C: The inverse strength of each probe's L2 penalty, on rows scaled by their median standard deviation.
        max_rounds: The maximum number of rounds that remove directions.
        min_rounds: The number of rounds to run regardless of the scores, as a control on shuffled labels requires.
        seed: The seed of the held-out groups.

    Returns:
        One orthogonal projection. Its `rounds` has the columns `round`, `rank`, `concept`, `accuracy`, `majority` and
        `solved`. If the accuracy never came within 0.01 of the baseline, `converged` is False, with a warning.

    Raises:
        ValueError: If the labels are constant, have missing values, or span all `d` dimensions.
    """
    C = as_positive_number("C", C)
    seed = as_seed(seed)
    max_rounds = as_integer("max_rounds", max_rounds)
    min_rounds = as_integer("min_rounds", min_rounds, 0, max_rounds)
    rows = as_rows(x)
    row_count, width = rows.shape
    groups = get_row_groups(x, groups, row_count)
    tasks, is_dev = build_tasks(parse_concepts(labels, row_count, continuous), groups, seed, rows)
    projector = NullspaceProjector(rows[~is_dev], rows[is_dev])
    history = []

    for round_index in count():
        rank = projector.removed.shape[1]
        probes = {name: task.fit(projector.design, projector.dev, C) for name, task in tasks.items()}
        for name, probe in probes.items():
            scores = {"accuracy": probe.score, "majority": tasks[name].baseline, "solved": probe.converged}
            history.append({"round": round_index, "rank": rank, "concept": name} | scores)
        decodable = [name for name, probe in probes.items() if not _is_erased(tasks[name], probe.score)]
        to_remove = list(tasks) if round_index < min_rounds else decodable
        if not to_remove or round_index == max_rounds:
            break
        directions = projector.compute_row_space(torch.cat([probes[name].weights for name in to_remove]))
        if round_index == 0:
            require_rank_below_width(directions.shape[1], width)
        if not 0 < directions.shape[1] < width - rank:
            break
        projector.remove(directions)

    fit = {"rows": row_count, "continuous": describe_continuous(continuous), "C": C, "seed": seed}
    mean, _ = compute_mean_and_scale(rows)
    eraser = Eraser.orthogonal(mean, projector.removed, "INLP", get_provenance(x) | {"fit": fit})
    record_change_of_rows(eraser, rows)
    eraser.rounds = pd.DataFrame(history)
    eraser.converged = not decodable
    if decodable:
        _warn_not_converged(
            decodable[0], probes[decodable[0]].score, tasks[decodable[0]], round_index, round_index == max_rounds
        )
    return eraser


def _is_erased(task: Task, score: float) -> bool:
    # Where one class has nearly all the rows, even a perfect probe is within 0.01 of the baseline.
    return score <= task.baseline + min(0.01, (1 - task.baseline) / 10)


def _warn_not_converged(name: Hashable, score: float, task: Task, round_count: int, is_at_limit: bool) -> None:
    remedy = "Set a larger max_rounds" if is_at_limit else "Another round would erase everything. Use wider activations"
    warnings.warn(
        f"INLP never reached the majority rate: after {round_count} round(s), a probe for {name!r} still scores "
        f"{score:.3f} on dev rows, against {task.baseline:.3f}. {remedy}, or use leace.",
        stacklevel=4,
    )
