"""A start after Fisher scoring, and what can be said of it before refinement."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic

import numpy as np

from monro.optimisation.arrays import Array, Mask
from monro.optimisation.constraints import StepConstraints
from monro.optimisation.driver import Trace
from monro.optimisation.objective import Evaluation, Request, S
from monro.optimisation.quadratic import compute_whitening
from monro.optimisation.random_key import RandomKey
from monro.optimisation.trust_region import OptimiserState
from monro.population.estimation.degeneracy import diagnose_degeneracy, is_unbounded_below
from monro.population.estimation.route import Route
from monro.population.objectives.protocol import PopulationObjective

# For distances between candidates, the standard error of a logarithm or logit counts up to this.
_MAX_LOG_ERROR = 0.5
# A logarithm with less root information is on a plateau.
_MIN_ROOT_INFORMATION = 0.1


@dataclass(eq=False)
class Candidate(Generic[S]):
    optimiser: OptimiserState[S]
    constraints: StepConstraints
    trace: Trace
    has_converged: bool
    # Whether scoring ran out of iterations with a residual SD still falling.
    is_falling: bool
    route: Route[S]
    objective: PopulationObjective[S]
    key: RandomKey

    @cached_property
    def evaluation(self) -> Evaluation:
        # One chain that is trapped at a minor mode would add more to the deviance than separates two maxima.
        try:
            state = self.route.search_modes(self.objective, self.theta, self.state, self.key.derive_key("modes"))
            evaluation, state = self.objective.evaluate(self.theta, state, Request("value"), self.key)
        except np.linalg.LinAlgError:
            return Evaluation(np.full(len(self.objective.subjects), -np.inf))
        self.optimiser = replace(self.optimiser, objective_state=state)
        return evaluation

    @cached_property
    def is_diverging(self) -> bool:
        """Whether observations equal their predictions, so that the likelihood grows for ever as a residual SD falls.

        A few such rows give a small predicted decrease at every step, which looks like convergence.
        """
        if self.is_falling or diagnose_degeneracy(self.objective, self.theta, self.state, self.constraints):
            return True
        is_noise_free = self.evaluation.mc_error is None
        return is_unbounded_below(self.objective, self.theta, self.state, self.constraints, is_noise_free)

    @property
    def theta(self) -> Array:
        return self.optimiser.theta

    @property
    def state(self) -> S:
        return self.optimiser.objective_state

    @cached_property
    def standard_errors(self) -> Array:
        """From the scoring information; infinite for coordinates that have a part in its null space."""
        basis, null_basis = compute_whitening(self.constraints.scoring_information)
        return np.where((null_basis**2).sum(axis=1) > 1e-5, np.inf, np.sqrt((basis**2).sum(axis=1)))

    @property
    def is_irregular(self) -> bool:
        """Whether a typical value is discontinuous, undetermined or near a bound, or a variance is unidentified."""
        constraints, typical = self.constraints, self.route.problem.parameterisation.typical
        is_special = (
            constraints.coordinates.is_discontinuous | constraints.is_near_bound | np.isinf(self.standard_errors)
        )
        return bool(is_special[typical].any() or constraints.is_unidentified.any())

    @property
    def units(self) -> Array:
        """The scale of each coordinate: 1 for a logarithm or logit, and otherwise its magnitude."""
        coordinates = self.constraints.coordinates
        return np.where(coordinates.is_bounded, 1, np.abs(self.theta) + coordinates.magnitudes)

    @property
    def is_on_plateau(self) -> bool:
        """Whether a structural typical value has no effect on the likelihood."""
        return self.has_structural_value(self.constraints.root_information * self.units < _MIN_ROOT_INFORMATION)

    def find_moved_coordinates(self, min_distance: float) -> Mask:
        """Return those that are beyond this distance from the start: in a logarithm or logit, or else relatively."""
        coordinates = self.constraints.coordinates
        start = coordinates.initial_theta
        magnitudes = np.where(coordinates.is_bounded, 1, np.minimum(np.abs(start), np.abs(self.theta)))
        has_moved: Mask = (np.abs(self.theta - start) > min_distance * magnitudes) & (magnitudes > 0)
        return has_moved

    def compute_determined_displacement(self) -> Array:
        """Return the logarithms' move from the start, less its part along directions that the data do not determine."""
        coordinates, displacement = self.constraints.coordinates, np.zeros(len(self.theta))
        indices = np.flatnonzero(coordinates.is_log[self.route.problem.parameterisation.typical])
        eigenvalues, axes = np.linalg.eigh(self.constraints.scoring_information[np.ix_(indices, indices)])
        axes = axes[:, eigenvalues > 1]
        displacement[indices] = axes @ axes.T @ (self.theta - coordinates.initial_theta)[indices]
        return displacement

    def has_structural_value(self, mask: Mask) -> bool:
        """Return whether `mask` has a typical value that acts on the predictions, and has at most one bound."""
        problem, mask = self.route.problem, mask & ~self.constraints.coordinates.has_two_bounds
        return bool((mask[problem.parameterisation.typical] & ~problem.is_residual_parameter).any())

    @property
    def has_no_variability(self) -> bool:
        """Whether every variance is at zero, as when the residual error has absorbed a misfit."""
        is_variance = self.constraints.coordinates.is_variance
        return bool(is_variance.any() and self.constraints.is_near_bound[is_variance].all())

    def is_near(self, first: Array, second: Array, max_distance: float, ignores_flat: bool = False) -> bool:
        """Compare typical values only: maxima that differ in variances alone are rare, and annealing inflates those."""
        typical = self.route.problem.parameterisation.typical
        coordinates = self.constraints.coordinates
        # Along a flat direction the standard error is infinite, and says nothing about where other maxima are.
        magnitudes = np.abs(self.theta) + coordinates.magnitudes * (coordinates.initial_theta == 0)
        max_errors = np.inf if ignores_flat else np.where(coordinates.is_bounded, _MAX_LOG_ERROR, magnitudes)
        limits = np.minimum(self.standard_errors, max_errors)
        return bool((np.abs(first - second)[typical] <= max_distance * limits[typical]).all())
