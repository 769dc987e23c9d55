"""Calibration of patching, steering, edit and variant sweeps, amnesic probing and the erasure check.

Each site of a simulated model is a closed-form function of planted activations. The package's own vectors, erasers,
control edits, tables and verdicts run on it.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch

import tl_probing as tlp
from benchmarks.calibration.harness import FALSE_POSITIVES, POWER, make_groups, measure_coverage, measure_rate
from tests.support.planted import make_synthetic_activations
from tl_probing.experiments.controls import DEFAULT_DRAW_COUNT
from tl_probing.experiments.erasure.behavior import PERMUTATION_COUNT, ControlledEraser, MetricValues
from tl_probing.experiments.erasure.check import build_accuracy_table, decide_check_verdict
from tl_probing.experiments.erasure.methods import as_erasure_method
from tl_probing.experiments.erasure.tables import build_effects_table, build_main_table
from tl_probing.experiments.interventions.cells import build_example_table
from tl_probing.experiments.interventions.controlled.comparison import compare_with_controls
from tl_probing.experiments.interventions.controlled.runs import VariantRun, build_sweep_tables
from tl_probing.experiments.interventions.effects import Gap, build_pooled_columns, normalize_effects
from tl_probing.experiments.interventions.hook_lists import as_named_variants
from tl_probing.experiments.interventions.metric_passes import stack_metric_tables
from tl_probing.experiments.interventions.patching.result import build_patch_columns
from tl_probing.experiments.interventions.variants.controls import VariantControls, build_variant_runs
from tl_probing.experiments.splitting import RowSubset
from tl_probing.hooks.scaled import MatchedSteer, ScaledEdit
from tl_probing.results.intervals import build_interval_columns
from tl_probing.results.verdicts import EFFECT, decide_verdict

SITES = [f"blocks.{layer}.hook_resid_post" for layer in range(12)]
WIDTH = 32
GROUP_COUNTS = (4, 10, 40)
HEAD_SITES = [f"blocks.{layer}.attn.hook_z" for layer in range(12)]
SHAPES = dict.fromkeys(SITES, (WIDTH,)) | dict.fromkeys(HEAD_SITES, (12, 8))
VARIANT_COUNT = 4


def build_patch_result(changes, gaps):
    """Return the `PatchSweep` of `[site, pair]` changes, with a corrupt value of zero."""
    start, groups = np.zeros_like(gaps), np.arange(len(gaps))
    keys = pd.DataFrame({"site": SITES[: len(changes)], "position": -1})
    effects = normalize_effects(changes, start, gaps, None)
    table = keys.assign(**build_patch_columns(changes, start, gaps, effects, groups))
    examples = build_example_table(keys, value=changes, corrupt=start, clean=gaps, usable=effects.usable)
    provenance = {"metric": "metric", "direction": "restore"}
    return tlp.PatchSweep(table, examples, provenance, pd.DataFrame({"group": groups}), {})


def simulate_patching(rng, pair_count, *, fraction=0.0, mean_gap=3.0, is_skewed=False):
    """Return each site's claim. Site 0 restores `fraction` of the gap, and the others only add noise."""
    gaps = mean_gap + 0.6 * rng.normal(size=pair_count)
    shape = (len(SITES), pair_count)
    changes = 0.3 * (rng.exponential(size=shape) - 1 if is_skewed else rng.normal(size=shape))
    changes[0] += fraction * gaps
    start = np.zeros(pair_count)
    effects = normalize_effects(changes, start, gaps, None)
    return np.array(build_patch_columns(changes, start, gaps, effects, np.arange(pair_count))["verdict"]) == EFFECT


def compare_edits(edits_by_site, rows, readouts):
    """Return each site's claim, given its edits by condition. The metric is the dot product with `readouts`."""
    keys, changes = [], []
    for site, edits_by_condition in enumerate(edits_by_site):
        for condition, edits in edits_by_condition.items():
            keys += [{"condition": condition, "draw": draw} for draw in range(len(edits))]
            edited = torch.stack([edit.apply(rows[site]) for edit in edits])
            changes.append(((edited - rows[site]) * readouts[site]).sum(-1))
    measures = {"change": torch.cat(changes).double().numpy()}
    table, _ = compare_with_controls(pd.DataFrame(keys), measures, np.arange(rows.shape[1]))
    return (table["verdict"].dropna() == EFFECT).to_numpy()


def make_random_controls(rng, edit):
    return [ScaledEdit(edit, 1, seed) for seed in rng.integers(1 << 62, size=DEFAULT_DRAW_COUNT).tolist()]


def simulate_steering(rng, pair_count, *, concept=0.0):
    """Return each site's claim. The metric reads the two dimensions of highest variance, and site 0's concept.

    Each pair shares a large topic, so controls that ignore pairs are noisy, and isotropic ones are too weak.
    """
    scales = np.where(np.arange(WIDTH) < 2, 1.5, 1)
    sides = scales * (rng.normal(size=(2, len(SITES), pair_count, WIDTH)) + 10 * rng.normal(size=(pair_count, WIDTH)))
    sides[0, 0, :, :2] += concept
    acts = [
        make_synthetic_activations(np.zeros(pair_count), *side, name=name)
        for side, name in zip(sides, "ab", strict=True)
    ]
    edits_by_site = []
    for vector in tlp.mean_difference(*acts, seed=int(rng.integers(1 << 31))).values():
        steer = tlp.Steer(vector)
        shuffled = [MatchedSteer(control, steer) for control in vector.shuffled]
        edits_by_site.append({"real": [steer], "random": make_random_controls(rng, steer), "shuffled": shuffled})
    readouts = torch.tensor((np.arange(WIDTH) < 2) + 0.1 * rng.normal(size=(len(SITES), 10, WIDTH)))
    return compare_edits(edits_by_site, torch.zeros(len(SITES), 10, WIDTH), readouts)


def simulate_mirrored_ablation(rng, is_read):
    """Return each site's claim. Half of the prompts negate the other half's feature and metric."""
    signs = np.resize([1, -1], (1, 20, 1))
    features, readouts = rng.normal(size=(2, len(SITES), 1, WIDTH))
    if is_read:
        readouts[0] = features[0]
    rows = torch.tensor(signs * features + 0.3 * rng.normal(size=(len(SITES), 20, WIDTH)))
    edits_by_site = [{"real": [tlp.Ablate()], "random": make_random_controls(rng, tlp.Ablate())} for _ in SITES]
    return compare_edits(edits_by_site, rows, torch.tensor(signs * readouts))


def build_variant_result(runs, changes_by_metric, groups=None):
    """Return the `VariantSweep` of each metric's `[run, prompt]` changes, with an unedited value of zero."""
    prompt_count = next(iter(changes_by_metric.values())).shape[1]
    groups = np.arange(prompt_count) if groups is None else groups
    tables = {
        key: build_sweep_tables(runs, np.vstack([np.zeros(prompt_count), changes]), groups)[0]
        for key, changes in changes_by_metric.items()
    }
    fields = {
        name: stack_metric_tables({key: by_name[name] for key, by_name in tables.items()}, "condition")
        for name in ("table", "draws", "examples")
    }
    prompts = pd.DataFrame({"example": np.arange(prompt_count), "group": groups})
    return tlp.VariantSweep(**fields, provenance={"metric": {key: key for key in tables}}, prompts=prompts)


def draw_variant_runs(rng, variants):
    controls = {name: VariantControls(hooks, SHAPES) for name, hooks in as_named_variants(variants).items()}
    return build_variant_runs(controls, DEFAULT_DRAW_COUNT, None, int(rng.integers(1 << 31)))


def simulate_direction_variants(rng, has_effect, prompt_count=40):
    """Ablate each of several directions at three layers, each of which adds a feature that the margin reads.

    An arbitrary direction changes the margin consistently across prompts, so only the controls can reject it.
    """
    feature = rng.normal(size=WIDTH) * np.geomspace(3, 1, WIDTH)
    directions = rng.normal(size=(VARIANT_COUNT, WIDTH))
    if has_effect:
        directions[0] += feature
    edits = [tlp.AblateDirection(direction) for direction in directions]
    runs = draw_variant_runs(
        rng, {str(i): [edit.at(site, pos=-1) for site in SITES[:3]] for i, edit in enumerate(edits)}
    )
    outputs = torch.tensor(feature + 2 * rng.normal(size=(3, prompt_count, WIDTH))).to(edits[0].basis)
    changes = []
    for run in runs:
        stream = 0
        for hook, output in zip(run.hooks, outputs, strict=True):
            stream = hook.edit.apply(stream + output)
        changes.append((stream - outputs.sum(0)).numpy())
    return build_variant_result(runs, {"margin": np.array(changes) @ feature, "kl": np.square(changes).mean(-1)})


def simulate_head_variants(rng, has_effect, prompt_count=40):
    """Zero each of several sets of 4 among 144 heads, whose contributions to the margin are heavy-tailed."""
    contributions = rng.standard_t(3, size=144)
    head_sets = [rng.choice(144, 4, replace=False) for _ in range(VARIANT_COUNT)]
    if has_effect:
        contributions[head_sets[0]] = 8
    outputs = (contributions[:, None] + rng.normal(size=(144, prompt_count))).reshape(12, 12, -1)
    variants = {
        str(index): [tlp.Ablate().at(HEAD_SITES[head // 12], pos=-1, heads=[head % 12]) for head in heads]
        for index, heads in enumerate(head_sets)
    }
    runs = draw_variant_runs(rng, variants)
    changes = -np.array([sum(outputs[HEAD_SITES.index(h.site), h.heads].sum(0) for h in run.hooks) for run in runs])
    return build_variant_result(runs, {"margin": changes, "kl": np.square(changes)})


def list_variant_claims(result):
    """Return whether the sweep claims variant 0 and any variant, and the same for a selection under a constraint."""
    is_claimed = (result.select_metric("margin").table["verdict"].dropna() == EFFECT).to_numpy()
    limit = 4 * result.table.query("metric == 'kl' and condition == 'real'")["value"].max()
    best = result.select_best("margin", constraints={"kl": limit}, maximize=False)
    is_selection_claimed = best.select_metric("margin").table["verdict"][0] == EFFECT
    return is_claimed[0], is_claimed.any(), is_selection_claimed and best.variant == "0", is_selection_claimed


def simulate_amnesic(rng, scenario, site_count=12, text_count=40):
    """Return the effects table and the main table. The model normalizes a row and classifies it from dimension 0.

    The label is always encoded in dimension 1, with a high variance. In the scenario "unread" the model predicts
    another variable, in "misleading" it reads the label although that raises its loss, and in "used" it needs the
    label at site 0.
    """
    train_count = 200
    labels, other = rng.choice([-1, 1], size=(2, train_count + text_count))
    matrices = np.where(np.arange(WIDTH) < 2, 1, 0.1) * rng.normal(size=(site_count, len(labels), WIDTH))
    matrices[..., 1] += 3 * labels
    matrices[..., 0] += other
    targets = np.tile(other, (site_count, 1))
    if scenario == "misleading":
        matrices[..., 0] += 2 * labels
    if scenario == "used":
        matrices[0, :, 0] += 2 * labels - other
        targets[0] = labels
    train = RowSubset.from_activations(make_synthetic_activations(labels[:train_count], *matrices[:, :train_count]))
    test_labels = labels[train_count:]
    labelings = [test_labels, *(rng.permutation(test_labels) for _ in range(PERMUTATION_COUNT))]
    place = SimpleNamespace(row=np.arange(text_count))
    losses = []
    for site, matrix, target in zip(SITES, matrices[:, train_count:], targets[:, train_count:], strict=False):
        fit = ControlledEraser.fit(site, as_erasure_method("leace"), train, 10, int(rng.integers(1 << 31)))
        rows = torch.tensor(matrix, dtype=torch.float32)
        edited = torch.stack([rows, *(edit.for_place(place)(rows) for edit in fit.build_edits(labelings))])
        # The scale is too large for erased rows, whose norm is smaller, so erasing an unread label raises the loss.
        logits = 15 * torch.nn.functional.normalize(edited, dim=-1)[..., 0]
        losses.append(np.logaddexp(0, -target * logits.double().numpy()))
    changes = np.array(losses)[:, 1:] - np.array(losses)[:, :1]
    values = MetricValues(pd.DataFrame({"group": np.arange(text_count)}), np.zeros(text_count), changes)
    runs = pd.DataFrame({"site": SITES[:site_count], "method": "leace", "seed": 0, "held_out": "test"})
    scores = dict.fromkeys(["before", "after", "majority", "completeness", "selectivity"], 1.0)
    probes = runs.assign(property="label", probe="linear", decodable_before=True, **scores)
    effects = build_effects_table(runs, values, site_count)
    return effects, build_main_table(runs, effects, probes, 1)


def simulate_erasure_check(rng, group_count, erased_accuracy):
    """Return whether the check claims an effect, and whether it claims that the label is still decodable."""
    groups = make_groups(group_count)
    accuracies = np.array([[0.9], [erased_accuracy], [0.9]]) + rng.uniform(-0.1, 0.1, size=(3, group_count))
    is_correct = rng.random((3, len(groups))) < accuracies[:, groups]
    table = build_accuracy_table(is_correct, rng.integers(2, size=len(groups)), groups)
    return decide_check_verdict(table).is_effect, decide_verdict(table["gain_low"][1], table["gain_high"][1]).is_effect


def measure_interval_rows(run_count=2000):
    """Yield the coverage of the normalized effects, the gap, and the excess of an erasure over a control."""
    rng = np.random.default_rng(0)
    bounds = {name: [] for name in ("`pooled_effect`", "`effect`", "Gap", "`amnesic` `excess`")}
    for count in GROUP_COUNTS:
        groups = np.arange(count)
        gaps = 3 + rng.normal(size=(run_count, count))
        changes = 0.5 * gaps + 0.5 * rng.normal(size=gaps.shape)
        pooled = build_pooled_columns(changes, gaps, groups)
        bounds["`pooled_effect`"].append([pooled["pooled_low"] - 0.5, pooled["pooled_high"] - 0.5])
        ratios = [
            normalize_effects(row[None], 0 * gap, gap, None).values[0] for row, gap in zip(changes, gaps, strict=True)
        ]
        effect = build_interval_columns({"effect": np.array(ratios)}, groups)
        bounds["`effect`"].append([effect["effect_low"] - 0.5, effect["effect_high"] - 0.5])
        bounds["Gap"].append(np.array([Gap.from_values(row, groups)[1:] for row in gaps]).T - 3)
        edit_count = 2 + PERMUTATION_COUNT + 30
        edited = rng.normal(size=(run_count, edit_count, 1)) + rng.normal(size=(run_count, edit_count, count))
        values = MetricValues(pd.DataFrame({"group": groups}), np.zeros(count), edited)
        effects = build_effects_table(pd.DataFrame({"seed": range(run_count)}), values, 1)
        bounds["`amnesic` `excess`"].append(effects.query("condition == 'noise'")[["excess_low", "excess_high"]].T)
    for statistic, by_count in bounds.items():
        yield measure_coverage(statistic, "4, 10, 40 groups", *np.array(by_count).swapaxes(0, 1), 0)


def measure_sweep(statistic, scenario, measure, simulate, settings, run_count):
    """A false positive is a claim at any site, and power is a claim at the planted site 0, from fewer runs."""
    rng = np.random.default_rng(0)
    run_count = run_count // 4 if measure == POWER else run_count
    claims = np.array([[simulate(rng, setting) for _ in range(run_count)] for setting in settings])
    return measure_rate(statistic, scenario, measure, claims[..., 0] if measure == POWER else claims.any(axis=-1))


def measure_patching_rows(run_count=500):
    for scenario, measure, pair_counts, options in [
        ("12 sites of noise", FALSE_POSITIVES, GROUP_COUNTS, {}),
        ("12 sites of exponential noise", FALSE_POSITIVES, GROUP_COUNTS, {"is_skewed": True}),
        ("no gap", FALSE_POSITIVES, GROUP_COUNTS, {"fraction": 1, "mean_gap": 0}),
        ("one site restores 80%", POWER, (6, 10, 40), {"fraction": 0.8}),
    ]:
        description = f"{scenario}; {', '.join(map(str, pair_counts))} pairs"
        yield measure_sweep(
            "`patch_sweep`", description, measure, partial(simulate_patching, **options), pair_counts, run_count
        )


def measure_edit_rows(run_count=200):
    for scenario, measure, concept in [
        ("12 sites, no concept", FALSE_POSITIVES, 0),
        ("one site has a concept", POWER, 8),
    ]:
        simulate = partial(simulate_steering, concept=concept)
        # The false-positive rate is close to its target, so it needs more runs.
        count = run_count if measure == POWER else 5 * run_count // 2
        yield measure_sweep("`steer_sweep`", f"{scenario}; 8, 30 contrast pairs", measure, simulate, (8, 30), count)
    for scenario, measure in [("12 unread features", FALSE_POSITIVES), ("one feature is read", POWER)]:
        yield measure_sweep(
            "`edit_sweep`",
            f"mirrored prompts; {scenario}",
            measure,
            simulate_mirrored_ablation,
            [measure == POWER],
            run_count,
        )


def measure_variant_rows(run_count=200):
    rng = np.random.default_rng(0)
    simulations = {"directions at 3 layers": simulate_direction_variants, "sets of 4 heads": simulate_head_variants}
    for name, simulate in simulations.items():
        null, planted = (
            np.array([list_variant_claims(simulate(rng, has_effect)) for _ in range(count)]).T
            for has_effect, count in [(False, run_count), (True, run_count // 5)]
        )
        for statistic, offset in [("`variant_sweep`", 0), ("`select_best`", 2)]:
            yield measure_rate(statistic, f"{VARIANT_COUNT} arbitrary {name}", FALSE_POSITIVES, null[offset + 1])
            yield measure_rate(statistic, f"{VARIANT_COUNT} {name}, one planted", POWER, planted[offset])


def measure_selection_rows(run_count=200):
    """Yield the coverage of a fixed variant's change and of the selected one's, among 20 that are noise alone."""
    rng = np.random.default_rng(0)
    runs = [VariantRun({"variant": str(index), "condition": "real", "draw": 0}, []) for index in range(20)]
    bounds = np.empty((2, 2, 2, run_count))
    for setting, run in np.ndindex(2, run_count):
        result = build_variant_result(runs, {"margin": rng.normal(size=(len(runs), (10, 40)[setting]))})
        for statistic, item in enumerate([result, result.select_best()]):
            bounds[statistic, :, setting, run] = item.table.loc[0, ["change_low", "change_high"]]
    yield measure_coverage("`variant_sweep` `change`", "10, 40 prompts", *bounds[0], 0)
    yield measure_coverage("`select_best` `change`", "best of 20 null variants; 10, 40 prompts", *bounds[1], 0)


def measure_amnesic_rows(run_count=60):
    def simulate(rng, scenario):
        # More texts make a spurious effect significant, and fewer make a real one harder to detect.
        text_count = 40 if scenario == "used" else 400
        return simulate_amnesic(rng, scenario, text_count=text_count)[1]["exceeds_controls"].to_numpy()

    for scenario, measure, name in [
        ("12 sites, unread high-variance label", FALSE_POSITIVES, "unread"),
        ("12 sites, erasure lowers the loss", FALSE_POSITIVES, "misleading"),
        ("one site uses the label", POWER, "used"),
    ]:
        yield measure_sweep("`amnesic`", scenario, measure, simulate, [name], run_count)


def measure_check_rows(run_count=200):
    rng = np.random.default_rng(0)
    for scenario, measure, accuracy, claim_index in [
        ("eraser without effect", FALSE_POSITIVES, 0.9, 0),
        ("90% falls to chance", POWER, 0.5, 0),
        ("'still decodable' at chance", FALSE_POSITIVES, 0.5, 1),
        ("'still decodable' at 85%", POWER, 0.85, 1),
    ]:
        claims = [
            [simulate_erasure_check(rng, count, accuracy)[claim_index] for _ in range(run_count)] for count in (10, 40)
        ]
        yield measure_rate("`check_erasure`", f"{scenario}; 10, 40 groups", measure, claims)


def measure_rows():
    yield from measure_interval_rows()
    yield from measure_patching_rows()
    yield from measure_edit_rows()
    yield from measure_variant_rows()
    yield from measure_selection_rows()
    yield from measure_amnesic_rows()
    yield from measure_check_rows()
