"""Points on a profile likelihood: Fisher scoring with one coordinate fixed."""

from __future__ import annotations

from dataclasses import replace
from typing import Generic

import numpy as np

from monro.approximation import Kesten, Power
from monro.frozen import frozen_dataclass
from monro.optimisation.arrays import Array, IntArray
from monro.optimisation.constraints import StepConstraints
from monro.optimisation.coordinates import Coordinates
from monro.optimisation.driver import Failure, Trace
from monro.optimisation.objective import Comparison, ComparisonMode, Evaluation, Objective, Request, S
from monro.optimisation.options import ScoringOptions, StepOptions
from monro.optimisation.random_key import RandomKey
from monro.optimisation.stages import run_fisher_scoring
from monro.optimisation.trust_region import OptimiserState, TrustRegion

# The radius lets a coordinate that is on its bound at the maximum leave it within the iterations. In a sparse design
# full scoring steps oscillate, which the gain damps.
PROFILE_OPTIONS = ScoringOptions(
    StepOptions(Kesten(Power(0.7, 1.0)), max_radius=2.0), max_iterations=6, target_decrease=0.5
)


@frozen_dataclass(eq=False)
class _ConstrainedObjective(Generic[S]):
    """An objective in which coordinate `index` has no score, and no information in common with the others."""

    objective: Objective[S]
    index: int

    @property
    def coordinates(self) -> Coordinates:
        return self.objective.coordinates

    def init(self, theta: Array, key: RandomKey, warm_start: S | None = None) -> S:
        return self.objective.init(theta, key, warm_start)

    def evaluate(self, theta: Array, state: S, request: Request, key: RandomKey) -> tuple[Evaluation, S]:
        evaluation, state = self.objective.evaluate(theta, state, request, key)
        if (derivatives := evaluation.derivatives) is None:
            return evaluation, state
        is_free = np.arange(len(theta)) != self.index
        mask, correction = np.outer(is_free, is_free) | np.eye(len(theta), dtype=bool), derivatives.hessian_correction
        derivatives = replace(
            derivatives,
            scores=derivatives.score[None] * is_free,
            scoring_information=derivatives.scoring_information * mask,
            hessian_correction=None if correction is None else correction * mask,
        )
        return replace(evaluation, derivatives=derivatives), state

    def compare_points(self, theta: Array, points: Array, state: S, mode: ComparisonMode, key: RandomKey) -> Comparison:
        return self.objective.compare_points(theta, points, state, mode, key)


def optimise_other_coordinates(
    objective: Objective[S],
    state: S,
    constraints: StepConstraints,
    points: Array,
    indices: IntArray,
    key: RandomKey,
    options: ScoringOptions = PROFILE_OPTIONS,
) -> Array:
    """Return each of `points` after a few steps in all the coordinates but its own of `indices`.

    `state` and `constraints` are those at the maximum. A point at which scoring fails is returned as it is.
    """
    results = points.copy()
    for row, index in enumerate(indices.tolist()):
        try:
            point_state = objective.init(points[row], key.derive_key("init"), state)
        except np.linalg.LinAlgError:
            continue
        start = OptimiserState(points[row], point_state, TrustRegion(options.step.max_radius), constraints)
        trace = Trace(options.max_iterations + 1)
        result = run_fisher_scoring(_ConstrainedObjective(objective, index), start, options, trace, key)
        if not isinstance(result, Failure):
            results[row] = np.where(np.arange(points.shape[1]) == index, points[row], result.optimiser.theta)
    return results
