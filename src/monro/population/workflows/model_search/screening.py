"""The two tasks of a search: a screen, which is the first stage of a fit and has no verdict, and a full fit."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np

from monro.compiler import WorkerPool
from monro.data import Dataset
from monro.kernels import EventTable
from monro.optimisation.arrays import Array
from monro.optimisation.driver import Failure, Trace
from monro.optimisation.objective import Request
from monro.optimisation.options import ScoringOptions
from monro.optimisation.random_key import RandomKey
from monro.optimisation.stages import run_fisher_scoring
from monro.optimisation.trust_region import OptimiserState
from monro.population.estimation.fitting import fit
from monro.population.estimation.multistart import compute_flip_flop_penalty, run_multistart
from monro.population.estimation.sampling_route import SamplingRoute
from monro.population.objectives.monte_carlo import MonteCarloState
from monro.population.problem.parameterisation import Parameterisation
from monro.population.problem.problem import COMPARISON_TOLERANCE, Problem
from monro.population.result.settings import DEFAULT_STARTS
from monro.population.workflows.criteria import compute_corrected_bic
from monro.population.workflows.fit_summary import FitSummary, summarise_failure, summarise_fit
from monro.population.workflows.model_search.layout import Layout
from monro.population.workflows.model_search.library import ModelSpec
from monro.population.workflows.model_search.source import build_model
from monro.population.workflows.model_search.starts import Values

# The iterations of Fisher scoring before each decision on whether a start goes on.
_ROUND_LENGTHS = (4, 4, 4, 6, 10)
# A start is dropped if its deviance would exceed the limit by this, after this many times its predicted decrease and
# its last round's decrease.
_DROPPED_EXCESS, _EXTRAPOLATION_FACTOR = 4.0, 3.0
# After these rounds the prediction is at most the last round's decrease: across a flat ridge it is never realised.
_PREDICTED_ROUND_COUNT = 2
# A rough deviance that exceeds the limit by this, plus 1 per subject, is not measured again.
_UNMEASURED_EXCESS = 30.0
# The Monte Carlo error in the deviance of a model that is within the second number of the limit.
_DEVIANCE_ERROR, _PRECISE_EXCESS = 0.3, 10.0
# The solver's relative tolerance during scoring.
_SCORING_TOLERANCE = 5e-3
# Scoring ends with a smaller predicted decrease in deviance than the first, or decrease in a round than the second.
_TARGET_DECREASE, _MIN_ROUND_DECREASE = 0.4, 1.0
# Near the limit, the noise of one iterate could decide, so a run ends at the mean of a few more.
_AVERAGING_OPTIONS = ScoringOptions(max_iterations=5, target_decrease=0, noise_reversals=0, averaged_count=4)
# Another maximum is retained within this deviance of the best, if the logarithms of `ka` differ by the second number.
IMAGE_EXCESS, _MIN_IMAGE_DISTANCE = 20.0, 0.15
_MAX_FIT_ITERATIONS = 60


class Screen(TypedDict):
    """The result of a screen, whose `deviance` is infinite if it failed.

    `wald` has each SD's and residual parameter's Wald statistic for a variance of 0, and `pair_scores` the score
    statistic's signed root for each correlation. `deviances` are the subjects'.
    `image` is a close maximum with another rate of absorption.
    """

    deviance: float
    values: Values
    wald: dict[str, float]
    pair_scores: list[tuple[str, str, float]]
    deviances: NotRequired[list[float]]
    image: NotRequired[Values]


class FullFit(TypedDict):
    summary: FitSummary
    bicc: float
    values: Values
    deviances: list[float]


class ScreenTask(NamedTuple):
    """With an infinite `deviance_limit` there is no neighbour, so the one start is rough and gets a fit's search.

    A run whose deviance is under `image_limit` is repeated from the other points with the same typical curve.
    """

    layout: Layout
    spec: ModelSpec
    starts: Sequence[Values]
    deviance_limit: float
    image_limit: float = -math.inf


class _Run(NamedTuple):
    state: OptimiserState[MonteCarloState]
    # The lowest of the iterations' rough estimates.
    deviance: float
    is_dropped: bool


def screen_model(data: Dataset, seed: int, task: ScreenTask) -> Screen:
    """Approach the maximum from the task's starts, for as long as its deviance may be below the task's limit."""
    layout, spec, starts, deviance_limit, image_limit = task
    try:
        with WorkerPool(1) as workers, np.errstate(all="ignore"):
            models = [build_model(spec, layout, _raise_additive_sd(start, layout)) for start in starts]
            tables = [EventTable(model, data) for model in models]
            screener = _Screener(Problem(tables[0], workers), image_limit, RandomKey(seed))
            if math.isinf(deviance_limit):
                runs = screener.search_starts()
            else:
                runs = screener.race_starts([Parameterisation(x).initial_theta for x in tables], deviance_limit)
            if runs:
                screen = screener.summarise_run(runs[0], deviance_limit)
                screen["image"] = screener.find_image(runs)
                return screen
    except (ValueError, ArithmeticError):  # As where a proportional error meets a prediction of 0.
        pass
    return Screen(deviance=math.inf, values={}, wald={}, pair_scores=[])


def _raise_additive_sd(values: Values, layout: Layout) -> Values:
    return values | {"a": max(values.get("a", 0), 1.1 * layout.min_sd)}


class _Screener:
    def __init__(self, problem: Problem, image_limit: float, key: RandomKey) -> None:
        self._problem, self._image_limit, self._key = problem, image_limit, key
        self._route = SamplingRoute(problem)
        settings = problem.create_settings(_SCORING_TOLERANCE)
        self._objective = self._route.create_objective(problem.observed_subjects, settings)

    def search_starts(self) -> list[_Run]:
        shortlist = run_multistart(self._route, DEFAULT_STARTS, ScoringOptions(), Trace(200), self._key)
        return [] if isinstance(shortlist, Failure) else [_Run(shortlist.contenders[0][0], -math.inf, is_dropped=False)]

    def race_starts(self, thetas: Sequence[Array], deviance_limit: float) -> list[_Run]:
        """Return the runs, best first: from `thetas`, and from points with the same typical curve if it may win.

        As in a fit, slow absorption must be better by more than the random effects' distribution could explain.
        """
        runs: list[_Run] = []
        penalty = compute_flip_flop_penalty(len(self._objective.subjects))

        def add_run(theta: Array) -> None:
            scores = [run.deviance + penalty * self._is_flipped(run.state.theta) for run in runs]
            limit = min([deviance_limit + _DROPPED_EXCESS, *(x - penalty * self._is_flipped(theta) for x in scores)])
            if run := self._advance_start(theta, limit, self._key.derive_key("start", len(runs))):
                runs.append(run)
                runs.sort(key=lambda run: run.deviance + penalty * self._is_flipped(run.state.theta))

        for theta in thetas:
            add_run(theta)
        detector = self._route.detector
        if runs and not runs[0].is_dropped and runs[0].deviance < self._image_limit and detector.has_distribution_phase:
            for image in detector.construct_images(runs[0].state.theta):
                if self._is_flipped(runs[0].state.theta) or not detector.has_slow_absorption(image):
                    add_run(image)
        return runs

    def find_image(self, runs: Sequence[_Run]) -> Values:
        """Return the values of a run that is nearly as good as the first, with another `ka`; or no values."""
        best, *others = (self._problem.parameterisation.build_model(run.state.theta).starts for run in runs)
        for run, values in zip(runs[1:], others, strict=True):
            is_distinct = abs(math.log(values.get("ka", 1) / best.get("ka", 1))) > _MIN_IMAGE_DISTANCE
            if is_distinct and run.deviance < runs[0].deviance + IMAGE_EXCESS and not self._is_flipped(run.state.theta):
                return values
        return {}

    def _is_flipped(self, theta: Array) -> bool:
        """Return whether absorption is slower than elimination from the central compartment.

        The terminal rate would not do: beside a negligible slow compartment, a flip-flop passes for distribution.
        """
        values = dict(zip(self._problem.parameterisation.names, np.exp(theta).tolist(), strict=True))
        return "f" not in values and values.get("ka", math.inf) < values.get("cl", 0) / values["v"]

    def _advance_start(self, theta: Array, deviance_limit: float, key: RandomKey) -> _Run | None:
        trace = Trace(sum(_ROUND_LENGTHS) + 1)
        state, deviance = self._route.create_start(self._objective, theta, key.derive_key("init")), math.inf
        for round_index, length in enumerate(_ROUND_LENGTHS):
            options = ScoringOptions(max_iterations=length, target_decrease=_TARGET_DECREASE)
            result = run_fisher_scoring(self._objective, state, options, trace, key.derive_key(round_index))
            if isinstance(result, Failure):
                return None
            deviances = [entry.deviance for entry in trace.entries]
            state, deviance = result.optimiser, float(np.fmin.reduce(deviances, initial=math.inf))
            decrease = float(np.fmin.reduce(deviances[:-2], initial=deviances[0])) - deviance
            decrease += result.predicted_decrease
            round_decrease = min(deviances[:-length], default=math.inf) - deviance
            if round_index >= _PREDICTED_ROUND_COUNT:
                decrease = min(decrease, round_decrease)
            if deviance - _EXTRAPOLATION_FACTOR * decrease > deviance_limit:
                return _Run(state, deviance, is_dropped=True)
            if result.predicted_decrease < _TARGET_DECREASE or round_decrease < _MIN_ROUND_DECREASE:
                break
        return _Run(state, deviance, is_dropped=False)

    def summarise_run(self, run: _Run, deviance_limit: float) -> Screen:
        parameterisation, key = self._problem.parameterisation, self._key.derive_key("value")
        objective = replace(self._objective, settings=self._problem.create_settings(COMPARISON_TOLERANCE))
        state = run.state
        if not run.is_dropped and abs(run.deviance - deviance_limit) < _PRECISE_EXCESS:
            result = run_fisher_scoring(
                objective, state, _AVERAGING_OPTIONS, Trace(_MAX_FIT_ITERATIONS), key.derive_key("mean")
            )
            state = state if isinstance(result, Failure) else result.optimiser
        theta, chains = state.theta, state.objective_state
        values = parameterisation.build_model(theta).starts
        if run.deviance > deviance_limit + _UNMEASURED_EXCESS + len(objective.subjects):
            return Screen(deviance=run.deviance, values=values, wald={}, pair_scores=[])
        is_expensive = self._problem.event_table.uses_ode_solver
        if not is_expensive:
            chains = self._route.search_modes(objective, theta, chains, key.derive_key("modes"))
        evaluation, chains = objective.evaluate(theta, chains, Request("value"), key)
        if evaluation.deviance < deviance_limit + _PRECISE_EXCESS and evaluation.deviance_error > 2 * _DEVIANCE_ERROR:
            chains = self._route.search_modes(objective, theta, chains, key.derive_key("modes"))
            request = Request("value", math.inf if is_expensive else _DEVIANCE_ERROR)
            evaluation, chains = objective.evaluate(theta, chains, request, key.derive_key("precise"))
        assert state.constraints is not None
        information = state.constraints.scoring_information
        variances = np.linalg.inv(information + 1e-2 * np.eye(len(theta))).diagonal()
        # The coordinate of an SD is its log variance, and that of a residual parameter its logarithm.
        wald = np.where(parameterisation.coordinates.is_variance, 1, 0.25) / variances
        conditionals = objective.compute_conditionals(theta, chains)
        covariance = parameterisation.compute_covariance(theta)
        moments = conditionals.means[:, :, None] * conditionals.means[:, None] + conditionals.covariances - covariance
        precision = np.linalg.pinv(covariance)
        scores = precision @ moments @ precision
        roots = np.nan_to_num(scores.sum(axis=0) / np.sqrt((scores**2).sum(axis=0)))
        names = parameterisation.effect_names
        return Screen(
            deviance=float(np.nan_to_num(evaluation.deviance, nan=math.inf, posinf=math.inf, neginf=math.inf)),
            values=values,
            wald=dict(zip(parameterisation.names, wald.tolist(), strict=True)),
            pair_scores=[
                (names[i], names[j], float(roots[i, j])) for i, j in itertools.combinations(range(len(names)), 2)
            ],
            deviances=(-2 * evaluation.log_likelihoods).tolist(),
        )


def fit_model(data: Dataset, seed: int, layout: Layout, spec: ModelSpec, values: Values, attempt: int) -> FullFit:
    """Run `fit` from `values`, with a limit on its iterations. Each `attempt` has draws of its own."""
    try:
        model = build_model(spec, layout, values)
        result = fit(
            model, data, starts=0, iterations=_MAX_FIT_ITERATIONS, seed=seed + attempt, threads=1, progress=False
        )
    except (ValueError, ArithmeticError) as error:
        return FullFit(summary=summarise_failure(error), bicc=math.nan, values=values, deviances=[])
    return FullFit(
        summary=summarise_fit(result),
        bicc=compute_corrected_bic(result),
        values=result.fitted_model.starts,
        deviances=result.effects.contributions[np.unique(data.subject[data.observed])].tolist(),
    )
