"""Legends above the axes, where they cover no data."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation, blended_transform_factory

from tl_probing.results.figures import get_rc_param

_DEFAULT_STYLE = {"frameon": False, "fontsize": "small", "handlelength": 1.6, "columnspacing": 1, "labelspacing": 0.2}
_MAX_COLUMNS = 5
# A legend may extend over the margin of the y labels. In multiples of the axes' width.
_MAX_WIDTH = 1.1


def add_legend(axes: Axes, *other_axes: Axes, title: str | None = None) -> None:
    """List each label of `axes` and `other_axes` once, between `axes` and its title, in as many columns as fit.

    A line whose values are all missing is omitted.
    """
    handles: dict[str, Artist] = {}
    for source in (axes, *other_axes):
        for handle, label in zip(*source.get_legend_handles_labels(), strict=True):
            if not isinstance(handle, Line2D) or np.isfinite(np.asarray(handle.get_xydata())).all(axis=1).any():
                handles.setdefault(label, handle)
    if not handles:
        return
    style: dict[str, Any] = {name: get_rc_param(f"legend.{name}", value) for name, value in _DEFAULT_STYLE.items()}
    style |= {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0, "title": title}
    style["title_fontsize"] = get_rc_param("legend.title_fontsize", style["fontsize"])
    for column_count in range(min(len(handles), _MAX_COLUMNS), 0, -1):
        extent = axes.legend(list(handles.values()), list(handles), ncols=column_count, **style).get_window_extent()
        if extent.width <= _MAX_WIDTH * axes.bbox.width:
            break
    _reserve_space_below_title(axes, extent.height / axes.figure.dpi)


def _reserve_space_below_title(axes: Axes, inches: float) -> None:
    """Add an empty inset. Matplotlib moves a title above insets but not legends, also one that the user sets later."""
    top_left = ScaledTranslation(0, 1, axes.transAxes)  # type: ignore[arg-type]
    inches_above_axes = axes.figure.dpi_scale_trans + top_left
    inset = axes.inset_axes((0, 0, 1, inches), transform=blended_transform_factory(axes.transAxes, inches_above_axes))
    inset.set_axis_off()
    inset.set_in_layout(False)
