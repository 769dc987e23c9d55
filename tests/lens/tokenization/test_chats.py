import datetime
import json
from unittest.mock import Mock

import datasets
import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tests.support import tiny_models
from tests.support.chat_templates import TEMPLATES, make_chat
from tl_probing.activations.extract import extract_like
from tl_probing.activations.reextraction import reextract
from tl_probing.data.chats import Chat
from tl_probing.lens.positions.selectors import Role, Span, Substring, Turn
from tl_probing.lens.tokenization.tokens import encode_prompts, tokenize

pytestmark = pytest.mark.model

SITE = "blocks.1.hook_resid_post"
CHATS = [make_chat("Who moved the ladder?", "Bees fly.", "Why?"), make_chat("Bees fly.", "No", system="Be old")]
VECTOR = torch.randn(tiny_models.WIDTH, generator=torch.Generator().manual_seed(0)) * 3


def encode_chat(model, messages, **options):
    options = options or {"add_generation_prompt": messages[-1]["role"] != "assistant"}
    text = model.tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return model.tokenizer.encode(text, add_special_tokens=False)


def find_reply_positions(model, messages):
    """Return the positions between each ChatML assistant header and its end-of-turn token."""
    ids = encode_chat(model, messages)
    header = model.tokenizer.encode("<|start|>assistant\n", add_special_tokens=False)
    starts = [end for end in range(len(header), len(ids)) if ids[end - len(header) : end] == header]
    return [position for start in starts for position in range(start, ids.index(2, start))]


def run_steered(model, ids, positions):
    def add_vector(x, hook):
        x[:, positions] += VECTOR
        return x

    with torch.no_grad():
        return model.run_with_hooks(torch.tensor([ids]), fwd_hooks=[(SITE, add_vector)])[0]


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual).float(), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("template", TEMPLATES)
def test_chat_tokens_equal_template_tokens(make_chat_model, template):
    model = make_chat_model(template)
    tokens, acts = tokenize(model, CHATS), tlp.extract(model, CHATS, SITE, pos=-1)
    for example, messages in enumerate(CHATS):
        ids = encode_chat(model, messages)
        assert tokens[example][tokens.attention_mask[example] == 1].tolist() == ids
        assert_close(acts[SITE][example], tiny_models.get_cached_activation(model, torch.tensor([ids]), SITE)[-1])
        assert acts.texts[example] == model.tokenizer.decode(ids)
    assert acts.rows["text"].tolist() == acts.texts


@pytest.mark.parametrize("template", ["chatml", "bos, trimmed"])
def test_prepend_bos_gives_a_chat_exactly_one_bos(make_chat_model, template):
    model = make_chat_model(template)
    expected = [0, *(token for token in encode_chat(model, CHATS[0]) if token != 0)]
    assert tokenize(model, CHATS[0], prepend_bos=True)[0].tolist() == expected


def test_template_date_is_fixed_unless_passed(make_chat_model):
    clock = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}"
    model = make_chat_model(
        "\n{% if date_string is defined %}{{ date_string }}{% else %}" + clock + "{% endif %}|" + TEMPLATES["chatml"]
    )
    chats = [CHATS[0], Chat(CHATS[0], date=datetime.date(2001, 2, 3)), Chat(CHATS[0], date_string="Monday")]
    dates = [text.partition("|")[0] for text in tlp.extract(model, chats, SITE).texts]
    assert dates == ["\n26 Jul 2024", "\n03 Feb 2001", "\nMonday"]


@pytest.mark.parametrize("convert", [lambda model, chats: chats, tokenize], ids=["chats", "tokens"])
def test_next_token_metrics_continue_a_prefill_and_loss_does_not(make_chat_model, convert):
    model, messages = make_chat_model(), make_chat("Who?", "(")
    open_logits = run_steered(model, encode_chat(model, messages, continue_final_message=True), [])[-1]
    closed_ids = encode_chat(model, messages)
    closed_logits = run_steered(model, closed_ids, [])
    a, b = model.tokenizer.convert_tokens_to_ids(["A", "B"])
    loss = torch.nn.functional.cross_entropy(closed_logits[:-1], torch.tensor(closed_ids[1:]))
    for prompt, metric, expected in [
        (messages, tlp.LogitDiff("A", "B"), open_logits[a] - open_logits[b]),
        (messages, tlp.LogProb("A"), open_logits.log_softmax(0)[a]),
        (messages, lambda logits: logits[:, -1, a], open_logits[a]),
        (messages, tlp.Loss(), loss),
        (Chat(messages, continue_final_message=False), tlp.LogProb(a), closed_logits[-1].log_softmax(0)[a]),
    ]:
        assert_close(tlp.run_variants(model, convert(model, [prompt]), [[]], metric=metric)[0, 0], expected)


def test_default_position_is_the_last_content_token_of_a_reply(make_chat_model):
    model, other = make_chat_model(), make_chat("Hi", "Bees fly.")
    last = [
        len(encode_chat(model, CHATS[0])) - 1,
        find_reply_positions(model, CHATS[1])[-1],
        model.to_tokens("Hi").shape[1] - 1,
    ]
    assert tlp.extract(model, [*CHATS, "Hi"], SITE).rows["position"].tolist() == last
    first, second = (
        tiny_models.get_cached_activation(model, torch.tensor([encode_chat(model, messages)]), SITE)[
            find_reply_positions(model, messages)[-1]
        ]
        for messages in (CHATS[1], other)
    )
    assert_close(tlp.mean_difference([CHATS[1]], [other], model=model, sites=SITE)[SITE].vector, first - second)


def test_default_pooling_excludes_template_tokens(make_chat_model):
    model, messages = make_chat_model("default system prompt"), make_chat("Who", "No")
    acts = tlp.extract(model, messages, SITE, pool="mean")
    ids, positions = encode_chat(model, messages), list(map(int, acts.rows["pooled_positions"][0].split()))
    assert model.tokenizer.decode([ids[position] for position in positions]) == "WhoNo"
    assert_close(acts[SITE][0], tiny_models.get_cached_activation(model, torch.tensor([ids]), SITE)[positions].mean(0))


def test_new_chats_are_extracted_at_the_recorded_default(make_chat_model):
    model = make_chat_model()
    provenance = tlp.extract(model, [*CHATS, "Hi"], SITE, prepend_bos=False)[SITE].provenance
    assert (
        extract_like(model, [CHATS[1]], provenance).rows["position"].tolist()
        == find_reply_positions(model, CHATS[1])[-1:]
    )


def test_saved_chat_rows_with_an_added_bos_keep_their_meaning(make_chat_model):
    model = make_chat_model()
    provenance = tlp.extract(model, CHATS, SITE, pos=-1)[SITE].provenance
    # What release 0.1.0 recorded for chats with the default arguments.
    saved = {"unit": "text", "pos": "-1", "rule": -1, "bos": True, "truncate": False}
    provenance["extraction"] = saved | dict.fromkeys(("pool", "heads", "prepend_bos"))
    expected = tiny_models.get_cached_activation(model, torch.tensor([[0, *encode_chat(model, CHATS[1])]]), SITE)[-1]
    assert_close(extract_like(model, [CHATS[1]], provenance)[SITE][0], expected)


def test_template_receives_options_and_normalized_messages(make_chat_model):
    model = make_chat_model("{{ greeting }}" + TEMPLATES["chatml"])
    messages = [{"role": "User ", "content": [{"type": "text", "text": "Bees "}, {"type": "text", "text": "fly."}]}]
    acts = tlp.extract(model, Chat(messages, greeting="Hi", add_generation_prompt=False), SITE)
    assert acts.texts == ["Hi<|start|>user\nBees fly.<|stop|>\n"]


def test_frames_datasets_and_tokens_of_chats_give_the_same_rows(make_chat_model):
    model, columns = make_chat_model(), {"messages": CHATS, "label": [0, 1]}
    expected = torch.cat(
        [
            tiny_models.get_cached_activation(model, torch.tensor([encode_chat(model, messages)]), SITE)[
                find_reply_positions(model, messages)
            ]
            for messages in CHATS
        ]
    )
    for data in (CHATS, pd.DataFrame(columns), datasets.Dataset.from_dict(columns), tokenize(model, CHATS)):
        assert_close(tlp.extract(model, data, SITE, pos=Role("assistant"))[SITE], expected)


@pytest.mark.parametrize("side", ["right", "left"])
def test_selector_applies_in_a_direct_padded_call(make_chat_model, monkeypatch, side):
    model = make_chat_model()
    monkeypatch.setattr(model.tokenizer, "padding_side", side)
    tokens, hooks = tokenize(model, CHATS), [tlp.Steer(VECTOR).at(SITE, pos=Role("assistant"))]
    for order, batch in (([0, 1], tokens), ([1, 0], tokens[[1, 0]].clone()), ([1], tokens[1:].to("cpu"))):
        logits = model.run_with_hooks(batch, fwd_hooks=hooks)
        for row, messages in zip(logits, (CHATS[example] for example in order), strict=True):
            ids = encode_chat(model, messages)
            assert_close(row[: len(ids)], run_steered(model, ids, find_reply_positions(model, messages)))


def test_role_rejects_tokens_without_matching_messages(make_chat_model):
    model, hooks = make_chat_model(), [tlp.Steer(VECTOR).at(SITE, pos=Role("user"))]
    overwritten = tokenize(model, CHATS)
    overwritten[1, 5] += 1
    for tokens in (torch.tensor([encode_chat(model, CHATS[0])]), tokenize(model, CHATS)[:, 2:], overwritten):
        with pytest.raises(ValueError, match=r"not a chat.*tlp\.tokenize"):
            model.run_with_hooks(tokens, fwd_hooks=hooks)


def test_hook_rejects_example_without_selected_tokens(make_chat_model):
    model = make_chat_model()
    with pytest.raises(ValueError, match=r"Role\('system'\) selects no token of example 0"):
        model.run_with_hooks(tokenize(model, CHATS), fwd_hooks=[tlp.Steer(VECTOR).at(SITE, pos=Role("system"))])


def test_attached_hook_resolves_turn_during_extraction(make_chat_model):
    model = make_chat_model()
    unedited = tlp.extract(model, CHATS, SITE, pos=Turn(1))[SITE]
    with tlp.editing(model, [tlp.Steer(VECTOR).at("blocks.1.hook_mlp_out", pos=Turn(1))]):
        assert_close(tlp.extract(model, CHATS, SITE, pos=Turn(1))[SITE], unedited + VECTOR)


def test_sweeps_and_their_metrics_take_chats_and_selectors(make_chat_model):
    model, metric = make_chat_model(), tlp.Loss(pos=Role("assistant").shift(-1))
    sweep = tlp.steer_sweep(model, CHATS, {SITE: VECTOR}, metric=metric, strengths=[1], pos=Role("assistant"))
    expected = []
    for messages in CHATS:
        ids, positions = encode_chat(model, messages), torch.tensor(find_reply_positions(model, messages))
        expected.append(
            torch.nn.functional.cross_entropy(
                run_steered(model, ids, positions)[positions - 1], torch.tensor(ids)[positions]
            )
        )
    assert_close(sweep.examples.query("condition == 'real'")["value"].tolist(), torch.stack(expected))


def test_patching_every_differing_token_of_the_embeddings_restores_all(make_chat_model):
    clean, corrupt = ([make_chat(f"Is it {word}?"), make_chat("Hi", "Yes", f"Was it {word}?")] for word in "ae")
    pos, metric = Span(-2, -1, within=Turn(-1)), tlp.LogitDiff(10, 20)
    sweep = tlp.patch_sweep(make_chat_model(), clean, corrupt, "blocks.0.hook_resid_pre", metric=metric, pos=pos)
    assert sweep.table["effect"].tolist() == pytest.approx([1], abs=1e-3)


def test_saved_probe_applies_its_selector_to_new_chats(make_chat_model, tmp_path):
    model, pos = make_chat_model(), Role("user", turn=slice(-1, None))[-1]
    chats = [make_chat(f"{number} {word}") for number in range(20) for word in ("fly", "ladder")]
    acts = tlp.extract(model, chats, SITE, pos=pos, labels=["fly", "ladder"] * 20)
    json.dumps(acts.provenance)
    tlp.probe_sweep(acts).save(tmp_path / "sweep")
    predicted = tlp.load(tmp_path / "sweep").predict(model, [make_chat("Hi", "No", "3 ladder", "Yes"), chats[0]])
    assert predicted["predicted"].tolist() == ["ladder", "fly"]


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("pos", [Role("assistant"), Substring("fly")], ids=repr)
def test_generation_continues_a_chat_and_a_role_covers_the_reply(make_chat_model, pos, cache):
    model, expected = make_chat_model(), []
    for messages, ending in zip(CHATS, ("add_generation_prompt", "continue_final_message"), strict=True):
        ids = encode_chat(model, messages, **{ending: True})
        positions = tlp.extract(model, messages, SITE, pos=pos).rows["position"].tolist()
        length = len(ids)
        for _ in range(4):
            new_positions = list(range(length, len(ids))) if isinstance(pos, Role) else []
            ids.append(int(run_steered(model, ids, positions + new_positions)[-1].argmax()))
        expected.append(model.tokenizer.decode(ids[length:], clean_up_tokenization_spaces=False))
    options = {"max_new_tokens": 4, "stop_at_eos": False, "use_past_kv_cache": cache}
    assert tlp.generate(model, CHATS, [tlp.Steer(VECTOR).at(SITE, pos=pos)], **options) == expected


def test_selector_applies_in_model_generate(make_chat_model):
    # Rotary, because release 2 loses learned positions when the pad id is 0.
    model = make_chat_model(family="llama")
    ids, positions = encode_chat(model, CHATS[0]), find_reply_positions(model, CHATS[0])
    for _ in range(3):
        ids.append(int(run_steered(model, ids, positions)[-1].argmax()))
    options = {"do_sample": False, "stop_at_eos": False, "use_past_kv_cache": False, "verbose": False}
    with model.hooks([tlp.Steer(VECTOR).at(SITE, pos=Turn(1))]):
        assert model.generate(tokenize(model, CHATS[0]), max_new_tokens=3, **options)[0].tolist() == ids


def test_generation_stops_at_end_of_turn_token(make_chat_model):
    model = make_chat_model()
    toward_stop = 100 * (model.W_U[:, 2] - model.W_U.mean(1)).detach() / model.W_U[:, 2].norm().item()
    hooks = [tlp.Steer(toward_stop).at("blocks.2.hook_resid_post", pos=-1)]
    assert tlp.generate(model, make_chat("Hi"), hooks, max_new_tokens=2, stop_at_eos=False) == ["<|stop|>" * 2]
    assert tlp.generate(model, make_chat("Hi"), hooks, max_new_tokens=2) == [""]


@pytest.mark.parametrize(
    ("template", "data", "message"),
    [
        (None, CHATS, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", CHATS, "rejects example 0: Roles must alternate"),
        ("system in the first turn", [{"role": "human", "content": "Hi"}], "omits message 0.*'human'"),
        ("chatml", ["Hi", [{"from": "human", "value": "Hi"}]], "Example 1: Message 0 needs.*from, value"),
        ("chatml", [{"role": "user", "content": [{"type": "image"}]}], "must be text"),
        ("chatml", {"role": "user", "content": "Hi"}, "list of messages"),
        ("chatml", [CHATS[0], make_chat("fly " * 100)], "Example 1 .*too long"),
    ],
    ids=range(7),
)
def test_invalid_or_incompletely_rendered_chat_is_rejected(make_chat_model, template, data, message):
    with pytest.raises(ValueError, match=message):
        tlp.extract(make_chat_model(template), data, SITE)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("pool", [None, "mean"])
def test_baselines_read_the_same_rows_of_chats(make_chat_model, template, pool):
    model = make_chat_model(template)
    acts = tlp.extract(model, CHATS, SITE, pos=Role("user"), pool=pool)
    assert_close(reextract(model, acts, [SITE])[SITE], acts[SITE].as_subclass(torch.Tensor))


@pytest.mark.parametrize("template", ["chatml", "bos, trimmed"])
def test_long_chat_is_rendered_twice_and_tokenized_once(make_chat_model, monkeypatch, template):
    model = make_chat_model(template)
    contents = [f" {index}^" for index in range(6)]
    render = Mock(wraps=model.tokenizer.apply_chat_template)
    monkeypatch.setattr(model.tokenizer, "apply_chat_template", render)
    (text,) = encode_prompts(model, make_chat(*contents)).tokenized_texts
    assert render.call_count == 2
    monkeypatch.setattr(type(model.tokenizer), "__call__", Mock(side_effect=AssertionError))
    for index, content in enumerate(contents):
        selected_ids = [text.ids[position] for position in tlp.Turn(index).positions(text)]
        assert model.tokenizer.decode(selected_ids) == (content if template == "chatml" else content.strip())
