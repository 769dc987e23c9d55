"""Erasers of the graph, on rows with a planted dependence on the graph and the word."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tl_probing.experiments.erasure.check import build_accuracy_table
from tl_probing.experiments.interventions.controlled.comparison import compare_with_controls
from tl_probing.graphs.causal.erasure_result import add_completeness, select_erasure_row
from tl_probing.graphs.causal.family_erasers import build_family_concept, fit_erasers

OUTPUT_SITE = "blocks.2.hook_resid_post"


@pytest.mark.parametrize("row_count", [20, 40, 100, 600])
def test_erasers_match_leace_and_equalize_graphs_at_each_word(row_count):
    rng = np.random.default_rng(0)
    labels, words = rng.integers(2, size=row_count), rng.integers(3, size=row_count)
    means = rng.normal(size=(2, 3, 24)) + 3 * rng.normal(size=(3, 24))
    rows = torch.from_numpy(5 + means[labels, words] + rng.normal(size=(row_count, 24))).float()
    concepts = [build_family_concept(values, words) for values in (labels, rng.permutation(labels))]
    real, control = fit_erasers(rows, concepts)
    torch.testing.assert_close(control(rows), tlp.leace(rows, concepts[1], continuous=True)(rows), atol=5e-3, rtol=0)
    erased = real(rows)
    for is_selected in (words >= 0, *(words == word for word in range(3))):
        first, second = (erased[is_selected & (labels == label)].mean(0) for label in (0, 1))
        torch.testing.assert_close(first, second, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("accuracies", "expected_site", "expected_label"),
    [
        ({"a": 0.5, "b": 0.7, OUTPUT_SITE: 0.5}, "a", "effect"),
        ({"a": 0.5, "b": 0.5, OUTPUT_SITE: 0.5}, "b", "effect"),
        ({"a": 0.7, "b": 0.7, OUTPUT_SITE: 0.5}, "b", "cannot tell"),
        ({OUTPUT_SITE: 0.5}, OUTPUT_SITE, "cannot tell"),
        ({"a": 0.7, "blocks.2.hook_out": 0.5, "ln_final.hook_normalized": 0.5}, "a", "cannot tell"),
    ],
)
def test_only_erased_inner_sites_support_a_claim(accuracies, expected_site, expected_label):
    rng = np.random.default_rng(0)
    runs = [
        (site, condition, draw)
        for site in accuracies
        for condition, draw in [("real", 0), *(("random", draw) for draw in range(39))]
    ]
    keys = pd.DataFrame(runs, columns=["site", "condition", "draw"])
    effects = keys["site"].map({"a": -3, "b": -4}).fillna(-5) * (keys["condition"] == "real")
    changes = rng.normal(size=(len(keys), 20)) + effects.to_numpy()[:, None]
    table, _ = compare_with_controls(keys, {"change": changes}, np.arange(20))
    groups = np.arange(1000)
    checks = {
        site: SimpleNamespace(
            table=build_accuracy_table(rng.random((3, 1000)) < [[0.95], [accuracy], [0.95]], groups % 2, groups)
        )
        for site, accuracy in accuracies.items()
    }
    table = add_completeness(table, checks)
    row, verdict = select_erasure_row(table, OUTPUT_SITE)
    assert (row["site"], verdict.label) == (expected_site, expected_label)
    expected_verdicts = ["effect" if accuracy == 0.5 else "cannot tell" for accuracy in accuracies.values()]
    assert table["verdict"].dropna().tolist() == expected_verdicts
