import re

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from tl_probing.results.report import render_report, render_section
from tl_probing.results.result import Result


class TableResult(Result):
    title = "<Tables>"

    def summary(self):
        return "Effect: 0.5 <is> above zero. The evidence follows."

    def plot(self):
        return Figure(figsize=(1, 1))

    def details(self):
        return {"Confusion": self.examples}


def test_page_size_is_bounded_and_omissions_are_stated():
    confusion = pd.DataFrame(np.eye(3000, dtype=np.int8))
    result = TableResult(pd.DataFrame({"value": ["x" * 10**6]}), confusion, {"classes": list(range(10**5))})
    page = render_report("Title", [result])
    assert len(page) < 1_000_000
    assert "the first 400 of 3,000 rows and the first 50 of 3,000 columns" in page
    assert "result.details()[&#39;Confusion&#39;]" in page
    assert "(996,000 more characters)" in page


def test_small_tables_are_complete_and_escaped():
    table = pd.DataFrame({"<b>": ["<script>"], "accuracy": [0.12345], "converged": [True]})
    page = render_report("<i>", [TableResult(table, table, {"file": "<u>"})])
    assert all(text in page for text in ("&lt;script&gt;", ">0.123<", ">yes<"))
    assert not any(text in page for text in ("<script>", "<b>", "<i>", "<u>", "<Tables>", "Showing"))


def test_page_opens_with_linked_conclusions():
    table = pd.DataFrame({"value": [1]})
    page = render_report("Title", [TableResult(table, table, {})] * 2)
    contents, body = page.split("</nav>")
    assert contents.count("<br>Effect: 0.5 &lt;is&gt; above zero.</li>") == 2
    assert re.findall(r'href="#(.*?)"', contents) == re.findall(r'<div id="(.*?)"', body) == ["section-1", "section-2"]


def test_long_tables_are_closed_and_truncated_ones_link_to_their_file():
    result = TableResult(pd.DataFrame({"value": range(30)}), pd.DataFrame({"value": range(401)}), {})
    html = render_section(result, expand_details=True, export_table=lambda heading, table: f"tables/{heading} #1.csv")
    assert "<details open><summary>Table<" in html
    assert "<details><summary>Confusion (401 rows)<" in html
    assert re.findall(r'href="(.*?)"', html) == ["tables/Confusion%20%231.csv"]


def test_printed_table_fits_a_terminal_and_states_the_omission():
    table = pd.DataFrame({f"column_{index:02}": [0.5] for index in range(30)})
    *_, header, _, note = repr(TableResult(table, table, {})).splitlines()
    assert header.split() == list(table)[:11]
    assert note.startswith("[11 of 30 columns")
    assert "columns" not in repr(TableResult(table.iloc[:, :11], table, {}))
