"""The plot of a model search."""

from __future__ import annotations

from typing import TYPE_CHECKING

from monro.population.result.parts import ARRIVED
from monro.population.workflows.model_search.comparison import CLOSE_EXCESS, CRITICAL_VALUE
from monro.population.workflows.model_search.result import SCREENED, ModelSearch, get_structure
from monro.report.style import BAND_ALPHA, BLUE, GREY, VERMILION, create_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MODEL_SEARCH_CAPTION = (
    "Each structure's BICc minus that of the selected model, with a 90% interval from the variation between subjects. "
    "The data do not clearly rule out a structure that is in the shaded band or whose interval reaches 0. A screen "
    "stops short of the maximum, so its value is rough."
)
# Verdict -> marker, colour and legend.
_STYLES = {ARRIVED: ("o", BLUE, "full fit"), SCREENED: (".", GREY, "screen")}
_UNARRIVED_STYLE = ("x", VERMILION, "fit that did not arrive")


def plot_model_search(result: ModelSearch) -> Figure:
    candidates = result.list_structure_leaders()
    excesses = [candidate["bicc"] - result.best["bicc"] for candidate in candidates]
    figure, (panel,) = create_figure(panel_size=(9.0, 1.4 + 0.26 * len(candidates)))
    styles = [_STYLES.get(candidate["verdict"], _UNARRIVED_STYLE) for candidate in candidates]
    for style in dict.fromkeys(styles):
        indices, (marker, colour, label) = [i for i, other in enumerate(styles) if other == style], style
        half_widths = [CRITICAL_VALUE * candidates[index]["difference_se"] for index in indices]
        values = [excesses[index] for index in indices]
        panel.errorbar(values, indices, xerr=half_widths, fmt=marker, color=colour, linewidth=0.8, label=label)
    lowest = min(excesses, default=0)
    panel.axvspan(lowest, CLOSE_EXCESS, color=BLUE, alpha=BAND_ALPHA / 2, linewidth=0)
    panel.set_xscale("symlog", linthresh=10)
    panel.set_xticks([-100, -30, -10, -5, 0, 5, 10, 30, 100, 1000, 10_000])
    panel.xaxis.set_major_formatter("{x:g}")
    panel.set_yticks(range(len(candidates)), [get_structure(x).format_description() for x in candidates])
    panel.set(
        xlim=(1.2 * min(lowest, -CLOSE_EXCESS) - 1, 1.5 * max([*excesses, 10])), ylim=(len(candidates) - 0.5, -0.5)
    )
    panel.set_xlabel("Difference in BICc (logarithmic beyond 10)")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
