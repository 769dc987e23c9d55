import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import tl_probing as tlp
from tests.experiments.monitoring.test_conditional_edit import PROMPTS, fit_monitor
from tests.support.tiny_models import HEAD_COUNT, LAYER_COUNT, RESID, TEXTS, WIDTH
from tl_probing.experiments.interventions.hook_lists import as_edit_hooks
from tl_probing.experiments.interventions.metric_passes import MetricPlan
from tl_probing.experiments.interventions.variants.controls import VariantControls
from tl_probing.lens.tokenization.tokens import encode_prompts

TOLERANCE = {"atol": 3e-4, "rtol": 3e-4}
METRIC = tlp.LogitDiff(5, 9)
METRICS = {"margin": METRIC, "kl": tlp.KL()}
DIRECTION, OTHER_DIRECTION = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0))
SITES = [f"blocks.{layer}.hook_resid_post" for layer in range(LAYER_COUNT)]
HEAD_SITES = [f"blocks.{layer}.attn.hook_z" for layer in range(LAYER_COUNT)]
SHAPES = dict.fromkeys(SITES, (WIDTH,)) | dict.fromkeys(HEAD_SITES, (HEAD_COUNT, WIDTH // HEAD_COUNT))


def draw_controls(hooks, count=19, condition="random"):
    draws = VariantControls(as_edit_hooks(hooks), SHAPES).iterate_draws(count, None, seed=0)
    return [control for name, _, control in draws if name == condition]


def list_heads(hooks):
    return [(hook.site, head) for hook in hooks for head in hook.heads]


@torch.no_grad()
def compute_reference(model, hooks):
    """Return each text's margin and KL divergence from `run_with_hooks`."""
    values = []
    for text in TEXTS:
        unedited, edited = (model.run_with_hooks(text, fwd_hooks=item)[0, -1].log_softmax(0) for item in ([], hooks))
        values.append([edited[5] - edited[9], (unedited.exp() * (unedited - edited)).sum()])
    return np.array(values).T


def test_variants_and_their_controls_match_run_with_hooks(model):
    variants = {
        "direction": tlp.build_hooks(model, tlp.AblateDirection(DIRECTION), RESID, pos="all"),
        "heads": tlp.build_hooks(model, tlp.Ablate(), HEAD_SITES, pos=-1, heads=[(0, 1), (2, 3)]),
        "none": [],
    }
    result = tlp.variant_sweep(model, TEXTS, variants, metric=METRICS, n_random=2)
    assert " ".join(result.table).startswith("variant metric condition value ci_low ci_high change change_low")
    assert result.provenance["path"] == "packed"
    for name, hooks in variants.items():
        draws = [hooks, *([(hook.site, hook) for hook in control] for control in draw_controls(hooks, 2))]
        expected = np.stack([compute_reference(model, draw) for draw in draws], axis=1)
        assert_allclose(result.examples["value"][result.examples["variant"] == name], expected.ravel(), **TOLERANCE)
    assert result.table.query("variant == 'none'")["change"].tolist() == [0, 0]


@pytest.mark.parametrize("edit", [tlp.AblateDirection(DIRECTION), tlp.Ablate()])
def test_controls_of_a_conditional_edit_keep_its_gate(model, edit):
    hooks = [tlp.ConditionalEdit(edit, fit_monitor(model, "mean")).at(SITES[2], pos=-1)]
    result = tlp.variant_sweep(model, PROMPTS, {"gated": hooks}, metric=METRIC, n_random=2)
    real, *controls = result.examples["change"].to_numpy().reshape(3, -1)
    assert 0 < np.count_nonzero(real) < len(PROMPTS)
    for control in controls:
        assert np.array_equal(control != real, real != 0)


def test_directions_keep_their_angles_and_norms_in_each_draw():
    vectors = torch.stack([DIRECTION, -2 * DIRECTION, OTHER_DIRECTION])
    draws = draw_controls([tlp.Steer(vector).at(site, pos=-1) for vector, site in zip(vectors, SITES, strict=True)])
    controls = torch.stack([torch.stack([hook.edit.vector for hook in draw]) for draw in draws])
    torch.testing.assert_close(controls @ controls.mT, (vectors @ vectors.T).expand(19, -1, -1), atol=1e-3, rtol=1e-4)
    cosines = torch.corrcoef(torch.vstack([DIRECTION, controls[:, 0]])).triu(1)
    assert cosines.abs().max() < 0.7


def test_steering_vectors_add_shuffled_controls_that_all_layers_share():
    vector = tlp.SteeringVector(DIRECTION, torch.eye(WIDTH)[:3], {})
    draws = draw_controls([tlp.AblateDirection(vector).at(site, pos=-1) for site in SITES], condition="shuffled")
    assert [[int(hook.edit.basis.argmax()) for hook in draw] for draw in draws] == [[0] * 3, [1] * 3, [2] * 3]


def test_zeroed_heads_get_distinct_sets_of_equal_size_from_all_layers():
    hooks = [tlp.Ablate().at(HEAD_SITES[1], pos=-1, heads=[0, 2]), tlp.Ablate().at(HEAD_SITES[2], pos=-1, heads=[0])]
    sets = [frozenset(list_heads(draw)) for draw in draw_controls(hooks)]
    assert len({*sets, frozenset(list_heads(as_edit_hooks(hooks)))}) == 20
    assert set(map(len, sets)) == {3}
    assert {site for site, _ in frozenset.union(*sets)} == set(HEAD_SITES)


def test_mean_ablated_heads_stay_in_their_layer_and_are_not_repeated():
    edit = tlp.Ablate(mean=torch.ones(SHAPES[HEAD_SITES[1]]))
    draws = draw_controls(edit.at(HEAD_SITES[1], pos=-1, heads=[2]))
    assert sorted(map(list_heads, draws)) == [[(HEAD_SITES[1], head)] for head in (0, 1, 3)]


def test_dims_get_random_sets_of_equal_size():
    draws = draw_controls(tlp.Ablate().at(SITES[0], pos=-1, dims=[7, 9]))
    assert len({frozenset(hook.dims) for (hook,) in draws} - {frozenset([7, 9])}) == 19
    assert {len(set(hook.dims)) for (hook,) in draws} == {2}


@pytest.mark.parametrize(
    "hooks",
    [
        [tlp.Ablate().at(SITES[0], pos=-1)],
        [tlp.Ablate(mean=torch.ones(WIDTH // HEAD_COUNT)).at(HEAD_SITES[0], pos=-1, heads=1)],
        [tlp.Ablate(mean=torch.ones(WIDTH)).at(HEAD_SITES[0], pos=-1, heads=[0, 1, 2, 3])],
    ],
    ids=["whole site", "one head's mean", "all heads"],
)
def test_other_edits_get_a_permuted_change(hooks):
    draws = draw_controls(hooks)
    assert len({hook.edit.seed for (hook,) in draws}) == 19
    assert all((hook.site, hook.heads) == (hooks[0].name, hooks[0].function.heads) for (hook,) in draws)


def test_metrics_share_a_pass_and_equal_separate_sweeps(model):
    metrics = METRICS | {"answer": tlp.LogProb([[5, 6, 7]] * 4), "function": lambda logits: logits[:, -1, 5]}
    passes = MetricPlan.from_prompts(model, metrics, encode_prompts(model, TEXTS)).passes
    assert [item.keys for item in passes] == [["margin", "kl", "answer"], ["function"]]
    sweeps = [
        lambda metric: tlp.steer_sweep(model, TEXTS, {SITES[1]: DIRECTION}, metric=metric, pos=-1, n_random=1),
        lambda metric: tlp.patch_sweep(model, TEXTS, TEXTS[::-1], SITES[1], metric=metric, pos=-1),
    ]
    for run_sweep in sweeps:
        result = run_sweep(metrics)
        for name, metric in metrics.items():
            pd.testing.assert_frame_equal(result.select_metric(name).table, run_sweep(metric).table, atol=2e-3)
        assert len(result.summary().splitlines()) == len(result.plot().axes) == 4
    values = tlp.run_variants(model, TEXTS, [[]], metric=METRICS)
    assert_allclose([values["margin"][0], values["kl"][0]], compute_reference(model, []), **TOLERANCE)


def test_each_metric_may_have_its_own_prompts(model, tmp_path):
    variants = {"a": [tlp.Steer(DIRECTION).at(SITES[0], pos=-1)], "none": []}
    prompts = {"margin": TEXTS, "kl": ["A fine day.", "We sail at noon", TEXTS[0], "Rain fell.", "Go home", "I see"]}
    result = tlp.variant_sweep(model, prompts, variants, metric=METRICS, n_random=1, store=tmp_path)
    for name, metric in METRICS.items():
        expected = tlp.variant_sweep(model, prompts[name], variants, metric=metric, n_random=1).table
        pd.testing.assert_frame_equal(result.select_metric(name).table, expected)
    best = result.select_best("margin", constraints={"kl": 0})
    assert best.variant == "none"
    assert best.prompts["split"][0] == best.prompts["split"][6]
    assert best.examples.merge(best.prompts).groupby("metric")["prompt_set"].max().to_dict() == {"margin": 0, "kl": 1}


def test_store_resumes_and_rejects_other_variants(model, tmp_path):
    def run_sweep(direction):
        variants = {"a": [tlp.AblateDirection(direction).at(SITES[0], pos="all")]}
        return tlp.variant_sweep(model, TEXTS, variants, metric=METRICS, n_random=2, store=tmp_path)

    pd.testing.assert_frame_equal(run_sweep(DIRECTION).examples, run_sweep(DIRECTION).examples)
    with pytest.raises(ValueError, match="edits"):
        run_sweep(OTHER_DIRECTION)


def test_results_plot_and_round_trip(model, tmp_path):
    hooks = [tlp.Steer(DIRECTION).at(SITES[0], pos=-1)]
    controls = {"opposite": {"$a_$ <b>": [[tlp.Steer(-DIRECTION).at(SITES[0], pos=-1)]]}}
    result = tlp.variant_sweep(
        model, TEXTS, {"$a_$ <b>": hooks, "none": []}, metric=METRICS, n_random=2, controls=controls
    )
    axes = Figure().subplots(2)
    assert result.plot(ax=axes) is axes[0].figure
    assert_allclose(
        axes[1].lines[0].get_xdata(), result.table.query("metric == 'kl' and condition == 'real'")["change"]
    )
    assert [text.get_text() for text in axes[0].get_legend().texts] == ["Real", "Random controls", "Opposite controls"]
    for index, item in enumerate([result, result.select_best("kl", constraints={"margin": (-1e3, 1e3)})]):
        loaded = tlp.load(item.save(tmp_path / str(index)))
        pd.testing.assert_frame_equal(loaded.table, item.table)
        assert loaded.summary() == item.summary()
        assert "&lt;b&gt;" in loaded._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"variants": [[]]}, TypeError, "variants must be a dict"),
        ({"variants": {}}, ValueError, "at least one variant"),
        ({"variants": {1: []}}, TypeError, "must be strings"),
        ({"variants": {"a": [(SITES[0], lambda x, hook: x)]}}, TypeError, "edit.at"),
        ({"variants": {"a": tlp.Steer(torch.ones(3)).at(SITES[0], pos=-1)}}, ValueError, "width 3"),
        ({"variants": {"a": tlp.Ablate().at(HEAD_SITES[0], pos=-1, heads=9)}}, ValueError, "heads 0 to 3"),
        ({"metric": {}}, ValueError, "at least one metric"),
        ({"prompts": {"kl": TEXTS}, "metric": METRICS}, ValueError, "the keys of metric"),
        ({"prompts": {"a": TEXTS}, "metric": {"a": METRIC}, "groups": range(4)}, ValueError, "one set of prompts"),
        ({"n_shuffled": 2}, ValueError, "n_shuffled is 2"),
        ({"controls": {"other": {"b": [[]]}}}, ValueError, "names 'b'"),
        ({"controls": {"real": {"a": [[]]}}}, ValueError, "Rename it"),
        ({"controls": {"other": {"a": [tlp.Ablate().at(SITES[0], pos=-1)]}}}, TypeError, "one list of hooks"),
        ({"prompts": ["Bees "], "metric": {"a": tlp.LogProb("fly"), "b": tlp.KL()}}, ValueError, "differently"),
    ],
)
def test_invalid_arguments_are_rejected(model, arguments, error, message):
    with pytest.raises(error, match=message):
        tlp.variant_sweep(model, **{"prompts": TEXTS, "variants": {"a": []}, "metric": METRIC} | arguments)
