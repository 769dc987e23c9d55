"""The KL divergence between the unedited and the edited output distribution."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from tl_probing.lens.positions.selection import Position
from tl_probing.lens.runner.readout import Rows
from tl_probing.metrics.base import Logits, Metric

# The temporary tensors of a block of this size stay in the CPU's cache.
_CPU_BLOCK_ELEMENTS = 1 << 18
# Above this value of log(q / p), a term equals q within rounding error. The bound keeps q / p from overflowing.
_MAX_LOG_RATIO = 30


@dataclass(eq=False)
class KL(Metric):
    """KL(unedited || edited) of the next-token distribution, in nats.

    Args:
        pos: The positions to average over. A bidirectional model requires a value other than the default.
    """

    pos: Position = -1
    name = "KL from the unedited run"

    def score(self, logits: Logits, examples: Rows, unedited_logits: Logits) -> Float[Tensor, " row"]:  # type: ignore[override]
        """Compute the divergence of each row.

        Args:
            logits: Edited logits, as `[row, vocab]`.
            examples: The index of each row's prompt.
            unedited_logits: The same rows from the run without edits.

        Returns:
            One non-negative divergence per row.
        """
        block_size = max(1, _CPU_BLOCK_ELEMENTS // logits.shape[1] if logits.is_cpu else len(logits))
        blocks = map(_compute_divergence, unedited_logits.split(block_size), logits.split(block_size), strict=True)
        return torch.cat(list(blocks))


def _compute_divergence(p_logits: Logits, q_logits: Logits) -> Float[Tensor, " row"]:
    """Sum the non-negative terms `q - p - p log(q / p)`, so that cancellation cannot hide a small divergence."""
    log_q = q_logits.log_softmax(1)
    log_p = torch.maximum(p_logits.log_softmax(1), log_q - _MAX_LOG_RATIO)
    log_ratio = log_q - log_p
    return (log_p.exp() * (log_ratio.expm1() - log_ratio)).sum(1)
