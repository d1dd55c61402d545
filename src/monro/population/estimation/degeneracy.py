"""Points that look like a maximum to every local measure, and are not one."""

from __future__ import annotations

import numpy as np

from monro.optimisation.arrays import Array, IntArray, Mask
from monro.optimisation.constraints import StepConstraints
from monro.optimisation.objective import ComparisonMode, Request, S
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.protocol import PopulationObjective

# A parameter may be diverging if it has moved by fewer standard errors than the first of these, and is if moving as
# far again loses less log-likelihood than the second.
_MAX_DIVERGENT_DISTANCE, _MAX_ONWARD_LOSS = 3.0, 0.01
# Dividing a residual SD by e lowers the deviance by 2 for each row that is fitted exactly.
_MIN_EXACT_DECREASE = 1.0
# The near and far decreases in the logarithm of a residual SD at which that rate shows an unbounded likelihood. The
# second must be of the marginal likelihood: in a sparse design, given effects can fit any data closely.
_UNBOUNDED_CHECKS: tuple[tuple[float, ComparisonMode], ...] = (1.0, "conditional"), (10.0, "precise")
# Each such row adds 2 to the information and 0.5 to the predicted decrease, so more rows cannot pass for convergence.
_MAX_UNNOTICED_ROWS = 16


def find_divergent_parameters(
    objective: PopulationObjective[S], theta: Array, state: S, constraints: StepConstraints
) -> Mask:
    """Return the unbounded parameters whose maximum is at infinity, as when one arm of a trial has no event.

    Going back to the start costs far more than the local curvature predicts, and going on costs nothing.
    """
    problem = objective.problem
    indices, is_divergent = np.flatnonzero(problem.parameterisation.active_indices >= 0), np.zeros(len(theta), bool)
    displacements = theta - problem.parameterisation.initial_theta
    distances = np.abs(displacements) * constraints.root_information
    is_suspect = ~constraints.coordinates.is_bounded & (distances < _MAX_DIVERGENT_DISTANCE) & (displacements != 0)
    suspects = indices[is_suspect[indices]]

    def compute_gains(offsets: Array) -> Array:
        return -objective.compare_points(theta, theta + offsets, state, "conditional", RandomKey(0)).changes / 2

    if suspects.size and not problem.is_continuous:
        suspects = suspects[compute_gains(np.diag(displacements)[suspects]) > -_MAX_ONWARD_LOSS]
        if suspects.size:
            is_divergent[suspects] = compute_gains(-np.diag(displacements)[suspects]) < -1 - distances[suspects] ** 2
    return is_divergent


def is_unbounded_below(
    objective: PopulationObjective[S], theta: Array, state: S, constraints: StepConstraints, is_noise_free: bool
) -> bool:
    """Return whether the deviance keeps falling with the logarithm of a residual parameter that few rows inform."""
    problem = objective.problem
    is_suspect = objective.coordinates.is_log & (constraints.root_information**2 < 2 * _MAX_UNNOTICED_ROWS)
    indices = np.flatnonzero(problem.is_residual_parameter & is_suspect[problem.parameterisation.typical])
    for offset, mode in _UNBOUNDED_CHECKS:
        if indices.size and is_noise_free:
            # As an SD vanishes, subjects jump between modes by more than the decrease. The slope half way has no jump.
            slopes = [_compute_slope(objective, theta, state, index, offset / 2) for index in indices.tolist()]
            indices = indices[np.array(slopes) > _MIN_EXACT_DECREASE]
        elif indices.size:
            indices = indices[_find_exact_decreases(objective, theta, state, indices, offset, mode)]
    return bool(indices.size)


def _compute_slope(objective: PopulationObjective[S], theta: Array, state: S, index: int, offset: float) -> float:
    """Return the derivative of the deviance in the logarithm `index`, once that is lowered by `offset`."""
    point = theta - offset * np.eye(len(theta))[index]
    derivatives = objective.evaluate(point, state, Request("score"), RandomKey(0))[0].derivatives
    assert derivatives is not None
    return -2 * float(derivatives.score[index])


def _find_exact_decreases(
    objective: PopulationObjective[S], theta: Array, state: S, indices: IntArray, offset: float, mode: ComparisonMode
) -> Mask:
    """Return which of the logarithms `indices`, once lowered by `offset`, lower the deviance as an exact row does."""
    points = theta - offset * np.eye(len(theta))[indices]
    changes = objective.compare_points(theta, points, state, mode, RandomKey(0)).changes
    return changes < -_MIN_EXACT_DECREASE * offset


def diagnose_degeneracy(objective: PopulationObjective[S], theta: Array, state: S, constraints: StepConstraints) -> str:
    """Return why `theta` is no maximum although the steps have become small, or an empty string."""
    problem, coordinates = objective.problem, constraints.coordinates
    typical, magnitude = problem.parameterisation.typical, float(problem.typical_magnitudes.max())
    # A residual SD under this is the rounding of the data.
    is_rounding = theta < np.log(max(1e-11 * min(magnitude, 1), 1e-13 * magnitude))
    is_exact = problem.is_residual_parameter & (is_rounding & coordinates.is_log)[typical]
    if (indices := np.flatnonzero(is_exact & constraints.is_near_bound[typical])).size:
        # Derivatives that overflow also leave no information. Only at a true bound is the deviance level.
        is_exact[indices] = _find_exact_decreases(objective, theta, state, indices, 1.0, "conditional")
    if is_exact.any():
        name = coordinates.names[is_exact.argmax()]
        return f"the model fits the data exactly, so the likelihood grows without limit as {name} decreases"
    return ""
