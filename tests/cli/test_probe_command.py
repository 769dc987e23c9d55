import json
import subprocess
import sys

import pandas as pd
import pytest
import torch

import tl_probing as tlp
from tests.support.tiny_models import RESID, WIDTH, requires_latest_release
from tl_probing.cli.output import run as run_module


@pytest.fixture(scope="module")
def chat_model(build_model):
    model = build_model()
    model.tokenizer.chat_template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<|end|>\n{% endfor %}"
    return model


def evaluate_hook_line(output):
    (line,) = [line for line in output.splitlines() if line.startswith("Hook:")]
    return eval(line.removeprefix("Hook:").strip(), {"tlp": tlp})


def test_example_writes_report_tables_and_eraser(run_probe, model, output_directory):
    outcome = run_probe("--example", "--site", RESID)
    assert outcome.exit_code == 0, outcome.output
    sweep = tlp.load(output_directory / "sweep")
    assert sweep.best_site in outcome.output
    accuracies = pd.read_csv(output_directory / "probes.csv")["accuracy"]
    assert accuracies.tolist() == pytest.approx(sweep.table["accuracy"].tolist())
    page = (output_directory / "report.html").read_text()
    assert page.count("data:image/png") == 2
    assert all(text in page for text in ("Probe card", "After LEACE", f"{sweep.best['accuracy']:.1%}"))
    assert "incomplete" not in page
    hook = evaluate_hook_line(outcome.output)
    assert tlp.run_variants(model, ["Bees fly."], [[hook]], metric=tlp.KL()).item() > 0


def test_help_imports_no_numerical_library():
    script = (
        "import sys, tl_probing; from tl_probing.cli.main import app; app(['probe', '--help'], standalone_mode=False);"
        "print(sorted({'torch', 'numpy', 'pandas', 'transformer_lens'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1] == "[]"


@requires_latest_release
def test_each_option_adds_its_section_and_table(run_probe, facts, write_table, output_directory, tmp_path):
    train = write_table(facts[:70])
    options = "--mdl online --baseline embeddings --baseline random-weights --diagnose --capacity --transfer-by kind"
    options += " --negation negated --monitor true --amnesic --balanced --pool mean"
    tests = ["--test", write_table(facts[70:85], "later.csv"), "--test", write_table(facts[85:], "last.csv")]
    outcome = run_probe(train, *options.split(), *tests, "--store", tmp_path / "store")
    assert outcome.exit_code == 0, outcome.output
    page = (output_directory / "report.html").read_text()
    for name in ("diagnosis", "capacity", "transfer", "ccs", "monitoring", "erasure", "amnesic"):
        result = tlp.load(output_directory / name)
        assert result.title in page
        assert len(pd.read_csv(output_directory / f"{name}.csv")) == len(result.table)
    assert pd.read_csv(output_directory / "held_out.csv")["set"].tolist() == ["later", "last"]
    assert pd.read_csv(output_directory / "baselines.csv")["compression"].notna().tolist() == [True, True]
    assert tlp.load(output_directory / "monitor").positive is True
    assert len(tlp.load(tmp_path / "store/train")) == 70


@pytest.mark.parametrize(("family", "label"), [("mlp", "label"), ("mean-difference", "label"), ("ridge", "size")])
def test_each_probe_family_has_a_control(run_probe, facts, write_table, output_directory, family, label):
    outcome = run_probe(write_table(facts), "--probe", family, "--label", label)
    assert outcome.exit_code == 0, outcome.output
    assert type(tlp.load(output_directory / "sweep").probe).__name__.lower() == f"{family.replace('-', '')}probe"
    assert "selectivity" in pd.read_csv(output_directory / "probes.csv")


@requires_latest_release
@pytest.mark.usefixtures("skip_plots")
def test_split_by_holds_out_the_same_values_in_every_step(run_probe, facts, write_table, output_directory):
    options = "--split-by topic --transfer-by kind --negation negated --monitor true --amnesic --pool mean"
    outcome = run_probe(write_table(facts), *options.split())
    assert outcome.exit_code == 0, outcome.output
    names = ("sweep", "transfer", "ccs", "monitoring", "erasure", "amnesic")
    tested = {name: set(tlp.load(output_directory / name).examples["example"]) for name in names}
    held_out_topics = set(facts["topic"][list(tested["sweep"])])
    expected = set(facts.index[facts["topic"].isin(held_out_topics)])
    assert len(held_out_topics) == 2
    assert tested == dict.fromkeys(names, expected)


@pytest.mark.usefixtures("skip_plots")
def test_test_file_may_lack_group_and_negation_columns(run_probe, facts, write_table, output_directory):
    arguments = [write_table(facts[:80]), "--group", "topic", "--negation", "negated", "--test"]
    outcome = run_probe(*arguments, write_table(facts[["text", "label"]][80:], "test.csv"))
    assert outcome.exit_code == 0, outcome.output
    assert tlp.load(output_directory / "sweep").provenance["split"]["test"] == {"rows": 20, "groups": 20}
    assert tlp.load(output_directory / "ccs").provenance["split"]["test_data"] is None
    assert "has no --negation column" in outcome.output

    assert run_probe(*arguments, write_table(facts[80:], "test.csv")).exit_code == 0
    for name in ("sweep", "ccs"):
        assert tlp.load(output_directory / name).provenance["split"]["test"] == {"rows": 20, "groups": 2}


@pytest.mark.usefixtures("skip_plots")
def test_keep_labels_reads_missing_value_markers_as_classes(run_probe, facts, write_table, output_directory):
    file = write_table(facts.assign(label=["NA", ".", "EU", "AS"] * 25))
    outcome = run_probe(file)
    assert (outcome.exit_code, "--keep-labels" in outcome.output) == (1, True)
    assert run_probe(file, "--keep-labels").exit_code == 0
    assert set(tlp.load(output_directory / "sweep").probe.classes_) == {"NA", ".", "EU", "AS"}


@pytest.mark.usefixtures("skip_plots")
def test_dtype_is_passed_to_load_model(invoke_probe, facts, write_table, build_model, monkeypatch, output_directory):
    monkeypatch.setattr(tlp, "load_model", lambda name, device, dtype: build_model(dtype=getattr(torch, dtype)))
    outcome = invoke_probe(write_table(facts), "--dtype", "bfloat16")
    assert outcome.exit_code == 0, outcome.output
    assert tlp.load(output_directory / "sweep").provenance["model"]["dtype"] == "bfloat16"


@pytest.mark.parametrize("pool", ["last", "first", "mean"])
@pytest.mark.parametrize("is_chat", [False, True], ids=["text", "chat"])
@pytest.mark.usefixtures("skip_plots")
def test_hook_line_edits_the_tokens_that_were_read(
    invoke_probe, chat_model, monkeypatch, facts, write_table, output_directory, pool, is_chat
):
    model = chat_model
    monkeypatch.setattr(tlp, "load_model", lambda name, device: model)
    prompts = [[{"role": "user", "content": text}] if is_chat else text for text in facts["text"]]
    table = facts.assign(text=[json.dumps(prompt) if is_chat else prompt for prompt in prompts], group=facts["topic"])
    outcome = invoke_probe(write_table(table), "--pool", pool)
    assert outcome.exit_code == 0, outcome.output
    assert tlp.load(output_directory / "sweep").provenance["split"]["test"] == {"rows": 20, "groups": 2}

    site, hook = evaluate_hook_line(outcome.output)
    tokens = tlp.tokenize(model, prompts[:1])
    captured = []
    capture = (site, lambda activation, hook: captured.append(activation[0].detach().clone()))
    model.run_with_hooks(tokens, fwd_hooks=[capture, (site, hook), capture])
    original, edited = captured
    row = tlp.extract(model, prompts[:1], site, pool=pool)[site][0]
    torch.testing.assert_close(original[(original != edited).any(dim=1)].mean(dim=0), row, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("skip_plots")
def test_failed_step_keeps_the_sweep_and_is_named(run_probe, facts, write_table, output_directory):
    texts = [f"{index} {text}" for index in range(4) for text in facts["text"]]
    # An eraser cannot remove more classes than there are dimensions.
    table = pd.DataFrame({"text": texts, "label": [f"class {index % (WIDTH + 8)}" for index in range(len(texts))]})
    outcome = run_probe(write_table(table), "--probe", "mean-difference")
    assert outcome.exit_code == 1
    assert "Error: The erasure step failed" in outcome.output
    assert "Hook:" not in outcome.output
    assert len(tlp.load(output_directory / "sweep").probe.classes_) == WIDTH + 8
    page = (output_directory / "report.html").read_text()
    assert all(text in page for text in ("Is it decodable?", "The erasure step failed", "Unfinished steps: erasure"))


@pytest.mark.parametrize(("error", "exit_code"), [(KeyboardInterrupt, 130), (MemoryError, 1)])
@pytest.mark.usefixtures("skip_plots")
def test_later_steps_run_after_an_error_but_not_after_an_interrupt(
    run_probe, facts, write_table, output_directory, monkeypatch, error, exit_code
):
    capacity_sweep = tlp.capacity_sweep
    pages = []

    def fail_after_validation(acts, site, *args, **kwargs):
        if not output_directory.exists():
            return capacity_sweep(acts, site, *args, **kwargs)
        pages.append((output_directory / "report.html").read_text())
        raise error

    monkeypatch.setattr(tlp, "capacity_sweep", fail_after_validation)
    outcome = run_probe(write_table(facts), "--capacity")
    assert (outcome.exit_code, "Error: The capacity step" in outcome.output) == (exit_code, True)
    assert "Unfinished steps: capacity, erasure" in pages[0]
    assert (output_directory / "probes.csv").exists()
    assert (output_directory / "eraser").exists() == (error is MemoryError)


def test_rendering_error_keeps_the_saved_result(run_probe, facts, write_table, output_directory, monkeypatch):
    monkeypatch.setattr(run_module, "render_section", lambda result, **options: 1 / 0)
    outcome = run_probe(write_table(facts))
    assert (outcome.exit_code, "The sweep step failed: ZeroDivisionError" in outcome.output) == (1, True)
    assert len(tlp.load(output_directory / "sweep").table) == 1


@pytest.mark.usefixtures("skip_plots")
def test_truncated_table_is_written_in_full(run_probe, facts, write_table, output_directory, monkeypatch):
    wide_table = pd.DataFrame({f"class {index}": [index, -index] for index in range(300)})
    monkeypatch.setattr(tlp.ProbeSweep, "details", lambda self: {"Wide table": wide_table})
    assert run_probe(write_table(facts)).exit_code == 0
    assert "tables/sweep-wide-table.csv" in (output_directory / "report.html").read_text()
    pd.testing.assert_frame_equal(pd.read_csv(output_directory / "tables/sweep-wide-table.csv"), wide_table)


@pytest.mark.usefixtures("skip_plots")
def test_further_labels_use_the_estimator_control_and_baselines(run_probe, facts, write_table, output_directory):
    options = "--also-label kind --control-label topic --estimator LinearSVC --baseline bag-of-words --baseline length"
    outcome = run_probe(write_table(facts), *options.split())
    assert outcome.exit_code == 0, outcome.output
    sweep, joint = (tlp.load(output_directory / name) for name in ("sweep", "labels"))
    assert pd.read_csv(output_directory / "labels.csv")["label"].tolist() == ["label", "kind"]
    assert joint["label"].examples.equals(sweep.examples)
    assert set(joint["kind"].examples["label"]) == {"a", "b"}
    assert sweep.provenance["control"] == {"kind": "given labels", "column": "topic"}
    assert type(sweep.probe.estimator_[-1]).__name__ == "LinearSVC"
    assert "bag of words baseline" in " ".join(outcome.output.split())


@pytest.mark.usefixtures("skip_plots")
def test_further_label_of_a_treebank_belongs_to_the_same_words(run_probe, output_directory):
    outcome = run_probe("--example", "--also-label", "form", "--probe", "mean-difference")
    assert outcome.exit_code == 0, outcome.output
    examples = tlp.load(output_directory / "labels")["form"].examples
    assert examples["label"].tolist() == examples["text"].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--estimator LinearSVM", "LinearSVC"),
        ("--estimator GaussianNB --balanced", "class_weight"),
        ("--estimator Ridge --mdl online", "--mdl is for classes"),
        ("--estimator SVC --probe mlp", "cannot be combined"),
        ("--probe attention --pool last", "cannot be combined with --pool"),
        ("--false-positive-rate 0.1", "requires --monitor"),
        ("--monitor true --false-positive-rate 0.001", "--monitor"),
        ("--also-label absent", "--also-label"),
    ],
)
def test_invalid_probe_or_label_option_is_rejected_without_a_model(invoke_probe, facts, write_table, options, message):
    outcome = invoke_probe(write_table(facts), *options.split())
    assert outcome.exit_code and message in outcome.output


@pytest.mark.usefixtures("skip_plots")
@pytest.mark.parametrize(("family", "class_name"), [("attention", "AttentionProbe"), ("pooled-max", "PooledProbe")])
def test_sequence_probe_scores_and_monitors_texts(run_probe, facts, write_table, output_directory, family, class_name):
    outcome = run_probe(write_table(facts), "--probe", family, "--monitor", "true", "--false-positive-rate", "0.3")
    assert outcome.exit_code == 0, outcome.output
    sweep = tlp.load(output_directory / "sweep")
    assert type(sweep.probe).__name__ == type(tlp.load(output_directory / "monitor").probe).__name__ == class_name
    assert len(sweep.examples) == 20
    assert not (output_directory / "eraser").exists()
