import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import tl_probing as tlp
from tests.probes.test_ccs import make_contrast_pairs
from tests.support.tiny_models import RESID
from tl_probing.experiments.probing.ccs.wordings import infer_wordings

SITES = [f"blocks.{layer}.hook_resid_post" for layer in range(3)]


def make_pairs(strengths=(0, 2, 0.25), n=240, width=12):
    """Return two pairs for each group, with a truth direction of the given strength at each site."""
    site_pairs = [make_contrast_pairs(n, width, strength) for strength in strengths]
    provenance = {
        "model": {"name": "planted", "revision": None, "class": "none", "dtype": "float32", "fingerprint": "0"},
        "data": {"group": "given"},
        "extraction": {"unit": "text", "pos": "-1", "pool": None, "heads": None, "bos": True},
    }

    def make_side(side_index, word):
        texts = [f"{example} {word} so" for example in range(n)]
        columns = {
            "example": range(n),
            "position": 1,
            "text": texts,
            "label": site_pairs[0][2],
            "group": np.arange(n) // 2,
        }
        tensors = {site: pair[side_index] for site, pair in zip(SITES, site_pairs, strict=False)}
        return tlp.Activations(tensors, pd.DataFrame(columns), texts, {}, provenance)

    return make_side(0, "is"), make_side(1, "is not")


def replace_columns(acts, **columns):
    return tlp.Activations(acts.tensors, acts.rows.assign(**columns), acts.texts, {}, acts.provenance)


def split_at(pair, index=160):
    return [tuple(side.select(part) for side in pair) for part in (slice(index), slice(index, None))]


@pytest.fixture(scope="module")
def sweep():
    return tlp.ccs_sweep(*make_pairs())


def test_planted_site_is_selected_and_noise_site_is_at_chance(sweep):
    noise_site, planted_site = sweep.table.iloc[0], sweep.table.iloc[1]
    assert sweep.best_site == SITES[1]
    assert planted_site[["accuracy", "pc_accuracy", "supervised_accuracy"]].tolist() == [1, 1, 1]
    assert (
        noise_site["ci_low"] < 0.5 < noise_site["ci_high"]
        and noise_site["random_low"] < 0.5 < noise_site["random_high"]
    )
    assert planted_site["loss_high"] < 0.15 < noise_site["loss_low"]
    assert 0.6 < planted_site["random_accuracy"] < 1
    assert "not clearly better than the principal component" in sweep.summary()
    assert "not clearly above chance" in tlp.ccs_sweep(*make_pairs([0])).summary()


@pytest.mark.parametrize(("n", "width", "strength"), [(160, 12, 0.25), (40, 64, 0.6)])
def test_baselines_match_scikit_learn(n, width, strength):
    train, test = split_at(make_pairs([strength], n + 300, width), n)
    row = tlp.ccs_sweep(*train, test).table.iloc[0]
    means = [side[SITES[0]].mean(0) for side in train]
    train_rows, test_rows = (
        [side[SITES[0]] - mean for side, mean in zip(pair, means, strict=True)] for pair in (train, test)
    )
    train_rows, test_rows = (((yes - no) / torch.cat(train_rows).std(0)).numpy() for yes, no in (train_rows, test_rows))
    labels, test_labels = train[0].rows["label"], test[0].rows["label"]
    component = PCA(1).fit(train_rows).components_[0]
    component *= np.sign(np.corrcoef(train_rows @ component > 0, labels)[0, 1])
    assert 0.6 < row["pc_accuracy"] == np.mean((test_rows @ component > 0) == test_labels) < 1
    scaler = StandardScaler().fit(train_rows)
    reference = LogisticRegression(alpha=1 / row["supervised_C"], tol=1e-8).fit(scaler.transform(train_rows), labels)
    assert row["supervised_accuracy"] == pytest.approx(
        reference.score(scaler.transform(test_rows), test_labels), abs=0.007
    )


def test_summary_warns_about_consistent_non_label_feature():
    pair = [replace_columns(side, label=np.arange(240) % 2) for side in make_pairs([6])]
    assert "may have found another feature" in tlp.ccs_sweep(*pair).summary()


def test_test_labels_affect_neither_sign_nor_site():
    train, test = split_at(make_pairs())
    sweep = tlp.ccs_sweep(*train, [replace_columns(side, label=~side.rows["label"]) for side in test])
    assert sweep.best_site == SITES[1]
    assert sweep.best[["accuracy", "pc_accuracy", "supervised_accuracy"]].tolist() == [0, 0, 0]


def test_groups_and_mirrored_pairs_stay_in_one_split(sweep):
    assert sweep.splits.groupby("group")["split"].nunique().max() == 1
    yes, no = (replace_columns(side, group=range(240)) for side in make_pairs([2]))
    no.texts = yes.texts[::-1]
    side = tlp.ccs_sweep(yes, no).splits.set_index("example")["split"].sort_index()
    assert side.tolist() == side.tolist()[::-1]


def test_training_pairs_that_overlap_test_are_dropped():
    train, test = split_at(make_pairs([2]), 161)
    test[1].texts = [*test[1].texts[:-1], train[0].texts[0].upper()]
    sweep = tlp.ccs_sweep(*train, test)
    assert set(sweep.splits.query("split == 'train'")["example"]) == set(range(1, 160))
    assert "with the test pairs: 2." in sweep.card["Split"]
    with pytest.raises(ValueError, match="Every training row"):
        tlp.ccs_sweep(*train, train)
    assert tlp.ccs_sweep(*train, train, allow_overlap=True).provenance["split"]["fit"]["rows"] == 161


def test_unlabeled_sweep_is_unoriented_and_has_no_accuracy():
    sweep = tlp.ccs_sweep(*(replace_columns(side, label=None) for side in make_pairs()))
    assert not sweep.oriented and sweep.best_site == SITES[1] and sweep.best["pc_agreement"] == 1
    assert not [name for name in sweep.table if "accuracy" in name]
    assert sweep.summary().startswith("Cannot tell: the pairs have no labels") and "UNORIENTED" in sweep._repr_html_()


def test_negations_may_have_opposite_or_missing_labels(sweep):
    yes, no = make_pairs()
    for labels in (~no.rows["label"], None):
        pd.testing.assert_frame_equal(tlp.ccs_sweep(yes, replace_columns(no, label=labels)).table, sweep.table)


def test_rare_class_and_few_pairs_give_finite_scores():
    pair = [replace_columns(side, label=np.arange(12) == 3) for side in make_pairs([2], n=12)]
    table = tlp.ccs_sweep(*pair, split_at(make_pairs([2], n=40), 20)[1]).table
    assert np.isfinite(table.drop(columns="site").to_numpy(dtype=float)).all()


def test_intervals_stay_within_the_range_of_their_scores():
    """Six test pairs give intervals that are wider than the distance from each mean to its limit."""
    table = tlp.ccs_sweep(*make_pairs([0, 1, 30], n=30)).table
    assert table["loss_low"].min() == 0
    assert table["random_high"].max() == 1
    assert table["loss"].between(table["loss_low"], table["loss_high"]).all()


def test_sweep_round_trips_and_escapes_labels(tmp_path):
    pair = [replace_columns(side, label=np.where(side.rows["label"], "<b>$yes$", "no")) for side in make_pairs()]
    sweep = tlp.ccs_sweep(*pair)
    loaded = tlp.load(sweep.save(tmp_path / "sweep"))
    assert loaded.card == sweep.card and loaded.best["accuracy"] == 1
    page = tlp.render_report("CCS", [loaded])
    assert "&lt;b&gt;$yes$" in page and "<b>" not in page


@pytest.mark.parametrize(
    ("make_invalid_arguments", "message"),
    [
        (lambda yes, no: (yes, no.select(slice(1, None))), "got 240 and 239"),
        (lambda yes, no: (yes, no.select(np.roll(np.arange(240), 2))), "labels do not match"),
        (lambda yes, no: (yes, replace_columns(no, group=np.arange(240) % 7)), "groups do not match"),
        (lambda yes, no: (yes, yes), "are identical"),
        (lambda yes, no: (replace_columns(yes, label=None), no), "Only the negations"),
        (lambda yes, no: [replace_columns(side, label=np.arange(240) % 3) for side in (yes, no)], "two classes"),
        (lambda yes, no: (yes, no, [replace_columns(side, label=None) for side in (yes, no)]), "Label both"),
        (
            lambda yes, no: (yes, no, [replace_columns(side, label="true") for side in (yes, no)]),
            "a test pair's is 'true'",
        ),
        (lambda yes, no: (["a"], ["not a"]), "model= and sites="),
    ],
)
def test_invalid_pairs_are_rejected(make_invalid_arguments, message):
    with pytest.raises(ValueError, match=message):
        tlp.ccs_sweep(*make_invalid_arguments(*make_pairs([2])))


def test_strings_and_activations_give_the_same_table(model, get_shared_model):
    yes, no = ([f"{text} It is {word}." for text in tlp.read_example().texts[:30]] for word in ("so", "not so"))
    labels, sites = np.arange(30) % 2, ["hook_embed", RESID]
    sweep = tlp.ccs_sweep(yes, no, model=model, sites=sites, labels=labels)
    sides = tlp.extract(model, yes, sites, labels=labels), tlp.extract(model, no, sites)
    from_activations = tlp.ccs_sweep(*sides, model=model)
    with pytest.raises(ValueError, match="another model"):
        tlp.ccs_sweep(*sides, model=get_shared_model("llama"))
    # Both sides share their passes, which changes the rounding of the activations.
    pd.testing.assert_frame_equal(sweep.table, from_activations.table, atol=1e-4)
    # Every text ends in a full stop, so its last embedding is constant.
    np.testing.assert_allclose(sweep.examples.query("site == 'hook_embed'")["score"], 0.5)
    held_out = sweep.examples[sweep.examples["site"] == sweep.best_site]
    predictions = sweep.predict(model, *([texts[example] for example in held_out["example"]] for texts in (yes, no)))
    np.testing.assert_allclose(predictions["score"], held_out["score"], atol=1e-4)
    with pytest.raises(ValueError, match="another model"):
        sweep.predict(get_shared_model("llama"), yes, no)
    with pytest.raises(ValueError, match="one row for each text"):
        tlp.ccs_sweep(yes, no, model=model, sites=RESID, pos="all")


def test_zero_shot_accuracy_matches_plain_forward_passes(model):
    yes, no = ([f"{text} It is {word}." for text in tlp.read_example().texts[:40]] for word in ("so", "not so"))

    def compute_log_probability(text):
        return -model(text, return_type="loss", loss_per_token=True).sum().item()

    margins = np.array([compute_log_probability(a) - compute_log_probability(b) for a, b in zip(yes, no, strict=True)])
    labels = (margins > np.median(margins)) ^ (np.arange(40) % 7 == 0)
    test = pd.DataFrame({"text": yes[20:], "label": labels[20:]}), no[20:]
    sweep = tlp.ccs_sweep(yes[:20], no[:20], test, model=model, sites=SITES[1], labels=labels[:20], wording=None)
    expected = (margins[20:] > margins[:20].mean()) == labels[20:]
    assert sweep.examples["zero_shot_right"].tolist() == expected.tolist()
    assert 0.6 < sweep.best["zero_shot_accuracy"] < 1 and "zero-shot accuracy is" in sweep.summary()


def make_two_wordings(has_column):
    """Return pairs whose second wording has another offset on each side, which is larger than the truth direction."""
    yes, no = make_pairs([1], n=400)
    is_second = np.arange(400) % 4 < 2
    offset = 3 * torch.randn(12, generator=torch.Generator().manual_seed(0)) * torch.tensor(is_second)[:, None]
    for side, sign, word in ((yes, 1, "is"), (no, -1, "is not")):
        side.tensors[SITES[0]] = side[SITES[0]] + sign * offset
        if has_column:
            side.rows["Template"] = is_second
        else:
            templates = np.where(is_second, "c{0} {1} a city in k{0}.", "The city of c{0} {1} in k{0}.")
            side.texts[:] = [template.format(index, word) for index, template in enumerate(templates)]
    return yes, no


@pytest.mark.parametrize("has_column", [False, True])
def test_each_wording_is_centered_by_default(has_column, tmp_path):
    yes, no = make_two_wordings(has_column)
    assert tlp.ccs_sweep(yes, no, wording=None).best["accuracy"] < 0.65
    sweep = tlp.load(tlp.ccs_sweep(yes, no).save(tmp_path / "sweep"))
    assert sweep.best[["accuracy", "pc_accuracy"]].min() > 0.95
    assert "Wordings: 2, each centered separately" in sweep.summary()
    assert sweep.probe.score(yes[SITES[0]], no[SITES[0]], yes.rows["label"]) > 0.95


@pytest.mark.parametrize(
    "templates",
    [
        [f"Film{index} was {'great' if index % 2 else 'dull'}. It is {{}}good." for index in range(60)],
        [f"{a} plus {b} is {{}}{a + b + error}" for a in range(1, 7) for b in range(a, 7) for error in (0, 2)],
    ],
    ids=["a frequent word determines the label", "every word is frequent"],
)
def test_content_words_do_not_create_wordings(templates):
    statements, negations = ([template.format(word) for template in templates] for word in ("", "not "))
    assert len(set(infer_wordings(statements, negations))) == 1


def test_four_discordant_pairs_are_not_clearly_better():
    train, (yes, no) = split_at(make_pairs([0.25], n=2160), 160)
    rows = tlp.ccs_sweep(*train, (yes, no)).examples
    is_ccs_only, is_both = rows["right"] & ~rows["pc_right"], rows["right"] & rows["pc_right"]
    indices = np.r_[np.flatnonzero(is_ccs_only)[:4], np.flatnonzero(is_both)[:36]]
    sweep = tlp.ccs_sweep(*train, (yes.select(indices), no.select(indices)))
    assert sweep.best["gain_over_pc"] == pytest.approx(0.1)
    assert "not clearly better than the principal component" in sweep.summary()
