"""The base class of probes that give a whole text one score."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from tl_probing.artifacts.model_identity import require_same_model
from tl_probing.artifacts.provenance import require_same_site
from tl_probing.data.labels import as_labels, encode_classes
from tl_probing.probes.probe import ClassIndices, Folds, Probe, select_dev_rows
from tl_probing.probes.sequence.pooling import Pool, RunningPool
from tl_probing.probes.sequence.sequences import TokenSequences, as_sequences


class SequenceProbe(Probe):
    """A classifier of texts, which scores each token and pools the scores.

    Its `X` is `tlp.group_by_text(acts)[site]`, a list of `[token, d]` matrices, or a `[text, token, d]` array without
    padding, and its `y` has a label for each text.
    """

    seed: int

    @abstractmethod
    def _score_tokens(self, x: Float[Tensor, "token d"]) -> Float[Tensor, "token score"]:
        """Return the scores to pool, each token's independently of the others."""

    @abstractmethod
    def _get_pool(self) -> Pool:
        """Return the function that pools token scores."""

    @abstractmethod
    def _convert_to_logits(self, pooled: Float[Tensor, "token pooled"]) -> Float[Tensor, "token output"]:
        """Return a column for each class, or with two classes the log-odds of the second."""

    def start_stream(self) -> LogitStream:
        """Start scoring texts whose tokens arrive over several calls, as in generation.

        Returns:
            A function of `[token, d]` activations and each token's text index. It returns the `[token, output]` logits
            of each token's text so far. The tokens of one text must be adjacent and in order.
        """
        check_is_fitted(self, "provenance_")
        return LogitStream(self)

    def compute_logits(self, x: Float[Tensor, "row d"]) -> NoReturn:
        """Raise an error, because a single row has no score.

        Args:
            x: Rows of activations.

        Returns:
            Never.

        Raises:
            TypeError: Always.
        """
        raise TypeError(f"{type(self).__name__} scores whole texts, not single rows. Use decision_function.")

    def fit(self, X: Any, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Fit the probe. A fifth of the groups is held out to select its settings.

        Args:
            X: The tokens of each text.
            y: A label of any type for each text.
            groups: A group for each text; a group's texts are held out together. Defaults to those of `X`.

        Returns:
            This probe.

        Raises:
            TypeError: If `X` is a matrix of rows.
            ValueError: If `X` is not finite, or `y` has missing values or fewer than two classes.
        """
        self.validate_parameters()
        sequences = as_sequences(X)
        classes, class_indices = encode_classes(self._validate_targets(y), len(sequences))
        groups = sequences.groups if groups is None else as_labels(groups, len(sequences), "group")
        held_out = select_dev_rows(class_indices, np.arange(len(sequences)) if groups is None else groups, self.seed)
        self._fit_sequences([self], sequences, classes, [class_indices], held_out)
        return self

    def fit_copies(
        self, X: Any, classes: np.ndarray, codes: Sequence[ClassIndices], held_out: Folds | None
    ) -> list[Self]:
        """Fit a copy of this probe to each of several label vectors, such as a task and its control task.

        Args:
            X: The tokens of each text.
            classes: The sorted labels.
            codes: For each copy, each text's index into `classes`.
            held_out: A `[1, text]` mask of the texts on which settings are selected.

        Returns:
            The fitted copies, in the order of `codes`.

        Raises:
            ValueError: If `held_out` is not a single fold.
        """
        self.validate_parameters()
        probes = [clone(self) for _ in codes]
        probes[0]._fit_sequences(probes, as_sequences(X), classes, codes, held_out)
        return probes

    def _fit_sequences(
        self,
        probes: Sequence[Self],
        sequences: Any,
        classes: np.ndarray,
        targets: Sequence[ClassIndices],
        held_out: Folds | None,
    ) -> None:
        if held_out is None or len(held_out) != 1:
            raise ValueError(f"{type(self).__name__} selects its settings on one set of dev texts, so cv must be None.")
        self._fit_probes(probes, sequences, sequences.provenance, classes, targets, held_out)

    def _predict_logits(self, X: Any, transfer: bool) -> Float[Tensor, "text output"]:
        check_is_fitted(self, "provenance_")
        sequences = as_sequences(X)
        if not (transfer or getattr(self, "transfer", False)):
            require_same_model(self.provenance_, sequences.provenance, "This probe")
            require_same_site(self.provenance_, sequences.provenance, "This probe")
        if sequences.width != self.n_features_in_:
            raise ValueError(f"This probe takes tokens of width {self.n_features_in_}, got {sequences.width}.")
        return self._convert_to_logits(self._pool_texts(sequences))

    @torch.no_grad()
    def _pool_texts(self, sequences: TokenSequences) -> Float[Tensor, "text pooled"]:
        pooled = []
        for chunk in sequences.iterate_chunks():
            running = RunningPool(self._get_pool()).update(self._score_tokens(chunk.read()), chunk.get_text_indices())
            pooled.append(running[chunk.lengths.cumsum() - 1])
        return torch.cat(pooled)


class LogitStream:
    """The logits of growing texts under a sequence probe."""

    def __init__(self, probe: SequenceProbe) -> None:
        self._probe = probe
        self._pool = RunningPool(probe._get_pool())

    @torch.no_grad()
    def __call__(self, x: Float[Tensor, "token d"], text: Int[np.ndarray, " token"]) -> Float[Tensor, "token output"]:
        return self._probe._convert_to_logits(self._pool.update(self._probe._score_tokens(x), text))
