"""The study's figures, on the user's axes."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from tests.support import graph_models
from tl_probing import graphs
from tl_probing.graphs.withheld.result import Comparison

AXES_COUNTS = {"withheld": 1, "conclusion": 1, "geometry": 8, "steering": 4, "induction": 3}


@pytest.fixture(scope="module")
def results(model_kind, make_tokenizer, tmp_path_factory):
    model = graph_models.build_graph_model(model_kind, "gpt2", make_tokenizer(), tmp_path_factory.mktemp("tokenizer"))
    sizes = {"n_walks": 4, "n_pairs": 4, "n_edited_pairs": 2, "n_contexts": 8, "n_withheld_walks": 8}
    settings = graphs.StudySettings(mixtures=(), length=80, n_edited_layers=1, n_controls=1, n_head_sets=1, **sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs.NeighbourCurves, "learned", True)
        return dict(graphs.Study(model, {"grid": graphs.grid(3, 3), "ring": graphs.ring(9)}, settings).run())


def test_plots_draw_on_user_axes_and_add_nothing_to_the_figure(results):
    for part, result in results.items():
        figure = Figure()
        all_axes = figure.subplots(1, AXES_COUNTS.get(part, 2))
        assert result.plot(ax=all_axes) is figure
        assert all(axes.has_data() for axes in np.ravel(all_axes)), part
        assert (figure.legends, figure.texts) == ([], []), part


def test_conclusion_plots_the_excess_over_the_count_baseline(results):
    gains = results["withheld"].table.set_index("comparison")
    expected = [gains.loc[Comparison.COUNT_MATCHED, "excess"], gains.loc[Comparison.SEEN_MINUS_WITHHELD, "gain"]]
    assert [bar.get_width() for bar in results["conclusion"].plot().axes[0].patches] == pytest.approx(expected)
