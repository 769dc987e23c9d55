"""Running pools of token scores. Each gives the pooled value of every prefix, and a state from which to continue."""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

type Padded = Float[Tensor, "text token score"]
type Mask = Bool[Tensor, "text token 1"]
# A state of zeros is that of an empty text, and has these entries for each score.
type State = Float[Tensor, "text score 3"]
type Pool = Callable[[Padded, Mask, State], tuple[Padded, State]]

# A padded batch may have this many entries beyond twice its token count. Smaller batches cost more in overhead.
_PADDING_ALLOWANCE = 2048


class RunningPool:
    """Applies a pool to texts whose tokens arrive over several calls."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._states: dict[int, Tensor] = {}

    def update(self, scores: Float[Tensor, "token score"], text: Int[np.ndarray, " token"]) -> Tensor:
        """Return the pool of each token's text so far. A text's tokens must be adjacent and in order."""
        is_first = np.diff(text, prepend=text[0] - 1) != 0
        texts, lengths = text[is_first], np.diff(np.flatnonzero(is_first), append=len(text))
        buckets = bucket_by_length(lengths)
        if len(buckets) == 1:
            return self._update_bucket(scores, texts, lengths)
        tokens = [np.flatnonzero(np.isin(text, texts[bucket])) for bucket in buckets]
        pooled = [
            self._update_bucket(scores[torch.from_numpy(indices)], texts[bucket], lengths[bucket])
            for bucket, indices in zip(buckets, tokens, strict=True)
        ]
        return torch.cat(pooled)[torch.from_numpy(np.concatenate(tokens).argsort())]

    def _update_bucket(
        self, scores: Float[Tensor, "token score"], texts: Int[np.ndarray, " text"], lengths: Int[np.ndarray, " text"]
    ) -> Tensor:
        keys = texts.tolist()
        padded, mask = pad_tokens(scores, lengths)
        empty = scores.new_zeros(scores.shape[1], 3)
        pooled, state = self._pool(padded, mask, torch.stack([self._states.get(key, empty) for key in keys]))
        self._states.update(zip(keys, state, strict=True))
        return pooled[mask[..., 0]]


def bucket_by_length(lengths: Int[np.ndarray, " text"]) -> list[Int[np.ndarray, " member"]]:
    """Partition texts so that padding at most about doubles each bucket. A bucket's indices are sorted."""
    remaining = np.argsort(-lengths, kind="stable")
    buckets = []
    while len(remaining):
        padded_sizes = lengths[remaining[0]] * np.arange(1, len(remaining) + 1)
        count = np.count_nonzero(padded_sizes <= 2 * lengths[remaining].cumsum() + _PADDING_ALLOWANCE)
        buckets.append(np.sort(remaining[:count]))
        remaining = remaining[count:]
    return buckets


def pad_tokens(scores: Float[Tensor, "token score"], lengths: Int[np.ndarray, " text"]) -> tuple[Padded, Mask]:
    """Return the scores of consecutive texts, padded on the right with zeros, and the mask of the tokens."""
    mask = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]).to(scores.device)
    return scores.new_zeros(*mask.shape, scores.shape[1]).index_put_((mask,), scores), mask[..., None]


def pool_first(scores: Padded, mask: Mask, state: State) -> tuple[Padded, State]:
    first = torch.where(state[..., 0] > 0, state[..., 1], scores[:, 0])
    return first[:, None].expand_as(scores), _make_state(first, first)


def pool_mean(scores: Padded, mask: Mask, state: State) -> tuple[Padded, State]:
    sums = state[:, None, :, 1] + scores.cumsum(1)
    counts = state[:, None, :, 2] + mask.cumsum(1)
    return sums / counts, _make_state(sums[:, -1], counts[:, -1])


def pool_max(scores: Padded, mask: Mask, state: State) -> tuple[Padded, State]:
    peaks = torch.maximum(_get_previous(state, 1)[:, None], scores.masked_fill(~mask, -torch.inf).cummax(1).values)
    return peaks, _make_state(peaks[:, -1], peaks[:, -1])


def pool_moving_average(scores: Padded, mask: Mask, state: State, *, decay: float) -> tuple[Padded, State]:
    """Pool by the maximum of `average = decay * average + (1 - decay) * score`, which starts at zero."""
    averages = torch.cat([state[:, None, :, 2], (1 - decay) * scores], dim=1)
    # A parallel scan: each step doubles the number of earlier terms that an entry includes.
    for step in range(scores.shape[1].bit_length()):
        shift = 1 << step
        averages[:, shift:] += decay**shift * averages[:, :-shift]
    peaks, _ = pool_max(averages[:, 1:], mask, state)
    last = averages.take_along_dim(mask.sum(1, keepdim=True), dim=1)[:, 0]
    return peaks, _make_state(peaks[:, -1], last)


def pool_attention(scores: Padded, mask: Mask, state: State) -> tuple[Padded, State]:
    """Average the values, in the second half of `scores`, with the softmax of the queries, in the first half."""
    queries, values = scores.chunk(2, dim=2)
    # The sums of the weights, and of the weighted positive and negative values, as logarithms that cannot overflow.
    terms = torch.stack([queries, queries + values.relu().log(), queries + (-values).relu().log()], dim=2)
    previous = torch.stack([*_get_previous(state, 1).chunk(2, dim=1), _get_previous(state, 2).chunk(2, dim=1)[0]], 1)
    sums = torch.cat([previous[:, None], terms.masked_fill(~mask[..., None], -torch.inf)], dim=1).logcumsumexp(1)
    total, positive, negative = sums[:, 1:].unbind(2)
    state = _make_state(sums[:, -1, :2].flatten(1), negative[:, -1].repeat(1, 2))
    return (positive - total).exp() - (negative - total).exp(), state


def _make_state(first: Float[Tensor, "text score"], second: Float[Tensor, "text score"]) -> State:
    """Entry 0 records that the text has started."""
    return torch.stack([torch.ones_like(first), first, second], dim=2)


def _get_previous(state: State, entry: int) -> Float[Tensor, "text score"]:
    return torch.where(state[..., 0] > 0, state[..., entry], -torch.inf)
