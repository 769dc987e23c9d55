import re

import pytest

import tl_probing as tlp


def fail_if_called(*args, **kwargs):
    pytest.fail("The options should have been rejected before this call.")


def assert_rejected(outcome, pattern, output_directory):
    assert (outcome.exit_code, type(outcome.exception)) == (1, SystemExit), outcome.output
    assert re.search(f"Error: .*(?:{pattern})", outcome.output), outcome.output
    assert not re.search(r"\s[a-z_]+=|tlp\.", outcome.output)
    assert not output_directory.exists()


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ("--probe ridge --diagnose", "--diagnose is for classes"),
        ("--label size", "--probe ridge"),
        ("--split-by knd", "--split-by.*'knd'"),
        ("--split-by constant", "--split-by constant.*group"),
        ("--group constant", "--group constant.*group"),
        ("--transfer-by knd", "--transfer-by.*'knd'"),
        ("--transfer-by constant", "--transfer-by.*'constant'"),
        ("--transfer-by label", "--transfer-by.*one class"),
        ("--monitor maybe", "--monitor.*'maybe'"),
        ("--label rare --monitor once", "--monitor"),
        ("--negation text", "--negation"),
        ("--negation negated --label topic", "--negation"),
        ("--baseline token-identity", "token identity"),
        ("--sheet first", "--sheet 'first'"),
        ("--site 6", "--site.*'6'"),
        ("--site blocks.0.attn.hook_pattern", "--site"),
        ("--device gpu", "--device 'gpu'"),
        ("--device cuda:99", "--device 'cuda:99'"),
        ("--test {file}", "shares its text"),
        ("--test absent.csv", "absent.csv does not exist"),
        ("--test other.conllu", "--test other.conllu must be a table"),
        ("--store {file}/store", "--store"),
        ("--out {file}/out", "--out"),
    ],
)
def test_invalid_option_is_rejected_before_the_model_loads(
    invoke_probe, facts, write_table, output_directory, monkeypatch, options, pattern
):
    monkeypatch.setattr(tlp, "load_model", fail_if_called)
    file = write_table(facts.assign(constant="a", rare=["once", *(["a", "b", "c"] * 33)]))
    assert_rejected(invoke_probe(file, *options.format(file=file).split()), pattern, output_directory)


@pytest.mark.parametrize("options", ["--text form", "--sheet first", "--negation no", "--keep-labels", "--group city"])
def test_table_option_is_rejected_for_a_treebank(invoke_probe, output_directory, monkeypatch, options):
    monkeypatch.setattr(tlp, "load_model", fail_if_called)
    assert_rejected(invoke_probe("--example", *options.split()), f"{options.split()[0]}.*treebank", output_directory)


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("", "is empty"),
        ("words,label\na,1\n", "no column 'text'"),
        ("text,label\na,1\nb,1\n", "one class"),
        ("text,label\na,1\nb,NaN\n", "line 3"),
        ("text,label\na,1\nb,0\n", "class|groups"),
        ("text,label\na,1\nb,0\nc,1\nd,0\n", "class|groups"),
    ],
    ids=str,
)
def test_invalid_file_is_rejected_before_the_model_loads(
    invoke_probe, tmp_path, output_directory, monkeypatch, content, pattern
):
    monkeypatch.setattr(tlp, "load_model", fail_if_called)
    (tmp_path / "data.csv").write_text(content)
    assert_rejected(invoke_probe(tmp_path / "data.csv"), pattern, output_directory)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ("--site blocks.*.hook_resid_pots", "--site.*hook_resid_post"),
        ("--site blocks.0.attn.hook_result", "--site"),
        ("--test {long_file}", "long.csv.*--truncate"),
        ("--negation long", "--negation.*--truncate"),
    ],
)
def test_option_that_the_model_rules_out_is_rejected_before_extraction(
    run_probe, facts, write_table, output_directory, monkeypatch, options, pattern
):
    monkeypatch.setattr(tlp, "extract", fail_if_called)
    facts = facts.assign(long=facts["text"] + " word" * 100)
    long_file = write_table(facts.assign(text=facts["long"]), "long.csv")
    outcome = run_probe(write_table(facts), *options.format(long_file=long_file).split())
    assert_rejected(outcome, pattern, output_directory)


def test_overlong_training_text_recommends_truncate(run_probe, facts, write_table, output_directory):
    outcome = run_probe(write_table(facts.assign(text=facts["text"] + " word" * 100)))
    assert_rejected(outcome, "--truncate", output_directory)


def test_unloadable_model_is_one_message(invoke_probe, tmp_path, output_directory):
    outcome = invoke_probe("--example", "--model", tmp_path)
    assert (outcome.exit_code, "Error: Could not load the model" in outcome.output) == (1, True)
