"""`PanelAxes` draws the same pixels as Matplotlib's own axes, also after a caller has changed them."""

import io

import pytest
from matplotlib.axes import Axes

from monro.report.plots.panel import PanelAxes
from monro.report.style import create_figure

CHANGES = {
    "none": lambda axes: None,
    "inverted log scale": lambda axes: (axes.set(yscale="log", ylim=(100, 0.1)), axes.minorticks_off()),
    "ticks beyond the limits": lambda axes: axes.set(xticks=[-5, 0, 1, 9], xlim=(0, 2), yticks=[]),
    "rotated labels": lambda axes: axes.tick_params(labelrotation=30, labelright=True),
    "minor ticks": lambda axes: (axes.tick_params(which="minor", color="red"), axes.minorticks_on()),
    "one styled label": lambda axes: axes.get_xticklabels()[2].set_color("red"),
    "offset": lambda axes: axes.set_ylim(0, 1e9),
    "hidden axis": lambda axes: axes.xaxis.set_visible(False),
    "cleared": lambda axes: (axes.clear(), axes.set_xlabel("Dose")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_image_equals_that_of_standard_axes(change):
    images = []
    for axes_class in (Axes, PanelAxes):
        figure, (axes,) = create_figure(panel_size=(3, 2), axes_class=axes_class)
        figure.set_layout_engine(None)
        axes.plot([0, 1, 2], [1, 30, 4])
        axes.set(xlabel="Time", ylabel="DV")
        axes.xaxis.set_label_coords(0.5, 0.1)
        axes.yaxis.set_label_coords(0.1, 0.5)
        CHANGES[change](axes)
        figure.savefig(buffer := io.BytesIO(), format="raw", dpi=60)
        images.append(buffer.getvalue())
    assert images[0] == images[1]
