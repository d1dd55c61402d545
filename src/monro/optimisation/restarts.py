"""Newton refinement that calls no direction flat, and no coordinate bound, before searching along it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Generic

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array
from monro.optimisation.constraints import NEAR_BOUND_DISTANCE
from monro.optimisation.driver import Failure, Trace
from monro.optimisation.objective import ComparisonMode, Objective, S
from monro.optimisation.options import RefinementOptions, ScoringOptions, Tolerances
from monro.optimisation.quadratic import compute_whitening
from monro.optimisation.random_key import RandomKey
from monro.optimisation.range_scan import MAX_RESTART_EXCESS, RangeScan, RangeScanner
from monro.optimisation.secant import run_secant_scoring
from monro.optimisation.stages import Refinement, run_fisher_scoring, run_newton_refinement
from monro.optimisation.trust_region import OptimiserState

# A restart with fewer iterations left could not arrive again.
_MIN_RESTART_ITERATIONS = 6
_MAX_ROUNDS = 8
# In each round: how many restart points are evaluated, the increase in deviance under which one is optimised from
# (where draws are cheap, and where they are not), and how many are.
_CHEAP_LIMITS, _EXPENSIVE_LIMITS, _MAX_TRIALS = (24, 2 * MAX_RESTART_EXCESS), (3, 0.0), 4
_MAX_TRIAL_REFINEMENTS = 2
# After a larger decrease in deviance, Fisher scoring precedes the refinement.
_MIN_SCORING_JUMP = 10.0
# A score under this, in standard errors, does not keep a variance at zero.
_MIN_BINDING_SCORE = 0.15
# The largest increase in a log variance at a restart.
_MAX_LOG_INCREASE = 6.0
# A smaller part of a coordinate in the null space of the scoring information is rounding.
_MIN_NULL_FRACTION = 1e-5


@frozen_dataclass(eq=False)
class SearchResult(Generic[S]):
    """A refinement, and the scans around it. If they show a better point, it has a `failure_reason`."""

    refinement: Refinement[S]
    scans: Sequence[RangeScan]


@frozen_dataclass(eq=False)
class RangeSearch(Generic[S]):
    """Refines an estimate, and restarts from any better point that a scan of a flat or bound direction finds."""

    objective: Objective[S]
    scoring_options: ScoringOptions
    options: RefinementOptions

    def run_search(
        self, start: OptimiserState[S], trace: Trace, key: RandomKey, *, is_frozen: bool = False
    ) -> SearchResult[S] | Failure:
        """With `is_frozen`, the estimate stays at `start.theta`, and a better point only refutes its arrival."""
        result = run_newton_refinement(self.objective, start, self.options, trace, key, is_frozen=is_frozen)
        has_raised_variances = has_resumed = False
        for round_index in range(_MAX_ROUNDS + 1):
            if isinstance(result, Failure):
                return result
            round_key = key.derive_key("round", round_index)
            can_restart = not is_frozen and trace.remaining_iterations >= _MIN_RESTART_ITERATIONS
            can_restart &= round_index < _MAX_ROUNDS and not result.is_obstructed
            scans = self._scan_ranges(result, round_key) if can_restart or result.has_arrived else []
            if better := self._find_better_point(result, scans, round_key):
                if not can_restart:
                    return SearchResult(_refute_arrival(result, *better), scans)
                scan, decrease = better
                restarted = self._restart(result, scan.best_point, trace, round_key, decrease > _MIN_SCORING_JUMP)
                if isinstance(restarted, Refinement) and _is_better(result, restarted, self.options.tolerances):
                    return SearchResult(_refute_arrival(result, *better), scans)
                result = restarted
            elif can_restart and (improved := self._try_restart_points(result, scans, trace, round_key)):
                result = improved
            elif can_restart and not has_raised_variances and (theta := _raise_unbound_variances(result)).size:
                if self.options.has_expensive_information and self._returns_to_bounds(result, theta, trace, round_key):
                    break
                if not (raised := self._restart_unless_worse(result, theta, trace, round_key, False)):
                    break
                result, has_raised_variances = raised, True
            elif can_restart and not has_resumed and not result.has_arrived and not result.diagnostics.is_local:
                # The draws were spent on the way, as when a coordinate returns from far beyond its bound.
                if not (resumed := self._restart_unless_worse(result, result.optimiser.theta, trace, round_key, True)):
                    break
                result, has_resumed = resumed, True
            else:
                break
        assert not isinstance(result, Failure)
        return SearchResult(result, scans)

    def _scan_ranges(self, result: Refinement[S], key: RandomKey) -> list[RangeScan]:
        theta, state, scan_key = result.optimiser.theta, result.optimiser.objective_state, key.derive_key("scan")
        return RangeScanner(
            result.diagnostics,
            lambda points, mode: self.objective.compare_points(theta, points, state, mode, scan_key).changes,
            len(result.evaluation.log_likelihoods),
        ).scan_ranges()

    def _find_better_point(
        self, result: Refinement[S], scans: Sequence[RangeScan], key: RandomKey
    ) -> tuple[RangeScan, float] | None:
        """Return the scan whose minimum is confirmed to be the lowest, and the decrease in deviance there."""
        tolerance, optimiser = self.options.tolerances.deviance_decrease, result.optimiser
        if not (promising := [scan for scan in scans if scan.changes.min() < -tolerance]):
            return None
        points = np.array([scan.best_point for scan in promising])
        comparison = self.objective.compare_points(optimiser.theta, points, optimiser.objective_state, "precise", key)
        upper_limits = comparison.changes + 2 * comparison.errors
        best = int(upper_limits.argmin())
        return (promising[best], -float(comparison.changes[best])) if upper_limits[best] < -tolerance else None

    def _create_start(self, result: Refinement[S], theta: Array, key: RandomKey) -> OptimiserState[S]:
        state = self.objective.init(theta, key.derive_key("init"), result.optimiser.objective_state)
        return OptimiserState(theta, state, constraints=result.optimiser.constraints)

    def _restart(
        self, result: Refinement[S], theta: Array, trace: Trace, key: RandomKey, is_far: bool
    ) -> Refinement[S] | Failure:
        start = self._create_start(result, theta, key)
        if is_far:
            scoring = run_fisher_scoring(self.objective, start, self.scoring_options, trace, key.derive_key("scoring"))
            if isinstance(scoring, Failure):
                return scoring
            start = scoring.optimiser
        return run_newton_refinement(self.objective, start, self.options, trace, key.derive_key("refinement"))

    def _restart_unless_worse(
        self, result: Refinement[S], theta: Array, trace: Trace, key: RandomKey, is_far: bool
    ) -> Refinement[S] | None:
        """Return the refinement from `theta`, which `trace` then records, unless it fails or is worse than `result`."""
        trial_trace = trace.copy_trace()
        trial = self._restart(result, theta, trial_trace, key, is_far)
        if isinstance(trial, Failure) or _is_better(result, trial, self.options.tolerances):
            return None
        trace.entries = trial_trace.entries
        return trial

    def _returns_to_bounds(self, result: Refinement[S], theta: Array, trace: Trace, key: RandomKey) -> bool:
        """Return whether steps without the observed information undo the increases from `result` to `theta`."""
        start = OptimiserState(theta, result.optimiser.objective_state, constraints=result.optimiser.constraints)
        end = run_secant_scoring(self.objective, start, self.options, trace.copy_trace(), key.derive_key("secant"))
        return bool((end.theta - theta < math.log(NEAR_BOUND_DISTANCE))[theta != result.optimiser.theta].all())

    def _select_restart_points(
        self, result: Refinement[S], scans: Sequence[RangeScan], key: RandomKey
    ) -> list[tuple[Array, float]]:
        """Return the scans' restart points that are not far worse, best first, with their changes in deviance."""
        optimiser, is_unidentified = result.optimiser, result.diagnostics.constraints.is_unidentified
        # The variances that a plateau leaves unidentified restart from 1.
        points = [
            np.where(is_unidentified & scan.has_plateau, 0.0, theta)
            for scan in scans
            for theta in scan.list_restart_points()
        ]
        points = _list_cutoff_restarts(result, scans) + points
        if is_unidentified.any() and not self.options.has_expensive_draws:
            points.append(np.where(is_unidentified, 0.0, optimiser.theta))
        max_count, max_excess = _EXPENSIVE_LIMITS if self.options.has_expensive_draws else _CHEAP_LIMITS
        candidates = np.array(points[:max_count])
        if not points:
            return []
        # A large variance can give a unit another mode, which only the thorough comparison finds.
        mode: ComparisonMode = "precise" if is_unidentified.any() and not self.options.has_expensive_draws else "far"
        compare_points = partial(
            self.objective.compare_points, optimiser.theta, state=optimiser.objective_state, key=key
        )
        changes = compare_points(points=candidates, mode=mode).changes.copy()
        if self.options.has_expensive_draws and result.has_arrived and (is_better := changes < 0).any():
            # Along a ridge the rough comparison is noise, and each trial costs as much as the whole refinement.
            comparison = compare_points(points=candidates[is_better], mode="precise")
            changes[is_better] = comparison.changes + comparison.errors
        order = np.argsort(changes, kind="stable")
        return [(candidates[index], changes[index]) for index in order[changes[order] < max_excess][:_MAX_TRIALS]]

    def _try_restart_points(
        self, result: Refinement[S], scans: Sequence[RangeScan], trace: Trace, key: RandomKey
    ) -> Refinement[S] | None:
        """Optimise from each restart point, and return the first result that is better. `trace` then records it."""
        tolerances, refinement_count = self.options.tolerances, 0
        for index, (theta, change) in enumerate(
            self._select_restart_points(result, scans, key.derive_key("selection"))
        ):
            trial_key, trial_trace = key.derive_key("trial", index), trace.copy_trace()
            start = self._create_start(result, theta, trial_key)
            # Scoring may overshoot, so a point that is slightly better already is refined at once.
            if not -_MIN_SCORING_JUMP < change < -tolerances.deviance_decrease:
                scoring = run_fisher_scoring(self.objective, start, self.scoring_options, trial_trace, trial_key)
                if isinstance(scoring, Failure):
                    continue
                start, theta, state = scoring.optimiser, result.optimiser.theta, result.optimiser.objective_state
                if not self.objective.compare_points(theta, start.theta[None], state, "precise", key).changes[0] < 0:
                    continue
            if (refinement_count := refinement_count + 1) > _MAX_TRIAL_REFINEMENTS:
                break
            trial = self._refine_trial(result, start, trial_trace, trial_key.derive_key("refinement"))
            if trial is None:
                continue
            is_confirmed = trial.has_arrived and not result.has_arrived
            if _is_better(trial, result, tolerances) or (is_confirmed and not _is_better(result, trial, tolerances)):
                trace.entries = trial_trace.entries
                return trial
        return None

    def _refine_trial(
        self, result: Refinement[S], start: OptimiserState[S], trace: Trace, key: RandomKey
    ) -> Refinement[S] | None:
        """Return None on failure. Along a ridge a trial would use the whole budget, so it must first beat `result`."""
        if result.has_arrived and result.evaluation.mc_error:
            options = replace(self.options, budget=self.options.unidentified_budget)
            screened = run_newton_refinement(self.objective, start, options, trace, key.derive_key("screening"))
            if isinstance(screened, Failure) or not _is_better(screened, result, options.tolerances):
                return None
            start = screened.optimiser
        trial = run_newton_refinement(self.objective, start, self.options, trace, key)
        return None if isinstance(trial, Failure) else trial


def _list_cutoff_restarts(result: Refinement[S], scans: Sequence[RangeScan]) -> list[Array]:
    """A cut-off beyond the data leaves its coefficient arbitrary, so the scan of neither shows what both can do.

    Return points with the cut-off among the data, and the undetermined coefficients at zero or at their starts.
    """
    diagnostics, coordinates = result.diagnostics, result.diagnostics.constraints.coordinates
    is_idle = diagnostics.is_inseparable & ~(coordinates.is_discontinuous | coordinates.is_variance)
    neutral, points = np.where(coordinates.is_bounded, coordinates.initial_theta, 0.0), []
    for scan in scans:
        is_moved = scan.direction != 0
        if is_idle.any() and coordinates.is_discontinuous[is_moved].all() and not scan.find_limits():
            points += scan.list_points_past_edges(bool(coordinates.is_bounded[is_moved].any()))
    return [np.where(is_idle, neutral, point) for point in points]


def _is_better(first: Refinement[S], second: Refinement[S], tolerances: Tolerances) -> bool:
    error = math.hypot(first.evaluation.deviance_error, second.evaluation.deviance_error)
    return second.evaluation.deviance - first.evaluation.deviance > tolerances.deviance_decrease + 2 * error


def _refute_arrival(result: Refinement[S], scan: RangeScan, decrease: float) -> Refinement[S]:
    names = result.diagnostics.constraints.coordinates.names
    moved = ", ".join(names[index] for index in np.flatnonzero(scan.direction))
    reason = f"small changes in {moved} do not improve the fit, while larger ones decrease the -2LL by {decrease:.3g}"
    return replace(result, diagnostics=replace(result.diagnostics, failure_reason=reason), has_arrived=False)


def _raise_unbound_variances(result: Refinement[S]) -> Array:
    """A variance at zero with no score to keep it there may be at the end of a flat ridge.

    Return theta with each such variance one standard error higher, to see if it comes back; empty if there is none.
    """
    diagnostics, constraints = result.diagnostics, result.diagnostics.constraints
    # The distance that the other coordinates have left can lend it a score of up to the root of their decrease.
    min_score = _MIN_BINDING_SCORE + math.sqrt(diagnostics.deviance_decrease + diagnostics.deviance_decrease_noise)
    is_unbound = np.abs(diagnostics.curvature.derivatives.score) < min_score * constraints.root_information
    is_unbound &= constraints.is_near_bound & result.has_arrived
    if not is_unbound.any():
        return np.empty(0)
    # A logarithm is that of an SD on such a ridge if it is exactly collinear with a variance.
    null_basis = compute_whitening(constraints.scoring_information)[1]
    projections = null_basis @ null_basis[constraints.coordinates.is_variance].T
    is_collinear = (projections**2).sum(axis=1) > _MIN_NULL_FRACTION
    is_log_sd = constraints.coordinates.is_log & is_collinear
    is_unbound &= constraints.coordinates.is_variance | is_log_sd
    increases = is_unbound * np.minimum(-np.log(constraints.root_information) / (1 + is_log_sd), _MAX_LOG_INCREASE)
    return constraints.theta + increases if is_unbound.any() else np.empty(0)
