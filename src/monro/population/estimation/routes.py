"""Which route a fit takes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from monro.errors import ModelError
from monro.population.estimation.route import Route
from monro.population.estimation.sampling_route import SamplingRoute
from monro.population.objectives.quadrature.selection import is_quadrature_preferred, validate_effect_count
from monro.population.problem.problem import Problem
from monro.population.result.settings import APPROXIMATE_METHODS


def iterate_routes(problem: Problem, method: str) -> Iterator[Route[Any]]:
    """Yield the routes of `method`, cheapest first. A later one is tried if the one before it does not arrive."""
    if problem.event_table.model.mixture:
        from monro.population.estimation.mixture_route import iterate_mixture_routes

        return map(wrap_route, iterate_mixture_routes(problem, method, _iterate_likelihood_routes))
    is_grouped = bool(problem.event_table.model.parameter_index.group_levels)
    return map(wrap_route, (_iterate_group_routes if is_grouped else _iterate_likelihood_routes)(problem, method))


def wrap_route(route: Route[Any]) -> Route[Any]:
    """Return `route` inside a `RouteWrapper` for each feature of its model that changes the objective."""
    if not route.problem.penalty:
        return route
    from monro.population.estimation.penalised_route import PenalisedRoute

    return PenalisedRoute(route, route.problem.penalty)


def _iterate_group_routes(problem: Problem, method: str) -> Iterator[Route[Any]]:
    from monro.population.estimation.group_route import GroupRoute
    from monro.population.objectives.groups.conditional import ConditionalProblem

    if method == "classic":
        raise ModelError('The method "classic" does not take group effects (groups=). Use the default method.')
    conditional = ConditionalProblem(problem)
    for route in _iterate_likelihood_routes(conditional.inner, method):
        yield GroupRoute(conditional, route)


def _iterate_likelihood_routes(problem: Problem, method: str) -> Iterator[Route[Any]]:
    if method in APPROXIMATE_METHODS:
        from monro.population.estimation.approximate_route import ApproximateRoute

        yield ApproximateRoute(problem, method)
        return
    if method == "auto" and (route := _create_closed_form_route(problem)):
        yield route
        return
    if method == "quadrature" or (method == "auto" and is_quadrature_preferred(problem)):
        yield _create_quadrature_route(problem)
    if method != "quadrature":
        yield SamplingRoute(problem)


def _create_quadrature_route(problem: Problem) -> Route[Any]:
    from monro.population.estimation.deterministic_route import DeterministicRoute
    from monro.population.objectives.quadrature.objective import QuadratureObjective

    validate_effect_count(problem)
    return DeterministicRoute("quadrature", problem, QuadratureObjective, always_anneals=True)


def _create_closed_form_route(problem: Problem) -> Route[Any] | None:
    if problem.event_table.model.dynamics.states or not problem.is_continuous:
        return None  # This saves the import.
    from monro.population.estimation.closed_form_route import create_closed_form_route

    if (route := create_closed_form_route(problem)) or not problem.event_table.model.correlated_errors:
        return route
    from monro.population.estimation.filter_route import create_filter_route

    return create_filter_route(problem)
