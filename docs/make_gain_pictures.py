"""Draw the figures of gains.md: python docs/make_gain_pictures.py"""

from pathlib import Path

import numpy as np

from monro.approximation import Constant, Geometric, Linear, Power, replicate, solve
from monro.report.gains import plot_gains, plot_paths, plot_study

rng = np.random.default_rng(1)
schedules = Power(1, 0.7, 1), Power(0.1, 1), Geometric(), Constant(0.5)
solutions = [
    solve(lambda x: 100 - x + rng.normal(0, 10), 0, schedule=schedule, average=False) for schedule in schedules
]
studies = [
    replicate(schedule, Linear(), 10_000, 2000, average=average)
    for schedule, average in ((Power(), False), (Power(0.25, 1), False), (Power(), True), (Constant(0.1), False))
]
figures = {
    "schedules": plot_gains(*schedules, steps=2000),
    "paths": plot_paths(*solutions),
    "study": plot_study(*studies),
}
for name, figure in figures.items():
    figure.savefig(Path(__file__).parent / "images" / f"gains-{name}.png", dpi=90)
