"""A level with step changes: a decreasing gain stops adapting, and a constant gain tracks it."""

import numpy as np

import monro as mo
from monro.report.streams import plot_tracking
from monro.stream import RecursiveEstimator


def log_likelihood(y, level=mo.Real(0.0)):
    return -((y - level) ** 2) / 2


truth = np.repeat([0.0, 3.0, 1.0], 1500)
y = truth + np.random.default_rng(1).normal(size=len(truth))

estimators = {
    "gain 1/n": RecursiveEstimator(log_likelihood, "sequential_em"),
    "gain 0.05": RecursiveEstimator(log_likelihood, "tracking", gain=0.05),
    "gain 0.01": RecursiveEstimator(log_likelihood, "tracking", gain=0.01),
}
paths = {label: estimator.track(y)["level"] for label, estimator in estimators.items()}
for label, path in paths.items():
    print(f"{label}: root mean square error {np.sqrt(np.mean((path - truth) ** 2)):.2f}; {estimators[label].arrival_}")

plot_tracking(paths, y, truth).savefig("streams-level-shift.png", dpi=110)
