"""Metrics of given answers that follow the prompt."""

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import islice, zip_longest

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from tl_probing.data.arguments import require_choice
from tl_probing.lens.models.interface import Model
from tl_probing.lens.runner.readout import Readout, Rows
from tl_probing.lens.tokenization.answer_boundary import TokenIds, tokenize_answers
from tl_probing.lens.tokenization.answers import convert_answers
from tl_probing.lens.tokenization.tokens import Tokens, get_token_strings, require_within_context
from tl_probing.metrics.base import Logits, Metric, MetricTerm
from tl_probing.metrics.next_token import compute_cross_entropy

type Answer = str | int | np.ndarray | Tensor
type Answers = Answer | Collection[Answer | Collection[Answer]]
# For each prompt, its distinct alternatives.
type TokenizedAnswers = list[list[TokenIds]]


@dataclass(eq=False)
class _AnswerMetric(Metric):
    """A metric whose terms depend on the tokenization of its answers, so it builds them without `score`."""

    _: KW_ONLY
    exact: bool = False

    def _tokenize_answers(
        self, model: Model, prompts: Tokens, *names: str, allow_alternatives: bool
    ) -> tuple[Tokens, list[TokenizedAnswers]]:
        """Return the re-tokenized prompts, and the tokenized answers of each attribute in `names`."""
        require_choice("exact", self.exact, (True, False))
        sides = [
            convert_answers(model, name, getattr(self, name), len(prompts), allow_alternatives=allow_alternatives)
            for name in names
        ]
        joined = [[*answers for answers in prompt_sides] for prompt_sides in zip(*sides, strict=True)]
        prompts, sequences = tokenize_answers(model, prompts, joined, exact=self.exact)
        iterators = list(map(iter, sequences))
        return prompts, [
            [sorted(set(islice(ids, len(answers)))) for ids, answers in zip(iterators, side, strict=True)]
            for side in sides
        ]


@dataclass(eq=False)
class LogitDiff(_AnswerMetric):
    """The log-probability of the `correct` answer minus that of the `wrong` one, in nats.

    For answers of one token, this is the difference of their logits at the last position.

    Args:
        correct: One answer (a string or an id) for all prompts, a `set` of answers for all, the result of
            `model.to_tokens`, or a list with an entry per prompt: an answer, or a list or set of them. Alternatives
            are averaged. A string may be several tokens, and is tokenized together with its prompt.
        wrong: As for `correct`.
        exact: Append each string's tokens to the prompt's, without moving or checking a space between them.
    """

    correct: Answers
    wrong: Answers
    name = "logit difference"

    def _build_terms(self, model: Model, prompts: Tokens) -> list[MetricTerm]:
        prompts, sides = self._tokenize_answers(model, prompts, "correct", "wrong", allow_alternatives=True)
        for example, (correct, wrong) in enumerate(zip(*sides, strict=True)):
            if correct == wrong:
                raise ValueError(f"Prompt {example} has the same correct and wrong answer.")
        if any(len(ids) > 1 for side in sides for answers in side for ids in answers):
            return _build_difference_terms(model, prompts, *sides)
        (correct_ids, is_correct), (wrong_ids, is_wrong) = map(_pad_answer_ids, sides)
        vocabulary, columns = torch.cat([correct_ids, wrong_ids], dim=1).unique(return_inverse=True)
        weights = torch.cat([F.normalize(is_correct, p=1), -F.normalize(is_wrong, p=1)], dim=1)

        def score(logits: Logits, rows: Rows, _: None) -> Tensor:
            return (logits.cpu().gather(1, columns[rows]) * weights[rows]).sum(1)

        return [MetricTerm(prompts, Readout(prompts.select(-1), np.ones(len(prompts)), score, vocabulary))]


@dataclass(eq=False)
class ProbabilityMass(_AnswerMetric):
    """The next-token probability of a set of tokens.

    Args:
        answers: As for `LogitDiff`, but each must be one token.
        exact: As for `LogitDiff`.
    """

    answers: Answers
    name = "probability mass"

    def _build_terms(self, model: Model, prompts: Tokens) -> list[MetricTerm]:
        prompts, (answer_sets,) = self._tokenize_answers(model, prompts, "answers", allow_alternatives=True)
        for example, answers in enumerate(answer_sets):
            if len(longest := max(answers, key=len)) > 1:
                raise ValueError(
                    f"An answer for prompt {example} is {len(longest)} tokens, {get_token_strings(model, longest)}, "
                    "but ProbabilityMass reads one. tlp.LogProb and tlp.LogitDiff score answers of several tokens."
                )
        token_ids, is_answer = _pad_answer_ids(answer_sets)

        def score(logits: Logits, rows: Rows, _: None) -> Tensor:
            return (logits.softmax(1).gather(1, token_ids[rows].to(logits.device)).cpu() * is_answer[rows]).sum(1)

        return [MetricTerm(prompts, Readout(prompts.select(-1), np.ones(len(prompts)), score))]


@dataclass(eq=False)
class LogProb(_AnswerMetric):
    """The log-probability, in nats, that the prompt continues with the answer, which may be several tokens.

    An edit's positions count within the prompt. Only `during="both"` or `"new"` edits the answer's tokens.

    Args:
        answers: A string or an id for all prompts, the result of `model.to_tokens`, or a list with one per prompt:
            a string, an id or a list of ids. A string is tokenized together with its prompt.
        exact: As for `LogitDiff`.
    """

    answers: Answers
    name = "log-probability"

    def _build_terms(self, model: Model, prompts: Tokens) -> list[MetricTerm]:
        prompts, (answers,) = self._tokenize_answers(model, prompts, "answers", allow_alternatives=False)
        return [_build_sequence_term(model, prompts, [ids for (ids,) in answers], np.ones(len(prompts)))]


def _build_sequence_term(
    model: Model, prompts: Tokens, answers: Sequence[TokenIds], weights: Float[np.ndarray, " prompt"]
) -> MetricTerm:
    """Return the term for each answer's log-probability times its weight."""
    tokens = prompts.append_continuations([answer[:-1] for answer in answers])
    require_within_context(model, tokens)
    selection = tokens.select([slice(length - 1, None) for length in prompts.lengths.tolist()])
    targets = np.array([*answer for answer in answers])
    readout = Readout(
        selection,
        weights=-weights[selection.example],
        score=lambda logits, rows, _: compute_cross_entropy(logits, targets[rows]),
        target_ids=targets,
    )
    return MetricTerm(tokens, readout)


def _build_difference_terms(
    model: Model, prompts: Tokens, correct: TokenizedAnswers, wrong: TokenizedAnswers
) -> list[MetricTerm]:
    weighted = [
        [(ids, sign / len(answers)) for sign, answers in zip((1, -1), sides, strict=True) for ids in answers]
        for sides in zip(correct, wrong, strict=True)
    ]
    # Each term scores one answer of every prompt. A prompt that has fewer answers gets the weight 0.
    terms = (zip(*term, strict=True) for term in zip_longest(*weighted, fillvalue=((0,), 0.0)))
    return [_build_sequence_term(model, prompts, answers, np.array(weights)) for answers, weights in terms]


def _pad_answer_ids(
    answer_sets: TokenizedAnswers,
) -> tuple[Int[Tensor, "prompt answer"], Float[Tensor, "prompt answer"]]:
    """Return the ids of each prompt's one-token answers, padded with its last, and a mask that is 0 at the padding."""
    counts = np.array([len(answers) for answers in answer_sets])[:, None]
    token_ids = np.array([ids[0] for answers in answer_sets for ids in answers])
    columns = np.arange(counts.max())
    indices = counts.cumsum(0) - counts + np.minimum(columns, counts - 1)
    return torch.from_numpy(token_ids[indices]), torch.from_numpy(columns < counts).double()
