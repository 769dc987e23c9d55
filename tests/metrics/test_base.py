"""Metrics defined outside the package, with public names only."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tl_probing as tlp
from tests.support.tiny_models import TEXTS, WIDTH

TOLERANCE = {"atol": 3e-4, "rtol": 3e-4}
SITE = "blocks.1.hook_resid_pre"
VECTOR = torch.linspace(-2, 2, WIDTH)
HOOK = tlp.Steer(VECTOR).at(SITE, pos=2)


class Entropy(tlp.Metric):
    pos = slice(-2, None)

    def score(self, logits, examples):
        return torch.distributions.Categorical(logits=logits).entropy()


class AnswerMargin(tlp.Metric):
    """The logit of each prompt's answer minus that of token 2."""

    def __init__(self, answers):
        self.token_ids = [*answers, 2]

    def score(self, logits, examples):
        return logits[np.arange(len(logits)), examples] - logits[:, -1]


class InPlaceDistance(tlp.Metric):
    def score(self, logits, examples, unedited_logits):
        return logits.sub_(unedited_logits).abs().amax(1)


class NextTokenLogit(tlp.Metric):
    pos = "all"

    def score(self, logits, examples, next_tokens):
        return logits[np.arange(len(logits)), next_tokens]


@dataclass
class AnswerAccuracy(tlp.Metric):
    answers: np.ndarray

    def score(self, logits, examples):
        return logits.argmax(1).numpy() == self.answers[examples]


@pytest.mark.parametrize("has_hooks", [False, True])
@pytest.mark.parametrize(
    ("metric", "compute_expected"),
    [
        (Entropy(), lambda logits, *_: -(logits.softmax(1) * logits.log_softmax(1))[-2:].sum(1).mean()),
        (InPlaceDistance(), lambda logits, unedited, _: (logits - unedited)[-1].abs().max()),
        (NextTokenLogit(), lambda logits, _, ids: logits[1:-1].gather(1, ids[2:, None]).mean()),
    ],
)
@torch.no_grad()
def test_subclass_matches_the_reference(model, metric, compute_expected, has_hooks):
    expected = [
        compute_expected(model.run_with_hooks(text, fwd_hooks=[HOOK])[0], model(text)[0], model.to_tokens(text)[0])
        for text in TEXTS
    ]
    with model.hooks(fwd_hooks=[("hook_embed", lambda x, hook: x)]) if has_hooks else nullcontext():
        assert_allclose(tlp.run_variants(model, TEXTS, [[HOOK]], metric=metric)[0], expected, **TOLERANCE)


def test_subclass_matches_logit_diff_in_packed_sweeps(model):
    def run_sweeps(metric):
        options = {"metric": metric, "pos": -1, "memory": 1024}
        yield tlp.patch_sweep(model, TEXTS, TEXTS[::-1], SITE, **options)
        yield tlp.steer_sweep(model, TEXTS, {SITE: VECTOR}, strengths=[1], n_random=2, **options)

    answers = [7, 3, 9, 4]
    for actual, expected in zip(run_sweeps(AnswerMargin(answers)), run_sweeps(tlp.LogitDiff(answers, 2)), strict=True):
        assert actual.provenance["path"] == "packed"
        assert_allclose(actual.examples["value"], expected.examples["value"], **TOLERANCE)


def test_subclass_matches_logit_diff_in_amnesic_on_a_sample(model):
    texts = [f"{index} {word}" for index in range(45) for word in ("fly", "ladder")]
    train, test = (tlp.Examples.from_texts(part, [0, 1] * (len(part) // 2)) for part in (texts[:60], texts[60:]))
    answers = list(range(3, 33))
    actual, expected = (
        tlp.amnesic(model, train, test, [SITE], metric=metric, n_controls=2, max_tokens=1).examples
        for metric in (AnswerMargin(answers), tlp.LogitDiff(answers, 2))
    )
    assert actual["example"].nunique() < len(answers)
    assert_allclose(actual[["intact", "erased"]], expected[["intact", "erased"]], **TOLERANCE)


def test_store_resumes_only_with_equal_attributes(model, tmp_path):
    def run_with_answer(answer):
        return tlp.run_variants(model, TEXTS, [[HOOK]], metric=AnswerAccuracy(np.full(4, answer)), store=tmp_path)

    np.testing.assert_array_equal(run_with_answer(3), run_with_answer(3))
    with pytest.raises(ValueError, match="metrics"):
        run_with_answer(4)


@pytest.mark.parametrize(
    ("attributes", "error_type", "message"),
    [
        ({}, TypeError, "must define score"),
        ({"score": lambda self, logits, examples: logits.mean()}, ValueError, "one number for each row"),
        *(({"score": Entropy.score, "token_ids": ids}, ValueError, "token_ids") for ids in ([], [-1], [10**6], [" a"])),
    ],
)
def test_invalid_subclass_is_rejected(model, attributes, error_type, message):
    with pytest.raises(error_type, match=message):
        tlp.run_variants(model, TEXTS, [[HOOK]], metric=type("Invalid", (tlp.Metric,), attributes)())
