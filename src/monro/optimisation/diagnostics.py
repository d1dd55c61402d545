"""The convergence check: what one evaluation says about the distance to the maximum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from monro.approximation import Arrival, Schedule, Verdict, judge
from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray, Mask
from monro.optimisation.constraints import StepConstraints
from monro.optimisation.curvature import NoisyDerivatives, RegularisedInformation, regularise_information
from monro.optimisation.objective import Evaluation
from monro.optimisation.options import Tolerances
from monro.optimisation.quadratic import invert_information

# An inseparable coordinate has no standard error, so this factor on its scale leaves it to the test of the deviance.
_INSEPARABLE_SCALE_FACTOR = 1e3
# With inseparable coordinates, the root of the noise in the deviance decrease counts as this many step errors.
_DECREASE_NOISE_PER_STEP_ERROR = 6.0
# The fraction of its marginal information that a boundary coordinate keeps when the others follow it.
_MIN_PROFILE_FRACTION = 1e-6
# A boundary coordinate with a larger standard error, on its log or logit scale, no longer affects the others.
_DECOUPLED_SCALE = 30.0
# Monte Carlo errors by which a step must exceed `Tolerances.quadratic_step` to count as long.
_LONG_STEP_ERROR_COUNT = 1.5
# The relative error of a Newton step, per unit of its largest change in a logarithm or logit.
_TRUNCATION_FACTOR = 1.0
# Larger distances (in standard errors) and decreases (in deviance) are extrapolations that are not worth printing.
MAX_PRINTED_VALUE = 1e4


@frozen_dataclass(eq=False)
class ConvergenceDiagnostics:
    """The Newton step from `constraints.theta` to the maximum, and how far it can be trusted."""

    constraints: StepConstraints
    curvature: RegularisedInformation
    step: Array
    # The standard error of `step` from the score's noise, and its whole Monte Carlo covariance.
    step_error: Array
    step_covariance: Array
    # The unit of each coordinate's distance: its standard error, where it has one.
    scale: Array
    # Of the estimate, with the boundary coordinates fixed.
    covariance: Array
    # The same with no coordinate fixed.
    inverse_information: Array
    is_on_boundary: Mask
    inseparable_groups: list[IntArray]
    is_inseparable: Mask
    # The decrease in deviance that `step` predicts, after subtracting the part that noise is expected to add.
    deviance_decrease: float
    deviance_decrease_noise: float
    # Whether the maximum is near enough for boundaries and flat directions here to be those there.
    is_local: bool
    # The largest of |step| and of `step_error`, in units of `scale`.
    distance: float
    distance_error: float
    # The largest Monte Carlo error of a standard error, relative to it.
    standard_error_error: float
    # (replicates,) each one's contribution to the variance of the step, in units of the standard errors.
    replicate_variances: Array
    # Whether a logarithm or logit has further to go than the log-likelihood is quadratic.
    has_long_step: bool
    # Whether a coordinate is headed for its boundary, and still affects the others.
    is_approaching_boundary: bool
    # Why a small distance would not prove arrival; empty if it would.
    failure_reason: str


def diagnose_convergence(
    evaluation: Evaluation, constraints: StepConstraints, tolerances: Tolerances
) -> ConvergenceDiagnostics:
    """Analyse an `evaluation` of the order "information" at `constraints.theta`."""
    curvature = regularise_information(_get_noisy_derivatives(evaluation), constraints, tolerances)
    derivatives = curvature.derivatives
    score, information, mc_error = derivatives.score, derivatives.information, evaluation.mc_error
    covariance = inverse = invert_information(information)
    step, is_on_boundary = constraints.solve_full_step(information, score, inverse)
    if np.count_nonzero(is_on_boundary):
        covariance = invert_information(information, ~is_on_boundary)
    standard_errors, step_error, step_deviations = _propagate_score_noise(
        derivatives, covariance, is_on_boundary, constraints
    )

    decrease_noise = float(np.vdot(derivatives.score_deviations @ covariance, derivatives.score_deviations))
    decrease = max(float(step @ (2.0 * score - information @ step)) - decrease_noise, 0.0)
    is_local = decrease < tolerances.local_decrease and not curvature.is_saddle
    groups = curvature.find_inseparable_groups(covariance, tolerances)
    is_inseparable = np.zeros(len(step), bool)
    for group in groups:
        is_inseparable[group] = True
    scale = standard_errors * np.where(is_inseparable & is_local, _INSEPARABLE_SCALE_FACTOR, 1.0)
    distance_error = float((step_error / scale).max(initial=0))
    if groups:
        distance_error = max(distance_error, decrease_noise**0.5 / _DECREASE_NOISE_PER_STEP_ERROR)

    is_identified = ~(is_on_boundary | is_inseparable)
    max_short_step = tolerances.quadratic_step * scale + _LONG_STEP_ERROR_COUNT * step_error
    offset = mc_error.information_offset if mc_error else 0.0
    is_long = np.abs(step + offset) > np.maximum(tolerances.quadratic_step, max_short_step)
    step_covariance, variance_error, min_draws = step_deviations.T @ step_deviations, 0.0, math.inf
    if mc_error:
        is_reported, min_draws = is_identified & ~constraints.is_near_bound, mc_error.effective_sample_sizes.min()
        variance_deviations = ((covariance @ derivatives.information_deviations) * covariance).sum(axis=2)
        variance_errors = np.linalg.norm(variance_deviations, axis=0)[is_reported] / covariance.diagonal()[is_reported]
        variance_error = float(variance_errors.max(initial=0))
        # The noise of the information, and its change over the step, matter where the score has almost no noise.
        step_changes = derivatives.information_deviations @ (step * is_identified) @ covariance
        max_log_step = np.abs(step)[constraints.coordinates.is_bounded & is_reported].max(initial=0)
        truncation_errors = _TRUNCATION_FACTOR * max_log_step * step * is_reported
        step_covariance += step_changes.T @ step_changes + np.diag(truncation_errors**2)
    return ConvergenceDiagnostics(
        constraints=constraints,
        curvature=curvature,
        step=step,
        step_error=step_error,
        step_covariance=step_covariance,
        scale=scale,
        covariance=covariance,
        inverse_information=inverse,
        is_on_boundary=is_on_boundary,
        inseparable_groups=groups,
        is_inseparable=is_inseparable,
        deviance_decrease=decrease,
        deviance_decrease_noise=decrease_noise,
        is_local=is_local,
        distance=float((np.abs(step) / scale).max(initial=0)),
        distance_error=distance_error,
        standard_error_error=variance_error / 2,
        replicate_variances=((step_deviations / standard_errors) ** 2).sum(axis=1),
        has_long_step=bool((constraints.coordinates.is_bounded & is_identified & is_long).any()),
        is_approaching_boundary=bool((curvature.is_coupled & is_on_boundary & (scale < _DECOUPLED_SCALE)).any()),
        failure_reason=_find_failure_reason(curvature, min_draws, decrease, decrease_noise * bool(groups), tolerances),
    )


def assess_convergence(
    diagnostics: ConvergenceDiagnostics,
    tolerances: Tolerances,
    schedule: Schedule | None = None,
    gains: Sequence[float] | None = None,
) -> Arrival:
    """Return the verdict, with distances in standard errors.

    The `schedule` and the `gains` used only explain a failure: give them if they alone moved the estimate.
    """
    arrival = judge(
        diagnostics.step / diagnostics.scale,
        diagnostics.step_error / diagnostics.scale,
        np.ones(len(diagnostics.scale)),
        tolerance=tolerances.distance,
        names=diagnostics.constraints.coordinates.names,
        schedule=schedule,
        gains=gains,
    )
    if arrival.arrived and (reason := diagnostics.failure_reason):
        return replace(arrival, verdict=Verdict.STILL_MOVING, explanation=f"The steps are small, but {reason}.")
    return arrival


def _get_noisy_derivatives(evaluation: Evaluation) -> NoisyDerivatives:
    derivatives, mc_error = evaluation.derivatives, evaluation.mc_error
    assert derivatives is not None and derivatives.observed_information is not None
    score, information = derivatives.score, derivatives.observed_information
    if mc_error is None:
        return NoisyDerivatives(score, np.zeros((0, *score.shape)), information, np.zeros((0, *information.shape)))
    assert mc_error.score_deviations is not None and mc_error.information_deviations is not None
    return NoisyDerivatives(score, mc_error.score_deviations, information, mc_error.information_deviations)


def _propagate_score_noise(
    derivatives: NoisyDerivatives, covariance: Array, is_on_boundary: Mask, constraints: StepConstraints
) -> tuple[Array, Array, Array]:
    """Return the standard errors, the step's Monte Carlo errors, and each replicate's deviation of the step.

    A boundary coordinate is judged by its profile score, with the other coordinates free to follow it. Its noise does
    not count as far as that score still takes it to the bound.
    """
    information, variances, step_per_score = derivatives.information, covariance.diagonal().copy(), covariance.copy()
    bound_indices = is_on_boundary.nonzero()[0].tolist()
    for index in bound_indices:
        direction = -information[index] @ covariance
        direction[index] = 1.0
        min_information = _MIN_PROFILE_FRACTION * constraints.root_information[index] ** 2
        variances[index] = 1 / np.maximum(direction @ information @ direction, min_information)
        step_per_score[index] = direction * variances[index]
    deviations = derivatives.score_deviations @ step_per_score.T
    step_error = np.sqrt((deviations * deviations).sum(axis=0))
    for index in bound_indices:
        overshoot = max(abs(step_per_score[index] @ derivatives.score) - 1, 0)
        step_error[index] = max(step_error[index] - overshoot / 2, 0)
        deviations[:, index] *= step_error[index] != 0
    standard_errors = np.where(variances == 0.0, 1.0, np.sqrt(variances))
    return standard_errors, step_error, deviations


def _find_failure_reason(
    curvature: RegularisedInformation, min_draws: float, decrease: float, flat_noise: float, tolerances: Tolerances
) -> str:
    if curvature.is_saddle:
        return "the log-likelihood has positive curvature in some direction, so this is not a maximum"
    if min_draws < tolerances.min_effective_draws:
        return (
            f"one subject's effective sample size, {min_draws:.0f}, is below the minimum "
            f"{tolerances.min_effective_draws:.0f}"
        )
    if flat_noise > tolerances.deviance_decrease:
        return "the score along a flat direction is too noisy to rule out a better fit"
    if decrease > tolerances.deviance_decrease:
        amount = f"about {decrease:.2g}" if decrease < MAX_PRINTED_VALUE else f"more than {MAX_PRINTED_VALUE:,.0f}"
        return f"the -2LL can still decrease by {amount}"
    if curvature.ridge_decrease > tolerances.local_decrease:
        return "the -2LL still decreases along a curved ridge, as it does for a covariate that is not centred"
    return ""
