"""Amnesic probing of parts of speech on UD English EWT, by layer: the measured results of docs/results/erasure.md.

    TL_PROBING_DATA=... python benchmarks/amnesic_ewt.py [gpt2] [masked] [unmasked]

`masked` and `unmasked` are the two settings of Elazar et al. (2021) on BERT. Each masked word costs one pass over its
sentence, so BERT reads only short sentences.
"""

import os
import sys
from pathlib import Path

import pandas as pd
from timing import load_model, read_treebank

import tl_probing as tlp
from tl_probing.erasers.control_edits import make_random_projection

BERT = "google-bert/bert-base-uncased"
MASKED_LAYERS, UNMASKED_LAYERS = (2, 6, 10, 11), (10, 11)
BERT_METHODS = ["leace", "inlp"]
MIN_WORD_COUNT, MAX_TOKEN_COUNT = 4, 12
COLUMNS = [
    *("site", "method", "rank", "n_texts", "intact", "change", "ci_low", "ci_high"),
    *("random", "noise", "shuffled", "restored", "permuted", "p_adjusted", "verdict"),
    *("majority", "linear_before", "linear_after", "mlp_before", "mlp_after"),
]


def read_test_treebank():
    path = Path(os.environ["TL_PROBING_DATA"]) / "ud-english-ewt" / "en_ewt-ud-test.conllu"
    return tlp.read_conllu(path, label="upos")


def print_result(result):
    print(result.provenance["metric"], result.provenance["splits"])
    print(result.table[COLUMNS].to_string(index=False, float_format="{:.3f}".format), flush=True)


def run_gpt2():
    model, train, test = load_model("gpt2"), read_treebank(), read_test_treebank()[::5]
    print_result(tlp.amnesic(model, train, test, n_controls=3, max_tokens=800))


def select_short_sentences(model, data):
    token_counts = pd.Series(map(len, model.tokenizer(data.texts)["input_ids"]))
    return data[(data.rows.groupby("example").size() >= MIN_WORD_COUNT) & (token_counts <= MAX_TOKEN_COUNT)]


def run_bert(masked):
    model = load_model(BERT)
    train, test = (select_short_sentences(model, data) for data in (read_treebank(), read_test_treebank()))
    test = test[::8]
    options = {"method": BERT_METHODS, "retain": [], "n_controls": 2, "max_tokens": 1200 if masked else 500}
    sites = [f"blocks.{layer}.hook_resid_post" for layer in (MASKED_LAYERS if masked else UNMASKED_LAYERS)]
    result = tlp.amnesic(model, train, test, sites, metric=tlp.MaskedLoss(masked=masked), **options)
    print_result(result)

    # The paper's tables give the accuracy with the last layer erased, where an edit affects only its own token.
    site = sites[-1]
    variants = {"intact": []}
    for method in BERT_METHODS:
        eraser = result.eraser(site, method)
        variants[method] = [eraser.at(site, pos="all")]
        variants[f"random, rank {eraser.rank} as {method}"] = [make_random_projection(eraser, 0).at(site, pos="all")]
    accuracies = tlp.run_variants(model, test.texts, variants.values(), metric=tlp.MaskedAccuracy(masked=masked))
    print(f"Accuracy on {len(test)} sentences:")
    print(pd.DataFrame(accuracies.T, columns=list(variants)).agg(["mean", "sem"]).T.round(3), flush=True)


if __name__ == "__main__":
    cases = sys.argv[1:] or ["gpt2", "masked", "unmasked"]
    if "gpt2" in cases:
        run_gpt2()
    for case in ("masked", "unmasked"):
        if case in cases:
            run_bert(masked=case == "masked")
