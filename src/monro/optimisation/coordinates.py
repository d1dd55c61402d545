"""What the optimiser knows about each coordinate of the parameter vector theta."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from monro.optimisation.arrays import Array, Mask


class CoordinateKind(Enum):
    """The scale of a coordinate. Every real value is valid, so each bound of a parameter is at infinity."""

    REAL = auto()
    LOG = auto()
    # Minus the logarithm of the distance to an upper bound.
    NEGATED_LOG = auto()
    LOGIT = auto()
    # The log variance of a quantity that has the data's units.
    LOG_VARIANCE = auto()
    # The log variance of a logarithm or logit. It has no units, so a variance of 1 is known to be large.
    UNITLESS_LOG_VARIANCE = auto()
    # Twice the inverse hyperbolic tangent of a (partial) correlation.
    CORRELATION = auto()


# These keep the arithmetic finite, values off their bounds and covariance matrices invertible.
_MAX_MAGNITUDES = {
    CoordinateKind.REAL: 1e100,
    CoordinateKind.LOG: 250.0,
    CoordinateKind.NEGATED_LOG: 250.0,
    CoordinateKind.LOGIT: 25.0,
    CoordinateKind.LOG_VARIANCE: 250.0,
    CoordinateKind.UNITLESS_LOG_VARIANCE: 250.0,
    CoordinateKind.CORRELATION: 12.0,
}


class Coordinates:
    """The names and kinds of theta's coordinates.

    `initial_theta` gives REAL coordinates their order of magnitude, or `default_magnitude` does if they start at 0.
    The log-likelihood may jump or have kinks in the coordinates that are `discontinuous`, so its derivatives there
    prove nothing.
    """

    def __init__(
        self,
        names: Sequence[str],
        kinds: Sequence[CoordinateKind],
        initial_theta: Array,
        discontinuous: Sequence[int] = (),
        default_magnitude: float = 1.0,
    ) -> None:
        self.names, self.initial_theta = tuple(names), initial_theta
        self.is_discontinuous = np.array([index in discontinuous for index in range(len(kinds))], bool)
        is_zero, absolute = initial_theta == 0.0, np.abs(initial_theta)
        self.magnitudes: Array = np.where(is_zero, default_magnitude, absolute)
        self._min_step_scales = np.where(is_zero, np.inf, absolute)
        is_kind = np.array([[kind is other for kind in kinds] for other in CoordinateKind], bool)
        is_real, is_log, is_negated_log, is_logit, is_scaled_variance, is_unitless_variance, is_correlation = is_kind
        self.is_bounded: Mask = ~is_real
        self.is_log: Mask = is_log | is_negated_log
        self.is_log_or_logit: Mask = self.is_log | is_logit
        # For a logarithm: -1 or 1 towards its finite bound.
        self.finite_bound_direction: Array = np.where(is_negated_log, 1.0, -1.0)
        self.has_two_bounds: Mask = is_logit | is_correlation
        self.is_variance: Mask = is_scaled_variance | is_unitless_variance
        self.is_unitless_variance: Mask = is_unitless_variance
        self.is_correlation: Mask = is_correlation
        self.has_correlations = CoordinateKind.CORRELATION in kinds
        # The longest step at a trust radius of 1, in units of `compute_step_scales`.
        self.step_factors: Array = np.where(is_real | self.is_variance, 2.0, 1.0)
        self._max_values = np.array([_MAX_MAGNITUDES[kind] for kind in kinds], float)
        self._min_values = -self._max_values

    def clip_parameters(self, theta: Array) -> Array:
        """Return `theta` within the range where the arithmetic is finite. It may have leading axes."""
        clipped: Array = np.minimum(np.maximum(theta, self._min_values), self._max_values)
        return clipped

    def compute_step_scales(self, theta: Array) -> Array:
        """Return the length of a large step: 1 for a bounded coordinate, else its magnitude (inf if it starts at 0)."""
        return np.where(self.is_bounded, 1.0, np.maximum(np.abs(theta), self._min_step_scales))
