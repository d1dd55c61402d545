"""The optimiser's first state when it starts from the user's values alone."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from monro.optimisation.arrays import Array
from monro.optimisation.constraints import MIN_BOUND_DISTANCE, StepConstraints, compute_constraints
from monro.optimisation.random_key import RandomKey
from monro.optimisation.trust_region import OptimiserState
from monro.population.objectives.information import compute_scoring_information
from monro.population.objectives.monte_carlo import MonteCarloObjective, MonteCarloState

# A log variance is raised if it is further than the first of these under its floor, by at most the second at a time.
_MIN_DEFICIT, _MAX_INCREASE = 3.0, 60.0
_MAX_ROUNDS = 8


def measure_constraints(objective: MonteCarloObjective, state: MonteCarloState, key: RandomKey) -> StepConstraints:
    """Return the constraints at the state's theta, without estimating the likelihood."""
    theta, parameterisation = state.sampler.theta, state.sampler.parameterisation
    linearised = objective.adapt_proposals(state, key)
    information = compute_scoring_information(parameterisation, linearised, parameterisation.compute_jacobian(theta))
    return compute_constraints(objective.coordinates, theta, information)


def initialise_optimiser(
    objective: MonteCarloObjective, theta: Array, key: RandomKey
) -> OptimiserState[MonteCarloState]:
    """Start at `theta`. A variance so small that it would look flat for ever is raised until it does not."""
    parameterisation = objective.runtime.problem.parameterisation
    variances, difference_steps = parameterisation.variances, None
    for round_index in range(_MAX_ROUNDS):
        state = objective.create_chains(theta, key.derive_key("chains", round_index), difference_steps)
        constraints = measure_constraints(objective, state, key.derive_key("constraints", round_index))
        optimiser = OptimiserState(theta, state)
        roots = np.maximum(constraints.root_information, constraints.min_identified_root)
        deficits = np.log(MIN_BOUND_DISTANCE / roots)[variances]
        # An effect that the data say nothing about has no floor.
        curvatures = state.sampler.arrays.gauss_newton.diagonal(0, 1, 2).sum(axis=0)[: parameterisation.effect_count]
        is_too_small = (parameterisation.variance_membership @ curvatures > 0) & (deficits > _MIN_DEFICIT)
        if not is_too_small.any():
            break
        theta, difference_steps = theta.copy(), state.sampler.arrays.difference_steps
        theta[variances] += np.where(is_too_small, np.minimum(deficits, _MAX_INCREASE), 0)
    return replace(optimiser, constraints=constraints)
