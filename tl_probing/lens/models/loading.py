"""Loading a pretrained model on any supported TransformerLens release."""

import textwrap

import torch

from tl_probing.artifacts.distributed import process_device
from tl_probing.lens import release_workarounds
from tl_probing.lens.models.interface import Model


def load_model(name: str, device: str | None = None, *, dtype: torch.dtype | str | None = None) -> Model:
    """Load a pretrained model with its weights as published, on the bridge where this release has one.

    It installs no package and runs no code from the model's repository. A multimodal checkpoint whose image
    processor needs a missing package is loaded without that processor, and works on text.

    Args:
        name: A Hugging Face model name or a local directory.
        device: The device for the weights. By default, this process's accelerator if it has one.
        dtype: A floating-point dtype or its name, such as `torch.bfloat16` or `"bfloat16"`. By default, float32.

    Returns:
        A `TransformerBridge`, or a `HookedTransformer` on TransformerLens 2.

    Raises:
        ValueError: If `dtype` is not a floating-point dtype, or the model cannot be loaded.
    """
    weight_dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else torch.float32 if dtype is None else dtype
    if weight_dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise ValueError(f"dtype must be float32, bfloat16, float16 or float64, got {dtype!r}.")
    try:
        with release_workarounds.block_package_installation():
            return _load_pretrained(name, device or process_device(), weight_dtype)
    except Exception as error:
        # The hub, transformers, torch and TransformerLens each raise their own types, often at length.
        raise ValueError(f"Could not load the model {name!r}: {textwrap.shorten(str(error), 300)}") from error


def _load_pretrained(name: str, device: str, dtype: torch.dtype) -> Model:
    try:
        from transformer_lens.model_bridge import TransformerBridge
    except ImportError:
        from transformer_lens import HookedTransformer

        release_workarounds.require_no_remote_code(name)
        return HookedTransformer.from_pretrained_no_processing(name, device=device, dtype=dtype)
    return TransformerBridge.boot_transformers(name, device=device, dtype=dtype)
