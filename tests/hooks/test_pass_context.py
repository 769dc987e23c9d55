"""A hook edits the same tokens however the model is called, or raises an error."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tl_probing as tlp
from tests.support.tiny_models import TEXTS, WIDTH, requires_latest_release

SITE = "blocks.1.hook_resid_post"
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
STEER = tlp.Steer(3 * torch.randn(WIDTH, generator=torch.Generator().manual_seed(0)))
TOKENS = torch.randint(1, 200, (2, 7), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
GREEDY = {"max_new_tokens": 5, "do_sample": False}


def find_edited_columns(model, hook, call, attach=tlp.editing):
    """Return, for each pass of `call`, the (row, column) pairs that `hook` changed."""
    activations = []
    record = (hook.name, lambda x, hook: activations.append(x))
    with torch.no_grad(), attach(model, [record, hook, record]):
        call()
    pairs = zip(activations[::2], activations[1::2], strict=True)
    return [(before != after).any(-1).nonzero().tolist() for before, after in pairs]


def attach_plain(model, hooks):
    return model.hooks(fwd_hooks=hooks)


@pytest.fixture
def bridge(model, model_kind):
    if model_kind != "bridge":
        pytest.skip("only a bridge wraps a transformers model")
    return model


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("texts", [["Bees fly.<|end|>", TEXTS[0]], ["Bees<|end|>", "Bees fly.<|end|>"]])
def test_string_that_ends_with_pad_token_keeps_it(model, side, texts, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "padding_side", side)
    lengths = [model.to_tokens(text).shape[1] for text in texts]
    batch_ids = []
    with model.hooks(fwd_hooks=[]), torch.no_grad():
        handle = model.embed.register_forward_pre_hook(lambda _, args: batch_ids.append(args[0]))
        (edited,) = find_edited_columns(model, STEER.at(SITE, pos=-1), lambda: model(texts), attach_plain)
        handle.remove()
    is_left = not batch_ids[0][0, 1]
    assert edited == [[row, (max(lengths) if is_left else length) - 1] for row, length in enumerate(lengths)]


def test_ambiguous_trailing_pad_requires_mask(model):
    tokens = torch.nn.functional.pad(TOKENS * MASK, (0, 1))
    with pytest.raises(ValueError, match="both EOS and padding"):
        model.run_with_hooks(tokens, fwd_hooks=[STEER.at(SITE, pos=-1)])
    with pytest.raises(ValueError, match="both EOS and padding"):
        tlp.extract(model, tokens, SITE)
    edited = find_edited_columns(model, STEER.at(SITE, pos=-1), lambda: model(tokens, attention_mask=tokens.sign()))
    assert edited == [[[0, 6], [1, 3]]]


def test_wrapped_model_call_requires_editing(bridge):
    def call():
        bridge.original_model(TOKENS, attention_mask=MASK)

    assert find_edited_columns(bridge, STEER.at(SITE, pos=-1), call) == [[[0, 6], [1, 3]]]
    with pytest.raises(ValueError, match=r"tlp\.editing"):
        find_edited_columns(bridge, STEER.at(SITE, pos=-1), call, attach_plain)


def test_wrapped_model_call_checks_the_model(bridge, build_model):
    hook = tlp.Ablate(mean=tlp.extract(build_model(seed=1), TEXTS, SITE)[SITE]).at(SITE, pos=-1)
    with pytest.raises(ValueError, match="another model"), tlp.editing(bridge, [hook]):
        bridge.original_model(TOKENS)


@requires_latest_release
def test_wrapped_generate_edits_only_the_prompt(bridge):
    hook = STEER.at(SITE, pos=-1, during="prompt")
    edited = find_edited_columns(bridge, hook, lambda: bridge.original_model.generate(TOKENS[:1], **GREEDY))
    assert edited == [[[0, 6]], [], [], [], []]
    with pytest.raises(ValueError, match="chunked prefill"), tlp.editing(bridge, [hook]):
        bridge.original_model.generate(TOKENS[:1], prefill_chunk_size=3, **GREEDY)


def test_overridden_forward_edits_only_the_prompt(build_model):
    model = build_model()

    class Subclass(type(model)):
        def forward(self, *args, prepend_bos=None, **kwargs):
            return super().forward(*args, **kwargs)

    model.__class__ = Subclass
    hook = STEER.at(SITE, pos=-1, during="prompt")
    options = GREEDY | {"verbose": False, "stop_at_eos": False}
    assert find_edited_columns(model, hook, lambda: model.generate(TOKENS[:1], **options)) == [[[0, 6]], [], [], [], []]


@requires_latest_release
def test_offset_position_ids_do_not_move_the_edit(bridge):
    from transformers import DynamicCache

    positions = torch.arange(10, 17)[None]
    hook = STEER.at(SITE, pos=2)
    assert find_edited_columns(bridge, hook, lambda: bridge(TOKENS[:1], position_ids=positions)) == [[[0, 2]]]
    with pytest.raises(ValueError, match="position_ids do not continue"), tlp.editing(bridge, [hook]):
        bridge(TOKENS[:1], position_ids=positions, past_key_values=DynamicCache())


def test_recomputation_in_backward_raises(model):
    def run_site(x):
        return model.hook_dict[SITE](x * 2).square()

    with pytest.raises(ValueError, match="gradient checkpointing"), tlp.editing(model, [STEER.at(SITE, pos=-1)]):
        checkpoint(run_site, torch.ones(1, 3, WIDTH, requires_grad=True), use_reentrant=False).sum().backward()


def test_nested_model_call_has_a_separate_context(model):
    results = []

    def run_nested(x, hook):
        if x.shape[1] != 3:
            results.append(model(TOKENS[:1, :3]))

    hook = STEER.at(SITE, pos=-1)
    with torch.no_grad(), model.hooks(fwd_hooks=[hook]):
        expected = model(TOKENS[:1, :3])
        with model.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", run_nested)]):
            tlp.generate(model, TOKENS[:1], max_new_tokens=1)
    assert_close(results[0], expected, **TOLERANCE)


def test_attached_hook_counts_examples_in_input_order(model):
    sources = torch.randn(len(TEXTS), WIDTH, generator=torch.Generator().manual_seed(1))
    positions = [1, -1, 4, 2]
    with tlp.editing(model, [tlp.Patch(sources).at(SITE, pos=positions)]):
        assert_close(tlp.extract(model, TEXTS, SITE, pos=positions, batch_tokens=16)[SITE], sources)


@pytest.mark.parametrize("during", [None, "prompt", "both", "new"])
@pytest.mark.parametrize("pos", [-1, "all"])
def test_answer_tokens_are_edited_only_on_request(model, pos, during):
    answer = [7, 8, 9]
    expected = []
    for text in TEXTS:
        prompt = model.to_tokens(text)[0]
        tokens = torch.cat([prompt, torch.tensor(answer)])[None]
        is_edited = torch.zeros(tokens.shape[1], 1)
        is_edited[len(prompt) - 1 if pos == -1 else 1 : len(prompt)] = during != "new"
        is_edited[len(prompt) :] = during in ("both", "new")
        with torch.no_grad():
            logits = model.run_with_hooks(tokens, fwd_hooks=[(SITE, lambda x, hook, m=is_edited: x + m * STEER.vector)])
        expected.append(logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(3), answer].sum().item())
    hook = STEER.at(SITE, pos=pos, during=during)
    metric = tlp.LogProb([answer] * len(TEXTS))
    np.testing.assert_allclose(tlp.run_variants(model, TEXTS, [[hook]], metric=metric)[0], expected, atol=2e-3)
    for attach in (tlp.editing, attach_plain):
        with attach(model, [hook]):
            np.testing.assert_allclose(tlp.run_variants(model, TEXTS, [[]], metric=metric)[0], expected, atol=2e-3)


@pytest.mark.parametrize("convert", [torch.Tensor.bool, torch.Tensor.long, torch.Tensor.numpy, torch.Tensor.tolist])
def test_mask_as_position_selects_its_columns(model, convert):
    left_mask = MASK.flip(1)
    position_mask = torch.tensor([[0, 0, 1, 0, 0, 1, 0], [0, 0, 0, 0, 1, 0, 0]])
    hook = STEER.at(SITE, pos=convert(position_mask))
    edited = find_edited_columns(model, hook, lambda: model(TOKENS, attention_mask=left_mask))
    assert edited == [position_mask.nonzero().tolist()]
    rows = tlp.extract(model, TOKENS, SITE, pos=convert(position_mask), attention_mask=left_mask).rows
    assert rows["position"].tolist() == [2, 5, 1]
    with pytest.raises(ValueError, match="selects padding in example 1"):
        tlp.extract(model, TOKENS, SITE, pos=convert(position_mask), attention_mask=MASK)


@pytest.mark.parametrize("pos", [slice(None), slice(None, 3), slice(0, 3), slice(-40, None), "all", 0, -1])
def test_hooks_and_extraction_select_the_same_tokens(model, pos):
    (edited,) = find_edited_columns(model, STEER.at(SITE, pos=pos), lambda: model(TEXTS[0]))
    assert [column for _, column in edited] == tlp.extract(model, TEXTS[0], SITE, pos=pos).rows["position"].tolist()
