"""`Tokens`, and the conversion of prompts to them: BOS, length limits and padding."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_probing.data.arguments import require_choice
from tl_probing.data.examples import Examples
from tl_probing.lens.models.interface import Model, get_input_device, require_model
from tl_probing.lens.positions.selection import Selection, select_tokens
from tl_probing.lens.positions.tokenized_text import TokenizedText
from tl_probing.lens.tokenization.padding import resolve_attention_mask
from tl_probing.lens.tokenization.prompts import Prompts as Prompts
from tl_probing.lens.tokenization.prompts import TokenBatch, convert_prompts, get_example_groups
from tl_probing.lens.tokenization.special_tokens import open_final_turn, tokenize_texts
from tl_probing.lens.tokenization.token_tensor import build_tokenized_texts, make_token_tensor


@dataclass(frozen=True, eq=False)
class Tokens:
    """The unpadded token ids of examples.

    Attributes:
        ids: The ids of each example.
        has_bos: Whether each example starts with BOS.
        tokenized_texts: The alignment of each example's tokens with its text.
        input_mask: The attention mask of the user's padded batch, and so of any cache that they made from it.
        groups: The group index of each example, if the prompts came from a table.
        without_answers: The prompts alone, if `ids` end with answer tokens.
        origin: Set by `take`: all examples of the call, and the indices of these among them.
    """

    ids: list[list[int]]
    has_bos: Bool[np.ndarray, " example"]
    tokenized_texts: list[TokenizedText] | None = None
    input_mask: Bool[np.ndarray, "example column"] | None = None
    groups: Int[np.ndarray, " example"] | None = None
    without_answers: Tokens | None = None
    origin: tuple[Tokens, Int[np.ndarray, " example"]] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def lengths(self) -> Int[np.ndarray, " example"]:
        return np.array([len(ids) for ids in self.ids], dtype=np.int64)

    @cached_property
    def layout(self) -> Bool[np.ndarray, "example column"]:
        return np.arange(self.lengths.max()) < self.lengths[:, None] if self.input_mask is None else self.input_mask

    @property
    def prompts(self) -> Tokens:
        """These examples without any answer tokens."""
        return self if self.without_answers is None else self.without_answers

    def take(self, examples: Int[np.ndarray, " example"]) -> Tokens:
        """Return the examples at these indices."""
        return Tokens(
            [self.ids[example] for example in examples],
            self.has_bos[examples],
            self.tokenized_texts and [self.tokenized_texts[example] for example in examples],
            without_answers=None if self.without_answers is None else self.without_answers.take(examples),
            origin=self._get_origin(np.asarray(examples)),
        )

    def _get_origin(self, examples: Int[np.ndarray, " example"]) -> tuple[Tokens, Int[np.ndarray, " example"]]:
        if self.origin is None:
            return self, examples
        all_tokens, indices = self.origin
        return all_tokens, indices[examples]

    def select(self, pos: Any) -> Selection:
        return select_tokens(pos, self)

    def get_ids(self, selection: Selection) -> Int[np.ndarray, " row"]:
        """Return the id of each selected token."""
        return self._flat_ids[(self.lengths.cumsum() - self.lengths)[selection.example] + selection.position]

    @cached_property
    def _flat_ids(self) -> Int[np.ndarray, " token"]:
        return np.fromiter(chain.from_iterable(self.ids), dtype=np.int64)

    def append_continuations(self, continuations: Sequence[Sequence[int]]) -> Tokens:
        extended_ids = [[*ids, *continuation] for ids, continuation in zip(self.ids, continuations, strict=True)]
        tokenized_texts = self.tokenized_texts and [
            replace(text, ids=ids) for text, ids in zip(self.tokenized_texts, extended_ids, strict=True)
        ]
        return Tokens(extended_ids, self.has_bos, tokenized_texts, without_answers=self)

    def replace_tokenized_texts(self, tokenized_texts: list[TokenizedText]) -> Tokens:
        """Return these prompts with different final tokens. `input_mask` is preserved if tokens were only removed."""
        if tokenized_texts == self.tokenized_texts:
            return self
        tokens = Tokens([text.ids for text in tokenized_texts], self.has_bos, tokenized_texts, groups=self.groups)
        if any(new != old[: len(new)] for new, old in zip(tokens.ids, self.ids, strict=True)):
            return tokens
        return replace(tokens, input_mask=self.layout & (self.layout.cumsum(1) <= tokens.lengths[:, None]))

    def to_padded_batch(self) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
        """Return the ids padded on the right, so that a position is a column, and their attention mask."""
        return self._padded_batch

    @cached_property
    def _padded_batch(self) -> tuple[Tensor, Tensor]:
        columns, lengths = np.arange(self.lengths.max()), self.lengths[:, None]
        # Repeating the last token needs no pad id, and avoids a NaN in an untrained pad embedding.
        ids = self.get_ids(Selection(np.arange(len(self))[:, None], np.minimum(columns, lengths - 1)))
        return torch.from_numpy(ids), torch.from_numpy(columns < lengths)


def encode_prompts(
    model: Model,
    prompts: Prompts,
    *,
    attention_mask: Tensor | None = None,
    prepend_bos: bool | None = None,
    truncate: bool = False,
    continuing: bool = False,
    name: str = "prompts",
) -> Tokens:
    """Return the tokens that `model.to_tokens` would give each prompt alone, but never with a second BOS.

    A chat has the tokens of the tokenizer's template. `continuing` leaves its last assistant message open.
    `name` is the caller's parameter, for error messages.
    """
    converted = convert_prompts(prompts, attention_mask, name=name)
    return encode_converted(model, converted, prepend_bos=prepend_bos, truncate=truncate, continuing=continuing)


def encode_converted(
    model: Model,
    prompts: list[Any] | Examples | TokenBatch,
    *,
    prepend_bos: bool | None = None,
    truncate: bool = False,
    continuing: bool = False,
) -> Tokens:
    """Encode the result of `convert_prompts`, as `encode_prompts` does."""
    require_model(model)
    require_choice("prepend_bos", prepend_bos, (None, True, False))
    require_choice("truncate", truncate, (True, False))
    groups = get_example_groups(prompts) if isinstance(prompts, Examples) else None
    if isinstance(prompts, Examples) and prompts.tokens is not None:
        prompts = TokenBatch.from_labeled_tokens(prompts.tokens)
    if isinstance(prompts, TokenBatch):
        if prepend_bos is not None:
            raise ValueError(f"prepend_bos={prepend_bos} applies to strings; a token tensor is used as it is.")
        tokenized_texts, input_mask = _read_token_batch(model, prompts)
    else:
        texts = prompts.texts if isinstance(prompts, Examples) else prompts
        tokenized_texts = tokenize_texts(model, texts, prepend_bos, continuing)
        input_mask = None
    checked_texts = []
    limit = model.cfg.n_ctx
    for example, text in enumerate(tokenized_texts):
        if not text.ids:
            raise ValueError(f"Example {example} has no tokens.")
        if len(text.ids) > limit and not truncate:
            raise _make_length_error(model, example, text.ids)
        checked_texts.append(replace(text, ids=text.ids[:limit]) if truncate else text)
    has_bos = np.array([text.has_bos for text in checked_texts])
    tokens = Tokens([text.ids for text in checked_texts], has_bos, checked_texts, groups=groups)
    if input_mask is None and model.tokenizer.padding_side == "left":
        input_mask = tokens.layout[:, ::-1]
    tokens = tokens if truncate else replace(tokens, input_mask=input_mask)
    return open_prefills(tokens) if continuing and isinstance(prompts, TokenBatch) else tokens


def open_prefills(tokens: Tokens) -> Tokens:
    """Remove the template's end-of-turn tokens after each final assistant message, so that the model continues it."""
    if tokens.tokenized_texts is None:
        return tokens
    return tokens.replace_tokenized_texts(list(map(open_final_turn, tokens.tokenized_texts)))


def tokenize(model: Model, prompts: Prompts, *, prepend_bos: bool | None = None) -> Int[Tensor, "batch pos"]:
    """Tokenize chats or strings for direct calls of the model, such as `run_with_hooks`, padded on the right.

    The tensor records its messages, which a hook at `Role(...)` or `Turn(...)` requires, and has its
    `attention_mask` as an attribute.

    Args:
        model: The model whose tokenizer and chat template to use.
        prompts: Strings, chats, a table or `Examples` of them, or token ids.
        prepend_bos: Whether to start with BOS. By default a string follows the model, and a chat its template.

    Returns:
        The `[batch, pos]` token ids, on the model's input device.

    Raises:
        ValueError: If a prompt is empty or longer than the model's context.
    """
    tokens = encode_prompts(model, prompts, prepend_bos=prepend_bos)
    ids, attention_mask = tokens.to_padded_batch()
    if (pad_id := getattr(model.tokenizer, "pad_token_id", None)) is not None:
        ids = ids.masked_fill(~attention_mask, pad_id)
    return make_token_tensor(ids.to(get_input_device(model)), tokens.tokenized_texts, attention_mask)


def require_within_context(model: Model, tokens: Tokens, extra: int = 0) -> None:
    for example in np.flatnonzero(tokens.lengths + extra > model.cfg.n_ctx):
        raise _make_length_error(model, int(example), tokens.ids[example], extra)


def _make_length_error(model: Model, example: int, ids: list[int], extra: int = 0) -> ValueError:
    preview = f" ({model.tokenizer.decode(ids[1:9])!r}...)" if model.tokenizer else ""
    return ValueError(
        f"Example {example}{preview} is too long: it needs {len(ids) + extra:,} tokens, "
        f"and the model's context length is {model.cfg.n_ctx:,}. Shorten it, or pass truncate=True to extract."
    )


def get_token_strings(model: Model, ids: Sequence[int]) -> list[str]:
    if model.tokenizer is None:
        return [str(token) for token in ids]
    strings = {token: model.tokenizer.decode([token]) for token in set(ids)}
    return [strings[token] for token in ids]


def decode_tokens(model: Model, tokens: Tokens) -> list[str]:
    """Return each example as text, or as its ids if the model has no tokenizer."""
    if model.tokenizer is None:
        return [" ".join(map(str, ids)) for ids in tokens.ids]
    return model.tokenizer.batch_decode(tokens.ids)


def _read_token_batch(model: Model, batch: TokenBatch) -> tuple[Iterable[TokenizedText], np.ndarray | None]:
    ids = batch.ids.cpu().long()
    if len(invalid := ids[(ids < 0) | (ids >= model.cfg.d_vocab)]):
        raise ValueError(f"Token ids must lie between 0 and {model.cfg.d_vocab - 1}, got {int(invalid[0])}.")
    attention_mask = resolve_attention_mask(model, batch).numpy()
    return build_tokenized_texts(model, ids, attention_mask, batch.ids), attention_mask
