"""The target and drift of a run, by regression of its directions on its positions.

The model is a vector error-correction model: direction = drift @ (target - position) + lagged terms + noise. The lagged
terms absorb momentum and autocorrelated noise. Every test is on a largest or smallest singular value, so it holds for
the worst linear combination of the parameters and does not depend on their coordinates.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from monro.approximation.theory.linear import Array
from monro.approximation.trace.matrices import compute_root, compute_whitening, select_larger
from monro.approximation.trace.steps import Steps

# Under a random walk, the drift's t statistic has a positive bias. It exceeds the bias by this much in about one of a
# thousand runs (the Dickey-Fuller test).
_MIN_EXCESS_SIGNIFICANCE = 3.1
# Errors are computed for a drift whose t statistic is lower by the bias and by this much.
_DRIFT_MARGIN = 0.8
# A window may start within sqrt(dimension) plus this many stationary SDs of the target. The drift further away is no
# evidence for that at the end of the run, which may be on a plateau.
_STATIONARY_RANGE = 2.5
# The t statistics are invalid if one step, such as a rare outcome, has this fraction of the noise in some direction.
_MAX_NOISE_FRACTION = 0.5
_LAG_SCALES = (1, 4, 16, 64, 256, 1024)
_MIN_ROWS_PER_REGRESSOR = 4


def count_required_steps(dimension: int) -> int:
    """Return the length of the shortest window that is fitted."""
    return 2 * dimension + 20


@dataclass(frozen=True)
class TargetEstimate:
    """The result for the window from step `start` on. Vectors and covariances are in the coordinates of the positions.

    `significance` is the t statistic of the drift in its weakest direction, which is `weakest_axis`; it is zero if
    one step dominates the noise. `covariance` is that of `target`, and `single_step_covariance` that of a target
    computed from one direction of weight 1. At step k, the stationary covariance of the iterates is
    `stationary_covariance * gains[k] / weights[k] ** 2`.
    """

    start: int
    significance: float
    required_significance: float
    weakest_axis: Array
    has_dominant_step: bool
    is_stable: bool
    target: Array
    covariance: Array
    single_step_covariance: Array
    stationary_covariance: Array

    @property
    def is_determined(self) -> bool:
        return self.is_stable and self.significance >= self.required_significance


@dataclass(frozen=True)
class _WindowFit:
    """`coefficients` map (1, position) to the mean direction, and `information_root` is a factor of their precision."""

    start: int
    coefficients: Array
    information_root: Array
    residuals: Array
    noise: Array
    slope_noise: Array


class _Regression:
    """Least-squares fits on the windows that end at the last step, in whitened coordinates centred on its position."""

    def __init__(self, steps: Steps, is_linear: bool) -> None:
        self.step_count, self.dimension = map(int, steps.directions.shape)
        self.is_linear, self.weights = is_linear, steps.weights
        self.whitening = compute_whitening((steps.directions * steps.weights[:, None])[self.step_count // 8 :])
        self.origin = steps.positions[-1]
        positions, directions = (steps.positions - self.origin) @ self.whitening, steps.directions @ self.whitening
        levels = np.column_stack([np.ones(self.step_count), positions[: self.step_count]])
        scales = [scale for scale in _LAG_SCALES if scale <= self.compute_max_lag_scale(0)]
        # With a varying gain, lagged directions (momentum) and lagged increments (a lagging chain) are not equivalent.
        histories = [(directions, directions[0]), (directions * steps.gains[:, None], np.zeros(self.dimension))]
        lags = [_compute_lagged_average(values, initial, scale) for scale in scales for values, initial in histories]
        self.lag_scales = [scale for scale in scales for _ in histories]
        lags = lags[: self.step_count // (_MIN_ROWS_PER_REGRESSOR * self.dimension)]
        self.data = np.column_stack([levels, *lags, directions])
        self.data *= steps.weights[:, None]
        self.starts = self.list_window_starts()
        segments = np.split(self.data, self.starts)[:0:-1]
        moments = accumulate(segment.T @ segment for segment in segments)
        self.moments = dict(zip(reversed(self.starts), moments, strict=True))

    def list_window_starts(self) -> list[int]:
        """Return starts from step 0 to that of the last eighth, closer together where the gains are larger."""
        count = self.step_count
        early = [int(count * 0.5 ** (index / 2)) for index in range(2, 2 * count.bit_length() + 2)]
        early = [0, count // 2] if self.is_linear else [0, 2, 5, *(start for start in early if start >= 8)]
        latest = count - count_required_steps(self.dimension)
        return sorted({start for start in (7 * count // 8, 3 * count // 4, *early) if start <= latest})

    def compute_max_lag_scale(self, start: int) -> int:
        """Return the longest memory of the noise that can be distinguished from the drift."""
        return max((self.step_count - start) // (30 + 10 * self.dimension), 1)

    def select_regressor_count(self, start: int) -> int:
        """Return the number of regressors up to the last block of lagged terms that is significant in any direction."""
        dimension, row_count = self.dimension, self.step_count - start
        root, selected = compute_root(self.moments[start]), dimension + 1
        for index, scale in enumerate(self.lag_scales):
            stop = 1 + (index + 2) * dimension
            is_too_long = scale > self.compute_max_lag_scale(start)
            if is_too_long or stop > min(row_count // _MIN_ROWS_PER_REGRESSOR, len(root) - dimension):
                break
            remainder = root[-dimension:, stop:]
            explained = np.linalg.solve(
                compute_root(remainder @ remainder.T), root[-dimension:, stop - dimension : stop]
            )
            statistic = (row_count - stop) * math.log1p(np.linalg.norm(explained, 2) ** 2)
            # A long average is nearly a position, so its statistic has Johansen's distribution, with larger quantiles.
            if statistic > ((2 * math.sqrt(dimension) + 1) ** 2 if scale == 1 else 7 * dimension + 10):
                selected = stop
        return selected

    def fit_window(self, start: int, regressor_count: int) -> _WindowFit:
        dimension, level_count = self.dimension, self.dimension + 1
        # With the levels after the lagged terms, their block of the Cholesky factor has those terms partialled out.
        order = np.r_[level_count:regressor_count, :level_count, -dimension:0]
        root = compute_root(self.moments[start][np.ix_(order, order)])
        inverse_root = np.linalg.inv(root[:regressor_count, :regressor_count])
        coefficients = root[regressor_count:, :regressor_count] @ inverse_root
        residual_count = self.step_count - start - regressor_count
        noise: Array = root[-dimension:, -dimension:] @ root[-dimension:, -dimension:].T / residual_count
        slope_noise = noise
        design = self.data[start:, order[:regressor_count]]
        residuals = self.data[start:, -dimension:] - design @ coefficients.T
        if not self.is_linear:
            # The rows that determine the drift may be noisier than the rest, or fit a line badly (as in HC2 errors).
            leverages = np.square(design @ inverse_root.T)
            row_weights = leverages[:, -dimension:].mean(axis=1) / np.maximum(1 - leverages.sum(axis=1), 1e-6)
            slope_noise = select_larger(residuals.T * row_weights @ residuals, noise)
        levels = slice(regressor_count - level_count, regressor_count)
        return _WindowFit(start, coefficients[:, levels], root[levels, levels], residuals, noise, slope_noise)

    def is_consistent(self, fit: _WindowFit, start: int) -> bool:
        """Return whether the residuals of `fit` from step `start` on have a mean of zero (Hotelling's test)."""
        data = np.column_stack([self.weights[start:], fit.residuals[start - fit.start :]])
        root = compute_root(data.T @ data)
        statistic = len(data) * math.log1p(np.square(np.linalg.solve(root[1:, 1:], root[1:, 0])).sum())
        return statistic * (1 - self.dimension / 2 / len(data)) < (math.sqrt(self.dimension) + 2.5) ** 2


def estimate_target(steps: Steps, *, is_linear: bool = False) -> TargetEstimate:
    """Return the estimate from the longest window that starts near the target and also describes every shorter window.

    `steps` has at least `count_required_steps` rows. `is_linear` declares that the drift and the noise are constant, so
    that distant iterates are evidence too.
    """
    regression = _Regression(steps, is_linear)
    for index, start in enumerate(regression.starts, 1):
        fit = regression.fit_window(start, regression.select_regressor_count(start))
        estimate = _summarise_fit(steps, regression, fit)
        is_near = is_linear or _is_stationary_at_start(steps, estimate)
        if not (is_near and all(regression.is_consistent(fit, later) for later in regression.starts[index:])):
            continue
        # If only the leverage of a few rows leaves the drift undetermined, those rows are still part of the approach.
        homoscedastic = replace(fit, slope_noise=fit.noise)
        if estimate.is_determined or not _summarise_fit(steps, regression, homoscedastic).is_determined:
            break
    return estimate


def _is_stationary_at_start(steps: Steps, estimate: TargetEstimate) -> bool:
    if not estimate.is_stable:
        return False
    start, offset = estimate.start, steps.positions[estimate.start] - estimate.target
    size = np.linalg.norm(np.linalg.solve(compute_root(estimate.stationary_covariance), offset))
    limit = math.sqrt(len(offset)) + _STATIONARY_RANGE
    return bool(size * steps.weights[start] <= limit * math.sqrt(steps.gains[start]))


def _summarise_fit(steps: Steps, regression: _Regression, fit: _WindowFit) -> TargetEstimate:
    from scipy.linalg import solve_continuous_lyapunov

    to_positions = np.linalg.inv(regression.whitening).T
    slope_noise_root, position_root = compute_root(fit.slope_noise), fit.information_root[1:, 1:]
    drift = -fit.coefficients[:, 1:]
    left, significances, right = np.linalg.svd(np.linalg.solve(slope_noise_root, drift @ position_root))
    noise_fractions = np.square(fit.residuals @ compute_whitening(fit.residuals)).sum(axis=1) / len(fit.residuals)
    has_dominant_step = bool(noise_fractions.max() >= _MAX_NOISE_FRACTION)
    significances = np.maximum(significances * (not has_dominant_step), 1e-12)

    bias = _compute_significance_bias(steps.gains[fit.start :], steps.weights[fit.start :])

    def invert_drift(margin: float) -> Array:
        reduced = np.maximum(significances - margin, significances / 2)
        return np.asarray(position_root @ right.T / reduced @ left.T @ np.linalg.inv(slope_noise_root))

    inverse_drift, cautious_inverse = invert_drift(0), to_positions @ invert_drift(bias + _DRIFT_MARGIN)
    target = inverse_drift @ fit.coefficients[:, 0]
    leverages = np.square(np.linalg.solve(fit.information_root, np.append(1, target)))
    direction_covariance = leverages[0] * fit.noise + leverages[1:].sum() * fit.slope_noise

    # Without lagged terms, the drift and the noise are both biased, in a way that preserves the stationary variance.
    unadjusted = regression.fit_window(fit.start, regression.dimension + 1)
    unadjusted_drift = -unadjusted.coefficients[:, 1:]
    is_stable = bool(np.linalg.eigvals(unadjusted_drift).real.min() > 0)
    stationary = (
        solve_continuous_lyapunov(unadjusted_drift, unadjusted.noise) if is_stable else np.full_like(drift, np.nan)
    )
    return TargetEstimate(
        start=fit.start,
        significance=float(significances[-1]),
        required_significance=bias + _MIN_EXCESS_SIGNIFICANCE,
        weakest_axis=to_positions @ position_root @ right[-1],
        has_dominant_step=has_dominant_step,
        is_stable=is_stable,
        target=regression.origin + to_positions @ target,
        covariance=cautious_inverse @ direction_covariance @ cautious_inverse.T,
        single_step_covariance=to_positions @ inverse_drift @ fit.noise @ inverse_drift.T @ to_positions.T,
        stationary_covariance=to_positions @ (stationary + stationary.T) / 2 @ to_positions.T,
    )


def _compute_significance_bias(gains: Array, weights: Array) -> float:
    """Return the typical t statistic of the drift of a random walk with these steps, whose true drift is zero.

    Any walk seems to be attracted to the point where it ends. The bias is 1.2 at a constant gain, and grows as
    sqrt(log n) under gains of 1/n.
    """
    information = np.cumsum(weights**2)
    fractions = information / information[-1]
    position_variance = information[-1] * np.sum(np.square(gains / weights) * fractions * (1 - fractions))
    return float(np.sum(gains * (1 - fractions)) / (np.sqrt(position_variance) + 1e-300))


def find_trend(steps: Steps) -> Array | None:
    """Return the mean direction of the last quarter of `steps` if it significantly continues that of the third."""
    batch_count, critical_value = 10, 3.7  # Student's t at 0.25%, one-sided.
    directions = steps.directions * steps.weights[:, None]
    _, _, earlier, later = np.array_split(directions, 4)
    if len(later) < batch_count:
        return None
    whitening = compute_whitening(directions[len(directions) // 2 :])
    projections = later @ whitening @ (earlier.mean(axis=0) @ whitening)
    means = np.array([batch.mean() for batch in np.array_split(projections, batch_count)])
    is_significant = means.mean() > critical_value * means.std(ddof=1) / math.sqrt(batch_count)
    return later.mean(axis=0) if is_significant else None


def _compute_lagged_average(values: Array, initial: Array, scale: int) -> Array:
    """Return, for each row, the exponential average of about `scale` preceding rows. Earlier rows equal `initial`."""
    from scipy.signal import lfilter

    return np.asarray(initial + lfilter([0, 1 / scale], [1, 1 / scale - 1], values - initial, axis=0))
