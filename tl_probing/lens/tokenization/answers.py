"""Converting a metric's answers to alternatives for each prompt, each a string or token ids."""

import reprlib
from collections.abc import Mapping, Sequence, Set
from numbers import Integral
from typing import Any

import numpy as np
import torch

from tl_probing.lens.models.interface import Model
from tl_probing.lens.tokenization.prompts import TokenBatch, convert_prompts
from tl_probing.lens.tokenization.special_tokens import get_bos_id

type Answer = str | tuple[int, ...]


def convert_answers(
    model: Model, name: str, answers: Any, prompt_count: int, *, allow_alternatives: bool
) -> list[list[Answer]]:
    """Return the alternative answers of each prompt.

    With `allow_alternatives`, a list of ids in a prompt's entry holds alternatives. Otherwise it is one answer.
    """
    if isinstance(answers, Mapping) and "input_ids" not in answers:
        raise TypeError(f"{name} must have one entry per prompt, got the mapping {reprlib.repr(answers)}.")
    if isinstance(answers, Mapping) or (_is_id_array(answers) and answers.ndim == 2):
        entries: list[Any] = _read_tokenizer_output(model, name, answers, allow_alternatives)
        if len(entries) == 1:
            entries *= prompt_count
        _require_entry_count(name, entries, prompt_count)
        return [[sequence] for sequence in entries]
    if _is_id_array(answers) and answers.ndim == 1 and _starts_with_bos(model, answers.tolist()):
        raise ValueError(
            f"{name} is a vector of ids that starts with BOS, {reprlib.repr(answers.tolist())}. Pass the whole "
            "[batch, pos] result of to_tokens, or .tolist() if these are the ids for each prompt."
        )
    answers = _to_python(answers)
    if isinstance(answers, str) or not isinstance(answers, Sequence):
        return [_convert_entry(model, name, answers, allow_alternatives)] * prompt_count
    _require_entry_count(name, answers, prompt_count)
    return [_convert_entry(model, f"{name}[{index}]", entry, allow_alternatives) for index, entry in enumerate(answers)]


def _convert_entry(model: Model, name: str, entry: Any, allow_alternatives: bool) -> list[Answer]:
    if _is_id_array(entry) and (entry.ndim > 1 or (entry.ndim and _starts_with_bos(model, entry.tolist()))):
        sequences = _read_tokenizer_output(model, name, entry, allow_alternatives)
        if len(sequences) > 1:
            raise ValueError(f"{name} must be the tokens of one answer, got the shape {tuple(entry.shape)}.")
        return [sequences[0]]
    entry = _to_python(entry)
    if isinstance(entry, str) or not isinstance(entry, Sequence | Set):
        return [_convert_answer(model, name, entry)]
    if not entry:
        raise ValueError(f"{name} is an empty set of answers.")
    if set(map(type, entry)) == {int}:
        # Checking only the extremes keeps long lists of ids fast.
        for extreme in (min(entry), max(entry)):
            _convert_answer(model, name, extreme)
        members: list[Answer] = [(token,) for token in entry]
    else:
        members = [_convert_answer(model, name, member) for member in entry]
    is_id_list = isinstance(entry, Sequence) and set(map(type, members)) == {tuple}
    ids = [int(member[0]) for member in members] if is_id_list else []
    if not allow_alternatives:
        if not is_id_list:
            raise ValueError(f"{name} must be a string, an id or a list of ids, got {reprlib.repr(entry)}.")
        return [_remove_bos_and_padding(model, ids) if _starts_with_bos(model, ids) else tuple(ids)]
    if _starts_with_bos(model, ids):
        raise ValueError(
            f"{name} is a list of alternatives that starts with BOS, {reprlib.repr(ids)}. Pass the result of "
            "to_tokens as a tensor, or a set if that token is one of the answers."
        )
    return members


def _convert_answer(model: Model, name: str, answer: Any) -> Answer:
    answer = _to_python(answer)
    if isinstance(answer, str):
        if model.tokenizer is None:
            raise ValueError(f"This model has no tokenizer, so {name} must be token ids, got {answer!r}.")
        if not answer:
            raise ValueError(f"{name} is the empty string, which has no tokens.")
        return answer
    if isinstance(answer, bool) or not isinstance(answer, Integral) or not 0 <= int(answer) < model.cfg.d_vocab:
        raise ValueError(f"{name} must be a string or a token id below {model.cfg.d_vocab}, got {answer!r}.")
    return (int(answer),)


def _read_tokenizer_output(model: Model, name: str, output: Any, allow_alternatives: bool) -> list[Answer]:
    """Return one answer for each row of `to_tokens` or of a tokenizer's output, without BOS and padding."""
    batch = convert_prompts(output, name=name)
    assert isinstance(batch, TokenBatch)
    rows = batch.ids.tolist()
    if batch.attention_mask is not None:
        rows = [np.compress(mask, row).tolist() for row, mask in zip(rows, batch.attention_mask.tolist(), strict=True)]
    for token in {*row for row in rows}:
        _convert_answer(model, name, token)
    if batch.attention_mask is not None:
        return [tuple(row[_starts_with_bos(model, row) :]) for row in rows]
    sequences: list[Answer] = [_remove_bos_and_padding(model, row) for row in rows]
    if allow_alternatives and all(len(sequence) == batch.ids.shape[1] > 1 for sequence in sequences):
        raise ValueError(
            f"{name} is a tensor of shape {tuple(batch.ids.shape)} without BOS, whose rows may be alternative tokens "
            "or answers of several tokens. Pass .tolist() for alternatives, or strings for answers."
        )
    return sequences


def _remove_bos_and_padding(model: Model, ids: list[int]) -> tuple[int, ...]:
    special_ids = (getattr(model.tokenizer, "pad_token_id", None), get_bos_id(model))
    text_indices = [index for index, token in enumerate(ids) if token not in special_ids]
    # An answer that consists of these tokens alone is EOS, which often has the same id.
    return tuple(ids[text_indices[0] : text_indices[-1] + 1] if text_indices else ids[-1:])


def _starts_with_bos(model: Model, ids: list[int]) -> bool:
    return len(ids) > 1 and ids[0] == get_bos_id(model)


def _require_entry_count(name: str, entries: Sequence[Any], prompt_count: int) -> None:
    if len(entries) != prompt_count:
        raise ValueError(
            f"There are {prompt_count} prompt(s) but {len(entries)} answers in {name}. A list has one entry per "
            "prompt; for the same tokens after every prompt, use a set."
        )


def _is_id_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "iu")


def _to_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
