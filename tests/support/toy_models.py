"""A tiny model without a tokenizer, as in world-model research."""

import torch

from tests.support import tiny_models

VOCABULARY_SIZE = 12


def build_toy_model(kind, seed=0):
    torch.manual_seed(seed)
    if kind == "hooked":
        from transformer_lens import HookedTransformer, HookedTransformerConfig

        sizes = {"n_layers": 2, "d_model": 32, "n_heads": 4, "d_head": 8, "n_ctx": 32, "d_vocab": VOCABULARY_SIZE}
        return HookedTransformer(HookedTransformerConfig(**sizes, act_fn="gelu", device="cpu")).eval()
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

    module = tiny_models.build_hugging_face_model("gpt2", VOCABULARY_SIZE).eval()
    return build_bridge_from_module(module, type(module).__name__, hf_config=module.config).eval()


def draw_tokens(example_count, length, seed=0):
    return torch.randint(VOCABULARY_SIZE, (example_count, length), generator=torch.Generator().manual_seed(seed))
