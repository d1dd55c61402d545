"""One class of a mixture: an ordinary objective, in the mixture's coordinates and on the mixture's subjects."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from monro.optimisation.arrays import Array, IntArray, make_symmetric
from monro.optimisation.objective import ComparisonMode, Derivatives, Evaluation, Request
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.information import weight_units
from monro.population.objectives.protocol import PopulationObjective
from monro.population.problem.class_problems import ClassProblem

# The steps of the differences of scores: the longest in standard errors, and in a logarithm or logit.
_MAX_STEP, _MAX_BOUNDED_STEP = 0.03, 0.02


class Component:
    """The `objective` of the class `index`. `units` are the positions of its subjects among `subjects`."""

    def __init__(
        self, index: int, class_problem: ClassProblem, objective: PopulationObjective[Any], subjects: IntArray
    ) -> None:
        self.index, self.objective, self.units = index, objective, np.searchsorted(subjects, objective.subjects)
        self.coordinate_indices, self.effect_indices = class_problem.coordinate_indices, class_problem.effect_indices
        # Whether the objective applies `Request.unit_weights`. The compiled sums of the others do not.
        self.accepts_weights: bool = getattr(objective, "accepts_weights", False)

    def select_coordinates(self, theta: Array) -> Array:
        """Return the class's own theta. `theta` may have leading axes."""
        return np.ascontiguousarray(theta[..., self.coordinate_indices])

    def expand_matrices(self, matrices: Array, size: int) -> Array:
        """Return `matrices` (..., own coordinates, own coordinates) in the `size` coordinates of the mixture."""
        expanded = np.zeros((*matrices.shape[:-2], size, size))
        expanded[..., self.coordinate_indices[:, None], self.coordinate_indices] = matrices
        return expanded

    def evaluate_class(
        self, theta: Array, state: object, request: Request, weights: Array, key: RandomKey
    ) -> tuple[Evaluation, object]:
        """Evaluate the class at the mixture's `theta`. `weights` are the mixture's subjects' probabilities of it."""
        order = "score" if request.order == "information" and not self.accepts_weights else request.order
        request = replace(request, order=order, unit_weights=weights[self.units])
        return self.objective.evaluate(self.select_coordinates(theta), state, request, key.derive_key(self.index))

    def weight_derivatives(
        self, theta: Array, state: object, derivatives: Derivatives, weights: Array, needs_information: bool
    ) -> Derivatives:
        """Return the `derivatives` of `evaluate_class`, with matrices that are weighted in any case."""
        if self.accepts_weights:
            return derivatives
        weights = weights[self.units]
        # The scoring information hardly depends on the observations, so the mean weight serves every subject.
        weighted = Derivatives(derivatives.scores, weights.mean() * derivatives.scoring_information)
        if not needs_information:
            return weighted
        information = self._differentiate_scores(self.select_coordinates(theta), state, derivatives, weights)
        return replace(weighted, observed_information=information)

    def _differentiate_scores(self, theta: Array, state: object, derivatives: Derivatives, weights: Array) -> Array:
        """Return the weighted observed information of a deterministic objective, by central differences."""
        coordinates = self.objective.coordinates

        def compute_score(point: Array) -> Array:
            at_point = self.objective.evaluate(point, state, Request("score"), RandomKey(0))[0].derivatives
            assert at_point is not None
            score: Array = weight_units(at_point.scores, weights).sum(axis=0)
            return score

        scales = np.where(coordinates.is_bounded, _MAX_BOUNDED_STEP, coordinates.magnitudes + np.abs(theta))
        steps = np.fmin(_MAX_STEP / np.sqrt(np.abs(derivatives.scoring_information.diagonal())), scales)
        changes = np.array([compute_score(theta - step) - compute_score(theta + step) for step in np.diag(steps)])
        # The optimiser's steps are linear in variances and correlations, and these differences are not.
        curvatures: Array = coordinates.is_variance - coordinates.is_correlation * np.tanh(theta / 2)
        score = weight_units(derivatives.scores, weights).sum(axis=0)
        return make_symmetric(
            changes.reshape(len(theta), len(theta)) / (2 * steps[:, None]) + np.diag(score * curvatures)
        )

    def compare_subjects(
        self, thetas: Array, state: object, mode: ComparisonMode, key: RandomKey
    ) -> tuple[Array, Array | None]:
        """Return `Comparison.log_likelihoods` and `variances` for the mixture's `thetas`, the reference first."""
        thetas, key = self.select_coordinates(thetas), key.derive_key(self.index)
        comparison = self.objective.compare_points(thetas[0], thetas[1:], state, mode, key)
        if comparison.log_likelihoods is not None:
            return comparison.log_likelihoods, comparison.variances
        return np.array(
            [self.objective.evaluate(x, state, Request("value"), key)[0].log_likelihoods for x in thetas]
        ), None
