"""Choosing among starts: on a few subjects first, then on more, dropping starts that have merged or are far worse."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Generic

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray, Mask
from monro.optimisation.constraints import compute_constraints
from monro.optimisation.driver import Failure, Trace
from monro.optimisation.objective import Request, S
from monro.optimisation.options import ScoringOptions
from monro.optimisation.random_key import RandomKey
from monro.optimisation.stages import ScoringState, run_fisher_scoring
from monro.optimisation.trust_region import OptimiserState, describe_overflow
from monro.population.estimation.annealed_em import draw_starts, run_annealed_em
from monro.population.estimation.candidate import Candidate
from monro.population.estimation.correlation_times import list_timing_starts
from monro.population.estimation.pooled_search import is_dominated_by_noise, search_pooled_starts
from monro.population.estimation.restart_points import draw_active_starts, list_ridge_starts, list_small_sd_starts
from monro.population.estimation.route import Route
from monro.population.objectives.likelihood import estimate_likelihood
from monro.population.problem.problem import Problem
from monro.population.sampling.sampler import Sampler

# The solver's relative tolerance during Fisher scoring.
SCORING_ODE_TOLERANCE = 3e-4
# The first subset has about this many observations; its subjects are within these limits, and at least this many per
# parameter. The second has a fixed size. A subset is skipped unless the study is this many times as large.
_FIRST_SUBSET_OBSERVATIONS, _FIRST_SUBSET_LIMITS, _SUBJECTS_PER_PARAMETER = 600, (24, 200), 3
_SECOND_SUBSET_SIZE, _MIN_SUBSET_RATIO = 2000, 1.5

# In standard errors: starts within the first distance lead to one maximum, and results within the second are one.
_SAME_BASIN_DISTANCE, _SAME_MAXIMUM_DISTANCE = 2.5, 1.0
# The rest are in deviance. With a smaller predicted decrease, a start has converged; on a subset that is enough.
_CONVERGED_DECREASE = 2.0
# The user's start is optimised first, and ranked first, unless another is better by these.
_USER_START_PRIORITY, _USER_START_ADVANTAGE = 5.0, 0.5
# After annealing, a start is dropped if it is worse than the best by the first of these plus the last per subject. No
# flip-flop gains as much from the distribution of the random effects alone as the second plus the last per subject.
_DROPPED_EXCESS, _FLIP_FLOP_PENALTY, _EXCESS_PER_SUBJECT = 30.0, 10.0, 2.0
# A maximum goes on to more subjects if it is within the first of these of the best, or within this many standard errors
# (over the choice of subjects). On all the subjects, one within the last is refined too.
_CONTENDER_EXCESS, _CONTENDER_ERROR_COUNT, _FINALIST_EXCESS = 12.0, 3.0, 6.0
_MAX_FINALISTS = 3
# The last step in the logarithm of a residual parameter that is diverging.
_DIVERGENT_STEP = 0.1

# A logarithm that has moved by more than the first, or is on a plateau, calls for this many starts from the data.
_POOR_START_DISTANCE, _POOLED_START_COUNT = 2.3, 3
# The search for them is repeated, up to this many times in all, while the best maximum is implausible.
_MAX_POOLED_SEARCHES = 3
# Starts along a ridge continue the trace of its maximum, if that has this many iterations left.
_MIN_RIDGE_ITERATIONS = 20


@frozen_dataclass
class LocalMaximum:
    """A maximum that was not chosen, and how much higher its deviance was on the subjects that it was last tried on."""

    theta: Array
    excess: float
    subject_count: int
    is_flip_flop: bool


@frozen_dataclass(eq=False)
class Shortlist(Generic[S]):
    """The points that may be near the best maximum, most promising first, and the maxima that cannot be the best."""

    contenders: Sequence[tuple[OptimiserState[S], Trace]]
    other_maxima: Sequence[LocalMaximum] = ()
    # The deviance that the excesses on all the subjects are relative to.
    reference_deviance: float = math.nan


def compute_flip_flop_penalty(subject_count: int) -> float:
    """Return the decrease in deviance that the other side of a flip-flop needs to be selected."""
    return _FLIP_FLOP_PENALTY + _EXCESS_PER_SUBJECT * subject_count


class CandidateSet(Generic[S]):
    """The distinct maxima on one subset of the subjects."""

    def __init__(
        self,
        route: Route[S],
        subjects: IntArray,
        options: ScoringOptions,
        key: RandomKey,
    ) -> None:
        self.route = route
        self.objective = route.create_objective(subjects, route.problem.create_settings(SCORING_ODE_TOLERANCE))
        self.has_all_subjects = len(subjects) == len(route.problem.observed_subjects)
        self.options = options if self.has_all_subjects else replace(options, target_decrease=_CONVERGED_DECREASE)
        self.key = key
        self.candidates: list[Candidate[S]] = []
        self._best: dict[tuple[Candidate[S], ...], Candidate[S]] = {}

    def add_start(self, start: OptimiserState[S], trace: Trace, key: RandomKey) -> Candidate[S] | Failure:
        """Optimise from `start`, and return the candidate for the maximum that it leads to, which may be a new one."""
        run_scoring = partial(
            run_fisher_scoring, self.objective, options=self.options, trace=trace, record_deviance=self.has_all_subjects
        )
        result = run_scoring(start, key=key)
        if not isinstance(result, Failure) and self._is_falling(result, trace) and trace.remaining_iterations > 1:
            # The stage may only have ended early, on its way down to a residual SD that is above 0.
            result = run_scoring(result.optimiser, key=key.derive_key("resumed"))
        if isinstance(result, Failure):
            return result
        optimiser = result.optimiser
        for candidate in self.candidates:
            if candidate.is_near(optimiser.theta, candidate.theta, _SAME_MAXIMUM_DISTANCE):
                return candidate
        if (constraints := optimiser.constraints) is None:  # With very few iterations allowed, no step was taken.
            evaluation, _ = self.objective.evaluate(optimiser.theta, optimiser.objective_state, Request("score"), key)
            assert evaluation.derivatives is not None
            information = evaluation.derivatives.scoring_information
            constraints = compute_constraints(self.objective.coordinates, optimiser.theta, information)
        if not np.isfinite(constraints.scoring_information).all():
            return describe_overflow("information about", constraints.root_information, constraints.coordinates)
        candidate = Candidate(
            optimiser,
            constraints,
            trace,
            result.predicted_decrease < _CONVERGED_DECREASE,
            self._is_falling(result, trace),
            self.route,
            self.objective,
            key.derive_key("value"),
        )
        self.candidates.append(candidate)
        return candidate

    def _is_falling(self, result: ScoringState[S], trace: Trace) -> bool:
        """Return whether scoring ended without convergence, while a residual parameter was falling."""
        optimiser, problem = result.optimiser, self.route.problem
        if result.predicted_decrease < _CONVERGED_DECREASE or optimiser.constraints is None:
            return False
        # A noisy run ends at the mean of its last iterates, and then only their trend shows the direction.
        path = [entry.theta for entry in trace.entries[len(trace.entries) - len(result.noisy_iterates) :]]
        last_step = optimiser.theta - optimiser.constraints.theta
        steps = (path[-1] - path[0]) / (len(path) - 1) if len(path) > 1 else last_step
        is_falling = (steps < -_DIVERGENT_STEP) & self.objective.coordinates.is_log
        return bool((is_falling[problem.parameterisation.typical] & problem.is_residual_parameter).any())

    def add_restart(self, source: Candidate[S], theta: Array, trace: Trace, key: RandomKey) -> Candidate[S] | Failure:
        """As `add_start`, with a new state at `theta`."""
        try:
            state = self.route.create_state(self.objective, theta, key.derive_key("chains"), source.state)
        except np.linalg.LinAlgError as error:
            return Failure.describe_error(error)
        return self.add_start(OptimiserState(theta, state), trace, key)

    def add_advanced_starts(self, starts: Array, empty_trace: Trace, key: RandomKey) -> None:
        """Optimise from the best few results of `Route.advance_starts` that are not in the basin of a candidate."""
        for index, theta in enumerate(self.route.advance_starts(self.objective, starts)[:_MAX_FINALISTS]):
            if not any(known.is_near(theta, known.theta, _SAME_BASIN_DISTANCE) for known in self.candidates):
                start = OptimiserState(theta, self.objective.init(theta, key))
                self.add_start(start, empty_trace.copy_trace(), key.derive_key(index))

    def add_annealed_starts(self, starts: Array, traces: Sequence[Trace], key: RandomKey) -> Failure | None:
        """Anneal the starts, and optimise each that is not clearly in the basin of another. Return the first failure.

        Starts that are far worse are dropped, but not the first: the user should be told where theirs led.
        """
        annealed = run_annealed_em(Sampler(self.route.runtime, self.objective.subjects, starts), traces, key)
        if isinstance(annealed, Failure):
            return annealed
        sampler, traces = annealed
        counts, block_count = np.ones(sampler.unit_count, np.int64), sampler.runtime.block_count
        estimate = estimate_likelihood(sampler, counts, block_count, self.objective.settings, key.derive_key("value"))
        deviances = -2 * sampler.split_by_start(estimate.log_likelihoods).sum(axis=1)
        max_deviance = np.fmin.reduce(deviances) + _DROPPED_EXCESS + _EXCESS_PER_SUBJECT * len(sampler.subjects)
        priorities = deviances - _USER_START_PRIORITY * (np.arange(sampler.start_count) == 0)
        basin_points: list[tuple[Candidate[S], Array]] = []
        failure = None
        for index in np.argsort(priorities, kind="stable").tolist():
            theta = sampler.thetas[index]
            is_dominated = index > 0 and bool(basin_points) and not deviances[index] < max_deviance
            if is_dominated or any(known.is_near(theta, point, _SAME_BASIN_DISTANCE) for known, point in basin_points):
                continue
            state = self.route.adopt_start(self.objective, sampler, index, key.derive_key("state", index))
            result = self.add_start(OptimiserState(theta, state), traces[index], key.derive_key("start", index))
            if isinstance(result, Failure):
                failure = failure or result
            else:
                basin_points += [(result, theta), (result, result.theta)]
        return failure

    def suggests_annealing_bias(self) -> bool:
        """Annealing's step in a parameter with no random effect is biased, and can lead every start away."""
        best = self.get_best()
        has_no_effect = np.zeros(len(best.theta), bool)
        has_no_effect[self.route.problem.parameterisation.fixed_effect_only] = True
        is_suspect = has_no_effect & best.find_moved_coordinates(_POOR_START_DISTANCE)
        return best.is_on_plateau or best.has_structural_value(is_suspect)

    def suggests_poor_start(self) -> bool:
        """Return whether the best candidate is degenerate, or so far from the start that other maxima may be nearer."""
        if not self.candidates or not (best := self.get_best()).has_converged or best.has_no_variability:
            return True
        problem, coordinates = self.route.problem, best.constraints.coordinates
        start, typical = coordinates.initial_theta, problem.parameterisation.typical
        is_far = best.find_moved_coordinates(_POOR_START_DISTANCE) & (best.standard_errors < best.units)
        # Annealing takes a mean's magnitude for its scale, which is far too large for a date.
        is_inflated = coordinates.is_variance & ~coordinates.is_unitless_variance
        is_inflated &= best.theta - start > 2 * _POOR_START_DISTANCE
        # A residual SD grows to the size of the data when the predictions miss them altogether.
        has_grown = is_far & coordinates.is_log & (best.theta > start)
        is_inflated[typical] = has_grown[typical] & problem.is_residual_parameter
        # Parameters that are each undetermined may have a determined combination.
        is_far |= np.abs(best.compute_determined_displacement()) > _POOR_START_DISTANCE
        return best.is_on_plateau or best.has_structural_value(is_far) or bool(is_inflated.any())

    def add_pooled_starts(self, empty_trace: Trace, key: RandomKey) -> None:
        """Add starts from the data, and more while the residual error explains all the variation at the best."""
        for index in range(_MAX_POOLED_SEARCHES):
            search_key = key.derive_key(index)
            starts = search_pooled_starts(self.route.runtime, self.objective.subjects, _POOLED_START_COUNT, search_key)
            self.add_annealed_starts(
                starts, [empty_trace.copy_trace() for _ in starts], search_key.derive_key("annealing")
            )
            self.add_images()
            if not self.candidates or not is_dominated_by_noise(self.route.problem, self.get_best().theta):
                return

    def add_images(self) -> None:
        """Start again from each point that has the same typical curve as the best candidate."""
        if not self.candidates:
            return
        best = self.get_best()
        for index, theta in enumerate(self.route.detector.construct_images(best.theta)):
            if not any(known.is_near(theta, known.theta, _SAME_MAXIMUM_DISTANCE) for known in self.candidates):
                self.add_restart(best, theta, best.trace.copy_trace(), best.key.derive_key("image", index))

    def get_best(self) -> Candidate[S]:
        """Return the candidate with the lowest deviance on the user's side of any flip-flop."""
        if (candidates := tuple(self.candidates)) not in self._best:
            self._best[candidates] = candidates[int(self._compute_scores()[0].argmin()) if len(candidates) > 1 else 0]
        return self._best[candidates]

    def _compute_scores(self) -> tuple[Array, Mask]:
        """Return the candidates' deviances with a penalty for those that are flipped, and which those are."""
        deviances = np.nan_to_num([candidate.evaluation.deviance for candidate in self.candidates], nan=np.inf)
        is_flipped = self.route.detector.find_flipped_maxima([candidate.theta for candidate in self.candidates])
        penalty = compute_flip_flop_penalty(len(self.objective.subjects))
        is_diverging = [candidate.is_diverging for candidate in self.candidates]
        return np.where(is_diverging, np.finfo(float).max, deviances + is_flipped * penalty), is_flipped

    def add_ridge_starts(self) -> None:
        best = self.get_best()
        if best.trace.remaining_iterations >= _MIN_RIDGE_ITERATIONS:
            for index, theta in enumerate(list_ridge_starts(self.route.problem, best.theta, best.constraints)):
                self.add_restart(best, theta, best.trace.copy_trace(), self.key.derive_key("ridge", index))

    def add_timing_starts(self, empty_trace: Trace) -> None:
        best = self.get_best()
        for theta in list_timing_starts(self.route.problem, best.theta):
            self.add_restart(best, theta, empty_trace.copy_trace(), self.key.derive_key("correlation time"))

    def add_small_sd_starts(self, empty_trace: Trace) -> None:
        best = self.get_best()
        for index, theta in enumerate(list_small_sd_starts(self.route.problem, best.theta)):
            self.add_restart(best, theta, empty_trace.copy_trace(), self.key.derive_key("small SD", index))

    def add_proposed_starts(self, empty_trace: Trace) -> None:
        best, key = self.get_best(), self.key.derive_key("proposed")
        for index, theta in enumerate(self.route.propose_starts(self.objective, best.theta, best.state, key)):
            self.add_restart(best, theta, empty_trace.copy_trace(), key.derive_key(index))

    def add_active_starts(self, empty_trace: Trace) -> None:
        """If part of the model is idle at the best candidate, start again from points where that part is active."""
        best, key = self.get_best(), self.key.derive_key("active")
        constraints, coordinates = best.constraints, best.constraints.coordinates
        is_collapsed = coordinates.is_variance & (constraints.is_near_bound | constraints.is_unidentified)
        for index, theta in enumerate(
            draw_active_starts(self.route.problem, best.theta, best.standard_errors, key.create_generator())
        ):
            start = np.where(is_collapsed, coordinates.initial_theta, theta)
            self.add_restart(best, start, empty_trace.copy_trace(), key.derive_key(index))

    def select_contenders(self, user_trace: Trace) -> tuple[list[Candidate[S]], list[LocalMaximum]]:
        """Return the candidates that go on, best first, and the distinct maxima among the rest.

        The best on the other side of a flip-flop goes on to the second subset, so that its -2LL can be reported.
        """
        candidates, subject_count = self.candidates, len(self.objective.subjects)
        if len(candidates) == 1:
            return candidates, []
        deviances = -2 * np.array([candidate.evaluation.log_likelihoods for candidate in candidates])
        scores, is_flipped = self._compute_scores()
        scores -= _USER_START_ADVANTAGE * np.array([candidate.trace is user_trace for candidate in candidates])
        best, *others = np.argsort(scores, kind="stable").tolist()
        others = [index for index in others if not candidates[index].is_diverging]
        other_side = next((index for index in others if is_flipped[index] != is_flipped[best]), None)
        contenders, retained, maxima = [candidates[best]], [candidates[best]], []
        for index in others:
            candidate, differences = candidates[index], deviances[index] - deviances[best]
            # Points along one flat direction are not worth a refinement each.
            is_distinct = not any(
                all(
                    reference.is_near(candidate.theta, known.theta, _SAME_BASIN_DISTANCE, ignores_flat=True)
                    for reference in (known, candidate)
                )
                for known in retained
            )
            if self.has_all_subjects:
                goes_on = scores[index] < scores[best] + _FINALIST_EXCESS and is_flipped[index] == is_flipped[best]
                goes_on &= is_distinct and len(contenders) < _MAX_FINALISTS
            else:
                error = differences.std() * subject_count**0.5
                max_excess = max(_CONTENDER_EXCESS, _CONTENDER_ERROR_COUNT * error)
                is_small = subject_count < _SECOND_SUBSET_SIZE
                goes_on = index == other_side and is_small
                goes_on |= is_distinct and scores[index] < scores[best] + max_excess
            if goes_on:
                contenders.append(candidate)
                retained.append(candidate)
            elif index == other_side or (candidate.has_converged and is_distinct and np.isfinite(differences).all()):
                retained.append(candidate)
                is_flip_flop = bool(is_flipped[index] != is_flipped[best])
                maxima.append(LocalMaximum(candidate.theta, float(differences.sum()), subject_count, is_flip_flop))
        return contenders, maxima


def run_multistart(
    route: Route[S], start_count: int, options: ScoringOptions, trace: Trace, key: RandomKey
) -> Shortlist[S] | Failure:
    """Return the best starts, near their maxima on all the subjects, and the other maxima.

    `trace` records the user's start, and at the end takes the entries of the best.
    """
    problem, centre = route.problem, route.problem.parameterisation.initial_theta
    first_subjects, *later_subsets = _choose_nested_subsets(problem, key.derive_key("subsets"))
    empty_trace = trace.copy_trace()
    current = CandidateSet(route, first_subjects, options, key.derive_key("scoring"))
    starts = draw_starts(problem, start_count, key.derive_key("starts"))
    failure: Failure | None = None
    if not route.always_anneals:
        start = route.create_start(current.objective, centre, key.derive_key("init"))
        result = current.add_start(start, trace, key.derive_key("direct"))
        failure = result if isinstance(result, Failure) else None
        current.add_advanced_starts(starts[1:], empty_trace, key.derive_key("advanced"))
        current.add_images()
    if route.always_anneals or current.suggests_poor_start() or current.get_best().is_irregular:
        traces = [empty_trace.copy_trace() for _ in range(start_count)]
        traces[0] = trace if route.always_anneals else traces[0]
        failure = current.add_annealed_starts(starts, traces, key.derive_key("annealing")) or failure
        if route.always_anneals and current.candidates and current.suggests_annealing_bias():
            with suppress(np.linalg.LinAlgError):
                start = route.create_start(current.objective, centre, key.derive_key("init"))
                current.add_start(start, empty_trace.copy_trace(), key.derive_key("direct"))
        current.add_images()
    if start_count > 1 and problem.parameterisation.free_parameters and current.suggests_poor_start():
        current.add_pooled_starts(empty_trace, key.derive_key("pooled"))
    if failure and not current.candidates:
        return failure
    if start_count > 1:
        current.add_timing_starts(empty_trace)
        current.add_small_sd_starts(empty_trace)
        current.add_proposed_starts(empty_trace)
    # With an ODE solver, scoring along a flat direction is too expensive.
    if start_count > 1 and not problem.event_table.uses_ode_solver:
        current.add_active_starts(empty_trace)
    current.add_ridge_starts()
    return build_shortlist(current, later_subsets, options, trace, key)


def build_shortlist(
    current: CandidateSet[S], later_subsets: Sequence[IntArray], options: ScoringOptions, trace: Trace, key: RandomKey
) -> Shortlist[S] | Failure:
    """Take the best candidates of `current` on to each of `later_subsets`. See `run_multistart`."""
    route = current.route
    contenders, maxima = current.select_contenders(trace)
    for subjects in later_subsets:
        current = CandidateSet(route, subjects, options, key.derive_key("scoring", len(subjects)))
        results = [
            current.add_restart(candidate, candidate.theta, candidate.trace, current.key.derive_key(index))
            for index, candidate in enumerate(contenders)
        ]
        if isinstance(results[0], Failure):
            return results[0]
        contenders, dropped = current.select_contenders(trace)
        maxima += dropped
    best, *finalists = contenders
    shortlist = [(best.optimiser, trace), *((other.optimiser, other.trace.copy_trace()) for other in finalists)]
    trace.entries = best.trace.entries
    others = [m for m in maxima if m.is_flip_flop or not best.is_near(m.theta, best.theta, _SAME_BASIN_DISTANCE)]
    return Shortlist(shortlist, others, best.evaluation.deviance if len(current.candidates) > 1 else math.nan)


def _choose_nested_subsets(problem: Problem, key: RandomKey) -> list[IntArray]:
    """Return growing subsets that end with all the subjects. A few are enough to show the shape of the likelihood."""
    subjects, (min_size, max_size) = problem.observed_subjects, _FIRST_SUBSET_LIMITS
    for_observations = _FIRST_SUBSET_OBSERVATIONS / problem.observation_counts[subjects].mean()
    for_parameters = _SUBJECTS_PER_PARAMETER * len(problem.parameterisation.names)
    sizes = int(min(max(for_observations, for_parameters, min_size), max_size)), _SECOND_SUBSET_SIZE
    order = key.create_generator().permutation(subjects)
    return [np.sort(order[:size]) for size in sizes if _MIN_SUBSET_RATIO * size < len(subjects)] + [subjects]
