import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tl_probing as tlp
from tests.support.tiny_models import TEXTS, WIDTH

TOLERANCE = {"atol": 2e-4, "rtol": 2e-4}
HOOK = tlp.Steer(torch.linspace(-2, 2, WIDTH)).at("blocks.1.hook_resid_pre", pos=2)


@torch.no_grad()
def compute_logits(model, prompt, hooks=(HOOK,)):
    return model.run_with_hooks(prompt, fwd_hooks=list(hooks))[0].double()


def run_metric(model, metric):
    return tlp.run_variants(model, TEXTS, [[HOOK]], metric=metric)[0]


def test_logit_difference_between_sets_that_differ_by_prompt(family_model):
    correct = [[3, 4], [5], {6, 7, 8}, 9]
    wrong = [10, [11, 3], 12, [13]]

    def as_list(entry):
        return [entry] if isinstance(entry, int) else list(entry)

    last_logits = [compute_logits(family_model, text)[-1] for text in TEXTS]
    expected = [
        row[as_list(a)].mean() - row[as_list(b)].mean() for row, a, b in zip(last_logits, correct, wrong, strict=True)
    ]
    assert_allclose(run_metric(family_model, tlp.LogitDiff(correct, wrong)), expected, **TOLERANCE)


def test_answers_may_be_strings_ids_or_tensors(model):
    the, a = model.to_single_token(" the"), model.to_single_token(" a")
    expected = run_metric(model, tlp.LogitDiff(the, a))
    assert_allclose(run_metric(model, tlp.LogitDiff(" the", [" a"] * 4)), expected)
    assert_allclose(run_metric(model, tlp.LogitDiff(torch.tensor([the] * 4), {" a"})), expected)


def test_probability_mass(model):
    expected = [compute_logits(model, text)[-1].softmax(0)[[3, 4, 5]].sum() for text in TEXTS]
    assert_allclose(run_metric(model, tlp.ProbabilityMass({3, 4, 5})), expected, rtol=1e-3)


def test_log_probability_of_answers_of_several_tokens(model):
    answers = [" quite unlikely words", " the", " zebra", " a table"]
    expected = []
    for text, answer in zip(TEXTS, answers, strict=True):
        tokens = model.to_tokens(text + answer)
        start = model.to_tokens(text).shape[1]
        scores = compute_logits(model, tokens).log_softmax(1)
        expected.append(sum(scores[p - 1, tokens[0, p]] for p in range(start, tokens.shape[1])))
    assert_allclose(run_metric(model, tlp.LogProb(answers)), expected, **TOLERANCE)


@pytest.mark.parametrize(("pos", "index"), [(-1, slice(-1, None)), ("all", slice(1, None))])
def test_kl_from_the_unedited_run(model, pos, index):
    def compute_divergence(text):
        before, after = (compute_logits(model, text, hooks)[index].log_softmax(1) for hooks in ([], [HOOK]))
        return (before.exp() * (before - after)).sum(1).mean()

    assert_allclose(run_metric(model, tlp.KL(pos)), list(map(compute_divergence, TEXTS)), rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("scale", [1e-2, 1, 100])
def test_kl_matches_float64_for_tiny_and_huge_changes_of_a_large_vocabulary(scale):
    unedited, noise = torch.randn(2, 5, 100_000, generator=torch.Generator().manual_seed(0))
    unedited, edited = max(scale, 1) * unedited, unedited + scale * noise
    log_p, log_q = (logits.double().log_softmax(1) for logits in (unedited, edited))
    expected = (log_p.exp() * (log_p - log_q)).sum(1)
    torch.testing.assert_close(tlp.KL().score(edited, np.arange(5), unedited).double(), expected, rtol=1e-3, atol=0)


def test_loss_over_every_position_matches_transformer_lens(model):
    expected = [model.run_with_hooks(text, fwd_hooks=[HOOK], return_type="loss").item() for text in TEXTS]
    assert_allclose(run_metric(model, tlp.Loss(slice(0, None))), expected, **TOLERANCE)


@pytest.mark.parametrize(("family", "dtype"), [("gemma2", torch.float32), ("gpt2", torch.bfloat16)])
def test_loss_from_tiles_of_logits_matches_a_subclass_that_gets_all_logits(
    get_shared_model, family, dtype, monkeypatch
):
    class NanEdit(tlp.Edit):
        def apply(self, x):
            return x * torch.nan

    class DoubledLoss(tlp.Loss):
        def score(self, logits, examples, next_tokens):
            return 2 * torch.nn.functional.cross_entropy(logits, torch.from_numpy(next_tokens), reduction="none")

    monkeypatch.setattr("tl_probing.lens.runner.unembedding._TILE_ROWS", 7)
    monkeypatch.setattr("tl_probing.lens.runner.unembedding._TILE_ELEMENTS", 7 * 130)
    model, site = get_shared_model(family, dtype=dtype), "blocks.1.hook_resid_post"
    variants = [[], [tlp.Steer(torch.arange(32.0)).at(site, pos=slice(1, None))], [NanEdit().at(site, pos=1)]]
    values = tlp.run_variants(model, TEXTS, variants, metric={"tiled": tlp.Loss(), "doubled": DoubledLoss()})
    assert np.isfinite(values["tiled"][:2]).all() and np.isnan(values["tiled"][2]).all()
    np.testing.assert_allclose(2 * values["tiled"], values["doubled"], rtol=1e-5)


def test_accuracy_is_the_fraction_of_correct_greedy_predictions(model):
    ids = model.to_tokens(TEXTS[0])
    for _ in range(4):
        ids = torch.cat([ids, model(ids)[:, -1:].argmax(-1)], dim=1)
    expected = (model(ids)[0, 1:-1].argmax(-1) == ids[0, 2:]).double().mean()
    assert 0 < expected < 1
    assert_allclose(tlp.run_variants(model, ids, [[]], metric=tlp.Accuracy()), [[expected]])


def test_function_receives_all_prompts_in_order_and_right_aligned(model):
    answers = torch.tensor([3, 4, 5, 6])
    expected = [compute_logits(model, text)[-1, answer] for text, answer in zip(TEXTS, answers, strict=True)]
    assert_allclose(run_metric(model, lambda logits: logits[range(4), -1, answers]), expected, **TOLERANCE)
    assert_allclose(
        run_metric(model, lambda logits: logits[range(4), -1, answers].mean()), [np.mean(expected)], **TOLERANCE
    )


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (tlp.LogitDiff([1, 2], [3, 4]), "4 prompt.* but 2 answers"),
        (tlp.ProbabilityMass(" unlikeliest"), "tokens.*LogProb"),
        (tlp.LogitDiff(10**6, 1), "token id below"),
        (tlp.LogitDiff([1, 2, 3, 4], [5, 2, 7, 8]), "Prompt 1 has the same"),
        (tlp.ProbabilityMass([[1], [], [2], [3]]), "empty set"),
        (tlp.LogProb(""), "no tokens"),
        (tlp.LogProb(" word" * 99), "too long"),
        (tlp.Loss(-1), "no next token"),
        (lambda logits: logits[:, -1], "one number for each"),
    ],
)
def test_invalid_metrics_are_rejected(model, metric, message):
    with pytest.raises(ValueError, match=message):
        run_metric(model, metric)
