"""The density that importance resampling draws from: a fit's likelihood times Jeffreys' measure.

That measure, the root of the determinant of the information, makes the result independent of how the parameters are
written. It vanishes on a plateau, such as that of a log variance towards zero, so the density is integrable. And to
second order it cancels the volume of the other parameters, so that a marginal density follows the profile likelihood.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from monro.compiler import WorkerPool
from monro.data import Dataset
from monro.kernels import EventTable
from monro.models import Model
from monro.optimisation.arrays import Array
from monro.optimisation.objective import Request
from monro.optimisation.random_key import RandomKey
from monro.population.estimation.routes import iterate_routes
from monro.population.problem.penalty import Penalty
from monro.population.problem.preconditioning import Preconditioner
from monro.population.problem.problem import Problem
from monro.population.workflows.refit_options import RefitOptions

# The Monte Carlo error to aim for in a point's -2LL. It costs a fraction 1 - exp(-error**2 / 4) of the effective size.
_TARGET_DEVIANCE_ERROR = 0.7
_MAX_REPEAT_COUNT = 32


class PointEvaluation(TypedDict):
    """The result of a task for one point. The keys are part of the file format."""

    # -2LL plus any penalty, and its Monte Carlo standard error. NaN where it could not be computed.
    deviance: float
    error: float
    # The logarithm of the determinant of the information.
    log_determinant: float


@dataclass(frozen=True, eq=False)
class _Estimate:
    deviance: float
    error: float
    information: Array


class ResamplingTarget:
    """The likelihood of `model` around its starting values, by the route `route_name`, in the engine's coordinates."""

    def __init__(self, model: Model, data: Dataset, options: RefitOptions, route_name: str, seed: int) -> None:
        self.preconditioner = preconditioner = Preconditioner(EventTable(model, data))
        problem = Problem(preconditioner.event_table, WorkerPool(1), options.tolerance, preconditioner.fitted)
        problem.penalty = Penalty(preconditioner) if model.priors else None
        self.centre, self._key = preconditioner.fitted.initial_theta, RandomKey(seed).derive_key("resampling")
        route = next(iterate_routes(problem, "newton" if route_name == "saem" else options.method))
        objective = route.create_objective(problem.observed_subjects, problem.create_settings())
        key = self._key.derive_key("centre")
        with np.errstate(all="ignore"):
            state = route.create_state(objective, self.centre, key.derive_key("init"), None)
            self._objective, state, _ = route.prepare_refinement(self.centre, state, key)
            self._state: Any = route.search_modes(self._objective, self.centre, state, key.derive_key("modes"))
            estimate = self._estimate_deviance(self.centre, 1, key)
        self.information = estimate.information
        # The count is the same at every point, since one that depended on a point's own draws would bias its weight.
        squared_ratio = np.nan_to_num(estimate.error / _TARGET_DEVIANCE_ERROR) ** 2
        self._repeat_count = int(np.clip(np.ceil(squared_ratio), 1, _MAX_REPEAT_COUNT))

    def _estimate_deviance(self, theta: Array, repeat_count: int, key: RandomKey) -> _Estimate:
        objective = self._objective
        state = objective.init(theta, key.derive_key("start"), self._state)
        evaluation, state = objective.evaluate(theta, state, Request("score"), key.derive_key("score"))
        if evaluation.derivatives is None:
            return _Estimate(evaluation.deviance, 0.0, np.full((len(theta), len(theta)), np.nan))
        information, evaluations = evaluation.derivatives.scoring_information, [evaluation]
        if evaluation.mc_error:  # The draws for a score are too few to measure their error.
            keys = (key.derive_key("value", index) for index in range(repeat_count))
            evaluations = [objective.evaluate(theta, state, Request("value"), own_key)[0] for own_key in keys]
        error = math.hypot(*(x.deviance_error for x in evaluations)) / len(evaluations)
        return _Estimate(sum(x.deviance for x in evaluations) / len(evaluations), error, information)

    @np.errstate(all="ignore")
    def evaluate_point(self, theta: Array, point_index: int) -> PointEvaluation:
        """Each point has its own random numbers, so that the errors are independent."""
        if (self.preconditioner.fitted.coordinates.clip_parameters(theta) != theta).any():
            return PointEvaluation(deviance=math.inf, error=0.0, log_determinant=-math.inf)
        try:
            estimate = self._estimate_deviance(theta, self._repeat_count, self._key.derive_key(point_index))
        except np.linalg.LinAlgError:
            return PointEvaluation(deviance=math.nan, error=math.nan, log_determinant=math.nan)
        log_determinant = float(np.linalg.slogdet(estimate.information)[1])
        return PointEvaluation(deviance=estimate.deviance, error=estimate.error, log_determinant=log_determinant)


def evaluate_points(
    model: Model, data: Dataset, options: RefitOptions, route_name: str, seed: int, first_index: int, points: Array
) -> list[PointEvaluation]:
    target = ResamplingTarget(model, data, options, route_name, seed)
    return [target.evaluate_point(theta, index) for index, theta in enumerate(points, first_index)]


def compute_log_targets(evaluations: list[PointEvaluation]) -> Array:
    """Return the logarithms of unbiased estimates of the density, less a constant; -inf where there is none.

    The estimate of a log-likelihood is unbiased, so its exponential is too high by the factor exp(variance / 2).
    """
    deviances, errors, log_determinants = np.array(
        [(x["deviance"], x["error"], x["log_determinant"]) for x in evaluations]
    ).T
    with np.errstate(invalid="ignore"):
        log_targets = (log_determinants - deviances) / 2 - errors**2 / 8
    return np.where(np.isfinite(log_targets), log_targets, -np.inf)
