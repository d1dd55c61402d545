"""The mean, noise and drift of a noisy function at a fixed point, and Newton iteration on such estimates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from monro.approximation.root_finding.finite_differences import (
    COARSE_DRAW_COUNT,
    DriftEstimate,
    compute_resolution,
    estimate_drift,
)
from monro.approximation.root_finding.noisy_function import NoisyFunction
from monro.approximation.theory.linear import Array
from monro.approximation.update import update_estimate

_MAX_NEWTON_ITERATIONS = 45
_MAX_LINE_SEARCH_ITERATIONS = 90
# The function is assumed to be linear within this fraction of `LocalEstimate.single_draw_error`.
_LINEAR_RANGE = 0.3
# If fewer values than this account for the variance, the mean is far from normal and its error is unreliable.
MIN_EFFECTIVE_COUNT = 10


@dataclass(frozen=True)
class LocalEstimate:
    """The `mean` of the function at `point`, the `covariance` of one value, and the `drift` (minus the Jacobian).

    `sample_size` is the equivalent number of independent values in `mean`. `drift_estimate` is None if the user
    supplied the drift. `effective_count` is about how many values account for the variance: for a rare outcome, its
    number of occurrences. A non-empty `failure_reason` says why no confidence interval can be computed.
    """

    point: Array
    mean: Array
    covariance: Array
    sample_size: float
    drift: Array
    drift_estimate: DriftEstimate | None = None
    effective_count: float = math.inf
    is_linear: bool = True
    failure_reason: str = ""

    @property
    def newton_step(self) -> Array:
        return np.linalg.solve(self.drift, self.mean)

    @property
    def single_draw_error(self) -> Array:
        """The SD, per coordinate, of a root computed from a single value."""
        inverse = np.linalg.inv(self.drift)
        return np.asarray(np.sqrt(np.abs(np.diag(inverse @ self.covariance @ inverse.T))) + self.resolution)

    @property
    def is_noise_free(self) -> bool:
        """Whether the only noise is rounding error."""
        return bool(np.all(self.single_draw_error < 2 * self.resolution))

    @property
    def noise_sd(self) -> Array:
        return np.sqrt(np.diag(self.covariance))

    @property
    def resolution(self) -> Array:
        return compute_resolution(self.point)

    @property
    def stencil(self) -> Array | None:
        return None if self.drift_estimate is None else self.drift_estimate.stencil

    @property
    def step_error(self) -> Array:
        """The standard error of `newton_step`, from the noise in the mean and in the drift, and from curvature."""
        drift_estimate = self.drift_estimate
        if drift_estimate is None:
            return self.single_draw_error / math.sqrt(self.sample_size)
        relative_step = float(np.linalg.norm(np.linalg.solve(drift_estimate.stencil, self.newton_step)))
        relative_variance = 1 / self.sample_size + relative_step**2 / drift_estimate.draw_count
        relative_bias = max(drift_estimate.relative_curvature * relative_step**2, drift_estimate.is_flat / 2)
        noise_error = self.single_draw_error * math.sqrt(relative_variance)
        return np.asarray(np.hypot(noise_error, drift_estimate.width * relative_bias))

    @property
    def is_near_root(self) -> bool:
        """Whether the root lies where the drift was measured, so that `newton_step` does not extrapolate."""
        error = self.single_draw_error
        width = error if self.drift_estimate is None else np.minimum(self.drift_estimate.width, error)
        return bool(np.all(np.abs(self.newton_step) <= np.maximum(width, 3 * error / math.sqrt(self.sample_size))))

    def merge_values(self, points: Array, values: Array) -> LocalEstimate:
        """Pool `values` drawn at `points` with this estimate, if the function is linear across those points."""
        rms_distance = np.sqrt(np.square(points - self.point).mean(axis=0))
        if not self.is_linear or np.any(rms_distance > _LINEAR_RANGE * self.single_draw_error):
            return self
        other = summarise_values(points, values, self.drift)
        weight = other.sample_size / (other.sample_size + self.sample_size)
        return replace(
            self,
            point=update_estimate(self.point, other.point, weight),
            mean=update_estimate(self.mean, other.mean, weight),
            covariance=update_estimate(self.covariance, other.covariance, weight),
            sample_size=other.sample_size + self.sample_size,
        )


def summarise_values(points: Array, values: Array, drift: Array) -> LocalEstimate:
    """Return the estimate at the mean of `points` from `values` (draws, dimension), for a known `drift`."""
    centre, mean, draw_count = points.mean(axis=0), values.mean(axis=0), len(values)
    residuals = values - mean + (points - centre) @ drift.T
    covariance = residuals.T @ residuals / (draw_count - 1)
    # Values from a Markov chain are correlated. A significant lag-1 autocorrelation is modelled as AR(1).
    autocorrelation = float(((residuals[1:] * residuals[:-1]).mean(axis=0) / (np.diag(covariance) + 1e-300)).max())
    sample_size: float = draw_count
    if autocorrelation > 3.5 / math.sqrt(draw_count):
        sample_size = draw_count * (1 - autocorrelation) / (1 + autocorrelation)
    # A variance that is due to a few values is itself uncertain: widen the interval as Student's t would.
    variance_fractions = np.square(residuals) / (np.square(residuals).sum(axis=0) + 1e-300)
    effective_count = 1 / (float(np.square(variance_fractions).sum(axis=0).max()) + 1e-300)
    sample_size = max(sample_size / (1 + 0.625 / effective_count + 0.5 / effective_count / effective_count) ** 2, 1.0)
    estimate = LocalEstimate(centre, mean, covariance, sample_size, drift, effective_count=effective_count)
    if effective_count < min(MIN_EFFECTIVE_COUNT, draw_count / 20):
        reason = (
            f"About {effective_count:.0f} of {draw_count:,} values account for all the variance, "
            "as with a rare outcome."
        )
        return replace(estimate, failure_reason=reason)
    return estimate


def estimate_local_model(
    function: NoisyFunction, point: Array, draw_count: int | None = None, stencil: Array | None = None
) -> LocalEstimate | None:
    """Estimate at `point` from `draw_count` values, or coarsely if that is None. Return None for a singular drift."""
    centre_values = function.draw_values(point, draw_count or COARSE_DRAW_COUNT)
    drift_estimate = estimate_drift(function, point, centre_values, stencil, is_precise=draw_count is not None)
    if drift_estimate is None:
        return None
    return replace(summarise_values(point[None], centre_values, drift_estimate.drift), drift_estimate=drift_estimate)


def locate_root(
    function: NoisyFunction, point: Array, draw_count: int, stencil: Array | None = None
) -> LocalEstimate | None:
    """Return a precise estimate near the root closest to `point`, or else the last estimate made."""
    estimate = estimate_local_model(function, point, draw_count, stencil)
    for _ in range(3):
        if estimate is None or estimate.is_near_root:
            break
        coarse = _run_damped_newton(function, estimate)
        if not coarse.is_near_root:
            return coarse
        estimate = estimate_local_model(function, coarse.point, draw_count, coarse.stencil)
    return estimate


def follow_mean(function: NoisyFunction, point: Array) -> Array:
    """Step along the function's mean, with either sign, while that reduces it. This needs no drift."""
    values = function.draw_values(point, COARSE_DRAW_COUNT)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        mean = values.mean(axis=0)
        unit = np.abs(mean) + values.std(axis=0) + 1e-300
        for length in np.outer(0.5 ** np.arange(10), [1, -1]).ravel():
            trial_point = function.clip_point(point + length * mean)
            trial = function.try_values(trial_point, COARSE_DRAW_COUNT)
            if trial is not None and np.linalg.norm(trial.mean(axis=0) / unit) < 0.9 * np.linalg.norm(mean / unit):
                point, values = trial_point, trial
                break
        else:
            break
    return point


def _run_damped_newton(function: NoisyFunction, estimate: LocalEstimate) -> LocalEstimate:
    """Iterate on coarse estimates until the root is near or the line search makes no progress."""
    for _ in range(_MAX_NEWTON_ITERATIONS):
        if estimate.is_near_root:
            break
        point = _run_line_search(function, estimate)
        if np.array_equal(point, estimate.point):
            break
        next_estimate = estimate_local_model(function, point, stencil=estimate.stencil)
        if next_estimate is None:
            break
        estimate = next_estimate
    return estimate


def _run_line_search(function: NoisyFunction, estimate: LocalEstimate) -> Array:
    """Double or bisect the Newton step until the remaining fraction of it is small, and return the new point."""
    step, unit = estimate.newton_step, estimate.single_draw_error
    weights = step / unit**2 / np.square(step / unit).sum()
    tolerance = 0.25 + 2 / math.sqrt(COARSE_DRAW_COUNT / 2 * np.square(step / unit).sum())
    min_length, max_length, length, point = 0.0, math.inf, 1.0, estimate.point
    for _ in range(_MAX_LINE_SEARCH_ITERATIONS):
        point, previous_point = function.clip_point(estimate.point + length * step), point
        values = function.try_values(point, COARSE_DRAW_COUNT // 2)
        remaining = -math.inf if values is None else weights @ np.linalg.solve(estimate.drift, values.mean(axis=0))
        if abs(remaining) <= tolerance or (remaining > 0 and length > 1 and np.array_equal(point, previous_point)):
            return point
        # A remaining fraction well above 1 means that the step left the region of the root, so it is too long.
        min_length, max_length = (length, max_length) if 0 < remaining < 1 + 2 * tolerance else (min_length, length)
        length = 2 * length if max_length == math.inf else (min_length + max_length) / 2
        if max_length - min_length < 1e-3 * min_length:
            break
    return function.clip_point(estimate.point + min_length * step) if max_length < math.inf else estimate.point
