"""Damped Fisher scoring from many starts at once, which shows where each leads for little more than the cost of one."""

from __future__ import annotations

import numpy as np

from monro.compiler import evaluate_graph, find_symbols, sort_topologically
from monro.optimisation.arrays import Array
from monro.population.objectives.closed_form.evaluator import Evaluator
from monro.population.objectives.closed_form.row_model import read_columns
from monro.population.problem.problem import Problem

_MAX_ITERATIONS, _MAX_CUTOFF_COUNT = 15, 100
# Squared distances in standard errors: a start stops with a shorter step than the first, and is dropped within the
# second of a better one.
_CONVERGED_DISTANCE, _MERGE_DISTANCE = 0.1, 4.0
# That also takes a difference of less than this fraction of a large step.
_MAX_MERGE_FRACTION = 0.5
# Levenberg-Marquardt damping: a fraction of the information's diagonal, and of the inverse square of a large step.
_RELATIVE_DAMPING, _ABSOLUTE_DAMPING = 1e-4, 0.1
# The fraction that is retained of a step that made the fit worse, and the least that a step leaves of a variance.
_BACKTRACK_FRACTION, _MIN_VARIANCE_RATIO = 0.3, 0.2


def choose_cutoffs(problem: Problem, evaluator: Evaluator, theta: Array) -> Array:
    """Return the best result of moving each parameter that a condition compares with data across that data's range.

    The likelihood has a local maximum between many adjacent values, and which is the best depends on the others.
    """
    parameterisation, table = problem.parameterisation, problem.event_table
    indices = np.flatnonzero(parameterisation.coordinates.is_discontinuous).tolist()
    if not indices:
        return theta
    columns = read_columns(problem)
    comparisons = [node.args for node in sort_topologically(table.model.formulas) if node.op in ("less", "less_equal")]
    for index in indices:
        parameter = parameterisation.free_parameters[index]
        operands = [x for a, b in comparisons for x, y in ((a, b), (b, a)) if y is parameter.symbol]
        operands = [x for x in operands if (symbols := set(find_symbols([x]))) and symbols <= columns.keys()]
        values = np.unique([x[table.rows] for x in evaluate_graph(operands, columns)])
        cutoffs = (values[1:] + values[:-1]) / 2
        cutoffs = cutoffs[(cutoffs > parameter.low) & (cutoffs < parameter.high)]
        cutoffs = cutoffs[:: 1 + len(cutoffs) // _MAX_CUTOFF_COUNT]
        starts = np.tile(theta, (1 + len(cutoffs), 1))
        starts[1:, index] = parameter.convert_to_normal(cutoffs)
        theta = next(iter(advance_starts(problem, evaluator, starts)), theta)
    return theta


def advance_starts(problem: Problem, evaluator: Evaluator, starts: Array) -> Array:
    """Return the distinct thetas that `starts` lead to, best first. Correlations keep their values."""
    parameterisation = problem.parameterisation
    coordinates, typical, size = parameterisation.coordinates, parameterisation.typical, parameterisation.variances.stop
    (rows, columns), first_entry = evaluator.entries.T, len(evaluator.coordinate_inputs)
    membership = parameterisation.variance_membership
    entry_membership = (membership[:, rows] + membership[:, columns]).T * (1 + (rows != columns))[:, None] / 2
    jacobians = np.zeros((len(starts), evaluator.coordinate_count, size))
    jacobians[:, :first_entry, typical] = evaluator.coordinate_inputs[:, None] == parameterisation.active_indices
    # Steps are linear in the variances: a coordinate times this is the logarithm of one.
    powers = np.ones(size)
    powers[typical] = 2 * (problem.is_residual_parameter & coordinates.is_log[typical])
    is_variance, identity = powers > 0, np.eye(size)

    thetas, accepted, log_likelihoods = starts.copy(), starts.copy(), np.full(len(starts), -np.inf)
    is_running, is_distinct = np.ones((2, len(starts)), bool)
    for _ in range(_MAX_ITERATIONS):
        if not (running := is_running.nonzero()[0]).size:
            break
        factors = parameterisation.compute_covariance_factor(thetas[running])
        values, scores, information = evaluator.compute_totals(
            parameterisation.compute_typical_inputs(thetas[running]), factors
        )
        jacobian = jacobians[: len(running)]
        jacobian[:, first_entry:, typical.stop :] = (factors @ factors.mT)[:, rows, columns, None] * entry_membership
        information, scores = jacobian.mT @ information[:, 0] @ jacobian, scores[:, None] @ jacobian
        is_better = (values > log_likelihoods[running]) & np.isfinite(information).all(axis=(1, 2))
        worse, better = running[~is_better], running[is_better]
        thetas[worse] = accepted[worse] + _BACKTRACK_FRACTION * (thetas[worse] - accepted[worse])
        accepted[better], log_likelihoods[better] = thetas[better], values[is_better]
        information, scores = information[is_better], scores[is_better]

        max_steps = coordinates.compute_step_scales(thetas[better])[:, :size]
        damping = _RELATIVE_DAMPING * information.diagonal(0, 1, 2) + _ABSOLUTE_DAMPING * ~is_variance / max_steps**2
        steps = np.linalg.solve(information + (damping[:, None] + 1e-200) * identity, scores.mT)[:, :, 0]
        distances = (steps * scores[:, 0]).sum(axis=1)
        log_ratios = np.log(np.maximum(1 + powers * steps, _MIN_VARIANCE_RATIO)) / np.maximum(powers, 1)
        steps /= np.abs(steps * ~is_variance / max_steps).max(axis=1, keepdims=True, initial=1)
        thetas[better, :size] += np.where(is_variance, log_ratios, steps)
        thetas = coordinates.clip_parameters(thetas)

        offsets = (thetas - thetas[better, None])[:, :, :size]
        is_near = ((offsets @ information) * offsets).sum(axis=2) < _MERGE_DISTANCE
        # Along a flat direction, a distance in standard errors says nothing about where other maxima are.
        is_near &= (np.abs(offsets) * ~is_variance < _MAX_MERGE_FRACTION * max_steps[:, None]).all(axis=2)
        is_near &= ~offsets[:, :, coordinates.is_discontinuous[:size]].any(axis=2)
        is_distinct &= ~(is_near & is_distinct[better, None] & (log_likelihoods < values[is_better, None])).any(axis=0)
        is_running[better] = distances > _CONVERGED_DISTANCE
        is_running &= is_distinct & np.isfinite(log_likelihoods)
    order = np.argsort(-log_likelihoods, kind="stable")
    result: Array = accepted[order[(is_distinct & np.isfinite(log_likelihoods))[order]]]
    return result
