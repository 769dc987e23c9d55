"""The verdicts of sweeps over many labels, of the control task of toy models, and of text baselines."""

from dataclasses import replace

import numpy as np
from sklearn.linear_model import RidgeClassifier

import tl_probing as tlp
from benchmarks.calibration.harness import FALSE_POSITIVES, POWER, make_groups, measure_rate
from benchmarks.calibration.probing import CLEAR_STRENGTH, draw_labeled_rows, draw_rows
from tests.support.planted import make_synthetic_activations

LABEL_COUNT = 16
TOKEN_COUNT = 8


def run_label_sweep(rng, strength):
    """Only the first label is encoded, at the first of two sites."""
    groups = make_groups(100)
    labels = {f"square {index}": rng.integers(2, size=len(groups)) for index in range(LABEL_COUNT)}
    matrices = [draw_rows(rng, labels["square 0"], groups, strength * (site == 0)) for site in range(2)]
    acts = make_synthetic_activations([None] * len(groups), *matrices, group=groups, **labels)
    return tlp.probe_sweep(acts, label=list(labels), C=1.0).verdict


def run_token_sweep(rng, strength):
    """The rows encode their token, which predicts 70% of the labels. `strength` encodes the label itself."""
    groups = make_groups(100)
    tokens = rng.integers(TOKEN_COUNT, size=len(groups))
    labels = (tokens + (rng.random(len(groups)) < 0.3)) % 2
    x = np.c_[np.eye(TOKEN_COUNT)[tokens], draw_rows(rng, labels, groups, 1.5 * strength)]
    acts = make_synthetic_activations(labels, x, unit="token", words=tokens.astype(str), group=groups)
    acts.provenance["model"]["tokenizer"] = None
    return tlp.probe_sweep(acts, C=1.0).verdict


def run_text_baseline(rng, strength, name):
    """A keyword and the length each predict 70% of the labels. The rows encode that cue, and `strength` the label."""
    groups = make_groups(100, mean_size=5)
    labels = rng.integers(2, size=len(groups))
    cues = (labels + (rng.random(len(groups)) < 0.3)) % 2
    texts = [
        " ".join([["no", "yes"][cue], *rng.integers(100, 130, size=rng.integers(4, 8) + 5 * cue).astype(str)])
        for cue in cues
    ]
    x = np.c_[10 * cues, draw_rows(rng, labels, groups, 1.5 * strength)]
    acts = replace(make_synthetic_activations(labels, x, group=groups), texts=texts)
    return tlp.probe_sweep(acts, C=1.0, baselines=name).baseline_verdicts[name]


def run_calibrated_bound(rng, strength):
    return tlp.mutual_information(*draw_labeled_rows(rng, strength), probe=RidgeClassifier()).verdict


def measure_rows(run_count=100, seed=0):
    rng = np.random.default_rng(seed)
    experiments = [
        ("probe_sweep, many labels", f"{LABEL_COUNT} labels, 2 sites, 20 test groups", run_label_sweep),
        ("probe_sweep, no tokenizer", "The token predicts 70% of labels", run_token_sweep),
        ("Bag-of-words baseline", "A keyword predicts 70%", lambda *args: run_text_baseline(*args, "bag of words")),
        ("Length baseline", "The length predicts 70%", lambda *args: run_text_baseline(*args, "length")),
        ("mutual_information", "A classifier without probabilities", run_calibrated_bound),
    ]
    for statistic, scenario, run in experiments:
        for measure, strength, count in ((FALSE_POSITIVES, 0, run_count), (POWER, CLEAR_STRENGTH, run_count // 4)):
            yield measure_rate(statistic, scenario, measure, [run(rng, strength).is_effect for _ in range(count)])
