"""Steering vectors fitted on labeled rows, with control vectors fitted on shuffled labels."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.activations.activations import Activations
from tl_probing.activations.extract import extract
from tl_probing.activations.plan import Pool
from tl_probing.activations.settings import ExtractionSettings, serialize_position
from tl_probing.artifacts.model_identity import require_same_model
from tl_probing.data.activation_tensor import ActivationTensor
from tl_probing.data.arguments import as_integer, as_number, as_seed
from tl_probing.data.labels import encode_classes
from tl_probing.data.row_groups import RowGroups, concatenate_groups
from tl_probing.data.splits import encode_groups, merge_linked_groups
from tl_probing.experiments.controls import (
    DEFAULT_DRAW_COUNT,
    compute_contrast_weights,
    draw_balanced_weights,
    shuffle_labels,
)
from tl_probing.experiments.splitting import require_labels
from tl_probing.hooks.steer import SteeringVector
from tl_probing.lens.fingerprint.model_description import require_matching_model
from tl_probing.lens.hook_points.sites import Sites
from tl_probing.lens.models.interface import Model, require_model
from tl_probing.lens.positions.selection import Position, as_position, describe_position
from tl_probing.lens.tokenization.tokens import Prompts
from tl_probing.numerics.rows import as_rows
from tl_probing.probes.linear import LinearProbe

# The number of further draws for each requested one, if some draws are repeats.
_EXTRA_DRAW_FACTOR = 3


def mean_difference(
    positive: Activations | Prompts,
    negative: Activations | Prompts,
    *,
    model: Model | None = None,
    sites: Sites | None = None,
    pos: Position | None = None,
    pool: Pool | None = None,
    n_shuffled: int = DEFAULT_DRAW_COUNT,
    seed: int = 0,
) -> dict[str, SteeringVector]:
    """Compute at each site the mean of the positive rows minus the mean of the negative rows.

    Use prompts other than the ones that you will steer. Contrast pairs are the rows of both sides that share a group,
    or else two equally long inputs, paired by index. Each control swaps the labels in half of them.

    Args:
        positive: `Activations`, or prompts in any form that `extract` takes.
        negative: The negative examples, in the same form.
        model: The model that reads the prompts. `Activations` must come from it.
        sites: The sites to read, or to select from `Activations`. By default, all that they hold.
        pos: As for `extract`: by default the last token, or the last content token of a final assistant message.
            `Activations` must have been extracted at it.
        pool: As for `extract`: how each text's tokens become one row, so that all texts have equal weight. By default
            every selected token is a row. `Activations` must have been extracted with it.
        n_shuffled: The number of control vectors, or fewer if the rows have too few distinct shuffles.
        seed: The random seed of the shuffles.

    Returns:
        A `SteeringVector` for each site.

    Raises:
        ValueError: If prompts come without `model` and `sites`, or `Activations` contradict `model`, `pos` or
            `pool`.
        TypeError: If only one of `positive` and `negative` is `Activations`.
    """
    n_shuffled = as_integer("n_shuffled", n_shuffled)
    seed = as_seed(seed)
    pos = as_position(pos)
    if isinstance(positive, Activations) != isinstance(negative, Activations):
        raise TypeError(
            "positive and negative must both be Activations or both be prompts, "
            f"got {type(positive).__name__} and {type(negative).__name__}."
        )
    if isinstance(positive, Activations) and isinstance(negative, Activations):
        positive, negative = (_select_activations(acts, model, sites, pos, pool) for acts in (positive, negative))
    elif model is None or sites is None:
        raise ValueError("positive and negative are prompts, so model= and sites= are required.")
    else:
        positive, negative = (extract(model, prompts, sites, pos=pos, pool=pool) for prompts in (positive, negative))
    require_same_model(positive.provenance, negative.provenance, "The positive rows' mean")
    if set(positive.sites) != set(negative.sites):
        raise ValueError(f"positive and negative must have the same sites, got {positive.sites} and {negative.sites}.")
    is_positive = np.arange(len(positive) + len(negative)) < len(positive)
    groupings = _find_contrast_groupings(positive, negative)
    rng = np.random.default_rng(seed)
    real_weights = compute_contrast_weights(is_positive[None])
    weights = _draw_distinct_contrasts(
        real_weights, partial(draw_balanced_weights, is_positive, groupings, rng), n_shuffled
    )
    vectors = {}
    for site in positive.sites:
        differences = _apply_weights(as_rows(torch.cat([positive[site], negative[site]])), weights)
        provenance = positive.provenance | {"site": site, "method": "mean difference"}
        vectors[site] = SteeringVector(differences[0], differences[1:], provenance)
    return vectors


def probe_vectors(
    acts: Activations, toward: Hashable = None, *, C: float = 0.01, n_shuffled: int = DEFAULT_DRAW_COUNT, seed: int = 0
) -> dict[str, SteeringVector]:
    """Compute at each site the direction of a linear probe that separates the class `toward` from the rest.

    Its length is the distance between the two class means along it, so that a strength of 1 means about the
    same as for `mean_difference`.

    Args:
        acts: Labeled activations.
        toward: The class to steer toward. With two classes it defaults to the second.
        C: The probe's inverse penalty, as for `LinearProbe`.
        n_shuffled: The number of control vectors, which are fitted to labels shuffled as in `mean_difference`.
        seed: The random seed of the shuffles.

    Returns:
        A `SteeringVector` for each site.

    Raises:
        ValueError: If the rows have no labels, or `toward` is not one of their classes.
        TypeError: If `acts` is not `Activations`.
    """
    if not isinstance(acts, Activations):
        raise TypeError(f"acts must be Activations, got {type(acts).__name__}.")
    C = as_number("C", C, minimum=0)
    n_shuffled = as_integer("n_shuffled", n_shuffled)
    seed = as_seed(seed)
    require_labels(acts.rows)
    classes, codes = encode_classes(acts.rows["label"], len(acts))
    toward = classes.tolist()[1] if toward is None and len(classes) == 2 else toward
    if toward not in classes.tolist():
        raise ValueError(f"toward must be one of the classes {classes.tolist()}, got {toward!r}.")
    is_positive = codes == classes.tolist().index(toward)
    groupings = [acts.independent_groups(), acts.rows["example"].to_numpy()]
    rng = np.random.default_rng(seed)

    def draw_signs(count: int) -> Float[np.ndarray, "draw row"]:
        return shuffle_labels(is_positive, groupings, rng, count, is_balanced=True) - 0.5

    labelings = _draw_distinct_contrasts(is_positive[None] - 0.5, draw_signs, n_shuffled) > 0
    weights = compute_contrast_weights(labelings)
    vectors = {}
    for site in acts.sites:
        probes = LinearProbe(C=C).fit_copies(
            acts[site], np.array([False, True]), list(labelings.astype(np.int64)), None
        )
        differences = _apply_weights(as_rows(acts[site]), weights)
        directions = torch.stack([probe.direction() for probe in probes]).to(differences)
        scaled = directions * (directions * differences).sum(1, keepdim=True)
        provenance = acts.provenance | {"site": site, "method": f"linear probe toward {toward!r}, C={C}"}
        vectors[site] = SteeringVector(scaled[0], scaled[1:], provenance)
    return vectors


def _select_activations(
    acts: Activations, model: Model | None, sites: Sites | None, pos: Any, pool: Pool | None
) -> Activations:
    """Apply to existing activations the arguments that would otherwise go to `extract`."""
    if model is not None:
        require_model(model)
        require_matching_model(model, acts.provenance, "The mean of these Activations")
    extraction = ExtractionSettings.from_provenance(acts.provenance)
    if pos is not None and (serialize_position(pos) is None or serialize_position(pos) != extraction.rule):
        raise ValueError(
            f"pos={describe_position(pos)} cannot be applied to Activations, which were extracted at "
            f"pos={extraction.pos}. Omit pos, or pass it to tlp.extract."
        )
    if pool not in (None, extraction.pool):
        raise ValueError(
            f"pool={pool!r} cannot be applied to Activations, which were extracted with pool={extraction.pool!r}. "
            "Omit pool, or pass it to tlp.extract."
        )
    return acts if sites is None else acts.select_sites(sites)


def _find_contrast_groupings(positive: Activations, negative: Activations) -> list[Int[np.ndarray, " row"]]:
    """Return the nested units, coarsest first, within which the positive and negative rows exchange labels."""
    sides = (positive, negative)
    linked = concatenate_groups([cast(ActivationTensor, acts[acts.sites[0]]).groups for acts in sides])
    assert isinstance(linked, RowGroups)
    first, second = (encode_groups(acts.rows["example"]) for acts in sides)
    examples = np.concatenate([first, len(positive) + second])
    groups = merge_linked_groups(linked.codes, examples)
    if not _are_paired_by_index(*(acts.rows.drop_duplicates("example")["group"].tolist() for acts in sides)):
        return [groups, examples]
    pairs = np.concatenate([first, second])
    return [merge_linked_groups(groups, pairs), pairs, examples]


def _are_paired_by_index(first_groups: list[Any], second_groups: list[Any]) -> bool:
    """Return whether two sides have equally many texts, whose groups either agree in order or link no two texts."""
    are_all_distinct = len({*first_groups, *second_groups}) == len(first_groups) + len(second_groups)
    return len(first_groups) == len(second_groups) and (first_groups == second_groups or are_all_distinct)


def _draw_distinct_contrasts(
    real: Float[np.ndarray, "1 row"], draw_contrasts: Callable[[int], Float[np.ndarray, "draw row"]], count: int
) -> Float[np.ndarray, "contrast row"]:
    """Return `real`, followed by up to `count` distinct draws."""
    contrasts = np.vstack([real, draw_contrasts(count)])
    if len(_find_distinct_contrasts(contrasts)) == len(contrasts):
        return contrasts
    contrasts = np.vstack([contrasts, draw_contrasts(_EXTRA_DRAW_FACTOR * count)])
    return contrasts[_find_distinct_contrasts(contrasts)[: 1 + count]]


def _find_distinct_contrasts(weights: Float[np.ndarray, "contrast row"]) -> Int[np.ndarray, " distinct"]:
    """Return the indices of the nonzero contrasts that equal no earlier one, up to sign.

    A repeated draw would make a p-value smaller than the few rows justify.
    """
    indices = np.flatnonzero(weights.any(axis=1))
    directions = weights[indices] / np.linalg.norm(weights[indices], axis=1, keepdims=True)
    is_repeat = np.tril(np.abs(directions @ directions.T) > 1 - 1e-9, k=-1).any(axis=1)
    return indices[~is_repeat]


def _apply_weights(
    rows: Float[Tensor, "row d"], weights: Float[np.ndarray, "contrast row"]
) -> Float[Tensor, "contrast d"]:
    return rows.new_tensor(weights) @ (rows - rows.mean(0))
