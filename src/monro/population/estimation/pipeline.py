"""Runs a method's stages in order, and turns the result into a Fit."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from typing import Any, Generic

import numpy as np

from monro.frozen import frozen_dataclass
from monro.kernels import EventTable
from monro.optimisation.arrays import Array
from monro.optimisation.driver import Failure, Trace
from monro.optimisation.objective import S
from monro.optimisation.options import ScoringOptions, StepOptions
from monro.optimisation.random_key import RandomKey
from monro.optimisation.stages import run_fisher_scoring
from monro.optimisation.trust_region import OptimiserState
from monro.population.estimation.assembly import build_fit, build_unmeasured_fit
from monro.population.estimation.image_limits import cover_images
from monro.population.estimation.inference import MAX_COVERED_EXCESS, Inference, infer_parameters, validate_covariance
from monro.population.estimation.maximum import MeasuredMaximum, measure_maximum
from monro.population.estimation.multistart import SCORING_ODE_TOLERANCE, LocalMaximum, Shortlist, run_multistart
from monro.population.estimation.route import Route
from monro.population.estimation.routes import iterate_routes
from monro.population.estimation.spare_compartments import find_spare_compartments
from monro.population.problem.linear_centring import MAX_LOG_VALUE
from monro.population.problem.preconditioning import Preconditioner
from monro.population.problem.problem import Problem
from monro.population.problem.validation import validate_initial_likelihood
from monro.population.result.fit import Fit, Interrupted
from monro.population.result.parts import NOT_ARRIVED, ExactDistance
from monro.population.result.settings import APPROXIMATE_METHODS, DEFAULT_STARTS, Settings, resolve_settings

# In deviance: a later maximum replaces an earlier one if it is better by this, and one that has not arrived replaces
# one that has if it is better by the second.
_MIN_IMPROVEMENT, _MIN_UNARRIVED_IMPROVEMENT = 0.1, 1.0
_NEGLIGIBLE_DECREASE = 0.005
# No further maximum is sought among the points at the limits once this many have been measured.
_MAX_MEASURED_MAXIMA = 6
# Two results are one maximum if no coordinate differs by this many standard errors.
_SAME_MAXIMUM_DISTANCE = 1.0


@frozen_dataclass(eq=False)
class _Selection(Generic[S]):
    """The measured contenders of `shortlist`, and the best of them."""

    shortlist: Shortlist[S]
    maxima: list[MeasuredMaximum[S]]
    best: MeasuredMaximum[S]

    def list_unmeasured_maxima(self) -> list[LocalMaximum]:
        """Return the other maxima of `shortlist`, with excesses over `best`, which refinement may have improved."""
        others, subject_count = [], len(self.best.objective.subjects)
        for other in self.shortlist.other_maxima:
            is_complete = other.subject_count == subject_count
            reference = self.shortlist.reference_deviance if is_complete else self.maxima[0].evaluation.deviance
            others.append(replace(other, excess=other.excess + reference - self.best.evaluation.deviance))
        return others


def run_preconditioned(event_table: EventTable, run_fit: Callable[[Preconditioner], Fit], is_frozen: bool) -> Fit:
    """Fit in well-conditioned coordinates, and again in others if the result suggests that those were wrong."""
    result = run_fit(preconditioner := Preconditioner(event_table))
    if is_frozen:
        return result
    if result.inseparable or not result.arrived:
        # At a poor start the formulas may underflow, which hides their linear predictors.
        updated = Preconditioner(event_table, result.fitted_model.starts)
        if (preconditioner.is_unchanged & ~updated.is_unchanged).any():
            result = run_fit(preconditioner := updated)
    undetermined = {*result.boundary, *chain(*result.inseparable)} if result.arrived else set(result.free)
    if not undetermined.isdisjoint(compress(result.free, preconditioner.is_nonlinear.tolist())):
        # Once centred, the factor of a positive parameter cannot change its sign, as the user's can.
        other = run_fit(Preconditioner(event_table, is_linear=True))
        if other.penalised_deviance + _MIN_UNARRIVED_IMPROVEMENT < np.fmin(result.penalised_deviance, np.inf):
            return other
    return result


def run_routes(
    problem: Problem, preconditioner: Preconditioner, settings: Settings, trace: Trace, is_frozen: bool
) -> Fit:
    """Fit the `problem` that `preconditioner` made. With `is_frozen`, only assess its starting values."""
    validate_covariance(problem, settings.covariance)
    routes = iterate_routes(problem, settings.method)
    result, is_final = _run_route(next(routes), preconditioner, settings, trace.copy_trace(), is_frozen)
    while not is_final and (route := next(routes, None)):
        other, is_final = _run_route(route, preconditioner, settings, trace.copy_trace(), is_frozen)
        result = other if is_final or not math.isnan(other.minus_2_log_likelihood) else result
    return result


def _run_route(
    route: Route[S], preconditioner: Preconditioner, settings: Settings, trace: Trace, is_frozen: bool
) -> tuple[Fit, bool]:
    """Return the fit, and whether another route could not improve on it."""
    key = RandomKey(settings.seed)
    try:
        with np.errstate(all="ignore"):
            selection = _find_best_maximum(route, settings, trace, is_frozen, key)
            limits_key = key.derive_key("measure").derive_key("limits")
            result = (
                selection
                if isinstance(selection, Failure)
                else _report_maximum(selection, preconditioner, settings, is_frozen, limits_key)
            )
    except np.linalg.LinAlgError as error:  # From between the stages; the driver converts those within them.
        result = Failure.describe_error(error)
    except KeyboardInterrupt:
        raise Interrupted(build_unmeasured_fit(route, preconditioner, settings, trace)) from None
    if isinstance(result, Failure):
        validate_initial_likelihood(route.problem)
        advice = "Start nearer to the data, in units that keep the numbers moderate."
        fit = build_unmeasured_fit(route, preconditioner, settings, trace)
        explanation = f"The fit stopped because {result.reason}. {advice}"
        return replace(fit, verdict=NOT_ARRIVED, explanation=explanation), False
    assert isinstance(selection, _Selection)
    return result, result.arrived or (is_frozen and selection.best.is_accurate)


def _find_best_maximum(
    route: Route[S], settings: Settings, trace: Trace, is_frozen: bool, key: RandomKey
) -> _Selection[S] | Failure:
    shortlist = _locate_maxima(route, settings, trace, is_frozen, key.derive_key("locate"))
    if isinstance(shortlist, Failure):
        return shortlist
    is_fixed = is_frozen or settings.method == "classic"
    maxima: list[MeasuredMaximum[S]] = []
    failures = []
    for index, (start, start_trace) in enumerate(shortlist.contenders):
        if any(_is_on_ridge(start.theta, maximum) for maximum in maxima):
            continue
        result = measure_maximum(
            route, start, settings, start_trace, is_fixed, key.derive_key("measure").derive_key(index)
        )
        if isinstance(result, Failure):
            failures.append(result)
        else:
            maxima.append(result)
    if not maxima:
        return failures[0]
    best = maxima[0]
    for maximum in maxima[1:]:
        best = maximum if _is_better(maximum, best) else best
    return _Selection(shortlist, maxima, best)


def _is_on_ridge(theta: Array, maximum: MeasuredMaximum[S]) -> bool:
    """Return whether `theta` differs from `maximum` only along flat directions, which its refinement has scanned."""
    diagnostics, typical = maximum.diagnostics, maximum.route.problem.parameterisation.typical
    is_near = np.abs(theta - maximum.theta) < _SAME_MAXIMUM_DISTANCE * diagnostics.scale
    return maximum.arrival.arrived and bool(diagnostics.is_inseparable[typical].any() and is_near[typical].all())


def _is_better(later: MeasuredMaximum[S], earlier: MeasuredMaximum[S]) -> bool:
    margin = _MIN_IMPROVEMENT + _MIN_UNARRIVED_IMPROVEMENT * (earlier.arrival.arrived - later.arrival.arrived)
    return later.evaluation.deviance < earlier.evaluation.deviance - margin


def _locate_maxima(
    route: Route[S], settings: Settings, trace: Trace, is_frozen: bool, key: RandomKey
) -> Shortlist[S] | Failure:
    problem, options = route.problem, ScoringOptions(StepOptions(gain=settings.gain))
    objective = route.create_objective(problem.observed_subjects, problem.create_settings())
    if is_frozen:
        theta = problem.parameterisation.initial_theta
        return Shortlist([(OptimiserState(theta, objective.init(theta, key)), trace)])
    if problem.event_table.model.mixture and problem.parameterisation.names:
        from monro.population.estimation.mixture_search import search_mixture

        return search_mixture(route, settings.starts, options, trace, key)
    if settings.method == "classic":
        from monro.population.estimation.classic import run_classic_saem

        sampler = run_classic_saem(route.runtime, settings.gain, trace, key)
        if isinstance(sampler, Failure):
            return sampler
        return Shortlist([(OptimiserState(sampler.theta, route.adopt_start(objective, sampler, 0, key)), trace)])
    if maxima := route.find_maxima():
        return Shortlist([(OptimiserState(theta, objective.init(theta, key)), trace.copy_trace()) for theta in maxima])
    needs_starts = bool(settings.starts and problem.parameterisation.names)
    if not needs_starts or route.has_single_maximum:
        objective = route.create_objective(problem.observed_subjects, problem.create_settings(SCORING_ODE_TOLERANCE))
        start = route.create_start(objective, problem.parameterisation.initial_theta, key.derive_key("init"))
        start_trace = trace.copy_trace() if needs_starts else trace
        result = run_fisher_scoring(objective, start, options, start_trace, key)
        if not needs_starts or (
            not isinstance(result, Failure) and result.predicted_decrease < options.target_decrease
        ):
            trace.entries = start_trace.entries
            if isinstance(result, Failure):
                return result
            # A negligible first step is left to the refinement, for which the objective has kept its evaluation.
            is_at_start = len(trace.entries) == 1 and result.predicted_decrease < _NEGLIGIBLE_DECREASE
            return Shortlist([(result.optimiser.reset_state(start.theta) if is_at_start else result.optimiser, trace)])
    return run_multistart(route, settings.starts, options, trace, key)


def _measure_better_point(
    maximum: MeasuredMaximum[S], inference: Inference, settings: Settings, key: RandomKey
) -> MeasuredMaximum[S] | None:
    """Return a better maximum on the same side of any flip-flop, if the search for the limits or the route has one."""
    if maximum.is_frozen:
        return None
    if (theta := inference.better_theta) is None and settings.starts:
        theta = maximum.route.propose_restart(maximum.objective, maximum.state, key.derive_key("restart"))
    if theta is None:
        return None
    state = maximum.objective.init(theta, key.derive_key("init"), maximum.state)
    start = OptimiserState(theta, state, constraints=maximum.diagnostics.constraints)
    other = measure_maximum(maximum.route, start, settings, maximum.trace.copy_trace(), False, key.derive_key("better"))
    if isinstance(other, Failure) or not _is_better(other, maximum):
        return None
    detector = maximum.route.detector
    return other if detector.has_slow_absorption(other.theta) == detector.has_slow_absorption(maximum.theta) else None


def _report_maximum(
    selection: _Selection[S], preconditioner: Preconditioner, settings: Settings, is_frozen: bool, key: RandomKey
) -> Fit | Failure:
    """Report the best maximum, with intervals that cover any other that fits as well."""
    best, maxima = selection.best, selection.maxima
    is_clipped = preconditioner.user.coordinates.is_log & (
        np.abs(preconditioner.convert_to_position(best.theta)) >= MAX_LOG_VALUE
    )
    if is_clipped.any():
        name = preconditioner.user.names[is_clipped.argmax()]
        return Failure(f"{name} left the range of floating-point numbers: centre the covariates that act on it")
    checks_limits = best.arrival.arrived and not is_frozen
    inference = infer_parameters(best, preconditioner, settings.covariance, key if checks_limits else None)
    if len(maxima) < _MAX_MEASURED_MAXIMA and (better := _measure_better_point(best, inference, settings, key)):
        selection = _Selection(selection.shortlist, [*maxima, better], better)
        return _report_maximum(selection, preconditioner, settings, is_frozen, key.derive_key("again"))
    others = selection.list_unmeasured_maxima()
    for maximum in maxima:
        if (np.abs(maximum.theta - best.theta) > _SAME_MAXIMUM_DISTANCE * best.diagnostics.scale).any():
            excess = maximum.evaluation.deviance - best.evaluation.deviance
            others.append(LocalMaximum(maximum.theta, excess, len(maximum.objective.subjects), is_flip_flop=False))
            if checks_limits and excess < MAX_COVERED_EXCESS:
                other_inference = infer_parameters(maximum, preconditioner, settings.covariance, key)
                inference = inference.include_maximum(other_inference, excess)
    spare_compartments = []
    if checks_limits and settings.covariance == "information":
        if settings.starts:
            spare_compartments = list(find_spare_compartments(best, inference, key.derive_key("compartments")))
            inference = inference.add_inseparable_groups([spare.members for spare in spare_compartments])
        other_thetas = [other.theta for other in others]
        inference = cover_images(inference, best, other_thetas, preconditioner, key.derive_key("images"))
    fit = build_fit(best, inference, others, preconditioner, settings)
    for spare in spare_compartments:
        fit = replace(fit, explanation=f"{fit.explanation} {spare.describe(fit.free)}")
    if fit.model.mixture:
        from monro.population.estimation.class_removal import assess_classes

        fit = assess_classes(fit, best, key.derive_key("classes"))
    if not (settings.check_exact and settings.method in APPROXIMATE_METHODS and fit.free):
        return fit
    return replace(fit, exact_distance=_compare_with_exact(best, preconditioner, settings, key.derive_key("exact")))


def _compare_with_exact(
    maximum: MeasuredMaximum[S], preconditioner: Preconditioner, settings: Settings, key: RandomKey
) -> ExactDistance | None:
    from monro.population.estimation.exact_distance import measure_exact_distance

    def run_full_search(route: Route[Any]) -> MeasuredMaximum[Any] | None:
        if not maximum.arrival.arrived:
            return None  # Estimates that cannot be relied on do not justify the cost.
        defaults = resolve_settings("auto", "information", False, settings.seed, settings.tolerance, DEFAULT_STARTS)
        selection = _find_best_maximum(route, defaults, Trace(defaults.iterations), False, key.derive_key("full"))
        return None if isinstance(selection, Failure) or not selection.best.arrival.arrived else selection.best

    for route in iterate_routes(maximum.route.problem, "auto"):
        if distance := measure_exact_distance(
            route, preconditioner, maximum.theta, partial(run_full_search, route), key
        ):
            return distance
    return None
