"""The route of SAEM: the exact likelihood by importance sampling."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TypeAlias, cast

from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.objective import Evaluation, Request
from monro.optimisation.options import RefinementOptions, ReplicateBudget
from monro.optimisation.random_key import RandomKey
from monro.optimisation.trust_region import OptimiserState
from monro.population.estimation.initialisation import initialise_optimiser
from monro.population.estimation.ode_tolerance import choose_ode_tolerance
from monro.population.estimation.route import Route
from monro.population.objectives.monte_carlo import MonteCarloObjective, MonteCarloState
from monro.population.objectives.protocol import NumericalError, PopulationObjective
from monro.population.objectives.replicates import REFERENCE_SUBJECT_COUNT, scale_replicate_budget
from monro.population.problem.problem import LikelihoodSettings, Problem
from monro.population.sampling.local_proposals import update_local_proposals
from monro.population.sampling.sampler import ChainUpdate, Sampler

# Mean replicates per subject and iteration, for the step (if draws are cheap, and if not) and for standard errors.
_CHEAP_STEP_BUDGET, _STEP_BUDGET, _STANDARD_ERROR_BUDGET = 1024, 256, 64
_UNIDENTIFIED_STEP_BUDGET, _UNIDENTIFIED_STANDARD_ERROR_BUDGET = 16, 8
# The Monte Carlo error to aim for in -2LL. Where draws are cheap the aim is tighter, because a thin tail that no draw
# has reached is in no error estimate.
_DEVIANCE_ERROR, _CHEAP_DEVIANCE_ERROR = 0.11, 0.044

_Objective: TypeAlias = PopulationObjective[MonteCarloState]


class SamplingRoute(Route[MonteCarloState]):
    def __init__(self, problem: Problem) -> None:
        super().__init__("saem", problem, always_anneals=True)

    def create_objective(self, subjects: IntArray, settings: LikelihoodSettings) -> MonteCarloObjective:
        return MonteCarloObjective(self.runtime, subjects, settings)

    def create_state(
        self, objective: _Objective, theta: Array, key: RandomKey, other: MonteCarloState | None
    ) -> MonteCarloState:
        difference_steps = other.sampler.arrays.difference_steps if other else None
        return cast(MonteCarloObjective, objective).create_chains(theta, key, difference_steps)

    def follow_covariates(
        self, objective: _Objective, theta: Array, state: MonteCarloState, input_changes: Array, key: RandomKey
    ) -> tuple[_Objective, MonteCarloState]:
        sampler = state.sampler.copy_start()
        sampler.mode_search_thetas = state.sampler.mode_search_thetas
        sampler.compensate_covariates(input_changes)
        return objective, replace(
            state, sampler=sampler, control_moments=state.control_moments.copy(), check_theta=None
        )

    def create_start(self, objective: _Objective, theta: Array, key: RandomKey) -> OptimiserState[MonteCarloState]:
        return initialise_optimiser(cast(MonteCarloObjective, objective), theta, key)

    def adopt_start(self, objective: _Objective, sampler: Sampler, index: int, key: RandomKey) -> MonteCarloState:
        return MonteCarloState.create_state(sampler.copy_start(index))

    def search_modes(
        self, objective: _Objective, theta: Array, state: MonteCarloState, key: RandomKey
    ) -> MonteCarloState:
        state = state.move_state(theta)
        update_local_proposals(state.sampler, key)
        return state

    def prepare_refinement(
        self, theta: Array, state: MonteCarloState, key: RandomKey
    ) -> tuple[_Objective, MonteCarloState, RefinementOptions]:
        problem = self.problem
        objective = self.create_objective(problem.observed_subjects, problem.create_settings())
        state = self.search_modes(objective, theta, state, key.derive_key("modes"))
        if problem.event_table.uses_ode_solver:
            # The running moments may rest on very few draws.
            d, modes = problem.parameterisation.effect_count, objective.compute_conditionals(theta, state).modes
            covariances = -state.sampler.arrays.swept[:, :d, :d]
            tolerance = choose_ode_tolerance(objective, theta, modes, covariances, key.derive_key("tolerance"))
            objective = self.create_objective(objective.subjects, LikelihoodSettings(tolerance))
        return objective, state, self._choose_refinement_options()

    def verify_state(self, objective: _Objective, theta: Array, state: MonteCarloState) -> tuple[NumericalError, None]:
        return NumericalError(), None

    def evaluate_estimate(
        self, objective: _Objective, theta: Array, state: MonteCarloState, has_jumped: bool, key: RandomKey
    ) -> tuple[Evaluation, MonteCarloState]:
        state = state.move_state(theta)
        if has_jumped:
            state = replace(state, check_theta=None)
            update = ChainUpdate(newton_steps=1, markov_steps=4, forgetting_factor=0.5)
            state.sampler.advance_chains(update, objective.settings, key.derive_key("boundary"))
        state.sampler.advance_chains(ChainUpdate(newton_steps=2), objective.settings, key)
        # Beyond a few hundred subjects the aim widens, as the error of any estimate of -2LL must.
        growth = max(1.0, math.sqrt(len(objective.subjects) / REFERENCE_SUBJECT_COUNT))
        request = Request(
            "value", growth * (_CHEAP_DEVIANCE_ERROR if self.problem.has_cheap_draws else _DEVIANCE_ERROR)
        )
        return objective.evaluate(theta, state, request, key.derive_key("deviance"))

    def _choose_refinement_options(self) -> RefinementOptions:
        # In standard errors, the step's noise does not fall with the number of subjects, so neither does its budget.
        for_step = _CHEAP_STEP_BUDGET if self.problem.has_cheap_draws else _STEP_BUDGET
        subject_count = len(self.problem.observed_subjects)
        # The totals allow four full iterations and a dozen of the smallest; with unidentified parameters, three.
        return RefinementOptions(
            ReplicateBudget(for_step, scale_replicate_budget(_STANDARD_ERROR_BUDGET, subject_count), 4 * for_step + 50),
            ReplicateBudget(
                _UNIDENTIFIED_STEP_BUDGET,
                scale_replicate_budget(_UNIDENTIFIED_STANDARD_ERROR_BUDGET, subject_count),
                3 * _UNIDENTIFIED_STEP_BUDGET,
            ),
            has_expensive_draws=self.problem.event_table.uses_ode_solver,
        )
