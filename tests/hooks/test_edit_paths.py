"""Edits that vary by token or take `dims` give the same values in plain passes, in generation and when packed."""

import numpy as np
import pytest
import torch
from scipy import stats

import tl_probing as tlp
from tests.support.tiny_models import HEAD_COUNT, RESID, TEXTS, WIDTH, get_cached_activation
from tl_probing.hooks.scaled import ScaledEdit

SITE, HEADS, NEURONS = "blocks.1.hook_resid_post", "blocks.1.attn.hook_z", "blocks.1.mlp.hook_post"
HEAD_WIDTH = WIDTH // HEAD_COUNT
METRIC = tlp.LogitDiff(5, 6)
VALUES = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0))
# Shared prefixes, which the runner would merge if the edit did not vary by token.
PROMPTS = [TEXTS[0], TEXTS[1], TEXTS[0] + " Bees fly.", TEXTS[0] + " Who?"]
pytestmark = pytest.mark.usefixtures("disable_gradients")


@pytest.fixture
def disable_gradients():
    with torch.no_grad():
        yield


def record_change(model, prompts, hook, call=None):
    """Return the activations before and after `hook`, for each pass."""
    before, after = [], []
    hooks = [
        (hook[0], lambda x, hook: before.append(x.clone())),
        hook,
        (hook[0], lambda x, hook: after.append(x.clone())),
    ]
    with model.hooks(fwd_hooks=hooks):
        (call or model)(prompts)
    return torch.cat(before, dim=1), torch.cat(after, dim=1)


def score_alone(model, prompt, hooks):
    logits = model.run_with_hooks(prompt, fwd_hooks=hooks)[0, -1]
    return float(logits[5] - logits[6])


def make_reference_hook(site, index, function):
    def edit(activation, hook):
        activation = activation.clone()
        activation[0][index] = function(activation[0][index])
        return activation

    return site, edit


def build_cases(model):
    """Return `{name: (hook, function from an example's index to the equivalent hook for that prompt alone)}`."""
    noise = tlp.AddNoise(0.5, seed=1).at(SITE, pos="all")
    resample = tlp.Resample(VALUES, seed=1).at(HEADS, pos="all", heads=[1, 2])
    means = tlp.fit_position_means(model, TEXTS[2:] + PROMPTS, HEADS)[HEADS].at(HEADS, pos="all", heads=1)
    per_head = VALUES[:4, :HEAD_WIDTH]
    basis = torch.linalg.qr(VALUES[:2, :HEAD_WIDTH].T).Q
    source = VALUES[:4].view(4, HEAD_COUNT, HEAD_WIDTH)
    text = slice(1, None)
    return {
        "noise": (noise, lambda _: noise),
        "resample": (resample, lambda _: resample),
        "position means": (means, lambda _: means),
        "vector per example": (
            tlp.Steer(VALUES[:4], 2.0).at(SITE, pos="all"),
            lambda example: make_reference_hook(SITE, text, lambda x: x + 2 * VALUES[example]),
        ),
        "vector per example and selected head": (
            tlp.Steer(per_head[:, None]).at(HEADS, pos="all", heads=[0, 3]),
            lambda example: make_reference_hook(HEADS, (text, [0, 3]), lambda x: x + per_head[example]),
        ),
        "vector per head": (
            tlp.Steer(per_head).at(HEADS, pos="all"),
            lambda _: make_reference_hook(HEADS, text, lambda x: x + per_head),
        ),
        "neurons": (
            tlp.Ablate().at(NEURONS, pos="all", dims=[7, -2]),
            lambda _: make_reference_hook(NEURONS, (text, [7, -2]), torch.zeros_like),
        ),
        "subspace of each selected head": (
            tlp.Patch(source, basis=basis).at(HEADS, pos="all", heads=[3, 1]),
            lambda example: make_reference_hook(
                HEADS, (text, [3, 1]), lambda x: x + (source[example, [3, 1]] - x) @ basis @ basis.T
            ),
        ),
    }


def test_every_path_equals_one_prompt_at_a_time(model):
    unedited = [score_alone(model, prompt, []) for prompt in PROMPTS]
    last_positions = [model.to_tokens(prompt).shape[1] - 1 for prompt in PROMPTS]
    for name, (hook, build_reference) in build_cases(model).items():
        expected = [score_alone(model, prompt, [build_reference(index)]) for index, prompt in enumerate(PROMPTS)]
        assert np.abs(np.subtract(expected, unedited)).max() > 1e-3, name
        logits = model.run_with_hooks(tlp.tokenize(model, PROMPTS), fwd_hooks=[hook])[range(4), last_positions]
        packed = tlp.run_variants(model, PROMPTS, [[hook]], metric=METRIC)[0]
        with tlp.editing(model, [hook]):
            standing = tlp.run_variants(model, PROMPTS, [[]], metric=METRIC)[0]
        for actual in (logits[:, 5] - logits[:, 6], packed, standing):
            np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("name", ["noise", "resample", "vector per example", "neurons"])
def test_generation_equals_uncached_generation_of_one_prompt(model, name):
    hook, build_reference = build_cases(model)[name]
    options = {"max_new_tokens": 6, "stop_at_eos": False}
    expected = [
        *tlp.generate(model, [prompt], [build_reference(index)], use_past_kv_cache=False, **options)
        for index, prompt in enumerate(PROMPTS)
    ]
    assert tlp.generate(model, PROMPTS, [hook], **options) == expected


@pytest.mark.parametrize("is_direct", [True, False])
def test_generated_tokens_get_the_noise_of_their_position(model, is_direct):
    def record_noise(use_cache):
        noise = []
        hook = tlp.AddNoise(1.0).at(SITE, pos="all")
        hooks = [tlp.Ablate().at(SITE, pos="all"), hook, (SITE, lambda x, hook: noise.append(x[0, -1]))]
        options = {"max_new_tokens": 4, "stop_at_eos": False, "use_past_kv_cache": use_cache}
        if is_direct:
            with model.hooks(fwd_hooks=hooks):
                model.generate(TEXTS[1], do_sample=False, verbose=False, **options)
        else:
            tlp.generate(model, [TEXTS[1]], hooks, **options)
        return torch.stack(noise[-4:])

    cached = record_noise(True)
    assert torch.equal(cached, record_noise(False))
    assert len(cached.unique(dim=0)) == 4


def test_noise_is_gaussian_and_independent_between_copies_sites_and_seeds(model):
    def record_noise(site, seed):
        before, after = record_change(model, [TEXTS[2]] * 2, tlp.AddNoise(0.5, seed).at(site, pos="all"))
        return (after - before)[:, 1:].flatten(1)

    draws = torch.cat([record_noise(SITE, 0), record_noise(SITE, 1), record_noise("hook_embed", 0)])
    assert stats.kstest(draws.flatten() / 0.5, "norm").pvalue > 0.01
    assert (torch.corrcoef(draws) - torch.eye(6)).abs().max() < 4 / draws.shape[1] ** 0.5


def test_copies_of_a_prompt_average_over_all_donors(model):
    donors = torch.stack([get_cached_activation(model, model.to_tokens(text)[:, :4], SITE) for text in TEXTS])
    prompt = model.to_tokens("A short prompt")[:, :4]
    expected = [
        score_alone(model, prompt, [make_reference_hook(SITE, 2, lambda _, row=row: row)]) for row in donors[:, 2]
    ]
    hook = tlp.Resample(donors).at(SITE, pos=2)
    actual = tlp.run_variants(model, prompt.repeat(4, 1), [[hook]], metric=METRIC)[0]
    np.testing.assert_allclose(np.sort(actual), np.sort(expected), atol=1e-4)
    with pytest.raises(ValueError, match="donors has 4 positions, but prompt 0"):
        model.run_with_hooks(TEXTS[0], fwd_hooks=[hook])


def test_position_means_are_those_of_each_prompts_template(model):
    tokens = [model.to_tokens(text)[0, :length].tolist() for text, length in zip(TEXTS * 2, [3, 4] * 4, strict=True)]
    reference, prompts = tokens[:4], [tokens[1][::-1], tokens[0][::-1]]
    cached = [get_cached_activation(model, torch.tensor([ids]), HEADS) for ids in reference]
    edits = tlp.fit_position_means(model, reference, HEADS, templates=list("abab"), prompt_templates=["b", "a"])
    hooks = tlp.build_hooks(model, edits, pos=slice(0, None))
    with tlp.editing(model, hooks):
        actual = tlp.extract(model, prompts, HEADS, pos=slice(0, None))[HEADS]
    expected = torch.cat([cached[1] + cached[3], cached[0] + cached[2]]).flatten(1) / 2
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    with pytest.raises(ValueError, match="Prompt 0 has 3 tokens"):
        tlp.run_variants(model, prompts[::-1], [hooks], metric=METRIC)
    with pytest.raises(ValueError, match="templates of 2 prompts"):
        tlp.run_variants(model, reference, [hooks], metric=METRIC)
    with pytest.raises(ValueError, match=r"template 'a' have \[3, 4\] tokens"):
        tlp.fit_position_means(model, reference, HEADS, templates=list("aabb"))
    with pytest.raises(ValueError, match="contains 'c'"):
        tlp.fit_position_means(model, reference, HEADS, templates=list("abab"), prompt_templates=["c"])


def test_position_means_without_templates_average_the_prompts_that_are_long_enough(model):
    short, long = (get_cached_activation(model, text, SITE) for text in TEXTS[1:3])
    hook = tlp.fit_position_means(model, TEXTS[1:3], SITE)[SITE].at(SITE, pos="all")
    expected = torch.cat([(short + long[: len(short)]) / 2, long[len(short) :]])
    torch.testing.assert_close(record_change(model, TEXTS[2], hook)[1][0], expected, atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match=f"No reference prompt has position {len(long)}"):
        tlp.generate(model, [TEXTS[2]], [hook], max_new_tokens=2, stop_at_eos=False)


@pytest.mark.parametrize(("site", "heads"), [(SITE, None), (HEADS, None), (HEADS, [2, 0])])
@pytest.mark.parametrize(
    "edit",
    [tlp.Ablate(), tlp.Ablate(mean=VALUES[0]), tlp.Steer(VALUES[0]), tlp.AblateDirection(VALUES[0]), tlp.AddNoise(1)],
    ids=repr,
)
def test_dims_mask_the_change_and_its_random_control_keeps_the_norm(model, edit, site, heads):
    def record(edit, dims):
        before, after = record_change(model, TEXTS[1], edit.at(site, pos="all", heads=heads, dims=dims))
        return after - before

    expected = record(edit, None)
    is_selected = torch.isin(torch.arange(expected.shape[-1]), torch.tensor([1, 3, 5]))
    expected *= is_selected
    torch.testing.assert_close(record(edit, slice(1, 6, 2)), expected)
    control = record(ScaledEdit(edit, 1.0, seed=3, per_head=heads is not None), [5, 3, 1])
    assert not control[..., ~is_selected].any() and not torch.allclose(control, expected)
    start = 2 if heads is None else -1
    torch.testing.assert_close(control.flatten(start).norm(dim=-1), expected.flatten(start).norm(dim=-1))


def test_an_edit_as_wide_as_dims_receives_them_in_order(model):
    before, after = record_change(model, TEXTS[1], tlp.Steer([1.0, 2.0]).at(SITE, pos=-1, dims=[9, 4]))
    torch.testing.assert_close((after - before)[0, -1], torch.eye(WIDTH)[9] + 2 * torch.eye(WIDTH)[4])


@pytest.mark.parametrize("prompt_count", [3, WIDTH])
def test_steer_adds_each_prompts_value_to_one_dimension(model, prompt_count):
    values = torch.arange(1.0, prompt_count + 1)[:, None]
    before, after = record_change(model, [TEXTS[1]] * prompt_count, tlp.Steer(values).at(SITE, pos=-1, dims=7))
    torch.testing.assert_close((after - before)[:, -1], values * torch.eye(WIDTH)[7])


@pytest.mark.parametrize("dims", [None, 7])
def test_steer_takes_a_column_as_one_vector(model, dims):
    hooks = (tlp.Steer(vector).at(SITE, pos=-1, dims=dims) for vector in (VALUES[0], VALUES[0, :, None]))
    torch.testing.assert_close(*(record_change(model, PROMPTS, hook)[1] for hook in hooks))


def test_random_control_of_opposite_per_example_vectors_is_opposite(model):
    steer = tlp.Steer(torch.stack([VALUES[0], -VALUES[0]]))
    before, after = record_change(model, [TEXTS[1]] * 2, ScaledEdit(steer, 1.0, seed=0).at(SITE, pos=-1))
    first, second = (after - before)[:, -1]
    torch.testing.assert_close(first, -second)
    torch.testing.assert_close(first.norm(), VALUES[0].norm())
    assert torch.cosine_similarity(first, VALUES[0], dim=0).abs() < 0.6


def test_sweep_of_a_norm_preserving_steer_preserves_the_norm_at_every_strength(model):
    edit = tlp.Steer(VALUES[0], preserve_norm=True)
    expected = record_change(model, TEXTS[1], tlp.Steer(VALUES[0], 3.0, preserve_norm=True).at(SITE, pos="all"))[1]
    real, control = (
        record_change(model, TEXTS[1], ScaledEdit(edit, 3.0, seed).at(SITE, pos="all"))[1] for seed in (None, 0)
    )
    torch.testing.assert_close(real, expected)
    torch.testing.assert_close(control.norm(dim=-1), expected.norm(dim=-1))


@pytest.mark.parametrize(
    ("create_hook", "message"),
    [
        (lambda: tlp.Ablate().at(SITE, pos=-1, dims=[WIDTH]), "dimensions 0 to 31"),
        (lambda: tlp.Ablate().at(SITE, pos=-1, dims=[]), "non-empty"),
        (lambda: tlp.Ablate().at(SITE, pos=-1, dims=[True, False]), "list of indices"),
        (lambda: tlp.Ablate().at("blocks.1.attn.hook_pattern", pos=-1, dims=0), "key positions"),
        (lambda: tlp.Steer(torch.ones(3)).at(SITE, pos=-1, dims=[0, 1]), "selects 2 entries"),
        (lambda: tlp.Steer(VALUES[:3]).at(SITE, pos=-1), "each of the 4 prompt"),
        (lambda: tlp.Steer(VALUES[:4, :5]).at(SITE, pos=-1), "width 5"),
        (lambda: tlp.Ablate().at(HEADS, pos=-1, heads=[(1, 2)]), "pairs to tlp.build_hooks"),
        (lambda: tlp.Resample(VALUES[:, :5]).at(SITE, pos=-1), "do not fit"),
        (lambda: tlp.Patch(VALUES[:4], basis=torch.ones(5)).at(SITE, pos=-1), "basis has width 5"),
        (lambda: tlp.AddNoise(-1).at(SITE, pos=-1), "std must be at least 0"),
    ],
)
def test_invalid_shapes_are_rejected(model, create_hook, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.run_with_hooks(TEXTS, fwd_hooks=[create_hook()])


def test_per_example_head_vectors_require_a_head_axis_at_every_batch_size(model):
    with pytest.raises(ValueError, match=r"\[example, 1, d_head\]"):
        model.run_with_hooks(TEXTS[:3], fwd_hooks=[tlp.Steer(VALUES[:3, :8]).at(HEADS, pos=-1, heads=1)])


def test_build_hooks_expands_sites_and_head_pairs(model):
    assert [site for site, _ in tlp.build_hooks(model, tlp.Ablate(), RESID, pos=-1)] == tlp.sites(model, RESID)
    hooks = tlp.build_hooks(model, tlp.Ablate(), "blocks.*.attn.hook_z", pos=-1, heads=[(2, 1), (0, 3), (2, 0)])
    expected = [
        make_reference_hook(f"blocks.{layer}.attn.hook_z", (-1, heads), torch.zeros_like)
        for layer, heads in ((0, [3]), (2, [0, 1]))
    ]
    assert score_alone(model, TEXTS[0], hooks) == score_alone(model, TEXTS[0], expected)
    with pytest.raises(ValueError, match="names layer 2"):
        tlp.build_hooks(model, tlp.Ablate(), HEADS, pos=-1, heads=[(2, 1)])


def test_saved_hooks_and_vectors_load_with_the_same_behavior(model, build_model, tmp_path):
    vectors = tlp.mean_difference(TEXTS[:2], TEXTS[2:], model=model, sites=RESID)
    variants = {name: [hook] for name, (hook, _) in build_cases(model).items()}
    variants["positions"] = [
        tlp.Steer(vectors[SITE]).at(SITE, pos=[slice(2, None), -1, tlp.Substring("Bees")[-1], [1, 2]], dims=slice(8)),
        tlp.ClampDirection(VALUES[0], max=0).at(HEADS, pos=-1, heads=[0, 1], during="prompt"),
    ]
    loaded_vectors, loaded = tlp.load(tlp.save([vectors, variants], tmp_path / "saved"))
    assert repr(loaded) == repr(variants) and loaded["positions"][1].function.during == "prompt"
    actual, expected = (tlp.run_variants(model, PROMPTS, list(x.values()), metric=METRIC) for x in (loaded, variants))
    np.testing.assert_array_equal(actual, expected)
    assert all(torch.equal(loaded_vectors[site].shuffled, vector.shuffled) for site, vector in vectors.items())
    with pytest.raises(ValueError, match="another model"):
        build_model(seed=1).run_with_hooks(PROMPTS, fwd_hooks=loaded["positions"])
    with pytest.raises(TypeError, match="Only hooks from"):
        tlp.save([(SITE, lambda x, hook: x)], tmp_path / "invalid")
