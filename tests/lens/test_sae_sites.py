import numpy as np
import pytest
import torch

import tl_probing as tlp
from tests.support.tiny_models import RELEASE, RESID, TEXTS, WIDTH, build_tiny_model, get_cached_activation

if RELEASE < 4:
    pytest.skip("SAELens hides the aliases of hook points on older bridges", allow_module_level=True)
sae_lens = pytest.importorskip("sae_lens")
sae_bridge = pytest.importorskip("sae_lens.analysis.sae_transformer_bridge")

FEATURE_COUNT = 48
HOOK_NAME = "blocks.1.hook_resid_post"
SITE = f"{HOOK_NAME}.hook_sae_acts_post"


@pytest.fixture(scope="module")
def sae_model(make_tokenizer):
    return sae_bridge.SAETransformerBridge._from_bridge(build_tiny_model("bridge", "gpt2", make_tokenizer()))


def build_sae(hook_name=HOOK_NAME, architecture="Standard", seed=0, **options):
    torch.manual_seed(seed)
    metadata = sae_lens.saes.sae.SAEMetadata(hook_name=hook_name)
    config = getattr(sae_lens, f"{architecture}SAEConfig")(WIDTH, FEATURE_COUNT, metadata=metadata, **options)
    return getattr(sae_lens, f"{architecture}SAE")(config)


def compute_reference_loss(model, text, hooks):
    tokens = model.to_tokens(text)
    with torch.no_grad():
        logits = model.run_with_hooks(tokens, fwd_hooks=hooks)
    return torch.nn.functional.cross_entropy(logits[0, 1:-1], tokens[0, 2:]).item()


@pytest.mark.parametrize(
    ("hook_name", "sae_options", "options", "is_packed"),
    [
        (HOOK_NAME, {}, {}, True),
        (HOOK_NAME, {"architecture": "TopK", "k": 8}, {"use_error_term": True}, True),
        ("blocks.2.hook_mlp_out", {"architecture": "JumpReLU"}, {}, True),
        ("blocks.1.attn.hook_z", {}, {"use_error_term": True}, True),
        ("blocks.0.hook_resid_pre", {}, {}, False),
        ("blocks.2.hook_resid_post", {}, {}, False),
        (HOOK_NAME, {}, {"exclude_special_tokens": list(range(0, 600, 3))}, False),
    ],
)
def test_extraction_and_edits_match_transformer_lens(sae_model, hook_name, sae_options, options, is_packed):
    site = f"{hook_name}.hook_sae_acts_post"
    vector = torch.randn(FEATURE_COUNT, generator=torch.Generator().manual_seed(1))

    def add_vector(features, hook):
        return torch.cat([features[:, :2], features[:, 2:] + 2 * vector], dim=1)

    with sae_model.saes([build_sae(hook_name, **sae_options)], **options):
        acts = tlp.extract(sae_model, TEXTS, site, pos="all")
        cached = torch.cat([get_cached_activation(sae_model, text, site)[1:] for text in TEXTS])
        hook = tlp.Steer(vector, strength=2.0).at(site, pos=slice(2, None))
        values = tlp.run_variants(sae_model, TEXTS, [[], [hook]], metric=tlp.Loss())
        expected = [
            [compute_reference_loss(sae_model, text, hooks) for text in TEXTS] for hooks in ([], [(site, add_vector)])
        ]
        assert compute_reference_loss(sae_model, TEXTS[0], [hook]) == pytest.approx(expected[1][0], abs=1e-5)
        path = tlp.edit_sweep(sae_model, TEXTS, tlp.Ablate(), site, metric=tlp.KL(), pos=-1, n_random=2).provenance[
            "path"
        ]
    torch.testing.assert_close(acts.tensors[site], cached, atol=1e-4, rtol=1e-4)
    assert np.abs(np.diff(expected, axis=0)).max() > 0.01
    np.testing.assert_allclose(values, expected, atol=1e-4)
    assert (path == "packed") == is_packed


def test_patch_sweep_matches_a_loop_at_sae_features(sae_model):
    clean, corrupt = torch.randint(1, 500, (2, 2, 6), generator=torch.Generator().manual_seed(0))
    with sae_model.saes([build_sae()], use_error_term=True), torch.no_grad():
        result = tlp.patch_sweep(sae_model, clean, corrupt, SITE, metric=tlp.LogitDiff(5, 6), pos="each")
        source = sae_model.run_with_cache(clean, names_filter=SITE)[1][SITE]
        expected = []
        for is_patched in torch.eye(6, dtype=torch.bool)[..., None]:
            hook = (SITE, lambda features, hook, is_patched=is_patched: source.where(is_patched, features))
            logits = sae_model.run_with_hooks(corrupt, fwd_hooks=[hook])[:, -1]
            expected.append((logits[:, 5] - logits[:, 6]).mean().item())
    np.testing.assert_allclose(result.table["value"], expected, atol=1e-4)


def test_a_fitted_edit_rejects_another_sae(sae_model):
    data = tlp.read_example()[:20]
    sae = build_sae()

    def run_eraser(eraser, site):
        return sae_model.run_with_hooks(TEXTS[0], fwd_hooks=[eraser.at(site, pos="all")])

    def fit_eraser(site):
        acts = tlp.extract(sae_model, data, site)
        return tlp.nullspace_projection(tlp.LinearProbe().fit(acts[site], acts.rows["label"] == "NOUN"))

    later_site = "blocks.2.hook_resid_post"
    residual_eraser = fit_eraser(later_site)
    with sae_model.saes([sae], use_error_term=True):
        feature_eraser = fit_eraser(SITE)
        run_eraser(feature_eraser, SITE)
        run_eraser(residual_eraser, later_site)
        with torch.no_grad():
            sae.W_enc.neg_()
        with pytest.raises(ValueError, match=r"SAE at blocks\.1\.hook_out"):
            run_eraser(feature_eraser, SITE)
    with sae_model.saes([build_sae(seed=1)], use_error_term=True), pytest.raises(ValueError, match="SAE at"):
        run_eraser(feature_eraser, SITE)
    with sae_model.saes([sae]), pytest.raises(ValueError, match="reconstructed_sites"):
        run_eraser(residual_eraser, later_site)
    run_eraser(residual_eraser, later_site)


def test_a_store_rejects_an_sae_that_differs_only_in_its_decoder(sae_model, tmp_path):
    sae = build_sae()
    with sae_model.saes([sae]), torch.no_grad():
        tlp.extract(sae_model, TEXTS, SITE, store=tmp_path)
        tlp.extract(sae_model, TEXTS, SITE, store=tmp_path)
        sae.W_dec[3, 1] += 1
        with pytest.raises(ValueError, match="weights"):
            tlp.extract(sae_model, TEXTS, SITE, store=tmp_path)


def test_sites_that_an_sae_disconnects_are_rejected(sae_model):
    with sae_model.saes([build_sae()]), pytest.raises(ValueError, match=f"Use {HOOK_NAME}.hook_sae_input"):
        tlp.edit_sweep(sae_model, TEXTS, tlp.Ablate(), RESID, metric=tlp.KL(), pos=-1)
    hook = tlp.Ablate().at("blocks.1.hook_resid_mid.hook_sae_acts_post", pos=-1)
    with sae_model.saes([build_sae("blocks.1.hook_resid_mid")]), pytest.raises(ValueError, match="skip connection"):
        tlp.run_variants(sae_model, TEXTS, [[hook]], metric=tlp.KL())
