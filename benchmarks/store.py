"""Extraction into a store: against extraction into memory, and on ten times the data.

TL_PROBING_DATA=... python benchmarks/store.py [MODEL]

Each size runs in a fresh process, to isolate its peak memory. The store is in a temporary directory.
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from tempfile import TemporaryDirectory

import torch
from timing import get_peak_megabytes, load_model, measure_time, read_treebank

import tl_probing as tlp

RESID = "blocks.*.hook_resid_post"


def load_model_and_examples(model_name, sentence_step):
    """Subsample the treebank instead of repeating it, because repeated sentences would run only once."""
    model = load_model(model_name)
    examples = read_treebank()
    tlp.extract(model, examples[:20], RESID)
    return model, examples[::sentence_step]


def benchmark_streaming(model_name, sentence_step):
    model, examples = load_model_and_examples(model_name, sentence_step)
    initial_megabytes = get_peak_megabytes()
    with TemporaryDirectory() as store:
        seconds, acts = measure_time(lambda: tlp.extract(model, examples, RESID, store=store))
        extraction_peak = get_peak_megabytes()
        read_seconds, site_bytes = measure_time(lambda: sum(rows.nbytes for rows, _ in acts.batches(acts.sites[0])))
        leace_seconds, _ = measure_time(lambda: tlp.leace(acts.batches(acts.sites[0])))
    print(
        f"{1 / sentence_step:4.0%} of EWT dev: {len(acts):,} rows, "
        f"{site_bytes * len(acts.sites) / 2**20:,.0f} MB in {seconds:.1f} s; "
        f"peak {extraction_peak:,.0f} MB, from {initial_megabytes:,.0f} MB with the model; "
        f"one site read in {read_seconds:.2f} s; "
        f"LEACE from batches in {leace_seconds:.1f} s, peak {get_peak_megabytes():,.0f} MB",
        flush=True,
    )
    return seconds


def measure_overhead(model_name, round_count=3):
    model, examples = load_model_and_examples(model_name, sentence_step=4)
    times = []
    for _ in range(round_count):
        with TemporaryDirectory() as store:
            memory_seconds, expected = measure_time(lambda: tlp.extract(model, examples, RESID))
            store_seconds, acts = measure_time(lambda: tlp.extract(model, examples, RESID, store=store))
            assert all(torch.equal(acts[site], expected[site]) for site in expected)
        times.append((memory_seconds, store_seconds))
        del expected
    memory_seconds, store_seconds = map(median, zip(*times, strict=True))
    print(
        f"Median of {round_count}: memory {memory_seconds:.2f} s, store {store_seconds:.2f} s, "
        f"{store_seconds / memory_seconds - 1:+.1%}"
    )


if __name__ == "__main__":
    model_name = sys.argv[1] if len(sys.argv) > 1 else "EleutherAI/pythia-70m"

    def run_in_new_process(function, *arguments):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(function, model_name, *arguments).result()

    run_in_new_process(measure_overhead)
    small_seconds, large_seconds = (run_in_new_process(benchmark_streaming, step) for step in (10, 1))
    print(f"Ten times the data takes {large_seconds / small_seconds:.1f} times as long")
