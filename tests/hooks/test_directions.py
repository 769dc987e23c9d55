"""The conversion of a direction, and the edits that take one."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import tl_probing as tlp
from tests.support.tiny_models import TEXTS, WIDTH
from tl_probing.hooks.direction import as_direction

SITE = "blocks.1.hook_resid_post"


def sample_normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def compute_projector(columns):
    columns = torch.as_tensor(columns).double().reshape(len(columns), -1)
    return (columns @ torch.linalg.pinv(columns, rtol=1e-6)).float()


@given(st.integers(0, 1000), st.integers(1, 6), st.sampled_from([1e-25, 1.0, 1e25]))
def test_ablate_direction_is_the_orthogonal_projection(seed, rank, scale):
    columns, x = sample_normal(8, rank, seed=seed), sample_normal(5, 8, seed=seed + 1)
    expected = x - x @ compute_projector(columns)
    torch.testing.assert_close(tlp.AblateDirection(columns * scale)(x), expected, atol=1e-4, rtol=0)


@given(st.integers(0, 1000), st.integers(1, 8))
def test_subspace_patch_takes_only_the_span_from_the_source(seed, rank):
    columns, x, source = (sample_normal(8, size, seed=seed + index) for index, size in enumerate((rank, 8, 8)))
    expected = x + (source - x) @ compute_projector(columns)
    torch.testing.assert_close(tlp.Patch(source, basis=columns)(x), expected, atol=1e-4, rtol=0)


def test_clamp_direction_keeps_the_sign_and_ignores_the_length():
    x = torch.tensor([[-5.0, 1.0], [0.5, 2.0], [5.0, 3.0]])
    assert tlp.ClampDirection([-10.0, 0.0], max=3.0)(x).tolist() == [[-3, 1], [0.5, 2], [5, 3]]
    assert tlp.ClampDirection([10.0, 0.0], min=0.0, max=3.0)(x).tolist() == [[0, 1], [0.5, 2], [3, 3]]
    assert tlp.ClampDirection(-torch.eye(2), min=-2.0)(x).tolist() == [[-5, 1], [0.5, 2], [2, 2]]


@pytest.mark.parametrize("bounds", [{}, {"min": 2.0, "max": 1.0}, {"max": float("nan")}])
def test_clamp_direction_rejects_invalid_bounds(bounds):
    with pytest.raises(ValueError, match="max"):
        tlp.ClampDirection(torch.ones(4), **bounds)


def test_norm_preserving_steer_rotates_toward_the_vector():
    x, vector = sample_normal(5, 8), sample_normal(8, seed=1)
    expected = torch.nn.functional.normalize(x + 3 * vector) * x.norm(dim=1, keepdim=True)
    torch.testing.assert_close(tlp.Steer(vector, 3.0, preserve_norm=True)(x), expected)
    assert tlp.Steer(vector, preserve_norm=True)(-vector).tolist() == [0] * 8


@pytest.mark.parametrize(
    ("direction", "message"),
    [
        (torch.zeros(4), "is zero"),
        (torch.eye(4)[:, :2] * torch.tensor([1, 0]), "zero column"),
        (torch.ones(4, 2), "linearly independent"),
        (torch.ones(1, 4), "Transpose"),
        (torch.ones(4, 2, 2), r"\[4, 2, 2\]"),
        (torch.tensor(1.0), "shape"),
        (torch.tensor([1.0, torch.nan]), "NaN"),
        ("blocks.0.hook_resid_post", "must be a"),
        ({SITE: torch.ones(4)}, "must be a"),
        (tlp.LinearProbe(), "not fitted"),
    ],
)
def test_invalid_direction_is_rejected_at_construction(direction, message):
    for construct in (tlp.AblateDirection, lambda basis: tlp.Patch(torch.ones(4), basis=basis)):
        with pytest.raises((ValueError, TypeError), match=message):
            construct(direction)


@pytest.mark.parametrize("probe", [tlp.LinearProbe(), LogisticRegression()])
@pytest.mark.parametrize("class_count", [2, 4])
def test_ablating_a_probe_makes_its_probabilities_constant(probe, class_count):
    labels = np.arange(80) % class_count
    x = (sample_normal(80, 8) + 2 * torch.eye(8)[labels]).numpy()
    edit = tlp.AblateDirection(probe.fit(x, labels))
    assert edit.basis.shape == (8, class_count - 1)
    assert np.ptp(probe.predict_proba(edit(x)), axis=0).max() < 1e-4 < np.ptp(probe.predict_proba(x), axis=0).min()


def test_das_subspace_is_a_direction():
    interchange = pytest.importorskip("transformer_lens.tools.analysis.interchange")
    subspace = interchange.LearnedSubspace(8, 2)
    for direction in (subspace, interchange.DASResult(subspace, (), SITE, 2)):
        torch.testing.assert_close(as_direction(direction).basis, subspace.basis)


def test_every_form_of_direction_keeps_its_provenance(model, build_model):
    acts = tlp.extract(model, TEXTS, SITE, pos="all")
    labels = np.arange(len(acts)) % 2
    vector = tlp.mean_difference(acts.select(labels == 0), acts.select(labels == 1))[SITE]
    other_model = build_model(seed=1)
    for direction in (
        acts[SITE].mean(0),
        vector,
        tlp.LinearProbe().fit(acts[SITE], labels),
        tlp.leace(acts[SITE], labels),
    ):
        for edit in (
            tlp.AblateDirection(direction),
            tlp.ClampDirection(direction, max=0.0).replace_direction(torch.ones(WIDTH)),
            tlp.Patch(torch.ones(WIDTH), basis=direction),
        ):
            assert len(tlp.build_hooks(model, edit, SITE, pos=-1)) == 1
            with pytest.raises(ValueError, match="another model"):
                tlp.build_hooks(other_model, edit, SITE, pos=-1)
    with pytest.raises(ValueError, match="source is not from the model"):
        tlp.Patch(tlp.extract(other_model, TEXTS, SITE)[SITE], basis=vector)


@pytest.mark.parametrize(
    "construct",
    [
        tlp.AblateDirection,
        lambda direction: tlp.ClampDirection(direction, max=0.1),
        lambda direction: tlp.Patch(torch.ones(8), basis=direction),
        lambda direction: tlp.Steer(3 * direction / direction.norm(), 2.0, preserve_norm=True),
    ],
)
def test_replace_direction_equals_constructing_with_that_direction(construct, tmp_path):
    first, second, x = sample_normal(8), sample_normal(8, seed=1), sample_normal(5, 8, seed=2)
    edit = tlp.load(construct(first).save(tmp_path / "edit"))
    torch.testing.assert_close(edit.replace_direction(second)(x), construct(second)(x))
    torch.testing.assert_close(edit(x), construct(first)(x))
    torch.testing.assert_close(edit.get_direction().basis[:, 0], first / first.norm())
    with pytest.raises(ValueError, match="of the one it replaces"):
        edit.replace_direction(sample_normal(8, 2))


@pytest.mark.parametrize("class_count", [2, 3])
def test_wrapped_scikit_learn_probe_is_a_direction(class_count):
    x, labels = sample_normal(30, 8), np.arange(30) % class_count
    expected = tlp.AblateDirection(LogisticRegression().fit(x.numpy(), labels))
    edit = tlp.AblateDirection(tlp.SklearnProbe(LogisticRegression()).fit(x, labels))
    assert edit.basis.shape == (8, class_count - 1)
    torch.testing.assert_close(edit(x), expected(x))


def test_steer_rejects_an_invalid_strength_and_keeps_a_trainable_one():
    for strength in (float("nan"), torch.ones(8), [1, 2], None):
        with pytest.raises((TypeError, ValueError), match="strength must be"):
            tlp.Steer(torch.ones(8), strength)
    strength = torch.ones(1, requires_grad=True)
    tlp.Steer(torch.ones(8), strength)(torch.zeros(2, 8)).sum().backward()
    assert strength.grad.item() == 16


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(
    "probe", [SVC(kernel="linear"), make_pipeline(StandardScaler(), SVC(kernel="linear"))], ids=["alone", "scaled"]
)
def test_ablating_a_support_vector_classifier_makes_its_pairwise_decisions_constant(probe, class_count):
    labels = np.arange(80) % class_count
    x = (sample_normal(80, 8) + 2 * torch.eye(8)[labels]).numpy() * np.arange(1, 9)
    (probe[-1] if isinstance(probe, Pipeline) else probe).set_params(decision_function_shape="ovo")
    edit = tlp.AblateDirection(probe.fit(x, labels))
    assert np.ptp(probe.decision_function(edit(x)), axis=0).max() < 1e-4
    assert edit.basis.shape[1] == math.comb(class_count, 2)


def test_pipeline_with_another_transform_is_not_a_direction():
    pipeline = make_pipeline(PCA(), LogisticRegression()).fit(sample_normal(30, 8).numpy(), np.arange(30) % 2)
    with pytest.raises(TypeError, match=r"the step PCA\(\)"):
        tlp.AblateDirection(pipeline)
