"""Layout and drawing primitives for the plots of a fit: panel grids, legends, log scales, scatters and trends."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypedDict, Unpack

import numpy as np

from monro.errors import InputError
from monro.population.diagnostics.bins import compute_bin_edges, split_into_bins
from monro.population.simulation.array_types import BoolArray, FloatArray, IntArray
from monro.report.plots.labels import estimate_text_width, wrap_label
from monro.report.style import BLUE, GREY, ORANGE, VERMILION, create_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FONT_SIZE, TICK_FONT_SIZE, _SMALL_FONT_SIZE = 9, 8, 7.5
_MAX_PANEL_COUNT = 100
# In inches.
_LEGEND_ROW_HEIGHT, _LEGEND_HANDLE_WIDTH = 0.14, 0.45


class ScatterStyle(TypedDict, total=False):
    """Matplotlib line properties that override the defaults of `draw_scatter`."""

    color: str
    alpha: float
    markersize: float
    label: str
    zorder: float


def create_grid(
    panel_count: int,
    max_columns: int,
    panel_size: tuple[float, float],
    *,
    with_titles: bool = False,
    with_legend: bool = False,
) -> tuple[Figure, list[Axes]]:
    """Return small panels with fixed margins, since measuring every label would take longer than drawing them.

    End the drawing with `finish_grid`.
    """
    from monro.report.plots.panel import PanelAxes
    from monro.report.plots.ticks import VisibleLinearLocator

    figure, panels = create_figure(panel_count, max_columns=max_columns, panel_size=panel_size, axes_class=PanelAxes)
    left, right, bottom, top, legend_height = 0.72, 0.1, 0.52, 0.3 if with_titles else 0.1, 0.3 * with_legend  # Inches.
    width, height = figure.get_figwidth(), figure.get_figheight() + legend_height
    axes_width, axes_height = panel_size[0] - left - right, panel_size[1] - bottom - top
    figure.set_layout_engine(None)
    figure.set_figheight(height)
    figure.subplots_adjust(
        left=left / width,
        bottom=bottom / height,
        right=1 - right / width,
        top=1 - (top + legend_height) / height,
        wspace=(left + right) / axes_width,
        hspace=(bottom + top) / axes_height,
    )
    for axes in panels:
        axes.tick_params(labelsize=TICK_FONT_SIZE)
        axes.ticklabel_format(scilimits=(-4, 5), useOffset=False)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(VisibleLinearLocator(nbins=int(panel_size[0] * 1.2) + 2, steps=[1, 2, 5, 10]))
            axis.label.set_fontsize(_FONT_SIZE)
        set_x_label_offset(axes, 0)
        axes.yaxis.set_label_coords(-0.48 / axes_width, 0.5)
    return figure, panels


def create_band_grid(panel_count: int, with_titles: bool) -> tuple[Figure, list[Axes]]:
    if panel_count > _MAX_PANEL_COUNT:
        raise InputError(f"The plot needs {panel_count:,} panels, and the limit is {_MAX_PANEL_COUNT}. Plot a subset.")
    if panel_count == 1:
        max_columns, panel_size = 1, (8.6, 4.2)
    else:
        max_columns, panel_size = (2, (5.0, 3.5)) if panel_count in (2, 4) else (3, (3.35, 2.8))
    return create_grid(panel_count, max_columns, panel_size, with_titles=with_titles, with_legend=True)


def set_panel_title(axes: Axes, text: str) -> None:
    axes.set_title(text, fontsize=_FONT_SIZE + 0.5, y=1, pad=4)


def get_panel_size(axes: Axes) -> tuple[float, float]:
    """Return the width and the height of the plotting area, in inches."""
    assert axes.figure is not None
    return axes.bbox.width / axes.figure.dpi, axes.bbox.height / axes.figure.dpi


def insert_space(figure: Figure, height: float, below: Axes | None = None) -> None:
    """Make `figure` taller by `height` inches: under the row of the panel `below`, or else above all the panels."""
    old_height, boxes = figure.get_figheight(), [axes.get_position() for axes in figure.axes]
    split = below.get_position().y0 - 1e-6 if below else 1.0
    figure.set_figheight(old_height + height)
    for axes, box in zip(figure.axes, boxes, strict=True):
        bottom = box.y0 * old_height + height * (box.y0 > split)
        axes.set_position(
            (box.x0, bottom / (old_height + height), box.width, box.height * old_height / (old_height + height))
        )


def set_x_label_offset(axes: Axes, extra_tick_height: float) -> None:
    axes.xaxis.set_label_coords(0.5, -(0.26 + extra_tick_height) / get_panel_size(axes)[1])


def finish_grid(figure: Figure) -> None:
    """Fit the titles and axis labels of a figure from `create_grid` to their panels, and add its legend."""
    for axes in figure.axes:
        width, height = get_panel_size(axes)
        for text, max_width in (
            (axes.title, width + 0.2),
            (axes.xaxis.label, width + 0.2),
            (axes.yaxis.label, height + 0.2),
        ):
            if estimate_text_width(text.get_text(), _FONT_SIZE) > max_width:
                text.set(
                    text=wrap_label(text.get_text(), _SMALL_FONT_SIZE, max_width),
                    fontsize=_SMALL_FONT_SIZE,
                    linespacing=1.05,
                )
    add_legend(figure)


def add_legend(figure: Figure) -> None:
    """Add one legend above all panels, if any artist has a label. The figure grows if it needs over two rows."""
    from matplotlib.lines import Line2D

    handles = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if not handles:
        return
    widths = [estimate_text_width(label, _FONT_SIZE - 0.5) + _LEGEND_HANDLE_WIDTH for label in handles]
    column_count = len(handles)
    while column_count > 1 and sum(x.max() for x in np.array_split(widths, column_count)) > figure.get_figwidth():
        column_count -= 1
    row_count = -(-len(handles) // column_count)
    if row_count > 2:
        insert_space(figure, _LEGEND_ROW_HEIGHT * (row_count - 2))
    legend = figure.legend(
        handles.values(), handles, loc="upper center", ncols=-(-len(handles) // row_count), frameon=False,
        fontsize=_FONT_SIZE - 0.5, borderaxespad=0.1, columnspacing=1.2, handletextpad=0.5, borderpad=0,
        labelspacing=0.1,
    )  # fmt: skip
    for legend_handle in legend.legend_handles:
        if isinstance(legend_handle, Line2D) and legend_handle.get_linestyle() == "None":
            legend_handle.set(alpha=0.9, markersize=max(legend_handle.get_markersize(), 4))


def needs_log_scale(values: FloatArray, log: bool | None) -> bool:
    """If `log` is None, decide by whether 99% of `values` are positive and span more than 50-fold."""
    positive = values[values > 0]
    if log is not None or len(positive) < 0.99 * len(values):
        return bool(log) and len(positive) > 0
    return bool(np.quantile(positive, 0.99) > 50 * np.quantile(positive, 0.01))


def set_log_scale(axes: Axes, values: FloatArray, directions: Literal["x", "y", "xy"] = "y") -> None:
    """Fit log axes to the positive `values`, and annotate the panel with the number of the others."""
    from matplotlib.ticker import FuncFormatter, NullLocator

    from monro.report.plots.ticks import VisibleLogLocator

    positive = values[values > 0]
    low, high = (positive.min() / 1.5, positive.max() * 1.5) if len(positive) else (0.1, 10)
    tick_mantissas = (1,) if high > 300 * low else (1, 3) if high > 20 * low else (1, 2, 5)
    for direction in directions:
        getattr(axes, f"set_{direction}scale")("log", nonpositive="clip")
        getattr(axes, f"set_{direction}lim")(low, high)
        axis = axes.xaxis if direction == "x" else axes.yaxis
        axis.set_major_locator(VisibleLogLocator(subs=tick_mantissas, numticks=8))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_locator(NullLocator())
    if hidden_count := int((values <= 0).sum()):
        note = f"{hidden_count:,} at or below 0 not shown"
        axes.text(0.02, 0.02, note, transform=axes.transAxes, fontsize=_FONT_SIZE - 1, color=GREY)


def draw_scatter(
    axes: Axes,
    x: FloatArray | IntArray,
    y: FloatArray,
    censored: IntArray | BoolArray | None = None,
    **style: Unpack[ScatterStyle],
) -> None:
    """Draw points whose size and opacity decrease with their number. Censored points are crosses."""
    density = max(len(x) / 150, 1)
    size, alpha, is_rasterised = max(4 / density**0.2, 1.4), max(0.7 / density**0.3, 0.08), len(x) > 5000
    is_censored = np.zeros(len(x), bool) if censored is None else censored != 0
    point_style: ScatterStyle = {"color": BLUE, "markersize": size, "alpha": alpha}
    point_style.update(style)
    axes.plot(x[~is_censored], y[~is_censored], "o", markeredgewidth=0, rasterized=is_rasterised, **point_style)
    if is_censored.any():
        axes.plot(
            x[is_censored], y[is_censored], "x", color=ORANGE, label="Censored", markersize=size, alpha=alpha,
            rasterized=is_rasterised,
        )  # fmt: skip


def draw_binned_means(axes: Axes, x: FloatArray, y: FloatArray, with_error_bars: bool = False) -> None:
    """Draw the mean of `y` in bins of `x`. Error bars extend two standard errors each way."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    if not is_finite.any():
        return
    x, y = x[is_finite], y[is_finite]
    bins = split_into_bins(x, compute_bin_edges(x, max_bin_count=8))
    centres, means = (np.array([values[members].mean() for members in bins]) for values in (x, y))
    line_format = "o-" if with_error_bars else "-"
    axes.plot(centres, means, line_format, color=VERMILION, linewidth=1.6, markersize=4, label="Mean in bins")
    if with_error_bars:
        half_widths = np.array([2 * y[members].std() / len(members) ** 0.5 for members in bins])
        axes.vlines(centres, means - half_widths, means + half_widths, color=VERMILION, linewidth=1)


def draw_reference_lines(axes: Axes, *y_values: float) -> None:
    for y in y_values:
        axes.axhline(y, color=GREY, linewidth=0.8, linestyle="--" if y else "-")


def insert_line_breaks(groups: IntArray, *series: FloatArray) -> list[FloatArray]:
    """Insert NaN into each of `series` wherever `groups` changes, so that one artist draws separate lines."""
    return [np.insert(values.astype(float), np.flatnonzero(np.diff(groups)) + 1, np.nan) for values in series]


def draw_normal_histogram(axes: Axes, values: FloatArray, sd: float = 1.0) -> None:
    """Draw a histogram of `values` under the normal density with mean 0 and this `sd`."""
    half_range = max(3.5 * sd, float(np.abs(values).max()))
    odd_bin_count = int(np.clip(len(values) ** 0.5 * 1.3, 9, 40)) | 1
    heights, edges = np.histogram(values, odd_bin_count, (-half_range, half_range), density=True)
    axes.stairs(heights, edges, fill=True, color=BLUE, alpha=0.45)
    x = np.linspace(-half_range, half_range, 200)
    axes.plot(x, np.exp(-((x / sd) ** 2) / 2) / (sd * (2 * np.pi) ** 0.5), color="black", linewidth=1, label="Expected")
    axes.set(yticks=[], ylabel="")
    axes.spines["left"].set_visible(False)
