from dataclasses import replace

import numpy as np
import pytest

import tl_probing as tlp
from tests.support.planted import make_synthetic_activations
from tests.support.toy_models import build_toy_model, draw_tokens

LABELS = np.arange(300) % 2


def sweep_with_texts(make_text, signal=6):
    rng = np.random.default_rng(0)
    acts = make_synthetic_activations(LABELS, rng.normal(size=(300, 4)) + signal * LABELS[:, None])
    acts = replace(acts, texts=[f"{make_text(label, rng)} {index:03}" for index, label in enumerate(LABELS)])
    sweep = tlp.probe_sweep(acts, C=1.0, baselines=["bag of words", "length"])
    return sweep, sweep.baselines.set_index("baseline")


@pytest.mark.parametrize("words", [("Please help", "please HARM"), ("\u6211\u5f88\u597d", "\u6211\u5f88\u574f")])
def test_keyword_leaves_the_activations_nothing_to_add(words):
    sweep, baselines = sweep_with_texts(lambda label, rng: words[label])
    assert baselines["accuracy"].tolist() == [1, 0.5]
    assert [verdict.label for verdict in sweep.baseline_verdicts.values()] == ["no clear effect", "effect"]
    assert not sweep.verdict.is_effect
    assert "does not clearly exceed the bag of words baseline" in sweep.summary()


def test_length_baseline_finds_a_class_of_medium_texts():
    sweep, baselines = sweep_with_texts(lambda label, rng: "word " * (10 if label else rng.choice([2, 40])), signal=0)
    assert baselines.loc["length", "accuracy"] == 1
    assert "is less accurate than the length baseline" in sweep.summary()


def test_vowel_signs_do_not_split_a_word():
    # These Hindi words have the same letters and vowel signs, in another order.
    words = ("\u0915\u093e\u0932\u0940", "\u0915\u0940\u0932\u093e")
    _, baselines = sweep_with_texts(lambda label, rng: words[label])
    assert baselines.loc["bag of words", "accuracy"] == 1


def test_baselines_are_scored_on_each_named_set():
    def make_acts(name, words, row_count):
        labels = LABELS[:row_count]
        x = np.random.default_rng(0).normal(size=(row_count, 4)) + 6 * labels[:, None]
        texts = [f"{words[label]} {name}{index:03}" for index, label in enumerate(labels)]
        return replace(make_synthetic_activations(labels, x), texts=texts)

    named_sets = {"same": make_acts("b", ("help", "harm"), 40), "swapped": make_acts("c", ("harm", "help"), 60)}
    sweep = tlp.probe_sweep(make_acts("a", ("help", "harm"), 300), named_sets, baselines=["bag of words", "majority"])
    columns = ["bag_of_words_accuracy", "bag_of_words_gap", "bag_of_words_is_above_baseline", "majority_gap"]
    assert sweep.held_out[columns].to_numpy().tolist() == [[1, 0, False, 0.5], [0, 1, True, 0.5]]
    assert "baselines on this set: bag of words 0.0%, majority 50.0%" in sweep.summary()


def test_word_order_is_beyond_both_baselines():
    sweep, baselines = sweep_with_texts(lambda label, rng: ["dog bites man", "man bites dog"][label])
    assert baselines["accuracy"].tolist() == [0.5, 0.5]
    assert baselines["is_above_baseline"].all()
    assert baselines["gap"].tolist() == [0.5, 0.5]
    assert sweep.verdict.is_effect


@pytest.mark.model
def test_token_rows_read_the_tokens_up_to_their_position(model_kind):
    tokens = draw_tokens(150, 6)
    labels = {
        "seen": (tokens == 3).cumsum(1) > 0,
        "next": tokens.roll(-1, 1) < 6,
        "late": np.tile(np.arange(6) > 2, (150, 1)),
    }
    acts = tlp.extract(build_toy_model(model_kind), tokens, "hook_embed", pos=slice(0, 5), labels=labels)
    baselines = tlp.probe_sweep(acts, label=list(labels), C=1.0, baselines=["bag of words", "length"]).baselines
    accuracy = baselines.set_index(["baseline", "label"])["accuracy"]
    assert accuracy["bag of words", "seen"] == accuracy["length", "late"] == 1
    assert accuracy["bag of words", "next"] < 0.65
