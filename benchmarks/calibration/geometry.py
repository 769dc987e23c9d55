"""The graph study's curves, belief fits, geometry and induction ablation, on simulated measurements."""

from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.calibration.harness import FALSE_POSITIVES, POWER, measure_coverage, measure_rate
from tl_probing import graphs
from tl_probing.graphs.accuracy.walk_measurement import Reading
from tl_probing.graphs.causal.induction_result import InductionAblation
from tl_probing.graphs.geometry.bases import compute_spectral_layout
from tl_probing.graphs.task.vocabulary import FALLBACK_WORDS, PARK_WORDS

GRAPHS = {"grid": graphs.grid(4, 4), "ring": graphs.ring(16)}
LAYOUTS = [compute_spectral_layout(graph) for graph in GRAPHS.values()]
SITE_COUNT, WIDTH = 12, 64
LENGTHS = np.array([20, 40, 60, 80, 100, 150, 200, 300, 400, 600])


def build_word_tokenizer():
    vocabulary = {word: index for index, word in enumerate(["[UNK]", *f"{PARK_WORDS} {FALLBACK_WORDS}".split()])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="[UNK]")


@cache
def build_task():
    return graphs.GraphTask(GRAPHS, build_word_tokenizer(), "shared")


def build_measurement(walks, hits=None, means=()):
    provenance = {"model": {}, "task": walks.task.describe(), "reading": {}, "hooks": [], "versions": {}}
    by_site = {f"blocks.{layer}.hook_resid_post": torch.tensor(site)[None] for layer, site in enumerate(means)}
    embeddings = torch.tensor(np.random.default_rng(0).normal(size=(16, WIDTH)))
    return Reading(walks, [walks.length], 20, hits, by_site, np.ones((1, 16), dtype=int), embeddings, provenance)


def simulate_geometry(seed, sizes, degrees=0, *, is_mixed=True, decay=0.5, draw_count=199):
    """Plant both layouts at every site, `degrees` apart, in noise that is independent between sites.

    `sizes` are the norms of each layout's coefficients. A node's noise has norm 1, and its k-th principal axis has a
    standard deviation proportional to k^-decay. The planes are at random angles to those axes.
    """
    rng = np.random.default_rng(seed)
    noise_scales = np.arange(1, WIDTH + 1) ** -float(decay)
    first, second = np.split(np.linalg.qr(rng.normal(size=(WIDTH, 4))).Q.T, 2)
    planes = first, np.cos(np.radians(degrees)) * first + np.sin(np.radians(degrees)) * second
    signal = sum(size * layout @ plane for size, layout, plane in zip(sizes, LAYOUTS, planes, strict=True))
    means = signal + rng.normal(size=(SITE_COUNT, 16, WIDTH)) * noise_scales / np.linalg.norm(noise_scales)
    walks = graphs.interleaved_walks(build_task(), 0.5 * is_mixed, 1, 20)
    return graphs.node_geometry(build_measurement(walks, means=means), n_permutations=draw_count, seed=seed)


def simulate_curves(seed, walk_count, gain):
    """Return the curves of hits that exceed chance by `gain`, with a standard deviation of 0.05 between walks."""
    rng = np.random.default_rng(seed)
    measurements = []
    for name in GRAPHS:
        walks = graphs.random_walks(build_task(), name, walk_count, 20, seed=seed)
        measurements.append(build_measurement(walks, graphs.chance(walks) + rng.normal(gain, 0.05, (walk_count, 1))))
    return graphs.neighbour_curves(*measurements)


def simulate_ablation(seed, walk_count, extra_drop, set_deviation=0.03):
    """Every head set lowers the hit by 0.1 on average, and the induction heads by `extra_drop` more."""
    rng = np.random.default_rng(seed)
    head_sets = [("intact", 0), ("induction", 0), *product(["random"], range(39))]
    drops = rng.normal(0.1, set_deviation, len(head_sets))
    drops[:2] = 0, drops[1] + extra_drop
    shape = len(GRAPHS), len(head_sets), walk_count
    hits = rng.normal(0.7, 0.05, (len(GRAPHS), 1, walk_count)) - drops[:, None] + rng.normal(0, 0.03, shape)
    keys = [(graph, *head_set, walk) for graph, head_set, walk in product(GRAPHS, head_sets, range(walk_count))]
    examples = pd.DataFrame(keys, columns=["graph", "condition", "draw", "walk"]).assign(accuracy=hits.ravel())
    return InductionAblation(pd.DataFrame(), examples, {}, pd.DataFrame(), pd.DataFrame())


def simulate_belief(seed, walk_count, slope, *, model="per_graph", noise=0.01, q=0.9):
    """Fit curves whose lambda is `slope`. Each walk has an offset in accuracy and one in the logit."""
    rng = np.random.default_rng(seed)
    frames = []
    for walk, (rho, _) in enumerate(product([0, 0.25, 0.5, 0.75, 1], range(walk_count))):
        is_ring = rng.random(len(LENGTHS)) < rho
        ring_weight, fraction = (is_ring, np.where(is_ring, rho, 1 - rho)) if model == "per_graph" else (rho, 1)
        logit = -5 - slope * (16 - 32 * ring_weight) + 0.6 * np.sqrt(fraction * LENGTHS) + rng.normal(0, 5 * noise)
        accuracy = 0.2 + (q - 0.2) * expit(logit) + rng.normal(0, noise) + rng.normal(0, noise, len(LENGTHS))
        columns = {"rho": rho, "graph": np.where(is_ring, "ring", "grid"), "length": LENGTHS, "walk": walk}
        frames.append(pd.DataFrame(columns | {"accuracy": accuracy}))
    return graphs.fit_belief(pd.concat(frames), model, n_restarts=4, seed=seed)


def measure_separation_rows(run_count):
    statistic = "Separate planes, best of 12 layers"
    for scenario, measure, sizes, degrees, decay in [
        ("one shared plane", FALSE_POSITIVES, (4, 4), 0, 0.5),
        ("one shared plane, weak and unequal layouts", FALSE_POSITIVES, (4, 2), 0, 0.5),
        ("one shared plane, noise mostly on few axes", FALSE_POSITIVES, (4, 4), 0, 1),
        ("planes at 90 degrees", POWER, (5, 5), 90, 0.5),
    ]:
        runs = [simulate_geometry(seed, sizes, degrees, decay=decay) for seed in range(run_count)]
        yield measure_rate(statistic, scenario, measure, [run.separation.is_effect for run in runs])


def measure_layout_rows(run_count):
    for scenario, measure, size in [("noise", FALSE_POSITIVES, 0), ("a planted grid", POWER, 2)]:
        runs = [simulate_geometry(seed, (size, 0), is_mixed=False) for seed in range(run_count)]
        yield measure_rate("Overlap, best of 12 layers", scenario, measure, [run.finding.is_effect for run in runs])
        claims = [", lower than that of" in run.summary() for run in runs]
        yield measure_rate("Dirichlet energy at that layer", scenario, measure, claims)
    claims = [
        run.table.query("measure == 'partial R2' and graph == 'ring'")["p_adjusted"].min() <= 0.05 for run in runs
    ]
    yield measure_rate("Ring layout present, at any of 12 layers", "only a grid is planted", FALSE_POSITIVES, claims)


def measure_curve_rows(run_count):
    for scenario, measure, gain in [("chance", FALSE_POSITIVES, 0), ("0.2 above chance", POWER, 0.2)]:
        runs = [simulate_curves(seed, 4, gain) for seed in range(run_count)]
        yield measure_rate("The model learns", f"{scenario}, 4 walks", measure, [run.learned for run in runs])
    low, high = np.transpose([run.verdict.loc["ring", ["ci_low", "ci_high"]].to_numpy(float) for run in runs])
    yield measure_coverage("Neighbor hit", "4 walks", low, high, 2 / 16 + gain)


def measure_ablation_rows(run_count):
    for scenario, measure, drop in [("like random heads", FALSE_POSITIVES, 0), ("0.3 more", POWER, 0.3)]:
        claims = [simulate_ablation(seed, 4, drop).finding.is_effect for seed in range(run_count)]
        yield measure_rate("Induction ablation", f"a drop {scenario}, 4 walks", measure, claims)
    effects = pd.concat([simulate_ablation(seed, 4, 0.3, 0).effects[:1] for seed in range(run_count)])
    yield measure_coverage("Drop in the hit", "4 walks", effects["ci_low"], effects["ci_high"], 0.4)


def measure_belief_rows(run_count):
    for model, slope, noise in [
        ("mixture_bias", 0, 0.01),
        ("mixture_bias", 0.1, 0.01),
        ("per_graph", 0, 0.01),
        ("per_graph", 0.1, 0.01),
        ("per_graph", 0.1, 0.001),
    ]:
        measure = POWER if slope else FALSE_POSITIVES
        fits = [simulate_belief(seed, 4, slope, model=model, noise=noise) for seed in range(run_count)]
        scenario = f"{model}, lambda = {slope}, noise {noise}, 4 walks per mixture"
        yield measure_rate("lambda differs from 0", scenario, measure, [fit.finding.is_effect for fit in fits])
        yield measure_coverage("lambda", scenario, *np.transpose([fit.lambda_interval for fit in fits]), slope)
    claims = [simulate_belief(seed, 4, 0, model="single", q=0.2).rises for seed in range(run_count)]
    yield measure_rate("The belief curve rises", "constant accuracy", FALSE_POSITIVES, claims)


def measure_rows(run_count=200):
    yield from measure_separation_rows(run_count // 2)
    yield from measure_layout_rows(run_count // 2)
    yield from measure_belief_rows(run_count // 5)
    yield from measure_curve_rows(run_count)
    yield from measure_ablation_rows(run_count)
