"""The route of FO, FOCE, FOCEI and Laplace."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from monro.optimisation.arrays import Array
from monro.optimisation.driver import Failure, Trace
from monro.optimisation.objective import Request
from monro.optimisation.options import RefinementOptions
from monro.optimisation.quadratic import compute_whitening
from monro.optimisation.random_key import RandomKey
from monro.optimisation.trust_region import OptimiserState
from monro.population.estimation.annealed_em import run_annealed_em
from monro.population.estimation.deterministic_route import DeterministicRoute
from monro.population.objectives.approximate.approximation import APPROXIMATIONS
from monro.population.objectives.approximate.objective import ApproximateObjective, ApproximateState
from monro.population.objectives.modes.search import Thoroughness
from monro.population.objectives.protocol import PopulationObjective
from monro.population.problem.problem import Problem
from monro.population.sampling.sampler import Sampler

_Objective = PopulationObjective[ApproximateState]
# With an ODE solver, the limits on Newton's evaluations near the maximum, and on all. The steps before them have
# reached the maximum unless the objective is rough.
_MAX_NEAR_EVALUATIONS, _MAX_NEWTON_ITERATIONS = 2, 8
# In deviance. A margin that allows for noise would let steps oscillate across a curved ridge.
_REJECTION_MARGIN = 0.05
# In standard errors, the distances of the points that are tried beyond jumps; and the decrease in deviance that counts.
_NEIGHBOUR_DISTANCES, _MIN_NEIGHBOUR_DECREASE = (0.25, 0.5, 1.0, 2.0), 0.3


def _find_lower_neighbour(
    objective: ApproximateObjective, state: ApproximateState, thoroughness: Thoroughness, key: RandomKey
) -> Array | None:
    """Return the best point on the lines along which one coordinate moves and the others follow, if it is better."""
    coordinates = objective.coordinates
    evaluation, state = objective.evaluate(state.theta, state, Request("score"), key)
    derivatives = evaluation.derivatives
    assert derivatives is not None
    basis, _ = compute_whitening(derivatives.scoring_information)
    covariance = basis @ basis.T
    is_determined = covariance.diagonal() > 0
    directions = covariance[is_determined] / np.sqrt(covariance.diagonal()[is_determined, None])
    # A logarithm near its bound has a large standard error, over which the objective is not quadratic.
    directions /= np.abs(directions * coordinates.is_bounded).max(axis=1, keepdims=True, initial=1)
    offsets = [sign * distance * directions for distance in _NEIGHBOUR_DISTANCES for sign in (1, -1)]
    points = coordinates.clip_parameters(state.theta + np.concatenate(offsets))
    changes = np.nan_to_num(objective.search_points(state, points, "near", thoroughness).changes, nan=np.inf)
    return points[changes.argmin()] if changes.min(initial=0) < -_MIN_NEIGHBOUR_DECREASE else None


class ApproximateRoute(DeterministicRoute[ApproximateState]):
    """Raises an `InputError` if `method` cannot take the observations."""

    # The observed information costs two scores for each parameter.
    max_secant_runs = 3

    def __init__(self, problem: Problem, method: str) -> None:
        APPROXIMATIONS[method].validate_rows(problem.event_table)
        super().__init__(method, problem, partial(ApproximateObjective, method=method))

    def create_state(
        self, objective: _Objective, theta: Array, key: RandomKey, other: ApproximateState | None
    ) -> ApproximateState:
        """Far from the maximum, a thorough search would be wasted. One follows Fisher scoring."""
        return cast(ApproximateObjective, objective).create_local_state(theta)

    def follow_covariates(
        self, objective: _Objective, theta: Array, state: ApproximateState, input_changes: Array, key: RandomKey
    ) -> tuple[_Objective, ApproximateState]:
        """The kernels read the event table itself, except that FO's information has a copy."""
        if cast(ApproximateObjective, objective).approximation.is_linearised:
            return super().follow_covariates(objective, theta, state, input_changes, key)
        return objective, objective.init(theta, key, state)

    def create_start(self, objective: _Objective, theta: Array, key: RandomKey) -> OptimiserState[ApproximateState]:
        return OptimiserState(theta, self.create_state(objective, theta, key, None))

    def search_modes(
        self, objective: _Objective, theta: Array, state: ApproximateState, key: RandomKey
    ) -> ApproximateState:
        """One search both moves the modes and tries the other starts."""
        return objective.init(theta, key, state)

    def propose_restart(self, objective: _Objective, state: ApproximateState, key: RandomKey) -> Array | None:
        """The objective jumps where a mode crosses a kink or another becomes the highest, which can trap the optimiser.

        A lower point beyond a jump is the first choice. Otherwise annealed EM, which sees no kinks, gives the start.
        """
        has_kink = state.modes.is_on_kink.any()
        switches_modes = state.modes.is_multimodal.any()
        if not (has_kink or switches_modes):
            return None
        thoroughness = Thoroughness.MULTIMODAL if switches_modes else Thoroughness.NONE
        theta = _find_lower_neighbour(cast(ApproximateObjective, objective), state, thoroughness, key)
        if theta is not None or not has_kink:
            return theta
        sampler = Sampler(self.runtime, objective.subjects, state.theta[None])
        annealed = run_annealed_em(sampler, [Trace(sys.maxsize)], key)
        return None if isinstance(annealed, Failure) else annealed[0].theta

    def prepare_refinement(
        self, theta: Array, state: ApproximateState, key: RandomKey
    ) -> tuple[_Objective, ApproximateState, RefinementOptions]:
        objective, state, options = super().prepare_refinement(theta, state, key)
        options = replace(options, step=replace(options.step, rejection_margin=_REJECTION_MARGIN))
        if options.has_expensive_draws:
            options = replace(
                options, max_near_evaluations=_MAX_NEAR_EVALUATIONS, max_iterations=_MAX_NEWTON_ITERATIONS
            )
        return objective, state, options
