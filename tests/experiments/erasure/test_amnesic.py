from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

import tl_probing as tlp
from tests.support.tiny_models import count_hooks
from tests.support.two_features import build_two_feature_model, sample_sentences

SITE = "blocks.1.hook_resid_post"
METHODS = ["leace", "inlp", "mean_projection"]


@pytest.fixture(scope="module", autouse=True)
def use_small_mlp():
    with pytest.MonkeyPatch.context() as patch:
        small_mlp = partial(tlp.MLPProbe, width=16, learning_rate=0.05, patience=1)
        patch.setattr("tl_probing.experiments.erasure.probes.MLPProbe", small_mlp)
        yield


@pytest.fixture(scope="module")
def planted_model(build_model, model_kind):
    return build_two_feature_model(build_model, model_kind)


@pytest.fixture(scope="module")
def results(planted_model):
    def erase(label, retained):
        train = sample_sentences(planted_model, 160, label)
        test = sample_sentences(planted_model, 60, label, seed=1)
        return tlp.amnesic(planted_model, train, test, [SITE], method=METHODS, retain=[retained])

    return {"tone": erase("tone", "shape"), "shape": erase("shape", "tone")}


def test_amnesic_distinguishes_a_used_feature_from_a_decodable_one(results):
    used, unused = results["tone"].table, results["shape"].table
    for table in (used, unused):
        assert table["method"].tolist() == METHODS
        assert (table[["linear_before", "mlp_before"]] > 0.95).all(axis=None)
        assert (table["linear_after"] < 0.5).all()
    assert used["exceeds_controls"].all()
    assert not unused["exceeds_controls"].any()
    assert (used["ci_low"] > 0.4).all()
    assert (unused["change"].abs() < 0.1).all()
    assert results["tone"].summary().startswith(f"Effect at {SITE} (as in 3 of 3 runs): ")
    assert "the model relies" in results["tone"].summary()
    assert "no evidence that the model uses" in results["shape"].summary()


def test_restoring_the_label_recovers_the_metric_and_the_retained_feature_stays_decodable(results):
    result = results["tone"]
    assert result.table["recovery"].between(0.9, 1.1).all()
    assert (result.table["permuted"] > result.table["change"]).all()
    assert (result.probes.query("property == 'shape'")["after"] > 0.95).all()
    assert (result.table[["completeness", "selectivity"]] > 0.85).all(axis=None)
    harmonic = 2 * result.table.eval("completeness * selectivity / (completeness + selectivity)")
    np.testing.assert_allclose(result.table["reliability"], harmonic)


def test_probe_ignores_rounding_error_after_erasure(build_model, model_kind):
    model = build_two_feature_model(build_model, model_kind, noise=0)
    data = sample_sentences(model, 150, "tone")
    assert tlp.check_erasure(tlp.extract(model, data, SITE), SITE, method="mean_projection").table["accuracy"][1] < 0.5


@torch.no_grad()
def compute_reference_losses(model, text, site, eraser, positions):
    """Return each position's loss from `run_with_hooks`, intact and with only `positions` erased."""

    def erase(x, hook):
        x = x.clone()
        rows = x[0, positions].flatten(1)
        x[0, positions] = (rows - (rows - eraser.mean) @ eraser.reads @ eraser.writes.T).view_as(x[0, positions])
        return x

    tokens = model.to_tokens(text)
    runs = [model.run_with_hooks(tokens, fwd_hooks=hooks)[0, :-1] for hooks in ([], [(site, erase)])]
    return np.array([torch.nn.functional.cross_entropy(run, tokens[0, 1:], reduction="none") for run in runs])


@pytest.mark.parametrize("site", ["blocks.0.hook_resid_pre", "blocks.1.attn.hook_z"])
def test_amnesic_matches_a_reference_loop_that_skips_bos_and_word_internal_tokens(model, site):
    data = tlp.read_example()
    hooks_before = count_hooks(model)
    train, test = data[:70], data[70:82]
    result = tlp.amnesic(model, train, test, site, n_controls=2, retain=[])
    assert (count_hooks(model), result.provenance["path"]) == (hooks_before, "packed")

    words = tlp.extract(model, test, site).rows
    by_text, by_word = [], []
    for example, rows in words.groupby("example"):
        losses = compute_reference_losses(
            model, test.texts[example], site, result.eraser(site), rows["position"].tolist()
        )
        by_text.append(losses[:, 1:].mean(axis=1))
        scored = rows[rows["position"] < losses.shape[1]]
        by_word.append(scored.assign(change=np.diff(losses, axis=0)[0, scored["position"]]))
    np.testing.assert_allclose(result.examples[["intact", "erased"]], by_text, atol=1e-4)
    assert result.table["change"][0] == pytest.approx(np.diff(by_text).mean(), abs=1e-4)
    expected = pd.concat(by_word).groupby("label")["change"].agg(["mean", "size"])
    by_class = result.by_class.query("condition == 'erased'").set_index("label").sort_index()
    np.testing.assert_allclose(by_class[["change", "n"]], expected, atol=1e-4)


def make_texts(model, n, seed=0):
    """Return texts labeled by the tone of their last word, with that word in the column `last`."""
    words = sample_sentences(model, n, "tone", seed)
    last = words.rows.groupby("example").last()
    return pd.DataFrame({"text": words.texts, "label": last["tone"].map(dict(enumerate("abc"))), "last": last["text"]})


def test_text_rows_are_erased_and_scored_at_the_last_token(planted_model):
    result = tlp.amnesic(planted_model, make_texts(planted_model, 300), None, [SITE], n_controls=5)
    assert result.provenance["metric"] == tlp.KL.name
    assert result.table["exceeds_controls"].item()
    by_class = result.by_class.query("condition == 'erased'").set_index("label")["change"]
    np.testing.assert_allclose(by_class.sort_index(), result.examples.groupby("label")["erased"].mean())
    probed = tlp.probe_sweep(tlp.extract(planted_model, make_texts(planted_model, 300), SITE))
    assert set(result.examples["example"]) == set(probed.examples["example"])


def test_answers_stay_aligned_with_texts_after_splitting_and_sampling(planted_model):
    data = make_texts(planted_model, 200)
    answers = (" " + data["last"]).tolist()
    result = tlp.amnesic(planted_model, data, None, SITE, metric=tlp.LogProb(answers), n_controls=2, max_tokens=25)
    hooks = [[], [result.eraser(SITE).at(SITE, pos=-1)]]
    expected = tlp.run_variants(planted_model, data["text"].tolist(), hooks, metric=tlp.LogProb(answers))
    assert result.table["n_texts"].item() == 25
    np.testing.assert_allclose(
        result.examples[["intact", "erased"]].T, expected[:, result.examples["example"]], atol=1e-4
    )


@pytest.mark.parametrize(
    ("family", "dtype", "extraction_options", "metric"),
    [("llama", torch.float32, {"pool": "mean"}, tlp.KL()), ("gpt2", torch.bfloat16, {"pos": "all"}, tlp.Loss())],
)
def test_pooled_and_token_rows_erase_every_token_but_bos(get_shared_model, family, dtype, extraction_options, metric):
    model = get_shared_model(family, dtype=dtype)
    prompts = tlp.read_example().texts[:50]
    data = tlp.Examples.from_texts(prompts, [len(text) % 2 for text in prompts])
    result = tlp.amnesic(model, data[:44], data[44:], SITE, n_controls=2, **extraction_options)
    expected = tlp.run_variants(model, prompts[44:], [[result.eraser(SITE).at(SITE, pos="all")]], metric=metric)[0]
    assert result.provenance["metric"] == metric.name
    np.testing.assert_allclose(result.examples["erased"], expected, rtol=5e-3)
    assert (result.examples["erased"] != result.examples["intact"]).all()


@pytest.fixture(scope="module")
def multi_run_result(planted_model):
    train = sample_sentences(planted_model, 80, "tone")
    held_out = {"$new$ <b>": sample_sentences(planted_model, 25, "tone", seed=1), "seen": train[:25]}
    shapes = [sample_sentences(planted_model, 80, "shape"), sample_sentences(planted_model, 25, "shape", seed=1)]
    sites = ["blocks.2.hook_resid_post", "blocks.0.hook_resid_post"]
    options = {"metric": tlp.Accuracy(), "retain": {"form": shapes}, "n_controls": 2}
    return tlp.amnesic(planted_model, train, held_out, sites, seed=[3, 1], **options)


def test_table_has_a_row_for_each_run_and_the_subsets_are_disjoint(multi_run_result):
    table = multi_run_result.table
    assert table[["site", "seed", "held_out"]].to_numpy().tolist() == [
        [f"blocks.{layer}.hook_resid_post", seed, name]
        for layer in (2, 0)
        for seed in (3, 1)
        for name in ("$new$ <b>", "seen")
    ]
    assert len(multi_run_result.draws) == len(table) * 3 * 2
    assert (multi_run_result.probes.query("property == 'form'")["after"] > 0.9).all()
    assert list(multi_run_result.conclusions) == list(table["site"].unique())
    for split in multi_run_result.provenance["splits"]:
        assert split["eraser_fit"]["groups"] + split["probe_fit"]["groups"] == 80 - 25
        eraser = multi_run_result.eraser(table["site"][0], seed=split["seed"])
        assert eraser.provenance["fit"]["rows"] == split["eraser_fit"]["rows"]
    assert not torch.equal(*(multi_run_result.eraser(table["site"][0], seed=seed).reads for seed in (3, 1)))


def test_result_saves_plots_and_renders(multi_run_result, results, tmp_path):
    loaded = tlp.load(multi_run_result.save(tmp_path / "amnesic"))
    for name in ("table", "effects", "by_class", "draws", "probes", "examples"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(multi_run_result, name))
    page = tlp.render_report("Report", [loaded])
    assert "$new$ &lt;b&gt;" in page
    assert "$new$ <b>" not in page
    erased = next(line for line in loaded.plot().axes[0].lines if line.get_label() == "Erased")
    expected = loaded.table.query("seed == 1 and held_out != 'seen'")["change"]
    np.testing.assert_allclose(erased.get_ydata(), expected[::-1])
    points = [line.get_xydata()[0] for line in results["tone"].plot_reliability().axes[0].lines]
    np.testing.assert_allclose(points, results["tone"].table[["selectivity", "completeness"]])
    assert len(results["tone"].plot().axes) == 5


def test_each_named_metric_gets_the_result_that_it_gets_alone(planted_model, tmp_path):
    train = sample_sentences(planted_model, 60, "tone")
    held_out = {name: sample_sentences(planted_model, 20, "tone", seed) for seed, name in enumerate("ab", start=1)}
    metrics = {"loss": tlp.Loss(), "accuracy": {"b": tlp.Accuracy(slice(2, None)), "a": tlp.Accuracy()}}
    run = partial(tlp.amnesic, planted_model, train, held_out, SITE, n_controls=2, retain=[])
    result = tlp.load(run(metric=metrics, expected_change={"loss": "decrease"}).save(tmp_path / "amnesic"))
    assert result.table[["metric", "held_out"]].to_numpy().tolist() == [[key, name] for key in metrics for name in "ab"]
    expected, selected = run(metric=metrics["accuracy"]), result.select_metric("accuracy")
    assert "metric" not in expected.table
    for name in ("table", "effects", "by_class", "draws", "probes", "examples"):
        pd.testing.assert_frame_equal(getattr(selected, name), getattr(expected, name))
    loss_line, accuracy_line = result.summary().splitlines()
    assert "opposite to the expected" in loss_line and "opposite to the expected" not in accuracy_line
    labels = [axes.get_xlabel() for axes in result.plot().axes[:4]]
    assert labels == 2 * ["Change in loss"] + 2 * ["Change in accuracy"]


def test_metric_can_be_a_function_of_the_logits(planted_model, tmp_path):
    train, test = sample_sentences(planted_model, 40, "tone"), sample_sentences(planted_model, 6, "tone", seed=1)
    result = tlp.amnesic(planted_model, train, test, SITE, metric=lambda logits: logits[:, -1].amax(1), n_controls=2)
    with torch.no_grad():
        expected = [planted_model(text)[0, -1].max() for text in test.texts]
    np.testing.assert_allclose(result.examples["intact"], expected, atol=1e-4)
    assert result.table["change"].item() < -1
    assert "<table>" in tlp.load(result.save(tmp_path / "amnesic"))._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "pca"}, "method must be one of"),
        ({"expected_change": "up"}, "expected_change must be"),
        ({"n_controls": 1}, "at least 2"),
        ({"sites": "blocks.9.hook_resid_post"}, "Unknown site"),
        ({"pool": "max"}, "no edit of the tokens"),
        ({"metric": tlp.Loss()}, "cannot change"),
        ({"metric": lambda logits: logits.mean()}, "number for each text"),
        ({"metric": {"test": tlp.KL(), "other": tlp.KL()}}, "one for each held-out set"),
        ({"metric": {"kl": {"other": tlp.KL()}}}, "one for each held-out set"),
        ({"metric": {}}, "at least one key"),
        ({"metric": {"kl": tlp.KL()}, "expected_change": {"loss": "increase"}}, r"has the keys \['loss'\]"),
        ({"retain": ["color"]}, "no column 'color'"),
        ({"test": {}}, "at least one"),
        ({"test": ["No labels here."]}, "no labels"),
        ({"train": pd.DataFrame({"text": list("abcdefgh"), "label": 1})}, "one class"),
    ],
)
def test_amnesic_rejects_invalid_arguments(planted_model, arguments, message):
    with pytest.raises(ValueError, match=message):
        tlp.amnesic(
            planted_model, **{"train": make_texts(planted_model, 40), "sites": SITE, "n_controls": 2} | arguments
        )


def test_plot_draws_on_one_axes_or_on_one_for_each_subplot(results, multi_run_result):
    figure = Figure()
    single, *all_axes = figure.subplots(2, 3).flat
    assert multi_run_result.plot(ax=single) is figure
    assert len(single.get_legend().get_texts()) == 6
    results["tone"].plot(ax=all_axes)
    assert len({axes.get_xlim() for axes in all_axes[:3]}) == 1
    assert len(all_axes[3].get_legend().get_texts()) == len(all_axes[3].lines)
    with pytest.raises(ValueError, match="requires 5 axes"):
        results["tone"].plot(ax=all_axes[:2])
