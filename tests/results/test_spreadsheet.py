import csv

import pandas as pd
import pytest

from tl_probing.results.spreadsheet import write_csv


def round_trip(table, tmp_path):
    write_csv(table, tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="", encoding="utf-8-sig") as stream:
        return list(csv.reader(stream))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize("text", ["=1+1", "+1", "-x", "@name", " =1", "\tx", "\rx"])
def test_write_csv_escapes_formulas(tmp_path, text, dtype):
    table = pd.DataFrame({text: pd.Series([text], dtype=dtype)})
    assert round_trip(table, tmp_path) == [[f"'{text}"], [f"'{text}"]]
    assert table[text].tolist() == [text]


def test_write_csv_preserves_numbers_and_text(tmp_path):
    table = pd.DataFrame({"value": [-0.1234567890123, None], "text": ['Zoë, "a"\nb', "a\r=b"]})
    table["id"] = pd.Series([-(2**60) - 1, None], dtype=object)
    assert round_trip(table, tmp_path)[1:] == [
        ["-0.1234567890123", 'Zoë, "a"\nb', str(-(2**60) - 1)],
        ["", "a\r=b", ""],
    ]


def test_write_csv_starts_with_byte_order_mark(tmp_path):
    write_csv(pd.DataFrame({"text": ["é"]}), tmp_path / "table.csv")
    assert (tmp_path / "table.csv").read_bytes() == b"\xef\xbb\xbftext\r\n\xc3\xa9\r\n"
