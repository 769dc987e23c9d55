"""Each option of `patch_sweep` against a loop over `run_with_hooks` with hand-written hooks."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

import tl_probing as tlp
from tests.support.tiny_models import HEAD_COUNT, LAYER_COUNT, RESID, WIDTH, count_hooks

TOLERANCE = {"atol": 5e-4, "rtol": 5e-4}
METRIC = tlp.LogitDiff(5, 9)
LENGTH = 6
CLEAN = torch.randint(1, 200, (3, LENGTH), generator=torch.Generator().manual_seed(0))
CORRUPT, DONOR = (CLEAN.index_copy(1, torch.tensor([2, 4]), CLEAN[:, [2, 4]] + offset) for offset in (200, 300))
COLUMNS = torch.randn(WIDTH, 3, generator=torch.Generator().manual_seed(1))
LAYERS = range(LAYER_COUNT)
MLP_OUT, HEADS, NEURONS = "blocks.*.hook_mlp_out", "blocks.*.attn.hook_z", "blocks.1.mlp.hook_post"


def get_site(pattern, layer):
    return pattern.replace("*", str(layer))


@torch.no_grad()
def run_model(model, tokens, hooks=()):
    logits = model.run_with_hooks(tokens, fwd_hooks=list(hooks))
    return (logits[:, -1, 5] - logits[:, -1, 9]).numpy()


def record_sites(model, tokens, patterns, hooks=()):
    cache = {}

    def record(x, hook, site):
        cache[site] = x.clone()

    run_model(model, tokens, [*hooks, *((site, partial(record, site=site)) for site in tlp.sites(model, patterns))])
    return cache


def make_patch(cache, site, *index, read=None, projector=None):
    def patch(x, hook):
        x, source = x.clone(), cache[site][:, *(index if read is None else [read])]
        x[:, *index] = source if projector is None else x[:, *index] + (source - x[:, *index]) @ projector
        return x

    return site, patch


def assert_matches(result, expected):
    assert result.provenance["path"] == "packed"
    assert_allclose(result.examples["value"], np.ravel(expected), **TOLERANCE)


def test_window_patches_adjacent_layers_even_if_they_are_not_swept(family_model):
    cache = record_sites(family_model, CLEAN, MLP_OUT)
    sites = [get_site(MLP_OUT, layer) for layer in (0, 1)]
    result = tlp.patch_sweep(family_model, CLEAN, CORRUPT, sites, metric=METRIC, pos="each", window=3)
    expected = [
        run_model(family_model, CORRUPT, [make_patch(cache, get_site(MLP_OUT, layer), pos) for layer in layers])
        for layers in ([0, 1], [0, 1, 2])
        for pos in range(LENGTH)
    ]
    assert_matches(result, expected)
    assert list(result.table["site"].unique()) == sites


def test_window_restores_a_common_token_after_a_patch_from_another_position(model):
    cache = record_sites(model, CLEAN, MLP_OUT)
    options = {"pos": [[1, 5]] * 3, "clean_pos": [[2, 5]] * 3, "window": 3}
    result = tlp.patch_sweep(model, CLEAN, CLEAN, get_site(MLP_OUT, 1), metric=METRIC, **options)
    assert_matches(result, run_model(model, CLEAN, [make_patch(cache, site, [1, 5], read=[2, 5]) for site in cache]))


def test_basis_patches_the_span_of_its_columns(model):
    cache = record_sites(model, CLEAN, [RESID, HEADS])
    bases = {get_site(RESID, layer): COLUMNS[:, : layer + 1] for layer in LAYERS}
    result = tlp.patch_sweep(model, CLEAN, CORRUPT, RESID, metric=METRIC, pos=-1, basis=bases)
    hooks = [make_patch(cache, site, -1, projector=basis @ basis.pinverse()) for site, basis in bases.items()]
    assert_matches(result, [run_model(model, CORRUPT, [hook]) for hook in hooks])

    site, basis = get_site(HEADS, 1), COLUMNS[: WIDTH // HEAD_COUNT]
    result = tlp.patch_sweep(model, CLEAN, CORRUPT, site, metric=METRIC, pos=-1, heads="each", basis=basis)
    hooks = [make_patch(cache, site, -1, head, projector=basis @ basis.pinverse()) for head in range(HEAD_COUNT)]
    assert_matches(result, [run_model(model, CORRUPT, [hook]) for hook in hooks])


def test_dims_patch_neurons_separately_or_together(get_shared_model):
    model = get_shared_model("llama")
    cache = record_sites(model, CLEAN, NEURONS)
    result = tlp.patch_sweep(model, CLEAN, CORRUPT, NEURONS, metric=METRIC, pos=-1, dims="each")
    assert result.table["dim"].tolist() == list(range(48))
    assert_matches(result, [run_model(model, CORRUPT, [make_patch(cache, NEURONS, -1, dim)]) for dim in range(48)])
    assert result.plot().axes[0].get_xlabel() == "Dimension"
    result = tlp.patch_sweep(model, CLEAN, CORRUPT, NEURONS, metric=METRIC, pos=-1, dims=[7, -1])
    assert_matches(result, run_model(model, CORRUPT, [make_patch(cache, NEURONS, -1, [7, 47])]))


@pytest.mark.parametrize("pos", [-1, 2])
def test_frozen_sites_keep_their_unpatched_values_except_for_the_patch(model, pos):
    source, unedited = (record_sites(model, tokens, HEADS) for tokens in (CORRUPT, CLEAN))
    options = {"pos": pos, "heads": "each", "direction": "corrupt"}
    frozen = HEADS if pos == -1 else get_site(HEADS, 1)
    result = tlp.patch_sweep(model, CLEAN, CORRUPT, HEADS, metric=METRIC, freeze=frozen, **options)
    freezes = [make_patch(unedited, site, slice(None)) for site in tlp.sites(model, frozen)]
    patches = [make_patch(source, site, pos, head) for site in source for head in range(HEAD_COUNT)]
    assert_matches(result, [run_model(model, CLEAN, [*freezes, patch]) for patch in patches])


@pytest.mark.parametrize("direction", ["restore", "corrupt"])
@pytest.mark.parametrize("noised_site", ["hook_embed", "blocks.1.hook_mlp_out"])
def test_corruption_is_averaged_over_noise_draws(model, direction, noised_site):
    def build_noise(seed):
        return [tlp.AddNoise(0.5, seed).at(noised_site, pos=slice(2, 4))]

    hook_count = count_hooks(model)
    options = {"corruption": build_noise(3), "n_noise": 2, "direction": direction}
    result = tlp.patch_sweep(model, CLEAN, CLEAN, RESID, metric=METRIC, pos="each", **options)
    assert count_hooks(model) == hook_count
    draws = []
    for noise in map(build_noise, (3, 4)):
        source_hooks, target_hooks = ([], noise) if direction == "restore" else (noise, [])
        cache = record_sites(model, CLEAN, RESID, source_hooks)
        patches = [make_patch(cache, site, pos) for site in cache for pos in range(LENGTH)]
        draws.append([run_model(model, CLEAN, [*target_hooks, patch]) for patch in patches])
    assert_matches(result, np.mean(draws, axis=0))
    corrupt = np.mean([run_model(model, CLEAN, build_noise(seed)) for seed in (3, 4)], axis=0)
    assert_allclose(result.examples[["clean", "corrupt"]][:3].T, [run_model(model, CLEAN), corrupt], **TOLERANCE)


def test_layer_head_pairs_are_patched_together(model):
    cache = record_sites(model, CLEAN, HEADS)
    head_sets = {"a": [(0, 1), (2, 0), (2, 3)], "b": [(1, 1)]}
    expected = [
        run_model(model, CORRUPT, [make_patch(cache, get_site(HEADS, layer), -1, head) for layer, head in pairs])
        for pairs in head_sets.values()
    ]
    result = tlp.patch_sweep(model, CLEAN, CORRUPT, HEADS, metric=METRIC, pos=-1, heads=head_sets["a"])
    assert result.table[["site", "head"]].values.tolist() == [[HEADS, "0.1, 2.0, 2.3"]]
    assert_matches(result, expected[0])
    result = tlp.patch_sweep(model, CLEAN, CORRUPT, HEADS, metric=METRIC, pos=-1, heads=head_sets)
    assert_matches(result, expected)
    assert [label.get_text() for label in result.plot().axes[0].get_yticklabels()] == ["a", "b"]
    result = tlp.patch_sweep(model, CLEAN, CORRUPT, HEADS, metric=METRIC, pos="each", heads=head_sets)
    assert result.plot().axes[0].images[0].get_array().shape == (2, LENGTH)
    result = tlp.patch_sweep(model, CLEAN, CORRUPT, HEADS, metric=METRIC, pos=-1, heads=head_sets, dims="each")
    assert result.plot().axes[0].images[0].get_array().shape == (2, WIDTH // HEAD_COUNT)


def test_values_are_averaged_over_donors(model):
    sources = [CORRUPT, DONOR[:, 1:]]
    result = tlp.patch_sweep(
        model, CLEAN, CORRUPT, RESID, metric=METRIC, pos="each", direction="corrupt", donors=sources[1:]
    )
    caches = [record_sites(model, tokens, RESID) for tokens in sources]
    positions = result.table["position"].unique().tolist()
    assert positions == list(range(1 - LENGTH, 0))
    expected = [
        np.mean([run_model(model, CLEAN, [make_patch(cache, site, pos)]) for cache in caches], axis=0)
        for site in caches[0]
        for pos in positions
    ]
    assert_matches(result, expected)
    assert_allclose(result.examples["corrupt"][:3], np.mean([run_model(model, x) for x in sources], 0), **TOLERANCE)


def test_store_resumes_and_rejects_other_options(model, tmp_path):
    def run_sweep(std=0.5, **options):
        corruption = [tlp.AddNoise(std).at("hook_embed", pos=2)]
        return tlp.patch_sweep(
            model,
            CLEAN,
            CLEAN,
            MLP_OUT,
            metric=METRIC,
            pos=-1,
            corruption=corruption,
            n_noise=2,
            store=tmp_path,
            **options,
        )

    pd.testing.assert_frame_equal(run_sweep().examples, run_sweep().examples)
    for options in [{"std": 0.6}, {"seed": 1}, {"window": 3}, {"dims": [1]}, {"basis": COLUMNS}, {"freeze": HEADS}]:
        with pytest.raises(ValueError, match="patches"):
            run_sweep(**options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"window": 2}, ValueError, "window must be odd"),
        ({"window": 3, "sites": "hook_embed"}, ValueError, "not in a layer"),
        ({"window": 3, "sites": HEADS, "heads": [(0, 1)]}, ValueError, "name their own layers"),
        ({"sites": HEADS, "heads": [(7, 1)]}, ValueError, "names layer 7"),
        ({"sites": HEADS, "heads": [(0, 9)]}, ValueError, "heads 0 to 3"),
        ({"sites": HEADS, "heads": [(0, 1), 2]}, TypeError, r"\(layer, head\) pairs"),
        ({"heads": [(0, 1)]}, ValueError, "has no heads"),
        ({"basis": torch.ones(5)}, ValueError, "basis has width 5"),
        ({"basis": torch.zeros(WIDTH)}, ValueError, "basis is zero"),
        ({"basis": {"blocks.0.hook_resid_post": COLUMNS}}, ValueError, "no entry for blocks.1"),
        ({"basis": COLUMNS, "dims": [1]}, ValueError, "only one"),
        ({"dims": [WIDTH]}, ValueError, "dimensions 0 to 31"),
        ({"freeze": "blocks.*.hook_zz"}, ValueError, "Unknown site"),
        ({"n_noise": 3}, ValueError, "there are none"),
        ({"corruption": [tlp.AddNoise(1).at("hook_embed", pos=99)]}, ValueError, "outside example"),
        ({"donors": [DONOR[:1]]}, ValueError, "each of the 3 pairs"),
        ({"donors": ["a", "b", "c"]}, TypeError, "list of prompt lists"),
    ],
)
def test_invalid_options_are_rejected(model, arguments, error, message):
    with pytest.raises(error, match=message):
        tlp.patch_sweep(model, CLEAN, CORRUPT, **{"sites": RESID, "metric": METRIC, "pos": -1} | arguments)
