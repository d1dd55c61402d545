"""The deviance along a line over its whole plausible range, for directions in which derivatives prove nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.diagnostics import ConvergenceDiagnostics
from monro.optimisation.objective import ComparisonMode

# The 95% quantile of a chi-square with one degree of freedom.
INTERVAL_DEVIANCE = 3.841458820694124
# Offsets in a logarithm or logit, in batches, as far as a logarithm can be from any useful value. The later ones are
# skipped where the deviance has become prohibitive.
_LOG_OFFSETS = (
    [0.1, 0.25, 0.5, 0.75, 1, 1.33, 1.67, 2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5],
    [6, 6.7, 7.5, 8.3, 9, 10, 11, 12, 13.5, 15, 17, 19, 22, 26, 30],
    [33, 36, 39, 42, 46, 50, 55, 60, 70, 80, 100, 125, 160, 200, 250],
)
# Offsets in an unbounded coordinate, relative to its magnitude. Those near 1 pass through the decades near zero.
_REAL_OFFSETS = (
    [0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98],
    [0.993, 0.998, 0.9994, 0.9998, 0.99998, 1, 1.1, 1.5, 2, 4, 10, 30, 100, 1e3, 1e4],
)
# A variance near zero is tried this many standard errors higher; an unidentified one, at these logarithms.
_VARIANCE_DISTANCES, _UNIDENTIFIED_LOG_VARIANCES = np.array([2.0, 10.0, 100.0]), np.array([0.0, 1.4])
# No population has a larger log variance on a log or logit scale.
_MAX_UNITLESS_LOG_VARIANCE = 3.0
# A scan ends where the deviance is higher by this much per independent unit, and at least by the second.
_PROHIBITIVE_CHANGE_PER_UNIT, _MIN_PROHIBITIVE_CHANGE = 2.0, 100.0
# Along a discontinuous coordinate, an interval is divided into this many parts, at most this many times, and at most
# this many intervals at a time. Deviances that differ by less than the last are the same.
_SUBDIVISION_COUNT, _MAX_ZOOM_COUNT, _MAX_ZOOMED_INTERVALS, _RESOLUTION = 4, 6, 6, 0.3
_EQUAL_DEVIANCE = 1e-6
# The edges of a plateau are where the deviance has first changed by these.
_EDGE_CHANGES = (2.0, 0.5, 0.1)
# How far past an edge to restart: in a logarithm, or else as a fraction of the value there.
_EDGE_DEPTHS = (0.3, 0.6, 0.9, 0.0)
# A local minimum of a scan is worth a restart within this deviance.
MAX_RESTART_EXCESS = 25.0
# A component of a flat direction under this fraction of the largest is noise.
_MIN_COMPONENT = 0.02


@frozen_dataclass(eq=False)
class RangeScan:
    """The changes in deviance at `theta + offset * direction`, for increasing `offsets` that include 0."""

    theta: Array
    direction: Array
    offsets: Array
    changes: Array
    # Whether the scan leaves a plateau, at whose edge there is a gradient to follow.
    has_plateau: bool

    def get_point(self, index: int) -> Array:
        point: Array = self.theta + self.offsets[index] * self.direction
        return point

    def find_level_centre(self, index: int) -> Array:
        """Return the middle of the run of points that have the same deviance as point `index`, away from any jump."""
        runs = np.cumsum(~np.isclose(self.changes, np.roll(self.changes, 1), rtol=0, atol=_EQUAL_DEVIANCE))
        first, last = np.flatnonzero(runs == runs[index])[[0, -1]].tolist()
        is_enclosed = first > 0 and last < len(runs) - 1
        return (self.get_point(first) + self.get_point(last)) / 2 if is_enclosed else self.get_point(index)

    @property
    def origin(self) -> int:
        """The index of offset 0."""
        return int(np.flatnonzero(self.offsets == 0)[0])

    @property
    def best_point(self) -> Array:
        return self.find_level_centre(int(self.changes.argmin()))

    def list_restart_points(self) -> list[Array]:
        """Return the points from which the other coordinates, by following, might reach a higher maximum.

        They are the edges of a plateau, and the lowest other local minimum on each side.
        """
        changes, origin = self.changes, self.origin
        indices = []
        for side in (np.arange(origin + 1, len(changes)), np.arange(origin - 1, -1, -1)):
            for threshold in _EDGE_CHANGES if self.has_plateau else ():
                indices += side[(np.abs(changes[side]) > threshold) & np.isfinite(changes[side])][:1].tolist()
            depths = np.maximum.accumulate(changes[side]) - changes[side]
            minima = np.where(np.isfinite(changes[side]) & (depths > INTERVAL_DEVIANCE / 2), changes[side], np.inf)
            if minima.size and minima.min() < MAX_RESTART_EXCESS:
                indices.append(int(side[minima.argmin()]))
        return [self.get_point(index) for index in dict.fromkeys(indices)]

    def list_points_past_edges(self, is_bounded: bool) -> list[Array]:
        """Return points at and well past each edge of the plateau around theta, whatever the deviance is there."""
        points, unit = [], self.direction / np.abs(self.direction).max()
        for sign, side in ((1, np.arange(self.origin, len(self.changes))), (-1, np.arange(self.origin, -1, -1))):
            for index in side[np.abs(self.changes[side]) > _EQUAL_DEVIANCE][:1].tolist():
                edge = self.get_point(index)
                points += [edge + sign * depth * unit * (1 if is_bounded else np.abs(edge)) for depth in _EDGE_DEPTHS]
        return points

    def find_limits(self) -> tuple[Array, Array] | None:
        """Return the nearest points beyond all that fit as well as theta, or None if there is none on some side."""
        first, last = np.flatnonzero(self.changes < INTERVAL_DEVIANCE)[[0, -1]].tolist()
        if first == 0 or last == len(self.offsets) - 1:
            return None
        return self.get_point(first - 1), self.get_point(last + 1)


class RangeScanner:
    """`compute_changes` gives the change in deviance from the point of `diagnostics` to each of several points."""

    def __init__(
        self,
        diagnostics: ConvergenceDiagnostics,
        compute_changes: Callable[[Array, ComparisonMode], Array],
        unit_count: int,
    ) -> None:
        self._diagnostics, self._compute_changes = diagnostics, compute_changes
        self._constraints, self._coordinates = diagnostics.constraints, diagnostics.constraints.coordinates
        self._max_change = max(_PROHIBITIVE_CHANGE_PER_UNIT * unit_count, _MIN_PROHIBITIVE_CHANGE)

    def scan_ranges(self) -> list[RangeScan]:
        """Scan the coordinates that are discontinuous or have no effect, and then the flat directions."""
        diagnostics, constraints, coordinates = self._diagnostics, self._constraints, self._coordinates
        has_no_effect = diagnostics.is_on_boundary | constraints.is_near_bound | constraints.is_unidentified
        if not np.count_nonzero(has_no_effect | coordinates.is_discontinuous | diagnostics.is_inseparable):
            return []
        theta, identity = constraints.theta, np.eye(len(constraints.theta))
        is_typical = ~(coordinates.is_variance | coordinates.is_correlation)
        magnitudes = np.where(theta == 0, coordinates.magnitudes, np.abs(theta))
        scales = np.where(coordinates.is_bounded, 1.0, magnitudes)

        scans = [
            self._scan_discontinuous(index, scales[index])
            for index in np.flatnonzero(coordinates.is_discontinuous).tolist()
        ]
        scans += [
            self._scan_variance(index) for index in np.flatnonzero(coordinates.is_variance & has_no_effect).tolist()
        ]
        is_smooth = is_typical & ~coordinates.is_discontinuous
        directions = list(identity[is_smooth & has_no_effect])
        # Some parameters act only together, as a peripheral volume and its clearance do.
        if (is_idle := is_smooth & has_no_effect & coordinates.is_log).sum() > 1:
            directions += [1.0 * is_idle, is_idle * (-1.0) ** np.cumsum(is_idle)]
        for direction in diagnostics.curvature.flat_directions.T:
            relative = np.where(diagnostics.is_inseparable & is_smooth, direction / scales, 0)
            is_moved = np.abs(relative) > _MIN_COMPONENT * np.abs(relative).max()
            if (is_moved & ~has_no_effect).any():
                directions.append(relative / np.abs(relative).max())
        for direction in directions:
            batches = _LOG_OFFSETS if coordinates.is_bounded[np.abs(direction).argmax()] else _REAL_OFFSETS
            scans.append(self._scan_line(direction * scales, batches, "conditional", has_plateau=True))
        return scans

    def _add_offsets(self, scan: RangeScan, offsets: Array, mode: ComparisonMode) -> RangeScan:
        points = scan.theta + offsets[:, None] * scan.direction
        is_valid = (self._coordinates.clip_parameters(points) == points).all(axis=1)
        if not is_valid.any():
            return scan
        offsets = np.append(scan.offsets, offsets[is_valid])
        changes, order = np.append(scan.changes, self._compute_changes(points[is_valid], mode)), np.argsort(offsets)
        return RangeScan(scan.theta, scan.direction, offsets[order], changes[order], scan.has_plateau)

    def _scan_line(
        self, direction: Array, batches: Sequence[Sequence[float]], mode: ComparisonMode, has_plateau: bool
    ) -> RangeScan:
        scan, signs = (
            RangeScan(self._constraints.theta, direction, np.zeros(1), np.zeros(1), has_plateau),
            np.array([-1.0, 1.0]),
        )
        for batch in batches:
            scan = self._add_offsets(
                scan, np.outer(signs[scan.changes[[0, -1]] < self._max_change], batch).ravel(), mode
            )
        return scan

    def _scan_variance(self, index: int) -> RangeScan:
        theta, root_information = self._constraints.theta, self._constraints.root_information[index]
        offsets = np.log1p(_VARIANCE_DISTANCES / root_information)
        if self._constraints.is_unidentified[index]:
            offsets = _UNIDENTIFIED_LOG_VARIANCES - theta[index]
        if self._coordinates.is_unitless_variance[index]:
            offsets = offsets[(offsets > 0) & (theta[index] + offsets < _MAX_UNITLESS_LOG_VARIANCE)]
        scan = RangeScan(theta, np.eye(len(theta))[index], np.zeros(1), np.zeros(1), has_plateau=False)
        return self._add_offsets(scan, offsets, "far")

    def _scan_discontinuous(self, index: int, scale: float) -> RangeScan:
        """The latent variables absorb a misplaced jump, so only the marginal likelihood shows where it belongs."""
        batches = _LOG_OFFSETS if self._coordinates.is_bounded[index] else _REAL_OFFSETS
        scan = self._scan_line(scale * np.eye(len(self._constraints.theta))[index], batches, "far", has_plateau=True)
        fractions = np.arange(1, _SUBDIVISION_COUNT) / _SUBDIVISION_COUNT
        for _ in range(_MAX_ZOOM_COUNT):
            intervals = _select_unresolved_intervals(scan.offsets, scan.changes)
            offsets = scan.offsets[intervals, None] + np.diff(scan.offsets)[intervals, None] * fractions
            scan = self._add_offsets(scan, offsets.ravel(), "far")
        return scan


def _select_unresolved_intervals(offsets: Array, changes: Array) -> IntArray:
    """Return the intervals in which a lower point is most likely: wide ones, whose ends differ and are not far up."""
    lower, upper = np.minimum(changes[:-1], changes[1:]), np.maximum(changes[:-1], changes[1:])
    intervals = np.flatnonzero((upper - lower > _RESOLUTION) & (lower < changes.min() + MAX_RESTART_EXCESS))
    priorities = np.log(np.diff(offsets)[intervals]) - (lower[intervals] - changes.min()) / (2 * INTERVAL_DEVIANCE)
    return intervals[np.argsort(-priorities, kind="stable")][:_MAX_ZOOMED_INTERVALS]
