"""The style that the plots of measured and of fitted neighbor hits share."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from tl_probing.results import figures as draw


def iterate_mixtures(rows: pd.DataFrame, columns: list[str], graph: str) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Yield each mixture's label, its color and its rows on `graph`. A mixture has the same color on every graph."""
    mixtures = list(rows.groupby(columns)) if columns else [((), rows)]
    colors = colormaps["viridis"](np.linspace(0.2, 0.9, len(mixtures)))
    for (weights, mixture_rows), color in zip(mixtures, colors, strict=True):
        if len(graph_rows := mixture_rows[mixture_rows["graph"] == graph]):
            label = ", ".join(f"{name} {weight:.2g}" for name, weight in zip(columns, weights, strict=True))
            yield label, color, graph_rows


def label_hit_axes(axes: Axes, graph: str) -> None:
    draw.set_title(axes, graph)
    draw.set_log_axis(axes, "Context length (words)", (1, 2, 5))
    axes.set(ylabel="Neighbor hit", ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
