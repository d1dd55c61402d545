"""The verdict on a trace, from the regression of its steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from monro.approximation.convergence import Arrival, Verdict, build_unmeasured_arrival, judge
from monro.approximation.theory.linear import Array
from monro.approximation.trace.matrices import compute_root, compute_variance_ratios, select_larger, select_smaller
from monro.approximation.trace.regression import TargetEstimate, find_trend
from monro.approximation.trace.steps import Steps

# The gain decays if its mean in the last quarter of the run is below this fraction of that in the second.
_DECAY_RATIO = 0.8
# The gain is negligible if its last value is below this fraction of its mean over the second half.
_NEGLIGIBLE_RATIO = 0.05


@dataclass(frozen=True)
class TraceContext:
    """What is judged: `position` is in the coordinates of the steps, which `basis` maps to the named parameters.

    `tolerance` is per parameter, and NaN selects the default. `is_frozen` means that the steps ended long before the
    run, because they fell below rounding error.
    """

    position: Array
    basis: Array
    names: Sequence[str]
    tolerance: Array
    is_frozen: bool = False
    is_thinned: bool = False

    def name_largest_component(self, vector: Array, covariance: Array) -> str:
        """Return the parameter in which `vector` is largest, relative to its SD under `covariance`."""
        return self.names[int(np.argmax(np.abs(self.basis @ vector) / (self.compute_sds(covariance) + 1e-300)))]

    def compute_sds(self, covariance: Array) -> Array:
        return np.asarray(np.hypot.reduce(self.basis @ compute_root(covariance), axis=1, initial=0))


def assess_steps(steps: Steps, estimate: TargetEstimate, context: TraceContext) -> Arrival:
    """Return the verdict on `context.position`."""
    if not estimate.is_determined:
        return _diagnose_undetermined_drift(steps, estimate, context)
    variance_factors = steps.gains / steps.weights**2
    last_factor = 0.0 if context.is_frozen else variance_factors[-max(len(steps.gains) // 50, 5) :].mean()
    last_covariance = last_factor * estimate.stationary_covariance
    _, second, third, fourth = (quarter.mean() for quarter in np.array_split(variance_factors, 4))
    is_decaying = fourth < _DECAY_RATIO * second
    # The noise of the last iterate widens the tolerance only under a gradual decay, and not just after a burn-in. It is
    # that of the last quarter, because an iterate keeps its noise when the gain falls to zero, as a cosine does.
    is_gradual = is_decaying and not context.is_frozen and second - third >= (third - fourth) / 2
    default = _compute_default_tolerance(steps, estimate, is_gradual * fourth * estimate.stationary_covariance)

    offset = estimate.target - context.position
    distance, error = context.basis @ offset, context.compute_sds(estimate.covariance)
    tolerance = np.where(np.isnan(context.tolerance), context.compute_sds(default), context.tolerance)
    is_free = np.abs(context.basis).sum(axis=1) > 0
    names = [name for name, is_selected in zip(context.names, is_free, strict=True) if is_selected]
    if np.isnan(context.tolerance[is_free]).all() and len(offset) > 1:
        # An ellipsoid, because a limit per parameter would depend on the choice of coordinates.
        size, size_error = _measure_in_ellipsoid(offset, estimate.covariance, default)
        stationary_sd = np.sqrt(compute_variance_ratios(last_covariance, default)[0].sum(keepdims=True))
        evidence = np.array([[size], [size_error], [1]])
        names = [f"a combination led by {context.name_largest_component(offset, default)}, in units of its tolerance"]
    else:
        evidence = np.array([distance, error, tolerance])[:, is_free]
        stationary_sd = context.compute_sds(last_covariance)[is_free]

    # The single-step variance over twice the stationary variance at a gain of 1 is the reciprocal of the drift.
    memory = compute_variance_ratios(estimate.single_step_covariance, 2 * estimate.stationary_covariance)[0][-1]
    if is_decaying or last_factor < second / 2:
        gains = np.append(steps.gains, 0) if context.is_frozen else steps.gains
    else:
        gains = np.full(len(steps.gains), steps.gains[len(steps.gains) // 2 :].mean())
    step, step_error, scale = evidence
    arrival = judge(
        step, step_error, scale, tolerance=1, drift=1 / memory, gains=gains, stationary_sd=stationary_sd, names=names
    )
    return replace(
        arrival,
        distance=tuple(distance.tolist()),
        low=tuple((distance - 2 * error).tolist()),
        high=tuple((distance + 2 * error).tolist()),
        scale=tuple(tolerance.tolist()),
        advice=arrival.advice.replace(", or more draws for the check", ""),
    )


def _compute_default_tolerance(steps: Steps, estimate: TargetEstimate, last_covariance: Array) -> Array:
    """Return the matrix T of the accepted distances d, for which `d @ inv(T) @ d < 1`.

    In one dimension, the limit is ten standard errors of the best estimate from all steps, but at most 0.7 stationary
    SDs at the largest gain, which is under half a statistical standard error for SAEM. It is at least five SDs
    under `last_covariance`. In more dimensions it grows as the norm of normal noise does.
    """
    window = slice(estimate.start, None)
    best_covariance = estimate.single_step_covariance / np.square(steps.weights[window]).sum()
    largest_covariance = estimate.stationary_covariance * (steps.gains / steps.weights**2)[window].max()
    unit = select_smaller(4 * best_covariance, largest_covariance / 50)
    unit = select_larger(last_covariance, unit)
    return np.asarray((4 + math.sqrt(len(unit))) ** 2 * unit)


def _measure_in_ellipsoid(offset: Array, covariance: Array, ellipsoid: Array) -> tuple[float, float]:
    """Return the norm of `offset`, and half the margin to an upper bound on the norm of its true value."""
    variances, axes = compute_variance_ratios(covariance, ellipsoid)
    size = float(np.linalg.norm(np.linalg.solve(axes, offset)))
    return size, (math.sqrt((size + 2 * math.sqrt(variances[-1])) ** 2 + variances[:-1].sum()) - size) / 2


def _diagnose_undetermined_drift(steps: Steps, estimate: TargetEstimate, context: TraceContext) -> Arrival:
    parameter_count, late = len(context.names), slice(len(steps.gains) // 2, None)
    noise = np.atleast_2d(np.cov(steps.directions[late].T))
    is_stalled = context.is_frozen or steps.gains[-1] <= _NEGLIGIBLE_RATIO * steps.gains[late].mean()
    advice = "Use larger gains that decay more slowly." if is_stalled else "Take more steps at a larger gain."
    if context.is_thinned and not is_stalled:
        advice = "Record every iteration, or take more steps at a larger gain."
    if (trend := find_trend(steps)) is not None:
        explanation = (
            f"The steps {'became negligible while they still pointed' if is_stalled else 'keep pointing'} one way, "
            f"most clearly in {context.name_largest_component(trend, noise)}. The path does not determine how far the "
            "target is."
        )
        verdict = Verdict.STALLED if is_stalled else Verdict.STILL_MOVING
        return build_unmeasured_arrival(parameter_count, explanation, advice, verdict)
    name = context.name_largest_component(estimate.weakest_axis, noise)
    if estimate.has_dominant_step:
        explanation = (
            "The path does not determine the drift: one step has most of the noise in some direction, as with too few "
            "rows for this many parameters, or a rare large step."
        )
    elif estimate.significance < estimate.required_significance:
        explanation = (
            f"The path does not determine the drift: its t statistic is {estimate.significance:.1f} in the weakest "
            f"direction, led by {name}, and {estimate.required_significance:.1f} is needed. A run that has converged "
            "and one that has almost stopped elsewhere can both look like this."
        )
    else:
        explanation = "The estimated drift is unstable: in some direction, the path does not return to any point."
    return build_unmeasured_arrival(parameter_count, explanation, advice, Verdict.CANNOT_TELL)
