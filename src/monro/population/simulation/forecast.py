"""Forecasts for individuals, conditional on their observations."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Unpack

import numpy as np
from numpy.typing import ArrayLike

from monro.compiler import Expr, WorkerPool
from monro.data import Dataset, DataSource, LloqSpec, ReadOptions
from monro.data.dataset import EVID_SAMPLE
from monro.errors import DataError, InputError
from monro.frontends import read_model_data
from monro.kernels import DEFAULT_TOLERANCE, EventTable
from monro.kernels.event_table import gather_ranges
from monro.models import Model
from monro.models.columns import DV, Column
from monro.population.problem.data_checks import validate_design, validate_observations
from monro.population.problem.error_checks import validate_added_times
from monro.population.problem.problem import Problem
from monro.population.sampling.conditional import WeightedEffectSampler, draw_conditional_effects
from monro.population.simulation.array_types import BoolArray, FloatArray, IntArray
from monro.population.simulation.distributions import build_population
from monro.population.simulation.evaluator import ModelEvaluator
from monro.population.simulation.feedback import FeedbackSampler, validate_sources
from monro.population.simulation.follow_up import pool_competing_hazards
from monro.population.simulation.forecast_statistics import STATISTIC_NAMES, find_residual_constants, summarise_draws
from monro.population.simulation.generators import create_generator
from monro.population.simulation.group_effects import IndependentSubjects, find_shift_priors
from monro.population.simulation.history import DerivedColumn
from monro.population.simulation.history_detection import detect_derived_columns
from monro.population.simulation.limits import resolve_limits
from monro.population.simulation.loading import ModelOrFit, inherit_dose_items, load_model_and_fit
from monro.population.simulation.outputs import (
    QuantityEvaluator,
    QuantitySelection,
    select_quantities,
    trace_curve_inputs,
)
from monro.population.simulation.parallel import map_blocks
from monro.population.simulation.records import (
    add_sample_times,
    build_key_columns,
    expand_endpoints,
    validate_design_size,
)
from monro.population.simulation.regimen_covariates import validate_regimen_covariates
from monro.population.simulation.sequential import BoundColumn, SequentialSampler, replace_derived_columns
from monro.population.simulation.simulator import MAX_VALUE_COUNT
from monro.population.simulation.weighted_quantiles import compute_weighted_quantiles
from monro.validation import validate_finite_array, validate_fraction, validate_integer, validate_length

if TYPE_CHECKING:
    import pandas as pd

# The approximate (samples + kernel inputs) * draws in one chunk of subjects. It bounds the memory use.
_CHUNK_VALUE_COUNT = 2**20
_RETAINED_VALUE_COUNT = 4_000_000  # Just under the 32 MiB that is the limit of glibc's mmap threshold.
_MAX_ADDED_ROW_COUNT = 5_000_000


def draw_individual_effects(
    event_table: EventTable, draw_count: int, seed: int, tolerance: float, workers: WorkerPool
) -> FloatArray:
    """Return (subjects, effects, draws) random effects, conditional on each subject's observations if it has any.

    In a mixture, each draw's effects are followed by its class.
    """
    if event_table.model.mixture:
        from monro.population.simulation.class_draws import draw_conditional_classes

        return draw_conditional_classes(event_table, draw_count, seed, tolerance, workers, draw_individual_effects)
    cholesky_factor: FloatArray = build_population(event_table).cholesky_factors[0]
    if len(event_table.rows) and len(cholesky_factor):
        problem = Problem(event_table, workers, tolerance)
        return draw_conditional_effects(problem, draw_count, validate_integer("seed", seed, 0, 2**63 - 1))
    shape = (len(event_table.dataset.ids), len(cholesky_factor), draw_count)
    return cholesky_factor @ create_generator(seed, "effects").normal(size=shape)


def forecast(
    source: ModelOrFit,
    data: DataSource,
    *,
    times: ArrayLike | None = None,
    level: float = 0.9,
    draws: int = 2000,
    seed: int = 1,
    at: Mapping[str, float] | None = None,
    quantities: QuantitySelection = None,
    threads: int | None = None,
    lloq: LloqSpec = None,
    **reading: Unpack[ReadOptions],
) -> pd.DataFrame:
    """Forecast each individual's profile, conditional on that individual's observations.

    The population values are treated as known. A carried variable or a column that is computed from earlier
    observations follows the simulated ones: each sample after a subject's last observation is a further visit.

    A group that the fit has keeps its estimated effects, with their uncertainty. Any other is a new group, as every
    group is with `at`.

    Parameters
    ----------
    source
        A model, a fit, or the path of a model file or a saved fit.
    data
        The past and planned doses and the samples, in any form that `read` accepts. Every sample row is forecast,
        with or without a DV.
    times
        Additional times to forecast, in the data's time unit. They refer to each subject's last period, and follow a
        dose at the same time.
    level
        The probability of each interval, between 0 and 1.
    draws
        The number of draws from each subject's conditional distribution, from 100 to 1,000,000.
    seed
        The random seed.
    at
        Parameter values to override, by label and on the natural scale.
    quantities
        The names of the model's quantities to forecast, or True for all. The default is those of `name_quantities`.
    threads
        The number of threads. The default is the number of available cores.
    lloq
        The lower limit of quantification, as in `read`.
    **reading
        Options of `read` for `data`.

    Returns
    -------
    pandas.DataFrame
        One row per sample, with ID, TIME and DV. IPRED is the median of the individual prediction, and LOW and HIGH
        bound its interval. DV_LOW and DV_HIGH bound the interval of a new observation. For an event endpoint the
        prediction is the hazard, and SURVIVAL is the probability of no event since the last observed row;
        for competing events, of none of any cause. Each quantity has its median, and the limits NAME_LOW and
        NAME_HIGH.

    Raises
    ------
    InputError
        If an option is invalid, `times` adds more than 5 million rows, or one subject's samples times `draws` exceeds
        25 million.
    DataError
        If the data are invalid, or there is no sample to forecast.
    ModelError
        If the model cannot be solved for a subject, the subject's random effects cannot be sampled, or a column
        that is computed from DV cannot be simulated.
    """
    import pandas as pd

    model, fit = load_model_and_fit(source, at)
    level, draw_count = validate_fraction("level", level), validate_integer("draws", draws, 100, 1_000_000)
    tolerance = fit.settings.tolerance if fit else DEFAULT_TOLERANCE
    dataset = inherit_dose_items(read_model_data(model, data, lloq, reading), fit)
    validate_regimen_covariates(dataset, model, lloq)
    derived_columns = detect_derived_columns(model, *([fit.data] if fit else []), dataset, for_forecast=True)
    if model.parameter_index.group_levels:
        estimates = (fit.data, fit.effects.groups) if fit and not at else (None, None)
        independent = IndependentSubjects(model, dataset, *find_shift_priors(model, dataset, *estimates))
        model, dataset = independent.model, independent.dataset
    observed_table = EventTable(model, dataset)
    has_visits = any(update.on in ("observations", "other") for update in model.dynamics.updates)
    design = _build_design(model, dataset, times, skips_repeated_times=bool(derived_columns) or has_visits)
    rows = np.flatnonzero(design.evid == EVID_SAMPLE)
    if not len(rows):
        raise DataError(f"{dataset.source} has no sample rows. Add rows with no DV, or give times=.")
    is_visit = _find_visits(design) if has_visits else design.observed
    forecast_table = EventTable(pool_competing_hazards(model), design, "samples", is_visit=is_visit)
    if not design.observed[rows[forecast_table.find_source_samples()]].all():
        validate_sources(model, [column.name for column in derived_columns])
    if not (fit and data is fit.data):
        validate_design(EventTable(model, expand_endpoints(model, dataset), "samples"))
        validate_observations(observed_table)
    seed = validate_integer("seed", seed, 0)
    formulas = _omit_simulated_quantities(select_quantities(model, quantities), forecast_table, derived_columns)
    with WorkerPool(threads) as workers:
        forecaster = _Forecaster(observed_table, forecast_table, draw_count, level, seed, tolerance, workers)
        if formulas:
            forecaster.add_quantities(
                QuantityEvaluator(formulas, design, rows, forecast_table, is_visit), len(formulas)
            )
        statistics = forecaster.compute_statistics(derived_columns)
    columns = build_key_columns(model, design, rows, forecast_table.endpoint)
    columns["DV"] = design.dv[rows]
    if design.censored.any():
        columns["CENS"] = design.censored[rows]
    columns |= dict(zip(STATISTIC_NAMES, statistics, strict=True))
    if np.isnan(statistics[-1]).all():
        del columns["SURVIVAL"]
    for name, values in zip(formulas, forecaster.quantity_statistics, strict=True):
        columns |= dict(zip((name, f"{name}_LOW", f"{name}_HIGH"), values, strict=True))
    return pd.DataFrame(columns)


def _omit_simulated_quantities(
    formulas: dict[str, Expr], table: EventTable, derived_columns: Sequence[DerivedColumn]
) -> dict[str, Expr]:
    """Return `formulas` without those that depend on outcomes which the forecast draws, with a warning."""
    symbols = {Column(column.name).symbol for column in derived_columns}
    symbols.update(() if table.dataset.observed[table.rows].all() else [DV])
    if omitted := [name for name, x in formulas.items() if not symbols.isdisjoint(trace_curve_inputs(table.model, x))]:
        warnings.warn(f"The forecast omits {', '.join(omitted)}, which depend on future observations.", stacklevel=4)
    return {name: formula for name, formula in formulas.items() if name not in omitted}


class _Forecaster:
    """Summarises the samples of `forecast_table`, given the same subjects' observations in `observed_table`."""

    def __init__(
        self,
        observed_table: EventTable,
        forecast_table: EventTable,
        draw_count: int,
        level: float,
        seed: int,
        tolerance: float,
        workers: WorkerPool,
    ) -> None:
        self._observed_table, self._forecast_table, self._draw_count = observed_table, forecast_table, draw_count
        self._level, self._seed, self._tolerance, self._workers = level, seed, tolerance, workers
        self._constants = find_residual_constants(forecast_table.model)
        self._evaluator = ModelEvaluator(forecast_table, tolerance, workers, unbound_symbols=frozenset(self._constants))
        self._statistics = np.empty((len(STATISTIC_NAMES), len(forecast_table.rows)))
        self._is_pending = np.diff(forecast_table.row_starts) > 0
        self._quantity_evaluator: QuantityEvaluator | None = None
        self.quantity_statistics = np.empty((0, 3, len(forecast_table.rows)))

    def add_quantities(self, evaluator: QuantityEvaluator, count: int) -> None:
        """Make `compute_statistics` fill `quantity_statistics` with each quantity's median and limits."""
        self._quantity_evaluator = evaluator
        self.quantity_statistics = np.empty((count, *self.quantity_statistics.shape[1:]))

    def compute_statistics(self, derived_columns: Sequence[DerivedColumn]) -> FloatArray:
        """Return (statistics, samples): from weighted draws where they suffice, and otherwise from resampled ones."""
        self._validate_size()
        # Freeing this raises glibc's threshold for returning memory to the system. Otherwise each chunk's arrays are
        # mapped anew, and the page faults take an eighth of a forecast.
        np.empty(_RETAINED_VALUE_COUNT)
        has_one_class = self._observed_table.model.mixture is None
        if len(self._observed_table.rows) and self._evaluator.parameterisation.effect_count and has_one_class:
            problem = Problem(self._observed_table, self._workers, self._tolerance)
            sampler = WeightedEffectSampler(
                problem, self._draw_count, validate_integer("seed", self._seed, 0, 2**63 - 1)
            )

            def forecast_weighted(subjects: IntArray) -> None:
                effects = sampler.draw_effects(subjects[0], subjects[-1] + 1)
                self._summarise_subjects(*effects, derived_columns)

            self._process_chunks(
                forecast_weighted, self._is_pending & (problem.observation_counts > 0), derived_columns
            )

        def forecast_resampled(subjects: IntArray) -> None:
            # Random numbers are keyed by a subject's index in the chunk, so each chunk needs a different seed.
            table, seed = self._observed_table.select_subjects(subjects), self._seed ^ int(subjects[0]) << 32
            effects = draw_individual_effects(table, self._draw_count, seed, self._tolerance, self._workers)
            weights = np.full((len(subjects), self._draw_count), 1 / self._draw_count)
            self._summarise_subjects(subjects, effects, weights, derived_columns)

        self._process_chunks(forecast_resampled, self._is_pending, derived_columns)
        return self._statistics

    def _validate_size(self) -> None:
        max_sample_count = int(np.diff(self._forecast_table.row_starts).max())
        if max_sample_count * self._draw_count > MAX_VALUE_COUNT / 4:
            raise InputError(
                f"{self._draw_count:,} draws at {max_sample_count:,} times of one subject are too many. "
                "Reduce draws or times."
            )

    def _process_chunks(
        self, process_chunk: Callable[[IntArray], None], mask: BoolArray, derived_columns: Sequence[DerivedColumn]
    ) -> None:
        """Call `process_chunk` on the subjects in `mask`, in chunks that do not depend on the number of threads."""
        table, subjects = self._forecast_table, np.flatnonzero(mask)
        value_counts = (np.diff(table.row_starts)[subjects] + table.input_count) * self._draw_count
        chunk_starts = np.unique((np.cumsum(value_counts) - value_counts) // _CHUNK_VALUE_COUNT, return_index=True)[1]
        chunks = np.split(subjects, chunk_starts)[1:]
        # A chunk that simulates its visits or has classes compiles kernels, which one thread at a time may do.
        compiles_kernels = derived_columns or len(table.find_source_samples()) or table.model.mixture
        workers = WorkerPool(1) if compiles_kernels else self._workers
        map_blocks(lambda index: process_chunk(chunks[index]), len(chunks), workers)

    def _summarise_subjects(
        self, subjects: IntArray, effects: FloatArray, weights: FloatArray, derived_columns: Sequence[DerivedColumn]
    ) -> None:
        if not len(subjects):
            return
        table, rng = self._forecast_table, create_generator(self._seed, "forecast", int(subjects[0]))
        evaluator = self._evaluator.create_variant(table.select_subjects(subjects))
        inputs = self._evaluator.compute_kernel_inputs(effects)
        arguments = _compute_arguments(evaluator, inputs, derived_columns, rng)
        samples = gather_ranges(table.row_starts, subjects)[0]
        has_observations = bool(len(self._observed_table.rows))
        self._statistics[:, samples] = summarise_draws(
            evaluator, arguments, self._constants, weights, self._level, rng, has_observations
        )
        if self._quantity_evaluator:
            values = self._quantity_evaluator.compute_values(inputs, self._tolerance, self._workers, subjects)
            owners = evaluator.event_table.dataset.subject[evaluator.event_table.rows]
            probabilities = [0.5, (1 - self._level) / 2, (1 + self._level) / 2]
            for statistics, draws in zip(self.quantity_statistics, values.transpose(1, 0, 2), strict=True):
                statistics[:, samples] = compute_weighted_quantiles(draws.copy(), weights, owners, probabilities)
        self._is_pending[subjects] = False


def _build_design(model: Model, dataset: Dataset, times: ArrayLike | None, skips_repeated_times: bool) -> Dataset:
    """Return `dataset` with samples at `times`. With `skips_repeated_times`, none is added where there is one."""
    design = expand_endpoints(model, dataset)
    if times is None:
        return design
    validate_added_times(model)
    validate_length("times", times, _MAX_ADDED_ROW_COUNT)
    new_times = validate_finite_array("times", times).ravel()
    added_count = len(new_times) * len(model.observations)
    validate_design_size(len(design.ids), added_count, len(design.columns), _MAX_ADDED_ROW_COUNT)
    return add_sample_times(model, design, new_times, skips_repeated_times)


def _find_visits(design: Dataset) -> BoolArray:
    """Return the observations, and the samples after each subject's last one."""
    rows = np.arange(len(design))
    last_observed_rows = np.maximum.reduceat(np.where(design.observed, rows, -1), design.starts[:-1])
    is_later: BoolArray = (design.evid == EVID_SAMPLE) & (rows > last_observed_rows[design.subject])
    return design.observed | is_later


def _compute_arguments(
    evaluator: ModelEvaluator, inputs: FloatArray, derived_columns: Sequence[DerivedColumn], rng: np.random.Generator
) -> FloatArray:
    """Return the arguments of `evaluator` at `inputs`, where what depends on DV follows each draw's own visits."""
    table = evaluator.event_table
    model, design, rows = table.model, table.dataset, table.rows
    sampler: FeedbackSampler | SequentialSampler
    if not design.observed[rows[table.find_source_samples()]].all():
        sampler = FeedbackSampler(table, np.arange(len(rows)), find_residual_constants(model))
    elif not derived_columns:
        return evaluator.compute_arguments(inputs)
    else:
        visits = np.flatnonzero(_find_visits(design))
        columns = [BoundColumn(derived, model, design, rows, visits) for derived in derived_columns]
        if all(design.observed[column.find_source_rows()].all() for column in columns):
            known = replace_derived_columns(design, columns, design.dv)
            return evaluator.create_variant(EventTable(model, known, "samples", parent=table)).compute_arguments(inputs)
        sampler = SequentialSampler(columns, table, np.arange(len(design)), rows, np.arange(len(rows)))
    limits = resolve_limits(model, design, rows, table.endpoint)
    with np.errstate(all="ignore"):
        return sampler.draw_samples(evaluator, inputs.transpose(2, 0, 1), rng, limits, with_residual=True)[1]
