"""Erasure methods, built in or written by the user, behind one interface."""

import copy
import reprlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.activations.plan import ExtractionPlan
from tl_probing.data.activation_tensor import get_provenance
from tl_probing.data.arguments import as_integer, as_number, as_positive_number
from tl_probing.data.labels import as_array
from tl_probing.erasers.eraser import Eraser
from tl_probing.erasers.inlp import inlp
from tl_probing.erasers.leace import leace
from tl_probing.erasers.mean_projection import mean_projection
from tl_probing.experiments.controls import shuffle_labels
from tl_probing.experiments.splitting import RowSubset
from tl_probing.numerics.rows import as_rows

type Rows = Float[Tensor, "row d"]
type Labels = np.ndarray | pd.Series | pd.DataFrame
type Method = Literal["leace", "inlp", "mean_projection"] | Callable[[Rows, Any], Eraser]

_BUILTIN_METHODS: dict[str, Callable[..., Eraser]] = {"leace": leace, "inlp": inlp, "mean_projection": mean_projection}
_DISPLAY_NAMES = {"leace": "LEACE", "inlp": "INLP", "mean_projection": "mean projection"}
_METHODS_BY_OPTION = {
    "continuous": list(_BUILTIN_METHODS),
    "shrinkage": ["leace"],
    **{option: ["inlp"] for option in ("C", "max_rounds", "min_rounds", "groups")},
}
_OPTION_CONVERSIONS: dict[str, Callable[[str, Any], float]] = {
    "shrinkage": partial(as_number, minimum=0, maximum=1),
    "C": as_positive_number,
    "max_rounds": as_integer,
    "min_rounds": as_integer,
}
_RELATIVE_ROUNDING_ERROR = 1e-4


@dataclass(frozen=True)
class ErasureMethod:
    """A function that fits an eraser, and its name in tables."""

    name: str
    function: Callable[..., Eraser]
    is_builtin: bool

    def bind_options(self, **arguments: Any) -> ErasureMethod:
        """Return this method with the arguments that are not None, after checking that it takes them."""
        options = {option: value for option, value in arguments.items() if value is not None}
        for option, value in options.items():
            if not self.is_builtin or self.name not in _METHODS_BY_OPTION[option]:
                names = " or ".join(map(repr, _METHODS_BY_OPTION[option]))
                got = repr(self.name) if self.is_builtin else f"{self.name}, a function"
                raise ValueError(f"{option} applies only to method={names}, got method={got}.")
            if option in _OPTION_CONVERSIONS:
                options[option] = _OPTION_CONVERSIONS[option](option, value)
        return replace(self, function=partial(self.function, **options))

    def fit(self, rows: Rows, labels: Labels, seed: int) -> Eraser:
        """Fit an eraser of `labels`. Only the built-in INLP uses `seed`."""
        if not self.is_builtin:
            return self._fit_user_function(rows, labels)
        return self.function(rows, labels, seed=seed) if self.name == "inlp" else self.function(rows, labels)

    def fit_shuffled(
        self, eraser: Eraser, rows: Rows, subset: RowSubset, seed: int, rng: np.random.Generator
    ) -> Eraser:
        """Fit the control for `eraser`: the same method on the `rows` of `subset`, with its labels shuffled."""
        examples = subset.rows["example"].to_numpy()
        (labels,) = shuffle_labels(subset.labels, get_label_groupings(subset.labels, examples, subset.groups), rng)
        if eraser.rounds is None or _unwrap_partial(self.function) is not inlp:
            return self.fit(rows, labels, seed)
        # On shuffled labels INLP would stop at rank 0, so it runs for as many rounds as it did for `eraser`.
        round_count = int(eraser.rounds["round"].max())
        fixed_rounds = replace(self, function=partial(self.function, min_rounds=round_count, max_rounds=round_count))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "INLP never reached")
            return fixed_rounds.fit(rows, labels, seed)

    def _fit_user_function(self, rows: Rows, labels: Labels) -> Eraser:
        """Call the function, validate its result, and record what a built-in method would record."""
        # The controls reuse the rows and labels, so the function gets copies that it may modify.
        row_copy = rows.to(torch.promote_types(rows.dtype, torch.float32), copy=True)
        result = self.function(row_copy, (labels if isinstance(labels, pd.DataFrame) else as_array(labels)).copy())
        if not isinstance(result, Eraser):
            raise TypeError(f"method {self.name} must return a tlp.Eraser, got {type(result).__name__}.")
        if result.width != rows.shape[1]:
            raise ValueError(f"method {self.name} must return an eraser of width {rows.shape[1]}, got {result.width}.")
        eraser = copy.copy(result)
        eraser.method = self.name
        eraser.provenance = get_provenance(rows) | {"fit": {"rows": len(rows)}} | result.provenance
        intact = as_rows(rows)
        with torch.no_grad():
            mean_square = float((eraser(intact) - intact).square().sum(1).mean())
        if not np.isfinite(mean_square):
            raise ValueError(f"method {self.name} returned an eraser whose output contains NaN or infinity.")
        eraser.record_change(mean_square, float(intact.var(0, correction=0).sum()))
        return eraser


def as_erasure_method(method: Method) -> ErasureMethod:
    """Convert the `method` argument: the name of a built-in method, or a function `(rows, labels) -> Eraser`."""
    for name, function in _BUILTIN_METHODS.items():
        if method is function or (isinstance(method, str) and method == name):
            return ErasureMethod(name, function, is_builtin=True)
    if not callable(method) or isinstance(method, Eraser):
        raise ValueError(
            f"method must be one of {', '.join(map(repr, _BUILTIN_METHODS))}, or a function (rows, labels) -> Eraser, "
            f"got {reprlib.repr(method)}."
        )
    wrapped = _unwrap_partial(method)
    name = getattr(method, "__name__", getattr(wrapped, "__name__", type(wrapped).__name__))
    return ErasureMethod(name, method, is_builtin=False)


def as_erasure_methods(method: Method | Sequence[Method]) -> list[ErasureMethod]:
    """Convert one method or a sequence of methods to a list of methods with distinct names."""
    by_name: dict[str, ErasureMethod] = {}
    methods: Any = method if pd.api.types.is_list_like(method) else [method]
    for converted in map(as_erasure_method, methods):
        if by_name.setdefault(converted.name, converted) != converted:
            raise ValueError(
                f"method contains two different methods named {converted.name!r}. Results are keyed by name, so "
                "give each function a distinct __name__."
            )
    if not by_name:
        raise ValueError(f"method must contain at least one method, got {method!r}.")
    return list(by_name.values())


def get_display_name(method_name: object) -> str:
    """Return the spelling of a method's name in sentences and figures."""
    return _DISPLAY_NAMES.get(str(method_name), str(method_name))


def get_label_groupings(labels: np.ndarray, examples: np.ndarray, *coarser: np.ndarray) -> list[np.ndarray]:
    """Return the units that a shuffle must respect: none if the labels belong to words rather than to texts.

    The labels within one text may be so alike that permuting them there would leave most of them correct.
    """
    has_word_labels = pd.Series(labels).groupby(examples).nunique().max() > 1
    return [] if has_word_labels else [*coarser, examples]


def require_erasable(plan: ExtractionPlan) -> None:
    """Raise `ValueError` if editing the tokens cannot erase a label from the rows of `plan`."""
    if plan.pool == "max":
        raise ValueError(
            'With pool="max" a row is not a linear function of its tokens, so no edit of the tokens can erase it. '
            'Use "last" or "mean".'
        )


def erase_for_probing(eraser: Eraser, train: Rows, *held_out: Rows) -> list[Rows]:
    """Erase each matrix, and zero the dimensions in which only rounding error remains.

    A probe standardizes its input, so it would amplify that error and decode the label from it.
    """
    erased = [eraser(rows) for rows in (train, *held_out)]
    is_empty = erased[0].float().std(0) < _RELATIVE_ROUNDING_ERROR * train.float().std(0)
    return [rows.masked_fill_(is_empty, 0) for rows in erased]


def _unwrap_partial(function: Callable[..., Eraser]) -> Callable[..., Eraser]:
    return _unwrap_partial(function.func) if isinstance(function, partial) else function
