"""Scoring generated text: the user's scorer, and repetition."""

import copy
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from tl_probing.artifacts.distributed import run_on_main_rank

# Takes the prompts and one reply to each, and returns one number for each reply.
type ReplyScorer = Callable[[list[Any], list[str]], ArrayLike]

NGRAM_LENGTH = 3
_SAMPLE_REPLIES = ("This is a short reply.", "Here is another one, which is a little longer.", "Yes.")


def validate_scorer(scorer: ReplyScorer, prompts: Sequence[Any], generate_sample: Callable[[], list[str]]) -> None:
    """Call `scorer` on a few replies, so that a faulty one fails before any long work.

    `generate_sample` returns the model's replies to the first prompts. It is called only if the scorer raises an
    exception on fixed sentences, which a scorer for one kind of reply may do.
    """
    require_callable_scorer(scorer)

    def run_check() -> None:
        replies = list(_SAMPLE_REPLIES)
        try:
            scores = _call_scorer(scorer, prompts, [(index % len(prompts), text) for index, text in enumerate(replies)])
        except Exception:
            replies = generate_sample()
            scores = _call_scorer(scorer, prompts, list(enumerate(replies)))
        _as_scores(scores, len(replies))

    run_on_main_rank(run_check)


def require_callable_scorer(scorer: object) -> None:
    if not callable(scorer):
        raise TypeError(f"scorer must be a function of (prompts, replies), got {reprlib.repr(scorer)}.")


def score_replies(
    scorer: ReplyScorer, prompts: Sequence[Any], examples: Int[np.ndarray, " reply"], texts: Sequence[str]
) -> Float[np.ndarray, " reply"]:
    """Return the score of each reply. The main process calls `scorer` once, with each distinct reply to a prompt."""
    indices, distinct = pd.MultiIndex.from_arrays([examples, list(texts)]).factorize()
    return run_on_main_rank(lambda: _as_scores(_call_scorer(scorer, prompts, list(distinct)), len(distinct)))[indices]


def compute_repetition(ids: Sequence[int]) -> float:
    """Return the fraction of a reply's token n-grams that occurred earlier in it, or 0 if it has none."""
    ngrams = [tuple(ids[start : start + NGRAM_LENGTH]) for start in range(len(ids) - NGRAM_LENGTH + 1)]
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0


def _call_scorer(scorer: ReplyScorer, prompts: Sequence[Any], replies: Sequence[tuple[int, str]]) -> Any:
    # Each reply gets its own copy of a chat, to which a scorer may append it.
    return scorer([copy.deepcopy(prompts[example]) for example, _ in replies], [text for _, text in replies])


def _as_scores(scores: Any, reply_count: int) -> Float[np.ndarray, " reply"]:
    requirement = f"scorer must return one number for each of the {reply_count} replies"
    if isinstance(scores, list | tuple):
        scores = [score.tolist() if isinstance(score, torch.Tensor) else score for score in scores]
    try:
        array = np.asarray(scores.tolist() if isinstance(scores, torch.Tensor) else scores)
    except ValueError:
        raise ValueError(f"{requirement}, got {reprlib.repr(scores)}.") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{requirement}, got {reprlib.repr(scores)}. Return NaN for a reply that has no score.")
    if array.shape != (reply_count,):
        actual = f"{len(array)} numbers" if array.ndim == 1 else f"the shape {array.shape}"
        raise ValueError(f"{requirement}, got {actual if array.ndim else 'a single number'}.")
    if np.isinf(array).any():
        raise ValueError(f"{requirement}, got {array[np.isinf(array)][0]}. Return NaN for a reply that has no score.")
    return array.astype(float)
