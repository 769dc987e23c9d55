"""A `Result` subclass that uses only public names."""

from dataclasses import dataclass

import pandas as pd
import pytest
from matplotlib.figure import Figure

import tl_probing as tlp


@dataclass(eq=False, repr=False)
class NormResult(tlp.Result, kind="test norm result"):
    title = "Activation <norms>"

    site: str

    def summary(self):
        return f"The mean norm at {self.site} is {self.table['norm'][0]:.1f}."

    def plot(self):
        figure = Figure(figsize=(2, 2))
        figure.add_subplot().hist(self.examples["norm"])
        return figure

    def details(self):
        return {"Norms by example": self.examples}


@pytest.fixture
def result():
    examples = pd.DataFrame({"text": ["<b>a", "b"], "norm": [1.0, 4.0]})
    return NormResult(pd.DataFrame({"norm": [2.5]}), examples, {"seed": 7}, site="hook_embed")


def test_custom_result_round_trips(result, tmp_path):
    loaded = tlp.load(result.save(tmp_path / "norms"))
    assert type(loaded) is NormResult
    assert (loaded.site, loaded.provenance) == ("hook_embed", {"seed": 7})
    pd.testing.assert_frame_equal(loaded.table, result.table)
    pd.testing.assert_frame_equal(loaded.examples, result.examples)


def test_custom_result_renders_in_notebook_and_report(result):
    assert repr(result).startswith("The mean norm at hook_embed is 2.5.")
    for html in (result._repr_html_(), tlp.render_report("Report", [result])):
        for expected in ("Activation &lt;norms&gt;", "is 2.5.", "data:image/png", "Norms by example", "&lt;b&gt;a"):
            assert expected in html


def test_subclass_without_kind_displays_but_cannot_be_saved(result, tmp_path):
    class MinimalResult(tlp.Result):
        def summary(self):
            return "A summary."

        def plot(self):
            return Figure(figsize=(1, 1))

    minimal = MinimalResult(result.table, result.examples, {})
    assert "<h2>Result</h2>" in minimal._repr_html_()
    with pytest.raises(TypeError, match="kind"):
        minimal.save(tmp_path / "minimal")
