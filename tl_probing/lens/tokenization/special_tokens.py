"""Tokenizing strings and chats with the special tokens that the model expects."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from tl_probing.data.chats import Chat
from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.tokenized_text import TokenizedText, encode_texts
from tl_probing.lens.positions.tokenizer_calls import call_tokenizer, tokenizer_lock
from tl_probing.lens.tokenization.chat_template import render_chat

_CHUNK_CHARACTER_COUNT = 1_000_000


@dataclass(frozen=True, eq=False)
class ClosedChatText(TokenizedText):
    """A chat whose final assistant message was closed by default, and which can be rendered again with it open."""

    chat: Chat = field(kw_only=True)
    prefix: list[int] = field(kw_only=True)


def get_bos_id(model: Model) -> int | None:
    """Return the id that starts a sequence: [CLS] if the tokenizer prepends it, otherwise BOS."""
    tokenizer = model.tokenizer
    if tokenizer is None:
        return None
    return tokenizer.cls_token_id if _prepends_cls(tokenizer) else tokenizer.bos_token_id


def tokenize_texts(
    model: Model, texts: list[str | Chat], prepend_bos: bool | None, continuing: bool
) -> Iterator[TokenizedText]:
    """Tokenize `texts` in chunks, so that the caller can reject a long one before the rest are tokenized."""
    tokenizer = model.tokenizer
    if tokenizer is None:
        raise ValueError("This model has no tokenizer, so it needs a token tensor, not strings.")
    bos_id = get_bos_id(model)
    prefix, suffix = _get_prefix_and_suffix(model, prepend_bos)
    # A template writes all of its special tokens itself.
    chat_prefix = prefix if prepend_bos else []
    chunk_size = max(1, _CHUNK_CHARACTER_COUNT // max(len(str(text)) for text in texts))
    for chunk_start in range(0, len(texts), chunk_size):
        chunk = texts[chunk_start : chunk_start + chunk_size]
        rendered = [
            render_chat(tokenizer, text, example, continuing) if isinstance(text, Chat) else (text, None)
            for example, text in enumerate(chunk, start=chunk_start)
        ]
        encodings = encode_texts(tokenizer, [text for text, _ in rendered])
        for prompt, (text, messages), encoding in zip(chunk, rendered, encodings, strict=True):
            ids = _add_prefix(chat_prefix, encoding.ids) if messages else _add_prefix(prefix, encoding.ids) + suffix
            fields = (tokenizer, ids, ids[:1] == [bos_id], text, messages)
            if isinstance(prompt, Chat) and prompt.has_prefill and not continuing:
                yield ClosedChatText(*fields, encoding=encoding, chat=prompt, prefix=chat_prefix)
            else:
                yield TokenizedText(*fields, encoding=encoding)


def open_final_turn(chat_text: TokenizedText) -> TokenizedText:
    """Remove the tokens that close the final assistant message, if there is such a message."""
    if not isinstance(chat_text, ClosedChatText):
        return chat_text
    tokenizer = chat_text.tokenizer
    text, messages = render_chat(tokenizer, chat_text.chat, None, continuing=True)
    (encoding,) = encode_texts(tokenizer, [text])
    ids = _add_prefix(chat_text.prefix, encoding.ids)
    # A truncated chat may end before the message does.
    if len(ids) > len(chat_text.ids):
        return chat_text
    return TokenizedText(tokenizer, ids, chat_text.has_bos, text, messages, encoding=encoding)


def _add_prefix(prefix: list[int], ids: list[int]) -> list[int]:
    return ids if ids[: len(prefix)] == prefix else prefix + ids


def _prepends_cls(tokenizer: Any) -> bool:
    # TransformerLens gives such a tokenizer a substitute BOS token, which the model never saw.
    return (
        tokenizer.cls_token_id is not None and call_tokenizer(tokenizer, "a")["input_ids"][0] == tokenizer.cls_token_id
    )


def _get_prefix_and_suffix(model: Model, prepend_bos: bool | None) -> tuple[list[int], list[int]]:
    """Return the special tokens that the model puts before and after a text."""
    text_ids = call_tokenizer(model.tokenizer, "a", add_special_tokens=False)["input_ids"]
    if _prepends_cls(model.tokenizer):
        # `to_tokens` may remove [CLS] or [SEP], without which the model was never trained.
        full_ids = call_tokenizer(model.tokenizer, "a")["input_ids"][prepend_bos is False :]
    else:
        with tokenizer_lock, torch.device("cpu"):
            full_ids = model.to_tokens("a", prepend_bos=prepend_bos)[0].tolist()
    bos_id = get_bos_id(model)
    prefix = [bos_id] if bos_id is not None and full_ids[0] == bos_id else []
    if prepend_bos and not prefix:
        raise ValueError("prepend_bos=True cannot be applied: this model's tokenizer has no BOS token.")
    suffix = full_ids[full_ids.index(text_ids[-1]) + 1 :] if text_ids[-1] in full_ids else []
    return prefix, suffix
