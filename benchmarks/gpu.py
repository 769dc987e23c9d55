"""Sweeps, extraction and probes on a GPU, on random weights in the shape of Llama-3.1-8B.

    python benchmarks/gpu.py [--dtype bfloat16] [--cases patching steering extraction probes] [--tiny]

The expert's peers run plain Hugging Face with fused attention, batch their variants, skip lower layers and reuse a KV
cache. The other peers are loops of `run_with_hooks`. Every time is a median. bfloat16 needs 45 GB. Its results depend
on batch composition, so values must agree within a fraction of their standard deviation. `--tiny` checks this script
on the CPU, and its times mean nothing.
"""

import argparse
from functools import partial
from itertools import product

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits
from timing import build_random_llama, measure_median_time
from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

import tl_probing as tlp

PRE, POST = "blocks.*.hook_resid_pre", "blocks.*.hook_resid_post"
CORRECT, INCORRECT = 5, 9
METRIC = tlp.LogitDiff(CORRECT, INCORRECT)


def make_tokens(count, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(10, model.cfg.d_vocab, (count, length), generator=generator).to(device)


def flatten_values(values):
    if isinstance(values, tlp.Activations):
        values = torch.stack([values[site] for site in values])
    return values.float().flatten().cpu().numpy() if isinstance(values, torch.Tensor) else np.ravel(values)


def compare(name, run_ours, run_expert, run_one_cell=None):
    """Both functions return the same values. The loop's time is that of `run_one_cell` for each value."""
    seconds, actual = measure_median_time(run_ours)
    expert_seconds, expected = measure_median_time(run_expert)
    actual, expected = map(flatten_values, (actual, expected))
    difference = np.sqrt(np.mean(np.square(actual - expected))) / expected.std()
    line = f"{name:<44} ours {seconds:6.2f} s  expert {expert_seconds / seconds:5.2f}x"
    if run_one_cell:
        line += f"  loop (extrapolated) {measure_median_time(run_one_cell)[0] * len(expected) / seconds:6.1f}x"
    print(f"{line}  differ by {difference:.0e} SD", flush=True)
    assert difference < (0.01 if dtype == torch.float32 else 0.3)


def record_residuals(tokens, **options):
    """Return the plain model's input to each layer."""
    return plain.model(tokens, output_hidden_states=True, **options).hidden_states[:-1]


def run_upper_layers(hidden, first_layer, positions, cache=None):
    """Return each row's logit difference at its last token."""
    embeddings = plain.model.rotary_emb(hidden, positions[None])
    for layer in plain.model.layers[first_layer:]:
        hidden = layer(hidden, position_embeddings=embeddings, past_key_values=cache)
    weight = plain.lm_head.weight
    return plain.model.norm(hidden[:, -1]).float() @ (weight[CORRECT].float() - weight[INCORRECT].float())


def run_hooked_pass(tokens):
    return model.run_with_hooks(tokens, fwd_hooks=[("blocks.1.hook_resid_pre", lambda x, hook: x)])


def benchmark_patching():
    for prompt_count in (4, 100):
        clean, corrupt = (make_tokens(prompt_count, 15, seed) for seed in range(2))
        compare(
            f"Layer x position, {prompt_count} x 15",
            partial(run_patch_sweep, clean, corrupt),
            partial(run_batched_patching, clean, corrupt),
            partial(run_hooked_pass, corrupt),
        )


def run_patch_sweep(clean, corrupt):
    return tlp.patch_sweep(model, clean, corrupt, PRE, metric=METRIC, pos="each").table["value"]


def run_batched_patching(clean, corrupt):
    positions = torch.arange(clean.shape[1], device=device)
    values = []
    residuals = (record_residuals(tokens, use_cache=False) for tokens in (clean, corrupt))
    for layer, (source, target) in enumerate(zip(*residuals, strict=True)):
        hidden = target.repeat(len(positions), 1, 1, 1)
        hidden[positions, :, positions] = source.transpose(0, 1)
        values.append(run_upper_layers(hidden.flatten(0, 1), layer, positions).view(len(positions), -1).mean(1))
    return torch.stack(values)


class PrefixCache:
    """Records one prompt's keys and values, and gives all but those of its last token to each row of later passes."""

    def __init__(self):
        self.recorded = {}

    def update(self, keys, values, layer, *_):
        if layer not in self.recorded:
            self.recorded[layer] = (keys, values)
            return keys, values
        return tuple(
            torch.cat([prefix[:, :, :-1].expand(len(new), -1, -1, -1), new], dim=2)
            for prefix, new in zip(self.recorded[layer], (keys, values), strict=True)
        )


def benchmark_steering():
    tokens = make_tokens(1, 60 if arguments.tiny else 1400)
    positions = torch.arange(tokens.shape[1], device=device)
    sites = tlp.sites(model, POST)[1:-1]
    strengths = (-2, -1, 1, 2)
    vectors = torch.randn(3, model.cfg.d_model, generator=torch.Generator().manual_seed(0)).to(device)
    # The sweep gives its control vectors the norm of the real one.
    vectors *= vectors[0].norm() / vectors.norm(dim=1, keepdim=True)
    steering = dict.fromkeys(sites, tlp.SteeringVector(vectors[0], vectors[1:], {}))
    offsets = torch.stack([strength * vector for strength in strengths for vector in vectors])[:, None]

    def run_sweep():
        options = {"metric": METRIC, "pos": -1, "strengths": strengths, "n_random": 0}
        return tlp.steer_sweep(model, tokens, steering, **options).draws["value"]

    def run_expert():
        cache = PrefixCache()
        hidden = plain.model.embed_tokens(tokens)
        embeddings = plain.model.rotary_emb(hidden, positions[None])
        last_rows = []
        for layer in plain.model.layers:
            hidden = layer(hidden, position_embeddings=embeddings, past_key_values=cache)
            last_rows.append(hidden[:, -1:])
        steered = {layer: (last_rows[layer] + offsets).to(dtype) for layer in range(1, len(sites) + 1)}
        return torch.stack(
            [run_upper_layers(rows, layer + 1, positions[-1:], cache) for layer, rows in steered.items()]
        )

    name = f"Steering, {len(sites) * len(offsets)} variants, {tokens.shape[1]:,} tokens"
    compare(name, run_sweep, run_expert, partial(run_hooked_pass, tokens))


def extract_with_hugging_face(tokens):
    parts = (record_residuals(part, use_cache=False) for part in tokens.split(16_384 // tokens.shape[1]))
    return torch.cat([torch.stack([hidden[:, -1] for hidden in part]).cpu() for part in parts], dim=1)


def benchmark_extraction():
    for count, length in [(50, 32)] if arguments.tiny else [(2000, 32), (48, 1400)]:
        tokens = make_tokens(count, length)
        name = f"Extraction, {count:,} x {length:,}"
        compare(name, partial(tlp.extract, model, tokens, PRE, pos=-1), partial(extract_with_hugging_face, tokens))


def benchmark_probes():
    """The peer fits one site's probe and control for each penalty, with its best solver and thread count."""
    tokens = make_tokens(150 if arguments.tiny else 6000, 8)
    tokens[:, -1] = tokens[:, -1] % 20 + 10
    acts = tlp.extract(model, tokens, POST, pos=-1, labels=(tokens[:, -1] % 2).tolist())
    seconds, sweep = measure_median_time(partial(tlp.probe_sweep, acts))
    site = acts.sites[len(acts.sites) // 2]
    is_train = np.isin(acts.rows["example"], sweep.splits.query("split == 'train'")["example"])
    is_test = np.isin(acts.rows["example"], sweep.splits.query("split == 'test'")["example"])
    x, labels = scale(acts[site].float().numpy()), acts.rows["label"].to_numpy()
    targets = (labels[is_train], np.random.default_rng(0).permutation(labels[is_train]))

    def fit_site(solver, thread_count):
        with threadpool_limits(thread_count, "blas"):
            return [
                LogisticRegression(alpha=1 / C, solver=solver, max_iter=1000).fit(x[is_train], target)
                for target, C in product(targets, (0.001, 0.01, 0.1, 1))
            ]

    runs = [measure_median_time(partial(fit_site, *setup)) for setup in product(("lbfgs", "newton-cg"), (1, None))]
    site_seconds, probes = min(runs, key=lambda run: run[0])
    expected = max(probe.score(x[is_test], labels[is_test]) for probe in probes[:4])
    accuracy = sweep.table.set_index("site")["accuracy"][site]
    ratio = site_seconds * len(acts.sites) / seconds
    name = f"Probe sweep, {len(acts):,} rows, {len(acts.sites)} sites"
    print(f"{name:<44} ours {seconds:6.2f} s  scikit-learn (extrapolated) {ratio:.1f}x", flush=True)
    assert accuracy > expected - 0.1


CASES = {
    "patching": benchmark_patching,
    "steering": benchmark_steering,
    "extraction": benchmark_extraction,
    "probes": benchmark_probes,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tiny", action="store_true", help="check this script with a small model on the CPU")
    arguments = parser.parse_args()
    device, dtype = ("cpu", torch.float32) if arguments.tiny else ("cuda", getattr(torch, arguments.dtype))
    torch.set_grad_enabled(False)
    module = build_random_llama("eager", arguments.tiny, dtype)
    model = build_bridge_from_module(module, "LlamaForCausalLM", hf_config=module.config).eval()
    plain = build_random_llama("sdpa", arguments.tiny, dtype)
    print("CPU" if arguments.tiny else torch.cuda.get_device_name())
    for case in arguments.cases:
        CASES[case]()
