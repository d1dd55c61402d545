"""From the engine's arrays to a Fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from monro.approximation import judge
from monro.optimisation.arrays import Array
from monro.optimisation.driver import Trace
from monro.optimisation.objective import S
from monro.population.estimation.inference import Inference
from monro.population.estimation.maximum import MeasuredMaximum
from monro.population.estimation.multistart import LocalMaximum
from monro.population.estimation.route import Route
from monro.population.estimation.verdict import explain_verdict
from monro.population.objectives.protocol import Conditionals
from monro.population.problem.class_probabilities import ClassProbabilities
from monro.population.problem.preconditioning import Preconditioner
from monro.population.problem.problem import Problem
from monro.population.result.fit import Fit
from monro.population.result.parts import ARRIVED, INTERRUPTED, NOT_ARRIVED, Effects, Estimate, History, OtherMaximum
from monro.population.result.settings import Settings

_UNKNOWN = np.array(np.nan)
_UNKNOWN_CONDITIONALS = Conditionals(_UNKNOWN, _UNKNOWN, _UNKNOWN, _UNKNOWN, _UNKNOWN)


def build_unmeasured_fit(route: Route[S], preconditioner: Preconditioner, settings: Settings, trace: Trace) -> Fit:
    """Return an interrupted fit that has only the last estimate of `trace`, and its history."""
    problem, user = route.problem, preconditioner.user
    theta = trace.entries[-1].theta if trace.entries else problem.parameterisation.initial_theta
    return _create_fit(
        route,
        preconditioner,
        settings,
        trace,
        preconditioner.convert_to_position(theta),
        {},
        verdict=INTERRUPTED,
        explanation="The run was stopped before the distance to the maximum was measured. Continue from these values.",
        arrival=judge(np.full(len(theta), np.nan), 0, 1, names=user.names),
        covariance=np.full((len(theta), len(theta)), np.nan),
        minus_2_log_likelihood=math.nan,
        minus_2_log_likelihood_error=math.nan,
        se_error=math.nan,
        boundary=(),
        inseparable=(),
        other_maxima=(),
        effects=_build_effects(problem, preconditioner, theta, _UNKNOWN_CONDITIONALS, _UNKNOWN),
    )


def _create_fit(
    route: Route[S],
    preconditioner: Preconditioner,
    settings: Settings,
    trace: Trace,
    position: Array,
    estimates: dict[str, Estimate],
    **fields: Any,
) -> Fit:
    """Return the fit at `position` with these other `fields`. A label that `estimates` lacks has only its value."""
    user, entries = preconditioner.user, trace.entries
    thetas = np.array([entry.theta for entry in entries]).reshape(len(entries), len(position))
    values = dict(zip(user.names, user.convert_to_natural(position).tolist(), strict=True))
    values = user.model.parameter_index.expand_shared(values)
    draw_count, failure_count = route.count_draws()
    return Fit(
        model=user.model,
        fitted_model=user.model.starting_at(values),
        data=route.problem.event_table.dataset,
        settings=settings,
        route=route.name,
        estimates={x: estimates.get(x) or Estimate(values.get(x, start)) for x, start in user.model.starts.items()},
        free=tuple(user.names),
        position=position,
        history=History(
            phases=tuple(entry.phase for entry in entries),
            gains=np.array([entry.gain for entry in entries]),
            values=preconditioner.convert_to_values(thetas),
            deviances=np.array([entry.deviance for entry in entries]),
            distances=np.array([entry.distance for entry in entries]),
        ),
        draws=draw_count,
        failed_draws=failure_count,
        seconds={},
        **fields,
    )


def build_fit(
    maximum: MeasuredMaximum[S],
    inference: Inference,
    other_maxima: Sequence[LocalMaximum],
    preconditioner: Preconditioner,
    settings: Settings,
) -> Fit:
    user, problem, evaluation = preconditioner.user, maximum.route.problem, maximum.evaluation
    position, penalty = preconditioner.convert_to_position(maximum.theta), problem.compute_penalty(maximum.theta)
    contributions = -2.0 * evaluation.log_likelihoods - penalty / len(evaluation.log_likelihoods)
    expand_shared = user.model.parameter_index.expand_shared
    # A parameter whose bound is at infinity is reported where it stopped.
    last_values, values, *limits = user.convert_to_natural(np.array([position, inference.estimates, *inference.limits]))
    derivatives = user.compute_natural_derivatives(position)
    columns = (
        np.where(np.isfinite(values), values, last_values),
        inference.standard_errors * derivatives,
        *limits,
        inference.mc_errors * derivatives,
        inference.distances,
    )
    estimates = dict(zip(user.names, map(Estimate, *(column.tolist() for column in columns)), strict=True))
    names = np.array(user.names)

    def convert_maximum(other: LocalMaximum) -> OtherMaximum:
        free_values = dict(zip(user.names, preconditioner.convert_to_values(other.theta).tolist(), strict=True))
        return OtherMaximum(
            user.model.starts | expand_shared(free_values), other.excess, other.subject_count, other.is_flip_flop
        )

    prior_parameters = float(np.vdot(maximum.diagnostics.covariance, maximum.prior_information))
    return _create_fit(
        maximum.route,
        preconditioner,
        settings,
        maximum.trace,
        position,
        expand_shared(estimates),
        verdict=ARRIVED if maximum.arrival.arrived else NOT_ARRIVED,
        explanation=explain_verdict(maximum.diagnostics, maximum.arrival, maximum.trace, maximum.is_frozen),
        arrival=maximum.arrival,
        effects=_build_effects(problem, preconditioner, maximum.theta, maximum.conditionals, contributions),
        covariance=inference.covariance,
        minus_2_log_likelihood=evaluation.deviance - penalty,
        penalty=penalty,
        prior_parameters=min(max(prior_parameters, 0.0), float(len(names))),
        minus_2_log_likelihood_error=maximum.deviance_error,
        se_error=_estimate_se_error(maximum),
        boundary=tuple(expand_shared(dict.fromkeys(names[inference.is_on_boundary].tolist()))),
        inseparable=tuple(tuple(names[group].tolist()) for group in inference.inseparable_groups),
        other_maxima=tuple(map(convert_maximum, other_maxima)),
    )


def _estimate_se_error(maximum: MeasuredMaximum[S]) -> float:
    """Add to the information's noise the effect of its having been measured before the last step in the variances."""
    diagnostics = maximum.diagnostics
    if maximum.check.mc_error is None or maximum.check.derivatives is None:
        return 0.0
    is_interior = maximum.objective.coordinates.is_variance & ~diagnostics.is_on_boundary
    distance = np.abs(diagnostics.step / diagnostics.scale)[is_interior].max(initial=0)
    return math.hypot(diagnostics.standard_error_error, distance / math.sqrt(2 * len(maximum.check.derivatives.scores)))


def _build_effects(
    problem: Problem, preconditioner: Preconditioner, theta: Array, conditionals: Conditionals, contributions: Array
) -> Effects:
    """Return the user's effects: `conditionals` for the subjects that have observations, and the prior for others."""
    subjects, subject_count = problem.observed_subjects, len(problem.event_table.dataset.ids)
    modes, means, covariances = conditionals.modes, conditionals.means, conditionals.covariances
    prior_covariance = problem.parameterisation.compute_covariance(theta)
    if not preconditioner.is_unchanged.all():
        transform = preconditioner.compute_effect_transform(theta)
        prior_covariance = transform @ prior_covariance @ transform.T
        if conditionals is not _UNKNOWN_CONDITIONALS:
            modes, means = modes @ transform.T, means @ transform.T
            # `@` would multiply one subject's matrices at a time.
            covariances = np.tensordot(np.tensordot(covariances, transform, (1, 1)), transform, (1, 1))

    def include_unobserved(values: Array | None, default: Array | float, *shape: int) -> Array:
        result = np.empty((subject_count, *shape))
        if len(subjects) == subject_count:
            result[...] = values
        else:
            result[...], result[subjects] = default, values
        return result

    probabilities, d = None, len(prior_covariance)
    if problem.event_table.model.mixture:
        point = problem.parameterisation.compute_typical_inputs(theta)
        priors = np.exp(ClassProbabilities(problem.event_table).compute_logarithms(point)).T
        probabilities = include_unobserved(conditionals.class_probabilities, priors, priors.shape[1])
    return Effects(
        tuple(preconditioner.user.effect_names),
        include_unobserved(modes, 0.0, d),
        include_unobserved(means, 0.0, d),
        include_unobserved(covariances, prior_covariance, d, d),
        include_unobserved(contributions, 0.0),
        prior_covariance,
        probabilities,
        conditionals.groups,
    )
