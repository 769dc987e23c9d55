"""Extraction of every layer, against plain Hugging Face and against `run_with_cache`, and its peak memory.

TL_PROBING_DATA=... python benchmarks/extraction.py [MODEL] [--cases shared distinct unshared memory]
"""

import argparse
import copy
from contextlib import ExitStack
from functools import partial
from operator import itemgetter

import numpy as np
import torch
from timing import (
    get_hugging_face_blocks,
    get_peak_megabytes,
    load_hugging_face_model,
    load_model,
    measure_median_time,
    measure_our_time,
    measure_time,
    print_comparison,
    read_treebank,
)

import tl_probing as tlp
from tl_probing.activations.paired_extraction import extract_pairs
from tl_probing.lens.passes.prefix_tree import PrefixTree
from tl_probing.lens.tokenization.tokens import encode_prompts

RESID = "blocks.*.hook_resid_post"
PEER_BATCH_TOKENS = 1024
CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


@torch.no_grad()
def extract_with_run_with_cache(model, texts, rows):
    sites = tlp.sites(model, RESID)
    batches = []
    for start in range(0, len(texts), 32):
        tokens = model.to_tokens(texts[start : start + 32], padding_side="right")
        _, cache = model.run_with_cache(tokens, names_filter=sites, stop_at_layer=model.cfg.n_layers)
        batch_rows = rows[rows["example"].between(start, start + 31)]
        index = (
            torch.tensor(batch_rows["example"].to_numpy() - start),
            torch.tensor(batch_rows["position"].to_numpy()),
        )
        batches.append(torch.stack([cache[site][index] for site in sites]))
    return torch.cat(batches, dim=1)


@torch.no_grad()
def record_blocks(module, ids, index, **options):
    """Return each block's output at `index`, as `[layer, row, d_model]`. No logits are computed."""
    outputs = []
    with ExitStack() as stack:
        for block in get_hugging_face_blocks(module)[0]:
            stack.enter_context(block.register_forward_hook(lambda _, __, output: outputs.append(output[index])))
        module.base_model(ids, **options)
    return torch.stack(outputs)


@torch.no_grad()
def extract_with_prefix_cache(module, ids, prefix_length, batch_size):
    prefix_cache = module.base_model(ids[:1, :prefix_length], use_cache=True).past_key_values
    batches = []
    for suffixes in ids[:, prefix_length:].split(batch_size):
        cache = copy.deepcopy(prefix_cache)
        cache.batch_repeat_interleave(len(suffixes))
        batches.append(record_blocks(module, suffixes, np.s_[:, -1], past_key_values=cache))
    return torch.cat(batches, dim=1)


def extract_sorted_by_length(module, prompts, rows):
    """Pad on the right, which under a causal mask needs no attention mask."""
    example, position = (torch.tensor(rows[name].to_numpy()) for name in ("example", "position"))
    activations = torch.empty(module.config.num_hidden_layers, len(rows), module.config.hidden_size)
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    while order:
        batch = order[: max(1, PEER_BATCH_TOKENS // len(prompts[order[0]]))]
        order = order[len(batch) :]
        ids = torch.nn.utils.rnn.pad_sequence([prompts[index] for index in batch], batch_first=True)
        row, batch_index = (example[:, None] == torch.tensor(batch)).nonzero().T
        activations[:, row] = record_blocks(module, ids, (batch_index, position[row]), use_cache=False)
    return activations


def print_agreement(name, peer_timing, our_timing):
    (peer_seconds, expected), (seconds, default_kernel_seconds, acts) = peer_timing, our_timing
    error = ((torch.stack([acts[site] for site in acts]) - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
    assert error < 1e-3, error
    print_comparison(name, peer_seconds, seconds, default_kernel_seconds, f"largest relative difference {error:.0e}")


def benchmark_shared_prefix():
    ids = torch.randint(1000, 20_000, (72, 280 + 14), generator=torch.Generator().manual_seed(0))
    ids[:, :280] = ids[0, :280]
    module = load_hugging_face_model(arguments.model)
    peer_timings = [
        measure_median_time(partial(extract_with_prefix_cache, module, ids, 280, size)) for size in (24, 72)
    ]
    our_timing = measure_our_time(lambda: tlp.extract(model, ids, RESID))
    print_agreement("72 x (280 shared + 14), prefix cache", min(peer_timings, key=itemgetter(0)), our_timing)
    # Every batch costs the loop the same, so one is timed.
    sites, batch_size = tlp.sites(model, RESID), 4
    with torch.no_grad():
        batch_seconds, (_, cache) = measure_median_time(
            partial(model.run_with_cache, ids[:batch_size], names_filter=sites, stop_at_layer=model.cfg.n_layers)
        )
    loop_timing = (batch_seconds * len(ids) / batch_size, torch.stack([cache[site][:, -1] for site in sites]))
    print_agreement("The same, run_with_cache", loop_timing, (*our_timing[:2], our_timing[2].select(slice(batch_size))))


def benchmark_sentences():
    examples = read_treebank()[:250]
    our_timing = measure_our_time(lambda: tlp.extract(model, examples, RESID))
    rows = our_timing[2].rows
    module = load_hugging_face_model(arguments.model)
    prompts = [model.to_tokens(text)[0] for text in examples.texts]
    peers = {
        "Hugging Face sorted by length": partial(extract_sorted_by_length, module, prompts, rows),
        "run_with_cache": partial(extract_with_run_with_cache, model, examples.texts, rows),
    }
    for name, peer in peers.items():
        print_agreement(f"250 sentences, {name}", measure_median_time(peer), our_timing)


def count_distinct_tokens(prompts):
    return PrefixTree([list(map(int, prompt)) for prompt in prompts]).node_count


def benchmark_distinct_tokens():
    """Compare each call with Hugging Face on as many tokens as it must run, in unrelated prompts of equal length."""
    module = load_hugging_face_model(arguments.model)
    texts = read_treebank().texts
    preamble, questions = " ".join(texts[:8]), [" ".join(text.split()[:10]) for text in texts[100:148]]
    statements, negations = ([f"{preamble} {text} {end}" for text in questions] for end in ("True", "False"))
    chats = [[{"role": "system", "content": preamble}, {"role": "user", "content": text}] for text in questions]
    model.tokenizer.chat_template = model.tokenizer.chat_template or CHAT_TEMPLATE
    pair_ids = encode_prompts(model, statements + negations).ids
    metric, layer_count = tlp.LogitDiff(1000, 2000), model.cfg.n_layers
    sites = [f"blocks.{layer}.hook_resid_post" for layer in range(0, layer_count, layer_count // 3)]
    # A patch at a block's output runs one token of each prompt through the later blocks.
    patched_count = sum(len(questions) * (1 - (int(site.split(".")[1]) + 1) / layer_count) for site in sites)
    cases = {
        "Contrast pairs": (partial(extract_pairs, model, statements, negations, RESID), pair_ids, 0),
        "Chats": (partial(tlp.extract, model, chats, RESID), encode_prompts(model, chats).ids, 0),
        "Patching": (
            partial(tlp.patch_sweep, model, statements, negations, sites, metric=metric, pos=-1),
            pair_ids,
            patched_count,
        ),
    }
    for name, (function, prompts, variant_token_count) in cases.items():
        token_count, length = count_distinct_tokens(prompts) + variant_token_count, max(map(len, prompts))
        ids = torch.randint(1000, 20_000, (round(token_count / length), length))
        peer_seconds, _ = measure_median_time(partial(record_blocks, module, ids, np.s_[:, -1], use_cache=False))
        seconds, _ = measure_median_time(function)
        ratio = seconds / (peer_seconds * token_count / ids.numel())
        total_count = sum(map(len, prompts))
        print(f"{name}: {seconds:.2f} s, {ratio:.2f} times the cost of {token_count:,.0f} of {total_count:,} tokens")


def measure_peak_memory():
    examples = read_treebank()
    initial_megabytes = get_peak_megabytes()
    total_seconds, acts = measure_time(lambda: tlp.extract(model, examples, RESID))
    activation_megabytes = sum(acts[site].nbytes for site in acts) / 2**20
    print(
        f"All {len(examples):,} sentences: {total_seconds:.1f} s; "
        f"peak {get_peak_megabytes() - initial_megabytes:.0f} MB above the model, {activation_megabytes:.0f} MB of rows"
    )


CASES = {
    "memory": measure_peak_memory,
    "shared": benchmark_shared_prefix,
    "distinct": benchmark_distinct_tokens,
    "unshared": benchmark_sentences,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="gpt2")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    model = load_model(arguments.model)
    # Warm up, so that no timing includes imports, paging in the weights or the self-test.
    tlp.extract(model, [[5] * 20 + [token] for token in range(6, 10)], RESID)
    for case in arguments.cases:
        CASES[case]()
