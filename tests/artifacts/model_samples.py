"""Writes a tiny model with objects fitted on it and stores made with it: python -m tests.artifacts.model_samples NAME

The tests repeat the calls below against the archive, so an existing call must never change.
"""

import json
import shutil
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import tl_probing as tlp
from tests.support import tiny_models

ARCHIVE_DIRECTORY = Path(__file__).with_name("released") / "with_model"
WIDTH = 16
FIRST_SITE, LAST_SITE = "blocks.0.hook_resid_post", "blocks.1.hook_resid_post"
VECTOR = torch.linspace(-1, 1, WIDTH)
CHAT_TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TEXTS = [
    f"{subject} {verb} near the {noun}."
    for subject in ("She", "The old farmer", "Nobody", "A child")
    for verb in ("waits", "will book a table", "reads")
    for noun in ("river", "house")
]
LABELS = [text.endswith("river.") for text in TEXTS]
CHATS = [[{"role": "user", "content": text}, {"role": "assistant", "content": "I see the point."}] for text in TEXTS]
CLEAN, CORRUPT = TEXTS[::4], TEXTS[1::4]


def make_chat_selector():
    """A nested selector that uses every selector class."""
    article = tlp.Substring("the", occurrence=-1, within=tlp.Turn(0))
    prefix = tlp.Span(0, 3, within=tlp.Role("assistant", turn=-1))
    return (tlp.Role("user").each(slice(-4, None)) - article.shift(-1) | prefix & tlp.Turn(slice(1, None)))[1:]


def load_model(directory):
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module
    from transformers import AutoModelForCausalLM, AutoTokenizer

    module = AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager").eval()
    tokenizer = AutoTokenizer.from_pretrained(directory)
    model = build_bridge_from_module(module, type(module).__name__, hf_config=module.config, tokenizer=tokenizer)
    model.cfg.default_prepend_bos = True
    model.cfg.tokenizer_prepends_bos = bool(model.tokenizer("")["input_ids"])
    return model.eval()


def extract_words(model, store, data=None, sites=LAST_SITE, **options):
    data = tlp.read_example()[:8] if data is None else data
    return tlp.extract(model, data, sites, store=store, batch_tokens=40, **options)[LAST_SITE].numpy()


def extract_chats(model, store, **options):
    options = {"pos": make_chat_selector(), "pool": "mean", "labels": LABELS, "batch_tokens": 200} | options
    return tlp.extract(model, CHATS, LAST_SITE, store=store, **options)[LAST_SITE].numpy()


def run_patch_sweep(model, store, clean=CLEAN, **options):
    options = {"metric": tlp.LogitDiff(5, 9), "pos": "each"} | options
    result = tlp.patch_sweep(model, clean, CORRUPT, "blocks.*.hook_resid_pre", store=store, **options)
    return result.examples["value"].to_numpy()


def run_steer_sweep(model, store, vector=VECTOR, **options):
    options = {"metric": tlp.LogProb([5, 6, 7, 8, 9, 10]), "pos": -1, "n_random": 2} | options
    return tlp.steer_sweep(model, CLEAN, {FIRST_SITE: vector}, store=store, **options).examples["value"].to_numpy()


def run_edit_sweep(model, store, **options):
    options = {"metric": lambda logits: logits[:, -1, 5], "pos": "each", "n_random": 0} | options
    return tlp.edit_sweep(model, CLEAN, tlp.Ablate(), FIRST_SITE, store=store, **options).examples["value"].to_numpy()


def run_variants(model, store, second_edit=None, second_pos="all", **options):
    """The second of the 20 variants is not among the 8 of a store's self-test."""
    variants = [[tlp.Steer(VECTOR, index / 4).at(FIRST_SITE, pos="all")] for index in range(20)]
    variants[1] = [(second_edit or tlp.Steer(VECTOR, 0.25)).at(FIRST_SITE, pos=second_pos)]
    return tlp.run_variants(model, CLEAN, variants, store=store, **{"metric": tlp.KL()} | options).ravel()


STORE_CALLS = {
    "words": extract_words,
    "chats": extract_chats,
    "patch_sweep": run_patch_sweep,
    "steer_sweep": run_steer_sweep,
    "edit_sweep": run_edit_sweep,
    "variants": run_variants,
}


def write_model(directory):
    from transformers import GPT2Config, GPT2LMHeadModel

    with TemporaryDirectory() as temporary_directory:
        tokenizer = tiny_models.train_tokenizer(Path(temporary_directory))()
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "n_embd": WIDTH, "n_layer": 2, "n_head": 2, "n_positions": 64}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
    GPT2LMHeadModel(config).save_pretrained(directory)


def write_fitted_objects(model, directory):
    acts = tlp.extract(model, CHATS, LAST_SITE, pos=make_chat_selector(), pool="mean", labels=LABELS)
    labels, rows = np.array(LABELS), acts[LAST_SITE]
    with warnings.catch_warnings(action="ignore"):
        unconverged = tlp.inlp(rows, labels, max_rounds=0)
    assert not unconverged.converged
    sweep = tlp.probe_sweep(acts, C=1.0)
    monitor = tlp.Monitor(tlp.LinearProbe().fit(rows, labels), acts)
    samples = {
        "activations": acts,
        "eraser": tlp.leace(rows, labels),
        "unconverged_eraser": unconverged,
        "probe_sweep": sweep,
        "monitor": monitor,
        "steering_vector": tlp.mean_difference(acts.select(labels), acts.select(~labels), n_shuffled=2)[LAST_SITE],
    }
    for name, sample in samples.items():
        sample.save(directory / name)
    return {
        "rows": rows.tolist(),
        "erased_rows": samples["eraser"](rows).tolist(),
        "sweep_probabilities": sweep.probes[LAST_SITE].predict_proba(rows).tolist(),
        "monitor_probabilities": monitor.probe.predict_proba(rows)[:, 1].tolist(),
    }


def write_stores(model, directory):
    """An unfinished store is what a kill leaves: the settings and the first shards, with no manifest."""
    expected = {}
    for name, call in STORE_CALLS.items():
        expected[name] = call(model, directory / "finished" / name).tolist()
        unfinished = Path(shutil.copytree(directory / "finished" / name, directory / "unfinished" / name))
        shards = sorted(unfinished.glob("shard-*"), key=lambda file: file.stat().st_mtime_ns)
        assert len(shards) >= 4
        for file in {*unfinished.glob("*.*")} - {*shards[: len(shards) // 2]}:
            file.unlink()
    return expected


if __name__ == "__main__":
    with TemporaryDirectory() as root:
        write_model(Path(root, "model"))
        archived_model = load_model(Path(root, "model"))
        values = write_fitted_objects(archived_model, Path(root)) | write_stores(archived_model, Path(root))
        Path(root, "expected.json").write_text(json.dumps(values))
        shutil.make_archive(ARCHIVE_DIRECTORY / sys.argv[1], "xztar", root, owner="root", group="root")
