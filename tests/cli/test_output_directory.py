import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import tl_probing as tlp
from tl_probing.cli.output.directory import OutputDirectory
from tl_probing.cli.output.manifest import MANIFEST_NAME

pytestmark = pytest.mark.usefixtures("skip_plots")

USER_FILES = ("ccs.csv", "baselines.csv", "amnesic/notes.txt", "results/notes.txt", "earlier/1/notes.txt")


def publish_text(directory, name, text):
    directory.publish({name: lambda file: file.write_text(text)})


def write_user_files(root):
    for name in USER_FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("mine")


def test_second_run_archives_the_first_and_rejected_run_changes_nothing(
    run_probe, facts, write_table, output_directory, read_files
):
    file = write_table(facts.assign(text="=" + facts["text"]))
    assert run_probe(file, "--transfer-by", "kind").exit_code == 0
    assert pd.read_csv(output_directory / "predictions.csv")["text"].str.startswith("'=").all()
    first_files = read_files(output_directory)
    assert run_probe(file, "--site", "blocks.*.hook_absent").exit_code == 1
    assert read_files(output_directory) == first_files
    assert run_probe(file, "--seed", 1).exit_code == 0
    archived_files = read_files(output_directory / "earlier/1")
    assert archived_files == first_files
    assert not (output_directory / "transfer.csv").exists()


@pytest.mark.parametrize("has_manifest", [True, False])
def test_only_the_previous_outputs_are_archived(run_probe, facts, write_table, output_directory, has_manifest):
    write_user_files(output_directory)
    file = write_table(facts, "out/transfer.csv")
    assert run_probe(file, "--monitor", "true", "--pool", "first").exit_code == 0
    tlp.load(output_directory / "sweep").save(output_directory / "diagnosis")
    if not has_manifest:
        (output_directory / MANIFEST_NAME).unlink()
    outcome = run_probe(file)
    assert outcome.exit_code == 0, outcome.output
    assert {path.name for path in (output_directory / "earlier/2").iterdir()} == {
        *(MANIFEST_NAME, "report.html", "sweep", "probes.csv", "predictions.csv"),
        *("monitor", "monitoring", "monitoring.csv", "eraser", "erasure", "erasure.csv"),
    }
    assert all((output_directory / name).read_text() == "mine" for name in USER_FILES)
    assert file.exists()
    assert (output_directory / "diagnosis").exists()


@pytest.mark.parametrize("has_manifest", [True, False])
def test_edited_output_or_input_is_not_replaced(run_probe, facts, write_table, output_directory, has_manifest):
    file = write_table(facts)
    assert run_probe(file).exit_code == 0
    if not has_manifest:
        (output_directory / MANIFEST_NAME).unlink()
    edited = pd.read_csv(output_directory / "probes.csv").assign(accuracy=2.0)
    edited.to_csv(output_directory / "probes.csv", index=False)
    for source, conflict in ((file, "contains probes.csv,"), (output_directory / "predictions.csv", "an input")):
        outcome = run_probe(source)
        assert (outcome.exit_code, conflict in outcome.output, "Loading" in outcome.output) == (1, True, False)
    assert pd.read_csv(output_directory / "probes.csv")["accuracy"].tolist() == [2.0]
    assert not (output_directory / "earlier").exists()


def test_input_that_a_command_wrote_is_not_archived(tmp_path):
    publish_text(OutputDirectory(tmp_path), "table.csv", "first")
    publish_text(OutputDirectory(tmp_path, [tmp_path / "table.csv"]), "report.html", "second")
    assert (tmp_path / "table.csv").read_text() == "first"


def test_file_created_during_the_run_is_not_replaced(tmp_path):
    directory = OutputDirectory(tmp_path)
    directory.validate(["report.html"])
    (tmp_path / "report.html").write_text("mine")
    for text in ("incomplete", "complete"):
        publish_text(directory, "report.html", text)
    assert sorted(file.read_text() for file in tmp_path.glob("*.html")) == ["complete", "mine"]
    assert directory.get_path("report.html").read_text() == "complete"


def test_concurrent_runs_keep_their_outputs_complete_and_separate(tmp_path):
    names = [f"step-{index}.csv" for index in range(5)]

    def publish_steps(run_index):
        directory = OutputDirectory(tmp_path)
        for name in names:
            publish_text(directory, name, str(run_index))

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(publish_steps, range(4)))
    locations = [tmp_path, *(tmp_path / "earlier").iterdir()]
    contents = sorted([(location / name).read_text() for name in names] for location in locations)
    assert contents == [[str(run_index)] * len(names) for run_index in range(4)]


def test_temporary_files_are_removed_only_after_their_process_dies(tmp_path):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def write_and_block(file):
        file.write_text("partial")
        sender.send(file)
        time.sleep(600)

    writer = context.Process(target=lambda: OutputDirectory(tmp_path).publish({"sweep": write_and_block}))
    writer.start()
    try:
        assert receiver.poll(60)
        temporary_file = receiver.recv()
        publish_text(OutputDirectory(tmp_path), "report.html", "first")
        assert temporary_file.read_text() == "partial"
    finally:
        writer.kill()
        writer.join()
    publish_text(OutputDirectory(tmp_path), "report.html", "second")
    assert not temporary_file.parent.exists()


def test_old_legacy_temporary_directory_is_removed(tmp_path):
    for name in (".writing-abcd1234", ".writing-recent00", ".writing-notes"):
        (tmp_path / name).mkdir()
        if "recent" not in name:
            os.utime(tmp_path / name, (0, 0))
    publish_text(OutputDirectory(tmp_path), "report.html", "text")
    assert {path.name for path in tmp_path.glob(".writing-*")} == {".writing-recent00", ".writing-notes"}
