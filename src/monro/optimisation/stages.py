"""The two ways in which `take_step` is driven: Fisher scoring far from the maximum, and Newton refinement near it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Generic

import numpy as np

from monro.approximation import update_kesten_index
from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array
from monro.optimisation.constraints import compute_constraints
from monro.optimisation.diagnostics import ConvergenceDiagnostics, assess_convergence
from monro.optimisation.driver import REFINEMENT_PHASE, SCORING_PHASE, Failure, Trace, TraceEntry, run_iterations
from monro.optimisation.objective import Evaluation, Objective, Request, S
from monro.optimisation.options import DEFAULT_TOLERANCES, RefinementOptions, ScoringOptions
from monro.optimisation.random_key import RandomKey
from monro.optimisation.sample_size import SampleHistory, choose_sample_size
from monro.optimisation.secant import continue_newton_step
from monro.optimisation.trust_region import OptimiserState, evaluate_iterate, propose_step, take_step


@frozen_dataclass(eq=False)
class ScoringState(Generic[S]):
    optimiser: OptimiserState[S]
    # Of the last accepted step; see `StepInfo`.
    direction: Array | None = None
    predicted_decrease: float = math.inf
    reversal_count: float = 0
    # The iterates since noise began to dominate.
    noisy_iterates: tuple[Array, ...] = ()


@frozen_dataclass(eq=False)
class Refinement(Generic[S]):
    """The last evaluation of a Newton refinement. `optimiser.theta` is the point that it was made at."""

    optimiser: OptimiserState[S]
    evaluation: Evaluation
    diagnostics: ConvergenceDiagnostics
    has_arrived: bool
    # Whether noise or a pole of the objective prevents arrival, which a restart nearby would not change.
    is_obstructed: bool = False


@frozen_dataclass(eq=False)
class _RefinementState(Generic[S]):
    optimiser: OptimiserState[S]
    remaining_iterations: int
    request: Request
    history: SampleHistory
    result: Refinement[S] | None = None


def run_fisher_scoring(
    objective: Objective[S],
    start: OptimiserState[S],
    options: ScoringOptions,
    trace: Trace,
    key: RandomKey,
    *,
    record_deviance: bool = True,
) -> ScoringState[S] | Failure:
    """Run the Robbins-Monro recursion on the score, scaled by the scoring information.

    It ends when the predicted decrease is small, or at the mean of the last iterates once noise dominates. One
    iteration of `trace` is left for the refinement.
    """
    request = Request("score")

    def take_scoring_step(state: ScoringState[S], key: RandomKey) -> tuple[ScoringState[S], TraceEntry] | Failure:
        result = take_step(objective, state.optimiser, request, options.step, DEFAULT_TOLERANCES, key)
        if isinstance(result, Failure):
            return result
        optimiser, info = result
        deviance = info.evaluation.deviance if record_deviance else math.nan
        if info.direction is None:
            return replace(state, optimiser=optimiser), TraceEntry(SCORING_PHASE, 0.0, info.theta, deviance)
        reversal_count, iterates, decrease = state.reversal_count, state.noisy_iterates, info.predicted_decrease
        if state.direction is not None:
            reversal_count = update_kesten_index(reversal_count, float(state.direction @ info.direction))
        if reversal_count >= options.noise_reversals and decrease < options.noise_decrease * len(info.theta):
            iterates += (optimiser.theta,)
        entry = TraceEntry(SCORING_PHASE, info.gain, info.theta, deviance, max(decrease, 0) ** 0.5)
        return ScoringState(optimiser, info.direction, decrease, reversal_count, iterates), entry

    def is_finished(state: ScoringState[S]) -> bool:
        return state.predicted_decrease < options.target_decrease or len(state.noisy_iterates) == options.averaged_count

    final = run_iterations(
        take_scoring_step,
        ScoringState(start),
        max_iterations=min(options.max_iterations, trace.remaining_iterations - 1),
        key=key,
        record=trace.add_entry,
        is_finished=is_finished,
    )
    if isinstance(final, Failure):
        return final
    is_averaged = len(final.noisy_iterates) == options.averaged_count
    theta = np.mean(final.noisy_iterates, axis=0) if is_averaged else final.optimiser.theta
    return replace(final, optimiser=final.optimiser.reset_state(theta))


def run_newton_refinement(
    objective: Objective[S],
    start: OptimiserState[S],
    options: RefinementOptions,
    trace: Trace,
    key: RandomKey,
    *,
    is_frozen: bool = False,
) -> Refinement[S] | Failure:
    """Take Newton steps on growing samples until an evaluation shows arrival precisely, or the budget is used.

    With `is_frozen`, only measure the distance from `start.theta` to the maximum.
    """

    def take_newton_step(state: _RefinementState[S], key: RandomKey) -> tuple[_RefinementState[S], None] | Failure:
        step = evaluate_iterate(objective, state.optimiser, state.request, options.step, options.tolerances, key)
        if isinstance(step, Failure):
            return step
        optimiser, info = step
        evaluation, diagnostics, remaining = info.evaluation, info.diagnostics, state.remaining_iterations - 1
        assert diagnostics is not None
        plan = choose_sample_size(diagnostics, evaluation.mc_error, state.history, options)
        has_arrived = assess_convergence(diagnostics, options.tolerances).arrived
        is_rejected = info.rejected_from is not None
        if is_frozen:
            is_finished = (has_arrived and plan.is_precise) or plan.is_far or evaluation.mc_error is None
        else:
            needs_step = diagnostics.is_approaching_boundary or (diagnostics.has_long_step and not plan.is_unidentified)
            is_finished = has_arrived and plan.is_precise and not is_rejected and not needs_step

        gain, result = float(not is_frozen), None
        trace.add_entry(TraceEntry(REFINEMENT_PHASE, gain, info.theta, evaluation.deviance, diagnostics.distance))
        is_at_pole = evaluation.is_singular and diagnostics.deviance_decrease < options.far_decrease
        is_finished |= ((plan.is_budget_exhausted or is_at_pole) and not is_rejected) or not remaining
        if not (is_finished or is_frozen):
            if isinstance(step := propose_step(optimiser, info, options.step), Failure):
                return step
            optimiser, info = step
        if options.has_expensive_information and not (is_finished or is_frozen or is_rejected):
            advanced = continue_newton_step(objective, optimiser, info, has_arrived, options, trace, key)
            optimiser, is_finished = advanced or optimiser, advanced is None
            remaining = min(remaining, max(trace.remaining_iterations, 1))
        if is_finished:
            is_obstructed = is_at_pole or plan.is_noise_limited
            result = Refinement(optimiser.reset_state(info.theta), evaluation, diagnostics, has_arrived, is_obstructed)
        elif is_frozen:
            optimiser = optimiser.reset_state(info.theta)
        elif info.rejected_from is not None and (plan.is_budget_exhausted or remaining == 1):
            # The next evaluation is the last, so it is made at the best point known.
            optimiser = replace(optimiser, theta=info.rejected_from)
        request = Request("information", noise_reduction=plan.noise_reduction)
        return _RefinementState(optimiser, remaining, request, plan.history, result), None

    # Even a run with no iteration left needs one evaluation for its verdict.
    max_iterations = max(1, min(options.max_iterations, trace.remaining_iterations))
    if is_frozen:
        max_iterations = options.max_frozen_iterations
        # No move will show which bound a logarithm is near, so take the usual one, which is finite.
        coordinates = objective.coordinates
        constraints = compute_constraints(coordinates, start.theta, np.eye(len(start.theta)))
        direction = np.where(coordinates.is_log, coordinates.finite_bound_direction, constraints.bound_direction)
        start = replace(start, constraints=replace(constraints, bound_direction=direction))
    final = run_iterations(
        take_newton_step,
        _RefinementState(start, max_iterations, Request("information"), SampleHistory()),
        max_iterations=max_iterations,
        key=key,
        record=lambda _: None,
        is_finished=lambda state: state.result is not None,
    )
    if isinstance(final, Failure):
        return final
    assert final.result is not None
    return final.result
