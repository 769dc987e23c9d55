"""The independent units of a sweep's prompts, and the table that lists them."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from tl_probing.data.arguments import as_row_values
from tl_probing.data.labels import require_no_missing
from tl_probing.data.splits import merge_linked_groups
from tl_probing.lens.models.interface import Model
from tl_probing.lens.tokenization.prompts import align_with_prompts
from tl_probing.lens.tokenization.tokens import Tokens, decode_tokens


def get_prompt_groups(groups: Any, *prompts: Tokens, given_prompts: Any = None) -> Int[np.ndarray, " example"]:
    """Return the independent units: `groups`, merged wherever two examples have identical tokens.

    `groups` defaults to those of the tables that held the prompts. `given_prompts` is the unconverted argument.
    """
    prompt_keys = [repr(ids) for ids in zip(*(tokens.ids for tokens in prompts), strict=True)]
    if groups is None:
        return merge_linked_groups(prompt_keys, *(tokens.groups for tokens in prompts if tokens.groups is not None))
    groups = as_row_values("groups", align_with_prompts("groups", groups, given_prompts), len(prompt_keys))
    require_no_missing(groups, "group", "prompt")
    return merge_linked_groups(prompt_keys, groups)


def build_prompt_table(model: Model, groups: np.ndarray, **prompts: Tokens) -> pd.DataFrame:
    texts = {name: decode_tokens(model, tokens) for name, tokens in prompts.items()}
    return pd.DataFrame({"example": np.arange(len(groups)), "group": groups, **texts})
