"""Tokenizing prompts and answers together, and finding the token boundary between them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.tokenized_text import TokenizedText
from tl_probing.lens.positions.tokenizer_calls import call_tokenizer
from tl_probing.lens.tokenization.answers import Answer
from tl_probing.lens.tokenization.common_prefix import count_common_prefix
from tl_probing.lens.tokenization.tokens import Tokens

# An answer changes only the end of its prompt's tokenization, so long prompts are not tokenized again.
_TAIL_TOKEN_COUNT = 4
# Unicode names of the letters of scripts that put no space between words. Korean attaches particles to words.
_UNSPACED_SCRIPT = re.compile(
    "CJK|IDEOGRAPHIC|HIRAGANA|KATAKANA|BOPOMOFO|HANGUL|FULLWIDTH|THAI|LAO|KHMER|MYANMAR|TIBETAN|JAVANESE|BALINESE"
)

type TokenIds = tuple[int, ...]


def tokenize_answers(
    model: Model, prompts: Tokens, answers: Sequence[Sequence[Answer]], *, exact: bool
) -> tuple[Tokens, list[list[TokenIds]]]:
    """Return the prompts as they are tokenized when their answers follow, and the tokens of each answer.

    A prompt's trailing space moves into the answer if the tokenizer joins the two. No other character does, since
    the metric is conditional on it. With `exact`, the prompts keep their tokens and spaces are not checked.
    """
    pairs = [
        (index, answer)
        for index, alternatives in enumerate(answers)
        for answer in alternatives
        if isinstance(answer, str)
    ]
    if not pairs:
        return prompts, [list(map(tuple, alternatives)) for alternatives in answers]  # type: ignore[arg-type]
    assert prompts.tokenized_texts is not None
    tokenizer = model.tokenizer
    tail_ids = [tuple(ids[-_TAIL_TOKEN_COUNT:]) for ids in prompts.ids]
    decoded = {ids: tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in set(tail_ids)}
    tails = [decoded[ids] for ids in tail_ids]
    splitter = _BoundarySplitter(tokenizer, {(tails[example], answer) for example, answer in pairs})

    tokenized_texts, sequences = [], []
    for example, (prompt, tail, alternatives) in enumerate(zip(prompts.tokenized_texts, tails, answers, strict=True)):
        splits = []
        for answer in alternatives:
            if not isinstance(answer, str):
                splits.append((prompt.ids, answer))
            elif exact:
                splits.append((prompt.ids, splitter.get_continuation(answer)))
            else:
                _require_one_space(prompt, tail, answer, example)
                splits.append(splitter.split(prompt, tail, answer))
        # If the answers split the prompt differently, the tokens that they do not share belong to each answer.
        shared_ids, _ = splits[0]
        for ids, _ in splits[1:]:
            shared_ids = shared_ids if ids is shared_ids else shared_ids[: count_common_prefix(shared_ids, ids)]
        tokenized_texts.append(prompt if shared_ids == prompt.ids else _replace_ids(prompt, shared_ids))
        sequences.append([(*ids[len(shared_ids) :], *answer_ids) for ids, answer_ids in splits])
    return prompts.replace_tokenized_texts(tokenized_texts), sequences


class _BoundarySplitter:
    """Tokenizes, in one batch, every text that is needed to split these pairs of a prompt's tail and an answer."""

    def __init__(self, tokenizer: Any, pairs: set[tuple[str, str]]) -> None:
        answers = {*(answer, " " + answer) for _, answer in pairs}
        answer_texts = {"\n", *answers, *("\n" + answer for answer in answers)}
        texts = list(answer_texts | {*(tail, tail + answer) for tail, answer in pairs})
        encoded = call_tokenizer(
            tokenizer, texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]
        self._ids = dict(zip(texts, map(tuple, encoded), strict=True))

    def get_continuation(self, answer: str) -> TokenIds:
        """Return the answer's tokens such that none includes a character of the prompt."""
        # Alone, SentencePiece would put a space before the answer. After a line break it adds nothing.
        line_break = self._ids["\n"]
        joined_ids = self._ids["\n" + answer]
        ids = joined_ids[len(line_break) :] if joined_ids[: len(line_break)] == line_break else self._ids[answer]
        if not ids:
            raise ValueError(f"The answer {answer!r} has no tokens.")
        return ids

    def split(self, prompt: TokenizedText, tail: str, answer: str) -> tuple[list[int], TokenIds]:
        """Return the prompt's tokens and the answer's tokens."""
        tail_ids = self._ids[tail]
        joined_ids = self._ids[tail + answer]
        shared_count = count_common_prefix(tail_ids, joined_ids)
        if shared_count == len(tail_ids) < len(joined_ids):
            return prompt.ids, joined_ids[shared_count:]
        moves_space = tail.endswith(" ")
        answer_ids = self.get_continuation(" " + answer if moves_space else answer)
        removed_ids = tail_ids[shared_count:]
        added_ids = joined_ids[shared_count : -len(answer_ids)]
        prefix_ids = prompt.ids[: len(prompt.ids) - len(removed_ids)]
        is_applicable = joined_ids[shared_count:] == added_ids + answer_ids and (*prefix_ids, *removed_ids) == tuple(
            prompt.ids
        )
        # The tokens of a chat template are what the model reads before it generates, whatever follows them.
        if is_applicable and prefix_ids and (moves_space or not prompt.messages):
            return [*prefix_ids, *added_ids], answer_ids
        return prompt.ids, self.get_continuation(answer)


def _replace_ids(prompt: TokenizedText, ids: list[int]) -> TokenizedText:
    source = prompt.source
    if source is not None and not prompt.tokenizer.decode(ids[-_TAIL_TOKEN_COUNT:]).endswith(source[-2:]):
        source = source.removesuffix(" ")
    return replace(prompt, ids=ids, source=source)


def _require_one_space(prompt: TokenizedText, tail: str, answer: str, example: int) -> None:
    """Reject an answer whose tokens would be improbable merely because a space is missing or doubled."""
    if tail.endswith(" ") and answer.startswith(" ") and tail[-2:].strip() and answer[:2].strip():
        problem, suggestion = "repeats the prompt's trailing space", answer[1:]
    elif _lacks_space(tail, answer) and not _ends_with_template_text(prompt):
        problem, suggestion = "has no leading space", " " + answer
    else:
        return
    raise ValueError(
        f"Prompt {example} ends with {tail!r}, and its answer {answer!r} {problem}. Pass {suggestion!r}, "
        "or pass exact=True to the metric to score exactly these tokens."
    )


def _lacks_space(tail: str, answer: str) -> bool:
    last, first = tail[-1:], answer[0]
    if last.isdecimal():
        return _is_spaced_letter(first)
    ends_with_word = _is_spaced_letter(last) or (last in ".,:;!?" and _is_spaced_letter(tail[-2:-1]))
    return ends_with_word and (_is_spaced_letter(first) or first.isdecimal())


def _is_spaced_letter(character: str) -> bool:
    is_letter = bool(character) and unicodedata.category(character)[0] in "LM"
    return is_letter and not _UNSPACED_SCRIPT.search(unicodedata.name(character, ""))


def _ends_with_template_text(prompt: TokenizedText) -> bool:
    if not prompt.messages or prompt.source is None:
        return False
    content = prompt.messages[-1].content
    return content is None or content.end < len(prompt.source)
