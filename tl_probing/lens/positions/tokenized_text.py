"""One example's tokens, aligned with the characters of its text."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
lazy from tokenizers.decoders import DecodeStream

from tl_probing.lens.positions.tokenizer_calls import call_tokenizer

# The token for one space, in SentencePiece and in byte-level BPE.
_SPACE_PIECES = ("\u2581", "\u0120")


class CharacterSpan(NamedTuple):
    """The characters from `start` to `end` of a text.

    `untrimmed` is their range if a chat template had trimmed nothing, or None if it rewrote them.
    """

    start: int
    end: int
    untrimmed: range | None


class Message(NamedTuple):
    """A chat message. `content` is None if the template does not write it as one contiguous span."""

    role: str
    content: CharacterSpan | None


class TextEncoding(NamedTuple):
    """The tokenizer's output for a text, without special tokens. `offsets` is None unless the tokenizer is fast."""

    text: str
    ids: list[int]
    offsets: Int[np.ndarray, "token 2"] | None


class _Alignment(NamedTuple):
    text: str
    spans: Int[np.ndarray, "token 2"]


@dataclass(frozen=True, eq=False)
class TokenizedText:
    """One example as a `Selector` receives it: token ids, text, and each token's character span.

    The package creates these. Alignment is computed on first use, and requires a fast tokenizer.

    Attributes:
        tokenizer: The model's Hugging Face tokenizer, or None if it has none.
        ids: The token ids, without padding. Do not modify them.
        has_bos: Whether `ids[0]` is BOS.
        source: The string that was tokenized, or None if only the ids were passed. Prefer `text`.
        messages: A chat's messages, or None if the example is not a chat. Each has a `role`, and a `content` with
            the `start` and `end` of its characters in `text`. `content` is None if the template rearranges it.
        has_pending_reply: Whether an assistant message is about to be generated after `messages`.
        encoding: The tokenizer's output for `source`, so that alignment need not tokenize it again. Prefer `spans`.
    """

    tokenizer: Any
    ids: list[int]
    has_bos: bool
    source: str | None = None
    messages: list[Message] | None = None
    has_pending_reply: bool = False
    encoding: TextEncoding | None = field(default=None, repr=False, kw_only=True)
    # By selector id, because a hook resolves its selector again at every step of generation.
    selection_cache: dict[int, tuple[Any, list[int]]] = field(default_factory=dict, init=False, repr=False)

    @property
    def text(self) -> str:
        """The example's text: the original string, a chat as its template renders it, or the decoded ids."""
        return self._alignment.text

    @property
    def spans(self) -> Int[np.ndarray, "token 2"]:
        """The `[token, 2]` start and end of each token in `text`.

        BOS has an empty span. If a character is split over several tokens, the span of each includes it.
        """
        return self._alignment.spans

    def find_overlapping_tokens(self, start: int, end: int) -> list[int]:
        """Find the tokens that overlap the characters `text[start:end]`.

        Args:
            start: The index of the first character.
            end: The index after the last character.

        Returns:
            Sorted indices into `ids`.
        """
        return np.flatnonzero(np.minimum(self.spans[:, 1], end) > np.maximum(self.spans[:, 0], start)).tolist()

    @cached_property
    def _alignment(self) -> _Alignment:
        if self.tokenizer is None or not self.tokenizer.is_fast:
            raise ValueError("Aligning tokens with text requires a fast tokenizer, and this model has none.")
        ids_without_bos = self.ids[self.has_bos :]
        text = self.source or self.tokenizer.decode(ids_without_bos, clean_up_tokenization_spaces=False)
        encoding = self.encoding
        if encoding is None or encoding.text != text:
            (encoding,) = encode_texts(self.tokenizer, [text])
        first_index = _find_text_start(encoding.ids, self.ids)
        if first_index is None:
            # Sampled tokens often differ from the tokenization of their text.
            first_index = int(self.has_bos)
            text, offsets = _decode_incrementally(self.tokenizer, ids_without_bos)
        else:
            offsets = _include_leading_spaces(self.tokenizer, encoding)
        offsets = offsets[: len(self.ids) - first_index]
        spans = np.zeros((len(self.ids), 2), dtype=np.int64)
        spans[first_index : first_index + len(offsets)] = offsets
        spans[: self.has_bos] = 0
        return _Alignment(text, spans)


def encode_texts(tokenizer: Any, texts: list[str]) -> list[TextEncoding]:
    """Tokenize `texts` in one batch, without special tokens."""
    encoded = call_tokenizer(tokenizer, texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    offsets: list[Any] = [None] * len(texts)
    if tokenizer.is_fast:
        offsets = [np.fromiter(chain.from_iterable(row.offsets), np.int32).reshape(-1, 2) for row in encoded.encodings]
    return list(map(TextEncoding, texts, encoded["input_ids"], offsets, strict=True))


def add_pending_reply(text: TokenizedText) -> TokenizedText:
    """Return a chat as the prompt of a generation. A last assistant message is continued, so it adds no reply."""
    if not text.messages or text.messages[-1].role == "assistant":
        return text
    return replace(text, has_pending_reply=True)


def decode_with_spans(prompt: TokenizedText, new_ids: Sequence[int]) -> tuple[str, Int[np.ndarray, "token 2"]]:
    """Return the prompt with its continuation as one text, and each token's character span in it."""
    tokenizer = prompt.tokenizer
    full_text = TokenizedText(tokenizer, [*prompt.ids, *new_ids], prompt.has_bos) if new_ids else prompt
    if tokenizer is not None and tokenizer.is_fast:
        return full_text.text, full_text.spans
    names = full_text.ids if tokenizer is None else tokenizer.convert_ids_to_tokens(full_text.ids)
    ends = np.cumsum([len(f" {name}") for name in names])
    return "".join(f" {name}" for name in names), np.stack([np.append(0, ends[:-1]), ends], axis=1)


def _find_text_start(text_ids: list[int], ids: list[int]) -> int | None:
    """Return the index at which `text_ids` start in `ids`, which may start with BOS and may be truncated."""
    for start in (0, 1):
        if ids[start : start + len(text_ids)] == text_ids[: len(ids) - start]:
            return start
    return None


def _include_leading_spaces(tokenizer: Any, encoding: TextEncoding) -> Int[np.ndarray, "token 2"]:
    """Correct the offsets: some tokenizers exclude a token's spaces, and SentencePiece adds a leading space."""
    assert encoding.offsets is not None
    text, spans = encoding.text, encoding.offsets.copy()
    starts, ends = spans.T
    for piece in _SPACE_PIECES:
        if (space_id := tokenizer.backend_tokenizer.token_to_id(piece)) in encoding.ids:
            for index in np.flatnonzero(np.equal(encoding.ids, space_id)).tolist():
                if text[starts[index] : ends[index]].strip() not in ("", piece):
                    ends[index] = starts[index]
    previous_ends = np.maximum.accumulate(np.concatenate([[0], ends]))[:-1]
    gaps = np.flatnonzero(previous_ends < starts)
    for index, start, end in zip(gaps.tolist(), previous_ends[gaps].tolist(), starts[gaps].tolist(), strict=True):
        if text[start:end].isspace():
            starts[index] = start
    return spans


def _decode_incrementally(tokenizer: Any, ids: list[int]) -> tuple[str, Int[np.ndarray, "token 2"]]:
    stream = DecodeStream(skip_special_tokens=False)
    text = ""
    spans: list[tuple[int, int]] = []
    for count, token in enumerate(ids, start=1):
        if decoded := stream.step(tokenizer.backend_tokenizer, token):
            spans += [(len(text), len(text) + len(decoded))] * (count - len(spans))
            text += decoded
    return text, np.reshape(spans, (-1, 2))
