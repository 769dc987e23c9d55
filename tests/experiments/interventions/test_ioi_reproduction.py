"""Published results on indirect object identification in GPT-2."""

import pytest
from numpy.testing import assert_allclose

import tl_probing as tlp
from tests.support.ioi import HEAD_OUTPUTS, build_circuit_hooks, make_prompts
from tests.support.tiny_models import requires_latest_release


def test_patching_equals_the_transformer_lens_demo(gpt2):
    """The demo's eight prompts have a mean logit difference of 3.5519, and of -3.5519 with the subjects swapped."""
    scenes = [
        ("When", " John", " Mary", "shops", "the bag"),
        ("When", " Tom", " James", "park", "the ball"),
        ("When", " Dan", " Sid", "shops", "an apple"),
        ("After", " Martin", " Amy", "park", "a drink"),
    ]
    rows = [
        (f"{opening}{first} and{second} went to the {place},{{}} gave {item} to", recipient, subject)
        for opening, first, second, place, item in scenes
        for recipient, subject in [(first, second), (second, first)]
    ]
    clean = [template.format(subject) for template, _, subject in rows]
    corrupt = [template.format(recipient) for template, recipient, _ in rows]
    _, recipients, subjects = map(list, zip(*rows, strict=True))
    metric = tlp.LogitDiff(recipients, subjects)
    result = tlp.patch_sweep(gpt2, clean, corrupt, "blocks.8.hook_resid_pre", metric=metric, pos="each")
    assert_allclose(result.examples[["clean", "corrupt"]].mean(), [3.5519, -3.5519], atol=2e-4)
    # The demo's heat map at this layer, from the second subject to the last token.
    assert_allclose(result.table["pooled_effect"][10:], [0.6565, 0.0239, 0.0024, 0.0, 0.3187], atol=2e-4)


@requires_latest_release
def test_direct_effects_match_wang_et_al(gpt2):
    published = {(9, 9): -0.66, (10, 7): 0.42, (9, 6): -0.27, (11, 10): 0.24, (10, 0): -0.23}
    prompts = make_prompts(gpt2, 48)
    heads = {f"{layer}.{head}": [(layer, head)] for layer, head in published}
    options = {"pos": -1, "heads": heads, "direction": "corrupt", "freeze": HEAD_OUTPUTS}
    result = tlp.patch_sweep(gpt2, prompts.clean, prompts.donors, HEAD_OUTPUTS, metric=prompts.metric, **options)
    assert result.provenance["path"] == "packed"
    errors = result.table["change"] / result.examples["clean"].mean() - list(published.values())
    # On these templates head 9.9 is stronger than in the paper: -0.77 here, and -0.75 over 192 prompts.
    assert abs(errors[0]) < 0.12
    assert_allclose(errors[1:], 0, atol=0.07)


@requires_latest_release
def test_circuit_faithfulness_matches_wang_et_al(gpt2):
    """Their 26 heads keep 87% of the logit difference when all other heads are mean-ablated."""
    prompts = make_prompts(gpt2, 48)
    means = tlp.fit_position_means(gpt2, prompts.donors, HEAD_OUTPUTS, templates=prompts.templates)
    variants = {"circuit": build_circuit_hooks(gpt2, prompts, means)}
    result = tlp.variant_sweep(gpt2, prompts.clean, variants, metric=prompts.metric, n_random=1)
    circuit, random_circuit = result.table["value"] / result.examples["baseline"].mean()
    assert circuit == pytest.approx(0.87, abs=0.07)
    assert abs(random_circuit) < 0.2
