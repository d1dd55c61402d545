"""The thresholds on which the optimiser decides, with their units. The tests are in tests/optimisation.

The deviance is -2 log-likelihood, SE is the statistical standard error, and an error is a Monte Carlo standard error.
"""

from __future__ import annotations

from monro.approximation import Schedule
from monro.frozen import frozen_dataclass


@frozen_dataclass
class StepOptions:
    """How a step is taken, and when it is rejected. See test_trust_region.py."""

    # Multiplies the step. None is a full step.
    gain: Schedule | None = None

    # The trust radius, as the largest change in a logarithm or logit.
    max_radius: float = 1.0
    min_radius: float = 0.02
    # Factors on the radius after an accepted and a rejected step.
    radius_growth: float = 1.5
    radius_shrinkage: float = 0.5

    # A step is rejected if the deviance exceeds the lowest so far by this margin plus this many errors of each.
    rejection_margin: float = 0.5
    rejection_error_count: float = 2.5
    # The fraction of a rejected step that is tried next.
    backtrack_fraction: float = 1 / 3
    # After more consecutive rejections than this, an excess under `stale_margin` (in deviance, plus as many errors) is
    # more likely an outlier in the earlier measurement than a fault of the step, and the reference is dropped.
    max_rejections: int = 2
    stale_margin: float = 10.0

    # Information added to logarithms and logits, in 1 / SE². Where the data give less, the step stays short.
    scoring_damping: float = 0.5
    newton_damping: float = 0.1
    # A flat ridge curves, so a step along it that gains less than `ridge_decrease` (in deviance) would only take the
    # other coordinates off their maximum. It gets `ridge_damping`.
    ridge_damping: float = 1.0
    ridge_decrease: float = 0.25
    # The lowest ratio of observed to scoring information that a Newton step uses.
    min_information_ratio: float = 0.1

    # The radii of the correction after arrival: a long one could only follow a flat ridge, or go to a boundary.
    final_radius: float = 0.15
    final_boundary_radius: float = 3.0


@frozen_dataclass
class Tolerances:
    """When an estimate has arrived, and what counts as flat. See test_convergence.py."""

    # Arrival needs |Newton step| + 2 errors under this, in SEs, for every coordinate.
    distance: float = 0.25
    # It also limits the remaining decrease in deviance: on a narrow ridge, each coordinate alone can look near.
    deviance_decrease: float = 0.3
    # With fewer effective draws, a unit's estimate of its own noise is unreliable.
    min_effective_draws: float = 20.0
    # With a larger remaining decrease in deviance, the curvature here says nothing about boundaries at the maximum.
    local_decrease: float = 2.0
    # The log-likelihood is not quadratic over a longer step in a logarithm or logit (both absolute and in SEs).
    quadratic_step: float = 0.04

    # Ratios of observed to scoring information along a direction, at which it is flat, slight, and negative.
    flat_ratio: float = 0.02
    slight_ratio: float = 0.3
    negative_ratio: float = -0.1
    # A larger ratio comes from the side of a curved ridge, and says nothing about the curvature along it.
    steep_ratio: float = 20.0
    # A coordinate is inseparable if flat directions give it more than this fraction of its variance.
    flat_variance_fraction: float = 0.25


DEFAULT_STEP_OPTIONS, DEFAULT_TOLERANCES = StepOptions(), Tolerances()


@frozen_dataclass
class ScoringOptions:
    """When Fisher scoring hands over to Newton refinement. See test_stages.py."""

    step: StepOptions = DEFAULT_STEP_OPTIONS
    max_iterations: int = 40
    # Stop when a full step predicts a smaller decrease in deviance.
    target_decrease: float = 0.3
    # Noise dominates after this many reversals of direction, once the predicted decrease in deviance is under
    # `noise_decrease` per coordinate. The stage then ends at the mean of `averaged_count` iterates.
    noise_reversals: int = 3
    noise_decrease: float = 4.0
    averaged_count: int = 4


@frozen_dataclass
class ReplicateBudget:
    """Limits on the mean number of replicates per unit."""

    # In one iteration, for the precision of the Newton step and of the SEs.
    for_step: float
    for_standard_errors: float
    # Summed over the iterations.
    total: float


_NO_REPLICATES = ReplicateBudget(0, 0, 0)


@frozen_dataclass
class RefinementOptions:
    """How precisely Newton refinement measures the maximum. See test_stages.py."""

    budget: ReplicateBudget = _NO_REPLICATES
    # Applies where some parameters are unidentified.
    unidentified_budget: ReplicateBudget = _NO_REPLICATES
    # Whether draws cost so much that one flat direction, in any iteration, selects `unidentified_budget`.
    has_expensive_draws: bool = False
    # Whether the observed information costs many scores, so that quasi-Newton steps follow each Newton step.
    has_expensive_information: bool = False

    step: StepOptions = DEFAULT_STEP_OPTIONS
    tolerances: Tolerances = DEFAULT_TOLERANCES
    max_iterations: int = 30
    # At a point that must not move, further iterations only add draws.
    max_frozen_iterations: int = 6

    # The errors to aim for: in the step, in SEs; and in an SE, relative to it.
    step_error: float = 0.055
    standard_error_error: float = 0.03
    # With unidentified parameters, the step need only be precise enough to show arrival.
    unidentified_step_error: float = 0.075
    # With a larger remaining decrease in deviance, more draws would be wasted.
    far_decrease: float = 4.0
    # Without noise, refinement goes on after arrival until the remaining decrease in deviance is under this, so that
    # the standard errors are those at the maximum; but for at most this many evaluations, as a kink stops progress.
    deterministic_decrease: float = 1e-3
    max_near_evaluations: int = 4
