import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tl_probing as tlp
from tests.support.tiny_models import RESID, TEXTS

SITES = [f"blocks.{layer}.hook_resid_post" for layer in range(3)]


def make_planted_activations(strengths=(0, 2, 0.5), text_count=150, seed=0, unit="word", prefix=""):
    """Return six rows for each text, in three classes, with a class signal of the given strength at each site."""
    rng = np.random.default_rng(seed)
    example = np.arange(text_count).repeat(6)
    label = rng.integers(3, size=len(example))
    words = [f"w{index}" for index in rng.integers(40, size=len(example))]
    rows = pd.DataFrame({"example": example, "position": 1, "text": words, "label": label, "group": example})
    tensors = {
        site: torch.tensor(rng.normal(size=(len(rows), 12)) + strength * np.eye(3, 12)[label], dtype=torch.float32)
        for site, strength in zip(SITES, strengths, strict=True)
    }
    provenance = {
        "model": {"name": "planted", "revision": None, "class": "none", "dtype": "float32", "fingerprint": "0"},
        "data": {},
        "extraction": {"unit": unit, "pos": None, "pool": "last", "heads": None, "bos": True},
    }
    return tlp.Activations(tensors, rows, [f"{prefix}text {n}" for n in range(text_count)], {}, provenance)


def test_planted_site_is_selected_and_matches_scikit_learn():
    train, test = make_planted_activations(), make_planted_activations(seed=1, prefix="other ")
    sweep = tlp.probe_sweep(train, test, C=0.1)
    assert sweep.best_site == SITES[1]
    for row in sweep.table.itertuples():
        reference = make_pipeline(StandardScaler(), LogisticRegression(alpha=10)).fit(
            train[row.site], train.rows["label"]
        )
        assert row.accuracy == pytest.approx(reference.score(test[row.site], test.rows["label"]), abs=0.004)
        assert row.ci_low < row.accuracy < row.ci_high
        assert row.selectivity == pytest.approx(row.accuracy - row.control_accuracy)
    assert sweep.table["majority"][0] == test.rows["label"].value_counts(normalize=True).max()
    assert sweep.table["selectivity_low"][0] < 0.1 < sweep.table["selectivity_low"][1]


@pytest.mark.parametrize("cv", [None, 3])
def test_test_rows_do_not_affect_model_selection(cv):
    train = make_planted_activations()
    first, second = (
        tlp.probe_sweep(train, make_planted_activations(s, seed=1, prefix="other "), cv=cv)
        for s in [(0, 2, 0), (0, -2, 9)]
    )
    assert second.table["accuracy"].idxmax() == 2
    assert first.best_site == second.best_site == SITES[1]
    pd.testing.assert_frame_equal(first.tried, second.tried)
    np.testing.assert_array_equal(first.probe.coef_, second.probe.coef_)


def test_control_task_is_solved_from_word_identity():
    acts = make_planted_activations()
    acts.tensors[SITES[0]] = torch.eye(40)[acts.rows["text"].str[1:].astype(int).tolist()]
    row = tlp.probe_sweep(acts, C=1).table.iloc[0]
    assert row["control_accuracy"] == 1
    assert row["accuracy"] < 0.45


def test_whole_texts_use_shuffled_label_control():
    sweep = tlp.probe_sweep(make_planted_activations(unit="text"))
    assert sweep.best["control_accuracy"] < 0.45
    assert "Shuffled labels" in sweep.card["Control task"]


def test_groups_and_duplicate_texts_stay_in_one_split():
    acts = make_planted_activations()
    acts.texts[:] = [f"Text  {n // 3}" if n % 2 else f"text {n // 3}" for n in range(150)]
    splits = tlp.probe_sweep(acts).splits
    assert set(splits["split"]) == {"train", "dev", "test"}
    assert splits.groupby(splits["example"] // 3)["split"].nunique().max() == 1


def test_training_rows_that_overlap_test_are_dropped():
    sweep = tlp.probe_sweep(make_planted_activations(), make_planted_activations(text_count=50, seed=1))
    assert sweep.splits.query("split != 'test'")["example"].min() == 50
    assert "dropped for sharing a text or group with the test rows: 300." in sweep.card["Split"]
    with pytest.raises(ValueError, match="allow_overlap"):
        tlp.probe_sweep(make_planted_activations(), make_planted_activations())


def test_named_group_overlap_ignores_case():
    train, test = make_planted_activations(), make_planted_activations(text_count=50, seed=1, prefix="other ")
    for acts, city in ((train, "city "), (test, "CITY ")):
        acts.rows["group"] = city + acts.rows["group"].astype(str)
        acts.provenance["data"]["group"] = "city"
    assert tlp.probe_sweep(train, test).provenance["split"]["dropped_for_overlap"] == 300


def test_sweep_round_trips_and_escapes_labels(tmp_path):
    acts = make_planted_activations()
    acts.rows["label"] = acts.rows["label"].map({0: "<script>alert(1)</script>", 1: "$x_$", 2: "=1+1"})
    sweep = tlp.probe_sweep(acts)
    loaded = tlp.load(sweep.save(tmp_path / "sweep"))
    pd.testing.assert_frame_equal(loaded.table, sweep.table)
    np.testing.assert_array_equal(loaded.probe.predict(acts[SITES[1]]), sweep.probe.predict(acts[SITES[1]]))
    page = tlp.render_report("<i>title</i>", [loaded])
    assert page == tlp.render_report("<i>title</i>", [sweep])
    assert "&lt;script&gt;" in page
    assert "<script" not in page and "<i>" not in page and "http" not in page.replace("base64,", " ").split("data:")[0]


def test_check_erasure_uses_disjoint_eraser_probe_and_test_rows():
    acts = make_planted_activations(text_count=600)
    check = tlp.check_erasure(acts, SITES[1])
    intact, erased, control = check.table["accuracy"]
    assert erased < 0.42 < 0.6 < control
    assert intact > 0.8
    split = check.provenance["split"]
    assert sum(split[part]["rows"] for part in ("eraser_fit", "probe_fit", "test")) == len(acts)
    assert check.eraser.provenance["fit"]["rows"] == split["eraser_fit"]["rows"]
    assert set(check.examples["example"]) == set(tlp.probe_sweep(acts).examples["example"])


def test_invalid_rows_are_rejected():
    def replace_columns(**columns):
        acts = make_planted_activations()
        acts.rows = acts.rows.assign(**columns)
        return acts

    for acts, message in [
        (replace_columns(label="a"), "only one class"),
        (replace_columns(label=None), "no labels"),
        (replace_columns(group=1), "groups"),
    ]:
        with pytest.raises(ValueError, match=message):
            tlp.probe_sweep(acts)
    other = make_planted_activations(prefix="other ")
    other.provenance["model"]["fingerprint"] = "1"
    with pytest.raises(ValueError, match="another model"):
        tlp.probe_sweep(make_planted_activations(), other)


def test_predict_scores_each_word(model, build_model):
    examples = tlp.read_example()
    acts = tlp.extract(model, examples, RESID)
    sweep = tlp.probe_sweep(acts)
    scored = sweep.predict(model, examples.texts[:5])
    subset = acts.select(acts.rows["example"] < 5)
    assert scored["text"].tolist() == subset.rows["text"].tolist()
    np.testing.assert_allclose(scored.filter(like="p("), sweep.probe.predict_proba(subset[sweep.best_site]), atol=1e-4)
    with pytest.raises(ValueError, match="another model"):
        sweep.predict(build_model(seed=1), TEXTS)


def test_predict_reuses_training_extraction_options(model):
    texts = tlp.read_example().texts
    acts = tlp.extract(model, texts, RESID, pos=slice(-3, None), pool="mean", labels=[t[-1] == "?" for t in texts])
    sweep = tlp.probe_sweep(acts)
    expected = sweep.probe.predict_proba(acts[sweep.best_site][:4])[:, 1]
    np.testing.assert_allclose(sweep.predict(model, texts[:4])["p(True)"], expected, atol=1e-4)
