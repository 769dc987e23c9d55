"""A user-style script, which the tests run with one rank and with two.

python -m tests.processes.workload TOKENIZER_DIRECTORY OUTPUT_DIRECTORY
"""

import json
import os
import signal
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer
from typer.testing import CliRunner

import tl_probing as tlp
from tests.support import graph_models, tiny_models
from tests.support.pass_observer import count_tokens, record_passes, simulate_out_of_memory
from tests.support.tiny_models import RESID, TEXTS, WIDTH
from tl_probing.artifacts.distributed import alone
from tl_probing.cli.main import app
from tl_probing.experiments.site_loop import _SiteFitter
from tl_probing.graphs import NeighbourCurves

RANK = int(os.environ.get("RANK", 0))
SITE = "blocks.0.hook_resid_post"
SCAN_SITE = "blocks.2.hook_resid_post"
METRIC = tlp.LogitDiff(5, 9)
VECTOR = torch.linspace(-1, 1, WIDTH)
PROMPTS = torch.arange(1, 61).reshape(5, 12)
GRAPH_COMMAND = (
    "graph --graphs grid:3x3,ring:9 --mixtures 0.5 --walks 4 --length 80 --pairs 3 --pair-length 32 --contexts 8 "
    "--controls 2"
)


class ProbeWithoutKind(tlp.LinearProbe):
    pass


def extract_words(model, store=None, **options):
    acts = tlp.extract(model, tlp.read_example(), RESID, store=store, **{"batch_tokens": 100} | options)
    return torch.stack([acts[site] for site in acts])


def sum_code_points(prompts, replies):
    return [sum(map(ord, reply)) for reply in replies]


def run_experiments(model, directory):
    """Return each experiment's values, and the number of tokens, or of sites, that this rank ran for it."""
    run_steer_sweep = partial(tlp.steer_sweep, model, TEXTS[:1], {SITE: VECTOR}, metric=METRIC, pos="all")
    run_patch_sweep = partial(tlp.patch_sweep, model, PROMPTS, PROMPTS + 60, "blocks.*.hook_resid_pre", pos="each")
    hooks = [[tlp.Steer(VECTOR, strength).at(SITE, pos="all")] for strength in range(60)]

    def extract_edited_text():
        with tlp.editing(model, hooks[1]):
            return tlp.extract(model, TEXTS[:1], "blocks.1.attn.hook_z").by_head("blocks.1.attn.hook_z")

    def extract_with_out_of_memory_on_one_rank():
        with simulate_out_of_memory(model, 40 if RANK else 10_000):
            return extract_words(model)

    texts = tlp.read_example().texts[:40]
    acts = tlp.extract(model, texts, RESID, labels=[len(text) % 2 for text in texts])
    monitor = tlp.Monitor(tlp.LinearProbe(C=0.1).fit(acts[SCAN_SITE], acts.rows["label"]), acts)

    def generate_with_monitor(prompts, **options):
        hook = monitor.at(pos="all")
        replies = tlp.generate(model, prompts, [*hooks[1], hook], max_new_tokens=4, stop_at_eos=False, **options)
        readings = hook.readings
        characters = [*map(ord, "".join([*replies, *readings.texts]))]
        return np.append(readings.table[["example", "position", "score"]], characters)

    def generate_with_recording_hook():
        batch_sizes = []
        tlp.generate(model, PROMPTS, [(SITE, lambda x, hook: batch_sizes.append(len(x)))], max_new_tokens=1)
        return np.array(batch_sizes)

    def run_generation_sweep():
        options = {"pos": -1, "n_random": 5, "max_new_tokens": 4, "do_sample": True, "stop_at_eos": False}
        result = tlp.generation_sweep(
            model, PROMPTS[:4], {SITE: VECTOR}, scorer=sum_code_points, store=directory / "replies", **options
        )
        return result.examples[["value", "fluency_loss"]].to_numpy()

    def summarize_probing(sweep):
        coefficients = [probe.coef_.ravel() for probe in sweep.probes.values()]
        return np.concatenate([sweep.table.select_dtypes("number").to_numpy(float).ravel(), *coefficients])

    def run_amnesic():
        words = tlp.read_example()
        result = tlp.amnesic(model, words, None, [SITE, SCAN_SITE], n_controls=2, max_tokens=50)
        return np.append(
            result.probes.query("probe == 'linear'")["before"], [eraser.rank for eraser in result.erasers.values()]
        )

    site_calls = {
        "probe sweep": lambda: summarize_probing(tlp.probe_sweep(acts, C=0.01, sites=[SITE, SCAN_SITE], mdl="online")),
        "unsaveable probe": lambda: summarize_probing(tlp.probe_sweep(acts, probe=ProbeWithoutKind(C=0.01))),
        "ridge sweep": lambda: summarize_probing(tlp.ridge_sweep(acts, sites=[SITE, SCAN_SITE])),
        "ccs sweep": lambda: tlp.ccs_sweep(
            texts, [f"{text} no" for text in texts], model=model, sites=[SITE, SCAN_SITE], ccs=tlp.CCS(n_restarts=1)
        ).table["train_loss"],
        "amnesic": run_amnesic,
    }
    calls = {
        "generation": lambda: generate_with_monitor(PROMPTS.repeat(4, 1), do_sample=True, seed=0),
        "generation sweep": run_generation_sweep,
        "one reply": lambda: generate_with_monitor(TEXTS[:1]),
        "recording hook": generate_with_recording_hook,
        "scan": lambda: monitor.scan(model, PROMPTS[:4], pos="all").table[["example", "position", "score"]].to_numpy(),
        "words": lambda: extract_words(model),
        "stored words": lambda: extract_words(model, directory / "words"),
        "one batch": lambda: tlp.extract(model, PROMPTS[:4], RESID)[SITE],
        "one prompt": lambda: run_steer_sweep().examples["value"],
        "stored sweep": lambda: run_steer_sweep(store=directory / "sweep").examples["value"],
        "five batches": lambda: tlp.run_variants(model, PROMPTS, hooks, metric=METRIC, memory=1024),
        "patches": lambda: run_patch_sweep(metric=tlp.KL()).table["effect"],
        "scalar metric": lambda: run_patch_sweep(metric=lambda logits: logits[:, -1, 5].mean()).table["value"],
        "one text under an edit": extract_edited_text,
        "out of memory on one rank": extract_with_out_of_memory_on_one_rank,
    }
    # Every rank runs the decoder's self-test once, which must not count as the sweep's tokens.
    tlp.generation_sweep(
        model, PROMPTS[:2], {SITE: VECTOR}, scorer=sum_code_points, pos=-1, max_new_tokens=2, n_random=0
    )
    results, token_counts = {}, {}
    for name, call in calls.items():
        with record_passes(model) as passes:
            results[name] = torch.tensor(call().tolist())
        token_counts[name] = count_tokens(passes)
    for name, call in site_calls.items():
        with patch.object(_SiteFitter, "__call__", autospec=True, side_effect=_SiteFitter.__call__) as fit_site:
            results[name] = torch.tensor(call().tolist())
        token_counts[name] = fit_site.call_count
    return results, token_counts


def run_commands(tokenizer, directory):
    model = graph_models.build_graph_model("bridge", "gpt2", tokenizer, directory / f"tokenizer-{RANK}")
    with (
        patch.object(tlp, "load_model", lambda *_, **__: model),
        # With random weights, the study would end after its first part.
        patch.object(NeighbourCurves, "learned", True),
        # Figures would take most of the run time.
        patch("tl_probing.cli.output.run.render_section", lambda result, **_: result.title),
    ):
        for command in (["probe", "--example", "--site", SITE], GRAPH_COMMAND.split()):
            outcome = CliRunner().invoke(app, [*command, "--out", str(directory / command[0])], catch_exceptions=False)
            assert outcome.exit_code == 0, outcome.output


def record_errors(model, directory):
    def extract_with_rank_specific_hook():
        with tlp.editing(model, [tlp.Steer(VECTOR, RANK).at(SITE, pos="all")]):
            extract_words(model)

    def kill_during_extraction(store, rank, pass_count):
        def kill_at_pass(passes):
            if len(passes) == pass_count and rank == RANK:
                os.kill(os.getpid(), signal.SIGKILL)

        with record_passes(model, kill_at_pass):
            extract_words(model, directory / store)

    def record_error(name, call):
        try:
            call()
        except (ValueError, OSError) as error:
            (directory / f"{name}-{RANK}.txt").write_text(str(error))

    record_error("texts", lambda: tlp.extract(model, TEXTS[RANK], SITE))
    record_error("vectors", lambda: tlp.steer_sweep(model, TEXTS, {SITE: VECTOR + RANK}, metric=METRIC, pos=-1))
    record_error("prompts", lambda: tlp.generate(model, TEXTS[RANK]))
    acts = tlp.extract(model, PROMPTS.repeat(4, 1) + torch.arange(20)[:, None], SITE, labels=[0, 1] * 10)
    acts.tensors[SITE][3, 5] += RANK
    record_error("rows", lambda: tlp.probe_sweep(acts))
    record_error("hooks", extract_with_rank_specific_hook)
    record_error("killed", lambda: kill_during_extraction("killed rank 1", rank=1, pass_count=7))
    with alone():
        kill_during_extraction("killed rank 0", rank=0, pass_count=11)


if __name__ == "__main__":
    tokenizer = partial(AutoTokenizer.from_pretrained, sys.argv[1])
    directory = Path(sys.argv[2])
    model = tiny_models.build_tiny_model("bridge", "gpt2", tokenizer())
    results, token_counts = run_experiments(model, directory)
    save_file(results, directory / f"results-{RANK}", {"token_counts": json.dumps(token_counts)})
    run_commands(tokenizer(), directory)
    record_errors(model, directory)
