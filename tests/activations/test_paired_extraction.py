import pytest
import torch
from pandas.testing import assert_frame_equal

import tl_probing as tlp
from tests.support.chat_templates import make_chat
from tests.support.pass_observer import count_tokens, record_passes
from tests.support.tiny_models import RESID, TEXTS, WIDTH
from tl_probing.activations.paired_extraction import extract_pairs

STATEMENTS, NEGATIONS = ([f"{text} {text} {ending}" for text in TEXTS] for ending in ("yes", "not at all"))
COLUMNS = {"labels": [0, 1, 0, 1], "groups": ["a", "a", "b", "c"]}


def check_against_separate_calls(model, first, second, pos, columns):
    expected = tlp.extract(model, first, RESID, pos=pos, **columns), tlp.extract(model, second, RESID, pos=pos)
    for actual, reference in zip(extract_pairs(model, first, second, RESID, pos=pos, **columns), expected, strict=True):
        assert_frame_equal(actual.rows, reference.rows)
        assert actual.texts == reference.texts
        assert actual.provenance | {"optimizations": None} == reference.provenance | {"optimizations": None}
        torch.testing.assert_close(actual.tensors, reference.tensors, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pos", [None, -2, [1, 2, 3, 4]])
def test_pairs_equal_separate_extractions(model, pos):
    check_against_separate_calls(model, STATEMENTS, NEGATIONS, pos, COLUMNS)


@pytest.mark.parametrize("last_replies", [["no"], []], ids=["equal default positions", "mixed default positions"])
def test_chats_equal_separate_extractions(model, last_replies, monkeypatch):
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    monkeypatch.setattr(model.tokenizer, "chat_template", template)
    first = [make_chat(text, "yes") for text in TEXTS]
    second = [*(make_chat(text, "no") for text in TEXTS[:-1]), make_chat(TEXTS[-1], *last_replies)]
    check_against_separate_calls(model, first, second, None, COLUMNS)


def test_per_example_hook_applies_to_each_side(model):
    vectors = torch.randn(len(TEXTS), WIDTH, generator=torch.Generator().manual_seed(0))
    with tlp.editing(model, [tlp.Steer(vectors).at("blocks.0.hook_resid_pre", pos=-1)]):
        check_against_separate_calls(model, STATEMENTS, NEGATIONS, None, {})


def test_prefix_of_a_pair_runs_once(model):
    extract_pairs(model, STATEMENTS, NEGATIONS, RESID)
    with record_passes(model) as passes:
        extract_pairs(model, STATEMENTS, NEGATIONS, RESID)
    prompts = [model.to_tokens(text)[0].tolist() for text in STATEMENTS + NEGATIONS]
    distinct_count = len({tuple(prompt[: stop + 1]) for prompt in prompts for stop in range(len(prompt))})
    assert count_tokens(passes) < 1.1 * distinct_count
