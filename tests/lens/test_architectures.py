"""Each operation on each architecture equals unwrapped Hugging Face with torch hooks, or raises a stated error."""

from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import tl_probing as tlp
from tests.support.architectures import (
    ARCHITECTURES,
    HEAD_COUNT,
    LAYER_COUNT,
    ROPE_LENGTH,
    WIDTH,
    WINDOW,
    build_bridge,
    build_reference,
)
from tests.support.tiny_models import TEXTS, requires_latest_release

pytestmark = requires_latest_release

# All but one exceed the sliding window, and there are two on each side of the length at which RoPE rescales.
LENGTHS = [ROPE_LENGTH - 2, ROPE_LENGTH + 4, WINDOW - 1, ROPE_LENGTH + 2, ROPE_LENGTH]
CORRECT, INCORRECT = 5, 9
POSITION, NEW_TOKEN_COUNT = 2, 8
VECTOR = torch.linspace(-2, 2, WIDTH).roll(5)
TOLERANCE = 2e-4

_DELEGATED = dict.fromkeys(["Llama 4", "Gemma 4", "OPT", "GPT-J", "GPT-Neo", "BERT"], "would have no effect")
_NO_SITE = "Unknown site"
# For each operation, the architectures on which it must raise, and the message. It must be correct on all others.
EXPECTED_ERRORS = {
    "Extraction": {},
    "Patching": {},
    "Steering": {},
    "Generation": {"BERT": "bidirectional"},
    "Heads": {"Mamba": _NO_SITE},
    "Patterns": _DELEGATED | {"Mamba": _NO_SITE},
    "Mid-block edits": {
        "Gemma 4": "is not the residual stream",
        "BERT": "is not the residual stream",
        "GPT-J": _NO_SITE,
        "Mamba": _NO_SITE,
    },
}


def make_prompts(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 500, (length,), generator=generator) for length in LENGTHS]


CLEAN, CORRUPT = make_prompts(0), make_prompts(1)
CLEAN_BATCH, CORRUPT_BATCH = pad_sequence(CLEAN, batch_first=True), pad_sequence(CORRUPT, batch_first=True)
MASK = (CLEAN_BATCH > 0).long()


class Reference:
    """Runs the unwrapped model on one prompt at a time. A hook is `(layer, module path, "input" or "output", edit)`."""

    def __init__(self, name, module):
        self.name, self.module, self.architecture = name, module, ARCHITECTURES[name]

    def attach(self, hooks):
        # A short pass resets the frequencies that dynamic NTK scaling caches.
        self.module(torch.ones(1, 1, dtype=torch.long))
        stack = ExitStack()
        for layer, path, side, edit in hooks:
            module = self.module.get_submodule(f"{self.architecture.blocks}.{layer}").get_submodule(path)

            def edit_first(value, edit=edit):
                return (edit_first(value[0], edit), *value[1:]) if isinstance(value, tuple) else edit(value.clone())

            if side == "input":
                stack.enter_context(module.register_forward_pre_hook(lambda _, args, call=edit_first: call(args)))
            else:
                stack.enter_context(module.register_forward_hook(lambda _, __, output, call=edit_first: call(output)))
        return stack

    def read(self, prompt, *location):
        activations = []
        with self.attach([(*location, lambda x: activations.append(x[0]) or x)]):
            self.module(prompt[None])
        return activations[0]

    def score(self, prompt, *hooks):
        with self.attach(hooks):
            logits = self.module(prompt[None]).logits[0, -1]
        return float(logits[CORRECT] - logits[INCORRECT])

    def get_metric(self):
        if self.name == "BERT":
            return lambda logits: logits[:, -1, CORRECT] - logits[:, -1, INCORRECT]
        return tlp.LogitDiff(CORRECT, INCORRECT)


def make_addition(vector, positions):
    def add(activation):
        activation[:, positions] += vector
        return activation

    return add


def make_replacement(source, positions, head=None):
    """Return an edit that copies `source` into `positions`: all dimensions, or those of one head."""

    def replace(activation):
        width = activation.shape[-1] // HEAD_COUNT
        dimensions = slice(None) if head is None else slice(head * width, (head + 1) * width)
        activation[0, positions, dimensions] = source[positions, dimensions]
        return activation

    return replace


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), atol=TOLERANCE, rtol=TOLERANCE)


def assert_edit_matches(actual, expected, reference, prompts):
    """Also assert that the edit has an effect, so that an ignored edit cannot pass."""
    unedited = np.array([reference.score(prompt) for prompt in prompts])
    assert np.abs(np.asarray(expected) - unedited).max(axis=-1).min() > 10 * TOLERANCE
    assert_close(actual, expected)


def check_extraction(model, reference):
    activations = tlp.extract(model, CLEAN_BATCH, "blocks.*.hook_resid_post", pos="all", attention_mask=MASK)
    for layer in range(LAYER_COUNT):
        expected = torch.cat([reference.read(prompt, layer, "", "output") for prompt in CLEAN])
        assert_close(activations[f"blocks.{layer}.hook_resid_post"], expected)


def run_patch_sweep(model, reference, sites, **options):
    options |= {"metric": reference.get_metric(), "clean_mask": MASK, "corrupt_mask": MASK}
    sweep = tlp.patch_sweep(model, CLEAN_BATCH, CORRUPT_BATCH, sites, **options)
    return sweep.examples["value"].to_numpy().reshape(-1, len(LENGTHS))


def compute_patched_scores(reference, location, positions, head=None):
    return [
        reference.score(corrupt, (*location, make_replacement(reference.read(clean, *location), positions, head)))
        for clean, corrupt in zip(CLEAN, CORRUPT, strict=True)
    ]


def check_patching(model, reference):
    actual = run_patch_sweep(model, reference, "blocks.*.hook_resid_pre", pos=POSITION)
    expected = [compute_patched_scores(reference, (layer, "", "input"), POSITION) for layer in range(LAYER_COUNT)]
    assert_edit_matches(actual, expected, reference, CORRUPT)


def check_steering(model, reference):
    vectors, options = {"blocks.0.hook_resid_post": VECTOR}, {"strengths": [2], "n_random": 0, "attention_mask": MASK}
    sweep = tlp.steer_sweep(model, CLEAN_BATCH, vectors, metric=reference.get_metric(), pos=slice(-3, None), **options)
    hook = (0, "", "output", make_addition(2 * VECTOR, slice(-3, None)))
    actual = sweep.examples.query("strength == 2")["value"]
    assert_edit_matches(actual, [reference.score(prompt, hook) for prompt in CLEAN], reference, CLEAN)


def check_generation(model, reference):
    hooks = [tlp.Steer(VECTOR, strength=0.5).at("blocks.0.hook_resid_post", pos=-1)]
    actual = tlp.generate(model, TEXTS, hooks, max_new_tokens=NEW_TOKEN_COUNT)

    def generate(text, strength):
        prompt = torch.as_tensor(tlp.tokenize(model, [text]).tolist())
        length = prompt.shape[1]

        def steer(activation):
            # A pass has one new token, or the whole sequence.
            return make_addition(strength * VECTOR, slice(min(length, activation.shape[1]) - 1, None))(activation)

        with reference.attach([(0, "", "output", steer)]):
            tokens = reference.module.generate(
                prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKEN_COUNT, do_sample=False
            )
        return model.tokenizer.decode(tokens[0, length:], skip_special_tokens=True, clean_up_tokenization_spaces=False)

    assert actual == [generate(text, 0.5) for text in TEXTS]
    assert any(text != generate(prompt, 0) for prompt, text in zip(TEXTS, actual, strict=True))


def check_heads(model, reference):
    site, location = "blocks.1.attn.hook_z", (1, reference.architecture.output_projection, "input")
    rows = tlp.extract(model, CLEAN_BATCH, site, pos=-1, heads=1, attention_mask=MASK)[site]
    assert_close(rows, [reference.read(prompt, *location)[-1].chunk(HEAD_COUNT)[1] for prompt in CLEAN])

    actual = run_patch_sweep(model, reference, site, pos=-1, heads="each")
    expected = [compute_patched_scores(reference, location, -1, head) for head in range(HEAD_COUNT)]
    assert_edit_matches(actual, expected, reference, CORRUPT)

    logits = model.run_with_hooks(CLEAN[0][None], fwd_hooks=[tlp.Ablate().at(site, pos=-1, heads=1)])[0, -1]
    assert_close(logits[CORRECT] - logits[INCORRECT], compute_ablated_score(reference, CLEAN[0]))


def compute_ablated_score(reference, prompt):
    """Return the score with head 1 of layer 1 set to zero at the last position."""
    location = (1, reference.architecture.output_projection, "input")
    zeros = torch.zeros_like(reference.read(prompt, *location))
    return reference.score(prompt, (*location, make_replacement(zeros, -1, head=1)))


def run_variant(model, reference, hook):
    return tlp.run_variants(model, CLEAN_BATCH, [[hook]], metric=reference.get_metric(), attention_mask=MASK)[0]


def check_patterns(model, reference):
    # A head that attends to nothing has an output of zero.
    actual = run_variant(model, reference, tlp.Ablate().at("blocks.1.attn.hook_pattern", pos=-1, heads=1))
    assert_edit_matches(actual, [compute_ablated_score(reference, prompt) for prompt in CLEAN], reference, CLEAN)


def check_mid_block_edits(model, reference):
    actual = run_variant(model, reference, tlp.Steer(VECTOR).at("blocks.1.hook_resid_mid", pos=-1))
    path = reference.architecture.attention_output or reference.architecture.output_projection
    hook = (1, path, "output", make_addition(VECTOR / getattr(reference.module.config, "residual_multiplier", 1), -1))
    assert_edit_matches(actual, [reference.score(prompt, hook) for prompt in CLEAN], reference, CLEAN)


CHECKS = {
    "Extraction": check_extraction,
    "Patching": check_patching,
    "Steering": check_steering,
    "Generation": check_generation,
    "Heads": check_heads,
    "Patterns": check_patterns,
    "Mid-block edits": check_mid_block_edits,
}


@pytest.fixture(scope="module")
def get_models(make_tokenizer):
    @cache
    def build_models(name):
        module = build_reference(name, len(make_tokenizer()))
        return build_bridge(module, make_tokenizer()), Reference(name, module)

    return build_models


@pytest.mark.parametrize("operation", CHECKS)
@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_operation_matches_hugging_face_or_raises(get_models, name, operation):
    if message := EXPECTED_ERRORS[operation].get(name):
        with pytest.raises(ValueError, match=message):
            CHECKS[operation](*get_models(name))
    else:
        CHECKS[operation](*get_models(name))


def test_manual_shows_the_expected_results():
    rows = [["Architecture", *CHECKS], ["---"] * (len(CHECKS) + 1)]
    for name in ARCHITECTURES:
        messages = [EXPECTED_ERRORS[operation].get(name) for operation in CHECKS]
        rows.append([name, *({None: "yes", _NO_SITE: "no site"}.get(message, "error") for message in messages)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    manual = (Path(__file__).parents[2] / "docs/reference/supported-models.md").read_text(encoding="utf-8")
    assert f"\n\n{table}\n" in manual
