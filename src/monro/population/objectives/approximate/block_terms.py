"""The terms of FO, FOCE and FOCEI where residuals are correlated, and their covariance matrix V has random effects.

A row's conditional mean has the regression b'r on the earlier residuals r. If b depends on the effects, differentiating
that mean gives another linearisation than NONMEM's, in which V is not differentiated together with r. With the
conditional SD s and u = r_row - b'r, a row's part of NONMEM's matrices is

    G' V^-1 G:                     grad(u) grad(u)' / s^2, with b held constant
    trace(V^-1 dV V^-1 dV) / 2:    (grad(b)' cov(r) grad(b) + 2 grad(s) grad(s)') / s^2

Each is a quadratic form in the gradients of a few values, which polarisation writes as weighted squares. The earlier
residuals are further carried variables. `CorrelatedError.lags` has a tuple for each: the residual, its coefficient in
b, and its covariances with all of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from monro.compiler import Expr, convert_to_expr, is_constant, make_symbol, sqrt, sum_terms
from monro.errors import ModelError
from monro.kernels import EventTable
from monro.models import Model
from monro.models.columns import TIME
from monro.models.continuous import Normal
from monro.models.dynamics import time_after_dose
from monro.models.error_filter import add_observation_updates
from monro.models.error_terms import CorrelatedError
from monro.models.mixture import CLASS_INDEX
from monro.population.problem.error_checks import find_group_starts, iterate_components

# The number of terms per row is quadratic in the size of a group, and their formulas' size is cubic.
MAX_GROUP_SIZE = 8


def count_lags(event_table: EventTable, is_linearised: bool = False) -> dict[int, int]:
    """Return, for each component whose V may depend on the effects, how many earlier residuals a row regresses on.

    Where it can, FO takes the other components too: its r, at zero effects, overstate the information on b.
    """
    model, counts = event_table.model, {}
    for component, terms, rows in iterate_components(event_table):
        correlations = [x for x in model.correlated_errors.values() if x.component == component]
        is_start = np.logical_and.reduce([find_group_starts(event_table, term, rows) for term in terms])
        count = int(np.diff(np.flatnonzero(is_start), append=len(rows)).max()) - 1
        if len(terms) == 1 and all(is_constant(x.independent_variance, 0) for x in correlations):
            count = min(count, 1)  # The last residual determines the term.
        if (is_linearised and count < MAX_GROUP_SIZE) or any(_depends_on_effects(model, x) for x in correlations):
            counts[component] = count
    return counts


def _depends_on_effects(model: Model, correlation: CorrelatedError) -> bool:
    constants = {TIME, time_after_dose, CLASS_INDEX, *(column.symbol for column in model.columns)}
    constants |= {x.symbol for x in model.parameters if not x.has_random_effect}
    constants |= {x.symbol for x in model.dynamics.carried}  # Their inputs are traced.
    return not constants >= model.dynamics.trace_inputs([correlation.marginal_variance, *correlation.persistences])


def validate_group_sizes(event_table: EventTable, method: str, alternative: str) -> None:
    if (group_size := 1 + max(count_lags(event_table).values(), default=0)) > MAX_GROUP_SIZE:
        raise ModelError(
            f'Where the residual SD depends on random effects, the method "{method}" can correlate groups of up to '
            f"{MAX_GROUP_SIZE} observations, or a series with one error term. A subject has {group_size} in one group. "
            f"LogNormal errors have no such limit. {alternative}"
        )


def add_lags(event_table: EventTable, lag_counts: dict[int, int]) -> EventTable:
    """Return the same events for a model that also carries the latest residuals of each component in `lag_counts`."""
    model = event_table.model
    dynamics, observations = model.dynamics, list(model.observations)
    for endpoint, (label, normal) in enumerate(observations):
        correlation = model.correlated_errors.get(endpoint)
        if isinstance(normal, Normal) and correlation and (lag_count := lag_counts.get(correlation.component)):
            lags, formulas = _build_lags(correlation, normal.residual, lag_count)
            observations[endpoint] = label, replace(normal, lowered_error=replace(correlation, lags=lags))
            dynamics = add_observation_updates(dynamics, label, formulas)
    extended = replace(model, dynamics=dynamics, observations=tuple(observations))
    return EventTable(extended, event_table.dataset, parent=event_table)


def _build_lags(
    correlation: CorrelatedError, residual: Expr, lag_count: int
) -> tuple[tuple[tuple[Expr, ...], ...], dict[Expr, Expr]]:
    """Return `CorrelatedError.lags`, and the updates that move each lag's variables to the next lag."""

    def make_variable(name: str, *indices: int) -> Expr:
        return make_symbol(f"<errors {correlation.component}: lag {name} {indices}>")

    def propagate_terms(name: str, lag: int) -> list[Expr]:
        return [persistence * make_variable(name, lag, k) for k, persistence in enumerate(correlation.persistences)]

    def apply_loadings(values: Sequence[Expr]) -> Expr:
        return sum_terms(x * y for x, y in zip(correlation.loadings, values, strict=True))

    # A lag's "weight" in each term's mean, and its "loading": its covariance with that term.
    formulas = {
        make_variable("residual", 0): residual,
        make_variable("covariance", 0, 0): correlation.marginal_variance,
    }
    for k, (gain, loading) in enumerate(zip(correlation.gains, correlation.loadings, strict=True)):
        formulas |= {make_variable("weight", 0, k): gain, make_variable("loading", 0, k): loading}
    lags = []
    for lag in range(lag_count):
        weights, loadings = propagate_terms("weight", lag), propagate_terms("loading", lag)
        covariances = [make_variable("covariance", *sorted((lag, other))) for other in range(lag_count)]
        lags.append((make_variable("residual", lag), coefficient := apply_loadings(weights), *covariances))
        if lag + 1 == lag_count:
            break
        formulas[make_variable("residual", lag + 1)] = make_variable("residual", lag)
        formulas[make_variable("covariance", 0, lag + 1)] = apply_loadings(loadings)
        formulas |= {make_variable("covariance", other + 1, lag + 1): covariances[other] for other in range(lag + 1)}
        for k, gain in enumerate(correlation.gains):
            formulas[make_variable("weight", lag + 1, k)] = weights[k] - gain * coefficient
            formulas[make_variable("loading", lag + 1, k)] = loadings[k]
    return tuple(lags), formulas


def _polarise_form(values: Sequence[Expr], matrix: Sequence[Sequence[Expr]]) -> list[Expr]:
    """Return values, each followed by a weight, whose weighted squares sum to `values' matrix values`."""
    pairs = [(values[i] + values[j], matrix[i][j]) for i, j in combinations(range(len(values)), 2)]
    pairs += [(values[i], row[i] - sum_terms([*row[:i], *row[i + 1 :]])) for i, row in enumerate(matrix)]
    return [expression for pair in pairs for expression in pair]


def count_precision_terms(lag_count: int) -> int:
    """Return how many of a row's first terms with frozen weights are normal residuals."""
    return 1 + 2 * lag_count


def list_block_terms(normal: Normal, has_frozen_weights: bool, lag_count: int) -> list[Expr]:
    """Return the terms of a row of any endpoint, in a model whose components have up to `lag_count` lags."""
    sd, correlation = normal.residual_sd, normal.correlated_error
    precision, lags = 1 / (sd * sd), correlation.lags if correlation else ()
    residual = normal.residual - correlation.mean if correlation and not lags else normal.residual
    coefficients = [convert_to_expr(1), *(-lag[1] for lag in lags)]
    terms = _polarise_form(
        [residual, *(lag[0] for lag in lags)], [[precision * x * y for y in coefficients] for x in coefficients]
    )
    if not has_frozen_weights:
        terms += _polarise_form([lag[1] for lag in lags], [[precision * x for x in lag[2:]] for lag in lags])
        return [*terms, sd, 2 * precision]
    # Residuals of 0 add only their log precision, and its information. Two with reciprocal precisions add only
    # information, which the scoring steps need about b.
    precisions = [precision]
    for index, (_, coefficient, *covariances) in enumerate(lags):
        scaled = coefficient * sqrt(covariances[index] * precision)
        precisions += [ratio := sqrt(1 + scaled * scaled) + scaled, 1 / ratio]
    precisions += [convert_to_expr(1)] * (count_precision_terms(lag_count) - len(precisions))
    return [*(x for precision in precisions for x in (convert_to_expr(0), precision)), *terms]
