"""Any objective plus the log prior."""

from __future__ import annotations

from dataclasses import replace
from typing import Generic

import numpy as np

from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.coordinates import Coordinates
from monro.optimisation.objective import Comparison, ComparisonMode, Derivatives, Evaluation, Request, S
from monro.optimisation.random_key import RandomKey
from monro.population.objectives.protocol import Conditionals, PopulationObjective
from monro.population.problem.penalty import Penalty
from monro.population.problem.problem import LikelihoodSettings, Problem


@frozen_dataclass(eq=False)
class PenalisedObjective(Generic[S]):
    """Each unit carries an equal part of the log prior.

    So a subset of the subjects has its maximum near that of all, and the units' scores sum to zero there.
    """

    inner: PopulationObjective[S]
    penalty: Penalty
    prior_weight: float = 1.0

    @property
    def coordinates(self) -> Coordinates:
        return self.inner.coordinates

    @property
    def problem(self) -> Problem:
        return self.inner.problem

    @property
    def subjects(self) -> IntArray:
        return self.inner.subjects

    @property
    def settings(self) -> LikelihoodSettings:
        return self.inner.settings

    @property
    def _weight(self) -> float:
        return self.prior_weight * len(self.subjects) / len(self.problem.observed_subjects)

    def init(self, theta: Array, key: RandomKey, warm_start: S | None = None) -> S:
        return self.inner.init(theta, key, warm_start)

    def compute_conditionals(self, theta: Array, state: S) -> Conditionals:
        return self.inner.compute_conditionals(theta, state)

    def evaluate(self, theta: Array, state: S, request: Request, key: RandomKey) -> tuple[Evaluation, S]:
        evaluation, state = self.inner.evaluate(theta, state, request, key)
        return self.add_penalty(evaluation, theta, request), state

    def add_penalty(self, evaluation: Evaluation, theta: Array, request: Request) -> Evaluation:
        """Return the result of this objective for an `evaluation` of `inner`."""
        log_prior = -self._weight * float(self.penalty.compute_values(theta)) / 2
        log_likelihoods = evaluation.log_likelihoods + log_prior / len(evaluation.log_likelihoods)
        derivatives = None if request.order == "value" else evaluation.derivatives
        if derivatives is not None and np.isfinite(log_prior):
            derivatives = self._add_derivatives(derivatives, theta, request.order == "information")
        return replace(evaluation, log_likelihoods=log_likelihoods, derivatives=derivatives)

    def _add_derivatives(self, data: Derivatives, theta: Array, has_hessian: bool) -> Derivatives:
        prior, observed = (
            self.penalty.compute_derivatives(theta, data.scoring_information.diagonal(), has_hessian),
            None,
        )
        if data.observed_information is not None and prior.observed_information is not None:
            observed = data.observed_information + self._weight * prior.observed_information
        return replace(
            data,
            scores=data.scores + self._weight * prior.scores / len(data.scores),
            scoring_information=data.scoring_information + self._weight * prior.scoring_information,
            observed_information=observed,
        )

    def compare_points(self, theta: Array, points: Array, state: S, mode: ComparisonMode, key: RandomKey) -> Comparison:
        comparison = self.inner.compare_points(theta, points, state, mode, key)
        penalties = self._weight * self.penalty.compute_values(np.concatenate([theta[None], points]))
        changes = comparison.changes + penalties[1:] - penalties[0]
        return Comparison(np.where(np.isnan(changes), np.inf, changes), comparison.errors)
