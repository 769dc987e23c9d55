from pathlib import Path

import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tests.support.tiny_models import TEXTS, WIDTH
from tl_probing.lens.tokenization.tokens import encode_prompts

SITE, OTHER_SITE = "blocks.1.hook_resid_post", "blocks.0.hook_resid_post"
SWEEP = {"metric": tlp.LogitDiff(5, 6), "pos": -1}
CALLS = {
    "extract": {"data": TEXTS, "sites": SITE},
    "run_variants": {"prompts": TEXTS, "variants": [[]], "metric": SWEEP["metric"]},
    "patch_sweep": {"clean": TEXTS, "corrupt": TEXTS[::-1], "sites": SITE, **SWEEP},
    "edit_sweep": {"prompts": TEXTS, "edit": tlp.Ablate(), "sites": SITE, **SWEEP},
    "steer_sweep": {"prompts": TEXTS, "vectors": {SITE: torch.ones(WIDTH)}, **SWEEP},
    "mean_difference": {"positive": TEXTS[:2], "negative": TEXTS[2:], "sites": SITE},
}
SWEEPS = ["patch_sweep", "edit_sweep", "steer_sweep"]
INVALID_ARGUMENTS = [
    (["extract"], "data", ["facts.csv", Path("facts"), set(TEXTS), {"text": TEXTS}, None, [[1, 2], [1.5, 2.0]]]),
    (["run_variants", "edit_sweep", "steer_sweep"], "prompts", ["facts.csv", set(TEXTS)]),
    (["patch_sweep"], "corrupt", ["facts.csv", set(TEXTS)]),
    (["extract"], "batch_tokens", [-1, 0, 1.5]),
    (["extract"], "device", ["gpu"]),
    (["extract"], "truncate", [128]),
    (["extract"], "prepend_bos", ["no"]),
    (["extract", *SWEEPS], "heads", [0]),
    (["extract", "run_variants", *SWEEPS], "store", [True]),
    (["run_variants", *SWEEPS], "memory", ["4GB", 4]),
    (["mean_difference", *SWEEPS], "seed", [-1, 0.5]),
    (SWEEPS, "min_gap", ["1%", -1]),
    (SWEEPS, "groups", [[0, 1], {0, 1, 2, 3}]),
    (["edit_sweep", "steer_sweep"], "min_gap", [0.1]),
    (["edit_sweep", "steer_sweep"], "n_random", [-1]),
    (["edit_sweep", "steer_sweep"], "strengths", [["1"], [float("nan")]]),
    (["mean_difference", "steer_sweep"], "n_shuffled", [-1]),
    (["edit_sweep"], "edit", [tlp.Ablate, tlp.Scrubber(dict.fromkeys([SITE, OTHER_SITE]))]),
    (["edit_sweep"], "controls", [{"other": {OTHER_SITE: [tlp.Ablate()]}}, {"real": {}}, {"a": {SITE: tlp.Ablate()}}]),
]


@pytest.mark.parametrize(("functions", "name", "values"), INVALID_ARGUMENTS, ids=[row[1] for row in INVALID_ARGUMENTS])
def test_invalid_argument_is_rejected_before_the_model_runs(model, functions, name, values):
    with model.hooks([("hook_embed", lambda activation, hook: pytest.fail("The model ran."))]):
        for function in functions:
            for value in values:
                with pytest.raises((TypeError, ValueError), match=name):
                    getattr(tlp, function)(model=model, **CALLS[function] | {name: value})


def test_file_name_in_a_list_is_a_text(model):
    assert tlp.extract(model, ["facts.csv"], SITE).texts == ["facts.csv"]


@pytest.mark.parametrize("function", SWEEPS)
def test_group_column_gives_default_groups(model, function):
    frame = pd.DataFrame({"text": TEXTS, "group": list("abba"), "label": None}, index=[2, 0, 3, 1])
    name = "clean" if function == "patch_sweep" else "prompts"
    for prompts in (frame, tlp.Examples.from_texts(TEXTS, groups=list("abba"))):
        groups = getattr(tlp, function)(model, **CALLS[function] | {name: prompts}).prompts["group"]
        assert groups.factorize()[0].tolist() == [0, 1, 1, 0]


def test_labels_whose_index_contradicts_the_texts_are_rejected(model):
    frame = pd.DataFrame({"text": TEXTS, "label": [3, 1, 2, 0]}, index=[2, 0, 3, 1])
    assert tlp.extract(model, frame["text"], SITE, labels=frame["label"]).rows["label"].tolist() == [3, 1, 2, 0]
    with pytest.raises(ValueError, match="labels is a Series"):
        tlp.extract(model, frame["text"], SITE, labels=frame["label"].sort_values())


def test_mean_difference_applies_arguments_to_activations(model, build_model):
    sides = [tlp.extract(model, texts, [SITE, OTHER_SITE]) for texts in (TEXTS[:2], TEXTS[2:])]
    assert list(tlp.mean_difference(*sides, model=model, sites=SITE, pos=-1)) == [SITE]
    with pytest.raises(ValueError, match=r"pos=2.*pos=-1"):
        tlp.mean_difference(*sides, pos=2)
    with pytest.raises(ValueError, match="another model"):
        tlp.mean_difference(*sides, model=build_model(seed=1))


def test_encoding_ignores_the_default_device(model):
    expected = encode_prompts(model, TEXTS)
    with torch.device("meta"):
        for prompts in (TEXTS, expected.ids, tlp.tokenize(model, TEXTS)):
            ids, mask = encode_prompts(model, prompts).to_padded_batch()
            assert ids[mask].tolist() == [*row for row in expected.ids]


def test_tokenizer_that_writes_cls_keeps_its_special_tokens(build_model):
    from tokenizers.processors import TemplateProcessing

    model = build_model()
    tokenizer = model.tokenizer
    text_ids = tokenizer.encode(TEXTS[1], add_special_tokens=False)
    tokenizer.cls_token = "#"
    cls_id, sep_id = tokenizer.convert_tokens_to_ids(["#", "%"])
    special_tokens = [("#", cls_id), ("%", sep_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="# $A %", special_tokens=special_tokens)
    assert tlp.tokenize(model, TEXTS[1])[0].tolist() == [cls_id, *text_ids, sep_id]
    assert tlp.tokenize(model, TEXTS[1], prepend_bos=False)[0].tolist() == [*text_ids, sep_id]
    assert tlp.extract(model, TEXTS[1], SITE, pos="all").rows["position"].min() == 1
