from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

import tl_probing as tlp
from tests.support.planted_cue import make_cue_texts
from tl_probing.probes.sequence import pooling, training

LENGTH = 40
PROBES = {
    "attention": tlp.AttentionProbe(n_seeds=1),
    "multimax": tlp.MultiMaxProbe(n_seeds=1),
    "mean": tlp.PooledProbe("mean"),
    "max": tlp.PooledProbe("max"),
    "ema": tlp.PooledProbe("ema", decay=0.5),
}


@cache
def fit_probe(name, class_count=2):
    return clone(PROBES[name]).fit(*make_cue_texts(300, LENGTH, class_count=class_count))


def compute_reference_logit(probe, tokens):
    """Compute a text's log-odds from the definition of its probe, in float64."""
    if isinstance(probe, tlp.PooledProbe):
        scores = probe.sign_ * (probe.probe_.decision_function(tokens).astype(float) - probe.center_.item())
        averages = [sum(0.5 * 0.5 ** (end - t) * scores[t] for t in range(end + 1)) for end in range(len(scores))]
        pooled = {"mean": scores.mean(), "max": scores.max(), "ema": max(averages)}[probe.pooling]
        return probe.sign_ * probe.slope_.item() * pooled + probe.intercept_.item()
    scores = torch.einsum("td,vhd->vth", (tokens - probe.mean_).double(), probe.weights_[:, 0].double())
    is_attention = isinstance(probe, tlp.AttentionProbe)
    pooled = (scores[0].softmax(0) * scores[1]).sum() if is_attention else scores[0].amax(0).sum()
    return probe.sign_ * pooled.item() + probe.intercept_.item()


@pytest.mark.parametrize("name", PROBES)
def test_scores_match_the_definition(name):
    texts, _ = make_cue_texts(6, LENGTH, seed=1)
    # The last text has scores whose exponentials overflow.
    texts += [texts[0][:1], 300 * texts[1]]
    expected = [compute_reference_logit(fit_probe(name), tokens) for tokens in texts]
    np.testing.assert_allclose(fit_probe(name).decision_function(texts), expected, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("name", PROBES)
@given(cuts=st.lists(st.integers(0, 8), min_size=3, max_size=3))
def test_stream_scores_each_prefix_however_the_tokens_arrive(name, cuts):
    probe = fit_probe(name)
    texts, _ = make_cue_texts(3, 20, seed=2)
    stream = probe.start_stream()
    for spans in [range(cut) for cut in cuts], [range(cut, 10) for cut in cuts]:
        tokens = [(text, position) for text, span in enumerate(spans) for position in span]
        if tokens:
            logits = stream(torch.stack([texts[text][position] for text, position in tokens]), np.array(tokens)[:, 0])
            expected = probe.decision_function([texts[text][: position + 1] for text, position in tokens])
            np.testing.assert_allclose(logits[:, 0], expected, atol=1e-3)


@pytest.mark.parametrize("name", PROBES)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_short_texts_are_not_padded_to_the_length_of_a_long_one(name, monkeypatch):
    texts, labels = make_cue_texts(60, 6, seed=3)
    texts[7] = torch.cat(texts * 4)
    pad_tokens = pooling.pad_tokens

    def pad_few_tokens(scores, lengths):
        assert len(lengths) * lengths.max() <= 2 * len(scores) + 2048
        return pad_tokens(scores, lengths)

    for module in pooling, training:
        monkeypatch.setattr(module, "pad_tokens", pad_few_tokens)
    probe = clone(PROBES[name]).set_params(**{"max_iter": 1} if name in ("attention", "multimax") else {})
    probe.fit(texts, labels)
    expected = [probe.decision_function([tokens]).item() for tokens in texts]
    np.testing.assert_allclose(probe.decision_function(texts), expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_fit_does_not_depend_on_the_length_buckets(monkeypatch):
    texts, labels = make_cue_texts(60, 6, seed=3)
    texts[::10] = [tokens.repeat(50, 1) for tokens in texts[::10]]
    probe = tlp.AttentionProbe(n_seeds=1, max_iter=1)
    bucketed = probe.fit(texts, labels).decision_function(texts)
    monkeypatch.setattr(pooling, "_PADDING_ALLOWANCE", 1 << 30)
    np.testing.assert_allclose(bucketed, probe.fit(texts, labels).decision_function(texts), atol=1e-2)


@pytest.mark.parametrize("name", ["attention", "multimax"])
def test_a_single_token_cue_is_found_at_ten_times_the_training_length(name):
    same_length, longer = make_cue_texts(200, LENGTH, seed=1), make_cue_texts(200, 10 * LENGTH, seed=1)
    assert fit_probe(name).score(*same_length) > 0.97
    assert fit_probe(name).score(*longer) > 0.93
    assert fit_probe("mean").score(*same_length) < 0.85
    assert fit_probe("mean").score(*longer) < 0.65


@pytest.mark.parametrize("name", ["multimax", "max"])
def test_a_cue_of_the_first_class_is_found_too(name):
    texts, labels = make_cue_texts(300, LENGTH)
    probe = clone(PROBES[name]).fit(texts, np.where(labels, "a cue", "no cue"))
    texts, labels = make_cue_texts(200, LENGTH, seed=1)
    assert probe.sign_ == -1
    assert probe.score(texts, np.where(labels, "a cue", "no cue")) > 0.85


@pytest.mark.parametrize("name", ["attention", "multimax", "max"])
def test_each_of_three_classes_is_recognized(name):
    assert fit_probe(name, 3).score(*make_cue_texts(150, LENGTH, class_count=3, seed=1)) > 0.8


def test_the_fit_depends_neither_on_the_cache_nor_on_the_units_nor_on_a_control():
    texts, labels = make_cue_texts(100, 10)
    held_out = (np.arange(100) < 20)[None]

    def fit_task(texts, *controls, **options):
        probe = tlp.AttentionProbe(n_seeds=1, patience=2, **options)
        return probe.fit_copies(texts, np.arange(2), [labels, *controls], held_out)[0].decision_function(texts)

    expected = fit_task(texts)
    np.testing.assert_array_equal(fit_task(texts, memory=1 << 10), expected)
    np.testing.assert_allclose(fit_task(texts, labels[::-1].copy()), expected, atol=0.05)
    scale = torch.logspace(-2, 3, 16)
    np.testing.assert_allclose(fit_task([(tokens + 20) * scale for tokens in texts]), expected, atol=0.05)


@pytest.mark.parametrize("name", PROBES)
def test_saved_probe_gives_the_same_scores(name, tmp_path):
    texts, _ = make_cue_texts(4, LENGTH, seed=1)
    loaded = tlp.load(fit_probe(name).save(tmp_path / "probe"))
    np.testing.assert_array_equal(loaded.predict_proba(texts), fit_probe(name).predict_proba(texts))


@pytest.mark.parametrize("token_probe", [tlp.LinearProbe(C=[0.01, 1], cv=2), LogisticRegression()])
def test_pooled_probe_takes_any_token_probe_and_a_sample_of_the_tokens(token_probe):
    texts, labels = make_cue_texts(60, 20, magnitude=0)
    texts = [tokens + 0.5 * label for tokens, label in zip(texts, labels, strict=True)]
    assert tlp.PooledProbe(probe=token_probe, max_tokens=150).fit(texts, labels).score(texts, labels) > 0.95


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda texts, y: tlp.AttentionProbe().fit(torch.cat(texts), y), "group_by_text"),
        (lambda texts, y: tlp.AttentionProbe(n_heads=0).fit(texts, y), "n_heads"),
        (lambda texts, y: tlp.MultiMaxProbe().fit(texts, y[1:]), "20 rows"),
        (lambda texts, y: tlp.MultiMaxProbe().fit([texts[0] * np.nan, *texts[1:]], y), "NaN"),
        (lambda texts, y: tlp.PooledProbe("max", decay=0.5).fit(texts, y), "applies only"),
        (lambda texts, y: tlp.PooledProbe(probe=tlp.AttentionProbe()).fit(texts, y), "single tokens"),
        (lambda texts, y: fit_probe("mean").predict([texts[0][:, :3]]), "width 16"),
    ],
)
def test_invalid_input_is_rejected(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*make_cue_texts(20, 6))
