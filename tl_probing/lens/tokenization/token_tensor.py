"""A tensor of token ids that carries its texts and messages through the user's model calls to hooks."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.tokenized_text import TokenizedText
from tl_probing.lens.tokenization.special_tokens import get_bos_id


class TokenTensor(Tensor):
    """`[batch, pos]` ids with their `tokenized_texts` and `attention_mask`.

    Row indexing, `clone` and `to` preserve both attributes. Any other operation returns a plain tensor.
    """

    tokenized_texts: list[TokenizedText]
    attention_mask: Int[Tensor, "batch pos"]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> Tensor:
        result = super().__getitem__(index)
        if isinstance(index, tuple) or result.shape[1:] != self.shape[1:] or index is Ellipsis:
            return result
        rows = torch.arange(len(self), device=self.device)[index]
        tokenized_texts = self.tokenized_texts and [self.tokenized_texts[row] for row in rows.tolist()]
        return make_token_tensor(result, tokenized_texts, self.attention_mask[rows])

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        return make_token_tensor(super().to(*args, **kwargs), self.tokenized_texts, self.attention_mask)

    def clone(self, *args: Any, **kwargs: Any) -> Tensor:
        return make_token_tensor(super().clone(*args, **kwargs), self.tokenized_texts, self.attention_mask)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


def make_token_tensor(ids: Tensor, tokenized_texts: list[TokenizedText] | None, attention_mask: Tensor) -> Tensor:
    if tokenized_texts is None:
        return ids
    tensor = ids.as_subclass(TokenTensor)
    tensor.tokenized_texts = tokenized_texts
    tensor.attention_mask = attention_mask.to(ids.device, torch.long)
    return tensor


def build_tokenized_texts(
    model: Model, ids: Int[Tensor, "batch pos"], attention_mask: Bool[np.ndarray, "batch pos"], user_input: Any
) -> list[TokenizedText]:
    """Return each row's `TokenizedText`. `user_input` is a `TokenTensor`, a list of strings, or None."""
    rows = [row[row_mask].tolist() for row, row_mask in zip(ids.cpu().numpy(), attention_mask, strict=True)]
    texts = user_input if isinstance(user_input, list) else []
    recorded_texts = user_input.tokenized_texts if isinstance(user_input, TokenTensor) else []
    bos_id = get_bos_id(model)
    tokenized_texts = []
    for example, row in enumerate(rows):
        # The tensor may have been written to since it was made.
        if recorded_texts and row == recorded_texts[example].ids:
            tokenized_texts.append(recorded_texts[example])
        else:
            source = texts[example] if texts else None
            tokenized_texts.append(TokenizedText(model.tokenizer, row, row[:1] == [bos_id], source))
    return tokenized_texts
