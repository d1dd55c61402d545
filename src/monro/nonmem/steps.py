"""The $ESTIMATION and $COVARIANCE steps of a problem."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from monro.compiler import WorkerPool
from monro.data import Dataset
from monro.data.columns import BoolArray, FloatArray
from monro.errors import InputError
from monro.formatting import format_list
from monro.frontends.nonmem.initial_values import iterate_block_indices
from monro.frontends.nonmem.parameter_map import ParameterValues
from monro.frontends.nonmem.requests import EstimationStep
from monro.frontends.nonmem.stream import StreamProblem
from monro.kernels import EventTable, match_endpoints
from monro.models import Model
from monro.nonmem.elements import Uncertainty, convert_uncertainty, flatten_values
from monro.population.estimation.fitting import evaluate, fit
from monro.population.estimation.inference import validate_covariance
from monro.population.problem.problem import Problem
from monro.population.result.fit import Fit
from monro.population.result.parts import NOT_ARRIVED
from monro.population.result.settings import DEFAULT_STARTS

EVALUATED = "evaluated"
LOG_TWO_PI = math.log(math.tau)
MATRIX_NAMES = {"sandwich": "RSR", "information": "R", "scores": "S"}
# In standard errors: a local search that ends within this distance has found the region of a minimum.
_MAX_LOCAL_DISTANCE = 2.0
_ESTIMATORS = {"sandwich": "sandwich", "R": "information", "S": "scores"}


class RunOptions(NamedTuple):
    is_evaluation: bool
    starts: int | None
    seed: int
    threads: int | None
    progress: bool


class IndividualEtas(NamedTuple):
    """The conditional distributions, with a row per subject and a column per ETA."""

    modes: FloatArray
    means: FloatArray
    covariances: FloatArray


@dataclass(frozen=True, eq=False)
class StepResult:
    """`model` has the step's free parameters, which an evaluation's `fit` may have fixed."""

    problem: StreamProblem
    step: EstimationStep
    model: Model
    fit: Fit
    values: ParameterValues
    seconds: float
    uncertainty: Uncertainty | None = None
    covariance_note: str = ""  # How the covariance matrix differs from the requested one, or why there is none.

    @property
    def has_objective(self) -> bool:
        return math.isfinite(self.fit.minus_2_log_likelihood)

    @property
    def verdict(self) -> str:
        if not self.step.is_evaluation:
            return self.fit.verdict
        return EVALUATED if self.has_objective else NOT_ARRIVED

    @property
    def explanation(self) -> str:
        return "The objective was evaluated at the given values." if self.verdict == EVALUATED else self.fit.explanation

    @cached_property
    def is_normal(self) -> BoolArray:
        """Whether each record is an observation with F_FLAG 0."""
        dataset = self.fit.data
        is_normal, rows = dataset.observed.copy(), np.flatnonzero(dataset.observed)
        flags = np.array([x.is_additive_normal for x in self.model.observation_models])
        is_normal[rows] = flags[match_endpoints(self.model, dataset, rows)]
        return is_normal

    @cached_property
    def _requested_constants(self) -> FloatArray:
        """What LNTWOPI and OLNTWOPI add to each subject's objective."""
        counts = self._normal_counts * ("LNTWOPI" in self.step.options)
        eta_count = self.problem.specification.eta_count * ("OLNTWOPI" in self.step.options)
        return LOG_TWO_PI * (counts + eta_count * self.fit.observed_subjects)

    @property
    def _normal_counts(self) -> FloatArray:
        return np.bincount(self.fit.data.subject, self.is_normal).astype(float)

    @cached_property
    def objective(self) -> float:
        return self.fit.nonmem_objective + float(self._requested_constants.sum())

    @property
    def individual_objectives(self) -> FloatArray:
        return self.fit.effects.contributions - LOG_TWO_PI * self._normal_counts + self._requested_constants

    @property
    def is_fixed(self) -> BoolArray:
        """Whether each element is fixed. One that the likelihood does not use keeps its value, and yet is not fixed."""
        specification = self.problem.specification
        matrices = [np.ones((size, size), bool) for size in (specification.eta_count, specification.eps_count)]
        for matrix, blocks in zip(matrices, (specification.eta_blocks, specification.eps_blocks), strict=True):
            for block, indices in iterate_block_indices(blocks):
                matrix[np.ix_(indices, indices)] = block.is_fixed | (block.initial == 0)
        omega, sigma = matrices[:: -1 if specification.is_single_subject else 1]
        thetas = np.array([theta.is_fixed for theta in specification.thetas], float)
        return flatten_values(ParameterValues(thetas, 1.0 * omega, 1.0 * sigma)).astype(bool)

    @property
    def reports_etas(self) -> bool:
        return self.step.method != "fo" or "POSTHOC" in self.step.options

    @cached_property
    def etas(self) -> IndividualEtas:
        """An ETA that the likelihood does not use has the population's distribution."""
        effects, subject_count = self.fit.effects, len(self.fit.data.ids)
        eta_count, labels = self.problem.specification.eta_count, self.problem.parameter_map.effect_labels
        modes, means = np.zeros((2, subject_count, eta_count))
        covariances = np.tile(self.values.omega[:eta_count, :eta_count], (subject_count, 1, 1))
        pairs = [(index, effects.names.index(label)) for index, label in labels.items() if label in effects.names]
        targets, sources = np.array(pairs, np.int64).reshape(-1, 2).T
        modes[:, targets], means[:, targets] = effects.modes[:, sources], effects.means[:, sources]
        covariances[:, targets[:, None], targets] = effects.covariances[:, sources[:, None], sources]
        if effects.groups:
            names = [parameter.name for parameter in self.model.parameters if parameter.groups]
            for index in (index for index, label in labels.items() if label in names):
                modes[:, index] = means[:, index] = effects.groups.shifts[:, names.index(labels[index])]
        return IndividualEtas(modes, means, covariances)


def run_steps(
    problem: StreamProblem, steps: Sequence[EstimationStep], values: ParameterValues, options: RunOptions
) -> Iterator[StepResult]:
    """Run `steps`, each from the estimates of the one before it, and the first from `values`."""
    previous = None
    for step in steps:
        step = replace(step, is_evaluation=True) if options.is_evaluation else step
        previous = _run_step(problem, step, previous.values if previous else values, previous, options)
        yield previous


def _run_step(
    problem: StreamProblem,
    step: EstimationStep,
    values: ParameterValues,
    previous: StepResult | None,
    options: RunOptions,
) -> StepResult:
    start_time = time.perf_counter()
    problem, model, method = problem.prepare_step(step)
    request = problem.specification.covariance
    has_covariance = bool(request and model.free and not options.is_evaluation and step.options.get("NOCOV") != "1")
    estimator, note = choose_estimator(problem, model) if has_covariance else ("information", "")
    starts = problem.parameter_map.convert_to_model(values)
    model = model.starting_at({label: starts[label] for label in model.free})
    if previous and previous.problem is problem and _can_reuse_fit(previous, model, step, estimator, has_covariance):
        result = previous.fit
    elif step.is_evaluation:
        # Fixed parameters need no derivatives.
        result = evaluate(
            model if has_covariance else model.fixing(model.free),
            problem.dataset,
            method=method,
            covariance=estimator,
            check_exact=False,
            seed=options.seed,
            threads=options.threads,
        )
    else:
        is_continuation = bool(previous and previous.fit.free and previous.fit.arrived)
        result = _search_minimum(model, problem.dataset, method, estimator, is_continuation, options)
    if not step.is_evaluation:
        values = _update_values(problem, values, result)
    step_result = StepResult(problem, step, model, result, values, time.perf_counter() - start_time)
    return _add_uncertainty(step_result, note) if has_covariance else step_result


def _search_minimum(
    model: Model, dataset: Dataset, method: str, estimator: str, is_continuation: bool, options: RunOptions
) -> Fit:
    """The global search compiles the sampler, which often takes longer than a local search does in all."""
    run_fit = partial(fit, model, dataset, method=method, covariance=estimator, check_exact=False, seed=options.seed)
    run_fit = partial(run_fit, threads=options.threads, progress=options.progress)
    if options.starts is not None or (method == "auto" and not is_continuation):
        return run_fit(starts=DEFAULT_STARTS if options.starts is None else options.starts)
    local = run_fit(starts=0)
    if not _needs_global_search(local):
        return local
    # As in `fit`, a result that has not arrived must be better by 1 than one that has.
    results = run_fit(starts=DEFAULT_STARTS), local
    return min(results, key=lambda x: float(np.fmin(x.penalised_deviance + (not x.arrived), np.inf)))


def _needs_global_search(local: Fit) -> bool:
    """With an ODE solver that search costs many local ones, so it follows only one that ended far from a minimum."""
    if local.arrived and not local.inseparable:
        return False
    if not EventTable(local.model, local.data).uses_ode_solver:
        return True
    return not (local.arrived or local.arrival.bound < _MAX_LOCAL_DISTANCE)


def _update_values(problem: StreamProblem, values: ParameterValues, result: Fit) -> ParameterValues:
    return replace(problem.parameter_map, initial_values=values).convert_to_nonmem(result.values)


def _can_reuse_fit(
    previous: StepResult, model: Model, step: EstimationStep, estimator: str, has_covariance: bool
) -> bool:
    """The EM methods share one objective, so the result of one is also that of the next."""
    is_same_objective = previous.step.method == step.method and previous.model.priors == model.priors
    if not is_same_objective or (has_covariance and previous.fit.settings.covariance != estimator):
        return False
    if step.is_evaluation:
        return bool(previous.fit.free) or not has_covariance
    return previous.fit.arrived and not previous.step.is_evaluation


def choose_estimator(problem: StreamProblem, model: Model) -> tuple[str, str]:
    """Return the `covariance` option of `fit`, and a note if it is not the requested one."""
    request = problem.specification.covariance
    assert request
    is_default_r = problem.specification.is_single_subject and request.matrix == "sandwich"
    estimator = "information" if is_default_r else _ESTIMATORS[request.matrix]
    try:
        validate_covariance(Problem(EventTable(model, problem.dataset), WorkerPool(1)), estimator)
    except InputError:
        return "information", (
            f"The S matrix is singular, since there are too few subjects for {len(model.free)} parameters. "
            "The standard errors are those of MATRIX=R."
        )
    return estimator, ""


def _add_uncertainty(result: StepResult, note: str) -> StepResult:
    request, fit_result = result.problem.specification.covariance, result.fit
    assert request
    if fit_result.inseparable:
        groups = "; ".join(format_list(group) for group in fit_result.inseparable)
        return replace(result, covariance_note=f"There is no covariance matrix: the data do not determine {groups}.")
    if not (fit_result.arrived or "UNCONDITIONAL" in request.options):
        note = "There is no covariance matrix, since the values are not at a minimum. UNCONDITIONAL requests it anyway."
        return replace(result, covariance_note=note)
    if (uncertainty := convert_uncertainty(fit_result, result.problem.parameter_map)) is None:
        return replace(result, covariance_note="There is no covariance matrix: no parameter has a standard error.")
    if missing := [label for label in fit_result.free if not fit_result.estimates[label].se > 0]:
        note += f" The covariance matrix treats as fixed the parameters on a bound: {format_list(missing)}."
    return replace(result, uncertainty=uncertainty, covariance_note=note.strip())
