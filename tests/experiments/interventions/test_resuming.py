"""Sweeps with a store, and sweeps that run out of memory."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tl_probing as tlp
from tests.support.pass_observer import (
    count_tokens,
    interrupt_after,
    read_directory_files,
    record_passes,
    simulate_out_of_memory,
)
from tests.support.tiny_models import RESID, TEXTS, WIDTH, count_hooks

SITE = "blocks.0.hook_resid_post"
CLEAN = ["She will book a table for the", "They train young horses near the", "Bees fly to the"]
CORRUPT = ["He will book a table for the", "We train young horses near the", "Birds fly to the"]
METRIC = tlp.LogitDiff(5, 9)
VECTOR = torch.linspace(-1, 1, WIDTH)


def get_values(result):
    return result.examples["value"].to_numpy()


def run_patch_sweep(model, clean=CLEAN, **options):
    options = {"metric": METRIC, "pos": "each"} | options
    return get_values(tlp.patch_sweep(model, clean, CORRUPT, "blocks.*.hook_resid_pre", **options))


def run_steer_sweep(model, vector=VECTOR, **options):
    options = {"metric": METRIC, "pos": "all", "n_random": 3} | options
    return get_values(tlp.steer_sweep(model, CLEAN[:1], {SITE: vector}, **options))


def run_ablation_sweep(model, **options):
    options = {"metric": lambda logits: logits[:, -1, 5].mean(), "pos": "each", "n_random": 1} | options
    return get_values(tlp.edit_sweep(model, CLEAN, tlp.Ablate(), SITE, **options))


def run_variant_sweep(model, last_strength=20, **options):
    hooks = [[tlp.Steer(VECTOR, strength).at(SITE, pos="all")] for strength in (*range(20), last_strength)]
    return tlp.run_variants(model, TEXTS, hooks, metric=tlp.KL(), **options)


SWEEPS = pytest.mark.parametrize("sweep", [run_patch_sweep, run_steer_sweep, run_ablation_sweep, run_variant_sweep])


@SWEEPS
def test_interrupted_sweep_resumes_from_its_store(model, sweep, tmp_path):
    expected = sweep(model)
    with record_passes(model) as all_passes:
        uninterrupted = sweep(model, store=tmp_path / "uninterrupted")
    with interrupt_after(model, len(all_passes) - 2), pytest.raises(KeyboardInterrupt):
        sweep(model, store=tmp_path / "store")
    with record_passes(model) as remaining_passes:
        resumed = sweep(model, store=tmp_path / "store")
    assert len(remaining_passes) <= len(all_passes) - 3
    assert np.array_equal(resumed, uninterrupted)
    assert_allclose(resumed, expected, atol=1e-4)


def test_resuming_with_other_batches_has_no_effect_at_strength_zero(model, tmp_path):
    def sweep(**options):
        return tlp.steer_sweep(model, TEXTS, {RESID: VECTOR}, metric=METRIC, pos="all", n_random=1, **options)

    expected = sweep()
    with interrupt_after(model, 6), pytest.raises(KeyboardInterrupt):
        sweep(store=tmp_path)
    assert list(tmp_path.glob("shard-*"))
    resumed = sweep(store=tmp_path, memory=1024)
    assert_allclose(get_values(resumed), get_values(expected), atol=1e-4)
    assert not resumed.examples.query("strength == 0")["change"].any()


@pytest.mark.parametrize(
    ("sweep", "overrides"),
    [
        (
            run_patch_sweep,
            [{"clean": CLEAN[::-1]}, {"pos": -1}, {"direction": "corrupt"}, {"metric": tlp.LogitDiff(5, [9, 9, 8])}],
        ),
        (
            run_steer_sweep,
            [{"vector": VECTOR.roll(1)}, {"seed": 1}, {"strengths": [-2, -1, 0, 1, 3]}, {"pos": slice(2, None)}],
        ),
        (
            run_ablation_sweep,
            [{"metric": lambda logits: logits[:, -1, 6].mean()}, {"metric": lambda logits: logits[:, -1, 5]}],
        ),
        (run_variant_sweep, [{"last_strength": 21}]),
    ],
    ids=["patch", "steer", "ablate", "variants"],
)
def test_store_rejects_other_settings_and_is_unchanged(model, get_shared_model, sweep, overrides, tmp_path):
    first = sweep(model, store=tmp_path)
    before = read_directory_files(tmp_path)
    for override in overrides:
        with pytest.raises(ValueError, match="give this call a new directory"):
            sweep(model, store=tmp_path, **override)
    with pytest.raises(ValueError, match="different weights"):
        sweep(get_shared_model("gpt2", seed=1), store=tmp_path)
    steering = [(SITE, lambda x, hook: x + VECTOR)]
    with pytest.raises(ValueError, match=r"other numbers|one padded batch"), model.hooks(fwd_hooks=steering):
        sweep(model, store=tmp_path)
    with pytest.raises(ValueError, match="kinds of work"):
        tlp.extract(model, TEXTS, SITE, store=tmp_path)
    assert np.array_equal(sweep(model, store=tmp_path), first)
    assert read_directory_files(tmp_path) == before


def test_store_accepts_a_read_only_hook(model, tmp_path):
    first = run_patch_sweep(model, store=tmp_path)
    with model.hooks(fwd_hooks=[(SITE, lambda x, hook: None)]):
        assert np.array_equal(run_patch_sweep(model, store=tmp_path), first)


def test_store_rejects_an_edit_with_changed_code(model, tmp_path):
    def sweep(factor):
        class Multiply(tlp.Edit):
            def apply(self, x):
                return factor * x

        return tlp.edit_sweep(model, CLEAN, Multiply(), SITE, metric=METRIC, pos=-1, store=tmp_path)

    sweep(2), sweep(2)
    with pytest.raises(ValueError, match="different edits"):
        sweep(3)


def test_store_rejects_a_corrupt_shard(model, tmp_path):
    run_steer_sweep(model, store=tmp_path)
    shard = next(tmp_path.glob("shard-*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ValueError, match=f"{shard.name} is missing, truncated or altered"):
        run_steer_sweep(model, store=tmp_path)


@pytest.mark.parametrize("sweep", [run_patch_sweep, run_steer_sweep, run_variant_sweep])
def test_batch_size_is_reduced_after_out_of_memory(model, sweep):
    expected, hooks = sweep(model), count_hooks(model)
    with simulate_out_of_memory(model, 33) as passes:
        assert_allclose(sweep(model), expected, atol=1e-4)
    assert any(count_tokens([forward_pass]) > 33 for forward_pass in passes)
    assert count_hooks(model) == hooks


def test_batch_size_is_reduced_after_out_of_memory_in_a_hook(model):
    def raise_out_of_memory(x, hook):
        if len(x) > 2:
            raise torch.OutOfMemoryError

    prompts = torch.arange(1, 29).reshape(7, 4)
    options = {"metric": METRIC, "pos": -1}
    expected = tlp.patch_sweep(model, prompts, prompts + 30, RESID, **options)
    with model.hooks(fwd_hooks=[(SITE, raise_out_of_memory)]):
        actual = tlp.patch_sweep(model, prompts, prompts + 30, RESID, **options)
    assert_allclose(get_values(actual), get_values(expected), atol=1e-4)


def test_batch_of_a_full_logits_metric_is_never_split(model):
    with simulate_out_of_memory(model, 20), pytest.raises(torch.OutOfMemoryError):
        run_ablation_sweep(model)
