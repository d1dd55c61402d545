"""Measures one maximum with the user's likelihood: the estimate, its verdict, -2LL and the intervals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Generic

import numpy as np

from monro.approximation import Arrival
from monro.formatting import escape_unprintable
from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, Mask
from monro.optimisation.diagnostics import ConvergenceDiagnostics, assess_convergence
from monro.optimisation.driver import CLASSIC_PHASE, Failure, Trace
from monro.optimisation.objective import Evaluation, S
from monro.optimisation.options import ScoringOptions, StepOptions
from monro.optimisation.random_key import RandomKey
from monro.optimisation.range_scan import RangeScan
from monro.optimisation.restarts import RangeSearch, SearchResult
from monro.optimisation.trust_region import OptimiserState, apply_final_correction
from monro.population.estimation.degeneracy import diagnose_degeneracy, find_divergent_parameters
from monro.population.estimation.route import Route
from monro.population.estimation.sd_zeros import diagnose_sd_zeros
from monro.population.objectives.protocol import Conditionals, NumericalError, PopulationObjective
from monro.population.result.settings import Settings

# The last step is short, so a larger change in -2LL (beyond twice as many errors) shows a jump or a missed mode.
_MAX_DISCREPANCY = 3.0
# How often a maximum is refined again because its check found better modes or nodes.
_MAX_VERIFICATIONS = 5


@frozen_dataclass(eq=False)
class MeasuredMaximum(Generic[S]):
    """`evaluation` and `state` are at `theta`, which includes the last Newton step if `is_corrected`.

    `check` is the evaluation behind `diagnostics`, before that step.
    """

    route: Route[S]
    objective: PopulationObjective[S]
    theta: Array
    state: S
    evaluation: Evaluation
    deviance_error: float
    # Whether the objective stands for its function; see `NumericalError`.
    is_accurate: bool
    conditionals: Conditionals
    check: Evaluation
    diagnostics: ConvergenceDiagnostics
    scans: Sequence[RangeScan]
    arrival: Arrival
    is_divergent: Mask
    is_frozen: bool
    trace: Trace

    @property
    def is_corrected(self) -> bool:
        return self.arrival.arrived and not self.is_frozen

    @cached_property
    def prior_information(self) -> Array:
        """The part of the scoring information that the priors contribute."""
        constraints, penalty = self.diagnostics.constraints, self.route.problem.penalty
        if penalty is None:
            return np.zeros_like(constraints.scoring_information)
        return penalty.compute_derivatives(constraints.theta, constraints.root_information**2).scoring_information


def measure_maximum(
    route: Route[S], start: OptimiserState[S], settings: Settings, trace: Trace, is_frozen: bool, key: RandomKey
) -> MeasuredMaximum[S] | Failure:
    """Refine and check the estimate, apply the last step, and estimate -2LL there."""
    objective, state, options = route.prepare_refinement(start.theta, start.objective_state, key)
    options = replace(options, has_expensive_information=route.max_secant_runs > 0)
    search = RangeSearch(objective, ScoringOptions(StepOptions(gain=settings.gain)), options)
    start = replace(start, objective_state=state)
    if not is_frozen:
        start = route.approach_maximum(objective, start, options, trace, key.derive_key("approach"))
    verified = _run_verified_search(route, objective, search, start, trace, is_frozen, key)
    if isinstance(verified, Failure):
        return verified

    result, error = verified
    refinement, problem = result.refinement, route.problem
    theta, state, diagnostics = refinement.optimiser.theta, refinement.optimiser.objective_state, refinement.diagnostics
    constraints = diagnostics.constraints
    if reason := (
        diagnose_degeneracy(objective, theta, state, constraints)
        or diagnose_sd_zeros(objective, theta, state)
        or error.failure_reason
    ):
        diagnostics = replace(diagnostics, failure_reason=reason)
    is_divergent = find_divergent_parameters(objective, theta, state, constraints)
    # The schedule explains a failure only where it alone moved the estimate.
    gains = [entry.gain for entry in trace.entries if entry.phase == CLASSIC_PHASE] or None
    arrival = assess_convergence(diagnostics, options.tolerances, settings.gain if gains else None, gains)
    if is_corrected := arrival.arrived and not is_frozen:
        theta = apply_final_correction(diagnostics, options.step)
        for scan in result.scans:
            if objective.coordinates.is_discontinuous[scan.direction != 0].all():
                theta += scan.find_level_centre(scan.origin) - scan.theta
    has_jumped = is_corrected and bool(diagnostics.is_on_boundary.any())
    evaluation, state = route.evaluate_estimate(objective, theta, state, has_jumped, key)
    if (
        evaluation.mc_error is None
        and evaluation.deviance > refinement.evaluation.deviance + options.step.rejection_margin
    ):
        # The last step has crossed a jump, as where a subject's highest mode changes.
        theta, state = refinement.optimiser.theta, refinement.optimiser.objective_state
        evaluation, state = route.evaluate_estimate(objective, theta, state, False, key)
    if (infeasible := np.flatnonzero(~np.isfinite(evaluation.log_likelihoods))).size:
        subject_id = escape_unprintable(problem.event_table.dataset.ids[objective.subjects[infeasible[0]]])
        return Failure(f"no random effects that were tried make subject {subject_id}'s observations possible")
    check = refinement.evaluation
    margin = _MAX_DISCREPANCY * (1 + 2 * math.hypot(evaluation.deviance_error, check.deviance_error))
    if arrival.arrived and abs(change := evaluation.deviance - check.deviance) > margin:
        reason = f"the -2LL changed by {change:+.3g} between the last check and the final estimate"
        diagnostics = replace(diagnostics, failure_reason=reason)
        arrival = assess_convergence(diagnostics, options.tolerances)
    return MeasuredMaximum(
        route=route,
        objective=objective,
        theta=theta,
        state=state,
        evaluation=evaluation,
        deviance_error=math.hypot(evaluation.deviance_error, error.deviance),
        is_accurate=not error.failure_reason,
        conditionals=objective.compute_conditionals(theta, state),
        check=check,
        diagnostics=diagnostics,
        scans=result.scans,
        arrival=arrival,
        is_divergent=is_divergent,
        is_frozen=is_frozen,
        trace=trace,
    )


def _run_verified_search(
    route: Route[S],
    objective: PopulationObjective[S],
    search: RangeSearch[S],
    start: OptimiserState[S],
    trace: Trace,
    is_frozen: bool,
    key: RandomKey,
) -> tuple[SearchResult[S], NumericalError] | Failure:
    """Repeat `search` for as long as a check of its last state finds a better one."""
    for remaining in reversed(range(_MAX_VERIFICATIONS)):
        result = search.run_search(start, trace, key, is_frozen=is_frozen)
        if isinstance(result, Failure):
            return result
        optimiser = result.refinement.optimiser
        error, better_state = route.verify_state(objective, optimiser.theta, optimiser.objective_state)
        if better_state is None or not remaining:
            break
        start = replace(optimiser, objective_state=better_state)
    if better_state is not None and not error.failure_reason:
        error = replace(error, failure_reason="the subjects' conditional distributions still change at each check")
    assert not isinstance(result, Failure)
    return result, error
