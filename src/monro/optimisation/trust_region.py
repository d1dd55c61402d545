"""The one trust-region step: evaluate, accept or reject the last move, and propose the next iterate.

A request for scores gives a Fisher scoring step, and one for the observed information a Newton step.
"""

from __future__ import annotations

import math
from dataclasses import field, replace
from typing import Generic

import numpy as np

from monro.approximation import update_estimate
from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array
from monro.optimisation.constraints import StepConstraints, compute_constraints
from monro.optimisation.coordinates import Coordinates
from monro.optimisation.diagnostics import ConvergenceDiagnostics, diagnose_convergence
from monro.optimisation.driver import Failure
from monro.optimisation.objective import Derivatives, Evaluation, Objective, Request, S
from monro.optimisation.options import StepOptions, Tolerances
from monro.optimisation.quadratic import compute_whitening
from monro.optimisation.random_key import RandomKey
from monro.storage.schema import JsonObject


@frozen_dataclass(eq=False)
class TrustRegion:
    """The radius, and the reference against which the next evaluation is accepted or rejected."""

    radius: float = 1.0
    # The last accepted iterate. None accepts any evaluation.
    accepted_theta: Array | None = None
    # The lowest upper confidence limit of the deviance at an accepted iterate.
    deviance_limit: float = math.inf
    rejection_count: int = 0

    def clear_reference(self) -> TrustRegion:
        return TrustRegion(self.radius, rejection_count=self.rejection_count)


@frozen_dataclass(eq=False)
class OptimiserState(Generic[S]):
    """Everything that a step depends on. `theta` is the next iterate to evaluate."""

    theta: Array
    objective_state: S
    trust_region: TrustRegion = field(default_factory=TrustRegion)
    # Those of the last evaluation.
    constraints: StepConstraints | None = None
    # The position in the gain schedule. None is its beginning.
    gain_state: JsonObject | None = None

    def reset_state(self, theta: Array) -> OptimiserState[S]:
        """Return the state for a new stage from `theta`: with no reference deviance, and with the first gain."""
        return OptimiserState(theta, self.objective_state, self.trust_region.clear_reference(), self.constraints)


@frozen_dataclass(eq=False)
class StepInfo:
    """What one step measured at `theta`, and what it did."""

    theta: Array
    evaluation: Evaluation
    # Present for the order "information".
    diagnostics: ConvergenceDiagnostics | None
    # If the move to `theta` was rejected, the iterate that it came from.
    rejected_from: Array | None = None
    gain: float = 0.0
    # The step at a gain of 1, in units of the root scoring information, and the decrease in deviance that it predicts.
    direction: Array | None = None
    predicted_decrease: float = math.nan


def take_step(
    objective: Objective[S],
    state: OptimiserState[S],
    request: Request,
    options: StepOptions,
    tolerances: Tolerances,
    key: RandomKey,
) -> tuple[OptimiserState[S], StepInfo] | Failure:
    """Evaluate `objective` at `state.theta`; then backtrack if the deviance has increased, or else step."""
    result = evaluate_iterate(objective, state, request, options, tolerances, key)
    return result if isinstance(result, Failure) else propose_step(*result, options)


def evaluate_iterate(
    objective: Objective[S],
    state: OptimiserState[S],
    request: Request,
    options: StepOptions,
    tolerances: Tolerances,
    key: RandomKey,
) -> tuple[OptimiserState[S], StepInfo] | Failure:
    """Do the first half of `take_step`. The new state has the same theta, unless that was rejected."""
    evaluation, objective_state = objective.evaluate(state.theta, state.objective_state, request, key)
    derivatives, region, coordinates = evaluation.derivatives, state.trust_region, objective.coordinates
    assert derivatives is not None
    constraints = compute_constraints(coordinates, state.theta, derivatives.scoring_information, state.constraints)
    margin = options.rejection_error_count * evaluation.deviance_error
    # Written so that a NaN deviance is rejected.
    is_accepted = evaluation.deviance - margin <= region.deviance_limit + options.rejection_margin
    rejected_from = None if is_accepted else region.accepted_theta

    is_newton = request.order == "information"
    if (is_newton or rejected_from is None) and not np.isfinite(derivatives.scoring_information).all():
        return describe_overflow("information about", derivatives.scoring_information.diagonal(), coordinates)
    diagnostics = diagnose_convergence(evaluation, constraints, tolerances) if is_newton else None
    theta = state.theta
    if rejected_from is not None:
        theta = update_estimate(rejected_from, theta, options.backtrack_fraction)
        region = _shrink_region(region, evaluation, options)
    elif not np.isfinite(derivatives.score).all():
        return describe_overflow("score of", derivatives.score, coordinates)
    info = StepInfo(state.theta, evaluation, diagnostics, rejected_from)
    return OptimiserState(theta, objective_state, region, constraints, state.gain_state), info


def propose_step(
    state: OptimiserState[S], info: StepInfo, options: StepOptions
) -> tuple[OptimiserState[S], StepInfo] | Failure:
    """Step from the result of `evaluate_iterate`, unless that has backtracked."""
    if info.rejected_from is not None:
        return state, info
    evaluation, diagnostics = info.evaluation, info.diagnostics
    constraints, region = state.constraints, state.trust_region
    assert constraints is not None and evaluation.derivatives is not None
    if diagnostics:
        information, score = _build_newton_model(diagnostics, options)
    else:
        information, score = _build_scoring_model(evaluation.derivatives, constraints, options)
    step = constraints.solve_trust_region_step(information, score, region.radius)
    direction, predicted_decrease = step * constraints.root_information, float(step @ score)
    gain, gain_state = 1.0, None
    if options.gain is not None:
        stepper = options.gain.start(state.gain_state)
        gain, gain_state = stepper.next(direction), stepper.get_state()
    if gain != 1:
        # The gain scales the score, not the step, so that the trust region holds for a gain above 1 too.
        step = constraints.solve_trust_region_step(information, gain * score, region.radius)
    theta = constraints.apply_step(step)
    if not np.isfinite(theta).all():
        return describe_overflow("step in", theta, constraints.coordinates)
    radius = min(options.max_radius, region.radius * (1 if region.rejection_count else options.radius_growth))
    deviance_limit = evaluation.deviance + options.rejection_error_count * evaluation.deviance_error
    region = TrustRegion(radius, state.theta, min(region.deviance_limit, deviance_limit))
    info = StepInfo(state.theta, evaluation, diagnostics, None, gain, direction, predicted_decrease)
    return OptimiserState(theta, state.objective_state, region, constraints, gain_state), info


def apply_final_correction(diagnostics: ConvergenceDiagnostics, options: StepOptions) -> Array:
    """Return theta after the last Newton step of an arrived run, with boundary coordinates next to their bounds."""
    constraints, derivatives = diagnostics.constraints, diagnostics.curvature.derivatives
    radius = np.where(diagnostics.is_on_boundary, options.final_boundary_radius, options.final_radius)
    inverse, score = diagnostics.inverse_information, derivatives.score
    theta = constraints.apply_step(constraints.solve_trust_region_step(derivatives.information, score, radius, inverse))
    if not np.count_nonzero(diagnostics.is_on_boundary):
        return theta
    at_bounds = constraints.move_to_bounds(None if derivatives.score_deviations.size else score)
    return np.where(diagnostics.is_on_boundary, at_bounds, theta)


def describe_overflow(quantity: str, values: Array, coordinates: Coordinates) -> Failure:
    """Return the failure that names the coordinates whose `values` are not finite."""
    names = [name for name, value in zip(coordinates.names, values, strict=True) if not np.isfinite(value)]
    return Failure(f"the {quantity} {', '.join(names) or 'the parameters'} overflowed or is undefined")


def _build_scoring_model(
    derivatives: Derivatives, constraints: StepConstraints, options: StepOptions
) -> tuple[Array, Array]:
    """Return the damped information and the score of a Fisher scoring step."""
    information, score = derivatives.scoring_information, derivatives.score
    basis, null_basis = compute_whitening(information)
    if null_basis.size:  # Along an exactly flat direction the score is noise.
        score = information @ basis @ (basis.T @ score)
    information = information + constraints.compute_damping(options.scoring_damping)
    if derivatives.hessian_correction is not None:
        eigenvalues, axes = np.linalg.eigh(derivatives.hessian_correction)
        information += (axes * np.maximum(-eigenvalues, 0)) @ axes.T
    return information, score


def _build_newton_model(diagnostics: ConvergenceDiagnostics, options: StepOptions) -> tuple[Array, Array]:
    """Return the damped information and the score of a Newton step."""
    is_on_ridge = bool(diagnostics.inseparable_groups) and diagnostics.deviance_decrease < options.ridge_decrease
    damping = diagnostics.constraints.compute_damping(options.ridge_damping if is_on_ridge else options.newton_damping)
    curvature = diagnostics.curvature
    return curvature.clip_information(options.min_information_ratio) + damping, curvature.derivatives.score


def _shrink_region(region: TrustRegion, evaluation: Evaluation, options: StepOptions) -> TrustRegion:
    radius = max(region.radius * options.radius_shrinkage, options.min_radius)
    region = replace(region, radius=radius, rejection_count=region.rejection_count + 1)
    is_modest = evaluation.deviance < region.deviance_limit + options.stale_margin * (1 + evaluation.deviance_error)
    return region.clear_reference() if region.rejection_count > options.max_rejections and is_modest else region
