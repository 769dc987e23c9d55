"""Two CPU ranks on loopback match a single process. Startup takes seconds, so most tests share one launch."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import tl_probing as tlp
from tests.support.pass_observer import count_tokens, record_passes
from tests.support.tiny_models import requires_latest_release

pytestmark = [
    requires_latest_release,
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
]

ROOT = Path(__file__).parents[2]
LOOPBACK_ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def list_relative_paths(directory):
    return sorted(path.relative_to(directory) for path in directory.rglob("*"))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture(scope="module")
def workload():
    from tests.processes import workload

    return workload


@pytest.fixture(scope="module")
def runs(workload, model, make_tokenizer, tmp_path_factory):
    """The output directories of both runs, and the results and token counts of the single-process run."""
    single_directory = tmp_path_factory.mktemp("single")
    distributed_directory = tmp_path_factory.mktemp("distributed")
    # Started without a launcher, which would terminate the surviving rank before it records its error.
    environment = LOOPBACK_ENVIRONMENT | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": find_free_port(),
        "WORLD_SIZE": "2",
    }
    command = [sys.executable, "-m", "tests.processes.workload", make_tokenizer().name_or_path, distributed_directory]
    workers = [
        subprocess.Popen(command, cwd=ROOT, env=environment | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"
    ]
    try:
        results, token_counts = workload.run_experiments(model, single_directory)
        workload.run_commands(make_tokenizer(), single_directory)
        assert [worker.wait(600) for worker in workers] == [-signal.SIGKILL] * 2
    finally:
        for worker in workers:
            worker.kill()
    return SimpleNamespace(
        single_directory=single_directory,
        distributed_directory=distributed_directory,
        results=results,
        token_counts=token_counts,
    )


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_matches_single_process_results(runs, rank):
    actual = load_file(runs.distributed_directory / f"results-{rank}")
    torch.testing.assert_close(actual, runs.results, atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    "name",
    [
        "words",
        "stored words",
        "one batch",
        "one prompt",
        "stored sweep",
        "five batches",
        "generation",
        "generation sweep",
        "scan",
    ],
)
def test_each_rank_runs_about_half_of_the_tokens(runs, name):
    for rank in (0, 1):
        with safe_open(runs.distributed_directory / f"results-{rank}", "pt") as file:
            assert 0.3 < json.loads(file.metadata()["token_counts"])[name] / runs.token_counts[name] < 0.7


@pytest.mark.parametrize("name", ["probe sweep", "ridge sweep", "ccs sweep", "amnesic"])
def test_each_rank_fits_half_of_the_sites(runs, name):
    for rank in (0, 1):
        with safe_open(runs.distributed_directory / f"results-{rank}", "pt") as file:
            assert 2 * json.loads(file.metadata()["token_counts"])[name] == runs.token_counts[name] > 0


@pytest.mark.parametrize("command", ["probe", "graph"])
def test_command_outputs_match_single_process_outputs(runs, command):
    expected = runs.single_directory / command
    actual = runs.distributed_directory / command
    assert list_relative_paths(actual) == list_relative_paths(expected)
    assert (actual / "report.html").exists()
    # With four walks of a random model, the belief parameters are sensitive to floating-point error.
    for table in set(expected.glob("*.csv")) - {expected / "belief.csv"}:
        pd.testing.assert_frame_equal(pd.read_csv(actual / table.name), pd.read_csv(table), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("texts", "different data"),
        ("vectors", "different edits"),
        ("hooks", "different numbers"),
        ("prompts", "different prompts"),
        ("rows", "different rows"),
    ],
)
def test_every_rank_rejects_mismatched_arguments(runs, name, message):
    assert all(message in (runs.distributed_directory / f"{name}-{rank}.txt").read_text() for rank in (0, 1))


def test_killed_rank_raises_in_surviving_rank(runs):
    assert "Another process stopped" in (runs.distributed_directory / "killed-0.txt").read_text()


@pytest.mark.parametrize("store_name", ["killed rank 1", "killed rank 0"])
def test_single_process_resumes_store_of_killed_run(workload, runs, model, store_name):
    store = runs.distributed_directory / store_name
    with pytest.raises(ValueError, match="unfinished"):
        tlp.load(store)
    with record_passes(model) as passes:
        torch.testing.assert_close(workload.extract_words(model, store), runs.results["words"])
    assert count_tokens(passes) < runs.token_counts["words"] - 100


def test_torchrun_shares_errors_saves_and_output(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [
        sys.executable,
        *launcher,
        f"--master-port={find_free_port()}",
        "-m",
        "tests.processes.collectives",
        tmp_path,
    ]
    assert (
        subprocess.check_output(command, cwd=ROOT, env=LOOPBACK_ENVIRONMENT, text=True, timeout=600) == "Written by 0\n"
    )
    assert tlp.load(tmp_path / "by one") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["by both", "by one", "out"]
    assert not any((tmp_path / "out").iterdir())
