"""The paths along which confidence limits are sought: the information says how the other coordinates follow.

The deviance on such a path equals the profile's up to third order, and is never below it.
"""

from __future__ import annotations

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray, Mask
from monro.optimisation.constraints import NEAR_BOUND_DISTANCE, StepConstraints, move_correlations
from monro.optimisation.diagnostics import ConvergenceDiagnostics
from monro.optimisation.quadratic import compute_whitening
from monro.optimisation.range_scan import INTERVAL_DEVIANCE

# A coordinate that follows another on its natural scale stops this near its bound, as a fraction of the distance.
_MIN_REMAINDER = 1e-3
# A path is on a ridge if its variance inflation factor exceeds the first of these. That ridge is followed if a
# curvature of 1 on the log scale would take the path off it by more standard errors than the second.
_RIDGE_INFLATION, _RIDGE_DEPARTURE = 2.0, 0.3
# The fraction of its own information that a boundary coordinate keeps when the others follow it.
_MIN_PROFILE_FRACTION = 0.05


@frozen_dataclass(eq=False)
class IntervalPaths:
    """One path from `theta` for each reported parameter."""

    diagnostics: ConvergenceDiagnostics
    theta: Array
    # (paths, coordinates): the change in theta per standard error of the parameter.
    directions: Array
    # The coordinate that stands for each parameter.
    indices: IntArray
    # The logarithms of quantities that trade off linearly, as variances and residual SDs do.
    is_additive: Mask
    # The paths that leave a bound of zero. They go up only, and their distances are linear on the natural scale.
    leaves_bound: Mask
    # The paths along which the observed information is too slight to say how far the limits are.
    is_flat: Mask

    @property
    def constraints(self) -> StepConstraints:
        return self.diagnostics.constraints

    def compute_points(self, paths: IntArray, distances: Array, saturates: bool = False) -> tuple[Array, Array]:
        """Return the points at these signed `distances` in standard errors, and the distances that the others follow.

        With `saturates`, the others stop following a logarithm or logit once that is near its bound.
        """
        coordinates, indices = self.constraints.coordinates, self.indices[paths]
        directions, origins, leaves_bound = self.directions[paths], self.theta[indices], self.leaves_bound[paths]
        own_entries = np.arange(len(paths)), indices
        slopes = directions[own_entries]
        offsets = distances * slopes
        offsets[leaves_bound] = np.log1p(np.maximum(offsets[leaves_bound], 0.0))
        linear_offsets = np.where(self.is_additive[indices], np.expm1(offsets), offsets)
        if saturates:
            is_saturated = coordinates.is_log_or_logit[indices]
            linear_offsets = np.where(is_saturated, -np.sign(offsets) * np.expm1(-np.abs(offsets)), linear_offsets)
        if coordinates.has_correlations:
            # The change in the correlation, over its derivative at the origin.
            slants = np.tanh(offsets * 0.5)
            changes = 2.0 * slants / (1.0 + slants * np.tanh(origins * 0.5))
            linear_offsets = np.where(coordinates.is_correlation[indices], changes, linear_offsets)
        followed = linear_offsets / slopes
        steps = followed[:, None] * directions
        points = self.theta + np.where(self.is_additive, np.log1p(np.maximum(steps, _MIN_REMAINDER - 1)), steps)
        if coordinates.has_correlations:
            moved = move_correlations(self.theta, steps, 1 - _MIN_REMAINDER)
            points = np.where(coordinates.is_correlation, moved, points)
        points[own_entries] = origins + offsets
        return coordinates.clip_parameters(points), followed

    def estimate_departures(self, paths: IntArray, points: Array) -> Array:
        """Return by how many standard errors a curvature of 1 on the log scale would move a follower at `points`."""
        offsets = (points - self.theta) * self.constraints.coordinates.is_bounded
        offsets[np.arange(len(paths)), self.indices[paths]] = 0
        steps = np.where(self.is_additive, np.expm1(offsets), offsets) * self.constraints.root_information
        departures: Array = np.abs(steps * np.minimum(np.abs(offsets), 1.0)).max(axis=1) / 2
        return departures

    def predict_releases(self, paths: IntArray, distances: Array) -> Array:
        """Return (points, coordinates): by how many standard errors each additive coordinate would leave zero.

        The paths keep such a coordinate on its bound, although it could take over what another one gives up.
        """
        constraints, steps = self.constraints, distances[:, None] * self.directions[paths]
        scores = self.diagnostics.curvature.derivatives.score - steps @ constraints.scoring_information
        is_at_zero = self.diagnostics.is_on_boundary & self.is_additive & (constraints.bound_direction < 0)
        return np.where(is_at_zero, np.maximum(scores / constraints.root_information, 0), 0)

    def raise_from_bounds(self, points: Array, releases: Array) -> Array:
        """Return `points` with their `releases`, and with no variance too near zero for one scoring step to raise."""
        constraints = self.constraints
        is_variance = constraints.coordinates.is_variance & ~constraints.is_unidentified
        distances = np.maximum(releases, NEAR_BOUND_DISTANCE * is_variance)
        floors = constraints.theta + np.log(distances / constraints.root_information)
        return constraints.coordinates.clip_parameters(np.maximum(points, floors))

    def find_ridges(self, paths: IntArray, points: Array) -> Mask:
        """Return which `points` are so far along a ridge that its curvature may matter."""
        indices, roots = self.indices[paths], self.constraints.root_information
        is_structural = self.constraints.coordinates.is_log_or_logit & ~self.is_additive
        departures = (is_structural * (points - self.theta) ** 2 * roots / 2).max(axis=1)
        is_ridge: Mask = (self.directions[paths, indices] * roots[indices]) ** 2 > _RIDGE_INFLATION
        is_ridge &= (departures > _RIDGE_DEPARTURE) & ~(self.is_additive | self.constraints.coordinates.is_correlation)[
            indices
        ]
        return is_ridge


def compute_boundary_directions(diagnostics: ConvergenceDiagnostics, theta: Array, indices: IntArray) -> Array:
    """Return the `directions` of the paths on which the logarithms `indices` leave zero, from the estimate `theta`.

    The score there is not zero, so a unit of distance is shortened until the root of the deviance is nominal at 1.96.
    """
    constraints, is_free = diagnostics.constraints, ~diagnostics.is_on_boundary
    information, directions = constraints.scoring_information, np.eye(len(theta))[indices]
    basis, _ = compute_whitening(information[is_free][:, is_free])
    directions[:, is_free] = -information[indices][:, is_free] @ basis @ basis.T
    min_information = _MIN_PROFILE_FRACTION * constraints.root_information[indices] ** 2
    directions /= np.sqrt(np.maximum(((directions @ information) * directions).sum(axis=1), min_information))[:, None]
    scores = np.maximum(-directions @ diagnostics.curvature.derivatives.score, 0) / INTERVAL_DEVIANCE**0.5
    directions *= (np.hypot(1, scores) - scores)[:, None]
    directions[np.arange(len(indices)), indices] *= np.exp(constraints.theta - theta)[indices]
    return directions
