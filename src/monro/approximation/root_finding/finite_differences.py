"""The drift of a noisy function, from central differences whose width is adapted to the noise."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from monro.approximation.root_finding.noisy_function import NoisyFunction
from monro.approximation.theory.linear import Array

# A coarse estimate uses this many values per stencil column, and aims for this change in the function, in noise SDs.
COARSE_DRAW_COUNT = 64
_COARSE_SIGNAL = 0.5
# A precise estimate aims for a change of this many standard errors. A wider stencil would add curvature bias.
_PRECISE_SIGNAL_TO_ERROR = 8.0
_MAX_STENCIL_ITERATIONS = 60
_MEAN_FRACTION = 1 / 8
# The most values per column with which to resolve a drift where the bounds or the domain allow no wider stencil.
_CONFINED_DRAW_COUNT = 16 * COARSE_DRAW_COUNT
# A function saturates if the change across a stencil is more than this fraction of that across one three times as wide.
_SATURATION_RATIO = 0.6


@dataclass(frozen=True)
class DriftEstimate:
    """The `drift` (minus the Jacobian), from `draw_count` values along each column of `stencil`.

    `relative_curvature` is the second difference across the stencil as a fraction of the first. `is_flat` means that
    the function is much steeper outside the stencil, as x^3 is at 0, so that the drift depends on the width.
    `is_curved` means that curvature was detected, inside the stencil or outside it.
    """

    drift: Array
    stencil: Array
    draw_count: int
    relative_curvature: float = 0.0
    is_flat: bool = False
    is_curved: bool = False

    @property
    def width(self) -> Array:
        return np.asarray(np.linalg.norm(self.stencil, axis=1))


@dataclass(frozen=True)
class _CentralDifferences:
    """Differences along the columns of `stencil`, with shape (outputs, columns).

    `first_differences` is half the change between a column's two ends, and `second_differences` is the mean of the
    ends minus the linear prediction. `mean` and `sd` are those of the values at `point`. Each column has `draw_count`
    values. `is_truncated` means that the function's domain shortened a column.
    """

    point: Array
    mean: Array
    sd: Array
    stencil: Array
    first_differences: Array
    second_differences: Array
    draw_count: int
    is_truncated: bool
    # Far from the root, the target change is this fraction of the mean.
    mean_fraction: float = _MEAN_FRACTION

    @property
    def drift(self) -> Array:
        row_norms = np.linalg.norm(self.stencil, axis=1)
        row_norms[row_norms == 0] = 1
        return np.asarray(-self.first_differences @ np.linalg.pinv(self.stencil / row_norms[:, None]) / row_norms)

    def compute_target_change(self, signal: float) -> Array:
        """Return `signal` noise SDs per output, with floors for noise-free outputs and points far from the root."""
        floors = (
            np.abs(self.mean) * self.mean_fraction,
            np.abs(self.second_differences).max(axis=1) / 4,
            np.abs(self.drift) @ compute_resolution(self.point),
        )
        return np.asarray(np.max([signal * self.sd, *floors], axis=0) + 1e-300)

    def normalise_differences(self, signal: float) -> Array:
        """Return `first_differences` in units of the target change."""
        return self.first_differences / self.compute_target_change(signal)[:, None]

    def rescale_stencil(self, signal: float, min_divisor: float, max_divisor: float) -> Array:
        """Return the stencil divided, along each singular vector, by its clipped normalised change."""
        _, singular_values, rotation = np.linalg.svd(self.normalise_differences(signal))
        return np.asarray(self.stencil @ (rotation.T / singular_values.clip(min_divisor, max_divisor)) @ rotation)


def compute_resolution(point: Array) -> Array:
    """Return the distance per coordinate that counts as rounding error. It matters only for noise-free functions."""
    return 1e-8 * (np.abs(point) + 1e-6)


def estimate_drift(
    function: NoisyFunction, point: Array, centre_values: Array, stencil: Array | None, is_precise: bool
) -> DriftEstimate | None:
    """Estimate the drift at `point`, where `centre_values` were drawn; None if it is singular at every width."""
    dimension = function.dimension
    if stencil is None:
        stencil = np.diag(0.1 * np.where(point == 0, 1, np.abs(point)))
    signal = _COARSE_SIGNAL * math.sqrt(dimension)
    coarse, signal = _adapt_stencil(function, point, centre_values, stencil, COARSE_DRAW_COUNT, signal)
    if coarse is not None and not is_precise:
        return DriftEstimate(coarse.drift, coarse.stencil, coarse.draw_count)

    draw_count = 2 * int(len(centre_values) / math.sqrt(dimension) / 2)
    if coarse is None:
        if np.isinf(function.high - function.low).all():
            return None
        # The bounds allow no wider stencil, so only more draws can reveal the drift.
        draw_count = max(draw_count, _CONFINED_DRAW_COUNT)
        stencil = np.diag(np.minimum(function.high - function.low, 1 + np.abs(point)))
    else:
        draw_count = max(draw_count, coarse.draw_count)
    signal = min(_PRECISE_SIGNAL_TO_ERROR * math.sqrt(dimension / draw_count), signal)
    stencil = stencil if coarse is None else coarse.rescale_stencil(signal, 1 / 3, 1e3)
    precise, signal = _adapt_stencil(function, point, centre_values, stencil, draw_count, signal)
    return None if precise is None else _assess_curvature(function, centre_values, precise, signal)


def _assess_curvature(
    function: NoisyFunction, centre_values: Array, differences: _CentralDifferences, signal: float
) -> DriftEstimate:
    """Correct the drift for curvature, and compare it with that across a stencil three times as wide."""
    target_change, draw_count = differences.compute_target_change(signal), differences.draw_count
    change = np.linalg.norm(differences.normalise_differences(signal), axis=0)
    noise_variance = differences.sd**2 * (1 / draw_count + 1 / len(centre_values))
    # Insignificant curvature is ignored, or every linear function would get too wide an interval.
    second_differences = differences.second_differences.T
    # The threshold allows for the number of differences that are tested.
    min_square = (6 + 2 * math.log(second_differences.size)) * noise_variance
    significant = np.where(np.square(second_differences) > min_square, second_differences, 0)
    relative_curvature = np.linalg.norm(significant / target_change, axis=1) / change
    # The geometric mean of the two one-sided slopes. In an exponential tail it has a quarter of the usual bias.
    corrected = differences.first_differences * np.sqrt(np.maximum(1 - relative_curvature**2, 0.25))
    drift = replace(differences, first_differences=corrected).drift

    wide_draw_count = max(draw_count // 4, COARSE_DRAW_COUNT)
    wide = _measure_differences(function, differences.point, centre_values, 3 * differences.stencil, wide_draw_count)
    wide_variance = wide.sd**2 * (1 / wide_draw_count + 1 / len(centre_values))
    is_curved = bool(
        significant.any() or np.any(np.square(wide.second_differences.T) > (4 + function.dimension) * wide_variance)
    )
    wide_change = np.linalg.norm(wide.first_differences / target_change[:, None], axis=0)
    # A wide stencil that reaches the edge of the domain is asymmetric, so curvature would pass for flatness.
    is_flat = not wide.is_truncated and bool((wide_change / (3 * np.maximum(change, 0.75))).max() > 2.5)
    is_curved |= wide.is_truncated
    return DriftEstimate(drift, differences.stencil, draw_count, float(relative_curvature.max()), is_flat, is_curved)


def _adapt_stencil(
    function: NoisyFunction, point: Array, centre_values: Array, stencil: Array, draw_count: int, signal: float
) -> tuple[_CentralDifferences | None, float]:
    """Scale and rotate the stencil until its columns cause orthogonal changes of `signal` noise SDs.

    The drift is then equally precise in all directions, for any units and conditioning. The signal that `draw_count`
    values can resolve grows with the dimension, but the function's linear range does not. If the function saturates
    first, the signal is halved and the draws are quadrupled. The final signal is returned too.
    """
    # Noise alone disperses the singular values of a matrix, so a vector problem gets a wider acceptance range.
    if function.dimension > 1:
        min_change, max_change = 0.45, 2.25
    else:
        min_change, max_change = (0.75, 1.75) if draw_count == COARSE_DRAW_COUNT else (0.5, 1.5)
    too_narrow_history: list[bool] = []
    was_too_narrow, has_saturated, mean_fraction = False, False, _MEAN_FRACTION
    for _ in range(_MAX_STENCIL_ITERATIONS):
        differences = _measure_differences(function, point, centre_values, stencil, draw_count)
        differences = replace(differences, mean_fraction=mean_fraction)
        singular_values = np.linalg.svd(differences.normalise_differences(signal), compute_uv=False)
        is_too_narrow = bool(singular_values[-1] < min_change)
        # The test costs calls, so it waits until widening has failed once.
        may_saturate = signal > _COARSE_SIGNAL and (has_saturated or (is_too_narrow and was_too_narrow))
        if may_saturate and _is_saturated(function, centre_values, differences, signal):
            if was_too_narrow:
                draw_count, signal = 4 * draw_count, signal / 2
            stencil, was_too_narrow, has_saturated = differences.stencil / 2, False, True
            continue
        if is_too_narrow and differences.is_truncated:
            # The domain is too small for the target change, so whichever of its terms is the largest must shrink.
            if np.any(mean_fraction * np.abs(differences.mean) > signal * differences.sd):
                mean_fraction /= 4
            elif draw_count < _CONFINED_DRAW_COUNT:
                draw_count, signal, stencil = 4 * draw_count, signal / 2, differences.stencil / 3
                continue
            elif too_narrow_history[-12:] == [True] * 12:
                break
        was_too_narrow = is_too_narrow
        too_narrow_history.append(is_too_narrow)
        reversal_count = int(np.count_nonzero(np.diff(too_narrow_history[-8:])))
        # A discontinuous or saturating function has no acceptable width, so an oscillating search stops.
        if not is_too_narrow and (singular_values[0] <= max_change or reversal_count >= 4):
            return differences, signal
        if is_too_narrow and np.all(np.abs(differences.stencil).max(axis=1) >= (function.high - function.low) / 2):
            break
        max_factor = max(3 ** (0.5**reversal_count), 1.3) if reversal_count > 1 else 3
        stencil = differences.rescale_stencil(signal, 1 / max_factor, max_factor if reversal_count else 1e3)
    return None, signal


def _is_saturated(
    function: NoisyFunction, centre_values: Array, differences: _CentralDifferences, signal: float
) -> bool:
    """Whether widening the stencil in its weakest direction adds little to a change that is significant."""
    weakest = differences.stencil @ np.linalg.svd(differences.normalise_differences(signal))[2][-1]
    draw_count, target_change = 4 * differences.draw_count, differences.compute_target_change(signal)
    line = _measure_differences(function, differences.point, centre_values, np.outer(weakest, [1, 3]), draw_count)
    narrow, wide = line.first_differences.T / target_change
    noise_square = np.square(line.sd / target_change).sum() / draw_count
    signal_square = wide @ wide - noise_square
    is_significant = signal_square > 25 * noise_square / math.sqrt(function.dimension)
    # A bound or the domain may have shortened the wider column.
    is_full_width = np.allclose(line.stencil[:, 1], 3 * line.stencil[:, 0], atol=0)
    return bool(is_significant and is_full_width and narrow @ wide > _SATURATION_RATIO * signal_square)


def _measure_differences(
    function: NoisyFunction, point: Array, centre_values: Array, stencil: Array, draw_count: int
) -> _CentralDifferences:
    """Draw `draw_count` values per column of `stencil`, shortened or shifted to fit the bounds and the domain."""
    max_half_width = (function.high - function.low) / 2
    columns = np.clip(stencil.T, -max_half_width, max_half_width)
    midpoints = np.clip(point, function.low + np.abs(columns), function.high - np.abs(columns))
    endpoints = function.clip_point(np.stack([midpoints + columns, midpoints - columns], axis=1))
    draws = [[function.draw_towards(endpoint, point, draw_count // 2) for endpoint in pair] for pair in endpoints]
    values = np.array([[end_values for _, end_values in pair] for pair in draws])
    reached = np.array([[endpoint for endpoint, _ in pair] for pair in draws])
    if is_truncated := not np.array_equal(reached, endpoints, equal_nan=True):
        midpoints, columns = reached.mean(axis=1), (reached[:, 0] - reached[:, 1]) / 2
    endpoint_means, centre_mean = values.mean(axis=2), centre_values.mean(axis=0)
    with np.errstate(over="ignore"):
        # A rare outcome may not occur at the centre at all, which would give an SD of zero.
        sd = np.maximum(centre_values.std(axis=0), values.std(axis=2).min(axis=1).mean(axis=0))
    first_differences = (endpoint_means[:, 0] - endpoint_means[:, 1]).T / 2
    second_differences = (endpoint_means.mean(axis=1) - centre_mean).T
    differences = _CentralDifferences(
        point, centre_mean, sd, columns.T, first_differences, second_differences, draw_count, is_truncated
    )
    return replace(differences, second_differences=second_differences + differences.drift @ (midpoints - point).T)
