"""The root of a noisy function's mean, by the Robbins-Monro recursion."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from monro.approximation.convergence import Arrival, Verdict
from monro.approximation.gains import Schedule
from monro.approximation.root_finding.check import (
    MAX_VALUE_COUNT,
    MIN_DRAW_COUNT,
    assess_position,
    diagnose_failed_search,
    get_drift_sign,
    validate_tolerance,
)
from monro.approximation.root_finding.local_model import LocalEstimate, estimate_local_model, follow_mean, locate_root
from monro.approximation.root_finding.noisy_function import Bounds, NoisyFunction, RootFunction
from monro.approximation.root_finding.one_sided_slopes import estimate_root
from monro.approximation.schedules import Power, ScheduleLike, convert_to_schedule
from monro.approximation.theory.linear import Array, FloatOrArray, validate_drift
from monro.errors import InputError
from monro.validation import validate_integer

# For directions scaled by the inverse drift, near the root. The first gain is 0.1, which tolerates an inexact drift.
_DEFAULT_SCHEDULE = Power(1.0, 0.7, 26)
# With that schedule, iterates stay within this many single-draw errors of the pilot estimate.
_ITERATE_RADIUS = 3.0
_DIVERGENCE_THRESHOLD = 1e100


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of `solve`. Values are floats for a scalar problem and arrays otherwise.

    Attributes
    ----------
    root
        `reached` plus the distance that the convergence check measured; NaN if the check located no root.
    se
        The standard error of `root`; infinite if there is no root.
    low
        The lower limit of the 95% confidence interval of `root`.
    high
        The upper limit.
    reached
        The result of the recursion itself: the mean of its later iterates, or the last iterate.
    arrival
        The convergence check of `reached`.
    drift
        Minus the derivative, or Jacobian, of the function's mean at the root.
    noise
        The SD of the function's value at the root.
    schedule
        The gain schedule that was used.
    path
        The start and every iterate: `steps + 1` rows.
    gains
        The gain of every step.
    calls
        The number of function calls, including those before and after the recursion.
    """

    root: FloatOrArray
    se: FloatOrArray
    low: FloatOrArray
    high: FloatOrArray
    reached: FloatOrArray
    arrival: Arrival
    drift: FloatOrArray
    noise: FloatOrArray
    schedule: Schedule
    path: Array
    gains: Array
    calls: int

    @property
    def verdict(self) -> Verdict:
        """The verdict of the convergence check on `reached`."""
        return self.arrival.verdict

    @property
    def interval(self) -> tuple[FloatOrArray, FloatOrArray]:
        """The 95% confidence interval of `root`, as (`low`, `high`)."""
        return self.low, self.high

    def __str__(self) -> str:
        lines = []
        columns = (np.atleast_1d(column) for column in (self.root, self.se, self.low, self.high, self.reached))
        for index, (root, se, low, high, reached) in enumerate(zip(*columns, strict=True)):
            name = f"root[{index}]" if np.ndim(self.root) else "root"
            if math.isnan(root):
                lines.append(f"{name} not found; the run reached {reached:.6g}")
                continue
            precision = f".{min(max(2 + math.ceil(math.log10(max(abs(root), se) / se)), 3), 12)}g"
            interval = f"95% interval {low:{precision}} to {high:{precision}}"
            lines.append(f"{name} = {root:{precision}} ({interval}); the run reached {reached:{precision}}")
        return "\n".join([*lines, str(self.arrival)])


def solve(
    function: RootFunction,
    start: ArrayLike,
    *,
    steps: int = 2000,
    schedule: ScheduleLike | None = None,
    average: bool = True,
    bounds: Bounds | None = None,
    tolerance: ArrayLike | None = None,
    draws: int | None = None,
) -> Solution:
    """Find the point at which a noisy function has mean zero, and check the result.

    Parameters
    ----------
    function
        Maps a point to a random value of the same shape, using its own random generator. Its mean may increase or
        decrease through the root. Outside a convex domain that contains `start`, it may return NaN or raise a
        `ValueError`: measurements and the default recursion then take shorter steps.
    start
        The initial point: a number or a 1-D array.
    steps
        The length of the recursion, at least 10.
    schedule
        The gains. By default, Newton steps on averaged values first approach the root, and the recursion's directions
        are scaled by the inverse of the measured drift. With a schedule, the recursion is `x += gain * function(x)`
        from `start`, with the sign reversed for an increasing function.
    average
        Whether the recursion's result is the mean of its later iterates, instead of the last iterate.
    bounds
        (low, high), each None, a number or one number per coordinate. `function` is never called outside them.
    tolerance
        The largest accepted distance from the root, in the units of `start`: one number, or one per coordinate. The
        default is ten times the smallest standard error that `steps` values allow.
    draws
        The sample size per measurement of the convergence check, at least 200; by default half of `steps`. The check
        calls `function` a small multiple of this many times.

    Returns
    -------
    Solution
        The root with its confidence interval, the verdict and the path.

    Raises
    ------
    InputError
        If an argument is invalid, `function` returns an invalid value or has a singular drift, or the run diverges.
    """
    noisy_function = NoisyFunction(function, start, bounds, "start")
    dimension = noisy_function.dimension
    steps = validate_integer("steps", steps, 10, MAX_VALUE_COUNT // dimension)
    if draws is None:
        draws = max(steps // 2, MIN_DRAW_COUNT)
    draws = validate_integer("draws", draws, MIN_DRAW_COUNT, MAX_VALUE_COUNT)
    max_distance = validate_tolerance(tolerance, dimension)
    is_preconditioned = schedule is None
    schedule = _DEFAULT_SCHEDULE if schedule is None else convert_to_schedule(schedule)

    pilot = _run_pilot(noisy_function, is_preconditioned)
    if is_preconditioned:
        # The root is known to be close, so these bounds only stop a steep function from causing divergence.
        radius = _ITERATE_RADIUS * pilot.single_draw_error
        iterate_bounds = (
            noisy_function.clip_point(pilot.point - radius),
            noisy_function.clip_point(pilot.point + radius),
        )
        scaling, window = np.linalg.inv(pilot.drift), steps - steps // 10
    else:
        iterate_bounds = noisy_function.low, noisy_function.high
        scaling, window = get_drift_sign(pilot.drift) * np.eye(dimension), steps // 2
    path, values, gains = _run_recursion(
        noisy_function, pilot, scaling, schedule, steps, iterate_bounds, is_preconditioned
    )
    position = path[-window:].mean(axis=0) if average else path[-1]

    noisy_function.stage = f"in the convergence check after step {steps}"
    estimate, is_valid = estimate_root(noisy_function, position, draws, pilot.stencil)
    root: Array
    se: Array
    if estimate is None or not is_valid:
        validate_drift(scaling @ pilot.drift, "The drift measured before step 1")
        arrival = diagnose_failed_search(noisy_function, estimate)
        root, se = np.full(dimension, np.nan), np.full(dimension, np.inf)
        low, high, drift, noise_sd = -se, se, np.outer(root, root), root
    else:
        estimate = estimate.merge_values(path[-window - 1 : -1], values[-window:])
        run_drift = np.eye(dimension) if is_preconditioned else scaling @ estimate.drift
        arrival = assess_position(
            estimate,
            position,
            run_drift,
            max_distance,
            steps,
            schedule=schedule,
            step_count=steps,
            gains=gains,
            is_averaged=bool(average),
        )
        unclipped_root, se = estimate.point + estimate.newton_step, estimate.step_error
        root = noisy_function.clip_point(unclipped_root)
        low, high = np.minimum(unclipped_root - 1.96 * se, root), np.maximum(unclipped_root + 1.96 * se, root)
        drift, noise_sd = estimate.drift, estimate.noise_sd
    unpack_scalar = noisy_function.unpack_scalar
    return Solution(
        root=unpack_scalar(root),
        se=unpack_scalar(se),
        low=unpack_scalar(low),
        high=unpack_scalar(high),
        reached=unpack_scalar(position),
        arrival=arrival,
        drift=unpack_scalar(drift),
        noise=unpack_scalar(noise_sd),
        schedule=schedule,
        path=path.reshape(steps + 1, *noisy_function.shape),
        gains=gains,
        calls=noisy_function.call_count,
    )


def _run_pilot(function: NoisyFunction, near_root: bool) -> LocalEstimate:
    """Estimate the drift before the recursion: near the root if `near_root`, and otherwise at the start."""
    function.stage = "while the drift was measured before step 1"
    estimate = locate_root if near_root else estimate_local_model
    pilot = estimate(function, function.start, MIN_DRAW_COUNT)
    if pilot is None and function.has_left_domain:
        # Near the edge of the domain, every stencil that fits may be too narrow to resolve the drift.
        pilot = estimate(function, follow_mean(function, function.start), MIN_DRAW_COUNT)
        pilot = pilot if pilot is None or near_root else replace(pilot, point=function.start)
    if pilot is None and function.has_left_domain:
        raise InputError(
            f"Before step 1: around {function.start.squeeze().tolist()}, the set where the function is finite is too "
            "narrow to measure its drift. Start farther inside it, or use run_saem if x is a sufficient statistic."
        )
    if pilot is None:
        raise InputError(
            f"Before step 1: no change of x around {function.start.squeeze().tolist()} measurably changes the function"
            f"{' in every direction' if function.dimension > 1 else ''}, so it has no single root. "
            "Check that it uses x."
        )
    return pilot


def _run_recursion(
    function: NoisyFunction,
    pilot: LocalEstimate,
    scaling: Array,
    schedule: Schedule,
    step_count: int,
    iterate_bounds: tuple[Array, Array],
    shortens_steps: bool,
) -> tuple[Array, Array, Array]:
    """Return the path (steps + 1, dimension), the function's values (steps, dimension) and the gains (steps,).

    If `shortens_steps`, a step that leaves the function's domain is halved until it does not. Otherwise it is an error.
    """
    path, values = np.empty((step_count + 1, *function.shape)), np.empty((step_count, *function.shape))
    gains, stepper, is_scalar = np.empty(step_count), schedule.start(), function.is_scalar
    # A scalar problem runs on Python floats, for speed. The checker cannot narrow all these names by `is_scalar`.
    operands: list[Any] = [function.unpack_scalar(array) for array in (pilot.point, *iterate_bounds, scaling)]
    x, low, high, factor = operands
    is_bounded = np.isfinite([low, high]).any()
    path[0] = x

    def shorten_step(step: int) -> tuple[FloatOrArray, FloatOrArray]:
        function.stage = f"at step {step + 1}"
        point, drawn = function.draw_towards(np.atleast_1d(path[step]), np.atleast_1d(path[step - 1]), 1)
        path[step] = function.unpack_scalar(point)
        return function.unpack_scalar(point), function.unpack_scalar(drawn[0])

    for step in range(1, step_count + 1):
        value = function.try_value(x, step) if shortens_steps and step > 1 else function.draw_value(x, step)
        if value is None:
            x, value = shorten_step(step - 1)
        values[step - 1] = value
        direction = factor * value if is_scalar else factor.dot(value)
        gains[step - 1] = gain = stepper.next(direction)
        x = x + gain * direction
        if is_bounded:
            x = min(max(x, low), high) if is_scalar else np.minimum(np.maximum(x, low), high)
        path[step] = x
        if not (abs(x) if is_scalar else math.hypot(*x.tolist())) < _DIVERGENCE_THRESHOLD:
            validate_drift(scaling @ pilot.drift, f"The run diverged by step {step}. The drift")
            raise InputError(
                f"The run diverged: x is {np.asarray(x).tolist()} at step {step}, after a gain of {gain:.4g}. "
                "Lower the gains, pass bounds, or use the default schedule."
            )
    if shortens_steps and function.has_left_domain:
        shorten_step(step_count)
    return path.reshape(step_count + 1, -1), values.reshape(step_count, -1), gains
