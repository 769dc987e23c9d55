import numpy as np
import pytest
import torch

import tl_probing as tlp
from tests.support.architectures import build_bridge
from tests.support.masked_models import build_tiny_bert, replace_token, run_reference
from tests.support.tiny_models import WIDTH, requires_latest_release

pytestmark = [requires_latest_release, pytest.mark.model]

SITE = "blocks.0.hook_resid_post"
PROMPTS = ["The old ferry leaves.", "Bees fly.", "Who is she?"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return build_tiny_bert(tmp_path_factory.mktemp("bert"))


def compute_reference_losses(models, masked, edit=None, edited_positions=()):
    bert, reference = models
    losses = []
    for ids in bert.tokenizer(PROMPTS)["input_ids"]:
        token_losses = []
        for position in range(1, len(ids) - 1):
            inputs = replace_token(ids, position, bert.tokenizer.mask_token_id) if masked else ids
            logits, _ = run_reference(reference, inputs, 0, edit, edited_positions)
            token_losses.append(-logits[position].log_softmax(0)[ids[position]])
        losses.append(np.mean(token_losses))
    return losses


@pytest.mark.parametrize("masked", [True, False])
def test_masked_loss_matches_hugging_face_under_an_edit_after_the_predicted_tokens(models, masked, tmp_path):
    vector = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))
    variants = [[], [tlp.Steer(vector, strength=3.0).at(SITE, pos=-1)]]
    values = tlp.run_variants(models[0], PROMPTS, variants, metric=tlp.MaskedLoss(masked=masked), store=tmp_path)
    expected = [compute_reference_losses(models, masked, edit, [-1]) for edit in (None, lambda x: x + 3 * vector)]
    assert np.abs(np.diff(expected, axis=0)).min() > 1e-3
    np.testing.assert_allclose(values, expected, atol=1e-4)


def test_masked_accuracy_counts_top_predictions_without_a_tokenizer(models):
    _, reference = models
    ids, mask_token_id = [7, 8, 9, 10], 4
    top_id = int(run_reference(reference, replace_token(ids, 2, mask_token_id))[0][2].argmax())
    prompts = [replace_token(ids, 2, top_id), replace_token(ids, 2, top_id - 1)]
    model = build_bridge(reference)
    metric = tlp.MaskedAccuracy(pos=2, mask_token_id=mask_token_id)
    assert tlp.run_variants(model, prompts, [[]], metric=metric).tolist() == [[1, 0]]
    with pytest.raises(ValueError, match="Pass mask_token_id"):
        tlp.run_variants(model, prompts, [[]], metric=tlp.MaskedAccuracy())


def test_patch_sweep_patches_between_masked_prompts(models):
    bert, reference = models
    clean, corrupt = "The old ferry is old.", "The new ferry is old."
    result = tlp.patch_sweep(bert, [clean], [corrupt], SITE, metric=tlp.MaskedLoss(pos=-3), pos=1)
    clean_ids, corrupt_ids = bert.tokenizer([clean, corrupt])["input_ids"]
    source, target = (replace_token(ids, -3, bert.tokenizer.mask_token_id) for ids in (clean_ids, corrupt_ids))
    _, source_output = run_reference(reference, source)
    logits, _ = run_reference(reference, target, 0, lambda _: source_output[1], [1])
    assert result.table["value"].item() == pytest.approx(-logits[-3].log_softmax(0)[corrupt_ids[-3]].item(), abs=1e-4)
    assert "[MASK]" not in result.prompts["corrupt_prompt"].item()


def test_masked_metrics_reject_what_they_cannot_score(models, model):
    with pytest.raises(ValueError, match="this model is causal"):
        tlp.run_variants(model, PROMPTS, [[]], metric=tlp.MaskedLoss())
    with pytest.raises(ValueError, match="only special tokens"):
        tlp.run_variants(models[0], PROMPTS, [[]], metric=tlp.MaskedLoss(pos=-1))
    with pytest.raises(ValueError, match="Prompt 1 has no token to predict"):
        tlp.run_variants(models[0], ["She is.", "[MASK] is."], [[]], metric=tlp.MaskedLoss(pos=1))
    with pytest.raises(ValueError, match="does not apply with masked=False"):
        tlp.MaskedLoss(masked=False, mask_token_id=4)
