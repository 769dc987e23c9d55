"""Converting a prompts argument to texts and chats, to `Examples`, or to token ids with their mask."""

import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tl_probing.data.chats import Chat, Messages
from tl_probing.data.columns import normalize_text
from tl_probing.data.examples import Examples, require_texts
from tl_probing.data.labeled_tokens import LabeledTokens
from tl_probing.data.readers.arrow import is_dataset
from tl_probing.data.readers.table import read_table
from tl_probing.lens.tokenization.token_tensor import TokenTensor

type IdBatch = Tensor | np.ndarray | Sequence[Sequence[int]] | Mapping[str, Any]
type Prompts = str | Chat | Messages | Sequence[str | Chat | Messages] | pd.Series | pd.DataFrame | Examples | IdBatch

_DATA_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet", ".xlsx", ".xlsm", ".conllu", ".conllup", ".gz")


class TokenBatch(NamedTuple):
    """Padded token ids. `attention_mask` is None if the caller did not say which entries are padding."""

    ids: Int[Tensor, "batch pos"]
    attention_mask: Int[Tensor, "batch pos"] | None

    @classmethod
    def from_labeled_tokens(cls, tokens: LabeledTokens) -> TokenBatch:
        mask = None if tokens.attention_mask is None else torch.from_numpy(tokens.attention_mask)
        return cls(torch.from_numpy(tokens.ids), mask)


def convert_prompts(
    prompts: Any, attention_mask: Any = None, *, name: str = "prompts", read_labels: bool = False
) -> list[str | Chat] | Examples | TokenBatch:
    """Convert any accepted form of prompts. A table becomes `Examples`, with its labels only if `read_labels`."""
    if isinstance(prompts, Iterable) and not hasattr(prompts, "__len__") and not is_dataset(prompts):
        prompts = list(prompts)
    if is_token_tensor(prompts):
        return _convert_token_ids(prompts, attention_mask, name)
    if attention_mask is not None:
        raise ValueError(f"An attention mask applies to a token tensor, but {name} is {reprlib.repr(prompts)}.")
    if isinstance(prompts, Examples):
        return prompts
    if isinstance(prompts, pd.DataFrame):
        return Examples.from_frame(prompts, **_find_default_columns(prompts.columns, read_labels))
    if is_dataset(prompts) and not isinstance(prompts, Mapping):
        return read_table(prompts, **_find_default_columns(prompts.column_names or (), read_labels))
    _require_text_sequence(prompts, name)
    return require_texts(prompts)


def is_token_tensor(prompts: Any) -> bool:
    """Return whether `prompts` are token ids: a tensor, an array, a tokenizer's output, or lists of ids."""
    if isinstance(prompts, Tensor) or (isinstance(prompts, np.ndarray) and prompts.dtype.kind not in "OUT"):
        return True
    if isinstance(prompts, Mapping):
        return "input_ids" in prompts
    if not isinstance(prompts, list | tuple | np.ndarray | pd.Series) or not len(prompts):
        return False
    first = next(iter(prompts))
    is_id = isinstance(first, Integral) and not isinstance(first, bool) and not isinstance(prompts, pd.Series)
    return is_id or (not isinstance(first, Mapping) and is_token_tensor(first))


def get_example_groups(examples: Examples) -> Int[np.ndarray, " example"]:
    """Return a group index for each text. A text without rows forms a separate group."""
    groups = examples.rows.groupby("example")["group"].first().reindex(range(len(examples)))
    codes = pd.factorize(groups)[0]
    return np.where(codes < 0, len(codes) + np.arange(len(codes)), codes)


def align_with_prompts(name: str, values: Any, prompts: Any) -> Any:
    """Match a Series of per-prompt values by position, unless the index of `prompts` contradicts that."""
    if not isinstance(values, pd.Series):
        return values
    if isinstance(prompts, pd.Series | pd.DataFrame) and not values.index.equals(prompts.index):
        is_reordered = values.index.is_unique and values.index.sort_values().equals(prompts.index.sort_values())
        if is_reordered:
            raise ValueError(
                f"{name} is a Series with the index of the prompts in another order. Pass "
                f"{name}.loc[prompts.index] to match by index, or {name}.to_numpy() to match by position."
            )
    return values.reset_index(drop=True)


def _convert_token_ids(prompts: Any, attention_mask: Any, name: str) -> TokenBatch:
    if isinstance(prompts, Mapping):
        if attention_mask is not None and "attention_mask" in prompts:
            raise ValueError(f"{name} contains an attention_mask, so no other mask can be passed with it.")
        if "token_type_ids" in prompts and _pad_rows(prompts["token_type_ids"], name).ids.any():
            raise ValueError(f"{name} contains non-zero token_type_ids, but sentence pairs are not supported.")
        attention_mask = prompts.get("attention_mask", attention_mask)
        prompts = prompts["input_ids"]
    ids, implicit_mask = _pad_rows(prompts, name)
    if ids.is_floating_point() or ids.dtype == torch.bool or ids.ndim not in (1, 2) or not ids.numel():
        raise ValueError(f"{name} must be a [batch, pos] tensor of integers, got {ids.dtype} {tuple(ids.shape)}.")
    mask = implicit_mask if attention_mask is None else _pad_rows(attention_mask, "attention_mask").ids
    ids = ids if ids.ndim == 2 else ids[None]
    mask = None if mask is None else torch.atleast_2d(mask).cpu()
    if mask is not None and mask.shape != ids.shape:
        raise ValueError(f"The attention mask is {tuple(mask.shape)}, but the tokens are {tuple(ids.shape)}.")
    if mask is not None and len(invalid := mask[(mask != 0) & (mask != 1)]):
        raise ValueError(f"The attention mask of {name} must contain only 0 and 1, got {invalid[0].item()}.")
    return TokenBatch(ids, mask)


def _pad_rows(values: Any, name: str) -> TokenBatch:
    """Stack rows into one tensor. Rows of unequal length contain no padding, so their mask is known."""
    if isinstance(values, Tensor):
        return TokenBatch(values, values.attention_mask if isinstance(values, TokenTensor) else None)
    try:
        if not len(values) or isinstance(next(iter(values)), Integral):
            return TokenBatch(torch.tensor(values, device="cpu"), None)
        rows = [row.cpu() if isinstance(row, Tensor) else torch.tensor(row, device="cpu") for row in values]
        # `model.to_tokens(text)` has the shape [1, pos].
        rows = [row.squeeze(0) if row.ndim == 2 else row for row in rows]
        ids = pad_sequence(rows, batch_first=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name} must be a [batch, pos] tensor of integers, got {reprlib.repr(values)}.") from error
    if any(row.is_floating_point() != ids.is_floating_point() for row in rows):
        raise ValueError(f"{name} must contain only integers, got {reprlib.repr(values)}.")
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    return TokenBatch(ids, None if mask.all() else mask)


def _require_text_sequence(prompts: Any, name: str) -> None:
    if isinstance(prompts, os.PathLike) or _is_data_path(prompts):
        path = os.fspath(prompts)
        raise ValueError(
            f"{name} is the path {path!r}. Read the file with tlp.read_table or tlp.read_conllu, "
            f"or pass [{path!r}] to use the string as a text."
        )
    if isinstance(prompts, set | frozenset):
        raise TypeError(f"{name} must be ordered, got the set {reprlib.repr(prompts)}. Pass a list.")
    if isinstance(prompts, Mapping):
        raise ValueError(
            f"{name} is a mapping with the keys {reprlib.repr(list(prompts))}. Pass one of its values, a DataFrame "
            "of its columns, or for a chat a list of messages."
        )
    if isinstance(prompts, bytes) or not isinstance(prompts, Iterable | Chat):
        raise TypeError(f"{name} must be strings, chats, a table or token ids, got {reprlib.repr(prompts)}.")


def _is_data_path(prompts: Any) -> bool:
    if not isinstance(prompts, str) or not prompts.lower().endswith(_DATA_SUFFIXES):
        return False
    return len(prompts.split()) == 1 or Path(prompts).is_file()


def _find_default_columns(columns: Iterable[Any], read_labels: bool) -> dict[str, Any]:
    column_names = set(map(normalize_text, columns))
    return {
        "text": "messages" if "messages" in column_names and "text" not in column_names else "text",
        "label": "label" if read_labels and "label" in column_names else None,
        "group": "group" if "group" in column_names else None,
    }
