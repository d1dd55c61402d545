"""The palette and the figure constructor that all plots share. Nothing here uses pyplot or global settings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from monro.formatting import escape_unprintable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colour-blind-safe palette, without its yellow, which has too little contrast on white.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY_BLUE = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"
FOREGROUND, GREY, LIGHT_GREY = "#222222", "#777777", "#E6E6E6"
PALETTE = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY_BLUE, FOREGROUND)
BAND_ALPHA = 0.2


def get_colour(series_index: int) -> str:
    return PALETTE[series_index % len(PALETTE)]


def get_marker(series_index: int) -> str:
    """Return a marker that distinguishes the series for which `get_colour` repeats a colour."""
    return "os^D"[series_index // len(PALETTE) % 4]


def escape_label(text: object) -> str:
    """Escape control characters, and dollar signs, which Matplotlib would parse as mathtext delimiters."""
    return escape_unprintable(str(text)).replace("$", r"\$")


def create_figure(
    panel_count: int = 1,
    *,
    max_columns: int = 3,
    panel_size: tuple[float, float] | None = None,
    sharex: bool = False,
    sharey: bool = False,
    width_ratios: Sequence[float] | None = None,
    axes_class: type[Axes] | None = None,
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its styled axes in row-major order.

    `panel_size` is (width, height) in inches. `sharex`, `sharey` and `width_ratios` are passed to `Figure.subplots`.
    """
    from matplotlib.figure import Figure

    column_count = min(max_columns, panel_count)
    row_count = -(-panel_count // column_count)
    width, height = panel_size or ((6.4, 4.0) if panel_count == 1 else (4.0, 3.0))
    figure = Figure(figsize=(width * column_count, height * row_count), layout="constrained")
    grid = figure.subplots(
        row_count,
        column_count,
        squeeze=False,
        sharex=sharex,
        sharey=sharey,
        width_ratios=width_ratios,
        subplot_kw={"axes_class": axes_class} if axes_class else None,
    )
    panels: list[Axes] = list(grid.flat)
    for unused in panels[panel_count:]:
        unused.remove()
    for axes in panels[:panel_count]:
        axes.set_prop_cycle(color=PALETTE)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color=LIGHT_GREY, linewidth=0.6)
        axes.set_axisbelow(True)
    return figure, panels[:panel_count]
