"""Finding the padding in a token tensor that has no reliable attention mask."""

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from tl_probing.lens.models.interface import Model
from tl_probing.lens.positions.tokenizer_calls import call_tokenizer
from tl_probing.lens.tokenization.prompts import TokenBatch
from tl_probing.lens.tokenization.special_tokens import get_bos_id


def find_string_padding(
    model: Model, texts: list[str], ids: Int[Tensor, "batch pos"], inferred_mask: Shaped[Tensor, "batch pos"] | None
) -> Bool[Tensor, "batch pos"]:
    """Return the attention mask of `ids`, which the model made from `texts`.

    A text may end with the pad token, so the model's `inferred_mask` is trusted only for the side of the padding.
    """
    width = ids.shape[1]
    is_pad = ids == model.tokenizer.pad_token_id
    if len(texts) == 1 or not is_pad.any():
        return torch.ones_like(ids, dtype=torch.bool)
    encoded = call_tokenizer(model.tokenizer, texts, add_special_tokens=False, verbose=False)["input_ids"]
    lengths = ids.new_tensor([len(row) for row in encoded])
    special_count = width - lengths.max()
    if width == model.cfg.n_ctx:
        # The longest text may have been truncated.
        special_count = model.to_tokens("", prepend_bos=bool(ids[lengths.argmax(), 0] == get_bos_id(model))).shape[1]
    right_padded = torch.arange(width, device=ids.device) < (lengths + special_count)[:, None]
    is_left = (~right_padded & ~is_pad).any() or (inferred_mask is not None and not inferred_mask[:, 0].all())
    return right_padded.flip(1) if is_left else right_padded


def resolve_attention_mask(model: Model, batch: TokenBatch) -> Bool[Tensor, "batch pos"]:
    """Return the attention mask of `batch` on the CPU. If it has none, infer it."""
    if batch.attention_mask is None:
        return infer_attention_mask(model, batch.ids.cpu().long())
    return batch.attention_mask != 0


def infer_attention_mask(
    model: Model, ids: Int[Tensor, "batch pos"], *, allow_right_padding: bool = True
) -> Bool[Tensor, "batch pos"]:
    """Infer the attention mask of `ids`: runs of the pad id at either end are padding.

    The pad id is often also BOS, so the last token of a leading run that every row has is kept.

    Raises:
        ValueError: If the last token of every row could be either padding or EOS.
    """
    pad = None if model.tokenizer is None else model.tokenizer.pad_token_id
    if pad is None:
        return torch.ones_like(ids, dtype=torch.bool)
    is_pad = (ids == pad).long()
    width = ids.shape[1]
    leading = is_pad.cumprod(1).sum(1)
    trailing = is_pad.flip(1).cumprod(1).sum(1) * allow_right_padding
    if pad == get_bos_id(model) and leading.min() > 0:
        leading = leading - 1
    if pad == model.tokenizer.eos_token_id and trailing.min() == 1 and width > 1:
        if model.to_tokens("a")[0, -1] != pad:
            raise ValueError(
                f"Every row of these tokens ends with the id {pad}, which is both EOS and padding, so the last token "
                "is ambiguous. Pass an attention mask, strings, or the tensor from tlp.tokenize."
            )
        trailing = trailing - 1
    columns = torch.arange(width, device=ids.device)
    attention_mask = (columns >= leading[:, None]) & (columns < width - trailing[:, None])
    attention_mask[~attention_mask.any(1), 0] = True
    return attention_mask
