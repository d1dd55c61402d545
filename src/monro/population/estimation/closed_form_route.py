"""The route of the closed-form likelihood, which is cheap enough to try many starts without the sampler."""

from __future__ import annotations

from typing import cast

from monro.optimisation.arrays import Array
from monro.population.estimation.deterministic_route import DeterministicRoute
from monro.population.objectives.closed_form.objective import ClosedFormObjective, ClosedFormState
from monro.population.objectives.closed_form.row_model import find_row_model
from monro.population.objectives.protocol import PopulationObjective
from monro.population.problem.problem import Problem


class ClosedFormRoute(DeterministicRoute[ClosedFormState]):
    def find_maxima(self) -> list[Array]:
        return cast(ClosedFormObjective, self._get_full_objective()).find_maxima()

    def advance_starts(self, objective: PopulationObjective[ClosedFormState], starts: Array) -> Array:
        return cast(ClosedFormObjective, objective).advance_starts(starts)


def create_closed_form_route(problem: Problem) -> ClosedFormRoute | None:
    """Return the route, or None unless the graph shows that the likelihood has a closed form."""
    with problem.compilation.measure_block():
        return ClosedFormRoute("closed form", problem, ClosedFormObjective) if find_row_model(problem) else None
