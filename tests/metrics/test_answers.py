import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tl_probing as tlp
from tests.support import chat_templates, tiny_models

TOLERANCE = {"atol": 3e-4, "rtol": 3e-4}
SITE = "blocks.1.hook_resid_pre"
VECTOR = torch.linspace(-2, 2, tiny_models.WIDTH)
PROMPTS = ["Who moved the", "She will book a table for"]
OTHER_PROMPTS = ["Bees fly to a", "The old ferry leaves at"]
CORRECT = [" zebra crossing", " the"]
WRONG = [" a", " quiz"]


@torch.no_grad()
def compute_log_prob(model, prompt, answer, edit=None):
    """Use one forward pass over the whole text. `edit(activation, prompt_length)` writes in place."""
    prompt_ids, ids = model.tokenizer([prompt, prompt + answer], add_special_tokens=False)["input_ids"]
    tokens = torch.tensor([[0, *ids]])
    length = 1 + len(prompt_ids)

    def apply_edit(activation, hook):
        activation = activation.clone()
        edit(activation[0], length)
        return activation

    scores = model.run_with_hooks(tokens, fwd_hooks=[(SITE, apply_edit)] if edit else [])[0].log_softmax(1)
    return float(sum(scores[index - 1, tokens[0, index]] for index in range(length, tokens.shape[1])))


def compute_differences(model, prompts, edits=(None, None)):
    return [
        compute_log_prob(model, prompt, correct, edit) - compute_log_prob(model, prompt, wrong, edit)
        for prompt, correct, wrong, edit in zip(prompts, CORRECT, WRONG, edits, strict=True)
    ]


def steer_last_token(activation, length):
    activation[length - 1] += VECTOR


def run_metric(model, prompts, metric, hooks=()):
    return tlp.run_variants(model, prompts, [list(hooks)], metric=metric)[0]


def add_spaces(prompts):
    return [prompt + " " for prompt in prompts]


def strip_spaces(answers):
    return [answer.lstrip() for answer in answers]


@pytest.mark.parametrize("style", chat_templates.STYLES)
def test_trailing_space_moves_into_the_answer(model_kind, style, tmp_path):
    model = tiny_models.build_tiny_model(model_kind, "gpt2", chat_templates.train_chat_tokenizer(style, tmp_path))
    expected = [compute_log_prob(model, prompt, " the ladder", steer_last_token) for prompt in PROMPTS]
    for pos in (-1, tlp.Span(0)[-1]):
        hooks = [tlp.Steer(VECTOR).at(SITE, pos=pos)]
        assert_allclose(run_metric(model, add_spaces(PROMPTS), tlp.LogProb("the ladder"), hooks), expected, **TOLERANCE)


def test_prompt_keeps_a_character_that_would_merge_with_the_answer(model_kind, tmp_path):
    model = tiny_models.build_tiny_model(
        model_kind, "gpt2", chat_templates.train_chat_tokenizer("byte-level", tmp_path)
    )
    prompt, answer, joined = model.tokenizer(["我", "喜", "我喜"], add_special_tokens=False)["input_ids"]
    assert joined != prompt + answer
    expected = run_metric(model, torch.tensor([[0, *prompt]]), tlp.LogProb([answer]))
    assert_allclose(run_metric(model, "我", tlp.LogProb("喜")), expected, **TOLERANCE)


@pytest.mark.parametrize(("prompt", "answer"), [("It is (", "A"), ("In 17", "32"), ("Who\n", "A"), ("Who", "?")])
def test_answer_without_a_space_is_accepted_where_none_belongs(model, prompt, answer):
    assert_allclose(
        run_metric(model, prompt, tlp.LogProb(answer)), compute_log_prob(model, prompt, answer), **TOLERANCE
    )


@pytest.mark.parametrize(("prompt", "answer"), [("Who moved", "A"), ("Answer:", "A"), ("It is", "4"), ("Who ", " a")])
def test_missing_or_doubled_space_requires_exact(model, prompt, answer):
    with pytest.raises(ValueError, match=f"{answer!r}.*exact=True"):
        run_metric(model, prompt, tlp.LogitDiff(answer, "?"))
    expected = model(model.to_tokens(prompt))[0, -1].log_softmax(0)[model.to_single_token(answer)].item()
    assert_allclose(run_metric(model, prompt, tlp.LogProb(answer, exact=True)), expected, **TOLERANCE)


@pytest.mark.parametrize(("during", "offset"), [("both", -1), ("new", 0)])
def test_explicit_during_edits_the_answer_tokens(model, during, offset):
    def steer_answer(activation, length):
        activation[length + offset :] += VECTOR

    hooks = [tlp.Steer(VECTOR).at(SITE, pos=-1, during=during)]
    expected = [compute_log_prob(model, prompt, CORRECT[0], steer_answer) for prompt in PROMPTS]
    assert_allclose(run_metric(model, PROMPTS, tlp.LogProb(CORRECT[0]), hooks), expected, **TOLERANCE)


def test_logit_diff_averages_alternatives_of_several_tokens(model):
    alternatives = [compute_log_prob(model, PROMPTS[0], answer) for answer in CORRECT]
    first = np.mean(alternatives) - compute_log_prob(model, PROMPTS[0], WRONG[0])
    actual = run_metric(model, PROMPTS, tlp.LogitDiff([CORRECT, CORRECT[1]], WRONG))
    assert_allclose(actual, [first, compute_differences(model, PROMPTS)[1]], **TOLERANCE)


def test_steer_sweep_scores_answers_of_several_tokens(model, tmp_path):
    options = {"metric": tlp.LogitDiff(CORRECT, WRONG), "pos": -1, "strengths": [1], "n_random": 0, "store": tmp_path}
    for _ in ("first run", "resumed"):
        examples = tlp.steer_sweep(model, PROMPTS, {SITE: VECTOR}, target=OTHER_PROMPTS, **options).examples
        assert_allclose(examples["value"], compute_differences(model, PROMPTS, [steer_last_token] * 2), **TOLERANCE)
        assert_allclose(examples["target"], compute_differences(model, OTHER_PROMPTS), **TOLERANCE)


@pytest.mark.parametrize("direction", ["restore", "corrupt"])
def test_patch_sweep_counts_positions_in_both_retokenized_prompts(model, direction):
    def make_patch(prompt):
        source = tiny_models.get_cached_activation(model, prompt, SITE)[-1]
        return lambda activation, length: activation[length - 1].copy_(source)

    sources, targets = (PROMPTS, OTHER_PROMPTS) if direction == "restore" else (OTHER_PROMPTS, PROMPTS)
    prompts = map(add_spaces, (PROMPTS, OTHER_PROMPTS))
    metric = tlp.LogitDiff(*map(strip_spaces, (CORRECT, WRONG)))
    examples = tlp.patch_sweep(model, *prompts, SITE, metric=metric, pos=-1, direction=direction).examples
    assert_allclose(examples["value"], compute_differences(model, targets, map(make_patch, sources)), **TOLERANCE)
    assert_allclose(examples["clean"], compute_differences(model, PROMPTS), **TOLERANCE)
    assert_allclose(examples["corrupt"], compute_differences(model, OTHER_PROMPTS), **TOLERANCE)


def test_amnesic_scores_answers_of_several_tokens(model):
    texts = [f"{index} {word}" for index in range(30) for word in ("fly", "ladder")]
    train, test = (tlp.Examples.from_texts(part, [0, 1] * (len(part) // 2)) for part in (texts, PROMPTS))
    result = tlp.amnesic(model, train, test, [SITE], metric=tlp.LogitDiff(CORRECT, WRONG), n_controls=2)

    def erase_last_token(activation, length):
        activation[length - 1] = result.eraser(SITE)(activation[length - 1])

    assert_allclose(result.examples["intact"], compute_differences(model, PROMPTS), **TOLERANCE)
    assert_allclose(result.examples["erased"], compute_differences(model, PROMPTS, [erase_last_token] * 2), **TOLERANCE)


@pytest.mark.parametrize(
    "metric", [tlp.LogitDiff(5, 6), tlp.LogProb(5), tlp.ProbabilityMass(5), tlp.Loss(), tlp.Accuracy(), tlp.KL()]
)
def test_next_token_metrics_reject_a_bidirectional_model(model, monkeypatch, metric):
    monkeypatch.setattr(model.cfg, "attention_dir", "bidirectional")
    data = tlp.Examples.from_texts(PROMPTS, [0, 1])
    with pytest.raises(ValueError, match="bidirectional"):
        run_metric(model, PROMPTS, metric)
    with pytest.raises(ValueError, match="bidirectional"):
        tlp.amnesic(model, data, data, [SITE], metric=metric)


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (torch.tensor([0, 5]), "vector of ids that starts with BOS"),
        ([[0, 5], [0, 6]], "alternatives that starts with BOS"),
        (torch.tensor([[4, 5], [6, 7]]), "without BOS"),
    ],
)
def test_ambiguous_answer_ids_are_rejected(model, answers, message):
    with pytest.raises(ValueError, match=message):
        run_metric(model, PROMPTS, tlp.LogitDiff(answers, 9))


def test_id_arrays_in_a_list_are_alternatives(model):
    prompts = ["Bees fly", "Who moved"]
    correct = [[1, 2, 3], [4, 5]]
    expected = tlp.run_variants(model, prompts, [[]], metric=tlp.LogitDiff(correct, 9))
    actual = tlp.run_variants(model, prompts, [[]], metric=tlp.LogitDiff([np.array(ids) for ids in correct], 9))
    np.testing.assert_array_equal(actual, expected)
