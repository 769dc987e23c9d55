"""The online code: each block of labels is encoded with a probe fitted on the preceding blocks."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from sklearn.base import clone
from torch import Tensor

from tl_probing.data.splits import encode_groups
from tl_probing.probes.coding.code_length import CodeLength
from tl_probing.probes.estimator import as_penalty_list
from tl_probing.probes.linear import LinearProbe
from tl_probing.probes.probe import ClassIndices, Probe
from tl_probing.probes.scores import compute_label_bits
from tl_probing.probes.sklearn_estimator import SklearnAdapter
from tl_probing.probes.solvers.design_matrix import DesignMatrix
from tl_probing.probes.solvers.logistic import compute_log_probabilities, compute_logits, count_outputs, solve_logistic

_BLOCK_END_FRACTIONS = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1.0)
# A code length needs three or four significant digits, fewer than a final probe.
_TOLERANCE_FACTOR = 300


class _Block(NamedTuple):
    """The slice `rows` is encoded by a probe fitted on the first `n_fitted` rows, which have the classes `seen`."""

    n_fitted: int
    seen: Int[np.ndarray, " seen"]
    rows: slice


type Predictions = Iterator[tuple[Float[np.ndarray, "setting row seen"], bool]]


def compute_online_code(
    probe: Probe, x: Float[Tensor, "row d"], codes: ClassIndices, groups: np.ndarray, seed: int
) -> CodeLength:
    """Compute the online description length of the labels.

    Args:
        probe: The probe to fit on each prefix. Of a `LinearProbe`'s penalties, the one with the shortest code is
            selected, and the bits that identify it are added.
        x: `[row, d]` activations.
        codes: `[row]` class indices.
        groups: `[row]` groups. A group is never split between blocks.
        seed: The seed of the order of the groups.
    """
    order, ends = compute_transmission_order(groups, seed)
    codes = codes[order]
    n_classes = int(codes.max()) + 1
    # A final probe is fitted on all rows and encodes all rows, which gives `data_bits`.
    spans = [*pairwise(ends), (len(x), len(x))]
    blocks = [_Block(start, np.unique(codes[:start]), slice(start % len(x), end)) for start, end in spans]
    # A subclass may fit differently, so only `LinearProbe` itself takes the batched path.
    penalties = as_penalty_list(probe.C, "C") if type(probe) is LinearProbe else [np.nan]
    if type(probe) is LinearProbe:
        design = DesignMatrix.build_for_solver(
            x, len(penalties) * count_outputs(n_classes), order, approximate_axes=True, is_multiclass=n_classes > 2
        )
        predictions = _predict_with_warm_starts(probe, design, codes, blocks)
    else:
        predictions = _predict_with_refits(probe, x[order], codes, groups[order], blocks)

    bits, converged = [], []
    for block, (log_probabilities, is_converged) in zip(blocks, predictions, strict=True):
        columns = pd.Index(block.seen).get_indexer(codes[block.rows])
        bits.append(
            np.stack(
                [
                    compute_label_bits(setting, columns, n_classes - len(block.seen), block.n_fitted)
                    for setting in log_probabilities
                ]
            )
        )
        converged.append(is_converged)
    *block_bits, final_bits = bits
    block_bits.insert(0, np.full((len(penalties), ends[0]), np.log2(n_classes)))
    all_bits = np.concatenate(block_bits, axis=1)
    best = int(all_bits.sum(axis=1).argmin())
    curve = pd.DataFrame(
        {
            "rows_fitted": [0, *ends[:-1]],
            "rows_sent": ends,
            "bits_per_row": [block[best].mean() for block in block_bits],
        }
    )
    row_bits = all_bits[best, order.argsort()] + np.log2(len(penalties)) / len(x)
    settings = {"C": penalties[best]} if type(probe) is LinearProbe else {}
    return CodeLength(row_bits, float(final_bits[best].sum()), curve, settings, all(converged))


def compute_transmission_order(groups: np.ndarray, seed: int) -> tuple[Int[np.ndarray, " row"], list[int]]:
    """Return the row indices with the groups in random order, and the end of each block, at a group boundary."""
    codes = encode_groups(groups)
    if not codes.max():
        raise ValueError("The online code requires at least 2 groups of rows, got 1.")
    group_ranks = np.random.default_rng(seed).permutation(codes.max() + 1)[codes]
    group_ends = np.bincount(group_ranks).cumsum()
    ends = group_ends[np.searchsorted(group_ends, np.round(np.multiply(_BLOCK_END_FRACTIONS, len(codes))))]
    return group_ranks.argsort(kind="stable"), np.unique(ends).tolist()


def _predict_with_warm_starts(
    probe: LinearProbe, design: DesignMatrix, codes: ClassIndices, blocks: list[_Block]
) -> Predictions:
    """Fit each prefix from the previous solution. The decoder knows all of `x`, so blocks share a design matrix."""
    features = design.features
    n_classes = len(blocks[-1].seen)
    C = features.new_tensor(as_penalty_list(probe.C, "C"))
    weights = features.new_zeros(len(C), count_outputs(n_classes), features.shape[1])
    for n_fitted, seen, rows in blocks:
        if len(seen) == 1:
            yield np.zeros((len(C), len(codes[rows]), 1)), True
            continue
        outputs = [0] if n_classes == 2 else seen.tolist()
        labels = torch.from_numpy(seen.searchsorted(codes[:n_fitted])).to(features.device).expand(len(C), -1)
        solution = solve_logistic(
            replace(design, features=features[:n_fitted]),
            labels,
            features.new_ones(labels.shape),
            C,
            len(seen),
            tol=probe.tol * _TOLERANCE_FACTOR,
            max_iter=probe.max_iter,
            start=weights[:, outputs],
        )
        weights[:, outputs] = solution.weights
        log_probabilities = compute_log_probabilities(compute_logits(solution.weights, features[rows]))
        yield log_probabilities.mT.cpu().double().numpy(), bool(solution.converged.all())


def _predict_with_refits(
    probe: Probe, x: Float[Tensor, "row d"], codes: ClassIndices, groups: np.ndarray, blocks: list[_Block]
) -> Predictions:
    overrides = {"class_weight": None, "choose_by": "log_loss"}
    # The parameters of a nested estimator have names such as `estimator__class_weight`.
    local_names = {name: name.rpartition("__")[2] for name in probe.get_params()}
    probe = clone(probe).set_params(**{name: overrides[key] for name, key in local_names.items() if key in overrides})
    for n_fitted, seen, rows in blocks:
        # With one class or one group no probe can be fitted and validated, so use smoothed label frequencies.
        counts = np.bincount(codes[:n_fitted])[seen] + 1
        prediction = np.tile(np.log(counts / counts.sum()), (1, len(codes[rows]), 1)), True
        if len(seen) > 1 and groups[0] != groups[n_fitted - 1]:
            try:
                probe.fit(x[:n_fitted], codes[:n_fitted], groups[:n_fitted])
                prediction = probe.predict_log_proba(x[rows])[None], probe.converged_
            except ValueError:
                # A scikit-learn estimator may need more rows than an early block has, as with k neighbors.
                if not isinstance(probe, SklearnAdapter) or 2 * n_fitted >= len(x):
                    raise
        yield prediction
