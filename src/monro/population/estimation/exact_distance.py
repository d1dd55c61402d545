"""How far an approximate method's estimates are from the maximum of the exact likelihood."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from monro.optimisation.arrays import Array
from monro.optimisation.diagnostics import ConvergenceDiagnostics
from monro.optimisation.driver import Failure, Trace
from monro.optimisation.objective import Objective, S
from monro.optimisation.options import RefinementOptions, ScoringOptions, StepOptions, Tolerances
from monro.optimisation.random_key import RandomKey
from monro.optimisation.range_scan import INTERVAL_DEVIANCE
from monro.optimisation.stages import run_fisher_scoring, run_newton_refinement
from monro.optimisation.trust_region import OptimiserState
from monro.population.estimation.maximum import MeasuredMaximum
from monro.population.estimation.route import Route
from monro.population.problem.preconditioning import Preconditioner
from monro.population.problem.problem import COMPARISON_TOLERANCE
from monro.population.result.parts import ExactDistance
from monro.population.result.settings import DEFAULT_GAINS

# The last Newton step is part of the distance, so the search need only come near enough for that step to be accurate.
_TOLERANCES = Tolerances(distance=0.6, deviance_decrease=1.5)
_SCORING_OPTIONS = ScoringOptions(StepOptions(DEFAULT_GAINS["newton"]), target_decrease=2.0)
# The errors to aim for: in the step, in standard errors; and in a standard error, relative to it.
_STEP_ERROR, _STANDARD_ERROR_ERROR = 0.1, 0.1
_MAX_ITERATIONS, _MAX_REFINEMENT_ITERATIONS = 60, 8

# A search from the user's start, as in a fit by the exact route. It returns None if it does not arrive.
FullSearch: TypeAlias = Callable[[], MeasuredMaximum[S] | None]


class _SearchEnd(NamedTuple):
    theta: Array
    deviance: float
    diagnostics: ConvergenceDiagnostics
    has_arrived: bool


def measure_exact_distance(
    route: Route[S], preconditioner: Preconditioner, theta: Array, run_full_search: FullSearch[S], key: RandomKey
) -> ExactDistance | None:
    """Maximise the exact `route`'s likelihood from `theta`, and if that is far by `run_full_search`; or return None."""
    try:
        return _measure_distance(route, preconditioner, theta, run_full_search, key)
    except np.linalg.LinAlgError:
        return None


def _measure_distance(
    route: Route[S], preconditioner: Preconditioner, theta: Array, run_full_search: FullSearch[S], key: RandomKey
) -> ExactDistance | None:
    problem = route.problem
    objective = route.create_objective(problem.observed_subjects, problem.create_settings(COMPARISON_TOLERANCE))
    state = route.create_state(objective, theta, key.derive_key("init"), None)
    objective, state, options = route.prepare_refinement(theta, state, key)
    evaluation, state = route.evaluate_estimate(objective, theta, state, False, key.derive_key("value"))
    error, better_state = route.verify_state(objective, theta, state)
    if better_state is not None:
        evaluation, state = route.evaluate_estimate(objective, theta, better_state, False, key.derive_key("value"))
    if error.failure_reason or not math.isfinite(evaluation.deviance):
        return None
    end = _run_local_search(objective, OptimiserState(theta, state), options, key)
    deviance = end.deviance if end else evaluation.deviance
    # From outside its joint confidence region, the nearest maximum is no likelier than another to be the highest.
    is_near = end and end.has_arrived and evaluation.deviance - deviance < INTERVAL_DEVIANCE + 2 * len(theta)
    other = None if is_near else run_full_search()
    if other and other.evaluation.deviance < deviance + _TOLERANCES.deviance_decrease:
        end = _SearchEnd(other.theta, other.evaluation.deviance, other.diagnostics, has_arrived=True)
    if end is None:
        return None
    # Where an unfinished search stops says little about any one estimate: it may have overshot.
    distances = np.where(end.has_arrived, _compute_distances(preconditioner, end.diagnostics, theta, end.theta), np.nan)
    return ExactDistance(
        distances=dict(zip(preconditioner.user.names, distances.tolist(), strict=True)),
        error=end.diagnostics.distance_error,
        minus_2_log_likelihood=evaluation.deviance - problem.compute_penalty(theta),
        minus_2_log_likelihood_error=math.hypot(evaluation.deviance_error, error.deviance),
        decrease=max(evaluation.deviance - end.deviance, 0.0),
        is_local=end.has_arrived,
    )


def _run_local_search(
    objective: Objective[S], start: OptimiserState[S], options: RefinementOptions, key: RandomKey
) -> _SearchEnd | None:
    trace = Trace(_MAX_ITERATIONS)
    scoring = run_fisher_scoring(objective, start, _SCORING_OPTIONS, trace, key)
    if isinstance(scoring, Failure):
        return None
    options = replace(
        options,
        tolerances=_TOLERANCES,
        max_iterations=_MAX_REFINEMENT_ITERATIONS,
        step_error=_STEP_ERROR,
        standard_error_error=_STANDARD_ERROR_ERROR,
    )
    result = run_newton_refinement(objective, scoring.optimiser, options, trace, key.derive_key("refinement"))
    if isinstance(result, Failure):
        return None
    diagnostics = result.diagnostics
    theta = diagnostics.constraints.apply_step(diagnostics.step * result.has_arrived)
    deviance = result.evaluation.deviance - diagnostics.deviance_decrease * result.has_arrived
    return _SearchEnd(theta, deviance, diagnostics, result.has_arrived)


def _compute_distances(
    preconditioner: Preconditioner, diagnostics: ConvergenceDiagnostics, theta: Array, maximum: Array
) -> Array:
    """Return the differences of the values that users see, over their exact standard errors. NaN is inseparable."""
    origin, jacobian = diagnostics.constraints.theta, preconditioner.compute_position_jacobian(maximum)
    errors = np.sqrt((jacobian @ diagnostics.covariance * jacobian).sum(axis=1))
    errors *= preconditioner.user.compute_natural_derivatives(preconditioner.convert_to_position(maximum))
    distances = (preconditioner.convert_to_values(maximum) - preconditioner.convert_to_values(theta)) / errors
    # Near a bound the likelihood is quadratic in the offset from it (for an SD, in the variance), not in its logarithm.
    constraints = diagnostics.constraints
    direction, is_near_bound = constraints.bound_direction, diagnostics.is_on_boundary | constraints.is_near_bound
    is_near_bound &= direction != 0
    offsets = np.exp(direction * (origin - theta)) - np.exp(direction * (origin - maximum))
    distances = np.where(is_near_bound, direction * offsets / diagnostics.scale, distances)
    return np.where(diagnostics.is_inseparable, np.nan, distances)
