"""Parquet, Excel, Hugging Face datasets and chats."""

import datetime
import json

import datasets
import openpyxl
import pandas as pd
import pytest

import tl_probing as tlp

FRAME = pd.DataFrame({"text": ["Zürich.", "NA", "null", " a\nb"], "label": [1, 0, 1, 0], "group": [*"abab"]})
ROWS = [list(FRAME.columns), *FRAME.values.tolist()]
CHATS = [
    [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello", "name": "Ann"}],
    [{"role": "user", "content": "NA"}],
]


def read_rows(source, **options):
    return tlp.read_table(source, group="group", **options).rows[list(FRAME.columns)].values.tolist()


@pytest.fixture
def write_workbook(tmp_path):
    def write(**sheets):
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write


def test_read_table_reads_parquet_and_datasets(tmp_path):
    frame = FRAME.rename(columns={"text": " Text"}).assign(label=FRAME["label"] * 1.0, vector=[[1.0]] * 4)
    frame.to_parquet(tmp_path / "table.parquet")
    dataset = datasets.Dataset.from_pandas(frame)
    dataset.save_to_disk(str(tmp_path / "saved"))
    for source in (tmp_path / "table.parquet", tmp_path / "saved", dataset, dataset.with_format("numpy")):
        assert read_rows(source) == ROWS[1:]
    assert read_rows(dataset.select([3, 0])) == [ROWS[4], ROWS[1]]


@pytest.mark.parametrize("saved", [False, True])
def test_read_table_names_class_labels_and_rejects_minus_one(tmp_path, saved):
    def read(codes):
        features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["neg", "pos"]))
        dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": codes}, features)
        dataset.to_parquet(tmp_path / "table.parquet")
        return tlp.read_table(tmp_path / "table.parquet" if saved else dataset).rows["label"].tolist()

    assert read([1, 0, 1]) == ["pos", "neg", "pos"]
    with pytest.raises(ValueError, match=r"'label' is missing.*row 2"):
        read([1, 0, -1])


def test_read_table_rejects_missing_parquet_label(tmp_path):
    FRAME.assign(label=[1.0, float("nan"), 0.0, None]).to_parquet(tmp_path / "table.parquet")
    with pytest.raises(ValueError, match=r"missing on 2 row.*row 1"):
        tlp.read_table(tmp_path / "table.parquet")


def test_read_table_rejects_splits_streams_and_directories(tmp_path):
    dataset = datasets.Dataset.from_pandas(FRAME)
    for source, message in [
        (datasets.DatasetDict(train=dataset, test=dataset), r"several splits \(train, test\)"),
        (dataset.to_iterable_dataset(), "streamed"),
        (tmp_path, "is a directory"),
    ]:
        with pytest.raises(ValueError, match=message):
            tlp.read_table(source)


def test_read_table_round_trips_chats(tmp_path):
    records = [{"messages": chat, "label": index} for index, chat in enumerate(CHATS)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    pd.DataFrame(records).to_parquet(tmp_path / "chats.parquet")
    sources = [tmp_path / "chats.jsonl", tmp_path / "chats.parquet", datasets.Dataset.from_list(records)]
    read = [tlp.read_table(source, text="messages") for source in sources]
    for examples in (*read, tlp.Examples.from_frame(pd.read_parquet(sources[1]), text="messages")):
        assert [chat.messages for chat in examples.texts] == CHATS
        assert examples[[1]].rows[["text", "label"]].values.tolist() == [["user: NA", 1]]


def test_from_frame_rejects_empty_label():
    with pytest.raises(ValueError, match=r"label is missing.*row 2"):
        tlp.Examples.from_frame(FRAME.assign(label=["a", "b", "", "a"]))


def test_read_table_finds_header_below_title_on_any_sheet(write_workbook):
    header = [None, "TEXT ", "Label", "group"]
    shifted = [["My facts"], [], header, *([None, *row] for row in ROWS[1:3]), [], *([None, *row] for row in ROWS[3:])]
    assert read_rows(write_workbook(notes=[["text", "about it"]], facts=shifted)) == ROWS[1:]


def test_read_table_decodes_workbook_values(write_workbook):
    rows = tlp.read_table(write_workbook(facts=[ROWS[0][:2], [1984, True], ["a_x000D_\nb", "FALSE"]])).rows
    assert rows[["text", "label"]].values.tolist() == [["1984", True], ["a\r\nb", False]]


def test_read_table_requires_sheet_when_several_match(write_workbook):
    path = write_workbook(train=ROWS, test=ROWS[:2])
    assert read_rows(path, sheet="test") == ROWS[1:2]
    with pytest.raises(ValueError, match=r"\['train', 'test'\].*sheet="):
        read_rows(path)
    with pytest.raises(ValueError, match=r"no sheet 'dev'.*train, test"):
        read_rows(path, sheet="dev")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([datetime.date(2024, 1, 2), 1, "a"], "text on row 6 into '2024-01-02'"),
        (["#NAME?", 1, "a"], "text on row 6 into '#NAME"),
        (["text", "#N/A", "a"], "'label' is missing.*row 6"),
        (["text"], "'label' is missing.*row 6"),
    ],
)
def test_read_table_rejects_converted_workbook_cells(write_workbook, row, message):
    with pytest.raises(ValueError, match=message):
        read_rows(write_workbook(facts=[*ROWS, row]))


def test_read_table_rejects_truncated_workbook(write_workbook):
    path = write_workbook(facts=ROWS)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match="truncated"):
        read_rows(path)


def test_read_table_rejects_text_converted_to_percentage(write_workbook):
    path = write_workbook(facts=[ROWS[0], [0.5, 1, "a"]])
    workbook = openpyxl.load_workbook(path)
    workbook["facts"]["A2"].number_format = "0%"
    workbook.save(path)
    with pytest.raises(ValueError, match=r"text on row 2 into '0\.5' \(format '0%'\)"):
        read_rows(path)
