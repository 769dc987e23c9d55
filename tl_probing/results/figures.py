"""Plotting functions and the style that all figures share."""

import io
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import rcParams, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from tl_probing.lens.hook_points.sites import get_layer

# Okabe and Ito's palette, which is distinguishable with color blindness.
_DEFAULT_COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
# It has equal contrast with a white and a black background.
GRAY = "#757575"
_MIN_AXES_INCHES = 3.0
_DEFAULT_HEIGHT_INCHES = 4.0
_MAX_NAME_LENGTH = 18
# Wider tick labels would leave no space for the axes.
_MAX_TICK_LABEL_WIDTH = 32

type UserAxes = Axes | Sequence[Axes] | np.ndarray | None


class NotebookFigure(Figure):
    """A figure that displays in a notebook without pyplot, whose global registry would prevent garbage collection."""

    def _repr_png_(self) -> bytes:
        return render_png(self)


def render_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def get_rc_param(name: Any, default: Any) -> Any:
    """Return the user's value of an rcParam, or `default` if it has matplotlib's default value."""
    return default if rcParams[name] == rcParamsDefault[name] else rcParams[name]


def get_colors() -> list[str]:
    """Return the colors of the user's `axes.prop_cycle`, padded with the default ones to at least six."""
    user_cycle = get_rc_param("axes.prop_cycle", None)
    colors = [to_hex(color) for color in user_cycle.by_key().get("color", ())] if user_cycle else []
    unused = [color for color in map(to_hex, _DEFAULT_COLORS) if color not in colors]
    return colors + unused[: max(len(_DEFAULT_COLORS) - len(colors), 0)]


def get_color(index: int) -> str:
    colors = get_colors()
    return colors[index % len(colors)]


def get_foreground_color() -> str:
    return to_hex(rcParams["text.color"])


def get_background_color() -> ColorType:
    return rcParams["axes.facecolor"]


def get_line_width(scale: float) -> float:
    return scale * rcParams["lines.linewidth"]


def get_marker_size(scale: float = 0.6) -> float:
    return scale * rcParams["lines.markersize"]


def create_figure(
    axes_count: int = 1, *, ax: UserAxes = None, width: float = 5.0, height: float = 3.5, columns: int = 3
) -> tuple[Figure, list[Axes]]:
    """Return the user's axes with their figure, or else a new grid of at most `columns` columns.

    If the user gives one axes for a plot that has several, it gets the first, and the others are discarded.
    `width` and `height` are inches for each new axes. If the user has set `figure.figsize`, it gives the width of the
    grid and the height of a row instead; a row with a `height` above the usual one grows in proportion.
    """
    if ax is not None:
        figure, all_axes = _validate_user_axes(ax, axes_count)
    else:
        column_count = min(columns, axes_count)
        figure_width = width * column_count
        if user_size := get_rc_param("figure.figsize", None):
            figure_width, height = user_size[0], user_size[1] * max(1, height / _DEFAULT_HEIGHT_INCHES)
            column_count = int(np.clip(figure_width // _MIN_AXES_INCHES, 1, column_count))
        row_count = math.ceil(axes_count / column_count)
        figure = NotebookFigure(figsize=(figure_width, height * row_count), layout="constrained")
        all_axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(axes_count)]
    for axes in all_axes:
        for text in (axes.title, axes.xaxis.label):
            text.set_wrap(True)
    return figure, all_axes


def _validate_user_axes(ax: UserAxes, axes_count: int) -> tuple[Figure, list[Axes]]:
    all_axes = list(np.ravel(np.asarray(ax, dtype=object)))
    if not all(isinstance(axes, Axes) for axes in all_axes):
        raise TypeError(f"ax must be a matplotlib Axes or a sequence of them, got {type(ax).__name__}.")
    if len(all_axes) == 1 < axes_count:
        all_axes += [Figure().add_subplot() for _ in range(axes_count - 1)]
    if len(all_axes) != axes_count:
        alternative = " Pass one to draw only the first plot." if axes_count > 1 else ""
        raise ValueError(f"This plot requires {axes_count} axes, but ax has {len(all_axes)}.{alternative}")
    return all_axes[0].get_figure(root=True), all_axes


def escape_mathtext(text: object) -> str:
    """Escape user text so that matplotlib renders it verbatim, not as mathtext."""
    # A legend omits labels that start with an underscore.
    return re.sub("^_", "\u200b_", _escape_control_characters(text)).replace("$", r"\$")


def _escape_control_characters(text: object) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text))


def wrap_label(text: object, width: int = 28, max_lines: int = 3) -> str:
    """Escape user text, and break it into at most `max_lines` lines of `width` characters."""
    # Names that share a long prefix differ at the end, so the middle is omitted.
    for max_length in range(max_lines * width, 0, -1):
        lines = textwrap.wrap(shorten_name(text, max_length), width, break_on_hyphens=False)
        if len(lines) <= max_lines:
            break
    return "\n".join(map(escape_mathtext, lines))


def shorten_name(name: object, max_length: int = _MAX_NAME_LENGTH) -> str:
    """Abbreviate the middle of a long name, so that it fits a legend or a tick."""
    text = str(name)
    kept_length = max_length // 2
    return text if len(text) <= max_length else f"{text[:kept_length]}\u2026{text[1 - kept_length :]}"


def set_title(axes: Axes, text: object) -> None:
    """Set a title that may contain user text."""
    axes.set_title(wrap_label(text, 32), fontsize=get_rc_param("axes.titlesize", "medium"))


def set_tick_labels(
    axes: Axes, axis: Literal["x", "y"], names: Sequence[object], *, may_rotate: bool = False, period: int = 1
) -> None:
    """Label the coordinates 0, 1, ... with `names`, which are shortened or omitted where they would overlap.

    If the kinds of names repeat with a `period`, the labels that remain include every kind.
    """
    font_size = FontProperties(size=get_rc_param(f"{axis}tick.labelsize", "small")).get_size_in_points()
    # The layout is not final, so this allows for the labels, the legend and a color bar.
    pixels = 0.8 * (axes.bbox.width if axis == "x" else axes.bbox.height)
    spacing = pixels * 72 / axes.figure.dpi / font_size / max(len(names), 1)
    max_lines = int(np.clip(spacing / 1.4, 1, 3)) if axis == "y" else 1

    def select_ticks(required_spacing: float) -> tuple[range, list[str]]:
        step = next(step for step in count(math.ceil(required_spacing / spacing)) if math.gcd(step, period) == 1)
        return range(0, len(names), step), _shorten_labels(names[::step], max_lines)

    ticks, labels = select_ticks(1.0)
    style: dict[str, Any] = {}
    if axis == "x" and (label_width := 0.75 * max(1, *map(len, labels))) > spacing:
        if may_rotate:
            style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if spacing > 2 else {"rotation": 90}
        else:
            ticks, labels = select_ticks(label_width)
    getattr(axes, f"set_{axis}ticks")(ticks, labels, fontsize=font_size, **style)


def _shorten_labels(names: Sequence[object], max_lines: int) -> list[str]:
    """Escape and shorten `names`, with the narrowest lines that keep different names distinguishable."""
    texts = list(map(_escape_control_characters, names))
    for width in range(_MAX_NAME_LENGTH, _MAX_TICK_LABEL_WIDTH + 1):
        labels = [wrap_label(text, width, max_lines) for text in texts]
        if len(set(labels)) == len(set(texts)):
            break
    return labels


def match_limits(all_axes: Sequence[Axes], axis: Literal["x", "y"]) -> None:
    """Give the axes the same range. Sharing the axis would fail on a user's axes that already share one."""
    limits = [getattr(axes, f"get_{axis}lim")() for axes in all_axes]
    for axes in all_axes:
        getattr(axes, f"set_{axis}lim")(np.min(limits), np.max(limits))


def get_site_pattern(site: str) -> str:
    return re.sub(r"^blocks\.\d+\.", "blocks.*.", site)


def get_site_coordinates(sites: Sequence[str]) -> np.ndarray:
    """Return each site's x coordinate: its layer if the sites differ only in the layer, or else its index."""
    return np.array([get_layer(site) for site in sites]) if _differ_only_in_layer(sites) else np.arange(len(sites))


def set_site_axis(axes: Axes, sites: Sequence[str]) -> np.ndarray:
    """Label the x axis with the sites, and return their x coordinates."""
    if _differ_only_in_layer(sites):
        axes.set_xlabel(wrap_label(f"Layer ({get_site_pattern(sites[0]).removeprefix('blocks.*.')})", 34))
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 4, 5, 10], min_n_ticks=1))
    else:
        names = [site.removeprefix("blocks.").replace("hook_", "") for site in sites]
        set_tick_labels(axes, "x", names, may_rotate=True, period=len(set(map(get_site_pattern, sites))))
        axes.set_xlabel("Site")
    return get_site_coordinates(sites)


def _differ_only_in_layer(sites: Sequence[str]) -> bool:
    return len(set(map(get_site_pattern, sites))) == 1 and get_layer(sites[0]) is not None


def set_log_axis(axes: Axes, label: str, ticks: Sequence[float] = (1, 3)) -> None:
    """Make the x axis logarithmic, with decimal labels at the multiples `ticks` of each power of ten."""
    axes.set(xscale="log", xlabel=label)
    axes.xaxis.set_major_locator(LogLocator(subs=ticks))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def plot_zero_line(axes: Axes, axis: Literal["x", "y"]) -> None:
    """Mark where the coordinate `axis` is 0."""
    (axes.axvline if axis == "x" else axes.axhline)(0, color=GRAY, linewidth=get_line_width(0.5))


def plot_bars(axes: Axes, names: Iterable[object], estimate: pd.DataFrame) -> None:
    """Plot horizontal bars with intervals, from top to bottom. `estimate` has three columns: value, low, high."""
    value, low, high = estimate.to_numpy(dtype=float).T
    axes.barh(range(len(value)), value, color=get_colors()[: len(value)], height=0.6, alpha=0.7)
    axes.set_yticks(range(len(value)), [wrap_label(name, _MAX_NAME_LENGTH) for name in names])
    axes.hlines(range(len(value)), low, high, color=get_foreground_color())
    axes.yaxis.set_inverted(True)


def plot_curve(
    axes: Axes, x: ArrayLike, estimate: pd.DataFrame | pd.Series, color: str, label: str | None = None, **style: Any
) -> None:
    """Plot a line with an interval band. `estimate` has three columns (value, low, high), or is only the values."""
    if isinstance(estimate, pd.Series):
        estimate = estimate.to_frame().assign(low=np.nan, high=np.nan)
    order = np.argsort(np.asarray(x))
    x, y, low, high = (np.asarray(values, dtype=float)[order] for values in (x, *estimate.to_numpy().T))
    style = {"marker": "o", "markersize": get_marker_size(), **style}
    if len(x) == 1 and not style["marker"]:
        style |= {"marker": "_", "markersize": get_marker_size(1.5)}
    axes.plot(x, y, color=color, label=label and wrap_label(label, 32), **style)
    if len(x) > 1:
        axes.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)
    else:
        axes.vlines(x, low, high, color=color)


class AccuracyCurve(NamedTuple):
    """One line of `plot_accuracy`.

    Attributes:
        accuracy: Three columns (value, low, high), or a Series for a line without an interval.
    """

    label: str | None
    x: ArrayLike
    accuracy: pd.DataFrame | pd.Series
    color: str
    marker: str = "o"
    linestyle: str = "-"


def plot_accuracy(
    axes: Axes, curves: Iterable[AccuracyCurve], *, majority: float | None = None, ylabel: str = "Test accuracy"
) -> None:
    """Plot accuracies on an axis from 0 to 100%, with the accuracy of the majority baseline as a dashed line."""
    for label, x, accuracy, color, marker, linestyle in curves:
        plot_curve(axes, x, accuracy, color, label, marker=marker, linestyle=linestyle)
    if majority is not None:
        axes.axhline(majority, color=GRAY, linestyle="--", label="Majority baseline")
    axes.set(ylabel=ylabel, ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
