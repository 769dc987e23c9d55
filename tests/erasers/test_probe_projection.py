import numpy as np
import pytest
import torch
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression

import tl_probing as tlp


def draw_rows(class_count):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(300) % class_count
    means = torch.randn(class_count, 12, generator=generator)
    return 5 + means[labels] + torch.randn(300, 12, generator=generator), labels.numpy()


@pytest.mark.parametrize("class_count", [2, 4])
def test_projection_matches_the_formula_and_makes_the_probe_constant(class_count):
    x, labels = draw_rows(class_count)
    probe = tlp.LinearProbe().fit(x, labels)
    eraser = tlp.nullspace_projection(probe)
    projector = torch.tensor(np.eye(12) - np.linalg.pinv(probe.coef_, rcond=1e-6) @ probe.coef_).float()
    assert eraser.rank == class_count - 1
    torch.testing.assert_close(eraser(x), (x - x.mean(0)) @ projector + x.mean(0), atol=1e-4, rtol=0)
    assert np.ptp(probe.predict_proba(eraser(x)), axis=0).max() < 1e-4


def test_projection_makes_a_ridge_probe_constant():
    x, _ = draw_rows(2)
    probe = tlp.RidgeProbe().fit(x, 1e-6 * x[:, :3].sum(1).numpy())
    eraser = tlp.nullspace_projection(probe)
    assert eraser.rank == 1
    assert probe.predict(eraser(x)).std() < 1e-3 * probe.predict(x).std()


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_projection_takes_a_scikit_learn_probe_with_its_rows(class_count, is_wrapped):
    x, labels = draw_rows(class_count)
    estimator = LogisticRegression(solver="newton-cg")
    probe = (tlp.SklearnProbe(estimator) if is_wrapped else estimator).fit(x.numpy(), labels)
    eraser = tlp.nullspace_projection(probe, x)
    assert eraser.rank == class_count - 1
    expected = probe.predict_proba(x.mean(0, keepdim=True).numpy())
    assert np.abs(probe.predict_proba(eraser(x).numpy()) - expected).max() < 1e-4
    assert eraser.change == pytest.approx((eraser(x) - x).square().sum(1).mean().sqrt().item(), rel=1e-4)
    with pytest.raises(ValueError, match="Pass those rows"):
        tlp.nullspace_projection(probe)
    with pytest.raises(ValueError, match="width 12"):
        tlp.nullspace_projection(probe, x[:, :5])


def test_projection_keeps_the_provenance_of_the_probe(model, tmp_path):
    acts = tlp.extract(model, tlp.read_example()[:10], "blocks.*.hook_resid_post")
    site, other_site = acts.sites[:2]
    probe = tlp.LinearProbe().fit(acts[site], acts.rows["label"] == "NOUN")
    eraser = tlp.load(tlp.nullspace_projection(probe).save(tmp_path / "eraser"))
    assert eraser.provenance["model"] == acts.provenance["model"]
    with pytest.raises(ValueError, match="transfer=True"):
        eraser(acts[other_site])


def test_projection_rejects_unfitted_and_other_probes():
    x, labels = draw_rows(2)
    with pytest.raises(NotFittedError):
        tlp.nullspace_projection(tlp.LinearProbe())
    for probe in (tlp.MLPProbe(width=2, patience=1, n_seeds=1).fit(x, labels), x):
        with pytest.raises(TypeError, match="linear probe"):
            tlp.nullspace_projection(probe)
