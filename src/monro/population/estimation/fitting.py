"""Fit a model to data, or assess given values."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Unpack

from monro.compiler import WorkerPool
from monro.data import Dataset, DataSource, LloqSpec, ReadOptions
from monro.frontends import load_model_and_data
from monro.kernels import DEFAULT_TOLERANCE, EventTable
from monro.models import Model
from monro.optimisation.driver import Trace
from monro.population.estimation.bound_starts import evaluate_on_bounds, move_inside_bounds
from monro.population.estimation.pipeline import run_preconditioned, run_routes
from monro.population.estimation.progress import Progress
from monro.population.problem.data_checks import validate_design, validate_observations
from monro.population.problem.penalty import Penalty
from monro.population.problem.preconditioning import Preconditioner
from monro.population.problem.problem import Problem
from monro.population.problem.stopwatch import Stopwatch
from monro.population.result.fit import Fit
from monro.population.result.settings import DEFAULT_STARTS, GainOption, Settings, resolve_settings


def fit(
    model: Model | str | os.PathLike[str],
    data: DataSource | None = None,
    *,
    start: Mapping[str, float] | None = None,
    method: str = "auto",
    covariance: str = "information",
    check_exact: bool = True,
    gain: GainOption = None,
    iterations: int | None = None,
    starts: int = DEFAULT_STARTS,
    seed: int = 1,
    threads: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    progress: bool = True,
    lloq: LloqSpec = None,
    **reading: Unpack[ReadOptions],
) -> Fit:
    """Estimate a model's parameters by maximum likelihood, and measure whether the maximum was reached.

    Parameters
    ----------
    model
        A model, or the path of a file that defines one.
    data
        A file, a pandas or polars table, or a `Dataset`. For a control stream, the default is the file of its $DATA.
    start
        Starting values that replace the model's, by label (`"cl"`, `"sd(cl)"`), on the natural scale. One that is
        on a bound, as in a boundary fit's `values`, is first moved inside its range.
    method
        `"auto"` maximises the exact likelihood by the cheapest route: a closed form, adaptive quadrature or SAEM.
        `"quadrature"`, `"newton"` (annealed stochastic EM, then Monte Carlo Newton steps) and `"classic"` (textbook
        SAEM) select a route. `"fo"`, `"foce"`, `"focei"` and `"laplace"` maximise NONMEM's approximations instead.
    covariance
        The source of the standard errors: `"information"` for the observed information; `"sandwich"` for the
        estimator that allows for a misspecified model, which is NONMEM's default; or `"scores"` for MATRIX=S.
    check_exact
        Whether an approximate method also measures how far its estimates are from the exact likelihood's maximum.
    gain
        A schedule, a constant, a schedule's text or a function of the step number. It multiplies the Fisher scoring
        steps of `"newton"`, and is the gain on the sufficient statistics of `"classic"`. Default: the method's.
        With a gain, `"auto"` means `"newton"`. The other methods take none.
    iterations
        The limit on iterations. Default: 200, or 2,000 for `"classic"`, which always takes them all.
    starts
        The number of starts, of which the first is yours. With 0, annealing is skipped, which suits a refit.
    seed
        The same seed gives the same numbers on any number of threads.
    threads
        The number of threads. Default: one per core.
    tolerance
        The ODE solver's relative tolerance, from 1e-12 to 1e-4, from which the fit finds the one that it needs.
    progress
        Whether a fit that takes over two seconds shows a progress line on standard error.
    lloq
        The lower limit of quantification, in the unit of DV: a number, a column name, or a mapping from endpoints to
        either. Lower values, cells such as `BLQ` and `<0.1`, and rows flagged by a column such as BLQ are censored.
    **reading
        Options of `read`.

    Returns
    -------
    Fit
        The estimates, their standard errors and the verdict. A fit that does not arrive is returned, not raised.

    Raises
    ------
    InputError
        If an option is invalid, or (`DataError`, `ModelError`) if some observation has no likelihood.
    KeyboardInterrupt
        On Ctrl-C. Its attribute `fit` holds the progress so far.
    """
    settings = resolve_settings(method, covariance, check_exact, seed, tolerance, starts, gain, iterations)
    model, dataset = load_model_and_data(model, data, lloq, reading)
    initial_model = move_inside_bounds(model.starting_at(start or {}), dataset)
    return _run_timed(initial_model, dataset, settings, threads, Progress() if progress else None)


def evaluate(
    model: Model | str | os.PathLike[str],
    data: DataSource | None = None,
    *,
    at: Mapping[str, float] | None = None,
    method: str = "auto",
    covariance: str = "information",
    check_exact: bool = True,
    seed: int = 1,
    threads: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    lloq: LloqSpec = None,
    **reading: Unpack[ReadOptions],
) -> Fit:
    """Compute -2LL, the individual estimates and the distance to the maximum at given values, without moving them.

    Use it to assess another program's estimates.

    Parameters
    ----------
    model
        A model, or the path of a file that defines one.
    data
        A file, a pandas or polars table, or a `Dataset`. For a control stream, the default is the file of its $DATA.
    at
        Values that replace the model's starting values, by label, on the natural scale. They may be on a bound.
    method
        The objective and its route, as in `fit`.
    covariance
        The source of the standard errors: `"information"` for the observed information; `"sandwich"` for the
        estimator that allows for a misspecified model, which is NONMEM's default; or `"scores"` for MATRIX=S.
    check_exact
        Whether an approximate method also measures how far its estimates are from the exact likelihood's maximum.
    seed
        The same seed gives the same numbers on any number of threads.
    threads
        The number of threads. Default: one per core.
    tolerance
        The ODE solver's relative tolerance, from 1e-12 to 1e-4.
    lloq
        The lower limit of quantification, as in `read`.
    **reading
        Options of `read`.

    Returns
    -------
    Fit
        A result whose estimates are the given values. It has arrived if they are at the maximum.

    Raises
    ------
    InputError
        If an option is invalid, or (`DataError`, `ModelError`) if some observation has no likelihood.
    """
    settings = resolve_settings(method, covariance, check_exact, seed, tolerance)
    model, dataset = load_model_and_data(model, data, lloq, reading)
    initial_model = model.starting_at(at or {})
    return evaluate_on_bounds(
        initial_model, dataset, lambda x: _run_timed(x, dataset, settings, threads, is_frozen=True)
    )


def _run_timed(
    model: Model,
    dataset: Dataset,
    settings: Settings,
    threads: int | None,
    progress: Progress | None = None,
    is_frozen: bool = False,
) -> Fit:
    start_time, compilation = time.perf_counter(), Stopwatch()

    def run_fit(preconditioner: Preconditioner, workers: WorkerPool) -> Fit:
        problem = Problem(preconditioner.event_table, workers, settings.tolerance, preconditioner.fitted)
        problem.compilation, problem.penalty = compilation, Penalty(preconditioner) if model.priors else None
        return run_routes(problem, preconditioner, settings, Trace(settings.iterations, progress), is_frozen)

    with WorkerPool(threads) as workers:
        with compilation.measure_block():
            event_table = EventTable(model, dataset)
            validate_design(event_table)
            validate_observations(event_table)
        try:
            result = run_preconditioned(event_table, lambda x: run_fit(x, workers), is_frozen)
        finally:
            if progress:
                progress.clear_line()
    estimate_seconds = time.perf_counter() - start_time - compilation.seconds
    seconds = {"compile": compilation.seconds, "estimate": estimate_seconds, "kernel": workers.elapsed_seconds}
    return replace(result, seconds=seconds)
