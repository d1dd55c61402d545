"""Sample-size control for Newton refinement: is an evaluation precise enough, and how large should the next be?"""

from __future__ import annotations

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array
from monro.optimisation.diagnostics import ConvergenceDiagnostics
from monro.optimisation.objective import MonteCarloError, NoiseReduction
from monro.optimisation.options import RefinementOptions, ReplicateBudget

# A sample that has this fraction of its budget is not worth repeating at the full budget.
FULL_BUDGET_FRACTION = 0.7
# The sample grows by this factor more than the estimated noise calls for, and by at most the second factor.
_SAFETY_FACTOR, _MAX_GROWTH = 1.4, 8.0
# From this many replicates per unit, an overshoot costs more than a further iteration, so the limit is the second.
_LARGE_REPLICATE_COUNT, _MAX_LARGE_GROWTH = 16, 3.0
# Where a unit's effective draws are under this fraction of its draws, the noise has a long tail, and its estimate is
# too low by about the second factor.
_MIN_EFFICIENCY, _LONG_TAIL_FACTOR = 0.15, 1.7
# The same holds if units that have under the first of these fractions cause over the second of the step's variance.
_REGULAR_EFFICIENCY, _MAX_IRREGULAR_FRACTION = 0.55, 0.25
# An unresolved curvature counts as this many times the target error of a standard error.
_UNRESOLVED_CURVATURE_FACTOR = 2.0
# Further from the maximum than this, in standard errors, the standard errors will change anyway.
_MAX_DISTANCE_FOR_STANDARD_ERRORS = 0.6
# Monte Carlo errors by which a distance must exceed the tolerance to be far.
_FAR_ERROR_COUNT = 3.0
# This many replicates per unit predict the noise at the full budget. If that exceeds the tolerance of the distance by
# the second factor, no affordable sample can show arrival.
_PREDICTIVE_REPLICATE_COUNT, _MAX_ATTAINABLE_ERROR_RATIO = 64, 2.0
# Limits on how far reused draws may offset the point that the information belongs to: as a fraction of a long step;
# in standard errors; and in standard errors times their relative error, since the information moves the score.
_MAX_OFFSET_FRACTION, _MAX_OFFSET_DISTANCE, _MAX_OFFSET_ERROR = 0.75, 0.15, 0.01


@frozen_dataclass
class SampleHistory:
    """What the iterations of one refinement have used and seen."""

    replicates_per_unit: float = 0.0
    has_seen_flat_direction: bool = False
    # Of a deterministic objective: the evaluations that were not far from the maximum.
    near_count: int = 0


@frozen_dataclass
class SamplePlan:
    """The decision after one evaluation."""

    history: SampleHistory
    noise_reduction: NoiseReduction | None
    # Whether the errors are on target, or as small as the budget allows.
    is_precise: bool
    is_far: bool
    is_unidentified: bool
    is_budget_exhausted: bool
    # Whether even the full budget would leave too much noise to show arrival.
    is_noise_limited: bool = False


def choose_sample_size(
    diagnostics: ConvergenceDiagnostics,
    mc_error: MonteCarloError | None,
    history: SampleHistory,
    options: RefinementOptions,
) -> SamplePlan:
    """Plan the next evaluation. The sample grows only when noise is what prevents a verdict."""
    tolerance, curvature, error = options.tolerances.distance, diagnostics.curvature, diagnostics.distance_error
    is_far = (
        diagnostics.distance > tolerance + _FAR_ERROR_COUNT * error
        or diagnostics.deviance_decrease > options.far_decrease
    )
    if mc_error is None:
        return _plan_deterministic_evaluation(diagnostics, history, is_far, options)

    counts = mc_error.replicate_counts
    mean_count = float(counts.mean())
    history = SampleHistory(
        history.replicates_per_unit + mean_count - mc_error.reused_replicates,
        history.has_seen_flat_direction or bool(diagnostics.inseparable_groups),
    )
    is_unidentified = curvature.is_rank_deficient or (history.has_seen_flat_direction and options.has_expensive_draws)
    budget = options.unidentified_budget if is_unidentified else options.budget

    unit_variances = np.add.reduceat(diagnostics.replicate_variances, np.cumsum(counts) - counts)
    standard_error_excess = _compute_standard_error_excess(diagnostics, mc_error, unit_variances, options)
    can_refine_errors = standard_error_excess > 1 and mean_count < FULL_BUDGET_FRACTION * budget.for_standard_errors
    is_step_precise = error < options.step_error or mean_count > FULL_BUDGET_FRACTION * budget.for_step
    attainable_error = error * (mean_count / max(options.budget.for_step, mean_count)) ** 0.5
    is_noise_limited = mean_count >= _PREDICTIVE_REPLICATE_COUNT
    is_noise_limited &= attainable_error > _MAX_ATTAINABLE_ERROR_RATIO * tolerance

    target_error = options.unidentified_step_error if is_unidentified else options.step_error
    if is_far:
        distance = max(diagnostics.distance, diagnostics.deviance_decrease**0.5 / 2)
        target_error = max(target_error, (distance - tolerance) / _FAR_ERROR_COUNT)
    refined_excess = standard_error_excess if can_refine_errors else 0.0
    growth = _compute_growth(diagnostics, error / target_error, refined_excess, mean_count, budget)
    is_regular = not (is_far or is_unidentified or diagnostics.inseparable_groups or diagnostics.failure_reason)
    max_offsets = _compute_max_offsets(diagnostics, options) if is_regular else None
    return SamplePlan(
        history=history,
        noise_reduction=NoiseReduction(
            1.0 if is_noise_limited else growth, unit_variances, budget.for_step, not is_far, max_offsets
        ),
        is_precise=is_unidentified or (is_step_precise and not can_refine_errors),
        is_far=is_far,
        is_unidentified=is_unidentified,
        is_budget_exhausted=history.replicates_per_unit > budget.total or is_noise_limited,
        is_noise_limited=is_noise_limited,
    )


def _plan_deterministic_evaluation(
    diagnostics: ConvergenceDiagnostics, history: SampleHistory, is_far: bool, options: RefinementOptions
) -> SamplePlan:
    history, curvature = SampleHistory(near_count=history.near_count + (not is_far)), diagnostics.curvature
    # Only the final correction takes a coordinate all the way to its bound.
    at_bounds = 2 * float((diagnostics.step * curvature.derivatives.score)[diagnostics.is_on_boundary].sum())
    is_precise = diagnostics.deviance_decrease - at_bounds < options.deterministic_decrease
    is_precise |= history.near_count >= options.max_near_evaluations
    return SamplePlan(history, None, is_precise, is_far, curvature.is_rank_deficient, False)


def _compute_standard_error_excess(
    diagnostics: ConvergenceDiagnostics, mc_error: MonteCarloError, unit_variances: Array, options: RefinementOptions
) -> float:
    """Return the Monte Carlo error of the standard errors, as a multiple of its target."""
    efficiencies = mc_error.effective_sample_sizes / (mc_error.replicate_counts * mc_error.draws_per_replicate)
    irregular_variance = unit_variances @ (efficiencies < _REGULAR_EFFICIENCY)
    has_long_tail = efficiencies.min() < _MIN_EFFICIENCY
    has_long_tail |= irregular_variance > _MAX_IRREGULAR_FRACTION * unit_variances.sum()
    return max(
        diagnostics.standard_error_error * (_LONG_TAIL_FACTOR if has_long_tail else 1) / options.standard_error_error,
        _UNRESOLVED_CURVATURE_FACTOR * diagnostics.curvature.needs_more_draws,
    )


def _compute_growth(
    diagnostics: ConvergenceDiagnostics,
    step_excess: float,
    standard_error_excess: float,
    mean_count: float,
    budget: ReplicateBudget,
) -> float:
    """Return the factor on `mean_count` that removes both excesses, which are errors as multiples of their targets."""
    # A small sample can overstate the noise, so a sample that exceeds the standard errors' budget may shrink again.
    min_growth = 1.0 if diagnostics.inseparable_groups else min(budget.for_standard_errors / mean_count, 1.0)
    growth = max(min(_SAFETY_FACTOR * step_excess**2, budget.for_step / mean_count), min_growth)
    if diagnostics.distance < _MAX_DISTANCE_FOR_STANDARD_ERRORS:
        growth = max(growth, min(_SAFETY_FACTOR * standard_error_excess**2, budget.for_standard_errors / mean_count))
    return min(growth, _MAX_GROWTH if mean_count < _LARGE_REPLICATE_COUNT else _MAX_LARGE_GROWTH)


def _compute_max_offsets(diagnostics: ConvergenceDiagnostics, options: RefinementOptions) -> Array:
    scale, quadratic_step = diagnostics.scale, options.tolerances.quadratic_step
    long_steps = np.maximum(quadratic_step, quadratic_step * scale + diagnostics.step_error)
    # A coordinate on its bound has no standard error to measure the step by.
    long_steps[diagnostics.is_on_boundary] = quadratic_step
    limits = np.where(diagnostics.constraints.coordinates.is_bounded, _MAX_OFFSET_FRACTION * long_steps, np.inf)
    max_distance = min(_MAX_OFFSET_DISTANCE, _MAX_OFFSET_ERROR / (diagnostics.standard_error_error + 1e-300))
    return np.minimum(limits, max_distance * scale)
