"""A store identifies edits and metrics by their data and behavior, not by their code."""

import pytest
import torch
from numpy.testing import assert_array_equal

import tl_probing as tlp
from tests.support.tiny_models import TEXTS, WIDTH

SITE = "blocks.0.hook_resid_post"
VECTOR = torch.linspace(-1, 1, WIDTH)
PROMPTS = torch.arange(1, 41).reshape(20, 2)


class Clamp(tlp.Edit):
    def __init__(self, limit):
        self.limit = limit

    def apply(self, x):
        return x.clamp(max=self.limit)


def make_closure_edit(function):
    class ClosureEdit(tlp.Edit):
        def apply(self, x):
            return function(x)

    return ClosureEdit()


def run_with_second_hook(model, store, hook, prompts=PROMPTS, **options):
    """The self-test skips the second of 20 variants."""
    variants = [[tlp.Steer(VECTOR, strength).at(SITE, pos=-1)] for strength in range(20)]
    variants[1] = [hook]
    return tlp.run_variants(model, prompts, variants, store=store, **{"metric": tlp.LogitDiff(5, 9)} | options)


def make_patch_hook(second_value):
    return tlp.Patch(torch.ones(20, WIDTH).index_fill(0, torch.tensor(1), second_value)).at(SITE, pos=-1)


@pytest.mark.parametrize(
    ("create_hook", "first", "second"),
    [
        (lambda vector: tlp.Steer(vector).at(SITE, pos=-1), VECTOR, VECTOR * (1 + 1e-6)),
        (lambda strength: tlp.Steer(VECTOR, strength).at(SITE, pos=-1), 1.0, 1.001),
        (lambda pos: tlp.Ablate().at(SITE, pos=pos), [1] * 20, [1, 0] + [1] * 18),
        (lambda heads: tlp.Ablate().at("blocks.0.attn.hook_z", pos=-1, heads=heads), 0, 1),
        (make_patch_hook, 1.0, 2.0),
        (lambda limit: Clamp(limit).at(SITE, pos=-1), 1e4, 2e4),
        (lambda factor: make_closure_edit(lambda x: factor * x).at(SITE, pos=-1), 2.0, 2.01),
        (lambda factor: make_closure_edit(lambda x: factor * x).at("blocks.0.attn.hook_pattern", pos=-1), 2.0, 3.0),
    ],
    ids=["vector", "strength", "position", "head", "source", "attribute", "closure", "attention closure"],
)
def test_store_rejects_a_change_that_the_self_test_skips(model, tmp_path, create_hook, first, second):
    expected = run_with_second_hook(model, tmp_path, create_hook(first))
    with pytest.raises(ValueError, match="different edits"):
        run_with_second_hook(model, tmp_path, create_hook(second))
    assert_array_equal(run_with_second_hook(model, tmp_path, create_hook(first)), expected)


@pytest.mark.parametrize("create_metric", [tlp.LogProb, tlp.ProbabilityMass, lambda answers: tlp.LogitDiff(answers, 9)])
def test_store_rejects_a_different_answer_outside_the_first_batch(model, tmp_path, create_metric):
    options = {"hook": tlp.Ablate().at(SITE, pos=-1), "prompts": TEXTS, "memory": 1024}
    run_with_second_hook(model, tmp_path, metric=create_metric([5, 5, 5, 5]), **options)
    with pytest.raises(ValueError, match="different metrics"):
        run_with_second_hook(model, tmp_path, metric=create_metric([5, 6, 5, 5]), **options)


def test_store_accepts_refactored_code(model, tmp_path):
    expected = run_with_second_hook(model, tmp_path, make_closure_edit(lambda x: 2 * x).at(SITE, pos=-1))

    class Double(tlp.Edit):
        def apply(self, rows):
            return rows + rows

    assert_array_equal(run_with_second_hook(model, tmp_path, Double().at(SITE, pos=-1)), expected)
