"""Timing, memory measurement, model and data loading, and output formatting for the benchmarks."""

import os
import resource
import statistics
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch

import tl_probing as tlp
from tl_probing.numerics.matmul import prefers_onednn

SITE = "blocks.6.hook_resid_post"
SMOL_LM = "HuggingFaceTB/SmolLM2-135M"
MAX_REPEATED_SECONDS = 45


def measure_time(function, repeats=1):
    """Return the median duration of `repeats` calls in seconds, and the last result. A very long call runs once."""
    times = []
    while len(times) < repeats and min(times, default=0) < MAX_REPEATED_SECONDS:
        start = time.perf_counter()
        result = function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def measure_median_time(function):
    """Return the median duration of three calls in seconds, and the last result."""
    return measure_time(function, repeats=3)


@contextmanager
def disable_onednn():
    """Use the peers' matrix kernel, to separate the algorithm's speedup from oneDNN's."""
    torch.backends.mkldnn.enabled = False
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = True


def measure_our_time(function, repeats=3):
    """Return the duration, the duration without oneDNN (None unless large products use it), and the result."""
    default_kernel_seconds = None
    if prefers_onednn(n_rows=1024) and not torch.cuda.is_initialized():
        with disable_onednn():
            default_kernel_seconds, _ = measure_time(function, repeats)
    seconds, result = measure_time(function, repeats)
    return seconds, default_kernel_seconds, result


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def print_comparison(name, peer_seconds, seconds, default_kernel_seconds, agreement):
    ratio = f"{peer_seconds / seconds:6.1f}x"
    if default_kernel_seconds:
        ratio += f" ({peer_seconds / default_kernel_seconds:.1f}x without oneDNN)"
    print(f"{name:<52} peer {peer_seconds:7.2f} s  ours {seconds:6.2f} s  {ratio}  {agreement}", flush=True)


def read_treebank():
    data_directory = os.environ.get("TL_PROBING_DATA")
    if not data_directory:
        sys.exit("Set TL_PROBING_DATA: see CONTRIBUTING.md.")
    return tlp.read_conllu(Path(data_directory) / "ud-english-ewt" / "en_ewt-ud-dev.conllu", label="upos")


def load_gpt2_activations():
    """Return GPT-2's activations at `SITE` for the treebank. TL_PROBING_STORE may name a cache directory."""
    cache_directory = os.environ.get("TL_PROBING_STORE")
    if cache_directory and Path(cache_directory).exists():
        return tlp.load(cache_directory)
    acts = tlp.extract(load_model("gpt2"), read_treebank(), SITE)
    return tlp.load(acts.save(cache_directory)) if cache_directory else acts


def load_model(name, hooked=False):
    if not hooked:
        return tlp.load_model(name, "cpu")
    from transformer_lens import HookedTransformer

    return (
        _load_smol_as_hooked_transformer()
        if name == SMOL_LM
        else HookedTransformer.from_pretrained_no_processing(name, device="cpu")
    )


def load_hugging_face_model(name):
    """Return the plain model with fused attention, as an expert's own code would use it."""
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa").eval()


def build_random_llama(attention, is_tiny, dtype, **config_options):
    """Return random weights in the shape of Llama-3.1-8B on the GPU, or a tiny model on the CPU."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    width, layer_count, head_count, vocabulary_size = (64, 4, 4, 2000) if is_tiny else (4096, 32, 32, 128_256)
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layer_count,
        num_attention_heads=head_count,
        num_key_value_heads=head_count // 4,
        vocab_size=vocabulary_size,
        max_position_embeddings=8192,
        **config_options,
    )
    torch.manual_seed(0)
    with torch.device("cpu" if is_tiny else "cuda"):
        return AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype).eval()


def get_hugging_face_blocks(module):
    """Return the list of blocks and the final norm."""
    base = module.base_model
    return (base.h, base.ln_f) if hasattr(base, "h") else (base.layers, base.norm)


def _load_smol_as_hooked_transformer():
    """HookedTransformer does not know this model by name, but has a converter for its architecture."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained.weight_conversions import convert_llama_weights
    from transformers import AutoModelForCausalLM, AutoTokenizer

    source = AutoModelForCausalLM.from_pretrained(SMOL_LM).float()
    shape = {"n_layers": 30, "d_model": 576, "d_head": 64, "n_heads": 9, "n_key_value_heads": 3, "d_mlp": 1536}
    rotary = {"positional_embedding_type": "rotary", "rotary_dim": 64, "rotary_base": 100_000, "n_ctx": 2048}
    llama = {"act_fn": "silu", "gated_mlp": True, "normalization_type": "RMS", "final_rms": True, "d_vocab": 49152}
    config = HookedTransformerConfig(**shape, **rotary, **llama, init_weights=False, device="cpu")
    model = HookedTransformer(config, AutoTokenizer.from_pretrained(SMOL_LM))
    model.load_state_dict(convert_llama_weights(source, config), strict=False)
    return model.eval()
