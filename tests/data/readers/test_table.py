import csv
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tl_probing as tlp

CSV = 'text,label,group\nIt is in Zürich.,1,a\n"Well, ""no"".",0,b\nNA,1,a\n'
TEXTS = ["It is in Zürich.", 'Well, "no".', "NA"]
RECORDS = [{"text": t, "label": y, "group": g} for t, y, g in zip(TEXTS, [1, 0, 1], "aba", strict=True)]


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tlp.read_table(tmp_path / name, **options)

    return read


def make_labeled_csv(*labels):
    return "text;label\n" + "".join(f"text {index};{label}\n" for index, label in enumerate(labels))


EQUIVALENT_FILES = {
    "plain.csv": CSV,
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "title.csv": "My facts\n\n" + CSV,
    "empty-rows.csv": CSV.replace("NA", ",,\n\nNA"),
    "header-case.csv": CSV.replace("text,label", "Text,LABEL"),
    "trailing-separator.csv": CSV.replace("\n", ",\n"),
    "joined.csv": CSV.replace("NA", "\ufefftext,label,group\nNA"),
    "float-labels.csv": CSV.replace(",1,", ",1.0,"),
    "semicolons.csv": 'text;label;group\nIt is in Zürich.;1;a\n"Well, ""no"".";0;b\nNA;1;a',
    "carriage-returns.csv": CSV.replace("\n", "\r"),
    "padded-labels.csv": 'text, label, group\nIt is in Zürich., 1, a\n"Well, ""no"".", 0, b\nNA, 1, a',
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "wrapped-line.json": json.dumps({"data": RECORDS}),
    "tabs.tsv": 'text\tlabel\tgroup\nIt is in Zürich.\t1\ta\nWell, "no".\t0\tb\nNA\t1\ta',
    "sep-line.csv": "sep=,\n" + CSV,
    "list.json": json.dumps(RECORDS, indent=1),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_read_table_ignores_file_layout(read, name):
    examples = read(EQUIVALENT_FILES[name], name)
    assert examples.texts == TEXTS
    assert examples.rows[["text", "label", "group"]].to_dict("records") == RECORDS
    assert examples.source == {"file": name, "label": "label", "group": "group"}


@given(
    texts=st.lists(st.text(' ,;|"\t\r\né\u2028x', max_size=8).filter(str.strip), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t"),
)
def test_read_table_round_trips_csv_writer_output(tmp_path_factory, texts, separator):
    if separator == "\t":
        texts = [text.replace("\t", " ") for text in texts]
    path = tmp_path_factory.mktemp("table") / "table.csv"
    with path.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream, delimiter=separator).writerows([("label", "text"), *enumerate(texts)])
    assert tlp.read_table(path).texts == texts


def test_read_table_preserves_leading_space(read):
    assert read("text,label\n Paris,1\nParis,0\n").texts == [" Paris", "Paris"]


@pytest.mark.parametrize("texts", [['"Hi," he said', "b"], ['"Hi"', 'a 5" nail'], ['"never closed', "b"]])
def test_read_table_keeps_quotes_in_unquoted_tsv(read, texts):
    assert read("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "table.tsv").texts == texts


def test_read_table_keeps_single_column_row_equal_to_header(read):
    assert read("text\none\ntext; and more\ntext\n", label=None).texts == ["one", "text; and more", "text"]


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["TRUE", "false"], [True, False]),
        (["-1", " 2.0"], [-1, 2]),
        (["0.5", "1e1"], [0.5, 10.0]),
        (["007", "07"], ["007", "07"]),
        (["1.1", "1.10", "2"], ["1.1", "1.10", "2"]),
        (["1234567890123456788", "1234567890123456789"], [1234567890123456788, 1234567890123456789]),
        (["9" * 20, "9" * 19 + "8"], ["9" * 20, "9" * 19 + "8"]),
        (["None", "Some"], ["None", "Some"]),
        (["+", "-"], ["+", "-"]),
        (["caf\u00e9", "cafe\u0301"], ["caf\u00e9"] * 2),
    ],
)
def test_read_table_infers_shared_label_type(read, spellings, expected):
    assert repr(read(make_labeled_csv(*spellings)).rows["label"].tolist()) == repr(expected)


def test_read_table_warns_about_string_among_numeric_labels(read):
    with pytest.warns(UserWarning, match="line 4 reads 'about 1'"):
        read(make_labeled_csv("1", "0", "about 1"))


@pytest.mark.parametrize(
    "labels", [["1", "0", "None"], ["TRUE", "False", "?"], ["yes", "no", "-"], ["a", "b", "<NA>"], ["a", "b", " "]]
)
def test_read_table_rejects_placeholder_labels(read, labels):
    with pytest.raises(ValueError, match=r"missing.*line 4"):
        read(make_labeled_csv(*labels))


def test_read_table_restores_csv_field_size_limit(read):
    before = csv.field_size_limit()
    assert read(f"text,label\n{'word ' * before},1\n").texts == ["word " * before]
    assert csv.field_size_limit() == before


def test_read_table_accepts_missing_marker_as_class_on_request(read):
    assert read(make_labeled_csv("NA", "EU"), missing=()).rows["label"].tolist() == ["NA", "EU"]


def test_read_table_merges_spellings_of_one_group(read):
    groups = ["Z\u00fcrich", "Zu\u0308rich", "Z\u00dcRICH.", "7", "7.0", "7.5"]
    rows = read(make_labeled_csv(*groups), label=None, group="label").rows
    assert rows["group"].tolist() == ["Z\u00fcrich"] * 3 + ["7", "7", "7.5"]


def test_read_table_accepts_one_column_as_label_and_group(read):
    assert read(CSV, group="label").rows["group"].tolist() == [1, 0, 1]


def test_read_table_keeps_other_columns(read):
    assert read("city,text,label\nLyon,a,1\nOslo,b,0\n").rows["city"].tolist() == ["Lyon", "Oslo"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", " \n", "is empty"),
        ("t.csv", "text,label\n", "no rows"),
        ("t.csv", "sentence,label\na,1\n", "no column 'text'.*sentence, label"),
        ("t.csv", "text,label,label\na,1,0\n", "ambiguous"),
        ("t.csv", "text,label\na,1\nb, c,0\n", "line 3 has 3 cell"),
        ("t.csv", 'text,label\n"a\nb",1\n,0\n', "'text' is missing.*line 4"),
        ("t.csv", 'text,label\na,1\n"b,0\n', "line 3.*quotation"),
        ("t.csv", make_labeled_csv(1, "n/a"), "missing.*line 3"),
        ("t.csv", make_labeled_csv(1, "#DIV/0!"), "missing.*line 3"),
        ("t.csv", make_labeled_csv(1, "0,5"), "'0,5' on line 3 is ambiguous"),
        ("t.csv", make_labeled_csv("Yes", "no", "yes"), "'yes' on line 4 differs from 'Yes'"),
        ("t.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("t.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("t.csv", "text,label\na,1\n".encode("utf-16-le"), "not UTF-8"),
        ("t.tsv", 'text\tlabel\n"opens\t1\nbetween\t0\ncloses"\t1\n', "line 3 could be a row"),
        ("t.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', "missing.*line 2"),
        ("t.jsonl", '{"text": "a", "label": 1}\n{"text"', "line 2 is not JSON"),
        ("t.jsonl", '{"text": [{"role": "user"}], "label": 1}', "line 1: Message 0 needs"),
        ("t.jsonl", '{"text": ["a", "b"], "label": 1}', "'text' on line 1 is a list"),
        ("t.jsonl", '{"text": NaN, "label": 1}', "'text' is missing.*line 1"),
        ("t.csv", "text;label\n[{'role': 'user', 'content': 'Hi'}];1\n[{'role': 'u;0", "line 3 is not a JSON list"),
        ("t.csv", "label, text\n1, Paris\n0, Rome", "padded with spaces.*line 2"),
        ("t.csv", "text  | label\nParis | 1\nRome  | 0", "padded with spaces.*line 2"),
        ("t.csv", 'text,label\n"Hi," he said,1', "line 2.*quotation"),
        ("t.csv", "text,label\ninput,label\ntext,label\n", "line 3 could be data or a repeated header"),
        ("t.csv", "text,label,group\na,1,x\nb,0,\n", "'group' is missing.*line 3"),
        ("t.tsv", "Hi, you\t1\nOne, two, three\t0\n", "no column 'text'.*line 1 is data, add a header"),
        ("t.json", json.dumps({"train": RECORDS, "test": RECORDS}), r"several lists of rows \(train, test"),
        ("t.json", '{"text": {"0": "a"}, "label": {"0": 1}}', 'orient="records"'),
        ("t.csv", make_labeled_csv("true", "false", "1"), "'1' on line 4 mixes numbers"),
        ("t.xls", "anything", "Save the table as"),
        ("t.parquet", CSV, "not Parquet"),
        ("t.json", "[1, 2]", "row 0 is not a JSON object"),
    ],
)
def test_read_table_error_names_file_and_cause(read, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(content, name)


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.jsonl", "t.parquet", "t.xlsx"])
def test_read_table_matches_from_frame(tmp_path, name):
    frame = pd.DataFrame({"text": [*"abc"], "label": [1, 0, 1], "group": [7, 7, 9], "is_test": [True, False, False]})
    frame = frame.assign(size=[1.5, None, 2.0], position=[3, 2, 1], code=["007", "NA", "7"], note=["x", None, " y"])
    path = tmp_path / name
    match path.suffix:
        case ".jsonl":
            frame.to_json(path, orient="records", lines=True)
        case ".parquet":
            frame.to_parquet(path)
        case ".xlsx":
            frame.to_excel(path, index=False)
        case suffix:
            frame.to_csv(path, sep="," if suffix == ".csv" else "\t", index=False)
    expected = frame.rename(columns={"position": "input_position"})
    for examples in (tlp.read_table(path), tlp.Examples.from_frame(frame)):
        pd.testing.assert_frame_equal(examples.rows.drop(columns="example"), expected)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "text,id\na,1234567890123456789\nb,\n"),
        ("t.jsonl", '{"text": "a", "id": 1234567890123456789}\n{"text": "b"}'),
    ],
)
def test_read_table_keeps_long_ids_beside_missing_values(read, name, content):
    assert read(content, name, label=None).rows["id"].tolist() == [1234567890123456789, pd.NA]


def test_read_table_preserves_texts_that_resemble_layout(read):
    examples = read('text ,label\n"It is ",a\n"b\r\nc ",b\nText,Label\n')
    assert examples.texts == ["It is ", "b\r\nc ", "Text"]


@pytest.mark.parametrize("serialize", [json.dumps, repr])
def test_read_table_parses_serialized_chats(tmp_path, serialize):
    chats = [[{"role": "user", "content": content}] for content in ('Say "hi",\nZoë', "It's me")]
    frame = pd.DataFrame({"text": map(serialize, chats), "label": [1, 0], "group": ["x", "x"]})
    frame.to_csv(tmp_path / "chats.csv", index=False)
    for examples in (tlp.read_table(tmp_path / "chats.csv"), tlp.Examples.from_frame(frame)):
        assert [chat.messages for chat in examples.texts] == chats
        assert examples.rows["group"].tolist() == ["x", "x"]


def test_read_table_ignores_group_column_when_grouping_by_text(read):
    rows = read(CSV, group="text").rows
    assert rows["group"].tolist() == TEXTS
    assert rows["input_group"].tolist() == [*"aba"]


def test_read_table_parses_only_unambiguous_numbers_in_other_columns(read):
    rows = read("text;label;score;size\na;1;-inf;1,234\nb;0;0.5;2").rows
    assert rows[["score", "size"]].values.tolist() == [[float("-inf"), "1,234"], [0.5, "2"]]


def test_read_table_numbers_repeated_column_names(read):
    assert read("text,label,x,x\na,1,2,3").rows[["x", "x.1"]].values.tolist() == [[2, 3]]
