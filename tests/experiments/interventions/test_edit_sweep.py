from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

import tl_probing as tlp
from tests.support.tiny_models import HEAD_COUNT, LAYER_COUNT, RESID, TEXTS, WIDTH
from tl_probing.experiments.interventions.controlled.comparison import compare_with_controls
from tl_probing.hooks.scaled import MatchedSteer, ScaledEdit

SITE, LAST = "blocks.1.hook_resid_post", f"blocks.{LAYER_COUNT - 1}.hook_resid_post"
TARGETS = [TEXTS[1], TEXTS[0], TEXTS[0], TEXTS[0]]
METRIC = tlp.LogitDiff(5, 9)
VECTOR = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
TOLERANCE = {"atol": 2e-4, "rtol": 2e-4}


@torch.no_grad()
def compute_reference(model, site, transform, prompts=TEXTS):
    def hook(x, hook):
        return torch.cat([x[:, :-1], transform(x[:, -1:])], dim=1)

    logits = torch.stack([model.run_with_hooks(text, fwd_hooks=[(site, hook)])[0, -1] for text in prompts])
    return (logits[:, 5] - logits[:, 9]).numpy()


def test_real_rows_match_run_with_hooks(model):
    result = tlp.steer_sweep(model, TEXTS, {RESID: VECTOR}, metric=METRIC, strengths=[-2, 0, 2], pos=-1, n_random=3)
    real = result.table.query("condition == 'real'")
    assert real[["site", "strength"]].values.tolist() == [[s, k] for s in tlp.sites(model, RESID) for k in (-2, 0, 2)]
    for row in real.itertuples():
        expected = compute_reference(model, row.site, lambda x, row=row: x + row.strength * VECTOR)
        assert row.value == pytest.approx(expected.mean(), abs=2e-4)
        assert row.ci_low < row.value < row.ci_high
    assert (result.draws.query("strength == 0")["change"] == 0).all()
    assert set(result.table["condition"]) == {"real", "random"}


def test_p_values_count_the_draws_of_each_cell(model):
    controls = {"other": {SITE: [tlp.Steer(VECTOR, strength) for strength in (0, 1, 1)]}}
    result = tlp.edit_sweep(
        model, TEXTS, tlp.Steer(VECTOR), [SITE, LAST], metric=METRIC, pos=-1, n_random=9, controls=controls
    )
    real = result.table.query("condition == 'real'").set_index("site")
    for (site, condition), draws in result.draws.query("condition != 'real'").groupby(["site", "condition"]):
        extreme_count = (draws["change"].abs() >= abs(real.loc[site, "change"])).sum()
        assert real.loc[site, f"p_{condition}"] == (1 + extreme_count) / (1 + len(draws))
        maxima = result.draws.query("condition == @condition")["change"].abs().groupby(result.draws["draw"]).max()
        extreme_count = (maxima >= abs(real.loc[site, "change"])).sum()
        assert real.loc[site, f"p_{condition}_adjusted"] >= (1 + extreme_count) / (1 + len(draws))
    assert real.loc[LAST, ["p_other", "p_other_adjusted"]].isna().all()


def test_adjusted_p_value_does_not_favor_the_cell_with_the_largest_scale():
    """Cell 0 beats every draw's maximum only through its scale: each draw is as extreme in a cell of its own."""
    changes = np.ones((20, 20)) + np.eye(20)
    changes[0] *= 1.5
    keys = pd.DataFrame({"condition": ["real", *["random"] * 19] * 20, "draw": [0, *range(19)] * 20})
    changes[0, 0] -= 0.1
    table, _ = compare_with_controls(keys, {"change": changes.reshape(-1, 1)}, np.arange(1))
    assert table.loc[0, ["p_random", "p_random_adjusted"]].tolist() == [0.05, 1]


def test_random_controls_match_the_norm_of_the_change():
    rows = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(1))
    for edit in (tlp.Steer(VECTOR), tlp.Ablate()):
        changes = [ScaledEdit(edit, -2, seed)(rows) - rows for seed in (0, 1)]
        assert_close(changes[0].norm(dim=1), 2 * (edit(rows) - rows).norm(dim=1))
        assert torch.cosine_similarity(*changes).abs().max() < 0.6


def test_random_control_is_one_signed_permutation_of_each_rows_change():
    rows = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(1))
    control = ScaledEdit(tlp.Ablate(), 1, seed=0)
    matrix = control(torch.eye(WIDTH)) - torch.eye(WIDTH)
    assert_close(matrix.abs().sum(0), torch.ones(WIDTH))
    assert set(matrix.unique().tolist()) == {-1, 0, 1}
    assert_close(control(rows) - rows, rows @ matrix)


def test_controls_match_the_norm_of_each_selected_head():
    place = SimpleNamespace(heads=1, shape=(4, 8), key_mask=None, dims=None)
    steer = tlp.Steer(torch.arange(32.0))
    rows = steer.vector[None]
    controls = [ScaledEdit(edit, 1, seed=0, per_head=True) for edit in (steer, Negate())]
    for control, scale in zip([*controls, MatchedSteer(torch.ones(32), steer)], (1, 2, 1), strict=True):
        change = control.for_place(place)(rows) - rows
        assert_close(change.view(4, 8).norm(dim=1), scale * rows.view(4, 8).norm(dim=1))


@pytest.mark.parametrize("heads", [None, [0, 2]])
@pytest.mark.parametrize("name", ["hook_pattern", "hook_attn_scores", "hook_z"])
def test_random_controls_do_not_depend_on_the_batch(model, name, heads):
    options = {"metric": METRIC, "pos": -1, "heads": heads, "n_random": 2}
    together, *alone = (
        tlp.edit_sweep(model, prompts, tlp.Ablate(), f"blocks.1.attn.{name}", **options).examples["value"]
        for prompts in (TEXTS[:2], TEXTS[:1], TEXTS[1:2])
    )
    assert_allclose(together, np.column_stack(alone).ravel(), **TOLERANCE)


def test_only_a_planted_direction_exceeds_all_controls(model):
    planted = (model.W_U[:, 5] - model.W_U[:, 9]).detach()
    options = {"metric": METRIC, "strengths": [1], "pos": -1, "n_random": 39}
    result = tlp.steer_sweep(model, TEXTS, {LAST: planted}, **options)
    assert result.table["p_random"][0] == 1 / 40
    assert result.summary().startswith("Effect: ")
    assert "exceeds 39 of the 39 random controls" in result.summary()
    assert result.draws["value"].nunique() == 40
    assert result.table["value"][1] == pytest.approx(result.draws["value"][1:].mean())
    assert tlp.steer_sweep(model, TEXTS, {LAST: VECTOR}, **options).summary().startswith("No clear effect: ")
    for n_random in (0, 5):
        result = tlp.steer_sweep(model, TEXTS, {LAST: planted}, **options | {"n_random": n_random})
        assert result.summary().startswith("Cannot tell: ")


def test_maximum_over_cells_has_uniform_rank_under_the_null(model):
    options = {"metric": METRIC, "strengths": [0.01], "pos": "each", "n_random": 9}
    ranks = []
    for seed in range(12):
        vector = torch.randn(WIDTH, generator=torch.Generator().manual_seed(100 + seed))
        result = tlp.steer_sweep(model, TEXTS[:1], {RESID: vector}, seed=seed, **options)
        maxima = result.draws["change"].abs().groupby([result.draws["condition"], result.draws["draw"]]).max()
        ranks.append(int((maxima["random"] < maxima["real"].item()).sum()))
        assert f"exceeds {ranks[-1]} of the 9 random controls" in result.summary()
    # A rank that is uniform on 0 to 9 has a standard error of 0.83 over twelve draws.
    assert np.mean(ranks) == pytest.approx(4.5, abs=2.5)


def test_mean_difference_includes_shuffled_label_controls(model, tmp_path):
    texts = tlp.read_example().texts
    vectors = tlp.mean_difference(texts[:20], texts[20:30], model=model, sites=RESID, n_shuffled=7)
    rows = tlp.extract(model, texts[:30], SITE)[SITE]
    assert_close(vectors[SITE].vector, rows[:20].mean(0) - rows[20:].mean(0))
    vector = tlp.load(vectors[SITE].save(tmp_path / "vector"))
    result = tlp.steer_sweep(model, TEXTS, {SITE: vector}, metric=METRIC, strengths=[3], pos=-1)
    assert result.table[["condition", "n_draws"]].values.tolist() == [["real", 1], ["random", 39], ["shuffled", 7]]
    last = result.examples.query("condition == 'shuffled' and draw == 6")["value"]
    rescaled = vector.shuffled[6] * vector.vector.norm() / vector.shuffled[6].norm()
    assert_allclose(last, compute_reference(model, SITE, lambda x: x + 3 * rescaled), **TOLERANCE)


def test_probe_vector_is_parallel_to_the_coefficients(model, build_model):
    acts = tlp.extract(model, tlp.read_example(), SITE)
    is_noun = (acts.rows["label"] == "NOUN").to_numpy()
    vector = tlp.probe_vectors(acts, "NOUN", n_shuffled=4)[SITE]
    direction = tlp.LinearProbe(C=0.01).fit(acts[SITE], is_noun).direction()
    distance = (acts[SITE][is_noun].mean(0) - acts[SITE][~is_noun].mean(0)) @ direction
    assert_close(vector.vector, distance * direction, atol=2e-3, rtol=0)
    assert vector.shuffled.norm(dim=1).max() < vector.vector.norm()
    with pytest.raises(ValueError, match="another model"):
        tlp.steer_sweep(build_model(seed=1), TEXTS, {SITE: vector}, metric=METRIC, pos=-1)


@pytest.mark.parametrize("is_separated", [True, False])
def test_target_adds_a_normalized_effect_only_if_the_model_separates_the_prompts(model, is_separated):
    texts = np.array(tlp.read_example().texts[:16])
    ranked = texts[tlp.run_variants(model, texts.tolist(), [[]], metric=METRIC)[0].argsort()].tolist()
    prompts, targets = (ranked[:8], ranked[8:]) if is_separated else (ranked[:-1], [*ranked[1:-1], ranked[1]])
    source = tlp.extract(model, targets, LAST)[LAST]
    options = {"metric": METRIC, "pos": -1, "strengths": [0, 1], "target": targets, "n_random": 1}
    result = tlp.edit_sweep(model, prompts, tlp.Patch(source), LAST, **options)
    assert_allclose(result.table.query("condition == 'real'")[["effect", "pooled_effect"]], [[0, 0], [1, 1]], atol=1e-3)
    assert ("normalized effect is 1.00" in result.summary()) == is_separated
    assert ("does not separate" in result.summary()) != is_separated
    assert result.plot().axes[0].get_ylabel().startswith("Normalized effect") == is_separated


class Negate(tlp.Edit):
    def apply(self, x):
        return -x


def test_custom_edit_supports_strengths_positions_and_heads(model):
    table = tlp.edit_sweep(model, TEXTS, Negate(), SITE, metric=METRIC, pos=-1, strengths=[0.25], n_random=0).table
    assert table["value"].item() == pytest.approx(compute_reference(model, SITE, lambda x: x / 2).mean(), abs=2e-4)
    site = "blocks.1.attn.hook_z"
    table = tlp.edit_sweep(
        model, TEXTS, lambda _: Negate(), site, metric=METRIC, pos="each", heads="each", n_random=0
    ).table
    signs = 1 - 2 * torch.eye(HEAD_COUNT)[:, :, None]
    expected = [compute_reference(model, site, lambda x, sign=sign: x * sign).mean() for sign in signs]
    assert_allclose(table.query("position == -1")["value"], expected, **TOLERANCE)


@pytest.mark.parametrize(("sites", "pos"), [(SITE, -1), (RESID, -1), (RESID, "each")])
def test_result_plots_and_round_trips(model, sites, pos, tmp_path):
    result = tlp.steer_sweep(model, TEXTS, {sites: VECTOR}, metric=tlp.KL(), pos=pos, strengths=[0, 1], n_random=2)
    loaded = tlp.load(result.save(tmp_path / "result"))
    for name in ("table", "examples", "draws", "prompts"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(result, name))
    assert loaded._repr_html_() == result._repr_html_()
    if pos == -1:
        curves = {line.get_label(): line.get_ydata() for line in loaded.plot().axes[0].lines}
        assert np.isin(curves["Real"], result.table["change"]).all()
        assert "Random controls" in curves


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vectors": {SITE: VECTOR, LAST: VECTOR[:7]}}, "width 7"),
        ({"target": TEXTS[:1]}, "target must have one entry"),
        ({"strengths": []}, "strengths must contain"),
        ({"n_shuffled": 5}, "has 0 shuffled-label controls"),
        ({"vectors": {SITE: 1e20 * VECTOR}, "strengths": [1e20]}, "strength 1e"),
    ],
)
def test_invalid_arguments_are_rejected(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        tlp.steer_sweep(model, TEXTS, **{"vectors": {SITE: VECTOR}, "metric": METRIC, "pos": -1, **arguments})


@pytest.mark.parametrize("name", ["hook_pattern", "hook_attn_scores"])
def test_random_controls_at_attention_maps_do_not_read_later_tokens(get_shared_model, name):
    prompts = torch.tensor([[0, 5, 6, 7, 8], [0, 5, 6, 9, 10]])
    options = {"metric": tlp.KL(2), "pos": 2, "n_random": 3}
    result = tlp.edit_sweep(get_shared_model("llama"), prompts, tlp.Ablate(), f"blocks.1.attn.{name}", **options)
    values = result.examples.query("condition == 'random'").pivot(index="draw", columns="example", values="value")
    assert (values[0] > 0).all()
    assert values[0].tolist() == pytest.approx(values[1].tolist(), rel=1e-3)


class NeverCorrect(tlp.Metric):
    def score(self, logits, examples):
        return torch.zeros(len(logits))


def test_accuracy_of_zero_has_an_interval_but_a_kl_divergence_of_zero_is_exact(model):
    metric = {"accuracy": NeverCorrect(), "kl": tlp.KL()}
    result = tlp.steer_sweep(model, TEXTS, {SITE: VECTOR}, metric=metric, pos=-1, strengths=[0], n_random=0)
    for table, prompt_count in ((result.table, 4), (result.select_best("accuracy").table, 2)):
        accuracy, kl = table.to_dict("records")
        # With no success in n trials, a rate below this bound is not rejected at the 5% level.
        assert accuracy["ci_high"] >= 1 - 0.05 ** (1 / prompt_count) - 1e-9
        assert accuracy["change_low"] < 0 < accuracy["change_high"]
        assert kl["ci_high"] == kl["change_high"] == 0
