"""Quasi-Newton steps for a deterministic objective whose observed information costs many scores."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Generic, NamedTuple

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array
from monro.optimisation.coordinates import Coordinates
from monro.optimisation.driver import SCORING_PHASE, Failure, Trace, TraceEntry, run_iterations
from monro.optimisation.objective import Comparison, ComparisonMode, Evaluation, Objective, Request, S
from monro.optimisation.options import RefinementOptions
from monro.optimisation.quadratic import TINY_INFORMATION
from monro.optimisation.random_key import RandomKey
from monro.optimisation.trust_region import OptimiserState, StepInfo, take_step

# An update lowers the curvature along its step to no less than this fraction (Powell's damping).
_MIN_CURVATURE_RATIO = 0.2
# The stage ends when a step predicts this fraction of the decrease at which Newton refinement ends.
_TARGET_FRACTION = 0.5
# A last step that predicts under this fraction of that target is left to Newton refinement's final correction.
_NEGLIGIBLE_FRACTION = 0.25
# It also ends after this many evaluations, and after the second number in a row that find no lower deviance.
_MAX_ITERATIONS, _MAX_IDLE_ITERATIONS = 30, 5
# Steps have stalled if they achieve less than this fraction of the decrease in deviance that Newton's step predicted,
# and less than the second number.
_MIN_ACHIEVED_FRACTION, _MIN_ACHIEVED_DECREASE = 0.25, 0.05
_SCORE = Request("score")


class _Point(NamedTuple):
    theta: Array
    score: Array
    deviance: float


@frozen_dataclass(eq=False)
class _SecantState(Generic[S]):
    """The objective's own state, now and at the best of the points in `history`."""

    objective_state: S
    best_state: S
    history: tuple[_Point, ...] = ()

    @property
    def best_index(self) -> int:
        return min(range(len(self.history)), key=lambda index: self.history[index].deviance)

    @property
    def is_idle(self) -> bool:
        return bool(self.history) and len(self.history) - self.best_index > _MAX_IDLE_ITERATIONS


@frozen_dataclass(eq=False)
class _Iterate(Generic[S]):
    optimiser: OptimiserState[_SecantState[S]]
    # Of the step that led to it; NaN after a rejection.
    predicted_decrease: float


@frozen_dataclass(eq=False)
class _SecantObjective(Generic[S]):
    """`objective`, with its scoring information corrected by a BFGS update for each step so far.

    `relative_information` is an observed one, scaled as the scoring information is to a unit diagonal. If it is given,
    the updates start from it.
    """

    objective: Objective[S]
    relative_information: Array | None = None

    @property
    def coordinates(self) -> Coordinates:
        return self.objective.coordinates

    def init(self, theta: Array, key: RandomKey, warm_start: _SecantState[S] | None = None) -> _SecantState[S]:
        state = self.objective.init(theta, key, warm_start.objective_state if warm_start else None)
        return _SecantState(state, state)

    def compare_points(
        self, theta: Array, points: Array, state: _SecantState[S], mode: ComparisonMode, key: RandomKey
    ) -> Comparison:
        return self.objective.compare_points(theta, points, state.objective_state, mode, key)

    def evaluate(
        self, theta: Array, state: _SecantState[S], request: Request, key: RandomKey
    ) -> tuple[Evaluation, _SecantState[S]]:
        evaluation, objective_state = self.objective.evaluate(theta, state.objective_state, request, key)
        if (derivatives := evaluation.derivatives) is None or not np.isfinite(evaluation.deviance):
            return evaluation, replace(state, objective_state=objective_state)
        is_best = all(evaluation.deviance < point.deviance for point in state.history)
        history = (*state.history, _Point(theta, derivatives.score, evaluation.deviance))
        if state.history:
            thetas, scores = np.array([point.theta for point in history]), np.array([point.score for point in history])
            # Steps are linear in a variance, in units of its current value.
            ratios = np.exp((thetas - theta) * self.coordinates.is_variance)
            steps = np.diff(np.where(self.coordinates.is_variance, ratios, thetas), axis=0)
            information = derivatives.scoring_information
            if self.relative_information is not None:
                roots = np.sqrt(np.maximum(information.diagonal(), TINY_INFORMATION))
                information = self.relative_information * roots * roots[:, None]
            information = update_information(information, steps, -np.diff(scores / ratios, axis=0))
            derivatives = replace(derivatives, scoring_information=information, hessian_correction=None)
        best_state = objective_state if is_best else state.best_state
        return replace(evaluation, derivatives=derivatives), _SecantState(objective_state, best_state, history)


def update_information(information: Array, steps: Array, score_decreases: Array) -> Array:
    """Apply a damped BFGS update for each row of `steps` and `score_decreases`. The result stays semi-definite."""
    for step, decrease in zip(steps, score_decreases, strict=True):
        predicted = information @ step
        predicted_curvature, curvature = step @ predicted, step @ decrease
        if not predicted_curvature > 0:
            continue
        if curvature < (min_curvature := _MIN_CURVATURE_RATIO * predicted_curvature):
            weight = (predicted_curvature - min_curvature) / (predicted_curvature - curvature)
            decrease, curvature = predicted + weight * (decrease - predicted), min_curvature
        information = information - predicted[:, None] * predicted / predicted_curvature
        information += decrease[:, None] * decrease / curvature
    return information


def run_secant_scoring(
    objective: Objective[S], start: OptimiserState[S], options: RefinementOptions, trace: Trace, key: RandomKey
) -> OptimiserState[S]:
    """Return a start from which Newton refinement usually ends at its first evaluation, or else the best point seen."""
    state = _SecantState(start.objective_state, start.objective_state)
    return _run_steps(_SecantObjective(objective), start, state, options, trace, key)[0]


def continue_newton_step(
    objective: Objective[S],
    start: OptimiserState[S],
    step: StepInfo,
    has_arrived: bool,
    options: RefinementOptions,
    trace: Trace,
    key: RandomKey,
) -> OptimiserState[S] | None:
    """Go on from the Newton `step` that led to `start`, by updates of its information; or return None if that stalls.

    Steps stall at a jump or a kink, and after arrival along a flat ridge. A new observed information would then
    predict the same again.
    """
    diagnostics, derivatives = step.diagnostics, step.evaluation.derivatives
    assert diagnostics is not None and derivatives is not None and derivatives.observed_information is not None
    curvature, roots = diagnostics.curvature, diagnostics.constraints.root_information
    # Updates of a singular matrix are unstable. Where two rates are equal, the observed information is not singular.
    null_directions = curvature.null_directions
    null_ratios = ((derivatives.observed_information @ null_directions) * null_directions).sum(axis=0)
    min_ratios = np.append(np.zeros(len(roots) - len(null_ratios)), null_ratios)
    information = curvature.clip_information(np.maximum(min_ratios, options.step.min_information_ratio))
    origin = _Point(step.theta, derivatives.score, step.evaluation.deviance)
    state = _SecantState(start.objective_state, start.objective_state, (origin,))
    secant_objective = _SecantObjective(objective, information / roots / roots[:, None])
    end, state = _run_steps(secant_objective, start, state, options, trace, key.derive_key("secant"))
    if len(state.history) < 2:
        return start
    decrease = origin.deviance - state.history[state.best_index].deviance
    min_decrease = min(_MIN_ACHIEVED_FRACTION * step.predicted_decrease, _MIN_ACHIEVED_DECREASE)
    is_negligible = decrease < max(min_decrease, _TARGET_FRACTION * options.deterministic_decrease)
    if is_negligible and (has_arrived or state.is_idle):
        return None
    return end if decrease > 0 else start


def _run_steps(
    objective: _SecantObjective[S],
    start: OptimiserState[S],
    state: _SecantState[S],
    options: RefinementOptions,
    trace: Trace,
    key: RandomKey,
) -> tuple[OptimiserState[S], _SecantState[S]]:
    """Return the start of Newton refinement and the last state; or `start` and `state` if no step could be taken."""
    step_options = replace(options.step, scoring_damping=options.step.newton_damping)
    target_decrease = _TARGET_FRACTION * options.deterministic_decrease

    def take_secant_step(last: _Iterate[S], key: RandomKey) -> tuple[_Iterate[S], TraceEntry] | Failure:
        result = take_step(objective, last.optimiser, _SCORE, step_options, options.tolerances, key)
        if isinstance(result, Failure):
            return result
        optimiser, info = result
        distance = float(np.maximum(info.predicted_decrease, 0) ** 0.5)
        entry = TraceEntry(SCORING_PHASE, info.gain, info.theta, info.evaluation.deviance, distance)
        return _Iterate(optimiser, info.predicted_decrease), entry

    max_iterations = min(_MAX_ITERATIONS, 2 * len(start.theta), trace.remaining_iterations - 1)
    last = run_iterations(
        take_secant_step,
        _Iterate(OptimiserState(start.theta, state, start.trust_region, start.constraints), math.nan),
        max_iterations=max_iterations,
        key=key,
        record=trace.add_entry,
        is_finished=lambda last: last.predicted_decrease < target_decrease or last.optimiser.objective_state.is_idle,
    )
    if isinstance(last, Failure) or max_iterations < 1 or not (state := last.optimiser.objective_state).history:
        return start, state
    best = state.history[state.best_index]
    theta, max_deviance = last.optimiser.theta, best.deviance + options.deterministic_decrease
    is_step_useful = _NEGLIGIBLE_FRACTION * target_decrease < last.predicted_decrease < target_decrease
    if is_step_useful and state.history[-1].deviance < max_deviance:
        # On a plateau a step that predicts nothing can be long, and Newton refinement accepts any start.
        evaluation, end_state = objective.objective.evaluate(theta, state.objective_state, Request("value"), key)
        if evaluation.deviance < max_deviance:
            return OptimiserState(theta, end_state, constraints=start.constraints), state
    return OptimiserState(best.theta, state.best_state, constraints=start.constraints), state
