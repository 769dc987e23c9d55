"""Erasers of the graph at every current word, and their evaluation on held-out walks."""

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from tl_probing.erasers.eraser import Eraser
from tl_probing.erasers.leace import leace
from tl_probing.experiments.erasure.check import ErasureCheck, build_accuracy_table
from tl_probing.experiments.erasure.methods import erase_for_probing
from tl_probing.experiments.splitting import RowSubset
from tl_probing.numerics.moments import add_upper_gram, compute_mean_and_scale, get_widest_float
from tl_probing.numerics.rows import as_rows
from tl_probing.probes.linear import DEFAULT_PENALTIES, LinearProbe

type Concept = Float[np.ndarray, "row column"]

_FOLD_COUNT = 3
# Collinear dimensions, as in the output of a layer norm, make the correlation matrix singular.
_RIDGE = 32 * torch.finfo(torch.float32).eps


def build_family_concept(labels: Shaped[np.ndarray, " row"], words: Int[np.ndarray, " row"]) -> Concept:
    """Return centered, orthogonal columns whose erasure equalizes two graphs' means, overall and at each word.

    `words` holds each row's word as an index. A word's column is centered within that word's rows, so the word itself
    is not erased.
    """
    is_first = labels == labels[0]
    word_means = (np.bincount(words, is_first) / np.bincount(words))[words]
    within_words = np.eye(words.max() + 1)[words] * (is_first - word_means)[:, None]
    columns = np.column_stack([word_means - is_first.mean(), within_words])
    return columns[:, columns.any(axis=0)]


def fit_erasers(rows: Float[Tensor, "row d"], concepts: list[Concept]) -> list[Eraser]:
    """Fit LEACE for each result of `build_family_concept`. All but the first share one whitening of `rows`."""
    first = leace(rows, concepts[0], continuous=True)
    if len(rows) < rows.shape[1]:
        return [first, *(leace(rows, concept, continuous=True) for concept in concepts[1:])]
    rows = as_rows(rows)
    mean, scale = compute_mean_and_scale(rows)
    standardized = (rows - mean).div_(scale)
    gram = rows.new_zeros(len(mean), len(mean), dtype=get_widest_float(rows.device))
    add_upper_gram(gram, standardized)
    variances, axes = torch.linalg.eigh(gram / len(rows), UPLO="U")
    shrinkage = first.provenance["fit"]["shrinkage"]
    deviations = ((1 - shrinkage) * variances.clamp(min=0) + shrinkage + _RIDGE).sqrt()
    products = standardized.T @ torch.cat([torch.from_numpy(concept).to(rows) for concept in concepts[1:]], dim=1)
    # In whitened coordinates, LEACE is the orthogonal projection that removes the covariances with the concept.
    ranks = [concept.shape[1] for concept in concepts[1:]]
    whitened = (axes / deviations).T @ products.to(axes)
    bases = torch.cat([torch.linalg.qr(block).Q for block in whitened.split(ranks, dim=1)], dim=1)
    reads = ((axes / deviations) @ bases / scale[:, None]).split(ranks, dim=1)
    writes = ((axes * deviations) @ bases * scale[:, None]).split(ranks, dim=1)
    return [first, *(Eraser(mean, *pair, "LEACE", first.provenance) for pair in zip(reads, writes, strict=True))]


def check_eraser(site: str, eraser: Eraser, control: Eraser, held_out: RowSubset, seed: int) -> ErasureCheck:
    """Cross-validate a probe on the intact, erased and control-erased rows of `held_out`, with folds of whole walks.

    All conditions use the penalty that is most accurate on the erased rows, which errs toward an incomplete erasure.
    """
    labels = held_out.labels
    folds = held_out.build_dev_folds(min(_FOLD_COUNT, held_out.get_counts()["groups"]), seed)

    def cross_validate(rows: Tensor, penalty: float) -> tuple[np.ndarray, bool]:
        predicted, converged = np.empty_like(labels), True
        for is_test in folds:
            probe = LinearProbe(C=penalty).fit(rows[~is_test], labels[~is_test])
            predicted[is_test] = probe.predict(rows[is_test])
            converged &= probe.converged_
        return predicted, converged

    intact = held_out[site]
    (erased,), (control_erased,) = (erase_for_probing(edit, intact) for edit in (eraser, control))
    by_penalty = {penalty: cross_validate(erased, penalty) for penalty in DEFAULT_PENALTIES}
    penalty = max(by_penalty, key=lambda penalty: (by_penalty[penalty][0] == labels).mean())
    outcomes = cross_validate(intact, penalty), by_penalty[penalty], cross_validate(control_erased, penalty)
    predicted, converged = map(np.array, zip(*outcomes, strict=True))
    table = build_accuracy_table(predicted == labels, labels, held_out.groups)
    table = table.assign(rank=[0, eraser.rank, control.rank], C=penalty, converged=converged)
    examples = held_out.build_examples_table(
        "condition", list(table["condition"]), predicted=predicted, right=predicted == labels
    )
    split = {"cross_validated": held_out.get_counts(), "folds": len(folds)}
    return ErasureCheck(table, examples, held_out.acts.provenance | {"site": site, "split": split}, site, eraser)
