import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import tl_probing as tlp
from tests.support.tiny_models import HEAD_COUNT, TEXTS, WIDTH, get_cached_activation

SITE, HEAD_SITE = "blocks.1.hook_resid_post", "blocks.1.attn.hook_z"
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}
VECTOR = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
TOKENS = torch.randint(1, 200, (3, 7), generator=torch.Generator().manual_seed(0))


def make_reference_hook(site, index, transform):
    def hook(x, hook):
        x = x.clone()
        x[index] = transform(x[index])
        return x

    return site, hook


def compute_logits(model, prompts, *hooks, **options):
    with torch.no_grad():
        return model.run_with_hooks(prompts, fwd_hooks=list(hooks), **options)


@pytest.mark.parametrize("pos", [0, 2, -1, slice(0, None), slice(1, None), slice(2, 5)])
def test_steering_equals_a_hand_written_hook(family_model, pos):
    actual = compute_logits(family_model, TOKENS, tlp.Steer(VECTOR, strength=2.0).at(SITE, pos=pos))
    assert_close(
        actual,
        compute_logits(family_model, TOKENS, make_reference_hook(SITE, (slice(None), pos), lambda x: x + 2 * VECTOR)),
    )
    assert not torch.allclose(actual, compute_logits(family_model, TOKENS))


@given(
    pos=st.sampled_from([0, 1, -1, -2, "all", slice(1, 3), slice(-2, None)]),
    side=st.sampled_from(["left", "right"]),
    site=st.sampled_from([SITE, "hook_embed"]),
    masked=st.booleans(),
)
def test_padded_batch_matches_individual_prompts(model, pos, side, site, masked):
    hook = tlp.Steer(VECTOR).at(site, pos=pos)
    tokens = model.to_tokens(TEXTS, padding_side=side)
    lengths = torch.tensor([model.to_tokens(text).shape[1] for text in TEXTS])
    is_token = torch.arange(tokens.shape[1]) < lengths[:, None]
    is_token = is_token.flip(1) if side == "left" else is_token
    options = {"attention_mask": is_token.long()} if masked or side == "left" else {}
    expected = torch.cat([compute_logits(model, text, hook)[0] for text in TEXTS])
    assert_close(compute_logits(model, tokens, hook, **options)[is_token], expected, **TOLERANCE)
    if side == "right":
        assert_close(compute_logits(model, TEXTS, hook)[is_token], expected, **TOLERANCE)


def test_pos_all_excludes_bos(model):
    actual = compute_logits(model, TEXTS[0], tlp.Ablate().at(SITE, pos="all"))
    assert_close(
        actual,
        compute_logits(model, TEXTS[0], make_reference_hook(SITE, (slice(None), slice(1, None)), torch.zeros_like)),
    )


def test_positions_can_differ_by_example(model):
    actual = compute_logits(model, TOKENS, tlp.Ablate().at(SITE, pos=[1, -1, [2, 4]]))
    assert_close(
        actual, compute_logits(model, TOKENS, make_reference_hook(SITE, ([0, 1, 2, 2], [1, 6, 2, 4]), torch.zeros_like))
    )


def test_only_selected_heads_are_edited(model):
    d_head = WIDTH // HEAD_COUNT
    index = (slice(None), -1, [1, 3])
    per_head = VECTOR.view(HEAD_COUNT, d_head)
    for edit, transform in [
        (tlp.Ablate(), torch.zeros_like),
        (tlp.Steer(VECTOR[:d_head]), lambda x: x + VECTOR[:d_head]),
        (tlp.Steer(per_head), lambda x: x + per_head[[1, 3]]),
        (tlp.Steer(per_head[[1, 3]]), lambda x: x + per_head[[1, 3]]),
    ]:
        actual = compute_logits(model, TOKENS, edit.at(HEAD_SITE, pos=-1, heads=[1, 3]))
        assert_close(actual, compute_logits(model, TOKENS, make_reference_hook(HEAD_SITE, index, transform)))


def test_attention_patterns_are_edited_by_query_position(model):
    site = "blocks.1.attn.hook_pattern"
    actual = compute_logits(model, TOKENS, tlp.Ablate().at(site, pos=3, heads=2))
    assert_close(
        actual, compute_logits(model, TOKENS, make_reference_hook(site, (slice(None), 2, 3), torch.zeros_like))
    )


@pytest.mark.parametrize("site", [SITE, HEAD_SITE])
def test_every_form_of_patch_source_writes_the_same_values(model, site):
    other = TOKENS.flip(0)
    source = torch.stack([get_cached_activation(model, row[None], site) for row in other])
    expected = compute_logits(
        model, TOKENS, make_reference_hook(site, (slice(None), slice(2, 4)), lambda x: source[:, 2:4])
    )
    rows = tlp.extract(model, other, site, pos=slice(2, 4))[site]
    for form in (source, source[:, 2:4], rows):
        assert_close(compute_logits(model, TOKENS, tlp.Patch(form).at(site, pos=slice(2, 4))), expected, **TOLERANCE)
    expected = compute_logits(model, TOKENS, make_reference_hook(site, (slice(None), -1), lambda x: source[:, -1]))
    for form in (source, source[:, -1], tlp.extract(model, other, site)[site]):
        assert_close(compute_logits(model, TOKENS, tlp.Patch(form).at(site, pos=-1)), expected, **TOLERANCE)


def test_mean_ablation_writes_the_reference_mean(model):
    reference = tlp.extract(model, TEXTS, SITE, pos="all")[SITE]
    actual = compute_logits(model, TOKENS, tlp.Ablate(mean=reference).at(SITE, pos=3))
    assert_close(
        actual,
        compute_logits(model, TOKENS, make_reference_hook(SITE, (slice(None), 3), lambda x: reference.mean(0))),
        **TOLERANCE,
    )


def test_edit_hooks_and_hand_written_hooks_run_in_order(model):
    double = (SITE, lambda x, hook: 2 * x)
    with model.hooks(fwd_hooks=[tlp.Steer(VECTOR).at(SITE, pos=slice(0, None)), double]):
        actual = model(TOKENS)
    assert_close(actual, compute_logits(model, TOKENS, (SITE, lambda x, hook: 2 * (x + VECTOR))))


def test_gradients_reach_the_edit_and_earlier_weights(build_model):
    model, gradients = build_model(), []
    for make_hook in (
        lambda vector: tlp.Steer(vector).at(SITE, pos=-1),
        lambda vector: make_reference_hook(SITE, (slice(None), -1), lambda x: x + vector),
    ):
        vector = VECTOR.clone().requires_grad_()
        loss = model.run_with_hooks(TOKENS, fwd_hooks=[make_hook(vector)]).square().mean()
        gradients.append(torch.autograd.grad(loss, [vector, next(model.embed.parameters())]))
    assert_close(*gradients)
    assert gradients[0][0].abs().sum() > 0


class InPlaceEdit(tlp.Edit):
    def apply(self, x):
        return x.zero_()


@pytest.mark.parametrize("site", [SITE, "hook_pos_embed"])
def test_nothing_is_written_in_place(model, site):
    recorded = []
    before = compute_logits(model, TOKENS)
    compute_logits(
        model,
        TOKENS,
        (site, lambda x, hook: recorded.extend([x, x.clone()])),
        InPlaceEdit().at(site, pos=slice(0, None)),
    )
    assert torch.equal(*recorded)
    assert torch.equal(compute_logits(model, TOKENS), before)
    rows = torch.ones(2, 3)
    assert InPlaceEdit()(rows).sum() == 0
    assert rows.sum() == 6


def test_half_precision_is_edited_in_float32_and_keeps_its_dtype(build_model):
    model, recorded = build_model(dtype=torch.bfloat16), []
    record_hook = (SITE, lambda x, hook: recorded.append(x))
    compute_logits(model, TOKENS, record_hook, tlp.Steer(VECTOR.double()).at(SITE, pos=slice(0, None)), record_hook)
    assert torch.equal(recorded[1], (recorded[0].float() + VECTOR).bfloat16())


def test_edit_at_resid_mid_reaches_the_residual_stream_or_raises(model, model_kind):
    hook = tlp.Steer(VECTOR).at("blocks.1.hook_resid_mid", pos=-1)
    if model_kind == "bridge":
        with pytest.raises(ValueError, match="skip connection"):
            compute_logits(model, TOKENS, hook)
    else:
        assert_close(
            compute_logits(model, TOKENS, hook),
            compute_logits(model, TOKENS, tlp.Steer(VECTOR).at("blocks.1.hook_attn_out", pos=-1)),
        )


def test_eraser_rejects_another_model_without_transfer(model, build_model):
    acts = tlp.extract(model, tlp.read_example(), SITE)
    is_selected = acts.rows["label"].isin(["NOUN", "VERB"]).to_numpy()
    eraser, other = tlp.leace(acts[SITE][is_selected], acts.rows["label"][is_selected]), build_model(seed=1)
    assert not torch.allclose(
        compute_logits(build_model(), TOKENS, eraser.at(SITE, pos="all")), compute_logits(model, TOKENS)
    )
    with pytest.raises(ValueError, match="another model"):
        compute_logits(other, TOKENS, eraser.at(SITE, pos="all"))
    with pytest.raises(ValueError, match="another model"):
        eraser(tlp.extract(other, TEXTS, SITE)[SITE])
    assert not torch.allclose(
        compute_logits(other, TOKENS, eraser.at(SITE, pos="all", transfer=True)), compute_logits(other, TOKENS)
    )


def test_weight_processing_changes_the_model_identity(build_model, model_kind):
    model = build_model()
    hook = tlp.Ablate(mean=tlp.extract(model, TEXTS, SITE)[SITE]).at(SITE, pos=-1)
    compute_logits(model, TOKENS, hook)
    model.process_weights_() if model_kind == "hooked" else model.enable_compatibility_mode(disable_warnings=True)
    with pytest.raises(ValueError, match="Weight processing"):
        compute_logits(model, TOKENS, hook)
    for site in (SITE, "blocks.1.hook_attn_out", "hook_embed"):
        recorded = []
        record_hook = (site, lambda x, hook: recorded.append(x))  # noqa: B023
        compute_logits(model, TOKENS, record_hook, tlp.Steer(VECTOR).at(site, pos=-1), record_hook)
        assert_close((recorded[-1] - recorded[0])[0, -1], VECTOR)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda: tlp.Steer(VECTOR[:5]).at(SITE, pos=-1), "width 5"),
        (lambda: tlp.Steer(VECTOR[:5]).at(HEAD_SITE, pos=-1), "width 5"),
        (lambda: tlp.Steer(VECTOR * torch.nan).at(SITE, pos=-1), "NaN"),
        (lambda: tlp.Ablate().at(SITE, pos=7), "outside example 0"),
        (lambda: tlp.Ablate().at(SITE, pos=slice(20, 30)), "selects no token"),
        (lambda: tlp.Ablate().at(SITE, pos=[1, 2]), "one entry per example"),
        (lambda: tlp.Ablate().at(SITE, pos=-1, heads=0), "has no heads"),
        (lambda: tlp.Ablate().at(HEAD_SITE, pos=-1, heads=HEAD_COUNT), "has heads 0 to 3"),
        (lambda: tlp.Ablate().at("blocks.*.hook_resid_post", pos=-1), "one site"),
        (lambda: tlp.Patch(torch.zeros(3, 9, WIDTH)).at(SITE, pos=-1), "does not fit"),
    ],
)
def test_invalid_hooks_are_rejected(model, hook, message):
    with pytest.raises(ValueError, match=message):
        compute_logits(model, TOKENS, hook())


def test_pos_is_required():
    with pytest.raises(TypeError, match="pos"):
        tlp.Ablate().at(SITE)


def test_hook_accepts_a_tensor_without_a_model():
    name, function = tlp.Steer(VECTOR).at(SITE, pos=-1)
    edited = function(torch.zeros(2, 3, WIDTH), hook=None)
    assert name == SITE
    assert torch.equal(edited[:, -1], VECTOR.expand(2, -1))
    assert not edited[:, :-1].any()


class Bottleneck(tlp.Edit, kind="test bottleneck"):
    def __init__(self):
        torch.manual_seed(0)
        layers = torch.nn.Linear(WIDTH, 4), torch.nn.Dropout(0.5), torch.nn.Tanh(), torch.nn.Linear(4, WIDTH)
        self.network = torch.nn.Sequential(*layers).double()

    def apply(self, x):
        return x + self.network(x)


def test_edit_with_a_module_is_moved_saved_and_trainable(model, tmp_path):
    edit = Bottleneck()
    network = Bottleneck().network.float().eval()
    expected = compute_logits(model, TOKENS, make_reference_hook(SITE, (slice(None), -1), lambda x: x + network(x)))
    for candidate in (edit, tlp.load(edit.save(tmp_path / "edit"))):
        assert_close(compute_logits(model, TOKENS, candidate.at(SITE, pos=-1)), expected, **TOLERANCE)
    weight = edit.network[0].weight
    logits = model.run_with_hooks(TOKENS, fwd_hooks=[edit.at(SITE, pos=-1)])
    assert torch.autograd.grad(logits[:, -1, 5].sum(), weight)[0].any()
    assert weight.dtype == torch.float64 and edit.network.training


class AddExampleIndex(tlp.Edit):
    def for_place(self, place):
        assert isinstance(place, tlp.TokenIndex)
        local = AddExampleIndex()
        local.offsets = torch.from_numpy(place.example)[:, None]
        return local

    def apply(self, x):
        return x + self.offsets * VECTOR


def test_for_place_receives_each_rows_example(model):
    with tlp.editing(model, [AddExampleIndex().at(SITE, pos=-1)]):
        actual = tlp.extract(model, TEXTS, SITE, batch_tokens=16)[SITE]
    expected = tlp.extract(model, TEXTS, SITE)[SITE] + torch.arange(len(TEXTS))[:, None] * VECTOR
    assert_close(actual, expected, **TOLERANCE)
