"""Metrics of how well a masked language model predicts each token at that token's position."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from tl_probing.data.arguments import as_integer, require_choice
from tl_probing.lens.models.interface import Model, is_causal
from tl_probing.lens.positions.selection import Position, Selection
from tl_probing.lens.runner.readout import Readout, Rows
from tl_probing.lens.tokenization.masking import find_maskable_tokens, mask_tokens
from tl_probing.lens.tokenization.tokens import Tokens
from tl_probing.metrics.base import Logits, Metric, MetricTerm
from tl_probing.metrics.next_token import compute_cross_entropy, compute_top_token_matches


@dataclass(eq=False)
class MaskedMetric(Metric, ABC):
    """The mean, over a prompt's tokens, of a score of the logits at each token's position against its id."""

    pos: Position = "all"
    _: KW_ONLY
    masked: bool = True
    mask_token_id: int | None = None

    continues_prefill = False
    requires_causal_model = False
    _quantity = ""

    def __post_init__(self) -> None:
        require_choice("masked", self.masked, (True, False))
        if self.mask_token_id is not None and not self.masked:
            raise ValueError(f"mask_token_id={self.mask_token_id} does not apply with masked=False.")
        self.name = f"{'masked' if self.masked else 'unmasked'}-token {self._quantity}"

    @abstractmethod
    def _score_targets(self, logits: Logits, target_ids: Rows) -> Float[Tensor, " row"]: ...

    def _get_mask_token_id(self, model: Model) -> int:
        if self.mask_token_id is not None:
            return as_integer("mask_token_id", self.mask_token_id, 0, model.cfg.d_vocab - 1)
        if (mask_token_id := getattr(model.tokenizer, "mask_token_id", None)) is None:
            raise ValueError(f"This model has no tokenizer with a mask token. Pass mask_token_id to {self!r}.")
        return mask_token_id

    def _select_targets(self, model: Model, prompts: Tokens) -> Selection:
        """Return the tokens to predict: those at `pos`, except for special tokens."""
        if is_causal(model):
            raise ValueError(
                f"metric={type(self).__name__} requires a masked language model such as BERT, but this model is "
                "causal. Use tlp.Loss() or tlp.Accuracy()."
            )
        selection = prompts.select(self.pos)
        return selection.select_rows(find_maskable_tokens(model, prompts, selection))

    def _build_readout(self, prompts: Tokens, targets: Selection, rows: Rows | slice = slice(None)) -> Readout:
        """Return the readout of some `rows` of `targets`. The weights of all of a prompt's targets sum to 1."""
        selection = targets.select_rows(rows)
        target_ids = prompts.get_ids(selection)
        return Readout(
            selection,
            weights=1 / np.bincount(targets.example)[selection.example],
            score=lambda logits, rows, _: self._score_targets(logits, target_ids[rows]).cpu().double(),
            # An accuracy is constant on the logits with which a store identifies a metric.
            parameters=(self.name, target_ids),
            target_ids=target_ids if isinstance(self, MaskedLoss) else None,
        )

    def _build_terms(self, model: Model, prompts: Tokens) -> list[MetricTerm]:
        targets = self._select_targets(model, prompts)
        if not len(targets.example):
            raise ValueError(f"{self!r} selects only special tokens, such as [CLS] and [SEP], which are not scored.")
        if not self.masked:
            return [MetricTerm(prompts, self._build_readout(prompts, targets))]
        # Term k masks the k-th target of every prompt that has one.
        mask_token_id = self._get_mask_token_id(model)
        term_index = pd.Series(targets.example).groupby(targets.example).cumcount().to_numpy()
        readouts = [self._build_readout(prompts, targets, term_index == index) for index in range(term_index.max() + 1)]
        return [MetricTerm(mask_tokens(prompts, readout.selection, mask_token_id), readout) for readout in readouts]


class MaskedLoss(MaskedMetric):
    """Each prompt's mean loss, in nats, of a masked language model's prediction of each token at its own position.

    Tokens are masked one at a time, so a sweep runs the prompts once for each scored token. In `amnesic`, only the
    tokens that word or token rows are read from are scored, and those rows are extracted masked too.

    Args:
        pos: The tokens to predict. Special tokens such as [CLS], [SEP] and [MASK] are never scored.
        masked: Replace the predicted token by the mask token. With False the model sees the token, in a single pass.
        mask_token_id: The id of the mask token. By default, the tokenizer's.

    Raises:
        ValueError: If `mask_token_id` is given with `masked=False`. Using the metric on a causal model raises too.
    """

    _quantity = "loss"

    def _score_targets(self, logits: Logits, target_ids: Rows) -> Float[Tensor, " row"]:
        return compute_cross_entropy(logits, target_ids)


class MaskedAccuracy(MaskedMetric):
    """The fraction of each prompt's tokens that are a masked language model's top prediction at their own position.

    Args:
        pos: As for `MaskedLoss`.
        masked: As for `MaskedLoss`.
        mask_token_id: As for `MaskedLoss`.

    Raises:
        ValueError: As for `MaskedLoss`.
    """

    _quantity = "accuracy"

    def _score_targets(self, logits: Logits, target_ids: Rows) -> Float[Tensor, " row"]:
        return compute_top_token_matches(logits, target_ids)
