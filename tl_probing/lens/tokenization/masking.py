"""Replacing tokens by the mask token of a masked language model."""

from typing import Any

import numpy as np
from jaxtyping import Bool

from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.selection import Selection
from tl_probing.lens.tokenization.tokens import Tokens


def find_maskable_tokens(model: Model, tokens: Tokens, selection: Selection) -> Bool[np.ndarray, " row"]:
    """Return False for special tokens such as [CLS], [SEP] and [MASK], which the model was never trained to predict."""
    tokenizer: Any = model.tokenizer
    if tokenizer is None:
        return np.ones(len(selection.example), dtype=bool)
    # The unknown token stands for a word of the text.
    special_ids = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    return ~np.isin(tokens.get_ids(selection), list(special_ids))


def mask_tokens(tokens: Tokens, selection: Selection, mask_token_id: int) -> Tokens:
    """Return `tokens` with the selected ones masked. Its `prompts` are unmasked, so selectors see the original text."""
    ids = [list(row) for row in tokens.ids]
    for example, position in zip(*selection, strict=True):
        ids[example][position] = mask_token_id
    return Tokens(ids, tokens.has_bos, tokens.tokenized_texts, without_answers=tokens)


def copy_examples(tokens: Tokens, selection: Selection) -> tuple[Tokens, Selection]:
    """Return a copy of the example of each selected token, and the selection of that one token in each copy."""
    return tokens.take(selection.example), Selection(np.arange(len(selection.example)), selection.position)
