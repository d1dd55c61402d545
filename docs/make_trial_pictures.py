"""Draw the figures of trials.md."""

from pathlib import Path

from monro.allocation import Design, Scenario, paths, type_one_error
from monro.report.trials import plot_allocation, plot_rate, plot_type_one_error

null_scan = type_one_error(Design("thompson", 100), Scenario([0.2, 0.2], trend=0.6), runs=20_000, reruns=39)
figures = {
    "allocation": plot_allocation(paths(Design("dbcd", 300, ["placebo", "low", "high"]), [0.2, 0.4, 0.7])),
    "rate": plot_rate(paths(Design("step-size", 5000), [0.7, 0.5])),
    "null": plot_type_one_error(null_scan),
}
for name, figure in figures.items():
    figure.savefig(Path(__file__).parent / "images" / f"trials-{name}.png", dpi=90)
