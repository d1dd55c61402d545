"""Bounds, damping and the trust region around one iterate.

On a log or logit scale, the root of a coordinate's information is its distance from its bound in standard errors.
Steps in a log variance or a correlation are linear in the variance or correlation itself, where the log-likelihood is
nearer to quadratic; so a step of -1 takes a variance to zero.
"""

from __future__ import annotations

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, Mask
from monro.optimisation.coordinates import Coordinates
from monro.optimisation.quadratic import TINY_INFORMATION, solve_bounded_newton

# Distances from a bound, in standard errors: a coordinate within the first counts as being there, and no step takes it
# within the second, where its score would be lost in noise.
NEAR_BOUND_DISTANCE, MIN_BOUND_DISTANCE = 0.2, 0.02
# A larger score towards a bound, in standard errors, is not noise. The second distance shrinks in proportion, so that
# the decrease in deviance that remains at it is negligible.
_MAX_NOISY_SCORE = 2.5
# Less information than these is none: a standard error of 1e8 on a log or logit scale, or of 1e4 times a real value.
_MIN_BOUNDED_INFORMATION, _MIN_RELATIVE_INFORMATION = 1e-16, 1e-8
# With a larger standard error, a unitless variance is unidentified rather than near zero.
_MAX_VARIANCE_ERROR = 2.0
# A change in a logarithm over which the trend in its information shows the direction of its bound.
_BOUND_DIRECTION_BASELINE = 0.4
# In one step a unitless variance v grows by at most 1 + this * v, so it cannot jump to values that no population has.
_MAX_RELATIVE_VARIANCE_GROWTH = 0.2
# Information added to a unitless variance on its own scale.
_VARIANCE_DAMPING = 0.5
# The largest fractions of the distance to its bound that a variance and a correlation cover in one step.
_MAX_VARIANCE_FRACTION, _MAX_CORRELATION_FRACTION = 0.95, 0.7
# Where a boundary estimate is placed, in standard errors from the bound, and the longest move to there.
_FINAL_BOUND_DISTANCE, _MAX_FINAL_MOVE = 0.004, 4.0
# Without noise it is placed no further away than leaves this decrease in deviance.
_FINAL_BOUND_DEVIANCE = 5e-4


@frozen_dataclass(eq=False)
class StepConstraints:
    """What the scoring information at `theta` says about each coordinate. Arrays have an element per coordinate."""

    coordinates: Coordinates
    theta: Array
    scoring_information: Array
    root_information: Array
    # Under this a coordinate has no information.
    min_information: Array
    # Under this root information a unitless variance is unidentified; 0 for other coordinates.
    min_identified_root: Array
    is_unidentified: Mask
    is_near_bound: Mask
    # -1 or 1 towards the nearer bound; 0 if there is none, or it is not known yet.
    bound_direction: Array
    # Where `bound_direction` was last estimated, and the root information there.
    baseline_theta: Array
    baseline_root_information: Array

    def compute_damping(self, strength: float) -> Array:
        """Return a diagonal matrix to add to the information, with `strength` for each logarithm and logit."""
        coordinates = self.coordinates
        # Light damping would outweigh the information of a coordinate that is approaching its bound.
        is_damped = ~self.is_near_bound | (strength > NEAR_BOUND_DISTANCE)
        damping = strength * (coordinates.is_bounded & ~coordinates.is_variance & is_damped)
        damping += _VARIANCE_DAMPING * coordinates.is_unitless_variance * np.exp(2 * np.minimum(self.theta, 0))
        return np.diag(damping + self.min_information)

    def solve_trust_region_step(
        self, information: Array, score: Array, radius: float | Array, inverse: Array | None = None
    ) -> Array:
        """Return the Newton step that changes no logarithm or logit (of an SD, for a variance) by over `radius`."""
        coordinates, is_variance, direction = self.coordinates, self.coordinates.is_variance, self.bound_direction
        max_step = radius * coordinates.step_factors * coordinates.compute_step_scales(self.theta)
        outward_scores = score * direction * coordinates.is_log_or_logit / self.root_information
        min_distances = MIN_BOUND_DISTANCE / np.maximum(outward_scores / _MAX_NOISY_SCORE, 1.0)
        max_outward = np.log(np.maximum(self.root_information, self.min_identified_root) / min_distances)
        # A variance that is far within MIN_BOUND_DISTANCE must move back.
        max_outward = np.maximum(max_outward, np.where(is_variance & (max_outward < -1.0), max_step * -0.5, 0.0))
        max_outward = np.minimum(max_outward, max_step)
        lower = -np.where(direction < 0.0, max_outward, max_step)
        upper = np.where(direction > 0.0, max_outward, max_step)
        # Rounding alone could take a coordinate that has no derivative across a jump.
        is_fixed = coordinates.is_discontinuous & (self.scoring_information.diagonal() == 0.0)
        lower[is_fixed] = upper[is_fixed] = 0.0
        lower[is_variance], upper[is_variance] = np.expm1(lower[is_variance]), np.expm1(upper[is_variance])
        is_unitless = coordinates.is_unitless_variance
        max_growth = max_step[is_unitless] * 0.5 * (_MAX_RELATIVE_VARIANCE_GROWTH + np.exp(-self.theta[is_unitless]))
        upper[is_unitless] = np.minimum(upper[is_unitless], max_growth)
        return solve_bounded_newton(information, score, lower, upper, inverse)[0]

    def solve_full_step(self, information: Array, score: Array, inverse: Array) -> tuple[Array, Mask]:
        """Return the Newton step with no trust region, and the coordinates that it takes to their bounds."""
        lower = np.where((self.is_near_bound | self.is_unidentified) & (self.bound_direction < 0.0), -1.0, -np.inf)
        upper = np.where(self.is_near_bound & (self.bound_direction > 0.0), 1.0, np.inf)
        step, is_active = solve_bounded_newton(information, score, lower, upper, inverse)
        return step, is_active & ~self.is_unidentified

    def apply_step(self, step: Array) -> Array:
        """Return the theta that `step` leads to."""
        is_variance, is_correlation = self.coordinates.is_variance, self.coordinates.is_correlation
        change = step.copy()
        change[is_variance] = np.log1p(np.maximum(step[is_variance], -_MAX_VARIANCE_FRACTION))
        if self.coordinates.has_correlations:
            logits = self.theta[is_correlation]
            change[is_correlation] = move_correlations(logits, step[is_correlation], _MAX_CORRELATION_FRACTION) - logits
        return self.coordinates.clip_parameters(self.theta + change)

    def move_to_bounds(self, exact_score: Array | None = None) -> Array:
        """Return theta with every coordinate too near its bound for the likelihood to tell, or for a usable score."""
        moves = np.clip(np.log(self.root_information / _FINAL_BOUND_DISTANCE), 0, _MAX_FINAL_MOVE)
        if exact_score is not None:
            ratios = np.maximum(2 * self.bound_direction * exact_score / _FINAL_BOUND_DEVIANCE, 1)
            moves = np.maximum(moves, np.log(ratios))
        return self.coordinates.clip_parameters(self.theta + self.bound_direction * moves)


def move_correlations(logits: Array, steps: Array, max_fraction: float) -> Array:
    """Return `logits` after `steps` that are linear in the correlations, up to `max_fraction` of the way to ±1."""
    correlations = np.tanh(logits * 0.5)
    above, below = 1.0 - correlations, 1.0 + correlations
    changes = np.minimum(np.maximum(steps * (0.5 * above * below), -max_fraction * below), max_fraction * above)
    moved: Array = np.log((below + changes) / (above - changes))
    return moved


def compute_constraints(
    coordinates: Coordinates, theta: Array, scoring_information: Array, previous: StepConstraints | None = None
) -> StepConstraints:
    """Return the constraints at `theta`. Those of the `previous` iterate show where each logarithm's bound is."""
    root_information = np.sqrt(np.maximum(scoring_information.diagonal(), TINY_INFORMATION))
    if previous is None:
        to_bound = coordinates.finite_bound_direction
        # A logarithm that an earlier stage has taken down to where it has no effect was on its way to zero.
        has_vanished = (root_information < NEAR_BOUND_DISTANCE) & coordinates.is_log
        has_vanished &= (theta - coordinates.initial_theta) * to_bound > _BOUND_DIRECTION_BASELINE
        direction = np.where(coordinates.is_variance | has_vanished, to_bound, 0.0)
        baseline_theta, baseline_root = theta, root_information
    else:
        direction, baseline_theta = previous.bound_direction, previous.baseline_theta
        baseline_root = previous.baseline_root_information
    direction = np.where(coordinates.has_two_bounds, np.sign(theta), direction)
    # A positive parameter may tend to 0 or to infinity. Its bound is where it loses information.
    if np.count_nonzero(has_moved := coordinates.is_log & (np.abs(theta - baseline_theta) > _BOUND_DIRECTION_BASELINE)):
        trend = (theta - baseline_theta) * (root_information - baseline_root)
        direction = np.where(has_moved, -np.sign(trend), direction)
        baseline_theta = np.where(has_moved, theta, baseline_theta)
        baseline_root = np.where(has_moved, root_information, baseline_root)

    magnitudes = np.maximum(np.abs(theta), coordinates.magnitudes)
    min_identified_root = np.minimum(np.exp(np.minimum(theta, 0)) / _MAX_VARIANCE_ERROR, NEAR_BOUND_DISTANCE)
    min_identified_root *= coordinates.is_unitless_variance
    is_unidentified = root_information < min_identified_root
    return StepConstraints(
        coordinates=coordinates,
        theta=theta,
        scoring_information=scoring_information,
        root_information=root_information,
        min_information=np.where(
            coordinates.is_bounded, _MIN_BOUNDED_INFORMATION, _MIN_RELATIVE_INFORMATION / magnitudes**2
        ),
        min_identified_root=min_identified_root,
        is_unidentified=is_unidentified,
        is_near_bound=coordinates.is_bounded & (root_information < NEAR_BOUND_DISTANCE) & ~is_unidentified,
        bound_direction=direction,
        baseline_theta=baseline_theta,
        baseline_root_information=baseline_root,
    )
