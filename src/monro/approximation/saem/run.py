"""`run_saem`: SAEM on a user's own model, with its convergence check."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monro.approximation.convergence import Arrival, Verdict, build_unmeasured_arrival, judge
from monro.approximation.gains import Schedule
from monro.approximation.saem.callback_model import (
    Array,
    CallbackModel,
    MaximisationStep,
    SimulationStep,
)
from monro.approximation.saem.convex_hull import WeightedDraws
from monro.approximation.saem.local_model import NewtonStep
from monro.approximation.saem.recursion import SaemState, take_saem_step
from monro.approximation.saem.search import TOLERANCE, FixedPointSearch, SearchFailure
from monro.approximation.saem.standard_errors import CompleteLogLikelihood, estimate_covariance
from monro.approximation.schedules import Custom, ScheduleLike, convert_to_schedule
from monro.errors import InputError, NonFiniteValueError
from monro.formatting import format_aligned_rows
from monro.validation import validate_finite_array, validate_integer

_DEFAULT_ITERATIONS = 1000
_MIN_MAX_DRAWS = 10_000


@dataclass(frozen=True, eq=False)
class SaemResult:
    """The result of `run_saem`. What could not be measured is NaN.

    Attributes
    ----------
    estimate
        The parameters at the end of the run. They are always a result of the M-step.
    arrival
        The convergence check of `estimate`. Its `scale` is a lower bound on each standard error.
    fixed_point
        `estimate` plus the distance that the check measured: the fixed point of the EM map.
    mc_error
        The Monte Carlo standard error of `fixed_point`.
    covariance
        The inverse of the observed information. NaN without `log_likelihood`, or unless the run has arrived.
    missing_information
        The eigenvalues of the EM map's Jacobian, largest first: the fractions of the information that are missing.
        There is one for each direction in which the simulation moves the parameters.
    autocorrelation_time
        The number of successive draws that are worth one independent draw, in the slowest direction.
    statistics
        The sufficient statistics of which `estimate` is the M-step.
    path
        The initial parameters and those after each iteration, one per row.
    gains
        The gain of each iteration; NaN for an average or a Newton step.
    call_count
        The number of calls of the simulation step, including those of the check.
    """

    estimate: NDArray[np.float64]
    arrival: Arrival
    fixed_point: NDArray[np.float64]
    mc_error: NDArray[np.float64]
    covariance: NDArray[np.float64]
    missing_information: NDArray[np.float64]
    autocorrelation_time: float
    statistics: NDArray[np.float64]
    path: NDArray[np.float64]
    gains: NDArray[np.float64]
    call_count: int

    @property
    def verdict(self) -> Verdict:
        """The verdict on `estimate`: `"arrived"` if it is within a quarter of a standard error of the fixed point."""
        return self.arrival.verdict

    @property
    def se(self) -> NDArray[np.float64]:
        """The standard errors, from `covariance`."""
        return np.sqrt(self.covariance.diagonal())

    def __str__(self) -> str:
        columns = {"estimate": self.estimate, "se": self.se, "fixed point": self.fixed_point, "mc error": self.mc_error}
        columns = {name: values for name, values in columns.items() if not np.isnan(values).all()}
        rows = [
            [str(index), *(f"{value:.5g}" for value in row)]
            for index, row in enumerate(zip(*columns.values(), strict=True))
        ]
        summary = f"{len(self.gains):,} iterations, {self.call_count:,} draws"
        if np.isfinite(self.missing_information).any():
            summary += (
                f", missing information up to {self.missing_information[0]:.0%}, "
                f"autocorrelation time {self.autocorrelation_time:.2g}"
            )
        table = format_aligned_rows([["parameter", *columns], *rows], right_aligned=range(1, len(columns) + 1))
        return "\n".join([*table, summary, str(self.arrival)])


def run_saem(
    sample_statistics: SimulationStep,
    maximise_parameters: MaximisationStep,
    initial_parameters: ArrayLike,
    *,
    gain: ScheduleLike | Sequence[float] | NDArray[np.float64] | None = None,
    iterations: int | None = None,
    seed: int = 1,
    chains: int = 4,
    average: bool = True,
    log_likelihood: CompleteLogLikelihood | None = None,
    max_draws: int = 1_000_000,
) -> SaemResult:
    """Maximise the likelihood of a latent-variable model by stochastic approximation EM, and check the result.

    Parameters
    ----------
    sample_statistics
        Maps `(parameters, latent, generator)` to `(statistics, latent)`. It draws the latent variables given the data,
        exactly or by a Markov step from `latent`, and returns the complete-data sufficient statistics as a 1-D array.
        `latent` is None at the start of each chain, and may be anything that `copy.deepcopy` accepts. `generator` is a
        NumPy `Generator`.
    maximise_parameters
        The M-step, from statistics to a 1-D array of parameters. It is called only with weighted means of simulated
        statistics.
    initial_parameters
        A 1-D array.
    gain
        The gains of `S += gain * (s - S)`, between 0 and 1: a schedule or its text, a number, a function of the
        iteration (from 1) or a sequence. By default, a warm-up is followed by Newton steps on the measured Jacobian.
    iterations
        With `gain`, the number of iterations: by default 1,000, or the length of a sequence. Without it, a limit.
    seed
        The seed of `generator`.
    chains
        The number of Markov chains, whose statistics are averaged in each iteration. The default method and the check
        use at least 8.
    average
        With `gain`, whether the estimate is from the mean statistics of the last half of the run, instead of the last.
    log_likelihood
        Maps `(parameters, statistics)` to the complete-data log-likelihood, summed over the data. It is needed only for
        standard errors, and requires parameters with no equality constraint.
    max_draws
        The approximate limit on calls of `sample_statistics` by the default method or the check, at least 10,000.
        Standard errors may take as many again.

    Returns
    -------
    SaemResult
        The estimate, the verdict and their evidence.

    Raises
    ------
    InputError
        If an argument is invalid, or a callback returns a value that has the wrong shape or is not finite.
    """
    callbacks = {"sample_statistics": sample_statistics, "maximise_parameters": maximise_parameters}
    for name, callback in (callbacks | ({} if log_likelihood is None else {"log_likelihood": log_likelihood})).items():
        if not callable(callback):
            raise InputError(f"{name} is {callback!r}; it must be a function.")
    initial = validate_finite_array("initial_parameters", initial_parameters)
    if initial.ndim != 1 or not initial.size:
        raise InputError(f"initial_parameters has shape {initial.shape}; it must be a non-empty 1-D array.")
    iterations = None if iterations is None else validate_integer("iterations", iterations, 1)
    chains, seed = validate_integer("chains", chains, 1), validate_integer("seed", seed, 0)
    max_draws = validate_integer("max_draws", max_draws, _MIN_MAX_DRAWS)
    schedule = None
    if gain is not None:
        schedule, iterations = _convert_gain(gain, iterations)

    model = CallbackModel(sample_statistics, maximise_parameters, initial.size, chains, seed)
    # The recursion needs statistics to start from, which only a simulation can provide.
    states = [SaemState(model.sample_statistics(initial), initial)]
    final = None
    if schedule is not None and iterations is not None:
        final = _run_schedule(model, states, schedule, iterations, average)

    max_iterations = iterations if schedule is None and iterations is not None else math.inf
    search = FixedPointSearch(model, final or states[0], initial, max_draws, max_iterations)

    def get_final_state() -> SaemState | None:
        """Return the state to report, or None while the search may still improve it."""
        return search.states[int(max_iterations) - 1] if len(search.states) >= max_iterations else final

    try:
        outcome = search.locate_fixed_point(lambda step: _excludes_arrival(step, get_final_state()))
    except NonFiniteValueError as error:
        if get_final_state() is None:
            raise
        outcome = SearchFailure("The search for the fixed point from the estimate failed.", str(error))
    if schedule is None:
        states += search.states[:iterations]
    final = final or states[-1]

    gains = np.array([state.gain for state in states[1:]])
    unknown = np.full(initial.size, np.nan)
    step = outcome if isinstance(outcome, NewtonStep) else None
    arrival = _judge_estimate(final.parameters, outcome, schedule, gains)
    covariance, time = np.outer(unknown, unknown), search.mixing.autocorrelation_time
    if log_likelihood is not None and arrival.arrived:
        covariance = estimate_covariance(model, log_likelihood, search.states[-1], time, max_draws)
    return SaemResult(
        estimate=final.parameters,
        arrival=arrival,
        fixed_point=step.fixed_point if step else unknown,
        mc_error=step.mc_error if step else unknown,
        covariance=covariance,
        missing_information=step.missing_information if step else unknown,
        autocorrelation_time=time,
        statistics=final.statistics,
        path=np.array([state.parameters for state in states]),
        gains=gains,
        call_count=model.call_count,
    )


def _convert_gain(gain: ScheduleLike | Sequence[float] | Array, iterations: int | None) -> tuple[Schedule, int]:
    """Return the schedule and its number of iterations."""
    if isinstance(gain, str) or not hasattr(gain, "__len__"):
        return convert_to_schedule(gain), iterations or _DEFAULT_ITERATIONS
    gains = validate_finite_array("gain", gain)
    if gains.ndim != 1 or len(gains) < (iterations or 1):
        required = "" if iterations is None else f", and iterations is {iterations:,}"
        raise InputError(f"gain has shape {gains.shape}{required}; pass a flat sequence with one gain per iteration.")
    return Custom(lambda step: float(gains[step - 1]), "gain[step - 1]"), iterations or len(gains)


def _run_schedule(
    model: CallbackModel, states: list[SaemState], schedule: Schedule, iterations: int, is_averaged: bool
) -> SaemState:
    """Append the iterates to `states`, and return the result of the run."""
    stepper = schedule.start(at_most=1.0)
    for _ in range(iterations):
        states.append(take_saem_step(model, states[-1], stepper))
    if not is_averaged:
        return states[-1]
    later = np.array([state.statistics for state in states[iterations // 2 + 1 :]])
    statistics = WeightedDraws.create_uniform(later).mean
    return SaemState(statistics, model.maximise_parameters(statistics))


def _excludes_arrival(step: NewtonStep, final: SaemState | None) -> bool:
    """Whether `final` is so far from the fixed point that more draws would change neither verdict nor distance much."""
    if final is None or not step.is_usable:
        return False
    distances = np.abs(step.fixed_point - final.parameters) / step.scale
    errors = (step.mc_error + np.abs(step.distance) / 4) / step.scale
    return bool(np.any(distances - 4 * errors > TOLERANCE) and 4 * errors.max() < distances.max())


def _judge_estimate(
    estimate: Array, outcome: NewtonStep | SearchFailure, schedule: Schedule | None, gains: Array
) -> Arrival:
    if isinstance(outcome, SearchFailure):
        return replace(
            build_unmeasured_arrival(estimate.size, outcome.explanation, outcome.advice), tolerance=TOLERANCE
        )
    arrival = judge(
        outcome.fixed_point - estimate,
        outcome.mc_error,
        outcome.scale,
        tolerance=TOLERANCE,
        schedule=schedule,
        steps=len(gains),
        drift=1 - float(outcome.missing_information.max(initial=0)),
        gains=None if schedule is None else gains,
        names=[f"parameters[{index}]" for index in range(estimate.size)],
    )
    if arrival.arrived:
        return arrival
    if schedule is None:
        return replace(arrival, advice="Raise iterations or max_draws.")
    # Where much information is missing, even gains of 1 are slow.
    return replace(arrival, advice=f"{arrival.advice} Or leave out gain and iterations, for the accelerated default.")
