import json
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import tl_probing as tlp
from tl_probing.data import limits
from tl_probing.data.labels import encode_classes


@pytest.mark.parametrize(("read", "name"), [(tlp.read_table, "a.csv"), (tlp.read_conllu, "a.conllu")])
def test_reader_rejects_oversized_file_before_reading(tmp_path, read, name):
    with (tmp_path / name).open("wb") as stream:
        # Reading this would raise another error.
        stream.write(b"\xff")
        stream.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="1,000,000,001 bytes, and the limit is 1,000,000,000"):
        read(tmp_path / name)


def test_read_table_rejects_too_many_rows_before_parsing(tmp_path):
    (tmp_path / "a.csv").write_text('"' + "\n" * (limits.MAX_ROWS + 1))
    with pytest.raises(ValueError, match="10,000,001 rows"):
        tlp.read_table(tmp_path / "a.csv")


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx"])
def test_read_table_limits_uncompressed_size(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 100_000)
    if name == "a.xlsx":
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("sheet.xml", "word " * 100_000)
    else:
        pd.DataFrame({"text": ["word " * 100] * 1000, "label": 1}).to_parquet(tmp_path / name)
    assert (tmp_path / name).stat().st_size < 10_000
    with pytest.raises(ValueError, match=r"uncompressed \w+ has .* bytes"):
        tlp.read_table(tmp_path / name)


def test_text_length_limit_is_inclusive(tmp_path):
    longest = "a" * limits.MAX_TEXT_CHARACTERS
    assert tlp.Examples.from_texts([longest]).texts == [longest]
    with pytest.raises(ValueError, match=r"Example 1 has .* characters"):
        tlp.Examples.from_texts(["a", [{"role": "user", "content": longest + "a"}]])
    (tmp_path / "a.csv").write_text(f"text,label\nb,0\n{longest}a,1\n")
    with pytest.raises(ValueError, match=r"line 3 .*limit of 2,000,000 characters"):
        tlp.read_table(tmp_path / "a.csv")


def test_class_limit_is_inclusive():
    ids = np.arange(limits.MAX_CLASSES + 1)
    assert len(encode_classes(ids[1:], len(ids) - 1)[0]) == limits.MAX_CLASSES
    with pytest.raises(ValueError, match="10,001 classes"):
        encode_classes(ids, len(ids))


def test_manual_states_each_limit():
    manual = (Path(__file__).parents[2] / "docs/reference/input-files.md").read_text(encoding="utf-8")
    assert all(f"{value:,} " in manual for name, value in vars(limits).items() if name.startswith("MAX_"))


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("template", ["[{}]", '{{"data": [{}]}}'])
def test_read_table_rejects_long_json_list_before_building_rows(tmp_path, monkeypatch, template):
    monkeypatch.setattr(limits, "MAX_ROWS", 1000)
    path = tmp_path / "a.json"
    path.write_text(template.format(",".join(['{"text":"ab"}'] * 50_000)))

    def read():
        with pytest.raises(ValueError, match="50,000 rows"):
            tlp.read_table(path)

    _, peak_bytes = measure_peak_bytes(read)
    assert peak_bytes < 8 * path.stat().st_size


def test_read_table_stores_rare_json_keys_in_one_column(tmp_path):
    records = [{"text": "a", "label": 1, f"key{index}": index, "year": 2000} for index in range(4000)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    rows = tlp.read_table(tmp_path / "a.jsonl").rows
    assert rows.size < 1_100_000
    assert rows[["year", "other_fields"]].iloc[-1].tolist() == [2000, '{"key3999": 3999}']


@pytest.mark.parametrize("coordinate", ["XFD1", "XFD5"])
def test_read_table_does_not_pad_workbook_rows_to_last_column(tmp_path, coordinate):
    workbook = openpyxl.Workbook()
    for row in [("text", "label"), *[("a", 1)] * 500]:
        workbook.active.append(row)
    workbook.active[coordinate] = "note"
    workbook.save(tmp_path / "a.xlsx")
    examples, peak_bytes = measure_peak_bytes(lambda: tlp.read_table(tmp_path / "a.xlsx"))
    assert examples.texts == ["a"] * 500
    # Padded rows would take 500 * 16,384 * 8 bytes.
    assert peak_bytes < 20_000_000
