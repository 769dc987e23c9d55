"""Erasure methods written outside the package."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tests.support.two_features import build_two_feature_model, sample_sentences

SITE = "blocks.1.hook_resid_post"


def remove_class_means(rows, labels):
    """Reimplement mean projection from public names, overwriting both arguments."""
    mean = rows.mean(0)
    rows -= mean
    class_means = torch.stack([rows[labels == label].mean(0) for label in np.unique(labels)])
    labels[:] = labels[0]
    return tlp.Eraser.orthogonal(mean, (class_means[1:] - class_means[0]).T, "unused name", {})


@pytest.fixture(scope="module")
def planted_model(build_model, model_kind):
    return build_two_feature_model(build_model, model_kind)


@pytest.fixture(scope="module")
def data(planted_model):
    return sample_sentences(planted_model, 80, "tone")


@pytest.fixture(scope="module")
def acts(planted_model, data):
    return tlp.extract(planted_model, data, SITE)


def test_amnesic_reports_a_function_like_the_equivalent_builtin(planted_model, data, monkeypatch, tmp_path):
    small_mlp = partial(tlp.MLPProbe, width=16, learning_rate=0.05, patience=1)
    monkeypatch.setattr("tl_probing.experiments.erasure.probes.MLPProbe", small_mlp)
    methods = [remove_class_means, "mean_projection"]
    result = tlp.amnesic(planted_model, data, sites=SITE, method=methods, retain="shape", n_controls=2)
    result = tlp.load(result.save(tmp_path / "amnesic"))

    assert result.table["method"].tolist() == ["remove_class_means", "mean_projection"]
    for table, columns in [
        (result.table, ["rank", "relative_change", "change", "restored", "linear_before"]),
        (result.draws, ["change"]),
    ]:
        custom, builtin = (rows[columns] for _, rows in table.groupby("method", sort=False))
        np.testing.assert_allclose(custom, builtin, atol=1e-3)
    assert "remove_class_means changes the loss" in result.summary()
    assert result.plot().axes[0].get_title() == "Erased by remove_class_means"
    labels = [line.get_label() for line in result.plot_reliability().axes[0].lines]
    assert labels == ["remove_class_means", "mean projection"]
    assert result.eraser(SITE, remove_class_means) is result.eraser(SITE, "remove_class_means")


def test_check_erasure_takes_a_function_and_records_the_site(planted_model, data, acts):
    check = tlp.check_erasure(acts, SITE, method=remove_class_means)
    expected = tlp.check_erasure(acts, SITE, method="mean_projection")
    np.testing.assert_allclose(check.table[["accuracy", "rank"]], expected.table[["accuracy", "rank"]], atol=0.03)
    assert check.summary().split(". ")[1].startswith("After remove_class_means at")
    other_site = "blocks.0.hook_resid_post"
    with pytest.raises(ValueError, match="transfer=True"):
        check.eraser(tlp.extract(planted_model, data[:2], other_site)[other_site])


def test_scrub_takes_a_function(planted_model, data, tmp_path):
    sites = ["blocks.0.hook_resid_post", SITE]
    scrubber = tlp.load(tlp.scrub(planted_model, data, sites, method=remove_class_means).save(tmp_path / "scrubber"))
    expected = tlp.scrub(planted_model, data, sites[0], method="mean_projection")
    assert scrubber.table["method"].tolist() == ["remove_class_means"] * 2
    assert scrubber[sites[0]].change == pytest.approx(expected[sites[0]].change, rel=1e-3)
    assert scrubber[SITE].provenance["fit"]["after_erasing"] == sites[:1]
    with pytest.raises(ValueError, match="continuous applies only to"):
        tlp.scrub(planted_model, data, SITE, method=remove_class_means, continuous=True)


@pytest.mark.parametrize("method", [tlp.inlp, partial(tlp.inlp, C=0.1)], ids=["function", "partial"])
def test_inlp_passed_as_a_function_keeps_its_rank_matched_control(acts, method):
    table = tlp.check_erasure(acts, SITE, method=method).table
    pd.testing.assert_frame_equal(table, tlp.check_erasure(acts, SITE, method="inlp").table)
    assert table["rank"][1] == table["rank"][2] > 0


@pytest.mark.parametrize(
    ("method", "error", "message"),
    [
        (lambda rows, labels: rows, TypeError, "<lambda> must return a tlp.Eraser, got"),
        (lambda rows, labels: None, TypeError, "got NoneType"),
        (lambda rows, labels: tlp.leace(rows[:, :9], labels), ValueError, "eraser of width .*, got 9"),
        (lambda rows, labels: remove_class_means(rows * torch.nan, labels), ValueError, "NaN"),
    ],
)
def test_invalid_return_value_is_rejected(acts, method, error, message):
    with pytest.raises(error, match=message):
        tlp.check_erasure(acts, SITE, method=method)


def test_methods_with_the_same_name_are_rejected(planted_model, data):
    with pytest.raises(ValueError, match="two different methods named 'leace'"):
        tlp.amnesic(planted_model, data, sites=SITE, method=["leace", partial(tlp.leace, shrinkage=0.5)])


def test_opening_sentence_says_when_the_erasure_is_incomplete(planted_model):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(2, (1000,), generator=generator)
    acts = tlp.extract(planted_model, torch.randint(3, 50, (1000, 4), generator=generator), SITE, labels=labels)
    # The label is strong in dimension 0 and weak in dimension 1.
    rows = torch.randn(acts[SITE].shape, generator=generator)
    rows[:, :2] += labels[:, None] * torch.tensor([6.0, 1.5])
    acts.tensors[SITE] = rows

    def remove_first_class_difference(x, labels):
        difference = x[labels == 1].mean(0) - x[labels == 0].mean(0)
        # Shuffled labels have no strong dimension.
        return tlp.Eraser.orthogonal(x.mean(0), torch.eye(x.shape[1])[:, [0 if difference[0] > 3 else 5]], "one", {})

    complete, incomplete = (
        tlp.check_erasure(acts, SITE, method=method).summary() for method in ("leace", remove_first_class_difference)
    )
    assert complete.startswith("Effect on the accuracy of a linear probe:")
    assert incomplete.startswith("Effect on the accuracy of a linear probe, although the erasure is incomplete:")
