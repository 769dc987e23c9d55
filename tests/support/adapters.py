"""Tiny bridges with LoRA adapters."""

import pytest
import torch

from tests.support.architectures import build_bridge
from tests.support.tiny_models import RELEASE, build_hugging_face_model


def build_lora_model(tokenizer, target_modules, dtype=torch.float32):
    """Return a PEFT Llama with the adapters "default" (active) and "other", and a bridge around a copy of it."""
    if RELEASE < 4:
        pytest.skip("PEFT is tested on the newest TransformerLens only")
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=target_modules, init_lora_weights=False)
    reference = peft.get_peft_model(build_hugging_face_model("llama", len(tokenizer)).to(dtype), config).eval()
    reference.add_adapter("other", config)
    return reference, build_bridge(reference.get_base_model(), tokenizer)


def get_lora_layers(model):
    from peft.tuners.lora import LoraLayer

    return [module for module in model.original_model.modules() if isinstance(module, LoraLayer)]
