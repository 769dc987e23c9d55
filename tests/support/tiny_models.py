"""Random-weight models of several families, for each model class of the installed TransformerLens."""

from importlib.metadata import version

import pytest
import torch

RELEASE = int(version("transformer-lens").split(".")[0])
MODEL_KINDS = ["hooked"] * (RELEASE < 4) + ["bridge"] * (RELEASE > 2)
FAMILIES = ["gpt2", "llama", "pythia", "gemma2", "mistral"]
LAYER_COUNT, WIDTH, HEAD_COUNT, CONTEXT_LENGTH, WINDOW = 3, 32, 4, 96, 5

requires_latest_release = pytest.mark.skipif(RELEASE < 4, reason="slow, so only run on the newest TransformerLens")

RESID = "blocks.*.hook_resid_post"
TEXTS = [
    "The old ferry leaves the harbour at noon.",
    "Bees fly.",
    "She will book a table for six people, and we will watch the tide.",
    "Who moved the ladder?",
]


def train_tokenizer(directory):
    """Train a byte-level BPE and return a factory for it. BOS, EOS and pad all have id 0, the hardest case."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    from tl_probing import read_example

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(read_example().texts, vocab_size=600, special_tokens=["<|end|>"], show_progress=False)
    tokenizer.save(str(directory / "trained.json"))
    special_tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|end|>")
    PreTrainedTokenizerFast(tokenizer_file=str(directory / "trained.json"), **special_tokens).save_pretrained(directory)
    return lambda: AutoTokenizer.from_pretrained(directory)


def build_tiny_model(kind, family, tokenizer, seed=0, dtype=torch.float32, **overrides):
    torch.manual_seed(seed)
    return (_build_hooked_transformer if kind == "hooked" else _build_bridge)(family, tokenizer, dtype, overrides)


def build_hugging_face_model(family, vocabulary_size, **overrides):
    import transformers

    common = {"vocab_size": vocabulary_size, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": LAYER_COUNT, "num_attention_heads": HEAD_COUNT}
    rotary = {**sizes, "intermediate_size": 48, "max_position_embeddings": CONTEXT_LENGTH}
    grouped = {**rotary, "num_key_value_heads": 2, "head_dim": WIDTH // HEAD_COUNT}
    capped = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8}
    config, options = {
        "gpt2": (
            transformers.GPT2Config,
            {"n_embd": WIDTH, "n_layer": LAYER_COUNT, "n_head": HEAD_COUNT, "n_positions": CONTEXT_LENGTH},
        ),
        "llama": (transformers.LlamaConfig, grouped),
        "pythia": (transformers.GPTNeoXConfig, rotary),
        "gemma2": (transformers.Gemma2Config, {**grouped, **capped, "sliding_window": WINDOW}),
        "mistral": (transformers.MistralConfig, {**grouped, "sliding_window": WINDOW}),
        "cohere": (transformers.CohereConfig, {**rotary, "logit_scale": 0.25}),
        "bloom": (transformers.BloomConfig, {"hidden_size": WIDTH, "n_layer": LAYER_COUNT, "n_head": HEAD_COUNT}),
    }[family]
    return transformers.AutoModelForCausalLM.from_config(
        config(**common, **options, **overrides), attn_implementation="eager"
    )


def _build_bridge(family, tokenizer, dtype, overrides):
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

    module = build_hugging_face_model(family, len(tokenizer), **overrides).to(dtype).eval()
    model = build_bridge_from_module(module, type(module).__name__, hf_config=module.config, tokenizer=tokenizer)
    model.cfg.default_prepend_bos = True
    model.cfg.tokenizer_prepends_bos = bool(model.tokenizer("")["input_ids"])
    return model.eval()


def _build_hooked_transformer(family, tokenizer, dtype, overrides):
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    rotary = {"positional_embedding_type": "rotary", "rotary_dim": WIDTH // HEAD_COUNT}
    llama = {**rotary, "n_key_value_heads": 2, "gated_mlp": True, "normalization_type": "RMS", "act_fn": "silu"}
    local = {"use_local_attn": True, "window_size": WINDOW}
    capped = {"attn_scores_soft_cap": 2.0, "output_logits_soft_cap": 3.0, "use_normalization_before_and_after": True}
    options = {
        "gpt2": {},
        "llama": llama,
        "pythia": {**rotary, "rotary_dim": 4, "parallel_attn_mlp": True},
        "gemma2": {**llama, **local, **capped, "attn_types": ["local", "global", "local"]},
        "mistral": {**llama, **local, "attn_types": ["local"] * LAYER_COUNT},
        "bloom": {"positional_embedding_type": "alibi"},
    }[family]
    sizes = {
        "n_layers": LAYER_COUNT,
        "d_model": WIDTH,
        "n_heads": HEAD_COUNT,
        "d_head": WIDTH // HEAD_COUNT,
        "n_ctx": CONTEXT_LENGTH,
    }
    settings = {**sizes, "d_mlp": 48, "d_vocab": len(tokenizer), "act_fn": "gelu", **options, **overrides}
    model = HookedTransformer(HookedTransformerConfig(**settings, dtype=dtype, device="cpu"), tokenizer)
    for name, weight in model.named_parameters():
        if not name.endswith(".w"):
            weight.data.copy_(0.2 * torch.randn(weight.shape))
    return model.eval()


@torch.no_grad()
def get_cached_activation(model, prompt, site):
    """Return the activation at `site` for one prompt, from `run_with_cache`."""
    return model.run_with_cache(prompt, names_filter=lambda name: name == site)[1][site][0]


def count_hooks(model):
    """Count the TransformerLens hooks and the PyTorch forward hooks on `model`."""
    roots = [model, getattr(model, "original_model", model)]
    modules = {id(module): module for root in roots for module in torch.nn.Module.modules(root)}.values()
    hook_point_count = sum(len(point.fwd_hooks) for point in model.hook_dict.values())
    return hook_point_count + sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in modules)
