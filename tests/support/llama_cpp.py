"""Converting a Llama model to GGUF, and reading its logits from llama.cpp's `llama-debug` program."""

import json
import subprocess

import gguf
import numpy as np
import torch


def convert_llama(model, tokenizer, path):
    """Write a float32 GGUF of a Hugging Face Llama that has SmolLM's tokenizer."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates adjacent entries of a head, and transformers rotates its two halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def compute_last_logits(model_path, prompt, output_directory, *options):
    """Return llama.cpp's token ids for `prompt`, and its logits at the last of them."""
    command = ["llama-debug", "-m", model_path, "-p", prompt, "--save-logits", "--logits-output-dir", output_directory]
    # A float32 KV cache and unfused attention keep the rounding error far below the effects under test.
    precision = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "256", "-t", "1", "--no-warmup"]
    subprocess.run([*command, *precision, *options], check=True, capture_output=True, timeout=300)
    stem = output_directory / f"llamacpp-{model_path.stem}"
    ids = np.fromfile(f"{stem}-tokens.bin", np.int32)
    return torch.from_numpy(ids).long(), torch.from_numpy(np.fromfile(f"{stem}.bin", np.float32))
