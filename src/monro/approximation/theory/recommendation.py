"""The choice of a schedule for a stated drift, noise and run length."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from monro.approximation.gains import Schedule
from monro.approximation.schedules import Constant, Power
from monro.approximation.theory.linear import Linear, validate_start_error
from monro.approximation.theory.moments import estimate_moments
from monro.approximation.theory.rates import averaged_covariance, best_tracking_gain, tracking_error
from monro.validation import validate_integer, validate_real


@dataclass(frozen=True)
class Recommendation:
    """A recommended schedule and its predicted error.

    Attributes
    ----------
    schedule
        The gain schedule.
    average
        The number of final iterates to average; 0 means the last iterate alone.
    error
        The predicted root-mean-square error at the stated drift, in the units of the estimate.
    reason
        The justification, in one or two sentences.
    """

    schedule: Schedule
    average: int
    error: float
    reason: str

    def __str__(self) -> str:
        averaging = f", averaging the last {self.average:,} iterates" if self.average else ""
        return f"{self.schedule}{averaging}: expect an error of {self.error:.3g}. {self.reason}"


def recommend(
    problem: Linear, steps: int, *, start_error: ArrayLike | None = None, drift_factor: float = 2.0, wander: float = 0.0
) -> Recommendation:
    """Choose the power schedule with the smallest worst-case relative error when the drift is uncertain.

    If the root moves enough to matter within `steps`, the result is the best constant gain instead.

    Parameters
    ----------
    problem
        The nominal drift and the noise.
    steps
        The length of the run.
    start_error
        The initial estimate minus the root. The default is ten times the SD of a root estimated from one direction.
    drift_factor
        The true drift may be this many times smaller or larger than the nominal drift; at least 1.
    wander
        The SD of the random change in each coordinate of the root, per step.

    Returns
    -------
    Recommendation
        The schedule, the number of iterates to average, and the predicted error.

    Raises
    ------
    InputError
        If an argument is out of range.
    """
    steps = validate_integer("steps", steps, 1, 1e15)
    factor = validate_real("drift_factor", drift_factor, at_least=1, below=1e6)
    if start_error is None:
        single_draw_error = np.sqrt(np.diag(np.atleast_2d(averaged_covariance(problem))))
        start_error = np.where(single_draw_error.any(), 10 * single_draw_error, 1)
    initial_error = validate_start_error(problem, start_error)
    max_gain = problem.gain_limit / 2 / factor  # No step overshoots, even at the largest drift.
    if validate_real("wander", wander, at_least=0):
        gain = min(best_tracking_gain(problem, wander), 1.5 * max_gain)
        if gain * problem.slowest_drift * steps > 1:
            bias = estimate_moments(Constant(gain), Linear(problem.drift, 0), steps, initial_error, 0).error
            error = math.sqrt(tracking_error(gain, problem, wander=wander) + bias**2)
            return Recommendation(Constant(gain), 0, error, "The root moves, so the gain must not decay.")

    cases = [problem, *(Linear(problem.drift * ratio, covariance=problem.covariance) for ratio in (1 / factor, factor))]
    candidates = [
        (_make_power_schedule(rate / problem.slowest_drift, exponent, max_gain), int(averaged_fraction * steps))
        for exponent, rate, averaged_fraction in (
            *product([1.0], sorted({1, 1.5, 2, factor, 2 * factor, 4 * factor}), [0]),
            *product([0.7], sorted({0.25, 1, factor, 4 * factor}), [0.5, 0.9]),
        )
    ]
    errors = np.array(
        [
            [estimate_moments(schedule, case, steps, initial_error, averaged_count).error for case in cases]
            for schedule, averaged_count in candidates
        ]
    )
    error_floor = np.finfo(float).tiny + 1e-12 * np.abs(initial_error).max()
    best_index = int(((errors + error_floor) / (errors.min(axis=0) + error_floor)).max(axis=1).argmin())
    reason = "No step overshoots."
    if factor > 1:
        reason = f"If the drift is off by a factor of {factor:g}, expect up to {errors[best_index].max():.3g}. {reason}"
    # A uniform average of the run lags a random walk, with a third of the random walk's final variance.
    lag = wander * math.sqrt(problem.dimension * steps / 3)
    return Recommendation(*candidates[best_index], math.hypot(errors[best_index, 0], lag), reason)


def _make_power_schedule(scale: float, exponent: float, max_gain: float) -> Power:
    """Return the schedule with the smallest integer offset whose first gain is at most `max_gain`."""
    return Power(scale, exponent, max(math.ceil((scale / max_gain) ** (1 / exponent) - 1 - 1e-9), 0))
