"""Random-weight Hugging Face models of many architectures, each with a bridge around a copy of it."""

import copy
from dataclasses import dataclass, field

import torch

LAYER_COUNT, WIDTH, HEAD_COUNT, HEAD_WIDTH, CONTEXT_LENGTH = 2, 32, 4, 8, 96
# The size of sliding windows and attention chunks, and the length above which RoPE frequencies change.
WINDOW = 5
ROPE_LENGTH = 12

_GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": HEAD_WIDTH}
_SLIDING = {**_GATED, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_POST_NORM = "post_attention_layernorm"
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}


@dataclass(frozen=True)
class Architecture:
    """A `model_type` of transformers, its configuration, and the paths of the modules that reference hooks need.

    Attributes:
        blocks: The list of blocks.
        output_projection: Within a block, the module whose input is the concatenated attention heads.
        attention_output: Within a block, the last module before attention's output is added to the residual
            stream, if that is not `output_projection`.
    """

    model_type: str
    config: dict = field(default_factory=dict)
    blocks: str = "model.layers"
    output_projection: str = "self_attn.o_proj"
    attention_output: str | None = None
    auto_class: str = "AutoModelForCausalLM"


ARCHITECTURES = {
    "GPT-2": Architecture("gpt2", {}, "transformer.h", "attn.c_proj"),
    "Llama": Architecture("llama", _GATED),
    "Llama with dynamic NTK scaling": Architecture(
        "llama",
        {**_GATED, "max_position_embeddings": ROPE_LENGTH, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}},
    ),
    "Llama 4": Architecture(
        "llama4_text",
        {
            **_GATED,
            "intermediate_size_mlp": 48,
            "num_local_experts": 4,
            "attention_chunk_size": WINDOW,
            "no_rope_layers": [1, 0],
            "floor_scale": 4,
        },
    ),
    "Qwen3": Architecture("qwen3", {**_SLIDING, "use_sliding_window": True}),
    "Qwen3-MoE": Architecture("qwen3_moe", {**_GATED, **_EXPERTS, "num_experts": 4}),
    "Qwen3.5": Architecture(
        "qwen3_5_text",
        {
            **_GATED,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "Gemma 3": Architecture("gemma3_text", {**_SLIDING, "query_pre_attn_scalar": 8}, attention_output=_POST_NORM),
    "Gemma 4": Architecture(
        "gemma4_text",
        {
            **_SLIDING,
            "global_head_dim": 16,
            "hidden_size_per_layer_input": 8,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gpt-oss": Architecture("gpt_oss", {**_SLIDING, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "OLMo 2": Architecture("olmo2", _GATED, attention_output=_POST_NORM),
    "Phi-3 with LongRoPE": Architecture(
        "phi3",
        {
            **_GATED,
            "original_max_position_embeddings": ROPE_LENGTH,
            "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
        },
    ),
    "DeepSeek-V3": Architecture(
        "deepseek_v3",
        {
            **_EXPERTS,
            "intermediate_size": 48,
            "num_key_value_heads": HEAD_COUNT,
            "qk_rope_head_dim": 4,
            "qk_nope_head_dim": 8,
            "v_head_dim": HEAD_WIDTH,
            "kv_lora_rank": 8,
            "q_lora_rank": 8,
            "first_k_dense_replace": 1,
            "n_routed_experts": 4,
            "n_group": 2,
            "topk_group": 1,
        },
    ),
    "Granite": Architecture(
        "granite",
        {
            **_GATED,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.5,
            "attention_multiplier": 0.25,
            "logits_scaling": 4.0,
        },
    ),
    "SmolLM3": Architecture("smollm3", {**_SLIDING, "use_sliding_window": True, "no_rope_layers": [1, 0]}),
    "OPT": Architecture(
        "opt",
        {"ffn_dim": 48, "word_embed_proj_dim": WIDTH, "init_std": 0.2},
        "model.decoder.layers",
        "self_attn.out_proj",
    ),
    "GPT-J": Architecture("gptj", {"rotary_dim": 4}, "transformer.h", "attn.out_proj"),
    "GPT-Neo": Architecture(
        "gpt_neo",
        {"attention_types": [[["local", "global"], 1]], "window_size": WINDOW},
        "transformer.h",
        "attn.attention.out_proj",
    ),
    "Mamba": Architecture("mamba", {"state_size": 4}, "backbone.layers"),
    "BERT": Architecture(
        "bert",
        {"intermediate_size": 48},
        "bert.encoder.layer",
        "attention.output.dense",
        auto_class="AutoModelForMaskedLM",
    ),
}


def build_reference(name, vocabulary_size, seed=0, **overrides):
    """Return the unwrapped Hugging Face model of an entry of `ARCHITECTURES`."""
    import transformers

    architecture = ARCHITECTURES[name]
    settings = {
        "vocab_size": vocabulary_size,
        "hidden_size": WIDTH,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": HEAD_COUNT,
        "max_position_embeddings": CONTEXT_LENGTH,
        "initializer_range": 0.2,
        # With tied weights, a random model generates one token repeatedly.
        "tie_word_embeddings": False,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
    }
    if "hidden_size_per_layer_input" in architecture.config:
        settings["vocab_size_per_layer_input"] = vocabulary_size
    config = transformers.AutoConfig.for_model(
        architecture.model_type, **copy.deepcopy(settings | architecture.config | overrides)
    )
    torch.manual_seed(seed)
    model = getattr(transformers, architecture.auto_class).from_config(config, attn_implementation="eager").eval()
    # Biases, norm gains and trained buffers start as constants, which would hide an omitted operation.
    for tensor in model.state_dict().values():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.add_(0.1 * torch.randn_like(tensor))
    return model


def build_bridge(reference, tokenizer=None):
    """Return a bridge around a copy of `reference`, because a bridge modifies the model that it wraps."""
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

    module = copy.deepcopy(reference)
    model = build_bridge_from_module(module, type(module).__name__, hf_config=module.config, tokenizer=tokenizer)
    # With dynamic NTK scaling, the configured context length is only where the scaling starts.
    model.cfg.n_ctx = CONTEXT_LENGTH
    return model.eval()
