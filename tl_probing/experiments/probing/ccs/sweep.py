"""CCS at every site, with its baselines."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import clone
from torch import Tensor

from tl_probing.activations.activations import Activations
from tl_probing.activations.extract import extract
from tl_probing.activations.paired_extraction import extract_pairs
from tl_probing.artifacts.provenance import get_library_versions
from tl_probing.data.arguments import as_seed, as_seeds
from tl_probing.experiments.probing.card import INTERVAL_PROVENANCE
from tl_probing.experiments.probing.ccs.pairs import ContrastPairs, split_pairs
from tl_probing.experiments.probing.ccs.result import (
    AGREEMENT_COLUMNS,
    PC_COLUMNS,
    PC_GAIN_COLUMNS,
    RANDOM_COLUMNS,
    SUPERVISED_COLUMNS,
    ZERO_SHOT_COLUMNS,
    CCSSweep,
)
from tl_probing.experiments.probing.ccs.wordings import find_wordings
from tl_probing.experiments.probing.ccs.zero_shot import Margins, compute_log_probability_margins, predict_zero_shot
from tl_probing.experiments.probing.comparisons import build_chance_columns, build_gap_columns
from tl_probing.experiments.probing.seeds import Seeds, repeat_over_seeds
from tl_probing.experiments.probing.task import ACCURACY_COLUMNS
from tl_probing.experiments.site_loop import map_sites
from tl_probing.experiments.splitting import RowSubset, SplitProvenance, TrainTestSplit
from tl_probing.lens.fingerprint.model_description import require_matching_model
from tl_probing.lens.hook_points.sites import Sites
from tl_probing.lens.models.interface import Model, get_input_device, is_causal, require_model
from tl_probing.lens.positions.selection import Position
from tl_probing.numerics.matmul import linear
from tl_probing.numerics.principal_axes import compute_principal_axes
from tl_probing.probes.ccs import CCS, as_paired_rows, center_pairs, compute_orientation, find_nearest_wordings
from tl_probing.probes.linear import DEFAULT_PENALTIES, LinearProbe
from tl_probing.results.intervals import EstimateColumns, build_interval_columns

_RANDOM_DIRECTION_COUNT = 20
_SUPERVISED_FOLD_COUNT = 3
# The consistency loss and the confidence loss are each at most 1.
_MAX_PAIR_LOSS = 2


class _SiteFit(NamedTuple):
    """One site's fitted probe, its table columns from the training pairs, and its values for each test pair."""

    probe: CCS
    train_columns: dict[str, Any]
    pair_values: dict[str, np.ndarray]
    # The probe's wording index for each training pair, and for each test pair.
    wording_indices: list[np.ndarray]


def ccs_sweep(
    yes: Any,
    no: Any,
    test: tuple[Any, Any] | None = None,
    *,
    model: Model | None = None,
    sites: Sites | None = None,
    pos: Position | None = None,
    labels: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    ccs: CCS | None = None,
    split_by: str | None = None,
    wording: str | None = "auto",
    seed: Seeds = 0,
    allow_overlap: bool = False,
    progress: bool = False,
) -> CCSSweep:
    """Fit contrast-consistent search at each site, and score it and its baselines on test pairs.

    Training labels only select each direction's sign and the best site. Without labels, the result is unoriented and
    has losses and agreement instead of accuracies.

    Args:
        yes: The statements: `Activations`, or any input of `extract`. A pair has its statement's label and group.
        no: Their negations, in the same order.
        test: Separate test statements and negations; training pairs that share a text or a named group with them are
            dropped. By default, a fifth of the groups is held out.
        model: The model. It is required if any side is not `Activations`. With labels, a causal model adds its
            zero-shot accuracy.
        sites: The sites to extract, or to select from `Activations` (by default, all).
        pos: The position to extract, as in `extract`, if any side is not `Activations`.
        labels: One of two labels for each statement, if the statements are strings.
        groups: One group for each statement, if the statements are strings.
        ccs: The estimator to copy at each site. By default, `CCS()`.
        split_by: A column of the statements' rows, such as a template, whose values are held out instead of groups.
        wording: The column of the statements' rows that names each pair's template; each is centered separately.
            "auto" uses a column `wording` or `template`, or else infers the templates from the training texts. None
            centers all pairs together.
        seed: The random seed of the split, the default estimator and the random directions. A list repeats the
            experiment, and adds a `seed` column to every table.
        allow_overlap: Keep training pairs that overlap `test`.
        progress: Show a progress bar.

    Returns:
        A result whose `table` has one row for each site: site, loss, pc_agreement, train_loss and converged; with
        labels also accuracy, ci_low, ci_high, pc_accuracy, supervised_accuracy, random_accuracy, gain_over_pc,
        majority, above_chance, is_above_chance, train_accuracy and supervised_C; and with a causal model also
        zero_shot_accuracy and gain_over_zero_shot. Test scores have interval bounds.

    Raises:
        TypeError: If `test` is not a pair, or `ccs` is not a `CCS`.
        ValueError: If the sides do not correspond row by row, the labels do not have two classes, texts come without
            `model` and `sites`, or `Activations` come with another model, `pos`, `labels` or `groups`.
    """

    def extract_side(side: Any, labels: ArrayLike | None = None, groups: ArrayLike | None = None) -> Activations:
        if isinstance(side, Activations):
            if labels is not None or groups is not None:
                raise ValueError("labels and groups apply only to strings; Activations already have them.")
            return side if sites is None else side.select_sites(sites)
        if model is None or sites is None:
            raise ValueError("model= and sites= are required unless all statements and negations are Activations.")
        return extract(model, side, sites, pos=pos, progress=progress, labels=labels, groups=groups)

    def extract_sides(first: Any, second: Any, **columns: Any) -> tuple[Activations, Activations]:
        if model is None or sites is None or isinstance(first, Activations) or isinstance(second, Activations):
            return extract_side(first, **columns), extract_side(second)
        return extract_pairs(model, first, second, sites, pos=pos, progress=progress, **columns)

    if test is not None and (not isinstance(test, tuple | list) or len(test) != 2):
        raise TypeError("test must be a pair: (statements, negations).")
    as_seeds(seed)
    if ccs is not None:
        if not isinstance(ccs, CCS):
            raise TypeError(f"ccs must be a tlp.CCS, got {type(ccs).__name__}.")
        ccs.validate_parameters()
    if not isinstance(wording, str | None):
        raise TypeError(f'wording must be the name of a column, "auto" or None, got {type(wording).__name__}.')
    if pos is not None and all(isinstance(side, Activations) for side in (yes, no, *(test or ()))):
        raise ValueError(f"pos={pos!r} cannot apply to Activations, which are already extracted. Pass it to extract.")
    pairs = ContrastPairs.from_activations(*extract_sides(yes, no, labels=labels, groups=groups), split_by)
    separate_pairs = test and ContrastPairs.from_activations(*extract_sides(*test))
    margins = []
    if model is not None:
        require_model(model)
        require_matching_model(model, pairs.yes.acts.provenance, "This sweep")
        if pairs.has_labels and is_causal(model):
            sources = [pairs, separate_pairs] if separate_pairs else [pairs]
            margins = [compute_log_probability_margins(model, source, progress) for source in sources]
    device = None if model is None else get_input_device(model)
    return _run_sweep(
        pairs, separate_pairs, margins, ccs, split_by, wording, allow_overlap, progress, device, seed=seed
    )


@repeat_over_seeds
def _run_sweep(
    pairs: ContrastPairs,
    separate_pairs: ContrastPairs | None,
    margins: list[Margins],
    ccs: CCS | None,
    split_by: str | None,
    wording: str | None,
    allow_overlap: bool,
    progress: bool,
    device: torch.device | None,
    *,
    seed: Seeds,
) -> CCSSweep:
    """Run one seed. `margins` holds the zero-shot margins of `pairs` and of any `separate_pairs`, or is empty."""
    seed = as_seed(seed)
    estimator = CCS(seed=seed) if ccs is None else ccs
    train_pairs, test_pairs = split_pairs(pairs, separate_pairs, seed, allow_overlap)
    dropped_count = 0 if separate_pairs is None else len(pairs) - len(train_pairs)
    split = TrainTestSplit(train_pairs.yes, test_pairs.yes, dropped_count, seed, pairs.yes.acts.sites)

    wordings = find_wordings(train_pairs, wording)
    fits = map_sites(
        partial(_fit_site, estimator, wordings, train_pairs.has_labels, seed),
        split.sites,
        [*train_pairs.sides, *test_pairs.sides],
        settings={"ccs": estimator.get_params(), "wordings": wordings.tolist(), "seed": seed},
        description="CCS",
        progress=progress,
        device=device,
    )
    train_table = pd.DataFrame([fit.train_columns for fit in fits])
    sort_keys = [train_table["train_loss"], *([-train_table["train_accuracy"]] if pairs.has_labels else [])]
    best_index = np.lexsort(sort_keys)[0]
    pair_values = {name: np.stack([fit.pair_values[name] for fit in fits]) for name in fits[0].pair_values}
    if margins:
        classes, codes = split.fit.encode_labels()
        train_indices, test_indices = fits[best_index].wording_indices
        predicted = predict_zero_shot(
            margins[0][split.fit.index], train_indices, codes, margins[-1][split.test.index], test_indices
        )
        pair_values["zero_shot_right"] = np.tile(classes[predicted] == split.test.labels, (len(fits), 1))
    split_record: SplitProvenance = {
        "seed": seed,
        "by": split_by,
        "fit": split.fit.get_counts(),
        "test": split.test.get_counts(),
        "test_data": None if separate_pairs is None else split.test.acts.provenance["data"],
        "dropped_for_overlap": dropped_count,
    }
    settings = {"split": split_record, "ccs": estimator.get_params(), "n_random": _RANDOM_DIRECTION_COUNT}
    splits = split.build_split_table().drop(columns="position")
    return CCSSweep(
        table=_build_score_table(pair_values, split).join(train_table),
        examples=split.test.build_examples_table("site", split.sites, **pair_values),
        provenance=pairs.yes.acts.provenance | settings | INTERVAL_PROVENANCE | {"versions": get_library_versions()},
        probes={site: fit.probe for site, fit in zip(split.sites, fits, strict=True)},
        best_site=split.sites[best_index],
        splits=splits.assign(wording=pd.Series(wordings, dtype="str")),
    )


def _fit_site(
    estimator: CCS, wordings: np.ndarray, has_labels: bool, seed: int, site: str, subsets: list[RowSubset]
) -> _SiteFit:
    train, train_negations, test, test_negations = subsets
    train_sides = train[site], train_negations[site]
    test_sides = test[site], test_negations[site]
    ccs = clone(estimator).fit(*train_sides, train.labels if has_labels else None, wordings=wordings)
    matrices = as_paired_rows(*train_sides), as_paired_rows(*test_sides)
    train_differences, test_differences = (_compute_standardized_differences(ccs, *sides) for sides in matrices)
    wording_indices = [find_nearest_wordings(ccs, *sides) for sides in matrices]
    directions = _build_baseline_directions(train_differences, seed)
    train_margins, test_margins = (linear(directions, x).cpu().numpy() for x in (train_differences, test_differences))

    def predict_baselines(train_codes: np.ndarray) -> np.ndarray:
        """Predict along each baseline direction, with the sign that best matches `train_codes`."""
        signs = compute_orientation(train_margins, train_codes)
        return ccs.classes_[(test_margins * signs[:, None] > 0).astype(np.int64)]

    predicted = ccs.predict(*test_sides)
    train_columns: dict[str, Any] = {"train_loss": ccs.loss_, "converged": ccs.converged_}
    pair_values = {
        "score": ccs.predict_proba(*test_sides)[:, 1],
        "predicted": predicted,
        "loss": ccs.losses(*test_sides),
        "pc_agrees": predict_baselines(ccs.decision_function(*train_sides) > 0)[0] == predicted,
    }
    if not has_labels:
        return _SiteFit(ccs, train_columns, pair_values, wording_indices)
    supervised = LinearProbe(
        C=DEFAULT_PENALTIES, cv=min(_SUPERVISED_FOLD_COUNT, train.get_counts()["groups"]), seed=seed
    )
    supervised.fit(train_differences, train.labels, train.groups)
    train_accuracy = ccs.score(*train_sides, train.labels)
    train_columns = {"train_accuracy": train_accuracy, "supervised_C": supervised.C_} | train_columns
    train_columns["converged"] &= supervised.converged_
    labels = test.labels
    pc_is_correct, *random_is_correct = predict_baselines(train.encode_labels()[1]) == labels
    pair_values |= {
        "right": predicted == labels,
        "pc_right": pc_is_correct,
        "supervised_right": supervised.predict(test_differences) == labels,
        "random_right": np.mean(random_is_correct, axis=0),
    }
    return _SiteFit(ccs, train_columns, pair_values, wording_indices)


def _compute_standardized_differences(ccs: CCS, yes: Tensor, no: Tensor) -> Float[Tensor, "pair d"]:
    """Return yes minus no, centered and scaled as in `ccs`."""
    return torch.sub(*center_pairs(ccs, yes, no)) / yes.new_tensor(ccs.scale_)


def _build_baseline_directions(differences: Float[Tensor, "pair d"], seed: int) -> Float[Tensor, "1+random d"]:
    """Return the top principal component, followed by random directions."""
    random = torch.randn(_RANDOM_DIRECTION_COUNT, differences.shape[1], generator=torch.Generator().manual_seed(seed))
    return torch.cat([compute_principal_axes(differences, 1), random.to(differences)])


def _build_score_table(values: dict[str, np.ndarray], split: TrainTestSplit) -> pd.DataFrame:
    """Return each site's test scores with intervals, from `[site, pair]` arrays."""
    groups = split.test.groups
    columns: dict[str, Any] = {"site": split.sites}
    if "right" in values:
        accuracies = {
            ACCURACY_COLUMNS: values["right"],
            PC_COLUMNS: values["pc_right"],
            SUPERVISED_COLUMNS: values["supervised_right"],
        }
        columns |= build_interval_columns(accuracies, groups, is_proportion=True)
        columns |= _build_bounded_columns(RANDOM_COLUMNS, values["random_right"], groups, 1)
        columns |= build_gap_columns(PC_GAIN_COLUMNS, values["right"], values["pc_right"], groups)
        if (zero_shot := values.get("zero_shot_right")) is not None:
            columns |= build_interval_columns({ZERO_SHOT_COLUMNS: zero_shot}, groups, is_proportion=True)
            columns |= build_gap_columns("gain_over_zero_shot", values["right"], zero_shot, groups)
        columns |= build_chance_columns(values["right"], split.test, len(split.sites))
    columns |= _build_bounded_columns("loss", values["loss"], groups, _MAX_PAIR_LOSS)
    columns |= build_interval_columns({AGREEMENT_COLUMNS: values["pc_agrees"]}, groups, is_proportion=True)
    return pd.DataFrame(columns)


def _build_bounded_columns(
    names: str | EstimateColumns, values: np.ndarray, groups: np.ndarray, maximum: float
) -> dict[str, np.ndarray]:
    """Return the mean of values between 0 and `maximum`, with an interval that is clipped to that range."""
    return {name: column.clip(0, maximum) for name, column in build_interval_columns({names: values}, groups).items()}
