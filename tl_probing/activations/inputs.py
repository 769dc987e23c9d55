"""Converting any form of data that `extract` accepts into examples and tokens."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from tl_probing.data.chats import Chat
from tl_probing.data.examples import Examples
from tl_probing.lens.models.interface import Model, require_model
from tl_probing.lens.tokenization.padding import resolve_attention_mask
from tl_probing.lens.tokenization.prompts import Prompts, TokenBatch, align_with_prompts, convert_prompts
from tl_probing.lens.tokenization.tokens import Tokens, decode_tokens, encode_converted


def tokenize_examples(
    model: Model,
    data: Prompts,
    labels: Any = None,
    groups: Any = None,
    *,
    attention_mask: Tensor | None = None,
    prepend_bos: bool | None = None,
    truncate: bool = False,
) -> tuple[Examples, Tokens]:
    """Return the examples, with chats and token ids rendered as strings, and their tokens."""
    require_model(model)
    converted = convert_prompts(data, attention_mask, name="data", read_labels=True)
    if isinstance(converted, Examples) and (labels is not None or groups is not None):
        raise ValueError("labels and groups are for strings or tokens, but data is a table or Examples.")
    if isinstance(labels, Mapping):
        labels = {name: align_with_prompts(f"labels[{name!r}]", values, data) for name, values in labels.items()}
    labels, groups = align_with_prompts("labels", labels, data), align_with_prompts("groups", groups, data)
    encode = partial(encode_converted, model, prepend_bos=prepend_bos, truncate=truncate)
    if isinstance(converted, TokenBatch):
        mask = resolve_attention_mask(model, converted)
        tokens = encode(TokenBatch(converted.ids, mask))
        examples = Examples.from_tokens(converted.ids, labels, groups, attention_mask=mask)
    else:
        tokens = encode(converted)
        examples = converted if isinstance(converted, Examples) else Examples.from_texts(converted, labels, groups)
    if (labeled := examples.tokens) is not None:
        if labeled.attention_mask is None:
            mask = resolve_attention_mask(model, TokenBatch.from_labeled_tokens(labeled))
            examples = replace(examples, tokens=replace(labeled, attention_mask=mask.numpy()))
        examples = _replace_texts(examples, decode_tokens(model, tokens))
    elif any(isinstance(text, Chat) for text in examples.texts):
        rendered = [tokenized_text.source for tokenized_text in tokens.tokenized_texts or ()]
        examples = replace(_replace_texts(examples, rendered), source=examples.source | {"chats": True})
    return examples, tokens


def _replace_texts(examples: Examples, texts: list[Any]) -> Examples:
    rows = examples.rows.assign(text=[texts[example] for example in examples.rows["example"]])
    return replace(examples, texts=texts, rows=rows)
