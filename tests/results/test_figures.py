"""What every result's plot must do in a paper's figure."""

import tarfile
from itertools import combinations

import matplotlib as mpl
import matplotlib.style
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import Collection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

import tl_probing as tlp
from tests.artifacts.samples import RELEASED
from tl_probing.results import figures as draw
from tl_probing.results.cell_plots import get_cell_layout, plot_cells
from tl_probing.results.legends import add_legend
from tl_probing.results.result import Result

COLUMN_SIZE = (3.3, 3.0)
FONT_SIZE = 9
USER_COLORS = ["#ff0001", "#ff0002", "#ff0003", "#ff0004", "#ff0005", "#ff0006"]
STYLE = {"font.size": FONT_SIZE, "axes.prop_cycle": mpl.cycler(color=USER_COLORS), "figure.dpi": 72}
LONG_NAME = "_a long name that costs $5 or $6_and has a long suffix"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    for path in sorted(RELEASED.glob("*.tar.xz")):
        with tarfile.open(path) as archive:
            archive.extractall(root / path.name, filter="data")
    samples = (tlp.load(path.parent) for path in sorted(root.glob("*/*/manifest.json")))
    return {type(sample).__name__: sample for sample in samples if isinstance(sample, Result)}


def create_column_axes():
    figure = Figure(figsize=COLUMN_SIZE, layout="constrained")
    FigureCanvasAgg(figure)
    return figure.add_subplot()


def count_axes(figure):
    return sum(axes.get_label() != "<colorbar>" for axes in figure.axes)


def get_texts(axes):
    legend = axes.get_legend()
    texts = [axes.title, axes.xaxis.label, axes.yaxis.label, *(legend.get_texts() if legend else ())]
    return [text for text in (*texts, *axes.get_xticklabels(), *axes.get_yticklabels()) if text.get_text()]


def has_finite_data(artist):
    if isinstance(artist, Line2D):
        point_count = np.isfinite(artist.get_xydata()).all(axis=1).sum()
        return point_count >= (2 if artist.get_marker() in ("", "None") else 1)
    return any(np.isfinite(path.vertices).any() for path in artist.get_paths()) and len(artist.get_offsets()) > 0


def get_drawn_colors(axes):
    colors = [line.get_color() for line in axes.lines] + [patch.get_facecolor() for patch in axes.patches]
    colors += [color for artist in axes.findobj(Collection) for color in artist.get_edgecolor()]
    return set(map(to_hex, colors))


def assert_fits_figure(axes):
    figure = axes.figure
    figure.draw_without_rendering()
    left, bottom, right, top = figure.get_tightbbox().extents
    assert min(left, bottom, COLUMN_SIZE[0] - right, COLUMN_SIZE[1] - top) > -0.01
    assert min(axes.bbox.size) > 0.8 * figure.dpi
    if legend := axes.get_legend():
        assert legend.get_window_extent().y0 > axes.bbox.y1 - 1
        assert not axes.get_title() or axes.title.get_window_extent().y0 > legend.get_window_extent().y1 - 1


def test_every_plot_fits_a_column_and_follows_the_style(results, subtests):
    assert len(results) > 20
    for name, result in results.items():
        with subtests.test(name), mpl.style.context(["dark_background", STYLE]):
            all_axes = [create_column_axes() for _ in range(count_axes(result.plot()))]
            assert result.plot(ax=all_axes) is all_axes[0].figure
            series = [pair for axes in all_axes for pair in zip(*axes.get_legend_handles_labels(), strict=True)]
            drawn_labels = {label for artist, label in series if has_finite_data(artist)}
            for axes in filter(lambda axes: axes.axison, all_axes):
                assert axes.has_data()
                assert (axes.figure.legends, axes.figure.texts) == ([], [])
                assert_fits_figure(axes)
                assert all(0.8 * FONT_SIZE <= text.get_fontsize() <= FONT_SIZE for text in get_texts(axes))
                assert not get_drawn_colors(axes) & {"#000000", *map(to_hex, draw._DEFAULT_COLORS)}
                if legend := axes.get_legend():
                    assert {text.get_text() for text in legend.get_texts()} <= drawn_labels


@pytest.mark.parametrize("hook_names", [["attn.hook_attn_scores"], ["hook_resid_post", "mlp.hook_post"]])
def test_deep_model_with_long_names_fits_a_column(hook_names):
    axes = create_column_axes()
    x = draw.set_site_axis(axes, [f"blocks.{layer}.{name}" for layer in range(32) for name in hook_names])
    for index in range(2):
        estimate = pd.DataFrame({"value": x, "low": x - 1, "high": x + 1})
        draw.plot_curve(axes, x, estimate, draw.get_color(index), f"{LONG_NAME} {index}")
    add_legend(axes)
    axes.set_title("Set after the legend")
    assert_fits_figure(axes)
    assert len(axes.get_legend().get_texts()) == 2
    if len(hook_names) > 1:
        assert {label.get_text().partition(".")[2] for label in axes.get_xticklabels()} == {"resid_post", "mlp.post"}


def test_row_labels_do_not_overlap():
    axes = create_column_axes()
    draw.set_tick_labels(axes, "y", [f"{LONG_NAME} {index}" for index in range(12)])
    assert_fits_figure(axes)
    labels = axes.get_yticklabels()
    assert len({label.get_text() for label in labels}) == 12
    assert not any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in combinations(labels, 2))


def test_shortened_labels_stay_distinguishable():
    axes = create_column_axes()
    draw.set_tick_labels(axes, "y", [f"steering at {index} with a norm of two" for index in range(12)])
    assert len({label.get_text() for label in axes.get_yticklabels()}) == 12


def test_labels_that_differ_only_in_a_long_middle_fit_the_figure():
    axes = create_column_axes()
    draw.set_tick_labels(axes, "y", [f"{'0.1 ' * 30}{index} {'2.3 ' * 30}" for index in range(40)])
    assert_fits_figure(axes)


@pytest.mark.filterwarnings("error")
def test_control_characters_are_escaped():
    axes = create_column_axes()
    draw.set_tick_labels(axes, "x", ["\x02", "a\n"])
    axes.figure.draw_without_rendering()
    assert [label.get_text() for label in axes.get_xticklabels()] == [r"\x02", r"a\n"]


def test_dimensions_at_several_positions_share_one_axes():
    keys = {"site": ["blocks.0.mlp.hook_post"], "position": range(3), "dim": range(50)}
    table = pd.MultiIndex.from_product(keys.values(), names=keys).to_frame(index=False).assign(value=np.arange(150.0))
    assert get_cell_layout(table).axes_count == 1
    axes = create_column_axes()
    plot_cells([axes], table, ["value"], "Value", {})
    np.testing.assert_array_equal(axes.collections[0].get_offsets(), table[["dim", "value"]])
    assert axes.texts[0].get_text() == "49, position 2"


def test_new_figure_follows_the_size_line_and_spine_settings(results):
    settings = {"figure.figsize": (3.3, 2.5), "lines.linewidth": 3, "lines.markersize": 20, "axes.spines.left": False}
    with mpl.rc_context(settings):
        figure = results["RidgeSweep"].plot()
    assert figure.get_size_inches().tolist() == [3.3, 5]
    line = figure.axes[0].lines[0]
    assert (line.get_linewidth(), line.get_markersize()) == (3, 12)
    assert [figure.axes[0].spines[side].get_visible() for side in ("left", "top")] == [False, True]


def test_every_plot_accepts_one_axes_and_leaves_the_others_unchanged(results, subtests):
    for name, result in results.items():
        with subtests.test(name):
            axes, other_axes = Figure().subplots(1, 2)
            expected_bounds = other_axes.get_position().bounds
            assert result.plot(ax=axes) is axes.figure
            assert axes.has_data() and not other_axes.has_data()
            assert other_axes.get_position().bounds == expected_bounds
            assert axes.figure.get_layout_engine() is None


def test_legend_omits_a_line_without_values():
    axes = create_column_axes()
    for label, value in (("drawn", 1), ("missing", np.nan)):
        draw.plot_curve(axes, [0], pd.Series([value]), draw.GRAY, label)
    add_legend(axes)
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["drawn"]


def test_wrong_axes_count_raises(results):
    with pytest.raises(ValueError, match="requires 2 axes, but ax has 3"):
        results["GraphPatching"].plot(ax=Figure().subplots(1, 3))
