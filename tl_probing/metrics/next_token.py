"""Metrics of how well a text's next tokens are predicted."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.lens.positions.selection import Position
from tl_probing.lens.runner.readout import Rows
from tl_probing.metrics.base import Logits, Metric


@dataclass(eq=False)
class Loss(Metric):
    """Each prompt's mean next-token loss, in nats.

    Args:
        pos: The positions whose predictions are scored. The default excludes the prediction made at BOS;
            `slice(0, None)` gives TransformerLens's loss.
    """

    pos: Position = "all"
    name = "loss"

    def score(self, logits: Logits, examples: Rows, next_tokens: Rows) -> Float[Tensor, " row"]:  # type: ignore[override]
        """Compute the cross-entropy of each row.

        Args:
            logits: Logits, as `[row, vocab]`.
            examples: The index of each row's prompt.
            next_tokens: The id of each row's next token.

        Returns:
            The negative log-probability of each next token.
        """
        return compute_cross_entropy(logits, next_tokens)

    def _get_cross_entropy_targets(self, next_tokens: Rows | None) -> Rows | None:
        # A subclass may compute another score.
        return next_tokens if type(self).score is Loss.score else None


@dataclass(eq=False)
class Accuracy(Metric):
    """The fraction of each prompt's predictions whose most probable token is the next token.

    Args:
        pos: The positions whose predictions are scored. The default excludes the prediction made at BOS.
    """

    pos: Position = "all"
    name = "next-token accuracy"

    def score(self, logits: Logits, examples: Rows, next_tokens: Rows) -> Float[Tensor, " row"]:  # type: ignore[override]
        """Compare each row's most probable token with its next token.

        Args:
            logits: Logits, as `[row, vocab]`.
            examples: The index of each row's prompt.
            next_tokens: The id of each row's next token.

        Returns:
            1 where they are equal, and 0 elsewhere.
        """
        return compute_top_token_matches(logits, next_tokens)


def compute_cross_entropy(logits: Logits, token_ids: Rows) -> Float[Tensor, " row"]:
    """Return the negative log-probability of one token in each row."""
    return -logits.log_softmax(1)[np.arange(len(token_ids)), token_ids]  # type: ignore[index]


def compute_top_token_matches(logits: Logits, token_ids: Rows) -> Float[Tensor, " row"]:
    """Return 1 for each row whose most probable token is its entry of `token_ids`, and otherwise 0."""
    # On a CPU, `max` is faster than `argmax`.
    return (logits.max(1).indices.cpu() == torch.from_numpy(token_ids)).double()
