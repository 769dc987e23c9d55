import re

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

import tl_probing as tlp
from tests.support.pass_observer import count_tokens, interrupt_after, record_passes
from tests.support.tiny_models import TEXTS, WIDTH
from tl_probing.experiments.interventions.generation.runs import _scale_hook
from tl_probing.experiments.interventions.generation.scoring import compute_repetition
from tl_probing.hooks.scaled import ScaledEdit

SITE, LAST_SITE = "blocks.1.hook_resid_post", "blocks.2.hook_resid_post"
VECTOR = torch.linspace(-2, 2, WIDTH).roll(5)
OPTIONS = {"pos": -1, "max_new_tokens": 4, "n_random": 2}


def score_length(prompts, replies):
    return [len(reply) for reply in replies]


def run_sweep(model, prompts=TEXTS, edits=None, **options):
    edits = {SITE: VECTOR} if edits is None else edits
    return tlp.generation_sweep(model, prompts, edits, **{"scorer": score_length} | OPTIONS | options)


def get_token_direction(model, token_id):
    """Return a vector that makes the last block's output predict this token."""
    weights = model.unembed.W_U.detach()
    direction = weights[:, token_id] - weights.mean(1)
    return 200 * direction / direction.norm()


@pytest.fixture(scope="module")
def result(model):
    vector = tlp.SteeringVector(VECTOR, torch.stack([VECTOR.roll(shift) for shift in (7, 13)]), {})
    prompted = [f"Be brief. {text}" for text in TEXTS]
    return run_sweep(model, edits={SITE: vector}, strengths=[0, 2], prompting_baseline=prompted)


@pytest.fixture(scope="module")
def planted(model):
    """A sweep in which the last site's vector writes one word, and the other site's is arbitrary."""
    (token_id,) = model.tokenizer.encode(" the", add_special_tokens=False)
    edits = {SITE: VECTOR, LAST_SITE: get_token_direction(model, token_id)}

    def count_word(prompts, replies):
        return [reply.split().count("the") for reply in replies]

    prompts = tlp.read_example().texts[:16]
    return run_sweep(model, prompts, edits, scorer=count_word, strengths=[-1, 1], n_random=19)


def test_tables_hold_every_reply_and_its_means(model, result):
    assert {"site", "strength", "condition", "value", "ci_low", "ci_high", "fluency_loss"} <= set(result.table)
    assert result.table["condition"].tolist() == ["real", "random", "shuffled"] * 2 + ["prompting"]
    examples = result.examples
    assert len(examples) == (2 * 5 + 1) * len(TEXTS)
    assert examples["value"].tolist() == examples["text"].str.len().tolist()
    means = examples.groupby(["strength", "condition"], sort=False, dropna=False)[["value", "fluency_loss"]].mean()
    np.testing.assert_allclose(result.table[["value", "fluency_loss"]], means)

    def get_texts(query):
        return examples.query(query)["text"].tolist()

    def generate(hooks=(), prompts=TEXTS):
        return tlp.generate(model, prompts, hooks, max_new_tokens=4)

    assert get_texts("strength == 0") == generate() * 5
    assert get_texts("strength == 2 and condition == 'real'") == generate([tlp.Steer(VECTOR, 2).at(SITE, pos=-1)])
    control = tlp.Steer(VECTOR.roll(13), 2).at(SITE, pos=-1)
    assert get_texts("strength == 2 and condition == 'shuffled' and draw == 1") == generate([control])
    assert get_texts("condition == 'prompting'") == generate(prompts=[f"Be brief. {text}" for text in TEXTS])


def test_prompting_baseline_equal_to_the_prompts_changes_nothing(model):
    row = run_sweep(model, prompting_baseline=TEXTS, do_sample=True).table.iloc[-1]
    assert (row["condition"], row["change"]) == ("prompting", 0)
    assert row["fluency_change"] == pytest.approx(0, abs=1e-4)


def test_only_the_planted_vector_has_an_effect(planted):
    effects = planted.table.query("verdict == 'effect'")
    assert effects[["site", "strength"]].to_numpy().tolist() == [[LAST_SITE, 1]]
    assert planted.summary().startswith("Effect: ")
    assert effects["repetition"].item() == 0.5
    assert "50% of 3-grams repeat" in planted.summary()


def test_selection_reports_held_out_prompts_and_applies_constraints(planted):
    best = planted.select_best()
    assert best.choice == {"site": LAST_SITE, "strength": 1}
    held_out = best.prompts.query("split == 'held out'")["example"]
    rows = planted.examples.query("site == @LAST_SITE and strength == 1 and condition == 'real'")
    real = best.table.query("condition == 'real'").set_index("metric")["value"]
    assert len(held_out) == 8
    assert real["fluency_loss"] == pytest.approx(rows[rows["example"].isin(held_out)]["fluency_loss"].mean())
    assert planted.select_best(constraints={"repetition": 0.45}).choice != best.choice
    assert planted.compare_replies(**best.choice)[f"{LAST_SITE}, strength 1"].tolist() == rows["text"].tolist()


def test_hook_lists_are_scaled_and_controlled_together(model):
    def build_hooks(strength):
        return tlp.build_hooks(model, tlp.Steer(VECTOR, strength), "blocks.*.hook_resid_post", pos="all")

    result = run_sweep(model, edits={"all layers": build_hooks(1)}, pos=None, strengths=[0.5])
    assert result.table[["variant", "condition"]].to_numpy().tolist() == [
        ["all layers", "real"],
        ["all layers", "random"],
    ]
    texts = result.examples["text"].to_numpy().reshape(3, -1).tolist()
    assert texts[0] == tlp.generate(model, TEXTS, build_hooks(0.5), max_new_tokens=4)
    assert len(set(map(tuple, texts))) == 3
    (label,) = result.plot().axes[0].get_yticklabels()
    assert label.get_text().split() == ["all", "layers,", "strength", "0.5"]


def test_empty_replies_are_scored(model):
    result = run_sweep(model, edits={LAST_SITE: get_token_direction(model, model.tokenizer.eos_token_id)})
    real = result.table.iloc[0]
    assert result.examples["text"][: len(TEXTS)].tolist() == [""] * len(TEXTS)
    assert (real["value"], real["empty_fraction"]) == (0, 1)
    assert np.isnan(real["fluency_loss"])
    assert "All of its replies are empty" in result._repr_html_()


@pytest.mark.parametrize("error", [ConnectionError, KeyboardInterrupt])
def test_a_failing_scorer_loses_no_text(model, error, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def fail_on_large_batches(prompts, replies):
        if len(replies) > 3:
            raise error
        return score_length(prompts, replies)

    with pytest.raises(error) as caught:
        run_sweep(model, scorer=fail_on_large_batches)
    unscored = tlp.load(re.search(r"tlp\.load\('(.*)'\)\.rescore", caught.value.__notes__[0])[1])
    assert "the replies have no scores" in unscored._repr_html_()
    pd.testing.assert_frame_equal(unscored.rescore(score_length).table, run_sweep(model).table)


def test_a_scorer_may_reject_the_sample_sentences(model):
    scores = dict(run_sweep(model).examples[["text", "value"]].to_numpy())
    scores |= {text: len(text) for text in tlp.generate(model, TEXTS, max_new_tokens=4)}
    result = run_sweep(model, scorer=lambda _, replies: [scores[reply] for reply in replies])
    assert result.examples["value"].tolist() == result.examples["text"].str.len().tolist()


def test_missing_scores_are_counted(result):
    rescored = result.rescore(
        lambda prompts, replies: [np.nan if p == TEXTS[0] else len(r) for p, r in zip(prompts, replies, strict=True)]
    )
    assert "omit 11 of 44 replies" in rescored.summary()
    assert rescored.table["value"][3] == result.examples.query("strength == 2")["value"].iloc[1:4].mean()


def test_a_store_resumes_with_any_scorer(model, tmp_path):
    options = {"n_random": 39, "do_sample": True, "prompting_baseline": TEXTS[::-1]}
    expected = run_sweep(model, **options)
    with interrupt_after(model, 8), pytest.raises(KeyboardInterrupt):
        run_sweep(model, store=tmp_path, **options)
    assert len(list(tmp_path.glob("shard-*"))) == 1
    resumed = run_sweep(model, store=tmp_path, **options)
    pd.testing.assert_frame_equal(resumed.examples, expected.examples, atol=1e-4)
    with record_passes(model) as passes:
        doubled = run_sweep(model, store=tmp_path, scorer=lambda _, replies: [2 * len(r) for r in replies], **options)
    assert doubled.examples["value"].tolist() == (2 * expected.examples["value"]).tolist()
    assert count_tokens(passes) < 200
    for change in ({"seed": 1}, {"max_new_tokens": 5}, {"during": "prompt"}, {"strengths": [2]}):
        with pytest.raises(ValueError, match="was made with different"):
            run_sweep(model, store=tmp_path, **options | change)
    with tlp.editing(model, [tlp.Steer(VECTOR).at(SITE, pos=-1)]), pytest.raises(ValueError, match="other numbers"):
        run_sweep(model, store=tmp_path, **options)


def test_a_saved_result_is_complete(result, tmp_path):
    loaded = tlp.load(result.save(tmp_path / "result"))
    assert loaded.summary() == result.summary()
    pd.testing.assert_frame_equal(loaded.rescore(score_length).examples, result.examples)
    pd.testing.assert_frame_equal(loaded.compare_replies(), result.compare_replies())


def test_replies_are_displayed_as_text(model):
    result = run_sweep(model, ["<b>Bees</b> fly.", TEXTS[0]])
    result.examples.loc[0, "text"] = "<script>alert(1)</script>"
    replies = result.compare_replies()
    assert list(replies) == ["prompt", "unedited", f"{SITE}, strength 1", "random"]
    for html in (result._repr_html_(), replies._repr_html_(), replies.head(1)._repr_html_()):
        assert "&lt;script&gt;" in html
        assert "<script>" not in html
        assert "<b>" not in html
    with pytest.raises(ValueError, match=r"strength must be one of \[1.0\], got 3"):
        result.compare_replies(strength=3)


def test_plot_draws_the_score_and_the_fluency_in_the_given_axes(result):
    all_axes = Figure().subplots(1, 2)
    assert result.plot(ax=all_axes) is all_axes[0].figure
    real = result.table.query("condition == 'real'")
    for axes, column in zip(all_axes, ("change", "fluency_change"), strict=True):
        (line,) = (line for line in axes.lines if line.get_label() == "Layer 1")
        np.testing.assert_allclose(line.get_xydata(), real[["strength", column]])
    legend = {text.get_text() for text in all_axes[0].get_legend().get_texts()}
    assert legend == {"Layer 1", "Random controls", "Shuffled-label controls", "Prompting"}


@pytest.mark.parametrize(("ids", "expected"), [([], 0), ([1, 1], 0), ([1, 2, 3, 4], 0), ([1, 2, 1, 2, 1, 2], 0.5)])
def test_repetition_is_the_fraction_of_repeated_trigrams(ids, expected):
    assert compute_repetition(ids) == expected


HOOKS = {"name": [tlp.Steer(VECTOR).at(SITE, pos=-1)]}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scorer": lambda _, replies: [0.0]}, ValueError, "one number for each of the 3 replies, got 1 numbers"),
        ({"scorer": lambda _, replies: 0.5}, ValueError, "got a single number"),
        ({"scorer": lambda _, replies: torch.zeros(len(replies), 2)}, ValueError, r"the shape \(3, 2\)"),
        ({"scorer": lambda _, replies: replies}, TypeError, "one number for each"),
        ({"scorer": lambda _, replies: [np.inf] * len(replies)}, ValueError, "got inf"),
        ({"scorer": "length"}, TypeError, "scorer must be a function"),
        ({"edits": {SITE: torch.zeros(WIDTH)}}, ValueError, "is zero"),
        ({"edits": {SITE: torch.ones(WIDTH + 1)}}, ValueError, "width 33"),
        ({"edits": {"blocks.9.hook_resid_post": VECTOR}}, ValueError, "Unknown site"),
        ({"edits": VECTOR}, TypeError, "edits must be"),
        ({"edits": {}}, ValueError, "at least one site"),
        ({"edits": HOOKS}, ValueError, "pos=-1 has no effect on lists of hooks"),
        ({"edits": HOOKS | {SITE: VECTOR}}, TypeError, "both kinds"),
        ({"pos": None}, TypeError, "pos is required"),
        ({"pos": 50}, ValueError, "outside example 0"),
        ({"max_new_tokens": 500}, ValueError, "too long"),
        ({"temperature": 0.5}, ValueError, "no effect on greedy decoding"),
        ({"do_sample": True, "top_p": 0}, ValueError, "top_p"),
        ({"do_sample": True, "top_p": 0.5, "top_k": 5}, ValueError, "no effect with top_k"),
        ({"n_shuffled": 3}, ValueError, "n_shuffled is 3"),
        ({"prompting_baseline": TEXTS[:1]}, ValueError, "one entry for each of the 4 prompts"),
    ],
)
def test_bad_arguments_fail_before_generation(model, result, options, error, message):
    with record_passes(model) as passes, pytest.raises(error, match=message):
        run_sweep(model, **options)
    assert not passes


def test_binary_scores_get_the_interval_of_a_proportion(result):
    rescored = result.rescore(lambda prompts, replies: [False] * len(replies))
    for table, prompt_count in ((rescored.table, 4), (rescored.select_best().table.query("metric == 'score'"), 2)):
        assert (table[["value", "ci_low"]] == 0).all(axis=None)
        # The exact upper bound of a proportion without a success.
        assert table["ci_high"].between(1 - 0.05 ** (1 / prompt_count) - 1e-9, 1).all()
        assert table["change_low"].between(-1, -0.5).all() and table["change_high"].between(0.5, 1).all()


def test_scaled_control_of_a_norm_preserving_edit_preserves_the_norm():
    hook = tlp.Steer(VECTOR, preserve_norm=True).at(SITE, pos=-1).function
    control = _scale_hook(hook.replace(edit=ScaledEdit(hook.edit, 1.0, seed=0)), 3.0).edit
    x = VECTOR.roll(3)[None]
    assert not torch.allclose(control(x), x)
    torch.testing.assert_close(control(x).norm(), x.norm())
