"""The deviance at several nearby thetas, from one batch of the inner objective's values at each node."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from monro.optimisation.arrays import Array
from monro.optimisation.objective import Request, S
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.groups.integration import GroupIntegral
from monro.population.objectives.groups.placement import measure_mismatch
from monro.population.objectives.groups.solver import GroupSolver, GroupState

# Beyond this mismatch the changes in the values would be extrapolated too far.
_MAX_MISMATCH = 1.0
_VALUE = Request("value")


def compare_nearby_points(solver: GroupSolver[S], points: Array, state: GroupState[S], key: RandomKey) -> Array:
    """Return the changes in deviance from the solution of `state`; NaN for a point that needs nodes of its own.

    A move that all the nodes share is one in the grouped parameters, so the subjects' covariates need not change.
    """
    assert state.solution is not None
    solution, conditional, changes = state.solution, solver.conditional, np.full(len(points), np.nan)
    leaves, inner_points, moved_nodes = solution.integral.leaves, conditional.convert_to_inner(points), {}
    nodes, sizes = leaves.nodes, solver.tree.leaves.sizes
    for index, point in enumerate(points):
        target = solver.predict_nodes(point, state)
        move = sizes @ (target.centres - nodes.centres) / sizes.sum()
        inner_points[index, conditional.shift_indices] += move
        if measure_mismatch(target, moved := nodes._replace(centres=nodes.centres + move)) < _MAX_MISMATCH:
            moved_nodes[index] = moved
    differences = []
    for shifts in nodes.compute_shifts().swapaxes(0, 1) if moved_nodes else ():
        objective, theta, inner = solver.move_inner(solution.theta, state, key, shifts)
        selected = inner_points[list(moved_nodes)]
        if (values := objective.compare_points(theta, selected, inner, "near", key).log_likelihoods) is None:
            values = np.array(
                [objective.evaluate(x, inner, _VALUE, key)[0].log_likelihoods for x in (theta, *selected)]
            )
        differences.append((values[1:] - values[0]).T)
    by_leaf = solver.sum_by_leaf(differences).transpose(2, 0, 1) if differences else ()
    slope_basis = nodes.rule.compute_slope_basis(nodes.rule.nodes)
    for (index, moved), difference in zip(moved_nodes.items(), by_leaf, strict=True):
        if np.isfinite(difference).all():
            scores = leaves.scores.copy()
            scores[:, :, leaves.shift_indices] += np.tensordot(difference, slope_basis, (1, 2)) @ leaves.inverse_factors
            changed = replace(leaves, nodes=moved, values=leaves.values + difference, scores=scores)
            integral = GroupIntegral(solver.tree, conditional.compute_loadings(points[index]), changed)
            changes[index] = 2 * (solution.integral.log_likelihoods - integral.log_likelihoods).sum()
    return changes
