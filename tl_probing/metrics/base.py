"""The base class of metrics, and the conversion of a `metric` argument."""

import inspect
import reprlib
from annotationlib import Format
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.artifacts.kinds import get_uncached_attributes
from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import Position, as_position, require_every_example
from tl_probing.lens.runner.readout import FullLogitsReadout, Readout, Rows
from tl_probing.lens.tokenization.tokens import Tokens

type Logits = Float[Tensor, "row vocab"]


class MetricTerm(NamedTuple):
    """One term of a metric: the tokens to run (the prompts, then any answer tokens), and their readout."""

    tokens: Tokens
    readout: Readout | FullLogitsReadout


class Metric:
    """A value for each prompt: the mean of `score` over the positions `pos`.

    A subclass defines `score`, and may set the attributes below on the class or on an instance.

    Attributes:
        pos: The positions to score in each prompt, in any form that `Edit.at` accepts. The default is -1.
        token_ids: The tokens whose logits `score` receives, in this order. The default, None, means the whole
            vocabulary, which is slower.
        name: The label in results and plots. The default is "metric".
    """

    pos: Position = -1
    token_ids: Sequence[int] | Int[Tensor, " vocab"] | None = None
    name: str = "metric"

    def score(self, logits: Logits, examples: Rows) -> Float[Tensor, " row"]:
        """Score rows of logits. A row is one position of one prompt under one variant.

        Rows arrive in any order and grouping, so each score must depend on its row alone. An override may declare
        two more parameters, which are then passed by name. `unedited_logits` is like `logits`, from the run without
        edits. `next_tokens` is a NumPy array with the id of the token after each position; a prompt's last position
        is then not scored.

        Args:
            logits: Float32 logits on the model's device, as `[row, vocab]`, or `[row, len(token_ids)]`.
            examples: A NumPy array with the index of each row's prompt.

        Returns:
            One score per row, as `[row]`.

        Raises:
            NotImplementedError: If the subclass does not define it, as in the built-in metrics of answers.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define score(logits, examples).")

    @property
    def continues_prefill(self) -> bool:
        """Whether a chat's final assistant message stays open, so that the last position predicts the rest of it."""
        return as_position(self.pos) == -1 and not self._needs_input("next_tokens")

    @property
    def requires_causal_model(self) -> bool:
        """Whether logits are read as predictions of the next token, which a bidirectional model does not make."""
        return as_position(self.pos) == -1 or self._needs_input("next_tokens")

    def _needs_input(self, name: str) -> bool:
        return name in inspect.signature(self.score, annotation_format=Format.STRING).parameters

    def _get_cross_entropy_targets(self, next_tokens: Rows | None) -> Rows | None:
        """Return the tokens whose cross-entropy `score` is, or None if it is another function."""
        return None

    def _build_terms(self, model: Model, prompts: Tokens) -> list[MetricTerm]:
        """Validate this metric against the prompts, and return the terms whose values sum to it."""
        selection = prompts.select(self.pos)
        next_tokens = None
        if self._needs_input("next_tokens"):
            selection = selection.select_rows(selection.position < prompts.lengths[selection.example] - 1)
            next_tokens = np.array(
                [prompts.ids[example][position + 1] for example, position in zip(*selection, strict=True)]
            )
        else:
            require_every_example(selection, len(prompts), self.pos)

        def score_rows(logits: Logits, rows: Rows, unedited_logits: Logits | None) -> Tensor:
            inputs: dict[str, Any] = {} if unedited_logits is None else {"unedited_logits": unedited_logits}
            if next_tokens is not None:
                inputs["next_tokens"] = next_tokens[rows]
            scores = torch.as_tensor(self.score(logits, selection.example[rows], **inputs)).detach().cpu().double()
            if scores.shape != (len(rows),):
                raise ValueError(
                    f"{type(self).__name__}.score must return one number for each row of logits, "
                    f"as shape ({len(rows)},), got shape {tuple(scores.shape)}."
                )
            return scores

        # A store identifies a metric by its scores on fixed logits. A user's metric can be constant on those, as an
        # accuracy is, so its attributes are hashed too.
        is_built_in = type(self).__module__.startswith(f"{__package__}.")
        readout = Readout(
            selection,
            weights=1 / np.bincount(selection.example)[selection.example],
            score=score_rows,
            vocabulary=None if self.token_ids is None else _as_vocabulary(self.token_ids, model.cfg.d_vocab),
            needs_unedited_logits=self._needs_input("unedited_logits"),
            parameters=None if is_built_in else sorted(get_uncached_attributes(self).items()),
            target_ids=self._get_cross_entropy_targets(next_tokens),
        )
        return [MetricTerm(prompts, readout)]


class _FunctionMetric(Metric):
    """A user's function of the logits of all prompts and positions."""

    requires_causal_model = False

    def __init__(self, function: Callable[[Float[Tensor, "batch pos vocab"]], Any]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", "metric").replace("<lambda>", "metric")

    def _build_terms(self, model: Model, prompts: Tokens) -> list[MetricTerm]:
        return [MetricTerm(prompts, FullLogitsReadout(self.function))]


type AnyMetric = Metric | Callable[[Tensor], Any]


def as_metric(metric: AnyMetric) -> Metric:
    """Convert a `metric` argument, which is a `Metric` or a function of the logits."""
    if isinstance(metric, type) and issubclass(metric, Metric):
        raise TypeError(f"metric must be an instance, such as {metric.__name__}(...), not the class.")
    if not isinstance(metric, Metric):
        if not callable(metric):
            raise TypeError(
                f"metric must be a tlp.Metric, such as tlp.LogitDiff, or a function of the logits, got {metric!r}."
            )
        return _FunctionMetric(metric)
    if type(metric).score is Metric.score and type(metric)._build_terms is Metric._build_terms:
        raise TypeError(f"metric={type(metric).__name__} must define score(logits, examples).")
    return metric


def _as_vocabulary(token_ids: Any, vocabulary_size: int) -> Int[Tensor, " vocab"]:
    ids = np.asarray(token_ids.cpu() if isinstance(token_ids, Tensor) else token_ids)
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocabulary_size:
        raise ValueError(
            f"token_ids must be a non-empty list of integers from 0 to {vocabulary_size - 1}, "
            f"got {reprlib.repr(token_ids)}."
        )
    return torch.tensor(ids.tolist(), device="cpu")
