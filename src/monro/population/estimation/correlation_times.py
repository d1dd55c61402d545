"""The parameters that set the correlation times of residuals, which have a false optimum at each extreme.

Far below the sampling interval the likelihood is flat. Far above a subject's follow-up, the error term imitates a
random effect, and replaces it.
"""

from __future__ import annotations

import numpy as np

from monro.compiler import Expr, evaluate_graph, find_symbols
from monro.models import Model
from monro.optimisation.arrays import Array, Mask
from monro.population.problem.error_checks import find_group_starts, iterate_components
from monro.population.problem.parameterisation import Parameterisation
from monro.population.problem.problem import Problem

# The changes of a coordinate among which a restart is chosen, in units of its step scale.
_OFFSETS = np.linspace(-30, 30, 121)


def _list_correlation_times(model: Model) -> list[Expr]:
    terms = (term for correlation in model.correlated_errors.values() for term in correlation.terms)
    return [term.correlation_time for term in terms if term.correlation_time is not None]


def find_timing_parameters(parameterisation: Parameterisation) -> Mask:
    """Return which free typical values are in a correlation time, and in no prediction."""
    model = parameterisation.model
    if symbols := set(find_symbols(_list_correlation_times(model))):
        predictions = [observation_model.prediction for observation_model in model.observation_models]
        symbols -= model.dynamics.trace_inputs([*predictions, *model.dynamics.state_formulas])
    return np.array([parameter.symbol in symbols for parameter in parameterisation.free_parameters], bool)


def list_timing_starts(problem: Problem, theta: Array) -> list[Array]:
    """If a correlation time at `theta` is at an extreme, return a start where it is the median sampling interval."""
    table, parameterisation, start = problem.event_table, problem.parameterisation, theta.copy()
    if not (is_timing := find_timing_parameters(parameterisation)).any():
        return []
    coordinates, symbols = parameterisation.coordinates, [x.symbol for x in parameterisation.free_parameters]
    for _, terms, rows in iterate_components(table):
        for term in terms:
            if term.correlation_time is None:
                continue
            used_symbols = set(find_symbols([term.correlation_time]))
            indices = np.flatnonzero(is_timing & [symbol in used_symbols for symbol in symbols])
            is_start = find_group_starts(table, term, rows)
            gaps = np.diff(table.dataset.time[rows])[~is_start[1:]]
            if not (indices.size and (gaps > 0).any()):
                continue
            interval, span = np.median(gaps[gaps > 0]), gaps.sum() / is_start.sum()
            # A bounded parameter sets the scale, and an unbounded one is more often a covariate's coefficient.
            index, points = indices[coordinates.is_bounded[indices].argmax()], np.tile(start, (len(_OFFSETS), 1))
            points[:, index] += _OFFSETS * coordinates.compute_step_scales(start)[index]
            times = _compute_typical_values(problem, term.correlation_time, points)
            if not interval / 2 < times[len(times) // 2] < span and (times > 0).any():
                start = points[np.nanargmin(np.abs(np.log(np.where(times > 0, times, np.nan) / interval)))]
    if (start == theta).all():
        return []
    variances = parameterisation.variances
    start[variances] = np.maximum(start, parameterisation.initial_theta)[variances]
    # The residual SD had the variation that the effects now take back.
    residuals = np.flatnonzero(problem.is_residual_parameter & coordinates.is_log[parameterisation.typical])
    start[residuals] = np.minimum(start, parameterisation.initial_theta)[residuals]
    return [coordinates.clip_parameters(start)]


def _compute_typical_values(problem: Problem, formula: Expr, thetas: Array) -> Array:
    """Return `formula` at each of `thetas` and the median covariates; NaN if it uses anything else."""
    table, inputs = problem.event_table, problem.parameterisation.compute_typical_inputs(thetas)
    values = {symbol: np.array(np.nan) for symbol in find_symbols([formula])}
    values |= {x.symbol: np.median(y) for x, y in zip(table.model.columns, table.covariates.T, strict=True)}
    values |= {x.symbol: np.asarray(x.convert_to_natural(inputs[:, k])) for k, x in enumerate(table.model.parameters)}
    return np.broadcast_to(evaluate_graph([formula], values)[0], len(thetas))
