"""Axes for grids of small panels, where Matplotlib takes longer to build the ticks than to draw the data.

This module imports Matplotlib, so import it only to draw.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.artist import Artist, allow_rasterization
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis, YAxis

if TYPE_CHECKING:
    from matplotlib.backend_bases import RendererBase


class _SingleTickAxis(Axis):
    """Draws one tick at each location in turn. Matplotlib builds five artists per tick, and measures every label."""

    def set_clip_path(self, path: Any, transform: Any = None) -> None:
        Artist.set_clip_path(self, path, transform)
        for tick in self.majorTicks:
            tick.gridline.set(clip_box=self.get_clip_box(), clip_path=self.get_clip_path())

    def set_tick_params(self, which: Any = "major", reset: bool = False, **options: Any) -> None:
        """Matplotlib stores the options for future ticks, so it need not build a minor tick to receive them."""
        if is_deferred := "minorTicks" not in vars(self) and not reset:
            self.minorTicks = []
        try:
            super().set_tick_params(which, reset, **options)
        finally:
            if is_deferred:
                vars(self).pop("minorTicks", None)

    @allow_rasterization  # type: ignore[untyped-decorator]
    def draw(self, renderer: RendererBase) -> None:
        locations, formatter = list(self.get_majorticklocs()), self.get_major_formatter()
        labels = formatter.format_ticks(locations)
        # A caller who has asked for the ticks may have styled each one.
        has_distinct_ticks = len(self.majorTicks) > 1 or len(self.get_minorticklocs()) > 0
        needs_label_sizes = formatter.get_offset() or getattr(self, "_autolabelpos", True)
        if has_distinct_ticks or needs_label_sizes or not self.get_visible():
            super().draw(renderer)
            return
        tick, transform = self.majorTicks[0], self.get_transform().transform
        low, high = sorted(transform(self.get_view_interval()))
        margin = 1e-10 * (high - low)
        for location, position, label in zip(locations, transform(np.array(locations, float)), labels, strict=True):
            if low - margin <= position <= high + margin:
                tick.update_position(location)
                tick.label1.set_text(label)
                tick.label2.set_text(label)
                tick.draw(renderer)
        self.label.draw(renderer)
        self.stale = False


class _PanelXAxis(_SingleTickAxis, XAxis):
    pass


class _PanelYAxis(_SingleTickAxis, YAxis):
    pass


class PanelAxes(Axes):
    """It looks and behaves as `Axes` does."""

    def _init_axis(self) -> None:
        """Matplotlib's hook for projections with their own kind of axis."""
        self.xaxis, self.yaxis = _PanelXAxis(self, clear=False), _PanelYAxis(self, clear=False)
        for side, spine in self.spines.items():
            spine.register_axis(self.xaxis if side in ("bottom", "top") else self.yaxis)
