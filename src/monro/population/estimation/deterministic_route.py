"""The route of any objective that has no Monte Carlo error."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.objective import Evaluation, Request, S
from monro.optimisation.options import RefinementOptions
from monro.optimisation.random_key import RandomKey
from monro.optimisation.trust_region import OptimiserState
from monro.population.estimation.ode_tolerance import choose_ode_tolerance
from monro.population.estimation.route import Route
from monro.population.objectives.protocol import (
    DeterministicObjective,
    NumericalError,
    PopulationObjective,
    ReloadableObjective,
)
from monro.population.problem.problem import LikelihoodSettings, Problem
from monro.population.sampling.sampler import Sampler

_VALUE = Request("value")


class DeterministicRoute(Route[S]):
    """`construct_objective` is the objective's class."""

    def __init__(
        self,
        name: str,
        problem: Problem,
        construct_objective: Callable[[Problem, IntArray, LikelihoodSettings], DeterministicObjective[S]],
        always_anneals: bool = False,
    ) -> None:
        super().__init__(name, problem, always_anneals)
        self._construct_objective = construct_objective
        self._objectives: dict[tuple[bytes, LikelihoodSettings], DeterministicObjective[S]] = {}

    @property
    def has_single_maximum(self) -> bool:
        return self._get_full_objective().has_single_maximum

    def _get_full_objective(self) -> DeterministicObjective[S]:
        return self.create_objective(self.problem.observed_subjects, self.problem.create_settings())

    def create_objective(self, subjects: IntArray, settings: LikelihoodSettings) -> DeterministicObjective[S]:
        """Objectives are cached, because one may begin with a pass over the data."""
        if not self.problem.event_table.uses_ode_solver:
            settings = self.problem.create_settings()
        if (key := (subjects.tobytes(), settings)) not in self._objectives:
            self._objectives[key] = self._construct_objective(self.problem, subjects, settings)
        return self._objectives[key]

    def discard_objectives(self) -> None:
        self._objectives.clear()

    def follow_covariates(
        self, objective: PopulationObjective[S], theta: Array, state: S, input_changes: Array, key: RandomKey
    ) -> tuple[PopulationObjective[S], S]:
        if isinstance(objective, ReloadableObjective):
            return objective, objective.reload_covariates(theta, state)
        return super().follow_covariates(objective, theta, state, input_changes, key)

    def create_state(self, objective: PopulationObjective[S], theta: Array, key: RandomKey, other: S | None) -> S:
        return objective.init(theta, key)

    def create_start(self, objective: PopulationObjective[S], theta: Array, key: RandomKey) -> OptimiserState[S]:
        theta = cast(DeterministicObjective[S], objective).improve_start(theta)
        return OptimiserState(theta, objective.init(theta, key))

    def adopt_start(self, objective: PopulationObjective[S], sampler: Sampler, index: int, key: RandomKey) -> S:
        return objective.init(sampler.thetas[index], key)

    def search_modes(self, objective: PopulationObjective[S], theta: Array, state: S, key: RandomKey) -> S:
        _, state = objective.evaluate(theta, state, _VALUE, key)
        _, better_state = self.verify_state(objective, theta, state)
        return state if better_state is None else better_state

    def prepare_refinement(
        self, theta: Array, state: S, key: RandomKey
    ) -> tuple[PopulationObjective[S], S, RefinementOptions]:
        objective, uses_ode_solver = self._get_full_objective(), self.problem.event_table.uses_ode_solver
        if uses_ode_solver:
            _, state = objective.evaluate(theta, objective.init(theta, key, state), _VALUE, key)
            conditionals = objective.compute_conditionals(theta, state)
            tolerance = choose_ode_tolerance(objective, theta, conditionals.modes, conditionals.covariances, key)
            objective = self.create_objective(objective.subjects, LikelihoodSettings(tolerance))
        return objective, state, RefinementOptions(has_expensive_draws=uses_ode_solver)

    def verify_state(
        self, objective: PopulationObjective[S], theta: Array, state: S
    ) -> tuple[NumericalError, S | None]:
        return cast(DeterministicObjective[S], objective).verify_state(theta, state)

    def evaluate_estimate(
        self, objective: PopulationObjective[S], theta: Array, state: S, has_jumped: bool, key: RandomKey
    ) -> tuple[Evaluation, S]:
        evaluation, state = objective.evaluate(theta, state, _VALUE, key)
        # A looser tolerance is enough to find the maximum, but no Monte Carlo error would hide its effect on the value.
        # The state stays that of `objective`, whose comparisons would otherwise each compute it again.
        if objective.settings.ode_tolerance > self.problem.tolerance:
            evaluation, _ = self._get_full_objective().evaluate(theta, state, _VALUE, key)
        return evaluation, state
