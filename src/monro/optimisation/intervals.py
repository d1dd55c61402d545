"""Confidence limits: Wald's where the log-likelihood is quadratic, and likelihood-ratio limits where it is not."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from monro.optimisation.arrays import Array, IntArray, Mask
from monro.optimisation.constraints import NEAR_BOUND_DISTANCE
from monro.optimisation.interval_paths import IntervalPaths
from monro.optimisation.range_scan import INTERVAL_DEVIANCE

_Z_95 = INTERVAL_DEVIANCE**0.5
# The log-likelihood is quadratic if the root of the deviance at both of Wald's limits is within this fraction of its
# nominal value. A limit is interpolated, with no further evaluation, from a root within the second.
_QUADRATIC_TOLERANCE, _INTERPOLATION_TOLERANCE = 0.08, 0.2
# Limits that are within this fraction of Wald's, with 1.96, are reported as those.
_WALD_TOLERANCE = 0.05
_MAX_ROUNDS = 5
# Without noise, a lower end is not evaluated if the root at the upper end is within this fraction of its nominal value.
_MIRROR_TOLERANCE = 0.01
# The distance, in standard errors, at which the noise in the slope of a path is measured.
_SLOPE_DISTANCE = 0.1
# Paths share a sample if their noise is between the same two of these. Beyond the last, a sample's deviance is so
# rough that its slope at the maximum says nothing about its error at a limit.
_NOISE_LIMITS = (0.05, 0.15)
# On a log or logit scale: the longest first trial, and the distance at which a limit is the parameter's bound.
_MAX_FIRST_OFFSET, _OPEN_OFFSET = 1.5, 6.0
# The largest factor between successive trial distances.
_MAX_GROWTH = 2.5
# Where the log-likelihood is not quadratic, a path with a larger departure (in standard errors) may be off the profile.
_MAX_DEPARTURE = 0.4
# The longest step in a logarithm or logit between two optimised points.
_MAX_PROFILE_STEP = 0.7

# Takes the ends, their distances and whether each is beyond a point inside the interval.
_RootFunction = Callable[[IntArray, Array, Mask], Array]


def compute_critical_values(sample_sizes: Array) -> Array:
    """Return the half-widths of 95% intervals in maximum-likelihood standard errors.

    They are exact for the mean of a normal sample, by a Cornish-Fisher expansion of Student's t, and tend to 1.96.
    """
    z, df = _Z_95, np.maximum(sample_sizes - 1, 3)
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    quantiles: Array = z + (terms[0] + (terms[1] + terms[2] / df) / df) / df
    return quantiles * np.sqrt(1 + 1 / df)


def compute_wald_multipliers(critical_values: Array) -> Array:
    """Return the half-widths for a quadratic log-likelihood: 1.96, unless the sample is so small that it matters."""
    return np.where(critical_values > (1 + _WALD_TOLERANCE) * _Z_95, critical_values, _Z_95)


class LimitSearch:
    """Finds both ends of every path at once.

    `compare_points(points)` gives the changes in deviance, with common random numbers within one call. `noises` are the
    Monte Carlo errors of the paths' slopes in the smallest sample, in standard errors; None if there are none.
    `optimise_points(points, indices)` optimises the coordinates other than each point's index, and returns the new
    points with their changes.
    """

    def __init__(
        self,
        paths: IntervalPaths,
        compare_points: Callable[[Array], Array],
        optimise_points: Callable[[Array, IntArray], tuple[Array, Array]],
        noises: Array | None = None,
    ) -> None:
        self._paths, self._compare_points, self._optimise_points = paths, compare_points, optimise_points
        count, coordinates = len(paths.indices), paths.constraints.coordinates
        # Arrays over the ends have the lower ones first.
        ends = np.arange(2 * count)
        self._path_indices, self._signs = ends % count, np.where(ends < count, -1.0, 1.0)
        # The distances at which a bounded coordinate has moved by 1.
        slopes = np.abs(paths.directions[ends[:count], paths.indices])
        is_bounded = coordinates.is_bounded[paths.indices] & ~paths.leaves_bound
        self._units = np.where(is_bounded, 1.0 / slopes, np.inf)[self._path_indices]
        self._can_saturate = (is_bounded & coordinates.is_log_or_logit[paths.indices])[self._path_indices]
        self._is_noise_free = noises is None
        self._noise_levels = np.searchsorted(_NOISE_LIMITS, np.zeros(count) if noises is None else noises)
        self._has_tilt = (self._noise_levels < len(_NOISE_LIMITS)) & ~(paths.leaves_bound | self._is_noise_free)

    def find_limits(self, critical_values: Array, is_irregular: bool = False) -> tuple[Array, Mask]:
        """Return the limits (2, paths) as signed distances in standard errors, and which paths' are not Wald's.

        A limit is infinite if the parameter's bound fits as well. `is_irregular` says that no path can be trusted far.
        """
        targets, units = critical_values[self._path_indices], self._units
        ends = np.flatnonzero((self._signs > 0) | ~self._paths.leaves_bound[self._path_indices])
        distances = np.minimum(targets, _MAX_FIRST_OFFSET * units)[ends]
        if self._is_noise_free and not (is_irregular or (self._paths.leaves_bound | self._paths.is_flat).any()):
            roots = self._measure_noise_free_roots(distances)
        else:
            roots = self._measure_roots(ends, distances, np.zeros(len(ends), bool))
        limits, deviations = np.full((2, len(targets)), np.inf)
        deviations[ends] = np.where(distances == targets[ends], np.abs(roots / distances - 1), np.inf)
        limits[ends], is_bracketed = self._find_crossings(ends, distances, roots, targets[ends], self._measure_roots)

        # Far towards a bound the root levels off, and may never reach a target that was extrapolated.
        is_extrapolated = ~is_bracketed & np.isfinite(limits[ends]) & (limits[ends] > _MAX_FIRST_OFFSET * units[ends])
        if (ends := ends[is_extrapolated]).size:
            bound_roots = self._measure_roots(ends, _OPEN_OFFSET * units[ends], np.ones(len(ends), bool))
            limits[ends[bound_roots < targets[ends]]] = np.inf

        # A path may rise faster than the profile, so a limit is shorter than Wald's only as far as the opposite one is
        # longer, which is skewness; and never shorter than Wald's on the natural scale.
        natural_limits = np.where(np.isfinite(units), np.log1p(targets / units) * units, 0)
        opposite_ends = np.arange(-len(critical_values), len(critical_values))
        min_limits = np.maximum(targets**2 / np.maximum(limits[opposite_ends], targets), natural_limits)
        # Far out in a logarithm Wald's limit is no guide either, and only the profile can decide.
        is_doubtful = (min_limits > _MAX_FIRST_OFFSET * units) & (min_limits > limits)
        min_limits = np.where(is_doubtful, natural_limits, min_limits)
        limits = np.where(self._paths.is_flat[self._path_indices], limits, np.maximum(limits, min_limits))
        is_adjusted = (np.abs(limits / _Z_95 - 1) > _WALD_TOLERANCE).reshape(2, -1).any(axis=0)
        limits = np.where(np.maximum(deviations, deviations[opposite_ends]) < _QUADRATIC_TOLERANCE, targets, limits)

        if (ends := self._select_inexact_ends(limits, deviations, is_irregular, is_doubtful)).size:
            limits[ends] = self._follow_profile(ends, limits[ends], targets[ends])
            is_adjusted[self._path_indices[ends]] = True
        return (self._signs * limits).reshape(2, -1), is_adjusted

    def _measure_noise_free_roots(self, distances: Array) -> Array:
        """Return the roots at all the ends, with about half the evaluations.

        Where the upper root is nominal, the cubic term is negligible, and the lower root mirrors it.
        """
        count = len(self._paths.indices)
        never_saturates = np.zeros(count, bool)
        upper = self._measure_roots(np.arange(count, 2 * count), distances[count:], never_saturates)
        lower = 2 * distances[:count] - upper
        if (ends := np.flatnonzero(~(np.abs(upper / distances[count:] - 1) < _MIRROR_TOLERANCE))).size:
            lower[ends] = self._measure_roots(ends, distances[ends], never_saturates[ends])
        return np.concatenate([lower, upper])

    def _select_inexact_ends(self, limits: Array, deviations: Array, is_irregular: bool, is_doubtful: Mask) -> IntArray:
        """Return the ends at which the path may be off the profile."""
        paths, ends = self._paths, np.flatnonzero(np.isfinite(limits))
        path_indices, distances = self._path_indices[ends], self._signs[ends] * limits[ends]
        is_inexact = (paths.leaves_bound | paths.is_flat)[path_indices] | is_doubtful[ends]
        if np.count_nonzero(paths.diagnostics.is_on_boundary):
            is_inexact |= (paths.predict_releases(path_indices, distances) > NEAR_BOUND_DISTANCE).any(axis=1)
        if (is_skewed := deviations[ends] > _QUADRATIC_TOLERANCE).any():
            points, _ = paths.compute_points(path_indices, distances)
            is_inexact |= is_skewed & (is_irregular | paths.find_ridges(path_indices, points))
            has_departed = paths.estimate_departures(path_indices, points) > _MAX_DEPARTURE
            is_inexact |= has_departed & (deviations[ends] > _INTERPOLATION_TOLERANCE)
        inexact_ends: IntArray = ends[is_inexact]
        return inexact_ends

    def _find_crossings(
        self,
        ends: IntArray,
        distances: Array,
        roots: Array,
        targets: Array,
        measure_roots: _RootFunction,
        max_step: float = np.inf,
    ) -> tuple[Array, Mask]:
        """From a first trial at each of `ends`, return where the roots reach `targets`, and which are bracketed."""
        # The bracket: a distance and its root, for each end.
        inner, outer = np.zeros((2, len(ends))), np.full((2, len(ends)), np.inf)
        distances, is_pending, limits, units = distances.copy(), np.ones(len(ends), bool), targets, self._units[ends]
        for round_index in range(1, _MAX_ROUNDS + 1):
            trial = np.array([distances, roots])
            inner = np.where(is_pending & (roots < targets), trial, inner)
            outer = np.where(is_pending & (roots >= targets), trial, outer)
            limits = np.where(is_pending, _predict_crossings(trial, inner, outer, targets), limits)
            is_pending &= np.abs(roots / targets - 1) > _INTERPOLATION_TOLERANCE
            is_open = (
                is_pending & np.isinf(outer[0]) & ((inner[0] >= _OPEN_OFFSET * units) | (round_index == _MAX_ROUNDS))
            )
            limits[is_open], is_pending[is_open] = np.inf, False
            if round_index == _MAX_ROUNDS or not (rows := np.flatnonzero(is_pending)).size:
                break
            distances[rows] = np.minimum(np.minimum(limits, _OPEN_OFFSET * units), distances + max_step * units)[rows]
            roots[rows] = measure_roots(ends[rows], distances[rows], inner[0, rows] > 0)
        return limits, np.isfinite(outer[0])

    def _follow_profile(self, ends: IntArray, limits: Array, targets: Array) -> Array:
        """Return the limits at `ends` once the other coordinates are optimised there. They can only be longer."""
        paths = self._paths
        # Each trial starts from the last optimum at its end, and the first from half way to the path: out here, the
        # curvature at the maximum tends to exaggerate how far the others follow.
        optima = np.zeros((len(self._signs), len(paths.theta)))
        optima[ends] = paths.compute_points(self._path_indices[ends], self._signs[ends] * limits / 2)[0]

        def measure_roots(ends: IntArray, distances: Array, _: Mask | None = None) -> Array:
            path_indices, distances = self._path_indices[ends], self._signs[ends] * distances
            indices, (points, _followed) = paths.indices[path_indices], paths.compute_points(path_indices, distances)
            optima[ends] = paths.raise_from_bounds(optima[ends], paths.predict_releases(path_indices, distances))
            optima[ends, indices] = points[np.arange(len(ends)), indices]
            optima[ends], changes = self._optimise_points(optima[ends], indices)
            roots: Array = np.sqrt(np.maximum(changes, 0))
            return roots

        roots = np.minimum(measure_roots(ends, limits), targets)
        return np.maximum(
            self._find_crossings(ends, limits, roots, targets, measure_roots, _MAX_PROFILE_STEP)[0], limits
        )

    def _measure_roots(self, ends: IntArray, distances: Array, may_saturate: Mask) -> Array:
        """Return the root of the deviance at these ends. Every point tried bounds the profile, so take the lowest."""
        paths, path_indices, distances = self._paths, self._path_indices[ends], self._signs[ends] * distances
        points, followed = paths.compute_points(path_indices, distances)
        lowest, rows = np.full(len(ends), np.inf), np.arange(len(ends))
        if (extra_rows := (may_saturate & self._can_saturate[ends]).nonzero()[0]).size:
            extra_points, extra_followed = paths.compute_points(path_indices[extra_rows], distances[extra_rows], True)
            rows, points = np.append(rows, extra_rows), np.concatenate([points, extra_points])
            followed = np.append(followed, extra_followed)

        for level in sorted(set(levels := self._noise_levels[path_indices[rows]].tolist())):
            is_selected = np.equal(levels, level)
            changes = self._compute_changes(points[is_selected], path_indices[rows[is_selected]], followed[is_selected])
            np.fmin.at(lowest, rows[is_selected], changes)
        roots: Array = np.sqrt(np.maximum(lowest, 0))
        return roots

    def _compute_changes(self, points: Array, path_indices: IntArray, followed: Array) -> Array:
        """Return the changes in deviance from one sample, whose own maximum is not at theta and so tilts each path."""
        tilted = np.flatnonzero(np.bincount(path_indices, minlength=len(self._has_tilt)) * self._has_tilt)
        if not tilted.size:
            return self._compare_points(points)
        near, near_followed = self._paths.compute_points(tilted, _SLOPE_DISTANCE * np.minimum(self._units[tilted], 1))
        near_changes, changes = np.split(self._compare_points(np.concatenate([near, points])), [len(tilted)])
        tilts = np.zeros(len(self._has_tilt))
        tilts[tilted] = np.nan_to_num((near_changes - near_followed**2) / near_followed, posinf=0.0, neginf=0.0)
        level_changes: Array = changes - followed * tilts[path_indices]
        return level_changes


def _predict_crossings(trial: Array, inner: Array, outer: Array, targets: Array) -> Array:
    """Return the distances at which the roots reach `targets`, from the last `trial` and the bracket (2, ends)."""
    distances, roots = trial[0], np.maximum(trial[1], 1e-3)
    # The root is the distance, with a correction that grows exponentially, as it does for a variance or a rate.
    exponents = np.minimum(np.maximum(1.0 + np.log(roots / distances), 0.3), 3.0)
    extrapolated = distances * np.minimum((targets / roots) ** (1 / exponents), _MAX_GROWTH)
    fractions = np.minimum(np.maximum((targets - inner[1]) / (outer[1] - inner[1]), 0.1), 1.0)
    is_bracketed = np.isfinite(outer[0]) & ((inner[0] > 0) | np.isinf(roots))
    crossings: Array = np.where(is_bracketed, inner[0] + fractions * (outer[0] - inner[0]), extrapolated)
    return crossings
