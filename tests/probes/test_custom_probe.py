"""The extension point: probes that use only public names, as another package would."""

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss
from sklearn.neighbors import NearestCentroid

import tl_probing as tlp
from tests.probes.test_linear import make_blobs
from tests.support.planted import make_synthetic_activations


class CentroidProbe(tlp.Probe, kind="test centroid probe"):
    def __init__(self, temperature=2.0):
        self.temperature = temperature

    def fit_matrix(self, x, class_indices):
        self.centroids_ = torch.stack([x[class_indices == index].mean(0) for index in range(len(self.classes_))])

    def compute_logits(self, x):
        return -torch.cdist(x, self.centroids_.to(x)).square() / self.temperature


class AffineCentroidProbe(tlp.AffineProbe, kind="test affine centroid probe"):
    def fit_matrix(self, x, class_indices):
        self.coef_ = torch.stack([x[class_indices == index].mean(0) for index in range(len(self.classes_))])
        self.intercept_ = -self.coef_.square().sum(1) / 2


class GradientProbe(tlp.Probe, kind="test gradient probe"):
    def fit_matrix(self, x, class_indices):
        self._mean = x.mean(0)
        x -= self._mean
        self.weights_ = x.new_zeros(x.shape[1], len(self.classes_), requires_grad=True)
        torch.nn.functional.cross_entropy(x @ self.weights_, class_indices).backward()
        self.weights_ = -self.weights_.grad

    def compute_logits(self, x):
        return (x - self._mean) @ self.weights_


for_each_probe = pytest.mark.parametrize("probe_class", [CentroidProbe, AffineCentroidProbe])


@for_each_probe
@pytest.mark.parametrize("names", [["b", "a"], [True, False], [30, 10, 20]], ids=str)
def test_custom_probe_matches_nearest_centroid_after_loading(probe_class, names, tmp_path):
    x, y = make_blobs(n_classes=len(names))
    labels = np.array(names)[y]
    probe = tlp.load(probe_class().fit(x, labels).save(tmp_path / "probe"))
    np.testing.assert_array_equal(probe.predict(x), np.array(names)[NearestCentroid().fit(x, y).predict(x)])
    assert probe.converged_
    assert probe.decision_function(x).shape == ((200,) if len(names) == 2 else (200, 3))


@pytest.mark.parametrize("class_count", [2, 3])
def test_affine_direction_excludes_component_common_to_classes(class_count):
    x, y = make_blobs(n_classes=class_count)
    centroids = NearestCentroid().fit(x, y).centroids_
    expected = centroids[1] - centroids.mean(0)
    direction = AffineCentroidProbe().fit(x, y).direction(1)
    np.testing.assert_allclose(direction, expected / np.linalg.norm(expected), atol=1e-5)


@for_each_probe
def test_default_validation_scores_held_out_rows_only(probe_class):
    x, y = make_blobs()
    dev = np.arange(200) < 50
    (probe,) = probe_class().fit_copies(x, np.arange(3), [y], dev[None])
    reference = probe_class().fit(x[~dev], y[~dev])
    assert probe.validation_["accuracy"].item() == reference.score(x[dev], y[dev])
    assert probe.validation_["log_loss"].item() == pytest.approx(log_loss(y[dev], reference.predict_proba(x[dev])))
    assert probe.n_parameters_ == (24 if probe_class is CentroidProbe else 27)


@for_each_probe
@pytest.mark.parametrize("class_count", [2, 3])
def test_class_absent_from_fold_or_control_is_never_predicted(probe_class, class_count):
    x, y = make_blobs(n_classes=class_count, separation=5)
    task, control = probe_class().fit_copies(x, np.arange(class_count), [y, np.maximum(y, 1)], (y == 0)[None])
    assert task.validation_["accuracy"].item() == 0
    assert np.isfinite(task.validation_["log_loss"].item())
    assert set(control.predict(x)) == set(range(1, class_count))


def test_fit_matrix_gets_a_copy_with_gradients_and_private_state_is_saved(tmp_path):
    with torch.inference_mode():
        x, y = (torch.tensor(array) for array in make_blobs(separation=3))
        probe = GradientProbe().fit(x, y)
    np.testing.assert_array_equal(x, make_blobs(separation=3)[0])
    assert tlp.load(probe.save(tmp_path / "probe")).score(x, y) > 0.9


@pytest.mark.parametrize(
    ("compute_logits", "message"),
    [(lambda x: x[:, :1], r"shape \(200, 3\), got \(200, 1\)"), (lambda x: x[:, :3] * torch.nan, "returned NaN")],
)
def test_invalid_logits_are_rejected(compute_logits, message):
    x, y = make_blobs()
    probe = CentroidProbe().fit(x, y)
    probe.compute_logits = compute_logits
    with pytest.raises(ValueError, match=message):
        probe.predict(x)


@pytest.mark.parametrize(
    ("probe_class", "names"), [(CentroidProbe, [False, True]), (AffineCentroidProbe, ["z", "a", "m"])]
)
def test_custom_probe_works_in_every_experiment(probe_class, names, tmp_path):
    x, y = make_blobs(300, n_classes=len(names), separation=3)
    noise = np.random.default_rng(1).normal(size=x.shape)
    labels = np.array(names)[y]
    acts = make_synthetic_activations(labels, noise, x, topic=np.arange(300) // 150)
    site = "blocks.1.hook_resid_post"

    sweep = tlp.load(tlp.probe_sweep(acts, probe=probe_class(), mdl="online").save(tmp_path / "sweep"))
    assert sweep.best_site == site
    assert sweep.table["accuracy"][0] < 0.85 < 0.95 < sweep.table["accuracy"][1]
    assert type(sweep.probes[site]) is probe_class
    assert "data:image/png" in sweep._repr_html_()
    assert tlp.transfer_matrix(acts, site, "topic", probe=probe_class()).table["accuracy"].min() > 0.95
    assert (
        tlp.mdl(noise, labels, probe=probe_class()).compression
        < 2
        < tlp.mdl(x, labels, probe=probe_class()).compression
    )
    assert tlp.mutual_information(noise, labels, probe=probe_class()).bits < 0.1
    assert tlp.mutual_information(x, labels, probe=probe_class()).bits > 0.6

    monitor = tlp.load(tlp.Monitor.fit(acts, site, probe=probe_class(), positive=names[1]).save(tmp_path / "monitor"))
    test = make_synthetic_activations(labels, noise, x, name="test")
    assert np.mean(monitor.evaluate(test).examples["flagged"] == (y == 1)) > 0.95
