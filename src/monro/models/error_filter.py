"""Lowers shared error terms to carried variables, so that each observation is conditional on the earlier residuals.

The variables are a Kalman filter's: the terms' mean, and the part of their covariance (at first the identity) that the
residuals have explained. The product of the conditional densities is exactly the joint normal density, at a cost that
is linear in the rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import TypeAlias

import numpy as np

from monro.compiler import (
    Expr,
    compute_derivatives,
    convert_to_expr,
    evaluate_graph,
    exp,
    find_symbols,
    is_constant,
    make_symbol,
    maximum,
    sqrt,
    substitute_nodes,
    sum_terms,
    where,
)
from monro.errors import ModelError
from monro.models.carried_variables import CarriedVariable, Update
from monro.models.columns import DV, SD_FLOOR, TIME
from monro.models.continuous import Normal
from monro.models.dynamics import Dynamics
from monro.models.error_terms import CorrelatedError, ErrorTerm
from monro.models.expression_tree import collect_expressions
from monro.models.observation_model import ObservationModel

Endpoints: TypeAlias = tuple[tuple[str | None, ObservationModel], ...]
# A conditional variance below this fraction of the marginal one is the rounding error of a singular matrix.
_MIN_VARIANCE_FRACTION = 1e-14
_MIN_VARIANCE = 1e-200


def add_observation_updates(dynamics: Dynamics, label: str | None, formulas: Mapping[Expr, Expr]) -> Dynamics:
    """Return `dynamics` with these updates after each observation of an endpoint. A new variable resets to 0."""
    declared = {variable.symbol for variable in dynamics.carried}
    variables = (
        CarriedVariable(symbol, convert_to_expr(0), reset=True) for symbol in formulas if symbol not in declared
    )
    updates = (Update(symbol, formula, "observations", label) for symbol, formula in formulas.items())
    return replace(dynamics, carried=(*dynamics.carried, *variables), updates=(*dynamics.updates, *updates))


def lower_error_terms(
    dynamics: Dynamics, endpoints: Endpoints, terms: Mapping[Expr, ErrorTerm]
) -> tuple[Dynamics, Endpoints]:
    """Replace each `Normal.error`, a formula in the symbols of `terms`, by an SD or a `CorrelatedError`."""
    normals = {i: x for i, (_, x) in enumerate(endpoints) if isinstance(x, Normal) and x.error is not None}
    loadings = {index: _find_loadings(normal, terms) for index, normal in normals.items()}
    components = _group_shared_terms([{x for x in row if terms[x].is_shared} for row in loadings.values()])
    lowered = list(endpoints)
    for index, normal in normals.items():
        label, row = endpoints[index][0], loadings[index]
        independent_variance = sum_terms(row[x] * row[x] for x in row if not terms[x].is_shared)
        if (component := next((k for k, x in enumerate(components) if not x.isdisjoint(row)), None)) is None:
            lowered[index] = label, replace(normal, sd=sqrt(independent_variance), error=None)
            continue
        if normal.truncated_below is not None:
            raise ModelError("Correlated residuals cannot have truncated_below=. Use LogNormal, or omit error=.")
        shared = {symbol: term for symbol, term in terms.items() if symbol in components[component]}
        shared_loadings = tuple(row.get(symbol, convert_to_expr(0)) for symbol in shared)
        correlation, formulas = _build_filter_step(
            component, tuple(shared.values()), shared_loadings, independent_variance, normal
        )
        lowered[index] = label, replace(normal, error=None, lowered_error=correlation)
        dynamics = add_observation_updates(dynamics, label, formulas)
    if terms and not terms.keys().isdisjoint(find_symbols(collect_expressions((dynamics, tuple(lowered))))):
        raise ModelError("An error term can appear only in error= of Normal or LogNormal, as in Normal(f, a, error=e).")
    return dynamics, tuple(lowered)


def _find_loadings(normal: Normal, terms: Mapping[Expr, ErrorTerm]) -> dict[Expr, Expr]:
    """Return the coefficient of each term in the residual, `abs(sd) * error`."""
    error = convert_to_expr(normal.error)
    slopes = {x: compute_derivatives([error], x)[0] for x in find_symbols([error]) if x in terms}
    (offset,) = substitute_nodes([error], dict.fromkeys(slopes, 0.0))
    # A product such as `x * 0` need not be simplified, so the offset is tested by its values.
    rng = np.random.default_rng(0)
    (offsets,) = evaluate_graph([offset], {symbol: rng.uniform(0.1, 2, 16) for symbol in find_symbols([offset])})
    if not slopes or np.any(np.abs(offsets) > 0) or not terms.keys().isdisjoint(find_symbols(slopes.values())):
        raise ModelError(
            "error= must be a sum of terms from mo.error_term or mo.correlated_errors, each times any formula, as in "
            "error=a * e1 + b * f * e2. For a prediction times exp(e), use LogNormal."
        )
    scale = abs(convert_to_expr(normal.sd))
    return {symbol: scale * slope for symbol, slope in slopes.items() if not is_constant(slope, 0)}


def _group_shared_terms(endpoint_terms: Sequence[set[Expr]]) -> list[set[Expr]]:
    """Return the connected components of the terms, where those of one endpoint are connected."""
    components: list[set[Expr]] = []
    for symbols in filter(None, endpoint_terms):
        merged = symbols.union(*(component for component in components if component & symbols))
        components = [*(component for component in components if not component & symbols), merged]
    return components


def _build_filter_step(
    component: int, terms: tuple[ErrorTerm, ...], loadings: tuple[Expr, ...], independent_variance: Expr, normal: Normal
) -> tuple[CorrelatedError, dict[Expr, Expr]]:
    """Return the distribution of a residual of `normal`, and the value of each carried variable after its row."""

    def make_variable(name: str) -> Expr:
        return make_symbol(f"<errors {component}: {name}>")

    formulas, persistences, indices = dict[Expr, Expr](), list[Expr](), range(len(terms))
    groups = list(dict.fromkeys(term.within for term in terms if term.within is not None))
    group_variables = {group: make_variable(f"group {index}") for index, group in enumerate(groups)}
    formulas |= {variable: group for group, variable in group_variables.items()}
    for term in terms:
        persistence = convert_to_expr(1.0)
        if term.correlation_time is not None:
            # A period's first row has no earlier time, but the other variables are then 0.
            formulas[make_variable("time")], elapsed = TIME, abs(TIME - make_variable("time"))
            persistence = exp(-elapsed * (1 / where(elapsed == 0, 1, term.correlation_time)))
        if term.within is not None:
            persistence = where(term.within == group_variables[term.within], persistence, 0.0)
        persistences.append(persistence)

    means = [persistences[k] * make_variable(f"mean {k}") for k in indices]
    explained_variables = {
        (k, m): make_variable(f"explained {k} {m}") for k, m in combinations_with_replacement(indices, 2)
    }
    explained = {(k, m): persistences[k] * persistences[m] * x for (k, m), x in explained_variables.items()}
    # The conditional covariance of each term with the residual.
    covariances = [
        loadings[k] - sum_terms(explained[min(k, m), max(k, m)] * loadings[m] for m in indices) for k in indices
    ]
    mean = sum_terms(x * y for x, y in zip(loadings, means, strict=True))
    shared_variance = sum_terms(x * y for x, y in zip(loadings, covariances, strict=True))
    # A condition on a parameter would make the fit treat the likelihood as discontinuous, so these are maxima.
    rounding_error = _MIN_VARIANCE_FRACTION * sum_terms(x * x for x in loadings)
    sd = sqrt(maximum(shared_variance - rounding_error, 0) + independent_variance) + SD_FLOOR
    precision = 1 / maximum(sd * sd, rounding_error + _MIN_VARIANCE)
    gains = tuple(covariance * precision for covariance in covariances)
    # A simulated log-normal observation of 0 has no residual, and so says nothing about the terms.
    residual, has_residual = normal.residual, DV > 0 if normal.is_log_scale else convert_to_expr(True, "bool")
    innovation = where(has_residual, residual - mean, 0.0)
    formulas |= {make_variable(f"mean {k}"): means[k] + gains[k] * innovation for k in indices}
    for (k, m), variable in explained_variables.items():
        formulas[variable] = explained[k, m] + where(has_residual, gains[k] * covariances[m], 0.0)
    correlation = CorrelatedError(
        component, terms, loadings, independent_variance, tuple(persistences), mean, sd, gains
    )
    return correlation, formulas
