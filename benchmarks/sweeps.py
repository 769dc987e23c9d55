"""Patching and steering sweeps against an expert's batched loops, and against loops of `run_with_hooks`.

    python benchmarks/sweeps.py MODEL [--hooked] [--cases each minimal heads last cached steer standing hybrid ...]

The expert (`expert_loops.py`) uses plain Hugging Face with fused attention, and runs every variant.
Every cell costs the loop one full pass. Unless `--whole` is given, the loop runs only evenly spaced cells, which are
checked against ours, and its duration is their mean duration multiplied by the cell count.
"""

import argparse
import copy
from functools import partial
from itertools import product

import expert_loops
import numpy as np
import torch
from expert_loops import CORRECT, INCORRECT
from timing import (
    get_hugging_face_blocks,
    get_peak_megabytes,
    load_hugging_face_model,
    load_model,
    measure_median_time,
    measure_our_time,
    measure_time,
    print_comparison,
)

import tl_probing as tlp

PRE, POST, HEADS = "blocks.*.hook_resid_pre", "blocks.*.hook_resid_post", "blocks.*.attn.hook_z"
METRIC = tlp.LogitDiff(CORRECT, INCORRECT)
PEER_TIME_BUDGET_SECONDS = 2


def compute_logit_diff(logits):
    return (logits[:, -1, CORRECT] - logits[:, -1, INCORRECT]).mean()


def make_prompt_pairs(prompt_count, length):
    """Return prompts that differ from the first token after BOS, so that no cell but BOS can be skipped."""
    clean, corrupt = torch.randint(1000, 20_000, (2, prompt_count, length), generator=torch.Generator().manual_seed(0))
    corrupt[:, 0] = clean[:, 0]
    return clean, corrupt


def time_sampled_loop(cells, run_cell):
    """Return the extrapolated duration for all cells, and the indices and values of the sampled cells."""
    cell_seconds, _ = measure_time(lambda: run_cell(cells[0]))
    sample_count = (
        len(cells) if arguments.whole else int(np.clip(PEER_TIME_BUDGET_SECONDS / cell_seconds, 2, len(cells)))
    )
    sampled_indices = (
        np.linspace(0, len(cells) - 1, sample_count + 2).round().astype(int)[1:-1]
        if sample_count < len(cells)
        else range(sample_count)
    )
    seconds, values = measure_median_time(lambda: [float(run_cell(cells[index])) for index in sampled_indices])
    return seconds * len(cells) / sample_count, list(sampled_indices), values


def compare_sweep(name, sweep, cells, run_cell, setup_seconds=0.0, run_expert=None):
    peer_seconds, sampled_indices, expected = time_sampled_loop(cells, run_cell)
    seconds, default_kernel_seconds, result = measure_our_time(sweep)
    values = result.table["value"].to_numpy()
    if run_expert:
        print_agreement(f"{name}, expert", measure_median_time(run_expert), (seconds, default_kernel_seconds, values))
    difference = np.abs(values[sampled_indices] - expected).max()
    assert difference < 2e-3, difference
    print_comparison(
        f"{name}, loop",
        peer_seconds + setup_seconds,
        seconds,
        default_kernel_seconds,
        f"{len(sampled_indices)} of {len(cells)} cells agree to {difference:.0e}",
    )


def benchmark_patching(name, prompt_count, length, pattern, pos, heads=None, run_expert=None, other_models=None):
    swept_model, module = other_models or (model, plain)
    clean, corrupt = make_prompt_pairs(prompt_count, length)
    sites = tlp.sites(swept_model, pattern)
    setup_seconds, (_, cache) = measure_median_time(lambda: swept_model.run_with_cache(clean, names_filter=sites))
    positions = range(length) if pos == "each" else [slice(None) if pos == "all" else pos]
    cells = list(product(sites, positions, range(swept_model.cfg.n_heads) if heads else [slice(None)]))

    def patch(site, position, head, x, hook):
        x = x.clone()
        x[:, position, head] = cache[site][:, position, head]
        return x

    def run_cell(cell):
        site, _, _ = cell
        return compute_logit_diff(swept_model.run_with_hooks(corrupt, fwd_hooks=[(site, partial(patch, *cell))]))

    sweep = partial(tlp.patch_sweep, swept_model, clean, corrupt, pattern, metric=METRIC, pos=pos, heads=heads)
    compare_sweep(
        name, sweep, cells, run_cell, setup_seconds, run_expert and partial(run_expert, module, clean, corrupt)
    )


def benchmark_transformer_lens_patching(name, function_name, pattern, **options):
    """Compare with a function of `transformer_lens.patching` on every cell."""
    from transformer_lens import patching

    clean, corrupt = make_prompt_pairs(4, 15)
    peer_seconds, expected = measure_median_time(
        lambda: getattr(patching, function_name)(model, corrupt, model.run_with_cache(clean)[1], compute_logit_diff)
    )
    seconds, default_kernel_seconds, result = measure_our_time(
        lambda: tlp.patch_sweep(model, clean, corrupt, pattern, metric=METRIC, **options)
    )
    difference = np.abs(result.table["value"] - expected.flatten().numpy()).max()
    assert difference < 2e-3, difference
    print_comparison(name, peer_seconds, seconds, default_kernel_seconds, f"all cells agree to {difference:.0e}")


def make_steering_sweep(variant_count=360):
    tokens = make_prompt_pairs(1, 1000)[0]
    sites = tlp.sites(model, POST)
    vector = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    options = {"strengths": [-2, 1, 2], "n_random": variant_count // len(sites) // 3 - 1}
    return partial(tlp.steer_sweep, model, tokens, {POST: vector}, metric=METRIC, pos=-1, **options), tokens, vector


def benchmark_steering():
    sweep, tokens, vector = make_steering_sweep()
    cells = [(site, strength) for site in tlp.sites(model, POST) for strength in (-2, 1, 2)]

    def run_cell(cell):
        site, strength = cell
        return compute_logit_diff(
            model.run_with_hooks(tokens, fwd_hooks=[tlp.Steer(vector, strength).at(site, pos=-1)])
        )

    peer_seconds, sampled_indices, expected = time_sampled_loop(cells, run_cell)
    seconds, default_kernel_seconds, result = measure_our_time(sweep)
    assert len(result.draws) == 360
    difference = np.abs(result.table.query("condition == 'real'")["value"].to_numpy()[sampled_indices] - expected).max()
    assert difference < 2e-3, difference
    agreement = f"{len(sampled_indices)} of 360 variants agree to {difference:.0e}"
    print_comparison(
        "Steering, 360 variants, 1,000 tokens, loop",
        peer_seconds * 360 / len(cells),
        seconds,
        default_kernel_seconds,
        agreement,
    )


class Clip(tlp.Edit):
    def apply(self, x):
        return x.clamp(-3, 3)


def benchmark_custom_edit():
    texts = tlp.read_example().texts
    prompts = [" ".join(texts[start : start + 1 + start % 5]) for start in range(16)]
    tokens = model.to_tokens(prompts, padding_side="right")
    last_positions = torch.tensor([model.to_tokens(prompt).shape[1] - 1 for prompt in prompts])

    def run_cell(site):
        logits = model.run_with_hooks(tokens, fwd_hooks=[Clip().at(site, pos="all")])
        return compute_logit_diff(logits[range(len(last_positions)), last_positions][:, None])

    sweep = partial(tlp.edit_sweep, model, prompts, Clip(), PRE, metric=METRIC, pos="all", n_random=0)
    compare_sweep("A user's Edit at every token, 16 mixed lengths", sweep, tlp.sites(model, PRE), run_cell)


def measure_peak_memory():
    for variant_count in (3_600, 14_400):
        make_steering_sweep(variant_count)[0]()
        print(f"Peak after {variant_count:,} variants: {get_peak_megabytes():.0f} MB")


def benchmark_layer_by_position():
    benchmark_patching("Layer x position, 4 x 15", 4, 15, PRE, "each", run_expert=expert_loops.patch_positions)
    if arguments.whole:
        benchmark_transformer_lens_patching("The same, TransformerLens", "get_act_patch_resid_pre", PRE, pos="each")


def benchmark_layer_by_head():
    benchmark_patching("Layer x head, 4 x 15", 4, 15, HEADS, "all", "each", run_expert=expert_loops.patch_heads)
    if arguments.whole:
        peer = "get_act_patch_attn_head_out_all_pos"
        benchmark_transformer_lens_patching("The same, TransformerLens", peer, HEADS, pos="all", heads="each")


def benchmark_last_position(prompt_count=1, length=1000):
    name = f"Last position, {prompt_count} x {length:,}"
    benchmark_patching(name, prompt_count, length, POST, -1, run_expert=expert_loops.patch_last_position)


def benchmark_other_shapes():
    benchmark_last_position(1, 8)
    benchmark_patching("Layer x position, 1 x 8", 1, 8, PRE, "each", run_expert=expert_loops.patch_positions)
    benchmark_last_position(200, 8)
    benchmark_patching("Every token at once, 1 x 500", 1, 500, POST, "all")
    benchmark_patching("One cell, every token, 1 x 8", 1, 8, "blocks.0.hook_resid_pre", "all")
    benchmark_custom_edit()


def print_agreement(name, peer_timing, our_timing):
    (peer_seconds, expected), (seconds, default_kernel_seconds, actual) = peer_timing, our_timing
    difference = np.abs(np.ravel(actual) - np.ravel(expected)).max()
    assert difference < 2e-3, difference
    print_comparison(name, peer_seconds, seconds, default_kernel_seconds, f"all values agree to {difference:.0e}")


def patch_each_position(clean, corrupt):
    return tlp.patch_sweep(model, clean, corrupt, PRE, metric=METRIC, pos="each").table["value"]


def benchmark_minimal_pairs():
    """As in the indirect-object task, the prompts differ in a name near the start."""
    clean, corrupt = make_prompt_pairs(4, 15)
    corrupt = torch.where(torch.arange(15) == 2, corrupt, clean)
    peer_timing = measure_median_time(partial(expert_loops.patch_positions, plain, clean, corrupt))
    our_timing = measure_our_time(partial(patch_each_position, clean, corrupt))
    print_agreement("Layer x position, token 2 differs, expert", peer_timing, our_timing)


def benchmark_cached_steering():
    tokens = make_prompt_pairs(1, 1000)[0]
    sites = tlp.sites(model, POST)
    vectors = torch.randn(360 // len(sites), model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    variants = [[tlp.Steer(vector).at(site, pos=-1)] for site in sites for vector in vectors]
    peer_timing = measure_median_time(partial(expert_loops.steer_last_position, plain, tokens, vectors))
    our_timing = measure_our_time(lambda: tlp.run_variants(model, tokens, variants, metric=METRIC))
    print_agreement(f"Steering, {len(variants)} variants, 1,000 tokens, expert", peer_timing, our_timing)


def benchmark_standing_edit():
    clean, corrupt = make_prompt_pairs(4, 15)
    vector = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    layer = model.cfg.n_layers // 2
    hooks = [tlp.Steer(vector).at(f"blocks.{layer}.hook_resid_post", pos="all")]
    unedited_seconds, _ = measure_median_time(partial(patch_each_position, clean, corrupt))
    with tlp.editing(model, hooks):
        seconds, values = measure_median_time(partial(patch_each_position, clean, corrupt))
    with get_hugging_face_blocks(plain)[0][layer].register_forward_hook(lambda _, __, output: output + vector):
        peer_timing = measure_median_time(partial(expert_loops.patch_positions, plain, clean, corrupt))
    print_agreement("Layer x position inside tlp.editing, expert", peer_timing, (seconds, None, values))
    print(f"That is {seconds / unedited_seconds:.2f} times as long as without the edit")


def build_random_models(model_type, **settings):
    """Return a bridge and a plain model with equal random weights of about GPT-2's size, in another architecture."""
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12, "vocab_size": 50_000}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
    token_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = AutoConfig.for_model(model_type, **sizes, **heads, **token_ids, **settings)
    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    plain_module = copy.deepcopy(module)
    plain_module.set_attn_implementation("sdpa")
    return build_bridge_from_module(module, type(module).__name__, hf_config=config).eval(), plain_module


def benchmark_other_architectures():
    linear_heads = {"linear_num_key_heads": 6, "linear_num_value_heads": 6}
    for name, model_type, settings in (("SmolLM3", "smollm3", {}), ("Qwen3.5", "qwen3_5_text", linear_heads)):
        options = {
            "run_expert": expert_loops.patch_positions,
            "other_models": build_random_models(model_type, **settings),
        }
        benchmark_patching(f"Layer x position, 4 x 15, {name} shape", 4, 15, PRE, "each", **options)


CASES = {
    "minimal": benchmark_minimal_pairs,
    "cached": benchmark_cached_steering,
    "standing": benchmark_standing_edit,
    "hybrid": benchmark_other_architectures,
    "memory": measure_peak_memory,
    "each": benchmark_layer_by_position,
    "heads": benchmark_layer_by_head,
    "last": benchmark_last_position,
    "steer": benchmark_steering,
    "shapes": benchmark_other_shapes,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--hooked", action="store_true", help="use HookedTransformer (TransformerLens 2 or 3)")
    parser.add_argument("--whole", action="store_true", help="run the peer on every cell")
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=["each", "minimal", "standing", "heads", "last", "steer"]
    )
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    model, plain = load_model(arguments.model, arguments.hooked), load_hugging_face_model(arguments.model)
    # Warm up, so that no timing includes imports or paging in the weights.
    tlp.patch_sweep(model, *make_prompt_pairs(1, 4), POST, metric=METRIC, pos=-1)
    for case in arguments.cases:
        CASES[case]()
