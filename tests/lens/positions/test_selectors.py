import json

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tl_probing as tlp
from tests.support import tiny_models
from tests.support.chat_templates import STYLES, TEMPLATES, make_chat
from tl_probing.lens.positions.selectors import (
    Role,
    Selector,
    Span,
    Substring,
    Turn,
    deserialize_position,
    serialize_selector,
)
from tl_probing.lens.tokenization.tokens import encode_prompts

pytestmark = pytest.mark.model

SITE = "blocks.1.hook_resid_post"
# Each character is one token, so the decoded selection identifies the tokens.
DIGITS = make_chat("1^2^3", "4^5", "6", "7^8", system="0")


def decode_selection(model, prompt, pos, **options):
    tokens = encode_prompts(model, prompt, **options)
    return model.tokenizer.decode([tokens.ids[0][position] for position in tokens.select(pos).position])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(["Bees fly.", "user", " the ferry\n", "猫", "a<|stop|>"]), min_size=1, max_size=3))
def test_turn_selects_its_message_for_any_contents(make_chat_model, template, style, contents):
    model = make_chat_model(template, style)
    tokens = encode_prompts(model, make_chat(*contents))
    turns = [tokens.select(Turn(index)).position.tolist() for index in range(len(contents))]
    for index, (content, turn) in enumerate(zip(contents, turns, strict=True)):
        assert model.tokenizer.decode([tokens.ids[0][position] for position in turn]).strip() == content.strip()
        # After this message is replaced, the first changed token is in this turn, or is the space before it.
        other_ids = encode_prompts(model, make_chat(*contents[:index], "^", *contents[index + 1 :])).ids[0]
        first_change = next(
            position for position, (a, b) in enumerate(zip(other_ids, tokens.ids[0], strict=False)) if a != b
        )
        assert first_change in (turn[0], turn[0] - 1)


CASES = {
    "1^2^36": Role("user"),
    "7^8": Role("assistant", turn=-1),
    "8": Role("assistant")[-1],
    "36": Role("user").each(-1),
    "0": Turn(0),
    "67^8": Turn(slice(-2, None)),
    "^^^^": Substring("^"),
    "2": Substring("^", occurrence=1).shift(-1),
    "^": Substring("^", within=Turn(2)),
    "47": Span(0, 1, within=Role("assistant")),
    "2^3": Span(-3, within=Turn(1)),
    "06": Turn(3) | Role("system"),
    "^^": Role("user") & Substring("^"),
    "4578": Role("assistant") - Substring("^"),
    "1^": Turn(1)[:2],
    "": Turn(5) | Turn(-6) | Turn(3)[1] | Substring("user") | Turn(0).shift(-99),
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_selector_and_deserialized_copy_select_expected_text(make_chat_model, template):
    model = make_chat_model(template)
    for text, pos in CASES.items():
        restored = deserialize_position(json.loads(json.dumps(serialize_selector(pos))))
        assert (
            decode_selection(model, DIGITS, pos).strip() == decode_selection(model, DIGITS, restored).strip() == text
        ), pos
        assert repr(restored) == repr(pos)


def test_default_system_prompt_is_not_a_message(make_chat_model):
    model = make_chat_model("default system prompt")
    assert decode_selection(model, make_chat("1"), Turn(0)) == "1"
    assert decode_selection(model, make_chat("1"), Role("system") | Substring("Bees")) == ""


def test_span_indexes_untrimmed_content(make_chat_model):
    assert decode_selection(make_chat_model("bos, trimmed"), make_chat("  1^2 "), Span(4, 6, within=Turn(0))) == "2"


def test_turn_includes_inner_and_trailing_spaces(make_chat_model):
    assert decode_selection(make_chat_model(), make_chat("1   ^ "), Turn(0)) == "1   ^ "


@pytest.mark.parametrize(
    ("expression", "content", "expected"),
    [
        ("m.content.split('^')[-1]", "1^1", "1"),
        ("m.content.replace('^', '-')", "1^2", "1-2"),
        ("('[long]' if m.content | length > 5 else '[short]') + m.content", "1^2", "1^2"),
        ("m.content.replace(' ', '') if '^' in m.content else '^' + m.content", "1 ^ 2", "1^2"),
    ],
)
def test_turn_finds_content_that_the_template_rewrites(make_chat_model, expression, content, expected):
    assert (
        decode_selection(
            make_chat_model(TEMPLATES["chatml"].replace("m.content", expression)), make_chat(content), Turn(0)
        )
        == expected
    )


@pytest.mark.parametrize("style", STYLES)
def test_substring_applies_to_strings_and_tensors_in_direct_calls(make_styled_model, style):
    model, texts = make_styled_model(style), ["The 猫 and the 猫.", "猫"]
    hooks = [tlp.Ablate().at(SITE, pos=Substring("猫", occurrence=-1))]
    ids = model.to_tokens(texts)
    for model_input in (texts, ids):
        with model.hooks(hooks):
            zeroed = ~model.run_with_cache(model_input, names_filter=lambda name: name == SITE)[1][SITE].any(-1)
        assert [model.tokenizer.decode(row[row_mask]) for row, row_mask in zip(ids, zeroed, strict=True)] == ["猫"] * 2


def test_noncanonical_tokens_are_aligned(make_styled_model):
    model = make_styled_model("byte-level")
    ids = [0, *(token for letter in "the 猫 the" for token in model.tokenizer.encode(letter, add_special_tokens=False))]
    tokens = encode_prompts(model, torch.tensor(ids))
    assert tokens.select(Substring("猫")).position.tolist() == [5, 6, 7]
    assert tokens.select(Substring("he")).position.tolist() == [2, 3, 10, 11]


def test_row_unit_depends_only_on_the_selector(make_styled_model):
    model, spans = make_styled_model("byte-level"), [Span(0, 1), Span(2, 3)]
    units = [
        tlp.extract(model, ["1^2", "3^4"], SITE, pos=pos).provenance["extraction"]["unit"]
        for pos in (Substring("^"), Substring("^")[0], spans)
    ]
    assert units == ["token", "text", "text"]
    assert tlp.extract(model, ["1^2", "3^4"], SITE, pos=spans).rows["position"].tolist() == [1, 3]


def test_selection_excludes_truncated_tokens_and_bos(make_styled_model):
    model = make_styled_model("byte-level")
    assert decode_selection(model, "^" * 200, Substring("^"), truncate=True) == "^" * (tiny_models.CONTEXT_LENGTH - 1)
    assert decode_selection(model, "<|end|>1", Span(0)) == "1"


@pytest.mark.parametrize(
    ("expression", "prompt", "pos", "message"),
    [
        ("m.content", "text", Role("user"), "example 0: it is not a chat"),
        ("m.content", "text", Span(2, 9), "only 4 characters"),
        ("m.content", make_chat("text"), Span(0, 2), "within=Turn"),
        ("m.content", make_chat("text"), Substring("Text"), "selects no token of example 0"),
        ("m.content * 2", make_chat("text"), Turn(0), "repeats"),
        ("m.content.replace('x', 'yy')", make_chat("text"), Span(0, 2, within=Turn(0)), "rewrites"),
    ],
)
def test_unresolvable_selector_is_rejected(make_chat_model, expression, prompt, pos, message):
    with pytest.raises(ValueError, match=message):
        tlp.extract(make_chat_model(TEMPLATES["chatml"].replace("m.content", expression)), prompt, SITE, pos=pos)


def test_constructor_rejects_invalid_argument():
    for make_selector in (
        lambda: Substring(""),
        lambda: Turn("last"),
        lambda: Span(0, within=Turn(0)[0]),
        lambda: Turn(0) | 1,
    ):
        with pytest.raises(TypeError):
            make_selector()


class Capitalized(tlp.Selector, tag="test capitalized"):
    def __init__(self, skipped):
        self.skipped = skipped

    def find_tokens(self, text):
        words = [text.text[start:end].strip() for start, end in text.spans]
        return [0, *(index for index, word in enumerate(words) if word.istitle() and word not in self.skipped)]


def test_user_selector_is_saved_and_never_selects_bos(model):
    selector = deserialize_position(json.loads(json.dumps(serialize_selector(Capitalized(["B"])[-2:]))))
    rows = tlp.extract(model, "A x B y I z", "hook_embed", pos=selector).rows
    assert rows["text"].str.strip().tolist() == ["A", "I"]


def test_selector_without_tag_has_no_rule():
    class Untagged(Selector):
        def find_tokens(self, text):
            return [1]

    assert serialize_selector(Untagged() | Substring("a")) is None


def test_saved_selector_with_unknown_key_is_rejected():
    with pytest.raises(ValueError, match="must have the keys"):
        deserialize_position({"selector": "Role", "name": "user", "message": -1})
