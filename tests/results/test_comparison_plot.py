import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import tl_probing as tlp
from tests.support.planted import make_synthetic_activations
from tl_probing.results.result import add_layer_column


@pytest.fixture(scope="module")
def sweeps():
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2

    def run_sweep(*strengths):
        matrices = [rng.normal(size=(200, 3)) + strength * labels[:, None] for strength in strengths]
        return tlp.probe_sweep(make_synthetic_activations(labels, *matrices), probe=tlp.MeanDifferenceProbe())

    return {"GPT-2 $small$": run_sweep(0, 1, 2), "_other": run_sweep(2, 0)}


@pytest.mark.parametrize(("column", "low"), [("accuracy", "ci_low"), ("selectivity", "selectivity_low")])
def test_each_result_is_a_curve_with_its_own_interval(sweeps, column, low):
    figure = Figure()
    axes = figure.subplots(1, 2)[1]
    assert tlp.plot_comparison(sweeps, column, ax=axes) is figure
    for sweep, line, band in zip(sweeps.values(), axes.lines, axes.collections, strict=True):
        np.testing.assert_array_equal(line.get_xydata(), sweep.table[["layer", column]])
        assert band.get_paths()[0].vertices[:, 1].min() == sweep.table[low].min()
    assert len(axes.get_legend().get_texts()) == 2


def test_results_without_an_x_axis_are_bars(sweeps):
    (axes,) = tlp.plot_comparison(sweeps, "majority", x=None, where={"layer": 1}).axes
    assert [bar.get_width() for bar in axes.patches] == [sweep.table["majority"][1] for sweep in sweeps.values()]
    assert axes.get_yticklabels()[0].get_text() == r"GPT-2 \$small\$"


@pytest.mark.filterwarnings("error")
def test_many_results_leave_space_for_the_axes(sweeps):
    figure = tlp.plot_comparison(
        {f"A result whose name needs two lines, {i}": sweeps["_other"] for i in range(14)}, "accuracy"
    )
    figure.draw_without_rendering()
    assert figure.axes[0].bbox.height / figure.dpi > 1.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": "missing"}, "no column 'missing'"),
        ({"column": "accuracy", "x": None}, r"several rows\. Select one with where=, in the columns \['site'\]"),
        ({"column": "accuracy", "where": {"layer": 2}}, "No row of '_other' has layer=2"),
    ],
)
def test_ambiguous_or_absent_rows_are_rejected(sweeps, options, message):
    with pytest.raises(ValueError, match=message):
        tlp.plot_comparison(sweeps, **options)


def test_layer_is_an_integer_that_is_missing_outside_the_blocks(sweeps):
    sweep = sweeps["_other"]
    assert sweep.table["layer"].dtype == np.int64
    table = add_layer_column(pd.DataFrame({"site": ["hook_embed", "blocks.10.hook_out"]}))
    assert table["layer"].tolist() == [pd.NA, 10]


def test_wrong_number_of_axes_is_rejected(sweeps):
    with pytest.raises(ValueError, match="requires 1 axes, but ax has 2"):
        tlp.plot_comparison(sweeps, "accuracy", ax=Figure().subplots(2))
