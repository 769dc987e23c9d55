"""A bridge's weights under their Hugging Face names, and writing them as a checkpoint."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
lazy from transformers import AutoTokenizer

from tl_probing.lens.models.interface import Model, get_hf_config, list_modules
from tl_probing.lens.models.peft_layers import find_peft_layers

_MAX_SHARD_SIZE = "2GB"
_SPLIT_PROJECTIONS = {"JointQKV": ("q", "k", "v"), "JointGateUp": ("gate", "in")}


class Checkpoint:
    """A view of the Hugging Face model that a bridge wraps. It copies no weight.

    Attributes:
        skeleton: The unwrapped architecture on the meta device, with untied embeddings.
        tensors: The bridge's tensor for each key of the skeleton's state dict.
    """

    def __init__(self, model: Model) -> None:
        _require_plain_weights(model)
        self.model = model
        self.skeleton = _build_skeleton(model.original_model)
        state = torch.nn.Module.state_dict(model.original_model, keep_vars=True)
        available = {key.replace("._original_component", ""): tensor for key, tensor in state.items()}
        self.tensors: dict[str, Tensor] = {}
        for key, expected in self.skeleton.state_dict().items():
            if key not in available or available[key].shape != expected.shape or available[key].is_meta:
                raise ValueError(
                    f"Cannot export this model: it has no weight {key} of shape {list(expected.shape)} in memory. "
                    "Load it again with tlp.load_model, without offloading."
                )
            self.tensors[key] = available[key]
        _require_current_fused_weights(model, self.tensors)

    def write(self, directory: Path, replacements: Mapping[str, Tensor]) -> None:
        """Write the configuration, the tokenizer and the weights, with `replacements` for some of them."""
        state = {key: replacements.get(key, tensor).detach() for key, tensor in self.tensors.items()}
        self.skeleton.save_pretrained(directory, state_dict=state, max_shard_size=_MAX_SHARD_SIZE)
        if self.model.tokenizer is not None:
            _get_published_tokenizer(self.model.tokenizer).save_pretrained(directory)


def _require_plain_weights(model: Model) -> None:
    config = get_hf_config(model)
    if config is None:
        raise ValueError(
            "Exporting a checkpoint requires a TransformerBridge around a Hugging Face model. A HookedTransformer "
            "holds converted weights. Load the model with tlp.load_model on TransformerLens 3 or later."
        )
    if getattr(model, "_weights_processed", False):
        raise ValueError(
            "Cannot export a model whose weights TransformerLens has processed, as compatibility mode does: they no "
            "longer fit the Hugging Face architecture. Load it with tlp.load_model, and fit the direction on that."
        )
    if getattr(config, "quantization_config", None):
        raise ValueError("Cannot export a quantized model. Load the unquantized weights, and quantize the export.")
    if find_peft_layers(model.original_model.modules()):
        raise ValueError("Cannot export a model with PEFT layers. Build the bridge from peft_model.merge_and_unload().")


def _require_current_fused_weights(model: Model, tensors: Mapping[str, Tensor]) -> None:
    """The bridge computes with split copies of a fused projection, so a change to them never reaches the original."""
    exported_ids = set(map(id, tensors.values()))
    modules: list[Any] = list_modules(model)
    for module in modules:
        for class_prefix, names in _SPLIT_PROJECTIONS.items():
            if not type(module).__name__.startswith(class_prefix) or not module._modules.keys() >= set(names):
                continue
            parts = [module._modules[name].weight for name in names]
            size = sum(part.numel() for part in parts)
            weights: list[Any] = [*child._parameters.values() for child in list_modules(module)]
            fused = [weight for weight in weights if id(weight) in exported_ids and weight.numel() == size]
            if fused and all(_sum_bits(weight) != sum(map(_sum_bits, parts)) for weight in fused):
                raise ValueError(
                    f"Cannot export this model: the {', '.join(names)} weights of a block's {module.name} were changed "
                    "after TransformerLens split them. Change the Hugging Face model, and build a bridge around it."
                )


def _sum_bits(weight: Tensor) -> int:
    """Return an exact checksum that does not depend on the order of the entries."""
    return int(weight.detach().contiguous().view(torch.int16).sum(dtype=torch.int64))


def _build_skeleton(module: Any) -> Any:
    config = copy.deepcopy(module.config)
    for part in (config, config.get_text_config()):
        part.tie_word_embeddings = False
        # The bridge sets this, and it would rule out fused attention.
        part.output_attentions = False
    with torch.device("meta"):
        skeleton = type(module)(config).to(next(module.parameters()).dtype)
    if getattr(module, "generation_config", None) is not None:
        skeleton.generation_config = copy.deepcopy(module.generation_config)
    return skeleton


def _get_published_tokenizer(tokenizer: Any) -> Any:
    """Return the tokenizer without the BOS and padding that TransformerLens adds, unless the user has changed it."""
    with suppress(OSError, ValueError):
        published = AutoTokenizer.from_pretrained(
            tokenizer.name_or_path, local_files_only=True, trust_remote_code=False
        )
        if published.get_vocab() == tokenizer.get_vocab() and published.chat_template == tokenizer.chat_template:
            return published
    return tokenizer
