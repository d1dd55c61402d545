"""The curvature of the conditional log-likelihood in the fixed-effect-only parameters, by second differences."""

from __future__ import annotations

import numpy as np

from monro.optimisation.arrays import Array, IntArray
from monro.population.objectives.likelihood import ReplicatePool
from monro.population.objectives.replicates import MIN_REPLICATES
from monro.population.sampling.sampler import Sampler

# The step, in a typical subject's standard errors. An ODE solver's error needs a wider one.
_STEP, _ODE_STEP = 0.02, 0.05
# Where the data say nothing, the step is limited to this multiple of the Jacobian's.
_MAX_STEP_RATIO = 1e4
# With more directions than this, only every MIN_REPLICATES-th replicate takes second differences.
_MAX_DIRECTIONS_FOR_ALL_REPLICATES = 2


class SecondDifferencePlan:
    """The `directions` (subjects, count, n) of the differences, and the `interval` of replicates that take them.

    There is a direction for each fixed-effect-only input, or for each independent input if those are fewer.
    """

    def __init__(self, sampler: Sampler, linearised: Array, control_coefficients: Array) -> None:
        d, n = sampler.parameterisation.effect_count, sampler.parameterisation.active_count
        self._step = _ODE_STEP if sampler.problem.event_table.uses_ode_solver else _STEP
        self._max_steps = _MAX_STEP_RATIO * sampler.arrays.difference_steps[:n]
        # The effects follow each parameter, which is where its curvature varies least between draws.
        identities = np.broadcast_to(np.eye(n - d), (len(linearised), n - d, n - d))
        targets = np.concatenate([control_coefficients[:, d:], identities], axis=2)
        # `_coordinates` (subjects, n - d, count) has each target as a combination of the directions.
        if len(sampler.runtime.basis.independent) < n - d:
            self.directions, self._coordinates = self._choose_basis_directions(sampler, targets)
        else:
            steps, inverse_steps = self._choose_steps(linearised.mean(axis=0)[d:, d:], np.arange(d, n))
            self.directions, self._coordinates = steps @ targets, np.broadcast_to(inverse_steps, identities.shape)
        count = self.directions.shape[1]
        self.interval = 0 if n == d else 1 if count <= _MAX_DIRECTIONS_FOR_ALL_REPLICATES else MIN_REPLICATES

    def _choose_steps(self, information: Array, inputs: IntArray) -> tuple[Array, Array]:
        """Return a matrix with a step in `inputs` per row, and its inverse."""
        # Along coordinates, a steep direction's error would swamp the rest; so step along the information's axes.
        max_steps = self._max_steps[inputs]
        eigenvalues, axes = np.linalg.eigh(information * np.outer(max_steps, max_steps))
        lengths = np.minimum(self._step / np.sqrt(np.maximum(eigenvalues, 1e-300)), 1)
        return (axes * lengths).T * max_steps, axes / lengths / max_steps[:, None]

    def _choose_basis_directions(self, sampler: Sampler, targets: Array) -> tuple[Array, Array]:
        """Return directions that span the independent inputs, and the coordinates of `targets` in them."""
        (independent, dependent, weights), d = sampler.runtime.basis, sampler.parameterisation.effect_count
        information = sampler.arrays.gauss_newton[:, independent[:, None], independent].mean(axis=0)
        information[:d, :d] += sampler.arrays.prior_precision[0]
        steps, inverse_steps = self._choose_steps(information, independent)
        directions = np.zeros((len(targets), len(steps), targets.shape[2]))
        directions[:, :, independent] = steps
        equivalents = targets[:, :, independent] + targets[:, :, dependent] @ weights[sampler.subjects]
        return directions, equivalents @ inverse_steps

    def compute_hessians(self, pool: ReplicatePool, units: slice, differences: Array) -> Array:
        """Return a Hessian for every replicate, with the weighted mean and the noise of those that were measured."""
        if self.interval > 1:
            is_measured = np.arange(len(differences)) % self.interval == 0
            fractions = np.maximum(pool.compute_means(is_measured * 1.0), 1e-100)
            weights = is_measured / pool.broadcast_to_replicates(fractions)
            means = pool.broadcast_to_replicates(pool.compute_means((differences.T * weights).T))
            differences = means + ((differences - means).T * weights).T
        coordinates = pool.broadcast_to_replicates(self._coordinates[units])
        hessians: Array = coordinates @ differences @ coordinates.mT
        return hessians
